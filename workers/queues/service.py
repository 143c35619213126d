"""A worker's queues. They follow the catalog and, in a cluster, the leadership of partitions."""

import asyncio
import contextlib
import functools
import itertools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import msgspec

from tailrace._protocol import wire
from tailrace._protocol.errors import (
    BrokerUnavailableError,
    NotOwnerError,
    TailraceError,
    UnknownQueueError,
)
from tailrace._protocol.retries import backoff_seconds
from tailrace.workers import queue_rules
from tailrace.workers.api import link
from tailrace.workers.api.kafka import Acquiring
from tailrace.workers.api.reports import QueueReport
from tailrace.workers.api.topics import Topic, is_queue_log, placed_as
from tailrace.workers.compaction.cleaner import Cleaner
from tailrace.workers.coordinators import Coordinators
from tailrace.workers.pacing import paced
from tailrace.workers.partitions.base import Partition
from tailrace.workers.partitions.owned import OwnedPartitions
from tailrace.workers.queues.chunks import ChunkCache
from tailrace.workers.queues.dead_letters import DeadLetters
from tailrace.workers.queues.dispatcher import JobDispatcher
from tailrace.workers.queues.partition import QueueContext, QueuePartition
from tailrace.workers.queues.queue_log import QueueLog
from tailrace.workers.queues.settlement import PendingSettle
from tailrace.workers.queues.taker import Taker
from tailrace.workers.requests import Requester
from tailrace.workers.tasks import spawn

_LOOK_SECONDS = 1.0
_LOOKS_PER_UPKEEP = 5
"""A queue log is compacted this often, since a restart has to read all that is not."""
_COUNTING_SECONDS = 2.0
_decode_letters = msgspec.msgpack.Decoder(list[tuple[wire.Natural, wire.Natural, bytes]]).decode
_log = logging.getLogger(__name__)


class _TopicQueues:
    def __init__(self, topic_id: int) -> None:
        self.topic_id = topic_id
        self.dispatchers: dict[int, JobDispatcher] = {}
        """By queue id."""
        self.logs: dict[int, QueueLog] = {}
        self.opening: dict[int, asyncio.Task[None]] = {}

    def close(self, number: int) -> None:
        if log := self.logs.pop(number, None):
            log.close()
        if task := self.opening.pop(number, None):
            task.cancel()
        for dispatcher in self.dispatchers.values():
            dispatcher.opening.pop(number, None)


class QueueService:
    def __init__(
        self, owned: OwnedPartitions, coordinators: Coordinators, cleaner: Cleaner
    ) -> None:
        self.dead_letters = DeadLetters(owned, coordinators.peers)
        self.reports: list[QueueReport] = []
        self._owned = owned
        self._coordinators = coordinators
        self._cleaner = cleaner
        self._context = QueueContext(coordinators.clock, ChunkCache(), self.dead_letters, set())
        self._topics: dict[str, _TopicQueues] = {}
        self._aligning: dict[str, asyncio.Task[None]] = {}

    def start(self) -> None:
        """Call this once the worker's partitions are recovered, before its first request."""
        self._owned.on_catalog.append(self._on_catalog)
        self._owned.on_leader_change.append(self._on_leader_change)
        self._coordinators.on_tick = self._tick
        for name, topic in self._owned.catalog.topics.items():
            if topic.queues or is_queue_log(name):
                self._follow(placed_as(name))

    async def run(self) -> None:
        try:
            for looks in itertools.count(1):
                await asyncio.sleep(_LOOK_SECONDS)
                if looks % _LOOKS_PER_UPKEEP == 0:
                    await self._keep_up()
                self.reports = [each async for each in self._report()]
        finally:
            self._stop()

    def _stop(self) -> None:
        self._owned.on_catalog.remove(self._on_catalog)
        self._owned.on_leader_change.remove(self._on_leader_change)
        for partition in list(self._context.lively):
            with contextlib.suppress(TailraceError):
                partition.flush()
        for task in self._aligning.values():
            task.cancel()
        for name in list(self._topics):
            self._drop(name, BrokerUnavailableError("the broker is stopping"))

    def _tick(self) -> bool:
        for partition in list(self._context.lively):
            partition.tick()
        return bool(self._topics)

    # Following the catalog

    def _on_catalog(self) -> None:
        for name in {placed_as(change.name) for change in self._owned.topic_changes}:
            self._follow(name)

    def _on_leader_change(self, partition: Partition) -> None:
        topic = self._owned.catalog.topics.get(name := placed_as(partition.topic.name))
        if topic and (queues := self._topics.get(name)):
            self._follow_partition(topic, queues, partition.number)

    def _drop(self, name: str, error: TailraceError) -> None:
        queues = self._topics.pop(name)
        for queue_id, dispatcher in queues.dispatchers.items():
            dispatcher.fail_all(error)
            self.dead_letters.forget(queue_id)
        for number in [*queues.logs, *queues.opening]:
            queues.close(number)

    def _follow(self, name: str) -> None:
        catalog, deleted = self._owned.catalog, UnknownQueueError("the queue was deleted")
        topic, queues = catalog.topics.get(name), self._topics.get(name)
        if (
            not self._owned.index
            and name not in self._aligning
            and queue_rules.aligned(catalog, name)
        ):
            self._aligning[name] = spawn(self._align(name))
        if queues and not (topic and topic.queues and topic.id == queues.topic_id):
            self._drop(name, deleted)
        if not (topic and topic.queues):
            return
        queues = self._topics.setdefault(name, _TopicQueues(topic.id))
        ids = {queue.id for queue in topic.queues.values()}
        for queue_id in queues.dispatchers.keys() - ids:
            queues.dispatchers.pop(queue_id).fail_all(deleted)
            self.dead_letters.forget(queue_id)
        for queue_id in ids - queues.dispatchers.keys():
            queues.dispatchers[queue_id] = JobDispatcher(in_cluster=catalog.in_cluster)
        for number in range(topic.partitions):
            if self._owned.owns(name, number):
                self._follow_partition(topic, queues, number)

    def _follow_partition(self, topic: Topic, queues: _TopicQueues, number: int) -> None:
        log, is_here = queues.logs.get(number), self._owned.placement.is_here(topic.name, number)
        if (log and log.is_gone) or not is_here:
            queues.close(number)
        elif log:
            log.follow(self._owned.catalog, queues.dispatchers)
        if is_here and number not in queues.logs:
            for dispatcher in queues.dispatchers.values():
                dispatcher.opening.setdefault(number, None)
            if number not in queues.opening:
                queues.opening[number] = spawn(self._open(topic, queues, number))

    async def _open(self, topic: Topic, queues: _TopicQueues, number: int) -> None:
        owned, is_logged = self._owned, False
        for failures in itertools.count():
            try:
                source = owned.get(wire.Part(topic.name, number, topic.id))
                log_topic = owned.catalog.queue_log(topic)
                if log_topic is None or number >= log_topic.partitions:
                    raise BrokerUnavailableError("the topic's queue log is still being made")
                await (log := QueueLog(owned, self._context, source, log_topic)).load()
                if not log.is_gone:
                    break
                log.close()
            except TailraceError as error:
                if not (error.retriable or is_logged):
                    _log.error("the queues of topic %r cannot be loaded: %s", topic.name, error)
                    is_logged = True
                for dispatcher in queues.dispatchers.values():
                    dispatcher.opening[number] = error
            await asyncio.sleep(backoff_seconds(failures))
        del queues.opening[number]
        queues.logs[number] = log
        log.follow(owned.catalog, queues.dispatchers)

    async def _align(self, name: str) -> None:
        """Every node's worker 0 does this, and whichever comes first makes the change."""
        for tries in itertools.count():
            if not queue_rules.aligned(self._owned.catalog, name):
                break
            with contextlib.suppress(TailraceError):
                await self._coordinators.peers.call(link.AlignQueueLog(name), wire.Done)
            await asyncio.sleep(backoff_seconds(tries))
        del self._aligning[name]

    # Upkeep and reports

    async def _keep_up(self) -> None:
        if self._owned.catalog.in_cluster:  # The roster may have moved some that nobody leads yet.
            async for name in paced(list(self._topics)):
                self._follow(name)
        async for each in paced([log for q in self._topics.values() for log in q.logs.values()]):
            if not (each.is_gone or each.log.partition.compacting):
                each.erase_obsolete()
                with contextlib.suppress(TailraceError):  # The usual upkeep reports it.
                    await self._cleaner.consider(each.log.partition)

    async def _report(self) -> AsyncIterator[QueueReport]:
        for name, queues in list(self._topics.items()):
            topic = self._owned.catalog.topics.get(name)
            for group, queue in topic.queues.items() if topic else ():
                if topic and (dispatcher := queues.dispatchers.get(queue.id)):
                    report = await _report_of(name, group, queue.id, dispatcher)
                    report.dead = await self._count_dead(topic, group)
                    yield report

    async def _count_dead(self, topic: Topic, group: str) -> int:
        owned = self._owned
        letters = owned.catalog.topics.get(topic.queues[group].dead_letter)
        if letters and owned.owns(letters.name, 0) and owned.placement.is_here(letters.name, 0):
            with contextlib.suppress(TailraceError):
                partition = owned.get(wire.Part(letters.name, 0, letters.id))
                return (await self.dead_letters.count(topic, group, partition)).count
        return 0

    # Requests

    def _dispatcher(
        self, topic: str, group: str, member: wire.QueueMember | None = None
    ) -> JobDispatcher:
        catalog = self._owned.catalog
        if member and member.queue_id > catalog.version:
            raise BrokerUnavailableError("this node has yet to hear of the queue")
        queue = catalog.queue(topic, group)
        if member and member.queue_id != queue.id:
            raise UnknownQueueError(f"queue {group!r} was deleted; another has its name now")
        if member and member.dead_letter != queue.dead_letter:
            raise NotOwnerError("the queue has another dead-letter topic now")
        if topic not in self._topics:
            raise BrokerUnavailableError("the broker is stopping")
        return self._topics[topic].dispatchers[queue.id]

    def _partition(
        self, part: wire.Part, group: str, member: wire.QueueMember | None = None
    ) -> QueuePartition:
        dispatcher = self._dispatcher(part.topic, group, member)
        if partition := dispatcher.partitions.get(part.partition):
            return partition
        self._owned.get(part)
        error = dispatcher.opening.get(part.partition)
        raise (error or BrokerUnavailableError("the queue is still loading")).with_traceback(None)

    def _on_close(self, connection: Requester) -> None:
        for partition in list(self._context.lively):
            partition.on_disconnect(connection)

    def take(
        self, request: wire.Take, requester: Requester, serial: int, acquiring: Acquiring | None
    ) -> None:
        try:
            dispatcher = self._dispatcher(request.topic, request.member.group, request.member)
            is_here = request.partition in dispatcher.partitions
            if not (is_here or self._owned.placement.is_here(request.topic, request.partition)):
                raise NotOwnerError("this node is not the partition's sequencer")
        except TailraceError as error:
            requester.send(serial, wire.Error.of(error))
            return
        requester.on_close = self._on_close
        dispatcher.add(Taker(request, requester, serial, request.max_jobs, acquiring))

    def settle(self, request: wire.Settle, requester: Requester, serial: int) -> None:
        member, pending = request.member, PendingSettle(functools.partial(requester.send, serial))
        requester.on_close = self._on_close
        for part in request.parts:
            try:
                if request.leaving:
                    self._dispatcher(part.topic, member.group, member).end_takes(member.id)
                pending.apply(self._partition(part, member.group, member), request, part, requester)
            except TailraceError as error:
                pending.refuse(error)
        pending.end()

    async def _each_part(
        self,
        parts: list[Any],
        group: str,
        act: Callable[[QueuePartition, Any], Awaitable[wire.JobCounts]],
    ) -> wire.Counted:
        results = []
        async for part in paced(parts):
            try:
                results.append(await act(self._partition(part, group), part))
            except TailraceError as error:
                results.append(wire.JobCounts(error=wire.Error.of(error)))
        return wire.Counted(results)

    async def count(self, request: wire.CountJobs) -> wire.Counted:
        async def count(partition: QueuePartition, part: wire.Part) -> wire.JobCounts:
            takers = self._dispatcher(part.topic, request.group).takers
            counts = await partition.count_exactly(deadline)
            # A share consumer's request may wait on for a moment after it has left.
            counts.has_workers |= any(not each.acquiring for each in takers)
            return counts

        deadline = time.monotonic() + _COUNTING_SECONDS
        return await self._each_part(request.parts, request.group, count)

    async def purge(self, request: wire.PurgeQueue) -> wire.Counted:
        async def purge(partition: QueuePartition, part: wire.BeforeOffsetPart) -> wire.JobCounts:
            async with partition.log.synced_afterwards():
                return wire.JobCounts(partition.purge(part.before_offset))

        return await self._each_part(request.parts, request.group, purge)

    async def reopen(self, request: link.ReopenJobs, payloads: list[bytes]) -> wire.Produced:
        async def reopen(partition: QueuePartition, _: wire.Part) -> wire.JobCounts:
            async with partition.log.synced_afterwards():
                partition.reopen(_decode_letters(letters[partition.source.number]))
            return wire.JobCounts()

        letters = {part.partition: each for part, each in zip(request.parts, payloads, strict=True)}
        done = await self._each_part(request.parts, request.group, reopen)
        return wire.Produced([wire.ProducedPart(error=each.error) for each in done.parts])


async def _report_of(
    topic: str, group: str, queue_id: int, dispatcher: JobDispatcher
) -> QueueReport:
    report = QueueReport(topic, group, id=queue_id, at=time.monotonic())
    report.problems = sum(bool(e and not e.retriable) for e in dispatcher.opening.values())
    async for partition in paced(list(dispatcher.partitions.values())):
        if dispatcher.partitions.get(partition.source.number) is partition:
            counts, state = partition.counts(), partition.state
            report.ready += counts.ready
            report.delayed += counts.delayed
            report.in_flight += counts.in_flight
            report.oldest_ready_ms = max(report.oldest_ready_ms, counts.oldest_ready_ms or 0)
            report.acked += state.acked
            report.retried += state.retried
            report.buried += partition.buried
            report.problems += bool(partition.read_error or partition.burial_error)
    return report
