"""Backups in the test's own process, and traffic whose cuts can be judged."""

import asyncio
import contextlib
import itertools
import random
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import tailrace
from tailrace._tools import Target
from tailrace.broker.backup.copier import Copier
from tailrace.broker.backup.inventory import BackupDirectory
from tailrace.broker.backup.source import BackupSource
from tests.support import produce, records, values

PARTITIONS = 3


class Watcher:
    """Stands in for the progress bar, and calls back as bytes are stored."""

    def __init__(self, on_bytes):
        self.advance, self.expect = on_bytes, lambda _: None


def back_up(url, folder, on_bytes=lambda _: None, keep_ms=10**9):
    async def run():
        folder.mkdir(exist_ok=True)
        with contextlib.closing(BackupSource(Target(url, {}))) as source:
            return await Copier(BackupDirectory(folder), source, Watcher(on_bytes)).run(keep_ms)

    return asyncio.run(run())


@contextlib.contextmanager
def opened(folder, **settings):
    """A broker on a copy, so that the backup stays as it is."""
    shutil.copytree(folder, copy := folder.with_name(f"opened-{random.getrandbits(32)}"))
    with tailrace.EmbeddedBroker(copy, workers=1, **settings) as broker:
        yield broker.url


@contextlib.contextmanager
def restoring_afterwards(broker, folder, topic, new_values):
    """Undo the block by a restore. The broker's clients find it back with those values added."""
    back_up(broker.url, folder)
    yield
    broker._stop()
    with tailrace.EmbeddedBroker(folder, workers=1) as restored:
        produce(restored.url, topic, new_values)
    shutil.rmtree(broker.data_directory)
    folder.rename(broker.data_directory)
    broker._start()


def whole(url, topic, **options):
    found = records(url, topic, **options)
    return sorted((r.partition, r.offset, r.timestamp_ms, r.key, r.value, r.headers) for r in found)


class _AbortError(Exception):
    pass


def _feed(url, stop):
    with tailrace.Producer(url) as producer:
        for n in itertools.takewhile(lambda _: not stop.wait(0.002), itertools.count()):
            producer.send("in", b"%d" % n, partition=n % PARTITIONS)


def _transform(url, stop, name, source, target):
    dice = random.Random(name)
    with (
        tailrace.Producer(url, transactional_id=name) as producer,
        tailrace.Consumer(url, source, group=target) as consumer,
    ):
        while not stop.is_set():
            survivable = contextlib.suppress(_AbortError, tailrace.RebalancedError)
            with survivable, producer.transaction(consumer):
                for record in consumer.poll(0.05):
                    producer.send(target, record.value, partition=dice.randrange(PARTITIONS))
                producer.flush()
                if dice.random() < 0.2:
                    raise _AbortError


def _relay(url, stop):
    with tailrace.Producer(url) as producer, tailrace.Consumer(url, "in", group="plain") as reader:
        while not stop.is_set():
            for record in reader.poll(0.05):
                producer.send("plain", record.value)
            producer.flush()
            reader.commit()


@contextlib.contextmanager
def pipelines(url, **settings):
    """Two exactly-once stages in a row, the first with two members, and one at least once."""
    with tailrace.Admin(url) as admin:
        for topic in ("in", "once", "twice", "plain"):
            admin.create_topic(topic, partitions=PARTITIONS, **settings)
    stop = threading.Event()
    stages = ("a", "in", "once"), ("b", "in", "once"), ("c", "once", "twice")
    with ThreadPoolExecutor(5) as pool:
        running = [pool.submit(_transform, url, stop, *stage) for stage in stages]
        running += [pool.submit(_feed, url, stop), pool.submit(_relay, url, stop)]
        try:
            yield
        finally:
            stop.set()
        for each in running:
            each.result()


def committed_values(url, source, group):
    """What the group has got past."""
    with tailrace.Admin(url) as admin:
        known = admin.describe_group(group).partitions if group in admin.list_groups() else []
    assert all((each.committed_offset or 0) <= each.end_offset for each in known)
    offsets = Counter({each.partition: each.committed_offset or 0 for each in known})
    return Counter(r.value for r in records(url, source) if r.offset < offsets[r.partition])


def check_pipelines(url):
    """Return how many records have come through both stages."""
    for source, target in (("in", "once"), ("once", "twice")):
        assert Counter(values(url, target)) == committed_values(url, source, target)
    assert committed_values(url, "in", "plain").keys() <= set(values(url, "plain"))
    return len(values(url, "twice"))
