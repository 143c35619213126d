"""Real nodes and a real etcd on loopback, one fault at a time."""

import contextlib
import itertools
import os
import shutil
import signal

import pytest

import tailrace
from loadtest.bench.replication import key_requests
from tailrace import Gap
from tests.cluster.support import copies, create, numbered, others
from tests.support import (
    Raw,
    cli,
    produce,
    producer_batch,
    records,
    remove_in_use,
    stopped,
    values,
    wait_until,
)
from tests.workers.log import batch_spans, flip

pytestmark = pytest.mark.slow


def test_an_ack_survives_a_replicas_restart_and_the_sequencers_death_and_is_stored_once(
    make_cluster,
):
    cluster = make_cluster(3)
    create(cluster, "t")
    sequencer, batch = cluster.sequencer("t"), producer_batch([b"acked"], 77, 0, 0)
    produce(cluster.url, "t", [b"first"])
    with tailrace.Consumer(sequencer.url, "t", group="g", timeout=60) as consumer:
        assert [record.value for record in consumer.poll(60)] == [b"first"]
        consumer.commit()
        with Raw(sequencer.url) as raw:
            assert raw.produce("t", batch) == {"offset": 1}
        (replica := others(cluster, sequencer)[0]).kill()
        replica.launch()
        sequencer.kill()
        cluster.await_settled(repaired=False)
        # The restarted replica may have missed the takeover. A repeat is refused until it counts.
        wait_until(lambda: all("as few as 2" in each.detail for each in cluster.status().problems))
        with Raw(cluster.sequencer("t").url) as raw:  # As if the ack had been dropped.
            assert raw.produce("t", batch) == {"offset": 1}
        produce(cluster.url, "t", [b"last"])
        assert [record.value for record in consumer.read_to_end()] == [b"acked", b"last"]
    assert values(cluster.url, "t", group="g") == [b"acked", b"last"]
    shown = cli("cluster", "status", url=cluster.url).stdout.decode()
    assert "down" in shown
    assert "as few as 2 of 3 copies" in shown


def test_a_copy_that_loses_its_last_ack_in_a_crash_does_not_decide_the_takeover(make_cluster):
    cluster = make_cluster(3)
    for topic in ("flipped", "cut", "unsealed"):
        create(cluster, topic)
    first = cluster.nodes[1]
    for n in range(0, 50, 10):
        for topic in ("flipped", "cut", "unsealed"):
            produce(cluster.url, topic, numbered(n, n + 10))
    paths = [copies(cluster, topic)[0][first] for topic in ("flipped", "cut", "unsealed")]
    for topic in ("flipped", "cut"):
        produce(cluster.url, topic, numbered(50, 60))
    for node in cluster.nodes.values():
        node.kill()
    flip(paths[0], batch_spans(paths[0])[-1][0] + 80)
    os.truncate(paths[1], batch_spans(paths[1])[-1][0])
    (first.data / "seals" / paths[2].parents[2].name / "0").write_bytes(b"damaged")
    first.start()
    wait_until(
        lambda: (
            {p.topic for p in cluster.status().problems if "waits for" in p.detail}
            >= {"cut", "unsealed"}
        )
    )
    for node in others(cluster, first):
        node.launch()
    for topic, count in [("flipped", 60), ("cut", 60), ("unsealed", 50)]:
        assert values(cluster.url, topic, timeout=60) == numbered(0, count)
    cluster.await_settled()


def test_any_two_of_five_nodes_take_writes_and_one_says_why_it_cannot(make_cluster):
    cluster = make_cluster(5)
    create(cluster, "t")
    sequencer = cluster.sequencer("t")
    with tailrace.Producer(cluster.url) as producer:
        producer.send("t", b"on three").result()
        members = [node for node in copies(cluster, "t")[0] if node is not sequencer]
        first, *_ = spares = others(cluster, sequencer, *members)
        for node in [*members, *spares[1:]]:
            node.kill()
        assert producer.send("t", b"on the two that are left").result().offset == 1
    first.kill()
    with (
        pytest.raises(tailrace.DeliveryTimeoutError, match=r"only 1 of .* min_replicas is 2"),
        # The first refusal comes only once the sequencer gives up on the dead node, after 5 to 7 s.
        tailrace.Producer(sequencer.url, delivery_timeout=20) as producer,
    ):
        producer.send("t", b"refused")
    for node in others(cluster, sequencer):
        node.launch()
    assert values(cluster.url, "t", timeout=60)[:2] == [b"on three", b"on the two that are left"]
    cluster.await_settled()


def test_down_is_not_lost_and_destroyed_is_exactly_that_range_for_every_reader(make_cluster):
    cluster = make_cluster(3)
    create(cluster, "t", replicas=1, segment_bytes=1)
    sequencer, sent = cluster.sequencer("t"), 0
    while True:  # Until one in the middle is alone on another node.
        produce(cluster.url, "t", numbered(sent, sent := sent + 10))
        holders = [next(iter(each)) for each in copies(cluster, "t").values()]
        if victims := set(holders[:-1]) - {sequencer, holders[-1]}:
            break
    victim = victims.pop()
    doomed = [10 * n for n, node in enumerate(holders) if node is victim]
    victim.kill()
    with pytest.raises(tailrace.BrokerUnavailableError, match=f"waits for node {victim.id}"):
        values(cluster.url, "t", timeout=6)
    (problem,) = (each for each in cluster.status().problems if each.topic == "t")
    assert problem.state == "waiting"
    victim.start()
    assert values(cluster.url, "t", timeout=60) == numbered(0, sent)

    assert b"is running" in cli("cluster", "declare-lost", victim.id, url=cluster.url).stderr
    victim.stop()
    assert b"still has" in cli("cluster", "remove", victim.id, url=cluster.url).stderr
    assert cli("cluster", "declare-lost", victim.id, url=cluster.url).returncode == 0
    for again in (False, True):
        if again:  # From another sequencer, which has only etcd's word for it.
            sequencer.stop()
            sequencer.start()
        gaps = []
        assert [r.offset for r in records(cluster.url, "t", on_gap=gaps.append)] == [
            n for n in range(sent) if n - n % 10 not in doomed
        ]
        assert gaps == [Gap("t", 0, first, first + 9, "lost") for first in doomed]
    with pytest.raises(tailrace.StartupError, match="declared lost"):
        victim.start()


def test_an_open_segment_that_is_wiped_everywhere_is_lost_up_to_its_ceiling(make_cluster):
    cluster = make_cluster(1, default_replicas=1)
    produce(cluster.url, "t", numbered(0, 10))
    cluster.nodes[1].wipe()
    cluster.nodes[1].start()
    assert produce(cluster.url, "t", [b"after"]).offset == 10**9
    gaps = []
    assert values(cluster.url, "t", on_gap=gaps.append) == [b"after"]
    assert gaps == [Gap("t", 0, 0, 10**9 - 1, "lost")]


def test_damaged_copies_cover_for_each_other_and_are_repaired(make_cluster):
    cluster = make_cluster(3, scrub_interval_ms="1s")
    create(cluster, "t")
    for n in range(5):
        produce(cluster.url, "t", numbered(10 * n, 10 * n + 10, 500))
    for node in cluster.nodes.values():
        node.stop()
    files = {node: next(node.data.glob("copies/*/0/*/*.log")) for node in others(cluster)}
    for batch, (node, path) in enumerate(files.items()):
        spans = batch_spans(path)
        for hit in (batch, 3):
            flip(path, spans[hit][0] + 100)
        node.launch()
    gaps = []
    expected = numbered(0, 30, 500) + numbered(40, 50, 500)
    assert values(cluster.url, "t", on_gap=gaps.append, timeout=60) == expected
    assert gaps == [Gap("t", 0, 30, 39, "lost")]
    wait_until(lambda: all(cli("log", "verify", node.data).returncode == 0 for node in files))
    cluster.await_settled()
    for node in others(cluster)[1:]:
        remove_in_use(files[node].parent)
    gaps.clear()
    assert values(cluster.url, "t", on_gap=gaps.append) == expected
    assert gaps == [Gap("t", 0, 30, 39, "lost")]
    wait_until(
        lambda: cli("log", "dump", "--records", cluster.nodes[1].data).stdout.count(b"\n") == 40
    )


def test_without_etcd_open_segments_take_writes_and_steady_ones_never_ask_it(make_cluster):
    cluster = make_cluster(3)
    create(cluster, "t", segment_bytes="300kB")
    create(cluster, "ring", cleanup_policy="ephemeral")
    with (
        tailrace.Producer(cluster.url, transactional_id="x") as producer,
        tailrace.Consumer(cluster.url, "t", group="g") as consumer,
    ):

        def step(start, size=0):
            with producer.transaction(consumer):
                producer.send_many("t", numbered(start, start + 10, size))
            assert [r.value for r in consumer.read_to_end()] == numbered(start, start + 10, size)

        for n in range(3):
            step(n)
        produce(cluster.url, "ring", [b"before"])
        before = key_requests(cluster.etcd)
        for n in range(50):
            step(n)
        assert key_requests(cluster.etcd) == before > 0

        cluster.etcd.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: not cluster.status().etcd_answers)
        for n in range(10):
            step(n, 10_000)
        produce(cluster.url, "ring", [b"after"])
        assert values(cluster.url, "ring") == [b"before", b"after"]
        assert len(copies(cluster, "t")) == 1
        cluster.etcd.close()
        cluster.etcd.start()
        cluster.await_settled()
        wait_until(lambda: step(0, 10_000) or len(copies(cluster, "t")) > 1)


def test_an_etcd_that_has_lost_its_keys_makes_no_node_drop_anything(make_cluster):
    cluster = make_cluster(1, default_replicas=1)
    (node,), etcd = cluster.nodes.values(), cluster.etcd
    produce(cluster.url, "t", [b"v"])
    etcd.close()
    etcd.folder.rename(saved := etcd.folder.with_name("saved"))
    etcd.start()
    wait_until(lambda: key_requests_or_none(etcd))
    node.stop()
    with pytest.raises(tailrace.StartupError, match="belongs to another cluster"):
        node.start()
    etcd.close()
    shutil.rmtree(etcd.folder)
    saved.rename(etcd.folder)
    etcd.start()
    node.start()
    assert values(cluster.url, "t", timeout=60) == [b"v"]


def key_requests_or_none(etcd):
    with contextlib.suppress(OSError):
        return key_requests(etcd)


def test_a_key_stays_deleted_for_a_replica_that_was_away_past_its_tombstone(make_cluster):
    cluster = make_cluster(3)
    create(cluster, "t", cleanup_policy="compact", delete_retention_ms=0)
    produce(cluster.url, "t", [b"old", b"kept"], keys=[b"k", b"other"])
    sequencer = cluster.sequencer("t")
    (away := others(cluster, sequencer)[0]).stop()
    produce(cluster.url, "t", [None], keys=[b"k"])
    with cluster.admin() as admin:
        admin.compact("t")
    assert [r.key for r in records(cluster.url, "t")] == [b"other"]
    away.start()
    cluster.await_settled()
    for node in others(cluster, away):
        node.stop()
    assert [r.key for r in records(away.url, "t", timeout=60)] == [b"other"]
    wait_until(lambda: b"old" not in cli("log", "dump", "--records", away.data).stdout)


@pytest.mark.parametrize("role", ["member", "sequencer"])
def test_writes_steer_around_a_stopped_worker_which_then_drops_what_has_moved(make_cluster, role):
    cluster = make_cluster(4, cluster_repair_delay_ms="1s")
    for topic in map(str, itertools.count()):  # Until the sequencer is in the copyset.
        create(cluster, topic, partitions=4)
        produce(cluster.url, topic, numbered(0, 100), keys=numbered(0, 100))
        if (sequencer := cluster.sequencer(topic)) in (holders := copies(cluster, topic)[0]):
            break
    victim = sequencer if role == "sequencer" else next(n for n in holders if n is not sequencer)
    with tailrace.Admin(victim.url) as admin, stopped(admin.info().workers[0].pid):
        produce(cluster.url, topic, numbered(100, 200), keys=numbered(100, 200))
        assert sorted(values(cluster.url, topic)) == sorted(numbered(0, 200))
        wait_until(lambda: not (s := cluster.status()).under_replicated and not s.waiting)
        wait_until(lambda: not cluster.status().nodes[victim.id - 1].copies)
    cluster.await_settled()
    wait_until(lambda: victim not in copies(cluster, topic)[0])


def test_a_reader_fetches_a_closed_segment_from_its_copy_and_goes_on_if_that_dies(make_cluster):
    cluster = make_cluster(4)
    create(cluster, "t", replicas=2, segment_bytes="2MB")
    sequencer, sent = cluster.sequencer("t"), 0
    while not (
        away := [n for n, at in list(copies(cluster, "t").items())[:-1] if sequencer not in at]
    ):
        # These fill one segment. It ends before a batch that does not fit, so 200 would not.
        produce(cluster.url, "t", numbered(sent, sent := sent + 190, 10_000))
    assert len(copies(cluster, "t")) <= sent // 180 + 1
    expected, holders = numbered(0, sent, 10_000), list(copies(cluster, "t")[away[0]])

    with Raw(sequencer.url) as raw:
        part = {"topic": "t", "partition": 0, "offset": away[0]}
        (hinted,) = raw.call("fetch", parts=[part | {"detour": True}])["parts"]
        assert hinted["copy"]["url"] in [node.url for node in holders]
        assert raw.call("fetch", parts=[part])["parts"][0]["next_offset"] > away[0]
    assert values(cluster.url, "t") == expected
    with tailrace.Consumer(cluster.url, "t", start=away[0], fetch_bytes=1, timeout=60) as consumer:
        found = consumer.poll(60, max_records=1)
        follower = consumer._core._cursors["t", 0].follower
        next(node for node in holders if node.url == follower.url).kill()
        found += consumer.read_to_end()
    assert [record.value for record in found] == expected[away[0] :]
