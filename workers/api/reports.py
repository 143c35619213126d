"""What the fronts and the workers post on the board, for metrics and for `tailrace top`.

A count starts again from 0 with each process.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable

import msgspec
from msgspec import Struct, field

from tailrace._values import WorkerInfo, lag_of

BUCKET_SECONDS = tuple(
    float(f"{digits}e{power}") for power in range(-4, 1) for digits in (1, 2.5, 5)
)


class Histogram(Struct):
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_SECONDS) + 1))
    """Of the times up to each of `BUCKET_SECONDS` and above the one before; then of the rest."""
    seconds: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.seconds += seconds


class Traffic(Struct):
    """Between clients and one worker's partitions of a topic."""

    records_in: int = 0
    bytes_in: int = 0
    bytes_out: int = 0
    gaps: dict[str, int] = field(default_factory=dict)
    """That readers were told of, by reason."""


class TopicReport(Struct):
    id: int
    traffic: Traffic
    size_bytes: int = 0
    problems: int = 0
    tiered_bytes: int | None = None
    backlog_bytes: int = 0
    """That the bucket lacks."""
    ranges: list[tuple[int, int, int]] = field(default_factory=list)
    """The number, the start and the end of each partition that has been opened."""


class GroupReport(Struct):
    members: int
    topics: list[int]
    """The ids of those that its members read."""
    offsets: list[tuple[int, int, int]]
    """Each committed one, after its topic's id and its partition."""


class TierReport(Struct):
    url: str
    error: str | None
    backlog_seconds: float
    objects: int
    object_bytes: int
    puts: int
    gets: int


class ClusterReport(Struct):
    nodes: int
    answering_nodes: int
    etcd_answers: bool
    logs: int
    """Whose sequencer it is. The next two are among those."""
    under_replicated: int
    waiting: int
    repaired_bytes: int


class WorkerReport(Struct):
    at: float = 0.0
    """On the host's monotonic clock."""
    cpu_seconds: float = 0.0
    syncs: Histogram = field(default_factory=Histogram)
    topics: dict[str, TopicReport] = field(default_factory=dict)
    groups: dict[str, GroupReport] = field(default_factory=dict)
    omitted_groups: int = 0
    open_transactions: int = 0
    oldest_transaction_seconds: float = 0.0
    tier: TierReport | None = None
    cluster: ClusterReport | None = None
    elsewhere: dict[str, TopicReport] = field(default_factory=dict)
    """Just the ranges of the partitions that its groups read on other nodes."""


class LinkReport(Struct):
    """The router's view of one worker."""

    acks: Histogram = field(default_factory=Histogram)
    ring_bytes: int = 0
    unanswered: int = 0


class FrontReport(Struct):
    at: float = 0.0
    cpu_seconds: float = 0.0
    workers: list[WorkerInfo] = field(default_factory=list)
    links: list[LinkReport] = field(default_factory=list)
    requests: dict[str, int] = field(default_factory=dict)
    errors: dict[str, int] = field(default_factory=dict)
    refused_connections: int = 0
    connections: int = 0
    """Only the gateway knows its own."""


class Reports:
    """Those of one broker, as `Board.read` returned them."""

    def __init__(self, front: bytes, workers: Iterable[bytes]) -> None:
        decode = msgspec.msgpack.decode
        self.front = decode(front, type=FrontReport) if front else FrontReport()
        self.workers = [decode(w, type=WorkerReport) if w else WorkerReport() for w in workers]

    def groups(self) -> dict[str, GroupReport]:
        return {name: group for each in self.workers for name, group in each.groups.items()}

    def lag(self) -> Counter[tuple[str, str]]:
        """By group and topic, as `Admin.describe_group` counts it."""
        shares: dict[int, tuple[str, dict[int, tuple[int, int]]]] = {}
        for worker in self.workers:
            for name, topic in (*worker.elsewhere.items(), *worker.topics.items()):
                ranges = shares.setdefault(topic.id, (name, {}))[1]
                ranges.update((number, (start, end)) for number, start, end in topic.ranges)
        lag = Counter[tuple[str, str]]()
        for group_name, group in self.groups().items():
            committed = {(topic_id, number): offset for topic_id, number, offset in group.offsets}
            for topic_id in {*group.topics, *(topic_id for topic_id, _ in committed)}:
                if topic_id in shares:
                    name, ranges = shares[topic_id]
                    lag[group_name, name] += sum(
                        lag_of(committed.get((topic_id, number)), *ends)
                        for number, ends in ranges.items()
                    )
        return lag
