"""One connection's way to the broker, for the coroutines that answer its calls."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from broker.front.account import Account
from broker.front.rights import Right
from broker.front.station import Station
from tailrace import _wire as wire
from tailrace._errors import NotAuthorizedError, TailraceError, UnknownPartitionError
from workers.api import link
from workers.api.setting_kinds import WILDCARDS, split_address
from workers.api.settings import BrokerSettings
from workers.api.topics import Topic

Reply = TypeVar("Reply", bound=wire.Body)
Answer = tuple[wire.Body, Sequence[memoryview]]


class Node(NamedTuple):
    node_id: int
    host: str
    port: int
    rack: str | None


def deliver(
    account: Account, request_id: int, reply: wire.Body, payloads: Sequence[memoryview]
) -> None:
    assert isinstance(account, Caller)
    account.waiting.pop(request_id).set_result((reply, payloads))


class Caller(Account):
    """`on_submit` has the gateway look at its rings."""

    def __init__(
        self,
        station: Station,
        settings: BrokerSettings,
        on_submit: Callable[[], None],
        hosts: tuple[str, str],
    ) -> None:
        super().__init__(b"")
        self.station = station
        self.settings = settings
        self.host, self._called_host = hosts
        self.directory = station.front.directory
        self.waiting: dict[int, asyncio.Future[Answer]] = {}
        self.failed: dict[tuple[str, int], tuple[int, int, int]] = {}
        """By partition: the producer id, epoch and sequence of the batch that is to come again."""
        self._on_submit = on_submit
        self._ids = itertools.count(1)

    def submit(
        self, request: link.Request, payloads: Sequence[memoryview] = ()
    ) -> "asyncio.Future[Answer]":
        """It is on its way when this returns."""
        request_id = next(self._ids)
        answer = self.waiting[request_id] = asyncio.get_running_loop().create_future()
        try:
            link.check(request)
        except TailraceError as error:
            deliver(self, request_id, wire.Error.of(error), ())
        else:
            self.station.front.submit(self, request_id, request, list(payloads))
            self._on_submit()
        return answer

    async def ask(self, request: link.Request, kind: type[Reply]) -> Reply:
        reply = await self._reply_to(request)
        if isinstance(reply, wire.Error):
            raise reply.exception()
        assert isinstance(reply, kind)
        return reply

    async def attempt(self, request: link.Request) -> TailraceError | None:
        reply = await self._reply_to(request)
        return reply.exception() if isinstance(reply, wire.Error) else None

    async def _reply_to(self, request: link.Request) -> wire.Body:
        if (answer := self.submit(request)).done():
            await asyncio.sleep(0)  # One call may make thousands of these.
        return (await answer)[0]

    def lacks(self, name: str, *rights: Right) -> bool:
        """For choosing among Kafka's errors. The front checks each request for itself."""
        own = self.station.front.rights_of(self)
        return bool(own and not own.has(name, *rights))

    def pin(self, topic: str, partition: int, *rights: Right) -> wire.Slot:
        """For a call whose partitions fail one by one, where our request would as a whole."""
        if self.lacks(topic, *rights):
            raise NotAuthorizedError(f"the allow-list does not give that right on topic {topic!r}")
        if partition < 0:
            raise UnknownPartitionError(f"there is no partition {partition}")
        return topic, partition, self.directory.catalog.pin(wire.Part(topic, partition)).id

    # Where things are

    @property
    def this_node(self) -> Node:
        settings = self.settings
        host, port = split_address(settings.kafka_advertise or settings.kafka_listen or "")
        node_id = settings.node_id if settings.cluster_etcd else None
        host = self._called_host if host in WILDCARDS else host
        return Node(node_id or 0, host, port, settings.rack)

    def nodes(self) -> dict[int, Node]:
        """The live ones that have a gateway."""
        standing = self.directory.standing
        others = {
            node.id: Node(node.id, *split_address(node.kafka), node.rack or None)
            for node in (standing.live() if standing else ())
            if node.kafka
        }
        return others | {self.this_node.node_id: self.this_node}

    def coordinator(self, log: Topic, number: int) -> Node:
        """This node passes requests on, so it stands in for one without a gateway."""
        return self.nodes().get(self.directory.owners(log)[number][0], self.this_node)
