"""A consumer in a group: it reads the partitions that it holds, from where the group has got to.

Heartbeats learn of a new assignment in the background, but partitions are taken up and let go only
inside a poll, where the application is done with the records that it had.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping
from operator import length_hint

from tailrace import _wire as wire
from tailrace._client import arguments
from tailrace._client.admin import Place
from tailrace._client.consumer import ConsumerCore, ConsumerOptions, Ends, Key
from tailrace._client.fetcher import Cursor
from tailrace._client.membership import GroupOptions, Membership, OnPartitions
from tailrace._client.session import NEVER, Script, Session
from tailrace._errors import (
    ClosedError,
    FencedError,
    InvalidArgumentError,
    LogRewoundError,
    RebalancedError,
    TailraceError,
    WaitTimeoutError,
)
from tailrace._values import Gap, Record, Start

Offsets = Record | Mapping[Key, int] | None

_PENDING_SECONDS = 0.05
"""How often to ask for offsets that an open transaction may yet change."""
_LEAVE_SECONDS = 2.0


class _Holding:
    """A partition that the consumer has taken up."""

    def __init__(self, place: tuple[int, int], committed: int | None) -> None:
        self.anchor = place
        """The offset and epoch that an abort goes back to: of the last commit, or a later seek."""
        self.committed = committed
        self.in_doubt = False
        """A transaction with its offset may have committed. Until that is known, it rests."""
        self.announced = False
        """`on_revoke` has been told that it goes."""
        self.greeted = False
        """`on_assign` has been told that it came, and has returned."""
        self.lowest_offset = place[0]
        """A record below this was handed out under an earlier holding."""
        self.reported_offset = 0
        """Losses below this have been raised. An abort must not make that happen for ever."""


def _note_greeted(holdings: list[_Holding]) -> None:
    for holding in holdings:
        holding.greeted = True


class GroupConsumerCore(ConsumerCore):
    """With `assign` it joins nothing, and only keeps its offsets under the group's name."""

    def __init__(self, session: Session, options: ConsumerOptions, group: GroupOptions) -> None:
        super().__init__(session, options)
        self._group = group
        self._membership = None
        if not options.picks_partitions:
            self._membership = Membership(session, group, list(options.wanted), self._disturb)
        self._holdings: dict[Cursor, _Holding] = {}
        self._starts: dict[Cursor, Start] = {}
        """Where each goes on if the group has no offset there."""
        self._attend_at = 0.0
        """When the holdings may next have to change."""
        self._gate: list[Iterator[Record]] = []
        self._unhanded_count = 0
        self._sequence = 0
        self._has_left = self._in_transaction = False
        self._offered: wire.Commit | None = None
        self._forfeited: Cursor | None = None
        """It went with records that were handed out and not committed."""

    # In the background

    def advance(self) -> float:
        if self._membership is None:
            return super().advance()
        now, left = self._session.clock(), length_hint(self._unhanded)
        if left != self._unhanded_count:  # A loop over records has moved on, which is a poll too.
            self._unhanded_count, self._membership.polled_at = left, now
        news = self._session.news
        wake_at = min(self._membership.advance(now), super().advance())
        return wake_at if self._session.news == news else now

    def _disturb(self) -> None:
        self._attend_at = 0.0
        self._gate.clear()

    def take(self) -> Iterator[Record]:
        """The iterator ends early if the assignment changes, even under another thread."""
        records = super().take()
        self._gate.clear()
        self._gate = [records] * length_hint(self._unhanded) if self._attend_at else []
        return map(next, self._gate)

    # Taking up and letting go

    def open(self) -> Script[None]:
        yield from super().open()
        started_at = self._session.clock()
        while not self._may_hand_out():
            wake_at = yield from self._attend(started_at)
            if not self._may_hand_out():
                yield wake_at

    def _place(self, cursors: list[Cursor], start: Start) -> Script[None]:
        for cursor in cursors:
            cursor.withheld, self._starts[cursor] = True, start
            self._attend_at = 0.0
        yield from ()

    def _forget(self, topic: str) -> None:
        for cursor in [cursor for cursor in self._holdings if cursor.topic == topic]:
            self._let_go(cursor)
        self._starts = {c: start for c, start in self._starts.items() if c.topic != topic}
        if self._membership and topic in self._membership.topics:
            self._membership.topics = [name for name in self._membership.topics if name != topic]
            self._membership.report_now()

    def _may_hand_out(self) -> bool:
        now = self._session.clock()
        if self._membership:
            self._membership.polled_at = now
        return now < self._attend_at and (
            not self._membership or now < self._membership.leased_until
        )

    def _attend(self, started_at: float) -> Script[float]:
        membership = self._membership
        while True:
            if membership and membership.catalog_version > self._fetcher.catalog_version:
                self._fetcher.outdated = True
            yield from super()._attend(started_at)
            if self._session.clock() < self._attend_at:
                break
            self._attend_at = NEVER
            try:
                yield from self._follow_assignment()
            except BaseException:
                self._attend_at = 0.0
                raise
            if self.calls:
                break
        if membership is None:
            return self._attend_at
        now, timeout = self._session.clock(), self._options.timeout
        wake_at = min(self._attend_at, now + self._group.max_poll_interval_ms / 4000)
        if now < membership.leased_until:
            return wake_at
        give_up_at = max(started_at, membership.heard_at) + timeout
        if now >= give_up_at:
            raise membership.last_error or self._session.no_answer(self._session.url, timeout)
        return min(wake_at, give_up_at)

    def _follow_assignment(self) -> Script[None]:
        wanted = list(self._starts)
        if membership := self._membership:
            if membership.member is None:
                self._rejoin(membership)
            wanted = [cursor for cursor in wanted if cursor.slot in membership.assigned]
            self._revoke([c for c in self._holdings if c.slot not in membership.assigned])
        unplaced = []
        for cursor in wanted:
            holding = self._holdings.get(cursor)
            if holding is None or holding.in_doubt:
                unplaced.append(cursor)
            elif holding.announced and not self.calls:  # It came back, after `on_revoke`.
                self._let_go(cursor)
                unplaced.append(cursor)
            elif holding.announced:
                self._attend_at = 0.0
            else:
                self._withhold(cursor, False)
        if unplaced:
            yield from self._take_up(unplaced)

    def _rejoin(self, membership: Membership) -> None:
        if self._has_left:
            raise ClosedError("the consumer is closed")
        lost = list(self._holdings)
        for cursor in lost:
            self._let_go(cursor)
        self._tell(self._group.on_revoke, lost)
        error = membership.last_error
        if isinstance(error, FencedError):
            raise error.with_traceback(None)
        if error and not (error.retriable or isinstance(error, RebalancedError)):
            membership.last_error = None
            raise error
        membership.join()

    def _revoke(self, cursors: list[Cursor]) -> None:
        for cursor in cursors:
            self._withhold(cursor, True)
        if self._in_transaction:  # Which still has to commit for these. Its end comes back here.
            cursors = [cursor for cursor in cursors if not self._has_progress(cursor)]
        fresh = [cursor for cursor in cursors if not self._holdings[cursor].announced]
        self._tell(self._group.on_revoke, fresh)
        for cursor in cursors:
            if self.calls:
                self._holdings[cursor].announced, self._attend_at = True, 0.0
            else:
                self._let_go(cursor)

    def _let_go(self, cursor: Cursor) -> None:
        if self._has_progress(cursor):
            self._forfeited = cursor
        self._withhold(cursor, True)
        cursor.paused = False
        del self._holdings[cursor]
        if self._membership:
            self._membership.held.discard(cursor.slot)
            self._membership.report_now()

    def _take_up(self, cursors: list[Cursor]) -> Script[None]:
        member = self._membership and self._membership.member
        request = wire.GetCommits(self._group.name, [wire.Part(*c.slot) for c in cursors])
        reply = yield from self._session.ask(request, wire.Commits, self._options.timeout)
        pending = {part.slot for part in reply.pending}
        commits = {part.slot: (part.offset, part.epoch) for part in reply.parts}
        cursors = [cursor for cursor in cursors if cursor.slot not in pending]
        new = [cursor for cursor in cursors if cursor not in self._holdings]
        unknown = [cursor for cursor in new if cursor.slot not in commits]
        starts: dict[Cursor, Place] = {}
        for start in {self._starts[cursor] for cursor in unknown}:
            starts |= yield from self._places(
                [c for c in unknown if self._starts[c] == start], start
            )
        if self._membership and self._membership.member is not member:
            return  # They may have been another's meanwhile. The change brings us back here.
        if pending:
            self._attend_at = min(self._attend_at, self._session.clock() + _PENDING_SECONDS)
        for cursor in cursors:
            found, holding = commits.get(cursor.slot), self._holdings.get(cursor)
            if holding is None:
                holding = _Holding(found or starts[cursor], None)
                if not found and self._starts[cursor] != "earliest":  # "latest" must not move on.
                    self._starts[cursor] = starts[cursor].offset
            elif found and found[0] != holding.committed:
                holding.anchor = found
            holding.committed = found[0] if found else None
            self._holdings[cursor], holding.in_doubt, cursor.withheld = holding, False, False
            self._move(cursor, *holding.anchor)
        if self._membership:
            self._membership.held.update(cursor.slot for cursor in new)
        self._tell(self._group.on_assign, new)
        greet = functools.partial(_note_greeted, [self._holdings[cursor] for cursor in new])
        if self._group.on_assign and new:
            self.calls.append(greet)
        else:
            greet()

    def _withhold(self, cursor: Cursor, withheld: bool) -> None:
        if cursor.withheld != withheld:
            cursor.withheld = withheld
            self._rewind(cursor)

    def _has_progress(self, cursor: Cursor) -> bool:
        return self._position(cursor) != self._holdings[cursor].anchor[0]

    def _tell(self, callback: OnPartitions | None, cursors: list[Cursor]) -> None:
        if callback and cursors:
            keys = sorted((cursor.topic, cursor.partition) for cursor in cursors)
            self.calls.append(functools.partial(callback, keys))

    def announce_end(self) -> None:
        if not self._session.closed:
            staying = [cursor for cursor, each in self._holdings.items() if not each.announced]
            self._tell(self._group.on_revoke, staying)

    def leave(self) -> Script[None]:
        """A static member stays, so that its partitions wait for its restart."""
        if self._membership and self._group.member_id is None:
            self._has_left = True
            self._membership.leave()
            deadline = self._session.clock() + min(_LEAVE_SECONDS, self._options.timeout)
            while self._membership.leaving and self._session.clock() < deadline:
                yield deadline

    # Positions

    def _own(self) -> Iterable[Cursor]:
        return self._holdings

    def _owns(self, cursor: Cursor) -> bool:
        return cursor in self._holdings

    def is_loss(self, gap: Gap) -> bool:
        holding = self._holdings[self._cursors[gap.topic, gap.partition]]
        unread = holding.committed is not None and gap.last_offset >= holding.committed
        return super().is_loss(gap) or (gap.reason == "trimmed" and unread)

    def _report(self, event: Gap | TailraceError) -> None:
        if isinstance(event, Gap | LogRewoundError):
            cursor = self._cursors[event.topic, event.partition]
            holding = self._holdings[cursor]
            if isinstance(event, LogRewoundError):
                holding.lowest_offset = min(holding.lowest_offset, cursor.offset)
                holding.reported_offset = min(holding.reported_offset, cursor.offset)
                if holding.anchor[0] >= cursor.offset:
                    holding.anchor = cursor.offset, cursor.epoch
            elif not self._options.on_gap:
                if event.last_offset < holding.reported_offset:
                    return
                holding.reported_offset = cursor.offset
        super()._report(event)

    def seek(self, topic: str, partition: int, start: Start) -> Script[None]:
        yield from super().seek(topic, partition, start)
        cursor = self._cursor(topic, partition)
        holding = self._holdings[cursor]
        holding.lowest_offset = min(holding.lowest_offset, cursor.offset)
        if not (self._in_transaction and holding.greeted):  # No abort calls `on_assign` again.
            holding.anchor, holding.reported_offset = (cursor.offset, cursor.epoch), 0

    def ends(self, until: Start = "latest") -> Script[Ends]:
        """First waits, up to the time-out, for the partitions that are on their way here."""
        started_at, membership = self._session.clock(), self._membership
        deadline = started_at + self._options.timeout
        yield 0.0
        while True:
            wake_at = yield from self._attend(started_at)
            self._may_hand_out()
            waiting = [
                cursor
                for cursor in self._starts
                if cursor.withheld and (not membership or cursor.slot in membership.assigned)
            ]
            late = self._session.clock() >= deadline
            if waiting and late:
                raise WaitTimeoutError(
                    f"an open transaction still holds the offset of group {self._group.name!r} in "
                    f"partition {waiting[0].partition} of topic {waiting[0].topic!r}"
                )
            if late or not (waiting or (membership and not membership.settled)):
                return (yield from super().ends(until))
            yield min(wake_at if self._attend_at else NEVER, deadline)

    # Committing

    def commit(self, offsets: Offsets) -> Script[None]:
        places = self._positions() if offsets is None else self._exact(offsets)
        ahead: dict[Cursor, Place] = {}
        for cursor, offset in places.items():
            if offset > cursor.offset:  # Past the end, it would stop every later member.
                ahead |= yield from self._places([cursor], offset)
        request = self._request(places, ahead)
        if request and self._in_transaction:
            raise InvalidArgumentError("the consumer is in a transaction, which commits for it")
        if request:
            holdings = dict(self._holdings)
            self._fetcher.yielding = True
            try:
                yield from self._session.ask(request, wire.Done, self._options.timeout)
            finally:
                self._fetcher.yielding = False
            self._note_committed(request, holdings)
        if not self._in_transaction:
            self._forfeited = None

    def _positions(self) -> dict[Cursor, int]:
        return {
            cursor: position
            for cursor, holding in self._holdings.items()
            if not holding.in_doubt and (position := self._position(cursor)) != holding.committed
        }

    def _exact(self, offsets: Offsets) -> dict[Cursor, int]:
        if isinstance(offsets, Record):
            offsets = {(offsets.topic, offsets.partition): self._after(offsets)}
        if not isinstance(offsets, Mapping):
            raise InvalidArgumentError(
                f"commit takes a record, or {{(topic, partition): offset}}; not {type(offsets)}"
            )
        exact = {}
        for key, offset in offsets.items():
            cursor = self._cursors.get(key)
            if cursor is None:
                raise InvalidArgumentError(
                    f"{key!r} is no (topic, partition) that this consumer reads"
                )
            if cursor not in self._holdings:
                raise self._lost(cursor)
            exact[cursor] = arguments.whole_number("an offset", offset)
        return exact

    def _after(self, record: Record) -> int:
        """With any markers that follow it, whose trimming would else pass for a loss."""
        cursor, offset = self._cursors.get((record.topic, record.partition)), record.offset + 1
        if cursor is None or cursor not in self._holdings:
            return offset
        if self._membership and offset < self._holdings[cursor].lowest_offset:
            raise RebalancedError(
                f"group {self._group.name!r} has passed offset {record.offset} of partition "
                f"{cursor.partition} of topic {cursor.topic!r} while another member held it"
            )
        return cursor.skipped.stop if offset == cursor.skipped.start else offset

    def _lost(self, cursor: Cursor) -> RebalancedError:
        return RebalancedError(
            f"this member of group {self._group.name!r} does not hold partition "
            f"{cursor.partition} of topic {cursor.topic!r} any more"
        )

    def _request(
        self, offsets: dict[Cursor, int], ahead: dict[Cursor, Place] | None = None
    ) -> wire.Commit | None:
        if not offsets:
            return None
        member = None
        if self._membership and not (member := self._membership.member):
            error = self._membership.last_error
            raise error if isinstance(error, FencedError) else self._lost(next(iter(offsets)))
        self._sequence += 1
        parts = [
            wire.FetchPart(*c.slot, offset=offset, epoch=(ahead or {}).get(c, c).epoch)
            for c, offset in offsets.items()
        ]
        return wire.Commit(self._group.name, parts, member, self._sequence)

    def _note_committed(self, request: wire.Commit, holdings: dict[Cursor, _Holding]) -> None:
        for part in request.parts:
            if holding := holdings.get(self._cursors.get((part.topic, part.partition))):  # type: ignore[arg-type]
                holding.committed, holding.anchor = part.offset, (part.offset, part.epoch)

    def begin_transaction(self) -> None:
        self._session.check_open()
        if self._in_transaction:
            raise InvalidArgumentError("the consumer is in a transaction already")
        self._in_transaction, self._offered = True, None

    def transaction_offsets(self) -> wire.Commit | None:
        if self._forfeited:
            raise self._lost(self._forfeited)
        places = self._positions()
        self._offered = self._request(places)
        if self._offered and not self._membership:  # Nothing else would fence this consumer.
            self._offered.expected = [self._holdings[cursor].committed for cursor in places]
        return self._offered

    def end_transaction(self, committed: bool) -> None:
        """Unless it is known to have committed, go back, and ask the group what became of it."""
        offered = {part.slot for part in self._offered.parts} if self._offered else set()
        if committed and self._offered:
            self._note_committed(self._offered, self._holdings)
        for cursor, holding in self._holdings.items():
            if not committed and self._has_progress(cursor):
                self._move(cursor, *holding.anchor)
            if not committed and cursor.slot in offered:
                holding.in_doubt = True
                self._withhold(cursor, True)
            if cursor.withheld:
                self._attend_at = 0.0
        self._in_transaction, self._forfeited = False, None


def make_core(session: Session, options: ConsumerOptions) -> ConsumerCore:
    if options.group:
        return GroupConsumerCore(session, options, options.group)
    return ConsumerCore(session, options)


def in_group(core: ConsumerCore, purpose: str) -> GroupConsumerCore:
    if not isinstance(core, GroupConsumerCore):
        raise InvalidArgumentError(f"a consumer needs a group to {purpose}")
    return core
