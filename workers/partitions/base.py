"""What every partition does, wherever its records are: offsets, producers, waiters and readers.

*Written* is not *released*. `append` gives a batch its offsets and returns. Producers are answered,
and readers see the batch, only when `release` has passed it.
"""

import contextlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from tailrace._errors import OffsetOutOfRangeError, TailraceError, UnknownTopicError
from tailrace._records.compression import Inflater
from tailrace._records.layout import BatchHeader
from tailrace._records.unpacker import Unpacker
from tailrace._values import GapReason, Isolation
from tailrace._wire import FetchedPart, PartOffsets
from workers.api.extents import Extent
from workers.api.topics import Topic, TopicSettings
from workers.partitions import epochs
from workers.partitions.producers import Producers
from workers.wal.files import storage_error
from workers.wal.folders import Folders
from workers.wal.manifest import Manifest, now_ms

OnReleased = Callable[[TailraceError | None], None]
_NOTHING = memoryview(b"")


class Read(NamedTuple):
    part: FetchedPart
    batches: memoryview = _NOTHING
    shareable: memoryview | Extent = _NOTHING
    """The same bytes, in the form that is cheapest to pass to a front."""


class Partition(ABC):
    def __init__(
        self,
        folders: Folders,
        topic: Topic,
        number: int,
        settings: TopicSettings,
        manifest: Manifest,
    ) -> None:
        self.topic = topic
        self.number = number
        self.settings = settings
        self.home = folders.home(topic.name, topic.id, number)
        self.watchers: set[Callable[[], None]] = set()
        """Called whenever a reader at the end would get something else than before."""
        self.deleted = False
        self._folders = folders
        self.manifest = manifest
        self.start_offset = self.written_offset = self.released_offset = self.manifest.start_offset
        self.producers = Producers()
        self._waiters: deque[tuple[int, OnReleased]] = deque()
        self._refusal: TailraceError | None = None
        """Why it takes no more writes."""

    def _save(self, **changes: Any) -> None:
        """Change the manifest. If the disk fails, it stays as it was."""
        manifest = msgspec.structs.replace(self.manifest, **changes)
        self._folders.save(self.home, manifest)
        self.manifest = manifest

    def __str__(self) -> str:
        return f"partition {self.number} of topic {self.topic.name!r}"

    def configure(self, topic: Topic, settings: TopicSettings) -> None:
        self.topic, self.settings = topic, settings

    def describe(self) -> PartOffsets:
        end_offset = self.released_offset
        epoch = epochs.before(self.manifest.epochs, end_offset)
        return PartOffsets(
            self.start_offset, end_offset, self.stable_offset, self.size_bytes, epoch=epoch
        )

    @property
    def stable_offset(self) -> int:
        """Every transaction with a record below this has ended, and its marker is released."""
        return max(self.start_offset, self.producers.stable_offset(self.released_offset))

    @property
    @abstractmethod
    def size_bytes(self) -> int: ...

    def expire_producers(self, silent_since_ms: int) -> None:
        self.producers.expire(silent_since_ms)

    async def confirm(self) -> None:  # noqa: B027
        """Raise if another owner may have taken over."""

    def detour(self, offset: int, epoch: int) -> Read | None:
        """Where else a reader at that offset had better read, if anywhere."""
        return None

    # Writing

    def check_writable(self) -> None:
        if self._refusal:
            raise self._refusal.with_traceback(None)

    def append(self, batch: memoryview, header: BatchHeader, oldest: bool = False) -> int:
        """Stamp and write a valid batch, unless it is there already. Return its base offset."""
        self.check_writable()
        base_offset = self.written_offset
        if header.producer_id >= 0:
            stored_at = self.producers.check(header, oldest, now := now_ms())
            if stored_at is not None:
                return stored_at
        try:
            self._write(batch, header)
        except OSError as cause:
            raise self._disk_error(cause, "write") from None
        if header.producer_id >= 0:
            self.producers.apply(header, batch, base_offset, now)
        self.written_offset += header.records
        return base_offset

    @abstractmethod
    def _write(self, batch: memoryview, header: BatchHeader) -> None: ...

    def _disk_error(self, cause: OSError, verb: str) -> TailraceError:
        return storage_error(cause, f"{verb} {self}")

    def when_released(self, end_offset: int, callback: OnReleased) -> None:
        """Call back once the offsets below `end_offset` are released, or never will be."""
        self._waiters.append((end_offset, callback))

    def end_round(self) -> None:
        """Release what was written. The caller has synced what had to be."""
        if not self._refusal:
            self.release(self.written_offset)

    def release(self, end_offset: int) -> None:
        """Make records below `end_offset` visible, and answer the producers waiting on them."""
        assert self.released_offset <= end_offset <= self.written_offset
        self.released_offset = end_offset
        self.producers.release(end_offset)
        while self._waiters and self._waiters[0][0] <= end_offset:
            self._waiters.popleft()[1](None)
        for watcher in self.watchers:
            watcher()

    def _refuse(self, error: TailraceError) -> None:
        self._refusal = error
        self._fail_waiters(error)

    def _fail_waiters(self, error: TailraceError) -> None:
        unknown = type(error)(*error.args)
        unknown.maybe_written = not self.deleted
        while self._waiters:
            self._waiters.popleft()[1](unknown)

    # Removing

    async def delete_records(self, before_offset: int) -> None:
        self.check_offset(before_offset)
        try:
            if before_offset > self.start_offset:
                await self._trim(before_offset)
        except OSError as cause:
            raise self._disk_error(cause, "trim") from None

    @abstractmethod
    async def _trim(self, start_offset: int) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Leave the files synced and exact."""

    def delete(self) -> None:
        self.deleted = True
        self._refuse(UnknownTopicError(f"topic {self.topic.name!r} was deleted"))
        self.close()
        self._folders.discard_partition(self.home)
        for watcher in self.watchers:
            watcher()

    def abandon(self, why: TailraceError) -> None:
        """It lives on elsewhere. To all that still has it in hand here, it is deleted."""
        self._refuse(why)
        self.deleted = True
        self.close()
        for watcher in self.watchers:
            watcher()

    # Reading

    def check_offset(self, offset: int) -> None:
        if self.deleted:
            self.check_writable()
        if offset > self.released_offset:
            raise OffsetOutOfRangeError(
                f"offset {offset} is past the end ({self.released_offset}) of {self}"
            )

    async def _verify_end(self) -> None:  # noqa: B027
        """For a reader that is past the end. Raise if a successor may have got further."""

    def _part(self, next_offset: int, gap: GapReason | None = None) -> FetchedPart:
        epoch = epochs.before(self.manifest.epochs, next_offset)
        name, end_offset = self.topic.name, self.released_offset
        return FetchedPart(name, self.number, next_offset, end_offset, epoch, gap)

    async def read(
        self, offset: int, epoch: int, max_bytes: int, isolation: Isolation = "read_committed"
    ) -> Read | None:
        """What a reader at `offset` gets next: one batch at least, a gap, a fork, or nothing."""
        if offset > self.released_offset and not self.deleted:
            await self._verify_end()
        fork = epochs.end_of(self.manifest.epochs, epoch, self.released_offset)
        if epoch and offset > fork and not self.deleted:
            return Read(msgspec.structs.replace(self._part(fork), rewound=True))
        self.check_offset(offset)
        committed = isolation == "read_committed"
        stop_offset = self.stable_offset if committed else self.released_offset
        if offset >= stop_offset:
            return None
        read = await self._read(offset, stop_offset, max_bytes)
        if not committed:
            return read
        read.part.end_offset = self.stable_offset
        visible = self.producers.aborted.hide(read.batches, offset, read.part.next_offset)
        return read if visible is read.batches else Read(read.part, visible, visible)

    async def timestamp_of(self, offset: int, inflater: Inflater) -> int | None:
        """None unless that record can be read now."""
        with contextlib.suppress(TailraceError):
            if (read := await self.read(offset, 0, 1, "read_uncommitted")) and read.batches:
                for record in Unpacker(read.batches, "", 0, offset, inflater).records(1):
                    return record.timestamp_ms
        return None

    @abstractmethod
    async def _read(self, offset: int, stop_offset: int, max_bytes: int) -> Read: ...

    @abstractmethod
    async def offset_at(self, timestamp_ms: int, inflater: Inflater) -> int | None:
        """The first offset whose record is at or after that time."""
