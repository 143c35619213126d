"""Moves a session's messages through ZeroMQ sockets, without ever blocking."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any

import zmq

from tailrace._client import probe
from tailrace._client.session import Session
from tailrace._errors import InvalidArgumentError

# pyzmq's flags are enums, whose operators cost more than the calls that they go into.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
NOBLOCK, MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_MAX_PORT = 65_535
_MAX_SOCKETS = 16_384
_PROBE_STEP_SECONDS = 0.02
_URL = re.compile(r"tcp://(\[[0-9a-fA-F:.]+\]|[\w.-]+):(?P<port>\d{1,5})|ipc://.{1,107}", re.ASCII)

Socket = zmq.Socket[bytes]


@functools.lru_cache(maxsize=2)  # The second place keeps a forked parent's context from closing.
def _context(pid: int) -> "zmq.Context[Socket]":
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    return context


def _make(url: str, kind: int) -> Socket:
    socket = _context(os.getpid()).socket(kind)
    socket.linger = 0
    socket.ipv6 = url.startswith("tcp://[")
    return socket


def check_url(url: str) -> str:
    parsed = isinstance(url, str) and url.isprintable() and _URL.fullmatch(url)
    if not parsed or int(parsed["port"] or 0) > _MAX_PORT:
        raise InvalidArgumentError(
            f"{url!r} is not a broker's URL: use tcp://HOST:PORT or ipc://PATH"
        )
    return url


def receive_message(socket: Socket) -> list[memoryview] | None:
    """Return the frames of the next message, if there is one.

    A socket's descriptor is edge-triggered: only after this has returned None, with no send since,
    may the caller sleep on it.
    """
    events: Any = socket.get(_EVENTS)
    if not events & _POLLIN:
        return None
    frame = socket.recv(NOBLOCK, copy=False)
    frames = [frame.buffer]
    while frame.more:
        frame = socket.recv(NOBLOCK, copy=False)
        frames.append(frame.buffer)
    return frames


class Sockets:
    """`watch(descriptor, wanted)` is told of each descriptor to sleep on, and of its end."""

    def __init__(
        self, session: Session, advance: Callable[[], float], watch: Callable[[int, bool], None]
    ) -> None:
        for url in session.seeds:
            check_url(url)
        self._session = session
        self._advance = advance
        self._watch = watch
        self._sockets: dict[str, Socket] = {}
        self._probes: dict[str, probe.Steps[str | None]] = {}

    def pump(self) -> float:
        """Receive, advance the core and send, until all is quiet. Return when to pump again."""
        session = self._session
        self._receive()
        while True:
            wake_at = self._advance()
            if (self._probes or session.suspects) and self._probe():
                wake_at = min(wake_at, session.clock() + _PROBE_STEP_SECONDS)
            if session.bounced:
                session.bounce()
                continue
            if not session.outbox:
                return wake_at
            self._send()
            if not self._receive():
                return wake_at

    def _probe(self) -> bool:
        """Take a step in each probe. Return whether there was one."""
        session = self._session
        for url in session.suspects - self._probes.keys():
            self._probes[url] = probe.refusal(functools.partial(_make, url), url, session.keys)
        session.suspects.clear()
        probes = list(self._probes.items())
        for url, steps in probes:
            try:
                next(steps)
            except StopIteration as stop:
                del self._probes[url]
                if stop.value:
                    session.refuse(url, stop.value)
            except zmq.ZMQError:  # As with no descriptor to spare. The silence will be reported.
                del self._probes[url]
        return bool(probes)

    def _receive(self) -> bool:
        received = False
        for url, socket in self._sockets.items():
            while frames := receive_message(socket):
                self._session.receive(url, frames)
                received = True
        return received

    def _send(self) -> None:
        outbox, self._session.outbox = self._session.outbox, []
        for url, frames in outbox:
            if frames is None:
                self._close(url)
                continue
            socket = self._sockets.get(url) or self._open(url)
            try:
                for frame in frames[:-1]:
                    socket.send(frame, MORE)
                socket.send(frames[-1], NOBLOCK)
            except zmq.Again:  # ZeroMQ has given up on a peer whose handshake failed.
                self._close(url)
            except BaseException:  # Ctrl-C: the next message must not finish this one.
                self._close(url)
                raise

    def _open(self, url: str) -> Socket:
        socket = _make(url, zmq.DEALER)
        # No high-water marks: they count messages, and the core bounds its bytes by credit.
        socket.hwm = 0
        if self._session.keys:
            self._session.keys.apply(socket)
        try:
            socket.connect(url)
        except zmq.ZMQError as cause:
            socket.close()
            raise InvalidArgumentError(f"cannot connect to {url!r}: {cause}") from None
        self._sockets[url] = socket
        self._watch(socket.fileno(), True)
        return socket

    def _close(self, url: str) -> None:
        if socket := self._sockets.pop(url, None):
            self._watch(socket.fileno(), False)
            socket.close()

    def close(self) -> None:
        for url in list(self._sockets):
            self._close(url)
        while self._probes:
            self._probes.popitem()[1].close()
