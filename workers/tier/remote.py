"""One partition's ranges in the bucket.

They leave no hole from the partition's start. Each lies wholly within one local segment, or outside
them all. One within a segment of another id is *stale*: compaction has replaced its source.
"""

import asyncio
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from workers.tier.cache import CHUNK_BYTES, READ_AHEAD_CHUNKS, Cache, Chunk
from workers.tier.documents import Range
from workers.tier.segment import TieredSegment
from workers.wal.reader import Run
from workers.wal.segment import Held
from workers.wal.watermark import Mark

_READ_AHEAD_BYTES = READ_AHEAD_CHUNKS * CHUNK_BYTES
_FOLLOWED_READERS = 8


def _base_offset(segment: TieredSegment) -> int:
    return segment.info.base_offset


def _end_offset(segment: TieredSegment) -> int:
    return segment.info.end_offset


class Remote:
    """`on_change` is told of each change that the bucket is to follow, with its size.

    `hurry` has the backlog uploaded now, and returns what to wait for.
    """

    def __init__(
        self,
        cache: Cache,
        ranges: list[Range],
        on_change: Callable[[int], None],
        hurry: Callable[[], asyncio.Future[None]],
    ) -> None:
        self.segments = [TieredSegment(cache, each) for each in ranges]
        self.on_change = on_change
        self.hurry = hurry
        self.published = False
        """The bucket's manifest has all of `segments`."""
        self.published_offset = 0
        """Where the partition ends in that manifest."""
        self.unpublished_bytes = 0
        self._cache = cache
        self._start_offset = 0
        self._read_ends: dict[int, tuple[TieredSegment, Mark]] = {}
        """Where the last few reads ended. One that starts there is likely to go on."""

    def _overlapping(self, base_offset: int, end_offset: int) -> slice:
        return slice(
            bisect_right(self.segments, base_offset, key=_end_offset),
            bisect_left(self.segments, end_offset, key=_base_offset),
        )

    def beside(self, local: Sequence[Held]) -> list[TieredSegment]:
        """The ranges that lie outside all of those."""
        found, at = [], 0
        for segment in local:
            within = self._overlapping(segment.info.base_offset, segment.info.end_offset)
            found += self.segments[at : within.start]
            at = max(within.start, within.stop)
        return found + self.segments[at:]

    def _last_within(self, segment: Held) -> Range | None:
        within = self._overlapping(segment.info.base_offset, segment.info.end_offset)
        return self.segments[within.stop - 1].info if within.start < within.stop else None

    def is_stale(self, segment: Held) -> bool:
        last = self._last_within(segment)
        return last is not None and last.id != segment.info.id

    def taken(self, segment: Held) -> Mark:
        """How far the bucket has that segment as it is now, or needs none of it."""
        last = self._last_within(segment)
        if last and last.id == segment.info.id:
            return Mark(last.source_bytes, last.end_offset)
        if self._start_offset >= segment.info.end_offset:
            return segment.end
        return Mark(0, max(segment.info.base_offset, self._start_offset))

    def backs(self, segment: Held, offset: int) -> bool:
        """Whether the bucket has that offset, as it is in that segment."""
        at = bisect_right(self.segments, offset, key=_end_offset)
        info = self.segments[at].info if at < len(self.segments) else None
        return bool(info and info.object and info.id == segment.info.id)

    def has(self, segment: Held) -> bool:
        return self.taken(segment).offset >= segment.info.end_offset

    def put(self, ranges: list[Range]) -> None:
        """Add ranges that follow each other, in the place of any that have their offsets."""
        place = self._overlapping(ranges[0].base_offset, ranges[-1].end_offset)
        for segment in self.segments[place]:
            segment.retire()
        kept = (each for each in ranges if each.end_offset > self._start_offset)
        self.segments[place] = [TieredSegment(self._cache, each) for each in kept]
        self.published = False

    def note_published(self, end_offset: int) -> None:
        self.published, self.published_offset, self.unpublished_bytes = True, end_offset, 0

    def drop_below(self, start_offset: int) -> None:
        self._start_offset = start_offset
        gone = bisect_right(self.segments, start_offset, key=_end_offset)
        for segment in self.segments[:gone]:
            segment.retire()
        del self.segments[:gone]
        self.on_change(0)

    # Reading

    def run_at(self, offset: int, stop_offset: int, max_bytes: int) -> Run:
        """Raises NotCachedError instead of waiting."""
        segment = self.segments[bisect_right(self.segments, offset, key=_end_offset)]
        reader, stop = segment.reader(), min(stop_offset, segment.info.end_offset)
        last, mark = self._read_ends.get(offset, (None, None))
        if last is segment and mark:
            run = reader.step(mark, stop, max_bytes)
        else:
            run = reader.run_at(offset, stop, max_bytes)
        if self._read_ends.pop(offset, None):
            self.read_ahead(segment, run)
        else:
            self._note_passed(segment, run)
        self._read_ends[run.end.offset] = segment, run.end
        if len(self._read_ends) > _FOLLOWED_READERS:
            del self._read_ends[next(iter(self._read_ends))]
        return run

    def _note_passed(self, segment: TieredSegment, run: Run) -> None:
        end = segment.info.position + run.end.position
        touched = segment.chunks(run.start.position, run.end.position - run.start.position)
        self._cache.note_passed(each for each in touched if each.position + each.length <= end)

    def read_ahead(self, segment: TieredSegment, run: Run) -> None:
        self._note_passed(segment, run)
        self._cache.read_ahead(islice(self._following(segment, run), READ_AHEAD_CHUNKS))

    def _following(self, segment: TieredSegment, run: Run) -> Iterator[Chunk]:
        yield from segment.chunks(run.end.position, _READ_AHEAD_BYTES)
        at = bisect_right(self.segments, segment.info.end_offset, key=_end_offset)
        for later in self.segments[at : at + READ_AHEAD_CHUNKS]:
            yield from later.index_chunks()
            yield from later.chunks(0, _READ_AHEAD_BYTES)
