"""An ephemeral partition: the newest batches, in a ring in memory.

Only its manifest touches the disk. That reserves offsets in large blocks, and a restart begins
above them, so that no offset is used twice.
"""

import contextlib
import functools
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from tailrace._protocol.errors import RecordTooLargeError
from tailrace._protocol.limits import format_bytes
from tailrace._protocol.records import layout
from tailrace._protocol.records.compression import Inflater
from tailrace._protocol.records.jit import allocate
from tailrace._protocol.records.layout import BatchHeader
from tailrace._protocol.records.validate import first_offset_since
from tailrace._protocol.records.walk import walk_batches
from tailrace.ringbuf.overwriting import OverwritingRing
from tailrace.workers.api.topics import Topic, TopicSettings
from tailrace.workers.partitions.base import Partition, PartitionSpec, Read
from tailrace.workers.partitions.file_changes import FileChanges
from tailrace.workers.steps import FileSteps
from tailrace.workers.wal.file_work import Change
from tailrace.workers.wal.folders import Folders
from tailrace.workers.wal.reader import NO_LIMIT

RESERVED_OFFSETS = 1_000_000_000


@dataclass(slots=True)
class _Label:
    base_offset: int
    max_timestamp_ms: int


class RingPartition(Partition):
    """A subclass reserves the offsets, and its `_write` then calls `_put`."""

    def __init__(self, folders: Folders, spec: PartitionSpec) -> None:
        super().__init__(folders, spec)
        self._ring: OverwritingRing[_Label] = OverwritingRing(spec.settings.ephemeral_buffer_bytes)
        self._trimmed_offset = 0

    @property
    def size_bytes(self) -> int:
        return self._ring.used_bytes

    def configure(self, topic: Topic, settings: TopicSettings) -> None:
        super().configure(topic, settings)
        old, capacity = self._ring, settings.ephemeral_buffer_bytes
        if capacity != old.capacity_bytes:
            self._ring = OverwritingRing(capacity)
            for number, block in enumerate(old.blocks):
                if block.end - block.start <= capacity:
                    self._keep(old.view(number), block.label)
                else:
                    self._ring = OverwritingRing(capacity)  # Dropping a block drops all older ones.
            if not self._ring.blocks:
                self.start_offset = self.written_offset
            self.note_change()

    def _put(self, batch: memoryview, header: BatchHeader) -> None:
        if len(batch) > self._ring.capacity_bytes:
            raise RecordTooLargeError(
                f"batch of {format_bytes(len(batch))} exceeds ephemeral_buffer_bytes "
                f"({format_bytes(self._ring.capacity_bytes)}) of topic {self.topic.name!r}"
            )
        layout.stamp(batch, self.written_offset, 0)
        self._keep(batch, _Label(self.written_offset, header.max_timestamp_ms))

    def _keep(self, batches: memoryview, label: _Label) -> None:
        kept = self._ring.append(batches, label).label
        kept.max_timestamp_ms = max(kept.max_timestamp_ms, label.max_timestamp_ms)
        self.start_offset = max(self._trimmed_offset, self._ring.blocks[0].label.base_offset)

    async def _trim(self, start_offset: int) -> None:
        self.start_offset = self._trimmed_offset = start_offset

    def _is_in_tail(self, offset: int) -> bool:
        blocks = self._ring.blocks
        return bool(blocks) and blocks[-1].label.base_offset <= offset

    async def _read(self, offset: int, stop_offset: int, max_bytes: int) -> Read:
        if offset < self._trimmed_offset:
            return Read(self._part(self._trimmed_offset, "trimmed"))
        if offset < self.start_offset:
            return Read(self._part(self.start_offset, "evicted"))
        blocks = self._ring.blocks
        number = bisect_right(blocks, offset, key=lambda block: block.label.base_offset) - 1
        data = self._ring.view(number, max_bytes)
        base_offset = blocks[number].label.base_offset
        skipped, first_offset, _, _ = walk_batches(data, base_offset, offset, NO_LIMIT)
        size, next_offset, _, _ = walk_batches(data[skipped:], first_offset, stop_offset, max_bytes)
        # Copy, since the ring may be overwritten while the answer waits for its front.
        batches = allocate(size)
        batches[:] = data[skipped : skipped + size]
        return Read(self._part(next_offset), batches, batches)

    async def offset_at(self, timestamp_ms: int, inflater: Inflater) -> int | None:
        for number, block in enumerate(self._ring.blocks):
            late_enough = block.label.max_timestamp_ms >= timestamp_ms
            data = self._ring.view(number) if late_enough else memoryview(b"")
            for _, batch in layout.split(data):
                inflated = inflater.inflate(batch)
                offset = first_offset_since(inflated, timestamp_ms, self.start_offset)
                if offset != layout.NULL:
                    return offset
        return None


class EphemeralPartition(RingPartition):
    """A single node's ephemeral partition, which reserves its offsets in its manifest."""

    @functools.cached_property
    def files(self) -> FileChanges:
        return FileChanges(self, self._folders, self._is_ready, self._preparing)

    def _write(self, batch: memoryview, header: BatchHeader, may_wait: bool, now_ms: int) -> None:
        if self.files.job or not self._is_ready(header):
            self.files.make_ready(header, may_wait)
        self._put(batch, header)

    def _is_ready(self, header: BatchHeader) -> bool:
        return self.written_offset + header.records <= self.manifest.start_offset

    def _preparing(self, header: BatchHeader) -> Change:
        return self._reserving(self.written_offset + header.records + RESERVED_OFFSETS)

    @contextlib.contextmanager
    def _reserving(self, offset: int) -> Iterator[FileSteps]:
        def reserve() -> FileSteps:
            above = self._folders.make_unsynced(self.log_dir.path)
            yield from self.files.saving({"start_offset": offset}, after=above)

        yield reserve()
        self.manifest = msgspec.structs.replace(self.manifest, start_offset=offset)

    def stopping(self) -> FileSteps:
        if self.manifest.start_offset != self.written_offset:
            with self._reserving(self.written_offset) as work:
                yield from work

    def close(self) -> None:
        self.files.cancel_job()
