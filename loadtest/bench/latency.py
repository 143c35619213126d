"""One record a request, beside the Python clients of Redis and NATS."""

import asyncio
import contextlib
import multiprocessing
import os
import struct
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractAsyncContextManager

import nats

import tailrace
from loadtest.bench import nats_peer, redis_peer, zeromq_peer
from loadtest.bench.harness import Row, Sample, Suite, percentiles
from loadtest.bench.speed import RELAXED, SIZE, broker
from tailrace import aio
from tuning import trials

Send = Callable[[bytes], Awaitable[object]]
Reader = Callable[[str, str], AsyncIterator[bytes]]

_TURN_RECORDS = 200
_CLIENTS = 200
_PER_SECOND = 1000
_WARM_UP = 200
_SENT_AT = struct.Struct("d")


def _ack(scale: float) -> Iterator[Sample]:
    turns, value = max(1, int(20 * scale)), os.urandom(SIZE)
    with (
        broker() as running,
        trials.scratch_topic(running.url) as synced,
        trials.scratch_topic(running.url, flush_messages=RELAXED) as relaxed,
        tailrace.Producer(running.url) as producer,
        redis_peer.started("always") as redis,
        redis.client() as add,
        zeromq_peer.started() as bare,
    ):
        contestants: dict[str, Callable[[], object]] = {
            "synced": lambda: producer.send(synced, value).result(),
            "redis-py": lambda: add(value),
            "relaxed": lambda: producer.send(relaxed, value).result(),
            "bare round trip": lambda: bare.round_trip(value),
        }
        waits: dict[str, list[float]] = {name: [] for name in contestants}
        for name, step in [*contestants.items()] * turns:
            for _ in range(_TURN_RECORDS):
                started = time.perf_counter()
                step()
                waits[name].append(time.perf_counter() - started)
        for found in (redis.length(), *(trials.stored(running.url, t) for t in (synced, relaxed))):
            trials.check_count("acks", found, turns * _TURN_RECORDS)
    for name, seconds in waits.items():
        yield from percentiles(name, seconds)


@contextlib.asynccontextmanager
async def our_client(url: str, topic: str) -> AsyncIterator[Send]:
    async def send(value: bytes) -> None:
        await (await producer.send(topic, value))

    async with aio.Producer(url) as producer:
        yield send


@contextlib.asynccontextmanager
async def _nats_client(url: str, subject: str) -> AsyncIterator[Send]:
    async with await nats.connect(url) as connection:
        stream = connection.jetstream()
        yield lambda value: stream.publish(subject, value)


async def crowd_rate(
    connect: Callable[[], AbstractAsyncContextManager[Send]], each: int, clients: int = _CLIENTS
) -> float:
    """Acks a second. A client has a connection of its own, and sends `each + 1` records."""

    async def send_all(send: Send) -> None:
        for _ in range(each):
            await send(value)

    value = os.urandom(SIZE)
    async with contextlib.AsyncExitStack() as stack:
        sends = [await stack.enter_async_context(connect()) for _ in range(clients)]
        for send in sends:
            await send(value)
        started = time.perf_counter()
        await asyncio.gather(*map(send_all, sends))
        return clients * each / (time.perf_counter() - started)


def _clients(scale: float) -> Iterator[Sample]:
    each = max(1, int(100 * scale))
    with broker() as running, trials.scratch_topic(running.url) as topic:
        yield "ours", asyncio.run(crowd_rate(lambda: our_client(running.url, topic), each))
        trials.check_count("produce", trials.stored(running.url, topic), _CLIENTS * (each + 1))
    with redis_peer.started("always") as redis:
        yield "redis-py", asyncio.run(crowd_rate(redis.async_client, each))
        trials.check_count("XADD", redis.length(), _CLIENTS * (each + 1))


async def _our_values(url: str, topic: str) -> AsyncIterator[bytes]:
    async with aio.Consumer(url, topic) as consumer:
        async for record in consumer:
            yield record.value or b""


async def _nats_values(url: str, subject: str) -> AsyncIterator[bytes]:
    async with await nats.connect(url) as connection:
        # It is pushed to, and acknowledges nothing: the quickest that JetStream has.
        subscription = await connection.jetstream().subscribe(subject, ordered_consumer=True)
        async for message in subscription.messages:
            yield message.data


def _delays(reader: Reader, url: str, topic: str, count: int) -> list[float]:
    async def read() -> list[float]:
        delays = []
        async for value in reader(url, topic):
            delays.append(time.monotonic() - _SENT_AT.unpack_from(value)[0])
            if len(delays) == count:
                break
        return delays

    return asyncio.run(asyncio.wait_for(read(), 60 + count / _PER_SECOND))


async def _pace(client: AbstractAsyncContextManager[Send], count: int) -> None:
    """The schedule does not slip for a slow ack, and no record waits for that of another."""
    padding = os.urandom(SIZE - _SENT_AT.size)

    async def send_now(due_at: float) -> None:
        await send(_SENT_AT.pack(due_at) + padding)

    async with client as send, asyncio.TaskGroup() as sends:
        started = time.monotonic()
        for number in range(count):
            await asyncio.sleep(started + number / _PER_SECOND - time.monotonic())
            sends.create_task(send_now(time.monotonic()))


def _delivery(scale: float) -> Iterator[Sample]:
    def delays(
        reader: Reader, writer: Callable[[str, str], AbstractAsyncContextManager[Send]], *to: str
    ) -> list[float]:
        url, topic = to
        asyncio.run(_pace(writer(url, topic), 1))
        pool.submit(_delays, reader, url, topic, 1).result()  # The reader's imports are done.
        reading = pool.submit(_delays, reader, url, topic, _WARM_UP + count)
        asyncio.run(_pace(writer(url, topic), _WARM_UP + count - 1))
        return reading.result()[_WARM_UP:]

    count = max(10, int(4000 * scale))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with broker() as running, trials.scratch_topic(running.url, flush_messages=RELAXED) as t:
            yield from percentiles("ours", delays(_our_values, our_client, running.url, t))
        with nats_peer.started() as peer:
            yield from percentiles(
                "nats-py", delays(_nats_values, _nats_client, peer.url, "events")
            )


def _both_ranks(title: str, ours: str, peer: str, label: str) -> list[Row]:
    return [
        Row(
            f"{title}, {p}",
            "µs",
            f"{ours}, {p}",
            f"{peer}, {p}",
            at_most=1,
            charted=f"{label}, {p} / {peer}",
        )
        for p in ("p50", "p99")
    ]


SUITES = {
    "ack": Suite(
        _ack,
        [
            Row(
                "One ack, relaxed flush, p50",
                "µs",
                "relaxed, p50",
                "bare round trip, p50",
                at_most=1.5,
            ),
            *_both_ranks("One ack, synced", "synced", "redis-py", "One synced ack"),
        ],
    ),
    "delivery": Suite(
        _delivery,
        _both_ranks(
            "Producer to consumer, relaxed flush, 1,000/s",
            "ours",
            "nats-py",
            "Producer to consumer",
        ),
    ),
    "clients": Suite(
        _clients,
        [
            Row(
                "200 clients, one record a request, synced",
                "acks/s",
                "ours",
                "redis-py",
                at_least=1,
                charted="200 clients, synced / redis-py",
            )
        ],
    ),
}
