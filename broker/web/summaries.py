"""A group or a queue as the console shows it, without a question to each of many partitions."""

import contextlib
from itertools import islice
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from tailrace._protocol import wire
from tailrace._protocol.errors import UnknownTopicError
from tailrace._protocol.values import GroupMember, GroupPartition, QueueDescription
from tailrace.broker.web.call import ApiCall
from tailrace.broker.web.limits import SUMMARY_PARTITIONS

ReportAge = Annotated[
    int | None,
    Meta(description="The age of the reports that the totals are from. null if counted now."),
]


class SummaryQuery(Struct, forbid_unknown_fields=True):
    first: Annotated[int, Meta(ge=0, lt=2**31, description="How many partitions to pass.")] = 0


class ShownMember(Struct):
    id: str
    topics: list[str]
    partition_count: int


class ShownGroup(Struct):
    name: str
    state: Literal["empty", "rebalancing", "stable"]
    members: list[ShownMember]
    partition_count: int
    partitions: list[GroupPartition]
    """One page, in the order of topics and partitions."""
    lag: int
    """The lag in all partitions."""
    report_age_ms: ReportAge = None


def _shown(members: list[GroupMember]) -> list[ShownMember]:
    return [ShownMember(each.id, each.topics, len(each.assignment)) for each in members]


async def group(call: ApiCall) -> ShownGroup:
    """Show a group's members, its total lag, and its offsets in one page of its partitions."""
    first = call.query(SummaryQuery).first
    page = slice(first, first + SUMMARY_PARTITIONS)
    with contextlib.suppress(UnknownTopicError):  # The reports may name a topic that is deleted.
        if reported := await _reported_group(call, page):
            return reported
    found = await call.admin.run(call.admin.describe_group(call.group))
    rows = found.partitions
    lag = sum(max(0, each.lag) for each in rows)
    return ShownGroup(found.name, found.state, _shown(found.members), len(rows), rows[page], lag)


async def _reported_group(call: ApiCall, page: slice) -> ShownGroup | None:
    """Return None if the group is small, or if the reports do not have all of it."""
    admin, name = call.admin, call.group
    if not (totals := await call.login.activity.totals()) or not (names := totals.lags(name)):
        return None
    topics = sorted((await admin.run(admin.metadata(names, [0]))).topics, key=lambda t: t.name)
    count = sum(each.partition_count for each in topics)
    if count <= SUMMARY_PARTITIONS or (lag := totals.lag(name, topics)) is None:
        return None
    group = await admin.run(admin.ask(wire.GetMembers(name), wire.Members))
    if not names.keys() >= {topic for member in group.members for topic in member.topics}:
        return None
    places = ((each.name, n, each.id) for each in topics for n in range(each.partition_count))
    tps = list(islice(places, page.start, page.stop))
    asked = wire.GetCommits(name, [wire.Part(*tp) for tp in tps])
    commits = await admin.run(admin.ask(asked, wire.Commits))
    found = await admin.run(admin.group_in(name, group, commits, tps))
    members = _shown(found.members)
    return ShownGroup(name, found.state, members, count, found.partitions, lag, totals.age_ms())


class ShownQueue(QueueDescription, frozen=True):
    report_age_ms: ReportAge = None


async def queue(call: ApiCall) -> ShownQueue:
    """Count a queue's jobs, or on a topic of many partitions estimate them from the reports."""
    admin, name = call.admin, (call.topic, call.group)
    known, topic = await admin.run(admin.find_queue(*name))
    totals = topic.partition_count > SUMMARY_PARTITIONS and await call.login.activity.totals()
    if not (totals and (shares := totals.shares(topic, known))):
        return ShownQueue(**msgspec.structs.asdict(await admin.run(admin.count_jobs(known, topic))))
    dead = await admin.run(
        admin.ask(wire.CountDeadLetters(*name, known.dead_letter), wire.DeadLetterCount)
    )
    ready = sum(each.ready for each in shares)
    return ShownQueue(
        *name,
        ready,
        sum(each.delayed for each in shares),
        sum(each.in_flight for each in shares),
        dead.count,
        round(1000 * max(each.oldest_ready_seconds for each in shares)) if ready else None,
        known.dead_letter,
        known.order_by_key,
        totals.age_ms(known.id),
    )
