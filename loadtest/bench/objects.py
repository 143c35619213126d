"""Objects, tables and arrays, beside what an application would write by hand."""

import contextlib
import functools
import itertools
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import attr
import confluent_kafka
import msgspec
import numpy as np
import polars as pl
import pyarrow as pa

import tailrace
from loadtest.bench.harness import Row, Sample, in_turns, suite, touch_memory
from loadtest.bench.speed import TURNS, broker, broker_on
from tailrace._protocol.limits import GIB, MIB
from tailrace.tuning import trials

_WAIT_SECONDS = 60
_FRAME_BYTES, _READERS, _FRAMES_AHEAD = 8 * MIB, 2, 6
_RESET_TOPICS = 3


class BenchOrder(msgspec.Struct):
    id: int
    customer: str
    price: float
    paid: bool
    items: list[int]


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def _send(url: str, topic: str, orders: list[BenchOrder]) -> None:
    with tailrace.Producer(url) as producer:
        for order in orders:
            producer.send(topic, order)


def _consume(url: str, topic: str, count: int) -> None:
    with tailrace.Consumer(url, topic, value_type=BenchOrder) as consumer:
        trials.check_count("consume", sum(r.value.paid for r in consumer.read_to_end()), count)


def _kafka_send(orders: list[BenchOrder]) -> float:
    room = {"queue.buffering.max.messages": len(orders) + 1, "log_level": 0}
    producer = confluent_kafka.Producer({"test.mock.num.brokers": 1, **room})
    encode = msgspec.json.Encoder().encode
    producer.produce("orders", b"")
    producer.flush(_WAIT_SECONDS)
    started = time.perf_counter()
    for order in orders:
        producer.produce("orders", encode(order))
    trials.check_count("unsent", producer.flush(_WAIT_SECONDS), 0)
    return time.perf_counter() - started


def _kafka_consume(servers: str, topic: str, count: int) -> float:
    options = {"bootstrap.servers": servers, "group.id": "bench", "log_level": 0}
    options["fetch.queue.backoff.ms"] = 1  # Or it would rest for a second when its queue is full.
    decode, seen = msgspec.json.Decoder(BenchOrder).decode, 0
    with contextlib.closing(confluent_kafka.Consumer(options)) as consumer:
        consumer.assign([confluent_kafka.TopicPartition(topic, 0, 0)])
        consumer.poll(_WAIT_SECONDS)
        started, left = time.perf_counter(), count - 1
        while seen < left and (records := consumer.consume(min(left - seen, 1000), _WAIT_SECONDS)):
            seen += sum(decode(each.value() or b"").paid for each in records)
        trials.check_count("confluent-kafka", seen, left)
        return time.perf_counter() - started


@suite(
    "typed",
    Row("`send()` of a Struct", "M/s", "send", "confluent-kafka into its mock", at_least=1.5),
    Row("Consume as a Struct", "M/s", "consume", "confluent-kafka", at_least=1.5),
)
def _typed(scale: float) -> Iterator[Sample]:
    count = int(1e6 * scale)
    orders = [BenchOrder(n, f"customer-{n % 9973}", n / 8, True, [n, 7]) for n in range(count)]
    with broker() as running, trials.scratch_topic(running.url) as topic:
        servers = running.bootstrap_servers
        touch_memory(GIB * scale)
        yield "send", count / 1e6 / _seconds(_send, running.url, topic, orders)
        yield "confluent-kafka into its mock", count / 1e6 / _kafka_send(orders)
        del orders  # A consumer's garbage collector would not have these to go through.
        yield "consume", count / 1e6 / _seconds(_consume, running.url, topic, count)
        yield "confluent-kafka", count / 1e6 / _kafka_consume(servers, topic, count)


@suite(
    "checked",
    Row("`send()` of a flat dict, with attrs imported", "M/s", "flat, attrs", "flat, without"),
    Row("`send()` of a nested dict, likewise", "M/s", "nested, attrs", "nested, without"),
)
def _checked(scale: float) -> Iterator[Sample]:
    """The search for private attributes is made only in a program that has imported attrs."""
    flat = msgspec.structs.asdict(BenchOrder(1, "customer-1", 0.5, True, [1, 7]))
    nested = flat | {"items": [{"id": n, "name": "pear", "price": 0.5} for n in range(3)]}
    count, states = int(20_000 * scale), {"attrs": {"attr": attr}, "without": {}}

    def turn(value: object, modules: dict[str, Any]) -> int:
        sys.modules.pop("attr", None)
        sys.modules.update(modules)
        for _ in range(count):
            producer.send(topic, value)
        producer.flush()
        return count

    with (
        broker() as running,
        trials.scratch_topic(running.url) as topic,
        tailrace.Producer(running.url) as producer,
    ):
        turns = {
            f"{shape}, {state}": functools.partial(turn, value, modules)
            for shape, value in (("flat", flat), ("nested", nested))
            for state, modules in states.items()
        }
        try:
            samples = list(in_turns(turns, TURNS))
        finally:
            sys.modules["attr"] = attr
        trials.check_count("send", trials.stored(running.url, topic), count * TURNS * len(turns))
    yield from samples


def _table(count: int) -> pa.Table:
    dice, numbers = np.random.default_rng(1), np.arange(count)
    columns = {f"count{n}": pa.array(dice.integers(0, 10 ** (3 * n + 3), count)) for n in range(4)}
    columns |= {f"price{n}": pa.array(dice.integers(0, 10**6, count) / 100) for n in range(2)}
    columns |= {f"name{n}": pa.array(numbers % 10**n + 10**9).cast(pa.string()) for n in (2, 5)}
    columns["paid"] = pa.array(numbers % 3 == 0)
    columns["at"] = pa.array(numbers + 1_900_000_000_000_000, pa.timestamp("us", "UTC"))
    return pa.table(columns)


def _send_table(url: str, topic: str, table: pa.Table) -> None:
    with tailrace.Producer(url) as producer:
        producer.send_table(topic, table)


def _send_by_hand(url: str, topic: str, table: pa.Table) -> None:
    texts = pl.struct(pl.all()).struct.json_encode().cast(pl.Binary)
    with tailrace.Producer(url) as producer:
        for rows in pl.DataFrame(table).iter_slices(16_384):
            producer.send_many(topic, rows.select(texts).to_series().to_list())


def _read_table(url: str, topic: str, schema: pa.Schema | None, count: int) -> tuple[float, float]:
    """Return the seconds, and the MB that Arrow's memory has peaked above the table's own."""
    with tailrace.Consumer(url, topic) as warm:
        warm.pause(topic)
        warm.read_table(schema)
    with tailrace.Consumer(url, topic) as consumer:
        started = time.perf_counter()
        table = consumer.read_table(schema)
        seconds, pool = time.perf_counter() - started, pa.default_memory_pool()
    trials.check_count("read_table", len(table), count)
    return seconds, (pool.max_memory() - pool.bytes_allocated()) / 1e6


def _read_by_hand(url: str, topic: str, schema: pa.Schema, count: int) -> None:
    row, frames, seen = pl.Struct(pl.DataFrame(schema.empty_table()).schema), [], 0
    with tailrace.Consumer(url, topic) as consumer:
        while seen < count and (batches := consumer.poll_batches(_WAIT_SECONDS)):
            for batch in batches:
                texts = pl.Series(batch.to_arrow()["value"]).cast(pl.String)
                frames.append(texts.str.json_decode(row).struct.unnest())
                seen += len(batch)
    trials.check_count("Polars", len(pl.concat(frames)), count)


@suite(
    "tables",
    Row("`send_table`, ten columns", "M rows/s", "send_table", "Polars, sending", at_least=1),
    Row("`read_table` with a schema", "M rows/s", "with a schema", "Polars, reading", at_least=1),
    Row("the same: Arrow's memory beyond the table", "MB", "with a schema, memory", at_most=64),
    Row("`read_table`, the export's columns", "M rows/s", "without", "Polars, reading", at_least=1),
    Row("the same: Arrow's memory beyond the table", "MB", "without, memory", at_most=64),
)
def _tables(scale: float) -> Iterator[Sample]:
    table, context = _table(count := int(1e6 * scale)), multiprocessing.get_context("spawn")
    with broker_on("socket") as running:
        url = running.url
        for name, send in (("Polars, sending", _send_by_hand), ("send_table", _send_table)):
            with trials.scratch_topic(url) as topic:
                touch_memory(GIB * scale)
                yield name, count / 1e6 / _seconds(send, url, topic, table)
                trials.check_count(name, trials.stored(url, topic), count)
        with trials.scratch_topic(url) as topic:
            _send_table(url, topic, table)
            touch_memory(GIB * scale)
            seconds = _seconds(_read_by_hand, url, topic, table.schema, count)
            yield "Polars, reading", count / 1e6 / seconds
            for name, schema in (("with a schema", table.schema), ("without", None)):
                with ProcessPoolExecutor(1, context) as fresh:
                    seconds, extra = fresh.submit(_read_table, url, topic, schema, count).result()
                yield from ((name, count / 1e6 / seconds), (f"{name}, memory", extra))


def _take_frames(source: Any, number: int, done: Any) -> None:
    """Read every page of each frame, and say so. `source` is a queue, or a URL and a topic."""
    with contextlib.ExitStack() as stack:
        if isinstance(source, tuple):
            url, topic = source
            consumer = tailrace.Consumer(url, assign={topic: [number]}, value_type=np.ndarray)
            frames = (record.value for record in stack.enter_context(consumer))
        else:
            frames = (source.get() for _ in itertools.count())
        for frame in frames:
            if frame is None:
                return
            done.put(int(frame[::4096].sum()))


def _frames_per_second(source: Any, send: Callable[[Any, int], object], count: int) -> float:
    """Keep a few frames on their way. The first round warms up."""
    context, frame = multiprocessing.get_context("spawn"), np.ones(_FRAME_BYTES, np.uint8)
    done = context.Queue()
    readers = [
        context.Process(target=_take_frames, args=(source, n, done), daemon=True)
        for n in range(_READERS)
    ]
    for reader in readers:
        reader.start()
    for frames in (min(count, 64), count):
        started, total = time.perf_counter(), 0
        for index in range(frames + _FRAMES_AHEAD):
            if index >= _FRAMES_AHEAD:
                total += done.get(timeout=_WAIT_SECONDS)
            if index < frames:
                send(frame, index % _READERS)
        seconds = time.perf_counter() - started
        trials.check_count("frames", total, frames * _FRAME_BYTES // 4096)
    for number in range(_READERS):
        send(None, number)
    for reader in readers:
        reader.join()
    return count / seconds


@suite(
    "frames",
    Row("8 MiB arrays to two processes", "/s", "frames", "`multiprocessing.Queue`", at_least=2),
)
def _frames(scale: float) -> Iterator[Sample]:
    count = max(_READERS, int(300 * scale))
    with broker() as running, tailrace.Admin(running.url) as admin:
        admin.create_topic(
            "frames",
            partitions=_READERS,
            cleanup_policy="ephemeral",
            max_message_bytes=_FRAME_BYTES + MIB,
        )
        with tailrace.Producer(running.url) as producer:

            def send(frame: Any, number: int) -> None:
                producer.send("frames", frame, partition=number)

            yield "frames", _frames_per_second((running.url, "frames"), send, count)
    queue = multiprocessing.get_context("spawn").Queue()
    yield "`multiprocessing.Queue`", _frames_per_second(queue, lambda f, _: queue.put(f), count)


@suite(
    "reset", Row("`reset()` after a test with three topics and a group", "ms", "reset", at_most=50)
)
def _reset(scale: float) -> Iterator[Sample]:
    topics = [f"topic-{n}" for n in range(_RESET_TOPICS)]
    with tailrace.EmbeddedBroker(workers=1) as running:
        for _ in range(max(1, int(20 * scale))):
            with tailrace.Producer(running.url) as producer:
                for topic in topics:
                    producer.send_many(topic, range(100))
            with tailrace.Consumer(running.url, topics, group="test") as consumer:
                trials.check_count("consume", len(list(consumer.read_to_end())), 100 * len(topics))
                consumer.commit()
            yield "reset", _seconds(running.reset) * 1000
