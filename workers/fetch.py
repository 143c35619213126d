"""Serves one fetch: reads what there is, or parks until there is something."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from tailrace import _wire as wire
from tailrace._errors import TailraceError
from tailrace._limits import MAX_FETCH_BYTES
from tailrace._records import layout, markers
from tailrace._records.compression import Inflater
from tailrace._records.unpacker import Unpacker
from workers.api.extents import Extent
from workers.api.kafka import FetchAll, FetchedAll, Range
from workers.partitions.base import Partition, Read
from workers.partitions.owned import OwnedPartitions
from workers.tier.cache import NotCachedError

Payloads = list[memoryview | Extent]
ReadCopy = Callable[[wire.ReadPart, int], Awaitable[Read]]

_BUCKET_SECONDS = 2.0
"""How long a fetch waits for the bucket, however soon it was to end. The load goes on after it."""
_LOADS_PER_FETCH = 4


def _failed(asked: wire.FetchPart, error: TailraceError) -> wire.FetchedPart:
    return wire.FetchedPart(asked.topic, asked.partition, error=wire.Error.of(error))


def _only_empty(batches: memoryview) -> bool:
    """KafkaJS would ask for such a run for ever. Every client steps over a marker at its end."""
    return bool(batches) and not any(header.records for header, _ in layout.split(batches))


class PendingFetch:
    def __init__(
        self,
        request: wire.Fetch,
        owned: OwnedPartitions,
        inflater: Inflater,
        read_copy: ReadCopy | None = None,
    ) -> None:
        self._request = request
        self._owned = owned
        self._read_copy = read_copy
        self._inflater = inflater
        self._woken = asyncio.Event()
        self._due = not request.max_wait_ms
        self._hurried = False
        self._watched: set[Partition] = set()
        self._awaited: list[wire.FetchedPart] = []
        """The answers for the parts that wait for the bucket, should that take too long."""

    def hurry(self) -> None:
        """Answer now, with whatever there is."""
        self._hurried = True
        self._end_wait()

    def _end_wait(self) -> None:
        self._due = True
        self._woken.set()

    async def serve(self, room: Callable[[], Awaitable[None]]) -> tuple[wire.Fetched, Payloads]:
        """`room` waits until the link can take an answer, so that few are in memory at once."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._unwatch)
            later, patience = asyncio.get_running_loop().call_later, None
            if not self._due:
                stack.callback(later(self._request.max_wait_ms / 1000, self._end_wait).cancel)
            while True:
                await room()
                self._woken.clear()
                last_try = self._due
                parts, payloads = await self._read()
                if parts or (last_try and not self._awaited):
                    return self._reply(parts), payloads
                if self._awaited and self._hurried:
                    # An empty answer would say that there is no more.
                    return self._reply(self._awaited), [memoryview(b"")] * len(self._awaited)
                if self._awaited and not patience:
                    stack.callback((patience := later(_BUCKET_SECONDS, self.hurry)).cancel)
                await self._woken.wait()

    def _reply(self, parts: list[wire.FetchedPart]) -> wire.Fetched:
        if not isinstance(self._request, FetchAll):
            return wire.Fetched(parts)
        ranges = []
        for asked in self._request.parts:  # Those past the budget too.
            with contextlib.suppress(TailraceError):
                own = self._owned.get(asked)
                ends = own.start_offset, own.stable_offset, own.released_offset
                ranges.append(Range(asked.topic, asked.partition, *ends))
        return FetchedAll(parts, ranges=ranges)

    def _unwatch(self) -> None:
        for partition in self._watched:
            partition.watchers.discard(self._woken.set)

    async def _read(self) -> tuple[list[wire.FetchedPart], Payloads]:
        parts: list[wire.FetchedPart] = []
        payloads: Payloads = []
        budget = max(1, min(self._request.max_bytes, MAX_FETCH_BYTES))
        share = self._request.partition_bytes if isinstance(self._request, FetchAll) else budget
        self._awaited, colds = [], []
        for asked in self._request.parts:
            try:
                found = await self._read_part(asked, max(1, min(share, budget)))
            except NotCachedError as cold:  # The other parts do not wait for it.
                if len(self._awaited) < _LOADS_PER_FETCH:
                    self._awaited.append(_failed(asked, cold))
                    colds.append(cold.load)
                continue
            except TailraceError as error:
                found = _failed(asked, error), memoryview(b"")
            if found:
                parts.append(found[0])
                payloads.append(found[1])
                budget -= len(found[1])
                if budget <= 0:
                    break
        for load in colds:
            load(None if parts else self._woken)
        return parts, payloads

    async def _read_part(
        self, asked: wire.ReadPart, max_bytes: int
    ) -> tuple[wire.FetchedPart, memoryview | Extent] | None:
        read: Read | None
        if asked.segment and self._read_copy:
            read, deleted = await self._read_copy(asked, max_bytes), False
        else:
            partition, place = self._owned.get(asked), (asked.offset, asked.epoch)
            partition.watchers.add(self._woken.set)
            self._watched.add(partition)
            read = partition.detour(*place) if asked.detour else None
            read = read or await partition.read(*place, max_bytes, self._request.isolation)
            deleted = partition.deleted
        if read is None:
            return None
        if self._request.format == "records" and read.batches:
            payload = self._unpack(asked, read, max_bytes)
        elif isinstance(self._request, FetchAll) and _only_empty(read.batches):
            payload = markers.marker(0, 0, commit=True)
            layout.stamp(payload, read.part.next_offset - 1, layout.NULL)
        else:
            payload = read.shareable
        if not deleted:
            traffic = self._owned.traffic[asked.topic_id]
            traffic.bytes_out += len(payload)
            if reason := read.part.gap:
                traffic.gaps[reason] = traffic.gaps.get(reason, 0) + 1
        return read.part, payload

    def _unpack(self, asked: wire.FetchPart, read: Read, max_bytes: int) -> memoryview | Extent:
        unpacker = Unpacker(
            read.batches, asked.topic, asked.partition, asked.offset, self._inflater
        )
        records = unpacker.unpack(max_bytes)
        if not unpacker.finished:
            read.part.next_offset = unpacker.offset
        return records
