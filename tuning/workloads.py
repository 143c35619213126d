"""What a broker on trial is given to do. Each run has a topic of its own, which is then deleted."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tailrace
from tuning import trials


class Workload(NamedTuple):
    name: str
    run: Callable[[str, int, int, int], float]
    """Takes a URL, partitions, a count of records and their size. Returns records a second."""
    most_records: int


@contextlib.contextmanager
def _opened_topic(url: str, partitions: int) -> Iterator[str]:
    """With one record in each partition, since the first costs the syncs of a manifest."""
    with trials.scratch_topic(url, partitions) as topic:
        with tailrace.Producer(url) as producer:
            for partition in range(partitions):
                producer.send(topic, b"", partition=partition)
        yield topic


def _stream(url: str, partitions: int, count: int, size: int) -> float:
    with _opened_topic(url, partitions) as topic:
        produced = trials.send_many(url, topic, count, size)
        consumed = trials.consume(url, topic, count + partitions)
    return 1 / (1 / produced + 1 / consumed)


def _acks(url: str, partitions: int, count: int, size: int) -> float:
    with _opened_topic(url, partitions) as topic:
        return 1 / statistics.median(trials.ack_seconds(url, topic, count, size))


STREAM = Workload("producing and then consuming in bulk", _stream, 500_000)
ACKS = Workload("the median time to one record's ack", _acks, 2000)
