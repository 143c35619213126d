"""Keeps each producer's batches in order in one partition, however they are pipelined."""

from tailrace._errors import OutOfSequenceError
from tailrace._records.layout import SEQUENCE_MODULUS, BatchHeader

MAX_PRODUCERS = 1024
"""Past this the one that was silent longest is forgotten, and has to start a new run."""


class Sequences:
    def __init__(self) -> None:
        self._next: dict[int, int] = {}
        """By producer id, in the order of their last batches."""

    def check(self, header: BatchHeader) -> None:
        expected = self._next.get(header.producer_id, 0)
        if header.producer_id >= 0 and header.base_sequence != expected:
            raise OutOfSequenceError(
                f"the batch has sequence {header.base_sequence}, but its producer is at {expected}"
            )

    def apply(self, header: BatchHeader) -> None:
        if header.producer_id < 0:
            return
        self._next.pop(header.producer_id, None)
        self._next[header.producer_id] = (header.base_sequence + header.records) % SEQUENCE_MODULUS
        if len(self._next) > MAX_PRODUCERS:
            del self._next[next(iter(self._next))]
