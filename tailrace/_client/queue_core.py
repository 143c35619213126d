"""A queue's client, without I/O. It takes only the jobs that a caller is waiting for.

If one worker has all of the topic's partitions, a `Take` waits there. Otherwise each worker is
asked to say when it has jobs, and they are taken from one worker at a time. Jobs that come too
late for their caller are released by a report, and use no attempt.
"""

import functools
import logging
import math
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from tailrace._client.jobs import QueueOptions, Verdict
from tailrace._client.queue_routes import PartitionJobs, QueueOwner, QueueRoutes
from tailrace._client.settlements import AnyJob, Settlements
from tailrace._protocol import errors, wire
from tailrace._protocol.errors import TailraceError
from tailrace._protocol.limits import MAX_TAKEN_JOBS
from tailrace._protocol.retries import backoff_seconds
from tailrace._protocol.values import Gap
from tailrace._transport.core import BRIEF_CLOSE_SECONDS, Core
from tailrace._transport.session import NEVER, Outcome, Script, Session, as_error, copy_of

_LONGEST_WAIT_SECONDS, _WAITS_PER_LEASE = 5.0, 3
"""A lease may begin at any time of a wait, so the wait takes only a part of it."""
_SUSPECT_WAIT_SECONDS = 0.2
_PARKED_SECONDS = 0.05
"""A `Take` that has had no answer for this long is waiting for jobs."""
_SLOW_SECONDS = 1.0
_LEAVING_SECONDS = 2.0
_ABSENCE_LOG_SECONDS = 60.0


class _Arrived(NamedTuple):
    partition: PartitionJobs
    jobs: list[AnyJob]
    epoch: int
    sent_at: float
    is_suspect: bool


class QueueCore(Core):
    noun = "queue"

    def __init__(self, session: Session, options: QueueOptions, job_type: type[AnyJob]) -> None:
        super().__init__(session)
        self.options = options
        self.driver: Any = None
        self.nudge: Callable[[], None] = lambda: None
        self.stopping = False
        """While this is set, a take returns nothing."""
        self.loops: set[int] = set()
        self.routes = QueueRoutes(session, options)
        self._settlements = Settlements(session, options, self.routes)
        self.decided = self._settlements.decided
        self._decode = _decoder_of(job_type)
        self._inbox: deque[_Arrived] = deque()
        self._gaps: deque[Gap] = deque()
        self._takers = 0
        self._suspect: AnyJob | None = None
        self._refusal: TailraceError | None = None
        self._warned_at = -NEVER

    # In the background

    def is_busy(self) -> bool:
        return not self._settlements.awaited and self._settlements.is_busy

    def advance(self) -> float:
        return min(self.send_due(), self.session.advance())

    def send_due(self) -> float:
        routes, settlements, now = self.routes, self._settlements, self.session.clock()
        if routes.ended:
            if settlements.live or settlements.decided:
                settlements.fail_all(routes.ended)
                self.session.notify()
            return NEVER
        while self._inbox and not self._takers:
            settlements.report(self._inbox[0].partition)
            self._inbox.popleft()
        wake_at = settlements.advance(now, may_report=not self._inbox)
        return min(wake_at, routes.advance(now)) if self._takers or settlements.live else wake_at

    def recover(self) -> None:
        self._inbox.clear()
        self.routes.recover()
        self._settlements.recover()

    # Taking

    def take(self, most: int, timeout: float, into: list[AnyJob]) -> Script[Gap | None]:
        """Put the jobs `into` that list, so that an interrupted caller can release them."""
        session = self.session
        since = session.clock()
        self._takers += 1
        try:
            while not self.stopping:
                session.check_open()
                if self._gaps:
                    return self._gaps.popleft()
                if self._inbox and self._hand_out(most, into):
                    break
                if error := self._refusal or self.routes.ended:
                    self._refusal = None
                    raise copy_of(error)
                wake_at = self._ask(min(most, MAX_TAKEN_JOBS), since, since + timeout)
                if wake_at is None:
                    break
                yield wake_at
        finally:
            self._takers -= 1
        return None

    def _hand_out(self, most: int, into: list[AnyJob]) -> bool:
        now, inbox = self.session.clock(), self._inbox
        while inbox and len(into) < most:
            partition, jobs, epoch, sent_at, is_suspect = inbox[0]
            if now - sent_at > self.options.lease_ms / 1000:  # As after a pause of this process.
                self._settlements.report(partition)
                jobs.clear()
            elif some := jobs[: most - len(into)]:
                for job in some:
                    job._core, job._epoch = self, epoch
                into += some
                del jobs[: len(some)]
                self._suspect = some[0] if is_suspect else self._suspect
                self._settlements.hold(partition, some, now)
            if not jobs:
                inbox.popleft()
        if inbox:
            self.session.notify()  # Another caller takes the rest, or else they are released.
        return bool(into)

    def _ask(self, most: int, since: float, deadline: float) -> float | None:
        """Send the takes that are due. Return when to look again, or None if there is no job."""
        wake_at, now, owners = self.send_due(), self.session.clock(), self.routes.owners
        is_late, unanswered, paths = now >= deadline, None, self.routes.paths
        is_taking = any(each.may_lend and now - each.sent_at < _SLOW_SECONDS for each in owners)
        for owner in list(owners):
            if is_late and self._is_empty(owner, since, now):
                is_due = not owner.take and now >= max(deadline, owner.empty_at) + _SLOW_SECONDS
                if is_due and now >= owner.retry_at and (url := paths.route(owner.address)):
                    self._send_take(owner, url, 0, 0.0)  # Another owner is stuck. Ask again.
                continue
            unanswered = owner
            if owner.take or (owner.has_jobs and is_taking):
                wake_at = min(wake_at, now + _PARKED_SECONDS) if is_late or owners[1:] else wake_at
            elif now < owner.retry_at:
                wake_at = min(wake_at, owner.retry_at)
            elif url := paths.route(owner.address):
                self._send_take(owner, url, most, max(0.0, deadline - now))
                is_taking |= owner.may_lend
        if unanswered is None:
            return None
        if now >= (give_up_at := self.session.give_up_at(deadline, self.options.timeout)):
            error = unanswered.error
            raise copy_of(error or self.session.no_answer(unanswered.address.url, now - since))
        return min(wake_at, min(give_up_at, now + _SLOW_SECONDS) if is_late else deadline)

    def _is_empty(self, owner: QueueOwner, since: float, now: float) -> bool:
        if owner.empty_at >= since and not owner.has_jobs:
            return True
        if not owner.take or self.session.is_silent(owner.url) or owner.error:
            return False
        return (
            _PARKED_SECONDS <= now - owner.sent_at < owner.take.max_wait_ms / 1000 - _PARKED_SECONDS
        )

    def _send_take(self, owner: QueueOwner, url: str, most: int, seconds: float) -> None:
        routes, now = self.routes, self.session.clock()
        seconds = min(
            seconds, _LONGEST_WAIT_SECONDS, self.options.lease_ms / 1000 / _WAITS_PER_LEASE
        )
        request = wire.Take(self.options.topic, owner.partitions[0].number, routes.member, most)
        if routes.owners[1:]:
            if (job := self._suspect) and job._outcome is None:
                request.has_suspect = not self._settlements.is_overdue(job, now)
                seconds = min(seconds, _SUSPECT_WAIT_SECONDS)
            request.max_jobs, seconds = (most, 0.0) if owner.has_jobs else (0, seconds)
            routes.owners.sort(key=lambda each: each is owner and each.has_jobs)  # They take turns.
        request.max_wait_ms, request.sequence = math.ceil(seconds * 1000), routes.next_sequence()
        request.catalog_version = routes.catalog_version
        owner.take, owner.url, owner.sent_at = request, url, now
        self.session.send(url, request, (), functools.partial(self._on_taken, owner, request, now))

    def _on_taken(
        self,
        owner: QueueOwner,
        request: wire.Take,
        sent_at: float,
        reply: Outcome,
        payloads: list[memoryview],
    ) -> None:
        owner.take, routes = None, self.routes
        if not isinstance(reply, wire.Taken):
            self._on_error(owner, request, as_error(reply))
            return
        count = 0
        for part, payload in zip(reply.parts, payloads, strict=True):
            if zlib.crc32(payload) != part.checksum:
                self._on_error(
                    owner, request, errors.CorruptBatchError("jobs were damaged on their way")
                )
                return
            partition = routes.partition(part.partition, owner)
            jobs, partition.epoch = self._decode(payload), max(partition.epoch, part.epoch)
            self._inbox.append(_Arrived(partition, jobs, part.epoch, sent_at, reply.suspect))
            self._settlements.use(partition, sent_at)
            count += len(jobs)
        for gap in reply.gaps:
            routes.partition(gap.partition, owner)
            self._gaps.append(gap)
        owner.failures, owner.error = 0, None
        owner.has_jobs = reply.ready or 0 < request.max_jobs <= count
        routes.note_version(reply.catalog_version)
        if reply.report:
            self._report(owner)
            owner.retry_at = self.session.clock() + backoff_seconds(0)
        elif not (count or reply.ready) and reply.catalog_version <= routes.catalog_version:
            owner.empty_at = sent_at

    def _report(self, owner: QueueOwner) -> None:
        for partition in owner.partitions:
            self._settlements.report(partition)

    def _on_error(self, owner: QueueOwner, request: wire.Take, error: TailraceError) -> None:
        owner.error, owner.has_jobs, owner.failures = error, False, owner.failures + 1
        owner.retry_at = self.session.clock() + backoff_seconds(owner.failures)
        self.routes.note_error(error)
        if request.max_jobs:
            self._report(owner)
        if not error.retriable and self._takers:
            self._refusal = error

    def pass_gap(self, gap: Gap) -> None:
        """Note that the application has been told of the gap."""
        partition = self.routes.partitions[gap.partition]
        self._settlements.pass_gap(partition, gap.first_offset, gap.last_offset)
        self.nudge()

    def report_gap(self, gap: Gap) -> None:
        """Tell an application that has no `on_gap`, as a group's consumer does."""
        self.pass_gap(gap)
        if gap.reason != "evicted":
            raise errors.DataLossError(gap)
        self.session.notices.append((logging.WARNING, str(gap)))

    def outlasts(self, error: TailraceError) -> bool:
        """Return whether a loop without an end goes on after this error, with a warning."""
        if not (error.retriable and self.options.is_patient):
            return False
        if self.session.clock() - self._warned_at >= _ABSENCE_LOG_SECONDS:
            self._warned_at = self.session.clock()
            self.session.notices.append((logging.WARNING, f"a queue keeps trying: {error}"))
        return True

    def stop(self) -> None:
        self.stopping = True
        self.session.notify()

    # Settling

    def _until(self, is_done: Callable[[], object], timeout: float) -> Script[None]:
        since = self.session.clock()
        while not is_done():
            if self.session.clock() >= (deadline := self.session.give_up_at(since, timeout)):
                cause = self._settlements.last_error or f"no answer from {self.session.url}"
                raise errors.OutcomeUnknownError(
                    f"a job may run again, since it is not settled after {timeout:g} s: {cause}"
                )
            yield deadline

    def wait(self, job: AnyJob) -> Script[None]:
        if job._verdict is Verdict.IN_TRANSACTION:  # Its commit makes the ack durable.
            return
        self._settlements.awaited.add(id(job))
        try:
            yield from self._until(lambda: job._outcome, self.options.timeout)
        finally:
            self._settlements.awaited.discard(id(job))
        if job._outcome is not True:
            raise copy_of(job._outcome)

    def flush(self, timeout: float | None = None) -> Script[None]:
        settlements = self._settlements
        yield from self._until(lambda: not settlements.is_busy, timeout or self.options.timeout)
        error, settlements.unreported = settlements.unreported, None
        if error:
            raise copy_of(error)

    def end_transaction(self, jobs: list[AnyJob], committed: bool) -> None:
        for job in jobs:
            held = self.routes.partitions[job.partition].held
            if not committed and job._outcome is not True:
                job._verdict = None
            elif job._outcome is None:
                job._outcome = True
                if held.get(job.offset) is job:
                    del held[job.offset]

    # Ending

    def close(self, timeout: float | None = None, *, briefly: bool = False) -> Script[None]:
        yield from super().close()
        self.stopping, failure = True, None
        try:
            yield from self.flush(BRIEF_CLOSE_SECONDS if briefly else timeout)
        except TailraceError as error:  # A lost lease or a deleted queue has been logged.
            is_expected = isinstance(error, errors.LeaseLostError) or self.routes.ended
            failure = None if is_expected else error
        leaves = (
            (self.routes.paths.route(o.address), self._settlements.leaving(o))
            for o in self.routes.owners
        )
        if not (self.routes.ended or self._settlements.is_busy):
            requests = [(url, request) for url, request in leaves if url and request]
            self._settlements.fail_all(errors.ClosedError("the queue is closed"))
            yield from self.session.tell(requests, self.session.clock() + _LEAVING_SECONDS)
        if failure:
            raise failure

    def abandon(self) -> None:
        self._settlements.fail_all(errors.ClosedError("the queue is closed"))


@functools.cache
def _decoder_of(job_type: type[AnyJob]) -> Callable[[memoryview], list[AnyJob]]:
    return msgspec.msgpack.Decoder(list[job_type]).decode  # type: ignore[valid-type]
