"""The jobs of one queue in one partition that are not settled, and which of them may run now.

The table scans the log once, up to `next_offset`. A job below that is settled unless the table
has it, so its size follows the unsettled jobs, and not the span of their offsets. Each job is in
one of four states:

| State   | It waits for                                        |
|---------|-----------------------------------------------------|
| ready   | a worker                                            |
| waiting | its time, after a delay or a failure                |
| blocked | an earlier job of its key                           |
| busy    | its worker, its transaction, or its dead letter     |
"""

import heapq
from collections import deque
from typing import NamedTuple, Protocol

import numpy as np

from tailrace._protocol.limits import MAX_DELAY_MS
from tailrace._protocol.values import GapReason
from tailrace.workers.queues.history import NO_TIME_MS, History
from tailrace.workers.queues.key_order import KeyOrder
from tailrace.workers.queues.offset_set import PAGE_BITS, Numbers, OffsetHeap, OffsetSet, offsets_in

MAX_DELAYED = 16_000_000
MAX_PAGES = 1_000_000
"""With this many delayed jobs, or pages with an unsettled job, the scan pauses."""
_SEARCHED_PAGES = 64
_MAX_GAPS = 1000

LostJobs = tuple[int, int, GapReason]
"""The first offset, the last, and the reason."""


class Scanned(Protocol):
    """The committed records of the log from `first_offset` to before `stop_offset`."""

    first_offset: int
    stop_offset: int
    offsets: Numbers
    present: OffsetSet

    def due_ms(self) -> Numbers | None:
        """Return each record's `DELIVER_AT`: 0 for none, and below 0 if it is no time."""

    def keys(self, offsets: list[int]) -> list[bytes | None]: ...


class Redriven(NamedTuple):
    """A dead letter that is a job again, under its old offset. The queue log has its record."""

    log_offset: int
    key: bytes | None
    after_offset: int
    """In its key's line, it follows the jobs below this offset."""


class JobTable:
    def __init__(self, next_offset: int) -> None:
        self.next_offset = next_offset
        self.unsettled, self.busy, self._blocked = OffsetSet(), OffsetSet(), OffsetSet()
        self.ready, self.ready_suspects = OffsetHeap(), OffsetHeap()
        self.history = History(self.unsettled, self._refresh_page)
        self.redriven: dict[int, Redriven] = {}
        self.gaps: list[LostJobs] = []
        """The gaps that no application has been told of."""
        self.dirty: set[int] = set()
        """The pages of `unsettled` that have changed since they were stored."""
        self.finished_redriven: list[int] = []
        self.order: KeyOrder | None = None
        self._unlined = OffsetHeap()
        """The jobs whose keys have to be read again, after a restart."""
        self._unlined_redriven: deque[int] = deque()
        self._superseded = OffsetSet()
        """The busy jobs that compaction removed before they joined a line. They run no more."""

    def _refresh_page(self, page: int) -> None:
        history = self.history
        held_back = self.busy.pages.get(page, 0) | self._blocked.pages.get(page, 0)
        free = self.unsettled.pages.get(page, 0) & ~(held_back | history.waiting.pages.get(page, 0))
        suspects = free & history.suspects.pages.get(page, 0)
        self.ready.put(page, free ^ suspects)
        if suspects or self.ready_suspects.count:
            self.ready_suspects.put(page, suspects)

    def refresh(self, changed: OffsetSet) -> None:
        for page in changed.pages:
            self._refresh_page(page)

    def _without_redriven(self, offsets: OffsetSet) -> OffsetSet:
        if not self.redriven:
            return offsets
        return OffsetSet.of([each for each in offsets if each not in self.redriven])

    def first_needed(self) -> int:
        """Return the lowest offset whose record the queue may still have to read from the log."""
        for page, mask in sorted(self.unsettled.pages.items()):
            for offset in offsets_in(page, mask):
                if offset not in self.redriven:
                    return offset
        return self.next_offset

    def first_fresh(self) -> int | None:
        """Return the lowest ready job that was never delayed, retried or redriven.

        A job before it may have become ready just now. The search gives up after some pages.
        """
        first = self.ready.first()
        if first is None or (first >> PAGE_BITS not in self.history.pages and not self.redriven):
            return first
        for page in heapq.nsmallest(_SEARCHED_PAGES, self.ready.pages):
            mask = self.ready.pages[page] & ~self.history.mask_of(page)
            fresh = (each for each in offsets_in(page, mask) if each not in self.redriven)
            if (found := next(fresh, None)) is not None:
                return found
        return None

    # Scanning

    @property
    def scan_offset(self) -> int:
        unlined = self._unlined.first() if self._unlined.count else None
        return self.next_offset if unlined is None else unlined

    @property
    def is_full(self) -> bool:
        if self.order and self.order.is_full:
            return True
        is_large = (
            len(self.history.waiting) >= MAX_DELAYED or len(self.unsettled.pages) >= MAX_PAGES
        )
        return is_large and not self._unlined

    def scan(self, found: Scanned, now_ms: int) -> list[int]:
        """Take in what was read. Return the new jobs whose `DELIVER_AT` is no time."""
        first, stop, scan_offset = found.first_offset, found.stop_offset, self.scan_offset
        if first < self.next_offset:  # Compaction may have removed some jobs since their scan.
            gone = self.unsettled.within(first, stop) - found.present
            self._superseded.add(gone & self._unlined & self.busy)
            self._drop(gone)
        if not first <= scan_offset < stop:
            return []
        new, invalid = found.present.within(self.next_offset, stop), []
        self.unsettled.add(new)
        self.dirty.update(new.pages)
        if (due_ms := found.due_ms()) is not None:
            is_new = found.offsets >= self.next_offset
            is_invalid = is_new & ((due_ms < 0) | (due_ms > now_ms + 2 * MAX_DELAY_MS))
            due_ms = np.where(is_invalid, NO_TIME_MS, due_ms)
            noted = is_invalid | (is_new & (due_ms > now_ms))
            self.history.record(found.offsets[noted], 0, 0, due_ms[noted], now_ms)
            invalid = found.offsets[is_invalid].tolist()
        self.next_offset = max(self.next_offset, stop)
        if self.order:
            self._blocked.add(new)
            new.add(known := self._unlined.within(first, stop))
            self._unlined.remove(known)
            self._line_up(offsets := list(new), found.keys(offsets))
        self.refresh(new)
        return invalid

    def order_by_key(self) -> None:
        self.order = KeyOrder()
        self._blocked.add(self.unsettled)
        self._unlined.add(self._without_redriven(self.unsettled))
        in_turn = sorted(self.redriven, key=lambda each: self.redriven[each].log_offset)
        self._unlined_redriven += in_turn
        self._line_up([], [])
        self.refresh(self.unsettled)

    def _line_up(self, offsets: list[int], keys: list[bytes | None]) -> None:
        assert self.order
        heads: list[int] = []
        for offset, key in zip(offsets, keys, strict=True):
            if self._unlined_redriven:
                heads += self._line_up_redriven(offset)
            if self.order.join(offset, key):
                heads.append(offset)
        self._unblock(OffsetSet.of(heads + self._line_up_redriven(self.scan_offset)))

    def _line_up_redriven(self, scanned_to: int) -> list[int]:
        assert self.order
        heads, left = [], self._unlined_redriven
        while left:
            job = self.redriven.get(left[0])
            if job and min(job.after_offset, self.next_offset) > scanned_to:
                break
            offset = left.popleft()
            if job and self.order.join(offset, job.key, is_redriven=True):
                heads.append(offset)
        return heads

    def _unblock(self, offsets: OffsetSet) -> None:
        self._blocked.remove(offsets)
        self.refresh(offsets)

    # Running

    def choose(self, first: int, among: OffsetSet, most: int) -> list[int]:
        """Return the lowest ready jobs of `among`, from the page of `first` on."""
        found: list[int] = []
        for page in range(first >> PAGE_BITS, max(among.pages) + 1):
            if mask := self.ready.pages.get(page, 0) & among.pages.get(page, 0):
                found += offsets_in(page, mask, most - len(found))
                if len(found) == most:
                    break
        return found

    def occupy(self, offsets: OffsetSet) -> None:
        self.busy.add(offsets)
        self.refresh(offsets)

    def release(self, offsets: OffsetSet) -> None:
        self.busy.remove(offsets)
        self.refresh(offsets)
        if self._superseded.count:
            self.finish(offsets & self._superseded)

    def finish(self, offsets: OffsetSet) -> None:
        """Settle these jobs for good."""
        for each in (self.unsettled, self.busy, self._blocked, self._unlined, self._superseded):
            each.remove(offsets)
        self.dirty.update(offsets.pages)
        if self.history.pages:
            self.history.forget(offsets)
        self.refresh(offsets)
        if self.redriven:
            self.finished_redriven += [each for each in offsets if self.redriven.pop(each, None)]
        if self.order:
            heads = (self.order.leave(each, self._blocked, self.redriven) for each in offsets)
            self._unblock(OffsetSet.of([each for each in heads if each is not None]))
            self._line_up([], [])

    def _drop(self, gone: OffsetSet) -> OffsetSet:
        """Settle the jobs whose records are gone, unless they need none. Return those settled."""
        if not gone:
            return gone
        if self.order:  # A busy one's key can no longer be read, so it joins no line.
            self._unlined.remove(unlined := gone & self._unlined)
            self._unblock(unlined)
        self.finish(dropped := self._without_redriven(gone - self.busy))
        return dropped

    def lose(self, first: int, stop: int, reason: GapReason) -> None:
        """Note that the log lacks these offsets. Report a gap if any of them was to be a job."""
        if dropped := self._drop(self.unsettled.within(first, stop)):
            self.add_gap(dropped.first() or 0, dropped.last(), reason)
        if first <= self.next_offset < stop:
            self.add_gap(self.next_offset, stop - 1, reason)
            self.next_offset = stop

    def add_gap(self, first: int, last: int, reason: GapReason) -> None:
        if self.gaps:
            known_first, known_last, known_reason = self.gaps[-1]
            follows = (known_last + 1, known_reason) == (first, reason)
            if follows or len(self.gaps) >= _MAX_GAPS:
                first, last = min(first, known_first), max(last, known_last)
                reason = reason if self.gaps.pop()[2] == reason else "lost"
        self.gaps.append((first, last, reason))

    def purge(self, before_offset: int) -> int:
        """Drop the jobs below that offset that are not busy. Return how many there were."""
        dropped = self.unsettled.within(0, before_offset) - self.busy
        self.finish(dropped)
        unscanned = max(0, before_offset - self.next_offset)
        self.next_offset += unscanned
        return len(dropped) + unscanned

    def reopen(self, jobs: dict[int, Redriven], now_ms: int) -> None:
        """Make settled offsets jobs again, with no attempt used."""
        self.unsettled.add(offsets := OffsetSet.of(sorted(jobs)))
        self.dirty.update(offsets.pages)
        self.redriven.update(jobs)
        if self.order:
            self._blocked.add(offsets)
            self._unlined_redriven += jobs
        self.history.record(np.array(sorted(jobs), np.int64), 0, 0, now_ms, now_ms)
        if self.order:
            self._line_up([], [])
