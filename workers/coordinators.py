"""A worker's coordinators: one for each partition of an internal topic that it owns."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast, get_args

from msgspec.msgpack import encode

from tailrace._protocol import wire
from tailrace._protocol.errors import BrokerUnavailableError, TailraceError
from tailrace._protocol.values import TransactionDescription
from tailrace.workers.api import kafka
from tailrace.workers.api.link import Relayable, Relayed, Reply
from tailrace.workers.api.request_table import REQUESTS
from tailrace.workers.api.topics import COORDINATORS, GROUPS, INTERNAL, TRANSACTIONS, Topic
from tailrace.workers.coordination.peers import Peers
from tailrace.workers.groups.coordinator import GROUP_REQUESTS, GroupCoordinator
from tailrace.workers.groups.host import GroupHost
from tailrace.workers.pacing import paced
from tailrace.workers.partitions.base import Partition
from tailrace.workers.partitions.owned import OwnedPartitions
from tailrace.workers.tasks import spawn
from tailrace.workers.transactions.host import TransactionHost
from tailrace.workers.transactions.participant import Participant

Host = TypeVar("Host", GroupHost, TransactionHost)

PAGE_ROWS = 128
_BUSY_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.1, 1.0
_log = logging.getLogger(__name__)

_COORDINATED = {kind for kind, row in REQUESTS.items() if row.handler == "coordinate"}
if _missing := _COORDINATED - GROUP_REQUESTS - TransactionHost.HANDLERS.keys():
    raise TypeError(f"no coordinator or kind of group has {_missing} in its HANDLERS")
if _missing := _COORDINATED - set(get_args(Relayable)):
    raise TypeError(f"{_missing} is missing from its module's union of coordinator requests")


async def _pages(names: list[str], describe: Callable[[list[str]], object]) -> kafka.Pages:
    """Describe the names between the worker's rounds. `describe` skips those that have gone."""
    starts = paced(range(0, len(names), PAGE_ROWS))
    return kafka.Pages([encode(describe(names[at : at + PAGE_ROWS])) async for at in starts])


class Coordinators:
    def __init__(self, owned: OwnedPartitions, peers: Peers) -> None:
        self.peers = peers
        self.participant = Participant(owned, self.peers)
        self._owned = owned
        self._groups: dict[int, GroupHost] = {}
        self._transactions: dict[int, TransactionHost] = {}
        self._failures: dict[tuple[str, int], TailraceError] = {}
        """The error of each coordinator that could not be loaded."""
        self._loading: dict[tuple[str, int], asyncio.Task[None]] = {}
        self._unreachable_seconds = 0.0
        self.on_tick: Callable[[], bool] = lambda: False
        """Runs other timers by `clock`, and returns whether they need frequent ticks."""

    def clock(self) -> float:
        """Return a time that stops while no heartbeat can arrive, so that a stall evicts nobody."""
        return time.monotonic() - self._unreachable_seconds

    async def load(self) -> None:
        """Load each coordinator that can be loaded. In a cluster, they later follow leadership."""
        self._owned.on_catalog.append(self._on_catalog)
        self._owned.on_leader_change.append(self._on_leader_change)
        for topic in (GROUPS, TRANSACTIONS):
            for number in range(COORDINATORS):
                place = topic.name, number
                if self._owned.owns(*place) and self._owned.placement.is_here(*place):
                    await self._load(topic, number)

    async def _load(self, topic: Topic, number: int) -> None:
        try:
            if topic is GROUPS:
                await (groups := GroupHost(self._owned, number, self.clock)).load()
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

    def _on_leader_change(self, partition: Partition) -> None:
        async def load_until_it_works() -> None:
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
            self._loading[place] = spawn(load_until_it_works())

    def _on_catalog(self) -> None:
        for host in self._groups.values():
            host.on_catalog()

    async def run(self) -> None:
        """Run the coordinators' timers until cancelled."""
        try:
            await asyncio.gather(self._tick(), self.participant.run())
        finally:
            for host in self._transactions.values():
                host.close()

    async def _tick(self) -> None:
        while True:
            busy = [host.tick() for host in self._groups.values()]
            busy += [host.tick() for host in self._transactions.values()]
            busy.append(self.on_tick())
            period = _BUSY_TICK_SECONDS if any(busy) else _IDLE_TICK_SECONDS
            slept_at = time.monotonic()
            await asyncio.sleep(period)
            listened = period if self.peers.attached else 0.0
            self._unreachable_seconds += max(0.0, time.monotonic() - slept_at - listened)

    async def answer(self, request: Relayable, place: tuple[str, int]) -> Reply:
        """Ask the coordinator of that partition of an internal topic, on whichever node it is."""
        if self._owned.placement.is_here(*place):
            return await self.answer_here(request, place)
        return cast(Reply, await self.peers.call(Relayed(request, *place), wire.Body))

    async def answer_here(self, request: Any, place: tuple[str, int]) -> Reply:
        if place[0] == GROUPS.name:
            groups = self._host(self._groups, place)
            if isinstance(request, wire.ListGroups):
                return wire.Groups(list(groups.coordinator.names()))
            if isinstance(request, kafka.GetGroupSummaries):
                return await _pages(list(groups.coordinator.names()), groups.coordinator.summaries)
            return await groups.answer(request)
        transactions = self._host(self._transactions, place)
        if isinstance(request, wire.ListTransactions):
            return wire.Transactions(transactions.coordinator.describe())
        if isinstance(request, kafka.GetTransactionalIds):
            core = transactions.coordinator
            if request.name is None:
                return await _pages(core.names(), core.describe_ids)
            return kafka.TransactionalIds(core.describe_ids([request.name], with_partitions=True))
        return await transactions.answer(request)

    async def list_all(self, request: wire.ListRequest, topic: Topic) -> list[Any]:
        """Join the lists of the topic's coordinators that fall to this worker."""
        found: list[Any] = []
        for number in range(COORDINATORS):
            if self._owned.owns(topic.name, number):
                reply = await self.answer(request, (topic.name, number))
                assert isinstance(reply, wire.Groups | wire.Transactions)
                found += reply.found
        return found

    def _host(self, hosts: dict[int, Host], place: tuple[str, int]) -> Host:
        if place[1] not in hosts:
            if place not in self._failures:
                self._owned.get(wire.Part(*place, INTERNAL[place[0]].id))
                raise BrokerUnavailableError("its coordinator is loading")
            raise self._failures[place].with_traceback(None)
        return hosts[place[1]]

    def transaction_host(self, number: int) -> TransactionHost:
        return self._host(self._transactions, (TRANSACTIONS.name, number))

    def group_coordinators(self) -> list[GroupCoordinator]:
        return [host.coordinator for host in self._groups.values()]

    def unended(self) -> list[TransactionDescription]:
        hosts = self._transactions.values()
        return [each for host in hosts for each in host.coordinator.describe()]
