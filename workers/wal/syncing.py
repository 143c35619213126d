"""Makes appends durable, with a number of syncs that does not grow with the number of partitions.

A round that wrote to one or two segments syncs them. Any other round copies its small appends into
the journal, and syncs that. Those segments are synced later, in a thread, and only then is the
journal's file removed. A segment whose appends the journal does not take is synced itself.
"""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from tailrace._protocol.limits import MIB
from tailrace.workers.pacing import paced
from tailrace.workers.steps import FileSteps, sync_paths
from tailrace.workers.wal import recovery_point
from tailrace.workers.wal.files import NO_DESCRIPTOR, OpenFiles
from tailrace.workers.wal.journal import JournalEntry, JournalFile
from tailrace.workers.wal.recovery_point import OffsetPosition
from tailrace.workers.wal.segment import MAX_GATHERED_BYTES, Segment
from tailrace.workers.wal.watch import DirectoryWatch, vanished

_DIRECT_SEGMENTS = 2
_LARGE_BYTES = MAX_GATHERED_BYTES
"""Writing this much twice costs more than a sync of the segment itself."""
_JOURNAL_BYTES = 64 * MIB
_JOURNAL_SECONDS = 30.0
_SHORTAGE_SECONDS = 0.1
_log = logging.getLogger(__name__)


class SyncFailedError(OSError):
    """The disk may lack bytes that the cache still shows. Trying again would hide that."""


class Syncer:
    def __init__(
        self, files: OpenFiles, watch: DirectoryWatch, journals: Path, worker: int
    ) -> None:
        self._files, self._watch = files, watch
        self._new_journal = functools.partial(JournalFile, files, journals, worker)
        self._journal: JournalFile | None = None
        self._covered: set[Segment] = set()
        """The segments that rely on `_journal`."""
        self._retiring: asyncio.Task[None] | None = None
        self._unretired: dict[JournalFile, set[Segment]] = {}

    def commit(self, segments: Collection[Segment]) -> dict[Segment, SyncFailedError]:
        """Make all appends to these segments durable. Return the segments whose sync failed."""
        if len(segments) > _DIRECT_SEGMENTS:
            self._try_journal(segments)
        failures = {}
        for segment in segments:
            try:
                if segment.durable.position != segment.info.size or segment.sync_failure:
                    if segment.info.size > segment.zeroing.end:
                        segment.zero_ahead()
                    self.sync(segment)
            except SyncFailedError as failure:
                failures[segment] = failure
        return failures

    def sync(self, segment: Segment) -> None:
        """The recovery point moves before the ack, so that later damage cannot pass for a tear."""
        segment.write_gathered()
        end = segment.end
        if segment.synced != end and not segment.sync_failure:
            try:
                segment.log.sync()
            except OSError as cause:
                self._note_failed(segment, cause)
            else:
                self._note_synced(segment, end)
                self.write_recovery_point(segment)
        if segment.sync_failure:
            raise failure_of(segment)

    async def sync_aside(self, segment: Segment) -> None:
        """Like `sync`, in a thread, while appends go on."""
        await self._sync_in_thread([segment])
        if segment.sync_failure:
            raise failure_of(segment)

    @contextlib.contextmanager
    def syncing(self, segment: Segment) -> Iterator[FileSteps]:
        """Like `sync`, as a part of a change to files. The recovery point is the caller's."""
        segment.write_gathered()
        end, outcome = segment.end, list[OSError | None]()

        def sync() -> FileSteps:
            if segment.synced != end and not segment.sync_failure:
                try:
                    yield [segment.log.path]
                except OSError as cause:
                    if cause.errno in NO_DESCRIPTOR:
                        raise
                    outcome.append(cause)
                    raise SyncFailedError(cause.errno, cause.strerror, segment.log.path) from None
                outcome.append(None)
            if segment.sync_failure:
                raise failure_of(segment)

        try:
            yield sync()
        finally:
            for cause in outcome:
                self._note_outcome(segment, end, cause)

    async def _sync_in_thread(self, segments: Collection[Segment]) -> None:
        for segment in segments:
            segment.write_gathered()
        ends = {each: each.end for each in segments if not each.retired and each.synced != each.end}
        segments = list(ends)
        while True:
            paths = [segment.log.path for segment in ends]
            causes = await asyncio.to_thread(sync_paths, paths)
            for (segment, end), path in zip(list(ends.items()), paths, strict=True):
                cause = causes.get(path)
                if segment.retired or not (cause and cause.errno in NO_DESCRIPTOR):
                    self._note_outcome(segment, end, cause)
                    del ends[segment]
            if not ends:
                break
            await asyncio.sleep(_SHORTAGE_SECONDS)
        async for segment in paced(segments):
            # A segment that was sealed or closed meanwhile has given up the file.
            if segment.synced > segment.recorded:
                self.write_recovery_point(segment)

    def _note_outcome(self, segment: Segment, end: OffsetPosition, cause: OSError | None) -> None:
        if segment.retired:
            return
        if cause:
            self._note_failed(segment, cause)
        elif end > segment.synced and not segment.sync_failure:
            self._note_synced(segment, end)

    def _note_failed(self, segment: Segment, cause: OSError) -> None:
        segment.sync_failure = cause
        segment.log.drop_cache()  # So that the next recovery reads what the disk really has.

    def _note_synced(self, segment: Segment, end: OffsetPosition) -> None:
        segment.synced, segment.durable = end, max(end, segment.durable)

    def write_recovery_point(self, segment: Segment) -> None:
        segment.recorded = segment.durable if segment.is_copy else segment.synced
        file = segment.recovery_point
        try:
            is_ours = self._files.descriptor_if_open(file) is not None or self._watch.in_place
            if is_ours and not segment.retired:
                recovery_point.write(file, segment.info, segment.recorded)
        except OSError as cause:
            _log.warning("the recovery point stays behind: %s", cause)

    def write_end(self, segment: Segment) -> None:
        """Record the end of a segment whose file has vanished, so its offsets are not reused."""
        segment.close()
        segment.recorded = segment.end
        recovery_point.write(segment.recovery_point, segment.info, segment.end)
        segment.recovery_point.sync()

    def _try_journal(self, segments: Collection[Segment]) -> None:
        small = [s for s in segments if 0 < s.info.size - s.durable.position < _LARGE_BYTES]
        journal = self._journal
        # While the last file is still being retired, this one may grow to twice its size.
        if len(small) < 2 or (journal and journal.size >= 2 * _JOURNAL_BYTES):
            return
        written = {segment: segment.write_gathered() for segment in small}
        if not (small := [segment for segment in small if not segment.sync_failure]):
            return
        journal = self._journal = journal or self._new_journal()
        try:
            journal.commit([_entry(segment, written[segment]) for segment in small])
        except OSError as cause:
            _log.warning("syncing each partition, because the journal failed: %s", cause)
            self._rotate()
            return
        self._covered.update(small)
        for segment in small:
            segment.durable = segment.end
            if segment.is_copy:
                self.write_recovery_point(segment)
        if journal.size >= _JOURNAL_BYTES and not self._retiring:
            self._rotate()

    def _rotate(self) -> None:
        assert self._journal
        if self._covered:
            self._unretired[self._journal] = self._covered
            self._retiring = self._retiring or asyncio.create_task(self._retire())
        else:
            with contextlib.suppress(OSError):  # The journal holds nothing that was acknowledged.
                self._journal.file.remove()
        self._journal, self._covered = None, set()

    async def _retire(self) -> None:
        try:
            while self._unretired:
                journal, covered = next(iter(self._unretired.items()))
                await self._sync_in_thread(covered)
                del self._unretired[journal]
                journal.file.close()
                if not any(each.sync_failure and not each.retired for each in covered):
                    await asyncio.to_thread(Path(journal.file.path).unlink, missing_ok=True)
        except OSError as cause:
            _log.warning("%s", cause)
        finally:
            self._retiring = None

    def tick(self) -> None:
        if journal := self._journal:
            with contextlib.suppress(OSError):
                if not journal.file.is_in_place(journal.size):
                    _log.error("%s; syncing its partitions instead", vanished(journal.file.path))
                    self._rotate()
            if self._journal and time.monotonic() - journal.opened_at >= _JOURNAL_SECONDS:
                self._rotate()

    def close(self) -> None:
        """Remove the journal files whose segments are all synced."""
        if self._retiring:
            self._retiring.cancel()
        journals = self._unretired | ({self._journal: self._covered} if self._journal else {})
        for journal, covered in journals.items():
            if all(each.retired or each.synced >= each.durable for each in covered):
                journal.file.remove()


def failure_of(segment: Segment) -> SyncFailedError:
    assert segment.sync_failure
    cause = segment.sync_failure
    return SyncFailedError(cause.errno, cause.strerror, segment.log.path)


def _entry(segment: Segment, just_written: bytes) -> JournalEntry:
    log_dir, info, position = segment.log_dir, segment.info, segment.durable.position
    batches = memoryview(just_written)
    if len(batches) != info.size - position:  # Not all of them were gathered.
        batches = segment.log.read(position, info.size - position)
    if len(batches) != info.size - position:
        raise OSError(f"{segment.log.path} has become shorter")
    return JournalEntry(
        log_dir.topic_id, log_dir.partition, info.id, position, info.end_offset, batches
    )
