"""Takes and settles jobs for clients that keep no connection. A job's id says who holds it."""

import asyncio
import contextlib
import functools
import itertools
import re
import secrets
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from tailrace import Gap, Record
from tailrace._protocol import errors, wire
from tailrace._tools import LoopAdmin
from tailrace.broker.web import limits
from tailrace.broker.web.reading import Access

_MEMBERS = 1024
"""Takes are made as so many members in turn. So a job that lapses gets another holder, and a
partition's limit on members is never reached."""
_WATCH_MS = 1000
_SETTLED_AT_ONCE = 64
_ID = re.compile(r"\d{1,19}(?:\.\d{1,19}){7}", re.ASCII)


class TakenRecord(Record, array_like=True):
    attempt: int = 0


_decode_rows = msgspec.msgpack.Decoder(list[TakenRecord]).decode


class JobId(NamedTuple):
    """What a job's id holds."""

    queue_id: int
    member_id: int
    lease_ms: int
    max_attempts: int
    partition: int
    offset: int
    attempt: int
    """For a gap, this is its last offset, and `max_attempts` is 0."""
    epoch: int = 0

    def __str__(self) -> str:
        return ".".join(map(str, self))

    @classmethod
    def parse(cls, text: str) -> "JobId":
        if not _ID.fullmatch(text) or max(numbers := list(map(int, text.split(".")))) >= 2**63:
            raise errors.InvalidArgumentError(f"{text!r:.100} is not the id of a job or a gap")
        return cls(*numbers)


class JobSource:
    def __init__(self, access: Access) -> None:
        self._admin = access.admin
        self._watcher = LoopAdmin(access.target, limits.BROKER_SECONDS)
        """A waiting request takes much of a connection's credit, so these have their own."""
        self._watches: dict[tuple[int, int], asyncio.Task[None]] = {}
        self._seed, self._turns = secrets.randbits(60), itertools.count()
        self._settling = asyncio.Semaphore(_SETTLED_AT_ONCE)
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        self._watcher.disconnect()

    def _next_member(self, queue: wire.QueueInfo, *terms: int) -> wire.QueueMember:
        """A queue keeps one lease and one number of attempts for a member, so its id has both."""
        member_id = hash((self._seed, next(self._turns) % _MEMBERS, *terms)) % 2**62
        return wire.QueueMember(queue.group, queue.id, queue.dead_letter, member_id, *terms)

    async def take(
        self,
        declare: wire.DeclareQueue,
        max_jobs: int,
        lease_ms: int,
        max_attempts: int,
        seconds: float,
        has_left: "asyncio.Future[Any]",
    ) -> list[tuple[JobId, TakenRecord | Gap]]:
        """Return jobs or gaps from the first worker that has some, or none after `seconds`."""
        ends_at = time.monotonic() + seconds
        while True:
            info, metadata = await self._admin.run(self._admin.open_queue(declare, "earliest"))
            addresses = self._admin.session.owners(metadata, metadata.topics[0])
            # Each worker that has some of the topic is asked through one of its partitions.
            one_each = {address: number for number, address in enumerate(addresses)}
            owners = [(address.url, number) for address, number in one_each.items()]
            member = self._next_member(info, lease_ms, max_attempts)
            turn, must_wait = secrets.randbelow(len(owners)), True
            for url, partition in owners[turn:] + owners[:turn]:
                request = wire.Take(info.topic, partition, member, max_jobs)
                reply, payloads = await self._admin.run(
                    self._admin.session.ask_for_payloads(
                        request, wire.Taken, limits.BROKER_SECONDS, url
                    )
                )
                if found := _leases(member, reply, payloads):
                    return found
                if reply.report:  # The members are from before a restart, and would never report.
                    self._seed, must_wait = secrets.randbits(60), False
            if must_wait and (left := ends_at - time.monotonic()) > 0 and not self._is_closed:
                watches = [self._watch(member, info.topic, *owner) for owner in owners]
                await asyncio.wait(
                    [*watches, has_left], timeout=left, return_when=asyncio.FIRST_COMPLETED
                )
            elif must_wait:
                return []
            if has_left.done() or self._is_closed:
                return []

    def _watch(
        self, member: wire.QueueMember, topic: str, url: str, partition: int
    ) -> "asyncio.Task[None]":
        """All clients that wait for one queue share a request, which ends when jobs are ready."""

        async def watch() -> None:
            request = wire.Take(topic, partition, member, 0, _WATCH_MS)
            try:
                with contextlib.suppress(errors.TailraceError):  # The next take reports it.
                    await self._watcher.run(self._watcher.ask(request, wire.Taken, url))
            finally:
                del self._watches[place]

        if (place := (member.queue_id, partition)) not in self._watches:
            self._watches[place] = asyncio.create_task(watch())
        return self._watches[place]

    async def settle(
        self,
        topic: str,
        group: str,
        leases: list[JobId],
        add: Callable[[wire.SettlePart, JobId], None],
    ) -> None:
        """Settle what can be, and then raise if any job is another's by now."""
        admin = self._admin
        queue, known = await admin.run(admin.find_queue(topic, group))
        by_holder = defaultdict[tuple[int, ...], dict[int, wire.SettlePart]](dict)
        for lease in leases:
            if lease.queue_id != queue.id:
                raise errors.LeaseLostError(f"job {lease} is of another queue, or of a deleted one")
            blank = wire.SettlePart(topic, lease.partition, known.id)
            add(part := by_holder[lease[1:4]].setdefault(lease.partition, blank), lease)
            earliest = min(lease.epoch, part.other_epochs.get(lease.offset, lease.epoch))
            part.other_epochs[lease.offset] = earliest

        async def send(
            holder: tuple[int, ...],
        ) -> Iterator[tuple[wire.SettlePart, wire.SettledPart]]:
            (member_id, lease_ms, max_attempts), parts = holder, list(by_holder[holder].values())
            member = wire.QueueMember(
                group, queue.id, queue.dead_letter, member_id, lease_ms, max(1, max_attempts)
            )
            async with self._settling:
                settle = functools.partial(wire.Settle, member=member)
                return zip(
                    parts, await admin.run(admin.by_owner(parts, settle, wire.Settled)), strict=True
                )

        results = list(itertools.chain(*await asyncio.gather(*map(send, by_holder))))
        lost = [(part.partition, offset) for part, result in results for offset in result.lost]
        problem = next(filter(None, (result.problem for _, result in results)), None)
        if problem:
            raise errors.StorageError(f"a dead letter cannot be written yet: {problem.message}")
        if lost:
            raise errors.LeaseLostError(
                f"{len(lost)} of these jobs are no longer this worker's, such as offset "
                f"{lost[0][1]} of partition {lost[0][0]}; the others are settled"
            )


def _leases(
    member: wire.QueueMember, reply: wire.Taken, payloads: list[memoryview]
) -> list[tuple[JobId, TakenRecord | Gap]]:
    holder = member.queue_id, member.id, member.lease_ms
    found: list[tuple[JobId, TakenRecord | Gap]] = [
        (JobId(*holder, 0, gap.partition, gap.first_offset, gap.last_offset), gap)
        for gap in reply.gaps
    ]
    for part, payload in zip(reply.parts, payloads, strict=True):
        if zlib.crc32(payload) != part.checksum:
            raise errors.BrokerUnavailableError(
                "some jobs were damaged on their way; they come again"
            )
        shared = *holder, member.max_attempts, part.partition
        found += (
            (JobId(*shared, job.offset, job.attempt, part.epoch), job)
            for job in _decode_rows(payload)
        )
    return found
