"""Kafka's admin clients."""

import contextlib
import dataclasses
import struct

import pytest
from confluent_kafka import ConsumerGroupState, ConsumerGroupTopicPartitions, KafkaException
from confluent_kafka import TopicPartition as Place
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
)
from kafka.admin import KafkaAdminClient

import tailrace
from loadtest.servers import free_port
from tests.kafka.wire import Wire
from tests.support import Raw, produce, producer_batch, values, wait_until


@pytest.fixture
def theirs(bootstrap):
    return AdminClient({"bootstrap.servers": bootstrap})


def only(futures):
    (future,) = futures.values()
    return future.result(60)


def refusal(futures):
    with pytest.raises(KafkaException) as raised:
        only(futures)
    return raised.value.args[0].name()


def test_a_topic_is_made_grown_trimmed_and_deleted(theirs, url, admin, topic):
    config = {"retention.ms": "86400000", "cleanup.policy": "delete,compact"}
    new = NewTopic(topic, 2, 1, config=config | {"message.timestamp.type": "CreateTime"})
    only(theirs.create_topics([new], validate_only=True))
    assert topic not in admin.list_topics()
    only(theirs.create_topics([new]))
    assert refusal(theirs.create_topics([new])) == "TOPIC_ALREADY_EXISTS"
    only(theirs.create_partitions([NewPartitions(topic, 9)], validate_only=True))
    only(theirs.create_partitions([NewPartitions(topic, 3)]))
    for count in (2, 3):
        assert (
            refusal(theirs.create_partitions([NewPartitions(topic, count)])) == "INVALID_PARTITIONS"
        )
    settings = admin.describe_topic(topic).settings
    assert (settings["retention_ms"], settings["cleanup_policy"]) == (86_400_000, "compact,delete")
    assert sorted(theirs.list_topics(timeout=60).topics[topic].partitions) == [0, 1, 2]
    produce(url, topic, [b"a", b"b", b"c"], keys=[b"1", b"2", b"3"], partition=0)
    assert only(theirs.delete_records([Place(topic, 0, 2)])).low_watermark == 2
    assert values(url, topic) == [b"c"]
    assert only(theirs.delete_records([Place(topic, 0, -1)])).low_watermark == 3
    only(theirs.delete_topics([topic]))
    assert topic not in admin.list_topics()
    assert refusal(theirs.delete_topics([topic])) == "UNKNOWN_TOPIC_OR_PART"


def test_a_topic_that_cannot_be_is_refused_by_its_cause(theirs, admin, topic):
    for error, new in [
        ("TOPIC_EXCEPTION", NewTopic("../x", 1, 1)),
        ("INVALID_PARTITIONS", NewTopic(topic, 20_000, 1)),
        ("INVALID_REPLICATION_FACTOR", NewTopic(topic, 1, 10)),
        ("INVALID_REPLICA_ASSIGNMENT", NewTopic(topic, 1, replica_assignment=[[0]])),
        ("INVALID_CONFIG", NewTopic(topic, 1, 1, config={"retention.ms": "soon"})),
        ("INVALID_CONFIG", NewTopic(topic, 1, 1, config={"preallocate": "perhaps"})),
        ("INVALID_CONFIG", NewTopic(topic, 1, config={"unclean.leader.election.enable": "true"})),
    ]:
        assert refusal(theirs.create_topics([new])) == error
    assert topic not in admin.list_topics()


@pytest.mark.filterwarnings("ignore:alter_configs has been deprecated")
def test_configs_are_described_and_altered_both_ways(theirs, admin, topic):
    def shown():
        entries = only(theirs.describe_configs([ConfigResource("topic", topic)])).values()
        return {entry.name: entry.value for entry in entries if not entry.is_default}

    def change(name, operation, value=None):
        entry = ConfigEntry(name, value, incremental_operation=AlterConfigOpType[operation])
        resource = ConfigResource("topic", topic, incremental_configs=[entry])
        return theirs.incremental_alter_configs([resource])

    admin.create_topic(topic, retention_ms="1h", segment_ms=5000)
    only(change("cleanup.policy", "APPEND", "compact"))
    only(change("segment.ms", "DELETE"))
    only(change("max.message.bytes", "SET", "1000"))
    assert refusal(change("cleanup.policy", "SET", "ephemeral")) == "INVALID_CONFIG"
    kept = {"cleanup.policy": "compact,delete", "remote.storage.enable": "false"}
    assert shown() == kept | {"retention.ms": "3600000", "max.message.bytes": "1000"}
    only(theirs.alter_configs([ConfigResource("topic", topic, {"retention.bytes": "5"})]))
    assert shown() == kept | {"retention.bytes": "5"}
    broker = only(theirs.describe_configs([ConfigResource("broker", "0")]))
    assert broker["log.retention.ms"].value == "604800000"


def test_groups_of_native_consumers_are_listed_described_and_deleted(theirs, url, admin, topic):
    produce(url, topic, [b"a"])
    with tailrace.Consumer(url, topic, group=topic) as consumer:
        assert consumer.poll(60)
        consumer.commit()
        listed = theirs.list_consumer_groups(states={ConsumerGroupState.STABLE}).result(60).valid
        assert topic in [group.group_id for group in listed]
        (member,) = only(theirs.describe_consumer_groups([topic])).members
        assert member.assignment.topic_partitions == [Place(topic, 0)]
        assert refusal(theirs.delete_consumer_groups([topic])) == "NON_EMPTY_GROUP"
    assert only(theirs.describe_consumer_groups([topic])).state == ConsumerGroupState.EMPTY
    offsets = only(theirs.list_consumer_group_offsets([ConsumerGroupTopicPartitions(topic)]))
    assert [(each.topic, each.offset) for each in offsets.topic_partitions] == [(topic, 1)]
    only(theirs.delete_consumer_groups([topic]))
    assert topic not in admin.list_groups()
    assert refusal(theirs.delete_consumer_groups([topic])) == "GROUP_ID_NOT_FOUND"


def test_the_cluster_is_described(theirs, kafka, bootstrap):
    described = theirs.describe_cluster().result(60)
    assert [f"{node.host}:{node.port}" for node in described.nodes] == [bootstrap]
    assert kafka.call("DescribeCluster").cluster_id == described.cluster_id


def test_kafka_pythons_admin_works_too(bootstrap, admin, topic):
    client = KafkaAdminClient(bootstrap_servers=bootstrap)
    client.create_topics({topic: {"num_partitions": 2, "replication_factor": 1}})
    client.create_partitions({topic: 3})
    assert len(client.describe_topics([topic])[0]["partitions"]) == 3
    client.delete_topics([topic])
    client.close()
    assert topic not in admin.list_topics()


def test_a_production_definition_is_taken_by_the_embedded_broker_and_not_by_serve(
    theirs, serve, topic
):
    new = NewTopic(topic, 1, 3, config={"min.insync.replicas": "2", "segment.index.bytes": "4096"})
    only(theirs.create_topics([new]))
    shown = only(theirs.describe_configs([ConfigResource("topic", topic)]))
    assert [shown[name].value for name in new.config] == ["2", "4096"]
    served = serve("--workers=1", "--set=kafka_listen=127.0.0.1:0", "--set=num_partitions=3")
    other = AdminClient({"bootstrap.servers": served.kafka})
    assert refusal(other.create_topics([new])) == "INVALID_REPLICATION_FACTOR"
    only(other.create_topics([NewTopic("by-default", -1, -1)]))
    produce(served.url, "by-use", [b"a"])
    topics = other.list_topics(timeout=60).topics
    assert [len(topics[name].partitions) for name in ("by-default", "by-use")] == [3, 3]


def test_the_first_version_of_create_topics_is_answered(kafka, admin, topic):
    name = len(topic).to_bytes(2) + topic.encode()
    request = (
        struct.pack(">hhihi", 19, 1, 7, -1, 1) + name + struct.pack(">ihiiib", 2, 1, 0, 0, 9, 0)
    )
    kafka.socket.sendall(len(request).to_bytes(4) + request)
    assert kafka.read_frame() == struct.pack(">ii", 7, 1) + name + struct.pack(">hh", 0, -1)
    assert len(admin.describe_topic(topic).partitions) == 2


def test_a_client_that_connects_during_the_start_is_kept_waiting(serve):
    def connect():
        with contextlib.suppress(ConnectionRefusedError):
            return connections.append(Wire(address)) or True

    address, connections = f"127.0.0.1:{free_port()}", []
    serve("--workers=2", f"--set=kafka_listen={address}", wait=False)
    wait_until(connect, 120)
    with connections[0] as early:
        assert early.call("Metadata", topics=None).brokers


def test_the_offsets_of_a_tiered_topic_say_where_its_records_are(kafka, url, admin, topic):
    def offsets():
        asked = [
            [{"name": topic, "partitions": [{"timestamp": each}]}] for each in (-2, -4, -5, -6)
        ]
        return [kafka.call("ListOffsets", topics=t).topics[0].partitions[0].offset for t in asked]

    admin.create_topic(topic, tiered=True, local_retention_ms=-1, cleanup_policy="compact")
    assert offsets() == [0, 0, -1, -1]
    produce(url, topic, [b"a", b"b"], keys=[b"1", b"2"])
    admin.compact(topic)  # It uploads first.
    assert offsets() == [0, 0, 1, 2]


def test_a_page_has_at_most_two_thousand_partitions_and_the_next_has_the_rest(kafka, admin, topic):
    def page(**fields):
        asked = {"topics": [{"name": topic}], "response_partition_limit": 2**31 - 1}
        found = kafka.call("DescribeTopicPartitions", **asked, **fields)
        return [each.partition_index for each in found.topics[0].partitions], found.next_cursor

    admin.create_topic(topic, partitions=2001)
    numbers, cursor = page()
    assert (numbers, cursor.topic_name) == (list(range(2000)), topic)
    assert page(cursor=dataclasses.asdict(cursor)) == ([2000], None)
    admin.delete_topic(topic)


@pytest.mark.slow
@pytest.mark.parametrize("partitions", [1, 2], ids=["one worker", "two workers"])
def test_one_answer_describes_at_most_a_hundred_thousand_producers(
    kafka, url, admin, topic, partitions
):
    """A partition counts each time that it is named, which saves making so many producers."""
    admin.create_topic(topic, partitions=partitions)
    batches = [producer_batch([b"v"], producer_id, 0, 0) for producer_id in range(1000)]
    with Raw(url) as raw:
        for number in range(partitions):
            parts = [{"topic": topic, "partition": number}] * len(batches)
            raw.call("produce", *batches, parts=parts, format="batch")
    asked = [{"name": topic, "partition_indexes": [n % partitions for n in range(101)]}]
    found = kafka.call("DescribeProducers", topics=asked).topics[0].partitions
    outcomes = [(each.error_code.name, len(each.active_producers)) for each in found]
    assert outcomes == [("none", 1000)] * 100 + [("policy_violation", 0)]
    assert "fewer partitions" in found[-1].error_message
