"""Share groups (KIP-932) on queues. The differential test has their usual answers."""

import contextlib
import os
import signal
import time

import pytest
from confluent_kafka import AcknowledgeType, Producer, ShareConsumer
from kafka.record.memory_records import MemoryRecords

import tailrace
from tests.kafka.differential.probe import Probe, codes_in
from tests.kafka.differential.shares import (
    ACCEPT,
    GAP,
    REJECT,
    RELEASE,
    RENEW,
    Sharer,
    configure,
    prepare,
    send,
    start_offsets,
)
from tests.support import info, produce, values, wait_until


@pytest.fixture
def p(bootstrap, topic):
    made = Probe(bootstrap, topic)
    with made.wire:
        yield made


def share_consumer(bootstrap, group, topics, mode="implicit"):
    options = {"bootstrap.servers": bootstrap, "group.id": group}
    made = ShareConsumer(options | {"share.acknowledgement.mode": mode})
    made.subscribe(topics)
    return contextlib.closing(made)


def is_done(admin, topic, group):
    found = admin.describe_queue(topic, group)
    return not (found.ready or found.in_flight)


def test_confluent_kafka_and_a_native_worker_share_the_jobs_of_many_topics(
    url, admin, bootstrap, p
):
    def poll():
        for record in consumer.poll(0.1):
            seen.append(record.value())
        return len(seen) >= len(sent)

    topics, seen = [p.name, *(f"{p.name}-{n}" for n in range(10))], []
    configure(p, share_auto_offset_reset="earliest")
    sent = [b"%d" % n for n in range(3000)]
    for name in topics:
        admin.create_topic(name, partitions=3)
    produce(url, p.name, sent)
    with tailrace.Queue(url, p.name, group=p.name) as queue:
        for job in queue.take(max_jobs=7):
            seen.append(job.value)
            job.ack()
    with share_consumer(bootstrap, p.name, topics) as consumer:
        wait_until(poll)
        for name in topics:  # There are more topics and workers than a session watches.
            produce(url, name, [name.encode()])
            sent.append(name.encode())
        wait_until(poll)
        assert not any(consumer.commit_sync().values())
        described = admin.describe_group(p.name)
        assert (len(described.members), described.partitions) == (1, [])  # It has no lag to show.
    assert sorted(seen) == sorted(sent)
    assert all(is_done(admin, name, p.name) for name in topics)


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_a_record_comes_whole_and_a_rejected_one_comes_again_after_a_redrive(
    url, admin, bootstrap, p, codec
):
    def poll(count):
        for record in consumer.poll(0.1):
            seen.append((record.offset(), record.key(), record.value(), record.headers()))
            is_bad = record.offset() == 1 and count == 3
            consumer.acknowledge(
                record, AcknowledgeType.REJECT if is_bad else AcknowledgeType.ACCEPT
            )
        assert not any(consumer.commit_sync().values())
        return len(seen) >= count

    prepare(p)
    sent, seen = [(n, b"k%d" % n, bytes(999), [("h", b"%d" % n)]) for n in range(3)], []
    producer = Producer({"bootstrap.servers": bootstrap, "compression.type": codec})
    for _, key, value, headers in sent:
        producer.produce(p.name, value, key, headers=headers)
    assert producer.flush(60) == 0
    with share_consumer(bootstrap, p.name, [p.name], "explicit") as consumer:
        wait_until(lambda: poll(3))
        assert values(url, f"{p.name}.{p.name}.dead") == [bytes(999)]
        assert admin.redrive(p.name, p.name) == 1
        wait_until(lambda: poll(4))
    assert seen == [*sent, sent[1]]


def test_a_response_has_only_the_acquired_records_of_the_sessions_partitions(url, p):
    topic_id = prepare(p, partitions=3)
    for partition in range(3):
        produce(url, p.name, [b"%d" % n for n in range(1000)], partition=partition)
    with Sharer(p, topic_id, [2]).join() as sharer:
        assert [offset for offset, _, _ in sharer.take(10)] == list(range(10))
        sharer.ack((0, 9, *[ACCEPT, RELEASE] * 5))
        (topic,) = sharer.call("ShareFetch", max_records=8).responses
        (part,) = topic.partitions
    runs = [(r.first_offset, r.last_offset, r.delivery_count) for r in part.acquired_records]
    assert (part.partition_index, runs) == (2, [*((n, n, 2) for n in (1, 3, 5, 7, 9)), (10, 12, 1)])
    batch = MemoryRecords(bytes(part.records)).next_batch()
    assert batch.validate_crc()
    assert [record.offset for record in batch] == [1, 3, 5, 7, 9, 10, 11, 12]
    assert start_offsets(p) == [(0, 0), (1, 0), (2, 1)]


def test_a_fetch_acquires_at_most_ten_thousand_records_and_the_next_gets_the_rest(url, p):
    topic_id = prepare(p)
    produce(url, p.name, [b"v"] * 10_001)
    with Sharer(p, topic_id).join() as sharer:
        first = wait_until(lambda: sharer.fetch(max_records=2**31 - 1))
        assert [offset for offset, _, _ in first] == list(range(10_000))
        assert sharer.take(1) == [(10_000, 1, b"v")]


def test_a_lock_runs_out_unless_it_is_renewed(p):
    topic_id = prepare(p, b"renewed", b"left", share_record_lock_duration_ms="3000")
    with Sharer(p, topic_id).join() as first, Sharer(p, topic_id).join() as second:
        first.take(2)
        again = wait_until(lambda: first.ack((0, 0, RENEW), is_renew_ack=True) or second.fetch())
        assert again == [(1, 2, b"left")]
        assert first.ack((1, 1, ACCEPT)) == {"invalid_record_state"}
        assert not first.ack((0, 0, ACCEPT))
        assert not second.ack((1, 1, ACCEPT))
        for late in (RELEASE, REJECT):
            assert first.ack((1, 1, late)) == {"invalid_record_state"}


def test_no_way_to_give_a_record_up_loses_it(url, p):
    letters = f"{p.name}-letters"
    configs = {"share_delivery_count_limit": "1", "errors_deadletterqueue_topic_name": letters}
    with Sharer(p, prepare(p, b"gap", b"released", b"rejected", **configs)).join() as sharer:
        sharer.take(3)
        assert not sharer.ack((0, 2, GAP, RELEASE, REJECT))
    assert values(url, letters) == [b"gap", b"released", b"rejected"]


def test_a_group_may_have_a_name_that_no_topic_could_have(url, admin, p):
    with Sharer(p, p.create(), group="é/" * 100).join() as sharer:
        send(p, b"bad")
        sharer.take(1)
        assert not sharer.ack((0, 0, REJECT))
    (letters,) = (name for name in admin.list_topics() if name.startswith(f"{p.name}."))
    assert values(url, letters) == [b"bad"]


def test_a_group_begins_by_a_duration_and_passes_deleted_and_aborted_records(url, admin, p):
    topic_id, now_ms = p.create(), int(time.time() * 1000)
    configure(p, share_auto_offset_reset="by_duration:PT1H")
    with tailrace.Producer(url) as producer:
        for minutes in (90, 30, 20):
            producer.send(p.name, b"%d" % minutes, timestamp_ms=now_ms - minutes * 60_000)
    with Sharer(p, topic_id).join() as sharer:
        assert start_offsets(p) == [(0, 1)]
        admin.delete_records(p.name, 0, 2)
        with (
            tailrace.Producer(url, transactional_id=p.name) as producer,
            contextlib.suppress(ZeroDivisionError),
            producer.transaction(),
        ):
            producer.send(p.name, b"aborted").result()
            raise ZeroDivisionError
        produce(url, p.name, [b"last"])
        assert [value for _, _, value in sharer.take(2)] == [b"20", b"last"]


def test_an_acknowledgement_of_more_than_any_member_holds_is_refused_at_once(p):
    with Sharer(p, prepare(p, b"a")).join() as sharer:
        sharer.take(1)
        assert sharer.ack((0, 2**62, ACCEPT)) == {"invalid_record_state"}
        assert sharer.ack((-5, 0, ACCEPT)) == {"invalid_request"}
        assert not sharer.ack((0, 0, ACCEPT))


def test_deleting_a_group_of_consumers_spares_the_queue_of_its_name(url, admin, p):
    produce(url, p.name, [b"a"])
    tailrace.Queue(url, p.name, group=p.name).close()
    p.call("OffsetCommit", group_id=p.name, topics=p.offsets(1))
    for is_left in (True, False):
        assert not codes_in(p.call("DeleteGroups", groups_names=[p.name]))
        assert ((p.name, p.name) in admin.list_queues()) is is_left
    assert codes_in(p.call("DeleteGroups", groups_names=[p.name])) == {"group_id_not_found"}


def test_a_topic_that_is_made_after_the_join_is_read_from_its_start(p):
    with Sharer(p, None) as sharer:
        assert sharer.beat() == 0
        sharer.topic_id = p.create()
        send(p, b"first")
        assert sharer.join().take(1) == [(0, 1, b"first")]


def test_a_queue_with_workers_or_redriven_jobs_is_neither_deleted_nor_restarted(url, admin, p):
    def alter():
        topics = [{"topic_name": p.name, "partitions": [{"partition_index": 1}]}]
        return codes_in(p.call("AlterShareGroupOffsets", group_id=p.name, topics=topics))

    p.create(partitions=2)
    send(p, b"a")
    with tailrace.Queue(url, p.name, group=p.name) as queue:
        (job,) = queue.take(timeout=60)
        assert (
            alter()
            == codes_in(p.call("DeleteGroups", groups_names=[p.name]))
            == {"non_empty_group"}
        )
        job.reject()
    assert admin.redrive(p.name, p.name) == 1
    assert alter() == {"invalid_request"}
    assert admin.describe_queue(p.name, p.name).ready == 1


def test_members_configs_and_acknowledgements_outlast_kills():
    with tailrace.EmbeddedBroker(workers=1) as broker:
        p = Probe(broker.bootstrap_servers, "t")
        topic_id = prepare(p, b"a", b"b", b"c", share_delivery_count_limit="7")
        with p.wire, Sharer(p, topic_id).join() as sharer:
            sharer.take(3)
            assert not sharer.ack((0, 0, ACCEPT))
            os.kill(info(broker.url).workers[0].pid, signal.SIGKILL)
            assert [value for _, _, value in sharer.take(2)] == [b"b", b"c"]
            assert not sharer.ack((1, 1, ACCEPT))
        broker.restart(kill=True)
        sharer.probe = p = Probe(broker.bootstrap_servers, "t")
        with p.wire, Sharer(p, topic_id) as other:
            sharer.beat("after the restart")
            assert p.steps == {"after the restart": set()}
            assert [value for _, _, value in other.take(1)] == [b"c"]
            resource = {"resource_type": 32, "resource_name": "t"}
            (found,) = p.call("DescribeConfigs", resources=[resource]).results
    assert {c.name: c.value for c in found.configs}["share.delivery.count.limit"] == "7"
