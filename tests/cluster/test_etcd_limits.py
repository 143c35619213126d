"""An etcd that is at its quota, or has more keys than fit one answer."""

import asyncio
import contextlib
import os
import subprocess
from pathlib import Path

import pytest

import tailrace
from loadtest import cluster as real
from tailrace.workers.api.settings import BrokerSettings
from tailrace.workers.cluster.etcd import Etcd
from tailrace.workers.cluster.ports import EtcdError, EtcdFullError, EtcdTransaction
from tests.cluster.support import copies, create, numbered
from tests.cluster.test_simulation import Process, append, simulate
from tests.pages import blocks
from tests.support import await_refusal, cli, produce, values, wait_until

MIB = 1 << 20


def client_of(server):
    client = Etcd(BrokerSettings(workers=1, cluster_etcd=server.url))

    def answers():
        with contextlib.suppress(EtcdError):
            return client.transact_now(EtcdTransaction(reads=["/"]))

    wait_until(answers)
    return client


def fill(client):
    with pytest.raises(EtcdFullError):  # noqa: PT012
        for _ in range(5000):
            client.transact_now(EtcdTransaction(puts=[("/other", bytes(100_000))]))


@pytest.mark.slow
def test_a_full_etcd_is_like_one_that_is_down_until_the_runbook_makes_room(
    make_cluster, tmp_path, need
):
    etcdctl = Path(need("etcdctl"))
    with contextlib.closing(real.EtcdProcess(tmp_path, quota_bytes=4 * MIB)) as etcd:
        cluster = make_cluster(2, etcd=etcd, default_replicas=2, workers=2)
        create(cluster, "t", partitions=4, segment_bytes=1000)
        sent = []

        def write():
            sent.extend(batch := numbered(len(sent), len(sent) + 40, 100))
            produce(cluster.url, "t", batch, keys=batch)

        def read_on():
            with tailrace.Consumer(cluster.url, "t", group="g") as consumer:
                count = len(list(consumer.read_to_end()))
                consumer.commit()
            return count

        write()
        assert read_on() == 40
        fill(client := client_of(etcd))
        with pytest.raises(EtcdFullError):  # Also those that share a request.
            client._transact_all([EtcdTransaction(puts=[(key, b"")]) for key in ("/a", "/b")])
        segments = len(copies(cluster, "t"))
        for _ in range(5):
            write()
        assert len(copies(cluster, "t")) == segments
        assert (read_on(), read_on()) == (200, 0)
        status = cluster.status()
        assert (status.waiting, [node.state for node in status.nodes]) == (0, ["up", "up"])
        words = "database space exceeded"
        checked = cli("cluster", "status", "--check", url=cluster.url, text=True)
        assert (checked.returncode, words in checked.stdout) == (1, True)
        wait_until(lambda: all(words in node.log for node in cluster.nodes.values()))
        with tailrace.Admin(cluster.url, timeout=2) as admin:
            await_refusal(tailrace.BrokerUnavailableError, words, lambda: admin.create_topic("new"))
        (late := cluster.node(3)).launch()
        wait_until(lambda: words in late.log)
        late.kill()

        (runbook,) = (each for each in blocks("operations.md", "sh") if "alarm disarm" in each)
        path = os.pathsep.join((str(etcdctl.parent), os.defpath))
        variables = {"PATH": path, "ETCDCTL_ENDPOINTS": etcd.url}
        subprocess.run(["bash", "-e", "-c", runbook], env=variables, check=True)
        wait_until(lambda: write() or len(copies(cluster, "t")) > segments)
        create(cluster, "new")
        assert cluster.await_settled().etcd_problem == ""
        assert sorted(values(cluster.url, "t")) == sorted(sent)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("applied", [False, True])
def test_a_roll_that_meets_the_quota_goes_on_in_the_segment_that_etcd_has_open(
    monkeypatch, applied
):
    async def story(run):
        for node in run.nodes.values():
            node.process = Process(run, node)
        await asyncio.sleep(5)
        node = next(node for node in run.nodes.values() if node.process.partition())
        store, partition = node.process.store, node.process.partition()
        append(node, 0)
        await asyncio.sleep(5)
        transact, refusals = store.transact, []

        async def at_quota(transaction):
            if not transaction.puts or (applied and refusals):  # A new segment needs some room.
                return await transact(transaction)
            refusals.append(transaction)
            if applied:
                await transact(transaction)
            await asyncio.sleep(0.5)  # Acks arrive meanwhile.
            raise EtcdFullError("no room")

        store.transact = at_quota
        for each in run.nodes.values():
            each.disk.slowness = 0.2
        append(node, 1)
        node.process.context.run(partition.sequencer.renew)
        await asyncio.sleep(2)
        append(node, 2)
        await asyncio.sleep(2)
        assert refusals
        assert partition.high_watermark == 3
        closed = [(info.base_offset, info.end_offset) for info in run.listed() if info.sealed]
        assert closed == [(0, 1)] * applied
        assert partition.metadata.open_segment.info.base_offset == applied

    simulate(0, monkeypatch, story)


@pytest.mark.slow
def test_an_etcd_without_its_gateway_is_told_by_name(tmp_path, need, monkeypatch, caplog):
    need("etcd")
    monkeypatch.setenv("ETCD_ENABLE_GRPC_GATEWAY", "false")
    with contextlib.closing(real.EtcdProcess(tmp_path)) as etcd:
        client = Etcd(BrokerSettings(workers=1, cluster_etcd=etcd.url))

        def is_told():
            with pytest.raises(EtcdError) as failure:
                client.transact_now(EtcdTransaction(reads=["/"]))
            return "enable-grpc-gateway" in str(failure.value)

        wait_until(is_told)
    assert f"whatever needs etcd waits: etcd at {etcd.url}" in caplog.text


@pytest.fixture
def server(tmp_path, need):
    need("etcd")
    with contextlib.closing(real.EtcdProcess(tmp_path)) as etcd:
        yield etcd


@pytest.mark.slow
def test_ranges_of_any_size_are_read_whole_and_at_one_revision(server):
    writer = client_of(server)
    small = {f"/a/{n:05}": b"%0150d" % n for n in range(30_000)}
    large = {f"/b/{n:02}": bytes(500_000) for n in range(20)}
    for keys, step in ((small, 120), (large, 1)):
        puts = list(keys.items())
        for at in range(0, len(puts), step):
            writer.transact_now(EtcdTransaction(puts=puts[at : at + step]))

    def contents(found):
        return {key: stored.value for key, stored in dict(found).items()}

    def disturbed(transaction, **changes):
        """Another client makes those changes after the first answer."""
        reader, pending = client_of(server), [EtcdTransaction(**changes)]
        post, answers = reader._post, []

        def post_and_change(*arguments):
            answer = post(*arguments)
            answers.append(answer)
            while pending:
                writer.transact_now(pending.pop())
            return answer

        reader._post = post_and_change
        found = contents(reader.transact_now(transaction).found)
        assert len(answers) > 2, "the range was not read in pages"
        return found

    assert disturbed(EtcdTransaction(reads=["/a/"]), puts=[("/a/late", b"")]) == small
    own = EtcdTransaction(puts=[("/a/own", b"")], reads=["/a/", "/missing"])
    assert disturbed(own, deletes=["/a/late"]) == small | {"/a/late": b"", "/a/own": b""}
    everything = small | large | {"/a/own": b""}
    assert disturbed(EtcdTransaction(reads=["/b/", "/a/"]), puts=[("/a/own", b"2")]) == everything

    async def first_news():
        heard = asyncio.Queue()
        client_of(server).follow("/", heard.put_nowait)
        return await asyncio.wait_for(heard.get(), 60)

    assert contents(asyncio.run(first_news()).changes) == everything | {"/a/own": b"2"}


@pytest.mark.slow
def test_a_watch_that_is_too_far_behind_for_one_answer_reads_all_again(server):
    writer = client_of(server)

    async def follow():
        heard, reader = asyncio.Queue(), client_of(server)
        read = reader.transact_now

        def read_and_fall_behind(transaction):
            outcome, reader.transact_now = read(transaction), read
            for n in range(10):
                writer.transact_now(EtcdTransaction(puts=[(f"/a/{n}", bytes(500_000))]))
            return outcome

        reader.transact_now = read_and_fall_behind
        reader.follow("/a/", heard.put_nowait)
        keys = set()
        while len(keys) < 10:
            keys |= dict((await asyncio.wait_for(heard.get(), 30)).changes).keys()

    asyncio.run(follow())
