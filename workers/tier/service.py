"""A worker's tiering: gives its partitions their remote logs, and runs the writer."""

import asyncio
import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence

from tailrace._protocol.errors import StorageError, TailraceError
from tailrace.workers.api.reports import TierReport
from tailrace.workers.api.settings import BrokerSettings
from tailrace.workers.api.topics import INTERNAL
from tailrace.workers.cuts.initiator import CutInitiator
from tailrace.workers.partitions.owned import OwnedPartitions
from tailrace.workers.partitions.segmented import SegmentedPartition
from tailrace.workers.remote.cache import Cache, Chunk
from tailrace.workers.remote.log import RemoteLog
from tailrace.workers.tasks import spawn
from tailrace.workers.tier.backlog import RETRY_SECONDS, Backlog
from tailrace.workers.tier.bucket import Bucket, start_threads
from tailrace.workers.tier.cut_scheduler import CutScheduler
from tailrace.workers.tier.documents import object_key
from tailrace.workers.tier.metadata_store import BucketMetadataStore, RemoteMetadataStore
from tailrace.workers.tier.ownership import PrefixLostError
from tailrace.workers.tier.read_only import ReadOnlyTier
from tailrace.workers.tier.upload import backlog_bytes
from tailrace.workers.tier.writer import TierWriter

_FINISH_SECONDS, _LAST_SECONDS = 10.0, 1.0
_OVERDUE_SECONDS = 300.0
_log = logging.getLogger(__name__)


class Tiering:
    """Create this before the partitions are opened. It is idle until there is a tiered topic."""

    def __init__(
        self,
        owned: OwnedPartitions,
        settings: BrokerSettings,
        worker: int,
        cpus: list[int],
        make_remote_metadata: Callable[[Bucket], RemoteMetadataStore] | None = None,
    ) -> None:
        assert settings.tier_url
        self._owned = owned
        self._cpus = cpus
        self._bucket = Bucket(settings.tier_url, settings.tier_endpoint)
        single_node = functools.partial(BucketMetadataStore, worker, owned.store.folders)
        self._store = (make_remote_metadata or single_node)(self._bucket)
        self._cache = Cache(self._read)
        self._backlog = Backlog(settings)
        self._wakeup = self._backlog.wakeup
        self._writer = TierWriter(owned, self._bucket, self._store, self._backlog)
        self._active = self._store.used
        self._turn = asyncio.Lock()
        self._read_only: ReadOnlyTier | None = None
        """Set once the prefix is known to be another broker's."""
        self._error: TailraceError | None = None
        self._cuts: CutScheduler | None = None
        self._finish_seconds = _FINISH_SECONDS
        owned.on_open = self._attach
        owned.on_catalog.append(self._on_catalog)
        self._turn_read_only()
        self._on_catalog()

    def take_cuts(self, initiator: CutInitiator) -> None:
        """Have consistent cuts stored too. Call this before the partitions are opened."""
        self._cuts = CutScheduler(initiator, self._bucket, self._store, self._backlog.delay_seconds)
        self._writer.on_published = self._cuts.note

    # Serving the partitions

    def _on_catalog(self) -> None:
        owned, was_active = self._owned, self._active
        self._active |= owned.catalog.totals.tiered_topics > 0
        if not self._active:
            return
        start_threads(tuple(self._cpus))
        self._backlog.add(None, 0)
        changed = (p for each in owned.topic_changes if each.new for p in owned.opened_of(each.new))
        for partition in changed if was_active else owned.opened():
            if isinstance(partition, SegmentedPartition):
                self._attach(partition)

    def _attach(self, partition: SegmentedPartition) -> None:
        topic = partition.topic
        wanted = topic.tiered or (topic.name in INTERNAL and not self._read_only)
        if not partition.remote and self._active and wanted:
            note = self._add_internal if topic.name in INTERNAL else self._backlog.add
            on_change, ranges = functools.partial(note, partition), self._store.ranges_of(partition)
            evictable = functools.partial(self._writer.eviction.evictable, partition)
            remote = RemoteLog(self._cache, ranges, on_change, self._upload_now, evictable)
            partition.remote = remote
            remote.drop_below(partition.start_offset)
            self._backlog.counted_bytes += backlog_bytes(partition)
            self._store.touch([partition])
            if self._read_only:
                remote.published_offset = ranges[-1].end_offset if ranges else 0
            elif self._cuts:
                self._cuts.attach(partition)
        if self._read_only:
            self._read_only.guard(partition)

    def _add_internal(self, partition: SegmentedPartition, size: int) -> None:
        self._backlog.add(partition, size)
        if self._cuts:
            self._cuts.note(partition)

    def _turn_read_only(self, lost: PrefixLostError | None = None) -> bool:
        """Stop writing to the bucket if it is another broker's. Return whether that is so."""
        if lost and not self._read_only:
            self._store.give_up(lost.cause)
        if self._store.read_only and not self._read_only:
            self._read_only = ReadOnlyTier(self._bucket, self._owned, self._store.read_only)
            self._active, self._backlog.failures = True, {}
            self._writer.eviction.allowed = False
            self._wakeup.fulfil(self._wakeup.requested)
            self._wakeup.wake()
        return bool(self._read_only)

    def _upload_now(self) -> asyncio.Future[None]:
        if self._read_only:
            raise StorageError(self._read_only.notice)
        if self._error:
            raise self._error.with_traceback(None)
        return self._wakeup.request()

    async def _read(self, chunk: Chunk) -> memoryview:
        found = await self._bucket.read(object_key(chunk.object), chunk.position, chunk.length)
        if found is None and not self._read_only:
            try:  # The object is lost only if this is still the right bucket, and ours.
                await self._store.check()
            except PrefixLostError as lost:
                if not self._turn_read_only(lost):
                    raise
        if found is None and self._read_only:
            await self._read_only.relocate(chunk)
        return found or memoryview(b"")

    def backlog_bytes(self, partition: SegmentedPartition) -> int:
        unsent = backlog_bytes(partition) if partition in self._backlog.since else 0
        return unsent + partition.remote_log.unpublished_bytes

    def report(self) -> TierReport | None:
        if not self._active:
            return None
        now, objects, backlog = time.monotonic(), self._store.sizes, self._backlog
        error = self._error or next((error for _, error in backlog.failures.values()), None)
        notes = [self._read_only.notice] if self._read_only else []
        waited = now - min(backlog.since.values(), default=now)
        if self._cuts and not self._read_only:
            waited, error = max(waited, now - self._cuts.waiting_since()), error or self._cuts.error
        return TierReport(
            self._bucket.url,
            ". Also: ".join([*notes, *([str(error)] if error else [])]) or None,
            waited,
            len(objects),
            sum(objects.values()),
            self._bucket.puts,
            self._bucket.gets,
            read_only=bool(self._read_only),
            overdue=waited > 2 * backlog.delay_seconds + _OVERDUE_SECONDS,
        )

    # Running the writer

    def start(self) -> None:
        self._task = spawn(self._run())
        self._cuts_task = spawn(self._cuts.run()) if self._cuts else None

    async def flush(self, *, whole_cluster: bool) -> None:
        """Upload and store a cut. Call this before a stop, while other workers still answer."""
        if self._read_only or not (self._active and self._cuts):
            return
        failures: Sequence[object] = ()
        try:
            async with asyncio.timeout(_FINISH_SECONDS - _LAST_SECONDS):
                cut = self._cuts.cut_before_stop(anyway=whole_cluster)
                failures = await asyncio.gather(self._upload_all(), cut, return_exceptions=True)
                if not (any(failures) or whole_cluster):
                    # Only an upload shows that a queue's state, or a transaction, needs a cut.
                    await self._cuts.cut_before_stop(anyway=False)
                if any(failures) or not whole_cluster:
                    await self._store.flush()
        except (TailraceError, TimeoutError) as error:
            failures, self._finish_seconds = [error], _LAST_SECONDS
        if failure := next(filter(None, failures), None):
            _log.warning("the bucket is behind: %s", str(failure) or "it is too slow")

    async def _upload_all(self) -> None:
        if self._backlog.since:
            await asyncio.shield(self._upload_now())

    async def finish(self) -> None:
        """Upload the backlog of the closed partitions, if that goes quickly."""
        self._backlog.finishing = True
        if self._cuts_task:
            self._cuts_task.cancel()
        self._wakeup.wake()
        await asyncio.wait([self._task], timeout=self._finish_seconds)
        self._task.cancel()
        if self._read_only:
            _log.warning("%s", self._read_only.notice)
        elif self._backlog.since or self._backlog.failures:
            _log.warning("the bucket is behind; the next start goes on with it")

    async def _run(self) -> None:
        backlog, pause = self._backlog, 0.0
        while not (self._active or backlog.finishing):
            await self._wakeup.sleep(math.inf)
        while (backlog.since and not self._read_only) or not backlog.finishing:
            try:
                had_garbage = self._store.has_garbage
                rest = await self.take_turn()
                # Clearing up after a failed job does not show that the job would succeed now.
                if rest or self._store.has_garbage or not had_garbage:
                    if self._error:
                        _log.info("tiering goes on")
                    self._error, pause = None, 0.0
                await (self._wakeup.sleep(rest) if rest else asyncio.sleep(0))
            except TailraceError as error:
                if not self._error:
                    _log.error("tiering has stopped for now: %s", error)
                self._error = error
                if backlog.finishing:
                    return
                pause = min(max(2 * pause, 0.05), RETRY_SECONDS)
                resume_at = time.monotonic() + pause
                while not backlog.finishing and time.monotonic() < resume_at:
                    await self._wakeup.sleep(resume_at - time.monotonic())

    async def take_turn(self) -> float:
        """Do what is most urgent. Return the seconds for which the loop may then sleep."""
        if not self._read_only:
            return await self._in_turn(self._writer.do_next) or 0.0
        async with self._turn:  # Any job that was under way has ended.
            for partition in self._owned.on_disk():
                if partition.topic.name in INTERNAL:  # Compaction must not wait for uploads.
                    partition.remote = None
            since = self._backlog.since.items()
            self._backlog.since = {p: at for p, at in since if p and p.remote and not p.deleted}
        return await self._read_only.watch()

    async def _in_turn(self, job: Callable[[], Awaitable[float | None]]) -> float | None:
        """Run a job that writes to the bucket, unless the bucket has become another broker's."""
        async with self._turn:
            try:
                if not (self._read_only or self._store.settled):
                    await self._writer.publish()
                return None if self._read_only else await job()
            except TailraceError as error:
                self._store.has_garbage = True  # The job may have left an object behind.
                if isinstance(error, PrefixLostError) and self._turn_read_only(error):
                    return None
                raise

    async def erase(self) -> None:
        """Remove deleted bytes from the bucket now, which otherwise happens within hours."""
        if not self._active:
            return
        requested, writer = self._upload_now(), self._writer
        while not requested.done():
            await self._in_turn(writer.upload)
        await self._in_turn(writer.sweep)
        while writer.merge_due and writer.tainted and not self._read_only:
            await self._in_turn(writer.merge)
        await self._in_turn(self._store.flush)
        await self._in_turn(writer.collect)
        if self._read_only:
            raise StorageError(self._read_only.notice)
