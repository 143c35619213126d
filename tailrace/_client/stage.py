"""Records that a producer has gathered together, the batches made of them, and their outcomes."""

from bisect import bisect_left
from typing import TYPE_CHECKING, Any

import msgspec

from tailrace._errors import TailraceError
from tailrace._values import Ack

if TYPE_CHECKING:
    from tailrace._records.builder import Built

_END = None


def place_of(row: object, rows: list[object]) -> int:
    """The index of a row that has been appended, or -1 if it came after the stage was packed."""
    for index, each in enumerate(rows):
        if each is row or each is _END:
            return index if each is row else -1
    raise AssertionError("the row was never appended")


class Stage:
    """Records of one topic that were gathered together, and then what became of them."""

    __slots__ = (
        "batches", "bytes", "count", "deadline", "done", "error", "open", "opened_at", "packed",
        "producer", "room", "rows", "topic", "unsettled",
    )  # fmt: skip

    def __init__(self, producer: Any, topic: str, size: int, now: float, timeout: float) -> None:
        self.producer = producer
        """What receipts wait through."""
        self.topic = topic
        self.opened_at = now
        self.deadline = now + timeout
        self.bytes = self.room = size
        """Its share of the buffer, and while it is open how much of that is unused."""
        self.rows: list[object] = []
        self.open = True
        self.packed = b""
        self.count = 0
        self.batches: list[Batch] = []
        self.unsettled = 0
        self.done = False
        self.error: TailraceError | None = None
        """The first failure among its records."""

    def pack(self) -> None:
        """Close the stage, while other threads may be appending to it without a lock.

        Appends are atomic, so the end mark falls cleanly between two rows. A sender that finds
        `open` still set after its append is before the mark. Any other asks `place_of`.
        """
        rows = self.rows
        if rows and not (self.packed or self.batches or self.done):
            if self.open:
                self.count, self.open = len(rows), False
            rows.append(_END)
            self.count = rows.index(_END, self.count)
            self.packed = msgspec.msgpack.encode(rows[: self.count])
            self.rows = [_END]

    def outcome(self, row: int) -> Ack | TailraceError | None:
        """What became of one record, or None if that is still open."""
        for batch in self.batches:
            index = bisect_left(batch.rows, row)
            if index < len(batch.rows) and batch.rows[index] == row:
                if batch.offset is None:
                    return batch.error
                return Ack(self.topic, batch.partition, batch.offset + index)
        return self.error


class Batch:
    __slots__ = (
        "data", "error", "maybe_written", "numbers", "offset", "partition", "rows", "sent", "stage",
    )  # fmt: skip

    def __init__(self, stage: Stage, built: "Built") -> None:
        self.stage: Stage | None = stage
        """None once it is settled."""
        self.partition, self.data, self.rows = built[0], built[1], built[2].data
        self.numbers: tuple[int, int] | None = None
        """Its ordinal and its sequence, which it keeps from when it is first sent."""
        self.sent = False
        """It is in flight now."""
        self.maybe_written = False
        self.offset: int | None = None
        self.error: TailraceError | None = None
