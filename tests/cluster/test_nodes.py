"""Real nodes that join, have one role, sync slowly, or have lost records."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections import Counter

import pytest

import tailrace
from tailrace.workers.api.board import STALLED_SECONDS, Board
from tailrace.workers.api.control import Config
from tailrace.workers.api.settings import BrokerSettings
from tailrace.workers.cluster.etcd import Etcd
from tailrace.workers.cluster.ports import EtcdTransaction
from tailrace.workers.cluster.watchdog import Watchdog
from tests.cluster.support import copies, create, numbered
from tests.support import cli, produce, records, values, wait_until

pytestmark = pytest.mark.slow


def owners(cluster, topic):
    with cluster.admin() as admin:
        (found,) = admin._driver.run(admin._core.metadata([topic])).topics
    return [node for node, _ in found.owners]


def check(cluster):
    """The exit status of `cluster status --check`, and what it says."""
    done = cli("cluster", "status", "--check", url=cluster.url, text=True)
    return done.returncode, done.stdout + done.stderr


def test_a_fourth_node_takes_a_quarter_of_the_logs_and_its_share_of_the_segments(make_cluster):
    cluster = make_cluster(3)
    create(
        cluster, "ring", partitions=60, cleanup_policy="ephemeral", ephemeral_buffer_bytes="2MiB"
    )
    create(cluster, "t", segment_bytes=1)
    with tailrace.Producer(cluster.url) as producer:
        for partition in range(60):
            producer.send("ring", b"v", partition=partition)
        for value in numbered(0, 25):
            producer.send("t", value).result()
    three = owners(cluster, "ring")
    cluster.add([4])
    four = owners(cluster, "ring")
    assert [new for old, new in zip(three, four, strict=True) if old != new] == [4] * 15
    kept = {record.partition for record in records(cluster.url, "ring", on_gap=lambda _: None)}
    assert kept == {partition for partition, node in enumerate(four) if node != 4}

    def is_spread():
        holders = copies(cluster, "t").values()
        moved = sum(cluster.nodes[4] in each for each in holders)
        return moved >= 6 and {len(each) for each in holders} == {3}

    wait_until(is_spread)
    cli("cluster", "drain", 2, url=cluster.url, check=True)
    assert cluster.nodes[2].stop() == 0
    assert cli("cluster", "remove", 2, url=cluster.url).stderr == b"Removed node 2.\n"
    left = owners(cluster, "ring")
    assert {old for old, new in zip(four, left, strict=True) if old != new} == {2}
    assert Counter(left) == {1: 20, 3: 20, 4: 20}
    assert values(cluster.url, "t") == numbered(0, 25)


def test_nodes_keep_to_their_roles_and_a_loss_fails_the_check_until_it_is_seen(make_cluster, need):
    cluster = make_cluster(0, default_replicas=1, cluster_lease_ms="4500ms")
    for number, roles in enumerate(("sequencer", "storage", "storage"), 1):
        cluster.nodes[number] = cluster.node(number)
        cluster.nodes[number].launch(node_roles=roles)
    for node in cluster.nodes.values():
        node.await_ready()
    cluster.await_settled()
    etcdctl = [need("etcdctl"), "--endpoints", cluster.etcd.url]
    live = subprocess.check_output([*etcdctl, "get", "/tailrace/map/live/1", "--write-out", "json"])
    lease = f"{json.loads(live)['kvs'][0]['lease']:x}"
    assert b"TTL(5s)" in subprocess.check_output([*etcdctl, "lease", "timetolive", lease])
    with pytest.raises(tailrace.InvalidSettingError, match="the cluster has 2"):
        create(cluster, "t", replicas=3)
    create(cluster, "two", partitions=4, replicas=2)
    produce(cluster.url, "two", numbered(0, 20), keys=numbered(0, 20))
    assert len(values(cluster.url, "two", group="g")) == 20
    shown = [(n.roles, bool(n.sequencers), bool(n.copies)) for n in cluster.status().nodes]
    assert shown == [("sequencer", True, False), *[("storage", False, True)] * 2]
    assert b"last sequencer" in cli("cluster", "drain", 1, url=cluster.url).stderr
    assert b"only 1 nodes" in cli("cluster", "drain", 2, url=cluster.url).stderr
    with cluster.admin() as admin:
        admin.delete_topic("two")

    spare, doomed = cluster.nodes[2], cluster.nodes[3]
    spare.stop()
    with pytest.raises(tailrace.StartupError, match="node_roles cannot be"):
        spare.start(node_roles="witness")
    for topic in ("kept", "trimmed"):
        produce(cluster.url, topic, numbered(0, 10))
    assert check(cluster)[0] == 1
    spare.start(node_roles="storage")
    cluster.await_settled()
    doomed.kill()
    wait_until(lambda: "node 3 is down" in check(cluster)[1])
    wait_until(lambda: not cli("cluster", "declare-lost", 3, url=cluster.url).returncode)
    for topic in ("kept", "trimmed"):
        produce(cluster.url, topic, [b"after"])
        assert values(cluster.url, topic, on_gap=lambda _: None) == [b"after"]
    lost = {each.topic for each in cluster.await_settled().lost}
    status, said = check(cluster)
    assert lost >= {"kept", "trimmed"}
    assert (status, "0 to 9" in said, f"lost ranges: {len(lost)} " in said) == (1, True, True)
    with cluster.admin() as admin:
        admin.delete_records("trimmed", 0, 10)
    assert b"no topic 'typo'" in cli("cluster", "acknowledge-loss", "typo", url=cluster.url).stderr
    for topic in lost - {"trimmed"}:
        assert b"Acknowledged" in cli("cluster", "acknowledge-loss", topic, url=cluster.url).stderr
    cluster.nodes[1].kill()
    cluster.nodes[1].start()
    cluster.await_settled()
    done = cli("cluster", "status", "--check", "--json", url=cluster.url, check=True)
    assert [each for each in json.loads(done.stdout)["lost"] if each["topic"][0] != "_"] == [
        {"topic": "kept", "partition": 0, "first_offset": 0, "last_offset": 9, "acknowledged": True}
    ]


@contextlib.contextmanager
def slow_syncs(strace, node, seconds):
    with tailrace.Admin(node.url) as admin:
        pids = [f"--attach={worker.pid}" for worker in admin.info().workers]
    calls = "fsync,fdatasync,syncfs"
    delay = f"--inject={calls}:delay_enter={seconds}s"
    command = [strace, "-f", "-o", "/dev/null", f"--trace={calls}", delay, *pids]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
        try:
            if "attached" not in (greeting := tracer.stderr.readline()):
                pytest.skip(f"strace cannot attach; run this as root: {greeting}")
            yield
        finally:
            tracer.send_signal(signal.SIGINT)


def test_a_node_whose_disk_stalls_keeps_its_lease_and_gives_its_logs_up(make_cluster, need):
    cluster = make_cluster(3)
    create(cluster, "t", partitions=6)
    produce(cluster.url, "t", numbered(0, 60), keys=numbered(0, 60))
    etcd = Etcd(BrokerSettings(workers=1, cluster_etcd=cluster.etcd.url))

    def leases():
        return etcd.transact_now(EtcdTransaction(reads=["/tailrace/map/live/"])).found

    before, victim = leases(), cluster.nodes[1]
    with slow_syncs(need("strace"), victim, 3600):
        del cluster.nodes[1]  # So that the others are asked.
        produce(cluster.url, "t", numbered(60, 120), keys=numbered(60, 120))
        assert 1 not in owners(cluster, "t")
        assert sorted(values(cluster.url, "t")) == sorted(numbered(0, 120))
        status, said = check(cluster)
        assert (status, "node 1 has a slow disk" in said) == (1, True)
        assert leases() == before
        assert "killing it" not in victim.log


@pytest.mark.parametrize("spins", [False, True])
def test_a_loop_that_waits_is_vouched_for_and_one_that_spins_is_hung(spins, monkeypatch, tmp_path):
    for module in ("tailrace.workers.api.board", "tailrace.workers.cluster.watchdog"):
        monkeypatch.setattr(f"{module}.PULSE_SECONDS", 0.05)
    monkeypatch.setattr("tailrace.workers.cluster.watchdog.STALLED_SECONDS", 0.1)
    board, settings = Board.create(), BrokerSettings(workers=2, data_directory=str(tmp_path))
    board.beat(slot := 1)
    watchdog = Watchdog(
        Config(settings, 0, "", 1, sorted(os.sched_getaffinity(0)), board.descriptor)
    )
    watchdog.start()

    def is_hung():
        board.beat(0)
        return board.any_hung(2)

    try:
        if spins:
            deadline = time.monotonic() + 60
            while not is_hung():
                assert time.monotonic() < deadline
        else:
            wait_until(lambda: board.silent_seconds(slot) > STALLED_SECONDS + 0.5)
            assert not is_hung()
            assert board.sync_ms(slot) > 1000 * STALLED_SECONDS
    finally:
        watchdog.stop()
