"""Shared memory where each gateway posts its load, so that the idlest takes the next connection."""

import os
import struct
import time
from typing import NamedTuple

from tailrace.ringbuf import libc
from tailrace.workers.api.control import ROUTER

CLOSED = 2**64 - 1
"""The load of a gateway that takes no connections."""
_ENTRY = struct.Struct("=QQ")


def gateway_number(front: int) -> int:
    """Return a gateway's number, given its number among the fronts. They follow the router."""
    return front - ROUTER - 1


class PostedLoad(NamedTuple):
    load: int
    posted_ns: int
    """This is 0 until the gateway has started for the first time."""
    gateway: int


class Loads:
    """Readers take no lock. A torn read can only send one connection to a busier gateway."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._size = os.fstat(descriptor).st_size

    @classmethod
    def create(cls, gateways: int) -> "Loads":
        descriptor = libc.memfd_create("loads")
        os.pwrite(descriptor, _ENTRY.pack(CLOSED, 0) * gateways, 0)
        return cls(descriptor)

    def post(self, gateway: int, load: int) -> None:
        os.pwrite(self.descriptor, _ENTRY.pack(load, time.monotonic_ns()), gateway * _ENTRY.size)

    def read(self) -> list[PostedLoad]:
        entries = _ENTRY.iter_unpack(os.pread(self.descriptor, self._size, 0))
        return [PostedLoad(load, posted_ns, n) for n, (load, posted_ns) in enumerate(entries)]
