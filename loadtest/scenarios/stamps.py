"""The value of a record.

| sequence: u64 | due: f64 | filler, the same in all of a user's records |

The sequence counts from 0 in each partition. `due` is the scheduled time, on the monotonic clock.
"""

import os
import struct
from collections.abc import Iterable

_HEAD = struct.Struct("<Qd")


class Stamps:
    def __init__(self, size: int) -> None:
        self._size = size
        self._filler = os.urandom(size - _HEAD.size)

    def make(self, first_sequence: int, due: Iterable[float]) -> list[bytes]:
        return [_HEAD.pack(*head) + self._filler for head in enumerate(due, first_sequence)]

    def read(self, value: bytes | None) -> tuple[int, float] | None:
        """Return the sequence and the scheduled time, or None if this user made no such value."""
        if value is None or len(value) != self._size or not value.endswith(self._filler):
            return None
        return _HEAD.unpack_from(value)
