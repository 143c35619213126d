"""Decides when a worker uploads, merges and collects. It does one at a time, beside the rounds."""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable

from tailrace._errors import TailraceError
from workers.api.reports import TierReport
from workers.api.settings import BrokerSettings
from workers.api.topics import INTERNAL
from workers.partitions.owned import OwnedPartitions
from workers.partitions.segmented import SegmentedPartition
from workers.tier import merge, upload
from workers.tier.bucket import Bucket, start_threads
from workers.tier.cache import Cache, Chunk
from workers.tier.documents import object_key
from workers.tier.ledger import Ledger
from workers.tier.packer import Packer
from workers.tier.remote import Remote
from workers.tier.shelf import OwnShelf, Shelf

_RECOUNT_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 5.0
_COLLECT_SECONDS, _COLLECT_SHARE = 3600.0, 0.05
"""It collects at least this often, and for at most this share of the time."""
_LEAST_MERGE_SECONDS = 5.0
_FINISH_SECONDS = 10.0
_log = logging.getLogger(__name__)


class Tiering:
    """Make it before the partitions are opened. It rests until there is a tiered topic."""

    def __init__(
        self,
        owned: OwnedPartitions,
        settings: BrokerSettings,
        worker: int,
        cpus: list[int],
        make_shelf: Callable[[Bucket], Shelf] | None = None,
    ) -> None:
        assert settings.tier_url
        self._owned = owned
        self._cpus = cpus
        self._object_bytes = settings.tier_object_bytes
        self._delay_seconds = settings.tier_max_delay_ms / 1000
        self._bucket = Bucket(settings.tier_url, settings.tier_endpoint)
        folders = owned.store.folders
        self._shelf = (
            make_shelf(self._bucket)
            if make_shelf
            else OwnShelf(Ledger(folders.directory), worker, folders, self._bucket)
        )
        self._cache = Cache(self._read)
        self._active = self._shelf.used
        self._behind: dict[SegmentedPartition | None, float] = {}
        """Since when the bucket has been behind each partition, or with None, the catalog."""
        self._setbacks: dict[SegmentedPartition | None, tuple[float, TailraceError]] = {}
        """Of the partitions that could not be read: when to try again, and why."""
        self._counted_bytes = 0
        """At least their backlog."""
        self._wake = asyncio.Event()
        self._hurried: asyncio.Future[None] | None = None
        self._merge_due = True
        self._collected_at = self._collect_at = -math.inf
        self._error: TailraceError | None = None
        self._finishing = False
        self._task: asyncio.Task[None] | None = None
        owned.on_open = self._attach
        owned.on_catalog.append(self._on_catalog)
        self._on_catalog()

    # Following the partitions

    def _on_catalog(self) -> None:
        self._active |= any(topic.tiered for topic in self._owned.catalog.topics.values())
        if self._active:
            start_threads(tuple(self._cpus))
            self._note(None, 0)
            for partition in self._owned.opened():
                if isinstance(partition, SegmentedPartition):
                    self._attach(partition)

    def _attach(self, partition: SegmentedPartition) -> None:
        topic = partition.topic
        if not partition.remote and self._active and (topic.tiered or topic.name in INTERNAL):
            on_change = functools.partial(self._note, partition)
            ranges = self._shelf.ranges_of(partition)
            partition.remote = Remote(self._cache, ranges, on_change, self._hurry)
            partition.remote.drop_below(partition.start_offset)
            self._counted_bytes += upload.backlog_bytes(partition)
            self._shelf.touch([partition])

    def _note(self, partition: SegmentedPartition | None, size: int) -> None:
        if partition not in self._behind:
            self._behind[partition] = time.monotonic()
            if len(self._behind) == 1:
                self._wake.set()
        self._counted_bytes += size
        if self._counted_bytes - size < self._object_bytes <= self._counted_bytes:
            self._wake.set()

    def _hurry(self) -> asyncio.Future[None]:
        if self._error:
            raise self._error.with_traceback(None)
        self._hurried = self._hurried or asyncio.get_running_loop().create_future()
        self._wake.set()
        return self._hurried

    async def _read(self, chunk: Chunk) -> memoryview:
        found = await self._bucket.read(object_key(chunk.object), chunk.position, chunk.length)
        if found is None:  # It is lost only if this is still the right bucket, and ours.
            await self._shelf.check()
        return found or memoryview(b"")

    def backlog_bytes(self, partition: SegmentedPartition) -> int:
        assert partition.remote
        unsent = upload.backlog_bytes(partition) if partition in self._behind else 0
        return unsent + partition.remote.unpublished_bytes

    def report(self) -> TierReport | None:
        if not self._active:
            return None
        now, objects = time.monotonic(), self._shelf.sizes
        error = self._error or next((error for _, error in self._setbacks.values()), None)
        return TierReport(
            self._bucket.url,
            str(error) if error else None,
            now - min(self._behind.values(), default=now),
            len(objects),
            sum(objects.values()),
            self._bucket.puts,
            self._bucket.gets,
        )

    # Taking turns

    def start(self) -> None:
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(lambda task: task.cancelled() or task.result())

    async def finish(self) -> None:
        """Upload the backlog of the closed partitions, if that goes quickly."""
        assert self._task
        self._finishing = True
        self._wake.set()
        await asyncio.wait([self._task], timeout=_FINISH_SECONDS)
        self._task.cancel()
        if self._behind or self._setbacks:
            _log.warning("the bucket is behind; the next start goes on with it")

    async def _run(self) -> None:
        while not self._active:
            if self._finishing:
                return
            await self._sleep(None)
        pause = 0.0
        while self._behind or not self._finishing:
            try:
                rest = await self.take_turn()
                if self._error:
                    _log.info("tiering goes on")
                self._error, pause = None, 0.0
                await (self._sleep(rest) if rest else asyncio.sleep(0))
            except TailraceError as error:
                if not self._error:
                    _log.error("tiering has stopped for now: %s", error)
                self._error = error
                if self._finishing:
                    return
                pause = min(max(2 * pause, 0.05), _LONGEST_PAUSE_SECONDS)
                resume_at = time.monotonic() + pause
                while not self._finishing and time.monotonic() < resume_at:
                    await self._sleep(resume_at - time.monotonic())

    async def _sleep(self, seconds: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._wake.wait()
        self._wake.clear()

    def _partitions_behind(self) -> list[SegmentedPartition]:
        now = math.inf if self._finishing else time.monotonic()
        return [p for p in self._behind if p and not p.deleted and self._retry_at(p) <= now]

    def _retry_at(self, partition: SegmentedPartition | None) -> float:
        return self._setbacks[partition][0] if partition in self._setbacks else 0.0

    async def take_turn(self) -> float:
        """Do what is most urgent. Return how long nothing is due for, unless it is woken."""
        try:
            return await self._do_next()
        except TailraceError:
            self._shelf.has_garbage = True  # It may have left an object behind.
            raise

    async def _do_next(self) -> float:
        if not self._shelf.settled:
            await self._publish()
        now = time.monotonic()
        due = (max(at + self._delay_seconds, self._retry_at(p)) for p, at in self._behind.items())
        upload_at = min(due, default=math.inf)
        routine_at = self._collected_at + _COLLECT_SECONDS
        collect_at = self._collect_at if self._shelf.has_garbage else routine_at
        counted = self._counted_bytes >= self._object_bytes
        if now >= collect_at and not self._finishing:
            await self._collect()
        elif (
            now >= upload_at
            or self._hurried
            or self._finishing
            or (
                counted
                and sum(map(upload.ready_bytes, self._partitions_behind())) >= self._object_bytes
            )
        ):
            await self._upload()
            if self._merge_due and self._counted_bytes < self._object_bytes and not self._finishing:
                await self._merge()
        elif self._merge_due:
            await self._merge()
        else:
            return min(upload_at - now, collect_at - now, _RECOUNT_SECONDS if counted else math.inf)
        return 0.0

    async def _new_packer(self) -> Packer:
        return Packer(await self._shelf.new_object(), self._object_bytes)

    async def _store(self, job: upload.Upload | merge.Merge) -> bool:
        """Return whether any partition has taken ranges of it."""
        await self._bucket.upload(object_key(job.packer.name), job.pieces())
        if job.packer.size:
            self._shelf.sizes[job.packer.name] = job.packer.size
        self._shelf.touch(changed := job.adopt())
        return bool(changed)

    async def _upload(self) -> None:
        started_at, hurried, is_last = time.monotonic(), self._hurried, self._finishing
        job = upload.Upload(await self._new_packer(), self._partitions_behind())
        took_any = await self._store(job)
        self._shelf.touch(job.visited)
        await self._publish()
        self._merge_due = True
        for partition in [None, *job.visited, *(p for p in self._behind if p and p.deleted)]:
            since = self._behind.pop(partition, None)
            setback = self._setbacks.pop(partition, None)
            if since is None or (partition and partition.deleted):
                continue
            if partition and (error := job.failures.get(partition)):
                if not setback:
                    _log.error("%s cannot be tiered for now: %s", partition, error)
                self._setbacks[partition] = time.monotonic() + _LONGEST_PAUSE_SECONDS, error
            cut_short = job.packer.full and partition is job.visited[-1]
            if is_last and not (cut_short and took_any):
                continue
            if not self._shelf.is_current(partition, self._owned.catalog) or (
                partition and upload.backlog_bytes(partition)
            ):
                self._behind[partition] = (
                    since if cut_short or partition in job.failures else started_at
                )
        self._counted_bytes = sum(map(upload.backlog_bytes, self._partitions_behind()))
        if hurried and not job.packer.full:
            self._hurried = None
            hurried.set_result(None)

    async def _merge(self) -> None:
        partitions = [each for each in self._owned.on_disk() if each.remote]
        windows = await merge.plan(partitions, self._shelf.sizes, self._object_bytes)
        deadline = time.monotonic() + max(self._delay_seconds / 2, _LEAST_MERGE_SECONDS)
        self._merge_due = False  # One that fails is not tried again before the next upload.
        if windows:
            job = merge.Merge(await self._new_packer(), windows, deadline)
            self._merge_due = await self._store(job) and not job.late
            await self._publish()

    async def _publish(self) -> None:
        for partition in await self._shelf.publish(lambda: self._owned.catalog):
            try:
                if not (self._finishing or partition.deleted):
                    await partition.evict()
            except TailraceError as error:
                _log.error("%s", error)
                partition.upkeep_error = error

    async def _collect(self) -> None:
        started_at = time.monotonic()
        self._collect_at = started_at + _LONGEST_PAUSE_SECONDS  # If it fails, uploads get a turn.
        done = await self._shelf.collect()
        self._shelf.has_garbage, self._collected_at = not done, time.monotonic()
        rest = (self._collected_at - started_at) / _COLLECT_SHARE
        self._collect_at = self._collected_at + max(rest, 0.0 if done else 1.0)
