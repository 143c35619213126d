"""What a broker costs: memory under traffic, CPU when idle, and the time to start and to answer."""

import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

import tailrace
from loadtest.bench.harness import Row, Sample, Suite, broker_processes, cpu_seconds
from loadtest.bench.speed import broker
from tailrace._limits import KIB
from tuning import trials

_STEPS = 20
_TRAFFIC_BYTES = 10e9
_IDLE_SECONDS = 10.0


def own_megabytes(process: psutil.Process) -> float:
    """Resident memory, with the rings but without mapped files."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    kib = sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))
    return kib * KIB / 1e6


def growth(history: Sequence[Sequence[float]], parts: int) -> float:
    """The most by which any column's peak in the last of that many parts tops that in the first."""
    count = max(1, len(history) // parts)
    columns: Iterator[Sequence[float]] = zip(*history, strict=True)
    return max(max(each[-count:]) - max(each[:count]) for each in columns)


def _memory(scale: float) -> Iterator[Sample]:
    count = max(1, int(_TRAFFIC_BYTES * scale / _STEPS / KIB))
    with broker() as running, trials.scratch_topic(running.url, 4) as topic:
        processes, history = broker_processes(running.pid), []
        with tailrace.Consumer(running.url, topic) as consumer:
            for _ in range(_STEPS):
                trials.send_many(running.url, topic, count, KIB)
                trials.check_count("consume", sum(1 for _ in consumer.read_to_end()), count)
                history.append([own_megabytes(process) for process in processes])
    yield "peak", max(map(max, history))
    yield "growth", growth(history, parts=5)


def _start_and_rest(scale: float) -> Iterator[Sample]:
    with broker():
        pass  # Now the kernels are cached.
    started = time.perf_counter()
    with broker() as running, trials.scratch_topic(running.url) as topic:
        yield "ready", time.perf_counter() - started
        trials.send(running.url, topic, 1000, 100)
        command = [str(Path(sys.executable).with_name("tailrace")), "topics", "list"]
        started = time.perf_counter()
        listed = subprocess.run([*command, "--url", running.url], check=True, capture_output=True)
        yield "list", time.perf_counter() - started
        trials.check_count("topics", len(listed.stdout.split()), 1)
        processes = broker_processes(running.pid)
        before = cpu_seconds(processes)
        time.sleep(_IDLE_SECONDS * scale)
        yield "idle", (cpu_seconds(processes) - before) / (_IDLE_SECONDS * scale) * 100


SUITES = {
    "memory": Suite(
        _memory,
        [
            Row("Largest process over 10 GB in and out", "MB", "peak", at_most=250),
            Row("Most growth, from its first fifth to its last", "MB", "growth", at_most=10),
        ],
        rounds=1,
    ),
    "rest": Suite(
        _start_and_rest,
        [
            Row("Start, with kernels cached", "s", "ready", at_most=2),
            Row("`tailrace topics list`", "s", "list", at_most=0.4),
            Row("Idle broker", "% of a core", "idle", at_most=1),
        ],
        rounds=3,
    ),
}
