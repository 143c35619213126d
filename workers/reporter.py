"""Posts a worker's pulse and its report on the board."""

import asyncio
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tailrace.workers.api.board import PULSE_SECONDS, Board
from tailrace.workers.api.control import Config
from tailrace.workers.api.reports import GroupReport, Loss, TierReport, TopicReport, WorkerReport
from tailrace.workers.coordinators import Coordinators
from tailrace.workers.direct.host import DirectHost
from tailrace.workers.pacing import Pacer
from tailrace.workers.partitions.owned import OwnedPartitions
from tailrace.workers.partitions.segmented import SegmentedPartition
from tailrace.workers.queues.service import QueueService
from tailrace.workers.tier.service import Tiering

if TYPE_CHECKING:
    from tailrace.workers.cluster.service import ClusterService

_ROWS_PER_SECOND = 2000
"""A row is a partition or an offset. A worker with more rows reports less often than it pulses."""
_MAX_GROUP_ROWS = 200_000
_MAX_TIER_PROBLEMS = 100
_ROW_BYTES = 64
"""A long name counts as several rows, so that the report fits its place on the board."""


@dataclass
class Reporter:
    config: Config
    owned: OwnedPartitions
    coordinators: Coordinators
    queues: QueueService
    tiering: Tiering | None
    cluster: "ClusterService | None"
    direct: DirectHost

    async def run(self) -> None:
        await asyncio.gather(self._beat(), self._report())

    async def _beat(self) -> None:
        while True:
            Board(self.config.board).beat(self.config.index)
            await asyncio.sleep(PULSE_SECONDS)

    async def _report(self) -> None:
        while True:
            report, pacer = WorkerReport(syncs=self.owned.syncs, began_at=time.monotonic()), Pacer()
            rows = await self._add_groups(report, pacer) + await self._add_topics(report, pacer)
            report.queues = self.queues.reports
            ages_ms = [each.age_ms for each in self.coordinators.unended()]
            report.open_transactions = len(ages_ms)
            if ages_ms:
                report.oldest_transaction_seconds = max(ages_ms) / 1000
            report.tier = self.tiering.report() if self.tiering else None
            if report.tier:
                await self._add_tier_problems(report.tier, pacer)
            if self.cluster:
                report.cluster = await self.cluster.report()
                report.elsewhere = await self.cluster.ranges_elsewhere(report.groups.values())
                rows += sum(len(each.ranges) for each in report.elsewhere.values())
            report.paths, report.unanswered = self.direct.report(), self.direct.unanswered
            report.at, report.cpu_seconds = time.monotonic(), time.process_time()
            Board(self.config.board).post(self.config.index, report)
            await asyncio.sleep(max(PULSE_SECONDS, rows / _ROWS_PER_SECOND))

    async def _add_topics(self, report: WorkerReport, pacer: Pacer) -> int:
        partitions = self.owned.opened()
        for partition in partitions:
            name, topic_id = partition.topic.name, partition.topic.id
            if partition.deleted:
                continue
            if name not in report.topics:
                report.topics[name] = TopicReport(topic_id, self.owned.traffic[topic_id])
            topic, found = report.topics[name], partition.describe()
            topic.size_bytes += found.size_bytes
            topic.problems += len(found.problems)
            if self.tiering and isinstance(partition, SegmentedPartition) and partition.remote:
                tiered_bytes = sum(segment.info.size for segment in partition.remote.segments)
                topic.tiered_bytes = (topic.tiered_bytes or 0) + tiered_bytes
                topic.backlog_bytes += self.tiering.backlog_bytes(partition)
            topic.ranges.append((partition.number, found.start_offset, found.end_offset))
            await pacer.breathe()
        return len(partitions)

    async def _add_tier_problems(self, report: TierReport, pacer: Pacer) -> None:
        for partition in self.owned.opened():
            if not isinstance(partition, SegmentedPartition):
                continue
            if partition.overtaken and len(report.refusals) < _MAX_TIER_PROBLEMS:
                report.refusals.append(str(partition.overtaken))
            if not (remote := partition.remote):
                continue
            lost = set(partition.lost_ranges())
            lost.update(
                (max(info.base_offset, partition.start_offset), info.end_offset - 1)
                for info in (segment.info for segment in remote.segments)
                if not (info.object or partition.local_at(info.base_offset))
            )
            place, why = (partition.topic.name, partition.number), "they are missing or damaged"
            room = _MAX_TIER_PROBLEMS - len(report.lost)
            report.lost += [Loss(*place, *offsets, why) for offsets in sorted(lost)[:room]]
            await pacer.breathe()

    async def _add_groups(self, report: WorkerReport, pacer: Pacer) -> int:
        rows = 0
        for coordinator in self.coordinators.group_coordinators():
            for name in coordinator.names():
                if rows > _MAX_GROUP_ROWS:
                    report.omitted_groups += 1
                    continue
                group, known = coordinator.active(name), self.owned.catalog.topics
                members, topics = (len(group.members), group.topics()) if group else (0, set())
                ids = [known[each].id for each in topics if each in known]
                committed = coordinator.offsets.committed.get(name, {}).items()
                offsets = [(tp[2], tp[1], value.offset) for tp, (value, _) in committed]
                report.groups[name] = GroupReport(members, ids, offsets)
                rows += 1 + len(name.encode()) // _ROW_BYTES + len(ids) + len(offsets)
                await pacer.breathe()
        return rows
