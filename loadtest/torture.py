"""`make torture`: traffic, while processes are killed and paused. A checker accounts for every ack.

The seed fixes the faults and the records, though not how they interleave.
"""

import asyncio
import contextlib
import os
import random
import signal
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import click

import tailrace
from loadtest import pipeline
from loadtest.servers import free_port
from tailrace import Gap, Record
from tailrace._values import SettingValue
from workers.api.data_directory import DataDirectory
from workers.tier.bucket import Bucket
from workers.tier.restore import restore

Place = tuple[str, int, int]
"""Topic, partition and offset."""

_TIERED: dict[str, SettingValue] = {"tiered": True, "local_retention_bytes": 60_000}
TOPICS: dict[str, dict[str, SettingValue]] = {
    "kept": {"segment_bytes": 200_000},
    pipeline.SOURCE: {"segment_bytes": 200_000},
    "relaxed": {"segment_bytes": 200_000, "flush_messages": 1000},
    "expiring": {"segment_bytes": 5000, "retention_ms": 300},
    "compacted": {
        "segment_bytes": 20_000,
        "cleanup_policy": "compact",
        "delete_retention_ms": 500,
        "min_cleanable_dirty_ratio": 0.1,
    },
    "tiered": {"segment_bytes": 50_000, **_TIERED},
    "ephemeral": {"cleanup_policy": "ephemeral", "ephemeral_buffer_bytes": 100_000},
}
TOPICS["tiered-compacted"] = TOPICS["compacted"] | _TIERED | {"local_retention_bytes": 0}
_COMPACTED = "compacted", "tiered-compacted"
_RESTORED = "tiered", "tiered-compacted", pipeline.TARGET
_ALLOWED_GAPS = {"expiring": "trimmed", "ephemeral": "evicted"}
_PARTITIONS = 4
_KEYS = 300
_PATIENCE_SECONDS = 60
_FAULTS = (
    "kill worker", "kill worker", "kill router", "kill supervisor", "clean stop", "kill transform",
    "pause worker", "pause router", "pause transform", "zombie transform",
)  # fmt: skip


@dataclass
class Reading:
    """All that one consumer was handed, in order."""

    events: list[Record | Gap] = field(default_factory=list)


def check(
    acked: dict[Place, tuple[bytes, bytes | None]], readings: Iterable[Reading], final: Reading
) -> list[str]:
    """Return each broken promise. `final` is one of the readings, made after all had stopped."""
    problems = []
    for reading in readings:
        seen, gaps = set(), defaultdict(list)
        next_offsets: dict[tuple[str, int], int] = {}
        for event in reading.events:
            where = event.topic, event.partition
            first, last = (
                (event.offset,) * 2
                if isinstance(event, Record)
                else (event.first_offset, event.last_offset)
            )
            expected = next_offsets.setdefault(where, 0)
            if first < expected or (first > expected and event.topic not in _COMPACTED):
                problems.append(f"{where}: {first} came where {expected} was due")
            next_offsets[where] = last + 1
            if isinstance(event, Gap):
                gaps[where].append(range(first, last + 1))
                if event.reason != _ALLOWED_GAPS.get(event.topic):
                    problems.append(str(event))
                continue
            seen.add((*where, first))
            if (*where, first) not in acked and event.topic != "ephemeral":
                problems.append(f"{where}: offset {first} was never acknowledged, so it is a copy")
            if acked.get((*where, first), (event.key, event.value)) != (event.key, event.value):
                problems.append(f"{where}: offset {first} is not the record that was acknowledged")
        for topic, partition, offset in acked.keys() - seen:
            if topic not in _COMPACTED and not any(offset in gap for gap in gaps[topic, partition]):
                problems.append(f"{topic, partition}: offset {offset} is missing, with no gap")
    latest = {
        (place[0], key): value
        for place, (key, value) in sorted(acked.items())
        if place[0] in _COMPACTED
    }
    stored = {(r.topic, r.key): r.value for topic in _COMPACTED for r in _records(final, topic)}
    return problems + [
        f"key {key[1]!r} has the wrong value" for key in latest if stored.get(key) != latest[key]
    ]


def _produce(
    url: str, seed: int, stop: threading.Event
) -> list[tuple[Place, tuple[bytes, bytes | None]]]:
    dice = random.Random(seed)
    sent: list[tuple[tailrace.Receipt, bytes, bytes | None]] = []
    with tailrace.Producer(
        url, buffer_bytes=500_000, compression=dice.choice([None, "lz4"])
    ) as producer:
        while not stop.wait(0.002):
            for topic in dice.choices(list(TOPICS), k=dice.randrange(40)):
                key = b"%d-%d" % (seed, dice.randrange(_KEYS))
                value = None if dice.random() < 0.1 else b"%d." % len(sent) * dice.randrange(1, 30)
                sent.append((producer.send(topic, value, key=key), key, value))
    acks = ((receipt.result(), key, value) for receipt, key, value in sent)
    return [((ack.topic, ack.partition, ack.offset), (key, value)) for ack, key, value in acks]


def _read(url: str, topics: Iterable[str], stop: threading.Event) -> Reading:
    reading = Reading()
    with tailrace.Consumer(
        url, *topics, start=0, on_gap=reading.events.append, timeout=_PATIENCE_SECONDS
    ) as consumer:
        while not stop.is_set():
            reading.events += consumer.poll(0.1)
        for record in consumer.read_to_end():
            reading.events.append(record)
    return reading


def _records(reading: Reading, topic: str) -> list[Record]:
    return [event for event in reading.events if isinstance(event, Record) and event.topic == topic]


def _pause(pid: int, seconds: float) -> None:
    os.kill(pid, signal.SIGSTOP)
    try:
        time.sleep(seconds)
    finally:
        os.kill(pid, signal.SIGCONT)


def _await_pipeline(admin: tailrace.Admin, transforms: pipeline.Pipeline) -> list[str]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        transforms.revive()
        with contextlib.suppress(tailrace.UnknownGroupError):
            lags = [partition.lag for partition in admin.describe_group(pipeline.GROUP).partitions]
            if not any(lags) and not admin.list_transactions():
                return []
        time.sleep(0.1)
    return ["the pipeline did not catch up"]


def _check_restore(folder: str, events: list[Record | Gap]) -> list[str]:
    """A clean stop has uploaded all, so a broker made from the bucket must say the same."""

    def contents(some: list[Record | Gap]) -> set[object]:
        latest: dict[object, object] = {}
        for e in some:
            if isinstance(e, Gap):
                latest[e.topic, str(e)] = e.reason
            else:
                latest[e.topic, e.key if e.topic in _COMPACTED else (e.partition, e.offset)] = (
                    e.value
                )
        return {item for item in latest.items() if item[1] is not None}

    url, done = DataDirectory(folder).own_bucket.as_uri(), threading.Event()
    done.set()
    with tempfile.TemporaryDirectory() as new:
        asyncio.run(restore(Bucket(url), DataDirectory(new)))
        with tailrace.EmbeddedBroker(new, tier_url=url) as broker:
            found = contents(_read(broker.url, _RESTORED, done).events)
    wrong = found ^ contents([event for event in events if event.topic in _RESTORED])
    return [f"a restore differs in {len(wrong)} records, such as {wrong.pop()}"] if wrong else []


def run(seed: int, seconds: float) -> tuple[list[str], dict[str, int]]:
    """Return the problems, and counts of what happened."""
    dice, url = random.Random(seed), f"tcp://127.0.0.1:{free_port()}"
    stop_writing, stop_reading = threading.Event(), threading.Event()
    counts: dict[str, int] = defaultdict(int)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())

        def start() -> tailrace.EmbeddedBroker:
            mode, workers = dice.choice(["zero-copy-wal", "file"]), dice.randint(1, 3)
            return tailrace.EmbeddedBroker(
                folder,
                listen=url,
                workers=workers,
                storage_mode=mode,
                log_retention_check_interval_ms=50,
                tier_object_bytes=200_000,
                tier_max_delay_ms=200,
            )

        broker = start()
        stack.callback(lambda: broker.close())
        admin = stack.enter_context(tailrace.Admin(url, timeout=_PATIENCE_SECONDS))
        for topic, settings in TOPICS.items():
            admin.create_topic(topic, partitions=_PARTITIONS, exist_ok=False, **settings)
        admin.create_topic(
            pipeline.TARGET, partitions=_PARTITIONS, exist_ok=False, **TOPICS["tiered"]
        )
        transforms = stack.enter_context(contextlib.closing(pipeline.Pipeline(url, dice)))
        pool = stack.enter_context(ThreadPoolExecutor())
        stack.callback(stop_reading.set)
        stack.callback(stop_writing.set)
        writers = [pool.submit(_produce, url, 2 * seed + n, stop_writing) for n in range(2)]
        followers = [
            pool.submit(_read, url, each, stop_reading) for each in (TOPICS, [pipeline.TARGET])
        ]
        faults: list[str] = []
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(dice.uniform(0.5, 2))
            transforms.revive()
            faults = faults or dice.sample(_FAULTS, len(_FAULTS))
            counts[fault := faults.pop()] += 1
            verb, victim = fault.split()
            info, number = admin.info(), dice.randrange(pipeline.PROCESSES)
            pid = {
                "worker": dice.choice(info.workers).pid,
                "router": info.router_pid,
                "supervisor": info.pid,
                "transform": transforms.processes[number].pid,
            }.get(victim)
            if verb == "zombie":
                transforms.replace(number)
            if pid and verb == "kill":
                os.kill(pid, signal.SIGKILL)
            elif pid:
                _pause(pid, dice.uniform(0.5, 3.5))
            if victim in ("supervisor", "stop"):
                broker.close()
                broker = start()
        stop_writing.set()
        all_acks = [each for writer in writers for each in writer.result()]
        for topic in _COMPACTED:
            admin.compact(topic)
        problems = _await_pipeline(admin, transforms) + transforms.crashes()
        stop_reading.set()
        readings = [followers[0].result(), _read(url, TOPICS, stop_reading)]
        inputs = _records(readings[-1], pipeline.SOURCE)
        for output in (followers[1].result(), _read(url, [pipeline.TARGET], stop_reading)):
            problems += pipeline.check(inputs, _records(output, pipeline.TARGET))
        transforms.close()
        broker.close()
        problems += _check_restore(folder, [*readings[-1].events, *output.events])
    counts["transformed"] = len(inputs)
    acked = dict(all_acks)
    counts["acks"] = len(all_acks)
    counts["gaps"] = sum(isinstance(event, Gap) for each in readings for event in each.events)
    if len(acked) < len(all_acks):
        problems.append(f"{len(all_acks) - len(acked)} offsets were acknowledged twice")
    return problems + check(acked, readings, readings[-1]), counts


@click.command()
@click.option("--seed", type=int, default=1, show_default=True)
@click.option("--runs", type=click.IntRange(1), default=10, show_default=True)
@click.option("--seconds", type=click.FloatRange(1, 300), default=60.0, show_default=True)
def main(seed: int, runs: int, seconds: float) -> None:
    """Make runs with seeds from SEED up. Exit 1 at the first that breaks a promise."""
    for number in range(seed, seed + runs):
        problems, counts = run(number, seconds)
        print(f"seed {number}: {dict(counts)}", flush=True)
        if problems:
            raise click.ClickException("\n".join([f"{len(problems)} problems", *problems[:20]]))


if __name__ == "__main__":
    main()
