"""A consumer's positions, and the records that it has decoded but not yet handed out.

Records are decoded a chunk at a time and handed out through a plain list iterator, so that a `for`
loop runs no Python of ours for each record. What is left in that iterator gives the position.
"""

import functools
import logging
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from operator import attrgetter, length_hint
from typing import TYPE_CHECKING, TypeVar, get_args

from tailrace._batch import RecordBatch
from tailrace._client import arguments
from tailrace._client.admin import AdminCore, Place
from tailrace._client.fetcher import Cursor, Fetcher
from tailrace._client.membership import GroupOptions
from tailrace._client.session import NEVER, Script, Session
from tailrace._errors import (
    DataLossError,
    InvalidArgumentError,
    TailraceError,
    UnknownPartitionError,
    UnknownTopicError,
)
from tailrace._limits import KIB, MAX_FETCH_BYTES, MAX_SUBSCRIBED_TOPICS, MIB
from tailrace._values import Gap, Isolation, Record, Start

if TYPE_CHECKING:
    from tailrace._client.loop_driver import LoopDriver
    from tailrace._client.thread_driver import ThreadDriver
    from tailrace._records.unpacker import Unpacker

Key = tuple[str, int]
Ends = dict[Cursor, int]
Item = TypeVar("Item", Record, RecordBatch)

DEFAULT_FETCH_BYTES = 4 * MIB
_CHUNK_BYTES = 128 * KIB
_MAX_POLL_CHUNKS = 32
_log = logging.getLogger("tailrace")


class ConsumerOptions:
    def __init__(
        self,
        topics: Iterable[str],
        assign: Mapping[str, Iterable[int]] | None,
        start: Start,
        fetch_bytes: int,
        on_gap: Callable[[Gap], object] | None,
        timeout: float,
        isolation: Isolation = "read_committed",
        group: GroupOptions | None = None,
    ) -> None:
        self.wanted: dict[str, list[int] | None] = dict.fromkeys(map(arguments.topic_name, topics))
        """The partitions of each topic, or None for all that it has and will have."""
        if not isinstance(assign, Mapping | None) or not all(
            isinstance(partitions, Iterable) for partitions in (assign or {}).values()
        ):
            raise InvalidArgumentError(f"assign must be like {{'orders': [0, 1]}}, not {assign!r}")
        for topic, partitions in (assign or {}).items():
            numbers = {arguments.whole_number("a partition", number) for number in partitions}
            self.wanted[arguments.topic_name(topic)] = sorted(numbers)
        if not self.wanted:
            raise InvalidArgumentError("a consumer needs a topic, or `assign`")
        self.start = arguments.start(start)
        self.fetch_bytes = min(
            arguments.whole_number("fetch_bytes", fetch_bytes, 1), MAX_FETCH_BYTES
        )
        self.on_gap = arguments.function("on_gap", on_gap)
        arguments.choice("isolation", isolation, get_args(Isolation))
        self.isolation = isolation
        self.group = group
        self.picks_partitions = bool(assign)
        if group and assign and group.member_id:
            raise InvalidArgumentError(
                "a consumer with `assign` joins no group, so it has no member_id"
            )
        if group and len(self.wanted) > MAX_SUBSCRIBED_TOPICS:
            raise InvalidArgumentError(
                f"a group's member reads at most {MAX_SUBSCRIBED_TOPICS} topics"
            )
        self.timeout = arguments.seconds("timeout", timeout)


class ConsumerCore:
    """Making one loads numba."""

    def __init__(self, session: Session, options: ConsumerOptions) -> None:
        from tailrace._records import columns, compression, unpacker

        self._kernels, self._columns = unpacker, columns
        self._inflater = compression.Inflater()
        self._session = session
        self._options = options
        self._admin = AdminCore(session, options.timeout)
        self._fetcher = Fetcher(session, options.fetch_bytes, options.isolation)
        self._cursors: dict[Key, Cursor] = {}
        self._current: Cursor | None = None
        """Whose piece is being decoded, or whose records are being handed out."""
        self._unpacker: Unpacker | None = None
        self._chunk: list[Record] = []
        self._unhanded: Iterator[Record] = iter(self._chunk)
        self.calls: deque[Callable[[], object]] = deque()
        """The application's callbacks that are due. They run before any more is handed out."""

    def advance(self) -> float:
        return self._session.advance()

    # What a group does otherwise

    def _place(self, cursors: list[Cursor], start: Start) -> Script[None]:
        for cursor, place in (yield from self._places(cursors, start)).items():
            cursor.move(*place)

    def _forget(self, topic: str) -> None:
        """Note that it was deleted."""

    def _attend(self, started_at: float) -> Script[float]:
        """Follow changes to what is read. Return when to do so again."""
        if self._fetcher.outdated:
            yield from self._assign("earliest")
        return NEVER

    def _may_hand_out(self) -> bool:
        return True

    def _own(self) -> Iterable[Cursor]:
        return self._cursors.values()

    def _owns(self, cursor: Cursor) -> bool:
        return True

    def is_loss(self, gap: Gap) -> bool:
        return gap.reason == "lost"

    def announce_end(self) -> None:
        """Queue the callbacks that a clean end owes the application."""

    def leave(self) -> Script[None]:
        yield from ()

    # Scripts

    def open(self) -> Script[None]:
        yield from self._assign(self._options.start)

    def _assign(self, start: Start) -> Script[None]:
        """Learn where the partitions are, and place a cursor at `start` in those that are new."""
        try:
            metadata = yield from self._admin.metadata(self._options.wanted)
        except UnknownTopicError:
            metadata = yield from self._admin.metadata(None)
        self._drop_deleted({topic.name: topic.id for topic in metadata.topics})
        lanes, added = {}, []
        for topic in (each for each in metadata.topics if each.name in self._options.wanted):
            ways = self._session.lanes(metadata, topic)
            wanted = self._options.wanted[topic.name]
            for number in range(len(ways)) if wanted is None else wanted:
                if number >= len(ways):
                    raise UnknownPartitionError(f"topic {topic.name!r} has no partition {number}")
                cursor = self._cursors.get((topic.name, number))
                if cursor is None:
                    added.append(cursor := Cursor(topic.name, topic.id, number, 0))
                lanes[cursor] = ways[number]
        yield from self._place(added, start)
        self._cursors.update({(cursor.topic, cursor.partition): cursor for cursor in added})
        self._fetcher.assign(lanes, metadata.catalog_version)

    def _drop_deleted(self, ids: dict[str, int]) -> None:
        """Raise for a topic that is gone: once, if there are others to go on with."""
        known = {cursor.topic: cursor.topic_id for cursor in self._cursors.values()}
        for name in self._options.wanted:
            if name in ids and known.get(name, ids[name]) == ids[name]:
                continue
            if name not in known:
                raise UnknownTopicError(f"there is no topic {name!r}")
            self._fetcher.outdated = True
            self._forget(name)
            if len(self._options.wanted) > 1:
                del self._options.wanted[name]
                for key in [key for key in self._cursors if key[0] == name]:
                    self._move(self._cursors.pop(key), 0, 0)
            raise UnknownTopicError(f"topic {name!r} was deleted")

    def _places(self, cursors: Iterable[Cursor], start: Start) -> Script[dict[Cursor, Place]]:
        asked = list(cursors)
        slots = [cursor.slot for cursor in asked]
        places = yield from self._admin.resolve(slots, start, self._options.isolation)
        return dict(zip(asked, places, strict=True))

    def _resolve(self, cursors: Iterable[Cursor], start: Start) -> Script[dict[Cursor, int]]:
        places = yield from self._places(cursors, start)
        return {cursor: place.offset for cursor, place in places.items()}

    def seek(self, topic: str, partition: int, start: Start) -> Script[None]:
        cursor = self._cursor(topic, partition)
        places = yield from self._places([cursor], arguments.start(start))
        self._move(cursor, *places[cursor])

    def ends(self, until: Start = "latest") -> Script[Ends]:
        """Where each partition ends now, or reaches `until` if that is sooner."""
        yield from self._assign("earliest")
        latest = yield from self._resolve(self._own(), "latest")
        if until == "latest":
            return latest
        if not isinstance(until, int):
            found = yield from self._resolve(latest, until)
            return {cursor: min(end, found[cursor]) for cursor, end in latest.items()}
        return {cursor: min(end, until) for cursor, end in latest.items()}

    def lag(self) -> Script[dict[Key, int]]:
        yield from self._assign("earliest")
        ends = yield from self._resolve(self._own(), "latest")
        return {(c.topic, c.partition): max(0, end - self._position(c)) for c, end in ends.items()}

    def deadline(self, timeout: float, max_records: int | None) -> float:
        """Check the arguments of a poll, and return when it ends."""
        if max_records is not None:
            arguments.whole_number("max_records", max_records, 1)
        return self._session.clock() + arguments.seconds("timeout", timeout, allow_zero=True)

    def wait(self, deadline: float = NEVER, ends: Ends | None = None) -> Script[bool]:
        """Wait for something to take. Return False at the deadline, or once `ends` are reached."""
        self._fetcher.ends = ends
        if self.calls or (
            length_hint(self._unhanded) and self._may_hand_out() and self._next_cursor()
        ):
            return True
        started_at = self._session.clock()
        yield 0.0  # Take in what has arrived.
        while ends is None or not self._reached(ends):
            attend_at = yield from self._attend(started_at)
            may_hand_out = self._may_hand_out()
            if self.calls:
                return True
            if not may_hand_out:
                yield attend_at
                continue
            if ends is not None and self._reached(ends):
                break
            if self._next_cursor():
                self._fetcher.prefetch()
                return True
            wake_at = self._fetcher.wait(started_at, deadline, self._options.timeout)
            if wake_at is None:
                break
            yield min(wake_at, attend_at)
        return False

    # Positions

    def _cursor(self, topic: str, partition: int) -> Cursor:
        cursor = self._cursors.get((topic, partition))
        if cursor is None or not self._owns(cursor):
            raise InvalidArgumentError(
                f"partition {partition!r} of topic {topic!r} is not assigned to this consumer"
            )
        return cursor

    def assignment(self) -> list[Key]:
        return sorted((cursor.topic, cursor.partition) for cursor in self._own())

    def position(self, topic: str, partition: int) -> int:
        return self._position(self._cursor(topic, partition))

    def _position(self, cursor: Cursor) -> int:
        left = length_hint(self._unhanded) if cursor is self._current else 0
        return self._chunk[-left].offset if left else cursor.offset

    def set_paused(self, topic: str, partition: int | None, paused: bool) -> None:
        numbers = [c.partition for c in self._own() if c.topic == topic]
        numbers = numbers if topic in self._options.wanted else [0]
        for number in numbers if partition is None else [partition]:
            cursor = self._cursor(topic, number)
            if cursor.paused != paused:
                cursor.paused = paused
                self._rewind(cursor)

    def _rewind(self, cursor: Cursor) -> None:
        """Drop all of the cursor's records that have not been handed out."""
        self._move(cursor, self._position(cursor), cursor.epoch)

    def _move(self, cursor: Cursor, offset: int, epoch: int) -> None:
        if cursor is self._current:
            self._chunk.clear()  # This also ends a loop that is running over it.
            self._current = self._unpacker = None
        cursor.move(offset, epoch)
        self._fetcher.start_over(cursor)

    # Handing out

    def _busy(self) -> bool:
        return bool(self._unpacker or length_hint(self._unhanded))

    def _next_cursor(self) -> Cursor | None:
        """The cursor to take from. One that is at its end is made to drop what it has."""
        supplied, ends = self._fetcher.supplied, self._fetcher.ends
        while cursor := self._current if self._busy() else next(iter(supplied), None):
            if not self._busy() and not cursor.pieces:
                del supplied[cursor]
            elif ends is None or self._position(cursor) < ends.get(cursor, 0):
                return cursor
            else:
                self._rewind(cursor)
        return None

    def _reached(self, ends: Ends) -> bool:
        """Whether all below `ends` has been handed out, but for partitions that rest."""
        while ends:
            last = next(reversed(ends))
            if not last.resting and self._position(last) < ends[last]:
                return False
            del ends[last]
        return True

    def take(self) -> Iterator[Record]:
        """After `wait`: return the next records of one partition, or report its gap or error."""
        return self._take()

    def _take(self) -> Iterator[Record]:
        cursor, ends = self._next_cursor(), self._fetcher.ends
        if cursor and not length_hint(self._unhanded):
            self._decode_next(cursor)
        left = length_hint(self._unhanded)
        if not cursor or not left or ends is None or self._chunk[-1].offset < ends[cursor]:
            return self._unhanded
        below = bisect_left(self._chunk, ends[cursor], key=attrgetter("offset"))
        return islice(self._unhanded, max(0, left - (len(self._chunk) - below)))

    def take_list(self, max_records: int | None) -> list[Record]:
        """Like `take`, but go on through what is ready, and stop before a gap or an error."""
        return self._collect(lambda _: self._take(), max_records)

    def take_batches(self) -> list[RecordBatch]:
        """Like `take_list`, by column."""
        return self._collect(self._take_columns)

    def _collect(
        self, take: Callable[[Cursor], Iterator[Item]], most: int | None = None
    ) -> list[Item]:
        records: list[Item] = []
        began: dict[Cursor, tuple[int, int]] = {}
        try:
            for _ in range(_MAX_POLL_CHUNKS):
                cursor = self._next_cursor()
                if cursor is None or len(records) == most:
                    break
                if not (self._busy() or isinstance(cursor.pieces[0].content, memoryview)):
                    if not records:
                        began.clear()
                        self._take()
                    break
                began.setdefault(cursor, (self._position(cursor), cursor.epoch))
                records += islice(take(cursor), most and most - len(records))
        except BaseException:  # Ctrl-C too: the caller gets none of these records.
            for cursor, place in began.items():
                self._move(cursor, *place)
            raise
        return records

    def _take_columns(self, cursor: Cursor) -> Iterator[RecordBatch]:
        if self._busy():  # The caller has taken part of this piece as records.
            self._rewind(cursor)
            return
        content, next_offset, epoch = piece = cursor.pieces[0]
        assert isinstance(content, memoryview)
        self._kernels.check_intact(content, next_offset)
        batch, offset, rest = self._columns.read_columns(
            content,
            cursor.topic,
            cursor.partition,
            range(cursor.offset, next_offset),
            self._inflater,
        )
        cursor.pieces[0] = piece._replace(content=rest)
        self._note_decoded(cursor, batch.offsets.item(-1) if batch else None, offset, epoch)
        if not rest:
            self._pass(cursor)
        if batch:
            yield batch

    def _decode_next(self, cursor: Cursor) -> None:
        self._current = cursor
        self._chunk.clear()  # First, so that the next records get the same memory, still cached.
        content, next_offset, epoch = cursor.pieces[0]
        if not isinstance(content, memoryview):
            self._pass(cursor)
            self._report(content)
            return
        try:
            if self._unpacker is None:
                self._kernels.check_intact(content, next_offset)
                self._unpacker = self._kernels.Unpacker(
                    content, cursor.topic, cursor.partition, cursor.offset, self._inflater
                )
            chunk = self._unpacker.records(_CHUNK_BYTES)
        except BaseException:
            self._rewind(cursor)
            raise
        self._chunk, self._unhanded = chunk, iter(chunk)
        finished = self._unpacker.finished
        offset = next_offset if finished else self._unpacker.offset
        self._note_decoded(cursor, chunk[-1].offset if chunk else None, offset, epoch)
        if finished:
            self._unpacker = None
            self._pass(cursor)

    def _note_decoded(self, cursor: Cursor, last: int | None, offset: int, epoch: int) -> None:
        """`last` is the offset of the last record among those before `offset`."""
        follows_on = cursor.skipped.stop == cursor.offset
        first_skipped = cursor.skipped.start if follows_on else cursor.offset
        cursor.skipped = range(first_skipped if last is None else last + 1, offset)
        cursor.offset, cursor.epoch = offset, epoch

    def _pass(self, cursor: Cursor) -> None:
        """Move the cursor past its first piece, and to the back of the line."""
        _, cursor.offset, cursor.epoch = cursor.pieces.popleft()
        self._fetcher.supplied[cursor] = self._fetcher.supplied.pop(cursor)

    def _report(self, event: Gap | TailraceError) -> None:
        if isinstance(event, TailraceError):
            raise event
        if self._options.on_gap:
            self.calls.append(functools.partial(self._options.on_gap, event))
        elif self.is_loss(event):
            raise DataLossError(event)
        else:
            _log.warning("%s", event)


class Positions:
    """The part of both public consumers that never waits."""

    _core: ConsumerCore
    _driver: "ThreadDriver | LoopDriver"

    def assignment(self) -> list[Key]:
        """The (topic, partition) pairs that this consumer reads."""
        return self._driver.call(self._core.assignment)

    def position(self, topic: str, partition: int) -> int:
        """The offset of the next record that this consumer will hand out."""
        return self._driver.call(self._core.position, topic, partition)

    def pause(self, topic: str, partition: int | None = None) -> None:
        """Hand out nothing more of a partition, or of all of a topic, until `resume`."""
        self._driver.call(self._core.set_paused, topic, partition, True)

    def resume(self, topic: str, partition: int | None = None) -> None:
        self._driver.call(self._core.set_paused, topic, partition, False)
