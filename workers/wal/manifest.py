"""What a partition's `manifest` file holds: the facts that its segment files cannot vouch for."""

import os
import time
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from tailrace._records.layout import NULL

FILE_NAME = "manifest"

Runs = tuple[tuple[int, int, int], ...]
"""Where sequences and offsets count up together: first sequence, first offset, count."""


def now_ms() -> int:
    return int(time.time() * 1000)


class Home(NamedTuple):
    """Which partition's files these are, and where."""

    folder: Path
    topic_id: int
    partition: int


class SegmentInfo(Struct):
    id: int
    """Random. It tells this segment's files from those of another with its name."""
    base_offset: int
    end_offset: int
    """Exclusive. In the file, this and the next four are exact only for a sealed segment."""
    size: int = 0
    records: int = 0
    max_timestamp_ms: int = NULL
    written_ms: int = 0
    """When it was last appended to, by the broker's clock."""
    created_ms: int = 0
    sealed: bool = False

    @classmethod
    def new(cls, base_offset: int) -> "SegmentInfo":
        salt, now = int.from_bytes(os.urandom(6)), now_ms()
        return cls(salt, base_offset, base_offset, written_ms=now, created_ms=now)

    @property
    def stem(self) -> str:
        return f"{self.base_offset:020d}"

    @property
    def draft_suffix(self) -> str:
        """Ends the names of its files while compaction writes them beside the old ones."""
        return f".{self.id}"


class ProducerState(NamedTuple):
    epoch: int
    written_ms: int
    runs: Runs
    """Of its latest records."""


class Snapshot(Struct):
    """What the batches below `offset` say of their producers. It outlives those batches."""

    offset: int = 0
    producers: dict[int, ProducerState] = {}
    """By id, in the order of their last batches."""
    transactions: dict[int, int] = {}
    """The first offset of each open one, by producer id, oldest first."""
    aborted_bytes: int = 0
    aborted_crc: int = 0
    """Of that many bytes of the index of aborted transactions."""


class Manifest(Struct):
    topic_id: int
    start_offset: int = 0
    """For an ephemeral partition: an offset that no record has had yet."""
    epochs: list[tuple[int, int]] = []
    """Each epoch and its first offset, in order."""
    segments: list[SegmentInfo] = []
    """In order. From `evicted_offset` on, each starts where the one before it ends."""
    compacted_offset: int = 0
    """Below it, no key has two records."""
    tombstones: list[tuple[int, int]] = []
    """Offsets below which there are tombstones, each with the time when compaction passed it."""
    snapshot: Snapshot = field(default_factory=Snapshot)
    """Taken when a segment is sealed."""
    evicted_offset: int = 0
    """Below it, what `segments` leave out is in the bucket."""
