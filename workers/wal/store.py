"""All of one worker's segment files. It takes stamped batches, and knows nothing of producers."""

import asyncio
import contextlib
import logging
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from tailrace._errors import StorageError
from tailrace._limits import MIB
from tailrace._records import layout
from tailrace._records.layout import BatchHeader
from workers import durable
from workers.api.data_directory import DataDirectory
from workers.api.extents import Extent
from workers.api.settings import ZERO_COPY, BrokerSettings
from workers.pacing import Pacer
from workers.wal.files import ColdError, File, OpenFiles, load_range
from workers.wal.folders import Folders
from workers.wal.index import IndexDamagedError
from workers.wal.manifest import Home, SegmentInfo
from workers.wal.reader import SMALLEST_MAPPED_BYTES, Run, SegmentReader
from workers.wal.recovery import recover
from workers.wal.segment import Segment
from workers.wal.syncing import Syncer
from workers.wal.watermark import Mark

Found = TypeVar("Found")

_COLD_TRIES = 8
"""After loading this many ranges for one search, read the rest in the round."""
_log = logging.getLogger(__name__)


class SegmentGoneError(Exception):
    """The segment was removed or replaced while it was being read."""


class SegmentStore:
    def __init__(self, settings: BrokerSettings, worker: int) -> None:
        directory = DataDirectory(settings.data_directory)
        self._files = OpenFiles()
        self._mapped = settings.storage_mode == ZERO_COPY
        self.folders = Folders(directory, settings.min_free_bytes)
        self.syncer = Syncer(self._files, directory.journals, worker)

    def open(self, home: Home, info: SegmentInfo) -> Segment:
        segment = Segment(self._files, home, info)
        if not info.sealed and recover(segment):
            self.syncer.mark(segment)
        return segment

    def create(
        self, home: Home, base_offset: int, *, draft: bool = False, segment_id: int = 0
    ) -> Segment:
        """Make an empty segment, whose name is durable before a manifest lists it."""
        self.folders.make(home)
        info = SegmentInfo.new(base_offset)
        info.id = segment_id or info.id
        segment = Segment(self._files, home, info, draft=draft)
        segment.log.remove()
        segment.index.clear()
        segment.log.create()
        if not draft:
            durable.sync_folder(home.folder)
        return segment

    def batches(self, segment: Segment, at: Mark) -> Iterator[tuple[BatchHeader, memoryview]]:
        """The intact batches from there on. This blocks: it is for opening a partition."""
        reader = SegmentReader(segment, mapped=True)
        while at.offset < segment.info.end_offset:
            try:
                run = reader.step(at, segment.info.end_offset, MIB)
            except IndexDamagedError:
                max(reader.reindex(segment.index.clear()))
                run = reader.step(at, segment.info.end_offset, MIB)
            yield from layout.split(run.data or memoryview(b""))
            at = run.end

    def file(self, home: Home, name: str) -> File:
        return File(self._files, f"{home.folder}/{name}")

    def finish(self, segment: Segment) -> None:
        """Leave the segment's files exact and synced, for a roll or a stop."""
        self.syncer.sync(segment)
        segment.trim()
        self.syncer.mark(segment)
        segment.close()

    def remove(self, segment: Segment) -> None:
        """For a segment that the manifest does not list any more."""
        segment.retire()
        for file in segment.files:
            self.folders.discard(Path(file.path))
        self.folders.empty_trash()

    def promote(self, draft: Segment) -> None:
        """Give a listed draft its plain name. If that fails, the next start will."""
        draft.close()
        for file in draft.files:
            with contextlib.suppress(OSError):
                plain = file.path.removesuffix(draft.info.draft_suffix)
                Path(file.path).replace(plain)
                file.path = plain

    def tick(self) -> None:
        """To be called about once a second."""
        self._files.mappings.drop_idle()
        self.syncer.tick()
        self.folders.empty_trash()
        self.folders.keep_reserve()

    async def search(self, segment: Segment, look: Callable[[SegmentReader], Found]) -> Found:
        """Return what `look` finds in the segment. It is called again until it gets through.

        Meanwhile a thread loads what is not in the page cache, and a bad index is rebuilt.
        """
        rebuilt, loads = False, 0
        while True:
            if segment.reindexing:
                await asyncio.wait([segment.reindexing])
            if segment.retired:
                raise SegmentGoneError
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
        """The cheapest form in which a front can take an intact run."""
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
