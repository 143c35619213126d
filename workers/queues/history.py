"""What is known of the jobs that are delayed or have failed: a row of 15 bytes for each."""

import heapq
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tailrace.workers.queues.offset_set import (
    PAGE,
    PAGE_BITS,
    Numbers,
    OffsetSet,
    by_page,
    flags_of,
    mask_of,
)

ROW = np.dtype([("slot", "<u2"), ("attempts", "<u4"), ("lapses", "u1"), ("due_ms", "<i8")])
"""`attempts` counts those that are used up. `lapses` counts the last that lost their worker."""
SUSPECT_LAPSES = 2
NO_TIME_MS = -1
"""The `due_ms` of a job whose header is no time. It never runs, and becomes a dead letter."""
Rows = NDArray[np.void]


class Lapse(NamedTuple):
    """A job's last member, and what its row had before that member's lease lapsed."""

    member_id: int
    attempts: int
    lapses: int


class History:
    """`unsettled` belongs to the caller. A settled job's row stays until its page next changes."""

    def __init__(self, unsettled: OffsetSet, on_change: Callable[[int], None]) -> None:
        self.pages: dict[int, bytes] = {}
        """The rows of each page, by ascending slot."""
        self.waiting, self.suspects = OffsetSet(), OffsetSet()
        self.lapsed: dict[int, Lapse] = {}
        """The jobs whose leases have lapsed, until they are taken again. This is not stored."""
        self.dirty: set[int] = set()
        self._unsettled = unsettled
        self._on_change = on_change
        self._due_ms: dict[int, int] = {}
        """When the next waiting job of each page is due."""
        self._timers: list[tuple[int, int]] = []
        """A heap of those times and their pages. Some may be out of date."""

    def rows_of(self, offsets: list[int]) -> Rows:
        """Return a row for each of some ascending offsets. A job without a history has zeros."""
        numbers, found = np.array(offsets, np.int64), np.zeros(len(offsets), ROW)
        for page, some in by_page(numbers):
            if page in self.pages:
                rows, whole = np.frombuffer(self.pages[page], ROW), np.zeros(PAGE, ROW)
                whole[rows["slot"]] = rows
                found[some] = whole[numbers[some] % PAGE]
        return found

    def mask_of(self, page: int) -> int:
        """Return which jobs of the page have a row."""
        return mask_of(np.frombuffer(self.pages.get(page, b""), ROW)["slot"])

    def attempts_of(self, offsets: list[int]) -> list[int]:
        """Like `rows_of`, and cheap for offsets that lie close together and have no history."""
        if not offsets:
            return []
        pages = range(offsets[0] >> PAGE_BITS, (offsets[-1] >> PAGE_BITS) + 1)
        if len(pages) <= len(offsets) and self.pages.keys().isdisjoint(pages):
            return [0] * len(offsets)
        attempts: list[int] = self.rows_of(offsets)["attempts"].tolist()
        return attempts

    def record(
        self,
        offsets: Numbers,
        attempts: ArrayLike,
        lapses: ArrayLike,
        due_ms: ArrayLike,
        now_ms: int,
    ) -> None:
        """Replace the rows of some ascending offsets."""
        new = np.empty(len(offsets), ROW)
        new["slot"], new["attempts"] = offsets % PAGE, attempts
        new["lapses"], new["due_ms"] = lapses, due_ms
        for page, some in by_page(offsets):
            rows = np.concatenate((new[some], np.frombuffer(self.pages.get(page, b""), ROW)))
            self.put(page, rows[np.unique(rows["slot"], return_index=True)[1]], now_ms)
            self.dirty.add(page)

    def put(self, page: int, rows: Rows, now_ms: int) -> None:
        rows = rows[flags_of(self._unsettled.pages.get(page, 0))[rows["slot"]]]
        self.pages[page] = rows.tobytes()
        self.suspects.put(page, mask_of(rows["slot"][rows["lapses"] >= SUSPECT_LAPSES]))
        self._schedule(page, rows, self._unsettled.pages.get(page, 0), now_ms)

    def _schedule(self, page: int, rows: Rows, among: int, now_ms: int) -> None:
        later = rows["due_ms"] > now_ms
        self.waiting.put(page, mask_of(rows["slot"][later]) & among)
        before = self._due_ms.pop(page, None)
        if page in self.waiting.pages:
            due_ms = self._due_ms[page] = int(rows["due_ms"][later].min())
            if due_ms != before:
                heapq.heappush(self._timers, (due_ms, page))
        if len(self._timers) > 2 * len(self._due_ms) + PAGE:
            self._timers = sorted((due_ms, page) for page, due_ms in self._due_ms.items())
        self._on_change(page)

    @property
    def next_due_ms(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def wake(self, now_ms: int, most_pages: int) -> None:
        """End the waits that are over, the earliest first."""
        for _ in range(most_pages):
            if self.next_due_ms > now_ms:
                return
            due_ms, page = heapq.heappop(self._timers)
            if self._due_ms.get(page) == due_ms:
                rows = np.frombuffer(self.pages[page], ROW)
                self._schedule(page, rows, self.waiting.pages.get(page, 0), now_ms)

    def forget_lapses(self, jobs: OffsetSet) -> None:
        if lapsed := self.lapsed:
            for offset in jobs if len(jobs) < len(lapsed) else [n for n in lapsed if n in jobs]:
                lapsed.pop(offset, None)

    def forget(self, settled: OffsetSet) -> None:
        self.forget_lapses(settled)
        self.waiting.remove(settled)
        self.suspects.remove(settled)
        for page in settled.pages:
            if page in self.pages and page not in self._unsettled.pages:
                del self.pages[page]
                self.dirty.add(page)
            if page not in self.waiting.pages:
                self._due_ms.pop(page, None)
        if not self._due_ms:
            self._timers.clear()
