"""A durable partition: a list of segments, of which only the last may be open.

If it is tiered, its `remote` has the offsets that those leave out.
"""

import asyncio
import logging
from bisect import bisect_right
from collections.abc import AsyncIterator, Callable
from operator import methodcaller
from typing import Any

from tailrace._errors import StorageError, TailraceError
from tailrace._limits import KIB
from tailrace._records import layout, markers
from tailrace._records.compression import Inflater
from tailrace._records.layout import BatchHeader
from tailrace._records.validate import first_offset_since
from tailrace._wire import PartOffsets, ProducerId
from workers.api.topics import INTERNAL, Topic, TopicSettings
from workers.partitions import epochs, retention
from workers.partitions.base import Partition, Read
from workers.partitions.snapshots import Snapshots
from workers.tier.remote import Remote
from workers.tier.segment import TieredSegment
from workers.wal.files import storage_error
from workers.wal.manifest import Manifest, now_ms
from workers.wal.reader import Run, SegmentReader
from workers.wal.segment import Segment
from workers.wal.store import Found, SegmentGoneError, SegmentStore
from workers.wal.syncing import SyncFailedError
from workers.wal.watermark import Mark

AnySegment = Segment | TieredSegment

_MAX_LOST_RANGES = 100
_VITAL_STEP_BYTES = 16 * KIB
_log = logging.getLogger(__name__)


def _base_offset(segment: AnySegment) -> int:
    return segment.info.base_offset


class DiskPartition(Partition):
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
        self.segments = [store.open(self.home, info) for info in self.manifest.segments]
        self.remote: Remote | None = None
        self.compacting = False
        """Taking segments from under a compaction would make it start again."""
        end_offset = max(self.start_offset, manifest.evicted_offset)
        for last in self.segments[-1:]:
            last.info.sealed |= end_offset > last.info.end_offset
            end_offset = max(end_offset, last.info.end_offset)
        self.written_offset = self.released_offset = end_offset
        self.snapshots = Snapshots(store, self.home)
        self.producers = self.snapshots.restore(self.manifest, self.segments, self.written_offset)
        self.on_marker: Callable[[int, bool], None] | None = None
        """Is told the producer id and the outcome of each transaction that ends here."""
        self._transactional_end = 0
        """Below it are batches of transactions, which are synced whatever the settings say."""
        self.upkeep_error: TailraceError | None = None
        """Why retention or compaction last failed, until it succeeds."""
        self._lost: dict[int, int] = {}
        """The damage found since the start: the first offset of each range, by its last."""
        self._in_own_epoch = False
        self._flusher: asyncio.Task[None] | None = None
        self._flush_now = asyncio.Event()

    @property
    def size_bytes(self) -> int:
        return sum(segment.info.size for segment in self.segments)

    @property
    def open_segment(self) -> Segment | None:
        return self.segments[-1] if self.segments and not self.segments[-1].info.sealed else None

    def all_segments(self) -> list[AnySegment]:
        """Those on this disk, and the bucket's between them, in order."""
        if not self.remote:
            return list(self.segments)
        return sorted([*self.segments, *self.remote.beside(self.segments)], key=_base_offset)

    def local_at(self, offset: int) -> Segment | None:
        after = bisect_right(self.segments, offset, key=_base_offset)
        segment = self.segments[after - 1] if after else None
        return segment if segment and offset < segment.info.end_offset else None

    def describe(self) -> PartOffsets:
        found = super().describe()
        found.tiered_offset = self.remote.published_offset if self.remote else None
        lost = sorted((first, last) for last, first in self._lost.items())
        found.problems = [f"offsets {a} to {b} are lost" for a, b in lost if b >= self.start_offset]
        found.problems += [str(error) for error in (self._refusal, self.upkeep_error) if error]
        return found

    def _list(self, segments: list[Segment], **changes: Any) -> None:
        if not self.open_segment and self.manifest.snapshot.offset != self.written_offset:
            # Before retention or compaction can have the batches that it comes from.
            on_disk_from = _base_offset(self.segments[0]) if self.segments else 0
            changes["snapshot"] = self.snapshots.at_roll(
                self.producers,
                self.written_offset,
                max(self.start_offset, self.manifest.compacted_offset, on_disk_from),
            )
        self._save(segments=[segment.info for segment in segments], **changes)
        self.segments = segments

    # Writing

    def end_transaction(self, producer: ProducerId, *, commit: bool) -> None:
        """Write the marker, unless it is there. Its epoch, the next one, fences late batches."""
        self.check_writable()
        if not self.producers.has_ended(producer):
            marker = markers.marker(producer.id, producer.epoch + 1, commit=commit)
            self.append(marker, layout.read_header(marker))
            if self.on_marker:
                self.on_marker(producer.id, commit)

    def _write(self, batch: memoryview, header: BatchHeader) -> None:
        # Readers have to commit, and transactions to end, on a disk that takes no more records.
        if header.attributes & layout.CONTROL or self.topic.name in INTERNAL:
            self._folders.on_reserve(lambda: self._put(batch, header, _VITAL_STEP_BYTES))
        else:
            self._put(batch, header, self._folders.check_space(len(batch)) // 2)
        self.snapshots.note_batch(len(batch))
        if self.remote:
            self.remote.on_change(len(batch))
        if header.attributes & layout.TRANSACTIONAL:
            self._transactional_end = self.written_offset + header.records

    def _put(self, batch: memoryview, header: BatchHeader, spare_bytes: int) -> None:
        segment, full_bytes = self.open_segment, self.settings.roll_bytes
        if segment and (segment.info.size + len(batch) > full_bytes or self.is_old(segment)):
            self._seal(segment)
        if not (self.open_segment and self._in_own_epoch):
            self._begin()
        layout.stamp(batch, self.written_offset, self.manifest.epochs[-1][0])
        segment = self.segments[-1]
        segment.append(batch, header, min(full_bytes, segment.info.size + spare_bytes))

    def is_old(self, segment: Segment) -> bool:
        return now_ms() - segment.info.created_ms >= self.settings.roll_ms

    def _seal(self, segment: Segment) -> None:
        if segment.info.size:
            self.store.finish(segment)
            segment.info.sealed = True

    def _begin(self) -> None:
        """List the segment and the epoch that are to be written, before they are."""
        added = [] if self.open_segment else [self.store.create(self.home, self.written_offset)]
        known = self.manifest.epochs
        own = known if self._in_own_epoch else epochs.begin(known, self.written_offset)
        self._list(self.segments + added, epochs=own)
        self._in_own_epoch = True

    def roll(self) -> None:
        """Seal the open segment, so that retention and compaction can have it."""
        try:
            if (segment := self.open_segment) and segment.info.size and not self._refusal:
                self._seal(segment)
                self._list(self.segments)
        except OSError as cause:
            raise self._disk_error(cause, "roll") from None

    def segment_to_sync(self) -> Segment | None:
        """What has to be durable before this round's appends are released."""
        strict = self.settings.acks_after_sync or self._transactional_end > self.released_offset
        return self.open_segment if strict and not self._refusal else None

    def checkpoint(self) -> None:
        if self.open_segment and self._in_own_epoch and not self.deleted:
            self.snapshots.checkpoint(
                self.producers, self.open_segment, self.manifest.epochs[-1][0]
            )

    def end_round(self) -> None:
        super().end_round()
        if not self.settings.acks_after_sync and not self._refusal:
            if self._unsynced_records() >= self.settings.flush_messages:
                self._flush_now.set()
            self._flusher = self._flusher or asyncio.create_task(self._flush())

    def _unsynced_records(self) -> int:
        return self.written_offset - self.open_segment.synced.offset if self.open_segment else 0

    async def _flush(self) -> None:
        """Sync by count or by time, for as long as there are unsynced records."""
        loop = asyncio.get_running_loop()
        due_at = loop.time() + self.settings.flush_ms / 1000
        try:
            while self._unsynced_records():
                timer = loop.call_at(due_at, self._flush_now.set)
                await self._flush_now.wait()
                timer.cancel()
                self._flush_now.clear()
                due_at = loop.time() + self.settings.flush_ms / 1000
                if self.open_segment:
                    await self.store.syncer.sync_aside(self.open_segment)
        except SyncFailedError as failure:
            self.fence(failure)
        finally:
            self._flusher = None

    def _disk_error(self, cause: OSError, verb: str) -> TailraceError:
        if isinstance(cause, SyncFailedError):
            return self.fence(cause)
        return super()._disk_error(cause, verb)

    def fence(self, failure: SyncFailedError) -> TailraceError:
        """Take no more writes, until a restart has seen what the disk really holds."""
        _log.error("%s takes no more writes, because a sync failed: %s", self, failure)
        error = storage_error(failure, f"sync {self}, which takes no more writes until a restart")
        self._refuse(error)
        return error

    # Removing

    def expire(self) -> None:
        """Apply the retention settings."""
        settings = self.settings
        if settings.expires:
            infos = [segment.info for segment in self.all_segments()]
            keep = settings.retention_ms, settings.retention_bytes
            offset = retention.start_offset(infos, *keep, now_ms())
            self.delete_records(min(offset, self.released_offset))
        self.evict()

    def evict(self) -> None:
        """Remove the segments that local retention lets go, if the bucket's manifest has them."""
        settings, remote = self.settings, self.remote
        if (
            not (remote and remote.published and settings.tiered)
            or self.compacting
            or self._refusal
        ):
            return
        keep = settings.local_retention_ms, settings.local_retention_bytes
        offset = retention.start_offset([each.info for each in self.segments], *keep, now_ms())
        gone = [
            s
            for s in self.segments
            if s.info.size > 0 and s.info.end_offset <= offset and remote.has(s)
        ]
        if not gone:
            return
        try:
            if gone[-1] is self.open_segment:
                self._seal(gone[-1])
            evicted_offset = max(self.manifest.evicted_offset, gone[-1].info.end_offset)
            self._list([s for s in self.segments if s not in gone], evicted_offset=evicted_offset)
        except OSError as cause:
            raise self._disk_error(cause, "evict from") from None
        for segment in gone:
            self.store.remove(segment)

    def _trim(self, start_offset: int) -> None:
        if segment := self.open_segment:
            if start_offset == segment.info.end_offset:
                self._seal(segment)
            elif start_offset > segment.synced.offset:  # The start must never pass the end.
                self.store.syncer.sync(segment)
        gone = [s for s in self.segments if s.info.sealed and s.info.end_offset <= start_offset]
        self._list(self.segments[len(gone) :], start_offset=start_offset)
        self.start_offset = start_offset
        if self.remote:
            self.remote.drop_below(start_offset)
        for segment in gone:
            self.store.remove(segment)

    def replace(self, old: list[AnySegment], draft: Segment) -> None:
        """Put a synced draft in the place of the sealed segments whose offsets it covers."""
        if any(segment.retired for segment in old):
            self.store.remove(draft)
            raise SegmentGoneError
        try:
            self._list(
                sorted([draft, *(s for s in self.segments if s not in old)], key=_base_offset)
            )
        except OSError:
            on_disk = self._folders.load(self.home)  # The failure may have come after the rename.
            if on_disk and draft.info not in on_disk.segments:
                self.store.remove(draft)
            raise
        for segment in old:
            if isinstance(segment, Segment):
                self.store.remove(segment)
        self.store.promote(draft)
        if self.remote:
            self.remote.on_change(draft.info.size)

    def settled(self) -> list[AnySegment]:
        """The sealed segments in which no transaction is open."""
        stable_offset = self.stable_offset
        return [
            s for s in self.all_segments() if s.info.sealed and s.info.end_offset <= stable_offset
        ]

    def compactable(self) -> list[AnySegment]:
        """A record must not leave the bucket for the sake of a later one that is not there yet."""
        limit = self.remote.published_offset if self.remote else self.written_offset
        return [segment for segment in self.settled() if segment.info.end_offset <= limit]

    def note_compacted(self, offset: int, tombstones: list[tuple[int, int]]) -> None:
        self._list(self.segments, compacted_offset=offset, tombstones=tombstones)

    def close(self) -> None:
        if self._flusher:
            self._flusher.cancel()
        if self.deleted:
            for segment in self.all_segments():
                segment.retire()
        elif self.open_segment:
            self.store.finish(self.open_segment)
            self.checkpoint()
            if self._in_own_epoch:
                self.open_segment.watermark.sync()

    # Reading

    async def search(self, segment: AnySegment, look: Callable[[SegmentReader], Found]) -> Found:
        if isinstance(segment, TieredSegment):
            return await segment.search(look)
        try:
            return await self.store.search(segment, look)
        except OSError as cause:
            raise self._disk_error(cause, "read") from None

    async def runs(
        self, segment: AnySegment, max_bytes: int, offsets: range | None = None
    ) -> AsyncIterator[Run]:
        """All that is in the segment now, or has those offsets, intact or lost."""
        offsets = offsets or range(segment.info.base_offset, segment.info.end_offset)
        at, stop = Mark(0, segment.info.base_offset), offsets.stop
        while at.offset < stop:
            look = ("run_at", offsets.start) if at.offset < offsets.start else ("step", at)
            run = await self.search(segment, methodcaller(*look, stop, max_bytes))
            if run.data is None:
                self._note_lost(run)
            elif self.remote and isinstance(segment, TieredSegment):
                self.remote.read_ahead(segment, run)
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
            run = await self.search(segment, lambda reader: reader.run_at(offset, stop, max_bytes))
        except SegmentGoneError:
            self.check_offset(offset)
            return await self._read(offset, stop_offset, max_bytes)
        if offset < self.start_offset:  # Trimmed meanwhile, and with it what says who aborted.
            return await self._read(offset, stop_offset, max_bytes)
        if run.data is None:
            if segment.sync_failure and run.end > segment.synced:  # The journal may have them.
                raise StorageError(f"the end of {self} cannot be read until a restart")
            if self.remote and self.remote.backs(segment, offset):
                return self._read_tiered(offset, stop_offset, max_bytes)
            self._note_lost(run)
            return Read(self._part(min(run.end.offset, stop), "lost"))
        return Read(self._part(run.end.offset), run.data, self.store.shareable(segment, run))

    def _read_tiered(self, offset: int, stop_offset: int, max_bytes: int) -> Read:
        assert self.remote
        run = self.remote.run_at(offset, stop_offset, max_bytes)
        if run.data is None:
            self._note_lost(run)
            return Read(self._part(min(run.end.offset, stop_offset), "lost"))
        return Read(self._part(run.end.offset), run.data, run.data)

    async def offset_at(self, timestamp_ms: int, inflater: Inflater) -> int | None:
        since, start, end = max(timestamp_ms, layout.NULL), self.start_offset, self.released_offset

        def look(reader: SegmentReader) -> int | None:
            for run in reader.batches_since(since, start, min(end, segment.info.end_offset)):
                if not run.data:  # So that a reader who starts here is told of the gap.
                    return max(run.start.offset, start)
                offset = first_offset_since(inflater.inflate(run.data), since, start)
                if offset != layout.NULL:
                    return offset
            return None

        self.check_offset(start)
        try:
            for segment in self.all_segments():
                if segment.info.max_timestamp_ms >= since:
                    found = await self.search(segment, look)
                    if found is not None:
                        return found
        except SegmentGoneError:
            return await self.offset_at(timestamp_ms, inflater)
        return None
