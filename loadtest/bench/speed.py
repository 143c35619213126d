"""Rates and latencies of the main path. Records are 100 B unless a row says otherwise."""

import contextlib
import os
import statistics
import time
import timeit
from collections.abc import Callable, Iterator

import crc32c

import tailrace
from loadtest.bench import kafka_peer, nats_peer, redis_peer, zeromq_peer
from loadtest.bench.harness import Row, Sample, Suite, broker_processes, cpu_seconds, touch_memory
from tailrace._limits import GIB, KIB
from tailrace._records import crc
from tuning import trials

SIZE = 100
RELAXED = 2**62
"""As `flush_messages`: acknowledge after the write, and sync once a second."""
_BALLOON_SECONDS = 5.0
_TURN_SECONDS = 0.1
TURNS = 24


def broker(**settings: str) -> tailrace.EmbeddedBroker:
    """Set up as `tailrace serve` is."""
    return tailrace.EmbeddedBroker(pin_workers=True, **settings)


@contextlib.contextmanager
def turn_taker(url: str, scale: float, *, idempotent: bool = True) -> Iterator[Callable[[], int]]:
    """Gives a contestant for `in_turns`: it calls `send_many` for 100 ms, and awaits the acks."""
    values, sent = next(trials.value_lists(int(40_000 * min(scale, 1)), SIZE)), 0

    def turn() -> int:
        nonlocal sent
        before, ends_at = sent, time.perf_counter() + _TURN_SECONDS * scale
        while sent == before or time.perf_counter() < ends_at:
            producer.send_many(topic, values)
            sent += len(values)
        producer.flush()
        return sent - before

    with trials.scratch_topic(url) as topic:
        with tailrace.Producer(url, idempotent=idempotent) as producer:
            turn()
            yield turn
        trials.check_count("produce", trials.stored(url, topic), sent)


def _bulk(scale: float) -> Iterator[Sample]:
    ours, theirs, memory = int(5e6 * scale), int(1e6 * scale), GIB * scale
    with broker() as running:
        url = running.url
        with trials.scratch_topic(url) as topic:
            touch_memory(memory)
            yield "send_many", trials.send_many(url, topic, ours, SIZE) / 1e6
            yield "consume", trials.consume(url, topic, ours) / 1e6
        with trials.scratch_topic(url) as topic:
            time.sleep(_BALLOON_SECONDS * scale)
            yield "send_many, cold", trials.send_many(url, topic, ours, SIZE) / 1e6
    with redis_peer.started("everysec") as redis:
        touch_memory(memory)
        yield "Redis XADD, unsynced", redis.add(theirs, SIZE) / 1e6
        yield "Redis XRANGE", redis.read(theirs) / 1e6
        time.sleep(_BALLOON_SECONDS * scale)
        yield "Redis XADD, unsynced, likewise", redis.add(theirs, SIZE) / 1e6
    with redis_peer.started("always") as redis:
        touch_memory(memory)
        yield "Redis XADD, synced", redis.add(theirs, SIZE) / 1e6
    with nats_peer.started() as nats:
        touch_memory(memory)
        yield "NATS publish, unsynced", nats.publish(theirs // 2, SIZE) / 1e6
        yield "NATS read", nats.read(theirs // 2) / 1e6


def _single(scale: float) -> Iterator[Sample]:
    count = int(2e6 * scale)
    with broker() as running, trials.scratch_topic(running.url) as topic:
        touch_memory(GIB * scale)
        yield "send", trials.send(running.url, topic, count, SIZE) / 1e6
    touch_memory(GIB * scale)
    yield "confluent-kafka into its mock", kafka_peer.produce(count, SIZE) / 1e6


def _bandwidth(scale: float) -> Iterator[Sample]:
    count = int(1e6 * scale)
    with broker() as running, trials.scratch_topic(running.url, flush_messages=RELAXED) as topic:
        touch_memory(2 * GIB * scale)
        yield "1 KiB", trials.send_many(running.url, topic, count, KIB) * KIB / 1e9
    with zeromq_peer.started() as bare:
        touch_memory(2 * GIB * scale)
        yield "bare ZeroMQ", bare.stream(count * KIB) / 1e9


def _latency(scale: float) -> Iterator[Sample]:
    count = max(10, int(4000 * scale))
    with broker() as running:
        for name, flush_messages in (("synced", 1), ("relaxed", RELAXED)):
            with trials.scratch_topic(running.url, flush_messages=flush_messages) as topic:
                waits = trials.ack_seconds(running.url, topic, count, SIZE)
            yield name, statistics.median(waits) * 1e6
    with zeromq_peer.started() as bare:
        yield "bare round trip", statistics.median(bare.round_trips(count, SIZE)) * 1e6


def _checksum(scale: float) -> Iterator[Sample]:
    data, calls = os.urandom(256 * KIB), max(10, int(20_000 * scale))
    if crc.crc32c(data) != crc32c.crc32c(data):
        raise trials.MiscountError("the two CRCs differ")
    for name, function in (("kernel", crc.crc32c), ("crc32c package", crc32c.crc32c)):
        seconds = timeit.timeit("f(data)", number=calls, globals={"f": function, "data": data})
        yield name, calls * len(data) / seconds / 1e9


def _storage_modes(scale: float) -> Iterator[Sample]:
    count = int(1e6 * scale)
    for mode in ("zero-copy-wal", "file"):
        with broker(storage_mode=mode) as running, trials.scratch_topic(running.url) as topic:
            touch_memory(2 * GIB * scale)
            trials.send_many(running.url, topic, count, KIB)
            processes = broker_processes(running.pid)
            before = cpu_seconds(processes)
            yield f"{mode} rate", trials.consume(running.url, topic, count) * KIB / 1e9
            yield f"{mode} mode", (cpu_seconds(processes) - before) / (count * KIB / 1e9)


SUITES = {
    "bulk": Suite(
        _bulk,
        [
            Row("`send_many`, synced", "M/s", "send_many", "Redis XADD, unsynced", at_least=6),
            Row("the same", "M/s", "send_many", "Redis XADD, synced"),
            Row("the same", "M/s", "send_many", "NATS publish, unsynced"),
            Row(
                "the same, into untouched memory",
                "M/s",
                "send_many, cold",
                "Redis XADD, unsynced, likewise",
            ),
            Row("Consume as `Record` objects", "M/s", "consume", "Redis XRANGE", at_least=3),
            Row("the same", "M/s", "consume", "NATS read"),
        ],
    ),
    "single": Suite(
        _single,
        [Row("`send()`, synced", "M/s", "send", "confluent-kafka into its mock", at_least=1)],
    ),
    "bandwidth": Suite(
        _bandwidth,
        [Row("Produce 1 KiB, relaxed flush", "GB/s", "1 KiB", "bare ZeroMQ", at_least=0.35)],
    ),
    "latency": Suite(
        _latency,
        [
            Row("One ack, relaxed flush, p50", "µs", "relaxed", "bare round trip", at_most=1.5),
            Row("One ack, synced, p50", "µs", "synced", "bare round trip"),
        ],
    ),
    "crc": Suite(
        _checksum, [Row("CRC-32C of 256 KiB", "GB/s", "kernel", "crc32c package", at_least=1)]
    ),
    "modes": Suite(
        _storage_modes,
        [
            Row(
                "Consume 1 KiB, `zero-copy-wal`: broker CPU",
                "s/GB",
                "zero-copy-wal mode",
                "file mode",
                at_most=1,
            ),
            Row("the same: rate", "GB/s", "zero-copy-wal rate", "file rate"),
        ],
    ),
}
