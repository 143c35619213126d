"""Runs a client's core for blocking callers, in threads or in gevent's patched ones.

Whoever waits does the I/O, so a request and its answer cross no thread. Of several waiters one
sleeps on the sockets, and the others on a condition. An I/O thread of its own would wait 5 ms for
the GIL, beside a busy caller, after each call into ZeroMQ.
"""

import contextlib
import select
import socket
import threading
from collections.abc import Callable

from tailrace._client.session import NEVER, Result, Script, Session
from tailrace._client.sockets import Sockets
from tailrace._errors import TailraceError

_MAX_SLEEP_SECONDS = 60.0
_DOZE_AFTER_SECONDS = 1.0


class ThreadDriver:
    def __init__(self, session: Session, advance: Callable[[], float]) -> None:
        self._lock = threading.Lock()
        """Guards the core and the sockets. It is free while its holder sleeps."""
        self._session = session
        self._sockets = Sockets(session, advance, self._watch)
        self._followers = threading.Condition(self._lock)
        self._descriptors: set[int] = set()
        self._polling = False
        self._bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)
        self._ticker: threading.Thread | None = None
        self._alarm = threading.Condition(self._lock)
        self._dozing = False
        self._nudged = False
        self.on_interrupt: Callable[[], None] | None = None
        """Called when something like Ctrl-C may have left a step of the core half done."""
        session.after_fork.append(self._replace_lock)

    def run(self, script: Script[Result]) -> Result:
        with self._lock:
            try:
                return self._run(script)
            except BaseException as error:
                if self.on_interrupt and not isinstance(error, TailraceError):
                    self.on_interrupt()
                raise

    def call(self, step: Callable[..., Result], *arguments: object) -> Result:
        """For a step of the core that never waits."""
        with self._lock:
            news = self._session.news
            try:
                return step(*arguments)
            finally:
                if self._session.news != news:
                    self._wake_poller()

    def _run(self, script: Script[Result]) -> Result:
        session = self._session
        while True:
            session.check_open()
            news = session.news
            try:
                deadline = next(script)
            except StopIteration as stop:
                if session.outbox or session.news != news:
                    self._pump()
                result: Result = stop.value
                return result
            while not session.closed:
                wake_at = self._pump()
                if session.news != news or session.clock() >= deadline:
                    break
                self._sleep(min(deadline, wake_at) - session.clock())

    def _pump(self) -> float:
        news = self._session.news
        wake_at = self._sockets.pump()
        if self._session.news != news:
            self._wake_poller()
        return wake_at

    def _sleep(self, seconds: float) -> None:
        seconds = max(0.0, min(seconds, _MAX_SLEEP_SECONDS))
        if self._polling:
            self._followers.wait(seconds)
            return
        poller = select.poll()
        for descriptor in (*self._descriptors, self._bell.fileno()):
            poller.register(descriptor, select.POLLIN)
        self._polling = True
        self._lock.release()
        try:
            ready = poller.poll(seconds * 1000)
        finally:
            self._lock.acquire()
            self._polling = False
            self._followers.notify_all()
        if self._session.closed:
            self._close_bell()
        elif (self._bell.fileno(), select.POLLIN) in ready:
            self._bell.recv(4096)

    def _wake_poller(self) -> None:
        if self._polling:
            with contextlib.suppress(BlockingIOError):
                self._clapper.send(b"!")

    def _watch(self, descriptor: int, wanted: bool) -> None:
        (self._descriptors.add if wanted else self._descriptors.discard)(descriptor)
        self._wake_poller()

    def start_ticking(self, period: float) -> None:
        """Pump in the background too, every `period` seconds for as long as there is work."""
        self._ticker = threading.Thread(
            target=self._tick, args=(period,), name="tailrace-client", daemon=True
        )
        self._ticker.start()

    def nudge(self) -> None:
        """Say, under the lock, that the core has new work. It is free while work keeps coming."""
        self._nudged = True
        if self._dozing:
            self._dozing = False
            self._alarm.notify()

    def _tick(self, period: float) -> None:
        with self._lock:
            busy_at = self._session.clock()
            while not self._session.closed:
                wake_at = self._pump()
                now = self._session.clock()
                if wake_at < NEVER or self._nudged:
                    busy_at, self._nudged = now, False
                self._dozing = now - busy_at > _DOZE_AFTER_SECONDS
                self._alarm.wait(None if self._dozing else min(period, wake_at - now))

    def close(self, reason: str, last_step: Callable[[], None] | None = None) -> None:
        with self._lock:
            if self._session.closed:
                return
            if last_step:
                last_step()
            self._session.closed = reason
            self._sockets.close()
            self._alarm.notify()
            self._wake_poller()
            if not self._polling:
                self._close_bell()
        if self._ticker:
            self._ticker.join()

    def _close_bell(self) -> None:
        self._bell.close()
        self._clapper.close()

    def _replace_lock(self) -> None:
        self._lock = threading.Lock()  # The old one may be held by a thread that is not here.
