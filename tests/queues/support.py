"""What the tests of queues share."""

import time

import tailrace
from tests.support import produce


def numbers(count, start=0):
    return [b"%d" % n for n in range(start, start + count)]


def take(queue, count, seconds=60):
    """Return exactly that many jobs, over as many takes as that needs."""
    jobs, deadline = [], time.monotonic() + seconds
    while len(jobs) < count:
        assert time.monotonic() < deadline, f"only {len(jobs)} of {count} jobs came"
        jobs += queue.take(count - len(jobs))
    return jobs


def take_one(queue):
    return take(queue, 1)[0]


def drain(queue, count):
    """Take and ack that many jobs, check that no other is ready, and return their values."""
    found = []
    while len(found) < count:
        for job in (take_one(queue), *queue.take(count, 0)):
            found.append(job.value)
            job.ack(wait=False)
    queue.flush()
    assert queue.take(timeout=0) == []
    return found


def counts(admin, topic, group="g"):
    found = admin.describe_queue(topic, group)
    return found.ready, found.delayed, found.in_flight, found.dead


def letters(url, name):
    """Return each dead letter, with the headers that the broker has added as text."""
    with tailrace.Consumer(url, name) as consumer:
        return [
            (record, {name.removeprefix("tailrace-"): v.decode() for name, v in record.headers})
            for record in consumer.read_to_end()
        ]


def leave_one_job_in_each_state(url, topic):
    """0 is acked, 1 dead, 2 failed once and ready, 3 redriven, 4 untaken, and two are delayed."""
    produce(url, topic, numbers(4), partition=0)
    with tailrace.Queue(url, topic, group="g") as queue, tailrace.Admin(url) as admin:
        acked, dead, failed, redriven = take(queue, 4)
        redriven.reject()
        assert admin.redrive(topic, "g") == 1
        acked.ack()
        dead.reject()
        failed.retry(delay=0)
        produce(url, topic, [b"4"], partition=0)
        produce(url, topic, [b"later"] * 2, delay=1.5e9, partition=0)


def check_each_state(url, topic):
    with (
        tailrace.Queue(url, topic, group="g", timeout=60) as queue,
        tailrace.Admin(url, timeout=60) as admin,
    ):
        assert counts(admin, topic) == (3, 2, 0, 1)
        jobs = take(queue, 3)
        assert [(job.value, job.attempt) for job in jobs] == [(b"2", 2), (b"3", 1), (b"4", 1)]
        for job in jobs:
            job.ack()
        assert (admin.redrive(topic, "g"), drain(queue, 1)) == (1, [b"1"])
