"""What the blocking and the asyncio driver share: steps, recovery, and closing.

A signal handler can run between any two lines of a step, and can raise there. So a step that ends
in an unexpected exception is distrusted: the connections are dropped, and the core rebuilds its
queues from what it knows for certain. Idempotence makes the repeats that follow harmless.
"""

import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto
from typing import Generic, NoReturn

from msgspec import Struct

from tailrace._protocol.errors import ClosedError, InvalidArgumentError, TailraceError
from tailrace._transport.core import Core
from tailrace._transport.exits import at_exit
from tailrace._transport.session import ClientState, Result, Script
from tailrace._transport.sockets import Sockets

RETRY_SECONDS = 0.1
"""How soon a driver tries again after a step has failed in the background."""
_LOG_SECONDS = 10.0
_log = logging.getLogger("tailrace")


class StepState(Enum):
    """Whether a driver is inside a step. The core is consistent only between two steps."""

    BETWEEN = auto()
    RUNNING = auto()
    """A call that finds this state comes from a signal handler or a finalizer, inside the step."""
    INTERRUPTED = auto()
    """An exception has left a step half done. The next step recovers first."""


class ReentryError(InvalidArgumentError):
    """A signal handler or a finalizer has called the client in the middle of one of its steps."""


def _is_orderly(error: BaseException) -> bool:
    return isinstance(error, TailraceError) and not isinstance(error, ReentryError)


class Finished(Struct, Generic[Result]):
    result: Result


class Driver(ABC):
    def __init__(self, core: Core) -> None:
        self._core = core
        self._session = core.session
        self._sockets = Sockets(core.session, core.advance, self._watch)
        self._state = StepState.BETWEEN
        self._logged_at = -_LOG_SECONDS
        self._cancel_exit_hook: Callable[[], None] = lambda: None
        core.session.after_fork.append(lambda: self._sockets.close_inherited())

    @abstractmethod
    def _watch(self, descriptor: int, events: int) -> None:
        """Set what to sleep on, for a socket's descriptor."""

    @abstractmethod
    def call(self, step: Callable[..., Result], *arguments: object) -> Result:
        """Run a step of the core that never waits."""

    @abstractmethod
    def nudge(self) -> None:
        """Say that the core has new work for the background."""

    @abstractmethod
    def close(self) -> None:
        """Close the connections at once, and fail whatever is unfinished."""

    @abstractmethod
    def close_dropped(self) -> None:
        """Close a client that the application has dropped. This may run anywhere, in any thread."""

    @abstractmethod
    def _close_at_exit(self) -> None:
        """Close a client that is still open when the process ends."""

    # Steps

    def _step(self, step: Callable[..., Result], *arguments: object) -> Result:
        """Call into the core, after recovering from an earlier step that was interrupted."""
        if self._state is StepState.RUNNING:
            raise ReentryError(
                f"a signal handler or a finalizer has called the {self._core.noun} while it was in "
                "the middle of another call; only close() can be relied on there"
            )
        session = self._session
        before, was_closed = self._state, session.closed
        try:
            self._state = StepState.RUNNING
            if before is StepState.INTERRUPTED and not was_closed:
                self._recover()
                before = StepState.BETWEEN
            result = step(*arguments)
            if session.closed and not was_closed:  # By a signal handler, inside this step.
                raise session.closed_error()
            self._state = StepState.BETWEEN
        except BaseException as error:
            after = StepState.INTERRUPTED
            try:
                if _is_orderly(error) and not self._sockets.pumping:
                    after = before
            finally:  # A signal handler may raise here too.
                self._state = after
            if after is StepState.INTERRUPTED:
                self.nudge()
            if was_closed or not session.closed:
                raise
            self._sockets.close()
            if isinstance(error, Exception):
                raise self._closed_meanwhile() from None
            raise
        return result

    def _post(self, step: Callable[..., Result], arguments: tuple[object, ...]) -> Result:
        """Run a step, and send its requests at once. That costs much less than a pump.

        A step that returns None has declined, and what it has queued is left to the next pump.
        """
        seen, result = self._session.notifications, step(*arguments)
        if result is None or self._sockets.post() or self._session.notifications != seen:
            self.nudge()
        return result

    def _recover(self) -> None:
        self._sockets.close()
        self._sockets = Sockets(self._session, self._core.advance, self._watch)
        self._session.disconnect()
        self._core.recover()

    def _closed_meanwhile(self) -> ClosedError:
        error = self._session.closed_error()
        error.maybe_written = True
        return error

    def _resume(self, script: Script[Result]) -> Finished[Result] | float:
        """Run the script until it waits. Once the client is closed, it may finish but not wait."""
        try:
            deadline = next(script)
        except StopIteration as stop:
            return Finished(stop.value)
        if self._session.closed:
            raise self._closed_meanwhile()
        return deadline

    def _log_failure(self, error: Exception) -> None:
        """Log a step that failed in the background, where no caller sees the error."""
        if self._session.clock() - self._logged_at >= _LOG_SECONDS:
            self._logged_at = self._session.clock()
            noun = self._core.noun
            _log.error("a %s has failed in the background, and tries again", noun, exc_info=error)

    def _emit_notices(self) -> None:
        """Log the session's notices. Call it between steps: a log handler may send records."""
        notices = self._session.notices
        while notices:
            try:
                level, message = notices.popleft()
            except IndexError:  # Another thread took the last one.
                return
            _log.log(level, "%s", message)

    # Ending

    def close_when_process_ends(self) -> None:
        self._cancel_exit_hook = at_exit(self._close_at_exit)

    def _release(self) -> None:
        """The part of `close` that both drivers share. It may follow an interrupted step."""
        try:
            self._core.abandon()
        finally:
            self._session.enter(ClientState.CLOSED)
            self._sockets.close()
            self._cancel_exit_hook()


class Client:
    """The base of the public classes. Only they refer to the application's objects.

    So threads, exit hooks and event loops, which hold the driver, do not keep a client alive.
    """

    _driver: Driver

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a client cannot be pickled; pass its URL, and make a client in each process"
        )

    def __del__(self) -> None:
        driver = getattr(self, "_driver", None)  # Its constructor may have raised.
        if driver and driver._session.state is ClientState.OPEN:
            driver.close_dropped()
            name = f"{type(self).__module__.partition('._')[0]}.{type(self).__name__}"
            warnings.warn(f"unclosed {name}", ResourceWarning, stacklevel=2, source=self)
