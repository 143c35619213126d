"""Each scenario takes a `Probe`, and runs against both brokers."""

import copy
import random
import time
import uuid

from tailrace._protocol.records import layout
from tests.kafka.differential.probe import codes_in, records_of, seen
from tests.kafka.differential.transactions import Transactor
from tests.kafka.support import batch_epochs, end_of_epoch, leader_epoch
from tests.kafka.wire import KEYS, Wire, fetching
from tests.support import kafka_batch, producer_batch, wait_until

SCENARIOS = {}
ONE_SEGMENT = {"segment_ms": str(2**62)}
"""Kafka would begin a segment with a marker's later timestamp, and a fetch reads one segment."""
NO_SUCH_ID = uuid.UUID(int=12345)
SUBSCRIPTION = b"\0\0\0\0\0\1%b%b\xff\xff\xff\xff"


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def batch(*values, at=1000, key=b"k"):
    return kafka_batch([(at + n, key, value, []) for n, value in enumerate(values)])


def configs_of(p, name=None):
    resource = {"resource_type": 2, "resource_name": name or p.name, "configuration_keys": None}
    return {c.name: c for c in p.call("DescribeConfigs", resources=[resource]).results[0].configs}


def alter(p, step, name, operation, value=None, topic=None, **fields):
    configs = [{"name": name, "config_operation": operation, "value": value}]
    resource = {"resource_type": 2, "resource_name": topic or p.name, "configs": configs}
    p.ask(step, "IncrementalAlterConfigs", resources=[resource], **fields)


@scenario
def api_versions(p):
    """Kafka lists no unstable version, unless it is told to."""
    software = {"client_software_name": "probe", "client_software_version": "1.0"}
    answer = p.call("ApiVersions", **software)
    listed = {each.api_key: each for each in answer.api_keys}
    for name, key in KEYS.items():
        p.note(f"the lowest of {name}", listed[key].min_version)
        p.note(f"the highest of {name}", listed[key].max_version)
    levels = {each.name: each.max_version_level for each in answer.finalized_features}
    for name in ("group.version", "share.version", "transaction.version"):
        p.note(name, levels[name])
    for version in range(4):
        p.note(f"by version {version}", codes_in(p.call("ApiVersions", version, **software)))
    for field in software:
        p.note(f"a bad {field}", codes_in(p.call("ApiVersions", **software | {field: "a b"})))


@scenario
def topics(p):
    def create(step, *new, **fields):
        without = ["configs", "topic_id"] if fields else ["configs"]
        return p.ask(step, "CreateTopics", None, without, topics=new, timeout=60_000, **fields)

    def grow(step, count, name=p.name):
        topics = [{"name": name, "count": count, "assignments": None}]
        p.ask(step, "CreatePartitions", topics=topics, timeout=60_000)

    def look(step, **topic):
        asked = {"topics": [topic], "allow_auto_topic_creation": False}
        return p.ask(step, "Metadata", without=["brokers"], **asked).topics[0]

    (checked,) = create("only validate", p.new(partitions=2), validate_only=True).topics
    p.note("an id for a topic that is not made", seen(checked.topic_id))
    look("not made", name=p.name)
    create("create", p.new(partitions=2))
    create("again", p.new())
    other = p.new(f"{p.name}-other")
    create("twice in one call", other, other)
    for step, change in {
        "no partitions": {"num_partitions": 0},
        "negative partitions": {"num_partitions": -2},
        "no replicas": {"replication_factor": 0},
        "more replicas than nodes": {"replication_factor": 3},
        "an empty name": {"name": ""},
        "a bad name": {"name": "a/b"},
        "a long name": {"name": "x" * 250},
        "an unknown config": {"configs": [{"name": "nope", "value": "1"}]},
        "a bad config": {"configs": [{"name": "retention.ms", "value": "soon"}]},
        "a null config": {"configs": [{"name": "retention.ms", "value": None}]},
        "defaults": {"num_partitions": -1, "replication_factor": -1},
    }.items():
        create(step, other | change, validate_only=True)
    here = p.call("Metadata", topics=[]).brokers[0].node_id
    placed = {"assignments": [{"partition_index": 0, "broker_ids": [here]}]}
    placed |= {"num_partitions": -1, "replication_factor": -1}
    create("an assignment", other | placed, validate_only=True)
    for step, count in {"grow": 3, "grow by none": 3, "shrink": 1}.items():
        grow(step, count)
    grow("grow what is not there", 2, other["name"])
    own_id = look("describe", name=p.name).topic_id
    look("describe by id", name=None, topic_id=own_id)
    look("describe by an unknown id", name=None, topic_id=NO_SUCH_ID)
    look("describe a bad name", name="a/b")
    pages = {"topics": [{"name": p.name}, {"name": other["name"]}], "response_partition_limit": 2}
    page = p.ask(
        "first page", "DescribeTopicPartitions", None, ["topic_authorized_operations"], **pages
    )
    cursor = {"topic_name": p.name, "partition_index": page.next_cursor.partition_index}
    p.ask(
        "last page",
        "DescribeTopicPartitions",
        None,
        ["topic_authorized_operations"],
        cursor=cursor,
        **pages,
    )
    asked = {"topics": [{"name": p.name}], "include_topic_authorized_operations": True}
    p.ask("authorized operations", "Metadata", without=["brokers"], **asked)
    for step, topic in {
        "delete by an unknown id": {"topic_id": NO_SUCH_ID},
        "delete by neither": {},
        "delete by id": {"topic_id": own_id},
        "delete again": {"name": p.name},
    }.items():
        p.ask(step, "DeleteTopics", 6, topics=[topic], timeout=60_000)
    p.note("a new topic has a new id", p.create() != own_id)
    look("describe by the old id", name=None, topic_id=own_id)


@scenario
def configs(p):
    p.create(retention_ms=None)
    defaults = configs_of(p)
    for name, each in defaults.items():
        p.note(f"default of {name}", (each.value, each.config_type, each.read_only))
    given = {
        "cleanup.policy": "compact",
        "compression.type": "gzip",
        "compression.gzip.level": "3",
        "file.delete.delay.ms": "5",
        "index.interval.bytes": "100",
        "leader.replication.throttled.replicas": "0:1,1:1",
        "local.retention.ms": "-2",
        "max.compaction.lag.ms": "5000",
        "message.timestamp.after.max.ms": "9223372036854775807",
        "message.timestamp.type": "LogAppendTime",
        "min.compaction.lag.ms": "1000",
        "preallocate": "true",
        "retention.ms": "-1",
        "segment.index.bytes": "2000",
        "segment.jitter.ms": "7",
    }
    p.create(full := f"{p.name}-full", **given)
    shown = configs_of(p, full)
    p.note("given", {name: (shown[name].value, shown[name].config_source) for name in given})
    p.note("set by the topic", sorted(k for k, each in shown.items() if each.config_source == 1))
    for step, change in {
        "set": ("retention.ms", 0, "1000"),
        "append": ("cleanup.policy", 2, "compact"),
        "append to a number": ("retention.ms", 2, "1"),
        "set an unknown one": ("nope", 0, "1"),
        "set a bad level": ("compression.lz4.level", 0, "99"),
        "set a bad codec": ("compression.type", 0, "brotli"),
        "set a kept one": ("segment.index.bytes", 0, "4096"),
        "set an unclean election": ("unclean.leader.election.enable", 0, "true"),
    }.items():
        alter(p, step, *change)
    alter(p, "least lag above the most", "min.compaction.lag.ms", 0, "9000", topic=full)
    alter(p, "alter what is not there", "retention.ms", 0, "1", topic=f"{p.name}-not")
    alter(p, "only validate", "retention.ms", 0, "5", validate_only=True)
    shown = configs_of(p)
    p.note("altered", [shown[each].value for each in ("retention.ms", "segment.index.bytes")])
    p.note("appended", sorted(shown["cleanup.policy"].value.split(",")))
    alter(p, "delete a kept one", "segment.index.bytes", 1)
    p.note("deleted", seen(configs_of(p)["segment.index.bytes"]))


@scenario
def replaced_configs(p):
    """AlterConfigs resets what it omits. Kafka never answers one that names a topic twice."""

    def resource(*configs, name=p.name, kind=2):
        listed = [{"name": key, "value": value} for key, value in configs]
        return {"resource_type": kind, "resource_name": name, "configs": listed}

    def replace(step, *resources, version=None, **fields):
        p.ask(step, "AlterConfigs", version, resources=resources, **fields)
        shown = configs_of(p)
        p.note(f"{step}: then", [seen(shown[name]) for name in watched])

    watched = "retention.ms", "retention.bytes", "segment.jitter.ms", "compression.type"
    p.create(retention_bytes="5000", segment_jitter_ms="7")
    for version in range(3):
        given = ("retention.ms", f"100{version}"), ("compression.type", "lz4")
        replace(f"by version {version}", resource(*given), version=version)
    good = ("retention.bytes", "9")
    replace("only validate", resource(good), validate_only=True)
    replace("only validate a bad one", resource(("retention.ms", "soon")), validate_only=True)
    for step, bad in {
        "an unknown one": ("nope", "1"),
        "a bad value": ("retention.ms", "soon"),
        "a config twice": good,
        "a null value": ("retention.ms", None),
    }.items():
        replace(step, resource(good, bad))
    kept = resource(("segment.jitter.ms", "3"))
    replace("beside no such topic", resource(good, name=f"{p.name}-not"), kept)
    replace("an empty name", resource(good, name=""))
    replace("an unknown kind", resource(good, kind=99))
    replace("none", resource())
    p.call("AlterConfigs", resources=[resource(("cleanup.policy", "compact"))])
    p.call("AlterConfigs", resources=[resource()])
    p.note("an omitted cleanup policy", configs_of(p)["cleanup.policy"].value)

    group = {"resource_type": 32, "resource_name": p.name}
    group["configuration_keys"] = ["share.auto.offset.reset", "share.delivery.count.limit"]
    for name, value in zip(group["configuration_keys"], ("earliest", "3"), strict=True):
        p.ask(f"a group's {name}", "AlterConfigs", resources=[resource((name, value), kind=32)])
        p.ask(f"a group's {name}: then", "DescribeConfigs", resources=[group])

    once = [{"name": "retention.ms", "value": "1"}]
    for step, lists in {
        "a config twice": [once * 2],
        "a topic twice": [once, once],
        "a null value": [[{"name": "retention.ms", "value": None}]],
    }.items():
        resources = [resource() | {"configs": each} for each in lists]
        p.ask(f"incrementally, {step}", "IncrementalAlterConfigs", resources=resources)


@scenario
def produce(p):
    own_id = p.create(partitions=2, max_message_bytes="2000")
    p.produce("first", batch(b"a", b"b"))
    p.produce("no such partition", batch(b"a"), 2)
    p.produce("a negative partition", batch(b"a"), -1)
    p.produce("no such topic", batch(b"a"), topic=f"{p.name}-not")
    p.produce("bad acks", batch(b"a"), acks=2)
    p.produce("too large", batch(bytes(3000)))
    p.produce("a bad checksum", batch(b"a")[:-1] + b"!")
    p.produce("two batches", batch(b"a") + batch(b"b"))
    for step, topic_id in {"by id": own_id, "by an unknown id": NO_SUCH_ID}.items():
        data = [{"topic_id": topic_id, "partition_data": [{"records": batch(b"c")}]}]
        p.ask(step, "Produce", 13, acks=-1, timeout=60_000, topic_data=data)
    producer_id = p.call("InitProducerId", transactional_id=None).producer_id
    for step, epoch, sequence in [
        ("idempotent", 0, 0),
        ("its repeat", 0, 0),
        ("the next", 0, 1),
        ("out of order", 0, 5),
        ("a new epoch", 1, 0),
        ("the old epoch", 0, 2),
    ]:
        p.produce(step, producer_batch([b"i"], producer_id, epoch, sequence), 1)
    p.ask(
        "producers", "DescribeProducers", topics=[{"name": p.name, "partition_indexes": [0, 1, 2]}]
    )
    trim = [{"name": p.name, "partitions": [{"offset": 2}]}]
    p.ask("trim", "DeleteRecords", topics=trim, timeout=60_000)
    p.produce("after a trim", batch(b"d"))
    p.create(compacted := f"{p.name}-compacted", cleanup_policy="compact")
    keyless = p.produce("no key", batch(b"a", key=None), topic=compacted)
    p.note("the record at fault", [each.batch_index for each in keyless.record_errors])


@scenario
def timestamps_and_codecs(p):
    now, hour = int(time.time() * 1000), 3_600_000
    p.create(message_timestamp_before_max_ms=str(hour), message_timestamp_after_max_ms=str(hour))
    for step, at in {
        "in time": now,
        "too early": now - 2 * hour,
        "too late": now + 2 * hour,
    }.items():
        p.produce(step, batch(b"a", at=at))
    p.create(plain := f"{p.name}-plain")
    p.produce("in two hours, by default", batch(b"a", at=now + 2 * hour), topic=plain)
    for codec in ("producer", "gzip", "snappy", "lz4", "zstd", "uncompressed"):
        name = f"{p.name}-{codec}"
        p.create(name, compression_type=codec, message_timestamp_type="LogAppendTime")
        rows = [(at, b"k", b"v" * 1000, []) for at in (5, 10**9, 3)]
        at = p.produce(codec, kafka_batch(rows), topic=name).log_append_time.timestamp() * 1000
        stored = p.call("Fetch", **fetching(name, 0)).responses[0].partitions[0].records
        times = [(each[3] - round(at), each[4]) for each in records_of(stored)]
        p.note(f"stored as {codec}", (layout.read_header(stored).attributes, times))
        p.note(f"{codec} has the broker's time", abs(at - now) < hour)


@scenario
def fetch(p):
    own_id = p.create(partitions=2)
    p.fetch("empty", 0)
    for step, at in {"a": 1000, "b": 9000, "c": 5000}.items():
        p.produce(step, batch(step.encode(), b"2", at=at))
    for step, offset in {
        "all": 0,
        "within a batch": 3,
        "the end": 6,
        "past it": 7,
        "below": -1,
    }.items():
        p.fetch(step, offset)
    p.fetch("one batch, though it is too large", 0, max_bytes=1)
    p.fetch("no such partition", 0, 2)
    p.fetch("no such topic", 0, topic=f"{p.name}-not")
    p.ask("no such session", "Fetch", **fetching(p.name, 0, session_id=9, session_epoch=1))
    for step, topic_id in {"by id": own_id, "by an unknown id": NO_SUCH_ID}.items():
        topics = [{"topic_id": topic_id, "partitions": [{"partition_max_bytes": 2**20}]}]
        p.ask(step, "Fetch", 18, topics=topics)
    for timestamp in (-1, -2, -3, -4, -5, -6, -7, 0, 1001, 5000, 9001, 9002):
        p.list_offset(f"offset for {timestamp}", timestamp)
        p.list_offset(f"offset for {timestamp}, if empty", timestamp, 1)
    p.list_offset("the newest, by an old version", -3, version=6)
    p.list_offset("offset in no such partition", -1, 2)
    for step, offset in {"trim": 3, "trim less": 1, "trim too much": 7, "trim -2": -2}.items():
        trim = [{"name": p.name, "partitions": [{"offset": offset}]}]
        p.ask(step, "DeleteRecords", topics=trim, timeout=60_000)
    p.fetch("trimmed", 2)
    p.list_offset("the start", -2)
    p.list_offset("a trimmed time", 0)


@scenario
def fetch_min_bytes(p):
    p.create()
    p.produce("little", batch(b"a"))
    with Wire(p.address) as reader:
        reader.send("Fetch", **fetching(p.name, 0, min_bytes=5000, max_wait=30_000))
        for number in range(3):
            p.produce(f"more {number}", batch(bytes(2000)))
        p.note("waits for enough", seen(reader.receive()))
    p.fetch("gives up in time", 3, min_bytes=5000, max_wait=50)


class Fetcher:
    """The client of a fetch session. It gives partitions with their offsets."""

    def __init__(self, probe, topic=None):
        self.probe, self.topic, self.id, self.epoch = probe, topic or probe.name, 0, 0

    def next(self, offsets=(), forgotten=(), **fields):
        """Return the fields of the session's next request."""
        parts = [
            {"partition": number, "fetch_offset": offset, "partition_max_bytes": 2**20}
            for number, offset in dict(offsets).items()
        ]
        self.epoch += 1
        return {
            "session_id": self.id,
            "session_epoch": self.epoch - 1,
            "topics": [{"topic": self.topic, "partitions": parts}] * bool(parts),
            "forgotten_topics_data": [{"topic": self.topic, "partitions": forgotten}],
            **fields,
        }

    def settle(self, offsets):
        """Open a session in which every partition has been described. A worker may be late."""

        def is_described():
            self.epoch = 0
            answer = self.probe.call("Fetch", **self.next(offsets))
            self.id = answer.session_id
            return all(each.high_watermark >= 0 for each in answer.responses[0].partitions)

        wait_until(is_described)

    def ask(self, step, *changes, version=None, **fields):
        answer = self.probe.wire.call("Fetch", version, **self.next(*changes, **fields))
        self.probe.note(step, (seen(answer, ["session_id"]), answer.session_id == self.id))


@scenario
def fetch_sessions(p):
    p.create(partitions=3)
    fetcher = Fetcher(p)
    fetcher.settle({0: 0, 2: 0})  # One worker has both, so no answer lacks a late worker's share.
    p.note("a session is opened", bool(fetcher.id))
    fetcher.ask("no news")
    p.produce("some", batch(b"a", b"b"), 2)
    fetcher.ask("news in one partition")
    fetcher.ask("the same again")
    fetcher.ask("moved on", {2: 2})
    p.call(
        "DeleteRecords",
        topics=[{"name": p.name, "partitions": [{"partition_index": 2, "offset": 1}]}],
        timeout=60_000,
    )
    fetcher.ask("a new start")
    fetcher.ask("out of range", {0: 5})
    fetcher.ask("still out of range")
    fetcher.ask("in range again", {0: 0})
    p.produce("unwanted", batch(b"c"), 2)
    fetcher.ask("forgotten", {}, [2])
    fetcher.ask("wanted again", {2: 3})
    fetcher.ask("no such partition", {7: 0}, [0, 2])
    for step, fields in {
        "an old epoch": {"session_epoch": 1},
        "an epoch to come": {"session_epoch": 99},
        "another id": {"session_id": fetcher.id ^ 1},
        "no id": {"session_id": 0},
        "by topic ids": {"version": 13, "forgotten_topics_data": []},
    }.items():
        fetcher.ask(step, **fields)
        fetcher.epoch -= 1
    fetcher.ask("it goes on after those", {0: 0}, [7])
    fetcher.ask("all is forgotten", {}, [0])
    fetcher.ask("an empty session is closed")
    fetcher.settle({0: 0})
    fetcher.ask("close", {2: 2}, session_epoch=-1)
    fetcher.ask("closed", session_epoch=1)
    fetcher.settle({0: 0})
    p.wire, first = Wire(p.address), p.wire
    with p.wire:
        fetcher.ask("on another connection")
    p.wire = first


@scenario
def leader_epochs(p):
    """The brokers number their epochs differently, so each is noted as a distance."""

    def end_of(step, asked, current=-1, **where):
        found = end_of_epoch(p, where.pop("topic", p.name), asked, current, **where)
        is_plain = isinstance(found, str) or found[0] < 0
        p.note(step, found if is_plain else (found[0] - epoch, found[1]))

    p.create(partitions=2)
    p.fetch("empty", 0)
    epoch = leader_epoch(p, p.name)
    p.note("there is one", epoch >= 0)
    p.produce("some", batch(b"a", b"b"))
    p.note("of a batch", batch_epochs(p.fetch("all", 0).records) == [epoch])
    page = p.call("DescribeTopicPartitions", topics=[{"name": p.name}])
    listed = p.call("Metadata", topics=[{"name": p.name}])
    pairs = zip(page.topics[0].partitions, listed.topics[0].partitions, strict=True)
    p.note("of a page", [paged.leader_epoch - each.leader_epoch for paged, each in pairs])
    for timestamp in (-1, -2, -3, 1001, 5000):
        parts = [{"timestamp": timestamp, "current_leader_epoch": epoch}]
        asked = {"replica_id": -1, "topics": [{"name": p.name, "partitions": parts}]}
        (found,) = p.call("ListOffsets", timeout=60_000, **asked).topics[0].partitions
        p.note(f"of the offset for {timestamp}", (found.offset, found.leader_epoch == epoch))
    end_of("its end", epoch, epoch)
    end_of("its end, if empty", epoch, partition=1)
    end_of("the end of none", -1)
    end_of("in no such partition", epoch, partition=2)
    end_of("in no such topic", epoch, topic=f"{p.name}-not")
    end_of("the end of one to come", epoch + 1)
    end_of("asked in one to come", epoch, epoch + 1)


@scenario
def offsets(p):
    own_id = p.create(partitions=2)

    def commit(step, topics, group=p.name, version=9, **fields):
        fields = {"generation_id_or_member_epoch": -1, **fields}
        p.ask(step, "OffsetCommit", version, group_id=group, topics=topics, **fields)

    def delete(step, group=p.name, topic=p.name, partition=0):
        topics = [{"name": topic, "partitions": [{"partition_index": partition}]}]
        p.ask(step, "OffsetDelete", group_id=group, topics=topics)

    p.ask("find", "FindCoordinator", 6, coordinator_keys=[p.name, "another"])
    p.committed("of no group")
    delete("delete in no group")
    commit("as a member of no group", p.offsets(1), generation_id_or_member_epoch=1, member_id="m")
    commit("commit", p.offsets(5, committed_metadata="note", committed_leader_epoch=3))
    commit("another", p.offsets(7, 1))
    commit("no such partition", p.offsets(1, 2))
    commit("no such topic", p.offsets(1, topic=f"{p.name}-not"))
    commit("a long note", p.offsets(1, committed_metadata="x" * 4097))
    commit("as no such member", p.offsets(1), generation_id_or_member_epoch=1, member_id="m")
    (first, *_) = sorted(
        p.committed("all").groups[0].topics[0].partitions, key=lambda each: each.partition_index
    )
    p.note("the committed leader epoch", first.committed_leader_epoch)
    asked = [{"name": name, "partition_indexes": [0, 5]} for name in (p.name, f"{p.name}-not")]
    p.ask("some", "OffsetFetch", 7, group_id=p.name, topics=asked)
    for step, topic_id in {"by id": own_id, "by an unknown id": NO_SUCH_ID}.items():
        commit(step, [{"topic_id": topic_id, "partitions": [{"committed_offset": 9}]}], version=10)
        topics = [{"topic_id": topic_id, "partition_indexes": [0]}]
        p.ask(f"fetch {step}", "OffsetFetch", 10, groups=[{"group_id": p.name, "topics": topics}])
    described = p.ask("describe", "DescribeGroups", 6, ["protocol_type"], groups=[p.name, "not"])
    p.note("the protocol type without members", described.groups[0].protocol_type)
    p.ask("describe by an old version", "DescribeGroups", 5, groups=["not"])
    delete("delete one")
    delete("delete it again")
    delete("delete in no such topic", topic=f"{p.name}-not")
    p.committed("after that")
    p.ask("delete the group", "DeleteGroups", groups_names=[p.name, "not"])
    p.committed("deleted")


@scenario
def classic_group(p):
    p.create()
    metadata = SUBSCRIPTION % (len(p.name).to_bytes(2), p.name.encode())
    private = ["member_id", "leader"]

    def join(step, **fields):
        usual = {"group_id": p.name, "session_timeout": 30_000, "rebalance_timeout": 30_000}
        usual |= {
            "protocol_type": "consumer",
            "protocols": [{"name": "range", "metadata": metadata}],
        }
        return p.ask(step, "JoinGroup", None, private, **usual | fields)

    def listed(step, **fields):
        groups = p.call("ListGroups", **fields).groups
        p.note(step, [seen(each) for each in groups if each.group_id == p.name])

    join("no group id", group_id="")
    join("no session", session_timeout=0)
    join("no protocols", protocols=[])
    join("no such member", member_id="m")
    for timeout in (-1, 0):
        other = {"group_id": f"{p.name}{timeout}", "rebalance_timeout": timeout}
        join(f"a rebalance time-out of {timeout}", group_instance_id="i", **other)
    me = {"member_id": join("get an id").member_id}
    join("join", **me)
    own = {"group_id": p.name, "generation_id": 1, **me}
    p.ask(
        "commit too soon",
        "OffsetCommit",
        topics=p.offsets(1),
        generation_id_or_member_epoch=1,
        **own,
    )
    protocol = {"protocol_type": "consumer", "protocol_name": "range"}
    p.ask("sync", "SyncGroup", assignments=[{**me, "assignment": b"mine"}], **own, **protocol)
    join("another protocol type", protocol_type="connect", group_instance_id="i")
    for step, fields in {
        "beat": {},
        "an old generation": {"generation_id": 0},
        "a stranger": {"member_id": "m"},
    }.items():
        p.ask(step, "Heartbeat", **own | fields)
    p.ask("commit", "OffsetCommit", topics=p.offsets(1), generation_id_or_member_epoch=1, **own)
    p.ask("commit from outside", "OffsetCommit", group_id=p.name, topics=p.offsets(2))
    p.ask("describe", "DescribeGroups", 6, private, groups=[p.name])
    p.ask("describe as another kind", "ConsumerGroupDescribe", group_ids=[p.name])
    listed("list")
    listed("list the empty", states_filter=["EMPTY"])
    listed("list by type", types_filter=["Classic"])
    p.ask("delete", "DeleteGroups", groups_names=[p.name])
    read = [{"name": p.name, "partitions": [{}]}]
    p.ask("delete an offset in use", "OffsetDelete", group_id=p.name, topics=read)
    p.ask("leave", "LeaveGroup", None, private, group_id=p.name, members=[me, {"member_id": "m"}])
    listed("list once it is empty")


class Member:
    """A member of the consumer protocol."""

    def __init__(self, probe, member_id, **fields):
        self.probe, self.id, self.epoch, self.held, self.fields = probe, member_id, 0, [], fields

    def beat(self, step=None, **fields):
        own = {"group_id": self.probe.name, "member_id": self.id, "member_epoch": self.epoch}
        own["topic_partitions"] = None
        if not self.epoch:
            own |= {"rebalance_timeout": 30_000, "topic_partitions": []}
            own |= {"subscribed_topic_names": [self.probe.name]}
        answer = self.probe.call("ConsumerGroupHeartbeat", **own | self.fields | fields)
        if step:
            self.probe.note(step, codes_in(answer))
        if not answer.error_code:
            self.epoch = answer.member_epoch
            if answer.assignment:
                self.held = [
                    {"topic_id": t.topic_id, "partitions": t.partitions}
                    for t in answer.assignment.topic_partitions
                ]
        return self.count

    @property
    def count(self):
        return sum(len(each["partitions"]) for each in self.held)

    def await_count(self, count):
        """Unlike `settle`, this does not say that it has let go of anything."""
        wait_until(lambda: self.beat() == count)

    def settle(self):
        self.beat(topic_partitions=self.held)

    def commit(self, step, epoch=None, partition=0):
        own = {"member_id": self.id, "generation_id_or_member_epoch": epoch or self.epoch}
        topics = self.probe.offsets(1, partition)
        self.probe.ask(step, "OffsetCommit", group_id=self.probe.name, topics=topics, **own)


@scenario
def consumer_group(p):
    p.create(partitions=2)
    first, second = Member(p, "first"), Member(p, "second", instance_id="i")
    for step, fields in {
        "no member id": {"member_id": ""},
        "no subscription": {"subscribed_topic_names": None},
        "no time-out": {"rebalance_timeout": -1},
        "a bad pattern": {"subscribed_topic_regex": "("},
        "no such assignor": {"server_assignor": "nope"},
        "the range assignor": {"server_assignor": "range", "group_id": f"{p.name}-range"},
    }.items():
        Member(p, "bad").beat(step, **fields)
    first.await_count(2)
    first.settle()
    Member(p, "stranger").beat("no such member", member_epoch=1)
    first.beat("an epoch to come", member_epoch=first.epoch + 1000)
    p.note("while the first has both", second.beat("a second joins"))
    before = first.epoch
    first.await_count(1)
    moved = 1 - first.held[0]["partitions"][0]
    first.commit("commit in a revoked partition", partition=moved)
    p.note("until the first lets go", second.beat())
    first.settle()
    second.await_count(1)
    second.settle()
    first.commit("commit at an old epoch, in a partition that has moved", before, moved)
    first.commit("commit at an old epoch, in one that has stayed", before, 1 - moved)
    Member(p, "stranger").commit("commit as no member", 1)
    p.ask("commit from outside", "OffsetCommit", group_id=p.name, topics=p.offsets(2))
    epochs = ["member_epoch", "group_epoch", "assignment_epoch", "partitions"]
    p.ask("describe", "ConsumerGroupDescribe", None, epochs, group_ids=[p.name, "not"])
    p.note("describe as a classic group", codes_in(p.call("DescribeGroups", 6, groups=[p.name])))
    p.note("list", [seen(each) for each in p.call("ListGroups").groups if each.group_id == p.name])
    (twin := Member(p, "twin", instance_id="i")).beat("an instance that is in use")
    second.beat("leave for a while", member_epoch=-2)
    p.note("its partition waits", first.beat())
    p.note("and goes to its next instance", twin.beat("come back"))
    twin.beat("leave", member_epoch=-1)
    first.await_count(2)
    p.create(f"{p.name}-matched", 3)
    first.beat("subscribe by pattern", subscribed_topic_regex=f"{p.name}-m.*")
    first.await_count(5)
    first.beat("the last leaves", member_epoch=-1)
    p.committed("its offsets")
    p.ask("delete", "DeleteGroups", groups_names=[p.name])


def transactions(p, is_new):
    def described(step):
        names = [p.name, f"{p.name}-not"]
        answer = p.ask(step, "DescribeTransactions", None, ["topics"], transactional_ids=names)
        return [each for state in answer.transaction_states for each in state.topics]

    def listed(step, **fields):
        answer = p.call("ListTransactions", transactional_id_pattern=p.name, **fields)
        p.note(step, seen(answer))

    p.create(partitions=2, **ONE_SEGMENT)
    p.ask("find", "FindCoordinator", 6, key_type=1, coordinator_keys=[p.name])
    p.ask("no time-out", "InitProducerId", transactional_id=p.name, transaction_timeout=0)
    p.ask("an empty id", "InitProducerId", transactional_id="", transaction_timeout=1000)
    writer = Transactor(p, "init", is_new)
    p.note("the first epoch", writer.epoch)
    described("before any")
    writer.send("send", b"kept")
    writer.commit_offset("an offset", 1)
    topics = described("while open")
    p.note("its partitions", [seen(each) for each in topics if each.topic == p.name])
    p.note("its internal topics", [each.topic for each in topics if each.topic != p.name])
    listed("list")
    listed("list by state", state_filters=["Empty", "Nope"])
    listed("list the old", duration_filter=10**9)
    p.ask("producers", "DescribeProducers", topics=[{"name": p.name, "partition_indexes": [0]}])
    p.fetch("read committed while open", 0, isolation_level=1)
    p.list_offset("the stable offset", -1, isolation_level=1)
    p.committed("offsets while open")
    asked = [{"name": p.name, "partition_indexes": [0]}]
    p.ask(
        "stable offsets while open",
        "OffsetFetch",
        7,
        group_id=p.name,
        topics=asked,
        require_stable=True,
    )
    before, late_batch = copy.copy(writer), writer.batch(b"late")
    writer.end("commit", True)
    copy.copy(before).end("commit again", True)
    copy.copy(before).end("abort what is committed", False)
    described("committed")
    p.committed("offsets")
    writer.send("send the next", b"dropped")
    if is_new:
        before.send("a late batch", b"", batch=late_batch)
        before.commit_offset("late offsets", 9)
        before.end("a late commit", True)
    else:
        writer.send("to a partition that is not added", b"x", 1, add=False)
        writer.add("add no such partition", 2)
    writer.end("abort", False)
    described("aborted")
    p.fetch("read uncommitted", 0)
    aborted = p.call("Fetch", **fetching(p.name, 0, isolation_level=1)).responses[0].partitions[0]
    p.note(
        "who hides what is aborted",
        (len(records_of(aborted.records)), len(aborted.aborted_transactions)),
    )
    writer.send("send as a zombie", b"zombie")
    successor = Transactor(p, "take over", is_new)
    p.note("a used id has a higher epoch", successor.epoch > 0)
    writer.send("send when fenced", b"x")
    writer.commit_offset("offsets when fenced", 5)
    writer.end("commit when fenced", True)
    again = {"producer_id": writer.id, "producer_epoch": writer.epoch}
    p.ask(
        "init when fenced",
        "InitProducerId",
        transactional_id=p.name,
        transaction_timeout=60_000,
        **again,
    )
    p.committed("offsets in the end")


@scenario
def old_transactions(p):
    transactions(p, is_new=False)


@scenario
def new_transactions(p):
    transactions(p, is_new=True)


@scenario
def placement(p):
    p.create(partitions=2)
    p.produce("a record", batch(b"a"))
    here = p.call("Metadata", topics=[]).brokers[0].node_id
    named = [{"topic": p.name, "partitions": [0, 1, 2]}]
    p.ask("log dirs", "DescribeLogDirs", topics=named)
    p.ask("elect", "ElectLeaders", topic_partitions=named, timeout=60_000)
    p.ask("reassignments", "ListPartitionReassignments", timeout=60_000)
    for step, replicas in {
        "cancel": None,
        "move to no such node": [99],
        "move nowhere": [here],
    }.items():
        topics = [{"name": p.name, "partitions": [{"replicas": replicas}]}]
        p.ask(step, "AlterPartitionReassignments", topics=topics, timeout=60_000)
    anything = dict.fromkeys(
        ("resource_type_filter", "pattern_type_filter", "operation", "permission_type"), 1
    )
    p.ask("acls", "DescribeAcls", **anything)
    p.ask("the cluster", "DescribeCluster")


def random_calls(p, seed):
    """Topics come and go while they are written, trimmed, read and committed in."""
    dice, names = random.Random(seed), [f"{p.name}-{n}" for n in range(3)]
    p.create(stays := f"{p.name}-stays", 2, **ONE_SEGMENT)
    writers = [Transactor(p, f"init {n}", bool(n), f"{p.name}-{n}") for n in range(2)]
    is_open = [False, False]
    for number in range(150):
        topic, partition, n = dice.choice([*names, stays]), dice.randrange(3), dice.randrange(2)
        kinds = [
            "create",
            "delete",
            "grow",
            "trim",
            "produce",
            "fetch",
            "look up",
            "commit",
            "committed",
            "send",
            "end",
        ]
        (kind,) = dice.choices(kinds, [2, 1, 1, 2, 8, 4, 4, 4, 2, 5, 3])
        step, some = f"{number}: {kind}", dice.randrange(6)
        if kind == "create":
            new = [p.new(topic, 1 + partition)]
            p.ask(step, "CreateTopics", None, ["configs"], topics=new, timeout=60_000)
        elif kind == "delete" and topic != stays:
            p.ask(step, "DeleteTopics", topic_names=[topic], timeout=60_000)
        elif kind == "grow":
            grown = [{"name": topic, "count": 1 + partition, "assignments": None}]
            p.ask(step, "CreatePartitions", topics=grown, timeout=60_000)
        elif kind == "trim" and topic != stays:
            parts = [{"partition_index": partition, "offset": some - 1}]
            p.ask(
                step, "DeleteRecords", topics=[{"name": topic, "partitions": parts}], timeout=60_000
            )
        elif kind == "produce":
            p.produce(step, batch(*[b"%d" % number] * (1 + n), at=some * 10), partition, topic)
        elif kind == "fetch":
            p.fetch(step, some, partition, topic)
        elif kind == "look up":
            timestamp = dice.choice([-1, -2] if topic == stays else [-1, -2, some * 10])
            p.list_offset(step, timestamp, partition, topic, isolation_level=n)
        elif kind == "commit":
            p.ask(step, "OffsetCommit", group_id=p.name, topics=p.offsets(some, partition, stays))
        elif kind == "committed":
            p.committed(step)
        elif kind == "send":
            is_open[n] = True
            writers[n].send(step, b"t%d" % number, partition % 2, stays)
            if some < 2:
                writers[n].commit_offset(f"{step}: offset", number, partition % 2, stays)
        elif kind == "end" and is_open[n]:
            is_open[n] = False
            writers[n].end(step, some % 2 == 0)
