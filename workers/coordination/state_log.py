"""A coordinator's state, as the JSON keys and values of one partition of an internal topic.

A coordinator decides, appends, and only then applies, through the same code that loads the log.
Its host answers nobody before `durable`, so no answer rests on what a power cut could take back.
"""

import contextlib
import logging
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec

from tailrace import _wire as wire
from tailrace._errors import TailraceError
from tailrace._limits import MAX_PARTITIONS, MIB
from tailrace._records import layout
from tailrace._records.builder import BatchBuilder
from tailrace._records.compression import Inflater
from tailrace._records.unpacker import Unpacker
from workers.api.topics import Topic
from workers.partitions.owned import OwnedPartitions
from workers.partitions.segmented import SegmentedPartition
from workers.wal.manifest import now_ms

Key = TypeVar("Key")
Value = TypeVar("Value")
Entry_contra = TypeVar("Entry_contra", contravariant=True)

MAX_ENTRIES = MAX_PARTITIONS
"""Of one append, which is one batch and so is kept whole or not at all."""

_BUILDER = BatchBuilder()
_INFLATER = Inflater()
_encode = msgspec.json.Encoder().encode
_log = logging.getLogger(__name__)


class Appender(Protocol[Entry_contra]):
    """All that a coordinator sees of the world."""

    def append(
        self, entries: Sequence[Entry_contra], producer: wire.ProducerId | None = None
    ) -> int:
        """Return the offset of the first entry. If this raises, nothing was appended."""


class Loaded(NamedTuple, Generic[Key, Value]):
    key: Key
    value: Value | None
    offset: int
    producer_id: int | None
    """Of its transaction, if that is still open."""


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

    def append(
        self, entries: Sequence[tuple[Key, Value | None]], producer: wire.ProducerId | None = None
    ) -> int:
        assert 0 < len(entries) <= MAX_ENTRIES
        rows = [(None if value is None else _encode(value), _encode(key)) for key, value in entries]
        batch = _BUILDER.build_one(msgspec.msgpack.encode(rows), now_ms())
        if producer:
            layout.set_attributes(batch, layout.TRANSACTIONAL)
            _BUILDER.seal(batch, producer.id, producer.epoch, layout.NULL)
        offset = self.partition.append(batch, layout.read_header(batch))
        self._owned.released(self.partition)
        return offset

    async def durable(self) -> None:
        """Wait until all that has been appended is synced. Raise if it never will be."""
        if error := await self._owned.released(self.partition):
            raise error

    @contextlib.asynccontextmanager
    async def synced_afterwards(self) -> AsyncIterator[None]:
        """Holds back an answer, or a refusal, until the state that it rests on is durable."""
        before = self.partition.written_offset
        try:
            yield
        except TailraceError:
            await self._settle(before)
            raise
        await self._settle(before)

    async def _settle(self, before: int) -> None:
        appended = self.partition.written_offset != before
        await self.durable()
        if not appended:  # Else its release has shown that no other coordinator had begun.
            await self.partition.confirm()

    async def load(self) -> AsyncIterator[Loaded[Key, Value]]:
        """Each entry that is not aborted, in order. Nothing may be appended meanwhile."""
        partition = self.partition
        offset, producers = partition.start_offset, partition.producers
        while read := await partition.read(offset, 0, MIB, "read_uncommitted"):
            start, offset = offset, read.part.next_offset
            if not read.batches:  # The partition has logged the range.
                _log.error("%s goes on from the state before its damage", partition)
                continue
            batches = producers.aborted.hide(read.batches, start, offset)
            if offset <= partition.stable_offset:
                pieces: list[tuple[memoryview, int | None]] = [(batches, None)]
            else:
                pieces = [(each, self._open_in(header)) for header, each in layout.split(batches)]
            for piece, producer_id in pieces:
                for entry in self._entries(piece, start, producer_id):
                    yield entry

    def _open_in(self, header: layout.BatchHeader) -> int | None:
        first_offset = self.partition.producers.transactions.get(header.producer_id)
        is_open = first_offset is not None and first_offset <= header.base_offset
        return header.producer_id if is_open else None

    def _entries(
        self, batches: memoryview, offset: int, producer_id: int | None
    ) -> Iterator[Loaded[Key, Value]]:
        unpacker = Unpacker(batches, self.partition.topic.name, 0, offset, _INFLATER)
        while not unpacker.finished:
            for record in unpacker.records(MIB):
                value = None if record.value is None else self._decode_value(record.value)
                yield Loaded(self._decode_key(record.key or b""), value, record.offset, producer_id)
