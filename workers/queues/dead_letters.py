"""Writes a queue's dead letters, counts them, and redrives them.

A dead letter is the job's whole record, in partition 0 of the dead-letter topic, with `HEADERS`
after its own. Queues may share that topic. A redrive makes a letter a job again in its own queue's
log, so no other reader of the source sees it twice. It then marks in the catalog how far it has
come, and deletes the letters below which every queue has done so.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import msgspec

from tailrace._protocol import wire
from tailrace._protocol.errors import (
    BrokerUnavailableError,
    LimitExceededError,
    TailraceError,
    TopicExistsError,
    UnknownQueueError,
)
from tailrace._protocol.limits import MAX_RECORD_BYTES, MIB, format_bytes
from tailrace._protocol.records import layout
from tailrace._protocol.records.builder import BatchBuilder
from tailrace._protocol.records.compression import Inflater
from tailrace._protocol.records.objects import RecordReader
from tailrace._protocol.values import Record
from tailrace.workers import queue_rules
from tailrace.workers.api import link
from tailrace.workers.api.setting_kinds import UNLIMITED
from tailrace.workers.api.topics import QueueDefinition, Topic
from tailrace.workers.coordination.peers import Peers
from tailrace.workers.pacing import Pacer
from tailrace.workers.partitions import epochs
from tailrace.workers.partitions.base import Partition, Read
from tailrace.workers.partitions.owned import OwnedPartitions
from tailrace.workers.wal.reader import NO_LIMIT

HEADERS = tuple(
    f"tailrace-{name}"
    for name in ("topic", "partition", "offset", "group", "attempts", "error", "origin")
)
"""`origin` has the id of the topic and the epoch of the record, with a dot between them."""
_READ_BYTES = MIB // 4
_MAX_REDRIVEN_BYTES = 40 * MIB
"""The queue log has the record in base64, in one batch."""
_MAX_SINGLY = 1000
"""The catalog lists each letter that was redriven alone, until all before it are redriven."""
_FOR_EVER: wire.Settings = {"retention_ms": UNLIMITED, "retention_bytes": UNLIMITED}
_KEEP_ALL: wire.Settings = _FOR_EVER | {
    "cleanup_policy": "delete",
    "flush_messages": 1,
    "max_message_bytes": MAX_RECORD_BYTES,
}
_BUILDER, _INFLATER = BatchBuilder(), Inflater()
_encode = msgspec.msgpack.encode


class Letter(NamedTuple):
    record: Record
    attempts: int
    error: str


class _Origin(NamedTuple):
    topic: str
    topic_id: int
    group: str
    partition: int
    offset: int
    epoch: int


_Found = tuple[list[tuple[Record, _Origin | None]], int]


class _Tally(NamedTuple):
    first_offset: int
    end_offset: int
    letters: int


class _Redrives:
    """One queue's redrives take turns, and remember how far they are, since the catalog may lag."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self.marks: dict[int, int] = {}
        self.singly: set[tuple[int, int]] = set()


async def read_known(
    partition: Partition, offset: int, max_bytes: int, on_slow: Callable[[], None] = lambda: None
) -> Read:
    """Read committed records that are known to be there, and wait for the bucket if need be."""
    if read := await partition.read_patiently(offset, max_bytes, "read_committed", on_slow):
        return read
    raise BrokerUnavailableError(f"offset {offset} of {partition} cannot be read yet")


def _origin_of(record: Record) -> _Origin | None:
    """Return None for a record that is no dead letter."""
    added = record.headers[-len(HEADERS) :]
    if tuple(name for name, _ in added) != HEADERS:
        return None
    try:
        topic, partition, offset, group, _, _, origin = ((v or b"").decode() for _, v in added)
        topic_id, epoch = map(int, origin.split("."))
        numbers = msgspec.convert((int(partition), int(offset), epoch), list[wire.Natural])
    except (ValueError, msgspec.ValidationError):
        return None
    return _Origin(topic, topic_id, group, *numbers)


async def _read_letters(partition: Partition, offset: int, stop_offset: int) -> _Found:
    """Return the records of one read, and the offset after them. A gap is passed over."""
    read = await read_known(partition, offset, _READ_BYTES)
    reader, found = RecordReader(read.batches, "", 0, offset, _INFLATER), []
    while not reader.finished:
        found += [(r, _origin_of(r)) for r in reader.records(_READ_BYTES) if r.offset < stop_offset]
    return found, min(read.part.next_offset, stop_offset)


async def _runs(partition: Partition, offset: int, stop_offset: int) -> AsyncIterator[_Found]:
    pacer = Pacer()
    while offset < stop_offset:
        found, offset = await _read_letters(partition, offset, stop_offset)
        yield found, offset
        await pacer.breathe()


def _own_letters(
    topic: Topic, group: str, found: list[tuple[Record, _Origin | None]]
) -> list[tuple[Record, _Origin]]:
    return [(r, o) for r, o in found if o and (o.topic_id, o.group) == (topic.id, group)]


def _check(reply: wire.Produced) -> None:
    for part in reply.parts:
        if part.error:
            raise part.error.exception()


class DeadLetters:
    def __init__(self, owned: OwnedPartitions, peers: Peers) -> None:
        self._owned = owned
        self._peers = peers
        self._tallies: dict[int, tuple[int, _Tally]] = {}
        """By queue id: the id of its dead-letter topic, and what has been counted there."""
        self._redrives: dict[int, _Redrives] = defaultdict(_Redrives)

    def forget(self, queue_id: int) -> None:
        self._tallies.pop(queue_id, None)
        self._redrives.pop(queue_id, None)

    async def write(self, source: Partition, group: str, letters: list[Letter]) -> None:
        """Return once the letters are durable. After a failure, some may be stored all the same."""
        topic, rows = source.topic, []
        name = self._owned.catalog.queue(topic.name, group).dead_letter
        if existing := self._owned.catalog.topics.get(name):
            queue_rules.check_keeps_letters(name, self._owned.placement.settings_of(existing))
            if unset := {k: v for k, v in _FOR_EVER.items() if k not in existing.settings}:
                await self._peers.call(wire.AlterTopic(name, settings=unset), wire.Done)
        else:
            settings = _KEEP_ALL | queue_rules.inherited_settings(topic)
            with contextlib.suppress(TopicExistsError):
                await self._peers.call(wire.CreateTopic(name, 1, settings), wire.Done)
        for record, attempts, error in letters:
            origin = f"{topic.id}.{epochs.before(source.manifest.epochs, record.offset + 1)}"
            values = topic.name, source.number, record.offset, group, attempts, error, origin
            added = zip(HEADERS, (str(each).encode() for each in values), strict=True)
            rows.append((record.value, record.key, record.timestamp_ms, [*record.headers, *added]))
        produce = wire.Produce([wire.ProducePart(name, 0)])
        _check(await self._peers.call(produce, wire.Produced, [memoryview(_encode(rows))]))

    async def answer(self, request: wire.DeadLetterRequest) -> wire.DeadLetterCount:
        catalog, group = self._owned.catalog, request.group
        if request.dead_letter != catalog.queue(request.topic, group).dead_letter:
            raise UnknownQueueError(f"the queue's dead letters are not in {request.dead_letter!r}")
        if (known := catalog.topics.get(request.dead_letter)) is None:
            return wire.DeadLetterCount(0, NO_LIMIT)
        topic, letters = (
            catalog.topic(request.topic),
            self._owned.get(wire.Part(known.name, 0, known.id)),
        )
        if isinstance(request, wire.Redrive) and request.is_single:
            return await self._redrive_one(topic, group, letters, request.before_offset - 1)
        if isinstance(request, wire.Redrive):
            return await self._redrive(topic, group, letters, request.before_offset)
        return await self.count(topic, group, letters)

    async def count(self, topic: Topic, group: str, letters: Partition) -> wire.DeadLetterCount:
        queue, end_offset = topic.queues[group], letters.stable_offset
        first_offset = _first_offset(queue, letters)
        topic_id, tally = self._tallies.get(queue.id, (0, _Tally(0, 0, 0)))
        if (topic_id, tally.first_offset) != (letters.topic.id, first_offset):
            tally = _Tally(first_offset, first_offset, 0)
        async for found, offset in _runs(letters, tally.end_offset, end_offset):
            own = len(_own_letters(topic, group, found))
            tally = _Tally(first_offset, offset, tally.letters + own)
            self._tallies[queue.id] = letters.topic.id, tally
        singly = sorted(
            n for n in self._singly(queue, letters) if first_offset <= n < tally.end_offset
        )
        return wire.DeadLetterCount(
            tally.letters - len(singly), tally.end_offset, first_offset, singly
        )

    def _singly(self, queue: QueueDefinition, letters: Partition) -> set[int]:
        """Return the offsets of the letters that were redriven alone."""
        recent = self._redrives[queue.id].singly if queue.id in self._redrives else ()
        return {
            offset
            for topic_id, offset in queue.singly.union(recent)
            if topic_id == letters.topic.id
        }

    async def _redrive_one(
        self, topic: Topic, group: str, letters: Partition, offset: int
    ) -> wire.DeadLetterCount:
        queue, place = topic.queues[group], (letters.topic.id, offset)
        async with (redrives := self._redrives[queue.id]).turn:
            first_offset = max(_first_offset(queue, letters), redrives.marks.get(place[0], 0))
            singly, own = {n for n in self._singly(queue, letters) if n >= first_offset}, []
            if first_offset <= offset < letters.stable_offset and offset not in singly:
                if len(singly) >= _MAX_SINGLY:
                    raise LimitExceededError(
                        f"{_MAX_SINGLY:,} of the queue's letters were redriven one by one; "
                        "redrive all the others"
                    )
                found, _ = await _read_letters(letters, offset, offset + 1)
                own = _own_letters(topic, group, found)
                await self._reopen(topic, group, own)
                redrives.singly = {(place[0], n) for n in singly | {r.offset for r, _ in own}}
        if place in redrives.singly:
            await self._peers.call(link.MarkRedriven(topic.name, group, place, True), wire.Done)
        return wire.DeadLetterCount(len(own), offset + 1)

    async def _redrive(
        self, topic: Topic, group: str, letters: Partition, before_offset: int
    ) -> wire.DeadLetterCount:
        """Redrive the letters of one read."""
        queue, own = topic.queues[group], []
        async with (redrives := self._redrives[queue.id]).turn:
            marked = _first_offset(queue, letters)
            offset = max(marked, redrives.marks.get(letters.topic.id, 0))
            if marked >= (stop_offset := min(before_offset, letters.stable_offset)):
                return wire.DeadLetterCount(0, before_offset)
            if offset < stop_offset:
                found, offset = await _read_letters(letters, offset, stop_offset)
                singly = self._singly(queue, letters)
                own = _own_letters(topic, group, [e for e in found if e[0].offset not in singly])
                await self._reopen(topic, group, own)
                redrives.marks = {letters.topic.id: offset}
        mark = link.MarkRedriven(topic.name, group, (letters.topic.id, offset))
        await self._peers.call(mark, wire.Done)
        with contextlib.suppress(TailraceError):  # The next redrive deletes them.
            await self._delete_redriven(letters, {(topic.id, group): offset})
        return wire.DeadLetterCount(len(own), offset)

    async def _reopen(self, topic: Topic, group: str, own: list[tuple[Record, _Origin]]) -> None:
        by_partition = defaultdict(list)
        for record, origin in own:
            row = record.value, record.key, record.timestamp_ms, record.headers[: -len(HEADERS)]
            batch = _BUILDER.build_one(_encode([row]), 0)
            if len(batch) > _MAX_REDRIVEN_BYTES:
                raise LimitExceededError(
                    f"the dead letter at offset {record.offset} is over the "
                    f"{format_bytes(_MAX_REDRIVEN_BYTES)} that can be redriven; send it again "
                    "yourself, and remove it with delete_records"
                )
            layout.stamp(batch, origin.offset, 0)
            by_partition[origin.partition].append((origin.offset, origin.epoch, batch))
        if by_partition:
            request = link.ReopenJobs(
                [wire.Part(topic.name, n, topic.id) for n in by_partition], group
            )
            payloads = [memoryview(_encode(each)) for each in by_partition.values()]
            _check(await self._peers.call(request, wire.Produced, payloads))

    async def _delete_redriven(self, letters: Partition, marks: dict[tuple[int, str], int]) -> None:
        """`marks` has the offsets that this worker's catalog may not have yet."""

        def is_redriven(record: Record, origin: _Origin | None) -> bool:
            if origin is None:
                return False
            topic = self._owned.catalog.topics.get(origin.topic)
            queue = (
                topic.queues.get(origin.group) if topic and topic.id == origin.topic_id else None
            )
            known = _first_offset(queue, letters) if queue else 0
            return record.offset < max(known, marks.get((origin.topic_id, origin.group), 0))

        before_offset = letters.start_offset
        async for found, offset in _runs(letters, before_offset, letters.stable_offset):
            before_offset = next((r.offset for r, o in found if not is_redriven(r, o)), offset)
            if before_offset < offset:
                break
        await letters.delete_records(before_offset)


def _first_offset(queue: QueueDefinition, letters: Partition) -> int:
    """Return where the letters begin that the queue has not redriven."""
    return max(letters.start_offset, queue.redriven.get(letters.topic.id, 0))
