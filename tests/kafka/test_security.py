"""TLS, SASL and rights at the gateway, and the rule for its address."""

import signal
import ssl
import subprocess
import urllib.request

import pytest

import tailrace
from loadtest.servers import find, free_port
from tailrace.broker.kafka.apis import APIS
from tailrace.broker.kafka.sasl import MECHANISMS
from tests.kafka.clients import consumer, for_each, producer
from tests.kafka.support import Alias, batch, fields_of
from tests.kafka.test_wide_sessions import WIDTH, Session
from tests.kafka.wire import Wire
from tests.support import Served, cli, wait_until

ALL = [f"--{right}=*" for right in ("produce", "consume", "admin", "groups", "transactions")]
RIGHTS = {
    "root": ALL,
    "nobody": [],
    "leaver": ALL,
    "demoted": ["--consume=wide"],
    "narrow": ["--produce=own", "--transactions=*"],
    "sharer": ["--groups=*", "--produce=mine", "--consume=mine"],
}


def make_certificate(folder):
    subprocess.run(
        [
            *(find("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2"),
            *("-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"),
            *("-keyout", folder / "tls.key", "-out", folder / "tls.crt"),
        ],
        check=True,
        capture_output=True,
    )


class Secured:
    def __init__(self, folder, more_rights=None):
        self.folder, self.metrics = folder, f"127.0.0.1:{free_port()}"
        self.rights = RIGHTS | (more_rights or {})
        make_certificate(folder)
        cli("keys", "new", "broker", cwd=folder)
        (folder / "narrow.password").write_bytes("\ufeffpäss=word,\r\n\r\n".encode())
        self.entries = {name: self.make_entry(name) for name in self.rights}
        self.save()
        settings = {
            "secret_key_file": folder / "broker.key_secret",
            "allow_list_file": folder / "allow.toml",
            "kafka_tls_cert_file": folder / "tls.crt",
            "kafka_tls_key_file": folder / "tls.key",
            "kafka_listen": "localhost:0",
            "metrics_listen": self.metrics,
            "workers": 1,
        }
        self.served = Served(folder, *(f"--set={key}={value}" for key, value in settings.items()))
        with self.connect("root") as kafka:
            kafka.call("Metadata", topics=[{"name": "fuzzed"}, {"name": "own"}])
            assert kafka.produce("fuzzed", batch(b"the payload")) == 0
            note = {"committed_offset": 1, "committed_metadata": "the payload"}
            kafka.call(
                "OffsetCommit", group_id="fuzzed", topics=[{"name": "fuzzed", "partitions": [note]}]
            )

    def make_entry(self, name):
        return cli("keys", "password", name, *self.rights[name], cwd=self.folder).stdout

    def save(self):
        (self.folder / "allow.toml").write_bytes(b"".join(self.entries.values()))

    def password(self, name):
        return (self.folder / f"{name}.password").read_text("utf-8-sig").strip()

    def options(self, name, mechanism, password=None):
        return {
            "security_protocol": "SASL_SSL",
            "ssl_ca_location": str(self.folder / "tls.crt"),
            "sasl_mechanism": mechanism,
            "sasl_username": name,
            "sasl_password": password or self.password(name),
        }

    def connect(self, name=None):
        kafka, context = (
            Wire(self.served.kafka),
            ssl.create_default_context(cafile=self.folder / "tls.crt"),
        )
        kafka.socket = context.wrap_socket(kafka.socket, server_hostname="localhost")
        assert name is None or log_in(kafka, name, self.password(name)) == "none"
        return kafka


def log_in(kafka, name, password):
    kafka.call("SaslHandshake", mechanism="PLAIN")
    token = f"\0{name}\0{password}".encode()
    return kafka.call("SaslAuthenticate", auth_bytes=token).error_code.name


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    made = Secured(tmp_path_factory.mktemp("secured"))
    yield made
    made.served.kill()
    assert "Traceback" not in made.served.log
    assert not any(made.password(name) in made.served.log for name in RIGHTS)


@pytest.mark.slow
def test_each_client_logs_in_by_each_mechanism_over_tls(secured, all_clients):
    def scenario(name):
        for mechanism in MECHANISMS:
            with producer(
                name, secured.served.kafka, name, **secured.options("root", mechanism)
            ) as sender:
                sender.send(mechanism.encode())
                sender.finish()
        with consumer(
            name, secured.served.kafka, name, **secured.options("root", mechanism)
        ) as reader:
            wait_until(lambda: reader.values == [each.encode() for each in MECHANISMS])

    for_each(scenario)


def test_a_wrong_password_or_name_is_told_so_and_gets_nothing(secured):
    for name, password in (("root", "wrong"), ("stranger", secured.password("root")), ("root", "")):
        with secured.connect() as kafka:
            assert log_in(kafka, name, password) == "sasl_authentication_failed"
            assert kafka.read_frame() == b""
        options = secured.options(name, "SCRAM-SHA-512", password or "x")
        with consumer("confluent-kafka", secured.served.kafka, "fuzzed", **options) as reader:
            wait_until(lambda: "not in the broker's allow-list" in reader.said)
            assert reader.seen == []
    with secured.connect() as kafka:
        assert kafka.call("SaslHandshake", mechanism="GSSAPI").mechanisms == MECHANISMS


def test_scram_refuses_what_is_malformed_and_a_handshake_0_takes_bare_tokens(secured):
    for tokens in ([b""], [b"n,a=root,n=nobody,r=x"], [b"n,,n=root,r=x", b"c=biws,r=x,p=AAAA"]):
        with secured.connect() as kafka:
            kafka.call("SaslHandshake", mechanism="SCRAM-SHA-256")
            *_, last = (kafka.call("SaslAuthenticate", auth_bytes=token) for token in tokens)
            assert last.error_code.name == "sasl_authentication_failed"
    with secured.connect() as kafka:
        kafka.call("SaslHandshake", 0, mechanism="PLAIN")
        token = f"\0root\0{secured.password('root')}".encode()
        kafka.socket.sendall(len(token).to_bytes(4) + token)
        assert kafka.read_frame() == b""
        assert b"the payload" in kafka.fetch("fuzzed", 0).records


@pytest.mark.parametrize("api", [api.name for api in APIS.values() if api.handler])
def test_no_call_is_served_without_a_login_or_without_the_right(secured, api):
    with secured.connect() as kafka:
        kafka.call("SaslHandshake", mechanism="PLAIN")
        kafka.send(api, **fields_of(api))
        assert kafka.read_frame() == b""
    with secured.connect("nobody") as kafka:
        answer = repr(kafka.call(api, **fields_of(api)))
    assert "the payload" not in answer
    open_to_all = api in ("DescribeCluster", "DescribeAcls") or (
        api.startswith("List") and api != "ListOffsets"
    )
    assert "fuzzed" not in answer if open_to_all else "authorization_failed" in answer


def test_rights_are_by_name(secured):
    with secured.connect("narrow") as kafka:
        assert [topic.name for topic in kafka.call("Metadata", topics=None).topics] == ["own"]
        assert kafka.produce("own", batch(b"x")) == 0
        assert kafka.fetch("own", 0).error_code.name == "topic_authorization_failed"
        alias = Alias(kafka, "any")
        assert (alias.add("fuzzed"), alias.add("own")) == ("topic_authorization_failed", "none")
        assert alias.commit_offset("g", "own", 0, add=False) == "topic_authorization_failed"


def test_the_right_on_a_group_alone_cannot_divert_its_dead_letters(secured):
    configs = [{"name": "errors.deadletterqueue.topic.name", "value": "mine"}]
    resources = [{"resource_type": 32, "resource_name": "g", "configs": configs}]
    for name, code in (("sharer", "group_authorization_failed"), ("root", "none")):
        with secured.connect(name) as kafka:
            (result,) = kafka.call("IncrementalAlterConfigs", resources=resources).responses
        assert result.error_code.name == code


def test_a_topics_id_gives_away_neither_its_name_nor_its_records(secured):
    with secured.connect("root") as kafka:
        own = {"topic_id": kafka.call("Metadata", topics=[{"name": "fuzzed"}]).topics[0].topic_id}
    with secured.connect("narrow") as kafka:
        for answer in (
            kafka.call("Metadata", topics=[own | {"name": None}]),
            kafka.call("Fetch", 18, topics=[own | {"partitions": [{"partition_max_bytes": 999}]}]),
            kafka.call("DeleteTopics", 6, topics=[own]),
            kafka.call("Produce", 13, acks=1, topic_data=[own | {"partition_data": [{}]}]),
        ):
            assert "authorization_failed" in repr(answer)
            assert "fuzzed" not in repr(answer)
        assert [t.name for t in kafka.call("DescribeTopicPartitions").topics] == ["own"]


def test_the_allow_list_is_shown_as_acls_and_only_an_admin_sees_those_of_others(secured):
    def acls(name, **filters):
        kinds = "resource_type_filter", "pattern_type_filter", "operation", "permission_type"
        names = "resource_name_filter", "principal_filter", "host_filter"
        with secured.connect(name) as kafka:
            found = kafka.call(
                "DescribeAcls", **dict.fromkeys(kinds, 1) | dict.fromkeys(names) | filters
            )
        return {
            (r.resource_type, r.resource_name, a.principal, a.operation)
            for r in found.resources
            for a in r.acls
        }

    narrow = {(2, "own", "User:narrow", 4), (5, "*", "User:narrow", 2)}
    assert acls("narrow") == acls("root", principal_filter="User:narrow") == narrow
    writers = acls("root", resource_name_filter="own", pattern_type_filter=2, operation=4)
    assert {principal for _, _, principal, _ in writers} == {
        "User:root",
        "User:leaver",
        "User:narrow",
    }


def test_sighup_ends_the_connections_of_a_changed_password_and_renews_the_certificate(secured):
    with secured.connect("leaver") as leaver, secured.connect("root") as root:
        (secured.folder / "leaver.password").unlink()
        secured.entries["leaver"] = secured.make_entry("leaver")
        secured.save()
        make_certificate(secured.folder)
        secured.served.process.send_signal(signal.SIGHUP)
        assert leaver.read_frame() == b""
        assert root.call("Metadata", topics=None).topics
    with secured.connect("leaver") as leaver:
        assert leaver.fetch("fuzzed", 0).records


def test_a_wide_session_that_loses_its_right_is_told_so_and_gets_no_more(secured):
    def has_only_refusals():
        session.fetch(min_bytes=1, max_wait=60_000)
        return set(session.told.values()) == {"topic_authorization_failed"}

    with secured.connect("root") as root, secured.connect("demoted") as demoted:
        new = {"name": "wide", "num_partitions": WIDTH, "replication_factor": 1}
        root.call("CreateTopics", topics=[new])
        session = Session(demoted, "wide")
        for _ in range(4):
            session.fetch()
        entry = secured.entries["demoted"]
        secured.entries["demoted"] = entry.replace(b'"wide"', b'"other"')
        secured.save()
        secured.served.process.send_signal(signal.SIGHUP)
        wait_until(has_only_refusals)
        assert root.produce("wide", batch(b"secret")) == 0
        assert has_only_refusals()
    assert not session.read


def test_the_gateway_shows_in_the_metrics(secured):
    def metrics():
        return urllib.request.urlopen(f"http://{secured.metrics}/metrics").read().decode()

    assert 'tailrace_process_state{process="gateway",state="running"} 1' in metrics()
    wait_until(lambda: 'kafka_requests_total{type="Produce"} 0' not in metrics())
    assert 'tailrace_kafka_ack_seconds_count{worker="0"} 0' not in metrics()


def test_a_wrong_set_up_stops_the_start(secured, bootstrap):
    files = {name: secured.folder / f"tls.{name}" for name in ("crt", "key")}
    tls = {"kafka_tls_cert_file": files["crt"], "kafka_tls_key_file": files["key"]}
    for says, settings in {
        "not a loopback address": {"kafka_listen": "192.0.2.1:9092"},
        "and an allow-list": {"kafka_listen": "192.0.2.1:9092", **tls},
        "set both": {"kafka_tls_key_file": files["key"]},
        "must be a PEM": tls | {"kafka_tls_key_file": files["crt"]},
        "already in use": {"kafka_listen": bootstrap},
    }.items():
        with pytest.raises(tailrace.TailraceError, match=says):
            tailrace.EmbeddedBroker(**settings)
