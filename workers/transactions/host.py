"""Runs one transaction coordinator on a worker's loop, and carries out what it has decided."""

import asyncio
import itertools
import logging
import random

from tailrace import _wire as wire
from tailrace._client.session import backoff_seconds
from tailrace._errors import BrokerUnavailableError, TailraceError, UnknownTopicError
from tailrace._values import TransactionDescription
from workers.api.kafka import EndAlias, EnlistAlias
from workers.api.link import Inquire, Reply, WriteMarkers
from workers.api.topics import TRANSACTIONS
from workers.coordination.peers import Peers
from workers.coordination.state_log import StateLog
from workers.partitions.owned import OwnedPartitions
from workers.tasks import spawn
from workers.transactions.coordinator import TransactionCoordinator
from workers.transactions.entries import State
from workers.wal.manifest import now_ms

_MARKERS_SECONDS = 2.0
"""How long a request waits for them. Then it is told why they are late, and asks again."""
_log = logging.getLogger(__name__)


class TransactionHost:
    def __init__(self, owned: OwnedPartitions, number: int, peers: Peers) -> None:
        self._owned = owned
        self._peers = peers
        self._state: StateLog[str, State] = StateLog(owned, TRANSACTIONS, number, str, State)
        self._coordinator = TransactionCoordinator(self._state, number, random.SystemRandom())
        self._finishing: dict[str, asyncio.Task[None]] = {}
        self._setbacks: dict[str, TailraceError] = {}
        self._failing = False

    async def load(self) -> None:
        async for entry in self._state.load():
            self._coordinator.apply(entry.key, entry.value)
        self._coordinator.fence_older(self._owned.catalog.restored_ms, now_ms())

    def close(self) -> None:
        for task in self._finishing.values():
            task.cancel()

    def unended(self) -> list[TransactionDescription]:
        return self._coordinator.describe()

    def tick(self) -> bool:
        """Return whether there are transactions, whose time is to be kept closely."""
        try:
            self._coordinator.tick(now_ms())
            self._failing = False
        except TailraceError as error:
            if not self._failing:
                _log.error("transactions cannot time out for now: %s", error)
            self._failing = True
        for name in self._coordinator.unended:
            self._carry_out(name)
        return bool(self._coordinator.unended)

    async def answer(self, request: wire.TransactionRequest | Inquire) -> Reply:
        coordinator = self._coordinator
        reply: Reply = wire.Done()
        async with self._state.synced_afterwards():
            if isinstance(request, Inquire):
                return coordinator.verdict(request.producer, now_ms())
            if isinstance(request, EnlistAlias | EndAlias):
                request = coordinator.unalias(request)
                reply = request.producer
            if isinstance(request, wire.Enlist):
                admit = coordinator.enlist(request, self._owned.catalog, now_ms())
            elif isinstance(request, wire.InitProducer):
                reply = coordinator.init(request, now_ms())
            elif isinstance(request, wire.EndTransaction):
                reply = coordinator.end(request, now_ms())
            else:
                coordinator.abort(request.transactional_id, now_ms())
        if not isinstance(request, wire.Enlist):
            await self._await_markers(request.transactional_id)
        elif admit.parts:
            for part in (await self._peers.call(admit, wire.Produced)).parts:
                if part.error:
                    raise part.error.exception()
        return reply

    async def _await_markers(self, name: str) -> None:
        if task := self._carry_out(name):
            await asyncio.wait([task], timeout=_MARKERS_SECONDS)
            if not task.done():
                cause = self._setbacks.get(name) or "a worker does not answer"
                error = BrokerUnavailableError(
                    f"the transaction of {name!r} is still ending: {cause}"
                )
                error.maybe_written = True
                raise error

    def _carry_out(self, name: str) -> asyncio.Task[None] | None:
        if name not in self._finishing and (markers := self._coordinator.markers(name)):
            self._finishing[name] = spawn(self._finish(name, markers))
        return self._finishing.get(name)

    async def _finish(self, name: str, markers: WriteMarkers) -> None:
        for failures in itertools.count():
            try:
                await self._state.durable()
                await self._write(markers)
                self._coordinator.finish(name, markers.producer, now_ms())
                break
            except TailraceError as error:
                if not error.retriable and name not in self._setbacks:
                    _log.error("the transaction of %r cannot end for now: %s", name, error)
                self._setbacks[name] = error
            await asyncio.sleep(backoff_seconds(failures))
        self._setbacks.pop(name, None)
        del self._finishing[name]

    async def _write(self, markers: WriteMarkers) -> None:
        """Leave in `markers` the partitions that have yet to get theirs."""
        answers = (await self._peers.call(markers, wire.Produced)).parts
        failed = [
            (part, answer.error)
            for part, answer in zip(markers.parts, answers, strict=True)
            if answer.error and answer.error.code != UnknownTopicError.code
        ]
        markers.parts = [part for part, _ in failed]
        if failed:
            raise failed[0][1].exception()
