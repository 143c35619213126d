"""What the gateway's tests share."""

import contextlib

import psutil

from loadtest.cluster import Cluster
from loadtest.servers import free_port
from tailrace._protocol.records import layout
from tailrace.broker.kafka.topic_ids import uuid_of
from tests.kafka.wire import producing
from tests.support import kafka_batch, producer_batch


def batch(*batch_values):
    return kafka_batch([(1, b"k", value, []) for value in batch_values])


def batch_epochs(records):
    return [header.epoch for header, _ in layout.split(memoryview(records))]


def leader_epoch(kafka, topic):
    return kafka.call("Metadata", topics=[{"name": topic}]).topics[0].partitions[0].leader_epoch


def end_of_epoch(kafka, topic, epoch, current_epoch=-1, partition=0):
    """Return the epoch and its end, or the error's name."""
    part = {"partition": partition, "leader_epoch": epoch, "current_leader_epoch": current_epoch}
    asked = {"replica_id": -1, "topics": [{"topic": topic, "partitions": [part]}]}
    (found,) = kafka.call("OffsetForLeaderEpoch", **asked).topics[0].partitions
    return found.error_code.name if found.error_code else (found.leader_epoch, found.end_offset)


def gateways_of(broker):
    """In the order of their start."""
    found = []
    for child in psutil.Process(broker.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] * ("tailrace.broker.kafka" in child.cmdline())
    return sorted(found, key=lambda each: (each.create_time(), each.pid))


def cluster_with_gateways(folder, stack, setting="kafka_listen"):
    """Return three settled nodes, and the addresses of their gateways."""
    cluster = Cluster(folder, stack)
    cluster.nodes |= {number: cluster.node(number) for number in (1, 2, 3)}
    for node in cluster.nodes.values():
        node.launch(**{setting: f"127.0.0.1:{free_port()}"})
    for node in cluster.nodes.values():
        node.await_ready()
    cluster.await_settled()
    return cluster, [node.settings[setting] for node in cluster.nodes.values()]


def gateway_of(broker):
    (gateway,) = gateways_of(broker)
    return gateway


_PARTITION = dict.fromkeys(("index", "partition", "partition_index", "committed_offset"), 0)
_TOPIC = {"name": "fuzzed", "topic": "fuzzed", "partitions": [_PARTITION], "partition_indexes": [0]}
_FIELDS = {
    **producing("fuzzed", batch(b"x")),
    **dict.fromkeys(("group_id", "key", "protocol_type", "transactional_id"), "fuzzed"),
    **dict.fromkeys(("session_timeout", "rebalance_timeout", "transaction_timeout"), 100),
    **dict.fromkeys(("groups", "groups_names", "topic_names"), ("fuzzed-too",)),
    **dict.fromkeys(("group_ids", "transactional_ids", "coordinator_keys"), ("fuzzed",)),
    "topics": [_TOPIC],
    "v3_and_below_topics": [{"name": "fuzzed", "partitions": [0]}],
    "protocols": [{"name": "range", "metadata": b"\0\0\0\0\0\1\0\1t\xff\xff\xff\xff"}],
    "assignments": [{"member_id": "m", "assignment": bytes(10)}],
    "members": [{"member_id": "m"}],
    "resources": [
        {"resource_type": 2, "resource_name": "fuzzed", "configs": [{"name": "a", "value": "1"}]}
    ],
}
_NUMBERED = [{"topic": "fuzzed", "partitions": [0]}]
_SHARED = {"topic_id": uuid_of(4), "partitions": [{}]}
_OTHER_FIELDS = {
    "OffsetForLeaderEpoch": {"topics": [{"topic": "fuzzed", "partitions": [{"leader_epoch": 1}]}]},
    "DescribeLogDirs": {"topics": _NUMBERED},
    "ElectLeaders": {"topic_partitions": _NUMBERED},
    "ConsumerGroupHeartbeat": {
        "member_id": "m",
        "topic_partitions": [],
        "subscribed_topic_regex": "f.*",
    },
    "ShareGroupHeartbeat": {"member_id": "m", "subscribed_topic_names": ["fuzzed"]},
    "ShareFetch": {"member_id": "m", "max_records": 1, "topics": [_SHARED]},
    "ShareAcknowledge": {"member_id": "m", "share_session_epoch": 1, "topics": [_SHARED]},
    "DescribeShareGroupOffsets": {"groups": [{"group_id": "fuzzed", "topics": None}]},
    "AlterShareGroupOffsets": {"topics": [{"topic_name": "fuzzed", "partitions": [{}]}]},
    "DeleteShareGroupOffsets": {"topics": [{"topic_name": "fuzzed"}]},
    "DescribeTopicPartitions": {"cursor": {"topic_name": "f"}},
    "OffsetFetch": {"groups": [{"group_id": "fuzzed", "topics": [_TOPIC]}]},
    "DeleteTopics": {"topics": [{"name": "fuzzed-too"}]},
}


def fields_of(api):
    """With these, a request of any call has something to work on."""
    return _FIELDS | _OTHER_FIELDS.get(api, {})


class Alias:
    """A transactional producer, call by call."""

    def __init__(self, kafka, name, timeout_ms=60_000):
        self.kafka, self.name, self.timeout_ms = kafka, name, timeout_ms
        self.id = self.init().producer_id

    def init(self, **fields):
        return self.kafka.call(
            "InitProducerId",
            transactional_id=self.name,
            transaction_timeout=self.timeout_ms,
            **fields,
        )

    def _call(self, api, **fields):
        return self.kafka.call(api, transactional_id=self.name, producer_id=self.id, **fields)

    def add(self, topic):
        response = self.kafka.call(
            "AddPartitionsToTxn",
            v3_and_below_transactional_id=self.name,
            v3_and_below_producer_id=self.id,
            v3_and_below_topics=[{"name": topic, "partitions": [0]}],
        )
        return (
            response.results_by_topic_v3_and_below[0]
            .results_by_partition[0]
            .partition_error_code.name
        )

    def send(self, topic, value, sequence):
        batch = producer_batch([value], self.id, 0, sequence, transactional=True)
        return self.kafka.produce(topic, batch, transactional_id=self.name)

    def commit_offset(self, group, topic, offset, *, add=True):
        assert not (add and self._call("AddOffsetsToTxn", group_id=group).error_code)
        topics = [{"name": topic, "partitions": [{"committed_offset": offset}]}]
        response = self._call("TxnOffsetCommit", group_id=group, topics=topics)
        return response.topics[0].partitions[0].error_code.name

    def end(self, commit):
        return self._call("EndTxn", committed=commit).error_code.name
