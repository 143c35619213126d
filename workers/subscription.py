"""Pushes a consumer's partitions to it, for as long as it gives credit."""

import asyncio
import time

from tailrace._protocol import wire
from tailrace._protocol.errors import TailraceError
from tailrace._protocol.limits import CREDIT_BYTES, KIB, PUSH_COST_BYTES, SUBSCRIPTION_IDLE_SECONDS
from tailrace.workers.fetch import LogSource, News, PartsReader, Payloads, ReadPosition
from tailrace.workers.requests import RequestContext

_EXPANSION, _EXPANSION_BYTES = 4, KIB
"""Room for fresh batches to grow as they are unpacked. What does not fit is read from the log."""


class Subscription:
    def __init__(self, request: wire.Subscribe, source: LogSource, context: RequestContext) -> None:
        requester, serial = context.requester, context.serial
        names_only = context.options.names_only
        self._reader = reader = PartsReader(request, source, names_only=names_only)
        if not names_only:
            reader.on_news = self._on_news
        self._isolation = request.isolation
        self._max_bytes = reader.max_bytes
        self._requester, self._serial = requester, serial
        self._loop = asyncio.get_running_loop()
        self._credit_bytes = self._pushes = 0
        self._ended = False
        self._spend(-request.credit_bytes)
        self._credited_at = time.monotonic()
        self._expiry = self._loop.call_later(SUBSCRIPTION_IDLE_SECONDS, self._expire)
        self._unanswered: list[int] = []
        """The serials of the `AddCredit` requests that wait for the next read."""
        self._gathered: News | None = None
        """The fresh batches since the first of this round, which was pushed at once."""
        self._gathered_bytes = 0
        requester.add_credit[serial] = self._add_credit

    async def serve(self) -> wire.Done:
        try:
            while not self._ended:
                news = await self._reader.next_news(self._before_read)
                self._push(*news)
                self._answer()
                if news[0]:
                    await asyncio.sleep(0)  # A backlog must not keep the worker from its rounds.
        finally:
            self._ended = True
            self._expiry.cancel()
            self._reader.close()
            self._answer()
            self._requester.add_credit.pop(self._serial, None)
        return wire.Done()

    async def _before_read(self) -> None:
        await self._requester.wait_for_room()
        self._flush()  # The gathered batches come first, and the read gets the credit that is left.

    def end(self) -> None:
        self._ended, self._reader.max_bytes = True, 0
        self._reader.hurry()

    def _expire(self) -> None:
        left = self._credited_at + SUBSCRIPTION_IDLE_SECONDS - time.monotonic()
        if left > 0:
            self._expiry = self._loop.call_later(left, self._expire)
        else:
            self.end()

    def _add_credit(self, serial: int, credit_bytes: int) -> None:
        self._credited_at = time.monotonic()
        self._spend(-credit_bytes)
        self._unanswered.append(serial)
        if self._reader.unread or self._reader.is_reading:
            self._reader.end_wait()
        else:
            self._flush()
            self._answer()

    def _answer(self) -> None:
        caught_up = not (self._reader.unread or self._ended)
        for serial in self._unanswered:
            self._requester.send(serial, wire.Credited(self._pushes, caught_up))
        self._unanswered.clear()

    def _spend(self, cost_bytes: int) -> None:
        self._credit_bytes = min(self._credit_bytes - cost_bytes, CREDIT_BYTES)
        if not self._ended:
            self._reader.max_bytes = min(self._max_bytes, self._credit_bytes)

    def _push(self, parts: list[wire.FetchedPart], payloads: Payloads) -> None:
        if parts and not self._ended:
            self._pushes += 1
            self._requester.send(self._serial, wire.Pushed(self._pushes, parts), payloads)
            self._spend(PUSH_COST_BYTES + sum(map(len, payloads)))

    def _on_news(self, position: ReadPosition) -> None:
        """Hand a fresh batch on from memory. Anything else is left to `serve`."""
        reader, partition, gathered = self._reader, position.partition, self._gathered
        assert partition
        is_behind = reader.is_reading or position in reader.unread or not self._requester.has_room
        read = None if is_behind else partition.read_fresh(position.asked, self._isolation)
        room_bytes = reader.max_bytes - self._gathered_bytes if gathered else reader.max_bytes
        if read is None or len(read.batches) > room_bytes:
            reader.mark(position)
            return
        room_bytes = min(room_bytes, _EXPANSION * len(read.batches) + _EXPANSION_BYTES)
        try:
            payload = reader.hand_over(position, read, room_bytes)
        except TailraceError:
            reader.mark(position)
            return
        if read.part.next_offset < read.part.end_offset:
            reader.mark(position)
        if gathered:
            gathered[0].append(read.part)
            gathered[1].append(payload)
            self._gathered_bytes += len(payload)
        else:
            self._push([read.part], [payload])
            self._gathered, self._gathered_bytes = ([], []), 0
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        gathered, self._gathered = self._gathered, None
        if gathered:
            self._push(*gathered)
