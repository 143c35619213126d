"""One log's keys in etcd, as its sequencer has them. Each change is one transaction.

Every change rewrites the log's own key. To compare that key's revision is therefore to compare the
epoch and the revision of every segment at once.
"""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tailrace._client.session import backoff_seconds
from tailrace._errors import BrokerUnavailableError, NotOwnerError
from tailrace._wire import Part
from workers.api.copies import Address
from workers.api.topics import INTERNAL
from workers.cluster.documents import Log, LogRecord, Placed
from workers.cluster.ports import EtcdError, Outcome, Ports, Stored, Transaction
from workers.partitions import epochs
from workers.wal.watermark import Mark

_ID_BITS = 31
_CHANGE_SECONDS = 5.0
_decode_record = msgspec.json.Decoder(LogRecord).decode


class DeposedError(NotOwnerError):
    def __init__(self, cause: str = "another node has taken the partition over") -> None:
        super().__init__(cause)


class PlacedSegment:
    def __init__(self, info: Placed) -> None:
        self.info = info
        """While it is open, it ends at the release point."""
        self.retired = False

    @property
    def end(self) -> Mark:
        return Mark(self.info.size, self.info.end_offset)

    @property
    def durable(self) -> Mark:
        return self.end

    def retire(self) -> None:
        self.retired = True


class Change(NamedTuple):
    put: Sequence[Placed] = ()
    drop: Sequence[PlacedSegment] = ()
    fields: dict[str, Any] | None = None
    """Of the log's record."""
    also: Transaction = Transaction()


class Listing:
    def __init__(self, ports: Ports, part: Part) -> None:
        self.log = Log(part.topic_id, part.partition)
        self.record = LogRecord(part.topic_id)
        self.revision = 0
        self.segments: list[PlacedSegment] = []
        """In order, without drafts."""
        self.by_id: dict[int, PlacedSegment] = {}
        self.taken = False
        self.ranges: list[Stored] = []
        """As the takeover found them."""
        self.on_change: list[Callable[[], None]] = []
        self.deposed = asyncio.Event()
        self._ports = ports
        self._part = part
        self._key = ports.keys.log(self.log)
        self._folder = ports.keys.segments(self.log)
        self._lock = asyncio.Lock()
        self._ids = itertools.count()

    def __str__(self) -> str:
        return f"partition {self._part.partition} of topic {self._part.topic!r}"

    def address(self, directory: str, segment: int = 0, *, draft: bool = False) -> Address:
        epoch = self.record.epoch
        return Address(
            *self._part.slot, directory=directory, epoch=epoch, segment=segment, draft=draft
        )

    def new_id(self) -> int:
        return self.record.epoch << _ID_BITS | next(self._ids)

    @property
    def end_offset(self) -> int:
        ends = (segment.info.end_offset for segment in self.segments[-1:])
        return max(self.record.start_offset, self.record.evicted_offset, *ends)

    @property
    def open_segment(self) -> PlacedSegment | None:
        return self.segments[-1] if self.segments and not self.segments[-1].info.sealed else None

    def depose(self) -> DeposedError:
        self.deposed.set()
        return DeposedError()

    async def take(self, node: int) -> None:
        """Raise the epoch. ★ The segments are read in that same transaction."""
        keys = self._ports.keys
        ranges = keys.ranges(self.log)
        needs = [] if self._part.topic in INTERNAL else [f"{keys.topics}{self.log.topic_id}"]
        found = (await self._resolve(Transaction(reads=[self._key]))).found
        if stored := found.get(self._key):
            self.record = _decode_record(stored.value)
            self.revision = stored.revision
        record = replace(self.record, epoch=epochs.after(self.record.epoch), node=node)
        found = await self._commit(record, Transaction(needs=needs, reads=[self._folder, ranges]))
        self.ranges = [each for key, each in found.items() if key.startswith(ranges)]
        self.taken = True
        values = (each.value for key, each in found.items() if key.startswith(self._folder))
        self._adopt([msgspec.json.decode(value, type=Placed) for value in values], ())

    async def verify(self) -> None:
        """Raise unless etcd answers now, and knows of no later sequencer."""
        outcome = await self._ports.store.transact(Transaction(reads=[self._key]))
        stored = outcome.found.get(self._key)
        if not stored or _decode_record(stored.value).epoch != self.record.epoch:
            raise self.depose()

    async def change(self, decide: Callable[[], Change | None]) -> bool:
        """`decide` is called when its turn has come. Return whether it had a change to make.

        It goes on if the caller is cancelled, or else the next would not know what to compare.
        """
        task = asyncio.create_task(self._change(decide))
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return await asyncio.shield(task)

    async def change_soon(self, decide: Callable[[], Change | None]) -> bool:
        """For callers who are not to wait for an etcd that is away. The change may come later."""
        try:
            async with asyncio.timeout(_CHANGE_SECONDS):
                await self.verify()
                return await self.change(decide)
        except TimeoutError:
            raise BrokerUnavailableError(f"etcd has yet to take a change to {self}") from None

    async def _change(self, decide: Callable[[], Change | None]) -> bool:
        async with self._lock:
            change = decide()
            if change is None:
                return False
            puts = [self._ports.keys.put_segment(self.log, info) for info in change.put]
            deletes = [f"{self._folder}{segment.info.id}" for segment in change.drop]
            also = change.also
            await self._commit(
                replace(self.record, **change.fields or {}),
                also._replace(puts=[*also.puts, *puts], deletes=[*also.deletes, *deletes]),
            )
            self._adopt(change.put, change.drop)
            return True

    async def _commit(self, record: LogRecord, rest: Transaction) -> dict[str, Stored]:
        record = replace(record, token=self._ports.token())
        value = msgspec.json.encode(record)
        outcome = await self._resolve(
            rest._replace(
                expects=[*rest.expects, (self._key, self.revision)],  # ★
                puts=[*rest.puts, (self._key, value)],
                reads=[*rest.reads, self._key],
            )
        )
        stored = outcome.found.get(self._key)
        if stored is None or stored.value != value:  # If it is, an earlier try has got through.
            raise self.depose()
        self.record, self.revision = record, stored.revision
        return outcome.found

    async def _resolve(self, transaction: Transaction) -> Outcome:
        """★ The very same one is sent until there is an answer: any try may yet take effect."""
        for failures in itertools.count():
            if self.deposed.is_set():
                break
            try:
                return await self._ports.store.transact(transaction)
            except EtcdError:
                await asyncio.sleep(backoff_seconds(failures))
        raise DeposedError

    def _adopt(self, put: Sequence[Placed], drop: Sequence[PlacedSegment]) -> None:
        for segment in drop:
            self.by_id.pop(segment.info.id).retire()
        for info in put:
            segment = self.by_id.setdefault(info.id, PlacedSegment(info))
            if info.sealed or segment.info is info:
                segment.info = info
            else:  # Its end has moved on meanwhile.
                segment.info.lost = info.lost
        self.segments = sorted(
            (segment for segment in self.by_id.values() if not segment.info.draft),
            key=lambda each: (each.info.base_offset, each.info.id),
        )
        for tell in self.on_change:
            tell()
