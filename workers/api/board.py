"""Shared memory where each child of the supervisor posts its pulse and its latest report.

Readers never disturb the writer, and take no lock. Each child has a slot, the fronts' first:

       0 pulse   u64  changes while the child's loop turns
       8 place   u64  of the report, in the slot
      16 length  u32
      20 CRC-32  u32
    then two places, used in turn, so that a writer that dies leaves a whole report behind

Only what is written takes memory.
"""

import os
import struct
import time
import zlib

import msgspec

from tailrace._limits import MIB

PULSE_SECONDS = 1.0
STALLED_SECONDS = 2.5 * PULSE_SECONDS
ROUTER_SLOT, GATEWAY_SLOT = 0, 1

_PULSE = struct.Struct("=Q")
_POINTER = struct.Struct("=QII")
_MAX_REPORT_BYTES = 32 * MIB
_PLACES = (4096, 4096 + _MAX_REPORT_BYTES)
_SLOT_BYTES = _PLACES[1] + _MAX_REPORT_BYTES
_TRIES = 5


def slot_of(worker: int) -> int:
    return GATEWAY_SLOT + 1 + worker


class Board:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def create(cls, workers: int) -> "Board":
        descriptor = os.memfd_create("board")
        os.ftruncate(descriptor, slot_of(workers) * _SLOT_BYTES)
        return cls(descriptor)

    def beat(self, slot: int) -> None:
        os.pwrite(self.descriptor, _PULSE.pack(time.monotonic_ns()), slot * _SLOT_BYTES)

    def pulse(self, slot: int) -> bytes:
        return os.pread(self.descriptor, _PULSE.size, slot * _SLOT_BYTES)

    def silent_seconds(self, slot: int) -> float:
        return (time.monotonic_ns() - int(_PULSE.unpack(self.pulse(slot))[0])) / 1e9

    def _pointer(self, slot: int) -> tuple[int, ...]:
        at = slot * _SLOT_BYTES + _PULSE.size
        return _POINTER.unpack(os.pread(self.descriptor, _POINTER.size, at))

    def post(self, slot: int, report: msgspec.Struct) -> None:
        packed, start = msgspec.msgpack.encode(report), slot * _SLOT_BYTES
        assert len(packed) <= _MAX_REPORT_BYTES
        place = _PLACES[self._pointer(slot)[0] == _PLACES[0]]
        os.pwrite(self.descriptor, packed, start + place)
        pointer = _POINTER.pack(place, len(packed), zlib.crc32(packed))
        os.pwrite(self.descriptor, pointer, start + _PULSE.size)

    def read(self, slot: int) -> bytes:
        """The latest report, as msgpack. Empty if there is none yet."""
        for _ in range(_TRIES):
            place, length, crc = self._pointer(slot)
            packed = os.pread(self.descriptor, length, slot * _SLOT_BYTES + place)
            if zlib.crc32(packed) == crc:
                return packed
        return b""
