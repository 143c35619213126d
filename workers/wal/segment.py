"""One segment: a file of whole batches that cover a range of offsets, and its index.

Small appends are *gathered* in memory, and written together. Until `write_gathered` the file lacks
them, so whatever reads up to the end, syncs or acknowledges must call that first.
"""

import asyncio
import errno
import os
from typing import Protocol

from tailrace._protocol.limits import KIB, MIB
from tailrace.workers.wal import recovery_point
from tailrace.workers.wal.files import NO_SPACE, File, OpenFiles
from tailrace.workers.wal.index import INTERVAL_BYTES, Index, IndexEntry
from tailrace.workers.wal.manifest import LogDir, SegmentInfo
from tailrace.workers.wal.recovery_point import OffsetPosition
from tailrace.workers.wal.zeroing import Zeroing

_KINDS = (".log", ".index", ".timeindex")
_FIRST_STEP_BYTES = 16 * KIB
_LARGEST_STEP_BYTES = 16 * MIB
_GATHERED_BATCH_BYTES = 64 * KIB
"""To copy a larger batch costs more than a write of its own."""
MAX_GATHERED_BYTES = 256 * KIB
_AMPLE_BYTES = 16 * MIB
"""With less to spare nothing is gathered, since on a copy-on-write file system even a write to
allocated space can find the disk full."""


class LocalSegment(Protocol):
    """A segment that is not in the bucket: on this disk, or in copies on a cluster's nodes."""

    retired: bool

    @property
    def info(self) -> SegmentInfo: ...
    @property
    def end(self) -> OffsetPosition: ...
    @property
    def durable(self) -> OffsetPosition: ...
    def retire(self) -> None: ...


class Segment:
    def __init__(
        self, files: OpenFiles, log_dir: LogDir, info: SegmentInfo, *, cleaned: bool = False
    ) -> None:
        suffix = info.cleaned_suffix if cleaned else ""
        self.log_dir = log_dir
        self.info = info
        """Always exact, unlike the copy in the manifest."""
        self.files = [File(files, f"{log_dir.path}/{info.stem}{kind}{suffix}") for kind in _KINDS]
        self.log = self.files[0]
        self.index = Index(self.files[1:], info.id, info.base_offset)
        self.recovery_point = File(files, f"{log_dir.path}/{recovery_point.FILE_NAME}")
        self.reindexing: asyncio.Task[None] | None = None
        self.reindexed = False
        self.synced = self.end
        """How far the segment's own file is synced."""
        self.durable = self.end
        """How far the segment is synced, in its own file or in the journal."""
        self.recorded = OffsetPosition(0, 0)
        """The recovery point that this object has last written."""
        self.sync_failure: OSError | None = None
        """Why the file may lack bytes below the end: a sync or a gathered write has failed."""
        self.was_torn = False
        self.is_copy = False
        """A cluster's copy moves its recovery point with each commit, the journal's too."""
        self.retired = False
        """True once the segment is removed. Its paths may then be another segment's."""
        self._descriptor_if_open = files.descriptor_if_open
        self.gathered_bytes = 0
        self._gathered: list[bytes] = []
        self._allocated_bytes = 0
        self.zeroing = Zeroing()

    @property
    def end(self) -> OffsetPosition:
        return tuple.__new__(OffsetPosition, (self.info.size, self.info.end_offset))

    def write(self, batches: memoryview, full_bytes: int, spare_bytes: int) -> None:
        """Write or gather batches after the end. Call `note_written` next, unless this fails.

        The file is allocated ahead up to `full_bytes`, and the disk has `spare_bytes` to spare.
        Batches are gathered only once their space is allocated, so a full disk shows here.
        """
        size, length = self.info.size, len(batches)
        if size + length > self._allocated_bytes:
            self._allocate(size + length, full_bytes)
        has_space = size + length <= self._allocated_bytes and spare_bytes >= _AMPLE_BYTES
        gathers = has_space and length < _GATHERED_BATCH_BYTES and not self.reindexing
        if not gathers or self.gathered_bytes + length > MAX_GATHERED_BYTES:
            self.write_gathered()
        if gathers:
            if self._descriptor_if_open(self.log) is None:
                self.log.descriptor()  # An open that failed later could not be undone.
            self._gathered.append(bytes(batches))
            self.gathered_bytes += length
        else:
            self.log.write(size, batches)

    def write_gathered(self) -> bytes:
        """Write what is gathered, and return it. A failure shows in `sync_failure`."""
        if not self.gathered_bytes:
            return b""
        batches, self.gathered_bytes = b"".join(self._gathered), 0
        self._gathered.clear()
        try:
            self.log.write(self.info.size - len(batches), batches)
        except OSError as cause:  # The batches have their offsets, so this cannot be undone.
            self.sync_failure = self.sync_failure or cause
        return batches

    def zero_ahead(self) -> None:
        """Prepare the space after the end for more rounds like the one that is to be synced."""
        size = self.info.size
        self.zeroing.extend(self.log, size, size - self.durable.position, self._allocated_bytes)

    def note_written(self, size: int, offsets: int, max_timestamp_ms: int) -> None:
        """Move the end past one batch, or past several of at most INTERVAL_BYTES in all."""
        info = self.info
        indexed = info.size + size - self.index.last_position <= INTERVAL_BYTES
        if not indexed and not self.reindexing:
            self.index.add(IndexEntry(info.end_offset, info.max_timestamp_ms, info.size))
        info.size += size
        info.end_offset += offsets
        info.max_timestamp_ms = max(info.max_timestamp_ms, max_timestamp_ms)

    def _allocate(self, needed_bytes: int, full_bytes: int) -> None:
        # A sync of a file that need not grow is a third faster. Steps double, so that a small
        # partition takes little disk.
        size = self.info.size
        step = min(max(size, _FIRST_STEP_BYTES), _LARGEST_STEP_BYTES)
        end = max(needed_bytes, min(size + step, full_bytes))
        try:
            os.posix_fallocate(self.log.descriptor(), size, end - size)
        except OSError as cause:  # The write may fit where the step does not.
            if cause.errno not in (*NO_SPACE, errno.EOPNOTSUPP):
                raise
        else:
            self._allocated_bytes = end

    def trim(self) -> None:
        """Give back the space after the last batch, and write out the index."""
        self.write_gathered()
        if self.log.size() > self.info.size:
            self.log.truncate(self.info.size)
        self._allocated_bytes = self.zeroing.end = 0
        self.index.flush()

    def close(self) -> None:
        """Close the segment's descriptors. They are opened again as they are needed."""
        for file in (*self.files, self.recovery_point):
            file.close()

    def retire(self) -> None:
        self.retired = True
        self._gathered, self.gathered_bytes = [], 0
        if self.reindexing:
            self.reindexing.cancel()
            self.reindexing = None
        self.close()
