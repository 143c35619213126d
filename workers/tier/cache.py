"""The parts of objects that have been read lately, and the reads that are under way."""

import asyncio
import functools
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from tailrace._errors import BrokerUnavailableError, TailraceError
from tailrace._limits import KIB, MIB

CHUNK_BYTES = 4 * MIB
READ_AHEAD_CHUNKS = 4
_CAPACITY_BYTES = 96 * MIB
"""The largest batch has to fit."""
_ENTRY_BYTES = KIB
_MAX_LOADS = 8
_MAX_UNUSED = 8
"""Of the chunks that were read ahead. More would push each other out before their readers came."""
_UNUSED_SECONDS = 5.0
_FAILURE_SECONDS = 0.5


class Chunk(NamedTuple):
    object: str
    position: int
    length: int


class NotCachedError(BrokerUnavailableError):
    """`load` starts to get what is needed, and sets its event when it is worth asking again."""

    def __init__(self, load: Callable[[asyncio.Event], None]) -> None:
        super().__init__("those records are in the bucket, which has yet to answer")
        self.load = load


class Cache:
    """`read` gives as much of a chunk as there is."""

    def __init__(self, read: Callable[[Chunk], Awaitable[memoryview]]) -> None:
        self._read = read
        self._chunks: OrderedDict[Chunk, memoryview] = OrderedDict()
        self._bytes = 0
        self._failures: dict[Chunk, memoryview | TailraceError] = {}
        """What came instead. It is kept just long enough for those who waited."""
        self._loads: dict[Chunk, asyncio.Task[None]] = {}
        self._unused: dict[Chunk, float] = {}
        """When each was asked for. One whose reader does not come stops counting."""
        self._waiters: set[asyncio.Event] = set()

    def get(self, chunks: list[Chunk]) -> list[memoryview]:
        """Up to the first that is short."""
        found = []
        for at, chunk in enumerate(chunks):
            if chunk in self._chunks:
                self._chunks.move_to_end(chunk)
                self._unused.pop(chunk, None)
                found.append(self._chunks[chunk])
                continue
            failure = self._failures.get(chunk)
            if failure is None:
                raise NotCachedError(functools.partial(self._demand, chunks[at:]))
            if isinstance(failure, TailraceError):
                raise failure.with_traceback(None)
            return [*found, failure]
        return found

    def _demand(self, chunks: list[Chunk], done: asyncio.Event) -> None:
        for chunk in chunks:
            self._start(chunk, _MAX_LOADS)
        self._waiters.add(done)

    def read_ahead(self, chunks: Iterable[Chunk]) -> None:
        now = time.monotonic()
        self._unused = {c: at for c, at in self._unused.items() if now - at < _UNUSED_SECONDS}
        for chunk in chunks:
            if len(self._unused) < _MAX_UNUSED and self._start(chunk, READ_AHEAD_CHUNKS):
                self._unused[chunk] = now

    def _start(self, chunk: Chunk, most_loads: int) -> bool:
        known = chunk in self._chunks or chunk in self._loads or chunk in self._failures
        if known or len(self._loads) >= most_loads:
            return False
        self._loads[chunk] = asyncio.create_task(self._load(chunk))
        return True

    async def _load(self, chunk: Chunk) -> None:
        found: memoryview | TailraceError
        try:
            found = await self._read(chunk)
        except TailraceError as error:
            found = error
        finally:
            del self._loads[chunk]
            waiters, self._waiters = self._waiters, set()
            for waiter in waiters:
                waiter.set()
        if isinstance(found, TailraceError) or len(found) < chunk.length:
            self._failures[chunk] = found
            self._unused.pop(chunk, None)
            asyncio.get_running_loop().call_later(_FAILURE_SECONDS, self._failures.pop, chunk)
            return
        self._chunks[chunk] = found
        self._bytes += chunk.length + _ENTRY_BYTES
        while self._bytes > _CAPACITY_BYTES:
            oldest, _ = self._chunks.popitem(last=False)
            self._bytes -= oldest.length + _ENTRY_BYTES
            self._unused.pop(oldest, None)
