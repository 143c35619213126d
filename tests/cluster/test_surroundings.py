"""Nodes whose files vanish, or whose clock is wrong."""

import shutil

import pytest

import tailrace
from tests.cluster.support import copies, create, numbered, others
from tests.faketime import FakeTime
from tests.support import produce, remove_in_use, values, wait_until

pytestmark = pytest.mark.slow
DAY = 86_400


@pytest.mark.parametrize("gone", ["copies/*/0", "copies/*/0/*/*.log", "copies/*/0/*/manifest"])
def test_copies_that_vanish_are_made_again_unasked(make_cluster, gone):
    cluster, sent = make_cluster(3), numbered(0, 4, 1000)
    create(cluster, "t", segment_bytes=2500)
    for value in sent:
        produce(cluster.url, "t", [value])
    victim = others(cluster, cluster.sequencer("t"))[0]
    paths = wait_until(lambda: [each[victim] for each in copies(cluster, "t").values()])
    topic = paths[0].parents[2]
    for path in list(topic.glob(gone.removeprefix("copies/*/"))):
        remove_in_use(path)
    remove_in_use(victim.data / "seals" / topic.name)
    wait_until(lambda: all(p.exists() and p.with_name("manifest").exists() for p in paths))
    assert "was removed, moved or replaced" in victim.log
    assert (victim.data / "seals" / topic.name / "0").exists()
    cluster.await_settled()
    assert [each[victim].read_bytes() for each in copies(cluster, "t").values()] == [
        each[cluster.sequencer("t")].read_bytes() for each in copies(cluster, "t").values()
    ]
    assert values(cluster.url, "t") == sent


def test_a_node_whose_directory_is_replaced_counts_for_no_ack(make_cluster):
    cluster = make_cluster(2, default_replicas=2)
    produce(cluster.url, "t", [b"a"])
    victim = others(cluster, cluster.sequencer("t"))[0]
    shutil.copytree(victim.data.rename(victim.data.with_name("aside")), victim.data)
    wait_until(lambda: "is damaged" in victim.log)
    with (
        pytest.raises(tailrace.TailraceError),
        tailrace.Producer(cluster.url, delivery_timeout=3) as producer,
    ):
        producer.send("t", b"b").result()


def test_a_node_that_joins_with_a_wrong_clock_removes_nothing(make_cluster, need, tmp_path):
    cluster = make_cluster(2, default_replicas=2, log_retention_check_interval_ms=100)
    create(cluster, "t", partitions=6)
    for partition in range(6):
        produce(cluster.url, "t", [b"kept"], partition=partition)
    node = cluster.nodes[3] = cluster.node(3)
    node._prefix = FakeTime(need("libfaketimeMT.so.1"), tmp_path / "faketime", 8 * DAY).prefix
    node.start()
    cluster.await_settled()
    create(cluster, "probe", partitions=6, retention_bytes=1, segment_bytes=1)
    for partition in 2 * list(range(6)):
        produce(cluster.url, "probe", [b"v"], partition=partition)
    wait_until(lambda: "retention removed" in node.log)
    assert node in [cluster.sequencer("t", partition) for partition in range(6)]
    assert values(cluster.url, "t") == [b"kept"] * 6
    assert "this machine's clock is 8 days, 0:00:00 ahead of most nodes'" in node.log
