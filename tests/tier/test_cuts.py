"""A restore from the bucket is one consistent cut."""

import asyncio
import shutil

import pytest

import tailrace
from tailrace.workers.api.data_directory import DataDirectory
from tailrace.workers.tier import restore
from tailrace.workers.tier.bucket import Bucket
from tests.backup.support import back_up, check_pipelines, committed_values, pipelines
from tests.cluster.conftest import make_cluster  # noqa: F401
from tests.support import produce, records, values, wait_until
from tests.tier.site import EVICTED, numbered, status


def transform(url, count, **options):
    with (
        tailrace.Producer(url, transactional_id="pipeline") as producer,
        tailrace.Consumer(url, "in", group="out") as consumer,
        producer.transaction(consumer),
    ):
        for record in wait_until(lambda: consumer.poll(max_records=count)):
            producer.send("out", record.value, **options)


def restored(site, name, *flags):
    done = site.tier("restore", name, *flags)
    assert done.returncode == 0, done.stderr
    return site.start(name, workers=1), done.stderr.decode()


def await_cut(url):
    wait_until(lambda: not status(url)["backlog_seconds"])


@pytest.mark.slow
def test_no_restore_during_traffic_tears_a_transaction_or_puts_a_group_ahead(local):
    url = local.start(workers=2).url
    with pipelines(url, **EVICTED):
        wait_until(lambda: values(url, "twice") and local.keys("cuts"))
        for number in range(3):
            assert local.tier("restore", f"drill-{number}").returncode == 0
    for number in range(3):
        with local.start(f"drill-{number}", workers=1) as drill:
            check_pipelines(drill.url)
    assert len(local.keys("cuts")) <= 2


def test_a_restore_that_loses_a_race_with_the_owner_fetches_nothing_twice(local, monkeypatch):
    url = local.start(workers=1).url
    for topic in ("in", "out"):
        local.admin.create_topic(topic, tiered=True)
    produce(url, "in", numbered(0, 10))
    transform(url, 10)
    await_cut(url)
    asked, read_range = [], restore.read_range

    async def lose_the_second(bucket, info):
        asked.append((info.object, info.position))
        if len(asked) == 2:
            raise restore.MovedError("merged away")
        return await read_range(bucket, info)

    monkeypatch.setattr(restore, "read_range", lose_the_second)
    bucket = Bucket(local.settings["tier_url"], None)
    asyncio.run(restore.restore(bucket, DataDirectory(local.folder / "drill")))
    assert (len(asked) > 2, asked.count(asked[0])) == (True, 1)
    assert values(local.start("drill", workers=1).url, "out") == numbered(0, 10)


@pytest.mark.slow
def test_a_group_is_not_ahead_of_an_output_that_an_open_transaction_holds_back(local):
    broker = local.start(workers=2)
    local.admin.create_topic("in", tiered=True)
    local.admin.create_topic("out", partitions=2, tiered=True)
    produce(url := broker.url, "in", sent := numbered(0, 30))
    transform(url, 10, partition=0)
    await_cut(url)
    with tailrace.Producer(url, transactional_id="slow") as slow, slow.transaction():
        slow.send("out", b"open", partition=0).result()
        transform(url, 10, partition=0)
        transform(url, 10, partition=1)
        produce(url, "out", [b"plain"], partition=1)
        wait_until(lambda: local.admin.describe_topic("out").partitions[1].tiered_offset == 12)
        assert status(url)["backlog_seconds"]
        drill, said = restored(local, "drill")
        whole, _ = restored(local, "whole", "--whole-log")
    assert sorted(values(drill.url, "out")) == sorted([*sent[:10], b"plain"])
    assert committed_values(drill.url, "in", "out").keys() == set(sent[:10])
    assert "10 records of 'out' are left out" in said
    assert set(sent[20:]) <= set(values(whole.url, "out"))

    # The drill's directory goes to the later cut, and a restore of its own bucket stays there.
    drill.close(), broker.close()
    for name in ("drill", "again"):
        with restored(local, name, "--take-over")[0] as owner:
            assert sorted(values(owner.url, "out")) == sorted([*sent, b"open", b"plain"])
            assert committed_values(owner.url, "in", "out").keys() == set(sent)


def test_compaction_takes_no_value_for_the_sake_of_one_that_a_restore_lacks(local):
    url = local.start(workers=1).url
    compacted = {"cleanup_policy": "compact", "segment_bytes": 1, "min_cleanable_dirty_ratio": 0.01}
    for topic in ("state", "plain"):
        local.admin.create_topic(topic, tiered=True, **compacted)
    local.admin.create_topic("held", tiered=True)
    with (
        tailrace.Producer(url, transactional_id="slow") as slow,
        tailrace.Producer(url, transactional_id="quick") as quick,
    ):
        with quick.transaction():
            quick.send("state", b"old", key=b"k")
        await_cut(url)
        with slow.transaction():
            slow.send("held", b"open").result()
            for value in (b"new", b"newer"):
                with quick.transaction():
                    quick.send("state", value, key=b"k")
            local.await_tiered("state")
            for value in (b"1", b"2", b"3"):
                produce(url, "plain", [value], keys=[b"k"])
            wait_until(lambda: b"1" not in values(url, "plain"))
            assert local.tier("restore", "drill").returncode == 0
            shutil.copytree(local.folder / "bucket", local.folder / "copy")
    local.admin.compact("state")
    assert values(url, "state") == [b"newer"]
    drill = local.start("drill", workers=1, tier_url=(local.folder / "copy").as_uri())
    assert [(r.key, r.value) for r in records(drill.url, "state")] == [(b"k", b"old")]


def check_clean_stop(local, url, stop):
    with tailrace.Admin(url) as admin:
        for topic in ("in", "out"):
            admin.create_topic(topic, partitions=3, tiered=True)
    produce(url, "in", sent := numbered(0, 1000), keys=numbered(0, 1000))
    transform(url, 10)
    transformed = values(url, "out")
    stop()
    drill, _ = restored(local, "drill")
    assert sorted(values(drill.url, "in")) == sorted(sent)
    assert values(drill.url, "out") == transformed
    assert committed_values(drill.url, "in", "out").keys() == set(transformed)


def test_a_clean_stop_stores_a_cut(local):
    broker = local.start(workers=2, tier_max_delay_ms=10**9)
    check_clean_stop(local, broker.url, broker.close)


@pytest.mark.slow
@pytest.mark.parametrize("together", [True, False])
def test_a_clusters_clean_stop_uploads_the_backlog(local, make_cluster, together):  # noqa: F811
    cluster = make_cluster(3, tier_url=local.settings["tier_url"], tier_max_delay_ms=10**9)

    def stop():
        for node in cluster.nodes.values() if together else ():
            node.process.terminate()
        assert [node.stop() for node in cluster.nodes.values()] == [0] * 3

    check_clean_stop(local, cluster.url, stop)


@pytest.mark.slow
def test_what_a_take_over_has_left_out_returns_in_no_later_restore_or_backup(local):
    def write(url, value):
        with tailrace.Producer(url, transactional_id="p") as producer, producer.transaction():
            for partition in range(4):
                producer.send("out", value, partition=partition)

    def use_a_copy_of_the_bucket(name):
        shutil.copytree(local.settings["tier_url"].removeprefix("file://"), local.folder / name)
        return (local.folder / name).as_uri()

    with local.start(workers=2) as lost:
        local.admin.create_topic("out", partitions=4, tiered=True)
        local.admin.create_topic("other", tiered=True)
        write(lost.url, b"first")
        await_cut(lost.url)
        with tailrace.Producer(lost.url, transactional_id="slow") as slow, slow.transaction():
            slow.send("other", b"open").result()
            write(lost.url, b"left out")
            local.await_tiered("out")
            back_up(lost.url, local.folder / "backup")
            local.settings |= {"tier_url": use_a_copy_of_the_bucket("second")}
    assert local.tier("restore", "owner", "--take-over").returncode == 0
    before = local.keys("cuts")
    with local.start("owner", workers=2, tier_max_delay_ms=10**9) as owner:
        wait_until(lambda: local.keys("cuts").keys() - before.keys())
        assert local.tier("restore", "drill").returncode == 0
        back_up(owner.url, local.folder / "backup")
    for name in ("drill", "backup"):
        with local.start(name, workers=1) as broker:
            assert values(broker.url, "out") == [b"first"] * 4
