"""The totals of a group or a queue as the workers have reported them, without asking partitions."""

import time
from collections import Counter
from typing import NamedTuple

from tailrace._protocol import wire
from tailrace.broker.metrics.activity import Activity, QueueActivity
from tailrace.workers.api.reports import BrokerReports, WorkerReport


class NodeTotals(NamedTuple):
    reports: BrokerReports
    activity: Activity
    clock_ahead: float
    """How many seconds the node's monotonic clock is ahead of this host's."""

    def age_ms(self, at: float) -> int:
        return max(0, round(1000 * (time.monotonic() + self.clock_ahead - at)))


class ReportedTotals:
    """Each lookup returns None unless the reports cover every partition that it is about."""

    def __init__(self, nodes: list[NodeTotals]) -> None:
        self._nodes = nodes

    def age_ms(self, queue_id: int | None = None) -> int:
        """Return the age of the oldest report, or of the queue's counts if those are older."""
        return max(
            node.age_ms(min([worker.began_at, *(q.at for q in worker.queues if q.id == queue_id)]))
            for node in self._nodes
            for worker in node.reports.workers
        )

    def lags(self, group: str) -> dict[str, int]:
        """Return the group's lag by topic, whether or not it is whole."""
        found = (each for node in self._nodes for each in node.activity.groups)
        return {each.topic: each.lag for each in found if each.group == group}

    def lag(self, group: str, topics: list[wire.TopicMetadata]) -> int | None:
        """Return None also if an offset is past its end, since that hides the others' lag."""
        hosts = [(n, w) for n in self._nodes for w in n.reports.workers if group in w.groups]
        if len(hosts) != 1:
            return None
        ((node, coordinator),) = hosts
        known = _ranges_in(node.reports.workers)
        known.update({each.id: len(each.ranges) for each in coordinator.elsewhere.values()})
        lags = self.lags(group).values()
        is_whole = all(known[each.id] == each.partition_count for each in topics)
        return sum(lags) if is_whole and min(lags, default=-1) >= 0 else None

    def shares(
        self, topic: wire.TopicMetadata, queue: wire.QueueInfo
    ) -> list[QueueActivity] | None:
        """Return each node's share of a queue."""
        name = queue.topic, queue.group
        serving = [
            worker
            for node in self._nodes
            for worker in node.reports.workers
            if any(each.id == queue.id and not each.problems for each in worker.queues)
        ]
        if _ranges_in(serving)[topic.id] != topic.partition_count:
            return None
        return [q for n in self._nodes for q in n.activity.queues if (q.topic, q.group) == name]


def _ranges_in(workers: list[WorkerReport]) -> Counter[int]:
    """Count the partitions that these workers have reported, by topic id."""
    counts = Counter[int]()
    for worker in workers:
        counts.update({each.id: len(each.ranges) for each in worker.topics.values()})
    return counts
