"""Finds the end of a partition's open segment, whatever ended the last process.

| What is found                       | What it means    | What is done                       |
|-------------------------------------|------------------|------------------------------------|
| intact batches past the watermark   | it trails        | they are kept, and synced          |
| anything else past the watermark    | a torn write     | it is cut, with all that follows   |
| damage below the watermark          | loss             | readers get a gap; offsets stay    |
| the file ends below the watermark   | loss             | the same, and the segment is sealed|
| no watermark, or another segment's  | no sync is known | it counts as the segment's start   |
| neither a watermark nor a file      | unknown loss     | the partition does not open        |
"""

import logging
import os

from tailrace._errors import StorageError
from tailrace._limits import MIB
from tailrace._records import layout
from workers.wal import watermark
from workers.wal.index import IndexDamagedError
from workers.wal.manifest import now_ms
from workers.wal.reader import NO_LIMIT, SegmentReader
from workers.wal.segment import Segment
from workers.wal.watermark import Mark

_log = logging.getLogger(__name__)


def survey(segment: Segment) -> Mark:
    """Fill in the segment's info from its files, without changing them. Return its watermark."""
    info, file_bytes = segment.info, segment.log.size()
    marked = watermark.read(segment.home.folder, info)
    if not marked and not os.path.exists(segment.log.path):
        raise StorageError(
            f"{segment.log.path} is missing, and nothing says how far it went; restore it, or put "
            f"an empty file there to go on from offset {info.base_offset}"
        )
    synced, info.written_ms = marked or (Mark(0, info.base_offset), info.created_ms)
    end, reader = synced, SegmentReader(segment, mapped=True)
    info.sealed = file_bytes < synced.position
    while not info.sealed and (run := reader.intact(end, Mark(file_bytes, NO_LIMIT), MIB)).data:
        end, info.written_ms = run.end, now_ms()
    info.size, info.end_offset = segment.synced = segment.durable = end
    info.records = info.end_offset - info.base_offset
    return synced


def is_torn(segment: Segment) -> bool:
    return any(segment.log.view(segment.info.size, layout.HEADER_BYTES))


def recover(segment: Segment) -> bool:
    """Return whether the watermark is behind."""
    info, synced = segment.info, survey(segment)
    if info.sealed:
        _log.error("%s has lost its end, up to offset %d", segment.log.path, synced.offset)
    elif segment.log.size() > synced.position:
        if is_torn(segment):
            segment.was_torn = True
            _log.warning(
                "cutting a torn write off %s at offset %d", segment.log.path, info.end_offset
            )
        # Cut for good: a batch behind the tear must not line up with those written next.
        segment.log.close()
        segment.log.truncate(info.size)
        segment.log.sync()
    else:
        segment.log.create()
    reader = SegmentReader(segment, mapped=True)
    try:
        info.max_timestamp_ms = max(reader.reindex(segment.index.cut_after(synced.offset)))
    except IndexDamagedError:
        info.max_timestamp_ms = max(reader.reindex(segment.index.clear()))
    return synced != segment.end
