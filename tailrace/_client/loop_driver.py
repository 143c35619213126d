"""Runs a client's core on an asyncio event loop.

A script is resumed only in its caller's task, so a cancelled call takes no further step.
"""

import asyncio
from collections.abc import Callable

from tailrace._client.session import NEVER, Result, Script, Session
from tailrace._client.sockets import Sockets
from tailrace._errors import InvalidArgumentError


class LoopDriver:
    def __init__(self, session: Session, advance: Callable[[], float]) -> None:
        self._session = session
        self._sockets = Sockets(session, advance, self._watch)
        self._bound: asyncio.AbstractEventLoop | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._deadline = NEVER
        """The earliest of the waiters' deadlines."""
        self._news = 0
        self._soon: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = NEVER

    @property
    def _loop(self) -> asyncio.AbstractEventLoop:
        self._bound = self._bound or asyncio.get_running_loop()
        return self._bound

    async def run(self, script: Script[Result]) -> Result:
        if self._loop is not asyncio.get_running_loop():
            raise InvalidArgumentError("a client belongs to the event loop that first used it")
        while True:
            self._session.check_open()
            try:
                self._deadline = min(self._deadline, next(script))
            except StopIteration as stop:
                if self._session.outbox:
                    self.pump()
                elif self._session.news != self._news:
                    self.nudge()
                result: Result = stop.value
                return result
            self._waiters.append(waiter := self._loop.create_future())
            self.nudge()
            await waiter

    def call(self, step: Callable[..., Result], *arguments: object) -> Result:
        """For a step of the core that never waits."""
        news = self._session.news
        try:
            return step(*arguments)
        finally:
            if self._session.news != news and self._waiters:
                self.nudge()

    def nudge(self) -> None:
        """Pump once the tasks that are ready have run, so that their records share a batch."""
        self._soon = self._soon or self._loop.call_soon(self._on_soon)

    def _on_soon(self) -> None:
        self._soon = None
        self.pump()

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, NEVER
        self.pump()

    def pump(self) -> None:
        session = self._session
        if session.closed:
            return
        try:
            wake_at = self._sockets.pump()
        except Exception as error:  # Nothing would pump again, so nobody may go on waiting.
            if not self._waiters:
                raise
            self._wake(error)
            return
        if session.news != self._news or session.clock() >= self._deadline:
            self._wake()
        wake_at = min(wake_at, self._deadline)
        if wake_at < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer_at = wake_at
            self._timer = self._loop.call_later(wake_at - session.clock(), self._on_timer)

    def _wake(self, error: Exception | None = None) -> None:
        waiters, self._waiters = self._waiters, []
        self._news, self._deadline = self._session.news, NEVER
        for waiter in waiters:
            if waiter.done():
                continue
            if error:
                waiter.set_exception(error)
            else:
                waiter.set_result(None)

    def _watch(self, descriptor: int, wanted: bool) -> None:
        if wanted:
            self._loop.add_reader(descriptor, self.pump)
        else:
            self._loop.remove_reader(descriptor)

    def close(self, reason: str) -> None:
        if not self._session.closed:
            self._session.closed = reason
            self._sockets.close()
            if self._timer:
                self._timer.cancel()
            self._wake()
