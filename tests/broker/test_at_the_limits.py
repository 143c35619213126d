"""Brokers that hold as much as the limits allow, under the longest names."""

import confluent_kafka
import pytest
from kio.schema.consumer_protocol_assignment.v0 import ConsumerProtocolAssignment

import tailrace
from tailrace._protocol.limits import (
    MAX_PARTITIONS,
    MAX_SUBSCRIBED_TOPICS,
    MAX_TOPIC_NAME,
    MAX_TOPICS,
)
from tailrace.broker.kafka.codec import Fields
from tailrace.broker.kafka.group_admin import _embedded
from tailrace.workers import catalog, durable
from tailrace.workers.api.data_directory import DataDirectory
from tailrace.workers.api.topics import Topic
from tests.kafka.support import Alias
from tests.kafka.wire import Wire
from tests.support import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

PATIENCE = 900
WIDE = "w" * MAX_TOPIC_NAME
EVERY = list(range(MAX_PARTITIONS))


def offsets(offset):
    partitions = [{"partition_index": n, "committed_offset": offset} for n in EVERY]
    return [{"name": WIDE, "partitions": partitions}]


def codes(response):
    return {each.error_code.name for each in response.topics[0].partitions}


def read_and_commit_as_kafka(kafka):
    """Call by call, since a run with librdkafka takes minutes over this many partitions."""
    assert len(kafka.call("Metadata", topics=[{"name": WIDE}]).topics[0].partitions) == len(EVERY)
    joined = kafka.call(
        "JoinGroup",
        3,
        group_id="kafka",
        session_timeout=PATIENCE * 1000,
        rebalance_timeout=PATIENCE * 1000,
        protocol_type="consumer",
        protocols=[{"name": "range"}],
    )
    member = {"group_id": "kafka", "member_id": joined.member_id}
    held = [Fields(topic=WIDE, partitions=EVERY)]
    share = _embedded(ConsumerProtocolAssignment, assigned_partitions=held)
    shares = [{"member_id": joined.member_id, "assignment": share}]
    synced = kafka.call(
        "SyncGroup", **member, generation_id=joined.generation_id, assignments=shares
    )
    assert synced.assignment == share
    asked = [{"partition": n, "partition_max_bytes": 2**20} for n in EVERY]
    fetched = kafka.call("Fetch", max_bytes=2**24, topics=[{"topic": WIDE, "partitions": asked}])
    assert all(b"%d" % p.partition_index in p.records for p in fetched.responses[0].partitions)
    generation = {"generation_id_or_member_epoch": joined.generation_id}
    assert codes(kafka.call("OffsetCommit", **member, **generation, topics=offsets(1))) == {"none"}
    assert not kafka.call("LeaveGroup", 0, **member).error_code


def write_and_commit_in_a_kafka_transaction(kafka):
    producer = Alias(kafka, "kafka", PATIENCE * 1000)
    assert producer.add(WIDE) == "none"
    assert producer.send(WIDE, b"last", 0) == 2
    named = {"transactional_id": "kafka", "producer_id": producer.id, "group_id": "kafka"}
    assert not kafka.call("AddOffsetsToTxn", **named).error_code
    assert codes(kafka.call("TxnOffsetCommit", **named, topics=offsets(0))) == {"none"}
    wait_until(lambda: producer.end(True) == "none")


def committed(admin, group):
    return [partition.committed_offset for partition in admin.describe_group(group).partitions]


def test_the_widest_topic_works_under_the_longest_name():
    with (
        tailrace.EmbeddedBroker(workers=1) as broker,
        tailrace.Admin(broker.url, timeout=PATIENCE) as admin,
    ):
        admin.create_topic(WIDE, partitions=MAX_PARTITIONS)
        with (
            tailrace.Producer(
                broker.url,
                transactional_id="native",
                transaction_timeout=PATIENCE,
                delivery_timeout=PATIENCE,
            ) as producer,
            tailrace.Consumer(broker.url, WIDE, group="native", timeout=PATIENCE) as consumer,
        ):
            with producer.transaction():
                for number in EVERY:
                    producer.send(WIDE, b"%d" % number, partition=number)
            with producer.transaction(consumer):
                records = list(consumer.read_to_end())
        assert sorted(int(record.value) for record in records) == EVERY
        assert min(committed(admin, "native")) >= 1
        assert [p.end_offset for p in admin.describe_topic(WIDE).partitions] == [2] * len(EVERY)

        with Wire(broker.bootstrap_servers) as kafka:
            kafka.socket.settimeout(PATIENCE)
            read_and_commit_as_kafka(kafka)
            assert committed(admin, "kafka") == [1] * len(EVERY)
            write_and_commit_in_a_kafka_transaction(kafka)

        broker.restart(kill=True)
        assert committed(admin, "kafka") == [0] * len(EVERY)
        with tailrace.Consumer(broker.url, WIDE, group="native", timeout=PATIENCE) as consumer:
            assert [record.value for record in consumer.read_to_end()] == [b"last"]


def test_the_most_topics_work_under_the_longest_names(tmp_path):
    names = [f"{number:0{MAX_TOPIC_NAME}}" for number in range(MAX_TOPICS)]
    directory = DataDirectory(tmp_path)  # Written here, since each creation would be a sync.
    catalog.prepare(directory)
    prepared = catalog.load(directory)
    for name in names[:-1]:
        prepared.version += 1
        prepared.topics[name] = Topic(name, prepared.version, 1, {})
    durable.save(directory.catalog, prepared)
    some = names[-MAX_SUBSCRIBED_TOPICS:]
    with (
        tailrace.EmbeddedBroker(tmp_path, workers=2) as broker,
        tailrace.Admin(broker.url, timeout=PATIENCE) as admin,
    ):
        admin.create_topic(names[-1])
        assert admin.list_topics() == names
        with Wire(broker.bootstrap_servers) as kafka:
            for asked in (None, [{"name": name} for name in names]):
                found = kafka.call("Metadata", topics=asked).topics
                assert [topic.name for topic in found if topic.partitions] == names
        with tailrace.Producer(broker.url, delivery_timeout=PATIENCE) as producer:
            for name in some:
                producer.send(name, b"x")
        for topics, group in ((names, None), (some, "native")):
            with tailrace.Consumer(broker.url, *topics, group=group, timeout=PATIENCE) as consumer:
                assert sorted(record.topic for record in consumer.read_to_end()) == some
                if group:
                    consumer.commit()
        assert committed(admin, "native") == [1] * len(some)
        settings = {"group.id": "kafka", "auto.offset.reset": "earliest"}
        consumer = confluent_kafka.Consumer(
            {"bootstrap.servers": broker.bootstrap_servers, **settings}
        )
        consumer.subscribe(some)
        assert sorted(each.topic() for each in consumer.consume(len(some), PATIENCE)) == some
        consumer.close()
