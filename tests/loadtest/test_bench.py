"""That the benchmark runs against the real peers. Nothing here looks at a figure."""

import re

import pytest

import tailrace
from loadtest.bench import chart, harness
from loadtest.bench.__main__ import SUITES
from tuning import trials

REDIS = ["redis-server", "redis-benchmark"]
PROGRAMS = {"bulk": [*REDIS, "nats-server"], "compaction": REDIS, "partitions": ["strace"]}
PROGRAMS |= {name: ["minio"] for name in SUITES if name.startswith("tier")}
PROGRAMS |= {"ack": REDIS, "clients": REDIS, "delivery": ["nats-server"]}
PROGRAMS |= {"replicated": ["etcd", "nats-server"], "failover": ["etcd"]}


@pytest.mark.parametrize("name", SUITES)
def test_each_suite_fills_its_rows(name, need):
    for program in PROGRAMS.get(name, ()):
        need(program)
    results = list(harness.run(SUITES[name], rounds=1, scale=0.005))
    assert [each.cells[0] for each in results] == [row.title for row in SUITES[name].rows]


def test_a_row_is_judged_by_the_ratio_of_medians():
    ours = iter([1, 9, 4])
    rows = [harness.Row("r", "u", "a", "b", at_least=least) for least in (2, 2.1)]
    suite = harness.Suite(lambda _: [("a", next(ours)), ("b", 2)], rows)
    assert [each.cells[3:] for each in harness.run(suite, 3, 1)] == [
        ["2.00", "≥ 2: met"],
        ["2.00", "≥ 2.1: MISSED"],
    ]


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
