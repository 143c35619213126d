"""What a partition's `manifest` file holds: the facts that its segment files cannot vouch for."""

from msgspec import Struct

from tailrace._records.layout import NULL

FILE_NAME = "manifest"


class SegmentInfo(Struct):
    id: int
    """Random. It tells this segment's indexes and watermark from those of one with its name."""
    base_offset: int
    end_offset: int
    """Exclusive. In the file, this and the next two are exact only for a sealed segment."""
    size: int = 0
    max_timestamp_ms: int = NULL
    created_ms: int = 0
    sealed: bool = False


class Manifest(Struct):
    topic_id: int
    start_offset: int = 0
    epochs: list[tuple[int, int]] = []
    """Each epoch and its first offset, in order."""
    segments: list[SegmentInfo] = []
    """In order, each starting where the one before it ends."""
