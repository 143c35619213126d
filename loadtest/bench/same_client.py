"""Kafka's clients against our gateway and against Apache Kafka, and `tailrace copy` from Kafka.

A round starts each broker once, since Kafka takes seconds to start and to warm up. The start, the
rates and the memory all come from that one run.
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from itertools import product

from loadtest import apache_kafka, servers
from loadtest.bench import java_peer, kafka_peer
from loadtest.bench.footprint import own_megabytes
from loadtest.bench.harness import (
    Row,
    Sample,
    broker_processes,
    cpu_seconds,
    is_smoke,
    suite,
    touch_memory,
)
from loadtest.bench.speed import SIZE, broker
from tailrace._protocol.limits import GIB
from tailrace.tuning import trials

_CLIENTS = _JAVA, _CONFLUENT = "Java", "confluent-kafka"
_WAYS = {"to": "produces", "from": "consumes"}
_RECORDS = {_JAVA: 2.5e6, _CONFLUENT: 3e6}
_WARM_UP_REQUESTS = 10_000
_REPORT_MS = 50
_COPY_SECONDS = 600
_SYNCED = {"flush.messages": "1"}
"""With this topic config, Kafka syncs each batch before it acknowledges that."""


def _count(client: str, scale: float) -> int:
    return max(java_peer.LEAST_RECORDS, int(_RECORDS[client] * scale))


def _report_ms(scale: float) -> int:
    return max(1, int(_REPORT_MS * scale))


def _produce(
    address: str, client: str, topic: str, scale: float, configs: Mapping[str, str] | None = None
) -> float:
    """Make the topic, and return the millions of acks a second."""
    count = _count(client, scale)
    kafka_peer.create_topic(address, topic, configs)
    touch_memory(GIB * scale)
    if client == _JAVA:
        return java_peer.produce(address, topic, count, SIZE, _report_ms(scale)) / 1e6
    return kafka_peer.produce(count - 1, SIZE, address, topic) / 1e6


def _consume(address: str, client: str, scale: float) -> float:
    """Return the millions of records a second, from the topic that the client has written."""
    count = _count(client, scale)
    if client == _JAVA:
        return java_peer.consume(address, client, count, _report_ms(scale)) / 1e6
    return kafka_peer.consume(address, client, count, kafka_peer.EAGER) / 1e6


def _with_defaults(
    name: str, address: str, pid: int, launched_at: float, scale: float
) -> Iterator[Sample]:
    """Give a broker that has just started the load that both get, and then read its memory."""
    yield f"{name}, start", kafka_peer.first_ack(address, "first") - launched_at
    kafka_peer.warm_up(address, max(1, int(_WARM_UP_REQUESTS * scale)), SIZE)
    processes = broker_processes(pid)
    for client, way in product(_CLIENTS, _WAYS):
        before = cpu_seconds(processes), sum(os.times()[:4])
        if way == "to":
            yield f"{client} to {name}", _produce(address, client, client, scale)
        else:
            yield f"{client} from {name}", _consume(address, client, scale)
        own, clients = cpu_seconds(processes) - before[0], sum(os.times()[:4]) - before[1]
        yield f"{client} {way} {name}, CPU", 100 * own / (own + clients)
    yield f"{name}, memory", sum(map(own_megabytes, processes))


def _serve_until_first_ack() -> float:
    """Return the seconds from the launch of `tailrace serve` to a Kafka client's first ack."""
    address = f"127.0.0.1:{(port := servers.free_port())}"
    with tempfile.TemporaryDirectory() as folder:
        command = [str(servers.TAILRACE), "serve", "--data-dir", folder]
        command += "--listen", "tcp://127.0.0.1:0", "--set", f"kafka_listen={address}"
        launched_at = time.perf_counter()
        with servers.running(command, port):
            return kafka_peer.first_ack(address, "first") - launched_at


def _copy(address: str, topic: str, count: int, scale: float) -> float:
    """Return the millions of records a second, from the command's start to its end."""
    with broker() as running:
        command = servers.TAILRACE, "copy", f"kafka://{address}", running.url, "--topic", topic
        touch_memory(GIB * scale)
        started = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True, timeout=_COPY_SECONDS)
        seconds = time.perf_counter() - started
        if done.returncode:
            raise trials.MiscountError(f"the copy failed: {done.stderr[-2000:]}")
        trials.consume(running.url, topic, count)
    return count / seconds / 1e6


@suite(
    "same-client",
    *(
        Row(
            f"{client} produces, {how}",
            "M/s",
            f"{client} to Tailrace",
            f"{client} to {peer}",
            at_least=aim,
        )
        for how, peer, aim in (
            ("both brokers syncing", "Kafka, synced", 1.5),
            ("only Tailrace syncing", "Kafka", 1),
        )
        for client in _CLIENTS
    ),
    *(
        Row(f"{each} consumes", "M/s", f"{each} from Tailrace", f"{each} from Kafka", at_least=1)
        for each in _CLIENTS
    ),
    *(
        Row(
            f"The broker's share of the CPU time while {client} {verb}",
            "%",
            f"{client} {way} Tailrace, CPU",
            f"{client} {way} Kafka, CPU",
        )
        for client, (way, verb) in product(_CLIENTS, _WAYS.items())
    ),
    Row("From the start to the first ack", "s", "serve, start", "Kafka, start", at_most=0.2),
    Row("the same, by `EmbeddedBroker`", "s", "Tailrace, start", "Kafka, start"),
    Row("Memory after the load", "MB", "Tailrace, memory", "Kafka, memory", at_most=0.5),
    Row("`tailrace copy` from Kafka", "M/s", "copy", f"{_CONFLUENT} from Kafka", at_least=0.7),
    Row("Consuming, and only reading each field", "M/s", "fields", f"{_CONFLUENT} from Kafka"),
    rounds=3,
)
def _same_client(scale: float) -> Iterator[Sample]:
    yield "serve, start", _serve_until_first_ack()
    launched_at = time.perf_counter()
    with broker() as ours:
        yield from _with_defaults("Tailrace", ours.bootstrap_servers, ours.pid, launched_at, scale)
    with apache_kafka.node(quick=is_smoke(scale)) as (address, pid, launched_at):
        yield from _with_defaults("Kafka", address, pid, launched_at, scale)
        os.sync()  # Or the runs that sync would share the disk with what Kafka has left unsynced.
        for client in _CLIENTS:
            rate = _produce(address, client, f"{client}-synced", scale, _SYNCED)
            yield f"{client} to Kafka, synced", rate
        yield "copy", _copy(address, _CONFLUENT, count := _count(_CONFLUENT, scale), scale)
        rate = kafka_peer.consume(address, _CONFLUENT, count, kafka_peer.EAGER, reads_fields=True)
        yield "fields", rate / 1e6
