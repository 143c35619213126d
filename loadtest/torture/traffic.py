"""Writers, readers and a pipeline on every kind of topic, and the check of what they saw."""

import asyncio
import contextlib
import random
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import tailrace
from loadtest import pipeline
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
RESTORED = "tiered", "tiered-compacted", pipeline.TARGET
_ALLOWED_GAPS = {"expiring": "trimmed", "ephemeral": "evicted"}
_PARTITIONS = 4
_KEYS = 300
PATIENCE_SECONDS = 60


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
    url: str, seed: int, pause: float, stop: threading.Event
) -> list[tuple[Place, tuple[bytes, bytes | None]]]:
    dice = random.Random(seed)
    sent: list[tuple[tailrace.Receipt, bytes, bytes | None]] = []
    with tailrace.Producer(
        url, buffer_bytes=500_000, compression=dice.choice([None, "lz4"])
    ) as producer:
        while not stop.wait(pause):
            for topic in dice.choices(list(TOPICS), k=dice.randrange(40)):
                key = b"%d-%d" % (seed, dice.randrange(_KEYS))
                value = None if dice.random() < 0.1 else b"%d." % len(sent) * dice.randrange(1, 30)
                sent.append((producer.send(topic, value, key=key), key, value))
    acks = ((receipt.result(), key, value) for receipt, key, value in sent)
    return [((ack.topic, ack.partition, ack.offset), (key, value)) for ack, key, value in acks]


def _read(url: str, topics: Iterable[str], stop: threading.Event) -> Reading:
    reading = Reading()
    with tailrace.Consumer(
        url, *topics, start=0, on_gap=reading.events.append, timeout=PATIENCE_SECONDS
    ) as consumer:
        while not stop.is_set():
            reading.events += consumer.poll(0.1)
        for record in consumer.read_to_end():
            reading.events.append(record)
    return reading


def _records(reading: Reading, topic: str) -> list[Record]:
    return [event for event in reading.events if isinstance(event, Record) and event.topic == topic]


def _await_pipeline(admin: tailrace.Admin, transforms: pipeline.Pipeline) -> list[str]:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        transforms.revive()
        with contextlib.suppress(tailrace.UnknownGroupError):
            lags = [partition.lag for partition in admin.describe_group(pipeline.GROUP).partitions]
            if not any(lags) and not admin.list_transactions():
                return []
        time.sleep(0.1)
    return ["the pipeline did not catch up"]


def _contents(events: Iterable[Record | Gap]) -> set[object]:
    """What a reader ends up with, however far compaction has come."""
    latest: dict[object, object] = {}
    for event in events:
        if isinstance(event, Gap):
            latest[event.topic, str(event)] = event.reason
        else:
            key = event.key if event.topic in _COMPACTED else (event.partition, event.offset)
            latest[event.topic, key] = event.value
    return {item for item in latest.items() if item[1] is not None}


class Traffic:
    """It runs until `finish`, or until the stack is closed. Writers `pause` between bursts."""

    def __init__(
        self, url: str, seed: int, dice: random.Random, stack: contextlib.ExitStack, pause: float
    ) -> None:
        self.counts: dict[str, int] = defaultdict(int)
        self.admin = admin = stack.enter_context(tailrace.Admin(url, timeout=PATIENCE_SECONDS))
        for topic, settings in (TOPICS | {pipeline.TARGET: TOPICS["tiered"]}).items():
            admin.create_topic(topic, partitions=_PARTITIONS, exist_ok=False, **settings)
        self.transforms = stack.enter_context(contextlib.closing(pipeline.Pipeline(url, dice)))
        self._url = url
        self._stop_writing, self._stop_reading = threading.Event(), threading.Event()
        pool = stack.enter_context(ThreadPoolExecutor())
        stack.callback(self._stop_reading.set)
        stack.callback(self._stop_writing.set)
        self._writers = [
            pool.submit(_produce, url, 2 * seed + n, pause, self._stop_writing) for n in (0, 1)
        ]
        self._followers = [
            pool.submit(_read, url, each, self._stop_reading)
            for each in (TOPICS, [pipeline.TARGET])
        ]
        self._final: list[Record | Gap] = []

    def finish(self) -> list[str]:
        """Return each broken promise."""
        url, stop, counts = self._url, self._stop_reading, self.counts
        self._stop_writing.set()
        all_acks = [each for writer in self._writers for each in writer.result()]
        for topic in _COMPACTED:
            self.admin.compact(topic)
        problems = _await_pipeline(self.admin, self.transforms) + self.transforms.crashes()
        stop.set()
        readings = [self._followers[0].result(), _read(url, TOPICS, stop)]
        inputs = _records(readings[-1], pipeline.SOURCE)
        for output in (self._followers[1].result(), _read(url, [pipeline.TARGET], stop)):
            problems += pipeline.check(inputs, _records(output, pipeline.TARGET))
        self.transforms.close()
        self._final, acked = [*readings[-1].events, *output.events], dict(all_acks)
        counts["transformed"], counts["acks"] = len(inputs), len(all_acks)
        counts["gaps"] = sum(isinstance(event, Gap) for each in readings for event in each.events)
        if len(acked) < len(all_acks):
            problems.append(f"{len(all_acks) - len(acked)} offsets were acknowledged twice")
        return problems + check(acked, readings, readings[-1])

    def check_restore(self, bucket_url: str) -> list[str]:
        """After `finish`, once all is uploaded: a broker made from the bucket must say the same."""
        with tempfile.TemporaryDirectory() as new:
            asyncio.run(restore(Bucket(bucket_url), DataDirectory(new)))
            with tailrace.EmbeddedBroker(new, tier_url=bucket_url) as broker:
                found = _contents(_read(broker.url, RESTORED, self._stop_reading).events)
        if wrong := found ^ _contents(event for event in self._final if event.topic in RESTORED):
            return [f"a restore differs in {len(wrong)} records, such as {wrong.pop()}"]
        return []
