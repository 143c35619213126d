"""Kafka 4's Java clients, Streams and its command-line tools."""

import contextlib
import functools
import json
import re
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

import tailrace
from loadtest import apache_kafka, servers
from tailrace.broker.kafka.fetch_sessions import MAX_UNWATCHED
from tailrace.workers.api.kafka import ALIASED
from tests.kafka.support import Alias, cluster_with_gateways
from tests.kafka.wire import Wire
from tests.support import produce, values, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

PROGRAMS = Path(__file__).with_name("programs")
WIDE = 3 * MAX_UNWATCHED
"""With so many partitions at a node, each of two consumers' fetch sessions has subscriptions."""


@pytest.fixture(autouse=True)
def _jars(need):
    need(servers.KAFKA_JAR)


@contextlib.contextmanager
def program(source, *arguments, jar=servers.KAFKA_JAR):
    """Yield a function that waits for a condition. The program must then end well."""

    def until(condition):
        wait_until(lambda: process.poll() is not None or condition(), 180)
        assert process.poll() is None

    command = apache_kafka.client_command(str(PROGRAMS / source), *arguments, jar=jar)
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log) as process,
    ):
        try:
            yield until
            process.communicate(b"\n", 120)
            assert process.returncode == 0
        except BaseException as error:
            process.kill()
            log.seek(0)
            error.add_note(f"{source} said: {log.read()[-3000:].decode()}")
            raise


@contextlib.contextmanager
def administered(bootstrap, group, admin):
    """Java's admin client checks what it has made, before the block and again after it."""
    with program("Administer.java", bootstrap, group, "first") as until:
        until(lambda: "checked" in admin.list_topics())
        yield
    wait_until(lambda: "before" not in admin.list_topics())
    assert {"before", "after"} & set(admin.list_groups()) == {"after"}
    made = admin.describe_topic("after")
    assert (made.settings["retention_ms"], made.settings["segment_bytes"]) == (5_000_000, 2_000_000)
    assert [(p.start_offset, p.end_offset) for p in made.partitions] == [(1, 3), (0, 0), (0, 0)]


def copy_through(fault, url, bootstrap, protocol, admin, width):
    """Two pipelines share a group, and abort every fourth transaction.

    Under the consumer protocol, Java's admin client works beside them.
    """

    def feed():
        for partition in (fed := range(0, width, 1 + width // 10)):
            sent.extend(some := [b"%d" % (len(sent) + n) for n in range(100 // len(fed))])
            produce(url, f"{protocol}-in", some, partition=partition)

    def is_copied():
        return len(values(url, f"{protocol}-out")) >= len(sent)

    def shares():
        return [len(each.assignment) for each in admin.describe_group(protocol).members]

    sent = []
    for end in ("in", "out"):
        admin.create_topic(f"{protocol}-{end}", partitions=width)
    beside = contextlib.nullcontext()
    if protocol == "consumer":
        beside = administered(bootstrap, protocol, admin)
    with program("Pipeline.java", bootstrap, protocol, protocol, "first") as until:
        feed()
        until(is_copied)
        second = program("Pipeline.java", bootstrap, protocol, protocol, "second")
        with second as until_second, beside:
            until_second(lambda: shares() == [width // 2] * 2)
            feed()
            fault()
            feed()
            until_second(is_copied)
        feed()
        until(is_copied)
    assert sorted(values(url, f"{protocol}-out")) == sorted(sent)
    assert len(values(url, f"{protocol}-out", isolation="read_uncommitted")) > len(sent)


@pytest.mark.parametrize(("protocol", "width"), [("classic", 2), ("consumer", WIDE)])
def test_a_pipeline_is_exactly_once_through_a_kill(protocol, width):
    with tailrace.EmbeddedBroker(workers=2) as broker, tailrace.Admin(broker.url) as admin:
        bootstrap = broker.bootstrap_servers
        kill = functools.partial(broker.restart, kill=True)
        copy_through(kill, broker.url, bootstrap, protocol, admin, width)
        with Wire(bootstrap) as kafka:
            listed = kafka.call("ListTransactions").transaction_states
    assert [each.producer_id & ALIASED for each in listed] == [0, 0]  # They went by KIP-890.


def test_a_pipeline_is_exactly_once_through_a_failover(tmp_path, need):
    need("etcd")
    with contextlib.ExitStack() as stack:
        cluster, addresses = cluster_with_gateways(tmp_path, stack)
        bootstrap = ",".join(addresses)
        admin = stack.enter_context(cluster.admin())
        copy_through(cluster.nodes[1].kill, cluster.url, bootstrap, "consumer", admin, 3 * WIDE)
    assert not any("Traceback" in node.log for node in cluster.nodes.values())


def test_streams_joins_with_a_versioned_store_exactly_once(tailrace_broker, tmp_path, need):
    need(servers.STREAMS_JAR)
    url, now = tailrace_broker.url, int(time.time() * 1000)
    with tailrace.Producer(url) as producer:
        for age_ms, price in ((9000, b"10"), (5000, b"12")):
            producer.send("prices", price, key=b"tea", timestamp_ms=now - age_ms)
        for age_ms, order in ((1000, b"new"), (7000, b"late")):
            producer.send("orders", order, key=b"tea", timestamp_ms=now - age_ms)
    with tailrace.Admin(url) as admin:
        admin.create_topic("priced")
        arguments = tailrace_broker.bootstrap_servers, tmp_path
        with program("Versions.java", *arguments, jar=servers.STREAMS_JAR) as until:
            until(lambda: len(values(url, "priced")) >= 2)
        assert values(url, "priced") == [b"new at 12", b"late at 10"]
        settings = admin.describe_topic("versions-copy-changelog").settings
    assert settings["min_compaction_lag_ms"] > 24 * 3_600_000


def test_the_command_line_tools(tailrace_broker):
    def tool(name, *arguments):
        main_class = f"org.apache.kafka.tools.{name}"
        return apache_kafka.run_tool(main_class, "--bootstrap-server", bootstrap, *arguments)

    url, bootstrap = tailrace_broker.url, tailrace_broker.bootstrap_servers
    shape = "--partitions=2", "--replication-factor=3", "--config=min.insync.replicas=2"
    tool("TopicCommand", "--create", "--topic=t", *shape, "--config=segment.index.bytes=2048")
    assert re.search(
        r"PartitionCount: 2.*segment.index.bytes=2048", tool("TopicCommand", "--describe")
    )
    tool("ConfigCommand", "--topic=t", "--alter", "--add-config=retention.ms=5000000")
    produce(url, "t", [b"a", b"b"], partition=1)
    with tailrace.Consumer(url, "t", group="g") as consumer:
        assert len(list(consumer.read_to_end())) == 2
        consumer.commit()
    assert tool("GetOffsetShell", "--topic=t").split() == ["t:0:0", "t:1:2"]
    groups = "consumer.group.ConsumerGroupCommand", "--group=g"
    assert re.search(r"g +t +1 +2 +2 +0", tool(*groups, "--describe"))
    tool(*groups, "--delete-offsets", "--topic=t")
    with tailrace.Admin(url) as admin, Wire(bootstrap) as kafka:
        assert admin.list_groups() == []
        assert admin.describe_topic("t").settings["retention_ms"] == 5_000_000
        assert Alias(kafka, "etl").add("t") == "none"
    assert re.search(r"etl\s+0\s+\d+\s+Ongoing", tool("TransactionsCommand", "list"))
    (broker,) = json.loads(tool("LogDirsCommand", "--describe").splitlines()[-1])["brokers"]
    sizes = {each["partition"]: each["size"] for each in broker["logDirs"][0]["partitions"]}
    assert sizes["t-1"] > sizes["t-0"] == 0
