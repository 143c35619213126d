"""Runs one group coordinator on a worker's loop: loads it, syncs for it, and parks heartbeats."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from tailrace import _wire as wire
from tailrace._errors import TailraceError
from workers.api.topics import GROUPS
from workers.coordination.state_log import StateLog
from workers.groups.coordinator import GroupCoordinator
from workers.groups.entries import Key, Value
from workers.partitions.owned import OwnedPartitions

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
        return bool(self.coordinator.groups)

    def _wake(self, group: str) -> None:
        if change := self._changes.pop(group, None):
            change.set()

    async def answer(self, request: wire.GroupRequest) -> wire.Reply:
        async with self._state.synced_afterwards():
            reply = self.coordinator.answer(request, self._clock())
            if isinstance(request, wire.Heartbeat) and isinstance(reply, wire.Assignment):
                return await self._park(request, reply)
            return reply

    async def _park(self, request: wire.Heartbeat, known: wire.Assignment) -> wire.Assignment:
        """Hold a heartbeat until there is news for its member, who then hears of it at once."""
        reply = known
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(request.max_wait_ms / 1000):
                while reply.parts is None and reply.settled == known.settled:
                    await self._changes.setdefault(request.group, asyncio.Event()).wait()
                    reply = self.coordinator.assignment(request.group, request.member)
        return reply
