"""All of one worker's segment files. It takes stamped batches, and knows nothing of producers."""

import asyncio
import contextlib
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from tailrace._errors import DiskFullError, StorageError
from tailrace._limits import KIB, format_bytes
from tailrace._records.layout import BatchHeader
from workers import durable
from workers.api.data_directory import DataDirectory
from workers.api.extents import Extent
from workers.api.settings import ZERO_COPY, BrokerSettings
from workers.wal import manifest, watermark
from workers.wal.files import OpenFiles
from workers.wal.index import IndexDamagedError
from workers.wal.manifest import Manifest, SegmentInfo
from workers.wal.reader import Run, SegmentReader
from workers.wal.recovery import recover
from workers.wal.segment import Segment
from workers.wal.watermark import Mark

Found = TypeVar("Found")

_SMALLEST_EXTENT_BYTES = 64 * KIB
"""Less than this is cheaper to copy than to map."""
_WATERMARK_DELAY_SECONDS = 1.0
_FREE_SPACE_SECONDS = 0.01
_SLICE_SECONDS = 0.001
_log = logging.getLogger(__name__)


class SyncFailedError(OSError):
    """The disk may lack bytes that the cache still shows. Trying again would hide that."""


class SegmentStore:
    def __init__(self, settings: BrokerSettings) -> None:
        self.directory = DataDirectory(settings.data_directory)
        self._mapped = settings.storage_mode == ZERO_COPY
        self._min_free_bytes = settings.min_free_bytes
        self._files = OpenFiles()
        self._unmarked: dict[Segment, float] = {}
        """When each segment whose watermark trails was last synced."""
        self._free_bytes = 0
        self._free_known_until = 0.0

    # Folders

    def load_manifest(self, folder: Path) -> Manifest | None:
        found = durable.load(folder / manifest.FILE_NAME, Manifest)
        if found is None and any(log.stat().st_size for log in folder.glob("*.log")):
            raise StorageError(f"{folder} has segments but no manifest; restore it from a backup")
        return found

    def save_manifest(self, folder: Path, listing: Manifest) -> None:
        durable.save(folder / manifest.FILE_NAME, listing)

    def open(self, folder: Path, info: SegmentInfo) -> Segment:
        segment = Segment(self._files, folder, info)
        if not info.sealed:
            recover(segment, watermark.read(segment.watermark, info.id))
            self._mark(segment, segment.synced)
        return segment

    def create(self, folder: Path, base_offset: int) -> Segment:
        """Make an empty segment. Saving the manifest that lists it makes its name durable."""
        if not folder.is_dir():
            try:
                durable.make_folder(folder)
            except FileNotFoundError:  # Another worker has just removed the topic's empty folder.
                durable.make_folder(folder)
        salt = int.from_bytes(os.urandom(6))
        info = SegmentInfo(salt, base_offset, base_offset, created_ms=int(time.time() * 1000))
        segment = Segment(self._files, folder, info)
        segment.log.remove()
        segment.index.clear()
        segment.log.create()
        return segment

    def discard(self, folder: Path) -> None:
        """Remove a deleted partition's folder: from its place at once, from the disk soon."""
        try:
            folder.rename(self.directory.trash / os.urandom(8).hex())
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            folder.parent.rmdir()

    def empty_trash(self) -> None:
        """This blocks, so it is for a thread."""
        for folder in self.directory.trash.glob("*"):
            shutil.rmtree(folder, ignore_errors=True)

    # Writing

    def check_space(self, needed_bytes: int) -> None:
        now = time.monotonic()
        if now >= self._free_known_until or self._free_bytes < self._min_free_bytes + needed_bytes:
            self._free_bytes = shutil.disk_usage(self.directory.root).free
            self._free_known_until = now + _FREE_SPACE_SECONDS
        if self._free_bytes < self._min_free_bytes:
            raise DiskFullError(
                f"the broker's disk has {format_bytes(self._free_bytes)} free, which is below "
                f"min_free_bytes ({format_bytes(self._min_free_bytes)})"
            )
        self._free_bytes -= needed_bytes

    def append(self, segment: Segment, batch: memoryview, header: BatchHeader, full: int) -> None:
        segment.append(batch, header, full)

    def sync(self, segments: Iterable[Segment]) -> dict[Segment, SyncFailedError]:
        """Make all that was appended to these segments durable. Return those where it failed."""
        failures = {}
        for segment in segments:
            try:
                self._sync_now(segment)
            except SyncFailedError as failure:
                failures[segment] = failure
        return failures

    def _sync_now(self, segment: Segment) -> None:
        if segment.synced != segment.end:
            _sync(segment.log.path, segment.log.descriptor)
            self._note_synced(segment, segment.end)

    async def sync_aside(self, segment: Segment) -> None:
        """Like `sync`, in a thread, while appends go on."""
        end = segment.end
        await asyncio.to_thread(_sync_by_path, segment.log.path)
        if end > segment.synced:
            self._note_synced(segment, end)

    def _note_synced(self, segment: Segment, end: Mark) -> None:
        # The newest write is marked a moment later. Until then, damage to it counts as a tear.
        if self._unmarked.pop(segment, None) is not None:
            self._mark(segment, segment.synced)
        segment.synced = end
        self._unmarked[segment] = time.monotonic()

    def _mark(self, segment: Segment, mark: Mark) -> None:
        try:
            watermark.write(segment.watermark, segment.info.id, mark)
        except OSError as cause:
            _log.warning("the watermark stays behind: %s", cause)

    def finish(self, segment: Segment) -> None:
        """Leave the segment's files exact and synced, for a roll or a stop."""
        self._sync_now(segment)
        segment.trim()
        self._unmarked.pop(segment, None)
        self._mark(segment, segment.synced)

    def close(self, segment: Segment) -> None:
        self._unmarked.pop(segment, None)
        segment.close()

    def tick(self) -> None:
        """To be called about once a second."""
        self._files.mappings.drop_idle()
        due = time.monotonic() - _WATERMARK_DELAY_SECONDS
        for segment in [each for each, synced_at in self._unmarked.items() if synced_at <= due]:
            del self._unmarked[segment]
            self._mark(segment, segment.synced)

    # Reading

    async def search(self, segment: Segment, look: Callable[[SegmentReader], Found]) -> Found:
        """Return what `look` finds in the segment, after rebuilding its index if need be."""
        if not segment.reindexing:
            try:
                return look(SegmentReader(segment, mapped=self._mapped))
            except IndexDamagedError:
                _log.warning("rebuilding the index of %s", segment.log.path)
                segment.reindexing = asyncio.create_task(_reindex(segment))
        await asyncio.wait([segment.reindexing])
        try:
            return look(SegmentReader(segment, mapped=self._mapped))
        except IndexDamagedError:
            raise StorageError(f"the index of {segment.log.path} cannot be rebuilt") from None

    def shareable(self, segment: Segment, run: Run) -> memoryview | Extent:
        """The cheapest form in which a front can take an intact run."""
        assert run.data
        if self._mapped and len(run.data) >= _SMALLEST_EXTENT_BYTES:
            return segment.log.extent(run.start.position, len(run.data))
        return run.data


async def _reindex(segment: Segment) -> None:
    try:
        pause_at = time.monotonic() + _SLICE_SECONDS
        for _ in SegmentReader(segment, mapped=True).reindex(segment.index.clear()):
            if time.monotonic() >= pause_at:
                await asyncio.sleep(0)
                pause_at = time.monotonic() + _SLICE_SECONDS
        segment.index.flush()
        segment.reindexed = True
    except (OSError, IndexDamagedError):
        _log.exception("the index of %s cannot be rebuilt", segment.log.path)
    finally:
        segment.reindexing = None


def _sync(path: str, open_it: Callable[[], int]) -> None:
    descriptor = None
    try:
        os.fdatasync(descriptor := open_it())
    except OSError as cause:
        if descriptor is not None:  # So that the next recovery reads what the disk really has.
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        raise SyncFailedError(cause.errno, cause.strerror, path) from None


def _sync_by_path(path: str) -> None:
    # A descriptor of its own, which is told of a failure even if another has been told first.
    with contextlib.ExitStack() as stack:
        _sync(path, lambda: stack.enter_context(open(path, "rb", buffering=0)).fileno())
