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


class _NodeWatch:
    """What is kept of a node between readings.

    A worker of many partitions reports seldom. Until any worker does, or stops, nothing that costs
    time for each partition is done again: decoding reports, adding up lags, and sizing logs.
    """

    def __init__(self) -> None:
        self._meter: ActivityMeter | None = None
        self._info: BrokerInfo | None = None
        self._posted: list[bytes] = []
        self._workers: list[WorkerReport] = []

    async def read(
        self, admin: LoopAdmin, node_id: int, url: str | None
    ) -> tuple[NodeActivity, NodeTotals | None]:
        """Nothing is kept of a reading that fails, so the next one's rates cover its time too."""
        run, ask, asked_at = admin.run, admin.session.ask, time.monotonic()
        raw = await run(ask(wire.GetReports(), wire.Reports, _NODE_SECONDS, url))
        is_new = raw.workers != self._posted
        reports = BrokerReports(raw.front, raw.workers if is_new else (), raw.gateways)
        if not is_new:
            reports.workers = self._workers
        is_sound = all(each.state == "running" for each in reports.front.workers)
        if is_new or not (is_sound and self._info and self._info.log_bytes is not None):
            self._info = (await run(ask(wire.GetInfo(), wire.Info, _NODE_SECONDS, url))).broker
        self._posted, self._workers = raw.workers, reports.workers
        if self._meter:
            self._meter.take(reports)
        else:
            self._meter = ActivityMeter(reports)
        now, tiering, clients = self._meter.activity(), _tiering(reports), _clients(reports)
        return (
            NodeActivity(node_id, "", self._info, now, tiering, clients, self._meter.warm),
            NodeTotals(reports, now, raw.at - asked_at) if is_sound else None,
        )


class ActivityWatch:
    """Asks the nodes at most once a second, however many consoles are open."""

    def __init__(self, admin: LoopAdmin) -> None:
        self._admin = admin
        self._nodes: dict[int, _NodeWatch] = {}
        self._turn = asyncio.Lock()
        self._latest, self._latest_at = b"", -_STALE_SECONDS
        self._totals: ReportedTotals | None = None

    async def encoded(self) -> bytes:
        """Return `Activities` as JSON."""
        async with self._turn:
            if (age := time.monotonic() - self._latest_at) > _FRESH_SECONDS:
                nodes = (await self._admin.run(self._admin.metadata([]))).nodes
                kept = {} if age > _STALE_SECONDS else self._nodes
                self._nodes = {node_id: kept.get(node_id) or _NodeWatch() for node_id, _ in nodes}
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
        try:
            return await self._nodes[node_id].read(self._admin, node_id, url)
        except NotAuthorizedError:
            raise
        except TailraceError as error:
            return NodeActivity(node_id, str(error)), None
