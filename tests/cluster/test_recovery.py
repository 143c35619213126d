"""A real etcd is lost or restored, or disks are not mounted, and `cluster recover` follows."""

import contextlib
import itertools
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import tailrace
from tailrace import Gap
from tailrace.workers.api.data_directory import DataDirectory
from tailrace.workers.api.settings import BrokerSettings
from tailrace.workers.cluster import progress
from tailrace.workers.cluster.documents import EtcdKeys
from tailrace.workers.cluster.etcd import Etcd
from tailrace.workers.cluster.ports import EtcdError, EtcdTransaction
from tests.cluster.support import copies, create, numbered, others
from tests.support import ROOT, await_refusal, cli, produce, records, values, wait_until

pytestmark = pytest.mark.slow


def ask(cluster, **transaction):
    etcd = Etcd(BrokerSettings(workers=1, cluster_etcd=cluster.etcd.url))

    def answer():
        with contextlib.suppress(EtcdError):
            return etcd.transact_now(EtcdTransaction(**transaction))

    return wait_until(answer)


def kill_all(cluster):
    for node in cluster.nodes.values():
        node.kill()


def start_all(cluster, nodes=None):
    for node in (nodes := nodes or others(cluster)):
        node.launch()
    for node in nodes:
        node.await_ready()


def replace_etcd(cluster, snapshot=None):
    cluster.etcd.erase(snapshot)
    cluster.etcd.start()


def files(*folders):
    return {path for folder in folders for path in folder.rglob("*") if path.is_file()}


def stored(cluster, bucket):
    """A takeover leaves empty copies, whose removal may have been decided before the restore."""
    logs = files(*(node.data / "copies" for node in cluster.nodes.values()))
    return {path for path in logs if path.suffix == ".log" and path.stat().st_size} | files(bucket)


@pytest.mark.timeout(400)
def test_after_a_restore_nothing_is_acked_or_deleted_until_all_is_recovered(make_cluster, tmp_path):
    bucket = tmp_path / "bucket"
    cluster = make_cluster(
        3, tier_url=bucket.as_uri(), tier_max_delay_ms=100, log_retention_check_interval_ms=100
    )
    create(cluster, "t", segment_bytes=1000)
    create(cluster, "cold", tiered=True, local_retention_bytes=0)
    create(cluster, "ring", cleanup_policy="ephemeral")
    create(cluster, "doomed")
    for topic in ("t", "cold", "doomed"):
        produce(cluster.url, topic, numbered(0, 100))
    cluster.etcd.save(snapshot := tmp_path / "snapshot")

    create(cluster, "late", retention_ms=10**9)
    with cluster.admin() as admin, tailrace.Producer(cluster.url, transactional_id="x") as producer:
        with contextlib.suppress(ZeroDivisionError), producer.transaction():
            producer.send("late", b"aborted").result()
            raise ZeroDivisionError
        with producer.transaction():
            producer.send("late", b"committed")
        for n, topic in itertools.product(range(100, 400, 100), ("t", "cold")):
            produce(cluster.url, topic, numbered(n, n + 100))
        admin.reset_group("g", {("t", 0): 250})
        admin.delete_records("t", 0, 5)
        admin.delete_topic("doomed")
        admin.alter_topic("t", retention_bytes=10**9)
        wait_until(lambda: not copies(cluster, "cold"))
    (mover := cluster.sequencer("ring")).stop()
    mover.start()
    cluster.await_settled()
    ring_offset = produce(cluster.url, "ring", [b"before"]).offset
    revision = ask(cluster, reads=["/"]).revision

    # The restored etcd passes its old revision before any node sees it.
    restarted, *running = others(cluster)
    with running[0].paused(), running[1].paused():
        restarted.kill()
        before = stored(cluster, bucket)
        replace_etcd(cluster, snapshot)
        while ask(cluster, puts=[("/other", b"")]).revision <= revision:
            pass
    wait_until(lambda: all("gone back in time" in node.log for node in running))
    with pytest.raises(tailrace.StartupError, match=r"gone back in time.*cluster recover"):
        restarted.start()

    def send():
        with tailrace.Producer(cluster.url, delivery_timeout=3) as producer:
            producer.send("t", b"refused")

    await_refusal(tailrace.DeliveryTimeoutError, "gone back in time", send)
    with tailrace.Admin(running[0].url, timeout=1) as admin:
        await_refusal(
            tailrace.TailraceError,
            "gone back in time",
            lambda: admin.create_topic("refused", replicas=2),
        )
    assert "gone back in time" in cluster.status().problems[0].detail
    checked = cli("cluster", "status", "--check", url=cluster.url)
    assert (checked.returncode, b"gone back in time" in checked.stderr) == (1, True)
    with pytest.raises(tailrace.StartupError, match="in use"):
        running[0].recover()
    kill_all(cluster)
    assert before <= stored(cluster, bucket)

    assert "Still to be recovered: nodes 1, 3" in cluster.nodes[2].recover()
    with pytest.raises(tailrace.StartupError, match="has yet to be read"):
        cluster.nodes[1].start()
    with ThreadPoolExecutor() as pool:  # All at once, and one of them again.
        said = list(pool.map(lambda node: node.recover(), others(cluster)))
    assert not any("lost" in each.replace("declare-lost", "") for each in said)

    def check(count):
        start_all(cluster)
        with cluster.admin() as admin:
            assert sorted(admin.list_topics()) == ["cold", "late", "ring", "t"]
            assert admin.describe_topic("t").settings["retention_bytes"] == 10**9
            assert admin.describe_topic("late").settings["retention_ms"] == 10**9
        assert values(cluster.url, "late", timeout=60) == [b"committed"]
        for topic, first in [("t", 5), ("cold", 0)]:
            assert produce(cluster.url, topic, numbered(count, count + 10)).offset >= count
            assert values(cluster.url, topic, timeout=60) == numbered(first, count + 10)
        with cluster.admin() as admin:
            assert admin.describe_group("g").partitions[0].committed_offset == 250
        wait_until(lambda: not copies(cluster, "cold"))  # So the bucket takes new manifests.
        cluster.await_settled()
        return produce(cluster.url, "ring", [b"after"]).offset

    assert (later_offset := check(400)) > ring_offset
    replace_etcd(cluster)
    wait_until(lambda: all("lost this cluster's keys" in node.log for node in others(cluster)))
    kill_all(cluster)
    for name in ("catalog", "copies/progress-0"):  # The other disks make up for these.
        (cluster.nodes[1].data / name).write_bytes(b"damaged")
    for node in others(cluster):
        node.recover()
    assert check(410) > later_offset
    assert not files(*(node.data / "aside" for node in others(cluster))) & before


def test_a_log_that_may_be_on_a_disk_that_is_not_back_waits_and_reuses_no_offset(make_cluster):
    cluster = make_cluster(3)
    create(cluster, "safe")
    create(cluster, "t", replicas=1, segment_bytes=1)
    produce(cluster.url, "safe", numbered(0, 10))
    sent = 0
    while True:  # Until the last segment's node has an earlier one too, and not the one before.
        produce(cluster.url, "t", numbered(sent, sent := sent + 10))
        holders = [next(iter(each)) for each in copies(cluster, "t").values()]
        if (away := holders[-1]) in holders[:-2] and holders[-2] is not away:
            break
    kill_all(cluster)
    replace_etcd(cluster)
    (stand_in := cluster.node(9)).data.mkdir()
    stand_in.wipe()
    with pytest.raises(tailrace.StartupError, match="no node to replace"):
        stand_in.start()
    for node in others(cluster, away):
        said = node.recover()
    assert f"Still to be recovered: nodes {away.id}." in said
    start_all(cluster, others(cluster, away))
    assert produce(cluster.url, "safe", [b"next"]).offset == 10
    assert values(cluster.url, "safe") == [*numbered(0, 10), b"next"]
    wait_until(lambda: any(f"only node {away.id}" in p.detail for p in cluster.status().problems))

    assert b"may have copies" in cli("cluster", "remove", away.id, url=cluster.url).stderr
    cli("cluster", "declare-lost", away.id, url=cluster.url, check=True)
    assert produce(cluster.url, "t", [b"after"]).offset == sent - 10 + 10**9
    gaps, kept = [], [n for n in range(sent) if holders[n // 10] is not away]
    assert [r.offset for r in records(cluster.url, "t", on_gap=gaps.append)][:-1] == kept
    assert gaps[-1] == Gap("t", 0, sent - 10, sent - 11 + 10**9, "lost")

    assert "back in the cluster" in away.recover()  # Beside the nodes that run.
    away.start()
    found = values(cluster.url, "t", timeout=60)  # With every disk read, nothing is lost.
    assert found == [*numbered(0, sent), b"after"]

    away.stop()
    assert "lacked nothing" in away.recover()
    away.start()
    assert values(cluster.url, "t", timeout=60) == found
    cluster.await_settled()


def test_a_recovery_waits_only_for_nodes_that_have_ever_stored(make_cluster, tmp_path):
    cluster = make_cluster(1, default_replicas=1, default_min_replicas=1)
    for number in (2, 3):
        cluster.nodes[number] = cluster.node(number)
        cluster.nodes[number].start(node_roles="sequencer")
    first, bare, converted = cluster.nodes.values()
    cluster.etcd.save(snapshot := tmp_path / "snapshot")
    converted.stop()
    converted.start(node_roles=None)
    create(cluster, "t")
    produce(cluster.url, "t", numbered(0, 10))
    listed = lambda: progress.load_all(DataDirectory(first.data))[0].nodes  # noqa: E731
    wait_until(lambda: [node.never_stored for node in listed()] == [False, True, False])
    kill_all(cluster)
    replace_etcd(cluster, snapshot)
    first.recover()
    first.start()
    wait_until(lambda: any("only node 3 can" in p.detail for p in cluster.status().problems))
    converted.recover()
    converted.start()
    assert produce(cluster.url, "t", [b"next"]).offset == 10
    cli("cluster", "declare-lost", bare.id, url=cluster.url, check=True)
    assert ask(cluster, reads=[EtcdKeys("tailrace").awaited]).found == {}
    assert values(cluster.url, "t") == [*numbered(0, 10), b"next"]


def test_a_disk_that_was_not_mounted_is_not_replaced_unasked_and_comes_back(make_cluster, tmp_path):
    tier = {"tier_url": (tmp_path / "bucket").as_uri(), "tier_max_delay_ms": "1h"}
    cluster = make_cluster(1, default_replicas=1, log_retention_check_interval_ms=100, **tier)
    (node,), disk = cluster.nodes.values(), tmp_path / "disk"
    create(cluster, "cold", tiered=True, local_retention_bytes=0)
    for topic in ("t", "cold"):
        produce(node.url, topic, numbered(0, 10))
    with (
        tailrace.Producer(node.url, transactional_id="x") as producer,
        contextlib.suppress(ZeroDivisionError),
        producer.transaction(),
    ):
        producer.send("t", b"aborted").result()
        raise ZeroDivisionError
    with cluster.admin() as admin:
        admin.reset_group("g", {("t", 0): 7})
    node.kill()
    node.data.rename(disk)
    with pytest.raises(tailrace.StartupError, match=r"Is its disk mounted.*--replace-node"):
        node.start()
    with pytest.raises(tailrace.StartupError, match="nothing to recover"):
        node.recover()

    node.wipe()
    node.start(tier_max_delay_ms=100)  # It tiers the loss.
    with cluster.admin() as admin:
        wait_until(lambda: admin.describe_topic("cold").partitions[0].tiered_offset == 10**9)
    assert produce(node.url, "t", [b"meanwhile"]).offset == 10**9
    node.stop()
    node.data.rename(tmp_path / "stand-in")
    disk.rename(node.data)
    with pytest.raises(tailrace.StartupError, match=r"was replaced.*cluster recover"):
        node.start()
    with pytest.raises(tailrace.StartupError, match=r"only copies .* t\b.*recover it too"):
        node.recover()
    stand_in = cluster.nodes[2] = cluster.node(2)
    stand_in.recover(data_directory=tmp_path / "stand-in", tier_max_delay_ms=100)
    start_all(cluster)
    assert values(cluster.url, "t", timeout=60) == [*numbered(0, 10), b"meanwhile"]
    assert values(cluster.url, "t", group="g", timeout=60) == [*numbered(7, 10), b"meanwhile"]
    produce(cluster.url, "cold", [b"after"])
    wait_until(lambda: not copies(cluster, "cold"))
    assert values(cluster.url, "cold") == [*numbered(0, 10), b"after"]


def test_what_the_map_has_only_forgotten_is_moved_aside_and_can_be_brought_back(make_cluster):
    cluster = make_cluster(1, default_replicas=1)
    (node,) = cluster.nodes.values()
    for topic in ("t", "forgotten"):
        create(cluster, topic, segment_bytes=1)
        for n in range(0, 30, 10):
            produce(node.url, topic, numbered(n, n + 10))
    segment = copies(cluster, "t")[10][node].parent
    forgotten = copies(cluster, "forgotten")[0][node].parents[2].name
    node.stop()
    place = "/".join(segment.parts[-3:])
    ask(cluster, deletes=[f"/tailrace/segments/{place}", f"/tailrace/map/topics/{forgotten}"])
    node.start()
    wait_until(lambda: len(list(node.data.glob("aside/*/*.log"))) == 4)
    node.stop()
    node.recover()
    node.start()
    assert values(node.url, "t", timeout=60) == numbered(0, 30)

    node.stop()  # A segment that no disk has is reported, and the last one's offsets stay unused.
    for path in sorted(node.data.glob(f"copies/{segment.parts[-3]}/0/*/*.log"))[1:]:
        shutil.rmtree(path.parent)
    replace_etcd(cluster)
    assert f"{10 + 10**9 - 1}" in node.recover().replace(",", "")
    node.start()
    assert produce(node.url, "t", [b"after"]).offset == 10 + 10**9


@pytest.mark.parametrize("etcd", ["lost", "restored"])
def test_the_disks_of_format_1_are_recovered(make_cluster, tmp_path, etcd):
    with tarfile.open(ROOT / "tests/formats/cluster-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    cluster = make_cluster(0, tier_url=(tmp_path / "bucket").as_uri())
    cluster.nodes = {number: cluster.node(number) for number in (3, 1, 2)}
    if etcd == "restored":
        replace_etcd(cluster, tmp_path / "snapshot")
        with pytest.raises(tailrace.StartupError, match="gone back in time"):
            cluster.nodes[1].start()
    for node in others(cluster):
        assert "No disk" not in (said := node.recover()), said
    start_all(cluster)
    for topic, first in [("t", 100), ("cold", 0)]:
        assert produce(cluster.url, topic, numbered(300, 310)).offset >= 300
        assert values(cluster.url, topic, timeout=60) == numbered(first, 310)
    assert values(cluster.url, "keys", timeout=60) == [b"200"]
    assert values(cluster.url, "late", timeout=60) == [b"committed"]
    assert produce(cluster.url, "ring", [b"v"]).offset > 10**13
    with cluster.admin() as admin:
        assert admin.describe_group("g").partitions[0].committed_offset == 250
        assert admin.describe_topic("keys").settings["cleanup_policy"] == "compact"
