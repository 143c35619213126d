"""An ephemeral partition: the newest batches, in a ring in memory.

Only its manifest touches the disk. That reserves offsets in large blocks, and a restart begins
above them, so that no offset is used twice.
"""

from bisect import bisect_right
from dataclasses import dataclass

from ringbuf.overwriting import OverwritingRing
from tailrace._errors import RecordTooLargeError
from tailrace._limits import format_bytes
from tailrace._records import layout
from tailrace._records.compression import Inflater
from tailrace._records.layout import BatchHeader
from tailrace._records.validate import first_offset_since
from tailrace._records.walk import walk_batches
from workers.api.topics import Topic, TopicSettings
from workers.partitions.base import Partition, Read
from workers.wal.folders import Folders
from workers.wal.manifest import Manifest
from workers.wal.reader import NO_LIMIT

RESERVED_OFFSETS = 1_000_000_000


@dataclass(slots=True)
class _Label:
    base_offset: int
    max_timestamp_ms: int


class EphemeralPartition(Partition):
    def __init__(
        self,
        folders: Folders,
        topic: Topic,
        number: int,
        settings: TopicSettings,
        manifest: Manifest,
    ) -> None:
        super().__init__(folders, topic, number, settings, manifest)
        self._ring: OverwritingRing[_Label] = OverwritingRing(settings.ephemeral_buffer_bytes)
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
                    self._ring = OverwritingRing(capacity)  # All before it must go with it.
            if not self._ring.blocks:
                self.start_offset = self.written_offset

    def _write(self, batch: memoryview, header: BatchHeader) -> None:
        if len(batch) > self._ring.capacity_bytes:
            raise RecordTooLargeError(
                f"batch of {format_bytes(len(batch))} exceeds ephemeral_buffer_bytes "
                f"({format_bytes(self._ring.capacity_bytes)}) of topic {self.topic.name!r}"
            )
        if self.written_offset + header.records > self.manifest.start_offset:
            self._save(start_offset=self.written_offset + header.records + RESERVED_OFFSETS)
        layout.stamp(batch, self.written_offset, 0)
        self._keep(batch, _Label(self.written_offset, header.max_timestamp_ms))

    def _keep(self, batches: memoryview, label: _Label) -> None:
        kept = self._ring.append(batches, label).label
        kept.max_timestamp_ms = max(kept.max_timestamp_ms, label.max_timestamp_ms)
        self.start_offset = max(self._trimmed_offset, self._ring.blocks[0].label.base_offset)

    async def _trim(self, start_offset: int) -> None:
        self.start_offset = self._trimmed_offset = start_offset

    def close(self) -> None:
        if not self.deleted and self.manifest.start_offset != self.written_offset:
            self._save(start_offset=self.written_offset)

    async def _read(self, offset: int, stop_offset: int, max_bytes: int) -> Read:
        if offset < self._trimmed_offset:
            return Read(self._part(self._trimmed_offset, "trimmed"))
        if offset < self.start_offset:
            return Read(self._part(self.start_offset, "evicted"))
        blocks = self._ring.blocks
        number = bisect_right(blocks, offset, key=lambda block: block.label.base_offset) - 1
        data = self._ring.view(number, max_bytes)
        skipped, first_offset, _, _ = walk_batches(
            data, blocks[number].label.base_offset, offset, NO_LIMIT
        )
        size, next_offset, _, _ = walk_batches(data[skipped:], first_offset, stop_offset, max_bytes)
        # A copy, since the answer may still wait for its front when the ring comes round.
        batches = memoryview(bytes(data[skipped : skipped + size]))
        return Read(self._part(next_offset), batches, batches)

    async def offset_at(self, timestamp_ms: int, inflater: Inflater) -> int | None:
        for number, block in enumerate(self._ring.blocks):
            late_enough = block.label.max_timestamp_ms >= timestamp_ms
            data = self._ring.view(number) if late_enough else memoryview(b"")
            for _, batch in layout.split(data):
                offset = first_offset_since(
                    inflater.inflate(batch), timestamp_ms, self.start_offset
                )
                if offset != layout.NULL:
                    return offset
        return None
