"""A partition whose sequencer is this worker. Its segments are wherever their copies are."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import cast

import msgspec

from tailrace._protocol import errors
from tailrace._protocol.limits import MIB
from tailrace._protocol.records import layout
from tailrace._protocol.records.compression import Inflater
from tailrace._protocol.records.layout import BatchHeader
from tailrace._protocol.wire import CopyHint, PartOffsets, Payload
from tailrace.workers.api.topics import Topic, TopicSettings, holds_state
from tailrace.workers.cluster.ports import MAX_OPERATIONS, Ports
from tailrace.workers.cluster.repair import Repair
from tailrace.workers.cluster.replicated_state import ReplicatedState
from tailrace.workers.cluster.segment_metadata import Change, PlacedSegment
from tailrace.workers.cluster.sequencer import Sequencer
from tailrace.workers.partitions import epochs
from tailrace.workers.partitions.aborted import AbortedIndex
from tailrace.workers.partitions.base import PartitionSpec, Read
from tailrace.workers.partitions.segmented import AnySegment, SegmentedPartition, step_from
from tailrace.workers.partitions.snapshots import CheckpointBudget
from tailrace.workers.wal.manifest import LogDir
from tailrace.workers.wal.reader import Run
from tailrace.workers.wal.recovery_point import OffsetPosition
from tailrace.workers.wal.segment import LocalSegment, Segment
from tailrace.workers.wal.store import SegmentStore

_MIN_FOLLOWER_FETCH_BYTES = MIB
_MAX_UNACKED_BYTES = 64 * MIB
"""Above this many unacknowledged bytes in all of a worker's logs, appends are refused."""


class ReplicatedPartition(SegmentedPartition):
    most_replaced = MAX_OPERATIONS

    def __init__(
        self, store: SegmentStore, topic: Topic, ports: Ports, sequencer: Sequencer, repair: Repair
    ) -> None:
        self.metadata = metadata = sequencer.metadata
        number = metadata.log.partition
        super().__init__(store, PartitionSpec(topic, number, sequencer.settings, metadata.record))
        drafts = store.folders.directory.drafts
        self.log_dir = LogDir(drafts / f"{topic.id}-{number}", topic.id, number)
        self.sequencer = sequencer
        self.leader_epoch = metadata.record.epoch
        self._ports = ports
        self._repair = repair
        self.written_offset = self.high_watermark = sequencer.written_offset
        # Appends run ahead in this copy.
        state = ReplicatedState.unpack(sequencer.acked_state.pack())
        assert state
        self.producers = state.producers
        self._checkpoints = CheckpointBudget()
        self._checkpointing: asyncio.Task[None] | None = None
        sequencer.on_acked, sequencer.on_trouble = self._on_acked, self._fail_waiters
        metadata.on_change.append(self._follow)
        self._follow()

    def _follow(self) -> None:
        record = self.metadata.record
        kept = (s for s in self.metadata.segments if s.info.end_offset > record.start_offset)
        self.segments: list[PlacedSegment] = [s for s in kept if not s.info.empty]
        self.manifest = msgspec.structs.replace(record, segments=[s.info for s in self.segments])
        if record.start_offset > self.start_offset:
            self.start_offset = record.start_offset
            if self.remote:
                self.remote.drop_below(self.start_offset)
            self.note_change()
        on_copies_from = self.segments[0].info.base_offset if self.segments else self.high_watermark
        needed_from = max(self.start_offset, record.compacted_offset, on_copies_from)
        state = self.sequencer.acked_state
        state.aborted_from = max(state.aborted_from, self.start_offset, on_copies_from)
        for producers in (self.producers, state.producers):
            if obsolete := producers.aborted.rows_below(needed_from):
                producers.aborted = AbortedIndex(producers.aborted.packed(obsolete))

    @property
    def open_segment(self) -> PlacedSegment | None:
        """The first segment that retention and compaction must leave until the next roll."""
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

    def _check_retry(self, offset: int) -> None:
        """★ Refuse to ack a retry from too few copies: a takeover may keep a tail from just one."""
        segment = self.local_at(offset)
        if offset >= self.high_watermark or not isinstance(segment, PlacedSegment):
            return
        info = segment.info
        if not info.sealed or info.all_lost:
            return
        if (count := sum(info.copies.values())) < (least := self.settings.fewest_replicas):
            error = errors.NotEnoughReplicasError(
                f"only {count} of the copies of offset {offset} can be counted on until a repair, "
                f"and min_replicas is {least}"
            )
            error.maybe_written = True
            raise error

    def _write(self, batch: memoryview, header: BatchHeader, may_wait: bool, now_ms: int) -> None:
        sequencer, settings, pool = self.sequencer, self.settings, self._ports.pool
        if sequencer.trouble:
            raise sequencer.trouble.with_traceback(None)
        if not sequencer.copyset:
            sequencer.pick_copyset()  # This raises if too few nodes answer.
        if not (header.attributes & layout.CONTROL or holds_state(self.topic.name)):
            pool.check_room(settings.fewest_replicas)
            if sequencer.unacked_bytes and self._ports.traffic.unacked_bytes > _MAX_UNACKED_BYTES:
                raise errors.OverloadedError("the partition's copies are behind")
        sequencer.append(batch, header)
        self._checkpoints.note_batch(len(batch))
        if self.remote:
            self.remote.on_change(len(batch))

    def end_round(self) -> None:
        if not self.deleted:
            self.sequencer.flush()
            # This answers the retries of batches that are already acknowledged.
            self.advance_high_watermark(self.high_watermark)

    def _on_acked(self, end_offset: int) -> None:
        if not self.segments or self.segments[-1] is not self.metadata.open_segment:
            self._follow()
        self.advance_high_watermark(end_offset)
        if self.remote:  # An upload since the append could not take these batches yet.
            self.remote.on_change(0)

    async def confirm(self) -> None:
        await self.sequencer.confirm()

    def checkpoint(self) -> None:
        async def save() -> None:
            self._checkpoints.reset(await self.sequencer.checkpoint())
            self._checkpointing = None

        if self._checkpoints.left_bytes <= 0 and not (self.deleted or self._checkpointing):
            self._checkpointing = asyncio.create_task(save())

    def expire_producers(self, keep_ms: int) -> None:
        super().expire_producers(keep_ms)
        self.sequencer.acked_state.producers.known.expire(keep_ms)

    def close_producer(self, producer_id: int) -> None:
        super().close_producer(producer_id)
        self.sequencer.acked_state.producers.known.close(producer_id)

    async def roll(self) -> None:
        if self.open_segment and (error := await self.sequencer.renew()):
            raise error

    # Removing

    async def _trim(self, start_offset: int) -> None:
        def decide() -> Change:
            highest = max(start_offset, self.metadata.record.start_offset)
            return Change(fields={"start_offset": highest})

        await self.metadata.change_soon(decide)

    async def _evict(self, gone: Sequence[LocalSegment]) -> None:
        def decide() -> Change | None:
            remote, removable = self.remote_log, self.sequencer.is_removable
            # The open segment may have grown since it was chosen.
            drop = [s for s in self.segments if s in gone and removable(s) and remote.has(s)]
            del drop[MAX_OPERATIONS:]
            if not drop or self.compacting or not remote.published:
                return None
            offset = max(self.metadata.record.evicted_offset, drop[-1].info.end_offset)
            return Change(drop=drop, fields={"evicted_offset": offset})

        if self.open_segment in gone and self.high_watermark == self.written_offset:
            await self.roll()
        await self.metadata.change_soon(decide)

    async def replace(self, old: list[AnySegment], cleaned: Segment, purged_offset: int) -> None:
        async def pieces() -> AsyncIterator[tuple[int, Payload]]:
            at, end = OffsetPosition(0, cleaned.info.base_offset), cleaned.info.end_offset
            while at.offset < end:
                run = await self.store.search(cleaned, step_from(at, at.offset, end, MIB))
                if run.data is None:
                    raise errors.BrokerUnavailableError(
                        f"a draft of {self} was damaged on this disk"
                    )
                yield at.offset, bytes(run.data)
                at = run.end

        try:
            await self._repair.replace(old, cleaned.info, pieces, purged_offset=purged_offset)
        finally:
            self.store.remove(cleaned)
        if self.remote:
            self.remote.on_change(cleaned.info.size)

    async def note_compacted(self, offset: int, tombstones: list[tuple[int, int]]) -> None:
        fields = {"compacted_offset": offset, "tombstones": tombstones}
        await self.metadata.change_soon(lambda: Change(fields=fields))

    def close(self) -> None:
        for segment in self.all_segments():
            segment.retire()
        with contextlib.suppress(OSError):
            self.log_dir.path.rmdir()

    # Reading

    async def _verify_end(self) -> None:
        await self.metadata.verify()

    def follower_fetch(self, offset: int, epoch: int) -> Read | None:
        segment, pool = self.local_at(offset), self._ports.pool
        if not isinstance(segment, PlacedSegment) or offset < self.start_offset:
            return None
        info, known = segment.info, self.manifest.epochs
        own_epoch = epochs.before(known, info.end_offset)
        # A follower knows nothing of forks, losses or transactions, and serves only closed copies.
        if (
            not info.sealed
            or info.copies.get(pool.own)
            or info.lost
            or info.size < _MIN_FOLLOWER_FETCH_BYTES
            or info.end_offset > self.stable_offset
            or self.producers.aborted.touches(offset, info.end_offset)
            or epochs.before(known, offset + 1) != own_epoch
            or (epoch and offset > epochs.end_of(known, epoch, self.high_watermark))
        ):
            return None
        holders = [d for d, whole in info.copies.items() if whole and pool.status(d)]
        node = pool.node(holders[offset % len(holders)]) if holders else None
        if node is None:
            return None
        part = self._part(offset)
        part.copy = CopyHint(node.url, info.id, info.end_offset, own_epoch)
        return Read(part)

    async def _step(
        self, segment: LocalSegment, at: OffsetPosition, offset: int, stop: int, max_bytes: int
    ) -> Run:
        placed, offset = cast(PlacedSegment, segment), max(at.offset, offset)
        return (await self.sequencer.reader.run_at(placed, offset, stop, max_bytes)).run

    async def _read_local(
        self, segment: LocalSegment, offset: int, stop: int, max_bytes: int
    ) -> Read:
        placed = cast(PlacedSegment, segment)
        run, shareable = await self.sequencer.reader.run_at(placed, offset, stop, max_bytes)
        if run.data is None:
            return Read(self._part(min(run.end.offset, stop), "lost"))
        return Read(self._part(run.end.offset), run.data, shareable or run.data)

    async def _search_local(
        self, segment: LocalSegment, timestamp_ms: int, offset: int, stop: int, inflater: Inflater
    ) -> int | None:
        placed = cast(PlacedSegment, segment)
        return await self.sequencer.reader.offset_at(placed, timestamp_ms, offset, stop)
