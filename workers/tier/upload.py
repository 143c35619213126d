"""One object of what the bucket lacks: new batches, and segments that compaction has rewritten.

Each partition goes in the order of its offsets. So no tombstone leaves the bucket before the
records that it deletes have.
"""

from collections.abc import AsyncIterator, Iterable, Iterator

import msgspec

from tailrace._errors import TailraceError
from tailrace._wire import Payload
from workers.partitions.segmented import SegmentedPartition
from workers.tier.documents import Range
from workers.tier.packer import Packer
from workers.wal.segment import Held
from workers.wal.store import SegmentGoneError


def backlog_bytes(partition: SegmentedPartition) -> int:
    remote = partition.remote
    assert remote
    return sum(
        max(0, s.info.size - remote.taken(s).position)
        for s in partition.segments
        if not remote.has(s)
    )


def _ready(partition: SegmentedPartition) -> Iterator[tuple[Held, range, int]]:
    """What is synced and stable, with about its size."""
    remote = partition.remote
    assert remote
    stable_offset = partition.stable_offset
    for segment in partition.segments:
        taken = remote.taken(segment)
        if offsets := range(taken.offset, min(segment.durable.offset, stable_offset)):
            yield segment, offsets, segment.durable.position - taken.position


def ready_bytes(partition: SegmentedPartition) -> int:
    return sum(size for _, _, size in _ready(partition))


class Upload:
    def __init__(self, packer: Packer, partitions: Iterable[SegmentedPartition]) -> None:
        self.packer = packer
        self.visited: list[SegmentedPartition] = []
        self.failures: dict[SegmentedPartition, TailraceError] = {}
        self._partitions = list(partitions)
        self._packed: dict[SegmentedPartition, list[tuple[Held, list[Range]]]] = {}

    async def pieces(self) -> AsyncIterator[Payload]:
        for partition in self._partitions:
            if self.packer.full:
                return
            self.visited.append(partition)
            try:
                async for piece in self._pack(partition):
                    yield piece
            except SegmentGoneError:
                continue
            except TailraceError as error:  # The other partitions go on.
                self.failures[partition] = error

    async def _pack(self, partition: SegmentedPartition) -> AsyncIterator[Payload]:
        remote = partition.remote
        assert remote
        for segment, offsets, _ in [] if partition.deleted else list(_ready(partition)):
            if self.packer.full:
                return
            stale, like = remote.is_stale(segment), msgspec.structs.replace(segment.info)
            if not stale and offsets.start > like.base_offset:
                like.created_ms = like.written_ms
            ranges: list[Range] = []
            # Its batches need not start where the stale ranges do, so it replaces all or none.
            async for piece in self.packer.pack(
                partition, [(segment, offsets)], like, ranges, whole=stale
            ):
                yield piece
            self._packed.setdefault(partition, []).append((segment, ranges))

    def adopt(self) -> list[SegmentedPartition]:
        """Once the object is stored, give each partition the ranges whose sources are current."""
        for partition, packed in self._packed.items():
            remote = partition.remote
            assert remote
            for segment, ranges in packed:
                if not segment.retired:
                    remote.put(ranges)
                    remote.unpublished_bytes += sum(each.size for each in ranges)
                elif segment.info.end_offset > partition.start_offset:
                    break
        return list(self._packed)
