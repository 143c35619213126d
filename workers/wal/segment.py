"""One segment: a file of whole batches that cover a range of offsets, and its index."""

import asyncio
import errno
import os
from typing import Protocol

from tailrace._limits import KIB, MIB
from tailrace._records.layout import BatchHeader
from workers.wal import watermark
from workers.wal.files import NO_SPACE, File, OpenFiles
from workers.wal.index import INTERVAL_BYTES, Entry, Index
from workers.wal.manifest import Home, SegmentInfo, now_ms
from workers.wal.watermark import Mark

_KINDS = (".log", ".index", ".timeindex")
_FIRST_STEP_BYTES = 16 * KIB
_LARGEST_STEP_BYTES = 16 * MIB


class Held(Protocol):
    """A segment that is not in the bucket: on this disk, or in copies on a cluster's nodes."""

    retired: bool

    @property
    def info(self) -> SegmentInfo: ...
    @property
    def end(self) -> Mark: ...
    @property
    def durable(self) -> Mark: ...
    def retire(self) -> None: ...


class Segment:
    def __init__(
        self, files: OpenFiles, home: Home, info: SegmentInfo, *, draft: bool = False
    ) -> None:
        suffix = info.draft_suffix if draft else ""
        self.home = home
        self.info = info
        """Always exact here, unlike its copy in the manifest."""
        self.files = [File(files, f"{home.folder}/{info.stem}{kind}{suffix}") for kind in _KINDS]
        self.log = self.files[0]
        self.index = Index(self.files[1:], info.id, info.base_offset)
        self.watermark = File(files, f"{home.folder}/{watermark.FILE_NAME}")
        self.reindexing: asyncio.Task[None] | None = None
        self.reindexed = False
        self.synced = self.end
        """How far its own file is."""
        self.durable = self.end
        """How far it is synced, there or in the journal."""
        self.sync_failure: OSError | None = None
        self.was_torn = False
        self.is_copy = False
        """Then its watermark follows each commit at once, the journal's too."""
        self.retired = False
        """Its paths may be another segment's now."""
        self._allocated_bytes = 0

    @property
    def end(self) -> Mark:
        return Mark(self.info.size, self.info.end_offset)

    def append(self, batch: memoryview, header: BatchHeader, full_bytes: int) -> None:
        """Write a stamped batch. If this fails, the segment is as it was."""
        info = self.info
        self.write(batch, full_bytes)
        self.note_written(len(batch), header.last_offset_delta + 1, header.max_timestamp_ms)
        info.records += header.records
        info.written_ms = now_ms()

    def write(self, batches: memoryview, full_bytes: int) -> None:
        """After the end. They count only once they are noted."""
        if self.info.size + len(batches) > self._allocated_bytes:
            self._allocate(self.info.size + len(batches), full_bytes)
        self.log.write(self.info.size, batches)

    def note_written(self, size: int, offsets: int, max_timestamp_ms: int) -> None:
        """Take in one batch that follows the end, or several that have INTERVAL_BYTES at most."""
        info = self.info
        indexed = info.size + size - self.index.last_position <= INTERVAL_BYTES
        if not indexed and not self.reindexing:
            self.index.add(Entry(info.end_offset, info.max_timestamp_ms, info.size))
        info.size += size
        info.end_offset += offsets
        info.max_timestamp_ms = max(info.max_timestamp_ms, max_timestamp_ms)

    def _allocate(self, needed_bytes: int, full_bytes: int) -> None:
        # A sync of a file that need not grow is a third faster. Steps double, so that a small
        # partition takes little disk.
        size = self.info.size
        step = min(max(size, _FIRST_STEP_BYTES), _LARGEST_STEP_BYTES)
        self._allocated_bytes = max(needed_bytes, min(size + step, full_bytes))
        try:
            os.posix_fallocate(self.log.descriptor(), size, self._allocated_bytes - size)
        except OSError as cause:
            self._allocated_bytes = needed_bytes  # The write may fit where the step does not.
            if cause.errno not in (*NO_SPACE, errno.EOPNOTSUPP):
                raise

    def trim(self) -> None:
        """Give back the space after the last batch, and write out the index."""
        if self.log.size() > self.info.size:
            self.log.truncate(self.info.size)
        self._allocated_bytes = 0
        self.index.flush()

    def close(self) -> None:
        """Give back its descriptors. They are opened again as they are needed."""
        for file in (*self.files, self.watermark):
            file.close()

    def retire(self) -> None:
        self.retired = True
        if self.reindexing:
            self.reindexing.cancel()
            self.reindexing = None
        self.close()
