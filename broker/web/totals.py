"""The totals of a group or a queue as the workers have reported them, without asking partitions."""

from collections import Counter
from typing import NamedTuple

from tailrace._protocol import wire
from tailrace.broker.metrics.activity import Activity, QueueActivity
from tailrace.workers.api.reports import BrokerReports, WorkerReport


class NodeTotals(NamedTuple):
    reports: BrokerReports
    activity: Activity


class ReportedTotals:
    """Each lookup returns None unless the reports cover every partition that it is about."""

    def __init__(self, nodes: list[NodeTotals]) -> None:
        self._nodes = nodes

    @property
    def age_ms(self) -> int:
        """The age of the oldest report. A worker with many partitions reports less often."""
        ages = (n.reports.front.at - w.at for n in self._nodes for w in n.reports.workers)
        return round(1000 * max([0, *ages]))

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

    def shares(self, topic: wire.TopicMetadata, group: str) -> list[QueueActivity] | None:
        """Return each node's share of a queue."""
        name = topic.name, group
        serving = [
            worker
            for node in self._nodes
            for worker in node.reports.workers
            if any((each.topic, each.group) == name and not each.problems for each in worker.queues)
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
