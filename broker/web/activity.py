"""What all nodes are doing now: the figures of `tailrace top`, for the console."""

import asyncio
import time

import msgspec
from msgspec import Struct

from tailrace._protocol import wire
from tailrace._protocol.errors import NotAuthorizedError, TailraceError
from tailrace._protocol.values import BrokerInfo
from tailrace._tools import LoopAdmin
from tailrace.broker.metrics.activity import Activity, ActivityMeter
from tailrace.broker.metrics.paths import by_path, by_process
from tailrace.broker.web.totals import NodeTotals, ReportedTotals
from tailrace.workers.api.reports import BrokerReports, Loss, WorkerReport

_FRESH_SECONDS, _STALE_SECONDS, _NODE_SECONDS = 0.9, 10.0, 2.0
_MAX_CLIENTS = 100


class ShownClient(Struct):
    peer: str
    name: str
    client_id: str
    path: str
    requests: int
    bytes_in: int
    bytes_out: int


class ShownTiering(Struct):
    backlog_bytes: int
    backlog_seconds: float
    object_bytes: int
    problems: list[str]
    lost: list[Loss]


class NodeActivity(Struct):
    id: int
    problem: str = ""
    """Why the node has not answered. It then has no other field."""
    info: BrokerInfo | None = None
    activity: Activity | None = None
    tiering: ShownTiering | None = None
    clients: list[ShownClient] = []
    """The connections that have had the most traffic."""
    has_rates: bool = False
    """The rates are 0 until this server has seen two reports of each of the node's processes."""


class Activities(Struct):
    nodes: list[NodeActivity]


def _tiering(reports: BrokerReports) -> ShownTiering | None:
    if not (tiers := [each.tier for each in reports.workers if each.tier]):
        return None
    problems = {each.error for each in tiers if each.error}.union(*(t.refusals for t in tiers))
    problems |= {"uploads are overdue" for each in tiers if each.overdue}
    return ShownTiering(
        sum(topic.backlog_bytes for each in reports.workers for topic in each.topics.values()),
        max(each.backlog_seconds for each in tiers),
        sum(each.object_bytes for each in tiers),
        sorted(problems),
        [loss for each in tiers for loss in each.lost],
    )


def _clients(reports: BrokerReports) -> list[ShownClient]:
    served = (each for pair in by_process(reports).items() for each in by_path(*pair).values())
    found = [
        ShownClient(c.peer, c.name, c.client_id, c.path, c.requests, c.bytes_in, c.bytes_out)
        for each in served
        for c in each.counts.clients
    ]
    return sorted(found, key=lambda each: -each.bytes_in - each.bytes_out)[:_MAX_CLIENTS]


class _Node:
    """What is kept of a node between readings.

    A worker of many partitions reports seldom. Until one does, or stops, nothing that costs time
    for each partition is done again: decoding its report, adding up lags, and sizing its logs.
    """

    def __init__(self) -> None:
        self.meter: ActivityMeter | None = None
        self.info: BrokerInfo | None = None
        self._posted: list[bytes] = []
        self._workers: list[WorkerReport] = []

    def take(self, raw: wire.Reports) -> tuple[BrokerReports, ActivityMeter]:
        is_new = raw.workers != self._posted
        reports = BrokerReports(raw.front, raw.workers if is_new else (), raw.gateways)
        if is_new:
            self._posted, self._workers = raw.workers, reports.workers
        reports.workers = self._workers
        if is_new or not _is_sound(reports):
            self.info = None
        if self.meter:
            self.meter.take(reports)
        else:
            self.meter = ActivityMeter(reports)
        return reports, self.meter


def _is_sound(reports: BrokerReports) -> bool:
    return all(each.state == "running" for each in reports.front.workers)


class ActivityWatch:
    """Asks the nodes at most once a second, however many consoles are open."""

    def __init__(self, admin: LoopAdmin) -> None:
        self._admin = admin
        self._nodes: dict[int, _Node] = {}
        self._turn = asyncio.Lock()
        self._latest, self._latest_at = b"", -_STALE_SECONDS
        self._totals: ReportedTotals | None = None

    async def encoded(self) -> bytes:
        """Return `Activities` as JSON."""
        async with self._turn:
            if (age := time.monotonic() - self._latest_at) > _FRESH_SECONDS:
                nodes = (await self._admin.run(self._admin.metadata([]))).nodes
                kept = {} if age > _STALE_SECONDS else self._nodes
                self._nodes = {node_id: kept.get(node_id) or _Node() for node_id, _ in nodes}
                answers = await asyncio.gather(*(self._of(*node) for node in nodes))
                found, sound = [each for each, _ in answers], [each for _, each in answers if each]
                self._totals = ReportedTotals(sound) if len(sound) == len(nodes) else None
                self._latest, self._latest_at = (
                    msgspec.json.encode(Activities(found)),
                    time.monotonic(),
                )
            return self._latest

    async def totals(self) -> ReportedTotals | None:
        """Return None if the login may not monitor, or if a node or a worker is not running."""
        try:
            await self.encoded()
        except NotAuthorizedError:
            return None
        return self._totals

    async def _of(self, node_id: int, url: str | None) -> tuple[NodeActivity, NodeTotals | None]:
        run, ask, node = self._admin.run, self._admin.session.ask, self._nodes[node_id]
        try:
            raw = await run(ask(wire.GetReports(), wire.Reports, _NODE_SECONDS, url))
            reports, meter = node.take(raw)
            if not node.info:
                node.info = (await run(ask(wire.GetInfo(), wire.Info, _NODE_SECONDS, url))).broker
        except NotAuthorizedError:
            raise
        except TailraceError as error:
            return NodeActivity(node_id, str(error)), None
        now, tiering, clients = meter.activity(), _tiering(reports), _clients(reports)
        return (
            NodeActivity(node_id, "", node.info, now, tiering, clients, meter.warm),
            NodeTotals(reports, now) if _is_sound(reports) else None,
        )
