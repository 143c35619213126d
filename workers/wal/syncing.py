"""Makes appends durable, with a number of syncs that does not grow with that of the partitions.

A round that wrote to one or two segments syncs them. Any other round copies its small appends into
the journal, and syncs that. Those segments are synced later, in a thread, and only then is the
journal's file removed. A segment whose appends the journal does not take is synced itself.
"""

import asyncio
import contextlib
import ctypes
import functools
import logging
import os
import re
import time
from collections.abc import Collection
from pathlib import Path

from tailrace._limits import KIB, MIB
from workers.wal import watermark
from workers.wal.files import OpenFiles
from workers.wal.journal import Entry, JournalFile
from workers.wal.segment import Segment
from workers.wal.watermark import Mark

_DIRECT_SEGMENTS = 2
_LARGE_BYTES = 256 * KIB
"""To write this much twice costs more than a sync of its own."""
_JOURNAL_BYTES = 64 * MIB
_JOURNAL_SECONDS = 30.0
_FEW_FILES = 16
_WATERMARK_DELAY_SECONDS = 1.0
_SYNCFS_REPORTS_ERRORS = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 8)
_log = logging.getLogger(__name__)


class SyncFailedError(OSError):
    """The disk may lack bytes that the cache still shows. Trying again would hide that."""


class Syncer:
    def __init__(self, files: OpenFiles, journals: Path, worker: int) -> None:
        self._new_journal = functools.partial(JournalFile, files, journals, worker)
        self._journals = journals
        self._journal: JournalFile | None = None
        self._covered: set[Segment] = set()
        """The segments that rely on `_journal`."""
        self._retiring: asyncio.Task[None] | None = None
        self._unretired: dict[JournalFile, set[Segment]] = {}
        self._unmarked: dict[Segment, float] = {}
        """When each segment whose watermark trails was last synced."""

    def commit(self, segments: Collection[Segment]) -> dict[Segment, SyncFailedError]:
        """Make all that was appended to these segments durable. Return those where it failed."""
        if len(segments) > _DIRECT_SEGMENTS:
            self._try_journal(segments)
        failures = {}
        for segment in segments:
            try:
                if segment.durable != segment.end or segment.sync_failure:
                    self.sync(segment)
            except SyncFailedError as failure:
                failures[segment] = failure
        return failures

    def sync(self, segment: Segment) -> None:
        if segment.synced != segment.end and not segment.sync_failure:
            try:
                segment.log.sync()
            except OSError as cause:
                self._note_failed(segment, cause)
            else:
                self._note_synced(segment, segment.end)
        _raise_failure(segment)

    async def sync_aside(self, segment: Segment) -> None:
        """Like `sync`, in a thread, while appends go on."""
        await self._sync_in_thread([segment])
        _raise_failure(segment)

    async def _sync_in_thread(self, segments: Collection[Segment]) -> None:
        ends = {each: each.end for each in segments if not each.retired and each.synced != each.end}
        paths = [segment.log.path for segment in ends]
        causes = await asyncio.to_thread(_sync_files, paths, self._journals)
        for (segment, end), path in zip(ends.items(), paths, strict=True):
            if segment.retired:
                continue
            if path in causes:
                self._note_failed(segment, causes[path])
            elif end > segment.synced and not segment.sync_failure:
                self._note_synced(segment, end)

    def _note_failed(self, segment: Segment, cause: OSError) -> None:
        segment.sync_failure = cause
        segment.log.drop_cache()  # So that the next recovery reads what the disk really has.

    def _note_synced(self, segment: Segment, end: Mark) -> None:
        # The newest write is marked a moment later. Until then, damage to it counts as a tear.
        if segment in self._unmarked:
            self.mark(segment)
        segment.synced, segment.durable = end, max(end, segment.durable)
        self._unmarked[segment] = time.monotonic()

    def mark(self, segment: Segment) -> None:
        self._unmarked.pop(segment, None)
        try:
            if not segment.retired:
                end = segment.durable if segment.is_copy else segment.synced
                watermark.write(segment.watermark, segment.info, end)
        except OSError as cause:
            _log.warning("the watermark stays behind: %s", cause)

    def _try_journal(self, segments: Collection[Segment]) -> None:
        small = [s for s in segments if 0 < s.info.size - s.durable.position < _LARGE_BYTES]
        journal = self._journal
        # While the last file is still being retired, this one may grow to twice its size.
        if len(small) < 2 or (journal and journal.size >= 2 * _JOURNAL_BYTES):
            return
        journal = self._journal = journal or self._new_journal()
        try:
            journal.commit(list(map(_entry, small)))
        except OSError as cause:
            _log.warning("syncing each partition, because the journal failed: %s", cause)
            self._rotate()
            return
        self._covered.update(small)
        for segment in small:
            segment.durable = segment.end
        if journal.size >= _JOURNAL_BYTES and not self._retiring:
            self._rotate()

    def _rotate(self) -> None:
        assert self._journal
        if self._covered:
            self._unretired[self._journal] = self._covered
            self._retiring = self._retiring or asyncio.create_task(self._retire())
        else:
            with contextlib.suppress(OSError):  # It holds nothing that was acknowledged.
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
        now = time.monotonic()
        due = now - _WATERMARK_DELAY_SECONDS
        for segment in [each for each, synced_at in self._unmarked.items() if synced_at <= due]:
            self.mark(segment)
        if self._journal and now - self._journal.opened_at >= _JOURNAL_SECONDS:
            self._rotate()

    def close(self) -> None:
        """Remove the journal files whose segments are all synced."""
        if self._retiring:
            self._retiring.cancel()
        journals = self._unretired | ({self._journal: self._covered} if self._journal else {})
        for journal, covered in journals.items():
            if all(each.retired or each.synced >= each.durable for each in covered):
                journal.file.remove()


def _raise_failure(segment: Segment) -> None:
    if cause := segment.sync_failure:
        raise SyncFailedError(cause.errno, cause.strerror, segment.log.path)


def _entry(segment: Segment) -> Entry:
    home, info, position = segment.home, segment.info, segment.durable.position
    batches = segment.log.read(position, info.size - position)
    if len(batches) != info.size - position:
        raise OSError(f"{segment.log.path} has become shorter")
    return Entry(home.topic_id, home.partition, info.id, position, info.end_offset, batches)


def _sync_files(paths: list[str], beside: Path) -> dict[str, OSError]:
    """Return the failures. This blocks, and opens descriptors of its own, for a thread."""
    if len(paths) > _FEW_FILES and _SYNCFS_REPORTS_ERRORS and _sync_file_system(paths, beside):
        return {}
    failures = {}
    for path in paths:
        try:
            with open(path, "rb", buffering=0) as file:
                os.fdatasync(file.fileno())
        except OSError as cause:
            failures[path] = cause
    return failures


def _sync_file_system(paths: list[str], beside: Path) -> bool:
    try:
        descriptor = os.open(beside, os.O_RDONLY)
        try:
            all_here = {os.stat(path).st_dev for path in paths} == {os.fstat(descriptor).st_dev}
            return all_here and ctypes.CDLL(None).syncfs(descriptor) == 0
        finally:
            os.close(descriptor)
    except OSError:
        return False
