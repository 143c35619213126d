"""A durable partition: a list of segments, wherever they are held.

If it is tiered, its `remote` has the offsets that those leave out.
"""

import logging
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import AsyncIterator, Callable, Sequence
from operator import methodcaller

from tailrace._errors import TailraceError
from tailrace._records import layout, markers
from tailrace._records.compression import Inflater
from tailrace._wire import PartOffsets, ProducerId
from workers.api.topics import Topic, TopicSettings
from workers.partitions import retention
from workers.partitions.base import Partition, Read
from workers.tier.remote import Remote
from workers.tier.segment import TieredSegment
from workers.wal.manifest import Manifest, now_ms
from workers.wal.reader import NO_LIMIT, Run, SegmentReader
from workers.wal.segment import Held, Segment
from workers.wal.store import SegmentGoneError, SegmentStore
from workers.wal.watermark import Mark

AnySegment = Held | TieredSegment

_MAX_LOST_RANGES = 100
_log = logging.getLogger(__name__)


def base_offset_of(segment: AnySegment) -> int:
    return segment.info.base_offset


def step_from(at: Mark, offset: int, stop: int, max_bytes: int) -> Callable[[SegmentReader], Run]:
    """What a reader is asked for the run at `at`, or at `offset` if that is further on."""
    look = ("run_at", offset) if at.offset < offset else ("step", at)
    return methodcaller(*look, stop, max_bytes)


class SegmentedPartition(Partition):
    most_replaced = NO_LIMIT
    """The segments that one `replace` can take."""

    def __init__(
        self,
        store: SegmentStore,
        topic: Topic,
        number: int,
        settings: TopicSettings,
        manifest: Manifest,
    ) -> None:
        super().__init__(store.folders, topic, number, settings, manifest)
        self.store = store
        self.segments: Sequence[Held] = []
        self.remote: Remote | None = None
        self.compacting = False
        """Taking segments from under a compaction would make it start again."""
        self.on_marker: Callable[[int, bool], None] | None = None
        """Is told the producer id and the outcome of each transaction that ends here."""
        self.upkeep_error: TailraceError | None = None
        """Why retention or compaction last failed, until it succeeds."""
        self._lost: dict[int, int] = {}
        """The damage found since the start: the first offset of each range, by its last."""

    @property
    def size_bytes(self) -> int:
        return sum(segment.info.size for segment in self.segments)

    @property
    @abstractmethod
    def open_segment(self) -> Held | None: ...

    def all_segments(self) -> list[AnySegment]:
        """Those that are held, and the bucket's between them, in order."""
        if not self.remote:
            return list(self.segments)
        return sorted([*self.segments, *self.remote.beside(self.segments)], key=base_offset_of)

    def local_at(self, offset: int) -> Held | None:
        after = bisect_right(self.segments, offset, key=base_offset_of)
        segment = self.segments[after - 1] if after else None
        return segment if segment and offset < segment.info.end_offset else None

    def describe(self) -> PartOffsets:
        found = super().describe()
        found.tiered_offset = self.remote.published_offset if self.remote else None
        lost = sorted((first, last) for last, first in self._lost.items())
        found.problems = [f"offsets {a} to {b} are lost" for a, b in lost if b >= self.start_offset]
        found.problems += [str(error) for error in (self._refusal, self.upkeep_error) if error]
        return found

    # Writing

    def end_transaction(self, producer: ProducerId, *, commit: bool) -> None:
        """Write the marker, unless it is there. Its epoch, the next one, fences late batches."""
        self.check_writable()
        if not self.producers.has_ended(producer):
            marker = markers.marker(producer.id, producer.epoch + 1, commit=commit)
            self.append(marker, layout.read_header(marker))
            if self.on_marker:
                self.on_marker(producer.id, commit)

    def is_old(self, segment: Held) -> bool:
        return now_ms() - segment.info.created_ms >= self.settings.roll_ms

    @abstractmethod
    async def roll(self) -> None:
        """End the open segment, so that retention and compaction can have it."""

    @abstractmethod
    def checkpoint(self) -> None:
        """Shorten the next recovery, if that is worth while."""

    # Removing

    async def expire(self) -> None:
        """Apply the retention settings."""
        settings = self.settings
        if settings.expires:
            infos = [segment.info for segment in self.all_segments()]
            keep = settings.retention_ms, settings.retention_bytes
            offset = retention.start_offset(infos, *keep, now_ms())
            await self.delete_records(min(offset, self.released_offset))
        await self.evict()

    async def evict(self) -> None:
        """Remove the segments that local retention lets go, if the bucket's manifest has them."""
        settings, remote = self.settings, self.remote
        busy = self.compacting or self._refusal
        if busy or not (remote and remote.published and settings.tiered):
            return
        keep = settings.local_retention_ms, settings.local_retention_bytes
        offset = retention.start_offset([each.info for each in self.segments], *keep, now_ms())
        gone = [
            s
            for s in self.segments
            if s.info.size > 0 and s.info.end_offset <= offset and remote.has(s)
        ]
        if gone:
            await self._evict(gone)

    @abstractmethod
    async def _evict(self, gone: Sequence[Held]) -> None: ...

    @abstractmethod
    async def replace(self, old: list[AnySegment], draft: Segment) -> None:
        """Put a synced draft in the place of the sealed segments whose offsets it covers."""

    @abstractmethod
    async def note_compacted(self, offset: int, tombstones: list[tuple[int, int]]) -> None: ...

    def settled(self) -> list[AnySegment]:
        """Those before the open segment, in which no transaction is open."""
        last = self.open_segment
        limit = min(self.stable_offset, last.info.base_offset if last else NO_LIMIT)
        return [s for s in self.all_segments() if s.info.sealed and s.info.end_offset <= limit]

    def compactable(self) -> list[AnySegment]:
        """A record must not leave the bucket for the sake of a later one that is not there yet."""
        limit = self.remote.published_offset if self.remote else self.written_offset
        return [segment for segment in self.settled() if segment.info.end_offset <= limit]

    # Reading

    @abstractmethod
    async def _step(self, segment: Held, at: Mark, offset: int, stop: int, max_bytes: int) -> Run:
        """The run at `at`, or the one that holds `offset` if that is further on."""

    @abstractmethod
    async def _read_held(self, segment: Held, offset: int, stop: int, max_bytes: int) -> Read: ...

    @abstractmethod
    async def _search_held(
        self, segment: Held, timestamp_ms: int, offset: int, stop: int, inflater: Inflater
    ) -> int | None: ...

    async def runs(
        self, segment: AnySegment, max_bytes: int, offsets: range | None = None
    ) -> AsyncIterator[Run]:
        """All that is in the segment now, or has those offsets, intact or lost."""
        offsets = offsets or range(segment.info.base_offset, segment.info.end_offset)
        at, stop = Mark(0, segment.info.base_offset), offsets.stop
        while at.offset < stop:
            if isinstance(segment, TieredSegment):
                run = await segment.search(step_from(at, offsets.start, stop, max_bytes))
                if self.remote and run.data:
                    self.remote.read_ahead(segment, run)
            else:
                run = await self._step(segment, at, offsets.start, stop, max_bytes)
            if run.data is None:
                self._note_lost(run)
            yield run
            at = run.end

    def _note_lost(self, run: Run) -> None:
        last = run.end.offset - 1
        if last not in self._lost and len(self._lost) < _MAX_LOST_RANGES:
            self._lost[last] = run.start.offset
            _log.error("offsets %d to %d of %s are lost", run.start.offset, last, self)

    async def _read(self, offset: int, stop_offset: int, max_bytes: int) -> Read:
        if offset < self.start_offset:
            return Read(self._part(self.start_offset, "trimmed"))
        segment = self.local_at(offset)
        if segment is None:
            return self._read_tiered(offset, stop_offset, max_bytes)
        stop = min(stop_offset, segment.info.end_offset)
        try:
            read = await self._read_held(segment, offset, stop, max_bytes)
            # If it has left meanwhile, so may what says who aborted.
            if offset >= self.start_offset and not segment.retired:
                return read
        except SegmentGoneError:
            pass
        self.check_offset(offset)
        return await self._read(offset, stop_offset, max_bytes)

    def _read_tiered(self, offset: int, stop_offset: int, max_bytes: int) -> Read:
        assert self.remote
        run = self.remote.run_at(offset, stop_offset, max_bytes)
        if run.data is None:
            self._note_lost(run)
            return Read(self._part(min(run.end.offset, stop_offset), "lost"))
        return Read(self._part(run.end.offset), run.data, run.data)

    async def offset_at(self, timestamp_ms: int, inflater: Inflater) -> int | None:
        since, start, end = max(timestamp_ms, layout.NULL), self.start_offset, self.released_offset
        self.check_offset(start)
        try:
            for segment in self.all_segments():
                if segment.info.max_timestamp_ms < since:
                    continue
                asked = since, start, min(end, segment.info.end_offset), inflater
                if not isinstance(segment, TieredSegment):
                    if (offset := await self._search_held(segment, *asked)) is not None:
                        return offset
                elif found := await segment.search(methodcaller("first_since", *asked)):
                    return int(found[0])
        except SegmentGoneError:
            return await self.offset_at(timestamp_ms, inflater)
        return None
