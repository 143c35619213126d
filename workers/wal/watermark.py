"""How far a partition's open segment is known to be synced.

A scan cannot tell a torn tail from damage, and this can: below it, damage is loss. The file is
overwritten in place and only after a sync, so it may trail the truth but never leads it.

     0 segment id  i64      8 position  i64      16 offset  i64      24 CRC-32  u32
"""

import struct
import zlib
from typing import NamedTuple

from workers.wal.files import File

FILE_NAME = "watermark"
_FIELDS = struct.Struct("<qqq")
_CRC = struct.Struct("<I")


class Mark(NamedTuple):
    """A place between two batches."""

    position: int
    offset: int


def write(file: File, segment_id: int, mark: Mark) -> None:
    fields = _FIELDS.pack(segment_id, *mark)
    file.create()
    file.write(0, fields + _CRC.pack(zlib.crc32(fields)))


def read(file: File, segment_id: int) -> Mark | None:
    content = file.read(0, _FIELDS.size + _CRC.size)
    fields = content[: _FIELDS.size]
    if content[_FIELDS.size :] != _CRC.pack(zlib.crc32(fields)):
        return None
    marked_id, position, offset = _FIELDS.unpack(fields)
    return Mark(position, offset) if marked_id == segment_id else None
