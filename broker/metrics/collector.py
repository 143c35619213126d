"""Turns the reports on the board into metrics. docs/monitoring.md lists them."""

import contextlib
import itertools
import operator
import shutil
import typing
from collections.abc import Iterable, Iterator, Sequence

import psutil
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from broker.health import Health
from tailrace import __version__
from tailrace._values import GapReason, ProcessState
from workers.api.board import GATEWAY_SLOT, ROUTER_SLOT, Board, slot_of
from workers.api.reports import BUCKET_SECONDS, FrontReport, Histogram, Reports
from workers.api.settings import BrokerSettings

Rows = Iterable[Sequence[typing.Any]]
"""Each has the values of the labels, and then the metric's."""

_PREFIX = "tailrace_"


def _family(name: str, text: str, labels: Sequence[str], rows: Rows) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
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
    """Each row ends with a report. Each metric is a name, a text and an attribute of those."""
    for name, text, attribute in metrics:
        get = operator.attrgetter(attribute)
        yield _family(name, text, labels, ((*key, get(report)) for *key, report in rows))


def _histograms(name: str, text: str, by_worker: Iterable[Histogram]) -> Metric:
    family = HistogramMetricFamily(_PREFIX + name, text, labels=["worker"])
    bounds = [*map(str, BUCKET_SECONDS), "+Inf"]
    for worker, each in enumerate(by_worker):
        buckets = list(zip(bounds, itertools.accumulate(each.counts), strict=True))
        family.add_metric([str(worker)], buckets, each.seconds)
    return family


class BrokerCollector(Collector):
    def __init__(self, settings: BrokerSettings, board: Board, health: Health) -> None:
        self._settings = settings
        self._board = board
        self._health = health

    def collect(self) -> Iterator[Metric]:
        slots = map(slot_of, range(self._settings.workers))
        reports = Reports(self._board.read(ROUTER_SLOT), map(self._board.read, slots))
        yield from self._broker()
        gateway = Reports(self._board.read(GATEWAY_SLOT), ()).front
        yield from self._processes(reports, gateway)
        yield from _kafka(gateway) if self._settings.kafka_listen else ()
        yield from _requests(reports)
        yield from _topics(reports)
        yield from _coordination(reports)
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

    def _processes(self, reports: Reports, gateway: FrontReport) -> Iterator[Metric]:
        children, label = self._health.children, ["process"]
        states = [(child.role, child.state) for child in children]
        yield _family(
            "process_state",
            "1 for the state that it is in.",
            ["process", "state"],
            [
                (role, s, s == state)
                for role, state in states
                for s in typing.get_args(ProcessState)
            ],
        )
        restarts = [(child.role, child.restarts) for child in children]
        yield _family("restarts_total", "Deaths of the process.", label, restarts)
        seconds = [*(each.cpu_seconds for each in reports.workers), reports.front.cpu_seconds]
        cpu = zip((child.role for child in children), [*seconds, gateway.cpu_seconds], strict=False)
        yield _family("cpu_seconds_total", "Of all its threads.", label, cpu)
        memory, descriptors = [], []
        for child in children:
            with contextlib.suppress(psutil.Error):
                if pid := child.describe().pid:
                    used = (process := psutil.Process(pid)).memory_info()
                    memory.append((child.role, used.rss - used.shared))
                    descriptors.append((child.role, process.num_fds()))
        yield _family("memory_bytes", "Resident, mapped files aside.", label, memory)
        yield _family("open_descriptors", "The router has one for each client.", label, descriptors)


def _requests(reports: Reports) -> Iterator[Metric]:
    front, links = reports.front, reports.front.links
    yield _family("requests_total", "From clients.", ["type"], front.requests.items())
    yield _family("errors_total", "In replies and their parts.", ["code"], front.errors.items())
    yield _single("refused_connections_total", "With an unlisted key.", front.refused_connections)
    acks, syncs = (link.acks for link in links), (worker.syncs for worker in reports.workers)
    yield _histograms("ack_seconds", "From a produce's entry into the ring to its answer.", acks)
    yield _histograms("sync_seconds", "A round's wait for the disk.", syncs)
    yield _by_worker("ring_bytes", "Not yet taken by the worker.", (x.ring_bytes for x in links))
    yield _by_worker("unanswered_requests", "Long polls aside.", (x.unanswered for x in links))


def _kafka(gateway: FrontReport) -> Iterator[Metric]:
    calls, errors = gateway.requests.items(), gateway.errors.items()
    yield _family("kafka_requests_total", "From Kafka's clients.", ["type"], calls)
    yield _family("kafka_errors_total", "Before their translation.", ["code"], errors)
    yield _single("kafka_connections", "Open at the gateway.", gateway.connections)
    refused = gateway.refused_connections
    yield _single("kafka_refused_connections_total", "No login, or too many.", refused)
    acks = (link.acks for link in gateway.links)
    yield _histograms("kafka_ack_seconds", "As ack_seconds, for the gateway.", acks)


def _topics(reports: Reports) -> Iterator[Metric]:
    shares = [(name, n, t) for n, w in enumerate(reports.workers) for name, t in w.topics.items()]
    labels = ["topic", "worker"]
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


def _coordination(reports: Reports) -> Iterator[Metric]:
    workers = reports.workers
    lag = ((*key, count) for key, count in reports.lag().items())
    yield _family("group_lag", "Offsets past the committed ones.", ["group", "topic"], lag)
    members = ((name, group.members) for name, group in reports.groups().items())
    yield _family("group_members", "Live consumers.", ["group"], members)
    omitted = sum(worker.omitted_groups for worker in workers)
    yield _single("groups_omitted", "Left out of these metrics, past the limit.", omitted)
    yield _single("open_transactions", "Not ended yet.", sum(w.open_transactions for w in workers))
    oldest = max(worker.oldest_transaction_seconds for worker in workers)
    yield _single("oldest_transaction_seconds", "It holds up committed reads.", oldest)


def _tier(reports: Reports) -> Iterator[Metric]:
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


def _cluster(reports: Reports) -> Iterator[Metric]:
    yield from _attributes(
        ["worker"],
        [(n, worker.cluster) for n, worker in enumerate(reports.workers) if worker.cluster],
        ("cluster_nodes", "That etcd lists.", "nodes"),
        ("cluster_answering_nodes", "That answer its probes.", "answering_nodes"),
        ("cluster_etcd_answers", "0 after a failed request.", "etcd_answers"),
        ("cluster_logs", "Whose sequencer it is.", "logs"),
        ("cluster_under_replicated_logs", "With a segment short of copies.", "under_replicated"),
        ("cluster_waiting_logs", "That cannot be written or read for now.", "waiting"),
        ("cluster_repaired_bytes_total", "Copied to other nodes.", "repaired_bytes"),
    )
