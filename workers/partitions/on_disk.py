"""A single node's durable partition: segments on this disk, of which only the last may be open."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any, cast

from tailrace._errors import StorageError, TailraceError
from tailrace._limits import KIB
from tailrace._records import layout
from tailrace._records.compression import Inflater
from tailrace._records.layout import BatchHeader
from workers.api.topics import INTERNAL, Topic, TopicSettings
from workers.partitions import epochs
from workers.partitions.base import Read
from workers.partitions.segmented import AnySegment, SegmentedPartition, base_offset_of, step_from
from workers.partitions.snapshots import Snapshots
from workers.wal.files import storage_error
from workers.wal.manifest import Manifest
from workers.wal.reader import Run, SegmentReader
from workers.wal.segment import Held, Segment
from workers.wal.store import Found, SegmentGoneError, SegmentStore
from workers.wal.syncing import SyncFailedError
from workers.wal.watermark import Mark

_VITAL_STEP_BYTES = 16 * KIB
_log = logging.getLogger(__name__)


class DiskPartition(SegmentedPartition):
    def __init__(
        self,
        store: SegmentStore,
        topic: Topic,
        number: int,
        settings: TopicSettings,
        manifest: Manifest,
    ) -> None:
        super().__init__(store, topic, number, settings, manifest)
        self.segments: list[Segment] = [store.open(self.home, info) for info in manifest.segments]
        end_offset = max(self.start_offset, manifest.evicted_offset)
        for last in self.segments[-1:]:
            last.info.sealed |= end_offset > last.info.end_offset
            end_offset = max(end_offset, last.info.end_offset)
        self.written_offset = self.released_offset = end_offset
        self.snapshots = Snapshots(store, self.home)
        self.producers = self.snapshots.restore(self.manifest, self.segments, self.written_offset)
        self._transactional_end = 0
        """Below it are batches of transactions, which are synced whatever the settings say."""
        self._in_own_epoch = False
        self._flusher: asyncio.Task[None] | None = None
        self._flush_now = asyncio.Event()

    @property
    def open_segment(self) -> Segment | None:
        return self.segments[-1] if self.segments and not self.segments[-1].info.sealed else None

    def _list(self, segments: list[Segment], **changes: Any) -> None:
        if not self.open_segment and self.manifest.snapshot.offset != self.written_offset:
            # Before retention or compaction can have the batches that it comes from.
            on_disk_from = base_offset_of(self.segments[0]) if self.segments else 0
            changes["snapshot"] = self.snapshots.at_roll(
                self.producers,
                self.written_offset,
                max(self.start_offset, self.manifest.compacted_offset, on_disk_from),
            )
        self._save(segments=[segment.info for segment in segments], **changes)
        self.segments = segments

    # Writing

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

    async def roll(self) -> None:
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

    async def _evict(self, evicted: Sequence[Held]) -> None:
        gone = [segment for segment in self.segments if segment in evicted]
        try:
            if gone[-1] is self.open_segment:
                self._seal(gone[-1])
            evicted_offset = max(self.manifest.evicted_offset, gone[-1].info.end_offset)
            self._list([s for s in self.segments if s not in gone], evicted_offset=evicted_offset)
        except OSError as cause:
            raise self._disk_error(cause, "evict from") from None
        for segment in gone:
            self.store.remove(segment)

    async def _trim(self, start_offset: int) -> None:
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

    async def replace(self, old: list[AnySegment], draft: Segment) -> None:
        if any(segment.retired for segment in old):
            self.store.remove(draft)
            raise SegmentGoneError
        try:
            self._list(
                sorted([draft, *(s for s in self.segments if s not in old)], key=base_offset_of)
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

    async def note_compacted(self, offset: int, tombstones: list[tuple[int, int]]) -> None:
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

    async def _search(self, segment: Held, look: Callable[[SegmentReader], Found]) -> Found:
        try:
            return await self.store.search(cast(Segment, segment), look)
        except OSError as cause:
            raise self._disk_error(cause, "read") from None

    async def _step(self, segment: Held, at: Mark, offset: int, stop: int, max_bytes: int) -> Run:
        return await self._search(segment, step_from(at, offset, stop, max_bytes))

    async def _read_held(self, segment: Held, offset: int, stop: int, max_bytes: int) -> Read:
        assert isinstance(segment, Segment)
        run = await self._search(segment, lambda reader: reader.run_at(offset, stop, max_bytes))
        if run.data is not None:
            return Read(self._part(run.end.offset), run.data, self.store.shareable(segment, run))
        if segment.sync_failure and run.end > segment.synced:  # The journal may have them.
            raise StorageError(f"the end of {self} cannot be read until a restart")
        if self.remote and self.remote.backs(segment, offset):
            return self._read_tiered(offset, stop, max_bytes)
        self._note_lost(run)
        return Read(self._part(min(run.end.offset, stop), "lost"))

    async def _search_held(
        self, segment: Held, timestamp_ms: int, offset: int, stop: int, inflater: Inflater
    ) -> int | None:
        found = await self._search(
            segment, lambda reader: reader.first_since(timestamp_ms, offset, stop, inflater)
        )
        return found[0] if found else None
