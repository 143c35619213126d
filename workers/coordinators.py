"""A worker's coordinators: one for each partition of an internal topic that it owns."""

import asyncio
import logging
import time
from typing import Any, TypeVar, cast

from tailrace import _wire as wire
from tailrace._errors import BrokerUnavailableError, TailraceError
from tailrace._values import TransactionDescription
from workers.api import kafka
from workers.api.link import Inquire, Relayed, Reply
from workers.api.topics import COORDINATORS, GROUPS, INTERNAL, TRANSACTIONS, Topic, coordinator_for
from workers.coordination.peers import Peers
from workers.groups.coordinator import GroupCoordinator
from workers.groups.host import GroupHost
from workers.partitions.base import Partition
from workers.partitions.owned import OwnedPartitions
from workers.tasks import spawn
from workers.transactions.host import TransactionHost
from workers.transactions.participant import Participant

Host = TypeVar("Host", GroupHost, TransactionHost)

_BUSY_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.1, 1.0
_log = logging.getLogger(__name__)


class Coordinators:
    def __init__(self, owned: OwnedPartitions, peers: Peers) -> None:
        self.peers = peers
        self.participant = Participant(owned, self.peers)
        self._owned = owned
        self._groups: dict[int, GroupHost] = {}
        self._transactions: dict[int, TransactionHost] = {}
        self._failures: dict[tuple[str, int], TailraceError] = {}
        """Of those that could not be loaded."""
        self._loading: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._deaf_seconds = 0.0

    def _clock(self) -> float:
        """Stands still while no heartbeat could get here, so that a stall evicts nobody."""
        return time.monotonic() - self._deaf_seconds

    async def load(self) -> None:
        """One that fails does not stop the others. In a cluster they come and go later."""
        self._owned.on_catalog.append(self._on_catalog)
        self._owned.on_change_hands.append(self._on_change_hands)
        for topic in (GROUPS, TRANSACTIONS):
            for number in range(COORDINATORS):
                if self._owned.owns(topic.name, number) and self._owned.is_here(topic.name, number):
                    await self._load(topic, number)

    async def _load(self, topic: Topic, number: int) -> None:
        try:
            if topic is GROUPS:
                await (groups := GroupHost(self._owned, number, self._clock)).load()
                self._groups[number] = groups
                groups.on_catalog()
            else:
                await (transactions := TransactionHost(self._owned, number, self.peers)).load()
                self._transactions[number] = transactions
            self._failures.pop((topic.name, number), None)
        except TailraceError as error:
            if (topic.name, number) not in self._failures:
                _log.error("%s", error)
            self._failures[topic.name, number] = error

    def _on_change_hands(self, partition: Partition) -> None:
        async def load_in_the_end() -> None:
            await self._load(topic, number)
            while place in self._failures:
                await asyncio.sleep(_IDLE_TICK_SECONDS)
                await self._load(topic, number)

        topic, number = partition.topic, partition.number
        if topic.name not in INTERNAL:
            return
        if loading := self._loading.pop(place := (topic.name, number), None):
            loading.cancel()
        self._failures.pop(place, None)
        if topic is GROUPS:
            self._groups.pop(number, None)
        elif host := self._transactions.pop(number, None):
            host.close()
        if not partition.deleted:
            self._loading[place] = spawn(load_in_the_end())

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
        while True:
            hosts = [*self._groups.values(), *self._transactions.values()]
            busy = [host.tick() for host in hosts]
            period = _BUSY_TICK_SECONDS if any(busy) else _IDLE_TICK_SECONDS
            slept_at = time.monotonic()
            await asyncio.sleep(period)
            listened = period if self.peers.attached else 0.0
            self._deaf_seconds += max(0.0, time.monotonic() - slept_at - listened)

    async def answer(
        self, request: kafka.CoordinatorRequest | wire.ListRequest | Inquire | Relayed
    ) -> Reply:
        if isinstance(request, Relayed):
            return await self._answer_here(request.request, (request.topic, request.partition))
        if isinstance(request, Inquire):
            return await self._answer_here(request, coordinator_for(request.producer.id))
        if not isinstance(request, wire.ListRequest):
            return await self._answer(request, coordinator_for(request))
        name = (GROUPS if isinstance(request, wire.ListGroups) else TRANSACTIONS).name
        found: list[Any] = []
        for number in range(COORDINATORS):
            if self._owned.owns(name, number):
                reply = await self._answer(request, (name, number))
                assert isinstance(reply, wire.Groups | wire.Transactions)
                found += reply.found
        return wire.Groups(found) if name == GROUPS.name else wire.Transactions(found)

    async def _answer(
        self, request: kafka.CoordinatorRequest | wire.ListRequest, place: tuple[str, int]
    ) -> Reply:
        if self._owned.is_here(*place):
            return await self._answer_here(request, place)
        return cast(Reply, await self.peers.call(Relayed(request, *place), wire.Body))

    async def _answer_here(
        self, request: kafka.CoordinatorRequest | wire.ListRequest | Inquire, place: tuple[str, int]
    ) -> Reply:
        if isinstance(request, wire.ListGroups):
            return wire.Groups(list(self._host(self._groups, place).coordinator.names()))
        if isinstance(request, wire.ListTransactions):
            return wire.Transactions(self._host(self._transactions, place).unended())
        if isinstance(request, kafka.GroupRequest):
            return await self._host(self._groups, place).answer(request)
        return await self._host(self._transactions, place).answer(request)

    def _host(self, hosts: dict[int, Host], place: tuple[str, int]) -> Host:
        if place[1] not in hosts:
            if place not in self._failures:
                self._owned.get(wire.Part(*place, INTERNAL[place[0]].id))
            error = self._failures.get(place) or BrokerUnavailableError(
                "its coordinator is loading"
            )
            raise error.with_traceback(None)
        return hosts[place[1]]

    def of_groups(self) -> list[GroupCoordinator]:
        return [host.coordinator for host in self._groups.values()]

    def unended(self) -> list[TransactionDescription]:
        return [each for host in self._transactions.values() for each in host.unended()]
