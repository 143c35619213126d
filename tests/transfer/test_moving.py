"""Topics and a live application move from a real Kafka to Tailrace, and back."""

import contextlib
import re
import signal
import subprocess
import sys

import pytest
from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaError,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic

import tailrace
from loadtest import apache_kafka, servers
from tailrace._protocol.limits import KIB, MIB
from tailrace.broker.transfer import transfer
from tailrace.broker.transfer.ends import CONFIGS
from tests.support import ROOT, cli, records, values, wait_until
from tests.transfer.test_copy import following, opened_end

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TUNED = {
    "cleanup.policy": "compact,delete",
    "compression.type": "zstd",
    "delete.retention.ms": "100000001",
    "max.compaction.lag.ms": "100000002",
    "max.message.bytes": str(16 * MIB),
    "min.cleanable.dirty.ratio": "0.25",
    "min.compaction.lag.ms": "1003",
    "retention.bytes": "100000004",
    "retention.ms": "100000005",
    "segment.bytes": "100000006",
    "segment.ms": "100000007",
}
"""None of these is either broker's default."""
PARTITIONS = range(3)


@pytest.fixture(scope="module")
def kafka():
    try:
        with apache_kafka.started() as address:
            yield address
    except servers.MissingServerError as missing:
        pytest.skip(str(missing))


class Application:
    """Only `bootstrap.servers` differs between the brokers."""

    def __init__(self):
        self.sent, self.handled = [], []

    def send(self, bootstrap, count):
        producer = Producer({"bootstrap.servers": bootstrap, "enable.idempotence": True})
        for _ in range(count):
            self.sent.append(value := b"%d" % len(self.sent))
            producer.produce("orders", value, b"key %d" % (len(self.sent) % 7))
        assert producer.flush(120) == 0

    def handle(self, bootstrap, total, topic="orders"):
        options = {
            "bootstrap.servers": bootstrap,
            "group.id": "billing",
            "group.protocol": "consumer",
        }
        options |= {"auto.offset.reset": "earliest", "enable.auto.commit": False}
        with contextlib.closing(Consumer(options)) as consumer:
            consumer.subscribe([topic])
            while len(self.handled) < total:
                if not (record := consumer.poll(120)).error():
                    self.handled.append(record.value())
            consumer.commit(asynchronous=False)


def test_every_record_is_handled_once_though_the_application_moves_twice(kafka):
    application = Application()
    with tailrace.EmbeddedBroker(workers=1) as broker:
        theirs = AdminClient({"bootstrap.servers": kafka})
        theirs.create_topics([NewTopic("orders", 3, 1)])["orders"].result()
        application.send(kafka, 500)
        application.handle(kafka, 200)
        with following(f"kafka://{kafka}", broker.url, "--groups") as copy:
            application.send(kafka, 500)
            application.handle(kafka, 700)
            with tailrace.Admin(broker.url) as admin:
                wait_until(lambda: "billing" in admin.list_groups(), 120)
            copy.send_signal(signal.SIGTERM)
            assert copy.wait(120) == 0
        cli("copy", f"kafka://{kafka}", broker.url, "--groups", check=True)
        application.send(broker.bootstrap_servers, 500)
        application.handle(broker.bootstrap_servers, 1200)
        assert sorted(values(broker.url, "orders")) == sorted(application.sent)

        theirs.delete_topics(["orders"])["orders"].result()
        wait_until(lambda: "orders" not in theirs.list_topics(timeout=60).topics)
        cli("copy", broker.url, f"kafka://{kafka}", "--groups", check=True)
        application.handle(kafka, 1500)
    assert sorted(application.handled) == sorted(application.sent)


def fill_ledger(kafka):
    """Return each partition's committed records. There are more than one poll of a copy takes."""
    producer = Producer({"bootstrap.servers": kafka, "transactional.id": "clerk"})
    producer.init_transactions(120)
    committed = {number: [] for number in PARTITIONS}
    for turn, count in enumerate((6000, 30, 6000, 30)):
        producer.begin_transaction()
        for n in range(count):
            key = (None, b"", b"key %d" % n, b"\xff")[n % 4]
            value = {1: None, 2: b""}.get(n % 100, b"%d %d" % (turn, n))
            headers = [("a", b"\xff%d" % n), ("a", None), ("é", b"")][: n % 5]
            at, number = 1 + n * 7919 % 10_007, n % len(PARTITIONS)
            producer.produce("ledger", value, key, number, timestamp=at, headers=headers)
            if not turn % 2:
                committed[number].append((key, value, headers, at))
        assert producer.flush(120) == 0
        (producer.abort_transaction if turn % 2 else producer.commit_transaction)(120)
    return committed


def ledger_in_kafka(kafka, isolation="read_committed"):
    """Return each partition's records by their offsets."""
    options = {"bootstrap.servers": kafka, "group.id": "unused", "enable.auto.commit": False}
    options |= {"isolation.level": isolation, "enable.partition.eof": True, "fetch.wait.max.ms": 10}
    found, unread = {number: {} for number in PARTITIONS}, set(PARTITIONS)
    with contextlib.closing(Consumer(options)) as consumer:
        consumer.assign([TopicPartition("ledger", n, OFFSET_BEGINNING) for n in PARTITIONS])
        while unread:
            if (r := consumer.poll(120)).error():
                assert r.error().code() == KafkaError._PARTITION_EOF
                unread.discard(r.partition())
            else:
                row = r.key(), r.value(), r.headers() or [], r.timestamp()[1]
                found[r.partition()][r.offset()] = row
    return found


def ledger_in_tailrace(url):
    found = {number: {} for number in PARTITIONS}
    for r in records(url, "ledger"):
        found[r.partition][r.offset] = r.key, r.value, list(r.headers), r.timestamp_ms
    return found


def read_from(ledger, offsets=(0, 0, 0)):
    return {n: [row for at, row in ledger[n].items() if at >= offsets[n]] for n in PARTITIONS}


def count_of(ledger):
    return sum(map(len, ledger.values()))


def copy_until_killed(*ends):
    """Commit one transaction of records. Die when the next one's are stored, before its commit."""

    def write(rows, progress):
        is_due = rows and run.records
        store(rows, (lambda _: signal.raise_signal(signal.SIGKILL)) if is_due else progress)

    transfer._STEP_ROWS = 1
    source, destination = map(opened_end, ends)
    store, destination.write = destination.write, write
    patterns = [re.compile("ledger.*")]
    run = transfer.Transfer(source, destination, patterns, True, False, print, lambda *_: None)
    run.run()


def copy_across_a_kill(*ends):
    """Return how many records the second run has copied."""
    code = f"from tests.transfer.test_moving import copy_until_killed; copy_until_killed{ends}"
    killed = subprocess.run([sys.executable, "-c", code], cwd=ROOT, timeout=120)
    assert killed.returncode == -signal.SIGKILL
    done = cli("copy", *ends, "--topic=ledger.*", "--groups", text=True)
    assert done.returncode == 0, done.stderr
    return int(re.search(r"Records copied: ([\d,]+);", done.stderr)[1].replace(",", ""))


def test_a_round_trip_with_a_kill_each_way_keeps_records_configs_and_offsets(kafka):
    def await_all(futures):
        return [each.result(120) for each in futures.values()]

    def await_topics(wanted):
        wait_until(lambda: shapes.keys() & theirs.list_topics(timeout=60).topics.keys() == wanted)

    def is_settled():
        """Kafka writes a transaction's markers after it has answered."""
        with contextlib.closing(opened_end(there)) as end:
            bounds = end.ranges([("ledger", number) for number in PARTITIONS]).values()
        return all(each.stable == each.end for each in bounds)

    assert TUNED.keys() == set(CONFIGS)
    theirs, there = AdminClient({"bootstrap.servers": kafka}), f"kafka://{kafka}"
    shapes = {"ledger": (3, {"retention.ms": "-1"}), "ledger-tuned": (2, TUNED)}
    await_all(theirs.create_topics([NewTopic(k, n, 1, config=c) for k, (n, c) in shapes.items()]))
    await_topics(shapes.keys())
    sent = fill_ledger(kafka)
    wait_until(is_settled)
    first = ledger_in_kafka(kafka)
    assert read_from(first) == sent
    assert count_of(ledger_in_kafka(kafka, "read_uncommitted")) > count_of(sent)
    groups = {
        "early": [0, 1, 1500],
        "among-the-aborted": [2000, 2005, 2011],
        "late": [3000, max(first[1]), max(first[2]) + 1],
    }
    unread = {group: read_from(first, offsets) for group, offsets in groups.items()}
    for group, offsets in groups.items():
        places = [TopicPartition("ledger", *each) for each in enumerate(offsets)]
        await_all(
            theirs.alter_consumer_group_offsets([ConsumerGroupTopicPartitions(group, places)])
        )

    with tailrace.EmbeddedBroker(workers=1) as broker, tailrace.Admin(broker.url) as admin:
        assert 0 < copy_across_a_kill(there, broker.url) < count_of(sent)
        assert read_from(second := ledger_in_tailrace(broker.url)) == sent
        for group in groups:
            offsets = {
                p.partition: p.committed_offset for p in admin.describe_group(group).partitions
            }
            assert read_from(second, offsets) == unread[group]
        tuned = admin.describe_topic("ledger-tuned")
        assert {name: str(tuned.settings[name.replace(".", "_")]) for name in TUNED} == TUNED
        assert len(tuned.partitions) == 2

        await_all(theirs.delete_consumer_groups(list(groups)))
        await_all(theirs.delete_topics(list(shapes)))
        await_topics(set())
        assert 0 < copy_across_a_kill(broker.url, there) < count_of(sent)
    wait_until(is_settled)
    assert read_from(third := ledger_in_kafka(kafka)) == sent
    assert count_of(ledger_in_kafka(kafka, "read_uncommitted")) > count_of(sent)
    for group in groups:
        (found,) = await_all(
            theirs.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])
        )
        offsets = {each.partition: each.offset for each in found.topic_partitions}
        assert read_from(third, offsets) == unread[group]
    (configs,) = await_all(theirs.describe_configs([ConfigResource("topic", "ledger-tuned")]))
    with_overhead = {"max.message.bytes": str(16 * MIB + KIB)}
    assert {name: configs[name].value for name in TUNED} == TUNED | with_overhead
    listed = theirs.list_topics(timeout=60).topics
    assert [len(listed[name].partitions) for name in shapes] == [3, 2]
    await_all(theirs.delete_topics(list(shapes)))
    await_topics(set())  # The other test copies every topic.
