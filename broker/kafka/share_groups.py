"""The calls that join and describe a share group (KIP-932), and that show and move its offsets."""

import logging
from datetime import timedelta

from kio.schema.errors import ErrorCode as Code

from tailrace._protocol import errors, wire
from tailrace._protocol.errors import TailraceError
from tailrace.broker.kafka import codes, incremental, share_queues, topic_ids
from tailrace.broker.kafka.caller import Caller
from tailrace.broker.kafka.cluster import NO_OPERATIONS
from tailrace.broker.kafka.codec import Fields
from tailrace.broker.kafka.group_configs import ShareOptions
from tailrace.broker.kafka.groups import CLIENT_ID_CHARACTERS, is_topic_name
from tailrace.workers.api import kafka
from tailrace.workers.api.topics import Topic

_ASSIGNOR = "simple"
_INTERVAL = timedelta(seconds=2)
_UNSET = -1
_log = logging.getLogger(__name__)


def _problem(request: Fields) -> str | None:
    if not (request.group_id.strip() and request.member_id.strip()):
        return "the group id or the member id is empty"
    if request.member_epoch < -1:
        return "the member epoch is invalid"
    if not (request.member_epoch or request.subscribed_topic_names):
        return "a join needs a subscription"
    return None


async def heartbeat(caller: Caller, request: Fields) -> Fields:
    """A member hears of a topic only after the group has its queue there."""
    if problem := _problem(request):
        return incremental.refusal(Code.invalid_request, problem)
    if caller.is_upgrading:
        return incremental.refusal(Code.unsupported_version, incremental.UPGRADING)
    client_id, group = request.client_id[:CLIENT_ID_CHARACTERS], request.group_id
    client = kafka.MemberClient(client_id, caller.host, None, request.rack_id)
    beat = kafka.ShareHeartbeat(group, request.member_id, request.member_epoch, client)
    if request.subscribed_topic_names is not None:
        beat.topics = sorted(filter(is_topic_name, set(request.subscribed_topic_names)))
    try:
        found = await caller.ask(beat, kafka.MemberAssignments)
        if names := {name for name, _, _ in found.assigned}:
            options = await ShareOptions.of(caller, group)
            for topic in filter(None, map(caller.metadata.catalog.topics.get, sorted(names))):
                is_new = topic.name in found.awaited
                own = options._replace(reset="earliest") if is_new else options
                await share_queues.declare(caller, topic, group, own)
    except TailraceError as error:
        if isinstance(error, errors.InvalidArgumentError):  # Some clients show only the code.
            _log.warning("a member cannot join share group %r: %s", group[:300], error)
        return incremental.refusal(incremental.code_of(caller, group, error), codes.message(error))
    has_news = found.epoch > 0 and found.epoch != request.member_epoch
    return Fields(
        error_code=Code.none,
        error_message=None,
        member_id=request.member_id,
        member_epoch=found.epoch,
        heartbeat_interval=_INTERVAL,
        assignment=incremental.by_topic(found.assigned) if has_news else None,
    )


async def _members(
    caller: Caller, group: str, *, may_be_new: bool = False
) -> list[kafka.DescribedMember]:
    """Raise unless that is a share group. Any group with a queue counts as one."""
    try:
        found = await caller.ask(kafka.GetClassicMembers(group), wire.Body)
    except errors.UnknownGroupError:
        if may_be_new:
            return []
        found = wire.Done()
    if isinstance(found, kafka.ShareMembers):
        return found.members
    if not share_queues.topics_of(caller, group):
        raise errors.UnknownGroupError(f"there is no share group {group!r}")
    return []


async def _check_empty(caller: Caller, group: str, *, may_be_new: bool = False) -> None:
    if await _members(caller, group, may_be_new=may_be_new):
        raise errors.GroupActiveError(f"share group {group!r} has members; stop them first")


def _outcome(error: TailraceError | None, table: codes.Table, **fields: object) -> Fields:
    return Fields(error_code=codes.of(error, table), error_message=codes.message(error), **fields)


async def _describe(caller: Caller, group: str) -> Fields:
    members, failure = [], None
    try:
        members = await _members(caller, group)
    except TailraceError as error:
        failure = error
    epoch = max((each.epoch for each in members), default=0)
    return _outcome(
        failure,
        codes.GROUP,
        group_id=group,
        group_state="" if failure else "Stable" if members else "Empty",
        group_epoch=epoch,
        assignment_epoch=epoch,
        assignor_name="" if failure else _ASSIGNOR,
        members=list(map(incremental.member_fields, members)),
        authorized_operations=NO_OPERATIONS,
    )


async def describe(caller: Caller, request: Fields) -> Fields:
    return Fields(groups=[await _describe(caller, g) for g in dict.fromkeys(request.group_ids)])


# Offsets


def _topic_fields(caller: Caller, name: str) -> dict[str, object]:
    topic = (
        None if caller.lacks(name, "consume", "admin") else caller.metadata.catalog.topics.get(name)
    )
    return {"topic_name": name, "topic_id": topic and topic_ids.uuid_of(topic.id)}


async def _offsets_in(caller: Caller, group: str, name: str, numbers: list[int]) -> Fields:
    topic, counts, failure = caller.metadata.catalog.topics.get(name), [], None
    try:
        caller.require(name, "consume", "admin")
        if topic and group in topic.queues:
            counts = await share_queues.count(caller, topic, group)
    except TailraceError as error:
        failure = error

    def partition(number: int) -> Fields:
        found = counts[number] if 0 <= number < len(counts) else None
        error = found.error.exception() if found and found.error else failure
        start_offset = lag = _UNSET
        if found and not error:
            start_offset, lag = found.first_offset, found.ready + found.delayed + found.in_flight
        own = {"partition_index": number, "start_offset": start_offset, "leader_epoch": _UNSET}
        return _outcome(error, codes.SHARE_OFFSETS, lag=lag, **own)

    return Fields(partitions=list(map(partition, numbers)), **_topic_fields(caller, name))


async def _offsets_of(caller: Caller, asked: Fields) -> Fields:
    group = asked.group_id
    try:
        caller.require(group, "groups")
    except TailraceError as error:
        return _outcome(error, codes.GROUP, group_id=group, topics=())
    if asked.topics is None:
        topics = share_queues.topics_of(caller, group)
        seen = (each for each in topics if not caller.lacks(each.name, "consume", "admin"))
        wanted = {each.name: list(range(each.partitions)) for each in seen}
    else:
        wanted = {each.topic_name: each.partitions for each in asked.topics}
    found = [await _offsets_in(caller, group, *each) for each in wanted.items()]
    return _outcome(None, codes.GROUP, group_id=group, topics=found)


async def describe_offsets(caller: Caller, request: Fields) -> Fields:
    groups = {each.group_id: each for each in request.groups}
    return Fields(groups=[await _offsets_of(caller, each) for each in groups.values()])


async def _restart(caller: Caller, topic: Topic, group: str, offsets: dict[int, int]) -> None:
    """A partition that is not named goes on from its first unsettled job."""
    counts = dict(enumerate(await share_queues.count_idle(caller, topic, group)))
    if any(each.redriven for number, each in counts.items() if number not in offsets):
        raise errors.InvalidArgumentError(
            "another partition has redriven jobs, which would be lost; let the group run them"
        )
    offsets = {number: each.first_offset for number, each in counts.items()} | offsets
    options = await ShareOptions.of(caller, group)
    starts = await share_queues.first_offsets(caller, topic, group, options.reset, offsets)
    if group in topic.queues:
        await caller.ask(kafka.RestartQueue(topic.name, group, starts), wire.Done)
    else:
        await share_queues.declare(caller, topic, group, options, starts)


async def _alter(caller: Caller, group: str, asked: Fields) -> Fields:
    failures: dict[int, TailraceError] = {}
    offsets = {each.partition_index: each.start_offset for each in asked.partitions}
    known = dict(offsets)
    for number in offsets:
        try:
            caller.pin(asked.topic_name, number, "admin")
        except TailraceError as error:
            failures[number] = error
            del known[number]
    try:
        if known:
            await _restart(caller, caller.metadata.catalog.topic(asked.topic_name), group, known)
    except TailraceError as error:
        failures |= dict.fromkeys(known, error)
    found = [_outcome(failures.get(n), codes.SHARE_OFFSETS, partition_index=n) for n in offsets]
    return Fields(partitions=found, **_topic_fields(caller, asked.topic_name))


async def alter_offsets(caller: Caller, request: Fields) -> Fields:
    try:
        await _check_empty(caller, request.group_id, may_be_new=True)
    except TailraceError as error:
        return _outcome(error, codes.DELETE_GROUP, responses=())
    topics = {each.topic_name: each for each in request.topics}
    found = [await _alter(caller, request.group_id, each) for each in topics.values()]
    return _outcome(None, codes.GROUP, responses=found)


async def delete_offsets(caller: Caller, request: Fields) -> Fields:
    try:
        await _check_empty(caller, request.group_id)
    except TailraceError as error:
        return _outcome(error, codes.DELETE_GROUP, responses=())
    found = []
    for name in dict.fromkeys(each.topic_name for each in request.topics):
        failure = await share_queues.delete(caller, name, request.group_id)
        found.append(_outcome(failure, codes.SHARE_OFFSETS, **_topic_fields(caller, name)))
    return _outcome(None, codes.GROUP, responses=found)
