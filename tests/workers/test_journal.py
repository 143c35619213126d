import asyncio
import errno
import os
import shutil

import pytest

from tailrace import Gap, StorageError
from tailrace.workers.api.topics import Catalog
from tailrace.workers.wal import syncing
from tailrace.workers.wal.replay import replay
from tests.workers.log import flip

MANY = 50


def write_round(log, value):
    for number in range(MANY):
        log.write([value], number)
    log.commit()


def lose_unsynced_bytes(log):
    """As a power cut may. Each segment was last synced when it was empty."""
    log.crash()
    for path in log.directory.topics.glob("t/*/*.log"):
        os.truncate(path, 0)


def journals(log):
    return list(log.directory.journals.iterdir())


def test_a_round_over_many_partitions_syncs_once_and_its_acks_survive(open_log, syncs):
    log = open_log(partitions=MANY)
    write_round(log, b"a")
    syncs.clear()
    write_round(log, b"b")
    assert syncs == [journals(log)[0].name]
    assert len(log.acks) == 2 * MANY
    lose_unsynced_bytes(log)
    log.open()
    assert all(log.read(number=n) == [(0, b"a"), (1, b"b")] for n in range(MANY))
    assert journals(log) == []


def test_a_damaged_block_is_a_gap_and_a_torn_one_is_left_out(open_log):
    log = open_log(partitions=MANY)
    for value in (b"first", b"rotten", b"third", b"torn"):
        write_round(log, value)
    lose_unsynced_bytes(log)
    (path,) = journals(log)
    for value in (b"rotten", b"torn"):
        flip(path, path.read_bytes().index(value))
    log.open()
    assert log.read() == [(0, b"first"), Gap("t", 0, 1, 1, "lost"), (2, b"third")]


def test_an_entry_whose_segment_is_gone_is_skipped(open_log):
    log = open_log(partitions=MANY)
    write_round(log, b"old")
    log.trim(1)
    log.append([b"new"])
    log.crash()
    log.open()
    assert log.read(1) == [(1, b"new")]


@pytest.mark.parametrize("wrong", [Catalog(), Catalog(2**62, in_cluster=True)])
def test_the_journal_outlasts_a_start_with_an_old_catalog_or_without_the_copies(open_log, wrong):
    log = open_log(partitions=MANY)
    write_round(log, b"a")
    write_round(log, b"b")
    lose_unsynced_bytes(log)
    replay(log.directory, wrong)
    log.open()
    assert log.read() == [(0, b"a"), (1, b"b")]


def retire(log, monkeypatch):
    async def tick_and_wait():
        log.owned.store.tick()
        await asyncio.wait([log.owned.store.syncer._retiring])

    monkeypatch.setattr(syncing, "_JOURNAL_SECONDS", 0)
    log.run(tick_and_wait())


def test_the_journal_goes_once_its_segments_are_synced(open_log, monkeypatch):
    log = open_log(partitions=MANY)
    write_round(log, b"a")
    retire(log, monkeypatch)
    assert journals(log) == []
    assert {partition._unsynced_records() for partition in log.owned.on_disk()} == {0}
    write_round(log, b"b")
    log.stop()
    assert journals(log) == []


def failing(real, name):
    def sync(descriptor):
        if name in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.EIO, "Input/output error")
        real(descriptor)

    return sync


def test_the_journal_stays_if_a_segments_sync_fails(open_log, monkeypatch):
    log = open_log(partitions=MANY)
    for number in range(3):
        log.write([b"a"], number)
    log.commit()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fdatasync", failing(os.fdatasync, "/t/0/"))
        retire(log, patch)
    log.append([b"b"])
    assert isinstance(log.acks[-1], StorageError)
    lose_unsynced_bytes(log)
    log.open()
    assert log.read() == [(0, b"a")]


def test_if_the_journal_fails_each_segment_is_synced_before_its_ack(open_log, monkeypatch, syncs):
    log = open_log(partitions=MANY)
    monkeypatch.setattr(os, "fdatasync", failing(os.fdatasync, "/journals/"))
    write_round(log, b"a")
    assert log.acks == [0] * MANY
    assert sum(name.endswith(".log") for name in syncs) == MANY


def test_after_a_failed_sync_journaled_records_are_not_called_lost(open_log, monkeypatch):
    log = open_log(partitions=3, cleanup_policy="compact")
    for number in range(3):
        log.write([[b"a", b"k"]], number)
    log.commit()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fdatasync", failing(os.fdatasync, "/t/0/"))
        log.append([[b"b", b"k"]])
    log.files()[0].write_bytes(bytes(1000))  # What the disk has, once the cache is dropped.
    for call in (log.read, log.compact):
        with pytest.raises(StorageError, match="until a restart"):
            call()
    log.crash()
    log.open()
    assert log.read() == [(0, b"a")]


def test_a_sync_in_a_thread_leaves_the_recovery_point_to_the_next_segment(open_log, monkeypatch):
    async def after_a_roll(segments):
        synced.set()
        await rolled.wait()
        for segment in segments:
            yield segment

    log = open_log(partitions=MANY, segment_bytes=1)
    write_round(log, b"a")
    synced, rolled = asyncio.Event(), asyncio.Event()
    monkeypatch.setattr(syncing, "paced", after_a_roll)
    monkeypatch.setattr(syncing, "_JOURNAL_SECONDS", 0)
    log.call(log.owned.store.tick)
    log.run(synced.wait())
    log.append([b"b"])
    rolled.set()
    log.run(asyncio.wait([log.owned.store.syncer._retiring]))
    log.crash()
    os.truncate(log.files()[-1], 0)
    log.open()
    assert log.read() == [(0, b"a"), Gap("t", 0, 1, 1, "lost")]


def test_no_recovery_point_is_written_into_a_directory_that_took_the_place_of_ours(
    open_log, monkeypatch, tmp_path_factory
):
    async def replace_during_the_syncs():
        log.owned.store.tick()
        root.rename(aside / "ours")
        shutil.copytree(aside / "ours", root)
        await log.owned.store.syncer._retiring

    log, aside = open_log(partitions=MANY), tmp_path_factory.mktemp("aside")
    root = log.directory.root
    write_round(log, b"a")
    monkeypatch.setattr(syncing, "_JOURNAL_SECONDS", 0)
    log.run(replace_during_the_syncs())
    assert list(root.rglob("watermark")) == []


def test_damage_is_a_gap_as_soon_as_the_journal_has_gone(open_log, monkeypatch):
    log = open_log(partitions=MANY)
    write_round(log, b"a")
    retire(log, monkeypatch)
    lose_unsynced_bytes(log)
    log.open()
    assert all(log.read(number=n) == [Gap("t", n, 0, 0, "lost")] for n in range(MANY))
