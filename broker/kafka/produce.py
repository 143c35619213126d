"""Produce. Batches pass as they came, and every `acks` is stored as `all` is.

Several requests of a connection may be with the workers at once. Each is then *settled* in turn,
which is when a batch may be sent again in its client's place.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any

from kio.schema.errors import ErrorCode as Code

from broker.kafka import errors
from broker.kafka.caller import Answer, Caller
from broker.kafka.codec import Fields
from broker.kafka.errors import code_for, message_of
from tailrace import _wire as wire
from tailrace._errors import (
    FencedError,
    NotEnlistedError,
    OutOfSequenceError,
    OverloadedError,
    ProtocolError,
    TailraceError,
)
from tailrace._limits import MAX_PARTITIONS, MAX_TOPIC_NAME
from tailrace._records import layout
from workers.api.kafka import EnlistAlias, Resume

_ACKS = (-1, 0, 1)


def begin(caller: Caller, request: Fields) -> Coroutine[Any, Any, Fields | None]:
    """Send the batches now. What is returned settles them."""
    listed = [(topic.name, each) for topic in request.topic_data for each in topic.partition_data]
    if len(listed) > MAX_PARTITIONS:
        raise ProtocolError(f"a request has at most {MAX_PARTITIONS:,} partitions")
    parts = [wire.ProducePart(name, partition_of(each.index)) for name, each in listed]
    batches = [each.records for _, each in listed]
    valid = request.acks in _ACKS
    sent = caller.submit(wire.Produce(parts, "batch"), batches) if valid else None
    return _settle(caller, request, parts, sent)


def partition_of(index: int) -> int:
    """No topic has the one that stands for a negative number."""
    return index if index >= 0 else MAX_PARTITIONS


def _outcomes(answer: Answer, count: int) -> list[wire.ProducedPart]:
    reply, _ = answer
    if isinstance(reply, wire.Error):
        return [wire.ProducedPart(error=reply)] * count
    assert isinstance(reply, wire.Produced)
    return reply.parts


async def _settle(
    caller: Caller,
    request: Fields,
    parts: list[wire.ProducePart],
    sent: "asyncio.Future[Answer] | None",
) -> Fields | None:
    outcomes = zip(parts, _outcomes(await sent, len(parts)), strict=True) if sent else None
    responses = []
    for topic in request.topic_data:
        answers = []
        for each in topic.partition_data:
            code, offset, error = Code.invalid_required_acks, -1, None
            if outcomes:
                part, outcome = next(outcomes)
                try:
                    offset = await _finish(caller, request, part, each.records, outcome)
                except TailraceError as failure:
                    error = failure
                code = _code(caller, request, error)
            if error and not request.acks:  # As in Kafka: only the connection's end can tell it.
                raise ProtocolError(f"a produce with acks=0 has failed: {error}")
            answers.append(
                Fields(
                    index=each.index,
                    error_code=code,
                    base_offset=offset,
                    log_append_time=None,
                    log_start_offset=-1,
                    record_errors=(),
                    error_message=message_of(error),
                )
            )
        responses.append(Fields(name=topic.name, partition_responses=answers))
    return Fields(responses=responses) if request.acks else None


async def _finish(
    caller: Caller,
    request: Fields,
    part: wire.ProducePart,
    batch: memoryview,
    outcome: wire.ProducedPart,
) -> int:
    """Return the batch's offset. A partition may have forgotten what Kafka's would know."""

    async def again(kind: type[wire.Produce] = wire.Produce) -> wire.ProducedPart:
        return _outcomes(await caller.submit(kind([part], "batch"), [batch]), 1)[0]

    place = part.topic, part.partition
    overtakes = bool(outcome.error) and _note_failure(caller, place, batch)
    if outcome.error and outcome.error.code == OverloadedError.code:  # It may fit by itself.
        outcome = await again()
    if outcome.error and outcome.error.code == NotEnlistedError.code and request.transactional_id:
        alias = wire.ProducerId(layout.read_header(batch).producer_id, 0)
        enlist = EnlistAlias(request.transactional_id, alias, [wire.Part(*part.slot)], verify=True)
        await caller.ask(enlist, wire.ProducerId)
        outcome = await again()
    if outcome.error and outcome.error.code == OutOfSequenceError.code:
        outcome = await again(wire.Produce if overtakes else Resume)
    if outcome.error:
        raise outcome.error.exception()
    caller.failed.pop(place, None)
    return outcome.offset


def _note_failure(caller: Caller, place: tuple[str, int], batch: memoryview) -> bool:
    """Return whether an earlier batch of the same producer has failed there, and is still due."""
    if len(batch) < layout.HEADER_BYTES or len(place[0]) > MAX_TOPIC_NAME:
        return False
    header = layout.read_header(batch)
    own = header.producer_id, header.producer_epoch, header.base_sequence
    due = caller.failed.get(place)
    if due and due[:2] == own[:2] and due != own:
        return True
    if due or len(caller.failed) < MAX_PARTITIONS:
        caller.failed[place] = own
        return False
    return True


def _code(caller: Caller, request: Fields, error: TailraceError | None) -> Code:
    if isinstance(error, FencedError) and error.maybe_written:  # It is behind its sequence.
        return Code.out_of_order_sequence_number
    code = code_for(error, errors.PRODUCE)
    if code is Code.not_enough_replicas and error and error.maybe_written:
        return Code.not_enough_replicas_after_append
    denied = code is Code.topic_authorization_failed and request.transactional_id
    if denied and caller.lacks(request.transactional_id, "transactions"):
        return Code.transactional_id_authorization_failed
    return code
