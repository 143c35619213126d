"""Runs one queue in one partition: reads its records, lends its jobs, and buries the doomed."""

import asyncio
import heapq
import logging
import math
import time
from collections.abc import Callable
from typing import NamedTuple, cast

import msgspec

from tailrace._protocol import wire
from tailrace._protocol.errors import (
    BrokerUnavailableError,
    InvalidArgumentError,
    LeaseLostError,
    LimitExceededError,
    RecordTooLargeError,
    TailraceError,
)
from tailrace._protocol.limits import KIB, MIB
from tailrace._protocol.retries import backoff_seconds
from tailrace._protocol.values import Gap, GapReason, Record
from tailrace.workers.clock import wall_ms
from tailrace.workers.coordination.state_log import MAX_ENTRIES, StateLog
from tailrace.workers.pacing import AWAITED_SLICE_SECONDS, Pacer
from tailrace.workers.partitions import epochs
from tailrace.workers.partitions.base import OnVisible, Partition, Read
from tailrace.workers.queues.chunks import ChunkCache, JobChunk, runs_of
from tailrace.workers.queues.dead_letters import DeadLetters, Letter, read_known
from tailrace.workers.queues.forks import without_forked
from tailrace.workers.queues.store import (
    QueueEntry,
    QueueKey,
    QueueStore,
    QueueValue,
    StoredAcks,
    StoredRedriven,
)
from tailrace.workers.queues.table import Redriven
from tailrace.workers.queues.taker import Outlook, Taker
from tailrace.workers.tasks import spawn

MAX_REDRIVEN = 1_000_000
_READ_BYTES = 256 * KIB
_REPLY_BYTES = 4 * MIB
_COUNTED_AHEAD = 1_000_000
"""A count scans until this many jobs are ready, and takes the rest to be ready too."""
_LETTERS_AT_ONCE = 1000
_ENTRIES_AT_ONCE = min(MAX_ENTRIES, 1000)
_REDRIVEN_BATCH_BYTES = 64 * KIB
_WOKEN_PAGES = 64
_RETRY_SECONDS = 0.5
_OVERSIZED_SECONDS = 2.0
_decode_record = msgspec.msgpack.Decoder(Record).decode
_log = logging.getLogger(__name__)


class QueueContext(NamedTuple):
    """What all queues of a worker share."""

    clock: Callable[[], float]
    cache: ChunkCache
    dead_letters: DeadLetters
    lively: set["QueuePartition"]
    """The partitions that need frequent ticks."""


def append_all(log: StateLog[QueueKey, QueueValue], entries: list[QueueEntry]) -> None:
    for start in range(0, len(entries), _ENTRIES_AT_ONCE):
        log.append(entries[start : start + _ENTRIES_AT_ONCE])


class QueuePartition:
    """`on_news` is called when it may have jobs to give."""

    def __init__(
        self,
        context: QueueContext,
        group: str,
        source: Partition,
        log: StateLog[QueueKey, QueueValue],
        store: QueueStore,
        on_news: Callable[["QueuePartition"], None],
    ) -> None:
        self.group, self.source, self.log, self.store = group, source, log, store
        self.state, self.table = store.state, store.state.table
        self.buried = 0
        self.read_error: TailraceError | None = None
        self.burial_error: TailraceError | None = None
        self._context = context
        self._on_news = on_news
        self._prefix = msgspec.msgpack.encode((source.topic.name, source.number))[1:]
        self._start_offset = 0
        self._reading: asyncio.Task[None] | None = None
        self._is_slow = False
        self._burying: asyncio.Task[None] | None = None
        self._retry_at, self._burial_failures = 0.0, 0
        self._oversized: set[int] = set()
        """The doomed jobs that wait, so that the others can pass, until `_oversized_until`."""
        self._oversized_until = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_ms = math.inf
        self._ready_since_ms: dict[int, int] = {}
        """The jobs that were the oldest at the last count, and since when each is ready."""
        self._unstored: list[OnVisible] = []
        """The settlements of this round."""
        self._must_flush, self._round_offset = False, 0
        self._closed = False
        context.lively.add(self)

    def close(self) -> None:
        self._closed = True
        for each in (self._reading, self._burying, self._timer):
            if each:
                each.cancel()
        self._context.cache.drop(self)
        self._context.lively.discard(self)

    def check_open(self) -> None:
        if self._closed:
            raise BrokerUnavailableError(f"the queue has left {self.source}")

    def flush(self) -> None:
        """Append what has changed. If this raises, a later call appends it."""
        self.check_open()
        if self.store.is_dirty:
            append_all(self.log, entries := self.store.changes(self.source.manifest.epochs))
            self.store.note_stored(entries)
        self.state.must_store = False

    def when_stored(self, before: int, callback: OnVisible, *, has_changes: bool) -> None:
        """Call back once the state is durable. All settlements of a round share one append.

        `before` is where the queue log ended when the settlement came.
        """
        self._round_offset = max(self._round_offset, before)
        if not self._unstored:
            self.log.before_commit(self._store)
        self._unstored.append(callback)
        self._must_flush |= has_changes

    def _store(self) -> None:
        def tell(error: TailraceError | None) -> None:
            for callback in callbacks:
                callback(error)

        callbacks, must_flush = self._unstored, self._must_flush
        self._unstored, self._must_flush = [], False
        try:
            self.log.partition.check_writable()
            if must_flush:
                self.flush()
        except TailraceError as error:
            tell(error)
        else:
            self.log.when_confirmed(self._round_offset, tell)

    def _changed(self) -> None:
        if not self._closed:
            self._context.lively.add(self)
            self._start_burial()
            self._set_timer()
            self._on_news(self)

    # Time

    def tick(self) -> None:
        state = self.state
        state.tick(self._context.clock(), wall_ms())
        if self.store.is_dirty:
            with self.log.tolerating_failure("a queue's state cannot be stored for now"):
                self.flush()
        else:
            state.must_store = False
        self._changed()
        if not (state.holders or state.doomed or self.table.gaps or self.store.is_dirty):
            self._context.lively.discard(self)

    def _set_timer(self) -> None:
        if (due_ms := self.table.history.next_due_ms) < self._timer_ms:
            if self._timer:
                self._timer.cancel()
            seconds = min(due_ms / 1000 - time.time(), 1.0)  # The wall clock may be set meanwhile.
            self._timer = asyncio.get_running_loop().call_later(seconds, self._on_timer)
            self._timer_ms = due_ms

    def _on_timer(self) -> None:
        self._timer, self._timer_ms = None, math.inf
        self.table.history.wake(wall_ms(), _WOKEN_PAGES)
        self._set_timer()
        self._on_news(self)

    # Reading

    @property
    def _can_scan(self) -> bool:
        return self.table.scan_offset < self.source.stable_offset and not self.table.is_full

    @property
    def is_idle(self) -> bool:
        """Whether no taker could get anything here, until the next `on_news`."""
        table = self.table
        has_jobs = table.ready.count or table.ready_suspects.count or self._can_scan
        return not (has_jobs or table.gaps or self.state.is_recovering)

    def _follow_start(self) -> None:
        if (start_offset := self.source.start_offset) > self._start_offset:
            reason: GapReason = "evicted" if self.source.settings.ephemeral else "trimmed"
            self.table.lose(self._start_offset, start_offset, reason)
            self._start_offset = start_offset
            self._context.lively.add(self)

    def on_append(self, *, is_awaited: bool) -> None:
        """For the source's watcher. A taker that waits gets a fresh batch from memory."""
        if is_awaited and not self.table.is_full:
            offset = self.table.scan_offset
            asked = wire.ReadPart("", 0, offset=offset)
            if read := self.source.read_fresh(asked, "read_committed"):
                self._take_in(offset, read)
        self._on_news(self)

    def _take_in(self, offset: int, read: Read) -> JobChunk | None:
        self._context.lively.add(self)
        if reason := read.part.gap:
            self.table.lose(offset, read.part.next_offset, reason)
            return None
        self._context.cache.add(self, chunk := JobChunk(read.batches, offset))
        self.state.scan(chunk, wall_ms())
        self._set_timer()
        return chunk

    def _cached(self, offset: int) -> JobChunk | None:
        is_kept = offset >= self._start_offset or offset in self.table.redriven
        return self._context.cache.find(self, offset) if is_kept else None

    async def _read(self, offset: int) -> JobChunk | None:
        """Read and scan from that offset on. Return the chunk if it has a record there."""
        if redriven := self.table.redriven.get(offset):
            if redriven.log_offset >= self.log.partition.high_watermark:
                await self.log.durable()
            stored = await self.log.read(redriven.log_offset)
            self.check_open()
            if isinstance(stored, StoredRedriven):
                self._context.cache.add(self, own := JobChunk(memoryview(stored.batch), offset))
                return own
            self.table.redriven.pop(offset, None)
        read = await read_known(self.source, offset, _READ_BYTES, self._note_slow)
        self.check_open()
        chunk = self._take_in(offset, read)
        return chunk if chunk and offset in chunk.present else None

    def _note_slow(self) -> None:
        self._is_slow = True
        self._on_news(self)

    def _start_read(self, offset: int) -> Outlook:
        async def read() -> None:
            try:
                await self._read(offset)
                self.read_error = None
            except TailraceError as error:
                if not (self.read_error or error.retriable):
                    _log.error("a queue cannot read %s: %s", self.source, error)
                self.read_error = error
                self._note_slow()
                await asyncio.sleep(_RETRY_SECONDS)
            self._reading, self._is_slow = None, False
            self._changed()

        self._reading = self._reading or spawn(read())
        return Outlook.SLOW if self._is_slow else Outlook.SOON

    # Taking

    def give(self, taker: Taker, may_have_suspect: Callable[[Taker], bool]) -> Outlook:
        """Lend the taker what is at hand, and start to read more if it wants more."""
        state, table, request = self.state, self.table, taker.request
        now = self._context.clock()
        self.log.partition.check_writable()
        self._follow_start()
        taker.report |= state.must_report(request.member.id)
        if table.gaps and not taker.offsets and state.has_gaps(now):
            if taker.wanted:
                gaps = state.lend_gaps(request.member, now)
                taker.gaps = [Gap(request.topic, self.source.number, *each) for each in gaps]
            taker.ready, taker.wanted = True, 0
            return Outlook.NONE
        while (room := state.room) > 0:
            is_suspect = bool(table.ready_suspects.count) and may_have_suspect(taker)
            first = (table.ready_suspects if is_suspect else table.ready).first()
            if first is None:
                return self._start_read(table.scan_offset) if self._can_scan else Outlook.NONE
            if not taker.wanted:
                taker.ready = True
                break
            if taker.acquiring and first < taker.offsets.get(self.source.number, [0])[-1]:
                break  # Kafka's clients expect a partition's offsets to ascend.
            if (chunk := self._cached(first)) is None:
                return self._start_read(first)
            most = min(taker.wanted, room)
            offsets = [first] if is_suspect else table.choose(first, chunk.present, most)
            attempts = state.lend(request, offsets, now, taker.requester)
            if taker.acquiring:
                rows, max_bytes = (
                    chunk.batches(offsets),
                    min(taker.acquiring.max_bytes, _REPLY_BYTES),
                )
                taker.runs.setdefault(self.source.number, []).extend(runs_of(offsets, attempts))
            else:
                rows, max_bytes = chunk.pack(offsets, attempts, self._prefix), _REPLY_BYTES
            taker.offsets.setdefault(self.source.number, []).extend(offsets)
            epoch = epochs.before(self.source.manifest.epochs, offsets[-1] + 1)
            taker.epochs[self.source.number] = max(epoch, taker.epochs.get(self.source.number, 0))
            taker.rows.setdefault(self.source.number, []).append(rows)
            taker.size_bytes, taker.suspect = taker.size_bytes + len(rows), is_suspect
            is_full = is_suspect or taker.size_bytes >= max_bytes
            taker.wanted = 0 if is_full else taker.wanted - len(offsets)
            self._context.lively.add(self)
            if not taker.wanted:
                break
        return Outlook.NONE

    @property
    def must_sync(self) -> bool:
        """Whether a lent job has to wait until its new member, or its key's last job, is stored."""
        log = self.log.partition
        is_behind = self.state.must_store or log.high_watermark < log.written_offset
        return bool(self.state.changed_holders or (is_behind and self.table.order))

    def take_back(self, member_id: int, offsets: list[int]) -> None:
        self.state.take_back(member_id, offsets)
        self._context.lively.add(self)

    # Settling

    def settle(self, request: wire.Settle, part: wire.SettlePart, connection: object) -> list[int]:
        """Apply the part. Return its jobs that are not the member's."""
        state, now = self.state, self._context.clock()
        part, forked = without_forked(part, self.source.manifest.epochs)
        if state.must_report(request.member.id):
            self._check_scanned([*part.acks, *part.renewed, *(f.offset for f in part.failures)])
        try:
            if request.producer:
                if forked:
                    raise LeaseLostError(f"the log has lost the job at offset {forked[0]}")
                self._ack_in_transaction(request, request.producer, part.acks, now)
                return []
            lost = state.settle(request, part, now, wall_ms(), connection)
            if part.released or request.leaving:
                self.flush()
            return lost + forked
        finally:
            self._changed()

    def _check_scanned(self, offsets: list[int]) -> None:
        """A job that was taken before a restart may lie beyond the progress that was stored."""
        if max(offsets, default=-1) >= self.table.next_offset and self._can_scan:
            self._reading = self._reading or spawn(self._scan_to(max(offsets)))
            raise self.read_error or BrokerUnavailableError("the queue is still loading")

    async def _scan_to(self, offset: int) -> None:
        pacer, self.read_error = Pacer(), None
        try:
            while offset >= self.table.next_offset and self._can_scan:
                await self._read(self.table.scan_offset)
                await pacer.breathe()
        except TailraceError as error:
            self.read_error = error
        self._reading = None
        self._changed()

    def _ack_in_transaction(
        self, request: wire.Settle, producer: wire.ProducerId, offsets: list[int], now: float
    ) -> None:
        if jobs := self.state.check_acks(request, offsets, now, wall_ms()):
            self.flush()  # The stored pages must have the jobs that the entry names.
            key = QueueKey(self.store.id, "acks", jobs.first() or 0)
            self.log.append([(key, StoredAcks(list(jobs)))], producer)
            self.store.note_written(key, producer.id)
            self.state.hold(producer.id, jobs, request.member.id)

    def on_marker(self, producer_id: int, commit: bool) -> None:
        self.store.end_transaction(producer_id, commit, wall_ms())
        asyncio.get_running_loop().call_soon(self._changed)

    def on_disconnect(self, connection: object) -> None:
        self.state.disconnect(connection, wall_ms())
        self._changed()

    # Dead letters

    def _start_burial(self) -> None:
        if self.state.doomed and not self._burying and (now := time.monotonic()) >= self._retry_at:
            if now >= self._oversized_until:
                self._oversized.clear()
            if len(self.state.doomed) > len(self._oversized):
                self._burying = spawn(self._bury())

    async def _bury(self) -> None:
        try:
            letters, gone = await self._gather_letters()
            if letters:
                await self._write_letters(letters)
            self.state.spare(gone)
            self.burial_error = self.burial_error if self._oversized else None
            self._burial_failures = 0
        except TailraceError as error:
            self._note_burial_error(error)
            self._burial_failures += 1
            self._retry_at = time.monotonic() + backoff_seconds(self._burial_failures)
        self._burying = None
        self._changed()

    async def _write_letters(self, letters: list[Letter]) -> None:
        try:
            await self._context.dead_letters.write(self.source, self.group, letters)
        except RecordTooLargeError as error:
            if len(letters) > 1:
                for each in letters:
                    await self._write_letters([each])
                return
            self._note_burial_error(error)
            self._oversized.add(letters[0].record.offset)
            self._oversized_until = time.monotonic() + _OVERSIZED_SECONDS
        else:
            self.state.bury([each.record.offset for each in letters])
            self.buried += len(letters)

    def _note_burial_error(self, error: TailraceError) -> None:
        if not (error.retriable or type(error) is type(self.burial_error)):
            _log.error("queue %r cannot write dead letters for now: %s", self.group, error)
        self.burial_error = error

    async def _gather_letters(self) -> tuple[list[Letter], list[int]]:
        """Return the letters of some doomed jobs, and the jobs whose records are gone."""
        letters, gone, size_bytes, pacer = list[Letter](), [], 0, Pacer()
        for offset in heapq.nsmallest(_LETTERS_AT_ONCE, self.state.doomed.keys() - self._oversized):
            if chunk := self._cached(offset) or await self._read(offset):
                row = chunk.pack([offset], [0], self._prefix)
                if letters and size_bytes + len(row) > _READ_BYTES:
                    break
                size_bytes += len(row)
                letters.append(Letter(_decode_record(row), *self.state.doomed[offset]))
            else:
                gone.append(offset)
            await pacer.breathe()
        return letters, gone

    async def await_burial(self, offsets: list[int]) -> list[int]:
        """Wait until none of these jobs is doomed. Return those that cannot be buried now."""
        while (doomed := [each for each in offsets if each in self.state.doomed]) and self._burying:
            await asyncio.wait([self._burying])
            self.check_open()
        return doomed

    def reopen(self, letters: list[tuple[int, int, bytes]]) -> None:
        """Make jobs of dead letters, each given as its offset, its epoch and its batch."""
        table, source, stored = self.table, self.source, {}
        self._check_scanned([offset for offset, _, _ in letters])
        if len(table.redriven) + len(letters) > MAX_REDRIVEN:
            raise LimitExceededError(
                f"a partition has at most {MAX_REDRIVEN:,} redriven jobs; let the queue run them"
            )
        for offset, epoch, batch in letters:
            fork = epochs.end_of(source.manifest.epochs, epoch, source.high_watermark)
            if offset >= min(table.next_offset, fork if epoch else source.high_watermark):
                raise InvalidArgumentError(
                    f"a dead letter is from offset {offset} of {source}, where the log has forked "
                    "since; send it again yourself, and remove it with delete_records"
                )
            if offset in self.state.doomed:
                raise BrokerUnavailableError("a dead letter is still being written")
            if offset not in table.unsettled:  # Otherwise it is going to run anyway.
                (key,) = JobChunk(memoryview(batch), offset).keys([offset])
                stored[offset] = StoredRedriven(batch, key, table.next_offset)
        try:
            while stored:
                self._append_redriven(stored)
            self.flush()
        finally:
            self._changed()

    def _append_redriven(self, left: dict[int, StoredRedriven]) -> None:
        """Each job is read with its whole batch, so the batches are small."""
        entries, size_bytes = [], 0
        while left and size_bytes < _REDRIVEN_BATCH_BYTES:
            offset = next(iter(left))
            entries.append((QueueKey(self.store.id, "redriven", offset), left.pop(offset)))
            size_bytes += len(entries[-1][1].batch)
        jobs = {}
        for log_offset, (key, value) in enumerate(entries, self.log.append(entries)):
            self.store.note_written(key)
            jobs[key.number] = Redriven(log_offset, value.key, value.after_offset)
        self.table.reopen(jobs, wall_ms())

    # Looking and purging

    async def count_exactly(self, deadline: float) -> wire.JobCounts:
        table, pacer, end_offset = (
            self.table,
            Pacer(AWAITED_SLICE_SECONDS),
            self.source.stable_offset,
        )
        self._follow_start()
        while table.scan_offset < end_offset and self._can_scan:
            if table.ready.count >= _COUNTED_AHEAD or time.monotonic() > deadline:
                break
            await self._read(table.scan_offset)
            await pacer.breathe()
        for find in (self._first_ready, table.first_fresh):
            if (first := find()) is not None and not self._cached(first):
                await self._read(first)
        self._changed()
        counts = self.counts()
        counts.first_offset, counts.redriven = table.first_needed(), len(table.redriven)
        counts.has_workers = self.state.has_workers
        return counts

    def _first_ready(self) -> int | None:
        firsts = self.table.ready.first(), self.table.ready_suspects.first()
        return min((each for each in firsts if each is not None), default=None)

    def counts(self) -> wire.JobCounts:
        """Count what is known, and start the read that the next count needs."""
        self._follow_start()
        table, end_offset = self.table, self.source.stable_offset
        counts = wire.JobCounts(0, len(table.history.waiting), len(table.busy))
        unscanned = max(0, end_offset - table.next_offset)
        counts.ready = len(table.unsettled) - counts.delayed - counts.in_flight + unscanned
        fresh = table.first_fresh()
        if fresh is None and table.ready.count < _COUNTED_AHEAD and self._can_scan:
            self._start_read(table.scan_offset)
        if (first := self._first_ready()) is not None:
            self._note_ready_times({first} if fresh is None else {first, fresh})
            if self._ready_since_ms:
                counts.oldest_ready_ms = max(0, wall_ms() - min(self._ready_since_ms.values()))
        return counts

    def _note_ready_times(self, offsets: set[int]) -> None:
        """While none of these jobs has been read, the times of the last count stand."""
        known = {}
        for offset in offsets:
            if chunk := self._cached(offset):
                due_ms = cast(int, self.table.history.rows_of([offset])["due_ms"].item())
                known[offset] = max(chunk.ready_since_ms(offset), due_ms)
            elif offset in self._ready_since_ms:
                known[offset] = self._ready_since_ms[offset]
            else:
                self._start_read(offset)
        self._ready_since_ms = known or self._ready_since_ms

    def purge(self, before_offset: int) -> int:
        self._follow_start()
        count = self.table.purge(min(before_offset, self.source.stable_offset))
        self.state.must_store = True
        try:
            self.flush()
        finally:
            self._changed()
        return count
