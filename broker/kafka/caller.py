"""One connection's session with the front. The handlers of Kafka's calls send requests by it."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar
from uuid import UUID

from msgspec.msgpack import Decoder

from tailrace._protocol import wire
from tailrace._protocol.errors import (
    NotAuthorizedError,
    TailraceError,
    UnknownPartitionError,
    UnknownTopicError,
)
from tailrace.broker.front.process import FrontProcess
from tailrace.broker.kafka.codec import Fields
from tailrace.broker.kafka.fetch_sessions import FetchSessions
from tailrace.broker.kafka.topic_ids import TopicFinder, uuid_of
from tailrace.workers.api import link
from tailrace.workers.api.client_session import ClientSession
from tailrace.workers.api.kafka import Pages
from tailrace.workers.api.reports import ClientPath, ClientReport
from tailrace.workers.api.rights import Right
from tailrace.workers.api.setting_kinds import WILDCARDS, split_address
from tailrace.workers.api.topics import Topic

Reply = TypeVar("Reply", bound=wire.Body)
Part = TypeVar("Part")
Answer = tuple[wire.Body, Sequence[memoryview]]

_START_SECONDS, _START_STEP_SECONDS = 60.0, 0.02
_SLICE_SECONDS = 0.0002
_FINDER = TopicFinder()


def parts_of(answer: Answer, part_type: Callable[..., Part], count: int) -> list[Part]:
    """Return the parts of a reply. If the whole request failed, each part has that error."""
    reply: Any = answer[0]
    return [part_type(error=reply)] * count if isinstance(reply, wire.Error) else reply.parts


class Closable(Protocol):
    def close(self) -> object: ...


class AdvertisedNode(NamedTuple):
    node_id: int
    host: str
    port: int
    rack: str | None


class Caller(ClientSession):
    """`on_submit` tells the gateway of a new request. `hosts` are the remote and the local host."""

    def __init__(
        self,
        process: FrontProcess,
        fetch_sessions: FetchSessions,
        on_submit: Callable[[], None],
        hosts: tuple[str, str],
    ) -> None:
        super().__init__(process.front.clients)
        self.process = process
        self.fetch_sessions = fetch_sessions
        self.host, self._called_host = hosts
        self.metadata = process.front.metadata
        self.settings = self.metadata.settings
        self.waiting: dict[int, asyncio.Future[Answer]] = {}
        self.failed: dict[tuple[str, int], tuple[int, int, int]] = {}
        """The producer id, epoch and sequence of each partition's batch that has to be resent."""
        self.calls, self.client_id = 0, ""
        """How many of Kafka's calls it has made, and what it called itself in the last."""
        self.share_session: Closable | None = None
        """It is closed after the connection's last request."""
        self._on_submit = on_submit
        self._ids = itertools.count(1)
        self._on_push: dict[int, Callable[[wire.Pushed], None]] = {}

    def deliver(self, request_id: int, reply: wire.Body, payloads: Sequence[memoryview]) -> bool:
        if isinstance(reply, wire.Pushed):
            self._on_push[request_id](reply)
        else:
            self._on_push.pop(request_id, None)
            self.waiting.pop(request_id).set_result((reply, payloads))
        return True

    def report(self, path: ClientPath) -> ClientReport:
        report = super().report(path)
        report.requests, report.client_id = self.calls, self.client_id
        return report

    def submit(
        self, request: link.Request, payloads: Sequence[memoryview] = ()
    ) -> "asyncio.Future[Answer]":
        """Send the request now, and return the future of its reply."""
        return self.start(request, payloads)[1]

    def start(
        self,
        request: link.Request,
        payloads: Sequence[memoryview] = (),
        on_push: Callable[[wire.Pushed], None] | None = None,
    ) -> "tuple[int, asyncio.Future[Answer]]":
        """Like `submit`, but also return the request's id. A subscription needs `on_push`."""
        request_id = next(self._ids)
        if on_push:
            self._on_push[request_id] = on_push
        answer = self.waiting[request_id] = asyncio.get_running_loop().create_future()
        try:
            link.check(request)
        except TailraceError as error:
            self.deliver(request_id, wire.Error.of(error), ())
        else:
            self.process.front.submit(self, request_id, request, list(payloads))
            self._on_submit()
        return request_id, answer

    def cut_short(self, request_id: int) -> None:
        """End a parked fetch or a subscription, unless it has ended."""
        for call, pending_id in self.pending.items():
            if pending_id == request_id:
                self.process.front.cut_short(call)
                self._on_submit()

    async def ask(self, request: link.Request, kind: type[Reply]) -> Reply:
        """Return the reply, or raise its error."""
        if (answer := self.submit(request)).done():
            await asyncio.sleep(0)  # One call may make thousands of requests that never wait.
        reply, _ = await answer
        if isinstance(reply, wire.Error):
            raise reply.exception()
        assert isinstance(reply, kind)
        return reply

    async def pages(self, request: link.Request, row: type[Part]) -> AsyncIterator[list[Part]]:
        """Yield a long list a page at a time. Other connections are served between the pages."""
        pages, decode = (await self.ask(request, Pages)).pages, Decoder(list[row]).decode  # type: ignore[valid-type]
        resumed_at = time.monotonic()
        for page in pages:
            yield decode(page)
            if time.monotonic() - resumed_at > _SLICE_SECONDS:
                await asyncio.sleep(0)
                resumed_at = time.monotonic()

    async def attempt(self, request: link.Request) -> TailraceError | None:
        try:
            await self.ask(request, wire.Body)
        except TailraceError as error:
            return error
        return None

    def lacks(self, name: str, *rights: Right) -> bool:
        """This only serves to choose among Kafka's errors. The front still checks each request."""
        own = self.current_rights()
        return bool(own and not own.has(name, *rights))

    def require(self, name: str, *rights: Right) -> None:
        if own := self.current_rights():
            own.require(name, *rights)

    def sees(self, topic: str) -> bool:
        own = self.current_rights()
        return not own or own.sees(topic)

    @property
    def is_upgrading(self) -> bool:
        """Whether a coordinator may be on a node of the first release."""
        return bool(self.metadata.membership and self.metadata.membership.upgrading)

    def may_monitor(self) -> bool:
        own = self.current_rights()
        return not own or own.grant.monitor

    async def await_start(self) -> None:
        """Wait a while for the catalog, if the broker is still starting."""
        deadline = time.monotonic() + _START_SECONDS
        while self.metadata.catalog.version < 0 and time.monotonic() < deadline:
            await asyncio.sleep(_START_STEP_SECONDS)

    def name_topics(self, topics: Iterable[Fields], field: str = "name") -> None:
        _FINDER.name_all(self.metadata.catalog, topics, field)

    def topic_with(self, uuid: UUID | None) -> Topic | None:
        return _FINDER.find(self.metadata.catalog, uuid)

    def topic_with_id(self, topic_id: int) -> Topic:
        """Return a topic that the client may consume."""
        if (topic := self.topic_with(uuid_of(topic_id))) is None:
            raise UnknownTopicError("no topic has that id")
        if self.lacks(topic.name, "consume"):
            raise NotAuthorizedError("the allow-list does not give 'consume' on that topic")
        return topic

    def pin(self, topic: str, partition: int, *rights: Right) -> wire.TopicPartition:
        """Check a partition alone, since Kafka's call fails by partition and ours as a whole."""
        if self.lacks(topic, *rights):
            raise NotAuthorizedError(f"the allow-list does not give that right on topic {topic!r}")
        if partition < 0:
            raise UnknownPartitionError(f"there is no partition {partition}")
        return topic, partition, self.metadata.catalog.pin(wire.Part(topic, partition)).id

    # Where things are

    @property
    def this_node(self) -> AdvertisedNode:
        settings = self.settings
        host, port = split_address(settings.kafka_advertise or settings.kafka_listen or "")
        node_id = settings.node_id if settings.cluster_etcd else None
        host = self._called_host if host in WILDCARDS else host
        return AdvertisedNode(node_id or 0, host, port, settings.rack)

    def nodes(self) -> dict[int, AdvertisedNode]:
        """Return the live nodes that have a gateway."""
        membership = self.metadata.membership
        others = {
            node.id: AdvertisedNode(node.id, *split_address(node.kafka), node.rack or None)
            for node in (membership.live() if membership else ())
            if node.kafka
        }
        return others | {self.this_node.node_id: self.this_node}

    def own_coordinators(self, log: Topic) -> list[int]:
        """Return the partitions of an internal topic whose clients are sent to this node."""
        return [n for n in range(log.partitions) if self.coordinator(log, n) == self.this_node]

    def coordinator(self, log: Topic, number: int) -> AdvertisedNode:
        """If the coordinator's node has no gateway, return this node, which relays requests."""
        return self.nodes().get(self.metadata.owners(log)[number][0], self.this_node)
