"""One compaction of one partition's sealed segments.

Groups of segments are replaced oldest first, each by one change of the manifest. So whenever it is
cut short, a tombstone is gone only if every older record of its key is, and a marker only if
its transaction's batches are gone or have become ordinary ones.

Segments in the bucket take part like any other. What replaces them is on this disk, until it has
been uploaded in its turn.
"""

import contextlib
import mmap
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

import numpy as np

from tailrace._errors import StorageError
from tailrace._limits import GIB, KIB
from tailrace._records import layout
from tailrace._records.compression import Inflater
from workers.compaction.draft import Draft
from workers.compaction.key_map import SHARES, KeyMap
from workers.compaction.rewrite import uncompressed_bytes
from workers.pacing import Pacer
from workers.partitions.segmented import AnySegment, SegmentedPartition
from workers.tier.segment import TieredSegment
from workers.wal.manifest import now_ms
from workers.wal.store import SegmentGoneError

_STEP_BYTES = 128 * KIB
_MAX_GROUP_BYTES = 2 * GIB
_MAX_TOMBSTONE_TIMES = 64


@dataclass
class _Source:
    segment: AnySegment
    first_ordinal: int
    """A multiple of 8, so that no two segments share a byte of the bits."""
    tombstones: int = 0
    obsolete: int = 0
    damaged: bool = False
    transactional: bool = False
    taken_ordinal: int = 0
    """After its last record that is neither aborted nor a marker."""

    @property
    def stop_ordinal(self) -> int:
        return self.first_ordinal + self.segment.info.records


def tombstones_expire_below(partition: SegmentedPartition) -> int:
    passed_by_ms = now_ms() - partition.settings.delete_retention_ms
    return max(
        (offset for offset, ms in partition.manifest.tombstones if ms <= passed_by_ms), default=0
    )


class Compaction:
    def __init__(self, partition: SegmentedPartition, memory_bytes: int) -> None:
        self._partition = partition
        self._memory_bytes = memory_bytes
        self._inflater = Inflater()
        self._pacer = Pacer()
        self._sources: list[_Source] = []
        ordinal = 0
        for segment in partition.compactable():
            self._sources.append(_Source(segment, ordinal))
            ordinal += segment.info.records + 7 & -8
        self._bit_bytes = ordinal // 8 + 1

    async def run(self) -> None:
        """Raises SegmentGoneError if segments were removed under it, and it has to start again."""
        partition, manifest = self._partition, self._partition.manifest
        partition.store.folders.make(partition.home)
        # In a file, so that the kernel can page them out however long the log is.
        with tempfile.TemporaryFile(dir=partition.home.folder) as file:
            os.posix_fallocate(file.fileno(), 0, self._bit_bytes)
            self._bits = memoryview(mmap.mmap(file.fileno(), self._bit_bytes))
        await self._decide()
        damaged = [source.segment.info for source in self._sources if source.damaged]
        end_offset = self._sources[-1].segment.info.end_offset if self._sources else 0
        # A damaged segment stays as it is, so each later tombstone may still have work to do.
        end_offset = damaged[0].base_offset if damaged else max(end_offset, partition.start_offset)
        expired = (
            tombstones_expire_below(partition)
            if partition.settings.delete_retention_ms
            else end_offset
        )
        expired = min(expired, end_offset)
        tombstones = 0
        for group in self._groups():
            # A damaged segment may have batches that still need the markers after it.
            after_damage = group[0].segment.info.base_offset >= end_offset
            if not (after_damage and any(source.transactional for source in group)):
                tombstones += await self._rewrite(group, expired)
        times = [each for each in manifest.tombstones if each[0] > expired]
        if tombstones and end_offset > max(expired, *(offset for offset, _ in times), 0):
            times = [*times[: _MAX_TOMBSTONE_TIMES - 1], (end_offset, now_ms())]
        self._check_wanted()
        await partition.note_compacted(end_offset, times)
        if damaged:
            raise StorageError(
                f"segment {damaged[0].stem} of {partition} is damaged, so it was not compacted, "
                "and later tombstones and transactions stay; delete_records past it ends that"
            )

    def _check_wanted(self) -> None:
        if self._partition.deleted or not self._partition.settings.compacts:
            raise SegmentGoneError

    async def _pieces(self, source: _Source) -> AsyncIterator[tuple[memoryview, memoryview | None]]:
        """Yield uncompressed batches, with their original if it is compressed, up to any damage."""
        async for run in self._partition.runs(source.segment, _STEP_BYTES):
            if run.data is None:
                source.damaged = True
                return
            aborted = self._partition.producers.aborted
            data = aborted.dissolve(run.data, run.start.offset, run.end.offset)
            source.transactional |= data is not run.data
            while data:
                if size := uncompressed_bytes(data):
                    yield data[:size], None
                else:
                    size = layout.read_header(data).length + layout.UNCOUNTED_BYTES
                    yield self._inflater.inflate(data[:size]), data[:size]
                data = data[size:]
                await self._pacer.breathe()

    async def _decide(self) -> None:
        compacted_offset = self._partition.manifest.compacted_offset
        clean = [s for s in self._sources if s.segment.info.end_offset <= compacted_offset]
        dirty = self._sources[len(clean) :]
        records = sum(source.segment.info.records for source in dirty)
        keys = KeyMap(self._memory_bytes, records)
        first_share, width = 0, SHARES
        while first_share < SHARES:
            keys.begin(first_share, first_share + width)
            taken = await self._note(keys, dirty, dirty=True)
            if taken is None:
                await self._note(keys, clean, dirty=False)
                first_share += width
            elif width == 1:
                raise StorageError("log_cleaner_memory_bytes is too small for this topic's keys")
            else:  # The bits that this pass has set are right all the same.
                fitting = min(max(taken, records // 16), records)
                width = max(1, width * fitting * 9 // (10 * records))
            for at in range(0, len(keys.slots) if first_share < SHARES else 0, _STEP_BYTES):
                np.frombuffer(keys.slots[at : at + _STEP_BYTES], np.uint8).fill(0)
                await self._pacer.breathe()
        for source in self._sources:
            bits = self._bits[source.first_ordinal // 8 : (source.stop_ordinal + 7) // 8]
            for at in range(0, len(bits), _STEP_BYTES):
                source.obsolete += int.from_bytes(bits[at : at + _STEP_BYTES]).bit_count()
                await self._pacer.breathe()

    async def _note(self, keys: KeyMap, sources: list[_Source], *, dirty: bool) -> int | None:
        """Return None, or how many records had been taken when the map was full."""
        for source in sources:
            ordinal, source.tombstones = source.first_ordinal, 0
            async for plain, _ in self._pieces(source):
                ordinal, tombstones, room = keys.note(
                    plain, ordinal, source.stop_ordinal, self._bits, dirty=dirty
                )
                source.tombstones += tombstones
                if not room:
                    return ordinal - sources[0].first_ordinal
            source.taken_ordinal = ordinal
        return None

    def _groups(self) -> Iterator[list[_Source]]:
        """Neighbours whose live records will about fill a segment."""
        settings = self._partition.settings
        group: list[_Source] = []
        live_bytes = all_bytes = 0
        for source in self._sources:
            info = source.segment.info
            live = info.size * (info.records - source.obsolete) // max(1, info.records)
            if group:
                too_large = (
                    live_bytes + live > settings.span_bytes
                    or all_bytes + info.size > _MAX_GROUP_BYTES
                    or len(group) >= self._partition.most_replaced
                )
                # Else old records would outlive their retention by joining ever newer ones.
                too_long = (
                    settings.expires
                    and info.written_ms - group[0].segment.info.created_ms > settings.span_ms
                )
                if too_large or too_long or source.damaged or group[-1].damaged:
                    yield group
                    group, live_bytes, all_bytes = [], 0, 0
            group.append(source)
            live_bytes, all_bytes = live_bytes + live, all_bytes + info.size
        if group:
            yield group

    async def _rewrite(self, group: list[_Source], expired: int) -> int:
        """Make the group one segment, if that changes anything. Return the tombstones left."""
        first, last = group[0].segment.info, group[-1].segment.info
        shrinks = any(
            s.obsolete or s.transactional or (s.tombstones and s.segment.info.base_offset < expired)
            for s in group
        )
        # Joining alone is not worth bringing segments back from the bucket.
        joins = group[1:] and not any(isinstance(s.segment, TieredSegment) for s in group)
        if group[0].damaged or not (shrinks or joins):
            return sum(source.tombstones for source in group)
        self._check_wanted()
        partition, store = self._partition, self._partition.store
        draft = Draft(
            store, store.create(partition.home, first.base_offset, draft=True), self._bits
        )
        try:
            for source in group:
                ordinal = source.first_ordinal
                async for plain, packed in self._pieces(source):
                    ordinal = await draft.copy(plain, packed, ordinal, expired)
                if source.damaged or ordinal != source.taken_ordinal:
                    raise StorageError(f"a segment of {partition} changed while it was compacted")
            await draft.finish(last.end_offset)
            info = draft.segment.info
            info.created_ms, info.written_ms = first.created_ms, last.written_ms
            self._check_wanted()
        except BaseException:
            with contextlib.suppress(OSError):
                await draft.wait()
            store.remove(draft.segment)
            raise
        await partition.replace([source.segment for source in group], draft.segment)
        return draft.tombstones
