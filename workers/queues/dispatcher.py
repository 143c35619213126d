"""Hands one queue's jobs, from all of its partitions on this worker, to its takers in turn."""

import asyncio
import functools
import struct
import zlib
from collections import OrderedDict

from tailrace._protocol import wire
from tailrace._protocol.errors import BrokerUnavailableError, TailraceError
from tailrace._protocol.records.packing import ARRAY32
from tailrace.workers.api import kafka
from tailrace.workers.queues.partition import QueuePartition
from tailrace.workers.queues.taker import Outlook, Taker
from tailrace.workers.tasks import spawn

_OVERTIME_SECONDS = 2.0
"""How long past its time a taker waits for reads, so that an empty reply means an empty queue."""
_MOST_READS = 32
"""A taker that has some jobs waits for no more reads than this."""
_NEXT_WAKE_SECONDS = 0.01
"""Takers that only ask whether jobs are ready are told one by one, this far apart."""
_ARRAY_HEADER = struct.Struct(">BI")


class JobDispatcher:
    def __init__(self, *, in_cluster: bool) -> None:
        self.partitions: dict[int, QueuePartition] = {}
        self.opening: dict[int, TailraceError | None] = {}
        """The partitions that belong here and are not loaded, each with its last error."""
        self.takers: dict[Taker, None] = {}
        self._in_cluster = in_cluster
        self._active: OrderedDict[QueuePartition, None] = OrderedDict()
        """The partitions that may have jobs, in the order of their turns."""
        self._failure: TailraceError | None = None
        self._loop = asyncio.get_running_loop()
        self._wake: asyncio.TimerHandle | None = None
        self._gated: dict[Taker, asyncio.Task[None]] = {}

    def on_news(self, partition: QueuePartition) -> None:
        self._active[partition] = None
        if self.takers:
            self.dispatch()

    def remove(self, number: int) -> None:
        if partition := self.partitions.pop(number, None):
            self._active.pop(partition, None)
            for taker in [each for each in (*self.takers, *self._gated) if number in each.offsets]:
                self._fail(taker, BrokerUnavailableError("one of its partitions has moved"))

    def fail_all(self, error: TailraceError) -> None:
        for taker in [*self.takers, *self._gated]:
            self._fail(taker, error)

    def end_takes(self, member_id: int) -> None:
        for taker in [*self.takers, *self._gated]:
            if taker.request.member.id == member_id:
                self._fail(taker, BrokerUnavailableError("the member has left"))

    # Waiting

    def add(self, taker: Taker) -> None:
        request = taker.request
        taker.expired, self.takers[taker] = not request.max_wait_ms, None
        self.dispatch()
        if taker in self.takers:
            seconds = _OVERTIME_SECONDS if taker.expired else request.max_wait_ms / 1000
            taker.timer = self._loop.call_later(seconds, self._expire, taker)
        if taker in self.takers or taker in self._gated:
            taker.requester.park(taker.serial, functools.partial(self._hurry, taker))

    def _hurry(self, taker: Taker) -> None:
        self._fail(taker, BrokerUnavailableError("the broker is stopping"))

    def _expire(self, taker: Taker) -> None:
        if taker.expired:
            self._answer(taker, is_late=True)
        else:
            taker.expired = True
            taker.timer = self._loop.call_later(_OVERTIME_SECONDS, self._expire, taker)
            self.dispatch()

    def _on_wake(self) -> None:
        self._wake = None
        self.dispatch()

    # Gathering

    def dispatch(self) -> None:
        has_woken = False
        for taker in list(self.takers):
            only_asks = not taker.request.max_jobs
            if not (self._active or taker.expired or taker.offsets):
                continue
            if only_asks and has_woken and not taker.expired:
                self._wake = self._wake or self._loop.call_later(_NEXT_WAKE_SECONDS, self._on_wake)
                continue
            outlook = self._gather(taker)
            if taker.offsets and outlook is Outlook.SOON and taker.reads < _MOST_READS:
                taker.reads += 1
                return
            if taker.offsets or taker.ready or taker.report:
                has_woken |= only_asks
                self._answer(taker)
            elif outlook is Outlook.SOON:
                return  # The end of the read dispatches again, and this taker keeps its turn.
            elif taker.expired and outlook is Outlook.NONE:
                self._answer(taker)

    def _gather(self, taker: Taker) -> Outlook:
        outlook, active = Outlook.SLOW if self.opening else Outlook.NONE, self._active
        self._failure = None
        for _ in range(len(active)):
            partition = active.popitem(last=False)[0]
            try:
                if not taker.acquiring or partition.source.number in taker.acquiring.partitions:
                    outlook = max(outlook, partition.give(taker, self._may_have_suspect))
            except TailraceError as error:
                self._failure = error
            if not partition.is_idle:
                active[partition] = None
            if taker.ready or (taker.offsets and not taker.wanted):
                return Outlook.NONE
        return outlook

    def _may_have_suspect(self, taker: Taker) -> bool:
        if taker.offsets or taker.request.has_suspect:
            return False
        member_id = taker.request.member.id
        return not any(each.state.has_suspect(member_id) for each in self.partitions.values())

    # Answering

    def _answer(self, taker: Taker, *, is_late: bool = False) -> None:
        if not (taker.offsets or taker.ready or taker.report) and (is_late or self._failure):
            self._fail(taker, self._why_late() if is_late else self._failure)
            return
        del self.takers[taker]
        if taker.timer:
            taker.timer.cancel()
        lenders = [self.partitions[number] for number in taker.offsets]
        if lenders and (self._in_cluster or any(each.must_sync for each in lenders)):
            self._gated[taker] = spawn(self._send_when_safe(taker, lenders))
        else:
            _send(taker)

    def _why_late(self) -> TailraceError:
        errors = (*self.opening.values(), *(each.read_error for each in self._active))
        return next(filter(None, errors), BrokerUnavailableError("the queue is still loading"))

    async def _send_when_safe(self, taker: Taker, lenders: list[QueuePartition]) -> None:
        """In a cluster, another node may have taken over, and have settled these jobs."""

        async def confirm(partition: QueuePartition) -> None:
            if not partition.must_sync:
                await partition.log.partition.confirm()
                return
            async with partition.log.synced_afterwards():
                partition.flush()

        outcomes = await asyncio.gather(*map(confirm, lenders), return_exceptions=True)
        del self._gated[taker]
        if (error := next(filter(None, outcomes), None)) is None:
            _send(taker)
        elif isinstance(error, TailraceError):
            self._fail(taker, error)
        else:
            raise error

    def _fail(self, taker: Taker, error: TailraceError | None) -> None:
        assert error
        self.takers.pop(taker, None)
        for waiting in (taker.timer, self._gated.pop(taker, None)):
            if waiting:
                waiting.cancel()
        for number, offsets in taker.offsets.items():
            if partition := self.partitions.get(number):
                partition.take_back(taker.request.member.id, offsets)
        taker.requester.unpark(taker.serial)
        taker.requester.send(taker.serial, wire.Error.of(error))


def _send(taker: Taker) -> None:
    reply, payloads = wire.Taken([], taker.gaps, taker.ready, taker.suspect, taker.report), []
    taker.requester.unpark(taker.serial)
    if taker.acquiring:
        parts = [kafka.AcquiredPart(*each) for each in taker.runs.items()]
        payloads = [memoryview(b"".join(batches)) for batches in taker.rows.values()]
        taker.requester.send(taker.serial, kafka.Acquired(parts, reply), payloads)
        return
    for number, rows in taker.rows.items():
        payload = b"".join([_ARRAY_HEADER.pack(ARRAY32, len(taker.offsets[number])), *rows])
        reply.parts.append(wire.TakenPart(number, zlib.crc32(payload), taker.epochs[number]))
        payloads.append(memoryview(payload))
    taker.requester.send(taker.serial, reply, payloads)
