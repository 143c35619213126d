"""Turns the reports on the board into metrics. docs/monitoring.md lists them."""

import contextlib
import itertools
import operator
import shutil
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence

import psutil
from prometheus_client import Metric, core
from prometheus_client.registry import Collector

from tailrace._protocol.values import GapReason, ProcessState
from tailrace._version import __version__
from tailrace.broker.child import Child
from tailrace.broker.health import Health
from tailrace.broker.metrics.lag import LagMeter
from tailrace.broker.metrics.paths import Report, unanswered
from tailrace.broker.metrics.queues import queue_totals
from tailrace.broker.metrics.totals import PathTotals, TotalsMeter
from tailrace.workers.api.board import Board
from tailrace.workers.api.reports import BUCKET_SECONDS, BrokerReports, ClientPath, Histogram
from tailrace.workers.api.settings import BrokerSettings
from tailrace.workers.api.topics import is_queue_log, placed_as

Rows = Iterable[Sequence[typing.Any]]
"""Each row has the values of the labels, and then the value of the metric."""

_PREFIX = "tailrace_"


def _family(name: str, text: str, labels: Sequence[str], rows: Rows) -> Metric:
    kind = core.CounterMetricFamily if name.endswith("_total") else core.GaugeMetricFamily
    family = kind(_PREFIX + name, text, labels=labels)
    for *values, number in rows:
        family.add_metric(list(map(str, values)), number)
    return family


def _single(name: str, text: str, number: float) -> Metric:
    return _family(name, text, (), [[number]])


def _by_worker(name: str, text: str, numbers: Iterable[float]) -> Metric:
    return _family(name, text, ["worker"], enumerate(numbers))


def _attributes(
    labels: Sequence[str], rows: Sequence[Sequence[object]], *metrics: tuple[str, str, str]
) -> Iterator[Metric]:
    """Each row ends with a report. Each metric is a name, a help text and a report's attribute."""
    for name, text, attribute in metrics:
        get = operator.attrgetter(attribute)
        yield _family(name, text, labels, ((*key, get(report)) for *key, report in rows))


def _histograms(
    name: str, text: str, label: str, rows: Iterable[tuple[object, Histogram]]
) -> Metric:
    family = core.HistogramMetricFamily(_PREFIX + name, text, labels=[label])
    bounds = [*map(str, BUCKET_SECONDS), "+Inf"]
    for value, each in rows:
        buckets = list(zip(bounds, itertools.accumulate(each.counts), strict=True))
        family.add_metric([str(value)], buckets, each.seconds)
    return family


class BrokerCollector(Collector):
    def __init__(self, settings: BrokerSettings, board: Board, health: Health) -> None:
        self._settings = settings
        self._board = board
        self._health = health
        self._lag = LagMeter()
        self._totals = TotalsMeter()

    def collect(self) -> Iterator[Metric]:
        children = self._health.children
        workers = [self._board.read(child.slot) for child in children if child.is_worker]
        router, *gateways = (self._board.read(child.slot) for child in children if child.is_front)
        reports = BrokerReports(router, workers, gateways)
        paths = self._totals.measure(reports)
        yield from self._broker()
        in_order: list[Report] = [*reports.workers, reports.front, *reports.gateways]
        web = (self._board.read(child.slot) for child in children[len(in_order) :])
        in_order += BrokerReports(b"", (), web).gateways
        yield from _processes(children, [each.cpu_seconds for each in in_order])
        yield from _kafka(paths["kafka"]) if self._settings.kafka_listen else ()
        yield from _requests(paths)
        yield from _paths(paths)
        yield from _workers(reports)
        yield from _topics(reports)
        yield from _coordination(reports, self._lag.measure(reports))
        yield from _queues(reports)
        yield from _tier(reports)
        yield from _cluster(reports)

    def _broker(self) -> Iterator[Metric]:
        health = self._health
        yield _family("build_info", "Always 1.", ["version"], [(__version__, 1)])
        yield _single("ready", "1 while every partition is served.", not health.why_not_ready())
        yield _single("allow_list_stale", "1 after a failed reload.", health.allow_list_refused)
        with contextlib.suppress(OSError):
            disk = shutil.disk_usage(self._settings.data_directory)
            yield _single("disk_free_bytes", "On the data's file system.", disk.free)
            yield _single("disk_size_bytes", "Of the data's file system.", disk.total)


def _processes(children: list[Child], cpu_seconds: list[float]) -> Iterator[Metric]:
    label, states = ["process"], [(child.role, child.state) for child in children]
    rows = [(role, s, s == state) for role, state in states for s in typing.get_args(ProcessState)]
    yield _family("process_state", "1 for the state that it is in.", ["process", "state"], rows)
    restarts = [(child.role, child.restarts) for child in children]
    yield _family("restarts_total", "Deaths of the process.", label, restarts)
    cpu = zip((child.role for child in children), cpu_seconds, strict=True)
    yield _family("cpu_seconds_total", "Of all its threads.", label, cpu)
    memory, descriptors = [], []
    for child in children:
        with contextlib.suppress(psutil.Error):
            if pid := child.describe().pid:
                used = (process := psutil.Process(pid)).memory_info()
                memory.append((child.role, used.rss - used.shared))
                descriptors.append((child.role, process.num_fds()))
    yield _family("memory_bytes", "Resident, mapped files aside.", label, memory)
    yield _family("open_descriptors", "Each client's connection takes one.", label, descriptors)


def _workers(reports: BrokerReports) -> Iterator[Metric]:
    numbers = range(len(reports.workers))
    syncs = enumerate(worker.syncs for worker in reports.workers)
    yield _histograms("sync_seconds", "A round's wait for the disk.", "worker", syncs)
    ring_bytes = (sum(link.ring_bytes for link in reports.links_to(n)) for n in numbers)
    yield _by_worker("ring_bytes", "Not yet taken by the worker.", ring_bytes)
    waiting = (unanswered(reports, n) for n in numbers)
    yield _by_worker("unanswered_requests", "Long polls aside.", waiting)


def _requests(paths: Mapping[ClientPath, PathTotals]) -> Iterator[Metric]:
    """These are for Tailrace's own protocol, whether it goes through the router or not."""
    own = PathTotals()
    for path, totals in paths.items():
        if path != "kafka":
            own.add(totals)
    yield _family("requests_total", "From clients.", ["type"], own.requests.items())
    yield _family("errors_total", "In replies and their parts.", ["code"], own.errors.items())
    refused = own.refused_connections
    yield _single("refused_connections_total", "No listed key, no ticket, or too many.", refused)
    text = "From a produce's arrival to its answer."
    yield _histograms("ack_seconds", text, "worker", own.acks.items())


def _kafka(gateways: PathTotals) -> Iterator[Metric]:
    calls, errors = gateways.requests.items(), gateways.errors.items()
    yield _family("kafka_requests_total", "From Kafka's clients.", ["type"], calls)
    yield _family("kafka_errors_total", "Before their translation.", ["code"], errors)
    yield _single("kafka_connections", "Open at the gateways.", gateways.connections)
    refused = gateways.refused_connections
    yield _single("kafka_refused_connections_total", "No login, or too many.", refused)
    text = "As ack_seconds, for the gateways."
    yield _histograms("kafka_ack_seconds", text, "worker", gateways.acks.items())


def _paths(paths: Mapping[ClientPath, PathTotals]) -> Iterator[Metric]:
    requests = ((path, *row) for path, each in paths.items() for row in each.requests.items())
    yield _family("path_requests_total", "From clients.", ["path", "type"], requests)
    errors = ((path, *row) for path, each in paths.items() for row in each.errors.items())
    yield _family("path_errors_total", "In replies and their parts.", ["path", "code"], errors)
    yield from _attributes(
        ["path"],
        list(paths.items()),
        ("path_connections", "Open now.", "connections"),
        ("path_refused_connections_total", "Not admitted, or too many.", "refused_connections"),
    )
    acks = {path: Histogram() for path in paths}
    for path, totals in paths.items():
        for at_worker in totals.acks.values():
            acks[path].add(at_worker)
    yield _histograms("path_ack_seconds", "As ack_seconds, at all workers.", "path", acks.items())


def _topics(reports: BrokerReports) -> Iterator[Metric]:
    shares = [(name, n, t) for n, w in enumerate(reports.workers) for name, t in w.topics.items()]
    labels = ["topic", "worker"]
    yield from _attributes(
        labels,
        [(placed_as(name), n, share) for name, n, share in shares if is_queue_log(name)],
        ("queue_log_bytes", "The state of the topic's queues, on disk.", "size_bytes"),
        ("queue_log_problems", "As partition_problems, for that state.", "problems"),
    )
    shares = [each for each in shares if not is_queue_log(each[0])]
    yield from _attributes(
        labels,
        shares,
        ("records_in_total", "Stored. A repeat is not counted.", "traffic.records_in"),
        ("bytes_in_total", "Of accepted payloads, as sent.", "traffic.bytes_in"),
        ("bytes_out_total", "Of fetched payloads.", "traffic.bytes_out"),
        ("log_bytes", "Kept on disk, or in memory if ephemeral.", "size_bytes"),
        ("partition_problems", "Lost ranges, and failures to write or clean.", "problems"),
    )
    gaps = (
        (topic, n, reason, share.traffic.gaps.get(reason, 0))
        for topic, n, share in shares
        for reason in typing.get_args(GapReason)
    )
    yield _family("gaps_total", "That readers were told of.", [*labels, "reason"], gaps)
    yield from _attributes(
        labels,
        [(topic, n, share) for topic, n, share in shares if share.tiered_bytes is not None],
        ("tier_bytes", "In the bucket.", "tiered_bytes"),
        ("tier_backlog_bytes", "That the bucket lacks.", "backlog_bytes"),
    )


def _coordination(reports: BrokerReports, lags: dict[tuple[str, str], int]) -> Iterator[Metric]:
    workers = reports.workers
    lag = ((*key, count) for key, count in lags.items())
    text = "Offsets past the committed ones. Negative if a committed one is past the end."
    yield _family("group_lag", text, ["group", "topic"], lag)
    members = ((name, group.members) for name, group in reports.groups().items())
    yield _family("group_members", "Live consumers.", ["group"], members)
    omitted = sum(worker.omitted_groups for worker in workers)
    yield _single("groups_omitted", "Left out of these metrics, past the limit.", omitted)
    yield _single("open_transactions", "Not ended yet.", sum(w.open_transactions for w in workers))
    oldest = max(worker.oldest_transaction_seconds for worker in workers)
    yield _single("oldest_transaction_seconds", "It holds up committed reads.", oldest)


def _queues(reports: BrokerReports) -> Iterator[Metric]:
    labels, totals = ["topic", "group"], [(q.topic, q.group, q) for q in queue_totals(reports)]
    yield from _attributes(
        labels,
        totals,
        ("queue_ready_jobs", "That wait for a worker, or for a job of their key.", "ready"),
        ("queue_delayed_jobs", "That wait for their time, or for a retry.", "delayed"),
        ("queue_in_flight_jobs", "That workers have.", "in_flight"),
        ("queue_dead_letters", "That are neither redriven nor deleted.", "dead"),
        ("queue_problems", "Partitions whose jobs cannot be read, settled or buried.", "problems"),
    )
    ages = ((*name, queue.oldest_ready_ms / 1000) for *name, queue in totals)
    yield _family("queue_oldest_ready_seconds", "The wait of the oldest ready job.", labels, ages)
    # A sum would fall when one worker restarts, and Prometheus would count the rest again.
    yield from _attributes(
        [*labels, "worker"],
        [(q.topic, q.group, n, q) for n, w in enumerate(reports.workers) for q in w.queues],
        ("queue_acked_total", "Jobs that are done.", "acked"),
        ("queue_retried_total", "Jobs that have failed, or lost their worker.", "retried"),
        ("queue_buried_total", "Dead letters written.", "buried"),
    )


def _tier(reports: BrokerReports) -> Iterator[Metric]:
    tiers = [(n, worker.tier) for n, worker in enumerate(reports.workers) if worker.tier]
    yield _family(
        "tier_failing", "1 after a failed turn.", ["worker"], ((n, bool(t.error)) for n, t in tiers)
    )
    yield from _attributes(
        ["worker"],
        tiers,
        ("tier_backlog_seconds", "The age of the oldest change that waits.", "backlog_seconds"),
        ("tier_objects", "That its manifest names.", "objects"),
        ("tier_object_bytes", "Their size, dead parts included.", "object_bytes"),
        ("tier_puts_total", "Of objects and manifests.", "puts"),
        ("tier_gets_total", "Of ranges and manifests.", "gets"),
    )


def _cluster(reports: BrokerReports) -> Iterator[Metric]:
    yield from _attributes(
        ["worker"],
        [(n, worker.cluster) for n, worker in enumerate(reports.workers) if worker.cluster],
        ("cluster_nodes", "That etcd lists.", "nodes"),
        ("cluster_answering_nodes", "That answer its probes.", "answering_nodes"),
        ("cluster_etcd_answers", "0 while it is down or full.", "etcd_answers"),
        ("cluster_slow_nodes", "Whose disks are slow.", "slow_nodes"),
        ("cluster_fenced", "1 if etcd has lost the map, or gone back in time.", "fenced"),
        ("cluster_logs", "Whose sequencer it is.", "logs"),
        ("cluster_under_replicated_logs", "With a segment short of copies.", "under_replicated"),
        ("cluster_waiting_logs", "That cannot be written or read for now.", "waiting"),
        ("cluster_lost_ranges", "That no operator has acknowledged.", "unacknowledged_losses"),
        ("cluster_repaired_bytes_total", "Copied to other nodes.", "repaired_bytes"),
    )
