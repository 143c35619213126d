"""Serves one fetch: reads what there is, or parks until there is something."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from tailrace import _wire as wire
from tailrace._errors import TailraceError
from tailrace._limits import MAX_FETCH_BYTES
from tailrace._records.compression import Inflater
from tailrace._records.unpacker import Unpacker
from workers.api.extents import Extent
from workers.partitions.base import Partition, Read
from workers.partitions.owned import OwnedPartitions

Payloads = list[memoryview | Extent]


class PendingFetch:
    def __init__(self, request: wire.Fetch, owned: OwnedPartitions, inflater: Inflater) -> None:
        self._request = request
        self._owned = owned
        self._inflater = inflater
        self._woken = asyncio.Event()
        self._hurried = not request.max_wait_ms
        self._watched: set[Partition] = set()

    def hurry(self) -> None:
        """Answer now, with whatever there is."""
        self._hurried = True
        self._woken.set()

    async def serve(self, room: Callable[[], Awaitable[None]]) -> tuple[wire.Fetched, Payloads]:
        """`room` waits until the link can take an answer, so that few are in memory at once."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._unwatch)
            if not self._hurried:
                wait = self._request.max_wait_ms / 1000
                stack.callback(asyncio.get_running_loop().call_later(wait, self.hurry).cancel)
            while True:
                await room()
                self._woken.clear()
                last_try = self._hurried
                parts, payloads = await self._read()
                if parts or last_try:
                    return wire.Fetched(parts), payloads
                await self._woken.wait()

    def _unwatch(self) -> None:
        for partition in self._watched:
            partition.watchers.discard(self._woken.set)

    async def _read(self) -> tuple[list[wire.FetchedPart], Payloads]:
        parts: list[wire.FetchedPart] = []
        payloads: Payloads = []
        budget = max(1, min(self._request.max_bytes, MAX_FETCH_BYTES))
        for asked in self._request.parts:
            try:
                found = await self._read_part(asked, budget)
            except TailraceError as error:
                failed = wire.FetchedPart(asked.topic, asked.partition, error=wire.Error.of(error))
                found = failed, memoryview(b"")
            if found:
                parts.append(found[0])
                payloads.append(found[1])
                budget -= len(found[1])
                if budget <= 0:
                    break
        return parts, payloads

    async def _read_part(
        self, asked: wire.FetchPart, max_bytes: int
    ) -> tuple[wire.FetchedPart, memoryview | Extent] | None:
        partition = self._owned.get(asked)
        partition.watchers.add(self._woken.set)
        self._watched.add(partition)
        read = await partition.read(asked.offset, asked.epoch, max_bytes, self._request.isolation)
        if read is None:
            return None
        if self._request.format == "records" and read.batches:
            payload = self._unpack(asked, read, max_bytes)
        else:
            payload = read.shareable
        if not partition.deleted:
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
