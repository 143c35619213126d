"""Fetch sessions. The differential test has their usual answers and their errors."""

import pytest
from kio.schema.errors import ErrorCode as Code

from tailrace._protocol.limits import MAX_PARTITIONS
from tailrace.broker.kafka import fetch_sessions
from tailrace.broker.kafka.codec import Fields
from tests.kafka.differential.scenarios import Fetcher
from tests.kafka.support import batch
from tests.kafka.wire import Wire
from tests.support import wait_until


def test_a_waiting_fetch_is_answered_with_only_the_partition_that_has_news(probe, kafka):
    fetcher = Fetcher(probe)
    fetcher.settle({0: 0, 1: 0})
    probe.wire.send("Fetch", **fetcher.next(min_bytes=1, max_wait=60_000))
    kafka.produce(probe.name, batch(b"news"), 1)
    ((found,),) = (topic.partitions for topic in probe.wire.receive().responses)
    assert (found.partition_index, found.high_watermark) == (1, 1)
    assert b"news" in found.records


def test_partitions_take_turns_when_a_response_has_room_for_one(probe, admin):
    admin.create_topic(wide := f"{probe.name}-wide", partitions=6)
    for number in range(6):
        probe.wire.produce(wide, batch(b"x"), number)
    fetcher, served = Fetcher(probe, wide), set()
    fetcher.settle(dict.fromkeys(range(6), 0))

    def has_served_all():
        """The client never moves on, so every partition always has records."""
        for topic in probe.call("Fetch", **fetcher.next(max_bytes=1)).responses:
            served.update(each.partition_index for each in topic.partitions if each.records)
        return len(served) == 6

    wait_until(has_served_all)


def test_another_connection_can_neither_use_nor_close_a_session(probe, bootstrap):
    fetcher = Fetcher(probe)
    fetcher.settle({0: 0})
    with Wire(bootstrap) as other:
        asked = fetcher.next()
        assert other.call("Fetch", **asked).error_code is Code.fetch_session_id_not_found
        other.call("Fetch", **asked | {"session_epoch": -1})
    assert probe.call("Fetch", **asked).session_id == fetcher.id


def request(numbers, session=None, topic="t"):
    topics = [Fields(topic=topic, partitions=[Fields(partition=number) for number in numbers])]
    named = {"session_id": session.id, "session_epoch": session.next_epoch} if session else {}
    fields = {"session_id": 0, "session_epoch": 0, "forgotten_topics_data": []} | named
    return Fields(version=12, isolation_level=0, topics=topics, **fields)


def test_sessions_stay_within_their_bounds_and_give_their_room_back(monkeypatch):
    sessions = fetch_sessions.FetchSessions()
    assert not sessions.resume(1, request(range(MAX_PARTITIONS + 1)))
    assert not sessions.resume(1, request([0], topic="t" * 1000))
    monkeypatch.setattr(fetch_sessions, "MAX_CACHED_PARTITIONS", 10)
    for _ in range(3):  # Each replaces the last.
        first = sessions.resume(1, request(range(6)))
    assert not sessions.resume(2, request(range(5)))
    assert sessions.resume(2, request(range(4)))
    with pytest.raises(fetch_sessions.SessionError) as refusal:
        sessions.resume(1, request([6], first))
    assert refusal.value.code is Code.fetch_session_id_not_found
    sessions.close(2)
    assert sessions.resume(3, request(range(10)))


def test_a_sessions_epoch_wraps_around_to_1():
    sessions = fetch_sessions.FetchSessions()
    session = sessions.resume(1, request([0]))
    session.next_epoch = 2**31 - 1
    assert sessions.resume(1, request([], session)).next_epoch == 1
