"""Reads one topic's committed batches, from saved positions, without making records of them."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from broker.export.ledger import Position, Positions
from tailrace._client.consumer import DEFAULT_FETCH_BYTES, ConsumerCore, ConsumerOptions, Ends
from tailrace._client.fetcher import Cursor
from tailrace._client.keys import Target, load_keys
from tailrace._client.loop_driver import LoopDriver
from tailrace._client.session import Script, Session
from tailrace._errors import TailraceError, UnknownTopicError
from tailrace._records.unpacker import check_intact
from tailrace._values import Gap, Start

ORIGIN = Position(0, 0)
"""Where a partition that was added to the topic starts, so that a trim in it shows as a gap."""
_SILENCE_SECONDS = 5.0


class Stretch(NamedTuple):
    """What a partition holds from `offset` to before `end`. The batches may reach beyond both."""

    partition: int
    content: memoryview | Gap
    offset: int
    end: Position


class Source(ConsumerCore):
    """With `starts` of None, it starts at the earliest offsets of whichever topic has that name."""

    def __init__(
        self, target: Target, topic: str, topic_id: int, starts: Positions | None, fetch_bytes: int
    ) -> None:
        options = ConsumerOptions([topic], None, "earliest", fetch_bytes, None, _SILENCE_SECONDS)
        super().__init__(Session(target.url, keys=load_keys(**target.keys)), options)
        self.driver = LoopDriver(self._session, self.advance)
        self._topic_id = topic_id
        self._starts = starts
        self._ends: Ends | None = None

    def _place(self, cursors: list[Cursor], start: Start) -> Script[None]:
        if self._starts is None:
            yield from super()._place(cursors, start)
            return
        for cursor in cursors:
            if cursor.topic_id != self._topic_id:
                raise UnknownTopicError(
                    f"topic {cursor.topic!r} is not the one that was exported here: it was created "
                    "again, or this is another broker; export it to an empty folder"
                )
            cursor.move(*self._starts.get(cursor.partition, ORIGIN))

    def earliest(self) -> Script[tuple[int, Positions]]:
        """The topic's id, and where its partitions start."""
        yield from self.open()
        cursors = list(self._own())
        return cursors[0].topic_id, {c.partition: Position(c.offset, c.epoch) for c in cursors}

    def verify(self) -> Script[None]:
        """Raise if a log has forked below its start. It takes a fetch, even at the end of a log."""
        yield from self.open()
        now = self._session.clock()
        while (yield from self.wait(now)):
            cursor = self._next_cursor()
            assert cursor
            if isinstance(error := cursor.pieces[0].content, TailraceError):
                self._rewind(cursor)
                raise error
            self.set_paused(cursor.topic, cursor.partition, True)

    def limit(self, ends: Positions | None) -> Script[None]:
        """Read no further than `ends`, or than where the logs end now."""
        if ends is None:
            self._ends = yield from self.ends()
        else:
            yield from self.open()
            self._ends = {c: ends.get(c.partition, ORIGIN).offset for c in self._own()}

    @property
    def finished(self) -> bool:
        return self._ends is not None and self._reached(self._ends)

    def next_stretch(self) -> Script[Stretch | None]:
        """Wait for one. Return None once the limit is reached."""
        if not (yield from self.wait(ends=self._ends)):
            return None
        cursor = self._next_cursor()
        assert cursor
        offset, (content, next_offset, epoch) = cursor.offset, cursor.pieces[0]
        stop = next_offset if self._ends is None else min(next_offset, self._ends[cursor])
        if isinstance(content, memoryview):
            check_intact(content, next_offset)
        self._pass(cursor)
        if isinstance(content, TailraceError):
            raise content
        if isinstance(content, Gap):
            content = Gap(cursor.topic, cursor.partition, offset, stop - 1, content.reason)
        return Stretch(cursor.partition, content, offset, Position(stop, epoch))


@contextlib.contextmanager
def reading(
    target: Target,
    topic: str,
    topic_id: int = 0,
    starts: Positions | None = None,
    fetch_bytes: int = DEFAULT_FETCH_BYTES,
) -> Iterator[Source]:
    source = Source(target, topic, topic_id, starts, fetch_bytes)
    try:
        yield source
    finally:
        source.driver.close("the export has ended")
