"""Decides whether to keep looking for work instead of going to sleep.

Waking a sleeping CPU can cost more than the work that it is woken for. But a spin is waste when
nothing comes, and worse beside a busy process, to which each yield gives a whole time slice. Both
show as a spin that outlasts its window, and each such spin makes the next ones rarer.
"""

import os
import time
from collections.abc import Callable

WINDOW_SECONDS = 0.0005
_MAX_FAILURES = 5
_SKIP_FACTOR = 4
_LARGE_BYTES = 64 * 1024


class Spinner:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._fresh = False
        """There was work since the last spin."""
        self._until = 0.0
        """When the spin that is under way ends. 0 if there is none."""
        self._failures = 0
        self._to_skip = 0

    def found_work(self) -> None:
        if self._until:
            self._end_spin()
        self._fresh = True

    def note_message(self, size_bytes: int) -> None:
        """Around large messages a wake-up is nothing, and their senders need the CPU."""
        if size_bytes >= _LARGE_BYTES:
            self._to_skip = max(self._to_skip, _SKIP_FACTOR)

    def spin(self) -> bool:
        """Having found no work, let others run and return True, or return False to sleep."""
        if self._fresh:
            self._fresh = False
            if self._to_skip:
                self._to_skip -= 1
            else:
                self._until = self._clock() + WINDOW_SECONDS
        if not self._until:
            return False
        if self._clock() >= self._until:
            self._end_spin()
            return False
        os.sched_yield()
        return True

    def _end_spin(self) -> None:
        if self._clock() < self._until:
            self._failures = max(0, self._failures - 1)
        else:
            self._failures = min(self._failures + 1, _MAX_FAILURES)
            self._to_skip = _SKIP_FACTOR**self._failures
        self._until = 0.0
