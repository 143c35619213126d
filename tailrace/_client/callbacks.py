"""Runs a producer's callbacks: in order, one at a time, and outside the driver's steps."""

import inspect
import logging
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asyncio

MAX_BACKLOG = 100_000
"""A sender that finds more callbacks due than this runs them itself, and so slows down."""
_log = logging.getLogger("tailrace")


class CallbackQueue:
    def __init__(self, *, on_loop: bool) -> None:
        self.due: deque[tuple[Callable[[Any], object], object]] = deque()
        self.tasks: set[asyncio.Future[None]] = set()
        """The calls of coroutine functions that have yet to end."""
        self._on_loop = on_loop
        self._lock = threading.RLock()
        self._depth = 0

    def run(self, wait_seconds: float = 0.0, *, is_last: bool = False) -> None:
        """Run what is due, after waiting up to so long for another thread that is running some.

        Inside a callback this does nothing, unless the producer is closing.
        """
        acquired: list[bool] = []
        try:
            # No signal handler can run between the lock's answer and this note of it.
            acquired += map(self._lock.acquire, [True], [wait_seconds])
            if acquired == [True]:
                self._run_due(is_last=is_last)
        finally:
            if acquired == [True]:
                self._lock.release()

    def _run_due(self, *, is_last: bool) -> None:
        self._depth += 1
        try:
            while self.due and (self._depth == 1 or is_last):
                self.call(*self.due.popleft())
        finally:
            self._depth -= 1

    def call(self, function: Callable[[Any], object], argument: object) -> None:
        try:
            outcome = function(argument)
            if self._on_loop and inspect.isawaitable(outcome):
                import asyncio

                self.tasks.add(task := asyncio.get_running_loop().create_task(_finish(outcome)))
                task.add_done_callback(self.tasks.discard)
            elif inspect.iscoroutine(outcome):
                outcome.close()
                _log.error("the callback %r is async; use tailrace.aio.Producer", function)
        except BaseException as error:  # The other callbacks must still run.
            is_main = threading.current_thread() is threading.main_thread()
            if not (
                isinstance(error, Exception) or (isinstance(error, SystemExit) and not is_main)
            ):
                raise
            _log.exception("a producer's callback has raised")


async def _finish(outcome: Awaitable[object]) -> None:
    try:
        await outcome
    except Exception:  # noqa: BLE001  The other callbacks must still run.
        _log.exception("a producer's callback has raised")
