"""That the benchmark runs against the real peers. Nothing here judges a speed."""

import collections
import contextlib
import math
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import tailrace
from loadtest import path_counts, servers
from loadtest.bench import chart, harness, scaling, speed
from loadtest.bench.__main__ import SUITES
from tailrace.tuning import paths, trials
from tests.pages import PAGES

REDIS = ["redis-server", "redis-benchmark"]
PROGRAMS = {"bulk": [*REDIS, "nats-server"], "compaction": REDIS, "partitions": ["strace"]}
PROGRAMS |= {name: ["minio"] for name in SUITES if name.startswith("tier")}
PROGRAMS |= {"ack": REDIS, "clients": REDIS, "delivery": ["nats-server"]}
PROGRAMS |= {"replicated": ["etcd", "nats-server"], "failover": ["etcd"]}
PROGRAMS |= {"first-records": ["strace"], "first-copies": ["etcd"], "takeover": ["etcd"]}
PROGRAMS |= {"queue-single": REDIS, "celery": REDIS}
PROGRAMS |= {name: [*REDIS, "nats-server"] for name in ("queue-hundreds", "queue-latency")}
PROGRAMS |= {
    name: ["java", servers.KAFKA_JAR] for name in ("apache-kafka", "same-client", "share-groups")
}


class SpareBrokers:
    """Lends emptied brokers to the suites, since a start costs more than most smoke runs do.

    A broker with any unusual setting is not lent again, and nor is one whose borrower has failed.
    """

    USUAL = frozenset({"pin_workers", "workers", "worker_ports"})

    def __init__(self):
        self._start, self._read = tailrace.EmbeddedBroker, path_counts.read
        self._python_path = os.environ.get("PYTHONPATH")
        self._idle = collections.defaultdict(list)
        self._earlier, self._latest = {}, {}
        """By URL, the path counts before the present loan, and the last ones read during it."""

    def broker(self, **settings):
        if settings.keys() <= self.USUAL and os.environ.get("PYTHONPATH") == self._python_path:
            return self._loan(settings)
        return self._start(**settings)

    def read_counts(self, url, **keys):
        """Count from the start of the loan, so that each suite's path is checked by itself."""
        self._latest[url] = counts = self._read(url, **keys)
        return counts - self._earlier.get(url, path_counts.PathCounts())

    @contextlib.contextmanager
    def _loan(self, settings):
        idle = self._idle[frozenset(settings.items())]
        running, counts = (
            idle.pop() if idle else (self._start(**settings), path_counts.PathCounts())
        )
        self._earlier[url := running.url] = counts
        self._latest.pop(url, None)
        try:
            yield running
            running.reset()
            idle.append((running, self._latest.get(url) or self._read(url)))
        except BaseException:
            running.close()
            raise
        finally:
            del self._earlier[url]

    def close(self):
        for idle in self._idle.values():
            for running, _ in idle:
                running.close()


@pytest.fixture(scope="module")
def spare_brokers():
    with contextlib.closing(SpareBrokers()) as spares:
        yield spares


@pytest.mark.slow
@pytest.mark.parametrize("name", SUITES)
def test_each_suite_measures_what_its_rows_show(name, need, spare_brokers, monkeypatch):
    monkeypatch.setattr(tailrace, "EmbeddedBroker", spare_brokers.broker)
    monkeypatch.setattr(path_counts, "read", spare_brokers.read_counts)
    for program in PROGRAMS.get(name, ()):
        need(program)
    suite, samples = SUITES[name], collections.defaultdict(list)
    for contestant, value in suite.measure(harness.SMOKE_SCALE):
        samples[contestant].append(value)
    assert samples.keys() >= {each for row in suite.rows for each in (row.ours, row.peer) if each}
    for row in suite.rows:
        values = samples[row.ours] + samples.get(row.peer, [])
        assert all(map(math.isfinite, values)), row
        if row.ours.startswith("router, a request") and not row.ours.endswith("by router"):
            values = samples[row.peer]  # The router may sleep through direct traffic.
        # Only a count or a growth that is judged by itself may be nothing.
        assert min(values) > 0 or not (row.peer or row.at_least), (row, values)


def test_the_page_of_figures_has_each_suite_with_its_aims():
    sections = PAGES["benchmarks.md"].read_text().split("\n## ")
    aims = {}
    for section in sections:
        for names in re.findall(r"[Ss]uites? `([\w -]+)`", section):
            aims |= dict.fromkeys(names.split(), frozenset(re.findall(r"[≥≤] [\d.]+", section)))
    assert aims.keys() == SUITES.keys()
    for name, suite in SUITES.items():
        wanted = {f"≥ {row.at_least:g}" for row in suite.rows if row.at_least is not None}
        wanted |= {f"≤ {row.at_most:g}" for row in suite.rows if row.at_most is not None}
        assert wanted <= aims[name], name


def test_a_row_is_judged_by_the_ratio_of_medians():
    ours = iter([1, 9, 4])
    rows = [harness.Row("r", "u", "a", "b", at_least=least) for least in (2, 2.1)]
    suite = harness.Suite(lambda _: [("a", next(ours)), ("b", 2)], rows)
    assert [each.cells[3:] for each in harness.run(suite, 3, 1)] == [
        ["2.00", "≥ 2: met"],
        ["2.00", "≥ 2.1: MISSED"],
    ]


def test_the_cpu_time_of_a_thread_that_has_ended_still_counts():
    def spin():
        while time.thread_time() < 0.05:
            pass

    before = harness.cpu_seconds([psutil.Process()])
    with ThreadPoolExecutor(1) as thread:
        thread.submit(spin)
    assert harness.cpu_seconds([psutil.Process()]) - before >= 0.05


def test_the_chart_shows_a_shorter_time_as_a_win(tmp_path):
    rate = harness.Row("r", "M/s", "a", "b", at_least=1, charted="Rate")
    wait = harness.Row("w", "µs", "a", "b", at_most=1, charted="Wait")
    rows = rate, wait, rate._replace(charted="")
    chart.draw([harness.Result(row, 4, []) for row in rows], path := tmp_path / "chart.svg")
    assert re.findall(r"<!-- (Rate|Wait|[\d.]+\u00d7) -->", path.read_text())[-4:] == [
        "Rate",
        "Wait",
        "4\u00d7",
        "0.25\u00d7",
    ]


def test_a_run_that_moves_the_wrong_count_fails(url):
    with trials.scratch_topic(url) as topic:
        trials.send(url, topic, 10, 100)
        with pytest.raises(tailrace.TailraceError, match="should be 11"):
            trials.consume(url, topic, 11)


@pytest.mark.parametrize("path", paths.DESCRIPTIONS)
def test_traffic_passes_for_its_own_path_and_no_other(path):
    with tailrace.EmbeddedBroker(workers=1, worker_ports="0") as running:
        with trials.scratch_topic(to := trials.OnPath(running.url, path)) as topic:
            trials.ack_seconds(to, topic, 10, 100)
            trials.consume(to, topic, 10)
        counts = path_counts.read(running.url)
    assert counts.keys() == {("write", path), ("read", path)}
    path_counts.check(counts, path)
    for other in paths.DESCRIPTIONS.keys() - {path}:
        with pytest.raises(path_counts.WrongPathError, match=f"10 writes by {path}"):
            path_counts.check(counts, other)


def test_a_suite_whose_reads_take_another_path_fails():
    def measure():
        with speed.broker_on("socket") as running, trials.scratch_topic(running.url) as topic:
            trials.ack_seconds(running.url, topic, 200, 100)
            trials.consume(trials.OnPath(running.url, "router"), topic, 200)

    with pytest.raises(path_counts.WrongPathError, match="reads by router"):
        measure()


def test_a_run_without_traffic_took_no_path():
    with pytest.raises(path_counts.WrongPathError, match="no reads or writes"):
        path_counts.check(path_counts.PathCounts(), "router")


@pytest.mark.parametrize(
    ("cores", "workers", "clients", "warns"),
    [
        (2, [1, 2], [1, 2], True),
        (4, [1, 2], [3, 2], False),
        (48, [1, 2, 4, 8, 16], [3, 6, 12, 24, 32], False),
    ],
)
def test_scaling_goes_as_far_as_the_cores_allow_or_says_so(cores, workers, clients, warns):
    assert scaling.worker_counts(cores) == workers
    assert [scaling.client_processes(count, cores) for count in workers] == clients
    assert any("cannot show scaling" in row.title for row in scaling.rows(cores)) is warns
