"""Timed runs against a live broker, through the public clients. Each checks its count."""

import contextlib
import os
import time
from collections.abc import Iterator

import tailrace
from tailrace._client.keys import Target
from tailrace._limits import MIB
from tailrace._values import SettingValue

Broker = str | Target
"""A URL is enough for one without keys."""

_POOL_BYTES = 4 * MIB


class MiscountError(tailrace.TailraceError):
    """A run did not move the records that it should have, so its time means nothing."""


def check_count(what: str, found: int, expected: int) -> None:
    if found != expected:
        raise MiscountError(f"{what}: {found:,} records, where there should be {expected:,}")


def _target(to: Broker) -> Target:
    return Target(to, {}) if isinstance(to, str) else to


def _admin(to: Broker) -> tailrace.Admin:
    url, keys = _target(to)
    return tailrace.Admin(url, **keys)


@contextlib.contextmanager
def scratch_topic(to: Broker, partitions: int = 1, **settings: SettingValue) -> Iterator[str]:
    name = f"bench-{os.urandom(6).hex()}"
    with _admin(to) as admin:
        admin.create_topic(name, partitions=partitions, exist_ok=False, **settings)
        try:
            yield name
        finally:
            admin.delete_topic(name)


def stored(to: Broker, topic: str) -> int:
    with _admin(to) as admin:
        return sum(partition.end_offset for partition in admin.describe_topic(topic).partitions)


def value_lists(count: int, size: int) -> Iterator[list[bytes]]:
    """`count` random values in all. Making them is done before the first list is taken."""
    pool = [os.urandom(size) for _ in range(min(count, _POOL_BYTES // max(size, 64)))]
    return (pool if left >= len(pool) else pool[:left] for left in range(count, 0, -len(pool)))


@contextlib.contextmanager
def _counted_producer(
    to: Broker, topic: str, count: int, idempotent: bool = True
) -> Iterator[tailrace.Producer]:
    before = stored(to, topic)
    url, keys = _target(to)
    with tailrace.Producer(url, idempotent=idempotent, **keys) as producer:
        yield producer
    check_count("produce", stored(to, topic) - before, count)


def send_many(to: Broker, topic: str, count: int, size: int, *, idempotent: bool = True) -> float:
    """Records a second, up to the last ack."""
    lists = value_lists(count, size)
    with _counted_producer(to, topic, count, idempotent) as producer:
        started = time.perf_counter()
        for values in lists:
            producer.send_many(topic, values)
        producer.flush()
        return count / (time.perf_counter() - started)


def send(to: Broker, topic: str, count: int, size: int) -> float:
    """Records a second, up to the last ack."""
    lists = value_lists(count, size)
    with _counted_producer(to, topic, count) as producer:
        started = time.perf_counter()
        for values in lists:
            for value in values:
                producer.send(topic, value)
        producer.flush()
        return count / (time.perf_counter() - started)


def ack_seconds(to: Broker, topic: str, count: int, size: int) -> list[float]:
    """The time from each `send` to its ack, one record at a time."""
    value, waits = os.urandom(size), []
    with _counted_producer(to, topic, count) as producer:
        for _ in range(count):
            started = time.perf_counter()
            producer.send(topic, value).result()
            waits.append(time.perf_counter() - started)
    return waits


def consume(to: Broker, topic: str, count: int) -> float:
    """`Record` objects a second, in a `for` loop over the whole topic."""
    url, keys = _target(to)
    with tailrace.Consumer(url, topic, **keys) as consumer:
        seen = 0
        started = time.perf_counter()
        for _ in consumer.read_to_end():
            seen += 1
        seconds = time.perf_counter() - started
    check_count("consume", seen, count)
    return count / seconds


def consume_columns(to: Broker, topic: str, count: int) -> float:
    """Records a second, through `poll_batches`."""
    url, keys = _target(to)
    with tailrace.Consumer(url, topic, **keys) as consumer:
        seen = 0
        started = time.perf_counter()
        while seen < count and (batches := consumer.poll_batches(10)):
            seen += sum(map(len, batches))
        seconds = time.perf_counter() - started
    check_count("consume", seen, count)
    return count / seconds
