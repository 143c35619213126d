"""How far a partition's open segment is known to be synced.

A scan cannot tell a torn tail from damage, and this can: below it, damage is loss. The file is
overwritten in place and only after a sync, so it may trail the truth but never leads it.
It holds this twice, against a flipped bit:

     0 segment id    8 position    16 offset    24 time of the last write    32 CRC-32 u32
"""

import struct
import zlib
from pathlib import Path
from typing import NamedTuple

from workers.wal.files import File
from workers.wal.manifest import SegmentInfo

FILE_NAME = "watermark"
_FIELDS = struct.Struct("<qqqq")
_CRC = struct.Struct("<I")


class Mark(NamedTuple):
    """A place between two batches."""

    position: int
    offset: int


def write(file: File, info: SegmentInfo, mark: Mark) -> None:
    fields = _FIELDS.pack(info.id, *mark, info.written_ms)
    file.create()
    file.write(0, (fields + _CRC.pack(zlib.crc32(fields))) * 2)


def read(folder: Path, info: SegmentInfo) -> tuple[Mark, int] | None:
    """Return the mark and the time, if there is one for this segment."""
    try:
        content = (folder / FILE_NAME).read_bytes()
    except FileNotFoundError:
        return None
    for at in (0, _FIELDS.size + _CRC.size):
        fields = content[at : at + _FIELDS.size]
        if content[at + _FIELDS.size :].startswith(_CRC.pack(zlib.crc32(fields))):
            segment_id, position, offset, written_ms = _FIELDS.unpack(fields)
            if segment_id == info.id:
                return Mark(position, offset), written_ms
    return None
