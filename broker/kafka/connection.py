"""One client's socket. Its requests are answered in order, and a busy one is not read from.

A request begins when those before it are answered, as in Kafka. But produces that follow each other
go to the workers together, within the connection's credit, so that they share a sync.
"""

import asyncio
import logging
import time
from collections import deque
from typing import Protocol, cast

from broker.kafka.codec import Pieces
from broker.kafka.dialogue import Dialogue, Work
from broker.kafka.framing import Framer
from tailrace._errors import TailraceError
from tailrace._limits import CREDIT_BYTES, KIB, REQUEST_COST_BYTES

_UNSENT_BYTES = 64 * KIB
"""With more of its answers unsent than this, no further one is made."""
_log = logging.getLogger(__name__)


class Host(Protocol):
    """What a connection needs of the gateway."""

    def admit(self, connection: "Connection", hosts: tuple[str, str]) -> Dialogue | None: ...
    def release(self, connection: "Connection") -> None: ...
    def complain(self, connection: "Connection", error: TailraceError) -> None: ...
    @property
    def congested(self) -> bool: ...


class Connection(asyncio.BufferedProtocol):
    dialogue: Dialogue

    def __init__(self, host: Host) -> None:
        self.opened_at = self.moved_at = time.monotonic()
        """When bytes last came, or were taken."""
        self._host = host
        self._framer = Framer(0)
        self._begun: deque[tuple[Work, int]] = deque()
        """With the cost of each that is a produce, and else 0."""
        self._answering: asyncio.Task[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self._unsent_bytes = 0
        self._open = False

    # The transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        peer, own = (transport.get_extra_info(name) for name in ("peername", "sockname"))
        if not (peer and (dialogue := self._host.admit(self, (peer[0], own[0])))):
            self._transport.abort()
            return
        self.dialogue, self._open = dialogue, True
        self._framer.max_bytes = dialogue.max_frame_bytes
        self._transport.set_write_buffer_limits(_UNSENT_BYTES)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._framer.space()

    def buffer_updated(self, nbytes: int) -> None:
        self.moved_at = time.monotonic()
        try:
            self._framer.advance(nbytes)
        except TailraceError as error:
            self.hang_up(error)
        if self._framer.frames and self._open:
            self._begin_more()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, exc: Exception | None) -> None:
        """Produces that have come whole are still stored: with acks=0, their client may be gone."""
        if self._open:
            self._open = False
            self.dialogue.caller.station.front.hurry(self.dialogue.caller)
        self._writable.set()
        if not self._answering:
            self._host.release(self)

    def hang_up(self, error: TailraceError | None, *, flush: bool = False) -> None:
        if error:
            self._host.complain(self, error)
        self._framer = Framer(0)
        (self._transport.close if flush else self._transport.abort)()

    def stuck_bytes(self) -> int:
        """What it holds for a client that has yet to send the rest, or to read. Call this often."""
        unsent = self._transport.get_write_buffer_size() if self._open else 0
        if unsent != self._unsent_bytes:
            self._unsent_bytes, self.moved_at = unsent, time.monotonic()
        awaited = self._framer.midway and not self._framer.frames
        return unsent + (self._framer.filled_bytes + 1 if awaited else 0)

    # Requests

    def _begin_more(self) -> None:
        frames, begun = self._framer.frames, self._begun
        while frames:
            cost = len(frames[0]) + REQUEST_COST_BYTES if self.dialogue.is_produce(frames[0]) else 0
            if begun and not (cost and begun[-1][1] and self._has_room(cost)):
                break
            frame = frames.popleft()
            try:
                if cost or self._open:
                    begun.append((self.dialogue.begin(frame), cost))
            except TailraceError as error:
                self.hang_up(error)
                break
        if self._open and not self._transport.is_closing():
            (self._transport.pause_reading if frames else self._transport.resume_reading)()
        if begun and not self._answering:
            self._answering = asyncio.create_task(self._answer())

    def _has_room(self, cost: int) -> bool:
        in_flight = sum(each for _, each in self._begun)
        return in_flight + cost <= CREDIT_BYTES // 2 and not self._host.congested

    async def _answer(self) -> None:
        while self._begun:
            await self._writable.wait()
            try:
                self._send(await self._begun[0][0])
            except TailraceError as error:
                self.hang_up(error)
            except Exception:  # noqa: BLE001 (it costs only this connection)
                _log.exception("a Kafka request failed")
                self.hang_up(None)
            self._begun.popleft()
            self._framer.max_bytes = self.dialogue.max_frame_bytes
            if self.dialogue.last_words:
                self.hang_up(self.dialogue.last_words, flush=True)
            if self._framer.frames and not self._begun:
                await asyncio.sleep(0)  # Some calls never wait, and others must get their turn.
            self._begin_more()
        self._answering = None
        if not self._open:
            self._host.release(self)

    def _send(self, pieces: Pieces) -> None:
        self.moved_at = time.monotonic()
        for piece in pieces:
            if not self._transport.is_closing():
                self._transport.write(piece)
