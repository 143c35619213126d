"""Tiering, with real brokers and a real MinIO behind a proxy that fails."""

import contextlib
import json
import os
import shutil
import signal
import threading
import time
from datetime import UTC, datetime

import psutil
import pytest

import tailrace
from tailrace._protocol.limits import MIB
from tailrace._tools import ToolAdmin
from tailrace.broker.cli import options
from tailrace.workers import durable
from tailrace.workers.tier.documents import TierManifest
from tests.support import cli, gone, info, produce, records, values, wait_until
from tests.tier.site import EVICTED, numbered, status
from tests.workers.log import flip

pytestmark = pytest.mark.slow


def test_the_past_comes_from_the_bucket_and_the_tail_from_the_disk(site, faults):
    seen = []
    faults.rule = lambda request, _: seen.append(request[:2])
    url = site.start(tier_object_bytes="20MiB", tier_max_delay_ms="1h").url
    site.admin.create_topic("t", tiered=True, local_retention_bytes="1MiB")
    sent = [os.urandom(5000) for _ in range(5000)]
    produce(url, "t", sent, timestamps_ms=range(0, 50_000, 10))
    wait_until(lambda: site.on_disk("t") < 8 * MIB)
    assert [20 * MIB <= size < 22 * MIB for size in site.keys("objects").values()] == [True]
    assert sum("partNumber" in path for _, path in seen) == 3
    assert values(url, "t") == sent
    assert values(url, "t", start=1234, fetch_bytes=20_000)[:3] == sent[1234:1237]
    offsets = [site.admin.offset_at("t", 0, ms) for ms in (0, 20_005, 49_990, 49_991)]
    assert offsets == [0, 2001, 4999, None]
    assert records(url, "t", start=datetime.fromtimestamp(30, UTC))[0].offset == 3000
    found = status(url)
    assert 2 * MIB < found["backlog_bytes"] == found["topics"]["t"]["backlog_bytes"] < 5 * MIB
    assert b"in bucket" in cli("tier", "status", url=url).stdout


def test_one_object_holds_all_of_a_workers_partitions(site):
    broker = site.start(workers=2, tier_max_delay_ms="1h")
    site.admin.create_topic("t", partitions=40, tiered=True)
    produce(broker.url, "t", numbered(0, 1000), keys=numbered(0, 1000))
    broker.close()  # A clean stop uploads the backlog.
    assert len(site.keys("objects")) == len(site.keys("manifests")) == 2
    assert (
        sum(p["end_offset"] for p in json.loads(site.tier("status", "x").stdout)["partitions"])
        == 1000
    )


def test_retention_trimming_and_deletion_reach_the_bucket(site):
    url = site.start(workers=2).url
    site.admin.create_topic("t", **EVICTED)
    for n in range(3):
        produce(url, "t", numbered(100 * n, 100 * n + 100))
        site.await_evicted("t")
    site.admin.delete_records("t", 0, 150)
    wait_until(lambda: len(site.keys("objects")) == 2)
    gaps = []
    assert values(url, "t", start=0, on_gap=gaps.append) == numbered(150, 300)
    assert gaps == [tailrace.Gap("t", 0, 0, 149, "trimmed")]
    site.admin.alter_topic("t", retention_bytes=1)
    wait_until(lambda: len(site.keys("objects")) == 1)
    assert values(url, "t") == numbered(200, 300)
    site.admin.delete_topic("t")
    wait_until(lambda: not site.keys("objects"))


def test_a_restore_has_topics_offsets_and_transactions_and_tells_who_went_further(site, faults):
    old = site.start(workers=2)
    url = old.url
    site.admin.create_topic("t", tiered=True, retention_ms="30d")
    site.admin.create_topic("plain")
    produce(url, "plain", [b"v"])
    producer = tailrace.Producer(url, transactional_id="x")
    with contextlib.suppress(ZeroDivisionError), producer.transaction():
        producer.send("t", b"aborted").result()
        raise ZeroDivisionError
    with producer.transaction():
        producer.send_many("t", [b"a", b"b"])
    site.admin.reset_group("g", {("t", 0): 3})
    wait_until(lambda: not status(url)["backlog_bytes"])

    faults.rule = lambda *_: 503
    produce(url, "t", [b"never uploaded"] * 2)
    at_the_end = tailrace.Consumer(url, "t", start="latest")
    at_the_end.__enter__()
    ahead, of_plain = tailrace.Consumer(url, "t"), tailrace.Consumer(url, "plain")
    assert len(list(ahead.read_to_end())) == 4
    (transaction := producer.transaction()).__enter__()
    producer.send("t", b"its first half").result()
    os.kill(old.pid, signal.SIGKILL)
    old.close()
    shutil.rmtree(old.data_directory)

    downloads = []
    faults.rule = lambda r, _: downloads.append(r) if "/objects/" in r.path else None
    restored = site.tier("restore", "new", "--take-over")
    assert json.loads(restored.stdout) == {
        "partitions": [{"topic": "t", "partition": 0, "start_offset": 0, "end_offset": 5}],
        "not_tiered": ["plain"],
    }
    assert 0 < len(downloads) < 10  # Of the coordinators' logs.
    assert not list(site.folder.glob("new/topics/t/0/*.log"))
    site.start("new", workers=3, listen=url)
    with producer, ahead, of_plain, contextlib.closing(at_the_end):
        with pytest.raises(tailrace.FencedError):
            transaction.__exit__(None, None, None)
        assert produce(url, "t", [b"c", b"d", b"e"]).offset == 5
        for reader in (ahead, at_the_end):
            with pytest.raises(tailrace.LogRewoundError):
                reader.poll(60)
        assert [record.value for record in ahead.read_to_end()] == [b"c", b"d", b"e"]
        with pytest.raises(tailrace.UnknownTopicError):
            of_plain.poll(60)
    assert values(url, "t", group="g") == [b"b", b"c", b"d", b"e"]
    assert values(url, "t", isolation="read_uncommitted")[:2] == [b"a", b"b"]
    assert site.admin.describe_topic("t").settings["retention_ms"] == 30 * 86_400_000
    wait_until(lambda: len(site.keys("manifests")) == 3)
    assert b"not tiered, so they come back empty: plain" in restored.stderr
    for flags in ([], ["--take-over"]):
        assert b"not empty" in site.tier("restore", "new", *flags).stderr


def test_a_second_broker_is_refused_and_a_take_over_fences_the_first(local):
    first = local.start()
    with pytest.raises(tailrace.StartupError, match="in use by another broker"):
        local.start("second")
    local.admin.create_topic("t", **EVICTED)
    produce(first.url, "t", [b"a"])
    local.await_evicted("t")
    assert local.tier("restore", "heir", "--take-over").returncode == 0
    produce(first.url, "t", [b"too late"])
    wait_until(lambda: "in use by another" in "".join(status(first.url)["errors"]))
    assert local.on_disk("t")
    heir = local.start("heir")
    assert values(heir.url, "t") == [b"a"]

    produce(heir.url, "t", [b"the heir's"])
    local.await_evicted("t")
    first.close()
    first = local.start()
    assert values(first.url, "t") == [b"a", b"too late"]
    with pytest.raises(tailrace.StorageError, match="offsets 1 to 1, which this broker has other"):
        produce(first.url, "t", [b"v"])
    first.close()
    refused = local.tier("restore", "data", "--take-over")
    assert b"other records from offset 1 on" in refused.stderr
    assert len(local.keys("owners")) == 2
    assert local.tier("detach", "data").returncode == 0
    assert values(local.start(tier_url=None).url, "t") == [b"a", b"too late"]


def test_a_changed_worker_count_keeps_all_and_an_old_copy_of_the_directory_only_reads(local):
    sent = []
    for round_, workers in enumerate((2, 3, 1)):
        broker = local.start(workers=workers)
        local.admin.create_topic("t", partitions=6, exist_ok=True, **EVICTED)
        sent += (more := numbered(100 * round_, 100 * round_ + 100))
        produce(broker.url, "t", more, keys=more)
        local.await_evicted("t")
        assert sorted(values(broker.url, "t")) == sorted(sent)
        wait_until(lambda count=workers: len(local.keys("manifests")) == count)
        broker.close()
        if round_ == 0:
            shutil.copytree(broker.data_directory, local.folder / "copy")
    for workers in (2, 4):
        with local.start("copy", workers=workers) as copy:
            assert "old copy" in status(copy.url)["errors"][0]
            assert sorted(values(copy.url, "t")) == sorted(sent[:100])
    with pytest.raises(tailrace.StartupError, match="no trace"):
        local.start(tier_url=(local.folder / "elsewhere").as_uri())
    local.start(workers=2)
    local.admin.delete_topic("t")
    wait_until(lambda: not local.keys("objects"))


@pytest.mark.parametrize("fault", ["down", "slow", "refusing"])
def test_a_bucket_in_trouble_stalls_no_write_and_no_tail_and_the_backlog_drains(
    site, faults, fault
):
    broker = site.start(workers=1)
    url, over = broker.url, threading.Event()
    site.admin.create_topic("past", **EVICTED)
    site.admin.create_topic("t", **EVICTED)
    produce(url, "past", [b"old"])
    site.await_evicted("past")
    faults.rule = lambda *_: (
        {"down": 0, "refusing": 403}.get(fault) if fault != "slow" else over.wait() and None
    )
    try:
        broker.restart(kill=True)
        with tailrace.Consumer(url, "past", "t", timeout=3) as both:
            for n in range(5):
                produce(url, "t", [b"%d" % n])
                assert [record.value for record in both.poll(60)] == [b"%d" % n]
            with pytest.raises(tailrace.BrokerUnavailableError, match=r"bucket|s3://"):
                both.poll(0)
            found = status(url)
            assert found["topics"]["t"]["backlog_bytes"] == site.on_disk("t") > 0
            assert bool(found["errors"]) == (fault != "slow")
            faults.rule = lambda *_: None
            over.set()
            assert [record.value for record in both.poll(60)] == [b"old"]
    finally:
        over.set()
    site.await_evicted("t")
    assert (status(url)["errors"], len(values(url, "t"))) == ([], 5)


def test_one_failed_upload_among_many_leaves_no_hole_and_evicts_nothing_early(site, faults):
    url, uploads, held = site.start(workers=1, tier_object_bytes="20kB").url, [], threading.Event()

    def fail_the_third(request, _):
        if request.method == "PUT" and "/objects/" in request.path:
            uploads.append(time.monotonic())
            return 400 if len(uploads) >= 3 and not held.is_set() else None
        return None

    faults.rule = fail_the_third
    site.admin.create_topic("t", **EVICTED)
    for n in range(20):
        produce(url, "t", numbered(100 * n, 100 * n + 100))
    wait_until(lambda: len(uploads) > 7)
    assert uploads[7] - uploads[2] > 1  # The pauses grow, though the other requests succeed.
    (partition,) = site.admin.describe_topic("t").partitions
    assert 0 < partition.tiered_offset < 2000
    faults.rule = lambda *_: 0
    assert values(url, "t", start=partition.tiered_offset) == numbered(
        partition.tiered_offset, 2000
    )
    faults.rule = lambda *_: None
    site.await_evicted("t")
    assert values(url, "t") == numbered(0, 2000)


def test_a_kill_at_each_step_of_upload_merge_and_delete_loses_nothing_and_leaves_nothing(
    site, faults
):
    broker, sent = site.start(workers=1), []
    site.admin.create_topic("t", **EVICTED)

    def step_of(request):
        text = request.path + request.body[:2000].decode(errors="replace")
        kind = "manifest" if "/manifests/" in text else "object" if "/objects/" in text else None
        if request.method == "PUT":
            return (
                "put merged"
                if kind == "object" and request.body.count(b"record") > 1
                else f"put {kind}"
            )
        return f"delete {kind}" if request.method in ("POST", "DELETE") else None

    steps = "put object", "put manifest", "delete manifest", "put merged", "delete object"
    for step, afterwards in [(each, when) for each in steps for when in (False, True)]:
        killed, pid = threading.Event(), wait_until(lambda: info(broker.url).workers[0].pid)

        def kill_there(request, forward, step=step, afterwards=afterwards, killed=killed, pid=pid):
            if step_of(request) != step or killed.is_set():
                return None
            if afterwards:
                forward()
            os.kill(pid, signal.SIGKILL)
            killed.set()
            return 0

        faults.rule = kill_there
        while not killed.is_set():
            sent.append(b"record %d" % len(sent))
            produce(broker.url, "t", sent[-1:])
            site.await_tiered("t")  # With no further write to remind it.
    site.await_evicted("t")
    assert values(broker.url, "t") == sent
    wait_until(lambda: len(site.keys("objects")) == status(broker.url)["objects"] < 16)
    assert len(site.keys("manifests")) == 1
    broker.close()
    assert site.tier("restore", "new").returncode == 0
    assert values(site.start("new").url, "t") == sent


def test_a_missing_or_damaged_object_is_a_lost_gap_and_a_missing_bucket_is_not(local):
    broker = local.start()
    local.admin.create_topic("t", **EVICTED)
    for n in range(4):
        produce(broker.url, "t", numbered(10 * n, 10 * n + 10))
        local.await_evicted("t")
    bucket = local.folder / "bucket"
    bucket.rename(away := local.folder / "away")
    with pytest.raises(tailrace.StorageError, match="no trace"):
        values(broker.url, "t")
    away.rename(bucket)
    missing, flipped, cut, _ = sorted(
        bucket.glob("objects/*"), key=lambda p: int(p.name.split("-")[2])
    )
    missing.unlink()
    flip(flipped, 100)
    os.truncate(cut, 0)
    broker.restart()
    gaps = []
    assert values(broker.url, "t", on_gap=gaps.append) == numbered(30, 40)
    assert gaps == [tailrace.Gap("t", 0, 10 * n, 10 * n + 9, "lost") for n in range(3)]
    assert "offsets 0 to 9 are lost" in local.admin.describe_topic("t").partitions[0].problems


def test_damage_in_a_large_range_costs_one_batch_even_without_its_index(local):
    url = local.start(tier_max_delay_ms="1h", tier_object_bytes="6MB").url
    local.admin.create_topic("t", tiered=True)
    sent = [os.urandom(100_000) for _ in range(60)]
    for value in sent:
        produce(url, "t", [value])
    local.admin.alter_topic("t", **EVICTED)
    local.await_evicted("t")
    (path,) = local.folder.glob("bucket/objects/*")
    flip(path, 3_050_000)
    flip(path, path.stat().st_size - 3)
    gaps = []
    assert values(url, "t", on_gap=gaps.append) == sent[:30] + sent[31:]
    assert gaps == [tailrace.Gap("t", 0, 30, 30, "lost")]


def test_a_clean_stop_during_an_upload_uploads_what_has_come_since(site, faults):
    broker, uploading = site.start(workers=1), threading.Event()
    site.admin.create_topic("t", tiered=True)
    router = psutil.Process(info(broker.url).router_pid)

    def hold_until_the_stop(request, _):
        if "/objects/" in request.path and not uploading.is_set():
            uploading.set()
            wait_until(
                lambda: (
                    gone(router)
                    and (site.folder / "data/topics/t/0/00000000000000000000.log").stat().st_size
                    < 1000
                )
            )

    faults.rule = hold_until_the_stop
    produce(broker.url, "t", [b"first"])
    assert uploading.wait(60)
    produce(broker.url, "t", [b"second"])
    broker.close()
    assert json.loads(site.tier("status", "x").stdout)["partitions"][0]["end_offset"] == 2


def test_a_partition_that_cannot_be_read_shows_and_holds_up_no_other(local):
    broker = local.start(workers=1, tier_object_bytes="2kB")
    produce(broker.url, "bad", numbered(0, 100))
    local.admin.alter_topic("bad", segment_bytes=1)
    produce(broker.url, "bad", [b"in the next segment"])
    broker.restart()
    path = min(local.folder.glob("data/topics/bad/0/*.log"))
    path.rename(away := local.folder / "away")
    path.mkdir()
    local.admin.alter_topic("bad", tiered=True)
    wait_until(lambda: "'bad'" in "".join(status(broker.url)["errors"]))
    local.admin.create_topic("good", **EVICTED)
    produce(broker.url, "good", [b"v"])
    local.await_evicted("good")
    path.rmdir()
    away.rename(path)
    broker.restart()
    local.await_tiered("bad")


def test_an_unfinished_or_old_copy_of_the_bucket_is_refused(local):
    broker, bucket = local.start(workers=2), local.folder / "bucket"
    local.admin.create_topic("t", partitions=2, **EVICTED)
    for n in range(4):
        produce(broker.url, "t", numbered(0, 20), keys=numbered(0, 20))
        local.await_evicted("t")
        if n == 0:
            broker.close()
            shutil.copytree(bucket, local.folder / "old")
            broker = local.start(workers=2)
    broker.close()
    with pytest.raises(tailrace.StartupError, match="old copy of the bucket"):
        local.start(workers=2, tier_url=(local.folder / "old").as_uri())
    shutil.rmtree(bucket / "manifests/1-2-1")
    assert b"no manifest of workers [1]" in local.tier("restore", "new", "--take-over").stderr
    assert len(local.keys("owners")) == 1
    unaccounted = {key for key in local.keys("objects") if key.startswith("objects/1-1-")}
    restored = local.tier("restore", "new", "--partial", "--take-over")
    assert restored.returncode == 0
    assert b"of 't' have no manifest" in restored.stderr
    local.start("new")
    local.admin.delete_topic("t")
    wait_until(lambda: not any(key.startswith("objects/1-0-") for key in local.keys("objects")))
    assert local.keys("objects").keys() >= unaccounted > set()


def test_the_bucket_covers_damage_on_disk_and_is_not_given_up_with_a_lost_folder(local):
    broker = local.start()
    local.admin.create_topic("t", tiered=True)
    produce(broker.url, "t", numbered(0, 100))
    local.await_tiered("t")
    broker.close()
    flip(next(local.folder.glob("data/topics/t/0/*.log")), 500)
    with local.start() as broker:
        assert values(broker.url, "t") == numbered(0, 100)
    for folder in ("topics/t", "in-use"):
        shutil.rmtree(local.folder / "data" / folder)
    with pytest.raises(tailrace.StorageError, match="tier restore"):
        produce(local.start().url, "t", [b"v"])


def test_a_reader_of_many_cold_partitions_downloads_each_chunk_about_once(local):
    broker, value = local.start(workers=1), os.urandom(64_000)
    local.admin.create_topic("t", partitions=32, tiered=True)
    with tailrace.Producer(broker.url) as producer:
        for partition in range(32):
            producer.send_many("t", [value] * 64, partition=partition).result()
    local.admin.alter_topic("t", **EVICTED)
    local.await_evicted("t")
    broker.close()
    manifest = max(local.folder.glob("bucket/manifests/*/*"))
    entries = durable.unpack(manifest.read_bytes(), TierManifest, manifest).entries
    chunks = sum(1 + bool(each.index_bytes) for entry in entries for each in entry.ranges)
    url = local.start(workers=1).url
    assert len(values(url, "t")) == 32 * 64
    status(url)
    with ToolAdmin(url) as admin:
        assert chunks / 2 <= options.reports(admin).workers[0].tier.gets < 1.5 * chunks


def test_the_largest_record_comes_back_from_the_bucket(local):
    url = local.start().url
    local.admin.create_topic("t", max_message_bytes="64MiB", **EVICTED)
    sent = [b"small", os.urandom(64 * MIB), b"small"]
    produce(url, "t", sent)
    local.await_evicted("t")
    assert values(url, "t") == sent


def test_an_embedded_broker_tiers_into_its_own_folder_and_compacts_there(tmp_path, serve):
    with tailrace.EmbeddedBroker(tmp_path / "data") as broker, tailrace.Admin(broker.url) as admin:
        admin.create_topic("t", cleanup_policy="compact", **EVICTED)
        for value in (b"1", b"2"):
            produce(broker.url, "t", [value], keys=[b"k"])
            admin.compact("t")  # It does not wait for tier_max_delay_ms.
        assert values(broker.url, "t") == [b"2"]
        with pytest.raises(tailrace.InvalidSettingError, match="cannot stop being tiered"):
            admin.alter_topic("t", tiered=False)
        with pytest.raises(tailrace.InvalidSettingError, match="ephemeral"):
            admin.create_topic("e", tiered=True, cleanup_policy="ephemeral")
    assert list(tmp_path.glob("data/bucket/objects/*"))
    assert "needs tier_url" in serve().log


def test_a_topic_that_becomes_tiered_uploads_what_it_has(local):
    url = local.start().url
    produce(url, "t", [b"before"])
    local.admin.alter_topic("t", **EVICTED)
    local.await_evicted("t")
    assert values(url, "t") == [b"before"]


def test_a_newer_manifest_is_refused_and_nothing_is_taken_over(local):
    (path := local.folder / "bucket/manifests/1-1-0" / f"{1:020d}").parent.mkdir(parents=True)
    path.write_bytes(durable.pack({"format": 1000, "all else": "is new"}))
    assert b"newer Tailrace" in local.tier("restore", "new", "--take-over").stderr
    assert not local.keys("owners")


@pytest.mark.parametrize("url", ["bucket", "s3://", "http://x/y", "file://data", "s3://k:secret@b"])
def test_a_wrong_url_stops_the_start(url):
    with pytest.raises(tailrace.InvalidSettingError, match="tier_url"):
        tailrace.EmbeddedBroker(tier_url=url)
