"""Takes this gateway's share of the connections from the accept queue that all gateways have.

The kernel gives a connection to whoever asks first, and that is mostly the same process. So a
gateway leaves the connection in the queue while another gateway has less load.
"""

import asyncio
import errno
import logging
import select
import socket
import time
from collections.abc import Callable, Hashable

from tailrace.broker.kafka.loads import CLOSED, Loads, PostedLoad

MAX_CONNECTIONS = 10_000
HEAVY, LIGHT = 8, 1
"""The load of a connection that carries records or is too new to tell, and that of any other.

A client opens its connections in a fixed order: for metadata, for its group, for records. If they
all counted the same, those for records could all fall to one gateway.
"""
_FULL = 2**32
"""A full gateway adds this to its load, so that a client is refused only if all are full."""
_SLACK = 1.125
"""A gateway also accepts with this many times the least load, so a crowd need not take turns."""
_LOOK_AGAIN_SECONDS = 0.002
_PATIENCE_SECONDS = 0.5
"""A gateway that leaves a connection waiting this long is passed over until it posts again."""
_START_SECONDS = 5.0
_ACCEPTS_PER_TURN = 128
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_EXHAUSTED_SECONDS = 1.0
_log = logging.getLogger(__name__)


class Acceptor:
    """`number` is this gateway's place in `loads`. `on_accept` must `weigh` the new connection."""

    def __init__(
        self,
        listener: socket.socket,
        loads: Loads,
        number: int,
        on_accept: Callable[[socket.socket], None],
    ) -> None:
        listener.setblocking(False)
        self._listener = listener
        self._queue = select.poll()
        self._queue.register(listener, select.POLLIN)
        self._loads = loads
        self._number = number
        self._on_accept = on_accept
        self._loop = asyncio.get_running_loop()
        self._weights: dict[Hashable, int] = {}
        self._total_weight = 0
        self._accepting = False
        self._timer: asyncio.TimerHandle | None = None
        self._awaited: tuple[PostedLoad, float] | None = None
        """The gateway that should take the waiting connection, and since when."""
        self._passed_over: dict[int, PostedLoad] = {}

    def start(self) -> None:
        """Begin to accept, once the other gateways have started too.

        After a restart of the broker all clients wait in the queue, and the first would take all.
        """
        self._accepting = True
        self.post()
        self._await_others(time.monotonic() + _START_SECONDS)

    def _await_others(self, deadline: float) -> None:
        if all(each.posted_ns for each in self._loads.read()) or time.monotonic() > deadline:
            self._listen()
        else:
            self._timer = self._loop.call_later(_LOOK_AGAIN_SECONDS, self._await_others, deadline)

    def close(self) -> None:
        self._withdraw()
        self._loop.remove_reader(self._listener)
        if self._timer:
            self._timer.cancel()
        self._listener.close()

    def weigh(self, connection: Hashable, weight: int) -> None:
        """Set a connection's share of the load. That of a closed connection is 0."""
        self._total_weight += weight - self._weights.pop(connection, 0)
        if weight:
            self._weights[connection] = weight
        self.post()

    @property
    def _load(self) -> int:
        return self._total_weight + _FULL * (len(self._weights) >= MAX_CONNECTIONS)

    def post(self) -> None:
        """Tell the other gateways of the load, and so also that this one is not stalled."""
        if self._accepting:
            self._loads.post(self._number, self._load)

    def _withdraw(self) -> None:
        self._accepting = False
        self._loads.post(self._number, CLOSED)

    def _listen(self) -> None:
        if not self._accepting:
            self._accepting = True
            self.post()
        if not self._queue.poll(0):
            self._awaited = None
        self._loop.add_reader(self._listener, self._on_readable)

    def _pause(self, seconds: float) -> None:
        self._loop.remove_reader(self._listener)
        self._timer = self._loop.call_later(seconds, self._listen)

    def _on_readable(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            if self._leaves_it_to_another():
                self._pause(_LOOK_AGAIN_SECONDS)
                return
            try:
                client = self._listener.accept()[0]
            except OSError as cause:  # Mostly the queue is empty, or the client has gone.
                if cause.errno in _EXHAUSTED:
                    _log.error("cannot accept a Kafka client: %s", cause)
                    self._withdraw()
                    self._pause(_EXHAUSTED_SECONDS)
                return
            self._on_accept(client)

    def _leaves_it_to_another(self) -> bool:
        entries = self._loads.read()
        del entries[self._number]
        idlest = min((e for e in entries if self._passed_over.get(e.gateway) != e), default=None)
        if idlest is None or self._load <= idlest.load * _SLACK:
            self._awaited = None
            return False
        if not self._awaited or self._awaited[0] != idlest:
            self._awaited = idlest, time.monotonic()
        elif time.monotonic() - self._awaited[1] > _PATIENCE_SECONDS:
            self._passed_over[idlest.gateway] = idlest
        return True
