"""What the fronts and the workers post on the board, for metrics and for `tailrace top`.

Every count starts again from 0 when its process restarts.
"""

import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from typing import Literal

import msgspec
from msgspec import Struct, field

from tailrace._protocol.values import WorkerInfo, lag_of

BUCKET_SECONDS = tuple(
    float(f"{digits}e{power}") for power in range(-4, 1) for digits in (1, 2.5, 5)
)


class Histogram(Struct):
    counts: list[int] = field(default_factory=lambda: [0] * (len(BUCKET_SECONDS) + 1))
    """One count for each upper bound in `BUCKET_SECONDS`, and a last count for longer times."""
    seconds: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        self.seconds += seconds

    def add(self, other: "Histogram") -> None:
        self.counts = [
            ours + theirs for ours, theirs in zip(self.counts, other.counts, strict=True)
        ]
        self.seconds += other.seconds


class Traffic(Struct):
    """The traffic between clients and one worker's partitions of a topic."""

    records_in: int = 0
    bytes_in: int = 0
    bytes_out: int = 0
    gaps: dict[str, int] = field(default_factory=dict)
    """The number of gaps that were reported to readers, by reason."""


class TopicReport(Struct):
    id: int
    traffic: Traffic
    size_bytes: int = 0
    problems: int = 0
    tiered_bytes: int | None = None
    backlog_bytes: int = 0
    """The bytes that have not been uploaded yet."""
    ranges: list[tuple[int, int, int]] = field(default_factory=list)
    """The number, the start and the end of each partition that has been opened."""


class GroupReport(Struct):
    members: int
    topics: list[int]
    """The ids of the topics that the members read."""
    offsets: list[tuple[int, int, int]]
    """The topic id, the partition and the offset of each commit."""


class QueueReport(Struct):
    """One worker's share of a queue. Only the owner of its dead-letter topic counts `dead`."""

    topic: str
    group: str
    ready: int = 0
    delayed: int = 0
    in_flight: int = 0
    dead: int = 0
    oldest_ready_ms: int = 0
    acked: int = 0
    retried: int = 0
    """The jobs that have failed, or whose worker was lost, and that are to run again."""
    buried: int = 0
    """The dead letters that this worker has written."""
    problems: int = 0
    """The partitions whose jobs cannot be read, settled or buried now."""
    id: int = 0
    """It tells this queue from a deleted one of the same name."""
    at: float = 0.0
    """When the counting began, on the host's monotonic clock."""


class Loss(Struct, frozen=True, order=True):
    """Offsets of a tiered partition whose records are gone."""

    topic: str
    partition: int
    first_offset: int
    last_offset: int
    reason: str

    def __str__(self) -> str:
        return (
            f"offsets {self.first_offset} to {self.last_offset} of partition {self.partition} of "
            f"topic {self.topic!r} are lost: {self.reason}"
        )


class TierReport(Struct):
    url: str
    error: str | None
    backlog_seconds: float
    objects: int
    object_bytes: int
    puts: int
    gets: int
    read_only: bool = False
    """The broker does not own the prefix, and `error` says why."""
    overdue: bool = False
    """The backlog has waited much longer than `tier_max_delay_ms`."""
    lost: list[Loss] = field(default_factory=list)
    """The first few known losses."""
    refusals: list[str] = field(default_factory=list)
    """The reasons of the first few partitions that refuse writes."""


class ClusterReport(Struct):
    nodes: int
    answering_nodes: int
    etcd_answers: bool
    logs: int
    """The number of logs whose sequencer is this worker. The next two fields count among these."""
    under_replicated: int
    waiting: int
    repaired_bytes: int
    unacknowledged_losses: int
    slow_nodes: int
    fenced: bool


ClientPath = Literal["router", "socket", "port", "kafka"]
"""How a client is connected: to the router, a worker's Unix socket or port, or a gateway."""


class ClientReport(Struct, array_like=True):
    """One connection, with its counts since it was made."""

    id: int
    """It tells this connection from the others of its process."""
    path: ClientPath
    peer: str
    """The client's process id or its address, as far as the transport knows them."""
    name: str
    """The name of the client's entry in the allow-list, or "" if the broker has no keys."""
    since: float
    """When the connection was first seen, on the host's monotonic clock."""
    requests: int
    bytes_in: int
    bytes_out: int
    client_id: str = ""
    """What a Kafka client calls itself."""


class PathReport(Struct):
    """What one process has served by one path."""

    requests: dict[str, int] = field(default_factory=dict)
    errors: dict[str, int] = field(default_factory=dict)
    connections: int = 0
    refused_connections: int = 0
    clients: list[ClientReport] = field(default_factory=list)
    """The connections that have been busiest. There may be fewer of these than `connections`."""
    acks: Histogram = field(default_factory=Histogram)
    """How long a direct produce request took. A front has this for each worker, in `LinkReport`."""


class WorkerReport(Struct):
    at: float = 0.0
    """When the report was made, on the host's monotonic clock."""
    cpu_seconds: float = 0.0
    syncs: Histogram = field(default_factory=Histogram)
    topics: dict[str, TopicReport] = field(default_factory=dict)
    groups: dict[str, GroupReport] = field(default_factory=dict)
    omitted_groups: int = 0
    queues: list[QueueReport] = field(default_factory=list)
    open_transactions: int = 0
    oldest_transaction_seconds: float = 0.0
    tier: TierReport | None = None
    cluster: ClusterReport | None = None
    elsewhere: dict[str, TopicReport] = field(default_factory=dict)
    """The partitions on other nodes that this worker's groups read. Only `ranges` is filled."""
    paths: dict[ClientPath, PathReport] = field(default_factory=dict)
    unanswered: int = 0
    """The requests of its direct clients that are in flight, beside those that are parked."""
    pid: int = field(default_factory=os.getpid)
    began_at: float = 0.0
    """No offset in the report was read before this time."""


class LinkReport(Struct):
    """A front's view of one worker."""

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
    clients: list[ClientReport] = field(default_factory=list)
    pid: int = field(default_factory=os.getpid)


class BrokerReports:
    """Decodes what `Board.read` returned for the router (`front`), the workers and the gateways."""

    def __init__(
        self, front: bytes, workers: Iterable[bytes], gateways: Iterable[bytes] = ()
    ) -> None:
        decode = msgspec.msgpack.decode
        self.front, *self.gateways = (
            decode(f, type=FrontReport) if f else FrontReport() for f in (front, *gateways)
        )
        self.workers = [decode(w, type=WorkerReport) if w else WorkerReport() for w in workers]

    def links_to(self, worker: int) -> list[LinkReport]:
        fronts = self.front, *self.gateways
        return [front.links[worker] for front in fronts if worker < len(front.links)]

    def groups(self) -> dict[str, GroupReport]:
        return {name: group for each in self.workers for name, group in each.groups.items()}

    def lag(self) -> Counter[tuple[str, str]]:
        """Return the lag by group and topic, as `Admin.describe_group` counts it."""
        by_id: dict[int, tuple[str, dict[int, tuple[int, int]]]] = {}
        for worker in self.workers:
            for name, topic in (*worker.elsewhere.items(), *worker.topics.items()):
                ranges = by_id.setdefault(topic.id, (name, {}))[1]
                ranges.update((number, (start, end)) for number, start, end in topic.ranges)
        lag = Counter[tuple[str, str]]()
        for group_name, group in self.groups().items():
            committed = {(topic_id, number): offset for topic_id, number, offset in group.offsets}
            for topic_id in {*group.topics, *(topic_id for topic_id, _ in committed)}:
                if topic_id in by_id:
                    name, ranges = by_id[topic_id]
                    lag[group_name, name] += sum(
                        lag_of(committed.get((topic_id, number)), *ends)
                        for number, ends in ranges.items()
                    )
        return lag
