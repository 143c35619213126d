"""Posts a worker's pulse and its report on the board."""

import asyncio
import time
from typing import TYPE_CHECKING

from workers.api.board import PULSE_SECONDS, Board
from workers.api.reports import GroupReport, TopicReport, WorkerReport
from workers.coordinators import Coordinators
from workers.pacing import Pacer
from workers.partitions.owned import OwnedPartitions
from workers.partitions.segmented import SegmentedPartition
from workers.tier.service import Tiering
from workers.wal.manifest import now_ms

if TYPE_CHECKING:
    from workers.cluster.service import Cluster

_ROWS_PER_SECOND = 2000
"""Of partitions and offsets. A worker with more of them reports less often than it beats."""
_MAX_GROUP_ROWS = 200_000


class Reporter:
    def __init__(
        self,
        board: Board,
        slot: int,
        owned: OwnedPartitions,
        coordinators: Coordinators,
        tiering: Tiering | None,
        cluster: "Cluster | None",
    ) -> None:
        self._board = board
        self._slot = slot
        self._owned = owned
        self._coordinators = coordinators
        self._tiering = tiering
        self._cluster = cluster

    async def run(self) -> None:
        """Until it is cancelled."""
        await asyncio.gather(self._beat(), self._report())

    async def _beat(self) -> None:
        while True:
            self._board.beat(self._slot)
            await asyncio.sleep(PULSE_SECONDS)

    async def _report(self) -> None:
        while True:
            report, pacer = WorkerReport(syncs=self._owned.syncs), Pacer()
            rows = await self._add_groups(report, pacer) + await self._add_topics(report, pacer)
            starts_ms = [each.started_ms for each in self._coordinators.unended()]
            report.open_transactions = len(starts_ms)
            if starts_ms:
                report.oldest_transaction_seconds = max(0, now_ms() - min(starts_ms)) / 1000
            report.tier = self._tiering.report() if self._tiering else None
            if self._cluster:
                report.cluster = await self._cluster.report()
                report.elsewhere = await self._cluster.ranges_elsewhere(report.groups.values())
                rows += sum(len(each.ranges) for each in report.elsewhere.values())
            report.at, report.cpu_seconds = time.monotonic(), time.process_time()
            self._board.post(self._slot, report)
            await asyncio.sleep(max(PULSE_SECONDS, rows / _ROWS_PER_SECOND))

    async def _add_topics(self, report: WorkerReport, pacer: Pacer) -> int:
        partitions = self._owned.opened()
        for partition in partitions:
            name, topic_id = partition.topic.name, partition.topic.id
            if partition.deleted:
                continue
            if name not in report.topics:
                report.topics[name] = TopicReport(topic_id, self._owned.traffic[topic_id])
            topic, found = report.topics[name], partition.describe()
            topic.size_bytes += found.size_bytes
            topic.problems += len(found.problems)
            if self._tiering and isinstance(partition, SegmentedPartition) and partition.remote:
                tiered_bytes = sum(segment.info.size for segment in partition.remote.segments)
                topic.tiered_bytes = (topic.tiered_bytes or 0) + tiered_bytes
                topic.backlog_bytes += self._tiering.backlog_bytes(partition)
            topic.ranges.append((partition.number, found.start_offset, found.end_offset))
            await pacer.breathe()
        return len(partitions)

    async def _add_groups(self, report: WorkerReport, pacer: Pacer) -> int:
        rows = 0
        for coordinator in self._coordinators.of_groups():
            for name in coordinator.names():
                if rows > _MAX_GROUP_ROWS:
                    report.omitted_groups += 1
                    continue
                (members, topics), known = coordinator.census(name), self._owned.catalog.topics
                ids = [known[each].id for each in topics if each in known]
                committed = coordinator.offsets.committed.get(name, {}).items()
                offsets = [(slot[2], slot[1], value.offset) for slot, (value, _) in committed]
                report.groups[name] = GroupReport(members, ids, offsets)
                rows += 1 + len(ids) + len(offsets)
                await pacer.breathe()
        return rows
