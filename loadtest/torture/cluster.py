"""A cluster in network namespaces, under one fault after another. None may lose a record."""

import asyncio
import contextlib
import os
import random
import signal
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from loadtest import namespaces
from loadtest.cluster import Cluster, Node
from loadtest.torture.traffic import PATIENCE_SECONDS, RESTORED, Traffic
from workers.tier.bucket import Bucket
from workers.tier.restore import look

FAULTS = "kill", "pause", "wipe", "flip", "split", "one-way split", "etcd stopped"
_LATER_FAULTS = *FAULTS, "kill worker", "clean stop"
_LONGER_THAN_A_LEASE_SECONDS = 4.5


class _Faults:
    def __init__(self, cluster: Cluster, network: namespaces.Network, dice: random.Random) -> None:
        self._cluster = cluster
        self._network = network
        self._dice = dice

    def inflict(self, fault: str) -> None:
        dice, nodes = self._dice, list(self._cluster.nodes.values())
        victims = dice.sample(nodes, dice.randint(1, len(nodes) // 2))
        if fault in ("wipe", "flip"):  # One at a time, and only where there are other copies.
            self._cluster.await_settled()
            del victims[1:]
        with contextlib.ExitStack() as stack:
            if fault == "etcd stopped":
                stack.enter_context(self._without_etcd())
            for node in victims:
                stack.enter_context(self._hurt(fault, node, [n for n in nodes if n not in victims]))
            if fault not in ("flip", "kill worker"):
                time.sleep(dice.choice([1.0, _LONGER_THAN_A_LEASE_SECONDS]))
        for node in victims:
            node.await_ready()

    @contextlib.contextmanager
    def _without_etcd(self) -> Iterator[None]:
        etcd = self._cluster.etcd
        killed = self._dice.random() < 0.5
        etcd.close() if killed else etcd.process.send_signal(signal.SIGSTOP)
        yield
        etcd.start() if killed else etcd.process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def _hurt(self, fault: str, node: Node, others: list[Node]) -> Iterator[None]:
        dice, network = self._dice, self._network
        with contextlib.ExitStack() as stack:
            if fault in ("kill", "wipe", "clean stop"):
                {"kill": node.kill, "wipe": node.wipe, "clean stop": node.stop}[fault]()
                stack.callback(node.launch, workers=dice.randint(1, 2))
            elif fault == "pause":
                stack.enter_context(node.paused())
            elif fault == "kill worker":
                dice.choice(node.processes()[1:]).kill()
            elif fault == "flip":
                self._flip(node)
            elif fault == "split":
                for other in others:
                    stack.enter_context(network.dropping(node.id, network.address(other.id)))
                    stack.enter_context(network.dropping(other.id, network.address(node.id)))
                if dice.random() < 0.5:
                    stack.enter_context(
                        network.dropping(node.id, namespaces.HUB, self._cluster.etcd.port)
                    )
            elif fault == "one-way split":
                outward = dice.random() < 0.5
                for other in others:
                    a, b = (node, other) if outward else (other, node)
                    stack.enter_context(network.dropping(a.id, network.address(b.id), b.port))
            yield

    def _flip(self, node: Node) -> None:
        logs = [Path(at, n) for at, _, names in os.walk(node.data / "copies") for n in names]
        logs = [path for path in logs if path.suffix == ".log"]
        for path in self._dice.sample(logs, min(len(logs), 20)):
            with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
                if content := file.read().rstrip(b"\0"):
                    file.seek(at := self._dice.randrange(len(content)))
                    file.write(bytes([content[at] ^ 0x10]))


def _await_bucket(traffic: Traffic, url: str) -> list[str]:
    topics = map(traffic.admin.describe_topic, RESTORED)
    ends = {(t.id, p.id, p.end_offset) for t in topics for p in t.partitions if p.end_offset}
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        entries = asyncio.run(look(Bucket(url))).entries
        if ends <= {(each.topic_id, each.partition, each.end_offset) for each in entries}:
            return []
        time.sleep(0.2)
    return ["the bucket did not catch up"]


def run(seed: int, seconds: float, nodes: int) -> tuple[list[str], dict[str, int]]:
    """For that long at least, and until each of FAULTS has come. Inside `namespaces.inside`."""
    dice = random.Random(seed)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        network, bucket = namespaces.Network(stack), (folder / "bucket").as_uri()
        cluster = Cluster(
            folder,
            stack,
            network,
            log_retention_check_interval_ms="1s",
            cluster_repair_delay_ms="2s",
            scrub_interval_ms="3s",
            tier_url=bucket,
            tier_object_bytes=200_000,
            tier_max_delay_ms="1s",
        )
        cluster.add(range(1, nodes + 1))
        traffic, faults = (
            Traffic(cluster.url, seed, dice, stack, 0.15),
            _Faults(cluster, network, dice),
        )
        due, deadline = dice.sample(FAULTS, len(FAULTS)), time.monotonic() + seconds
        while due or time.monotonic() < deadline:
            time.sleep(dice.uniform(0.5, 2))
            traffic.transforms.revive()
            traffic.counts[fault := due.pop() if due else dice.choice(_LATER_FAULTS)] += 1
            faults.inflict(fault)
        problems = traffic.finish()
        cluster.await_settled()
        problems += _await_bucket(traffic, bucket)
        for node in cluster.nodes.values():
            node.kill()
            if (at := node.log.find("Traceback")) >= 0:
                problems.append(f"node {node.id} met a bug: {node.log[at : at + 3000]}")
        return problems + traffic.check_restore(bucket), traffic.counts
