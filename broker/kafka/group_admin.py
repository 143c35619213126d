"""The calls that list, describe and delete groups of any kind."""

import functools
import io
from typing import Any

from kio.schema.consumer_protocol_assignment.v0 import ConsumerProtocolAssignment
from kio.schema.consumer_protocol_subscription.v0 import ConsumerProtocolSubscription
from kio.schema.errors import ErrorCode as Code
from kio.serial import entity_writer

from tailrace._protocol import errors, wire
from tailrace._protocol.values import GroupMember
from tailrace.broker.kafka import codes, share_queues
from tailrace.broker.kafka.caller import Caller
from tailrace.broker.kafka.cluster import NO_OPERATIONS
from tailrace.broker.kafka.codec import EncodedArray, Fields
from tailrace.broker.kafka.groups import member_fields
from tailrace.workers.api import kafka
from tailrace.workers.api.topics import GROUPS, coordinator_of

_NATIVE = "tailrace"
_NOT_FOUND_VERSION = 6
"""Before this version of DescribeGroups, a group that does not exist is only called dead."""
_FLEXIBLE_VERSION, _STATE_VERSION, _TYPE_VERSION = 3, 4, 5
"""The versions of ListGroups that have changed its rows."""
_STATES = {"joining": "PreparingRebalance", "syncing": "CompletingRebalance", "stable": "Stable"}


def _embedded(schema: Any, **fields: object) -> bytes:
    out = io.BytesIO()
    out.write(bytes(2))
    entity_writer(schema)(out, Fields(user_data=None, **fields))
    return out.getvalue()


def _as_classic(member: GroupMember) -> kafka.ClassicMember:
    """Present a member of another kind of group as a classic one, for Kafka's tools to show."""
    by_topic: dict[str, list[int]] = {}
    for topic, number in member.assignment:
        by_topic.setdefault(topic, []).append(number)
    held = [Fields(topic=topic, partitions=numbers) for topic, numbers in by_topic.items()]
    metadata = _embedded(ConsumerProtocolSubscription, topics=member.topics)
    protocols = [kafka.MemberProtocol(_NATIVE, metadata, [])]
    data = _embedded(ConsumerProtocolAssignment, assigned_partitions=held)
    assigned = kafka.MemberAssignment(data)
    return kafka.ClassicMember(member.id, None, _NATIVE, "", 0, 0, protocols, assigned)


async def _describe(caller: Caller, name: str, version: int) -> Fields:
    failure, state, group = None, "Dead", kafka.ClassicMembers("stable", "", "", [])
    try:
        found = await caller.ask(kafka.GetClassicMembers(name), wire.Body)
        if isinstance(found, kafka.IncrementalMembers | kafka.ShareMembers):
            found = await caller.ask(wire.GetMembers(name), wire.Members)
        if isinstance(found, wire.Members):
            members = list(map(_as_classic, found.members))
            phase: kafka.Phase = "stable" if found.settled else "syncing"
            found = kafka.ClassicMembers(phase, kafka.CONSUMER, _NATIVE if members else "", members)
        assert isinstance(found, kafka.ClassicMembers)
        state, group = _STATES[found.phase] if found.members else "Empty", found
    except errors.TailraceError as error:
        if version >= _NOT_FOUND_VERSION or not isinstance(error, errors.UnknownGroupError):
            failure = error
    return Fields(
        error_code=codes.of(failure, codes.GROUP),
        error_message=codes.message(failure),
        group_id=name,
        group_state=state,
        protocol_type=group.protocol_type,
        protocol_data=group.protocol,
        members=[member_fields(each, group.protocol) for each in group.members],
        authorized_operations=NO_OPERATIONS,
    )


async def describe_groups(caller: Caller, request: Fields) -> Fields:
    names = dict.fromkeys(request.groups)
    return Fields(groups=[await _describe(caller, name, request.version) for name in names])


def _labels(group: kafka.GroupSummary) -> tuple[str, str, str]:
    """Return a listed group's protocol type, state and type."""
    state = _STATES[group.phase] if group.phase else "Empty"
    kind = "consumer" if group.is_incremental else "classic"
    return (
        group.protocol_type,
        "Reconciling" if group.is_incremental and state != "Stable" else state,
        kafka.SHARE if group.protocol_type == kafka.SHARE else kind,
    )


async def list_groups(caller: Caller, request: Fields) -> Fields:
    """A client asks every node, so each node lists only the groups that it coordinates."""

    @functools.cache
    def ending(labels: tuple[str, str, str]) -> bytes | None:
        """Return the rest of a row after its name, or None if the filters leave it out."""
        if (states and labels[1].lower() not in states) or (types and labels[2] not in types):
            return None
        shown = 1 + (request.version >= _STATE_VERSION) + (request.version >= _TYPE_VERSION)
        return b"".join(map(rows.string, labels[:shown]))

    def add(groups: list[kafka.GroupSummary]) -> None:
        rows.extend(
            [
                rows.string(each.name) + rest
                for each in groups
                if (rest := ending(_labels(each))) and not caller.lacks(each.name, "groups")
            ]
        )

    states, types = (
        {each.strip().lower() for each in request.get(name) or ()}
        for name in ("states_filter", "types_filter")
    )
    rows = EncodedArray(flexible=request.version >= _FLEXIBLE_VERSION)
    queues = {name for topic in caller.metadata.catalog.topics.values() for name in topic.queues}
    try:
        for number in caller.own_coordinators(GROUPS):
            idle = {each for each in queues if coordinator_of(each) == number}
            async for page in caller.pages(kafka.GetGroupSummaries(number), kafka.GroupSummary):
                idle.difference_update(each.name for each in page)
                add(page)
            add([kafka.GroupSummary(name, None, kafka.SHARE) for name in idle])
    except errors.TailraceError as error:
        return Fields(error_code=codes.of(error, codes.GROUP), groups=())
    return Fields(error_code=Code.none, groups=(), rows=rows)


async def _delete(caller: Caller, name: str) -> errors.TailraceError | None:
    """Queues are deleted only if no group of consumers has their name."""
    error = await caller.attempt(wire.DeleteGroup(name))
    if isinstance(error, errors.UnknownGroupError):
        for topic in share_queues.topics_of(caller, name):
            if error := await share_queues.delete(caller, topic.name, name):
                break
    return error


async def delete_groups(caller: Caller, request: Fields) -> Fields:
    results = []
    for name in request.groups_names:
        error = await _delete(caller, name)
        results.append(Fields(group_id=name, error_code=codes.of(error, codes.DELETE_GROUP)))
    return Fields(results=results)
