"""The calls of a classic group's members, and those that list, describe and delete groups."""

import io
import uuid
from typing import Any

from kio.schema.consumer_protocol_assignment.v0 import ConsumerProtocolAssignment
from kio.schema.consumer_protocol_subscription.v0 import ConsumerProtocolSubscription
from kio.schema.errors import ErrorCode as Code
from kio.serial import entity_writer

from broker.kafka import errors
from broker.kafka.caller import Caller
from broker.kafka.cluster import NO_OPERATIONS
from broker.kafka.codec import Fields, read_embedded
from broker.kafka.errors import code_for
from tailrace import _wire as wire
from tailrace._errors import GroupActiveError, TailraceError, UnknownGroupError
from tailrace._limits import MAX_POLL_INTERVAL_MS
from tailrace._values import GroupMember
from workers.api import kafka
from workers.api.topics import GROUPS, coordinator_of

_CONSUMER = "consumer"
_NATIVE = "tailrace"
_ASKS_AGAIN_VERSION = 4
_CLIENT_ID_CHARACTERS = 200
_STATES = {"joining": "PreparingRebalance", "syncing": "CompletingRebalance", "stable": "Stable"}


def claim_of(request: Fields, generation: int = -1) -> kafka.Claim:
    return kafka.Claim(request.member_id, request.get("group_instance_id"), generation)


def _offer(protocol: Fields, protocol_type: str) -> kafka.Offer:
    found = protocol_type == _CONSUMER and read_embedded(
        ConsumerProtocolSubscription, protocol.metadata
    )
    return kafka.Offer(protocol.name, protocol.metadata, found.topics if found else [])


def _share(data: bytes) -> kafka.Share:
    found = read_embedded(ConsumerProtocolAssignment, data)
    topics = found.assigned_partitions if found else ()
    return kafka.Share(data, [(each.topic, n) for each in topics for n in each.partitions])


async def join_group(caller: Caller, request: Fields) -> Fields:
    client_id, instance_id = (
        request.client_id[:_CLIENT_ID_CHARACTERS],
        request.get("group_instance_id"),
    )
    seat = kafka.Seat(
        request.member_id,
        instance_id,
        client_id,
        caller.host,
        request.session_timeout,
        min(request.get("rebalance_timeout", request.session_timeout), MAX_POLL_INTERVAL_MS),
        [_offer(each, request.protocol_type) for each in request.protocols],
    )
    fresh_id = f"{(instance_id or client_id)[:_CLIENT_ID_CHARACTERS]}-{uuid.uuid4()}"
    asks_again = request.version >= _ASKS_AGAIN_VERSION
    try:
        join = kafka.Join(request.group_id, request.protocol_type, seat, fresh_id, asks_again)
        joined = await caller.ask(join, kafka.Joined)
        code = Code.none if joined.generation >= 0 else Code.member_id_required
    except TailraceError as error:
        joined, code = kafka.Joined(request.member_id), code_for(error, errors.GROUP)
    return Fields(
        error_code=code,
        generation_id=joined.generation,
        protocol_name=joined.protocol,
        leader=joined.leader,
        member_id=joined.member_id,
        members=[
            Fields(
                member_id=each.id,
                group_instance_id=each.instance_id,
                metadata=each.offer(joined.protocol).metadata,
            )
            for each in joined.seats
        ],
    )


async def sync_group(caller: Caller, request: Fields) -> Fields:
    shares = {each.member_id: _share(each.assignment) for each in request.assignments}
    sync = kafka.Sync(request.group_id, claim_of(request, request.generation_id), shares)
    try:
        return Fields(error_code=Code.none, assignment=(await caller.ask(sync, kafka.Share)).data)
    except TailraceError as error:
        return Fields(error_code=code_for(error, errors.GROUP), assignment=b"")


async def heartbeat(caller: Caller, request: Fields) -> Fields:
    beat = kafka.Beat(request.group_id, claim_of(request, request.generation_id))
    return Fields(error_code=code_for(await caller.attempt(beat), errors.GROUP))


async def leave_group(caller: Caller, request: Fields) -> Fields:
    members = request.get("members", [request])
    for member in members:
        error = await caller.attempt(kafka.Quit(request.group_id, claim_of(member)))
        member.error_code = code_for(error, errors.GROUP)
    of_members = (Code.unknown_member_id, Code.fenced_instance_id) if request.get("members") else ()
    codes = (each.error_code for each in members if each.error_code not in of_members)
    return Fields(error_code=max(codes, key=abs, default=Code.none), members=members)


def _embedded(schema: Any, **fields: object) -> bytes:
    out = io.BytesIO()
    out.write(bytes(2))
    entity_writer(schema)(out, Fields(user_data=None, **fields))
    return out.getvalue()


def _native_seat(member: GroupMember) -> kafka.Seat:
    """So that Kafka's tools show Tailrace's own consumers too."""
    by_topic: dict[str, list[int]] = {}
    for topic, number in member.assignment:
        by_topic.setdefault(topic, []).append(number)
    held = [Fields(topic=topic, partitions=numbers) for topic, numbers in by_topic.items()]
    offer = kafka.Offer(_NATIVE, _embedded(ConsumerProtocolSubscription, topics=member.topics), [])
    share = kafka.Share(_embedded(ConsumerProtocolAssignment, assigned_partitions=held))
    return kafka.Seat(member.id, None, _NATIVE, "", 0, 0, [offer], share)


async def _describe(caller: Caller, name: str) -> Fields:
    code, state, group = Code.none, "Dead", kafka.Seats("stable", "", "", [])
    try:
        found = await caller.ask(kafka.GetSeats(name), wire.Body)
        if isinstance(found, wire.Members):
            seats = list(map(_native_seat, found.members))
            phase: kafka.Phase = "stable" if found.settled else "syncing"
            found = kafka.Seats(phase, _CONSUMER, _NATIVE if seats else "", seats)
        assert isinstance(found, kafka.Seats)
        state, group = _STATES[found.phase] if found.seats else "Empty", found
    except UnknownGroupError:
        pass
    except TailraceError as error:
        code = code_for(error, errors.GROUP)
    return Fields(
        error_code=code,
        group_id=name,
        group_state=state,
        protocol_type=group.protocol_type,
        protocol_data=group.protocol,
        members=[
            Fields(
                member_id=seat.id,
                group_instance_id=seat.instance_id,
                client_id=seat.client_id,
                client_host=seat.client_host,
                member_metadata=seat.offer(group.protocol).metadata,
                member_assignment=seat.share.data if seat.share else b"",
            )
            for seat in group.seats
        ],
        authorized_operations=NO_OPERATIONS,
    )


async def describe_groups(caller: Caller, request: Fields) -> Fields:
    return Fields(groups=[await _describe(caller, name) for name in dict.fromkeys(request.groups)])


async def list_groups(caller: Caller, request: Fields) -> Fields:
    """A client asks every node, so each lists only what it coordinates."""
    try:
        names = (await caller.ask(wire.ListGroups(), wire.Groups)).found
        places = {name: caller.coordinator(GROUPS, coordinator_of(name)) for name in sorted(names)}
    except TailraceError as error:
        return Fields(error_code=code_for(error, errors.GROUP), groups=())
    groups = [await _describe(caller, n) for n, node in places.items() if node == caller.this_node]
    wanted = {state.lower() for state in request.get("states_filter") or ()}
    return Fields(
        error_code=max((each.error_code for each in groups), key=abs, default=Code.none),
        groups=[each for each in groups if not wanted or each.group_state.lower() in wanted],
    )


async def delete_groups(caller: Caller, request: Fields) -> Fields:
    results = []
    for name in request.groups_names:
        error = await caller.attempt(wire.DeleteGroup(name))
        active = isinstance(error, GroupActiveError)
        code = Code.non_empty_group if active else code_for(error, errors.GROUP)
        results.append(Fields(group_id=name, error_code=code))
    return Fields(results=results)
