"""confluent-kafka through the Kafka gateway, and the gateway's CPU beside the router's."""

import functools
from collections.abc import Callable, Iterator

import psutil

from loadtest.bench import kafka_peer
from loadtest.bench.harness import Row, Sample, Suite, broker_processes, cpu_seconds, touch_memory
from loadtest.bench.speed import SIZE, broker
from tailrace._limits import GIB, KIB
from tuning import trials


def _rate(scale: float) -> Iterator[Sample]:
    count = int(2e6 * scale)
    with (
        broker() as running,
        trials.scratch_topic(running.url, kafka_peer.MOCK_PARTITIONS) as topic,
    ):
        servers = running.bootstrap_servers
        touch_memory(GIB * scale)
        yield "gateway", kafka_peer.produce(count, SIZE, servers, topic) / 1e6
    touch_memory(GIB * scale)
    yield "into its mock", kafka_peer.produce(count, SIZE) / 1e6


def _cpu(scale: float) -> Iterator[Sample]:
    def cost(module: str, work: Callable[[], object]) -> float:
        front: list[psutil.Process] = [p for p in broker_processes(pid) if module in p.cmdline()]
        touch_memory(GIB * scale)
        before = cpu_seconds(front)
        work()
        return (cpu_seconds(front) - before) / (count * KIB / 1e9)

    count, call = int(5e5 * scale), functools.partial
    with broker() as running:
        url, servers, pid = running.url, running.bootstrap_servers, running.pid
        with trials.scratch_topic(url) as topic:
            yield (
                "in",
                cost("broker.kafka", call(kafka_peer.produce, count - 1, KIB, servers, topic)),
            )
            yield "out", cost("broker.kafka", call(kafka_peer.consume, servers, topic, count))
        with trials.scratch_topic(url) as topic:
            yield (
                "router, in",
                cost("broker.router", call(trials.send_many, url, topic, count, KIB)),
            )
            yield "router, out", cost("broker.router", call(trials.consume, url, topic, count))


SUITES = {
    "kafka": Suite(
        _rate,
        [
            Row(
                "confluent-kafka's `produce`, synced",
                "M/s",
                "gateway",
                "into its mock",
                at_least=0.8,
            )
        ],
    ),
    "kafka-cpu": Suite(
        _cpu,
        [
            Row("The gateway's CPU, producing 1 KiB", "s/GB", "in", "router, in", at_most=1.5),
            Row("The gateway's CPU, consuming 1 KiB", "s/GB", "out", "router, out", at_most=1.5),
        ],
    ),
}
