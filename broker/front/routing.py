"""Sends each request to the workers that its route names, and chooses how to merge the replies."""

import time
from collections.abc import Callable
from typing import Any

import msgspec

from tailrace._protocol import errors, wire
from tailrace._protocol.arguments import topic_name
from tailrace._protocol.errors import TailraceError
from tailrace._protocol.limits import MAX_FETCH_BYTES
from tailrace.broker.front.calls import Call, Payloads
from tailrace.broker.front.links import WorkerLinks
from tailrace.broker.front.metadata_cache import MetadataCache
from tailrace.workers.api.board import Board, front_slot
from tailrace.workers.api.control import ROUTER
from tailrace.workers.api.mergers import GatheringMerger, merger_for
from tailrace.workers.api.request_table import REQUESTS, RouteTarget, partition_of


class Routing(msgspec.Struct):
    board: Board
    metadata: MetadataCache
    links: WorkerLinks

    def to_part_owners(self, call: Call, request: Any, payloads: Payloads) -> None:
        route, check_topic = call.row.route, call.row.permission.check_topic
        is_fetch = route.target is RouteTarget.FETCH
        call.merger = merger_for(route, request.parts)
        by_worker: dict[int, list[int]] = {}
        for index, part in enumerate(request.parts):
            try:
                if call.rights and check_topic:
                    check_topic(call.rights, part.topic)
                by_worker.setdefault(self.metadata.locate(part, route.internal), []).append(index)
            except TailraceError as error:
                call.merger.absorb([index], wire.Error.of(error))
        for worker, indexes in by_worker.items():
            sub, frames = request, payloads
            if len(indexes) < len(request.parts):
                sub = msgspec.structs.replace(request, parts=[request.parts[i] for i in indexes])
                frames = payloads and [payloads[index] for index in indexes]
                if is_fetch:
                    sub.max_bytes = min(sub.max_bytes, MAX_FETCH_BYTES) // len(by_worker)
            self.links.send(call, worker, sub, frames, indexes)

    def to_sole_owner(self, call: Call, request: wire.Subscribe, payloads: Payloads) -> None:
        if call.rights and (check_topic := call.row.permission.check_topic):
            for topic in {part.topic for part in request.parts}:
                check_topic(call.rights, topic)
        worker, *others = {self.metadata.locate(part, internal=False) for part in request.parts}
        if others:
            raise errors.NotOwnerError(
                "the partitions have several owners; subscribe once for each owner in the metadata"
            )
        self.links.send(call, worker, request)

    def to_subscription(
        self, call: Call, request: wire.AddCredit | wire.Unsubscribe, payloads: Payloads
    ) -> None:
        subscribed: Call | None = call.session.subscriptions.get(request.subscription)
        if subscribed is None:
            raise errors.SubscriptionEndedError("the subscription has ended")
        ((request.subscription, worker),) = subscribed.serials.items()
        self.links.send(call, worker, request)

    def to_owner(self, call: Call, request: wire.Request, payloads: Payloads) -> None:
        self.links.send(call, self.metadata.owner(*partition_of(request)), request, payloads)

    def to_worker_0(self, call: Call, request: wire.Request, payloads: Payloads) -> None:
        self.links.send(call, 0, request)

    def to_all_workers(self, call: Call, request: wire.Request, payloads: Payloads) -> None:
        def join(replies: list[Any]) -> Any:
            if failed := [each for each in replies if isinstance(each, wire.Error)]:
                return failed[-1]  # A partial list would look whole.
            found = [item for reply in replies for item in reply.found]
            if rights and shows:
                found = [item for item in found if shows(rights, item)]
            return msgspec.structs.replace(replies[0], found=found)

        rights, shows = call.rights, call.row.permission.shows
        call.merger = GatheringMerger(join)
        for worker in range(len(self.metadata.workers)):
            self.links.send(call, worker, request)

    def to_live_workers(self, call: Call, request: wire.Request, payloads: Payloads) -> None:
        call.merger = GatheringMerger(self.metadata.info)
        for worker in self.links.attached:
            self.links.send(call, worker, request)

    # The handlers of the requests that the front answers

    def get_metadata(self, call: Call, request: wire.GetMetadata, payloads: Payloads) -> None:
        def describe(creations: list[wire.Done | wire.Error]) -> wire.Body:
            # If the topic exists, another client was quicker.
            for reply in reversed(creations):
                if isinstance(reply, wire.Error) and reply.code != "topic_exists":
                    return reply
            return self.metadata.describe(request, rights)

        names, rights, settings = request.topics, call.rights, self.metadata.settings
        call.merger = GatheringMerger(describe)
        missing = set(map(topic_name, names or ())).difference(self.metadata.catalog.topics)
        for name in missing if request.create and settings.auto_create_topics else ():
            if not rights or rights.has(name, "produce", "admin"):
                self.links.send(call, 0, wire.CreateTopic(name, settings.num_partitions))

    def list_queues(self, call: Call, request: wire.ListQueues, payloads: Payloads) -> None:
        topics, rights = self.metadata.catalog.topics, call.rights
        found = [
            wire.QueueInfo(name, group, queue.id, queue.dead_letter, queue.order_by_key)
            for name in (topics if request.topic is None else topics.keys() & {request.topic})
            for group, queue in topics[name].queues.items()
            if not rights or (rights.sees(name) and rights.has(group, "groups"))
        ]
        call.merger.absorb((), wire.Queues(found))

    def get_endpoint(self, call: Call, request: wire.GetEndpoint, payloads: Payloads) -> None:
        if request.worker >= len(self.metadata.workers):
            raise errors.NotOwnerError(f"this node has no worker {request.worker}")
        if (endpoint := self.metadata.endpoints.get(request.worker)) is None:
            raise errors.BrokerUnavailableError(f"worker {request.worker} is restarting")
        session = call.session
        call.merger.absorb((), endpoint.offer(session.key, session.is_node, self.metadata.url))

    def refuse_hello(self, call: Call, request: wire.Hello, payloads: Payloads) -> None:
        raise errors.ProtocolError("a ticket is for a worker, and this is the router")

    def get_reports(self, call: Call, request: wire.Request, payloads: Payloads) -> None:
        read, workers = self.board.read, len(self.metadata.workers)
        fronts = range(ROUTER, ROUTER + 1 + self.metadata.settings.kafka_gateways)
        router, *gateways = (read(front_slot(front, workers)) for front in fronts)
        call.merger.absorb(
            (), wire.Reports(router, list(map(read, range(workers))), gateways, time.monotonic())
        )

    def probe(self, call: Call, request: wire.Request, payloads: Payloads) -> None:
        membership, version = self.metadata.membership, self.metadata.catalog.version
        assert membership
        load = sum(report.unanswered for report in self.links.reports())
        call.merger.absorb((), membership.status(self.links.attached, load, version))


_BY_TARGET = {
    RouteTarget.PARTS: "to_part_owners",
    RouteTarget.FETCH: "to_part_owners",
    RouteTarget.SUBSCRIBE: "to_sole_owner",
    RouteTarget.SUBSCRIPTION: "to_subscription",
    RouteTarget.OWNER: "to_owner",
    RouteTarget.WORKER_0: "to_worker_0",
    RouteTarget.ALL_WORKERS: "to_all_workers",
    RouteTarget.BROKER_INFO: "to_live_workers",
}
ROUTES: dict[type, Callable[[Routing, Call, Any, Payloads], None]] = {
    kind: getattr(Routing, _BY_TARGET.get(row.route.target, row.handler))
    for kind, row in REQUESTS.items()
    if row.route.target is not RouteTarget.SESSION
}
"""The method that starts a call, by the type of its request."""
