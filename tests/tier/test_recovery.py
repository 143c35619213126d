"""Drills, old copies of a data directory, and leaving a bucket."""

import json
import os
import shutil

import pytest

import tailrace
from tests.support import cli, produce, values, wait_until
from tests.tier.site import EVICTED, numbered, status
from tests.workers.log import flip


def tier_each(site, url, topic, sent):
    """One object for each value."""
    for value in sent:
        produce(url, topic, [value])
        site.await_evicted(topic)


@pytest.mark.slow
def test_a_drill_needs_no_right_to_write_and_can_take_over_later(site, faults, serve):
    owner = site.start(workers=2)
    site.admin.create_topic("t", **EVICTED)
    site.admin.create_topic("plain")
    tier_each(site, owner.url, "t", [b"a"])
    site.admin.reset_group("g", {("t", 0): 1})
    owner.close()

    writes = []
    faults.rule = lambda r, _: None if r.method in ("GET", "HEAD") else writes.append(r) or 403
    restored = site.tier("restore", "drill")
    assert restored.returncode == 0
    assert b"come back empty: plain" in restored.stderr
    assert b"UPLOAD NOTHING" in restored.stderr
    drill = serve(*(f"--set={key}={value}" for key, value in site.settings.items()), data="drill")
    produce(drill.url, "t", [b"b"])
    assert values(drill.url, "t") == [b"a", b"b"]
    shown = cli("tier", "status", "--check", url=drill.url)
    assert (shown.returncode, shown.stdout.split()[:2]) == (1, [b"uploads", b"NONE:"])
    assert "UPLOADS NOTHING" in drill.log
    assert drill.stop() == 0
    assert writes == []

    faults.rule = lambda *_: None
    with site.start(workers=2) as owner:
        assert cli("tier", "status", "--check", url=owner.url).returncode == 0
    taken = site.tier("restore", "drill", "--take-over")
    assert taken.returncode == 0, taken.stderr
    assert b"come back empty: plain" in taken.stderr
    with site.start("drill") as heir:
        site.await_evicted("t")
        assert (status(heir.url)["errors"], values(heir.url, "t", group="g")) == ([], [b"b"])
    assert b"owns" in site.tier("restore", "drill", "--take-over").stderr
    assert json.loads(site.tier("status", "x").stdout)["partitions"][0]["end_offset"] == 2


@pytest.mark.slow
def test_a_drill_follows_what_the_owner_merges_and_trims_and_says_what_it_cannot(local):
    owner, sent = local.start(workers=1), numbered(0, 40)
    admin = local.admin
    for name in ("merged", "trimmed", "deleted"):
        admin.create_topic(name, **EVICTED)
    admin.create_topic("compacted", cleanup_policy="compact", **EVICTED)
    produce(owner.url, "compacted", [b"old"], keys=[b"k"])
    local.await_evicted("compacted")
    tier_each(local, owner.url, "deleted", sent[:1])
    tier_each(local, owner.url, "trimmed", sent[:2])
    with tailrace.Producer(owner.url, transactional_id="x") as producer, producer.transaction():
        producer.send("merged", sent[0])
    tier_each(local, owner.url, "merged", sent[1:3])
    wait_until(lambda: not status(owner.url)["backlog_seconds"])
    assert local.tier("restore", "drill").returncode == 0
    last = max(local.keys("objects"), key=lambda key: int(key.split("-")[2]))

    admin.delete_topic("deleted")
    admin.delete_records("trimmed", 0, 1)
    produce(owner.url, "compacted", [b"new"], keys=[b"k"])
    admin.compact("compacted")
    tier_each(local, owner.url, "merged", sent[3:])
    assert cli("tier", "purge", url=owner.url).returncode == 0
    wait_until(lambda: last not in local.keys("objects"))

    drill, gaps = local.start("drill", workers=1), []
    assert values(drill.url, "merged") == sent[:3]
    assert values(drill.url, "trimmed", start=0, on_gap=gaps.append) == sent[1:2]
    assert gaps == [tailrace.Gap("trimmed", 0, 0, 0, "trimmed")]
    for name in ("deleted", "compacted"):
        with pytest.raises(tailrace.StorageError, match=f"the broker that owns .* has {name}"):
            values(drill.url, name)
    assert status(drill.url)["lost"] == []
    drill.close()

    detached = local.tier("detach", "drill")
    assert [each["topic"] for each in json.loads(detached.stdout)["lost"]] == ["deleted"]
    url = local.start("drill", tier_url=None).url
    assert (values(url, "merged"), values(url, "compacted")) == (sent[:3], [b"new"])


@pytest.mark.slow
@pytest.mark.parametrize("way_out", [("restore", "--take-over"), ("detach",)])
def test_a_backup_that_is_older_than_the_bucket_opens_and_catches_up(local, way_out):
    broker = local.start(workers=2)
    local.admin.create_topic("t", tiered=True)
    local.admin.create_topic("quiet", **EVICTED)
    for name in ("t", "quiet", "plain"):
        produce(broker.url, name, [b"backed up"])
    local.await_evicted("quiet")
    broker.close()
    shutil.copytree(local.folder / "data", local.folder / "backup")
    with local.start(workers=2) as broker:
        local.admin.create_topic("later", tiered=True)
        for name in ("t", "later"):
            produce(broker.url, name, [b"tiered since"])
        local.admin.reset_group("g", {("t", 0): 1})
    shutil.rmtree(local.folder / "data")

    untouched = local.keys("")
    with local.start("backup", workers=2) as broker:
        for name in ("t", "quiet", "plain"):
            assert values(broker.url, name) == [b"backed up"]
        with pytest.raises(tailrace.StorageError, match="offsets 1 to 1, which this broker lacks"):
            produce(broker.url, "t", [b"a second value"])
        for name in ("quiet", "plain"):
            produce(broker.url, name, [b"new"])
        assert status(broker.url)["read_only"]
    assert local.keys("") == untouched

    done = local.tier(way_out[0], "backup", *way_out[1:])
    assert done.returncode == 0, done.stderr
    assert list(local.folder.glob("backup/replaced/*/topics/t/0/*.log"))
    fresh = {"tier_url": (local.folder / "fresh").as_uri()} if way_out[0] == "detach" else {}
    url = local.start("backup", **fresh).url
    assert produce(url, "t", [b"next"]).offset == 2
    assert values(url, "t") == [b"backed up", b"tiered since", b"next"]
    assert values(url, "t", group="g") == [b"tiered since", b"next"]
    assert values(url, "later") == [b"tiered since"]
    local.await_evicted("quiet")
    assert values(url, "quiet") == values(url, "plain") == [b"backed up", b"new"]
    assert status(url)["errors"] == []


@pytest.mark.slow
def test_a_pulled_backup_opens_with_its_brokers_settings_or_with_a_new_prefix(local):
    with local.start(workers=1) as broker:
        local.admin.create_topic("t", tiered=True)
        for name in ("t", "plain"):
            produce(broker.url, name, [b"backed up"])
        assert cli("backup", local.folder / "backup", url=broker.url).returncode == 0
        produce(broker.url, "t", [b"tiered since"])
    with local.start("backup", workers=1) as broker:
        with pytest.raises(tailrace.StorageError, match="which this broker lacks"):
            produce(broker.url, "t", [b"a second value"])
        assert produce(broker.url, "plain", [b"new"]).offset == 1
        assert values(broker.url, "t") == [b"backed up"]
    local.start("backup", workers=1, tier_url=(local.folder / "fresh").as_uri())
    local.admin.alter_topic("t", **EVICTED)
    local.await_evicted("t")


@pytest.mark.slow
def test_status_and_detach_report_what_is_missing_short_or_damaged(local, serve):
    broker, bucket = local.start(workers=1), local.folder / "bucket"
    local.admin.create_topic("t", **EVICTED)
    tier_each(local, broker.url, "t", sent := numbered(0, 5))
    assert local.tier("status", "x", "--check").returncode == 0
    assert b"stop that first" in local.tier("detach", "data").stderr
    objects = sorted(bucket.glob("objects/*"), key=lambda path: int(path.name.split("-")[2]))
    objects[0].unlink()
    os.truncate(objects[1], 70)
    flip(objects[3], 100)

    def lost(done):
        assert done.returncode == 1, done.stderr
        return [(e["first_offset"], e["last_offset"]) for e in json.loads(done.stdout)["lost"]]

    assert lost(local.tier("status", "x", "--check")) == [(0, 0), (1, 1)]
    assert values(broker.url, "t", on_gap=lambda _: None) == [sent[2], sent[4]]
    every = [(0, 0), (1, 1), (3, 3)]
    assert lost(cli("tier", "status", "--check", "--json", url=broker.url)) == every
    broker.close()

    bucket.rename(away := local.folder / "away")
    assert b"check tier_url" in local.tier("detach", "data").stderr
    away.rename(bucket)
    assert lost(local.tier("detach", "data")) == every
    shutil.rmtree(bucket)
    url, gaps = serve().url, []
    assert produce(url, "t", [b"next"]).offset == 5
    assert values(url, "t", on_gap=gaps.append) == [sent[2], sent[4], b"next"]
    assert {gap.reason for gap in gaps} == {"lost"}


@pytest.mark.slow
def test_a_broker_whose_bucket_was_deleted_goes_on_without_what_was_only_there(site):
    with site.start(workers=1) as broker:
        site.admin.create_topic("t", **EVICTED)
        tier_each(site, broker.url, "t", [b"lost"])
        produce(broker.url, "plain", [b"v"])
    site.settings["tier_url"] = "s3://deleted/prefix"
    assert b"add --partial" in site.tier("detach", "data").stderr
    assert len(json.loads(site.tier("detach", "data", "--partial").stdout)["lost"]) == 1
    url = site.start(tier_url=None, tier_endpoint=None).url
    assert (values(url, "plain"), produce(url, "t", [b"v"]).offset) == ([b"v"], 1)


def test_a_segment_whose_object_is_gone_is_uploaded_again_before_it_leaves_the_disk(local):
    with local.start(workers=1) as broker:
        local.admin.create_topic("t", tiered=True)
        produce(broker.url, "t", [b"v"])
    shutil.rmtree(local.folder / "bucket/objects")
    url = local.start(workers=1).url
    local.admin.alter_topic("t", **EVICTED)
    local.await_evicted("t")
    assert values(url, "t") == [b"v"]
