"""Fetch sessions (KIP-227), in which requests and responses name only what has changed.

A session belongs to its connection, which has one at most. Clients begin a new session whenever
they reconnect, so it does not matter which gateway they reach, and nobody can use another's.

A fetch reads only the partitions that are *due*. A partition stops being due when a read has found
the client at its end, and a subscription watches it. It is due again when a request or a push
names it.
"""

import itertools
import random
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from uuid import UUID

from kio.schema.errors import ErrorCode as Code

from tailrace._protocol.limits import MAX_PARTITIONS, MAX_TOPIC_NAME
from tailrace.broker.kafka.codec import Fields
from tailrace.broker.kafka.fetch_watches import Key, Watches

MAX_CACHED_PARTITIONS = 100_000
"""The most partitions in all the sessions of one gateway."""
MAX_UNWATCHED = 16
"""A session reads up to this many idle partitions in each fetch, rather than subscribe anew."""
_OPENING_EPOCH, _SESSIONLESS_EPOCH, _LAST_EPOCH = 0, -1, 2**31 - 1
_TOPIC_ID_VERSION = 13

Ends = tuple[int, int, int]
"""A partition's high watermark, last stable offset and start."""


def _key(topic: Fields, partition: int) -> Key:
    return topic.get("topic_id") or topic.get("topic"), partition


class SessionError(Exception):
    """The whole fetch fails with `code`, and its client starts over with a full fetch."""

    def __init__(self, code: Code) -> None:
        self.code = code


@dataclass
class FetchSession:
    by_id: bool
    id: int = field(default_factory=lambda: random.randint(1, _LAST_EPOCH))
    next_epoch: int = 1
    wanted: dict[Key, Fields] = field(default_factory=dict)
    """Each partition as it was last asked for. Those with the lowest `turn` are read first."""
    watches: Watches = field(default_factory=Watches)
    _told: dict[Key, Ends] = field(default_factory=dict)
    """What the client knows of each partition that has no error."""
    _turns: Iterator[int] = field(default_factory=itertools.count)
    _isolation_level: int = 0

    def update(self, request: Fields) -> None:
        due = self.watches.due
        for topic in request.topics:
            for each in topic.partitions:
                each.key = key = _key(topic, each.partition)
                known = self.wanted.get(key)
                each.turn = known.turn if known else next(self._turns)
                self.wanted[key] = each
                if request.session_epoch:  # A full fetch reads its own topics.
                    due.add(key)
        for topic in request.forgotten_topics_data if request.session_epoch else ():
            for number in topic.partitions:
                self.wanted.pop(key := _key(topic, number), None)
                self._told.pop(key, None)
        if request.session_epoch and request.isolation_level != self._isolation_level:
            due.update(self.wanted)
        self._isolation_level = request.isolation_level
        # A forgotten partition stays watched, since clients soon ask for most of them again.
        if len(self.watches) > 2 * len(self.wanted) + MAX_UNWATCHED:
            self.watches.close()

    def take_due(self) -> list[Fields]:
        """Return the partitions that are due, as the topics of a fetch, which must `note` each."""
        keys, self.watches.due = self.watches.due, set()
        due = sorted(filter(None, map(self.wanted.get, keys)), key=lambda each: each.turn)
        runs = itertools.groupby(due, lambda each: each.key[0])
        return [self.topic(given, list(run)) for given, run in runs]

    def topic(self, given: str | UUID | None, partitions: list[Fields]) -> Fields:
        """Return a topic as a request has it."""
        return Fields(**{"topic_id" if self.by_id else "topic": given}, partitions=partitions)

    def note(
        self, asked: Fields, code: Code, ends: Ends | None, *, has_records: bool, is_idle: bool
    ) -> bool:
        """Note a partition's outcome, and return whether it is news to the client."""
        key: Key = asked.key
        asked.is_idle = is_idle and not (code or has_records)
        if not (asked.is_idle and key in self.watches):
            self.watches.due.add(key)
        if code:
            self._told.pop(key, None)  # So the client also hears that the error is over.
            return True
        if has_records:  # The others come first next time, so that a full response starves none.
            asked.turn = next(self._turns)
        if ends is None or ends == self._told.get(key):
            return has_records
        self._told[key] = ends
        return True

    def served(self) -> Collection[Key]:
        """Return the partitions that have been read without an error."""
        return self._told.keys()


class FetchSessions:
    """The sessions of one gateway, by the id of each connection's `Caller`.

    No session is evicted for another. A client that finds no room goes on with full fetches.
    """

    def __init__(self) -> None:
        self._open: dict[int, FetchSession] = {}
        self._partitions = 0

    def close(self, owner: int) -> None:
        if session := self._open.pop(owner, None):
            self._partitions -= len(session.wanted)
            session.watches.close()

    def resume(self, owner: int, request: Fields) -> FetchSession | None:
        """Open, continue or close the session that a fetch names, and return it if it is open.

        An incremental fetch is left with no topics, since the session knows which are due.
        """
        epoch, session = request.get("session_epoch", _SESSIONLESS_EPOCH), self._open.get(owner)
        is_named = session and session.id == request.get("session_id")
        by_id = request.version >= _TOPIC_ID_VERSION
        if epoch == _SESSIONLESS_EPOCH:
            if is_named:
                self.close(owner)
            return None
        if epoch == _OPENING_EPOCH:
            return self._keep(owner, FetchSession(by_id), request)
        if not (session and is_named):
            raise SessionError(Code.fetch_session_id_not_found)
        if epoch != session.next_epoch:
            raise SessionError(Code.invalid_fetch_session_epoch)
        if by_id != session.by_id:
            raise SessionError(Code.fetch_session_topic_id_error)
        session.next_epoch = epoch % _LAST_EPOCH + 1
        kept = self._keep(owner, session, request)
        if session.wanted and not kept:
            raise SessionError(Code.fetch_session_id_not_found)
        request.topics = []
        return kept

    def _keep(self, owner: int, session: FetchSession, request: Fields) -> FetchSession | None:
        """Update the session, and make it the connection's unless it is empty or too large."""
        if self._open.get(owner) is session:
            self._partitions -= len(self._open.pop(owner).wanted)
        self.close(owner)
        session.update(request)
        room = min(MAX_PARTITIONS, MAX_CACHED_PARTITIONS - self._partitions)
        longest = max((len(topic.get("topic", "")) for topic in request.topics), default=0)
        if not 0 < len(session.wanted) <= room or longest > MAX_TOPIC_NAME:
            session.watches.close()
            return None
        self._open[owner] = session
        self._partitions += len(session.wanted)
        return session
