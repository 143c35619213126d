"""A partition whose sequencer is this worker. Its segments are wherever their copies are."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from typing import cast

import msgspec

from tailrace._errors import BrokerUnavailableError, NotEnoughReplicasError, OverloadedError
from tailrace._limits import KIB, MIB
from tailrace._records import layout
from tailrace._records.compression import Inflater
from tailrace._records.layout import BatchHeader
from tailrace._wire import CopyHint, PartOffsets, Payload
from workers.api.topics import INTERNAL, Topic, TopicSettings
from workers.cluster.listing import Change, PlacedSegment
from workers.cluster.ports import MAX_OPERATIONS, Ports
from workers.cluster.repair import Repair
from workers.cluster.sequencer import Sequencer
from workers.cluster.state import State
from workers.partitions import epochs
from workers.partitions.aborted import AbortedIndex
from workers.partitions.base import Read
from workers.partitions.segmented import AnySegment, SegmentedPartition
from workers.wal.manifest import Home
from workers.wal.reader import Run
from workers.wal.segment import Held, Segment
from workers.wal.store import SegmentStore
from workers.wal.watermark import Mark

_CHECKPOINT_BYTES, _BATCH_WORTH_BYTES, _LOG_BYTES_PER_STATE_BYTE = MIB, 4 * KIB, 16
_WORTH_A_DETOUR_BYTES = MIB


class ReplicatedPartition(SegmentedPartition):
    """`is_congested` says whether the worker's logs together have too much unreleased."""

    most_replaced = MAX_OPERATIONS

    def __init__(
        self,
        store: SegmentStore,
        topic: Topic,
        ports: Ports,
        sequencer: Sequencer,
        repair: Repair,
        is_congested: Callable[[], bool],
    ) -> None:
        self.listing = listing = sequencer.listing
        number = listing.log.partition
        super().__init__(store, topic, number, sequencer.settings, listing.record)
        self.home = Home(store.folders.directory.drafts / f"{topic.id}-{number}", topic.id, number)
        self.sequencer = sequencer
        self._ports = ports
        self._repair = repair
        self._is_congested = is_congested
        self.written_offset = self.released_offset = sequencer.written_offset
        state = State.unpack(sequencer.state.pack())  # A copy, which runs ahead of the releases.
        assert state
        self.producers = state.producers
        self._until_checkpoint_bytes = _CHECKPOINT_BYTES
        self._checkpointing: asyncio.Task[None] | None = None
        sequencer.on_release, sequencer.on_trouble = self._on_release, self._fail_waiters
        listing.on_change.append(self._follow)
        self._follow()

    def _follow(self) -> None:
        record = self.listing.record
        self.segments: list[PlacedSegment] = [
            segment
            for segment in self.listing.segments
            if not segment.info.empty and segment.info.end_offset > record.start_offset
        ]
        self.manifest = msgspec.structs.replace(record, segments=[s.info for s in self.segments])
        if record.start_offset > self.start_offset:
            self.start_offset = record.start_offset
            if self.remote:
                self.remote.drop_below(self.start_offset)
        on_copies_from = (
            self.segments[0].info.base_offset if self.segments else self.released_offset
        )
        needed_from = max(self.start_offset, record.compacted_offset, on_copies_from)
        for producers in (self.producers, self.sequencer.state.producers):
            if obsolete := producers.aborted.rows_below(needed_from):
                producers.aborted = AbortedIndex(producers.aborted.packed(obsolete))

    @property
    def open_segment(self) -> PlacedSegment | None:
        """The first that has to stay as it is, until the log has another."""
        pinned = None
        for segment in reversed(self.segments):
            if self.sequencer.is_removable(segment):
                break
            pinned = segment
        return pinned

    def configure(self, topic: Topic, settings: TopicSettings) -> None:
        super().configure(topic, settings)
        self.sequencer.settings = settings

    def describe(self) -> PartOffsets:
        self._lost = {end - 1: first for s in self.segments for first, end in s.info.lost}
        found = super().describe()
        found.problems += [str(self.sequencer.trouble)] if self.sequencer.trouble else []
        return found

    # Writing

    def append(self, batch: memoryview, header: BatchHeader, oldest: bool = False) -> int:
        offset = super().append(batch, header, oldest)
        if offset < self.released_offset:
            self._check_copies(offset)
        return offset

    def _check_copies(self, offset: int) -> None:
        """★ For a repeat. A takeover keeps a tail that only one member may have."""
        segment = self.local_at(offset)
        if not isinstance(segment, PlacedSegment):
            return
        info = segment.info
        if not info.sealed or info.all_lost:
            return
        if (count := sum(info.copies.values())) < (least := self.settings.fewest_replicas):
            error = NotEnoughReplicasError(
                f"only {count} of the copies of offset {offset} can be counted on until a repair, "
                f"and min_replicas is {least}"
            )
            error.maybe_written = True
            raise error

    def _write(self, batch: memoryview, header: BatchHeader) -> None:
        sequencer, settings, fleet = self.sequencer, self.settings, self._ports.fleet
        if sequencer.trouble:
            raise sequencer.trouble.with_traceback(None)
        if not sequencer.copyset:
            sequencer.pick_copyset()  # Raises if there is none to be had.
        if not (header.attributes & layout.CONTROL or self.topic.name in INTERNAL):
            fleet.check_room(settings.fewest_replicas)
            if sequencer.unreleased_bytes and self._is_congested():
                raise OverloadedError("the partition's copies are behind")
        sequencer.append(batch, header)
        self._until_checkpoint_bytes -= len(batch) + _BATCH_WORTH_BYTES
        if self.remote:
            self.remote.on_change(len(batch))

    def end_round(self) -> None:
        if not self.deleted:
            self.sequencer.flush()
            self.release(self.released_offset)  # A repeat of a released batch waits for nothing.

    def _on_release(self, end_offset: int) -> None:
        if not self.segments or self.segments[-1] is not self.listing.open_segment:
            self._follow()
        self.release(end_offset)

    async def confirm(self) -> None:
        await self.sequencer.confirm()

    def checkpoint(self) -> None:
        async def save() -> None:
            size = await self.sequencer.checkpoint()
            self._until_checkpoint_bytes = _CHECKPOINT_BYTES + _LOG_BYTES_PER_STATE_BYTE * size
            self._checkpointing = None

        if self._until_checkpoint_bytes <= 0 and not (self.deleted or self._checkpointing):
            self._checkpointing = asyncio.create_task(save())

    def expire_producers(self, silent_since_ms: int) -> None:
        super().expire_producers(silent_since_ms)
        self.sequencer.state.producers.expire(silent_since_ms)

    async def roll(self) -> None:
        if self.open_segment and (error := await self.sequencer.renew()):
            raise error

    # Removing

    async def _trim(self, start_offset: int) -> None:
        def decide() -> Change:
            highest = max(start_offset, self.listing.record.start_offset)
            return Change(fields={"start_offset": highest})

        await self.listing.change_soon(decide)

    async def _evict(self, gone: Sequence[Held]) -> None:
        def decide() -> Change | None:
            remote, removable = self.remote, self.sequencer.is_removable
            assert remote
            # The open one may have grown since it was chosen.
            drop = [s for s in self.segments if s in gone and removable(s) and remote.has(s)]
            del drop[MAX_OPERATIONS:]
            if not drop or self.compacting or not remote.published:
                return None
            offset = max(self.listing.record.evicted_offset, drop[-1].info.end_offset)
            return Change(drop=drop, fields={"evicted_offset": offset})

        if self.open_segment in gone and self.released_offset == self.written_offset:
            await self.roll()
        await self.listing.change_soon(decide)

    async def replace(self, old: list[AnySegment], draft: Segment) -> None:
        async def pieces() -> AsyncIterator[tuple[int, Payload]]:
            at = Mark(0, draft.info.base_offset)
            while at.offset < draft.info.end_offset:
                run = await self.store.search(
                    draft,
                    lambda reader: reader.step(at, draft.info.end_offset, MIB),  # noqa: B023
                )
                if run.data is None:
                    raise BrokerUnavailableError(f"a draft of {self} was damaged on this disk")
                yield at.offset, bytes(run.data)
                at = run.end

        try:
            await self._repair.replace(old, draft.info, pieces)
        finally:
            self.store.remove(draft)
        if self.remote:
            self.remote.on_change(draft.info.size)

    async def note_compacted(self, offset: int, tombstones: list[tuple[int, int]]) -> None:
        fields = {"compacted_offset": offset, "tombstones": tombstones}
        await self.listing.change_soon(lambda: Change(fields=fields))

    def close(self) -> None:
        for segment in self.all_segments():
            segment.retire()
        with contextlib.suppress(OSError):
            self.home.folder.rmdir()

    # Reading

    async def _verify_end(self) -> None:
        await self.listing.verify()

    def detour(self, offset: int, epoch: int) -> Read | None:
        segment, fleet = self.local_at(offset), self._ports.fleet
        if not isinstance(segment, PlacedSegment) or offset < self.start_offset:
            return None
        info, known = segment.info, self.manifest.epochs
        own_epoch = epochs.before(known, info.end_offset)
        # A copy knows nothing of forks, losses or transactions, and serves only what is closed.
        if (
            not info.sealed
            or info.copies.get(fleet.own)
            or info.lost
            or info.size < _WORTH_A_DETOUR_BYTES
            or info.end_offset > self.stable_offset
            or self.producers.aborted.touches(offset, info.end_offset)
            or epochs.before(known, offset + 1) != own_epoch
            or (epoch and offset > epochs.end_of(known, epoch, self.released_offset))
        ):
            return None
        holders = [d for d, whole in info.copies.items() if whole and fleet.vitals(d)]
        node = fleet.node(holders[offset % len(holders)]) if holders else None
        if node is None:
            return None
        part = self._part(offset)
        part.copy = CopyHint(node.url, info.id, info.end_offset, own_epoch)
        return Read(part)

    async def _step(self, segment: Held, at: Mark, offset: int, stop: int, max_bytes: int) -> Run:
        placed = cast(PlacedSegment, segment)
        reader = self.sequencer.reader
        return (await reader.run_at(placed, max(at.offset, offset), stop, max_bytes)).run

    async def _read_held(self, segment: Held, offset: int, stop: int, max_bytes: int) -> Read:
        run, shareable = await self.sequencer.reader.run_at(
            cast(PlacedSegment, segment), offset, stop, max_bytes
        )
        if run.data is None:
            return Read(self._part(min(run.end.offset, stop), "lost"))
        return Read(self._part(run.end.offset), run.data, shareable or run.data)

    async def _search_held(
        self, segment: Held, timestamp_ms: int, offset: int, stop: int, inflater: Inflater
    ) -> int | None:
        placed = cast(PlacedSegment, segment)
        return await self.sequencer.reader.offset_at(placed, timestamp_ms, offset, stop)
