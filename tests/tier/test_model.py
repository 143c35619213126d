"""Tiering in this process, on real files, with a failure or a crash at any bucket request."""

import asyncio
import os
import random
import shutil

import pytest

from tailrace._protocol import wire
from tailrace.workers import durable
from tailrace.workers.api.data_directory import DataDirectory
from tailrace.workers.remote.cache import NotCachedError
from tailrace.workers.tier import restore, upload
from tailrace.workers.tier.bucket import Bucket, BucketError
from tailrace.workers.tier.local_manifests import LocalManifests
from tailrace.workers.tier.service import Tiering
from tests.support import producer_batch
from tests.tailrace.test_kernels import unpacked
from tests.workers.log import Log


class TieredLog(Log):
    def __init__(self, root, bucket, **settings):
        broker = {"tier_url": bucket.as_uri(), "tier_object_bytes": 8000, "tier_max_delay_ms": 0}
        super().__init__(root, partitions=2, broker=broker, tiered=True, **settings)

    def before_recovery(self):
        LocalManifests.prepare(self.directory, 1)
        self.tiering = Tiering(self.owned, self._broker, 0, list(os.sched_getaffinity(0)))

    def drain(self):
        self.tiering._writer._collect_at = 0
        for _ in range(1000):
            if self.run(self.tiering.take_turn()):
                return
            self.tiering._writer._collect_at = 0
        raise AssertionError("tiering never comes to rest")

    def records(self, number):
        """As (offset, key, value)."""

        async def read_all(partition):
            found, offset, loaded = [], partition.start_offset, asyncio.Event()
            while offset < partition.stable_offset:
                try:
                    read = await partition.read(offset, 0, 3000)
                except NotCachedError as cold:
                    loaded.clear()
                    cold.load(loaded)
                    await loaded.wait()
                    continue
                assert not read.part.gap
                found += [(row[2], row[4], row[5]) for row in unpacked(read.batches, offset=offset)]
                offset = read.part.next_offset
            return found

        return self.run(read_all(self.partition(number)))


class Flaky:
    """Fails requests before or after they take effect."""

    def __init__(self, monkeypatch, dice):
        self.rate = 0
        for name in ("create", "upload", "delete", "sizes"):
            monkeypatch.setattr(Bucket, name, self._wrap(getattr(Bucket, name), dice))

    def _wrap(self, request, dice):
        async def flaky(*arguments):
            roll = dice.random()
            result = await request(*arguments) if roll >= self.rate / 2 else None
            if roll < self.rate:
                raise BucketError("injected")
            return result

        return flaky


def check(log, number, committed, compacts):
    partition = log.partition(number)
    start, end = partition.start_offset, partition.stable_offset
    expected, found = sorted(r for r in committed if start <= r[0] < end), log.records(number)
    if not compacts:
        assert found == expected
        return

    def state(records):
        return {k: v for k, v in {key: value for _, key, value in records}.items() if v is not None}

    assert set(found) <= set(expected)
    assert state(found) == state(expected)


SEEDS = int(os.environ.get("SEEDS", 4))


@pytest.mark.parametrize("policy", ["delete", "compact"])
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, SEEDS))]
)
def test_the_broker_and_any_restore_of_it_equal_a_model(tmp_path, monkeypatch, policy, seed):
    monkeypatch.setattr(durable, "sync_folder", lambda _: None)
    dice, bucket, compacts = random.Random(seed), tmp_path / "bucket", policy == "compact"
    settings = {"cleanup_policy": policy, "segment_bytes": dice.choice([1500, 10_000])}
    settings |= {"delete_retention_ms": 0, "local_retention_bytes": dice.choice([0, 3000])}
    log, flaky = TieredLog(tmp_path / "data", bucket, **settings), Flaky(monkeypatch, dice)
    durable.save(log.directory.catalog, log._catalog)
    committed, unended, epochs, restores = ([], []), ([], []), [0, 0], 0
    for step in range(400):
        number, roll = dice.randrange(2), dice.random()
        partition, producer = log.partition(number), wire.ProducerId(7, epochs[number])
        key = b"%d" % dice.randrange(12)
        value = None if dice.random() < 0.3 else b"%d." % step * dice.randint(1, 60)
        if roll < 0.4:
            committed[number].append((log.append([[value, key]], number), key, value))
        elif roll < 0.48:
            partition.producers.admit(producer)
            batch = producer_batch([value], 7, producer.epoch, len(unended[number]), True, key)
            unended[number].append(
                (log.write_batch(memoryview(bytearray(batch)), number), key, value)
            )
            log.commit()
        elif roll < 0.58:
            partition.end_transaction(producer, commit=(commit := dice.random() < 0.5))
            log.owned.note_written(partition)
            log.commit()
            committed[number].extend(unended[number] * commit)
            unended[number].clear()
            epochs[number] += 1
        elif roll < 0.88:
            flaky.rate, log.tiering._writer._collect_at = 0.1, 0
            log.tiering._writer._sweep_at = 0 if roll < 0.6 else log.tiering._writer._sweep_at
            try:
                log.run(log.tiering.take_turn())
            except BucketError:
                if dice.random() < 0.5:
                    log.crash()
                    log.open()
            flaky.rate = 0
        elif roll < 0.93:
            log.run(partition.roll())
            log.check()
            assert not partition.upkeep_error
        elif roll < 0.94 and not compacts:
            log.run(partition.delete_records(dice.randint(0, partition.stable_offset)))
        elif roll < 0.97:
            check(log, number, committed[number], compacts)
        elif any(bucket.glob("manifests/*/*")):
            restores, copy = restores + 1, tmp_path / f"copy-{step}"
            shutil.copytree(bucket, copy / "bucket")
            copied = Bucket((copy / "bucket").as_uri())  # It has no coordinators, and so no cuts.
            asyncio.run(restore.restore(copied, DataDirectory(copy), whole_log=True))
            restored = TieredLog(copy, copy / "bucket", **settings)
            for each in range(2):
                check(restored, each, committed[each], compacts)
            restored.stop()
    for number in range(2):
        log.partition(number).end_transaction(wire.ProducerId(7, epochs[number]), commit=False)
        log.owned.note_written(log.partition(number))
    log.commit()
    log.drain()
    for number in range(2):
        check(log, number, committed[number], compacts)
        assert log.partition(number).manifest.evicted_offset
        assert log.partition(number).remote.published_offset == log.partition(number).written_offset
    assert restores
    manifest = log.tiering._store.manifest
    names = (path.name for path in bucket.glob("objects/*"))
    assert {
        n for n in names if int(n.split("-")[2]) <= manifest.sequence
    } == manifest.objects.keys()
    assert len(list(bucket.glob("manifests/*/*"))) == 1
    log.stop()


def test_a_tombstone_goes_only_with_the_values_that_are_in_the_bucket(tmp_path):
    settings = {"cleanup_policy": "compact", "delete_retention_ms": 0, "local_retention_bytes": 0}
    log = TieredLog(tmp_path / "data", tmp_path / "bucket", **settings)
    log.append([[b"old", b"k"], [b"kept", b"other"]])
    log.drain()
    assert log.files() == []
    log.append([[None, b"k"]])
    log.run(log.partition().roll())
    log.check()  # The tombstone is not in the bucket, so it supersedes nothing yet.
    assert [offset for offset, _, _ in log.records(0)] == [0, 1, 2]
    log.drain()
    log.compact()
    log.drain()
    assert (log.files(), log.records(0)) == ([], [(1, b"other", b"kept")])
    assert not any(b"old" in path.read_bytes() for path in tmp_path.glob("bucket/objects/*"))
    log.stop()


def test_an_upload_whose_source_is_compacted_meanwhile_is_not_published(tmp_path, monkeypatch):
    log = TieredLog(tmp_path / "data", tmp_path / "bucket", cleanup_policy="compact")
    for value in (b"1st", b"2nd"):
        log.append([[value, b"k"]])
    log.drain()
    log.compact()
    log.append([[b"3rd", b"k"]])
    partition, store = log.partition(), Bucket.upload

    async def compacted_meanwhile(*arguments):
        await store(*arguments)
        monkeypatch.undo()
        await partition.roll()
        partition.remote.published_offset = partition.written_offset
        await (await log.upkeep.cleaner.demand(partition, partition.written_offset))

    monkeypatch.setattr(Bucket, "upload", compacted_meanwhile)
    before = [each.info for each in partition.remote.segments]
    log.run(log.tiering._writer.upload())
    assert [each.info for each in partition.remote.segments] == before
    log.drain()
    assert upload.backlog_bytes(partition) == 0
    assert not any(b"2nd" in path.read_bytes() for path in tmp_path.glob("bucket/objects/*"))
    log.stop()


def test_a_trickle_leaves_few_objects_and_a_manifest_that_does_not_grow(tmp_path):
    log = TieredLog(tmp_path / "data", tmp_path / "bucket", local_retention_bytes=0)
    log.tiering._backlog.object_bytes = 1_000_000
    most = 0
    for step in range(200):
        log.append([b"%d" % step], step % 2)
        log.drain()
        most = max(most, len(list(tmp_path.glob("bucket/objects/*"))))
    assert most <= 24
    assert sum(len(entry.ranges) for entry in log.tiering._store.manifest.entries) <= 30
    assert [value for _, _, value in log.records(1)] == [b"%d" % n for n in range(1, 200, 2)]
    log.stop()
