"""Keeps a consumer's partitions supplied: one fetch at a time for each worker, ahead of need.

A poll may come back empty only if every worker has said that it had nothing new at the poll's
deadline. So fetches wait until that deadline at most, and each empty answer is noted as such.

In a cluster, a sequencer may send a cursor on a *detour* to a node with a copy of its segment.
The cursor comes back at the end of that, or after any failure.
"""

import functools
import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from tailrace import _wire as wire
from tailrace._client.session import NEVER, Lane, Session, as_error, backoff_seconds
from tailrace._errors import (
    LogRewoundError,
    NotOwnerError,
    TailraceError,
)
from tailrace._limits import MAX_PARTITIONS
from tailrace._values import Gap, Isolation

_MAX_WAIT_SECONDS = 2.0
_RECHECK_SECONDS = 0.05
_ROUNDING_SECONDS = 0.002
_ANY_WORKER = -1


class Piece(NamedTuple):
    """One answer for one partition: what a reader gets between where it is and `next_offset`."""

    content: memoryview | Gap | TailraceError
    next_offset: int
    epoch: int


class Cursor:
    """A consumer's place in one partition."""

    def __init__(self, topic: str, topic_id: int, partition: int, offset: int) -> None:
        self.topic = topic
        self.topic_id = topic_id
        self.partition = partition
        self.paused = False
        self.withheld = False
        """Its group does not let this consumer read it now."""
        self.pieces: deque[Piece] = deque()
        self.generation = 0
        self.detour: wire.CopyHint | None = None
        self.no_detour_below = 0
        self.skipped = range(0)
        """The offsets after the last record that was decoded, which hold none for this reader."""
        self.move(offset)

    @property
    def resting(self) -> bool:
        return self.paused or self.withheld

    @property
    def slot(self) -> wire.Slot:
        return self.topic, self.partition, self.topic_id

    def move(self, offset: int, epoch: int = 0) -> None:
        """Go to `offset`, and drop all that was fetched or asked for."""
        self.offset, self.epoch = offset, epoch
        """After the last record that was decoded."""
        self.fetch_offset, self.fetch_epoch = offset, epoch
        """After the last piece."""
        if offset != self.skipped.stop:
            self.skipped = range(offset, offset)
        self.pieces.clear()
        self.generation += 1
        """Rises with every move and every piece, which makes earlier requests stale."""


class _Fetch(NamedTuple):
    asked: dict[tuple[str, int], tuple[Cursor, int]]
    ends_at: float


class _Feed:
    """The cursors that one worker serves."""

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.cursors: deque[Cursor] = deque()
        self.fetch: _Fetch | None = None
        self.behind = False
        """The last answer ended before the end of a log."""
        self.quiet_at = -NEVER
        """The worker had nothing new at this time."""
        self.answered_at = -NEVER
        self.retry_at = 0.0
        self.failures = 0
        self.last_error: TailraceError | None = None

    def buffered_bytes(self) -> int:
        contents = (piece.content for cursor in self.cursors for piece in cursor.pieces)
        return sum(len(content) for content in contents if isinstance(content, memoryview))


class Fetcher:
    def __init__(self, session: Session, fetch_bytes: int, isolation: Isolation) -> None:
        self._session = session
        self._isolation = isolation
        self._fetch_bytes = fetch_bytes
        self._feeds: list[_Feed] = []
        self._feed_of: dict[Cursor, _Feed] = {}
        self.supplied: dict[Cursor, None] = {}
        """The cursors that may have pieces, in the order in which they got them."""
        self.ends: dict[Cursor, int] | None = None
        """If set, only these cursors are supplied, and only up to these offsets."""
        self.catalog_version = 0
        self._outdated = False
        self._departures = session.departures
        self._lanes: dict[Cursor, Lane] = {}
        self.yielding = False
        """Nothing is fetched ahead, since a small answer is awaited and would queue behind it."""

    @property
    def outdated(self) -> bool:
        """The topics, or where they are, may have changed since `assign`."""
        return self._outdated or self._departures != self._session.departures

    @outdated.setter
    def outdated(self, value: bool) -> None:
        self._outdated = value

    def assign(self, lanes: dict[Cursor, Lane], catalog_version: int) -> None:
        self.catalog_version, self.outdated = catalog_version, False
        self._departures = self._session.departures
        if lanes == self._lanes:
            return
        self._lanes = lanes
        for feed in self._feeds:
            feed.fetch = None
        self._feeds, self._feed_of = [], {}
        filling: dict[Lane, _Feed] = {}
        for cursor, lane in lanes.items():
            if lane not in filling or len(filling[lane].cursors) == MAX_PARTITIONS:
                filling[lane] = _Feed(lane)
                self._feeds.append(filling[lane])
            filling[lane].cursors.append(cursor)
            self._feed_of[cursor], cursor.detour = filling[lane], None

    def start_over(self, cursor: Cursor) -> None:
        """Note that the cursor was moved, paused or resumed."""
        if cursor.detour:
            self._steer(cursor, None)
        self._refresh(self._feed_of[cursor])

    def _refresh(self, feed: _Feed) -> None:
        feed.fetch, feed.quiet_at, feed.answered_at = None, -NEVER, self._session.clock()
        self._session.news += 1

    def _steer(self, cursor: Cursor, detour: wire.CopyHint | None) -> None:
        lane = Lane(detour.url, _ANY_WORKER) if detour else self._lanes[cursor]
        self._feed_of[cursor].cursors.remove(cursor)
        fitting = (f for f in self._feeds if f.lane == lane and len(f.cursors) < MAX_PARTITIONS)
        feed = next(fitting, None) or _Feed(lane)
        if feed not in self._feeds:
            self._feeds.append(feed)
        feed.cursors.append(cursor)
        self._feed_of[cursor], cursor.detour, feed.behind = feed, detour, True
        cursor.generation += 1
        self._refresh(feed)

    def _turn_back(self, cursors: Iterable[Cursor]) -> None:
        for cursor in list(cursors):
            if cursor.detour:
                cursor.no_detour_below = cursor.detour.stop_offset
                self._steer(cursor, None)

    def _leave_silent_detours(self) -> None:
        for feed in [each for each in self._feeds if each.lane.worker == _ANY_WORKER]:
            if self._session.is_silent(feed.lane.url):
                self._turn_back(feed.cursors)

    def _wants_more(self, cursor: Cursor) -> bool:
        if cursor.resting or (cursor.pieces and isinstance(cursor.pieces[-1].content, Exception)):
            return False
        return self.ends is None or cursor.fetch_offset < self.ends.get(cursor, 0)

    def prefetch(self) -> None:
        self._leave_silent_detours()
        for feed in self._feeds:
            self._prefetch(feed)

    def _prefetch(self, feed: _Feed) -> None:
        # One that has caught up is asked too, or another's backlog would hide its new records.
        due = feed.behind or self._session.clock() - feed.answered_at > _RECHECK_SECONDS
        if self.yielding or feed.fetch:
            return
        if due and feed.buffered_bytes() <= self._fetch_bytes:
            self._ask(feed, 0.0)

    def wait(self, started_at: float, deadline: float, patience: float) -> float | None:
        """Ask for news up to `deadline`. Return when to be called again, or None if there is none.

        Raises when a worker has failed, or been silent, for `patience` seconds since `started_at`.
        """
        self._leave_silent_detours()
        now, wake_at = self._session.clock(), None
        for feed in self._feeds:
            if feed.quiet_at >= deadline or not any(map(self._wants_more, feed.cursors)):
                continue
            if (error := feed.last_error) and not error.retriable:
                feed.last_error = None
                raise error
            # An earlier and longer poll may have left a fetch that waits past this deadline.
            too_long = feed.fetch and feed.fetch.ends_at > max(now, deadline) + _ROUNDING_SECONDS
            if not feed.fetch or (too_long and now >= deadline):
                self._ask(feed, min(max(deadline - now, 0.0), _MAX_WAIT_SECONDS, patience / 2))
            give_up_at = max(started_at, feed.answered_at) + patience
            if now >= give_up_at:
                raise feed.last_error or self._session.no_answer(feed.lane.url, patience)
            due = [time for time in (deadline, feed.retry_at) if time > now]
            wake_at = min(wake_at or NEVER, give_up_at, *due)
        return deadline if wake_at is None and now < deadline else wake_at

    def _ask(self, feed: _Feed, wait: float) -> None:
        now = self._session.clock()
        cursors = list(filter(self._wants_more, feed.cursors))
        if not cursors or now < feed.retry_at or not self._session.reach(feed.lane.url):
            return
        feed.cursors.rotate(-1)  # The first partition of a fetch may take all of its bytes.
        parts = [
            wire.ReadPart(
                *c.slot,
                offset=c.fetch_offset,
                epoch=c.fetch_epoch,
                detour=c.fetch_offset >= c.no_detour_below,
                segment=c.detour.segment if c.detour else 0,
            )
            for c in cursors
        ]
        asked = {(c.topic, c.partition): (c, c.generation) for c in cursors}
        feed.fetch, feed.behind = _Fetch(asked, now + wait), False
        request = wire.Fetch(
            parts, self._fetch_bytes, math.ceil(wait * 1000), "batch", self._isolation
        )
        on_reply = functools.partial(self._on_reply, feed, feed.fetch)
        self._session.send(feed.lane.url, request, (), on_reply)

    def _on_reply(
        self,
        feed: _Feed,
        fetch: _Fetch,
        reply: wire.Reply | TailraceError,
        payloads: list[memoryview],
    ) -> None:
        now = self._session.clock()
        error = None
        if isinstance(reply, wire.Fetched):
            self.outdated |= reply.catalog_version > self.catalog_version
            for part, payload in zip(reply.parts, payloads, strict=True):
                cursor, generation = fetch.asked[part.topic, part.partition]
                if cursor.generation == generation and self._feed_of.get(cursor) is feed:
                    failure = self._take(cursor, part, payload)
                    self.outdated |= isinstance(failure, NotOwnerError)
                    error = failure or error
                    feed.behind |= part.next_offset < part.end_offset
            feed.behind |= sum(map(len, payloads)) > self._fetch_bytes // 2
        elif feed.lane.worker == _ANY_WORKER:
            self._turn_back(feed.cursors)
        else:
            error = as_error(reply)
        if feed.fetch is not fetch:
            return
        feed.fetch, feed.last_error = None, error
        if error:
            feed.failures += 1
            feed.retry_at = now + backoff_seconds(feed.failures)
            self.outdated |= isinstance(error, NotOwnerError)
            return
        feed.failures, feed.answered_at = 0, now
        if not payloads:
            feed.quiet_at = min(now, fetch.ends_at)
        self._prefetch(feed)

    def _take(
        self, cursor: Cursor, part: wire.FetchedPart, payload: memoryview
    ) -> TailraceError | None:
        """Queue what the answer holds for the reader. Return an error that is to be retried."""
        detour = cursor.detour
        piece = Piece(payload, part.next_offset, detour.epoch if detour else part.epoch)
        if part.copy:
            self._steer(cursor, part.copy)
            return None
        if part.error and detour:
            self._turn_back([cursor])
            return None
        if part.error:
            error = part.error.exception()
            if error.retriable:
                return error
            piece = Piece(error, cursor.fetch_offset, cursor.fetch_epoch)
        elif part.rewound:
            piece = piece._replace(
                content=LogRewoundError(part.topic, part.partition, part.next_offset)
            )
        elif part.gap:
            last_offset = part.next_offset - 1
            gap = Gap(part.topic, part.partition, cursor.fetch_offset, last_offset, part.gap)
            piece = piece._replace(content=gap)
        cursor.pieces.append(piece)
        cursor.fetch_offset, cursor.fetch_epoch = piece.next_offset, piece.epoch
        cursor.generation += 1
        self.supplied[cursor] = None
        if detour and piece.next_offset >= detour.stop_offset:
            self._steer(cursor, None)
        return None
