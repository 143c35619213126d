"""One object that takes over from small and mostly dead ones, with each partition's ranges joined.

Things are merged only with enough others of about their size, so a byte is rewritten a number of
times that grows with the logarithm of the object's size.
"""

import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import NamedTuple

from tailrace._wire import Payload
from workers.pacing import Pacer
from workers.partitions.segmented import AnySegment, SegmentedPartition
from workers.tier.documents import Range
from workers.tier.packer import MAX_RANGE_BYTES, Packer
from workers.tier.segment import TieredSegment
from workers.wal.manifest import SegmentInfo
from workers.wal.segment import Held
from workers.wal.store import SegmentGoneError

_FEWEST_OBJECTS, _FEWEST_RANGES = 8, 16
"""To be merged at once. Small means that so many would not fill an object."""
_LEAST_GROWTH = 3


class Window(NamedTuple):
    """Ranges that follow each other, and are to become one."""

    partition: SegmentedPartition
    segments: list[TieredSegment]
    home: Held | None
    """The local segment that has them all, if any does."""

    def is_current(self) -> bool:
        partition = self.partition
        return not (partition.deleted or partition.compacting) and all(
            not each.retired and partition.local_at(each.info.base_offset) is self.home
            for each in self.segments
        )


def _worth_merging(sizes: Sequence[int], fewest: int) -> int:
    """How many at the end are."""
    total = largest = best = 0
    for count, size in enumerate(reversed(sizes), 1):
        total, largest = total + size, max(largest, size)
        if count >= fewest and total >= _LEAST_GROWTH * largest:
            best = count
    return best


def _may_move(partition: SegmentedPartition, segment: TieredSegment) -> bool:
    home = partition.local_at(segment.info.base_offset)
    stale = home and home.info.id != segment.info.id
    return not (segment.damaged or stale or partition.compacting)


def _neighbours(
    partition: SegmentedPartition, chosen: Iterable[TieredSegment], most_bytes: int
) -> Iterator[Window]:
    """Cut them wherever they cannot be joined."""
    window, size = None, 0
    for segment in chosen:
        info, home = segment.info, partition.local_at(segment.info.base_offset)
        if not _may_move(partition, segment):
            continue
        if window and not (
            window.home is home
            and window.segments[-1].info.end_offset == info.base_offset
            and size + info.size <= most_bytes
            # Else old records would outlive their retention by joining ever newer ones.
            and info.written_ms - window.segments[0].info.created_ms <= partition.settings.span_ms
        ):
            yield window
            window = None
        if window is None:
            window, size = Window(partition, [], home), 0
        window.segments.append(segment)
        size += info.size
    if window:
        yield window


async def plan(
    partitions: list[SegmentedPartition], sizes: dict[str, int], object_bytes: int
) -> list[Window]:
    """`sizes` has each object that the partitions name."""
    pacer, range_bytes = Pacer(), min(object_bytes, MAX_RANGE_BYTES)
    live, pinned, crumbs = Counter[str](), set(), set()
    for partition in partitions:
        remote = partition.remote
        assert remote
        small = (s for s in remote.segments if s.info.size * _FEWEST_RANGES < range_bytes)
        for window in _neighbours(partition, small, range_bytes):
            count = _worth_merging([each.info.size for each in window.segments], _FEWEST_RANGES)
            crumbs.update(window.segments[len(window.segments) - count :])
        for segment in remote.segments:
            live[segment.info.object] += segment.info.size + segment.info.index_bytes
            if not _may_move(partition, segment):
                pinned.add(segment.info.object)
        await pacer.breathe()
    free = [name for name in live if name not in pinned]
    small_objects = sorted(
        (name for name in free if sizes[name] * _FEWEST_OBJECTS < object_bytes),
        key=lambda name: -live[name],
    )
    count = _worth_merging([live[name] for name in small_objects], _FEWEST_OBJECTS)
    doomed = {*small_objects[len(small_objects) - count :]}
    doomed.update(name for name in free if 2 * live[name] < sizes[name])
    windows: list[Window] = []
    for partition in partitions if doomed or crumbs else ():
        remote = partition.remote
        assert remote
        chosen = (s for s in remote.segments if s.info.object in doomed or s in crumbs)
        windows += _neighbours(partition, chosen, range_bytes)
        await pacer.breathe()
    # Those that gain most come first, since a merge may end early.
    return sorted(filter(Window.is_current, windows), key=lambda window: -len(window.segments))


class Merge:
    """It takes no more windows once the object is full, or at `deadline`, since uploads wait."""

    def __init__(self, packer: Packer, windows: list[Window], deadline: float) -> None:
        self.packer = packer
        self._windows = windows
        self._deadline = deadline
        self._packed: list[tuple[Window, list[Range]]] = []
        self.late = False

    async def pieces(self) -> AsyncIterator[Payload]:
        for window in self._windows:
            self.late = time.monotonic() > self._deadline
            size = sum(each.info.size for each in window.segments)
            if self.late or (self.packer.size and size > self.packer.room_bytes):
                return
            try:
                async for piece in self._pack(window):
                    yield piece
            except SegmentGoneError:
                continue

    async def _pack(self, window: Window) -> AsyncIterator[Payload]:
        infos = [each.info for each in window.segments]
        like = SegmentInfo(infos[0].id, infos[0].base_offset, infos[-1].end_offset)
        like.records = sum(info.records for info in infos)
        like.created_ms, like.written_ms = infos[0].created_ms, max(i.written_ms for i in infos)
        sources: list[tuple[AnySegment, range]]
        if window.home:  # Which saves a download.
            sources = [(window.home, range(like.base_offset, like.end_offset))]
        else:
            sources = [(s, range(s.info.base_offset, s.info.end_offset)) for s in window.segments]
        ranges: list[Range] = []
        async for piece in self.packer.pack(window.partition, sources, like, ranges, whole=True):
            yield piece
        if all(each.object for each in ranges):
            self._packed.append((window, ranges))
        else:
            for segment in window.segments:
                segment.damaged = True

    def adopt(self) -> list[SegmentedPartition]:
        current = [(window, ranges) for window, ranges in self._packed if window.is_current()]
        for window, ranges in current:
            assert window.partition.remote
            window.partition.remote.put(ranges)
        return [window.partition for window, _ in current]
