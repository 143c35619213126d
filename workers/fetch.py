"""Reads the partitions that one request names, each from where its last read ended.

A partition is read again only when it has news, so a wait costs the same for any number of them.
"""

import asyncio
import contextlib
import zlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable

from msgspec import Struct

from tailrace._protocol import wire
from tailrace._protocol.errors import TailraceError
from tailrace._protocol.limits import MAX_FETCH_BYTES
from tailrace._protocol.records.compression import Inflater
from tailrace._protocol.records.unpacker import Unpacker
from tailrace.workers.api.extents import Extent
from tailrace.workers.partitions.base import Partition, Read
from tailrace.workers.partitions.owned import OwnedPartitions
from tailrace.workers.remote.cache import NotCachedError

Payloads = list[memoryview | Extent]
News = tuple[list[wire.FetchedPart], Payloads]
ReadCopy = Callable[[wire.ReadPart, int], Awaitable[Read]]
Room = Callable[[], Awaitable[None]]
"""Waits until few enough replies are on their way to the requester."""

_BUCKET_SECONDS = 2.0
"""How long a read waits for the bucket, even past `max_wait_ms`. The download then continues."""
_LOADS_PER_FETCH = 4
_NOTHING = memoryview(b"")


class LogSource(Struct):
    owned: OwnedPartitions
    inflater: Inflater
    read_copy: ReadCopy | None


def _failed(asked: wire.FetchPart, error: TailraceError) -> wire.FetchedPart:
    return wire.FetchedPart(asked.topic, asked.partition, error=wire.Error.of(error))


def _without_aborted(partition: Partition, read: Read, offset: int) -> Read:
    visible = partition.producers.aborted.hide(read.batches, offset, read.part.next_offset)
    return read if visible is read.batches else Read(read.part, visible, visible)


class ReadPosition(Struct, eq=False):
    """One part of a request. It is the watcher of its partition."""

    reader: "PartsReader"
    asked: wire.ReadPart
    partition: Partition | None = None

    def __hash__(self) -> int:
        return id(self)

    def __call__(self) -> None:
        self.reader.on_news(self)

    def watch(self, partition: Partition | None) -> None:
        if self.partition:
            self.partition.watchers.discard(self)
        if partition:
            partition.watchers.add(self)
        self.partition = partition


class PartsReader:
    """`kafka.Envelope` explains `partition_bytes` and `names_only`."""

    def __init__(
        self,
        request: wire.Fetch | wire.Subscribe,
        source: LogSource,
        partition_bytes: int | None = None,
        names_only: bool = False,
    ) -> None:
        self.max_bytes = max(1, min(request.max_bytes, MAX_FETCH_BYTES))
        """The limit for the next read. With 0 or less, nothing is read."""
        self.on_news: Callable[[ReadPosition], None] = self.mark
        self.is_reading = self.must_answer = False
        self._positions = [ReadPosition(self, asked) for asked in request.parts]
        self.unread = OrderedDict.fromkeys(self._positions)
        """The positions that may have news, in the order in which they are to be read."""
        self._request = request
        self._source = source
        self._partition_bytes, self._names_only = partition_bytes, names_only
        self._woken = asyncio.Event()
        self._hurried = False
        self._awaited: dict[ReadPosition, wire.FetchedPart] = {}
        """The errors to reply with for the parts that wait for the bucket, if it takes too long."""

    def mark(self, position: ReadPosition) -> None:
        self.unread[position] = None
        self._woken.set()

    def end_wait(self) -> None:
        """Have `next_news` return even if there is none, unless the bucket may have some."""
        self.must_answer = True
        self._woken.set()

    def hurry(self) -> None:
        """Have `next_news` return now, with whatever there is."""
        self._hurried = True
        self.end_wait()

    async def next_news(self, room: Room) -> News:
        bucket_timer = None
        try:
            while True:
                await room()
                self._woken.clear()
                last_try, self.is_reading = self.must_answer, True
                parts, payloads = await self._read()
                self.is_reading = False
                if parts or (last_try and not self._awaited):
                    return parts, payloads
                if self._awaited and self._hurried:  # No news would say that there is no more.
                    for position, part in self._awaited.items():
                        self._go_on(position, part)
                    return list(self._awaited.values()), [_NOTHING] * len(self._awaited)
                if self._awaited and not bucket_timer:
                    bucket_timer = asyncio.get_running_loop().call_later(
                        _BUCKET_SECONDS, self.hurry
                    )
                await self._woken.wait()
        finally:
            self.must_answer = self._hurried = False
            if bucket_timer:
                bucket_timer.cancel()

    def close(self) -> None:
        for position in self._positions:
            position.watch(None)
        self._positions, self.unread, self._awaited = [], OrderedDict(), {}
        del self.on_news  # It refers to this object, which would then wait for the collector.

    async def _read(self) -> News:
        parts: list[wire.FetchedPart] = []
        payloads: Payloads = []
        budget = self.max_bytes
        limit = budget if self._partition_bytes is None else self._partition_bytes
        self._awaited, loads = {}, []
        for _ in range(len(self.unread)):
            if budget <= 0:
                break
            del self.unread[position := next(iter(self.unread))]
            try:
                found = await self._read_part(position, max(1, min(limit, budget)))
            except NotCachedError as uncached:  # The other parts do not wait for this one.
                self.unread[position] = None
                if len(self._awaited) < _LOADS_PER_FETCH:
                    self._awaited[position] = _failed(position.asked, uncached)
                    loads.append(uncached.load)
                continue
            except TailraceError as error:
                found = _failed(position.asked, error), _NOTHING
            if found:
                parts.append(found[0])
                payloads.append(found[1])
                budget -= len(found[1])
                self._go_on(position, found[0])
        for load in loads:
            load(None if parts else self._woken)
        return parts, payloads

    def _go_on(self, position: ReadPosition, part: wire.FetchedPart) -> None:
        """A part is read no further after an error, or after its reader was sent elsewhere."""
        if part.error or part.copy:
            position.watch(None)
            self.unread.pop(position, None)
        elif part.next_offset < part.end_offset or part.rewound or part.gap:
            self.unread[position] = None

    async def _read_part(
        self, position: ReadPosition, max_bytes: int
    ) -> tuple[wire.FetchedPart, memoryview | Extent] | None:
        read: Read | None
        asked, source, isolation = position.asked, self._source, self._request.isolation
        if self._names_only:
            position.watch(source.owned.get(asked))
            return wire.FetchedPart(asked.topic, asked.partition), _NOTHING
        if asked.segment and source.read_copy:
            read = await source.read_copy(asked, max_bytes)
        else:
            position.watch(partition := source.owned.get(asked))
            read = await partition.fetch(asked, max_bytes, isolation)
            if read and isinstance(self._request, wire.ReadCut):
                read = _without_aborted(partition, read, asked.offset)
        return read and (read.part, self.hand_over(position, read, max_bytes))

    def hand_over(self, position: ReadPosition, read: Read, max_bytes: int) -> memoryview | Extent:
        """Return a read's payload in the request's format, and move the position past it."""
        asked, part, payload = position.asked, read.part, read.shareable
        if self._request.format == "records" and read.batches:
            inflater = self._source.inflater
            unpacker = Unpacker(read.batches, asked.topic, asked.partition, asked.offset, inflater)
            payload = unpacker.unpack(max_bytes)
            part.checksum = zlib.crc32(payload)
            if not unpacker.finished:
                part.next_offset = unpacker.offset
        if not (position.partition and position.partition.deleted):
            traffic = self._source.owned.traffic[asked.topic_id]
            traffic.bytes_out += len(payload)
            if reason := part.gap:
                traffic.gaps[reason] = traffic.gaps.get(reason, 0) + 1
        asked.offset, asked.epoch, asked.horizon = part.next_offset, part.epoch, part.horizon
        return payload

    async def fetch(self, max_wait_ms: int, room: Room) -> tuple[wire.Fetched, Payloads]:
        """Serve a fetch, which is a subscription that ends with its first reply."""
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            if max_wait_ms:
                timer = asyncio.get_running_loop().call_later(max_wait_ms / 1000, self.end_wait)
                stack.callback(timer.cancel)
            else:
                self.end_wait()
            parts, payloads = await self.next_news(room)
        if self._partition_bytes is None:
            return wire.Fetched(parts), payloads
        ranges = []
        for asked in self._request.parts:  # This includes the parts that were past the budget.
            with contextlib.suppress(TailraceError):
                own = self._source.owned.get(asked)
                ends = own.start_offset, own.stable_offset, own.high_watermark
                ranges.append(wire.PartitionRange(asked.topic, asked.partition, *ends))
        return wire.Fetched(parts, ranges=ranges), payloads
