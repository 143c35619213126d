"""Transactions of Kafka's clients, which keep one producer id and epoch through them all."""

import asyncio
import contextlib

import psutil
import pytest
from aiokafka import AIOKafkaProducer
from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from kafka import KafkaProducer
from kafka.errors import KafkaError as KafkaPythonError

import tailrace
from tailrace._protocol.records import layout
from tests.kafka.support import Alias
from tests.kafka.wire import Wire
from tests.support import info, produce, values, wait_until


def test_each_python_client_commits_and_aborts(url, admin, bootstrap, topic):
    admin.create_topic(topic)
    turns = [(b"1", "commit"), (b"2", "abort"), (b"3", "commit")]
    for client in (
        Producer({"bootstrap.servers": bootstrap, "transactional.id": topic}),
        KafkaProducer(bootstrap_servers=bootstrap, transactional_id=topic),
    ):
        client.init_transactions()
        for value, outcome in turns:
            client.begin_transaction()
            (getattr(client, "produce", None) or client.send)(topic, value)
            client.flush()
            getattr(client, f"{outcome}_transaction")()
    client.close()

    async def with_aiokafka():
        async with AIOKafkaProducer(bootstrap_servers=bootstrap, transactional_id=topic) as client:
            for value, outcome in turns:
                await client.begin_transaction()
                await client.send_and_wait(topic, value)
                await getattr(client, f"{outcome}_transaction")()

    asyncio.run(with_aiokafka())
    assert values(url, topic) == [b"1", b"3"] * 3
    assert values(url, topic, isolation="read_uncommitted") == [b"1", b"2", b"3"] * 3


@pytest.mark.slow
def test_a_pipeline_is_exactly_once_through_kills_and_a_zombie_is_fenced():
    with tailrace.EmbeddedBroker(workers=2) as broker:
        produce(broker.url, "in", sent := [b"%d" % n for n in range(60)])
        where = {"bootstrap.servers": broker.bootstrap_servers, "log_level": 0}
        where["metadata.recovery.strategy"] = "none"  # docs/kafka.md says why.
        reader = Consumer(
            where | {"group.id": "g", "auto.offset.reset": "earliest", "enable.auto.commit": False}
        )
        reader.subscribe(["in"])
        writer = Producer(where | {"transactional.id": "etl"})
        writer.init_transactions(60)
        for turn in range(6):
            writer.begin_transaction()
            for number in range(10):
                while (record := reader.poll(60)).error():
                    pass
                writer.produce("out", record.value())
                if (turn, number) in ((1, 5), (3, 5)):
                    writer.flush(60)
                    broker.restart(kill=True)
            places = reader.position(reader.assignment())
            writer.send_offsets_to_transaction(places, reader.consumer_group_metadata(), 60)
            writer.commit_transaction(60)
        reader.close()
        writer.begin_transaction()
        writer.produce("out", b"zombie")
        writer.flush(60)
        Producer(where | {"transactional.id": "etl"}).init_transactions(60)
        with pytest.raises(KafkaException) as raised:
            writer.commit_transaction(60)
        assert raised.value.args[0].code() == KafkaError._FENCED
        assert values(broker.url, "out") == sent
        with tailrace.Admin(broker.url) as admin:
            assert admin.describe_group("g").partitions[0].committed_offset == 60


def test_a_late_batch_opens_no_transaction_and_a_repeat_is_stored_once(kafka, url, admin, topic):
    admin.create_topic(topic)
    alias = Alias(kafka, topic)
    assert alias.send(topic, b"early", 0) == "transaction_abortable"
    assert (alias.add(topic), alias.send(topic, b"a", 0)) == ("none", 0)
    open_now = kafka.fetch(topic, 0, isolation_level=1)
    assert (open_now.records, open_now.last_stable_offset, open_now.high_watermark) == (b"", 0, 1)
    assert b"a" in kafka.fetch(topic, 0, isolation_level=0).records
    assert [alias.end(c) for c in (True, True, False)] == ["none", "none", "invalid_txn_state"]
    assert alias.send(topic, b"late", 1) == "transaction_abortable"
    assert alias.commit_offset(topic, topic, 1, add=False) == "invalid_txn_state"
    assert (alias.add(topic), alias.send(topic, b"a", 0), alias.send(topic, b"b", 1)) == (
        "none",
        0,
        2,
    )
    assert alias.end(True) == "none"
    assert values(url, topic, isolation="read_uncommitted") == [b"a", b"b"]
    assert admin.describe_topic(topic).partitions[0].end_offset == 4


@pytest.mark.parametrize("by", ["time-out", "operator"])
def test_after_an_abort_from_outside_nothing_commits_until_the_client_aborts(
    kafka, url, admin, topic, by
):
    admin.create_topic(topic)
    alias = Alias(kafka, topic, 1000 if by == "time-out" else 60_000)
    assert (alias.add(topic), alias.send(topic, b"first half", 0)) in [
        ("none", 0),
        ("none", "invalid_producer_epoch"),
    ]
    if by == "operator":
        admin.abort_transaction(topic)
    wait_until(lambda: topic not in [each.transactional_id for each in admin.list_transactions()])
    refusals = alias.add(topic), alias.send(topic, b"second half", 1), alias.end(True)
    assert refusals == ("invalid_producer_epoch",) * 3
    assert (alias.end(False), alias.add(topic)) == ("none", "none")
    assert values(url, topic) == []


def test_only_the_present_producer_can_renew_its_id(kafka, topic):
    old, new = Alias(kafka, topic), Alias(kafka, topic)
    assert old.init(producer_id=old.id).error_code.name == "producer_fenced"
    assert old.init(version=3, producer_id=old.id).error_code.name == "invalid_producer_epoch"
    renewed, repeated = (new.init(producer_id=new.id).producer_id for _ in "12")
    assert renewed == repeated != new.id
    assert new.end(False) == "producer_fenced"
    assert Alias(kafka, topic, 10**8).init().error_code.name == "invalid_transaction_timeout"


def test_kafka_pythons_zombie_does_not_take_its_id_back(url, admin, bootstrap, topic):
    def begun(value):
        client = KafkaProducer(bootstrap_servers=bootstrap, transactional_id=topic)
        stack.callback(client.close, 5)
        client.init_transactions()
        client.begin_transaction()
        client.send(topic, value).get(60)
        return client

    def is_fenced(client):
        try:
            client.abort_transaction()
            client.begin_transaction()
        except KafkaPythonError as error:
            return "ProducerFenced" in repr(error)

    admin.create_topic(topic)
    with contextlib.ExitStack() as stack:
        zombie, successor = begun(b"zombie"), begun(b"successor")
        with pytest.raises(KafkaPythonError):
            zombie.send(topic, b"late").get(60)
        wait_until(lambda: is_fenced(zombie), 20)
        successor.commit_transaction()
    assert values(url, topic) == [b"successor"]


def test_offsets_in_an_open_transaction_are_unstable(kafka, admin, topic):
    def committed(**fields):
        asked = [{"name": topic, "partition_indexes": [0]}]
        (found,) = (
            kafka.call("OffsetFetch", group_id=topic, topics=asked, **fields).topics[0].partitions
        )
        return found.error_code.name if found.error_code else found.committed_offset

    admin.create_topic(topic)
    alias = Alias(kafka, topic)
    for outcome, afterwards in ((False, -1), (True, 5)):
        assert alias.commit_offset(topic, topic, 5) == "none"
        assert (committed(), committed(require_stable=True)) == (-1, "unstable_offset_commit")
        assert alias.end(outcome) == "none"
        assert committed(require_stable=True) == afterwards


def test_an_ephemeral_topic_refuses_a_transaction(kafka, admin, topic):
    admin.create_topic(topic, cleanup_policy="ephemeral", ephemeral_buffer_bytes="1MiB")
    assert Alias(kafka, topic).add(topic) == "invalid_request"


def test_sequences_outlive_a_worker_and_the_last_epoch(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "from tailrace.workers.transactions import coordinator\ncoordinator._LAST_EPOCH = 2\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with tailrace.EmbeddedBroker(workers=1) as broker, Wire(broker.bootstrap_servers) as kafka:
        produce(broker.url, "t", [b"plain"])
        alias = Alias(kafka, "etl")
        for number in range(8):
            assert alias.add("t") == "none"
            if number == 4:
                psutil.Process(info(broker.url).workers[0].pid).kill()
                wait_until(lambda: alias.send("t", b"3", 3) == 7)
            assert alias.send("t", b"%d" % number, number) == 1 + 2 * number
            assert alias.end(number != 5) == "none"
        assert values(broker.url, "t") == [b"plain", b"0", b"1", b"2", b"3", b"4", b"6", b"7"]
        stored = memoryview(kafka.fetch("t", 1).records)
    assert len({header.producer_id for header, _ in layout.split(stored)}) == 3
