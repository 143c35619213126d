"""Answers the requests of one front."""

import asyncio
import functools
import logging
from collections.abc import Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, cast

from ringbuf.spin import Spinner
from tailrace import _wire as wire
from tailrace._errors import BrokerUnavailableError, InternalError, TailraceError
from tailrace._limits import MIB
from tailrace._records.compression import Inflater
from workers import catalog
from workers.admission import Admission
from workers.api import kafka
from workers.api.copies import AppendCopies, CopyRequest
from workers.api.extents import Extent
from workers.api.link import (
    Admit,
    Body,
    Hurry,
    Inquire,
    Link,
    ListLogs,
    Relayed,
    Reply,
    Usage,
    WriteMarkers,
)
from workers.api.settings import BrokerSettings
from workers.api.topics import Catalog
from workers.compaction.cleaner import Cleaner
from workers.coordinators import Coordinators
from workers.fetch import Payloads, PendingFetch
from workers.pacing import Pacer
from workers.partitions.owned import OwnedPartitions
from workers.wal.files import storage_error

if TYPE_CHECKING:
    from workers.cluster.service import Cluster

_MAX_BACKLOG_BYTES = 4 * MIB
"""Past this, no more is read for fetches until the front has caught up."""
_COMPACT_WAIT_SECONDS = 1.0
_Coordination = (
    kafka.CoordinatorRequest | wire.ListRequest | Admit | WriteMarkers | Inquire | Relayed
)
_ForCluster = CopyRequest | ListLogs | wire.CatalogRequest | wire.ClusterRequest
_log = logging.getLogger(__name__)


class Requests:
    """`on_backlog` is called when an answer has to wait for room in the ring.

    `announce` sends to every front.
    """

    def __init__(
        self,
        link: Link,
        owned: OwnedPartitions,
        cleaner: Cleaner,
        coordinators: Coordinators,
        cluster: "Cluster | None",
        settings: BrokerSettings,
        spinner: Spinner,
        on_backlog: Callable[[], None],
        announce: Callable[[Body], None],
    ) -> None:
        self.channel = link.channel
        self._link = link
        self._owned = owned
        self._cleaner = cleaner
        self._coordinators = coordinators
        self._cluster = cluster
        self._settings = settings
        self._spinner = spinner
        self._on_backlog = on_backlog
        self._announce = announce
        self._inflater = Inflater()
        self._admission = Admission(self._inflater)
        self._parked: dict[int, Callable[[], None]] = {}
        """What makes each fetch and heartbeat answer now, by ticket."""
        self._tasks: set[asyncio.Task[None]] = set()
        self._drained = asyncio.Event()
        self._closed = False

    def drain(self) -> None:
        """Take in all that has arrived, in order. Appends are answered by the next commit."""
        self.channel.flush()
        if self.channel.backlog_bytes <= _MAX_BACKLOG_BYTES:
            self._drained.set()
        for ticket, body, payloads in self._link.receive():
            if isinstance(body, wire.Produce):
                self._produce(ticket, body, cast(list[memoryview], payloads))
            elif isinstance(body, wire.Fetch):
                read_copy = self._cluster.read_copy if self._cluster else None
                fetch = PendingFetch(body, self._owned, self._inflater, read_copy)
                self._parked[ticket] = fetch.hurry
                self._start(ticket, fetch.serve(self._room))
            elif self._cluster and isinstance(body, AppendCopies):
                self._spinner.note_message(sum(map(len, payloads)))
                reply = functools.partial(self.send, ticket)
                self._cluster.append(body, cast(list[memoryview], payloads), reply)
            elif self._cluster and isinstance(body, _ForCluster):
                payload = b"".join(cast(list[memoryview], payloads))
                self._start(ticket, self._cluster.answer(body, payload))
            elif isinstance(body, Hurry):
                if hurry := self._parked.pop(ticket, None):
                    hurry()
            elif isinstance(body, _Coordination):
                task = self._start(ticket, self._coordinate(body))
                if isinstance(body.request if isinstance(body, Relayed) else body, kafka.Parking):
                    self._parked[ticket] = functools.partial(self._turn_away, ticket, task)
            elif isinstance(body, Reply):
                self._coordinators.peers.settle(ticket, body)
            elif isinstance(body, wire.OffsetsRequest):
                self._start(ticket, self._offsets(body))
            elif isinstance(body, Catalog):
                self._owned.apply(body)
            elif isinstance(body, wire.GetInfo):
                self.send(ticket, Usage(self._owned.log_bytes()))
            else:
                assert isinstance(body, wire.CatalogRequest)
                self.send(ticket, self._change_catalog(body))
        self.channel.release()

    def send(self, ticket: int, body: Body, payloads: Sequence[memoryview | Extent] = ()) -> None:
        if self._closed:  # In a cluster, an ack can come after its front has gone.
            return
        self._link.send(ticket, body, payloads)
        self._spinner.note_message(sum(map(len, payloads)))
        if self.channel.backlog_bytes:
            self._on_backlog()

    def _produce(self, ticket: int, request: wire.Produce, payloads: list[memoryview]) -> None:
        results = [wire.ProducedPart() for _ in request.parts]
        waiting, resumes = len(results), isinstance(request, kafka.Resume)
        self._admission.begin_request()
        self._spinner.note_message(sum(map(len, payloads)))

        def settle(result: wire.ProducedPart, error: TailraceError | None) -> None:
            nonlocal waiting
            if error:
                result.offset, result.error = -1, wire.Error.of(error)
            waiting -= 1
            if not waiting:
                self.send(ticket, wire.Produced(results))

        for part, payload, result in zip(request.parts, payloads, results, strict=True):
            try:
                partition = self._owned.get(part)
                batch, header = self._admission.admit(
                    payload, request.format, part.topic, partition.settings
                )
                before = partition.written_offset
                header = partition.producers.unalias(batch, header)
                begins = resumes and not partition.producers.has_sequence(header.producer_id)
                result.offset = partition.append(batch, header, part.oldest or begins)
            except TailraceError as error:
                settle(result, error)
            else:
                partition.when_released(partition.written_offset, functools.partial(settle, result))
                self._owned.note_written(partition)
                traffic = self._owned.traffic[part.topic_id]
                traffic.records_in += partition.written_offset - before
                traffic.bytes_in += len(payload)

    async def _coordinate(self, request: _Coordination) -> tuple[Reply, Payloads]:
        try:
            if isinstance(request, Admit | WriteMarkers):
                return await self._coordinators.participant.answer(request), []
            return await self._coordinators.answer(request), []
        except TailraceError as error:
            return wire.Error.of(error), []

    def _turn_away(self, ticket: int, task: asyncio.Task[None]) -> None:
        task.cancel()
        self.send(ticket, wire.Error.of(BrokerUnavailableError("the broker is stopping")))

    async def _offsets(self, request: wire.OffsetsRequest) -> tuple[wire.Offsets, Payloads]:
        results, pacer = [], Pacer()
        jobs: list[asyncio.Future[None]] = []
        for part in request.parts:
            try:
                partition, offset = self._owned.get(part), None
                if isinstance(part, wire.OffsetsPart):
                    if part.timestamp_ms is not None:
                        offset = await partition.offset_at(part.timestamp_ms, self._inflater)
                elif isinstance(request, wire.DeleteRecords):
                    await partition.delete_records(part.before_offset)
                elif job := await self._cleaner.demand(partition, part.before_offset):
                    jobs.append(job)
                else:
                    offset = part.before_offset
                found = partition.describe()
                found.offset = offset
                if isinstance(part, wire.OffsetsPart) and offset is not None:
                    found.timestamp_ms = await partition.timestamp_of(offset, self._inflater)
            except TailraceError as error:
                found = wire.PartOffsets(error=wire.Error.of(error))
            results.append(found)
            await pacer.breathe()
        if jobs:  # The client asks again, so this only saves it from spinning.
            await asyncio.wait(jobs, timeout=_COMPACT_WAIT_SECONDS)
        return wire.Offsets(results), []

    def _change_catalog(self, request: wire.CatalogRequest) -> wire.Done | wire.Error:
        try:
            changed = catalog.changed(self._owned.catalog, request, self._settings)
            if changed is not self._owned.catalog:
                folders = self._owned.store.folders
                folders.save_document(folders.directory.catalog, changed)
                self._owned.apply(changed)
                self._announce(changed)
        except TailraceError as error:
            return wire.Error.of(error)
        except OSError as cause:
            return wire.Error.of(storage_error(cause, "write its catalog"))
        return wire.Done()

    async def _room(self) -> None:
        while self.channel.backlog_bytes > _MAX_BACKLOG_BYTES:
            self._drained.clear()
            await self._drained.wait()

    def _start(
        self, ticket: int, work: Coroutine[Any, Any, tuple[Body, Payloads]]
    ) -> asyncio.Task[None]:
        async def answer() -> None:
            try:
                self.send(ticket, *await work)
            except Exception:  # noqa: BLE001 (it was outside a round, so the logs are whole)
                _log.exception("a request failed")
                self.send(ticket, wire.Error.of(InternalError("the broker's log has the cause")))
            finally:
                self._parked.pop(ticket, None)

        task = asyncio.create_task(answer())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: work.close())  # It may be cancelled before it starts.
        return task

    def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        self.channel.close()
