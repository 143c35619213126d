"""The scenarios of share groups, and a share consumer that goes call by call."""

import copy
import uuid

from tests.kafka.differential.probe import Probe, codes_in, records_of, seen
from tests.kafka.differential.scenarios import NO_SUCH_ID, ONE_SEGMENT, batch, scenario
from tests.kafka.wire import Wire, producing
from tests.support import wait_until

GAP, ACCEPT, RELEASE, REJECT, RENEW = range(5)
GROUP = 32


def configure(probe, step=None, **configs):
    """Configs are spelled with underscores."""
    listed = [{"name": k.replace("_", "."), "value": v} for k, v in configs.items()]
    resource = {"resource_type": GROUP, "resource_name": probe.name, "configs": listed}
    answer = probe.call("IncrementalAlterConfigs", resources=[resource])
    if step:
        probe.note(step, codes_in(answer))
    return codes_in(answer)


def start_offsets(probe, group=None):
    groups = [{"group_id": group or probe.name, "topics": None}]
    (found,) = probe.call("DescribeShareGroupOffsets", groups=groups).groups
    return sorted((p.partition_index, p.start_offset) for t in found.topics for p in t.partitions)


class Sharer:
    """It has a connection of its own, since a session ends with its connection."""

    def __init__(self, probe, topic_id, partitions=(0,), group=None):
        self.probe, self.topic_id, self.partitions = probe, topic_id, partitions
        self.wire, self.epoch, self.session_epoch = Wire(probe.address), 0, 0
        self.ids = {"group_id": group or probe.name, "member_id": uuid.uuid4().hex[:21] + "A"}
        self.assigned = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wire.socket.close()

    def beat(self, step=None, **fields):
        topics = None if self.epoch else [self.probe.name]
        own = self.ids | {"member_epoch": self.epoch, "subscribed_topic_names": topics}
        answer = self.probe.call("ShareGroupHeartbeat", **own | fields)
        if step:
            self.probe.note(step, codes_in(answer))
        if not answer.error_code:
            self.epoch = answer.member_epoch
            if answer.assignment:
                self.assigned = sum(len(t.partitions) for t in answer.assignment.topic_partitions)
        return self.assigned

    def join(self):
        wait_until(self.beat)
        return self

    def call(self, api, acks=(), epoch=None, topic_id=None, **fields):
        """`acks` are for the first partition. Each is a first offset, a last, and the types."""
        keys = "first_offset", "last_offset", "acknowledge_types"
        batches = [
            dict(zip(keys, (first, last, kinds), strict=True)) for first, last, *kinds in acks
        ]
        parts = [{"partition_index": number} for number in self.partitions]
        parts[0]["acknowledgement_batches"] = batches
        own = {
            "share_session_epoch": self.session_epoch if epoch is None else epoch,
            "topics": [{"topic_id": topic_id or self.topic_id, "partitions": parts}],
            **dict.fromkeys(("max_records", "batch_size"), 100),
            "min_bytes": 1,
            "max_wait": 200,
            "share_acquire_mode": 1,
        }
        answer = self.wire.call(api, **self.ids | own | fields)
        if not answer.error_code:
            self.session_epoch = own["share_session_epoch"] + 1
        return answer

    def fetch(self, acks=(), **fields):
        """Return the offset, the delivery count and the value of each record that it has got."""
        found = []
        for topic in self.call("ShareFetch", acks, **fields).responses:
            for part in topic.partitions:
                values = {record[0]: record[2] for record in records_of(part.records)}
                for run in part.acquired_records:
                    offsets = range(run.first_offset, run.last_offset + 1)
                    found += [(n, run.delivery_count, values[n]) for n in offsets if n in values]
        return found

    def take(self, count, step=None):
        found = []
        wait_until(
            lambda: found.extend(self.fetch(max_records=count - len(found))) or len(found) >= count
        )
        if step:
            self.probe.note(step, sorted(found))
        return sorted(found)

    def ack(self, *acks, step=None, **fields):
        codes = codes_in(self.call("ShareAcknowledge", acks, **fields))
        if step:
            self.probe.note(step, codes)
        return codes


def send(probe, *values):
    assert not codes_in(
        probe.call("Produce", **producing(probe.name, batch(*values), timeout=60_000))
    )


def prepare(p: Probe, *values, partitions=1, **configs):
    topic_id = p.create(partitions=partitions, **ONE_SEGMENT)
    assert not configure(p, share_auto_offset_reset="earliest", **configs)
    for value in values:
        send(p, value)
    return topic_id


@scenario
def share_deliveries(p):
    topic_id = prepare(p, *[b"%d" % n for n in range(8)], share_delivery_count_limit="3")
    with Sharer(p, topic_id).join() as first, Sharer(p, topic_id).join() as second:
        first.take(5, "the first five")
        second.take(3, "the others")
        p.note("nothing is left", second.fetch())
        first.ack((0, 3, ACCEPT, RELEASE, REJECT, ACCEPT), step="each type")
        second.take(1, "what was released")
        first.ack((0, 0, ACCEPT), step="accept twice")
        first.ack((5, 5, ACCEPT), step="accept another's")
        first.ack((90, 99, ACCEPT), step="accept beyond the end")
        first.ack((4, 4, RENEW), step="renew", is_renew_ack=True)
        first.ack((4, 4, RENEW), step="renew without saying so")
        first.ack((4, 3, ACCEPT), step="a range backwards")
        first.ack((4, 6, ACCEPT, ACCEPT), step="too few types")
        first.ack((4, 4, 9), step="an unknown type")
        first.ack((4, 6, ACCEPT), (5, 7, ACCEPT), step="ranges that overlap")
        second.ack((1, 1, RELEASE), (5, 6, ACCEPT), step="release again")
        second.take(1, "the last delivery")
        second.ack((1, 1, RELEASE), step="release for the last time")
        p.note("it comes no more", second.fetch())
        first.ack(step="close the session", epoch=-1)
        second.take(1, "what a closed session had")
        with Sharer(p, topic_id).join() as third:
            second.wire.socket.close()
            third.take(2, "what a closed connection had")
            p.note("accept with a fetch", third.fetch([(4, 4, ACCEPT), (7, 7, ACCEPT)]))


@scenario
def dead_letter_topics(p):
    def letters(enabled):
        return records_of(p.wire.fetch(f"dlq.{p.name}-{enabled}", 0).records)

    for enabled in ("false", "true"):
        own = copy.copy(p)
        own.name = f"{p.name}-{enabled}"
        p.create(f"dlq.{own.name}", errors_deadletterqueue_group_enable=enabled)
        topic_id = prepare(own, b"bad", errors_deadletterqueue_topic_name=f"dlq.{own.name}")
        with Sharer(own, topic_id).join() as sharer:
            sharer.take(1, f"take, if {enabled}")
            sharer.ack((0, 0, REJECT), step=f"reject, if {enabled}")
    found = wait_until(lambda: letters("true"))  # Kafka writes it after it has answered.
    p.note("letters in a topic that is enabled", len(found))
    p.note("a letter's key and value", found[0][1:3])
    p.note("letters in a topic that is not enabled", len(letters("false")))


@scenario
def share_sessions(p):
    def step(name, api="ShareFetch", acks=(), **fields):
        p.note(name, codes_in(sharer.call(api, acks, **fields)))

    with Sharer(p, prepare(p, b"a")).join() as sharer:
        step("no session", epoch=3)
        step("no session to acknowledge in", "ShareAcknowledge", epoch=3)
        step("no session to close", epoch=-1)
        step("open with an acknowledgement", acks=[(0, 0, ACCEPT)])
        step("open by acknowledging", "ShareAcknowledge")
        sharer.take(1, "open")
        step("an epoch too far", epoch=99)
        step("an unknown topic", topic_id=NO_SUCH_ID)
        step("open again", epoch=0)
        sharer.ack((0, 0, ACCEPT), step="accept in the next session")
        step("close by a fetch", epoch=-1)
        step("after the close", epoch=2)


@scenario
def share_group(p):
    def describe(step):
        (group,) = p.call("ShareGroupDescribe", group_ids=[p.name]).groups
        members = [(m.subscribed_topic_names, seen(m.assignment)) for m in group.members]
        p.note(step, codes_in(group) or (group.group_state, group.assignor_name, members))
        groups = p.call("ListGroups", types_filter=["share"]).groups
        p.note(f"{step}: listed", [seen(each) for each in groups if each.group_id == p.name])

    def alter(step, offset, partition=0, topic=p.name):
        parts = [{"partition_index": partition, "start_offset": offset}]
        topics = [{"topic_name": topic, "partitions": parts}]
        p.note(step, codes_in(p.call("AlterShareGroupOffsets", group_id=p.name, topics=topics)))

    def delete(step):
        topics = [{"topic_name": p.name}]
        p.note(step, codes_in(p.call("DeleteShareGroupOffsets", group_id=p.name, topics=topics)))

    topic_id = p.create(**ONE_SEGMENT)
    send(p, b"old", b"older")
    describe("no group")
    delete("delete the offsets of no group")
    with Sharer(p, topic_id) as sharer:
        sharer.beat("no subscription", subscribed_topic_names=[])
        sharer.beat("no member id", member_id="")
        sharer.join().beat("an epoch too far", member_epoch=999)
        sharer.beat("an unknown member", member_id="a-stranger")
        describe("one member")
        # Kafka finds the end some time after the first fetch.
        found = wait_until(lambda: send(p, b"new") or sharer.fetch())
        p.note("it begins at the end", found[0][1:])
        p.ask("commit", "OffsetCommit", group_id=p.name, topics=p.offsets(1))
        alter("alter with a member", 0)
        delete("delete the offsets with a member")
        p.ask("delete with a member", "DeleteGroups", groups_names=[p.name])
        sharer.ack(epoch=-1)
        sharer.beat("leave", member_epoch=-1)
    describe("no member")
    alter("alter an unknown topic", 0, topic="no-such-topic")
    alter("alter an unknown partition", 0, partition=5)
    alter("alter", 1)
    p.note("altered", start_offsets(p))
    with Sharer(p, topic_id).join() as sharer:
        sharer.take(1, "from the altered offset")
        sharer.ack(epoch=-1)
        sharer.beat(member_epoch=-1)
    delete("delete the offsets")
    p.note("deleted", start_offsets(p))
    describe("no offsets")


@scenario
def share_configs(p):
    def shown():
        resource = {"resource_type": GROUP, "resource_name": p.name, "configuration_keys": None}
        (found,) = p.call("DescribeConfigs", resources=[resource]).results
        return {each.name: (each.value, each.config_source) for each in found.configs}

    for name in (
        "auto.offset.reset",
        "record.lock.duration.ms",
        "delivery.count.limit",
        "isolation.level",
    ):
        p.note(f"default of {name}", shown()[f"share.{name}"])
    configure(p, "by a duration", share_auto_offset_reset="by_duration:PT1H")
    p.note("as it was set", shown()["share.auto.offset.reset"])
    configure(p, "no duration", share_auto_offset_reset="by_duration:soon")
    configure(p, "no strategy", share_auto_offset_reset="none")
    configure(p, "a lock", share_record_lock_duration_ms="20000")
    configure(p, "a short lock", share_record_lock_duration_ms="1000")
    configure(p, "no number", share_delivery_count_limit="many")
    configure(p, "an unknown config", share_nothing="1")
    configure(p, "a session's length", share_session_timeout_ms="50000")
