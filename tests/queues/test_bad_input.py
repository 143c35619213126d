"""Input that is refused, and keys that lack a right."""

import math
from datetime import UTC, datetime

import numpy as np
import pytest

import tailrace
from tailrace._protocol import wire
from tailrace.workers import topic_rules
from tailrace.workers.api.settings import BrokerSettings
from tailrace.workers.api.topics import Catalog, Topic
from tailrace.workers.queues import table
from tailrace.workers.queues.history import ROW
from tailrace.workers.queues.offset_set import PAGE, OffsetSet
from tests.broker.test_security import Secured
from tests.queues.support import counts, drain, numbers, take, take_one
from tests.support import Raw, produce, values, wait_until


@pytest.mark.parametrize(
    "when",
    [
        {"delay": -1},
        {"delay": math.nan},
        {"delay": math.inf},
        {"delay": 1e12},
        {"delay": 1_798_761_605},  # It is `time.time() + 5`.
        {"delay": "60"},
        {"delay": True},
        {"deliver_at": datetime(2030, 1, 1)},
        {"deliver_at": datetime(9999, 1, 1, tzinfo=UTC)},
        {"deliver_at": 1_900_000_000},
        {"delay": 1, "deliver_at": datetime(2030, 1, 1, tzinfo=UTC)},
    ],
    ids=str,
)
def test_an_absurd_delay_is_refused_and_nothing_is_stored(url, admin, topic, when):
    admin.create_topic(topic)
    with tailrace.Producer(url) as producer:
        for send in (
            producer.send,
            lambda to, value, **more: producer.send_many(to, [value], **more),
        ):
            with pytest.raises(tailrace.InvalidArgumentError, match=r"delay|deliver_at"):
                send(topic, b"v", **when)
    assert values(url, topic) == []


def test_a_refused_settlement_leaves_the_job_to_settle(url, topic, open_queue):
    produce(url, topic, [b"a"])
    job = take_one(open_queue())
    with pytest.raises(tailrace.InvalidArgumentError, match="50 years"):
        job.retry(delay=1e12)
    job.ack()
    with pytest.raises(tailrace.InvalidArgumentError, match="settled already"):
        job.reject()


@pytest.mark.parametrize(
    "option",
    [{"lease": 0}, {"lease": 1e9}, {"max_attempts": 0}, {"backoff": -1}, {"job_timeout": "1"}],
    ids=str,
)
def test_a_bad_option_is_named(open_queue, option):
    with pytest.raises(tailrace.InvalidArgumentError, match=next(iter(option))):
        open_queue(**option)


def test_a_dead_letter_topic_must_keep_letters_and_not_lead_back(url, admin, topic, open_queue):
    second, third = f"{topic}-2", f"{topic}-3"
    admin.create_topic(f"{topic}-compacted", cleanup_policy="compact")
    open_queue(dead_letter=second)
    tailrace.Queue(url, second, group="g", dead_letter=third).close()
    for source in (topic, second, third):
        with pytest.raises(tailrace.InvalidArgumentError, match="lead back"):
            tailrace.Queue(url, source, group="loop", dead_letter=topic)
    with pytest.raises(tailrace.InvalidArgumentError, match="would lose dead letters"):
        open_queue(dead_letter=f"{topic}-compacted")
    with pytest.raises(tailrace.InvalidTopicError, match="another dead_letter"):
        open_queue("a group with spaces")
    assert "loop" not in {group for _, group in admin.list_queues()}


def test_a_dead_letter_that_cannot_be_written_is_kept_until_it_can(url, admin, topic, open_queue):
    admin.create_topic(small := f"{topic}-small", max_message_bytes=10)
    produce(url, topic, [bytes(100), b"next"])
    rejected, other = take(open_queue(dead_letter=small), 2)
    with pytest.raises(tailrace.StorageError, match="max_message_bytes"):
        rejected.reject()
    other.ack()
    assert counts(admin, topic) == (0, 0, 1, 0)
    admin.alter_topic(small, max_message_bytes=None)
    wait_until(lambda: counts(admin, topic) == (0, 0, 0, 1))


def test_acks_for_jobs_that_were_never_taken_settle_nothing(url, admin, topic, open_queue):
    produce(url, topic, numbers(3))
    queue = open_queue()
    held = take_one(queue)
    with Raw(url) as raw:
        (found,) = raw.call("list_queues", topic=topic)["found"]
        member = ["g", found["id"], found["dead_letter"], 1, 30_000, 5]
        offsets = [0, 1, 3, 2**63 - 1]
        part = {"topic": topic, "partition": 0, "acks": offsets, "failures": [[2, 1, None]]}
        (settled,) = raw.call("settle", parts=[part], member=member)["parts"]
        assert sorted(settled["lost"]) == sorted([*offsets, 2])
        part["failures"] = [[2, 1, 2**62]]
        assert raw.call("settle", parts=[part], member=member)["code"] == "bad_request"
        for kind in ("fetch", "get_offsets"):
            (hidden,) = raw.call(kind, parts=[{"topic": f"@{topic}", "partition": 0, "offset": 0}])[
                "parts"
            ]
            assert hidden["error"]["code"] == "invalid_topic"
    held.ack()
    assert drain(queue, 2) == numbers(2, 1)


def test_a_topic_has_a_limited_number_of_queues():
    wide = "wide"
    catalog = Catalog(1, {wide: Topic(wide, 1, 16_384, {})})
    for group in ("a", "b"):
        catalog.apply(
            topic_rules.decide(catalog, wire.DeclareQueue(wide, group), BrokerSettings(workers=1))
        )
    with pytest.raises(tailrace.LimitExceededError, match="32,768"):
        topic_rules.decide(catalog, wire.DeclareQueue(wide, "c"), BrokerSettings(workers=1))


def test_over_ten_million_delayed_jobs_fit_in_a_partition_at_15_bytes_each():
    jobs, count = table.JobTable(0), 10_240_000
    jobs.unsettled.add(OffsetSet.between(0, count))
    rows = np.zeros(PAGE, ROW)
    rows["slot"], rows["due_ms"] = np.arange(PAGE), 2000
    for page in range(count // PAGE):
        jobs.history.put(page, rows, 1000)
    assert (len(jobs.history.waiting), jobs.is_full) == (count, False)
    assert sum(map(len, jobs.history.pages.values())) == 15 * count


@pytest.mark.slow
def test_a_worker_needs_its_rights_and_dead_letters_go_nowhere_else(tmp_path):
    secured = Secured(tmp_path)
    url, root = secured.url, secured.keys("root")
    try:
        keys = secured.grant("worker", consume=["secret"], groups=["g", "h", "x.y"])
        with tailrace.Queue(url, "secret", group="g", **keys) as queue:
            take_one(queue).reject()
            secured.grant("worker", consume=["secret"], groups=["h", "x.y"])
            with pytest.raises(tailrace.NotAuthorizedError, match="group 'g'"):
                queue.take()
        assert values(url, "secret.g.dead", **root) == [b"the payload"]
        tailrace.Queue(url, "secret", group="h", dead_letter="payments", **root).close()
        for group, options in (("h", {}), ("h", {"dead_letter": "other"}), ("x.y", {})):
            with (
                pytest.raises(tailrace.NotAuthorizedError, match="'produce'"),
                tailrace.Queue(url, "secret", group=group, **options, **keys) as queue,
            ):
                queue.take()
        with tailrace.Admin(url, **keys) as admin:
            assert admin.list_queues() == [("secret", "h")]
            assert counts(admin, "secret", "h") == (1, 0, 0, 0)
            for call in (admin.redrive, admin.purge_queue, admin.delete_queue):
                with pytest.raises(tailrace.NotAuthorizedError, match="'admin'"):
                    call("secret", "h")
    finally:
        secured.served.kill()
