"""State as the JSON keys and values of one partition, of an internal topic or of a queue log.

A coordinator decides, appends, and only then applies, through the same code that loads the log.
Its host answers only after `durable`, so no answer rests on what a power cut could take back.
"""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec

from tailrace._protocol import wire
from tailrace._protocol.errors import LimitExceededError, TailraceError
from tailrace._protocol.limits import MAX_BATCH_BYTES, MAX_PARTITIONS, MIB, format_bytes
from tailrace._protocol.records import layout
from tailrace._protocol.records.builder import BatchBuilder
from tailrace._protocol.records.compression import Inflater
from tailrace._protocol.records.objects import RecordReader
from tailrace.workers.api.topics import Topic
from tailrace.workers.clock import now_ms
from tailrace.workers.partitions.base import OnVisible
from tailrace.workers.partitions.owned import OwnedPartitions
from tailrace.workers.partitions.segmented import SegmentedPartition
from tailrace.workers.tasks import spawn

Key = TypeVar("Key")
Value = TypeVar("Value")
Gathered = TypeVar("Gathered")
Entry_contra = TypeVar("Entry_contra", contravariant=True)

MAX_ENTRIES = MAX_PARTITIONS
"""The most entries in one append. An append is one batch, so it is kept whole or not at all."""

_BUILDER = BatchBuilder()
_INFLATER = Inflater()
_encode = msgspec.json.Encoder().encode
_log = logging.getLogger(__name__)


class Appender(Protocol[Entry_contra]):
    """A coordinator's only I/O. The simulations give it a log in memory."""

    def append(
        self, entries: Sequence[Entry_contra], producer: wire.ProducerId | None = None
    ) -> int:
        """Return the offset of the first entry. If this raises, nothing was appended."""


class Loaded(NamedTuple, Generic[Key, Value]):
    key: Key
    value: Value | None
    offset: int
    producer_id: int | None
    """The producer id of the entry's transaction, if that transaction is still open."""


class StateLog(Generic[Key, Value]):
    def __init__(
        self, owned: OwnedPartitions, topic: Topic, number: int, key: Any, value: Any
    ) -> None:
        partition = owned.get(wire.Part(topic.name, number, topic.id))
        assert isinstance(partition, SegmentedPartition)
        self.partition = partition
        self._owned = owned
        self._decode_key = msgspec.json.Decoder(key).decode
        self._decode_value = msgspec.json.Decoder(value).decode
        self._failing = False
        self.damaged_below = 0
        """The offset after the last entry that `load` has found lost."""

    def append(
        self, entries: Sequence[tuple[Key, Value | None]], producer: wire.ProducerId | None = None
    ) -> int:
        assert 0 < len(entries) <= MAX_ENTRIES
        rows = [(None if value is None else _encode(value), _encode(key)) for key, value in entries]
        batch = _BUILDER.build_one(msgspec.msgpack.encode(rows), now_ms())
        if len(batch) > MAX_BATCH_BYTES:  # A reader would take it for damage.
            raise LimitExceededError(
                f"a change of {format_bytes(len(batch))} to {self.partition} is over the limit of "
                f"{format_bytes(MAX_BATCH_BYTES)}"
            )
        if producer:
            layout.set_attributes(batch, layout.TRANSACTIONAL)
            _BUILDER.seal(batch, producer.id, producer.epoch, layout.NULL)
        offset = self.partition.append(batch, layout.read_header(batch))
        self._owned.note_written(self.partition)
        self._owned.commit_soon()
        return offset

    def before_commit(self, write: Callable[[], None]) -> None:
        self._owned.before_commit(write)

    @contextlib.contextmanager
    def tolerating_failure(self, consequence: str) -> Iterator[None]:
        """Swallow an error of work that is tried again. Log only the first error of a series."""
        try:
            yield
            self._failing = False
        except TailraceError as error:
            if not self._failing:
                _log.error("%s: %s", consequence, error)
            self._failing = True

    async def durable(self) -> None:
        """Wait until every appended entry is synced. Raise if that will never happen."""
        if error := await self._owned.until_visible(self.partition):
            raise error

    @contextlib.asynccontextmanager
    async def synced_afterwards(self) -> AsyncIterator[None]:
        """Hold back an answer or a refusal until the state that it rests on is durable."""
        before = self.partition.written_offset
        try:
            yield
        except TailraceError:
            await self.confirm(before)
            raise
        await self.confirm(before)

    async def confirm(self, before: int) -> None:
        """Wait until the state is durable and still this worker's. The log ended at `before`."""
        appended = self.partition.written_offset != before
        await self.durable()
        if not appended:  # An acknowledged append proves that no other coordinator had begun.
            await self.partition.confirm()

    def when_confirmed(self, before: int, callback: OnVisible) -> None:
        """Like `confirm`, and it needs no task if something was appended in this round."""

        async def confirm() -> None:
            try:
                await self.confirm(before)
            except TailraceError as error:
                callback(error)
            else:
                callback(None)

        end_offset = self.partition.written_offset
        if end_offset > max(before, self.partition.high_watermark):
            self.partition.when_visible(end_offset, callback)
        else:
            spawn(confirm())

    async def load_into(
        self, gather: Callable[[AsyncIterator[Loaded[Key, Value]]], Awaitable[Gathered]]
    ) -> Gathered:
        """Like `load`, but start over if a marker comes meanwhile."""
        partition = self.partition
        while True:
            if partition.high_watermark < partition.written_offset:
                await self.durable()
            end_offset = partition.written_offset
            gathered = await gather(self.load())
            if end_offset == partition.written_offset == partition.high_watermark:
                return gathered

    async def load(self) -> AsyncIterator[Loaded[Key, Value]]:
        """Yield each entry that is not aborted, in order. Nothing may be appended meanwhile."""
        partition = self.partition
        offset, producers = partition.start_offset, partition.producers
        while read := await partition.read_patiently(offset, MIB, "read_uncommitted"):
            start, offset = offset, read.part.next_offset
            if not read.batches:  # The partition has logged the range.
                _log.error("%s goes on from the state before its damage", partition)
                self.damaged_below = offset
                continue
            batches = producers.aborted.hide(read.batches, start, offset)
            if offset <= partition.stable_offset:
                pieces: list[tuple[memoryview, int | None]] = [(batches, None)]
            else:
                pieces = [(each, self._open_in(header)) for header, each in layout.split(batches)]
            for piece, producer_id in pieces:
                for entry in self._entries(piece, start, producer_id):
                    yield entry

    async def read(self, offset: int) -> Value | None:
        """Return the value of the entry at that offset, or None if it is lost."""
        read = await self.partition.read_patiently(offset, 1, "read_uncommitted")
        entry = next(self._entries(read.batches, offset, None), None) if read else None
        return entry.value if entry and entry.offset == offset else None

    def _open_in(self, header: layout.BatchHeader) -> int | None:
        first_offset = self.partition.producers.transactions.get(header.producer_id)
        is_open = first_offset is not None and first_offset <= header.base_offset
        return header.producer_id if is_open else None

    def _entries(
        self, batches: memoryview, offset: int, producer_id: int | None
    ) -> Iterator[Loaded[Key, Value]]:
        reader = RecordReader(batches, self.partition.topic.name, 0, offset, _INFLATER)
        while not reader.finished:
            for record in reader.records(MIB):
                value = None if record.value is None else self._decode_value(record.value)
                yield Loaded(self._decode_key(record.key or b""), value, record.offset, producer_id)
