"""What a broker did between two sets of its reports: the figures of `tailrace top`."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from msgspec import Struct

from workers.api.reports import (
    BUCKET_SECONDS,
    FrontReport,
    Histogram,
    LinkReport,
    Reports,
    Traffic,
    WorkerReport,
)
from workers.api.topics import INTERNAL

Report = TypeVar("Report", FrontReport, WorkerReport)


class TopicActivity(Struct):
    records_in_per_second: float = 0.0
    bytes_in_per_second: float = 0.0
    bytes_out_per_second: float = 0.0
    size_bytes: int = 0
    problems: int = 0


class WorkerActivity(Struct):
    state: str
    restarts: int
    cpu_share: float
    acks_per_second: float
    ack_p99_seconds: float | None
    """The top of the bucket that it lies in. None without any."""
    sync_p99_seconds: float | None
    unanswered_requests: int


class GroupActivity(Struct):
    group: str
    topic: str
    members: int
    lag: int


class Activity(Struct):
    requests_per_second: float
    errors_per_second: dict[str, float]
    router_cpu_share: float
    topics: dict[str, TopicActivity]
    workers: list[WorkerActivity]
    groups: list[GroupActivity]


def _rate(before: Report, now: Report) -> Callable[[float, float], float]:
    seconds = now.at - before.at if before.at and now.at > before.at else math.inf
    # A count that has fallen is of a new process.
    return lambda old, new: (new - old if new >= old else new) / seconds


def _p99(before: Histogram, now: Histogram) -> float | None:
    counts = [new - old for old, new in zip(before.counts, now.counts, strict=True)]
    counts = now.counts if min(counts) < 0 else counts
    left = sum(counts) * 0.99
    for count, bound in zip(counts, (*BUCKET_SECONDS, math.inf), strict=True):
        if count and (left := left - count) <= 0:
            return bound
    return None


class Meter:
    """Each process posts in its own time, so each is measured between its own last two reports."""

    def __init__(self, first: Reports) -> None:
        self._latest = first
        self._front = FrontReport()
        self._workers = [WorkerReport() for _ in first.workers]

    def take(self, reports: Reports) -> None:
        if len(reports.workers) != len(self._workers):  # The broker has been started anew.
            self._workers = [WorkerReport() for _ in reports.workers]
        else:
            for n, (old, new) in enumerate(zip(self._latest.workers, reports.workers, strict=True)):
                if new.at != old.at:
                    self._workers[n] = old
        if reports.front.at != self._latest.front.at:
            self._front = self._latest.front
        self._latest = reports

    @property
    def warm(self) -> bool:
        """Whether there are two reports of every process."""
        return all([self._front.at, *(worker.at for worker in self._workers)])

    def activity(self) -> Activity:
        before, now = self._front, self._latest.front
        rate = _rate(before, now)
        errors = {code: rate(before.errors.get(code, 0), n) for code, n in now.errors.items()}
        members = self._latest.groups()
        return Activity(
            rate(sum(before.requests.values()), sum(now.requests.values())),
            {code: each for code, each in errors.items() if each},
            rate(before.cpu_seconds, now.cpu_seconds),
            self._topics(),
            [self._worker(n) for n in range(min(len(now.workers), len(self._workers)))],
            [
                GroupActivity(group, topic, members[group].members, lag)
                for (group, topic), lag in sorted(self._latest.lag().items())
            ],
        )

    def _span(self, worker: int) -> tuple[WorkerReport, WorkerReport]:
        """Empty for one that has stopped reporting, or its last rates would stand for ever."""
        now, known = self._latest.workers[worker], self._latest.front.workers
        running = worker < len(known) and known[worker].state == "running"
        return self._workers[worker] if running else now, now

    def _topics(self) -> dict[str, TopicActivity]:
        topics = defaultdict[str, TopicActivity](TopicActivity)
        for before, now in map(self._span, range(len(self._workers))):
            rate = _rate(before, now)
            for name in now.topics.keys() - INTERNAL.keys():
                topic, share = topics[name], now.topics[name]
                old = before.topics[name].traffic if name in before.topics else Traffic()
                topic.records_in_per_second += rate(old.records_in, share.traffic.records_in)
                topic.bytes_in_per_second += rate(old.bytes_in, share.traffic.bytes_in)
                topic.bytes_out_per_second += rate(old.bytes_out, share.traffic.bytes_out)
                topic.size_bytes += share.size_bytes
                topic.problems += share.problems
        return dict(sorted(topics.items()))

    def _worker(self, n: int) -> WorkerActivity:
        (before, now), front = self._span(n), self._latest.front
        old = self._front.links[n] if n < len(self._front.links) else LinkReport()
        new = front.links[n]
        return WorkerActivity(
            front.workers[n].state,
            front.workers[n].restarts,
            _rate(before, now)(before.cpu_seconds, now.cpu_seconds),
            _rate(self._front, front)(sum(old.acks.counts), sum(new.acks.counts)),
            _p99(old.acks, new.acks),
            _p99(before.syncs, now.syncs),
            new.unanswered,
        )
