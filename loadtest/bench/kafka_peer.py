"""confluent-kafka, producing into librdkafka's own in-memory mock of a cluster."""

import os
import time

from confluent_kafka import Consumer, Producer, TopicPartition

from tuning.trials import check_count

_TOPIC = "events"


def produce(count: int, size: int) -> float:
    """Records a second, one `produce` call each, up to the last ack."""
    producer = Producer(
        {"test.mock.num.brokers": 1, "log_level": 0, "queue.buffering.max.messages": count + 1}
    )
    value = os.urandom(size)
    producer.produce(_TOPIC, value)
    producer.flush(60)
    started = time.perf_counter()
    for _ in range(count):
        producer.produce(_TOPIC, value)
    producer.flush(600)
    seconds = time.perf_counter() - started
    check_count("confluent-kafka", _stored(producer), count + 1)
    return count / seconds


def _stored(producer: Producer) -> int:
    cluster = producer.list_topics(_TOPIC, 60)
    (mock,) = cluster.brokers.values()
    address = f"{mock.host}:{mock.port}"
    consumer = Consumer({"bootstrap.servers": address, "group.id": "count", "log_level": 0})
    try:
        partitions = [TopicPartition(_TOPIC, each) for each in cluster.topics[_TOPIC].partitions]
        return sum(consumer.get_watermark_offsets(each, 60)[1] for each in partitions)
    finally:
        consumer.close()
