"""Stores a durable partition's `Producers`, and brings them back from a snapshot and the log.

The manifest has the snapshot of the last roll. The two files beside it are derived data. If one is
wrong, more of the log is read, which takes longer and gives the same result.

    checkpoint   length u32 | CRC-32 u32 | msgpack: a later snapshot, from the open segment
    aborted      the rows of the index of aborted transactions; each snapshot has their CRC
"""

import contextlib
import logging
import zlib

import msgspec
from msgspec import Struct

from tailrace._limits import KIB, MIB
from workers import durable
from workers.partitions import epochs
from workers.partitions.aborted import ROW_BYTES, AbortedIndex
from workers.partitions.producers import Producers
from workers.wal.manifest import Home, Manifest, Snapshot
from workers.wal.segment import Segment
from workers.wal.store import SegmentStore
from workers.wal.watermark import Mark

_CHECKPOINT_BYTES = MIB
_BATCH_WORTH_BYTES = 4 * KIB
"""To replay a batch takes about as long as to check this many bytes."""
_LOG_BYTES_PER_CHECKPOINT_BYTE = 16
_log = logging.getLogger(__name__)


class _Checkpoint(Struct):
    segment_id: int
    position: int
    epoch: int
    snapshot: Snapshot


class Snapshots:
    def __init__(self, store: SegmentStore, home: Home) -> None:
        self._store = store
        self._home = home
        self._aborted_bytes = self._aborted_crc = 0
        """Of the rows that have been handed to their file."""
        self._until_checkpoint_bytes = _CHECKPOINT_BYTES

    def note_batch(self, size: int) -> None:
        self._until_checkpoint_bytes -= size + _BATCH_WORTH_BYTES

    # Storing

    def checkpoint(self, producers: Producers, segment: Segment, epoch: int) -> None:
        """Shorten the next start, if enough has been written to make that worth while."""
        if self._until_checkpoint_bytes > 0:
            return
        snapshot = self._take(producers, segment.info.end_offset, sync=False)
        body = msgspec.msgpack.encode(
            _Checkpoint(segment.info.id, segment.info.size, epoch, snapshot)
        )
        self._write("checkpoint", 0, durable.frame(body), sync=False)
        cost_bytes = _LOG_BYTES_PER_CHECKPOINT_BYTE * len(body)
        self._until_checkpoint_bytes = _CHECKPOINT_BYTES + cost_bytes

    def at_roll(self, producers: Producers, offset: int, needed_from: int) -> Snapshot:
        """No aborted batch below `needed_from` can be read any more."""
        obsolete = producers.aborted.rows_below(needed_from)
        if 2 * obsolete > len(producers.aborted):
            producers.aborted = AbortedIndex(producers.aborted.packed(obsolete))
            self._aborted_bytes = self._aborted_crc = 0
        return self._take(producers, offset, sync=True)

    def _take(self, producers: Producers, offset: int, *, sync: bool) -> Snapshot:
        rows = producers.aborted.packed(self._aborted_bytes // ROW_BYTES)
        size, crc = self._aborted_bytes + len(rows), zlib.crc32(rows, self._aborted_crc)
        if size and (rows or sync) and self._write("aborted", self._aborted_bytes, rows, sync=sync):
            self._aborted_bytes, self._aborted_crc = size, crc
        return Snapshot(offset, dict(producers.known), dict(producers.transactions), size, crc)

    def _write(self, name: str, position: int, content: bytes, *, sync: bool) -> bool:
        """Return whether it worked. A full disk must not stop the roll that would free it."""
        with contextlib.closing(self._store.file(self._home, name)) as file:
            try:
                file.create()
                file.write(position, content)
                file.truncate(position + len(content))
                if sync:
                    file.sync()
            except OSError as cause:
                _log.warning("the next start will take longer: %s", cause)
                return False
        return True

    # Restoring

    def restore(self, manifest: Manifest, segments: list[Segment], end_offset: int) -> Producers:
        starts = [(manifest.snapshot, 0)]
        if checkpoint := self._checkpoint(manifest, segments, end_offset):
            starts.insert(0, (checkpoint.snapshot, checkpoint.position))
        producers = Producers()
        for snapshot, position in starts:
            rows = (
                self._read("aborted")[: snapshot.aborted_bytes] if snapshot.aborted_bytes else b""
            )
            if (len(rows), zlib.crc32(rows)) == (snapshot.aborted_bytes, snapshot.aborted_crc):
                self._aborted_bytes, self._aborted_crc = len(rows), snapshot.aborted_crc
                producers.known = dict(snapshot.producers)
                producers.transactions = dict(snapshot.transactions)
                producers.aborted = AbortedIndex(rows)
                self._replay(producers, segments, Mark(position, snapshot.offset))
                return producers
        _log.warning("rebuilding the index of aborted transactions in %s", self._home.folder)
        self._replay(producers, segments, Mark(0, 0))
        for producer_id, state in manifest.snapshot.producers.items():
            found = producers.known.get(producer_id)
            if found is None or found.epoch < state.epoch:  # Its batches have been removed.
                producers.known[producer_id] = state
        return producers

    def _read(self, name: str) -> bytes:
        try:
            return (self._home.folder / name).read_bytes()
        except FileNotFoundError:
            return b""

    def _checkpoint(
        self, manifest: Manifest, segments: list[Segment], end_offset: int
    ) -> _Checkpoint | None:
        body = durable.unframe(self._read("checkpoint")) if segments else b""
        if not body:
            return None
        found = msgspec.msgpack.decode(body, type=_Checkpoint)
        # It may be of batches that were not synced, and that a power cut has taken back.
        survived_offset = epochs.end_of(manifest.epochs, found.epoch, end_offset)
        current = manifest.snapshot.offset <= found.snapshot.offset <= survived_offset
        return found if current and found.segment_id == segments[-1].info.id else None

    def _replay(self, producers: Producers, segments: list[Segment], start: Mark) -> None:
        for segment in segments:
            info = segment.info
            if info.end_offset <= start.offset:
                continue
            at = start if start.position else Mark(0, info.base_offset)
            for header, batch in self._store.batches(segment, at):
                self.note_batch(len(batch))
                if header.producer_id >= 0 and header.base_offset >= start.offset:
                    producers.apply(header, batch, header.base_offset, info.written_ms)
            producers.release(info.end_offset)
