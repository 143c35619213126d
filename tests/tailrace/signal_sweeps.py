"""Raises a signal at each point of a call in turn. Seeds seldom hit those of a clean-up."""

import contextlib
import logging
import threading

import tailrace
from tests.support import produce
from tests.tailrace.client_model import (
    Interrupt,
    MishapError,
    counts,
    interrupt,
    signalled_at,
    strict_topic,
)

MOST_POINTS = 300


def interruptions(handling=None):
    """Yield a block for each point, until one has ended before its signal was due."""

    @contextlib.contextmanager
    def block(point):
        with contextlib.suppress(Interrupt, handling or Interrupt):
            with signalled_at(point, interrupt, handling):
                yield
            assert not handling, "the call has not failed"

    for point in range(MOST_POINTS):
        before = counts["signals"]
        yield block(point)
        if counts["signals"] == before:
            return


def failing_call(url, topic):
    with tailrace.Admin(url) as admin:
        for block in interruptions(tailrace.UnknownTopicError):
            with block:
                admin.describe_topic(topic)
            admin.list_topics()


def flush(url, topic):
    """The background goes on running callbacks."""
    strict_topic(url, topic)
    with tailrace.Producer(url) as producer:
        for block in interruptions():
            with block:
                producer.flush()
            called = threading.Event()
            producer.send(topic, b"", key="k").add_done_callback(lambda _, e=called: e.set())
            assert called.wait(30)


def read_table(url, topic):
    import pyarrow as pa

    produce(url, topic, [{"n": 1}, b"no row", {"n": 2}])
    schema = pa.schema([("n", pa.int64())])
    with tailrace.Consumer(url, topic) as consumer:
        for block in interruptions(tailrace.InvalidValueError):
            consumer.seek(topic, 0, 0)
            with block:
                consumer.read_table(schema)
            try:
                table = consumer.read_table(schema)
            except tailrace.InvalidValueError:
                table = consumer.read_table(schema)
            assert table["n"].to_pylist() == [1, 2]


def job_transaction(url, topic):
    produce(url, topic, [b"job"])
    with (
        tailrace.Queue(url, topic, group="g") as queue,
        tailrace.Producer(url, transactional_id=topic) as producer,
    ):
        for block in interruptions(MishapError):
            (job,) = queue.take(timeout=30)
            with block, producer.transaction(job):
                raise MishapError
            job.release()


def main(url, topic, name):
    logging.getLogger("tailrace").addHandler(logging.NullHandler())
    globals()[name](url, topic)
    print(counts["signals"])
