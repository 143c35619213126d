"""A backup is one consistent cut, whatever goes on while it is taken."""

import asyncio

import pytest

import tailrace
from tailrace.workers.compaction import pins
from tailrace.workers.transactions import holds
from tests.backup.support import back_up, check_pipelines, opened, pipelines, whole
from tests.cluster.conftest import make_cluster  # noqa: F401
from tests.support import Raw, produce, records, values, wait_until


@pytest.fixture
def url():
    with tailrace.EmbeddedBroker(workers=2) as broker:
        yield broker.url


def check_backups_under_traffic(url, folder, count):
    with pipelines(url):
        wait_until(lambda: values(url, "twice"))
        for number in range(count):
            for _ in range(3):  # Each goes on from a tail that lacked open transactions.
                back_up(url, folder / "backup")
            (folder / "backup").rename(folder / str(number))
    for number in range(count):
        with opened(folder / str(number)) as restored:
            assert check_pipelines(restored)


@pytest.mark.slow
def test_transactions_are_whole_and_no_group_is_ahead_of_its_output(url, tmp_path):
    check_backups_under_traffic(url, tmp_path, 4)


@pytest.mark.slow
def test_a_cluster_is_backed_up_as_one_cut_also_with_a_node_down(make_cluster, tmp_path):  # noqa: F811
    cluster = make_cluster(3)
    check_backups_under_traffic(cluster.url, tmp_path, 2)
    expected = whole(cluster.url, "twice")
    cluster.nodes[2].kill()
    assert back_up(cluster.url, tmp_path / "0").problems == []
    with opened(tmp_path / "0") as restored:
        assert whole(restored, "twice") == expected
        assert produce(restored, "twice", [b"on one node"]).offset


@pytest.mark.parametrize("ending", ["commit", "abort"])
def test_an_open_transaction_is_absent_holds_nothing_back_and_comes_later(url, tmp_path, ending):
    with (
        tailrace.Producer(url, transactional_id="slow") as slow,
        tailrace.Producer(url, transactional_id="quick") as quick,
    ):
        (block := slow.transaction()).__enter__()
        slow.send("t", b"open").result()
        with quick.transaction():
            quick.send("t", b"committed")
        produce(url, "t", [b"plain"])
        back_up(url, tmp_path / "backup")
        with opened(tmp_path / "backup") as restored, tailrace.Admin(restored) as admin:
            assert values(restored, "t", isolation="read_uncommitted") == [b"committed", b"plain"]
            wait_until(lambda: admin.list_transactions() == [])
        block.__exit__(*((None,) * 3 if ending == "commit" else (KeyError, KeyError(), None)))
    back_up(url, tmp_path / "backup")
    with opened(tmp_path / "backup") as restored:
        assert whole(restored, "t") == whole(url, "t")
        assert (b"open" in values(restored, "t")) == (ending == "commit")


def test_a_key_is_kept_though_it_is_written_and_compacted_during_the_backup(url, admin, tmp_path):
    admin.create_topic("t", cleanup_policy="compact", segment_bytes=10**6)
    keys = [b"%d" % n for n in range(30)]
    for key in keys:
        produce(url, "t", [bytes(10**6)], keys=[key])

    def overwrite_once(_):
        if not done:
            done.append(produce(url, "t", [b"new"] * len(keys), keys=keys))
            admin.compact("t")

    done = []
    back_up(url, tmp_path / "backup", overwrite_once)
    with opened(tmp_path / "backup") as restored:
        assert {r.key: r.value for r in records(restored, "t")} == dict.fromkeys(keys, b"new")


def test_a_cut_keeps_compaction_off_until_it_ends():
    settings = {"workers": 1, "log_retention_check_interval_ms": 20}
    with tailrace.EmbeddedBroker(**settings) as broker, Raw(url := broker.url) as raw:
        with tailrace.Admin(url) as admin:
            for topic in ("pinned", "later"):
                admin.create_topic(topic, cleanup_policy="compact", segment_bytes=1)
                produce(url, topic, [b"0"], keys=[b"k"])
                if topic == "pinned":
                    cut = raw.call("take_cut")
        for topic in ("pinned", "later"):
            for value in (b"1", b"2"):
                produce(url, topic, [value], keys=[b"k"])
        wait_until(lambda: b"0" not in values(url, "later"))
        assert values(url, "pinned") == [b"0", b"1", b"2"]
        part = {"topic": "pinned", "partition": 0}
        assert raw.call("end_cut", cut=cut["id"], parts=[part])["type"] == "positions"
        wait_until(lambda: b"0" not in values(url, "pinned"))


def test_a_hold_keeps_a_commit_waiting_but_not_for_ever(monkeypatch):
    async def main():
        held = holds.CommitHolds()
        held.add(1)
        commit = asyncio.create_task(held.wait())
        await asyncio.sleep(0)
        assert not commit.done()
        assert held.remove(1)
        await commit
        monkeypatch.setattr(holds, "HOLD_SECONDS", 0.01)
        held.add(2)
        await held.wait()
        assert not held.remove(2)

    asyncio.run(main())


def test_cuts_that_are_never_ended_put_compaction_off_only_for_a_while(monkeypatch):
    # Any object stands for a partition.
    partition, pinned, waits = holds.CommitHolds(), pins.Pins(), []
    for cut in range(5):
        monkeypatch.setattr(pins.time, "monotonic", lambda now=200.0 * cut: now)
        pinned.add(partition, cut)
        waits.append(pinned.put_off(partition))
    assert waits == [True, True, True, False, False]
