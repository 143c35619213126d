"""One segment: a file of whole batches that cover a range of offsets, and its index."""

import asyncio
import errno
import os
from pathlib import Path

from tailrace._limits import KIB, MIB
from tailrace._records.layout import BatchHeader
from workers.wal import watermark
from workers.wal.files import File, OpenFiles
from workers.wal.index import INTERVAL_BYTES, Entry, Index
from workers.wal.manifest import SegmentInfo
from workers.wal.watermark import Mark

_FIRST_STEP_BYTES = 16 * KIB
_LARGEST_STEP_BYTES = 16 * MIB


class Segment:
    def __init__(self, files: OpenFiles, folder: Path, info: SegmentInfo) -> None:
        stem = f"{folder}/{info.base_offset:020d}"
        self.info = info
        """Always exact here, unlike its copy in the manifest."""
        self.log = File(files, stem + ".log")
        self.index = Index(files, stem, info.id, info.base_offset)
        self.reindexing: asyncio.Task[None] | None = None
        self.reindexed = False
        self.watermark = File(files, f"{folder}/{watermark.FILE_NAME}")
        self.synced = self.end
        self._allocated_bytes = 0

    @property
    def end(self) -> Mark:
        return Mark(self.info.size, self.info.end_offset)

    def append(self, batch: memoryview, header: BatchHeader, full_bytes: int) -> None:
        """Write a stamped batch. If this fails, the segment is as it was."""
        info = self.info
        if info.size + len(batch) > self._allocated_bytes:
            self._allocate(info.size + len(batch), full_bytes)
        self.log.write(info.size, batch)
        if info.size - self.index.last_position >= INTERVAL_BYTES and not self.reindexing:
            self.index.add(Entry(info.end_offset, info.max_timestamp_ms, info.size))
        info.size += len(batch)
        info.end_offset += header.last_offset_delta + 1
        info.max_timestamp_ms = max(info.max_timestamp_ms, header.max_timestamp_ms)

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
            if cause.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EOPNOTSUPP):
                raise

    def trim(self) -> None:
        """Give back the space after the last batch, and write out the index."""
        if self.log.size() > self.info.size:
            self.log.truncate(self.info.size)
        self._allocated_bytes = 0
        self.index.flush()

    def close(self) -> None:
        if self.reindexing:
            self.reindexing.cancel()
        self.log.close()
        self.index.close()
        self.watermark.close()
