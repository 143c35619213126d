"""A producer's records: as accumulated for a topic, and as split into batches by partition."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from tailrace._protocol.errors import InvalidRecordError, RecordTooLargeError, TailraceError
from tailrace._protocol.values import Ack
from tailrace._protocol.wire import Format, Payload

Sender = object
"""The thread or the task that has sent a record. It must allow weak references."""

_END = None
NO_DATA = memoryview(b"")


def index_of(row: object, rows: list[object]) -> int:
    """Return the index of an appended row, or -1 if it came after the batch was packed."""
    for index, each in enumerate(rows):
        if each is row or each is _END:
            return index if each is row else -1
    raise AssertionError("the row was never appended")


def gravest(errors: Iterable[TailraceError | None]) -> TailraceError | None:
    """Return the first error, or None. A bad record's refusal never hides the loss of good ones."""
    return min(filter(None, errors), key=_is_refusal, default=None)


def _is_refusal(error: TailraceError) -> bool:
    return isinstance(error, InvalidRecordError | RecordTooLargeError)


@dataclass(slots=True, eq=False, repr=False)  # Each send sets `room`, which is slower in a Struct.
class AccumulatedBatch:
    """Records for any partitions of one topic, and later their outcomes."""

    producer: Any
    """The producer's core, through which receipts wait."""
    sender: Sender
    """The sender of every row that is not in `other_senders`."""
    topic: str
    size: int = 0
    """Its share of the buffer, in bytes."""
    room: int = 0
    """While the batch is open, how much of `size` is unused."""
    opened_at: float = 0.0
    deadline: float = 0.0
    opened_ms: int = 0
    """Once the batch is split, the timestamp of each row that has none."""
    rows: list[object] = field(default_factory=list)
    other_senders: dict[int, Sender] = field(default_factory=dict)
    """The senders of the other rows, by the `id` of the row."""
    senders: Sequence[Sender | None] = ()
    """Set by `pack` if there are several senders: that of each row, or None for `sender`."""
    open: bool = True
    packed: bytes = b""
    count: int = 0
    batches: list["ProducerBatch"] = field(default_factory=list)
    unsettled: int = 0
    done: bool = False
    error: TailraceError | None = None
    """The gravest failure among its records."""
    reported: set[int] | range = field(default_factory=set)
    """The rows whose failure a receipt has raised."""
    is_alone: bool = False
    """It has one record, which was sent as it came. See `ProducerCore.send_alone`."""
    watchers: list[tuple[Callable[[Any], object], Any]] | None = None
    """The callbacks that wait for it to be done, each with its receipt."""

    def pack(self) -> None:
        """Close the batch, while other threads may be appending to it without a lock.

        Appends are atomic, so the end mark falls cleanly between two rows. A sender that finds
        `open` still set after its append is before the mark. Any other sender asks `index_of`.
        """
        rows = self.rows
        if rows and not (self.packed or self.batches or self.done):
            if self.open:
                self.count, self.open = len(rows), False
            rows.append(_END)
            self.count = rows.index(_END, self.count)
            if self.other_senders:
                self.senders = list(map(self.other_senders.get, map(id, rows)))
            self.packed = msgspec.msgpack.encode(rows[: self.count])
            self.rows, self.other_senders = [_END], {}

    def outcome(self, row: int) -> Ack | TailraceError | None:
        """Return what became of one record, or None if that is not known yet."""
        for batch in self.batches:
            index = bisect_left(batch.rows, row)
            if index < len(batch.rows) and batch.rows[index] == row:
                if batch.offset is None:
                    return batch.error
                return Ack(self.topic, batch.partition, batch.offset + index)
        return self.error

    def failures(self) -> Iterator[tuple[Sequence[int], TailraceError]]:
        """Yield the rows that have failed, with their errors."""
        if self.error and not self.batches:
            yield range(self.count), self.error
        for batch in self.batches:
            if batch.error:
                yield batch.rows, batch.error

    def unreported_error(self) -> TailraceError | None:
        """Return the gravest failure that no receipt has raised."""
        is_reported = self.reported.__contains__
        return gravest(error for rows, error in self.failures() if not all(map(is_reported, rows)))

    def senders_of(self, rows: Sequence[int]) -> set[Sender]:
        other_senders = set(map(self.senders.__getitem__, rows)) if self.senders else {None}
        return {self.sender if other is None else other for other in other_senders}


FULL = AccumulatedBatch(None, None, "")
"""Stands in for the open batch of a topic that has none."""


class ProducerBatch(Struct, eq=False):
    """The encoded records of one accumulated batch that go to one partition."""

    parent: AccumulatedBatch | None
    """None once this batch has an outcome."""
    partition: int
    form: Format
    data: Payload
    rows: Sequence[int]
    rules: object
    """The rules that its topic had when the batch was made."""
    sequence: int | None = None
    """The sequence number of its first record, which is fixed when it is first sent."""
    ordinal: int | None = None
    """Its number among the batches that its producer has sent to the partition."""
    in_flight: bool = False
    maybe_written: bool = False
    refusal: TailraceError | None = None
    """Why the broker refused the batch. It is set until the bad records are split off."""
    offset: int | None = None
    error: TailraceError | None = None
