"""The same scenarios for each of Kafka's clients, with their default settings."""

import contextlib
import threading

import pytest

import tailrace
from tailrace._protocol.records import layout
from tests.kafka.clients import NAMES, Seen, consumer, for_each, producer
from tests.kafka.support import cluster_with_gateways, end_of_epoch, leader_epoch
from tests.kafka.wire import Wire
from tests.support import produce, records, values, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("all_clients")]


def numbered(start, stop):
    return [b"%d" % n for n in range(start, stop)]


def test_records_cross_between_the_two_protocols_whole(url, admin, bootstrap, topic):
    def scenario(name):
        admin.create_topic(own := f"{topic}-{name}", partitions=2)
        odd = b"text" if name == "kcat" else bytes(range(256))
        rows = [
            (b"value", b"key", 0, [("trace", odd), ("é", b"")], 1_700_000_000_123),
            (odd * 1000, None, 1, [], 5),
            (None, odd, 1, [], 4_000_000_000_000),
        ]
        options = {}
        if name == "kcat":
            rows, options = rows[:1], {"flags": ["-p", "0", "-H", "trace=text", "-H", "é="]}
        with producer(name, bootstrap, own, **options) as sender:
            for row in rows:
                sender.send(*row)
            sender.finish()
        stored = sorted(map(Seen.of, records(url, own)))
        assert [(s.value, s.key, s.partition, s.headers) for s in stored] == [r[:4] for r in rows]
        assert name == "kcat" or [s.timestamp_ms for s in stored] == [r[4] for r in rows]
        with tailrace.Producer(url, compression="gzip") as native:
            native.send(own, odd, key=odd, headers=[("a", odd)], timestamp_ms=7, partition=0)
            native.send(own, None, key=b"gone", partition=1)
        expected = sorted(map(Seen.of, records(url, own)))
        with consumer(name, bootstrap, own) as reader:
            wait_until(lambda: len(reader.seen) >= len(expected))
            assert sorted(reader.seen) == expected

    for_each(scenario)


def test_every_codec_and_every_acks_is_stored_as_it_came(url, admin, bootstrap, topic):
    def scenario(name):
        admin.create_topic(own := f"{topic}-{name}")
        codecs = ["gzip"] * 3 if name == "kafkajs" else layout.CODECS[1:]
        sent = []
        for acks, codec in zip((0, 1, -1, -1), codecs, strict=False):
            with producer(name, bootstrap, own, acks=acks, compression_type=codec) as sender:
                sent.append(codec.encode() * 1000)
                sender.send(sent[-1])
                sender.finish()
            wait_until(lambda: values(url, own) == sent)
        with Wire(bootstrap) as kafka:
            batches = layout.split(memoryview(kafka.fetch(own, 0).records))
        assert [layout.CODECS[h.attributes & layout.CODEC_MASK] for h, _ in batches] == [*codecs]
        with consumer(name, bootstrap, own) as reader:
            wait_until(lambda: reader.values == sent)

    for_each(scenario)


def test_readers_step_over_aborted_compacted_and_tiered_ranges(url, admin, bootstrap, topic):
    tiered, ephemeral = {"tiered": True, "local_retention_ms": 0}, {"cleanup_policy": "ephemeral"}
    admin.create_topic(topic, cleanup_policy="compact", **tiered)
    admin.create_topic(live := f"{topic}-live", **ephemeral, ephemeral_buffer_bytes="64KiB")
    with tailrace.Producer(url, transactional_id=topic) as native:
        for turn in range(3):
            with native.transaction():
                native.send_many(topic, [b"%d" % turn] * 50, keys=numbered(turn, turn + 50))
            with contextlib.suppress(KeyError), native.transaction():
                native.send_many(topic, [bytes(1000)] * 3000, keys=numbered(0, 3000)).result()
                raise KeyError
            if turn == 1:
                admin.compact(topic)
    produce(url, topic, [b"last"], keys=[b"last"])
    produce(url, live, [b"x" * 1000] * 200 + [b"last"])

    def scenario(name):
        needs_telling = name in ("kafka-python", "aiokafka")
        options = {"isolation_level": "read_committed"} if needs_telling else {}
        for each in (topic, live):
            with consumer(name, bootstrap, each, **options) as reader:
                reader.await_value(b"last")
                assert reader.seen == list(map(Seen.of, records(url, each)))

    for_each(scenario)
    assert len(values(url, topic)) == 102


def test_a_group_shares_partitions_and_hands_them_on(url, admin, bootstrap, topic):
    def scenario(name):
        admin.create_topic(own := f"{topic}-{name}", partitions=2)

        def shares():
            with contextlib.suppress(tailrace.UnknownGroupError):
                group = admin.describe_group(own)
                return group.state == "stable" and [len(m.assignment) for m in group.members]

        def send(value):
            for partition in (0, 1):
                produce(url, own, [value], partition=partition)

        with consumer(name, bootstrap, own, group_id=own) as first:
            send(b"alone")
            wait_until(lambda: len(first.seen) == 2)
            with consumer(name, bootstrap, own, group_id=own) as second:
                wait_until(lambda: shares() == [1, 1])
                send(b"shared")
                wait_until(lambda: len(first.seen) == 3 and second.seen)
                first.stop()
                wait_until(lambda: shares() == [2])
                send(b"handed on")
                wait_until(lambda: len(second.seen) >= 3)
                second.stop()
                assert first.values == [b"alone", b"alone", b"shared"]
                assert second.values == [b"shared", b"handed on", b"handed on"]
        send(b"native")
        assert values(url, own, group=own) == [b"native"] * 2

    for_each(scenario)


def stream_through(fault, url, bootstrap, create):
    """Each client produces, idempotently, and consumes in a group, from before it to after."""
    before, after = (threading.Barrier(len(NAMES), each, 150) for each in (None, fault))

    def scenario(name):
        create(name)
        with (
            producer(name, bootstrap, name, enable_idempotence=True) as sender,
            consumer(name, bootstrap, name) as reader,
        ):
            padding = b"." * 2048 * (name == "kcat")  # It reads its input in blocks.
            sent = [value + padding for value in numbered(0, 120)]
            for value in sent[:40]:
                sender.send(value)
            reader.await_value(sent[30])
            before.wait()
            for value in sent[40:60]:
                sender.send(value)
            after.wait()
            for value in sent[60:]:
                sender.send(value)
            sender.finish()
            reader.await_value(sent[-1])
            assert values(url, name) == sent
            assert list(dict.fromkeys(reader.values)) == sent

    for_each(scenario)


def test_a_restart_loses_and_repeats_nothing():
    with tailrace.EmbeddedBroker(workers=1) as broker, tailrace.Admin(broker.url) as admin:
        stream_through(
            lambda: broker.restart(kill=True),
            broker.url,
            broker.bootstrap_servers,
            admin.create_topic,
        )


def assert_epochs_agree(topic, leader, addresses):
    """Each epoch ends where its last batch does, and no node names an earlier one."""
    ends, offset = {}, 0
    with Wire(leader) as kafka:
        while records := kafka.fetch(topic, offset).records:
            for header, _ in layout.split(memoryview(records)):
                offset = ends[header.epoch] = header.base_offset + header.last_offset_delta + 1
        assert [end_of_epoch(kafka, topic, epoch) for epoch in ends] == list(ends.items())
    for address in addresses:
        with Wire(address) as kafka:
            wait_until(lambda: leader_epoch(kafka, topic) >= max(ends))


def assert_nothing_can_be_moved(address, leaders):
    """Any node answers for any partition. Each topic has only partition 0."""

    def move(replicas):
        parts = [{"partition_index": number, "replicas": replicas} for number in (0, 1)]
        topics = [{"name": name, "partitions": parts} for name in leaders]
        found = kafka.call("AlterPartitionReassignments", topics=topics)
        assert not found.error_code
        return {t.name: [p.error_code.name for p in t.partitions] for t in found.responses}

    def for_all(code):
        return {name: [code, "unknown_topic_or_partition"] for name in leaders}

    with Wire(address) as kafka:
        for kind in (0, 1):  # These are a preferred and an unclean election.
            named = [{"topic": name, "partitions": [0, 1]} for name in leaders]
            found = kafka.call("ElectLeaders", election_type=kind, topic_partitions=named)
            assert {
                t.topic: [p.error_code.name for p in t.partition_result]
                for t in found.replica_election_results
            } == for_all("election_not_needed")
        assert move([2, 3]) == move([3, 2]) == for_all("invalid_replica_assignment")
        assert move(None) == for_all("no_reassignment_in_progress")
        listed = kafka.call("ListPartitionReassignments", topics=None)
        assert (listed.error_code.name, listed.topics) == ("none", ())
        wait_until(lambda: leaders_in(kafka.call("Metadata", topics=None)) == leaders)


def leaders_in(metadata):
    return {each.name: each.partitions[0].leader_id for each in metadata.topics}


def test_leaders_follow_sequencers_through_a_failover(tmp_path, need):
    need("etcd")
    with contextlib.ExitStack() as stack:
        cluster, addresses = cluster_with_gateways(tmp_path, stack)
        admin, victim = stack.enter_context(cluster.admin()), cluster.nodes[1]
        stream_through(victim.kill, cluster.url, ",".join(addresses), admin.create_topic)
        with Wire(addresses[2]) as kafka:
            found = kafka.call("Metadata", topics=None)
        assert sorted(broker.node_id for broker in found.brokers) == [2, 3]
        leaders = {name: cluster.sequencer(name).id for name in NAMES}
        assert leaders_in(found) == leaders
        for address in addresses[1:]:
            assert_nothing_can_be_moved(address, leaders)
        for name in NAMES:
            assert_epochs_agree(name, addresses[cluster.sequencer(name).id - 1], addresses[1:])
    assert not any("Traceback" in node.log for node in cluster.nodes.values())
