"""Reads one page of a topic, forwards from some positions or backwards from them."""

import asyncio
import contextlib
import heapq
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import NamedTuple

from tailrace import Gap, Record, RecordBatch
from tailrace._protocol import wire
from tailrace._protocol.errors import (
    InvalidArgumentError,
    NotAuthorizedError,
    UnknownPartitionError,
    UnknownTopicError,
)
from tailrace._protocol.limits import MIB
from tailrace._protocol.records.columns import read_columns
from tailrace._protocol.records.compression import Inflater
from tailrace._tools import FetchedSpan, FetchPosition, LoopAdmin, Positions, SpanReader, Target
from tailrace.broker.matching import Integers, matching_rows, records_at
from tailrace.broker.web import limits

START = FetchPosition(0)
_LEAST_WIDTH, _MOST_WIDTH = 16, 1 << 18
_INFLATER = Inflater()


class Filter(NamedTuple):
    """The key that a record must have, and the text that its value must contain."""

    key: bytes | None = None
    text: bytes | None = None


class Piece(NamedTuple):
    """Some of a partition, up to `end`."""

    partition: int
    content: RecordBatch | Gap
    end: FetchPosition

    def records(self, wanted: Filter, most: int = sys.maxsize) -> list[Record]:
        """Return the first matches."""
        if isinstance(batch := self.content, Gap):
            return []
        rows = matching_rows(batch, sys.maxsize, *wanted)
        return records_at(batch, rows[:most]) if len(rows) else []


def pieces_of(topic: str, span: FetchedSpan) -> Iterator[Piece]:
    if isinstance(batches := span.content, Gap):
        yield Piece(span.partition, batches, span.end)
        return
    offset = span.offset
    while offset < span.end.offset:
        offsets = range(offset, span.end.offset)
        batch, offset, batches = read_columns(batches, topic, span.partition, offsets, _INFLATER)
        offset = offset if batches else span.end.offset
        yield Piece(span.partition, batch, span.end.at(offset))


def size_of(record: Record) -> int:
    headers = sum(len(name) + len(value or b"") for name, value in record.headers)
    return len(record.value or b"") + len(record.key or b"") + headers


class TopicView(NamedTuple):
    """The partitions that a request reads, as they were at its start."""

    name: str
    id: int
    logs: dict[int, wire.PartOffsets]
    metadata: wire.TopicMetadata

    def at(self, partition: int, offset: int) -> FetchPosition:
        return FetchPosition(offset, self.logs[partition].epoch, self.logs[partition].horizon)


class RecordPage(NamedTuple):
    events: list[tuple[Record | Gap, FetchPosition]]
    """Each record or gap, with the position after it."""
    positions: Positions
    more: bool


class Access:
    """One login's way to the broker."""

    _turns = asyncio.Semaphore(limits.MAX_READS)

    def __init__(self, target: Target) -> None:
        self.target = target
        self.admin = LoopAdmin(target, limits.BROKER_SECONDS)

    def close(self) -> None:
        self.admin.disconnect()

    async def view(self, topic: str, partitions: range | None) -> TopicView:
        admin = self.admin
        (known,) = (await admin.run(admin.metadata([topic], [0]))).topics
        numbers = range(known.partition_count)
        if partitions and partitions.start not in numbers:
            raise UnknownPartitionError(f"topic {topic!r} has no partition {partitions.start}")
        numbers = numbers[partitions.start : partitions.stop] if partitions else numbers
        logs = await admin.run(
            admin.offsets([wire.OffsetsPart(topic, n, known.id) for n in numbers])
        )
        return TopicView(topic, known.id, dict(zip(numbers, logs, strict=True)), known)

    def reader(
        self, view: TopicView, positions: Positions, partitions: Iterable[int] | None
    ) -> SpanReader:
        def start_of(topic_id: int, partition: int) -> FetchPosition:
            if topic_id != view.id:
                raise UnknownTopicError(f"topic {view.name!r} was deleted")
            return positions.get(partition, START)

        url, keys = self.target
        return SpanReader(url, view.name, start_of, MIB, partitions=partitions, **keys)

    @contextlib.asynccontextmanager
    async def _reading(self, view: TopicView, positions: Positions) -> AsyncIterator[SpanReader]:
        async with self._turns:
            reader = self.reader(view, positions, positions)
            try:
                yield reader
            finally:
                reader.disconnect()

    async def check_readable(self, view: TopicView) -> None:
        """Raise unless the login may consume the topic. Its offsets may be seen with less."""
        part = wire.ReadPart(
            view.name, number := min(view.logs), view.id, offset=view.logs[number].end_offset
        )
        reply = await self.admin.run(self.admin.ask(wire.Fetch([part], 0, 0), wire.Fetched))
        for error in (each.error.exception() for each in reply.parts if each.error):
            if isinstance(error, NotAuthorizedError):
                raise error

    async def verify(self, view: TopicView, positions: Positions) -> None:
        """Raise if a log has forked below a position at its end, which no read would look at."""
        doubtful = {
            number: at
            for number, log in view.logs.items()
            if (at := positions.get(number, START)).offset >= log.stable_offset
            and (at.offset > log.end_offset or at.epoch not in (0, log.epoch))
        }
        if doubtful:
            async with self._reading(view, doubtful) as reader:
                await reader.run(reader.verify())

    async def forwards(
        self, view: TopicView, starts: Positions, ends: Positions, wanted: Filter, limit: int
    ) -> RecordPage:
        """Read up to `ends`, or until the page is full or its time is up."""
        positions, events = dict(starts), list[tuple[Record | Gap, FetchPosition]]()
        behind = {
            n: at for n, end in ends.items() if (at := starts.get(n, START)).offset < end.offset
        }
        if not behind:
            return RecordPage(events, positions, False)
        async with self._reading(view, behind) as reader:
            ends_at, room = time.monotonic() + limits.SCAN_SECONDS, limits.PAGE_BYTES
            await reader.run(reader.limit(ends))
            while span := await reader.run(reader.next_span()):
                for piece in pieces_of(view.name, span):
                    if isinstance(piece.content, Gap):
                        events.append((piece.content, piece.end))
                    for record in piece.records(wanted, limit):
                        events.append((record, after := piece.end.at(record.offset + 1)))
                        if not (limit := limit - 1) or (room := room - size_of(record)) <= 0:
                            positions[piece.partition] = after
                            return RecordPage(events, positions, _is_behind(positions, ends))
                    positions[piece.partition] = piece.end
                if time.monotonic() > ends_at:
                    break
                await asyncio.sleep(0)
        return RecordPage(events, positions, _is_behind(positions, ends))

    async def backwards(
        self, view: TopicView, stops: Positions, wanted: Filter, limit: int
    ) -> RecordPage:
        """Read what lies below `stops`, the newest first. Partitions are merged by their times."""
        tails = [_BackwardScan(view, n, stops.get(n, START).offset) for n in view.logs]
        if (
            len(open_tails := [each for each in tails if each.has_unread])
            > limits.MAX_NEWEST_PARTITIONS
        ):
            raise InvalidArgumentError(
                f"the newest records are found among at most {limits.MAX_NEWEST_PARTITIONS} "
                "partitions; give a range as `partition`, such as 0-99"
            )
        events, room = list[tuple[Record | Gap, FetchPosition]](), limits.PAGE_BYTES
        if open_tails:
            starts = {each.number: view.at(each.number, each.stop) for each in open_tails}
            async with self._reading(view, starts) as reader:
                ends_at = time.monotonic() + limits.SCAN_SECONDS
                empty = {each.number: each for each in open_tails}
                ready: list[tuple[float, int, _BackwardScan]] = []  # A heap, with the newest first.
                while limit and room > 0:
                    for scan in list(empty.values()):
                        if scan.has_found:
                            heapq.heappush(ready, (-scan.newest_ms(), scan.number, scan))
                        if scan.has_found or not scan.has_unread:
                            del empty[scan.number]
                    if empty and time.monotonic() < ends_at:
                        await _read_further(
                            reader, view, empty, wanted, limit, room // len(open_tails)
                        )
                        continue
                    if not ready:
                        break
                    _, number, scan = heapq.heappop(ready)
                    empty[number] = scan
                    events.append((event := scan.pop(), START))
                    if isinstance(event, Record):
                        limit, room = limit - 1, room - size_of(event)
        positions = {each.number: view.at(each.number, each.unshown_below) for each in tails}
        return RecordPage(events, positions, any(t.has_found or t.has_unread for t in tails))


def _is_behind(positions: Positions, ends: Positions) -> bool:
    return any(positions.get(number, START).offset < end.offset for number, end in ends.items())


class _BackwardScan:
    """Reads one partition backwards, in ever wider stretches."""

    def __init__(self, view: TopicView, number: int, stop: int) -> None:
        self.number, self.stop = number, min(stop, view.logs[number].stable_offset)
        self._found: deque[Record | Gap] = deque()
        """What has been read from `stop` on and is not shown yet, oldest first."""
        self._undecoded: tuple[RecordBatch, Integers] | None = None
        """Stands for `_found` until one of its rows is shown. In a wide topic, most never are."""
        self._view, self._width, self._size_bytes = view, 0, 0

    @property
    def has_unread(self) -> bool:
        return self.stop > self._view.logs[self.number].start_offset

    @property
    def has_found(self) -> bool:
        return bool(self._undecoded or self._found)

    @property
    def unshown_below(self) -> int:
        if self._undecoded:
            batch, rows = self._undecoded
            return 1 + int(batch.offsets[rows[-1]])
        return _offset_after(self._found[-1]) if self._found else self.stop

    def newest_ms(self) -> float:
        if self._undecoded:
            batch, rows = self._undecoded
            return int(batch.timestamps_ms[rows[-1]])
        newest = self._found[-1]
        return float("inf") if isinstance(newest, Gap) else newest.timestamp_ms

    def pop(self) -> Record | Gap:
        self._decode()
        return self._found.pop()

    def _decode(self) -> None:
        if self._undecoded:
            records, self._undecoded = records_at(*self._undecoded), None
            self._found += records
            self._size_bytes += sum(map(size_of, records))

    def widen(self, least: int, room_bytes: int) -> None:
        """Move `stop` back by the next stretch, which is then to be read."""
        is_light = self._size_bytes < room_bytes // 4
        self._width = min(max(least, self._width * (4 if is_light else 1)), _MOST_WIDTH)
        self.stop = max(self._view.logs[self.number].start_offset, self.stop - self._width)
        self._size_bytes = 0

    def add(self, piece: Piece, wanted: Filter, most: int, room_bytes: int) -> None:
        """Keep the last matches of the stretch: at least one, and at most `most`."""
        self._decode()
        found, content = self._found, piece.content
        if isinstance(content, Gap):
            found.append(content)
        elif len(rows := matching_rows(content, sys.maxsize, *wanted)):
            self._undecoded = content, rows[-most - 1 :]
            if found or len(rows) > most or len(content.data) > room_bytes:
                self._decode()
        while len(found) > most or (len(found) > 1 and self._size_bytes > room_bytes):
            self.stop = _offset_after(dropped := found.popleft())
            self._size_bytes -= 0 if isinstance(dropped, Gap) else size_of(dropped)


def _offset_after(event: Record | Gap) -> int:
    return 1 + (event.last_offset if isinstance(event, Gap) else event.offset)


async def _read_further(
    reader: SpanReader,
    view: TopicView,
    scans: dict[int, _BackwardScan],
    wanted: Filter,
    most: int,
    room_bytes: int,
) -> None:
    """Read the next stretch of each of these partitions, all at once."""
    ends = {number: view.at(number, scan.stop) for number, scan in scans.items()}
    for scan in scans.values():
        scan.widen(max(min(most, _LEAST_WIDTH), most // len(scans)), room_bytes)
    starts = {number: view.at(number, scan.stop) for number, scan in scans.items()}
    await reader.run(reader.read_again(starts, ends))
    while span := await reader.run(reader.next_span()):
        for piece in pieces_of(view.name, span):
            scans[span.partition].add(piece, wanted, most, room_bytes)
        await asyncio.sleep(0)
