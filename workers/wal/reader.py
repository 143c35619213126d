"""Finds offsets and times in a segment. Every byte that it returns has passed its CRC."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from tailrace._limits import KIB
from tailrace._records import layout
from tailrace._records.compression import Inflater
from tailrace._records.validate import first_offset_since
from tailrace._records.walk import DAMAGED, walk_batches
from workers.wal.damage import find_next_batch
from workers.wal.index import BY_OFFSET, BY_TIME, INTERVAL_BYTES, Entry, Index, IndexDamagedError
from workers.wal.manifest import SegmentInfo
from workers.wal.watermark import Mark

NO_LIMIT = 2**62
SMALLEST_MAPPED_BYTES = 64 * KIB
"""A read that asks for less is copied, even if its one batch is larger: it may be a lone one."""


class Run(NamedTuple):
    """Whole batches that follow each other: all intact, or else all lost."""

    start: Mark
    end: Mark
    data: memoryview | None
    """None if they are lost."""
    max_timestamp_ms: int = layout.NULL


class Log(Protocol):
    def read(self, position: int, length: int) -> memoryview: ...
    def view(self, position: int, length: int) -> memoryview: ...
    def size(self) -> int: ...


class Readable(Protocol):
    """A segment, wherever it lives."""

    @property
    def info(self) -> SegmentInfo: ...
    @property
    def log(self) -> Log: ...
    @property
    def index(self) -> Index: ...
    @property
    def reindexed(self) -> bool: ...


class SegmentReader:
    """Raises IndexDamagedError if the index is wrong, or lacks entries that it should have."""

    def __init__(self, segment: Readable, *, mapped: bool) -> None:
        self._segment = segment
        self._mapped = mapped

    def intact(self, start: Mark, stop: Mark, max_bytes: int) -> Run:
        """The intact batches from `start` that lie below `stop`. There may be none."""
        left = stop.position - start.position
        length = min(left, max(max_bytes, layout.HEADER_BYTES))
        mapped = self._mapped and length >= SMALLEST_MAPPED_BYTES
        read = self._segment.log.view if mapped else self._segment.log.read
        while True:
            data = read(start.position, length)
            size, offset, latest, needed = walk_batches(data, start.offset, stop.offset, max_bytes)
            if size or not length < needed <= left:
                return Run(start, Mark(start.position + size, offset), data[:size], latest)
            length = needed

    def step(self, start: Mark, stop_offset: int, max_bytes: int) -> Run:
        """The run at `start`, which is never empty. `stop_offset` lies between two batches."""
        stop = Mark(self._segment.info.size, stop_offset)
        run = self.intact(start, stop, max_bytes)
        if run.data:
            return run
        end = self._after_damage(start)
        while end.offset < stop_offset and not self.intact(end, stop, 1).data:
            end = self._after_damage(end)
        return Run(start, end, None)

    def _after_damage(self, start: Mark) -> Mark:
        segment = self._segment
        anchor = Mark(segment.info.size, segment.info.end_offset)
        if start.position >= segment.log.size():
            return anchor
        slot = segment.index.slot_at_most(BY_OFFSET, start.offset) + 1
        if slot < len(segment.index):
            anchor = _mark(segment.index.entry(slot))
        data = segment.log.view(start.position, max(0, anchor.position - start.position))
        at, offset = find_next_batch(data, start.offset, anchor.offset)
        return anchor if at == DAMAGED else Mark(start.position + at, offset)

    def _from_index(self, by: int, key: int) -> Mark:
        index = self._segment.index
        return _mark(index.entry(index.slot_at_most(by, key)))

    def _check_near(self, entry: Mark, run: Run) -> None:
        far = run.start.position - entry.position >= INTERVAL_BYTES
        if far and run.data and not self._segment.reindexed:
            raise IndexDamagedError

    def run_at(self, offset: int, stop_offset: int, max_bytes: int) -> Run:
        """The run whose first batch holds `offset`."""
        at = entry = self._from_index(BY_OFFSET, offset)
        stride = self._segment.index.interval_bytes
        while True:
            if at.offset < offset:
                at = self.intact(at, Mark(self._segment.info.size, offset), stride).end
            run = self.step(at, stop_offset, max_bytes if at.offset == offset else 1)
            self._check_near(entry, run)
            if run.end.offset > offset:
                whole = at.offset == offset or not run.data
                return run if whole else self.step(at, stop_offset, max_bytes)
            at = run.end

    def batches_since(self, timestamp_ms: int, offset: int, stop_offset: int) -> Iterator[Run]:
        """Each batch that ends past `offset` and has, or may have had, a record from that time."""
        entry = max(
            self._from_index(BY_TIME, timestamp_ms - 1), self._from_index(BY_OFFSET, offset)
        )
        at = entry
        while at.offset < stop_offset:
            run = self.step(at, stop_offset, 1)
            self._check_near(entry, run)
            if run.end.offset > offset and (not run.data or run.max_timestamp_ms >= timestamp_ms):
                yield run
            at = run.end

    def first_since(
        self, timestamp_ms: int, offset: int, stop_offset: int, inflater: Inflater
    ) -> tuple[int, bool] | None:
        """The first of those offsets that has or may have had that time, and whether it is lost."""
        for run in self.batches_since(timestamp_ms, offset, stop_offset):
            if not run.data:  # So that a reader who starts here is told of the gap.
                return max(run.start.offset, offset), True
            found = first_offset_since(inflater.inflate(run.data), timestamp_ms, offset)
            if found != layout.NULL:
                return found, False
        return None

    def reindex(self, entry: Entry) -> Iterator[int]:
        """Index the segment from `entry`, its last. Yield the latest timestamp after each step."""
        segment, at, latest = self._segment, _mark(entry), entry.max_timestamp_before_ms
        after_loss = False
        yield latest
        while at.offset < segment.info.end_offset:
            run = self.step(at, segment.info.end_offset, INTERVAL_BYTES)
            before, latest = latest, max(latest, run.max_timestamp_ms)
            # Lost records count as being as late as the next, so that a lookup meets their gap.
            segment.index.add(Entry(at.offset, latest if after_loss else before, at.position))
            at, after_loss = run.end, run.data is None
            yield latest


def _mark(entry: Entry) -> Mark:
    return Mark(entry.position, entry.offset)
