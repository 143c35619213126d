"""Who a producer's batches say they are from, and the numbers that let a broker spot a repeat."""

import os

from tailrace._client.stage import Batch
from tailrace._records.layout import NULL, SEQUENCE_MODULUS
from tailrace._wire import Slot


def random_id() -> int:
    # Not from `random`: two processes that seed it alike must not share an id.
    return int.from_bytes(os.urandom(8)) >> 1


class Identity:
    """A producer id of NULL stands for none: its batches are neither ordered nor deduplicated."""

    attributes = 0

    def __init__(self, producer_id: int, epoch: int = 0) -> None:
        self.producer_id = producer_id
        self.epoch = NULL if producer_id == NULL else epoch
        self._counts: dict[tuple[str, int], tuple[int, int]] = {}
        """How many batches and records each partition has been sent."""

    def number(self, topic: str, batch: Batch) -> tuple[int, int]:
        """Return the batch's ordinal among those of its partition, and its first sequence."""
        if self.producer_id == NULL:
            return 0, NULL
        batches, records = self._counts.get((topic, batch.partition), (0, 0))
        self._counts[topic, batch.partition] = batches + 1, records + len(batch.rows)
        return batches, records % SEQUENCE_MODULUS

    def admits(self, slot: Slot) -> bool:
        """Whether batches may go to that partition now."""
        return True

    def refused(self, slot: Slot) -> None:
        """Note that the partition does not know of the transaction."""
