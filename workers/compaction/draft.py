"""Writes one new segment beside the ones that it is to replace. Its disk I/O is in a thread."""

import asyncio
import os

from tailrace._limits import MIB
from tailrace._records import layout
from tailrace._records.compression import compress
from tailrace._records.encode import seal_batch
from tailrace._records.walk import walk_batches
from workers import durable
from workers.compaction.rewrite import empty_batch, keep_live
from workers.wal.index import INTERVAL_BYTES
from workers.wal.reader import NO_LIMIT
from workers.wal.segment import Segment
from workers.wal.store import SegmentStore

_WRITE_BYTES = MIB
"""Synced in steps this small, so that a producer's sync never queues behind much."""


class Draft:
    def __init__(self, store: SegmentStore, segment: Segment, bits: memoryview) -> None:
        self.segment = segment
        self.tombstones = 0
        self._store = store
        self._bits = bits
        self._unwritten = bytearray()
        self._writing: asyncio.Future[None] | None = None

    async def copy(
        self, plain: memoryview, packed: memoryview | None, ordinal: int, tombstones_from: int
    ) -> int:
        """Add what is live of some batches, and return the next ordinal.

        `packed` is the one compressed batch that `plain` was made from, if it was.
        """
        info, header = self.segment.info, layout.read_header(plain)
        out = memoryview(bytearray(len(plain) + layout.HEADER_BYTES))
        hole = header.base_offset > info.end_offset
        next_ordinal, size, kept, tombstones = keep_live(
            plain, ordinal, self._bits, tombstones_from, info.end_offset, out
        )
        info.records += kept
        self.tombstones += tombstones
        if packed and kept:
            start = layout.HEADER_BYTES * hole
            self._add(out[:start])
            whole = kept == header.records
            self._add(packed if whole else await _repack(out[start:size], packed))
        else:
            self._add(out[:size])
        if len(self._unwritten) >= _WRITE_BYTES:
            await self._write()
        return next_ordinal

    def _add(self, batches: memoryview) -> None:
        self._unwritten += batches
        while batches:
            offset = self.segment.info.end_offset
            size, end_offset, latest, _ = walk_batches(batches, offset, NO_LIMIT, INTERVAL_BYTES)
            assert size, "compaction made a batch that cannot be read"
            self.segment.note_written(size, end_offset - offset, latest)
            batches = batches[size:]

    async def _write(self) -> None:
        await self.wait()
        data, self._unwritten = self._unwritten, bytearray()
        self._store.folders.check_space(len(data))
        self._writing = asyncio.get_running_loop().run_in_executor(
            None, _append_synced, self.segment.log.path, data
        )

    async def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            await writing

    async def finish(self, end_offset: int) -> None:
        """Make the draft whole and durable, its name too."""
        if self.segment.info.end_offset < end_offset:
            self._add(empty_batch(self.segment.info.end_offset, end_offset))
        await self._write()
        await self.wait()
        await asyncio.to_thread(durable.sync_folder, self.segment.home.folder)
        self.segment.info.sealed = True
        self.segment.synced = self.segment.durable = self.segment.end
        self.segment.index.flush()


async def _repack(batch: memoryview, original: memoryview) -> memoryview:
    header = layout.read_header(original)
    codec = layout.CODECS[header.attributes & layout.CODEC_MASK]
    packed = await asyncio.to_thread(compress, batch, codec)  # The codecs let go of the GIL.
    seal_batch(packed, header.producer_id, header.producer_epoch, header.base_sequence)
    return packed


def _append_synced(path: str, data: bytearray) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_APPEND), "ab") as file:
        file.write(data)
        file.flush()
        os.fdatasync(file.fileno())
