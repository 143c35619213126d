"""Fetch, ListOffsets and DeleteRecords.

Workers hide aborted batches, so no fetch lists aborted transactions. There are no fetch sessions.
"""

import asyncio
from collections.abc import Iterator

from kio.schema.errors import ErrorCode as Code

from broker.kafka import errors
from broker.kafka.caller import Caller
from broker.kafka.codec import Fields
from broker.kafka.errors import code_for
from broker.kafka.produce import partition_of
from tailrace import _wire as wire
from tailrace._limits import MAX_FETCH_WAIT_MS
from workers.api.kafka import FetchAll, FetchedAll, Range

_LATEST, _EARLIEST = -1, -2
_PAST_ANY_END = 2**63 - 1
_UNKNOWN = Range("", 0, -1, -1, -1)
_GAPS = {
    "trimmed": Code.offset_out_of_range,
    "evicted": Code.offset_out_of_range,
    # With "out of range" a client would move by itself, by auto.offset.reset, and tell nobody.
    "lost": Code.corrupt_message,
}
_LOST_PAUSE_SECONDS = 0.2
"""Some clients ask again at once, for ever."""


def _within(offset: int) -> int:
    return offset if offset >= 0 else _PAST_ANY_END


async def fetch(caller: Caller, request: Fields) -> Fields:
    if request.get("session_id"):
        return Fields(error_code=Code.fetch_session_id_not_found, session_id=0, responses=())
    asked = {(t.topic, partition_of(p.partition)): p for t in request.topics for p in t.partitions}
    wait_ms = min(max(request.max_wait, 0), MAX_FETCH_WAIT_MS) if request.min_bytes > 0 else 0
    reply, payloads = await caller.submit(
        FetchAll(
            [wire.ReadPart(*place, offset=_within(p.fetch_offset)) for place, p in asked.items()],
            max(request.max_bytes, 0),
            wait_ms,
            "batch",
            "read_committed" if request.isolation_level else "read_uncommitted",
            max([0, *(p.partition_max_bytes for p in asked.values())]),
        )
    )
    if isinstance(reply, wire.Error):
        reply = FetchedAll([wire.FetchedPart(*place, error=reply) for place in asked])
        payloads = [memoryview(b"")] * len(asked)
    assert isinstance(reply, FetchedAll)
    news = {
        (p.topic, p.partition): (p, data) for p, data in zip(reply.parts, payloads, strict=True)
    }
    ranges = {(each.topic, each.partition): each for each in reply.ranges}
    if not any(payloads) and any(part.gap == "lost" for part in reply.parts):
        await asyncio.sleep(min(_LOST_PAUSE_SECONDS, wait_ms / 1000))

    def answer(topic: str, index: int) -> Fields:
        place = topic, partition_of(index)
        ends, (part, records) = ranges.get(place, _UNKNOWN), news.pop(place, (None, b""))
        code = Code.none
        if part and part.error:
            code = code_for(part.error.exception(), errors.PARTITION)
        elif part and part.gap:
            code = _GAPS[part.gap]
        return Fields(
            partition_index=index,
            error_code=code,
            high_watermark=ends.end_offset,
            last_stable_offset=ends.stable_offset,
            log_start_offset=ends.start_offset,
            aborted_transactions=(),
            preferred_read_replica=-1,
            records=records,
        )

    responses = [
        Fields(topic=t.topic, partitions=[answer(t.topic, p.partition) for p in t.partitions])
        for t in request.topics
    ]
    return Fields(error_code=Code.none, session_id=0, responses=responses)


async def _offsets(caller: Caller, request: wire.OffsetsRequest) -> Iterator[wire.PartOffsets]:
    reply, _ = await caller.submit(request)
    if isinstance(reply, wire.Error):
        return iter([wire.PartOffsets(error=reply)] * len(request.parts))
    assert isinstance(reply, wire.Offsets)
    return iter(reply.parts)


def _code(found: wire.PartOffsets) -> Code:
    return code_for(found.error.exception() if found.error else None, errors.PARTITION)


async def list_offsets(caller: Caller, request: Fields) -> Fields:
    def answer(asked: Fields, found: wire.PartOffsets) -> Fields:
        end = found.stable_offset if request.get("isolation_level") else found.end_offset
        offset, timestamp = {_LATEST: end, _EARLIEST: found.start_offset}.get(asked.timestamp), None
        if found.offset is not None and found.offset < end:
            offset, timestamp = found.offset, found.timestamp_ms
        return Fields(
            partition_index=asked.partition_index,
            error_code=_code(found) if asked.timestamp >= _EARLIEST else Code.unsupported_version,
            timestamp=-1 if timestamp is None else timestamp,
            offset=-1 if offset is None else offset,
            leader_epoch=-1,
        )

    parts = [
        wire.OffsetsPart(
            t.name, partition_of(p.partition_index), 0, p.timestamp if p.timestamp >= 0 else None
        )
        for t in request.topics
        for p in t.partitions
    ]
    found = await _offsets(caller, wire.GetOffsets(parts))
    return Fields(
        topics=[
            Fields(name=t.name, partitions=[answer(p, next(found)) for p in t.partitions])
            for t in request.topics
        ]
    )


async def delete_records(caller: Caller, request: Fields) -> Fields:
    def answer(asked: Fields, found: wire.PartOffsets) -> Fields:
        return Fields(
            partition_index=asked.partition_index,
            low_watermark=found.start_offset,
            error_code=_code(found),
        )

    asked = [
        (t.name, partition_of(p.partition_index), p.offset)
        for t in request.topics
        for p in t.partitions
    ]
    lookup = wire.GetOffsets([wire.OffsetsPart(*each[:2]) for each in asked])
    ends = list(await _offsets(caller, lookup))
    parts = [
        wire.CutPart(topic, number, before_offset=end.end_offset if at == _LATEST else _within(at))
        for (topic, number, at), end in zip(asked, ends, strict=True)
        if not end.error
    ]
    cut = await _offsets(caller, wire.DeleteRecords(parts))
    found = iter([end if end.error else next(cut) for end in ends])
    return Fields(
        topics=[
            Fields(name=t.name, partitions=[answer(p, next(found)) for p in t.partitions])
            for t in request.topics
        ]
    )
