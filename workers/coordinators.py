"""A worker's coordinators: one for each partition of an internal topic that it owns."""

import asyncio
import logging
import time
from typing import TypeVar

from tailrace import _wire as wire
from tailrace._errors import NotOwnerError, TailraceError
from tailrace._values import TransactionDescription
from workers.api.link import Inquire, Reply
from workers.api.topics import COORDINATORS, GROUPS, TRANSACTIONS, Topic, coordinator_for
from workers.coordination.peers import Peers
from workers.groups.coordinator import GroupCoordinator
from workers.groups.host import GroupHost
from workers.partitions.owned import OwnedPartitions
from workers.transactions.host import TransactionHost
from workers.transactions.participant import Participant

Host = TypeVar("Host", GroupHost, TransactionHost)

_BUSY_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.1, 1.0
_log = logging.getLogger(__name__)


class Coordinators:
    def __init__(self, owned: OwnedPartitions) -> None:
        self.peers = Peers()
        self.participant = Participant(owned, self.peers)
        self._owned = owned
        self._groups: dict[int, GroupHost] = {}
        self._transactions: dict[int, TransactionHost] = {}
        self._failures: dict[tuple[str, int], TailraceError] = {}
        """Of those that could not be loaded."""
        self._deaf_seconds = 0.0

    def _clock(self) -> float:
        """Stands still while no heartbeat could get here, so that a stall evicts nobody."""
        return time.monotonic() - self._deaf_seconds

    async def load(self) -> None:
        """One that fails does not stop the others."""
        for topic in (GROUPS, TRANSACTIONS):
            for number in range(COORDINATORS):
                try:
                    if self._owned.owns(topic.name, number):
                        await self._load(topic, number)
                except TailraceError as error:
                    _log.error("%s", error)
                    self._failures[topic.name, number] = error
        self._owned.on_catalog.append(self._on_catalog)

    async def _load(self, topic: Topic, number: int) -> None:
        if topic is GROUPS:
            await (groups := GroupHost(self._owned, number, self._clock)).load()
            self._groups[number] = groups
        else:
            await (transactions := TransactionHost(self._owned, number, self.peers)).load()
            self._transactions[number] = transactions

    def _on_catalog(self) -> None:
        for host in self._groups.values():
            host.on_catalog()

    async def run(self) -> None:
        """Keep their time, until it is cancelled."""
        try:
            await asyncio.gather(self._tick(), self.participant.run())
        finally:
            for host in self._transactions.values():
                host.close()

    async def _tick(self) -> None:
        hosts: list[GroupHost | TransactionHost]
        hosts = [*self._groups.values(), *self._transactions.values()]
        while True:
            busy = [host.tick() for host in hosts]
            period = _BUSY_TICK_SECONDS if any(busy) else _IDLE_TICK_SECONDS
            slept_at = time.monotonic()
            await asyncio.sleep(period)
            listened = period if self.peers.attached else 0.0
            self._deaf_seconds += max(0.0, time.monotonic() - slept_at - listened)

    async def answer(self, request: wire.CoordinatorRequest | wire.ListRequest | Inquire) -> Reply:
        if isinstance(request, wire.ListRequest):
            return self._list(request)
        place = coordinator_for(request.producer.id if isinstance(request, Inquire) else request)
        if isinstance(request, wire.GroupRequest):
            return await self._host(self._groups, place).answer(request)
        return await self._host(self._transactions, place).answer(request)

    def _host(self, hosts: dict[int, Host], place: tuple[str, int]) -> Host:
        if place[1] not in hosts:
            error = self._failures.get(place) or NotOwnerError("another worker is its coordinator")
            raise error.with_traceback(None)
        return hosts[place[1]]

    def _list(self, request: wire.ListRequest) -> Reply:
        topic = GROUPS if isinstance(request, wire.ListGroups) else TRANSACTIONS
        for (name, _), error in self._failures.items():
            if name == topic.name:
                raise error.with_traceback(None)
        if topic is GROUPS:
            return wire.Groups([name for each in self.of_groups() for name in each.names()])
        return wire.Transactions(self.unended())

    def of_groups(self) -> list[GroupCoordinator]:
        return [host.coordinator for host in self._groups.values()]

    def unended(self) -> list[TransactionDescription]:
        return [each for host in self._transactions.values() for each in host.unended()]
