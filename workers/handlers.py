"""A worker's handler for each type of request. The table in `api/request_table.py` names them.

A handler runs inside the round, in the order of arrival. It either sends its reply through the
context, or returns a coroutine, which then runs as a task and returns the reply.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tailrace._protocol import wire
from tailrace._protocol.errors import (
    LimitExceededError,
    ProtocolError,
    SubscriptionEndedError,
    TailraceError,
)
from tailrace._protocol.records.compression import Inflater
from tailrace.workers import topic_rules
from tailrace.workers.admission import Admission
from tailrace.workers.api import copies, kafka, link
from tailrace.workers.api.cuts import CutStep
from tailrace.workers.api.request_table import REQUESTS, RouteTarget, partition_of
from tailrace.workers.api.settings import BrokerSettings
from tailrace.workers.api.topics import GROUPS, TRANSACTIONS, Catalog, CatalogChange
from tailrace.workers.compaction.cleaner import Cleaner
from tailrace.workers.coordinators import Coordinators
from tailrace.workers.cuts.initiator import CutInitiator
from tailrace.workers.cuts.participant import CutParticipant
from tailrace.workers.fetch import LogSource, PartsReader, Payloads
from tailrace.workers.pacing import Pacer, paced
from tailrace.workers.partitions.base import Partition
from tailrace.workers.partitions.owned import OwnedPartitions
from tailrace.workers.partitions.producer_table import MAX_PRODUCERS
from tailrace.workers.produce import PendingProduce
from tailrace.workers.queues.service import QueueService
from tailrace.workers.requests import Handler, RequestContext, Work
from tailrace.workers.subscription import Subscription
from tailrace.workers.tier.purge import Purges
from tailrace.workers.wal.files import storage_error

if TYPE_CHECKING:
    from tailrace.workers.cluster.service import ClusterService

_COMPACT_WAIT_SECONDS = 1.0


@dataclass
class Handlers:
    settings: BrokerSettings
    owned: OwnedPartitions
    cleaner: Cleaner
    purges: Purges
    coordinators: Coordinators
    queues: QueueService
    cluster: "ClusterService | None"
    announce: Callable[[link.Body], None]
    """Sends a message to every front."""

    def __post_init__(self) -> None:
        self._cut_participant = CutParticipant(self.owned, self.coordinators, self.cleaner.pins)
        self._cut_initiator = CutInitiator(self.owned, self.coordinators.peers)
        self._inflater = Inflater()
        self._admission = Admission(self._inflater)
        read_copy = self.cluster.read_copy if self.cluster else None
        self._source = LogSource(self.owned, self._inflater, read_copy)

    def by_type(self) -> dict[type, Handler]:
        """Return the handler of each message that a front may send, a request or not."""
        handlers: dict[type, Handler] = {k: f.__get__(self) for k, f in _METHODS.items()}
        for kind in link.REPLIES:
            handlers[kind] = lambda reply, c: self.coordinators.peers.settle(c.serial, reply)
        handlers[Catalog] = handlers[CatalogChange] = lambda news, _: self.owned.apply(news)
        handlers[link.Hurry] = lambda _, context: context.requester.hurry(context.serial)
        return handlers

    # Partitions

    def produce(self, request: wire.Produce, context: RequestContext) -> None:
        reply = functools.partial(context.requester.send, context.serial)
        pending = PendingProduce(self.owned, self._admission, request, reply, context.options)
        pending.start(context.payloads)

    def close_producer(self, request: wire.CloseProducer, context: RequestContext) -> None:
        results = [wire.ProducedPart() for _ in request.parts]
        for part, result in zip(request.parts, results, strict=True):
            try:
                self.owned.get(part).close_producer(request.producer_id)
            except TailraceError as error:
                result.error = wire.Error.of(error)
        context.requester.send(context.serial, wire.Produced(results))

    def fetch(self, request: wire.Fetch, context: RequestContext) -> Work:
        reader = PartsReader(request, self._source, context.options.partition_bytes)
        context.on_hurry = reader.hurry
        return reader.fetch(request.max_wait_ms, context.requester.wait_for_room)

    def subscribe(self, request: wire.Subscribe, context: RequestContext) -> Work | None:
        if len({part.tp for part in request.parts if not part.segment}) < len(request.parts):
            error = ProtocolError("a subscription names each partition once, and no segment")
            context.requester.send(context.serial, wire.Error.of(error))
            return None
        subscription = Subscription(request, self._source, context)
        context.on_hurry = subscription.end
        return subscription.serve()

    def add_credit(self, request: wire.AddCredit, context: RequestContext) -> None:
        if add := context.requester.add_credit.get(request.subscription):
            add(context.serial, request.credit_bytes)
        else:
            error = SubscriptionEndedError("the subscription has ended")
            context.requester.send(context.serial, wire.Error.of(error))

    def unsubscribe(self, request: wire.Unsubscribe, context: RequestContext) -> None:
        reply: link.Reply = wire.Error.of(SubscriptionEndedError("the subscription has ended"))
        if request.subscription in context.requester.add_credit:
            context.requester.hurry(request.subscription)
            reply = wire.Done()
        context.requester.send(context.serial, reply)

    def get_offsets(self, request: wire.GetOffsets, _: RequestContext) -> Work:
        async def look_up(partition: Partition, part: wire.OffsetsPart) -> wire.PartOffsets:
            offset = None
            if part.timestamp_ms is not None:
                offset = await partition.offset_at(part.timestamp_ms, self._inflater)
            found = partition.describe()
            if offset is not None:
                found.offset = offset
                found.timestamp_ms = await partition.timestamp_of(offset, self._inflater)
            return found

        return self._each_part(request.parts, look_up)

    async def get_epochs(self, request: kafka.GetEpochs, _: RequestContext) -> kafka.EpochsFound:
        results = []
        async for part in paced(request.parts):
            try:
                partition = self.owned.get(part)
                if part.epoch:
                    results.append(kafka.PartEpoch(*await partition.end_of_epoch(part.epoch)))
                else:
                    results.append(kafka.PartEpoch(partition.epoch_at(part.offset)))
            except TailraceError as error:
                results.append(kafka.PartEpoch(error=wire.Error.of(error)))
        return kafka.EpochsFound(results)

    def delete_records(self, request: wire.DeleteRecords, _: RequestContext) -> Work:
        async def delete(partition: Partition, part: wire.BeforeOffsetPart) -> wire.PartOffsets:
            await partition.delete_records(part.before_offset)
            return partition.describe()

        return self._each_part(request.parts, delete)

    async def compact(self, request: wire.Compact, _: RequestContext) -> wire.Offsets:
        async def demand(partition: Partition, part: wire.BeforeOffsetPart) -> wire.PartOffsets:
            if job := await self.cleaner.demand(partition, part.before_offset):
                jobs.append(job)
            found = partition.describe()
            found.offset = None if job else part.before_offset
            return found

        jobs: list[asyncio.Future[None]] = []
        reply = await self._each_part(request.parts, demand)
        if jobs:  # The client asks again, so this wait only saves it from spinning.
            await asyncio.wait(jobs, timeout=_COMPACT_WAIT_SECONDS)
        return reply

    async def _each_part(
        self, parts: list[Any], act: Callable[[Partition, Any], Awaitable[wire.PartOffsets]]
    ) -> wire.Offsets:
        results, pacer = [], Pacer()
        for part in parts:
            try:
                results.append(await act(self.owned.get(part), part))
            except TailraceError as error:
                results.append(wire.PartOffsets(error=wire.Error.of(error)))
            await pacer.breathe()
        return wire.Offsets(results)

    def change_catalog(self, request: link.CatalogEdit, context: RequestContext) -> Work | None:
        if self.cluster:
            return self.cluster.operations.answer(request, context.options.validate_only)
        reply: link.Reply = wire.Done()
        try:
            change = topic_rules.decide(self.owned.catalog, request, self.settings)
            if change and not context.options.validate_only:
                self.owned.catalog_file.save(self.owned.catalog, change)
                self.owned.apply(change)
                self.announce(change)
        except TailraceError as error:
            reply = wire.Error.of(error)
        except OSError as cause:
            reply = wire.Error.of(storage_error(cause, "write its catalog"))
        context.requester.send(context.serial, reply)
        return None

    def get_usage(self, request: wire.GetInfo, context: RequestContext) -> None:
        context.requester.send(context.serial, link.Usage(self.owned.opener.log_bytes()))

    # Groups and transactions

    def coordinate(self, request: link.Relayable, _: RequestContext) -> Work:
        return self.coordinators.answer(request, partition_of(request))

    def coordinate_here(self, request: link.Relayed, _: RequestContext) -> Work:
        if isinstance(request.request, wire.DeadLetterRequest):
            return self.queues.dead_letters.answer(request.request)
        return self.coordinators.answer_here(request.request, partition_of(request))

    def list_states(self, request: kafka.Listing, _: RequestContext) -> Work:
        """Only the gateway can ask for this, and it hides what its client may not see."""
        return self.coordinators.answer(request, partition_of(request))

    async def get_producers(
        self, request: kafka.GetProducers, _: RequestContext
    ) -> kafka.ProducersFound:
        results, room = [], MAX_PRODUCERS
        async for part in paced(request.parts):
            try:
                producers = self.owned.get(part).producers
                if (room := room - len(producers.known.open)) < 0:
                    raise LimitExceededError("that is too many producers; ask for fewer partitions")
                results.append(kafka.PartProducers(producers.describe()))
            except TailraceError as error:
                results.append(kafka.PartProducers(error=wire.Error.of(error)))
        return kafka.ProducersFound(results)

    def inquire(self, request: link.Inquire, _: RequestContext) -> Work:
        return self.coordinators.answer_here(request, partition_of(request))

    async def list_groups(self, request: wire.ListGroups, _: RequestContext) -> wire.Groups:
        return wire.Groups(await self.coordinators.list_all(request, GROUPS))

    async def list_transactions(
        self, request: wire.ListTransactions, _: RequestContext
    ) -> wire.Transactions:
        return wire.Transactions(await self.coordinators.list_all(request, TRANSACTIONS))

    def participate(self, request: link.Admit | link.WriteMarkers, _: RequestContext) -> Work:
        return self.coordinators.participant.answer(request)

    # Queues

    def take(self, request: wire.Take, context: RequestContext) -> None:
        self.queues.take(request, context.requester, context.serial, context.options.acquiring)

    def settle(self, request: wire.Settle, context: RequestContext) -> None:
        self.queues.settle(request, context.requester, context.serial)

    def count_jobs(self, request: wire.CountJobs, _: RequestContext) -> Work:
        return self.queues.count(request)

    def ask_owners(self, request: kafka.AskOwners, _: RequestContext) -> Work:
        return self.coordinators.peers.call(request.request, wire.Reply)

    def purge_queue(self, request: wire.PurgeQueue, _: RequestContext) -> Work:
        return self.queues.purge(request)

    def use_dead_letters(self, request: wire.DeadLetterRequest, _: RequestContext) -> Work:
        if self.owned.placement.is_here(*(place := partition_of(request))):
            return self.queues.dead_letters.answer(request)
        return self.coordinators.peers.call(link.Relayed(request, *place), wire.DeadLetterCount)

    def reopen_jobs(self, request: link.ReopenJobs, context: RequestContext) -> Work:
        return self.queues.reopen(request, list(map(bytes, context.payloads)))

    # Backups, and the bucket

    def take_or_end_cut(self, request: wire.TakeCut | wire.EndCut, _: RequestContext) -> Work:
        return self._cut_initiator.answer(request)

    def cut_step(self, request: CutStep, _: RequestContext) -> Work:
        return self._cut_participant.answer(request)

    def purge(self, request: wire.Purge, _: RequestContext) -> Work:
        return self.purges.answer(request)

    # The cluster. The front of a single node refuses these requests.

    @property
    def _node(self) -> "ClusterService":
        assert self.cluster
        return self.cluster

    async def get_cluster(self, request: wire.GetCluster, _: RequestContext) -> wire.ClusterInfo:
        return wire.ClusterInfo(await self._node.status.describe())

    def change_node(self, request: wire.ChangeNode, _: RequestContext) -> Work:
        return self._node.operations.answer(request, validate_only=False)

    async def acknowledge_loss(self, request: wire.AcknowledgeLoss, _: RequestContext) -> wire.Done:
        await self._node.status.acknowledge(request.topic)
        return wire.Done()

    async def list_logs(self, request: link.ListLogs, _: RequestContext) -> link.Logs:
        return link.Logs([await self._node.summary()])

    def append_copies(self, request: copies.AppendCopies, context: RequestContext) -> None:
        reply = functools.partial(context.requester.send, context.serial)
        self._node.append(request, context.payloads, reply)

    def use_copy(self, request: copies.CopyRequest, context: RequestContext) -> Work:
        async def answer(payload: bytes) -> tuple[link.Reply, Payloads]:
            found = await self._node.storage_node.answer(request, payload)
            return found.reply, [found.shareable or found.payload]

        return answer(b"".join(context.payloads))


_METHODS = {
    kind: getattr(Handlers, row.handler)
    for kind, row in REQUESTS.items()
    if row.route.target not in (RouteTarget.SESSION, RouteTarget.FRONT)
}
