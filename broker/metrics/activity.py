"""What a broker did between two sets of its reports: the figures of `tailrace top`."""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import filterfalse
from typing import TypeVar, cast

from msgspec import Struct, field

from tailrace.broker.metrics.lag import LagMeter
from tailrace.broker.metrics.paths import Process, Report, Served, by_path, by_process, unanswered
from tailrace.broker.metrics.queues import queue_totals
from tailrace.workers.api.board import STALLED_SECONDS
from tailrace.workers.api.reports import (
    BUCKET_SECONDS,
    BrokerReports,
    FrontReport,
    Histogram,
    PathReport,
    QueueReport,
    Traffic,
    WorkerReport,
)
from tailrace.workers.api.topics import holds_state

SomeReport = TypeVar("SomeReport", FrontReport, WorkerReport)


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
    """The upper bound of the histogram bucket that holds the p99, or None without samples."""
    sync_p99_seconds: float | None
    unanswered_requests: int


class GroupActivity(Struct):
    group: str
    topic: str
    members: int
    lag: int
    """Negative if a committed offset is past the end."""


class QueueActivity(Struct):
    topic: str
    group: str
    ready: int = 0
    delayed: int = 0
    in_flight: int = 0
    dead: int = 0
    oldest_ready_seconds: float = 0.0
    problems: int = 0
    acked_per_second: float = 0.0
    retried_per_second: float = 0.0


class PathActivity(Struct):
    connections: int = 0
    requests_per_second: float = 0.0


class Activity(Struct):
    requests_per_second: float
    errors_per_second: dict[str, float]
    router_cpu_share: float
    topics: dict[str, TopicActivity]
    workers: list[WorkerActivity]
    groups: list[GroupActivity]
    paths: dict[str, PathActivity] = field(default_factory=dict)
    queues: list[QueueActivity] = field(default_factory=list)


def _rate(before: Report, now: Report) -> Callable[[float, float], float]:
    seconds = now.at - before.at if before.at and now.at > before.at else math.inf
    # A count that has fallen comes from a new process.
    return lambda old, new: (new - old if new >= old else new) / seconds


def _since(before: Histogram, now: Histogram) -> Histogram:
    counts = [new - old for old, new in zip(before.counts, now.counts, strict=True)]
    return now if min(counts) < 0 else Histogram(counts, now.seconds - before.seconds)


def _p99(times: Histogram) -> float | None:
    left = sum(times.counts) * 0.99
    for count, bound in zip(times.counts, (*BUCKET_SECONDS, math.inf), strict=True):
        if count and (left := left - count) <= 0:
            return bound
    return None


class _Clients:
    """What all processes have served to their clients, each between two of its reports."""

    def __init__(self) -> None:
        self.paths = defaultdict[str, PathActivity](PathActivity)
        self.errors_per_second = defaultdict[str, float](float)
        self.acks_per_second = defaultdict[int, float](float)
        self.acks = defaultdict[int, Histogram](Histogram)

    def add(self, process: Process, before: Report, now: Report) -> None:
        rate, earlier = _rate(before, now), by_path(process, before)
        for path, (new, new_acks) in by_path(process, now).items():
            old, old_acks = earlier.get(path, Served(PathReport(), {}))
            self.paths[path].connections += new.connections
            requests = rate(sum(old.requests.values()), sum(new.requests.values()))
            self.paths[path].requests_per_second += requests
            for code, count in new.errors.items():
                self.errors_per_second[code] += rate(old.errors.get(code, 0), count)
            for worker, acks in new_acks.items():
                times = _since(old_acks.get(worker, Histogram()), acks)
                self.acks_per_second[worker] += rate(0, sum(times.counts))
                self.acks[worker].add(times)


class ActivityMeter:
    """Measures each process between its own last two reports, since they report unaligned."""

    def __init__(self, first: BrokerReports) -> None:
        self._latest = first
        self._lag_meter = LagMeter()
        self._lags = self._lag_meter.measure(first)
        self._before: dict[Process, Report] = {}

    def take(self, reports: BrokerReports) -> None:
        if len(reports.workers) != len(self._latest.workers):  # The broker has been started anew.
            self._before = {}
        else:
            old, new = by_process(self._latest), by_process(reports)
            self._before |= {p: old[p] for p in old.keys() & new.keys() if new[p].at != old[p].at}
        if reports.workers is not self._latest.workers:
            self._lags = self._lag_meter.measure(reports)
        self._latest = reports

    @property
    def warm(self) -> bool:
        """Whether there are two reports of every process."""
        workers = (Process("worker", n) for n in range(len(self._latest.workers)))
        return self._before.keys() >= {Process("router"), *workers, *by_process(self._latest)}

    def activity(self) -> Activity:
        clients, members = _Clients(), self._latest.groups()
        for process, report in by_process(self._latest).items():
            clients.add(process, self._earlier(process, report), report)
        before, now = self._span(Process("router"), self._latest.front)
        workers = range(min(len(now.workers), len(self._latest.workers)))
        return Activity(
            sum(each.requests_per_second for each in clients.paths.values()),
            {code: each for code, each in clients.errors_per_second.items() if each},
            _rate(before, now)(before.cpu_seconds, now.cpu_seconds),
            self._topics(),
            [self._worker(n, clients) for n in workers],
            [
                GroupActivity(group, topic, members[group].members, lag)
                for (group, topic), lag in sorted(self._lags.items())
            ],
            dict(clients.paths),
            self._queues(),
        )

    def _span(self, process: Process, now: SomeReport) -> tuple[SomeReport, SomeReport]:
        return cast(SomeReport, self._earlier(process, now)), now

    def _earlier(self, process: Process, now: Report) -> Report:
        """Return the report before `now`, or `now` itself if the process is not running."""
        router, number = self._latest.front, process.number
        if process.kind == "worker":
            running = number < len(router.workers) and router.workers[number].state == "running"
        else:
            running = router.at - now.at < STALLED_SECONDS
        return self._before.get(process, now) if running else now

    def _topics(self) -> dict[str, TopicActivity]:
        topics = defaultdict[str, TopicActivity](TopicActivity)
        for n, report in enumerate(self._latest.workers):
            before, now = self._span(Process("worker", n), report)
            rate = _rate(before, now)
            for name in filterfalse(holds_state, now.topics):
                topic, share = topics[name], now.topics[name]
                old = before.topics[name].traffic if name in before.topics else Traffic()
                topic.records_in_per_second += rate(old.records_in, share.traffic.records_in)
                topic.bytes_in_per_second += rate(old.bytes_in, share.traffic.bytes_in)
                topic.bytes_out_per_second += rate(old.bytes_out, share.traffic.bytes_out)
                topic.size_bytes += share.size_bytes
                topic.problems += share.problems
        return dict(sorted(topics.items()))

    def _queues(self) -> list[QueueActivity]:
        queues = {
            (q.topic, q.group): QueueActivity(
                q.topic,
                q.group,
                q.ready,
                q.delayed,
                q.in_flight,
                q.dead,
                q.oldest_ready_ms / 1000,
                q.problems,
            )
            for q in queue_totals(self._latest)
        }
        for n, report in enumerate(self._latest.workers):
            before, now = self._span(Process("worker", n), report)
            rate, earlier = _rate(before, now), {(q.topic, q.group): q for q in before.queues}
            for share in now.queues:
                name = share.topic, share.group
                old = earlier.get(name) or QueueReport(*name)
                queues[name].acked_per_second += rate(old.acked, share.acked)
                queues[name].retried_per_second += rate(old.retried, share.retried)
        return list(queues.values())

    def _worker(self, n: int, clients: _Clients) -> WorkerActivity:
        before, now = self._span(Process("worker", n), self._latest.workers[n])
        known = self._latest.front.workers[n]
        return WorkerActivity(
            known.state,
            known.restarts,
            _rate(before, now)(before.cpu_seconds, now.cpu_seconds),
            clients.acks_per_second[n],
            _p99(clients.acks[n]),
            _p99(_since(before.syncs, now.syncs)),
            unanswered(self._latest, n),
        )
