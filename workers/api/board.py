"""Shared memory where each child of the supervisor posts its pulse and its latest report.

Readers never disturb the writer, and take no lock. Each child has a slot. A worker's slot is its
number, and the slots of the fronts follow those of the workers. A slot holds:

       0 pulse    u64  the time of the child's last pulse, which stops if its loop does
       8 position u64  where the report begins, within the slot
      16 length   u32  of the report
      20 CRC-32   u32  of the report
      24 vouched  u64  in a cluster: when the watchdog thread last saw the loop turn or wait
      32 sync     u32  in a cluster: how long a sync took at that time, in ms
    then two report areas, used in turn, so that a writer that dies leaves a whole report behind

The memory grows as it is written. A slot that was never written reads as zeros.
"""

import os
import struct
import time
import zlib

import msgspec

from tailrace._protocol.limits import MIB
from tailrace.ringbuf import libc
from tailrace.workers.api.settings import MAX_GATEWAYS

PULSE_SECONDS = 1.0
STALLED_SECONDS = 2.5 * PULSE_SECONDS

_PULSE = struct.Struct("=Q")
_POINTER = struct.Struct("=QII")
_VOUCHER = struct.Struct("=QI")
_VOUCHER_AT = _PULSE.size + _POINTER.size
_MAX_REPORT_BYTES = 64 * MIB
"""More than the report of a worker that has every topic and group, under the longest names."""
_REPORT_AREAS = (4096, 4096 + _MAX_REPORT_BYTES)
_SLOT_BYTES = _REPORT_AREAS[1] + _MAX_REPORT_BYTES
_TRIES = 5


def front_slot(front: int, workers: int) -> int:
    return workers + front


def web_slot(workers: int) -> int:
    """The HTTP server's slot follows those of the router and of all gateways."""
    return front_slot(1 + MAX_GATEWAYS, workers)


class Board:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def create(cls) -> "Board":
        return cls(libc.memfd_create("board"))

    def _unpack(self, slot: int, at: int, layout: struct.Struct) -> tuple[int, ...]:
        packed = os.pread(self.descriptor, layout.size, slot * _SLOT_BYTES + at)
        return layout.unpack(packed.ljust(layout.size, b"\0"))

    def beat(self, slot: int) -> None:
        os.pwrite(self.descriptor, _PULSE.pack(time.monotonic_ns()), slot * _SLOT_BYTES)

    def pulse(self, slot: int) -> int:
        return self._unpack(slot, 0, _PULSE)[0]

    def silent_seconds(self, slot: int) -> float:
        return (time.monotonic_ns() - self.pulse(slot)) / 1e9

    def vouch(self, slot: int, sync_seconds: float) -> None:
        voucher = _VOUCHER.pack(time.monotonic_ns(), min(int(sync_seconds * 1000), 2**31))
        os.pwrite(self.descriptor, voucher, slot * _SLOT_BYTES + _VOUCHER_AT)

    def any_hung(self, workers: int) -> bool:
        """Return whether any worker's loop is stalled, rather than only waiting for its disk."""
        long_ago_ns = time.monotonic_ns() - STALLED_SECONDS * 1e9
        return any(
            self.silent_seconds(slot) > STALLED_SECONDS
            and self._unpack(slot, _VOUCHER_AT, _VOUCHER)[0] < long_ago_ns
            for slot in range(workers)
        )

    def sync_ms(self, slot: int) -> int:
        """Return how long the child's disk takes to sync, or how late its pulse is, if longer."""
        overdue_ms = int((self.silent_seconds(slot) - PULSE_SECONDS) * 1000)
        return max(self._unpack(slot, _VOUCHER_AT, _VOUCHER)[1], overdue_ms)

    def post(self, slot: int, report: msgspec.Struct) -> None:
        packed, start = msgspec.msgpack.encode(report), slot * _SLOT_BYTES
        assert len(packed) <= _MAX_REPORT_BYTES
        in_use = self._unpack(slot, _PULSE.size, _POINTER)[0]
        position = _REPORT_AREAS[in_use == _REPORT_AREAS[0]]
        os.pwrite(self.descriptor, packed, start + position)
        pointer = _POINTER.pack(position, len(packed), zlib.crc32(packed))
        os.pwrite(self.descriptor, pointer, start + _PULSE.size)

    def read(self, slot: int) -> bytes:
        """Return the latest report as msgpack, or no bytes if there is none yet."""
        for _ in range(_TRIES):
            position, length, crc = self._unpack(slot, _PULSE.size, _POINTER)
            packed = os.pread(self.descriptor, length, slot * _SLOT_BYTES + position)
            if zlib.crc32(packed) == crc:
                return packed
        return b""
