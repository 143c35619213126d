"""Lays the ranges of several partitions out in one object, as it streams to the bucket.

Only what no open transaction can change is packed, with the transactions dissolved: aborted batches
and markers become empty batches, and committed ones ordinary. So the bucket needs no state of them.
"""

import zlib
from collections.abc import AsyncIterator, Iterator

import msgspec

from tailrace._limits import KIB, MIB
from tailrace._wire import Payload
from workers.pacing import Pacer
from workers.partitions.segmented import AnySegment, SegmentedPartition
from workers.tier.documents import Range
from workers.tier.segment import INDEX_INTERVAL_BYTES
from workers.wal.index import Entry
from workers.wal.manifest import SegmentInfo
from workers.wal.reader import Run

_LENT_BYTES = 256 * KIB
_LEAST_STEPS = 16
"""An object passes its limit by one step at most, or by one batch."""
MAX_RANGE_BYTES = 64 * MIB
"""So much has to fit the cache, for the search past a damaged batch without an index."""


class Packer:
    def __init__(self, name: str, limit_bytes: int) -> None:
        self.name = name
        self.size = 0
        self._limit_bytes = limit_bytes
        self._pacer = Pacer()
        self._ranges: list[Range] = []
        self._open: Range | None = None
        self._index: list[Entry] = []

    @property
    def room_bytes(self) -> int:
        return self._limit_bytes - self.size

    @property
    def full(self) -> bool:
        return self.room_bytes <= 0

    async def pack(
        self,
        partition: SegmentedPartition,
        sources: list[tuple[AnySegment, range]],
        like: SegmentInfo,
        ranges: list[Range],
        *,
        whole: bool,
    ) -> AsyncIterator[Payload]:
        """Yield the bytes of those offsets, and add to `ranges` where they are.

        The ranges take their id and times from `like`. Unless `whole`, stop at a full object.
        """
        self._ranges, self._open = ranges, None
        step = min(INDEX_INTERVAL_BYTES, self._limit_bytes // _LEAST_STEPS)
        for segment, offsets in sources:
            async for run in partition.runs(segment, step, offsets):
                if run.data is None or (self._open and self._open.size >= MAX_RANGE_BYTES):
                    for index in self._close():
                        yield index
                if run.data is None:
                    lost = self._new(like, max(run.start.offset, offsets.start), run)
                    lost.end_offset = min(run.end.offset, offsets.stop)
                    lost.max_timestamp_ms = like.max_timestamp_ms
                else:
                    aborted = partition.producers.aborted
                    data = aborted.dissolve(run.data, run.start.offset, run.end.offset)
                    self._add(like, run, len(data))
                    # Each view of a mapping holds a descriptor until its part has been sent.
                    yield data if len(data) >= _LENT_BYTES else bytes(data)
                await self._pacer.breathe()
                if self.full and not whole:
                    break
        for index in self._close():
            yield index

    def _new(self, like: SegmentInfo, base_offset: int, run: Run) -> Range:
        new = Range(like.id, base_offset, base_offset, sealed=True, source_bytes=run.end.position)
        new.written_ms, new.created_ms = like.written_ms, like.created_ms
        self._ranges.append(new)
        return new

    def _add(self, like: SegmentInfo, run: Run, size: int) -> None:
        if self._open is None:
            self._open, self._index = self._new(like, run.start.offset, run), []
            self._open.object, self._open.position = self.name, self.size
        info, indexed = self._open, self._index[-1].position if self._index else 0
        if info.size > indexed and info.size + size - indexed > INDEX_INTERVAL_BYTES:
            self._index.append(Entry(run.start.offset, info.max_timestamp_ms, info.size))
        info.size, self.size = info.size + size, self.size + size
        info.end_offset, info.source_bytes = run.end.offset, run.end.position
        info.records = min(like.records, info.end_offset - info.base_offset)  # Or fewer.
        info.max_timestamp_ms = max(info.max_timestamp_ms, run.max_timestamp_ms)

    def _close(self) -> Iterator[bytes]:
        info, self._open = self._open, None
        if info and self._index:
            packed = msgspec.msgpack.encode(self._index)
            info.index_bytes, info.index_crc = len(packed), zlib.crc32(packed)
            self.size += len(packed)
            yield packed
