"""One of Kafka's Python clients, as a program: client.py NAME produce|consume OPTIONS_AS_JSON.

Records cross standard input and output as JSON lines, with bytes as Latin-1. Each client keeps its
default settings, but for the options given, and starting at the earliest offset.
"""

import asyncio
import json
import logging
import signal
import sys
import threading

name, action, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
servers, topic = options.pop("servers"), options.pop("topic")
stop = threading.Event()
logging.basicConfig(level=logging.WARNING)


def raw(text):
    return None if text is None else text.encode("latin-1")


def parse(line):
    partition, key, value, headers, timestamp = json.loads(line)
    headers = [(header, raw(text)) for header, text in headers]
    return {
        "partition": partition,
        "key": raw(key),
        "value": raw(value),
        "headers": headers,
    }, timestamp


def show(partition, offset, key, value, headers, timestamp):
    row = [partition, offset, key, value, headers or [], timestamp]
    print(json.dumps(row, default=lambda data: bytes(data).decode("latin-1")), flush=True)


def confluent_settings():
    named = {key.replace("_", "."): value for key, value in options.items()}
    return {"bootstrap.servers": servers, **named}


def python_settings():
    renamed = {"sasl_username": "sasl_plain_username", "sasl_password": "sasl_plain_password"}
    settings = {renamed.get(key, key): value for key, value in options.items()}
    if authority := settings.pop("ssl_ca_location", None):
        import ssl

        settings["ssl_context"] = ssl.create_default_context(cafile=authority)
    if action == "consume":
        settings["auto_offset_reset"] = "earliest"
    return {"bootstrap_servers": servers, **settings}


def confluent_produce():
    from confluent_kafka import Producer

    producer, errors = Producer(confluent_settings()), []
    for record, timestamp in map(parse, sys.stdin):
        producer.produce(
            topic, **record, timestamp=timestamp, on_delivery=lambda e, _: errors.append(e)
        )
    assert producer.flush(120) == 0
    assert not any(errors), errors


def confluent_consume():
    from confluent_kafka import Consumer

    consumer = Consumer({**confluent_settings(), "auto.offset.reset": "earliest"})
    consumer.subscribe([topic])
    while not stop.is_set():
        if (m := consumer.poll(0.1)) is None:
            continue
        if m.error():
            print(m.error(), file=sys.stderr, flush=True)
        else:
            show(m.partition(), m.offset(), m.key(), m.value(), m.headers(), m.timestamp()[1])
    consumer.close()


def python_produce():
    from kafka import KafkaProducer

    producer = KafkaProducer(**python_settings())
    sent = [producer.send(topic, **r, timestamp_ms=at) for r, at in map(parse, sys.stdin)]
    producer.flush(120)
    for each in sent:
        each.get(1)
    producer.close()


def python_consume():
    from kafka import KafkaConsumer

    consumer = KafkaConsumer(topic, **python_settings())
    while not stop.is_set():
        for records in consumer.poll(100).values():
            for r in records:
                show(r.partition, r.offset, r.key, r.value, r.headers, r.timestamp)
    consumer.close()


async def aio_produce():
    from aiokafka import AIOKafkaProducer

    async with AIOKafkaProducer(**python_settings()) as producer:
        sent = []
        while line := await asyncio.to_thread(sys.stdin.readline):
            record, timestamp = parse(line)
            sent.append(await producer.send(topic, **record, timestamp_ms=timestamp))
        await asyncio.gather(*sent)


async def aio_consume():
    from aiokafka import AIOKafkaConsumer

    async with AIOKafkaConsumer(topic, **python_settings()) as consumer:
        while not stop.is_set():
            for records in (await consumer.getmany(timeout_ms=100)).values():
                for r in records:
                    show(r.partition, r.offset, r.key, r.value, r.headers, r.timestamp)


if action == "consume":
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
prefix = {"confluent-kafka": "confluent", "kafka-python": "python", "aiokafka": "aio"}[name]
if running := globals()[f"{prefix}_{action}"]():
    asyncio.run(running)
