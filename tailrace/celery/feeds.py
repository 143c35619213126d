"""Takes a channel's tasks from their queues, up to its prefetch count.

A thread for each queue waits at the broker, and leaves the jobs for the thread that drains events.
A feed outlasts the broker's absence, so Celery does not reconnect, and running tasks keep their
leases through a restart of the broker.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from tailrace import ClosedError, Job, Queue, TailraceError
from tailrace.celery.messages import log
from tailrace.celery.revokes import RevokeTable

TaskJob = Job[Any, Any]

_MAX_WAITING = 256
"""The most jobs that a feed has taken and not delivered, whatever the prefetch count."""
_WAIT_SECONDS = 1.0
_HANDOVER_SECONDS = 0.002


class PrefetchWindow:
    """Counts the jobs that a channel holds. Its feeds take turns at the room that is left."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.limit = 0
        """Zero is no limit."""
        self._asked = self._due = 0
        self.held = 0
        self.reserved = 0
        self.feeds = 0
        self.line: deque[TaskFeed] = deque()

    @property
    def room(self) -> int:
        return self.limit - self.held - self.reserved if self.limit else _MAX_WAITING

    def resize(self, limit: int) -> None:
        with self.changed:
            self._asked = limit
            self.count_due(0)

    def count_due(self, change: int) -> None:
        """Count the unsettled tasks that had an ETA, and keep them from raising the limit.

        Celery asks for one more task for each of these, since it expects to hold them for long.
        They are due when they arrive, so one worker would take a whole backlog of them.
        """
        with self.changed:
            self._due += change
            self.limit = min(self._asked, max(self.limit, self._asked - self._due, 1))
            self.changed.notify_all()


class TaskFeed:
    def __init__(
        self, queue: Queue[Any, Any], window: PrefetchWindow, revokes: RevokeTable
    ) -> None:
        self.held = 0
        """The jobs that are taken and not settled."""
        self.is_stopped = False
        self._queue = queue
        self._window = window
        self.revokes = revokes
        self._waiting: deque[TaskJob] = deque()
        self._failure: Exception | None = None
        self._thread: threading.Thread | None = None

    def start(self, on_arrival: Callable[[], None]) -> None:
        with self._window.changed:
            self._window.feeds += 1
        self._thread = threading.Thread(
            target=self._run, args=(on_arrival,), name="tailrace-tasks", daemon=True
        )
        self._thread.start()

    # In the feed's thread

    def _run(self, on_arrival: Callable[[], None]) -> None:
        is_busy = False
        try:
            while not self.is_stopped:
                try:
                    is_busy = self._take(is_busy)
                except TailraceError as error:
                    if not error.retriable:
                        raise
                    log.warning("cannot take tasks, and keeps trying: %s", error)
                    is_busy = False
                if self._waiting:
                    self._hand_over(on_arrival)
        except Exception as error:  # noqa: BLE001  `next_job` raises it.
            self._failure = error
            on_arrival()

    def _hand_over(self, on_arrival: Callable[[], None]) -> None:
        """Wait briefly for a settlement. A take now would hold the GIL while a task starts."""
        with self._window.changed:
            on_arrival()
            self._window.changed.wait(_HANDOVER_SECONDS)

    def _take(self, is_busy: bool) -> bool:
        """Take some jobs, and return whether the queue had any.

        Beside other feeds, a busy one reserves its room and does not wait at the broker. An idle
        one waits there for one job without a reservation, and releases it if the room has gone.
        """
        window = self._window
        with window.changed:
            if (most := self._wait_for_turn()) <= 0:
                return is_busy
            is_shared = window.feeds > 1
            reserved = most if is_shared and is_busy else 0
            window.reserved += reserved
            if window.line:
                window.changed.notify_all()
        jobs: list[TaskJob] = []
        try:
            self.revokes.refresh()
            if reserved:
                jobs = self._queue.take(most, 0)
            else:
                jobs = self._queue.take(1 if is_shared else most, _WAIT_SECONDS)
        finally:
            self._admit(jobs, reserved)
        return bool(jobs)

    def _wait_for_turn(self) -> int:
        window = self._window
        window.line.append(self)
        while not self.is_stopped and (window.line[0] is not self or self._room <= 0):
            window.changed.wait(_WAIT_SECONDS)
        window.line.remove(self)
        return 0 if self.is_stopped else self._room

    @property
    def _room(self) -> int:
        return min(self._window.room, _MAX_WAITING - len(self._waiting))

    def _admit(self, jobs: list[TaskJob], reserved: int) -> None:
        window = self._window
        with window.changed:
            window.reserved -= reserved
            kept = [] if self.is_stopped else jobs[: max(0, self._room)]
            self._hold(len(kept))
            self._waiting += kept
            if window.line:
                window.changed.notify_all()
        for job in jobs[len(kept) :]:
            _tell(job.release)

    # In the channel's threads

    def next_job(self) -> TaskJob | None:
        if self._failure and not self.is_stopped:
            raise self._failure
        if not self._waiting:
            return None
        with self._window.changed:
            if len(self._waiting) == _MAX_WAITING:
                self._window.changed.notify_all()
            return self._waiting.popleft() if self._waiting else None

    def take_now(self) -> TaskJob | None:
        for job in self._queue.take(1, 0):
            with self._window.changed:
                self._hold(1)
            return job
        return None

    def settle(self, verdict: Callable[..., None], *arguments: Any, **options: Any) -> None:
        """Call one of a job's methods, and give its place in the window to another."""
        _tell(verdict, *arguments, **options)
        with self._window.changed:
            self._hold(-1)
            self._window.changed.notify_all()

    def _hold(self, count: int) -> None:
        self.held += count
        self._window.held += count

    def stop(self) -> None:
        """Take no more. The jobs that were delivered can still be settled."""
        with self._window.changed:
            if self._thread and not self.is_stopped:
                self._window.feeds -= 1
            self.is_stopped = True
            while self._waiting:
                self.settle(self._waiting.popleft().release)
            self._window.changed.notify_all()
        self._queue.stop()

    def close(self) -> None:
        self.stop()
        if self._thread:
            self._thread.join(_WAIT_SECONDS)
        try:
            self._queue.close()
        except TailraceError as error:
            log.warning("some tasks may run again: %s", error)


def _tell(verdict: Callable[..., None], *arguments: Any, **options: Any) -> None:
    try:
        verdict(*arguments, wait=False, **options)
    except ClosedError:
        log.debug("a task went back to its queue when the queue was closed")
    except TailraceError as error:
        log.warning("a task cannot be settled, and may run again: %s", error)
