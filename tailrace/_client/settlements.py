"""Sends a queue client's verdicts until they are durable, and renews the leases of its other jobs.

A verdict leaves one list only once it is in the next, so an interrupted step loses none.
"""

import functools
import logging
from collections import defaultdict, deque
from typing import Any, NamedTuple

from tailrace._client.jobs import BaseJob, QueueOptions, Verdict
from tailrace._client.queue_routes import PartitionJobs, QueueOwner, QueueRoutes
from tailrace._protocol import wire
from tailrace._protocol.errors import LeaseLostError, StorageError, TailraceError
from tailrace._protocol.limits import MAX_JOBS_IN_FLIGHT
from tailrace._protocol.retries import backoff_seconds
from tailrace._transport.session import NEVER, Outcome, Session, as_error

AnyJob = BaseJob[Any, Any]

_RENEWALS_PER_LEASE = 3
_LONGEST_RENEWAL_SECONDS = 1.0
"""A restarted broker waits only briefly to hear which jobs are running."""
_MAX_IN_FLIGHT = 32
_MOST_VERDICTS = MAX_JOBS_IN_FLIGHT // 25
"""The limit for one request, so that errors of the greatest length still fit its header."""


class _SentPart(NamedTuple):
    partition: PartitionJobs
    part: wire.SettlePart
    decided: list[tuple[AnyJob, Any]]
    renewed: list[AnyJob]


class Settlements:
    def __init__(self, session: Session, options: QueueOptions, routes: QueueRoutes) -> None:
        self.decided: deque[tuple[AnyJob, Any]] = deque()
        """Any thread appends a job with its verdict, without the lock."""
        self.awaited: set[int] = set()
        """The `id` of each job whose outcome a caller waits for."""
        self.unreported: TailraceError | None = None
        self.last_error: TailraceError | None = None
        self.live: dict[PartitionJobs, None] = {}
        """The partitions in which the broker may know this client."""
        self._session = session
        self._options = options
        self._routes = routes
        self._due: dict[PartitionJobs, None] = {}
        self._in_flight: dict[int, list[_SentPart]] = {}
        self._lease_seconds = options.lease_ms / 1000
        self._period = min(self._lease_seconds / _RENEWALS_PER_LEASE, _LONGEST_RENEWAL_SECONDS)
        self._renew_at = NEVER

    def hold(self, partition: PartitionJobs, jobs: list[AnyJob], now: float) -> None:
        held = partition.held
        for job in jobs:
            if (old := held.get(job.offset)) is not None and old._verdict is None:
                self._fail(partition, old, _lost(old))
            held[job.offset], job._taken_at = job, now
        self.use(partition, now)

    def use(self, partition: PartitionJobs, now: float) -> None:
        partition.used_at, self.live[partition] = now, None
        self._renew_at = min(self._renew_at, now + self._period)

    def report(self, partition: PartitionJobs) -> None:
        partition.must_report, self._due[partition] = True, None

    def pass_gap(self, partition: PartitionJobs, first_offset: int, last_offset: int) -> None:
        partition.gaps.append((first_offset, last_offset))
        self._due[partition] = None

    @property
    def is_busy(self) -> bool:
        """Whether some verdict or gap is not durable yet."""
        sent = (each for parts in self._in_flight.values() for each in parts)
        return (
            bool(self.decided)
            or any(each.decided or each.part.gaps for each in sent)
            or any(each.unsent or each.gaps for each in self._due)
        )

    def is_overdue(self, job: AnyJob, now: float) -> bool:
        timeout = self._options.job_timeout
        return timeout is not None and now - job._taken_at >= timeout

    # Sending

    def advance(self, now: float, *, may_report: bool) -> float:
        """Send what is due. A report has to wait while some jobs are neither held nor dropped."""
        if not (self.decided or self._due or now >= self._renew_at):
            return self._renew_at
        self._collect(now)
        if now >= self._renew_at:
            self._start_renewal(now)
        wake_at, by_owner = self._renew_at, defaultdict(list)
        for partition in self._due:
            if now < partition.retry_at:
                wake_at = min(wake_at, partition.retry_at)
            else:
                by_owner[partition.owner].append(partition)
        for owner, partitions in by_owner.items():
            has_room = len(self._in_flight) < _MAX_IN_FLIGHT * len(self._routes.owners)
            if has_room and (url := self._routes.paths.route(owner.address)):
                self._send(url, partitions, now, may_report=may_report and not owner.may_lend)
        return wake_at

    def _collect(self, now: float) -> None:
        decided, partitions, last = self.decided, self._routes.partitions, None
        while decided:
            job, verdict = decided[0]
            # Its thread may have been paused before this step. A renewal would then find it lost.
            job._verdict, partition = verdict, partitions[job.partition]
            if partition is not last:
                self._due[last := partition] = None
                self.use(partition, now)
            partition.unsent.append(decided[0])
            decided.popleft()

    def _start_renewal(self, now: float) -> None:
        for partition in list(self.live):
            if partition.held:
                partition.used_at = now
            if now - partition.used_at > 2 * self._lease_seconds:
                del self.live[partition]
            else:
                partition.must_renew, self._due[partition] = True, None
        self._renew_at = now + self._period if self.live else NEVER

    def _send(
        self, url: str, partitions: list[PartitionJobs], now: float, *, may_report: bool
    ) -> None:
        sent, room, routes = [], _MOST_VERDICTS, self._routes
        for partition in partitions:
            reports = partition.must_report and may_report and len(partition.unsent) <= room
            if reports or partition.gaps or partition.must_renew or (partition.unsent and room):
                sent.append(self._part_of(partition, room, now, reports=reports))
                room -= len(sent[-1].decided)
        if not sent:
            return
        request = wire.Settle([each.part for each in sent], routes.member, routes.next_sequence())
        request.catalog_version, self._in_flight[request.sequence] = routes.catalog_version, sent
        for partition, part, decided, _ in sent:
            del partition.unsent[: len(decided)]
            partition.gaps, partition.must_renew = [], False
            partition.must_report &= not part.complete
            partition.repeat &= bool(partition.unsent)
            if not (partition.unsent or partition.must_report):
                del self._due[partition]
        self._session.send(url, request, (), functools.partial(self._on_settled, request.sequence))

    def _part_of(
        self, partition: PartitionJobs, room: int, now: float, *, reports: bool
    ) -> _SentPart:
        part = wire.SettlePart(self._options.topic, partition.number, self._routes.topic_id)
        part.gaps, part.repeat, part.complete = partition.gaps, partition.repeat, reports
        decided, renewed, ack = partition.unsent[:room], [], Verdict.ACK
        part.acks = [job.offset for job, verdict in decided if verdict is ack]
        for job, verdict in decided if len(part.acks) < len(decided) else ():
            if verdict is Verdict.RELEASE:
                part.released.append(job.offset)
            elif verdict is not ack:
                part.failures.append(verdict)
        for offset, job in partition.held.items() if reports or partition.must_renew else ():
            if job._verdict in (None, Verdict.IN_TRANSACTION) and not self.is_overdue(job, now):
                renewed.append(job)
                part.renewed.append(offset)
            elif reports:
                part.overdue.append(offset)
        part.epoch = epoch = partition.epoch
        part.other_epochs = {job.offset: job._epoch for job in renewed if job._epoch != epoch}
        part.other_epochs |= {job.offset: job._epoch for job, _ in decided if job._epoch != epoch}
        return _SentPart(partition, part, decided, renewed)

    def leaving(self, owner: QueueOwner) -> wire.Settle | None:
        """Return the request that gives back all that this client has at that worker."""
        routes, topic = self._routes, self._options.topic
        parts = [
            wire.SettlePart(
                topic, each.number, routes.topic_id, overdue=list(each.held), complete=True
            )
            for each in owner.partitions
            if owner.take or each in self.live or each.must_report
        ]
        return wire.Settle(parts, routes.member, routes.next_sequence(), True) if parts else None

    # Outcomes

    def _on_settled(self, sequence: int, reply: Outcome, _: object) -> None:
        sent = self._in_flight.get(sequence, [])
        if not isinstance(reply, wire.Settled):
            for each in sent:
                self._on_error(each, as_error(reply))
        else:
            self._routes.note_version(reply.catalog_version)
            for each, result in zip(sent, reply.parts, strict=False):
                if result.error:
                    self._on_error(each, result.error.exception())
                else:
                    self._on_result(each, result)
        self._in_flight.pop(sequence, None)

    def _on_result(self, sent: _SentPart, result: wire.SettledPart) -> None:
        partition, held = sent.partition, sent.partition.held
        if not result.problem:
            partition.failures, self.last_error = 0, None
        if result.report:
            self.report(partition)
        if lost := set(result.lost):
            running = (job for job in sent.renewed if job._verdict is None)
            for job in (*running, *(job for job, _ in sent.decided)):
                if job.offset in lost:
                    self._fail(partition, job, _lost(job))
        decided = self._without_unburied(sent, result) if result.problem else sent.decided
        for job, _ in decided:
            job._outcome = job._outcome or True
            if held.get(job.offset) is job:
                del held[job.offset]

    def _without_unburied(
        self, sent: _SentPart, result: wire.SettledPart
    ) -> list[tuple[AnyJob, Any]]:
        """Send again, or fail, the jobs whose dead letters are not written. Return the others."""
        assert result.problem
        offsets, error = set(result.unburied), result.problem.exception()
        if not error.retriable:
            error = StorageError(f"the job's dead letter cannot be written for now: {error}")
        unburied = [each for each in sent.decided if each[0].offset in offsets]
        self._on_error(sent._replace(decided=unburied), error)
        return [each for each in sent.decided if each[0].offset not in offsets]

    def _on_error(self, sent: _SentPart, error: TailraceError) -> None:
        partition, part, decided, _ = sent
        self._routes.note_error(error)
        self.last_error, partition.failures = error, partition.failures + 1
        partition.retry_at = self._session.clock() + backoff_seconds(partition.failures)
        if not error.retriable:
            for job, _ in decided:
                self._fail(partition, job, error)
            return
        self._send_again(partition, decided)
        partition.gaps += part.gaps

    def _send_again(self, partition: PartitionJobs, decided: list[tuple[AnyJob, Any]]) -> None:
        """A late release could hit the job's next attempt, so the report releases it instead."""
        for job, verdict in decided:
            if verdict is Verdict.RELEASE:
                job._outcome = True
                if partition.held.get(job.offset) is job:
                    del partition.held[job.offset]
        partition.unsent[:0] = [each for each in decided if each[0]._outcome is None]
        partition.repeat |= bool(decided)
        self.report(partition)

    def _fail(self, partition: PartitionJobs, job: AnyJob, error: TailraceError) -> None:
        if job._outcome is None:
            job._outcome = error
            if id(job) not in self.awaited:
                notice, notices = (
                    (logging.WARNING, f"a job may run again: {error}"),
                    self._session.notices,
                )
                if not notices or notices[-1] != notice:
                    notices.append(notice)
                self.unreported = self.unreported or (error if job._verdict else None)
        if partition.held.get(job.offset) is job:
            del partition.held[job.offset]

    def fail_all(self, error: TailraceError) -> None:
        self.recover()
        for partition in self._routes.partitions:
            for job in [job for job, _ in partition.unsent]:
                self._fail(partition, job, error)
            for job in partition.held.values():
                job._outcome = job._outcome or error
            partition.held, partition.unsent, partition.gaps = {}, [], []
        self.live, self._due, self._renew_at = {}, {}, NEVER

    def recover(self) -> None:
        self._collect(self._session.clock())
        sent = [each for parts in self._in_flight.values() for each in parts]
        self._in_flight = {}
        for each in sent:
            self._send_again(each.partition, each.decided)
        for partition in self._routes.partitions:
            self.report(partition)


def _lost(job: AnyJob) -> LeaseLostError:
    return LeaseLostError(
        f"the job at offset {job.offset} of partition {job.partition} of topic {job.topic!r} is "
        "not this worker's any more: its lease ran out, or its connection broke, and another "
        "worker has taken it; or the log has lost its record, as in a restore"
    )
