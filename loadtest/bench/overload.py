"""A thousand clients, and then twice the load that the broker took from them."""

import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import tailrace
from loadtest import crowd
from loadtest.bench.footprint import growth, own_megabytes
from loadtest.bench.harness import Row, Sample, Suite, broker_processes
from loadtest.bench.speed import broker
from tuning import trials

CLIENTS = 1000
_PHASE_SECONDS = 90.0
"""ZeroMQ's queues take their memory a message at a time, so it rises through the first third."""
_LIGHT_PAUSE_SECONDS = 0.02


class Watch(NamedTuple):
    """What a light client, in a process of its own, saw meanwhile."""

    waits: list[float]
    megabytes: list[list[float]]


def _watch(url: str, pid: int, seconds: float) -> Watch:
    watch, processes = Watch([], []), broker_processes(pid)
    deadline = time.monotonic() + seconds
    with trials.scratch_topic(url) as topic, tailrace.Producer(url) as producer:
        while time.monotonic() < deadline or len(watch.waits) < 2:
            started = time.perf_counter()
            producer.send(topic, b"light").result()
            watch.waits.append(time.perf_counter() - started)
            watch.megabytes.append([own_megabytes(process) for process in processes])
            time.sleep(_LIGHT_PAUSE_SECONDS)
        trials.check_count("the light client", trials.stored(url, topic), len(watch.waits))
    return watch


def _overload(scale: float) -> Iterator[Sample]:
    seconds = _PHASE_SECONDS * scale
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        broker() as running,
        trials.scratch_topic(running.url) as topic,
        crowd.gathered(running.url, topic, CLIENTS) as clients,
    ):
        pool.submit(_watch, running.url, running.pid, 0).result()  # Its start is not measured.

        def phase(name: str, load: Callable[[], float]) -> dict[str, float]:
            watching = pool.submit(_watch, running.url, running.pid, seconds)
            rate, watch = load(), watching.result()
            return {
                f"{name} rate": rate,
                f"{name} p99": statistics.quantiles(watch.waits, n=100, method="inclusive")[98]
                * 1e3,
                f"{name} peak": max(map(max, watch.megabytes)),
                f"{name} growth": growth(watch.megabytes[len(watch.megabytes) // 3 :], parts=2),
            }

        calm = phase("crowd", lambda: clients.take_turns(seconds))
        flooded = phase("flood", lambda: clients.flood(seconds, 2 * calm["crowd rate"]))
        clients.audit()
    yield from (calm | flooded).items()


def _rows(name: str, title: str) -> list[Row]:
    return [
        Row(title, "acks/s", f"{name} rate"),
        Row("the same: a light client's ack, p99", "ms", f"{name} p99"),
        Row("the same: largest process", "MB", f"{name} peak", at_most=250),
        Row("the same: most growth, second third to last", "MB", f"{name} growth", at_most=10),
    ]


SUITES = {
    "overload": Suite(
        _overload,
        [
            *_rows("crowd", "1,000 clients, each waiting for its ack of 4 KiB"),
            *_rows("flood", "Those clients offer twice that rate"),
        ],
        rounds=1,
    )
}
