"""Runs one group coordinator on a worker's loop: loads it, syncs for it, and parks heartbeats."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import TypeVar

from tailrace import _wire as wire
from tailrace._errors import TailraceError
from workers.api import kafka
from workers.api.topics import GROUPS
from workers.coordination.state_log import StateLog
from workers.groups.coordinator import GroupCoordinator
from workers.groups.entries import Key, Value
from workers.partitions.owned import OwnedPartitions

Answer = TypeVar("Answer")

_RECHECK_SECONDS = 1.0
_log = logging.getLogger(__name__)


class GroupHost:
    def __init__(self, owned: OwnedPartitions, number: int, clock: Callable[[], float]) -> None:
        self._owned = owned
        self._clock = clock
        self._state: StateLog[Key, Value] = StateLog(owned, GROUPS, number, Key, Value)
        self.coordinator = GroupCoordinator(self._state, owned.catalog, self._wake)
        self._changes: dict[str, asyncio.Event] = {}
        """What the parked heartbeats of each group wait for."""
        self._failing = False

    async def load(self) -> None:
        partition = self._state.partition
        while True:  # In a cluster, a marker may come while it reads from other nodes.
            if partition.released_offset < partition.written_offset:
                await self._state.durable()
            end_offset = partition.written_offset
            entries = [entry async for entry in self._state.load()]
            if end_offset == partition.written_offset == partition.released_offset:
                break
        for entry in entries:
            self.coordinator.apply(*entry, self._clock())
        partition.on_marker = self.coordinator.offsets.end_transaction

    def on_catalog(self) -> None:
        self.coordinator.set_catalog(self._owned.catalog)
        self.tick()

    def tick(self) -> bool:
        """Return whether there are members, whose time is to be kept closely."""
        try:
            self.coordinator.tick(self._clock())
            self._failing = False
        except TailraceError as error:
            if not self._failing:
                _log.error("groups cannot change for now: %s", error)
            self._failing = True
        return bool(self.coordinator.groups or self.coordinator.classic)

    def _wake(self, group: str) -> None:
        if change := self._changes.pop(group, None):
            change.set()

    async def answer(self, request: kafka.GroupRequest) -> wire.Reply | kafka.Reply:
        async with self._state.synced_afterwards():
            if isinstance(request, kafka.Membership):
                return await self._answer_classic(request)
            reply = self.coordinator.answer(request, self._clock())
            if isinstance(request, wire.Heartbeat) and isinstance(reply, wire.Assignment):
                return await self._park(request, reply)
            return reply

    async def _answer_classic(self, request: kafka.Membership) -> wire.Done | kafka.Reply:
        name, classic = request.group, self.coordinator.classic
        if not isinstance(request, kafka.Join):
            return await self._until(name, lambda: classic.answer(request, self._clock()))
        outcome = self.coordinator.join(request, self._clock())
        if isinstance(outcome, kafka.Joined):
            return outcome
        return await self._until(name, lambda: classic.joined(name, outcome, self._clock()))

    async def _until(self, group: str, ask: Callable[[], Answer | None]) -> Answer:
        """The group's own time-outs bound this, for as long as it is coordinated here."""
        while (answer := ask()) is None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_RECHECK_SECONDS):
                    await self._changes.setdefault(group, asyncio.Event()).wait()
            self._state.partition.check_writable()
        return answer

    async def _park(self, request: wire.Heartbeat, known: wire.Assignment) -> wire.Assignment:
        """Hold a heartbeat until there is news for its member, who then hears of it at once."""
        reply = known
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(request.max_wait_ms / 1000):
                while reply.parts is None and reply.settled == known.settled:
                    await self._changes.setdefault(request.group, asyncio.Event()).wait()
                    reply = self.coordinator.assignment(request.group, request.member)
        return reply
