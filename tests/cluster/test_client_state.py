"""What a partition knows of removed tombstones and closed producers moves with it."""

import functools
import os

import pytest

import tailrace
from tests.broker.test_short_lived import close, write_once
from tests.cluster.support import create
from tests.plain_reader import PURGING, PlainReader, check_groups, leave_groups_behind, write
from tests.support import Raw, cli, produce, wait_until

pytestmark = pytest.mark.slow


def test_a_missed_deletion_is_reported_after_founding_a_takeover_and_a_restore(
    make_cluster, tmp_path
):
    tier = {"tier_url": (tmp_path / "bucket").as_uri(), "tier_max_delay_ms": 100}
    cluster = make_cluster(0, **tier)
    first = cluster.nodes[1] = cluster.node(1)
    first.start(cluster_etcd=None)
    with tailrace.Admin(first.url) as admin:
        admin.create_topic("t", tiered=True, **PURGING)
        leave_groups_behind(first.url, admin, "t")
    assert first.stop() == 0
    first.start(cluster_etcd=cluster.etcd.url)
    check_groups(first.url, "t")

    cluster.add([2, 3])
    create(cluster, "u", tiered=True, local_retention_bytes=0, replicas=3, **PURGING)
    sequencer = cluster.sequencer("u")
    with cluster.admin() as admin:
        leave_groups_behind(sequencer.url, admin, "u")
    cluster.await_settled()
    sequencer.kill()
    cluster.await_settled(repaired=False)
    check_groups(url := cluster.sequencer("u").url, "u")

    behind = PlainReader(url, "u", "behind")
    flags = ["--set", f"tier_url={tier['tier_url']}", "--data-dir", tmp_path / "new"]
    create(cluster, "last", tiered=True)
    produce(url, "last", [b"v"])
    wait_until(lambda: b"last" in cli("tier", "status", *flags).stdout)
    for node in cluster.nodes.values():
        node.kill()
    assert cli("tier", "restore", *flags).returncode == 0
    with tailrace.EmbeddedBroker(tmp_path / "new", workers=1, **tier) as restored:
        behind.url = restored.url
        assert behind.read().gaps == [("trimmed", 1, 3)]


def test_a_reader_is_sent_to_a_copy_only_once_it_has_been_told(make_cluster):
    cluster = make_cluster(3)
    create(cluster, "t", replicas=1, min_replicas=1, **PURGING)
    url = cluster.sequencer("t").url
    write(url, "t", doomed=b"0")
    write(url, "t", **{f"k{n}": os.urandom(400_000) for n in range(3)}, doomed=None)

    def fetch(url, **fields):
        with Raw(url) as raw:
            part = {"topic": "t", "partition": 0, "offset": 1, "detour": True}
            return raw.call("fetch", parts=[part | fields])["parts"][0]

    def compacted_onto_another_node():
        write(url, "t", k0=os.urandom(400_000))
        with cluster.admin() as admin:
            admin.compact("t")
        return fetch(url)["copy"]

    hint = wait_until(compacted_onto_another_node)
    told = fetch(url, horizon=0)
    assert (told["gap"], told["copy"], told["horizon"]) == ("trimmed", None, 5)
    assert fetch(url, horizon=5)["copy"] == hint
    assert fetch(hint["url"], horizon=5, segment=hint["segment"])["horizon"] == 5


def test_a_takeover_refuses_no_new_producer_and_knows_the_closed_ones(make_cluster):
    cluster = make_cluster(3)
    create(cluster, "t")

    def store(producer_ids):
        """Each producer's offset is its id, however often the batches are sent."""
        with Raw(cluster.sequencer("t").url) as raw:
            stored = write_once(raw, "t", producer_ids) == list(producer_ids)
            return stored and close(raw, "t", producer_ids[0]) == []

    for first in range(0, 11_000, 500):
        wait_until(functools.partial(store, range(first, first + 500)))
    cluster.sequencer("t").kill()
    cluster.await_settled(repaired=False)
    wait_until(functools.partial(store, [0, 1, 10_500, 11_000]))
