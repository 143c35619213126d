import os
import subprocess
import sys

import pytest

from loadtest import pipeline
from loadtest.torture import cluster, queues, single, traffic
from tailrace import Gap, Record
from tests.support import ROOT


@pytest.mark.slow
def test_random_kills_under_traffic_break_no_promise():
    problems, counts = single.run(seed=1, seconds=20)
    assert problems == []
    assert min(counts["acks"], counts["gaps"], counts["transformed"], counts["backups"]) > 0
    assert min(counts["jobs"], counts["job runs"], counts["dead jobs"]) > 0


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_each_fault_of_a_cluster_under_traffic_breaks_no_promise(need):
    need("etcd"), need("ip"), need("minio")
    if os.geteuid():
        pytest.skip("network namespaces need root")
    command = [sys.executable, "-m", "loadtest.torture", "--runs=1", "--seconds=1"]
    done = subprocess.run([*command, "--nodes=3"], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr[-5000:]
    assert all(fault in done.stdout for fault in cluster.FAULTS)


def record(offset, value=b"v", topic="kept"):
    return Record(topic, 0, offset, 0, b"k", value)


@pytest.mark.parametrize(
    ("topic", "events", "says"),
    [
        ("kept", [record(0)], "missing"),
        ("kept", [record(0), record(1, b"other")], "not the record"),
        ("kept", [record(1), record(0)], "was due"),
        ("kept", [record(0), Gap("kept", 0, 1, 1, "trimmed")], "are trimmed"),
        ("kept", [record(0), record(1), record(2)], "is a copy"),
        ("compacted", [], "wrong value"),
        ("compacted", [Gap("compacted", 0, 0, 1, "trimmed")], "are trimmed"),
    ],
)
def test_the_checker_notices(topic, events, says):
    acked, reading = {(topic, 0, n): (b"k", b"v") for n in range(2)}, traffic.Reading(events)
    assert says in " ".join(traffic.check(acked, [reading], reading))


@pytest.mark.parametrize(
    ("output", "says"),
    [
        ([b"a"], "lacks 1"),
        ([b"a", b"b", b"b"], "1 too many"),
        ([b"b", b"a"], "out of order"),
        ([b"a", pipeline.ABORTED, b"b"], "aborted"),
    ],
)
def test_the_pipelines_checker_notices(output, says):
    (problem,) = pipeline.check([record(0, b"a"), record(1, b"b")], [record(0, v) for v in output])
    assert says in problem


def run(offset, at, verdict="ack", *, due_at=0, value=b"v"):
    """A run that is asked for at that time, takes 2 s, and is confirmed 1 s later."""
    return queues.JobRun((0, offset), value, 1, due_at, at, at, verdict, at + 2, at + 3)


def check_jobs(runs, **others):
    sent = {(0, n): queues.SentJob(b"k", b"v") for n in range(2)}
    return queues.check(sent, queues.QueueJournal("jobs", "g", True, runs, **others))


@pytest.mark.parametrize(
    ("runs", "others", "says"),
    [
        ([run(0, 0), run(1, 5, "retry")], {}, "not acked, dead or in a gap"),
        ([run(0, 0), run(1, 5), run(1, 9)], {}, "after its ack"),
        ([run(0, 0), run(1, 5, due_at=6)], {}, "ran early"),
        ([run(0, 0), run(1, 5, value=b"other")], {}, "not the job that was sent"),
        ([run(0, 0), run(1, 1)], {}, "beside or before"),
        ([run(0, 0, "retry"), run(1, 5), run(0, 10)], {}, "beside or before"),
        ([run(0, 0), run(1, 5), run(2, 10)], {}, "never acknowledged"),
        ([run(0, 0), run(1, 5, "retry")], {"dead": {(0, 1): ""}}, "without a cause"),
        ([run(0, 0)], {"gaps": [Gap("jobs", 0, 1, 1, "trimmed")]}, "are trimmed"),
    ],
)
def test_the_queues_checker_notices(runs, others, says):
    (problem,) = check_jobs(runs, **others)
    assert says in problem


def test_the_queues_checker_allows_a_run_that_outlasts_its_lease():
    stale = run(0, 0)
    stale.ended_at = stale.confirmed_at = 20
    assert check_jobs([stale, run(0, 3), run(1, 7)]) == []
