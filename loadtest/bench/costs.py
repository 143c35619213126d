"""What a record's size and the storage mode change, and what a request and a byte cost in CPU."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator

import tailrace
from loadtest.bench import latency
from loadtest.bench.harness import (
    Row,
    Sample,
    Suite,
    broker_processes,
    cpu_seconds,
    percentiles,
    touch_memory,
)
from loadtest.bench.speed import broker
from tailrace._limits import GIB, KIB
from tuning import trials

_SIZES = {"100 B": 100, "1 KiB": KIB, "10 KiB": 10 * KIB}
_MODES = ("zero-copy-wal", "file")
_CLIENTS = 50


def _read_seconds(url: str, topic: str, stored: int, count: int) -> list[float]:
    """From a seek to a random offset, to having its record."""
    waits, dice = [], random.Random(1)
    with tailrace.Consumer(url, topic, fetch_bytes=1) as consumer:
        for _ in range(count):
            offset, started = dice.randrange(stored), time.perf_counter()
            consumer.seek(topic, 0, offset)
            (record,) = consumer.poll(10, max_records=1)
            waits.append(time.perf_counter() - started)
            trials.check_count("the offset that was read", record.offset, offset)
    return waits


def _sizes(scale: float) -> Iterator[Sample]:
    singles = max(10, int(500 * scale))
    for mode in _MODES:
        with broker(storage_mode=mode) as running:
            url = running.url
            for label, size in _SIZES.items():
                count, name = int(4e8 * scale / size), f"{mode}: {label}"
                with trials.scratch_topic(url) as topic:
                    yield from percentiles(
                        f"{name} write", trials.ack_seconds(url, topic, singles, size)
                    )
                    yield from percentiles(
                        f"{name} read", _read_seconds(url, topic, singles, singles)
                    )
                with trials.scratch_topic(url) as topic:
                    touch_memory(GIB * scale)
                    yield f"{name} in", trials.send_many(url, topic, count, size) * size / 1e6
                    before = cpu_seconds(processes := broker_processes(running.pid))
                    yield f"{name} out", trials.consume(url, topic, count) * size / 1e6
                    yield f"{name} CPU", (cpu_seconds(processes) - before) / (count * size / 1e9)


def _cpu(scale: float) -> Iterator[Sample]:
    def costs(name: str, units: float, work: Callable[[], object]) -> Iterator[Sample]:
        touch_memory(2 * GIB * scale)
        before = {part: cpu_seconds(processes) for part, processes in parts.items()}
        work()
        return iter(
            [
                (f"{part}, {name}", (cpu_seconds(parts[part]) - seconds) / units)
                for part, seconds in before.items()
            ]
        )

    count, each = int(1e6 * scale), max(1, int(200 * scale))
    with broker() as running, trials.scratch_topic(running.url) as topic:
        url, gigabytes = running.url, count * KIB / 1e9
        parts = {
            part: [p for p in broker_processes(running.pid) if module in p.cmdline()]
            for part, module in (("router", "broker.router"), ("worker", "workers"))
        }
        yield from costs("in", gigabytes, lambda: trials.send_many(url, topic, count, KIB))
        yield from costs("out", gigabytes, lambda: trials.consume(url, topic, count))
        crowd = latency.crowd_rate(lambda: latency.our_client(url, topic), each, _CLIENTS)
        requests = _CLIENTS * (each + 1)
        yield from costs("a request", requests / 1e6, lambda: asyncio.run(crowd))
        trials.check_count("produce", trials.stored(url, topic), count + requests)


def _by_mode(label: str, title: str, unit: str, name: str, at_most: float | None = None) -> Row:
    ours, peer = (f"{mode}: {label} {name}" for mode in _MODES)
    return Row(f"{label}: {title}", unit, ours, peer, at_most=at_most)


SUITES = {
    "sizes": Suite(
        _sizes,
        [
            row
            for label in _SIZES
            for row in (
                _by_mode(label, "`send_many`, synced", "MB/s", "in"),
                _by_mode(label, "consume", "MB/s", "out"),
                _by_mode(label, "consume, broker CPU", "s/GB", "CPU", at_most=1),
                *(
                    _by_mode(label, f"one {each}", "µs", each)
                    for each in ("write, p50", "write, p99", "read, p50", "read, p99")
                ),
            )
        ],
    ),
    "cpu": Suite(
        _cpu,
        [
            Row(f"A worker's CPU, {title}", unit, f"worker, {name}", f"router, {name}")
            for title, unit, name in (
                ("for a request of one record", "µs", "a request"),
                ("producing 1 KiB", "s/GB", "in"),
                ("consuming 1 KiB", "s/GB", "out"),
            )
        ],
    ),
}
