"""A queue through restarts, retention, tiering, backups and a cluster's failures."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tailrace
from loadtest.bench.harness import WORKER, broker_processes
from tests.backup.support import back_up, opened, restoring_afterwards
from tests.cluster.conftest import make_cluster  # noqa: F401
from tests.cluster.support import create
from tests.cluster.test_recovery import kill_all, replace_etcd, start_all
from tests.queues.support import (
    check_each_state,
    counts,
    drain,
    leave_one_job_in_each_state,
    numbers,
    take,
    take_one,
)
from tests.support import produce, values, wait_until
from tests.tier.conftest import local  # noqa: F401
from tests.tier.site import EVICTED

pytestmark = pytest.mark.slow


@pytest.fixture
def broker(tmp_path):
    with tailrace.EmbeddedBroker(
        tmp_path / "data", workers=2, log_retention_check_interval_ms=50
    ) as running:
        yield running


@pytest.fixture
def url(broker):
    return broker.url


@pytest.mark.parametrize("workers", [2, 3])
def test_every_state_survives_a_crash_and_another_number_of_workers(
    broker, url, topic, tmp_path, workers
):
    leave_one_job_in_each_state(url, topic)
    broker.restart(kill=True)
    if workers == 2:
        check_each_state(url, topic)
        return
    broker.close()
    with tailrace.EmbeddedBroker(tmp_path / "data", workers=workers) as wider:
        check_each_state(wider.url, topic)


def test_a_running_job_stays_with_its_worker_through_a_crash_and_its_key_waits(
    broker, url, topic, open_queue
):
    produce(url, topic, numbers(3), keys=[b"k", b"k", b"other"])
    running = take_one(open_queue(order_by_key=True, timeout=60))
    other = open_queue(timeout=60)
    broker.restart(kill=True)
    assert (take_one(other).value, other.take(timeout=0)) == (b"2", [])
    running.ack()
    assert take_one(other).value == b"1"


def test_run_outlasts_the_brokers_absence(broker, url, topic, open_queue):
    produce(url, topic, numbers(2))
    queue, done = open_queue(), []

    def handle(job):
        done.append(job.value)
        if job.value == b"0":
            broker.restart(kill=True)
        else:
            queue.stop()

    queue.run(handle)
    assert done == numbers(2)


def test_an_ack_in_an_open_transaction_follows_its_outcome_through_a_crash(
    broker, url, admin, topic, open_queue, monkeypatch
):
    produce(url, topic, numbers(1))
    job = take_one(open_queue())
    with tailrace.Producer(url, transactional_id="x") as producer:
        end = producer._core._end

        def crash_first(timeout):
            if producer._core._ending:
                broker.restart(kill=True)
                assert counts(admin, topic) == (0, 0, 1, 0)
            return end(timeout)

        monkeypatch.setattr(producer._core, "_end", crash_first)
        with producer.transaction(job):
            producer.send("out", b"once")
    broker.restart(kill=True)
    assert (values(url, "out"), counts(admin, topic)) == ([b"once"], (0, 0, 0, 0))


def test_an_ephemeral_topics_queue_goes_on_after_a_crash_with_a_gap(
    broker, url, admin, topic, open_queue
):
    admin.create_topic(topic, cleanup_policy="ephemeral")
    gaps = []
    queue = open_queue(on_gap=gaps.append, timeout=60)
    first = produce(url, topic, numbers(3)).offset
    take_one(queue).ack()
    broker.restart(kill=True)
    after = produce(url, topic, [b"new"]).offset
    assert drain(queue, 1) == [b"new"]
    assert {each.reason for each in gaps} == {"evicted"}
    assert (gaps[0].first_offset, gaps[-1].last_offset) == (first + 1, after - 1)


def test_age_removes_no_unsettled_job_and_size_does_with_a_gap(
    broker, url, admin, topic, open_queue
):
    def start_offset():
        return admin.describe_topic(topic).partitions[0].start_offset

    admin.create_topic(topic, segment_bytes=1)
    queue = open_queue(timeout=60)
    for value, delay in ((b"acked", 0), (b"delayed", 3600), (b"after", 0)):
        produce(url, topic, [value], delay=delay)
    assert drain(queue, 2) == [b"acked", b"after"]
    admin.alter_topic(topic, retention_ms=1)
    wait_until(start_offset)
    broker.restart()
    admin.create_topic("witness", retention_ms=1)
    produce(url, "witness", [b"v"])
    wait_until(lambda: admin.describe_topic("witness").partitions[0].start_offset)
    assert (start_offset(), counts(admin, topic)) == (1, (0, 1, 0, 0))
    admin.alter_topic(topic, retention_bytes=0)
    with pytest.raises(tailrace.DataLossError) as lost:
        take_one(queue)
    assert lost.value.gap == tailrace.Gap(topic, 0, 1, 1, "trimmed")


def test_the_queue_log_is_compacted_and_goes_with_its_last_queue(
    broker, url, admin, topic, open_queue, tmp_path
):
    folder = tmp_path / "data/topics" / f"@{topic}"
    produce(url, topic, numbers(512))
    queue = open_queue(max_attempts=10**6, timeout=60)
    for _ in range(500):  # Each round stores 10 KB.
        for job in take(queue, 512):
            job.retry(delay=0, wait=False)
    queue.close()
    wait_until(lambda: len(list(folder.glob("0/*.log"))) <= 2)  # They have filled three.
    broker.restart(kill=True)
    assert {job.attempt for job in take(open_queue(timeout=60), 512)} == {501}
    admin.delete_queue(topic, "g")
    wait_until(lambda: not folder.exists())


def test_a_stuck_partition_keeps_no_worker_from_the_others(broker, url, admin, topic, open_queue):
    admin.create_topic(topic, partitions=2)
    queue = open_queue()
    assert queue.take(timeout=0) == []
    with tailrace.Producer(url) as producer, ThreadPoolExecutor() as pool:
        for partition in range(2):
            producer.send(topic, b"first", partition=partition).result()
        assert drain(queue, 2) == [b"first"] * 2
        stuck = next(each for each in broker_processes(broker.pid) if WORKER in each.cmdline())
        stuck.suspend()
        try:
            taking = pool.submit(queue.take, timeout=0)
            time.sleep(0.5)  # The healthy partition has said that it is empty.
            for partition in range(2):
                producer.send(topic, b"second", partition=partition)
            assert [job.value for job in taking.result(20)] == [b"second"]
        finally:
            stuck.resume()


def test_a_backup_has_every_state(url, topic, tmp_path):
    leave_one_job_in_each_state(url, topic)
    back_up(url, tmp_path / "backup")
    with opened(tmp_path / "backup") as restored:
        check_each_state(restored, topic)


def _ack_in_transaction(url, job):
    with tailrace.Producer(url, transactional_id="p") as producer, producer.transaction(job):
        producer.send("output", b"")


@pytest.mark.parametrize(
    "settle",
    [lambda _, job: job.ack(), lambda _, job: job.reject(), _ack_in_transaction],
    ids=["ack", "reject", "transaction"],
)
def test_a_job_from_before_a_restore_does_not_settle_the_new_record_at_its_offset(
    broker, url, topic, tmp_path, open_queue, settle
):
    produce(url, topic, [b"in the backup"])
    queue = open_queue(timeout=60, lease=120)
    kept = take_one(queue)
    with restoring_afterwards(broker, tmp_path / "backup", topic, [b"new"]):
        produce(url, topic, [b"lost"])
        lost = take_one(queue)
    with pytest.raises(tailrace.LeaseLostError):
        settle(url, lost)
    kept.ack()
    new = take_one(queue)
    assert (new.offset, new.value, new.attempt) == (lost.offset, b"new", 1)
    new.ack()


def test_jobs_are_read_from_the_bucket_and_a_restore_has_every_state(local):  # noqa: F811
    with local.start() as lost:
        local.admin.create_topic("t", **EVICTED)
        leave_one_job_in_each_state(lost.url, "t")
        local.await_evicted("t")
        with tailrace.Queue(lost.url, "t", group="cold") as queue:
            assert drain(queue, 5) == numbers(5)
    done = local.tier("restore", "new", "--take-over")
    assert done.returncode == 0, done.stderr
    # Compaction would fetch the queue log too. The queue must not wait for that.
    with local.start("new", log_retention_check_interval_ms="1h") as restored:
        check_each_state(restored.url, "t")
        assert counts(local.admin, "t", "cold") == (0, 2, 0, 0)


def test_a_clean_stop_cuts_after_its_last_upload_so_that_no_ack_is_left_out(local):  # noqa: F811
    with local.start(tier_max_delay_ms="1h", workers=1) as stopped:
        local.admin.create_topic("t", tiered=True)
        produce(stopped.url, "t", numbers(2))
        with tailrace.Queue(stopped.url, "t", group="g") as queue:
            take_one(queue).ack()
            local.admin.reset_group("other", 0, topics=["t"])  # This makes a first cut due.
            wait_until(lambda: local.keys("cuts"))
            take_one(queue).ack()
    done = local.tier("restore", "new", "--take-over")
    assert done.returncode == 0, done.stderr
    with local.start("new"):
        assert counts(local.admin, "t") == (0, 0, 0, 0)


def _redrive_to_a_waiting_worker(url, topic):
    """The worker asks for the jobs before their entries are replicated. Their records are gone."""
    produce(url, topic, numbers(3))
    with tailrace.Queue(url, topic, group="g") as queue, tailrace.Admin(url) as admin:
        for job in take(queue, 3):
            job.reject()
        admin.delete_records(topic, 0, 3)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(drain, queue, 3)
            assert (admin.redrive(topic, "g"), waiting.result()) == (3, numbers(3))


@pytest.mark.timeout(400)
def test_a_cluster_keeps_every_state_through_a_failover_and_a_recovery(make_cluster):  # noqa: F811
    cluster = make_cluster(3)
    for topic in ("failover", "recovery"):
        create(cluster, topic, partitions=3)
        leave_one_job_in_each_state(cluster.url, topic)
    _redrive_to_a_waiting_worker(cluster.url, "redriven")
    produce(cluster.url, "keyed", numbers(2), keys=[b"k"] * 2)
    options = {"group": "g", "order_by_key": True, "timeout": 60}
    with (
        tailrace.Queue(cluster.url, "keyed", **options) as first,
        tailrace.Queue(cluster.url, "keyed", **options) as second,
    ):
        running = take_one(first)
        for topic in ("keyed", "failover"):
            (node := cluster.sequencer(topic)).kill()
            if topic == "keyed":
                assert second.take(timeout=0) == []
                with (
                    tailrace.Producer(cluster.url, transactional_id="x") as producer,
                    producer.transaction(running),
                ):
                    producer.send("out", b"once")
                assert drain(second, 1) == [b"1"]
            else:
                check_each_state(cluster.url, topic)
            node.start()
            cluster.await_settled()
    kill_all(cluster)
    replace_etcd(cluster)
    for node in cluster.nodes.values():
        node.recover()
    start_all(cluster)
    cluster.await_settled(repaired=False)
    check_each_state(cluster.url, "recovery")
