"""Taking and settling jobs, as an application does."""

import asyncio
import dataclasses
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

import tailrace
from tailrace import aio
from tailrace._client.jobs import Verdict
from tests.queues.support import counts, drain, letters, numbers, take, take_one
from tests.support import produce, values, wait_until


@dataclasses.dataclass
class Email:
    to: str


def spread(url, topic, count):
    produce(url, topic, numbers(count), keys=numbers(count))


def test_a_job_has_its_record_and_stays_in_the_log_for_others(url, admin, topic, open_queue):
    queue = open_queue(value_type=Email, key_type=str)
    with tailrace.Producer(url) as producer:
        producer.send(topic, Email("a@example.com"), key="k", headers={"h": "v"}, timestamp_ms=5)
    job = take_one(queue)
    fields = job.topic, job.partition, job.offset, job.timestamp_ms, job.key, job.value, job.headers
    assert fields == (topic, 0, 0, 5, "k", Email("a@example.com"), [("h", b"v")])
    assert (job.attempt, counts(admin, topic)) == (1, (0, 0, 1, 0))
    job.ack()
    job.ack()
    assert (queue.take(timeout=0), counts(admin, topic)) == ([], (0, 0, 0, 0))
    assert drain(open_queue("other"), 1) == values(url, topic) == [b'{"to":"a@example.com"}']
    assert [each for each in admin.list_queues() if each[0] == topic] == [
        (topic, "g"),
        (topic, "other"),
    ]
    assert not any("@" in name for name in admin.list_topics())


def test_a_take_gives_all_that_is_ready_up_to_its_limit(url, topic, open_queue):
    queue = open_queue()
    for value in numbers(12):
        produce(url, topic, [value])
    assert [job.value for job in queue.take(10, timeout=0)] == numbers(10)
    assert [job.value for job in queue.take(10, timeout=0)] == numbers(2, 10)


def test_eight_workers_share_the_jobs_and_each_runs_once(url, topic, partitions, open_queue):
    queues, together = [open_queue() for _ in range(8)], threading.Barrier(8)
    spread(url, topic, 400)

    def work(queue):
        done = []
        for _ in range(10):
            jobs = take(queue, 5)
            together.wait(60)  # All eight have jobs at the same time.
            for job in jobs:
                done.append(job.value)
                job.ack(wait=False)
        queue.flush()
        return done

    with ThreadPoolExecutor(8) as pool:
        done = [value for some in pool.map(work, queues) for value in some]
    assert Counter(done) == Counter(numbers(400))
    assert queues[0].take(timeout=0) == []


def test_a_held_job_blocks_no_later_one_however_many_follow(url, admin, topic, open_queue):
    produce(url, topic, numbers(150_000))
    held = take_one(open_queue())
    assert drain(open_queue(), 149_999) == numbers(149_999, 1)
    assert counts(admin, topic) == (0, 0, 1, 0)
    held.ack()


def test_a_job_is_not_renewed_beside_its_ack_while_its_thread_is_paused(
    url, admin, topic, open_queue
):
    def ack_halfway():
        job._core.decided.append((job, Verdict.ACK))  # `ack` notes the verdict only after this.
        job._core._settlements._renew_at = 0.0

    produce(url, topic, [b"a"])
    job = take_one(queue := open_queue())
    queue._driver.call(ack_halfway)
    queue.flush()
    assert job._outcome is True
    assert counts(admin, topic) == (0, 0, 0, 0)


def test_delayed_jobs_take_no_place_among_those_in_flight(url, admin, topic, open_queue):
    produce(url, topic, numbers(150_000), delay=3600)
    produce(url, topic, [b"now"])
    assert take_one(open_queue()).value == b"now"
    assert counts(admin, topic) == (0, 150_000, 1, 0)
    assert len(values(url, topic)) == 150_001


def test_a_delay_is_held_by_the_broker_and_never_cut_short(url, topic, partitions, open_queue):
    queue, began = open_queue(lease=0.2), time.time()
    at = datetime.now(UTC) + timedelta(seconds=0.6)
    with tailrace.Producer(url) as producer:
        producer.send(topic, b"delay", delay=1.2, headers={"own": "kept"})
        producer.send(topic, b"at", deliver_at=at)
        producer.send(topic, b"past", deliver_at=datetime(1960, 1, 1, tzinfo=UTC))
    due = {b"past": 0, b"at": at.timestamp(), b"delay": began + 1.2}
    for _ in range(3):
        job = take_one(queue)
        assert (time.time() >= due.pop(job.value), job.attempt) == (True, 1)
        assert (("own", b"kept") in job.headers) == (job.value == b"delay")
        job.ack()


def test_retries_back_off_and_end_in_a_dead_letter_with_the_whole_record(
    url, admin, topic, open_queue
):
    asked = []
    queue = open_queue(max_attempts=3, backoff=lambda attempt: asked.append(attempt) or 0.1)
    produce(
        url,
        topic,
        [b"x", b"bad"],
        keys=[None, b"k"],
        headers=[None, {"h": "v"}],
        timestamps_ms=[1, 7],
    )
    take_one(queue).ack()
    due = 0
    for attempt in (1, 2, 3):
        job = take_one(queue)
        assert (job.attempt, time.time() >= due) == (attempt, True)
        due = time.time() + 0.1
        job.retry(error=ValueError(f"try {attempt} \udc80"))
    ((record, headers),) = letters(url, f"{topic}.g.dead")
    assert (record.key, record.value, record.timestamp_ms, asked) == (b"k", b"bad", 7, [1, 2, 3])
    del headers["origin"]
    origin = {"topic": topic, "partition": "0", "offset": "1", "group": "g"}
    assert headers == {"h": "v", **origin, "attempts": "3", "error": "ValueError: try 3 \\udc80"}
    assert counts(admin, topic) == (0, 0, 0, 1)
    assert admin.describe_topic(f"{topic}.g.dead").settings["retention_ms"] == -1


def test_a_release_uses_no_attempt_and_a_close_gives_jobs_back_at_once(url, topic, open_queue):
    produce(url, topic, [b"a"])
    first = open_queue(lease=3600)
    take_one(first).release()
    job = take_one(first)
    assert job.attempt == 1
    first.close()
    assert [each.attempt for each in open_queue().take(timeout=0)] == [2]
    with pytest.raises(tailrace.ClosedError):
        job.ack()


def test_a_value_that_cannot_be_decoded_becomes_a_dead_letter(url, topic, open_queue):
    produce(url, topic, [b"{", {"to": "a"}, None], headers=[None, None, None])
    produce(url, topic, [{"to": "b"}], headers=[{"tailrace-deliver-at": "soon"}])
    queue = open_queue(value_type=Email)
    assert drain(queue, 2) == [Email("a"), None]
    found = wait_until(lambda: (each := letters(url, f"{topic}.g.dead"))[1:] and each)
    errors = {record.value: headers["error"] for record, headers in found}
    assert "is no Email" in errors[b"{"]
    assert "tailrace-deliver-at is no time" in errors[b'{"to":"b"}']


def test_a_key_waits_for_its_earlier_job_and_no_other_key_does(url, topic, open_queue):
    produce(url, topic, numbers(50_000), keys=[b"hot"] * 50_000)
    produce(url, topic, [b"cold", b"none", b"none"], keys=[b"cold" * 20, None, None])
    queue = open_queue(order_by_key=True)
    first, *others = take(queue, 4)
    assert [job.value for job in (first, *others)] == [b"0", b"cold", b"none", b"none"]
    first.retry(delay=0.2)
    again = take_one(open_queue())  # A worker that omits the option does not turn it off.
    assert (again.value, again.attempt, queue.take(timeout=0)) == (b"0", 2, [])
    again.reject()
    for expected in numbers(3, 1):
        (job,) = queue.take(10)
        assert job.value == expected
        job.ack()


def test_a_job_of_ten_leases_length_runs_once(url, topic, open_queue):
    produce(url, topic, [b"long"])
    other, job = open_queue(), take_one(open_queue(lease=1))
    assert other.take(timeout=10) == []
    job.ack()


def test_after_job_timeout_another_worker_gets_the_job_and_the_first_is_told(
    url, topic, open_queue
):
    produce(url, topic, [b"a", b"b"])
    first = open_queue(lease=0.2, job_timeout=0.1)
    hung, unwaited = take(first, 2)
    jobs = take(open_queue(), 2)
    assert [job.attempt for job in jobs] == [2, 2]
    jobs[0].ack()
    with pytest.raises(tailrace.LeaseLostError, match="offset 0 of partition 0"):
        hung.ack()
    unwaited.reject(wait=False)
    with pytest.raises(tailrace.LeaseLostError, match="offset 1"):
        first.flush()
    jobs[1].ack()


def test_a_late_ack_counts_if_no_other_worker_has_taken_the_job(url, admin, topic, open_queue):
    produce(url, topic, [b"a"])
    job = take_one(open_queue(lease=0.2, job_timeout=0.1))
    wait_until(lambda: counts(admin, topic) == (1, 0, 0, 0))
    job.ack()
    assert counts(admin, topic) == (0, 0, 0, 0)


def test_run_acks_retries_and_stops_when_its_jobs_have_finished(
    url, admin, topic, partitions, open_queue
):
    spread(url, topic, 40)
    queue, done, together = open_queue(backoff=0), [], threading.Barrier(4)

    def handle(job):
        if job.attempt == 1 and job.value == b"7":
            raise RuntimeError("once")
        together.wait(60)
        done.append(job.value)
        if len(done) >= 37:
            queue.stop()

    queue.run(handle, concurrency=4)
    queue.flush()
    assert (sorted(done), counts(admin, topic)) == (sorted(numbers(40)), (0, 0, 0, 0))


def test_a_loop_ends_at_stop_and_a_handler_may_settle_its_job(url, admin, topic, open_queue):
    produce(url, topic, numbers(3))
    queue = open_queue()
    for job in queue:
        job.ack()
        queue.stop()
    queue.run(lambda job: (job.reject("no"), queue.stop()))
    assert counts(admin, topic) == (1, 0, 0, 1)


def test_asyncio_takes_runs_and_times_out(url, admin, topic, partitions):
    spread(url, topic, 20)
    done = []

    async def main():
        async with aio.Queue(url, topic, group="g", backoff=0, job_timeout=2) as queue:

            async def handle(job):
                if job.attempt == 1 and job.value == b"19":
                    await asyncio.sleep(60)
                done.append(job.value)
                if len(done) == 20:
                    queue.stop()

            (job,) = await queue.take(timeout=30)
            await job.release()
            async for job in queue:
                await job.ack()
                done.append(job.value)
                break
            await queue.run(handle, concurrency=5)

    asyncio.run(main())
    assert (sorted(done), counts(admin, topic)) == (sorted(numbers(20)), (0, 0, 0, 0))


def test_a_job_that_comes_for_a_cancelled_take_uses_no_attempt(url, admin, topic, open_queue):
    async def main():
        async with aio.Queue(url, topic, group="g", lease=3600) as queue:
            await queue.take(timeout=0)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(queue.take(timeout=60), 0.1)
            await asyncio.to_thread(produce, url, topic, [b"a"])
            return await asyncio.to_thread(lambda: take_one(open_queue()))

    assert asyncio.run(main()).attempt == 1


def test_only_committed_records_are_jobs(url, admin, topic, open_queue):
    queue = open_queue()
    with tailrace.Producer(url, transactional_id=topic) as producer:
        with pytest.raises(KeyError), producer.transaction():  # noqa: PT012
            producer.send(topic, b"aborted").result()
            raise KeyError
        with producer.transaction():
            producer.send(topic, b"committed").result()
            assert queue.take(timeout=0) == []
    assert (drain(queue, 1), counts(admin, topic)) == ([b"committed"], (0, 0, 0, 0))


def test_an_ack_commits_or_aborts_with_its_transaction(url, admin, topic, partitions, open_queue):
    spread(url, topic, 6)
    queue, out = open_queue(), f"{topic}-out"
    first, *others = take(queue, 6)
    with tailrace.Producer(url, transactional_id=topic) as producer:
        with pytest.raises(KeyError), producer.transaction(first):  # noqa: PT012
            producer.send(out, b"aborted").result()
            raise KeyError
        assert counts(admin, topic) == (0, 0, 6, 0)
        with producer.transaction(first):
            producer.send(out, b"first")
            first.ack()
        with producer.transaction(others):
            producer.send(out, b"others")
    assert (values(url, out), counts(admin, topic)) == ([b"first", b"others"], (0, 0, 0, 0))


def test_a_worker_that_has_lost_its_job_stores_no_output(url, topic, open_queue):
    produce(url, topic, [b"a"])
    late, out = take_one(open_queue(lease=0.2, job_timeout=0.1)), f"{topic}-out"
    job = take_one(open_queue())
    with tailrace.Producer(url, transactional_id=topic) as producer:
        with pytest.raises(tailrace.LeaseLostError), producer.transaction(late):
            producer.send(out, b"late")
        with producer.transaction(job):
            producer.send(out, b"once")
    assert values(url, out) == [b"once"]


def test_a_redrive_reaches_its_own_queue_alone_even_without_the_record(
    url, admin, topic, partitions, open_queue
):
    spread(url, topic, 8)
    shared = f"{topic}-failed"
    queues = {group: open_queue(group, dead_letter=shared, order_by_key=True) for group in "ab"}
    before = {}
    for queue in queues.values():
        for job in take(queue, 8):
            before[job.value] = job.partition, job.offset, job.key, job.headers, 1
            job.reject()
    for each in admin.describe_topic(topic).partitions:
        admin.delete_records(topic, each.id, each.end_offset)
    assert (admin.redrive(topic, "b"), admin.redrive(topic, "b")) == (8, 0)
    assert [counts(admin, topic, group) for group in "ab"] == [(0, 0, 0, 8), (8, 0, 0, 0)]
    jobs = take(queues["b"], 8)
    assert {j.value: (j.partition, j.offset, j.key, j.headers, j.attempt) for j in jobs} == before
    assert (queues["a"].take(timeout=0), values(url, topic)) == ([], [])
    assert (admin.redrive(topic, "a"), values(url, shared)) == (8, [])
    assert sorted(drain(queues["a"], 8)) == numbers(8)


def test_purge_drops_all_but_the_jobs_in_flight(url, admin, topic, open_queue):
    produce(url, topic, numbers(5), timestamps_ms=[int(time.time() * 1000) - 60_000] * 5)
    produce(url, topic, numbers(3), delay=3600)
    queue = open_queue()
    job = take_one(queue)
    assert 60_000 <= admin.describe_queue(topic, "g").oldest_ready_ms < 600_000
    assert (admin.purge_queue(topic, "g"), counts(admin, topic)) == (7, (0, 0, 1, 0))
    assert admin.describe_queue(topic, "g").oldest_ready_ms is None
    job.retry(delay=0)
    assert (drain(queue, 1), len(values(url, topic))) == ([b"0"], 8)


def test_a_job_that_comes_back_does_not_hide_the_age_of_the_backlog(url, admin, topic, open_queue):
    produce(url, topic, numbers(5), timestamps_ms=[int(time.time() * 1000) - 600_000] * 5)
    retried, rejected = take(open_queue(), 2)
    rejected.reject()
    for come_back in (lambda: admin.redrive(topic, "g"), lambda: retried.retry(delay=0)):
        come_back()
        assert admin.describe_queue(topic, "g").oldest_ready_ms >= 600_000


def test_start_counts_only_for_a_new_queue_and_a_deleted_one_says_so(url, admin, topic, open_queue):
    produce(url, topic, [b"old"])
    queue = open_queue(start="latest")
    produce(url, topic, [b"new", b"held"])
    assert take_one(open_queue(start="earliest")).value == b"new"
    job = take_one(queue)
    admin.delete_queue(topic, "g")
    for call in (job.ack, queue.take, lambda: admin.describe_queue(topic, "g")):
        with pytest.raises(tailrace.UnknownQueueError):
            call()
    assert drain(open_queue(), 3) == [b"old", b"new", b"held"]
    admin.delete_topic(topic)
    produce(url, topic, [b"again"])
    assert drain(open_queue(), 1) == [b"again"]


def test_partitions_that_are_added_join_the_queue(url, admin, topic, open_queue):
    queue = open_queue(start="latest")
    admin.add_partitions(topic, 5)
    spread(url, topic, 30)
    assert sorted(drain(queue, 30)) == sorted(numbers(30))


def test_deleted_jobs_are_a_gap_that_is_reported_once(url, admin, topic, open_queue):
    queue = open_queue()
    produce(url, topic, numbers(10))
    take_one(queue).ack()
    admin.delete_records(topic, 0, 8)
    with pytest.raises(tailrace.DataLossError) as lost:
        queue.take(timeout=30)
    assert lost.value.gap == tailrace.Gap(topic, 0, 1, 7, "trimmed")
    assert (drain(queue, 2), open_queue().take(timeout=0)) == (numbers(2, 8), [])


def test_an_ephemeral_topic_reports_what_it_has_evicted(url, admin, topic, open_queue):
    admin.create_topic(topic, cleanup_policy="ephemeral", ephemeral_buffer_bytes=4096)
    gaps, done = [], []
    queue = open_queue(on_gap=gaps.append)
    with tailrace.Producer(url) as producer:
        for _ in range(100):
            last = producer.send(topic, bytes(100)).result().offset
    while last not in done:
        done += [job.offset for job in queue.take(100)]
    assert {gap.reason for gap in gaps} == {"evicted"}
    lost = [n for gap in gaps for n in range(gap.first_offset, gap.last_offset + 1)]
    assert sorted(lost + done) == list(range(last - 99, last + 1))


def test_compaction_takes_superseded_jobs_as_it_does_for_consumers(url, admin, topic, open_queue):
    admin.create_topic(topic, cleanup_policy="compact")
    queue = open_queue()
    produce(url, topic, numbers(6), keys=[b"a", b"b"] * 3)
    admin.compact(topic)
    assert drain(open_queue("new"), 2) == [b"4", b"5"]
    found = []
    while b"5" not in found:
        found += [job.value for job in queue.take(10)]
    assert found[-2:] == [b"4", b"5"]


def test_compressed_and_large_records_are_jobs_and_dead_letters(url, admin, topic, open_queue):
    large = bytes(8 * 2**20)
    with tailrace.Producer(url, compression="zstd") as producer:
        producer.send_many(topic, [large, *numbers(3000)])
    queue = open_queue()
    take_one(queue).reject()
    assert (drain(queue, 3000), admin.redrive(topic, "g")) == (numbers(3000), 1)
    assert drain(queue, 1) == [large]


def test_compaction_keeps_a_tombstone_until_it_is_settled(url, admin, topic, open_queue):
    admin.create_topic(topic, cleanup_policy="compact", delete_retention_ms=0)
    queue = open_queue()
    produce(url, topic, [b"0", None, b"2"], keys=numbers(3))
    admin.compact(topic)
    assert values(url, topic) == drain(queue, 3) == [b"0", None, b"2"]
    admin.compact(topic)
    assert values(url, topic) == [b"0", b"2"]


def test_a_falsy_exception_is_a_failure_and_a_generator_is_no_handler(
    url, admin, topic, open_queue
):
    class NoErrorsError(Exception):
        def __len__(self):
            return 0

    def fail(job):
        queue.stop()
        raise NoErrorsError

    def generate(job):
        yield job

    produce(url, topic, [b"job"])
    queue = open_queue(max_attempts=1)
    with pytest.raises(tailrace.InvalidArgumentError, match="yield"):
        queue.run(generate)
    queue.run(fail)
    queue.flush()
    assert counts(admin, topic) == (0, 0, 0, 1)


def test_stop_ends_every_loop_of_a_shared_queue(url, topic, open_queue):
    produce(url, topic, numbers(3))
    queue = open_queue()
    loops = iter(queue), iter(queue)
    for loop in loops:
        next(loop).ack()
    queue.stop()
    assert [next(loop, None) for loop in loops] == [None, None]
    assert next(iter(queue)).value == b"2"


@pytest.mark.parametrize("max_jobs", [1, 3])
def test_a_job_that_ends_each_workers_loop_becomes_a_dead_letter(url, admin, topic, max_jobs):
    produce(url, topic, [b"bad", b"good", b"good"])
    for _ in range(8):
        with tailrace.Queue(url, topic, group="g", max_attempts=3) as queue:
            while jobs := queue.take(max_jobs, 0):
                if jobs[0].value == b"bad":
                    break
                for job in jobs:
                    job.ack()
    wait_until(lambda: counts(admin, topic) == (0, 0, 0, 1))
    assert values(url, f"{topic}.g.dead") == [b"bad"]


def test_a_rejection_counts_without_its_await(url, admin, topic):
    async def main():
        def forget(job):
            job.reject().close()
            queue.stop()

        async with aio.Queue(url, topic, group="g") as queue:
            await queue.run(forget)

    produce(url, topic, [b"job"])
    asyncio.run(main())
    assert counts(admin, topic) == (0, 0, 0, 1)
