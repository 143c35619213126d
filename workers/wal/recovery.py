"""Finds the end of a partition's open segment, whatever ended the last process.

| What is found                       | What it means    | What is done                       |
|-------------------------------------|------------------|------------------------------------|
| intact batches past the watermark   | it trails        | they are kept, and synced          |
| anything else past the watermark    | a torn write     | it is cut, with all that follows   |
| damage below the watermark          | loss             | readers get a gap; offsets stay    |
| the file ends below the watermark   | loss             | the same, and the segment is sealed|
| no watermark, or another segment's  | no sync is known | it counts as the segment's start   |
"""

import logging

from tailrace._limits import MIB
from tailrace._records import layout
from workers.wal.index import IndexDamagedError
from workers.wal.reader import NO_LIMIT, SegmentReader
from workers.wal.segment import Segment
from workers.wal.watermark import Mark

_log = logging.getLogger(__name__)


def recover(segment: Segment, watermark: Mark | None) -> None:
    info, file_bytes = segment.info, segment.log.size()
    synced = end = watermark or Mark(0, info.base_offset)
    reader = SegmentReader(segment, mapped=True)
    if file_bytes < synced.position:
        _log.error("%s has lost its end, up to offset %d", segment.log.path, synced.offset)
        info.sealed = True
    else:
        segment.log.create()
        while (run := reader.intact(end, Mark(file_bytes, NO_LIMIT), MIB)).data:
            end = run.end
        if any(segment.log.read(end.position, layout.HEADER_BYTES)):
            _log.warning("cutting a torn write off %s at offset %d", segment.log.path, end.offset)
        if file_bytes > synced.position:
            # Cut for good: a batch behind the tear must not line up with those written next.
            segment.log.close()
            segment.log.truncate(end.position)
            segment.log.sync()
    info.size, info.end_offset = segment.synced = end
    try:
        last_entry = segment.index.cut_after(synced.offset)
        info.max_timestamp_ms = max(reader.reindex(last_entry))
    except IndexDamagedError:
        info.max_timestamp_ms = max(reader.reindex(segment.index.clear()))
