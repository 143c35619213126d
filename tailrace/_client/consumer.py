"""A consumer's positions, and the records that it has decoded but not yet handed out.

Records are decoded a chunk at a time and handed out through a plain list iterator, so that a `for`
loop runs no Python of ours for each record. What is left in that iterator gives the position.
"""

import contextlib
import functools
import logging
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter, length_hint
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard, TypeVar

from tailrace._client.admin import AdminCore
from tailrace._client.consumer_options import ConsumerOptions
from tailrace._client.cursor import Cursor, FetchPosition, FetchResult, Key, PackedRecords
from tailrace._client.fetcher import Fetcher
from tailrace._client.kernels import kernels
from tailrace._client.readers import open_reader
from tailrace._client.typed_reader import Reader, TypedReader
from tailrace._protocol import arguments, errors
from tailrace._protocol.errors import InvalidArgumentError, TailraceError, UnknownPartitionError
from tailrace._protocol.limits import KIB, MIB
from tailrace._protocol.records.batch import RecordBatch
from tailrace._protocol.records.layout import read_header
from tailrace._protocol.values import Gap, Record, Start
from tailrace._protocol.wire import OffsetsPart
from tailrace._transport.core import Core
from tailrace._transport.session import NEVER, Script, Session

if TYPE_CHECKING:
    from tailrace._protocol.records.compression import Inflater

Item = TypeVar("Item", Record[Any, Any], RecordBatch)
Marks = dict[Cursor, FetchPosition]
"""The positions of the cursors before a poll took records from them, to undo that poll."""

DEFAULT_FETCH_BYTES = 4 * MIB
_CHUNK_BYTES = 256 * KIB
_MAX_POLL_CHUNKS = 16
_PATTERN_SECONDS = 1.0
"""How often a consumer with a pattern asks whether the topics have changed."""
_ABSENCE_LOG_SECONDS, _ABSENCE_PAUSE_SECONDS = 60.0, 0.2
_MISSED_DELETION = (
    "Compaction has removed tombstones there, so this reader may keep keys that were deleted. Drop "
    "what it has built from the partition, and read that from the start"
)


class Callback(NamedTuple):
    """A callback of the application that is due. It stays due until `finish` is called."""

    name: str
    argument: Any
    finish: Callable[[], None]

    def is_over(self, error: BaseException) -> bool:
        """Whether the callback counts as finished although it has raised.

        Revoked partitions have to be released, or a faulty `on_revoke` would stall the whole group.
        """
        return self.name == "on_revoke" and isinstance(error, Exception)


@dataclass
class Ends:
    """How far a loop reads. In a group, this covers the other members' partitions too."""

    offsets: dict[Cursor, int]
    log_ends: dict[Cursor, int]
    """The ends including open transactions. A position beyond these has to be checked."""
    behind: list[Cursor] = field(default_factory=list)
    """Some cursors that were short of their ends. This saves checking all for each chunk."""


class ConsumerCore(Core):
    noun = "consumer"

    def __init__(self, session: Session, options: ConsumerOptions) -> None:
        super().__init__(session)
        session.maps = True
        self._options = options
        self._admin = AdminCore(session, options.timeout)
        self._fetcher = Fetcher(session, options.fetch_bytes, options.isolation)
        self._cursors: dict[Key, Cursor] = {}
        self._current: Cursor | None = None
        """The cursor whose records are being decoded or handed out."""
        self._reader: Reader | None = None
        self._withheld_marks: Marks | None = None
        """Where the cursors stood before a `read_table` that has yet to return its records."""
        self._topics_due_at = 0.0
        self._chunk: list[Record] = []
        self._remaining: Iterator[Record] = iter(self._chunk)

    @functools.cached_property
    def _inflater(self) -> "Inflater":
        from tailrace._protocol.records.compression import Inflater

        return Inflater()

    def recover(self) -> None:
        self._fetcher.recover()
        for cursor in self._cursors.values():
            self._rewind(cursor)

    def abandon(self) -> None:
        """End a loop that is running over a chunk."""
        if self._current:
            self._rewind(self._current)

    # What `GroupConsumerCore` overrides

    def _init_cursors(self, cursors: list[Cursor], start: Start) -> Script[None]:
        for cursor, position in (yield from self._positions_at(cursors, start)).items():
            cursor.move(position._replace(horizon=0) if is_offset(start) else position)

    def _forget(self, topic: str) -> None:
        """Note that the topic was deleted."""

    def _note_topics(self) -> None:
        """Note that the pattern has found more topics."""

    def _is_absence(self, error: TailraceError) -> bool:
        """Whether the error says no more than that the broker is away."""
        return error.retriable

    def _refresh(self, started_at: float) -> Script[float]:
        """Bring the set of partitions up to date. Return when to do so again."""
        fetcher, pattern = self._fetcher, self._options.pattern
        if pattern and self.session.clock() >= self._topics_due_at:
            version = (yield from self._admin.metadata([])).catalog_version
            fetcher.outdated |= version != fetcher.catalog_version
            self._topics_due_at = self.session.clock() + _PATTERN_SECONDS
        if fetcher.needs_metadata():
            yield from self._assign("earliest")
        return self._topics_due_at if pattern else NEVER

    def _may_hand_out(self) -> bool:
        return True

    def _due_callback(self) -> Callback | None:
        return None

    def _confirm_rest(self, ends: Ends, started_at: float) -> Script[float | None]:
        """Return None if no more records below `ends` will come here, or else when to ask again."""
        yield from ()
        return None

    def _assignment(self) -> Iterable[Cursor]:
        return self._cursors.values()

    def _owns(self, cursor: Cursor) -> bool:
        return self._cursors.get(cursor.key) is cursor

    def is_loss(self, gap: Gap) -> bool:
        return gap.reason == "lost"

    def last_callback(self) -> Callback | None:
        """Return the callback to run before an orderly close, if there is one."""
        return None

    # Scripts

    def open(self) -> Script[None]:
        yield from self._assign(self._options.start)
        if (pattern := self._options.pattern) and not self._options.wanted:
            message = (
                f"no topic's whole name matches the regular expression {pattern.pattern!r} yet"
            )
            self.session.notices.append((logging.WARNING, message))

    def _assign(self, start: Start) -> Script[None]:
        """Learn where the partitions are, and add a cursor at `start` for each new partition."""
        pattern, named = self._options.pattern, self._options.wanted.values()
        numbers = [number for each in named for number in each or ()] if all(named) else ()
        try:
            names = None if pattern else self._options.wanted
            metadata = yield from self._admin.metadata(names, numbers)
        except errors.UnknownTopicError:
            metadata = yield from self._admin.metadata(None)
        ids = {topic.name: topic.id for topic in metadata.topics}
        if pattern:
            self._match({name: ids[name] for name in filter(pattern.fullmatch, ids)})
        self._drop_deleted(ids)
        addresses, added = {}, []
        for topic in (each for each in metadata.topics if each.name in self._options.wanted):
            owners = self.session.owners(metadata, topic)
            wanted = self._options.wanted[topic.name]
            for number in range(len(owners)) if wanted is None else wanted:
                if number >= topic.partition_count:
                    raise UnknownPartitionError(f"topic {topic.name!r} has no partition {number}")
                cursor = self._cursors.get((topic.name, number))
                if cursor is None:
                    added.append(cursor := Cursor(topic.name, topic.id, number))
                addresses[cursor] = owners[number - topic.skipped]
        yield from self._init_cursors(added, start)
        for cursor in added:  # Another task may have added it meanwhile.
            known = self._cursors.setdefault(cursor.key, cursor)
            addresses[known] = addresses.pop(cursor)
        if pattern:
            self._note_topics()
        self._fetcher.assign(addresses, metadata.catalog_version)

    def _match(self, ids: dict[str, int]) -> None:
        """Read these topics from now on. One that was deleted and made again is a new topic."""
        options = self._options
        options.check_size(ids)
        self._fetcher.outdated = True  # Until the fetcher has the new cursors.
        for name in {c.topic for c in self._cursors.values() if ids.get(c.topic) != c.topic_id}:
            self._forget(name)
            self._drop_cursors(name)
            self.session.notices.append((logging.WARNING, f"topic {name!r} was deleted"))
        options.wanted = dict.fromkeys(ids)

    def _drop_cursors(self, topic: str) -> None:
        for key in [key for key in self._cursors if key[0] == topic]:
            self._move(self._cursors.pop(key), FetchPosition(0))

    def _drop_deleted(self, ids: dict[str, int]) -> None:
        """Raise if a topic is gone. If there are other topics, drop it and raise only once."""
        known = {cursor.topic: cursor.topic_id for cursor in self._cursors.values()}
        for name in self._options.wanted:
            if name in ids and known.get(name, ids[name]) == ids[name]:
                continue
            if name not in known:
                raise errors.UnknownTopicError(f"there is no topic {name!r}")
            self._fetcher.outdated = True
            self._forget(name)
            if len(self._options.wanted) > 1:
                del self._options.wanted[name]
                self._drop_cursors(name)
            raise errors.UnknownTopicError(f"topic {name!r} was deleted")

    def _positions_at(
        self, cursors: Iterable[Cursor], start: Start
    ) -> Script[dict[Cursor, FetchPosition]]:
        asked = list(cursors)
        tps = [cursor.tp for cursor in asked]
        positions = yield from self._admin.resolve(tps, start, self._options.isolation)
        return dict(zip(asked, positions, strict=True))

    def _offsets_at(self, cursors: Iterable[Cursor], start: Start) -> Script[dict[Cursor, int]]:
        positions = yield from self._positions_at(cursors, start)
        return {cursor: position.offset for cursor, position in positions.items()}

    def seek(self, topic: str, partition: int, start: Start) -> Script[None]:
        cursor = self._cursor(topic, partition)
        position = (yield from self._positions_at([cursor], arguments.start(start)))[cursor]
        cursor.told.clear()
        if is_offset(start):  # A bare offset does not say which tombstones were read.
            horizon = cursor.position.horizon if cursor.has_history else 0
            position = position._replace(horizon=horizon)
        self._move(self._cursor(topic, partition), position)

    def _ends(self, cursors: Iterable[Cursor]) -> Script[Ends]:
        asked = list(cursors)
        replies = yield from self._admin.offsets([OffsetsPart(*cursor.tp) for cursor in asked])
        found = list(zip(asked, replies, strict=True))
        log_ends = {cursor: reply.end_offset for cursor, reply in found}
        if self._options.isolation == "read_uncommitted":
            return Ends(dict(log_ends), log_ends)
        return Ends({cursor: reply.stable_offset for cursor, reply in found}, log_ends)

    def ends(self, until: Start = "latest") -> Script[Ends]:
        """Return where each partition ends now, or where it reaches `until` if that is sooner."""
        yield from self._assign("earliest")
        ends = yield from self._ends(self._cursors.values())
        if is_offset(until):
            ends.offsets = {cursor: min(end, until) for cursor, end in ends.offsets.items()}
        elif until != "latest":
            found = yield from self._offsets_at(ends.offsets, until)
            ends.offsets = {cursor: min(end, found[cursor]) for cursor, end in ends.offsets.items()}
        return ends

    def lag(self) -> Script[dict[Key, int]]:
        yield from self._assign("earliest")
        ends = yield from self._offsets_at(self._assignment(), "latest")
        return {c.key: max(0, end - self._next_offset(c)) for c, end in ends.items()}

    def deadline(self, timeout: float, max_records: int | None) -> float:
        """Check the arguments of a poll, and return when it ends."""
        if max_records is not None:
            arguments.whole_number("max_records", max_records, 1)
        return self.session.clock() + arguments.seconds("timeout", timeout, allow_zero=True)

    def wait(self, deadline: float = NEVER, ends: Ends | None = None) -> Script[Callback | bool]:
        """Return a callback that is due, or True once there is something to take.

        Return False at the deadline, or once all below `ends` has been handed out.
        """
        is_endless = self._options.is_patient and deadline == NEVER and ends is None
        if is_endless or self._options.pattern:
            return self._keep_waiting(deadline, ends, outlasts_absence=is_endless)
        return self._wait(deadline, ends)

    def _keep_waiting(
        self, deadline: float, ends: Ends | None, *, outlasts_absence: bool
    ) -> Script[Callback | bool]:
        session, warned_at = self.session, -NEVER
        while True:
            try:
                return (yield from self._wait(deadline, ends))
            except TailraceError as error:
                if self._is_deleted_match(error):
                    self._fetcher.outdated = True
                elif not (outlasts_absence and self._is_absence(error)):
                    raise
                elif session.clock() - warned_at >= _ABSENCE_LOG_SECONDS:
                    warned_at = session.clock()
                    session.notices.append((logging.WARNING, f"a consumer keeps trying: {error}"))
            retry_at = session.clock() + _ABSENCE_PAUSE_SECONDS
            while session.clock() < retry_at:
                yield retry_at

    def _is_deleted_match(self, error: object) -> bool:
        return bool(self._options.pattern) and isinstance(error, errors.UnknownTopicError)

    def _wait(self, deadline: float, ends: Ends | None) -> Script[Callback | bool]:
        fetcher = self._fetcher
        fetcher.ends = ends.offsets if ends else None
        if length_hint(self._remaining) and self._may_hand_out() and self._next_cursor():
            return True
        started_at = self.session.clock()
        if fetcher.ready or ends:
            yield 0.0  # Take in what has arrived, since this call may not have to wait.
        while True:
            self.session.check_open()
            if ends and self._has_read_all(ends) and not (yield from self._recheck_ends(ends)):
                return False
            wake_at = yield from self._refresh(started_at)
            fetcher.ends = ends.offsets if ends else None
            if callback := self._due_callback():
                return callback
            if not self._may_hand_out():
                yield wake_at
            elif cursor := self._next_cursor():
                if not kernels.loaded and cursor.results and _has_batches(cursor.results[0]):
                    yield from kernels.wait(self.session)  # An older broker has sent them.
                    continue
                fetcher.prefetch()
                return self._gap_callback(cursor) or self._invalid_callback(cursor) or True
            elif not ends or self._is_behind(ends):
                news_at = fetcher.wait(started_at, deadline, self._options.timeout)
                if news_at is None:
                    return False
                yield min(news_at, wake_at)
            elif not (yield from self._recheck_ends(ends)):
                retry_at = yield from self._confirm_rest(ends, started_at)
                if retry_at is None and not self._is_behind(ends):
                    return False
                yield min(retry_at or 0.0, wake_at)

    def _has_unread(self, cursor: Cursor, ends: Ends) -> bool:
        """Whether the cursor has records left below `ends`. A paused cursor counts as done."""
        return not cursor.suspended and self._next_offset(cursor) < ends.offsets.get(cursor, 0)

    def _is_behind(self, ends: Ends) -> bool:
        behind = ends.behind
        while behind and not (self._owns(behind[-1]) and self._has_unread(behind[-1], ends)):
            behind.pop()
        if not behind:  # A seek, an abort or a rebalance may have taken any of them back.
            behind += [cursor for cursor in self._assignment() if self._has_unread(cursor, ends)]
        return bool(behind)

    def _has_read_all(self, ends: Ends) -> bool:
        """Whether this consumer has read every partition to its end, so no other member matters."""
        return not self._is_behind(ends) and all(
            self._owns(cursor) and not cursor.withheld for cursor in ends.offsets
        )

    def _ahead(self, ends: Ends) -> list[Cursor]:
        return [c for c in self._assignment() if self._next_offset(c) > ends.log_ends.get(c, NEVER)]

    def _recheck_ends(self, ends: Ends) -> Script[bool]:
        """Extend `ends` so that a cursor past the end of its log is fetched for, and learns why.

        Return False if no cursor was past the end.
        """
        if not (ahead := self._ahead(ends)):
            return False
        offsets = {cursor: self._next_offset(cursor) for cursor in ahead}
        for cursor, end in (yield from self._ends(ahead)).log_ends.items():
            if offsets[cursor] > end:
                ends.offsets[cursor] = offsets[cursor] + 1
                self._fetcher.start_over(cursor)
            ends.log_ends[cursor] = max(end, offsets[cursor])
        return True

    def _gap_callback(self, cursor: Cursor) -> Callback | None:
        if "on_gap" not in self._options.callbacks or self._busy():
            return None
        result = cursor.results[0]
        if not isinstance(result.content, Gap):
            return None
        finish = functools.partial(self._pass_gap, cursor, cursor.position, result)
        return Callback("on_gap", result.content, finish)

    def _pass_gap(self, cursor: Cursor, position: FetchPosition, result: FetchResult) -> None:
        if cursor.results and cursor.results[0] is result:
            self._pop_result(cursor)
        elif cursor.position == position:  # The callback has paused it, and has not sought.
            self._move(cursor, result.end)

    def _invalid(self) -> errors.InvalidValueError | None:
        """Return the error of the record that is next, if it has one."""
        reader = self._reader
        is_next = isinstance(reader, TypedReader) and not length_hint(self._remaining)
        return reader.invalid if is_next else None  # type: ignore[union-attr]

    def _invalid_callback(self, cursor: Cursor) -> Callback | None:
        if "on_invalid" not in self._options.callbacks or not (error := self._invalid()):
            return None
        return Callback("on_invalid", error, functools.partial(self._pass_invalid, cursor, error))

    def _pass_invalid(self, cursor: Cursor, error: errors.InvalidValueError) -> None:
        offset = error.record.offset
        if self._invalid() is error:
            assert isinstance(self._reader, TypedReader)
            self._reader.skip()
            self._note_read(cursor, offset)
        elif cursor.suspended and cursor.position.offset == offset:  # The callback has paused it.
            self._move(cursor, cursor.position.at(offset + 1))

    def on_invalid_row(self, error: errors.InvalidValueError) -> Callback | None:
        """Return the callback for a record that `read_table` leaves out, or else raise."""
        if "on_invalid" in self._options.callbacks:
            return Callback("on_invalid", error, lambda: None)
        if self.would_raise(error):
            raise error
        self._warn_of_told(error)
        return None

    def would_raise(self, error: errors.InvalidValueError) -> bool:
        cursor = self._cursors.get((error.record.topic, error.record.partition))
        is_told = cursor is None or error.record.offset in cursor.told
        return not (is_told or "on_invalid" in self._options.callbacks)

    def _warn_of_told(self, event: object) -> None:
        self.session.notices.append(
            (logging.WARNING, f"passing over what was raised before: {event}")
        )

    def note_told(self, error: object) -> None:
        """Note the error that has undone a read, so that the next try gets past its cause."""
        if isinstance(error, errors.InvalidValueError):
            key, offset = (error.record.topic, error.record.partition), error.record.offset
        elif isinstance(error, errors.DataLossError):
            key, offset = (error.gap.topic, error.gap.partition), error.gap.last_offset
        else:
            return
        if cursor := self._cursors.get(key):
            cursor.told.add(offset)

    @contextlib.contextmanager
    def withholding(self, call: Callable[..., object]) -> Iterator[Marks]:
        """Treat the polls of the block as one: none counts, or is committed, unless all succeed.

        `call` runs a step in the driver.
        """
        marks: Marks = {}
        try:
            call(self._begin_withholding, marks)
            yield marks
        except BaseException as error:
            try:
                call(self._undo_withheld, marks, error)
            except BaseException:  # A signal handler has raised, and the caller gets only that.
                call(self._undo_withheld, marks, error, False)
                raise
            raise
        else:
            for cursor in marks:
                cursor.told.clear()
        finally:
            if self._withheld_marks is marks:
                self._withheld_marks = None

    def _begin_withholding(self, marks: Marks) -> None:
        self._check_not_withholding()
        self._withheld_marks = marks
        if self._current:
            self._rewind(self._current)

    def _check_not_withholding(self) -> None:
        if self._withheld_marks is not None:
            raise InvalidArgumentError("the consumer is in read_table; wait for that to return")

    def hand_back(self, key: Key, offset: int) -> None:
        """Undo the handing out of a partition's records from that offset on."""
        if cursor := self._cursors.get(key):
            self._move(cursor, cursor.position.at(offset))

    def _undo_withheld(self, marks: Marks, error: BaseException, is_told: bool = True) -> None:
        if isinstance(error, errors.LogRewoundError):  # Its cursor must not return past the fork.
            cursor = self._cursors.get((error.topic, error.partition))
            if cursor in marks and marks[cursor].offset >= error.offset:
                del marks[cursor]
        self.put_back(marks)
        if is_told:
            self.note_told(error)
        else:
            for cursor in marks:
                cursor.told.clear()

    # Positions

    def _cursor(self, topic: str, partition: int) -> Cursor:
        cursor = self._cursors.get((topic, partition))
        if cursor is None or not self._owns(cursor):
            raise InvalidArgumentError(
                f"partition {partition!r} of topic {topic!r} is not assigned to this consumer"
            )
        return cursor

    def assignment(self) -> list[Key]:
        return sorted(cursor.key for cursor in self._assignment())

    def position(self, topic: str, partition: int) -> int:
        return self._next_offset(self._cursor(topic, partition))

    def _next_offset(self, cursor: Cursor) -> int:
        left = length_hint(self._remaining) if cursor is self._current else 0
        return self._chunk[-left].offset if left else cursor.position.offset

    def set_paused(self, topic: str, partition: int | None, paused: bool) -> None:
        numbers = [c.partition for c in self._assignment() if c.topic == topic]
        numbers = numbers if topic in self._options.wanted else [0]
        for number in numbers if partition is None else [partition]:
            cursor = self._cursor(topic, number)
            if cursor.paused != paused:
                cursor.paused = paused
                self._rewind(cursor)

    def _consumed(self, cursor: Cursor) -> FetchPosition:
        """Return the position after the last record that was handed out."""
        return cursor.position.at(self._next_offset(cursor))

    def _rewind(self, cursor: Cursor) -> None:
        """Drop all of the cursor's records that have not been handed out."""
        self._move(cursor, self._consumed(cursor))

    def _move(self, cursor: Cursor, position: FetchPosition) -> None:
        cursor.move(position)  # First, so that an interruption leaves the old position or the new.
        if cursor is self._current:
            self._chunk.clear()  # This also ends a loop that is running over it.
            self._current = self._reader = None
        self._fetcher.start_over(cursor)

    # Handing out

    def _busy(self) -> bool:
        return bool(self._reader or length_hint(self._remaining))

    def _next_cursor(self) -> Cursor | None:
        """Return the cursor to take from. A cursor that has reached its end drops its results."""
        ready, ends = self._fetcher.ready, self._fetcher.ends
        while cursor := self._current if (is_busy := self._busy()) else next(iter(ready), None):
            if not is_busy and not cursor.results:
                del ready[cursor]
            elif ends is None or self._next_offset(cursor) < ends.get(cursor, 0):
                return cursor
            else:
                self._rewind(cursor)
        return None

    def take(self) -> Iterator[Record]:
        """After `wait`: return the next records of one partition, or report its gap or error."""
        self._check_not_withholding()
        return self._take()

    def _take(self) -> Iterator[Record]:
        cursor, ends = self._next_cursor(), self._fetcher.ends
        if cursor and not length_hint(self._remaining):
            self._decode_next(cursor)
        left = length_hint(self._remaining)
        if not cursor or not left or ends is None or self._chunk[-1].offset < ends[cursor]:
            return self._remaining
        below = bisect_left(self._chunk, ends[cursor], key=attrgetter("offset"))
        return islice(self._remaining, max(0, left - (len(self._chunk) - below)))

    def take_list(self, marks: Marks, max_records: int | None) -> list[Record[Any, Any]]:
        """Like `take`, but go on through what is ready, and stop before a gap or an error."""
        return self._collect(marks, lambda _: self._take(), max_records)

    def take_batches(self, marks: Marks) -> list[RecordBatch]:
        """Like `take_list`, by column."""
        if self._invalid() and self._current:  # Columns are not decoded.
            self._rewind(self._current)
        return self._collect(marks, self._take_columns)

    def put_back(self, marks: Marks) -> None:
        """Undo a poll that has raised, even for Ctrl-C: its caller has got none of the records."""
        for cursor, position in marks.items():
            self._move(cursor, position)

    def _collect(
        self, marks: Marks, take: Callable[[Cursor], Iterator[Item]], most: int | None = None
    ) -> list[Item]:
        if marks is not self._withheld_marks:
            self._check_not_withholding()
        records: list[Item] = []
        budget_bytes = _MAX_POLL_CHUNKS * _CHUNK_BYTES
        while budget_bytes > 0 and len(records) != most and (cursor := self._next_cursor()):
            size_bytes = _CHUNK_BYTES if self._busy() else cursor.results[0].size_bytes
            is_event = not size_bytes and isinstance(cursor.results[0].content, Gap | TailraceError)
            if is_event or self._invalid():
                if not records:
                    if marks is not self._withheld_marks:
                        marks.clear()
                    self._take()
                break
            if cursor not in marks:
                marks[cursor] = self._consumed(cursor)
            records += islice(take(cursor), most and most - len(records))
            budget_bytes -= min(size_bytes + KIB, _CHUNK_BYTES)
        return records

    def _take_columns(self, cursor: Cursor) -> Iterator[RecordBatch]:
        from tailrace._protocol.records import columns, walk

        # The caller has taken part of this result as records, or it came for such a caller.
        if self._busy() or not _has_batches(cursor.results[0]):
            self._rewind(cursor)
            return
        content, end = _join_small(cursor)
        walk.check_intact(content, end.offset)
        wanted = range(cursor.position.offset, end.offset)
        batch, offset, rest = columns.read_columns(
            content, cursor.topic, cursor.partition, wanted, self._inflater
        )
        cursor.results[0] = FetchResult(rest, end)
        self._note_decoded(cursor, batch.offsets.item(-1) if batch else None, end.at(offset))
        if not rest:
            self._pop_result(cursor)
        if batch:
            yield batch

    def _decode_next(self, cursor: Cursor) -> None:
        self._chunk.clear()  # First, so that the next records get the same memory, still cached.
        self._current = cursor
        content, end = result = cursor.results[0]
        if not isinstance(content, memoryview | PackedRecords):
            self._report(cursor, result)
            return
        if invalid := self._invalid():
            self._report_invalid(cursor, invalid)
            return
        try:
            self._reader = self._reader or open_reader(
                cursor, content, end.offset, self._options.decoders, lambda: self._inflater
            )
            chunk = self._reader.records(_CHUNK_BYTES)
        except TailraceError:
            self._rewind(cursor)
            raise
        self._chunk, self._remaining = chunk, iter(chunk)
        self._note_read(cursor, chunk[-1].offset if chunk else None)

    def _note_read(self, cursor: Cursor, last: int | None) -> None:
        """Advance the cursor to where its reader is, and let go of a reader that has finished."""
        reader, end = self._reader, cursor.results[0].end
        assert reader
        self._note_decoded(cursor, last, end if reader.finished else end.at(reader.offset))
        if reader.finished:
            self._reader = None
            self._pop_result(cursor)

    def _report_invalid(self, cursor: Cursor, error: errors.InvalidValueError) -> None:
        """Move past the record, and raise. An error for `on_invalid` is left to `wait`."""
        if "on_invalid" in self._options.callbacks:
            return
        before = cursor.position
        try:
            self._pass_invalid(cursor, error)
            if self.would_raise(error):
                raise error
            self._warn_of_told(error)
        except BaseException as raised:
            if raised is not error:  # Ctrl-C came before the report did.
                self._move(cursor, before)
            raise

    def _note_decoded(self, cursor: Cursor, last: int | None, position: FetchPosition) -> None:
        """Advance the cursor. `last` is the offset of the last record decoded, if there was one."""
        follows_on = cursor.skipped.stop == cursor.position.offset
        first_skipped = cursor.skipped.start if follows_on else cursor.position.offset
        cursor.skipped = range(first_skipped if last is None else last + 1, position.offset)
        cursor.position, cursor.has_history = position, True

    def _pop_result(self, cursor: Cursor) -> None:
        """Move the cursor past its first result, and give the other cursors their turn."""
        cursor.position = cursor.results.popleft().end
        self._fetcher.ready.pop(cursor, None)
        if cursor.results:
            self._fetcher.ready[cursor] = None

    def _report(self, cursor: Cursor, result: FetchResult) -> None:
        """Move past a gap or an error, and report it. A gap for `on_gap` is left to `wait`."""
        event, before = result.content, cursor.position
        if isinstance(event, Gap) and "on_gap" in self._options.callbacks:
            return
        try:
            self._pop_result(cursor)
            if isinstance(event, TailraceError):  # Nothing has been fetched for it since.
                self._fetcher.start_over(cursor)
            self._report_event(cursor, before, event)
        except BaseException as error:
            if not isinstance(error, TailraceError):  # Ctrl-C came before the report did.
                self._move(cursor, before)
            raise

    def _report_event(self, cursor: Cursor, before: FetchPosition, event: object) -> None:
        ends = self._fetcher.ends
        if isinstance(event, errors.LogRewoundError) and ends:  # What lay beyond is gone.
            ends[cursor] = min(ends[cursor], event.offset)
        if self._is_deleted_match(event):
            self._fetcher.outdated = True
            return
        if isinstance(event, TailraceError):
            raise event
        assert isinstance(event, Gap)
        if event.last_offset in cursor.told:
            self._warn_of_told(event)
            return
        advice = [_MISSED_DELETION] if cursor.position.offset == before.offset else []
        if self.is_loss(event):
            error = errors.DataLossError(event)
            error.__notes__ = advice
            raise error
        self.session.notices.append((logging.WARNING, ". ".join([str(event), *advice])))


def is_offset(start: Start) -> TypeGuard[int]:
    return isinstance(start, int) and start >= 0


def _has_batches(result: FetchResult) -> bool:
    return isinstance(result.content, memoryview)


def _join_small(cursor: Cursor) -> tuple[memoryview, FetchPosition]:
    """Make one result of the small ones at the head, as pushes of single records are."""
    pieces: list[memoryview] = []
    size_bytes, end = 0, cursor.results[0].end
    for content, next_end in cursor.results:
        if not isinstance(content, memoryview):
            break
        size_bytes += len(content)
        follows = content and read_header(content).base_offset == end.offset
        if pieces and not (follows and size_bytes <= _CHUNK_BYTES and next_end[1:] == end[1:]):
            break
        pieces.append(content)
        end = next_end
    if pieces[1:]:
        joined = memoryview(b"".join(pieces))
        for _ in pieces[1:]:
            cursor.results.popleft()
        cursor.results[0] = FetchResult(joined, end)
        return joined, end
    return pieces[0], end
