"""The file work that all of a worker's copies share: jobs in a thread, and the round's sync."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from tailrace._protocol.errors import BrokerUnavailableError, StorageError
from tailrace._protocol.records.compression import Inflater
from tailrace.workers import durable
from tailrace.workers.cluster.documents import LogId
from tailrace.workers.cluster.ports import OnAppended
from tailrace.workers.steps import AnyPath, FileSteps
from tailrace.workers.wal import manifest
from tailrace.workers.wal.file_work import Change, FileJob
from tailrace.workers.wal.files import storage_error
from tailrace.workers.wal.manifest import LogDir, Manifest, SegmentInfo
from tailrace.workers.wal.segment import Segment
from tailrace.workers.wal.store import SegmentGoneError, SegmentStore


@contextlib.contextmanager
def disk_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        raise storage_error(cause, doing) from None
    except SegmentGoneError:
        raise BrokerUnavailableError("the copy has just been replaced") from None


class CopyIO:
    def __init__(self, store: SegmentStore, on_damage: Callable[[], None]) -> None:
        self.store = store
        self.on_damage = on_damage
        self.inflater = Inflater()
        self.unsynced: dict[Segment, list[OnAppended]] = {}
        self.jobs: dict[LogId, list[FileJob]] = {}

    def start(self, log: LogId, change: Change) -> FileJob:
        def forget(_: object) -> None:
            self.jobs[log].remove(job)
            if not self.jobs[log]:
                del self.jobs[log]

        job = self.store.folders.file_work.start(change)
        job.on_done.append(forget)
        self.jobs.setdefault(log, []).append(job)
        return job

    async def make(self, log: LogId, change: Change, doing: str) -> None:
        with disk_errors(doing):
            await self.start(log, change).wait()

    def finish_jobs(self, log: LogId) -> None:
        """Block until the log's jobs are done. Call this before moving or removing its files."""
        while jobs := self.jobs.get(log):
            self.store.folders.file_work.finish(jobs[0])

    def saving_manifest(
        self, log_dir: LogDir, info: SegmentInfo, after: Sequence[AnyPath] = ()
    ) -> FileSteps:
        """Write a copy's manifest, once the paths in `after` are synced."""
        path = f"{log_dir.path}/{manifest.FILE_NAME}"
        content = durable.pack(Manifest(log_dir.topic_id, info.base_offset, segments=[info]))
        return self.store.folders.steps_on_reserve(lambda: durable.replacing(path, content, after))

    def commit(self) -> bool:
        """Sync this round's appends, and answer them. Return whether there were any."""
        if not self.unsynced:
            return False
        unsynced, self.unsynced = self.unsynced, {}
        failures = self.store.syncer.commit([each for each in unsynced if not each.retired])
        if failures:
            self.on_damage()
        for segment, callbacks in unsynced.items():
            error = storage_error(failures[segment], "sync a copy") if segment in failures else None
            for callback in callbacks:
                callback(StorageError("the copy was dropped") if segment.retired else error)
        return True
