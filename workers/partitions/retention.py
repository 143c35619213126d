"""Which segments a topic's retention settings let go.

Age counts from a segment's last write, by the broker's clock. Records' own timestamps play no part,
so neither a wrong clock in a producer nor a backfill of old events can shorten or lengthen it.
"""

from workers.api.setting_kinds import UNLIMITED
from workers.wal.manifest import SegmentInfo


def start_offset(segments: list[SegmentInfo], keep_ms: int, keep_bytes: int, now_ms: int) -> int:
    """The offset below which nothing has to be kept."""
    segments = [info for info in segments if info.size]
    offset, left_bytes = 0, sum(info.size for info in segments)
    for info in segments:
        left_bytes -= info.size
        too_old = UNLIMITED != keep_ms <= now_ms - info.written_ms
        too_much = UNLIMITED != keep_bytes <= left_bytes
        if not (too_old or too_much):
            break
        offset = info.end_offset
    return offset
