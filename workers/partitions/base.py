"""What every partition does, wherever its records are: offsets, producers, waiters and readers.

`append` gives a batch its offsets and returns. Its producer is acknowledged, and readers see it,
only when `advance_high_watermark` has passed it.
"""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from tailrace._protocol.errors import (
    BrokerUnavailableError,
    OffsetOutOfRangeError,
    TailraceError,
    UnknownTopicError,
)
from tailrace._protocol.records.compression import Inflater
from tailrace._protocol.records.layout import LOG_APPEND_TIME, BatchHeader, read_header
from tailrace._protocol.records.objects import RecordReader
from tailrace._protocol.values import GapReason, Isolation
from tailrace._protocol.wire import FetchedPart, FetchPart, PartOffsets, ReadPart
from tailrace.workers import clock
from tailrace.workers.api.extents import Extent
from tailrace.workers.api.topics import Topic, TopicSettings
from tailrace.workers.partitions import epochs
from tailrace.workers.partitions.aborted import has_transactions
from tailrace.workers.partitions.fresh import FreshBatches
from tailrace.workers.partitions.producers import Producers
from tailrace.workers.remote.cache import NotCachedError
from tailrace.workers.steps import FileSteps
from tailrace.workers.wal.files import NO_DESCRIPTOR, storage_error
from tailrace.workers.wal.folders import Folders
from tailrace.workers.wal.manifest import Manifest

OnVisible = Callable[[TailraceError | None], None]
_NOTHING = memoryview(b"")
_DOWNLOAD_SECONDS = 5.0


class Read(NamedTuple):
    part: FetchedPart
    batches: memoryview = _NOTHING
    shareable: memoryview | Extent = _NOTHING
    """The same bytes, in the form that is cheapest to pass to a front."""


class NotReadyError(Exception):
    """The batch has to wait until its partition has made new files. Nothing was written."""

    def __init__(self, prepare: Callable[[OnVisible], None]) -> None:
        self.prepare = prepare
        """Has the files made off the loop, and calls back when the batch is to be tried again."""


def new_outcome() -> tuple["asyncio.Future[TailraceError | None]", OnVisible]:
    """Return a future, and a callback that completes it unless it is done or cancelled."""
    outcome: asyncio.Future[TailraceError | None] = asyncio.get_running_loop().create_future()
    return outcome, lambda error: None if outcome.done() else outcome.set_result(error)


class PartitionSpec(NamedTuple):
    topic: Topic
    number: int
    settings: TopicSettings
    manifest: Manifest


class Partition(ABC):
    def __init__(self, folders: Folders, spec: PartitionSpec) -> None:
        self.topic, self.number, self.settings, self.manifest = spec
        self.log_dir = folders.log_dir(spec.topic.name, spec.topic.id, spec.number)
        self.watchers: set[Callable[[], None]] = set()
        """Called when an end or the epoch changes, or the partition is deleted or moves."""
        self._fresh: FreshBatches | None = None
        """It is made for the first append that has a watcher."""
        self._just_visible: tuple[int, memoryview] | None = None
        """While the watchers are called: the old high watermark, and the batches from there on."""
        self.deleted = False
        self._folders = folders
        self.start_offset = self.written_offset = self.high_watermark = self.manifest.start_offset
        self.leader_epoch = 0
        """The epoch of the batches that are written from now on. An ephemeral one has none."""
        self.producers = Producers()
        self._waiters: deque[tuple[int, OnVisible]] = deque()
        self._refusal: TailraceError | None = None
        """Why the partition takes no more writes."""
        self.overtaken: TailraceError | None = None
        """Refuses writes while the bucket has, or may have, other records for the next offsets."""

    def __str__(self) -> str:
        return f"partition {self.number} of topic {self.topic.name!r}"

    def configure(self, topic: Topic, settings: TopicSettings) -> None:
        self.topic, self.settings = topic, settings

    def describe(self) -> PartOffsets:
        end_offset = self.high_watermark
        epoch = epochs.before(self.manifest.epochs, end_offset)
        ends = self.start_offset, end_offset, self.stable_offset
        return PartOffsets(*ends, self.size_bytes, epoch=epoch, horizon=self.horizon)

    @property
    def horizon(self) -> int:
        """Values that tombstones below this offset delete are gone, so new readers need none."""
        return max(self.manifest.compacted_offset, self.manifest.purged_offset)

    @property
    def stable_offset(self) -> int:
        """The last stable offset. Each transaction that began below it has a visible marker."""
        return max(self.start_offset, self.producers.stable_offset(self.high_watermark))

    @property
    @abstractmethod
    def size_bytes(self) -> int: ...

    def expire_producers(self, keep_ms: int) -> None:
        self.producers.known.expire(keep_ms)

    def close_producer(self, producer_id: int) -> None:
        self.producers.known.close(producer_id)

    async def confirm(self) -> None:  # noqa: B027
        """Raise if another node may have taken over. A single node has nothing to check."""

    def raise_epoch(self, least_epoch: int) -> None:  # noqa: B027
        """Write in this epoch or a later one, unless the partition has begun its epoch."""

    def follower_fetch(self, offset: int, epoch: int) -> Read | None:
        """Return an answer that sends the reader to another node's copy, or None to read here."""
        return None

    # Writing

    def check_writable(self) -> None:
        if error := self._refusal or self.overtaken:
            raise error.with_traceback(None)

    def append(
        self,
        batch: memoryview,
        header: BatchHeader,
        oldest: bool = False,
        *,
        may_wait: bool = False,
    ) -> int:
        """Stamp and write a valid batch, unless it is a retry of a stored one. Return its offset.

        If files have to be made first, it blocks for them, or with `may_wait` raises NotReadyError.
        `oldest` says that the producer has no earlier batch in flight, so its sequence may jump.
        """
        if self._refusal or self.overtaken:
            self.check_writable()
        base_offset, now_ms = self.written_offset, clock.current.now_ms()
        if header.producer_id >= 0:
            stored_at = self.producers.check(header, oldest, now_ms)
            if stored_at is not None:
                self._check_retry(stored_at)
                return stored_at
        try:
            self._write(batch, header, may_wait, now_ms)
        except OSError as cause:
            raise self.disk_error(cause, "write") from None
        if header.producer_id >= 0:
            self.producers.apply(header, batch, base_offset, now_ms)
        self.written_offset += header.records
        if self.watchers:
            self._fresh = self._fresh or FreshBatches()
            self._fresh.keep(batch, base_offset, self.written_offset)
        return base_offset

    def _check_retry(self, offset: int) -> None:  # noqa: B027
        """Raise if the batch that is stored at `offset` is not yet safe enough to acknowledge."""

    @abstractmethod
    def _write(
        self, batch: memoryview, header: BatchHeader, may_wait: bool, now_ms: int
    ) -> None: ...

    def disk_error(self, cause: OSError, verb: str) -> TailraceError:
        if cause.errno in NO_DESCRIPTOR:
            return BrokerUnavailableError(f"the broker cannot {verb} {self} now: {cause}")
        return storage_error(cause, f"{verb} {self}")

    def when_visible(self, end_offset: int, callback: OnVisible) -> None:
        """Call back once the high watermark reaches `end_offset`, or with why it never will."""
        self._waiters.append((end_offset, callback))

    def end_round(self) -> None:
        """Make this round's appends visible. The caller has done the syncs that they need."""
        if not self._refusal:
            self.advance_high_watermark(self.written_offset)

    def advance_high_watermark(self, end_offset: int) -> None:
        """Make records below `end_offset` visible, and answer the producers waiting on them."""
        assert self.high_watermark <= end_offset <= self.written_offset
        if end_offset > (offset := self.high_watermark):
            self.high_watermark = end_offset
            if self.producers.unacked_markers:
                self.producers.advance_high_watermark(end_offset)
            fresh = self._fresh
            batches = fresh.take(offset, end_offset) if fresh and fresh.size_bytes else None
            if self.watchers:  # Readers come first, since a producer's ack is not on their way.
                self._tell_watchers((offset, batches) if batches else None)
        waiters = self._waiters
        while waiters and waiters[0][0] <= end_offset:
            waiters.popleft()[1](None)

    def note_change(self) -> None:
        """Tell the watchers of a new start or a new epoch."""
        self._tell_watchers()

    def _tell_watchers(self, just_visible: tuple[int, memoryview] | None = None) -> None:
        """A watcher may add watchers, which are not called this time, or remove any."""
        self._just_visible = just_visible
        try:
            for watcher in tuple(self.watchers):
                if watcher in self.watchers:
                    watcher()
        finally:
            self._just_visible = None

    def _refuse(self, error: TailraceError) -> None:
        self._refusal = error
        self._fail_waiters(error)

    def _fail_waiters(self, error: TailraceError) -> None:
        unknown = type(error)(*error.args)
        unknown.maybe_written = not self.deleted
        while self._waiters:
            self._waiters.popleft()[1](unknown)

    # Removing

    async def delete_records(self, before_offset: int) -> None:
        self.check_offset(before_offset)
        try:
            if before_offset > self.start_offset:
                await self._trim(before_offset)
                self.note_change()  # A reader at an open transaction now has a gap.
        except OSError as cause:
            raise self.disk_error(cause, "trim") from None

    @abstractmethod
    async def _trim(self, start_offset: int) -> None: ...

    def stopping(self) -> FileSteps:
        """Sync and finish the partition's files, for a clean stop. These steps run on the loop."""
        yield from ()

    def close(self) -> None:  # noqa: B027
        """Free the partition's resources, once it is deleted or abandoned."""

    def delete(self) -> None:
        self.deleted = True
        self._refuse(UnknownTopicError(f"topic {self.topic.name!r} was deleted"))
        self.close()
        self._folders.discard_partition(self.log_dir)
        self._tell_watchers()

    def abandon(self, why: TailraceError) -> None:
        """Another node has taken over. To code that still holds this object, it looks deleted."""
        self._refuse(why)
        self.deleted = True
        self.close()
        self._tell_watchers()

    # Reading

    def check_offset(self, offset: int) -> None:
        if self.deleted:
            self.check_writable()
        if offset > self.high_watermark:
            raise OffsetOutOfRangeError(
                f"offset {offset} is past the end ({self.high_watermark}) of {self}"
            )

    async def _verify_end(self) -> None:  # noqa: B027
        """Called for a reader past the end. Raise if a newer leader may have written more."""

    def _part(self, next_offset: int, gap: GapReason | None = None) -> FetchedPart:
        epoch = epochs.before(self.manifest.epochs, next_offset)
        name, end_offset = self.topic.name, self.high_watermark
        return FetchedPart(name, self.number, next_offset, end_offset, epoch, gap)

    def _horizon_of(self, asked: FetchPart) -> int:
        if asked.horizon is None or not asked.offset:
            return self.horizon
        return min(asked.horizon, self.horizon)  # A restore may have put values back.

    def _has_missed_deletion(self, asked: FetchPart) -> bool:
        passed_offset = max(asked.offset, self._horizon_of(asked))
        return asked.offset >= self.start_offset and passed_offset < self.manifest.purged_offset

    def _has_forked(self, offset: int, epoch: int) -> bool:
        known = self.manifest.epochs
        return bool(epoch) and offset > epochs.end_of(known, epoch, self.high_watermark)

    def epoch_at(self, offset: int) -> int:
        """Return the epoch of the record that has this offset, or that will have it."""
        if offset >= self.high_watermark:
            return self.leader_epoch
        return epochs.before(self.manifest.epochs, offset + 1)

    async def end_of_epoch(self, epoch: int) -> tuple[int, int]:
        """Return the log's latest epoch up to this one, and the offset at which that ends.

        A reader that has come further in that epoch has read records that a fork has taken back.
        """
        if epoch > self.leader_epoch and not self.deleted:
            await self._verify_end()
        self.check_offset(0)
        if epoch >= self.leader_epoch:
            # If another leader has taken over, it may have made the unacknowledged batches visible.
            return self.leader_epoch, self.written_offset
        known = self.manifest.epochs
        return epochs.latest_up_to(known, epoch), epochs.end_of(known, epoch, self.high_watermark)

    def read_fresh(self, asked: ReadPart, isolation: Isolation) -> Read | None:
        """For a watcher: return what `fetch` would, if that is just what has become visible.

        It takes the batches from memory. If it returns None, the caller has to `fetch`.
        """
        if self._just_visible is None or self.deleted or asked.segment:
            return None
        offset, batches = self._just_visible
        if asked.offset != offset or offset < self.start_offset or not self._is_in_tail(offset):
            return None
        end_offset, known = self.high_watermark, self.manifest.epochs
        epoch, epoch_offset = known[-1] if known else (0, 0)
        if asked.epoch not in (0, epoch) or epoch_offset > offset:
            return None
        if self.manifest.purged_offset and self._has_missed_deletion(asked):
            return None
        if isolation == "read_committed" and (
            self.producers.stable_offset(end_offset) < end_offset or has_transactions(batches)
        ):
            return None
        part = FetchedPart(self.topic.name, self.number, end_offset, end_offset, epoch)
        part.horizon = self._horizon_of(asked)
        return Read(part, batches, batches)

    @abstractmethod
    def _is_in_tail(self, offset: int) -> bool:
        """Whether the log is stored in one piece from `offset` on, so that one read takes it."""

    async def fetch(self, asked: ReadPart, max_bytes: int, isolation: Isolation) -> Read | None:
        """Like `read`, but the client may be sent to a follower, or told of a missed deletion."""
        read = None
        # A follower cannot check a reader's horizon, and only echoes it.
        unchanged = asked.horizon in (None, self._horizon_of(asked))
        if asked.detour and unchanged and not self._has_missed_deletion(asked):
            read = self.follower_fetch(asked.offset, asked.epoch)
        read = read or await self.read(asked.offset, asked.epoch, max_bytes, isolation)
        if read is None:
            return None
        # Check after the read, since a compaction may have replaced the segment during it.
        if not read.part.rewound and self._has_missed_deletion(asked):
            part = self._part(asked.offset, "trimmed")
            part.end_offset, part.horizon = read.part.end_offset, self.manifest.purged_offset
            return Read(part)
        read.part.horizon = self._horizon_of(asked)
        return read

    async def read(
        self, offset: int, epoch: int, max_bytes: int, isolation: Isolation = "read_committed"
    ) -> Read | None:
        """Return at least one batch, a gap, or the offset of a fork. Return None at the end."""
        if offset > self.high_watermark and not self.deleted:
            await self._verify_end()
        if self._has_forked(offset, epoch) and not self.deleted:
            fork = epochs.end_of(self.manifest.epochs, epoch, self.high_watermark)
            return Read(msgspec.structs.replace(self._part(fork), rewound=True))
        self.check_offset(offset)
        committed = isolation == "read_committed"
        stop_offset = self.stable_offset if committed else self.high_watermark
        if offset >= stop_offset:
            return None
        read = await self._read(offset, stop_offset, max_bytes)
        if not committed:
            return read
        read.part.end_offset = self.stable_offset
        visible = self.producers.aborted.hide(read.batches, offset, read.part.next_offset)
        return read if visible is read.batches else Read(read.part, visible, visible)

    async def read_patiently(
        self,
        offset: int,
        max_bytes: int,
        isolation: Isolation,
        on_slow: Callable[[], None] = lambda: None,
    ) -> Read | None:
        """Like `read`, which raises for records that only the bucket has. This downloads them."""
        while True:
            try:
                return await self.read(offset, 0, max_bytes, isolation)
            except NotCachedError as uncached:
                uncached.load(loaded := asyncio.Event())
                on_slow()
                try:
                    await asyncio.wait_for(loaded.wait(), _DOWNLOAD_SECONDS)
                except TimeoutError:
                    raise uncached from None

    async def timestamp_of(self, offset: int, inflater: Inflater) -> int | None:
        """Return the record's timestamp, or None if the record cannot be read now."""
        with contextlib.suppress(TailraceError):
            if (read := await self.read_patiently(offset, 1, "read_uncommitted")) and read.batches:
                for record in RecordReader(read.batches, "", 0, offset, inflater).records(1):
                    return record.timestamp_ms
        return None

    async def appended_ms(self, offset: int) -> int:
        """Return the time that the broker gave the batch at `offset`, or -1 if none can be read."""
        with contextlib.suppress(TailraceError):
            if (read := await self.read(offset, 0, 1, "read_uncommitted")) and read.batches:
                header = read_header(read.batches)
                if header.attributes & LOG_APPEND_TIME:
                    return header.max_timestamp_ms
        return -1

    @abstractmethod
    async def _read(self, offset: int, stop_offset: int, max_bytes: int) -> Read: ...

    @abstractmethod
    async def offset_at(self, timestamp_ms: int, inflater: Inflater) -> int | None:
        """Return the first offset whose record has this timestamp or a later one."""
