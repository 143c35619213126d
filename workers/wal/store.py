"""All of one worker's segment files. The store takes stamped batches, and ignores producers."""

import asyncio
import contextlib
import logging
import mmap
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from tailrace._protocol.errors import StorageError
from tailrace._protocol.limits import MIB
from tailrace._protocol.records import layout
from tailrace._protocol.records.layout import BatchHeader
from tailrace.workers import durable, steps
from tailrace.workers.api.data_directory import DataDirectory
from tailrace.workers.api.extents import Extent
from tailrace.workers.api.settings import ZERO_COPY, BrokerSettings
from tailrace.workers.pacing import Pacer
from tailrace.workers.steps import FileSteps
from tailrace.workers.wal.files import ColdError, File, OpenFiles, load_range
from tailrace.workers.wal.folders import Folders
from tailrace.workers.wal.index import IndexDamagedError
from tailrace.workers.wal.manifest import LogDir, SegmentInfo
from tailrace.workers.wal.reader import SMALLEST_MAPPED_BYTES, Run, SegmentReader
from tailrace.workers.wal.recovery import recover
from tailrace.workers.wal.recovery_point import OffsetPosition
from tailrace.workers.wal.segment import Segment
from tailrace.workers.wal.syncing import Syncer

Found = TypeVar("Found")

_COLD_TRIES = 8
"""After a thread has loaded this many ranges for one search, the loop reads the rest itself."""
_log = logging.getLogger(__name__)


class SegmentGoneError(Exception):
    """The segment was removed or replaced while it was being read."""


class SegmentStore:
    def __init__(self, settings: BrokerSettings, worker: int) -> None:
        self.worker, self.workers = worker, settings.workers
        directory = DataDirectory(settings.data_directory)
        self._files = OpenFiles()
        self._mapped = settings.storage_mode == ZERO_COPY
        self.folders = Folders(directory, settings.min_free_bytes)
        self.syncer = Syncer(self._files, self.folders.watch, directory.journals, worker)

    def open(self, log_dir: LogDir, info: SegmentInfo) -> Segment:
        with self.opening(log_dir, info) as (segment, work):
            steps.run(work)
        return segment

    @contextlib.contextmanager
    def opening(self, log_dir: LogDir, info: SegmentInfo) -> Iterator[tuple[Segment, FileSteps]]:
        """Open a segment. It is usable once the steps have run and this context has exited."""
        segment = Segment(self._files, log_dir, info)
        is_behind, work = (False, steps.nothing()) if info.sealed else recover(segment)
        yield segment, work
        if is_behind:
            self.syncer.write_recovery_point(segment)

    def create_cleaned(self, log_dir: LogDir, base_offset: int) -> Segment:
        """Create an empty cleaned segment, beside the segments that it will replace."""
        self.folders.make(log_dir)
        self.make_files(segment := self.new_segment(log_dir, base_offset, cleaned=True))
        return segment

    def new_segment(
        self, log_dir: LogDir, base_offset: int, *, cleaned: bool = False, segment_id: int = 0
    ) -> Segment:
        """Return an empty segment that has no files yet."""
        info = SegmentInfo.new(base_offset)
        info.id = segment_id or info.id
        return Segment(self._files, log_dir, info, cleaned=cleaned)

    def make_files(self, segment: Segment) -> None:
        """Create the files, unsynced, over any that a crash has left. A thread may call this."""
        for file in segment.files:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(file.path)
        durable.write_file(segment.log.path)

    def batches(
        self, segment: Segment, at: OffsetPosition
    ) -> Iterator[tuple[BatchHeader, memoryview]]:
        """Yield the intact batches from `at` on. This blocks: it is for opening a partition."""
        reader = SegmentReader(segment, mapped=True)
        for run in reader.runs_from(at, lambda: max(reader.reindex(segment.index.clear()))):
            yield from layout.split(run.data or memoryview(b""))

    def file(self, log_dir: LogDir, name: str) -> File:
        return File(self._files, f"{log_dir.path}/{name}")

    def finish(self, segment: Segment) -> None:
        """Run the steps of `finishing` now. This blocks."""
        steps.run(self.finishing(segment))

    def finishing(self, segment: Segment) -> FileSteps:
        """Leave the segment's files exact and synced, for a stop. These steps run on the loop."""
        with self.syncer.syncing(segment) as sync:
            yield from sync
        segment.trim()
        self.syncer.write_recovery_point(segment)
        segment.close()

    def remove(self, segment: Segment) -> None:
        """Remove the files of a segment that the manifest no longer lists."""
        segment.retire()
        for file in segment.files:
            self.folders.discard(Path(file.path))
        self.folders.empty_trash()

    def promote(self, cleaned: Segment) -> None:
        """Give a listed cleaned segment its plain name. If that fails, the next start does it."""
        cleaned.close()
        for file in cleaned.files:
            with contextlib.suppress(OSError):
                plain = file.path.removesuffix(cleaned.info.cleaned_suffix)
                Path(file.path).replace(plain)
                file.path = plain

    def tick(self) -> None:
        """To be called about once a second."""
        self._files.mappings.drop_idle()
        if self.folders.watch.problem or not self.folders.watch.in_place:
            return
        self.folders.keep_folders()
        self.syncer.tick()
        self.folders.empty_trash()
        self.folders.keep_reserve()

    async def search(self, segment: Segment, look: Callable[[SegmentReader], Found]) -> Found:
        """Return what `look` finds in the segment, calling it again until it succeeds.

        Meanwhile a thread loads what is not in the page cache, and a bad index is rebuilt.
        """
        rebuilt, loads = False, 0
        while True:
            if segment.reindexing:
                await asyncio.wait([segment.reindexing])
            if segment.retired:
                raise SegmentGoneError
            segment.write_gathered()
            self._files.refuse_cold = loads < _COLD_TRIES
            try:
                return look(SegmentReader(segment, mapped=self._mapped))
            except ColdError as cold:
                wanted = cold.args
            except IndexDamagedError:
                if rebuilt:
                    raise StorageError(
                        f"the index of {segment.log.path} cannot be rebuilt"
                    ) from None
                _log.warning("rebuilding the index of %s", segment.log.path)
                segment.reindexing, rebuilt = asyncio.create_task(_reindex(segment)), True
                continue
            finally:
                self._files.refuse_cold = False
            loads += 1
            await asyncio.to_thread(load_range, *wanted)

    def shareable(self, segment: Segment, run: Run) -> memoryview | Extent:
        """Return an intact run in the form that is cheapest to pass to a front."""
        assert run.data
        if not isinstance(run.data.obj, mmap.mmap):
            return run.data
        if len(run.data) >= SMALLEST_MAPPED_BYTES:
            return segment.log.extent(run.start.position, len(run.data))
        return memoryview(bytes(run.data))  # A view would keep its mapping's descriptor open.


async def _reindex(segment: Segment) -> None:
    pacer, loaded = Pacer(), 0
    try:
        for _ in SegmentReader(segment, mapped=True).reindex(segment.index.clear()):
            if segment.index.last_position + MIB >= loaded:
                loaded = segment.index.last_position + 4 * MIB
                await asyncio.to_thread(load_range, segment.log.path, loaded - 4 * MIB, 4 * MIB)
            await pacer.breathe()
        segment.index.flush()
        segment.reindexed = True
    except (OSError, IndexDamagedError):
        _log.exception("the index of %s cannot be rebuilt", segment.log.path)
    finally:
        segment.reindexing = None
