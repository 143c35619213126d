"""Metrics, health, logs, and what the supervisor does about a worker that hangs or crashes."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import urllib.error
import urllib.parse
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

import tailrace
from loadtest import servers
from loadtest.cluster import EtcdProcess
from tests.queues.support import take
from tests.support import ROOT, Raw, info, produce, records, stopped, values, wait_until

pytestmark = pytest.mark.slow

direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Watched:
    def __init__(self, serve, *arguments):
        self.served = serve("--set", "metrics_listen=127.0.0.1:0", *arguments)
        self.url = self.served.url
        self.address = re.search(r"metrics on http://(\S+)/", self.served.log)[1]

    def get(self, path):
        try:
            reply = direct.open(f"http://{self.address}{path}", timeout=60)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, reply.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples that have those labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.name == f"tailrace_{name}" and labels.items() <= sample.labels.items()
        )


def test_metrics_count_what_clients_did(serve):
    broker, group = Watched(serve, "--workers", 2), 'a "group"\\ {of} é'
    with tailrace.Admin(broker.url) as admin:
        admin.create_topic("t", partitions=2)
        for n in range(10):
            produce(broker.url, "t", [bytes(100)] * 10, partition=n % 2)
        admin.reset_group(group, {("t", 0): 20, ("t", 1): 50})
        admin.delete_records("t", 1, 5)
        assert len(records(broker.url, "t", start=0, on_gap=lambda gap: None)) == 95
        with pytest.raises(tailrace.TopicExistsError):
            admin.create_topic("t")
        stored = sum(partition.size_bytes for partition in admin.describe_topic("t").partitions)
    expected = {
        ("records_in_total", ("topic", "t")): 100,
        ("log_bytes", ("topic", "t")): stored,
        ("gaps_total", ("reason", "trimmed")): 1,
        ("gaps_total", ("reason", "lost")): 0,
        ("group_lag", ("group", group)): 30,
        ("ack_seconds_count",): 10,
        ("ack_seconds_bucket", ("le", "+Inf")): 10,
        ("requests_total", ("type", "produce")): 10,
        ("errors_total", ("code", "topic_exists")): 1,
        ("restarts_total",): 0,
        ("ready",): 1,
    }

    def found():
        return {key: broker.metric(key[0], **dict(key[1:])) for key in expected}

    with contextlib.suppress(AssertionError):
        wait_until(lambda: found() == expected, 30)
    assert found() == expected
    assert broker.metric("sync_seconds_count") >= 10
    assert 10_000 < broker.metric("bytes_in_total") < 13_000
    assert 9500 < broker.metric("bytes_out_total") < 13_000
    assert 0 < broker.metric("disk_free_bytes") <= broker.metric("disk_size_bytes")
    with tailrace.Producer(broker.url, transactional_id="x") as producer, producer.transaction():
        producer.send("t", b"v").result()
        wait_until(lambda: broker.metric("oldest_transaction_seconds") > 0)
        assert broker.metric("open_transactions") == 1


def test_metrics_add_up_the_shares_of_a_queue(serve):
    broker = Watched(serve, "--workers", 2)
    with tailrace.Admin(broker.url) as admin:
        admin.create_topic("t", partitions=2)
    for partition in range(2):
        produce(broker.url, "t", [b"now"] * 6, partition=partition)
        produce(broker.url, "t", [b"later"], partition=partition, delay=3600)
    expected = {"ready_jobs": 7, "delayed_jobs": 3, "in_flight_jobs": 2, "dead_letters": 1}
    expected |= {"acked_total": 1, "retried_total": 1, "buried_total": 1, "problems": 0}

    def found():
        return {name: broker.metric(f"queue_{name}", topic="t", group="g") for name in expected}

    with tailrace.Queue(broker.url, "t", group="g") as queue:
        acked, retried, rejected, *_ = take(queue, 5)
        acked.ack()
        retried.retry(3600)
        rejected.reject()
        with contextlib.suppress(AssertionError):
            wait_until(lambda: found() == expected, 30)
        assert found() == expected
    assert broker.metric("queue_oldest_ready_seconds", topic="t", group="g") > 0
    assert broker.metric("queue_log_bytes", topic="t") > 0
    assert "@" not in broker.get("/metrics")[1]


def test_a_scrape_asks_no_child_and_a_stalled_worker_shows(serve):
    broker = Watched(serve, "--workers", 1)
    produce(broker.url, "t", [b"v"])
    found = info(broker.url)
    assert broker.get("/healthz") == broker.get("/readyz") == (200, "ok\n")
    assert broker.get("/other")[0] == 404
    wait_until(lambda: broker.metric("requests_total", type="produce") == 1)
    with stopped(found.workers[0].pid), Raw(broker.url) as raw:
        raw.send("produce", bytes(5000), parts=[{"topic": "t", "partition": 0}])
        wait_until(lambda: broker.metric("ring_bytes") > 5000)
        assert broker.metric("unanswered_requests") == 1
        wait_until(lambda: broker.get("/healthz") == (503, "worker 0 is stalled\n"))
        assert broker.get("/readyz")[0] == 503
        with stopped(found.router_pid):
            assert broker.metric("process_state", process="worker 0", state="stalled") == 1
            assert broker.metric("requests_total", type="produce") == 2
    wait_until(lambda: broker.get("/readyz")[0] == 200)
    assert broker.metric("restarts_total") == 0


def test_idle_scrapers_are_bounded_and_dropped(serve):
    broker = Watched(serve, "--workers", 1)
    host, port = broker.address.split(":")
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection((host, port), 60)) for _ in range(40)]
        assert idle[-1].recv(1) == b""
        assert broker.served.children()[0].parent().num_threads() < 40
        assert produce(broker.url, "t", [b"v"]).offset == 0
        assert [each.recv(1) for each in idle] == [b""] * 40
    assert broker.get("/healthz")[0] == 200


@pytest.mark.parametrize("role", ["worker 0", "router"])
def test_a_child_that_hangs_is_replaced_and_its_writes_go_through(serve, role):
    broker = Watched(serve, "--workers", 1, "--set", "hang_timeout_ms=3s")
    produce(broker.url, "t", [b"before"])
    found = info(broker.url)
    with stopped(found.router_pid if role == "router" else found.workers[0].pid):
        produce(broker.url, "t", [b"during"])
    assert values(broker.url, "t") == [b"before", b"during"]
    assert f"{role} has made no progress" in broker.served.log
    assert broker.metric("restarts_total", process=role) == 1


SABOTAGE = """
import os, signal, time
def hang(*_):
    time.sleep(1000)
def crawl(*_):
    for _ in range(12):
        time.sleep(0.5)
signal.signal(signal.SIGUSR2, hang)
signal.signal(signal.SIGURG, crawl)
"""


def test_a_hang_of_one_thread_is_told_from_a_slow_round_and_a_slow_stop(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    prefix = "env", f"PYTHONPATH={tmp_path}"
    broker = serve("--workers", 1, "--set", "hang_timeout_ms=3s", prefix=prefix)
    found = info(broker.url)
    os.kill(found.workers[0].pid, signal.SIGURG)
    os.kill(found.router_pid, signal.SIGUSR2)

    def replaced():
        host, port = broker.url.removeprefix("tcp://").split(":")
        with contextlib.suppress(ConnectionError):  # ZeroMQ's own thread answers these.
            socket.create_connection((host, port)).close()
        return "router has made no progress" in broker.log

    wait_until(replaced)
    assert produce(broker.url, "t", [b"v"]).offset == 0
    os.kill(found.workers[0].pid, signal.SIGURG)
    assert broker.stop() == 0
    assert "worker 0" not in broker.log


def test_a_worker_that_keeps_crashing_backs_off_and_shows(serve):
    broker = Watched(serve, "--workers", 2)
    produce(broker.url, "t", [b"v"])
    catalog = broker.served.data / "catalog"
    good = catalog.read_bytes()
    catalog.write_bytes(b"noise")
    os.kill(info(broker.url).workers[1].pid, signal.SIGKILL)

    def pauses():
        return list(map(float, re.findall(r"in (\S+) s, as it keeps crashing", broker.served.log)))

    wait_until(lambda: len(pauses()) >= 3)
    assert pauses()[2] > 2 * pauses()[0]
    assert broker.get("/readyz") == (503, "worker 1 is crashing\n")
    assert broker.get("/healthz")[0] == 200
    assert broker.metric("process_state", state="crashing") == 1
    assert [worker.state for worker in info(broker.url).workers] == ["running", "crashing"]
    catalog.write_bytes(good)
    assert values(broker.url, "t") == [b"v"]


def test_the_log_is_json_lines_and_rotates(serve, tmp_path):
    logs = tmp_path / "logs"
    limits = "--set", "log_file_bytes=1KiB", "--set", "log_files=2"
    broker = serve("--workers", 1, "--set", f"log_directory={logs}", *limits)
    seen = set()
    while len(seen) < 3:  # Each is an older file, which the next replaces.
        broker.process.send_signal(signal.SIGHUP)
        produce(broker.url, "t", [b"v"])
        with contextlib.suppress(FileNotFoundError):
            seen.add((logs / "tailrace.log.1").read_bytes()[:100])
    (broker.data / "catalog").write_bytes(b"noise")
    os.kill(info(broker.url).workers[0].pid, signal.SIGKILL)

    def lines():
        with contextlib.suppress(FileNotFoundError):
            return [json.loads(line) for line in (logs / "tailrace.log").read_text().splitlines()]
        return []

    failures = wait_until(lambda: [line for line in lines() if line["level"] == "error"])
    assert failures[0].keys() == {"time", "level", "process", "pid", "logger", "message"}
    assert {path.name for path in logs.iterdir()} <= {"tailrace.log", "tailrace.log.1"}


@pytest.fixture
def lone_node(serve, need, tmp_path):
    """Starts a cluster of one node without waiting for it, and yields its metrics' address."""
    need("etcd")
    with contextlib.closing(EtcdProcess(tmp_path)) as etcd:
        address, listen = (f"127.0.0.1:{servers.free_port()}" for _ in range(2))
        settings = {"cluster_etcd": etcd.url, "node_id": 1, "metrics_listen": address}
        flags = (f"--set={name}={value}" for name, value in settings.items())
        serve("--workers", 1, *flags, listen=f"tcp://{listen}", data="node", wait=False)
        yield address


def test_prometheus_takes_the_metrics_and_the_rules_and_fires_an_alert(
    serve, need, tmp_path, lone_node
):
    tiering = "--set", f"tier_url=file://{tmp_path}/bucket", "--set", "log_tiered=true"
    broker = Watched(serve, "--workers", 1, "--set", "kafka_listen=127.0.0.1:0", *tiering)
    rules = ROOT / "deploy/alerts.yml"
    produce(broker.url, "t", [b"v"])
    with tailrace.Consumer(broker.url, "t", group="g") as consumer:
        wait_until(lambda: broker.metric("group_lag"))
        consumer.commit(consumer.poll(60)[0])
    tailrace.Queue(broker.url, "t", group="q").close()
    with pytest.raises(tailrace.UnknownTopicError):  # So that the dashboard has an error to show.
        values(broker.url, "missing", timeout=60)
    assert (
        broker.metric("tier_backlog_bytes", topic="t") == broker.metric("log_bytes", topic="t") > 0
    )
    text = broker.get("/metrics")[1]
    subprocess.run([need("promtool"), "check", "metrics"], input=text.encode(), check=True)
    subprocess.run([need("promtool"), "check", "rules", rules], check=True)
    assert set(re.findall(r"tailrace_\w+", rules.read_text())) <= set(re.findall(r"\w+", text))
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    assert set(re.findall(r"# TYPE tailrace_(\w+)", text)) <= documented

    job = {"job_name": "tailrace", "static_configs": [{"targets": [broker.address, lone_node]}]}
    timing = {"scrape_interval": "200ms", "evaluation_interval": "200ms"}
    config = {"global": timing, "rule_files": [str(rules)], "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    port = servers.free_port()
    command = need("prometheus"), f"--config.file={tmp_path}/prometheus.yml"
    command += f"--storage.tsdb.path={tmp_path}/tsdb", f"--web.listen-address=127.0.0.1:{port}"

    def query(expression):
        address = f"http://127.0.0.1:{port}/api/v1/query?query={urllib.parse.quote(expression)}"
        with contextlib.suppress(urllib.error.HTTPError), direct.open(address, timeout=60) as reply:
            return json.load(reply)["data"]["result"]

    with servers.running(command, port):
        wait_until(lambda: query("sum(tailrace_ready) == 2"))
        panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
        for expression in (target["expr"] for panel in panels for target in panel["targets"]):
            instance = lone_node if "tailrace_cluster_" in expression else broker.address
            filled = expression.replace("$instance", instance).replace("$__rate_interval", "1m")
            found = wait_until(lambda asked=filled: query(asked))
            if instance == lone_node:
                assert len(found) == 1, filled
                # A node that has just started may have logs that still wait.
                wait_until(lambda q=filled: [each["value"][1] for each in query(q) or ()] == ["0"])
                assert set(re.findall(r"tailrace_(\w+)", filled)) <= documented
        assert query('ALERTS{alertname="TailraceProcessRestarted"}') == []
        os.kill(info(broker.url).workers[0].pid, signal.SIGKILL)
        wait_until(lambda: query('ALERTS{alertname="TailraceProcessRestarted"}'))
