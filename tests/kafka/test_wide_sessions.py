"""Fetch sessions that are wide enough to have subscriptions. The broker logs what they cost."""

import os
import random
import signal
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import tailrace
from tailrace._protocol.records import layout
from tailrace.broker.kafka.fetch_sessions import MAX_UNWATCHED
from tailrace.workers.api.topics import owner_of
from tests.kafka.support import Alias, batch
from tests.kafka.wire import Wire
from tests.support import info, wait_until

WORKERS, WIDTH = 2, 60


@pytest.fixture(scope="module")
def reads_log(tmp_path_factory):
    (path := tmp_path_factory.mktemp("reads") / "log").touch()
    return path


@pytest.fixture(scope="module")
def shared_broker(reads_log):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("programs") / "counted"))
        patch.setenv("READS_LOG", str(reads_log))
        broker = tailrace.EmbeddedBroker(workers=WORKERS)
    with broker:
        yield broker


class Session:
    """A client that moves on past the records that it gets, and keeps what it is told."""

    def __init__(self, wire, topic, width=WIDTH, by_id=False):
        self.wire, self.fields = wire, {"session_id": 0, "session_epoch": 0}
        self._name, self._epochs = topic, defaultdict(lambda: -1)
        self._version, self._topic = 12, {"topic": topic}
        if by_id:
            (found,) = wire.call("Metadata", topics=[{"name": topic}]).topics
            self._version, self._topic = 17, {"topic_id": found.topic_id}
        self.offsets, self.changed = dict.fromkeys(range(width), 0), set(range(width))
        self.told, self.forgotten, self.read = {}, set(), defaultdict(list)

    def _topics(self, numbers):
        parts = [
            {"partition": n, "fetch_offset": self.offsets[n], "partition_max_bytes": 2**20}
            | {"current_leader_epoch": self._epochs[n]}
            for n in numbers
        ]
        return [self._topic | {"partitions": parts}]

    def send(self, **fields):
        forgotten = [self._topic | {"partitions": sorted(self.forgotten)}]
        asked = {"topics": self._topics(self.changed), "forgotten_topics_data": forgotten}
        self.wire.send("Fetch", self._version, **self.fields | asked | fields)
        self.changed, self.forgotten = set(), set()

    def receive(self):
        """Return the partitions of the response, by number."""
        response = self.wire.receive()
        assert not response.error_code
        assert response.session_id
        self.fields["session_id"] = response.session_id
        self.fields["session_epoch"] += 1
        found = {p.partition_index: p for topic in response.responses for p in topic.partitions}
        for number, each in found.items():
            self.told[number] = state_of(each)
            for header, _ in layout.split(memoryview(each.records or b"")):
                self.read[number].append(header.base_offset)
                self.seek(number, header.base_offset + max(header.records, 1))
        return found

    def fetch(self, **fields):
        self.send(**fields)
        return self.receive()

    def learn_epochs(self):
        (found,) = self.wire.call("Metadata", topics=[{"name": self._name}]).topics
        self._epochs.update((each.partition_index, each.leader_epoch) for each in found.partitions)
        self.changed.update(self.offsets)

    def seek(self, number, offset):
        self.offsets[number] = offset
        self.changed.add(number)
        self.forgotten.discard(number)

    def forget(self, number):
        del self.offsets[number]
        self.told.pop(number, None)
        self.changed.discard(number)
        self.forgotten.add(number)

    def agrees_with_full_fetch(self, **fields):
        self.fetch(**fields)
        asked = {"topics": self._topics(self.offsets), "max_bytes": 2**20}
        asked["isolation_level"] = self.fields.get("isolation_level", 0)
        (full,) = self.wire.call("Fetch", self._version, **asked).responses
        states = {each.partition_index: state_of(each) for each in full.partitions}
        return states == self.told and not any(each.records for each in full.partitions)


def state_of(part):
    if part.error_code:
        return part.error_code.name
    return part.log_start_offset, part.last_stable_offset, part.high_watermark


@pytest.fixture
def cost_of(reads_log):
    def measure(work):
        """Return how many messages of each kind the work has caused, and their partitions."""
        start, found = reads_log.stat().st_size, Counter()
        work()
        for line in reads_log.read_text()[start:].splitlines():
            kind, parts = line.split()
            found.update({kind: 1, "partitions": int(parts)})
        return +found

    return measure


@pytest.fixture
def idle(bootstrap, admin, topic, cost_of):
    """Returns a new session in which no partition is due."""

    def open_session(width=WIDTH, **options):
        if topic not in admin.list_topics():
            admin.create_topic(topic, partitions=width)
        session = Session(wire, topic, width, **options)
        wait_until(lambda: not cost_of(session.fetch)["partitions"])
        return session

    with Wire(bootstrap) as wire:
        yield open_session


@pytest.mark.parametrize("width", [WIDTH, 5 * WIDTH])
def test_a_fetch_costs_what_has_changed_whatever_the_width(idle, kafka, topic, cost_of, width):
    def follow_one_record():
        kafka.produce(topic, batch(b"news"), 7)
        assert session.fetch().keys() == {7}  # Without a wait: it was acked before the fetch.
        assert not session.fetch()

    session = idle(width, by_id=width > WIDTH)
    assert cost_of(session.fetch) == {"AddCredit": WORKERS}
    assert cost_of(lambda: session.fetch(min_bytes=1, max_wait=20)) == {"AddCredit": WORKERS}
    # It is named by a push, and by the request and the reply of each of two reads.
    assert cost_of(follow_one_record)["partitions"] == 5


def test_a_narrow_session_subscribes_to_nothing(kafka, admin, topic, cost_of):
    admin.create_topic(topic, partitions=MAX_UNWATCHED)
    session = Session(kafka, topic, MAX_UNWATCHED)
    cost = cost_of(lambda: [session.fetch() for _ in range(4)])
    assert cost.keys() == {"Fetch", "Fetched", "partitions"}


def test_a_partition_that_is_forgotten_and_wanted_again_needs_no_new_subscription(
    idle, kafka, topic, cost_of
):
    session, dropped = idle(), range(MAX_UNWATCHED + 4)
    for number in dropped:
        session.forget(number)
    kafka.produce(topic, batch(b"unwanted"), 0)
    assert not session.fetch()
    for number in dropped:
        session.seek(number, 0)
    assert not cost_of(lambda: wait_until(session.agrees_with_full_fetch))["Subscribe"]
    assert session.read == {0: [0]}


def test_a_waiting_fetch_gathers_min_bytes_from_partitions_that_were_idle(idle, kafka, topic):
    session, record = idle(), batch(bytes(1000))
    session.send(min_bytes=5 * len(record), max_wait=60_000)
    for number in (3, 4, 3, 40, 41):
        kafka.produce(topic, record, number)
    session.receive()
    assert session.read == {3: [0, 1], 4: [0], 40: [0], 41: [0]}


def test_no_partition_is_starved_or_left_behind_by_a_full_response(idle, kafka, topic):
    session = idle()
    for number in range(0, WIDTH, 6):
        kafka.produce(topic, batch(b"x"), number)

    def has_served_all():
        """The client never moves on, so these partitions always have records."""
        found = session.fetch(max_bytes=1)
        assert sum(bool(each.records) for each in found.values()) <= WORKERS
        session.changed.clear()
        return len(session.read) == WIDTH // 6

    wait_until(has_served_all)


def test_a_client_that_does_not_fetch_is_sent_a_bounded_number_of_pushes(
    idle, kafka, topic, cost_of
):
    session = idle()
    cost = cost_of(lambda: [kafka.produce(topic, batch(b"x"), 1) for _ in range(20)])
    assert cost == {"Pushed": 2, "partitions": 2}
    assert session.fetch().keys() == {1}
    assert session.read == {1: list(range(20))}


@pytest.mark.parametrize("ending", ["closed", "replaced", "shrunk", "hung up"])
def test_subscriptions_end_with_their_session(idle, kafka, topic, cost_of, ending):
    session = idle()
    if ending == "hung up":
        session.send(min_bytes=1, max_wait=60_000)
        session.wire.socket.close()
        wait_until(lambda: not cost_of(lambda: kafka.produce(topic, batch(b"x"))))
    elif ending == "shrunk":
        for number in range(1, WIDTH):
            session.forget(number)
        session.fetch()
    else:
        session.changed = {0}
        session.send(session_epoch=-1 if ending == "closed" else 0)
        session.wire.receive()
    assert not cost_of(lambda: [kafka.produce(topic, batch(b"x"), n) for n in (10, 11)])


def test_an_idle_session_hears_that_its_topic_is_deleted_and_made_anew(idle, kafka, admin, topic):
    session = idle()
    session.send(min_bytes=1, max_wait=60_000)
    admin.delete_topic(topic)
    assert session.receive()
    wait_until(session.agrees_with_full_fetch)
    assert set(session.told.values()) == {"unknown_topic_or_partition"}
    admin.create_topic(topic, partitions=WIDTH)
    for offset in range(4):
        assert kafka.produce(topic, batch(b"x"), 5) == offset
        wait_until(session.agrees_with_full_fetch)
    assert session.read == {5: [0, 1, 2, 3]}


def test_an_idle_session_hears_of_a_start_that_a_smaller_buffer_has_moved(
    idle, kafka, admin, topic
):
    admin.create_topic(
        topic, partitions=WIDTH, cleanup_policy="ephemeral", ephemeral_buffer_bytes="1MiB"
    )
    kafka.produce(topic, batch(bytes(100_000)), 9)
    session = idle()
    assert session.told[9] == (0, 1, 1)
    admin.alter_topic(topic, ephemeral_buffer_bytes="64KiB")
    wait_until(session.fetch)
    assert session.told[9] == (1, 1, 1)


@pytest.mark.parametrize("seed", range(2))
def test_a_session_sees_what_full_fetches_see(idle, kafka, admin, topic, seed):
    dice, session, writer = random.Random(seed), idle(by_id=bool(seed)), Alias(kafka, topic)
    ends, sequence, is_open = Counter(), 0, False
    for _ in range(80):
        number = dice.choice([1, 2, dice.randrange(1, WIDTH)])
        match dice.choice(["produce", "produce", "trim", "seek", "forget", "isolate", "transact"]):
            case "produce":
                ends[number] = kafka.produce(topic, batch(b"x"), number) + 1
            case "trim":
                admin.delete_records(topic, number, ends[number])
            case "seek":
                session.seek(number, dice.randrange(ends[number] + 2))
            case "forget" if number in session.offsets:
                session.forget(number)
            case "isolate":
                session.fields["isolation_level"] = dice.randrange(2)
            case "transact" if is_open := not is_open:
                wait_until(lambda: writer.add(topic) == "none")
                assert writer.send(topic, b"x", sequence) >= 0
                sequence += 1
            case "transact":
                assert writer.end(commit=bool(dice.randrange(2))) == "none"
        limit = dice.choice([1, 2**20])
        wait_until(lambda limit=limit: session.agrees_with_full_fetch(max_bytes=limit), 20)
    assert session.read[0]
    assert len(session.read) > 3


def pid_of_owner(url, topic, partition):
    return info(url).workers[owner_of(topic, partition, WORKERS)].pid


def test_a_stalled_worker_does_not_hold_back_anothers_records(idle, kafka, url, topic):
    session, stalled = idle(), pid_of_owner(url, topic, 1)
    os.kill(stalled, signal.SIGSTOP)
    try:
        for max_wait in (0, 60_000, 60_000):
            session.send(min_bytes=1, max_wait=max_wait)
            kafka.produce(topic, batch(b"x"), 0)
            assert session.receive().keys() == {0}
    finally:
        os.kill(stalled, signal.SIGCONT)
    wait_until(session.agrees_with_full_fetch)
    assert session.read == {0: [0, 1, 2]}


def test_a_killed_workers_idle_partitions_are_fenced_and_watched_again(
    idle, kafka, admin, url, topic, cost_of
):
    admin.create_topic(topic, partitions=WIDTH)
    kafka.produce(topic, batch(b"before"))
    session = idle()
    session.learn_epochs()
    wait_until(lambda: not cost_of(session.fetch)["partitions"])
    session.send(min_bytes=1, max_wait=60_000)
    os.kill(pid_of_owner(url, topic, 0), signal.SIGKILL)
    own = set(range(0, WIDTH, WORKERS))
    assert session.receive().keys() == own

    def is_fenced():
        session.fetch()
        return {n for n, told in session.told.items() if told == "fenced_leader_epoch"} == own

    wait_until(is_fenced)
    session.learn_epochs()
    wait_until(lambda: not cost_of(session.fetch)["partitions"])
    assert kafka.produce(topic, batch(b"after")) == 1
    assert session.fetch().keys() == {0}
    assert session.read == {0: [0, 1]}
