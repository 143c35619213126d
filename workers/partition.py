"""One partition: its offsets, its epochs, its producers and its list of segments.

*Written* is not *released*. `append` gives a batch its offsets and returns. Producers are answered,
and readers see the batch, only when `release` has passed it.
"""

import asyncio
import logging
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import msgspec

from tailrace._errors import (
    OffsetOutOfRangeError,
    StorageError,
    TailraceError,
    UnknownTopicError,
)
from tailrace._records import layout
from tailrace._records.compression import Inflater
from tailrace._records.layout import BatchHeader
from tailrace._records.validate import first_offset_since
from tailrace._wire import FetchedPart
from workers.api.extents import Extent
from workers.api.topics import Topic, TopicSettings
from workers.sequences import Sequences
from workers.wal.files import storage_error
from workers.wal.manifest import Manifest
from workers.wal.reader import SegmentReader
from workers.wal.segment import Segment
from workers.wal.store import Found, SegmentStore, SyncFailedError

OnReleased = Callable[[TailraceError | None], None]

_MAX_EPOCHS = 1000
_NOTHING = memoryview(b"")
_log = logging.getLogger(__name__)


class Read(NamedTuple):
    part: FetchedPart
    batches: memoryview = _NOTHING
    shareable: memoryview | Extent = _NOTHING
    """The same bytes, in the form that is cheapest to pass to a front."""


class Partition:
    def __init__(
        self, store: SegmentStore, topic: Topic, number: int, settings: TopicSettings
    ) -> None:
        self.topic = topic
        self.number = number
        self.settings = settings
        self.watchers: set[Callable[[], None]] = set()
        """Called whenever a reader at the end would get something else than before."""
        self._store = store
        self._folder = store.directory.partition(topic.name, number)
        self._manifest = self._load()
        self._segments = [store.open(self._folder, info) for info in self._manifest.segments]
        self._sequences = Sequences()
        self._in_own_epoch = False
        self._waiters: deque[tuple[int, OnReleased]] = deque()
        self._flusher: asyncio.Task[None] | None = None
        self._flush_now = asyncio.Event()
        self._fenced: TailraceError | None = None
        self._deleted = False
        self.written_offset = (
            self._segments[-1].info.end_offset if self._segments else self.start_offset
        )
        self.released_offset = self.written_offset

    def _load(self) -> Manifest:
        manifest = self._store.load_manifest(self._folder)
        if manifest and manifest.topic_id > self.topic.id:
            raise StorageError(f"{self._folder} belongs to a newer topic than the catalog knows")
        if manifest and manifest.topic_id < self.topic.id:
            self._store.discard(self._folder)
            manifest = None
        return manifest or Manifest(self.topic.id)

    def __str__(self) -> str:
        return f"partition {self.number} of topic {self.topic.name!r}"

    @property
    def start_offset(self) -> int:
        return self._manifest.start_offset

    @property
    def size_bytes(self) -> int:
        return sum(segment.info.size for segment in self._segments)

    # Writing

    def append(self, batch: memoryview, header: BatchHeader) -> int:
        """Stamp and write a valid batch. Return its base offset."""
        if self._fenced:
            raise self._fenced.with_traceback(None)
        self._sequences.check(header)
        base_offset = self.written_offset
        try:
            self._store.check_space(len(batch))
            segment = self._segment_for(len(batch))
            layout.stamp(batch, base_offset, self._manifest.epochs[-1][0])
            self._store.append(segment, batch, header, self.settings.segment_bytes)
        except SyncFailedError as failure:
            raise self.fence(failure) from None
        except OSError as cause:
            raise storage_error(cause, f"write {self}") from None
        self._sequences.apply(header)
        self.written_offset += header.records
        return base_offset

    def _segment_for(self, batch_bytes: int) -> Segment:
        if self._segments and not (info := self._segments[-1].info).sealed:
            full = info.size + batch_bytes > self.settings.segment_bytes
            old = time.time() * 1000 - info.created_ms >= self.settings.segment_ms
            if info.size and (full or old):
                self._store.finish(self._segments[-1])
                self._store.close(self._segments[-1])
                info.sealed = True
            elif self._in_own_epoch:
                return self._segments[-1]
        segments = self._segments
        if not segments or segments[-1].info.sealed:
            segments = [*segments, self._store.create(self._folder, self.written_offset)]
        manifest = msgspec.structs.replace(
            self._manifest, epochs=self._own_epochs(), segments=[each.info for each in segments]
        )
        self._store.save_manifest(self._folder, manifest)
        self._manifest, self._segments, self._in_own_epoch = manifest, segments, True
        return segments[-1]

    def _own_epochs(self) -> list[tuple[int, int]]:
        """The epochs, with a new one if this is the first write since the partition was opened.

        Whatever the last process released and then lost, its offsets come back in a later epoch.
        """
        epochs = self._manifest.epochs
        if self._in_own_epoch:
            return epochs
        kept = [each for each in epochs[1 - _MAX_EPOCHS :] if each[1] < self.written_offset]
        return [*kept, (epochs[-1][0] + 1 if epochs else 1, self.written_offset)]

    def when_released(self, end_offset: int, callback: OnReleased) -> None:
        """Call back once the offsets below `end_offset` are released, or never will be."""
        self._waiters.append((end_offset, callback))

    def segment_to_sync(self) -> Segment | None:
        """What has to be synced before this round's appends are released."""
        return self._segments[-1] if self.settings.acks_after_sync and not self._fenced else None

    def end_round(self) -> None:
        """Release what was written. The caller has synced `segment_to_sync`."""
        if not self._fenced:
            self.release(self.written_offset)
            if not self.settings.acks_after_sync:
                self._plan_flush()

    def release(self, end_offset: int) -> None:
        """Make records below `end_offset` visible, and answer the producers waiting on them."""
        assert self.released_offset <= end_offset <= self.written_offset
        self.released_offset = end_offset
        while self._waiters and self._waiters[0][0] <= end_offset:
            self._waiters.popleft()[1](None)
        for watcher in self.watchers:
            watcher()

    def _unsynced_records(self) -> int:
        return self.written_offset - self._segments[-1].synced.offset

    def _plan_flush(self) -> None:
        if self._unsynced_records() >= self.settings.flush_messages:
            self._flush_now.set()
        self._flusher = self._flusher or asyncio.create_task(self._flush())

    async def _flush(self) -> None:
        """Sync by count or by time, for as long as there are unsynced records."""
        loop = asyncio.get_running_loop()
        due_at = loop.time() + self.settings.flush_ms / 1000
        try:
            while self._unsynced_records():
                timer = loop.call_at(due_at, self._flush_now.set)
                await self._flush_now.wait()
                timer.cancel()
                self._flush_now.clear()
                due_at = loop.time() + self.settings.flush_ms / 1000
                await self._store.sync_aside(self._segments[-1])
        except SyncFailedError as failure:
            self.fence(failure)
        finally:
            self._flusher = None

    def fence(self, failure: SyncFailedError) -> TailraceError:
        """Take no more writes, until a restart has seen what the disk really holds."""
        _log.error("%s takes no more writes, because a sync failed: %s", self, failure)
        doing = f"sync {self}, which takes no more writes until a restart"
        self._refuse(storage_error(failure, doing))
        assert self._fenced
        return self._fenced

    def _refuse(self, error: TailraceError) -> None:
        self._fenced = error
        unknown = type(error)(*error.args)
        unknown.maybe_written = not self._deleted
        while self._waiters:
            self._waiters.popleft()[1](unknown)

    def close(self) -> None:
        """Sync, and leave the files exact."""
        if self._flusher:
            self._flusher.cancel()
        if self._segments and not self._segments[-1].info.sealed and not self._fenced:
            self._store.finish(self._segments[-1])
        for segment in self._segments:
            self._store.close(segment)

    def delete(self) -> None:
        self._deleted = True
        self._refuse(UnknownTopicError(f"topic {self.topic.name!r} was deleted"))
        self.close()
        self._store.discard(self._folder)
        for watcher in self.watchers:
            watcher()

    # Reading

    def _epoch_before(self, offset: int) -> int:
        index = bisect_right(self._manifest.epochs, offset - 1, key=itemgetter(1))
        return self._manifest.epochs[index - 1][0] if index else 0

    def _end_of_epoch(self, epoch: int) -> int:
        later = self._manifest.epochs[
            bisect_right(self._manifest.epochs, epoch, key=itemgetter(0)) :
        ]
        return min(later[0][1], self.released_offset) if later else self.released_offset

    def _part(self, next_offset: int) -> FetchedPart:
        epoch = self._epoch_before(next_offset)
        return FetchedPart(self.topic.name, self.number, next_offset, self.released_offset, epoch)

    def _segment_index(self, offset: int) -> int:
        return bisect_right(self._segments, offset, key=lambda each: each.info.base_offset) - 1

    async def _search(self, segment: Segment, look: Callable[[SegmentReader], Found]) -> Found:
        try:
            found = await self._store.search(segment, look)
        except OSError as cause:
            raise storage_error(cause, f"read {self}") from None
        self._check_exists()
        return found

    def _check_exists(self) -> None:
        if self._deleted:
            assert self._fenced
            raise self._fenced.with_traceback(None)

    async def read(self, offset: int, epoch: int, max_bytes: int) -> Read | None:
        """What a reader at `offset` gets next: one batch at least, a gap, a fork, or nothing."""
        self._check_exists()
        if epoch and offset > (fork := self._end_of_epoch(epoch)):
            return Read(msgspec.structs.replace(self._part(fork), rewound=True))
        end_offset = self.released_offset
        if offset > end_offset:
            raise OffsetOutOfRangeError(f"offset {offset} is past the end ({end_offset}) of {self}")
        if offset == end_offset:
            return None
        segment = self._segments[self._segment_index(offset)]
        stop = min(end_offset, segment.info.end_offset)
        run = await self._search(segment, lambda reader: reader.run_at(offset, stop, max_bytes))
        part = self._part(min(run.end.offset, stop))
        if run.data is None:
            _log.error("offsets %d to %d of %s are lost", offset, part.next_offset - 1, self)
            part.gap = "lost"
            return Read(part)
        return Read(part, run.data, self._store.shareable(segment, run))

    async def offset_at(self, timestamp_ms: int, inflater: Inflater) -> int | None:
        """The first offset whose record is at or after that time."""
        start, end_offset = self.start_offset, self.released_offset
        timestamp_ms = max(timestamp_ms, layout.NULL)

        def look(reader: SegmentReader) -> int | None:
            for run in reader.batches_since(timestamp_ms, start, stop):
                assert run.data
                offset = first_offset_since(inflater.inflate(run.data), timestamp_ms)
                if offset != layout.NULL:
                    return offset
            return None

        for segment in list(self._segments):
            stop = min(end_offset, segment.info.end_offset)
            if segment.info.max_timestamp_ms >= timestamp_ms:
                found = await self._search(segment, look)
                if found is not None:
                    return found
        return None
