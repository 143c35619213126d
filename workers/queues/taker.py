"""A `Take` request that waits, and what has been gathered for it so far."""

import asyncio
from enum import IntEnum

from msgspec import Struct

from tailrace._protocol import wire
from tailrace._protocol.values import Gap
from tailrace.workers.api.kafka import Acquiring
from tailrace.workers.requests import Requester


class Outlook(IntEnum):
    """Whether a partition that has no more jobs at hand is about to have some."""

    NONE = 0
    SLOW = 1
    """It is opening, or its records are on their way from the bucket."""
    SOON = 2


class Taker(Struct, eq=False):
    request: wire.Take
    requester: Requester
    serial: int
    wanted: int
    """How many more jobs it takes."""
    acquiring: Acquiring | None = None
    """It is set for a share consumer, whose `rows` are batches."""
    runs: dict[int, list[tuple[int, int, int]]] = {}
    """For a share consumer: the runs of `AcquiredPart`, by partition."""
    offsets: dict[int, list[int]] = {}
    """The jobs that are leased to it, by partition."""
    epochs: dict[int, int] = {}
    """The epoch of the last of those jobs, by partition."""
    rows: dict[int, list[memoryview]] = {}
    size_bytes: int = 0
    gaps: list[Gap] = []
    ready: bool = False
    suspect: bool = False
    report: bool = False
    reads: int = 0
    """How often it has waited for a read, to get more jobs than it has."""
    expired: bool = False
    timer: asyncio.TimerHandle | None = None
