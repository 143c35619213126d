"""confluent-kafka: into librdkafka's in-memory mock of a cluster, to Kafka, or to our gateway."""

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle, islice

from confluent_kafka import Consumer, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from tailrace.tuning.trials import check_count

MOCK_PARTITIONS = 4
_TIMEOUT_SECONDS = 60
_RECORDS_PER_CALL = 1000
_WARM_UP_BATCH = 10
_FIELDS: tuple[Callable[[Message], object], ...] = (
    *(Message.topic, Message.partition, Message.error, Message.offset),
    *(Message.timestamp, Message.key, Message.value, Message.headers),
)
"""A copy needs these of each record."""
EAGER = {"fetch.queue.backoff.ms": 1}
"""By default, a consumer rests for a second whenever its queue is full."""

ClientOptions = Mapping[str, str | int]


def admin(servers: str) -> AdminClient:
    return AdminClient({"bootstrap.servers": servers, "log_level": 0})


def create_topic(servers: str, topic: str, configs: Mapping[str, str] | None = None) -> None:
    """Make a topic of one partition."""
    wanted = NewTopic(topic, 1, 1, config=dict(configs or {}))
    with admin(servers) as client:
        client.create_topics([wanted], request_timeout=_TIMEOUT_SECONDS)[topic].result()


def produce(
    count: int,
    size: int,
    servers: str | None = None,
    topic: str = "events",
    keys: Sequence[bytes] = (),
    options: ClientOptions | None = None,
) -> float:
    """Return the records a second, up to the last ack. Without `servers`, produce to the mock.

    The topic must be empty. It gets one more record than `count`, before the timing.
    """
    where = {"bootstrap.servers": servers} if servers else {"test.mock.num.brokers": 1}
    room = {"queue.buffering.max.messages": count + 1, "queue.buffering.max.kbytes": 2**31 - 1}
    producer = Producer({**where, **room, "log_level": 0, **(options or {})})
    value = os.urandom(size)
    producer.produce(topic, value)
    producer.flush(_TIMEOUT_SECONDS)
    started = time.perf_counter()
    if keys:
        for key in islice(cycle(keys), count):
            producer.produce(topic, value, key)
    else:
        for _ in range(count):
            producer.produce(topic, value)
    producer.flush(10 * _TIMEOUT_SECONDS)
    seconds = time.perf_counter() - started
    check_count("confluent-kafka", _stored(producer, topic), count + 1)
    return count / seconds


def first_ack(servers: str, topic: str) -> float:
    """Make the topic and send it a record. Return when that was acked, by `time.perf_counter`."""
    create_topic(servers, topic)
    # A new partition may refuse at first, and the default pause would count against the broker.
    hurry = {"retry.backoff.ms": 5, "retry.backoff.max.ms": 20, "linger.ms": 0}
    producer = Producer({"bootstrap.servers": servers, "log_level": 0, **hurry})
    producer.produce(topic, b"first")
    producer.flush(_TIMEOUT_SECONDS)
    acked_at = time.perf_counter()
    check_count("confluent-kafka", _stored(producer, topic), 1)
    return acked_at


def warm_up(servers: str, requests: int, size: int) -> None:
    """Make that many small produce requests, and fetch each batch, so that a JVM compiles both.

    The topic does not sync before an ack, so that this is soon over.
    """
    create_topic(servers, topic := "warm-up", {"flush.messages": str(2**62)})
    small = {"batch.num.messages": _WARM_UP_BATCH, "enable.idempotence": True}
    produce(count := requests * _WARM_UP_BATCH, size, servers, topic, options=small)
    consume(servers, topic, count + 1, {**EAGER, "max.partition.fetch.bytes": 1})


def _consumer(servers: str, options: ClientOptions | None = None) -> contextlib.closing[Consumer]:
    usual = {"bootstrap.servers": servers, "group.id": "bench", "log_level": 0}
    return contextlib.closing(Consumer({**usual, **(options or {})}))


def _stored(producer: Producer, topic: str) -> int:
    cluster = producer.list_topics(topic, _TIMEOUT_SECONDS)
    (broker,) = cluster.brokers.values()
    with _consumer(f"{broker.host}:{broker.port}") as consumer:
        partitions = [TopicPartition(topic, each) for each in cluster.topics[topic].partitions]
        return sum(consumer.get_watermark_offsets(p, _TIMEOUT_SECONDS)[1] for p in partitions)


def stored(servers: str, topic: str) -> int:
    return _stored(Producer({"bootstrap.servers": servers, "log_level": 0}), topic)


def consume(
    servers: str,
    topic: str,
    count: int,
    options: ClientOptions | None = None,
    *,
    reads_fields: bool = False,
) -> float:
    """Read `count` records from the start of partition 0, and check their offsets.

    Return the records a second after the first call, which waits for the connection.
    """
    seen, untimed, started = 0, 0, 0.0
    with _consumer(servers, options) as consumer:
        consumer.assign([TopicPartition(topic, 0, 0)])
        while seen < count:
            wanted = min(count - seen, _RECORDS_PER_CALL)
            if not (records := consumer.consume(wanted, _TIMEOUT_SECONDS)):
                break
            seen += len(records)
            for field in _FIELDS if reads_fields else ():
                list(map(field, records))
            check_count("confluent-kafka's offset", (records[-1].offset() or 0) + 1, seen)
            if not untimed:
                untimed, started = seen, time.perf_counter()
        seconds = time.perf_counter() - started
    check_count("confluent-kafka", seen, count)
    return (count - untimed) / seconds
