"""Answers the requests of the groups that hash to one partition of `__consumer_offsets`."""

import itertools
from collections.abc import Callable, Sequence

import msgspec

from tailrace import _limits
from tailrace import _wire as wire
from tailrace._client import arguments
from tailrace._errors import FencedError, GroupActiveError, RebalancedError, UnknownGroupError
from tailrace._values import GroupMember
from workers.api import kafka
from workers.api.topics import Catalog
from workers.coordination.state_log import MAX_ENTRIES, Appender
from workers.groups.classic_groups import ClassicGroups, members_of
from workers.groups.entries import (
    Committed,
    Entry,
    Generation,
    GenerationKey,
    Key,
    MemberKey,
    MemberState,
    OffsetKey,
    Value,
)
from workers.groups.limits import MAX_GROUPS, MAX_OFFSETS, check_limit, check_room_for_member
from workers.groups.members import Group, Member
from workers.groups.offsets import Offsets


class GroupCoordinator:
    """`on_change` is told the name of a group whose members have changed."""

    def __init__(
        self, log: Appender[Entry], catalog: Catalog, on_change: Callable[[str], None]
    ) -> None:
        self.groups: dict[str, Group] = {}
        """Those that have members."""
        self.classic = ClassicGroups(log, on_change)
        """Those whose members are Kafka's clients. A group has only one kind at a time."""
        self.offsets = Offsets()
        self._log = log
        self._catalog = catalog
        self._on_change = on_change
        self._unsettled: dict[str, None] = {}
        """The groups whose members may have a step to take."""
        self._swept = False
        """No offset is of a deleted topic."""

    # The log

    def apply(
        self, key: Key, value: Value | None, offset: int, producer_id: int | None, now: float
    ) -> None:
        if isinstance(key, OffsetKey):
            assert isinstance(value, Committed | None)
            self.offsets.put(key, value, offset, producer_id)
            return
        if isinstance(key, GenerationKey):
            assert isinstance(value, Generation | None)
            self.classic.load(key.group, value, now)
            return
        assert isinstance(value, MemberState | None)
        group = self.groups.setdefault(key.group, Group())
        group.put(key.member, value, offset + 1, now)
        if not group.members:
            del self.groups[key.group]
        self._unsettled[key.group] = None

    def _record(
        self, entries: Sequence[Entry], now: float, producer: wire.ProducerId | None = None
    ) -> None:
        for start in range(0, len(entries), MAX_ENTRIES):
            some = entries[start : start + MAX_ENTRIES]
            for offset, entry in enumerate(some, self._log.append(some, producer)):
                self.apply(*entry, offset, producer.id if producer else None, now)

    def _settle(self, now: float) -> None:
        for name in list(self._unsettled):
            if group := self.groups.get(name):
                steps = group.steps(self._catalog)
                self._record([(MemberKey(name, member), state) for member, state in steps], now)
            del self._unsettled[name]
            self._on_change(name)

    # Time and topics

    def tick(self, now: float) -> None:
        overdue: list[Entry] = [
            (MemberKey(name, member_id), None)
            for name, group in self.groups.items()
            for member_id, member in group.members.items()
            if member.is_overdue(now)
        ]
        self._record(overdue, now)
        self._settle(now)
        self.classic.tick(now)
        if not self._swept:
            ids = {topic.id for topic in self._catalog.topics.values()}
            by_group = self.offsets.committed.items()
            gone = [
                OffsetKey(name, s) for name, slots in by_group for s in slots if s[2] not in ids
            ]
            self._record([(key, None) for key in gone], now)
            self._swept = True

    def set_catalog(self, catalog: Catalog) -> None:
        """The next tick acts on it."""
        before, self._catalog = self._catalog.topics, catalog
        self._swept &= all(
            name in catalog.topics and catalog.topics[name].id == topic.id
            for name, topic in before.items()
        )
        for name, group in self.groups.items():
            if any(before.get(topic) != catalog.topics.get(topic) for topic in group.topics()):
                group.target, self._unsettled[name] = None, None

    # Requests

    def join(self, request: kafka.Join, now: float) -> kafka.Joined | kafka.Claim:
        name = arguments.label("a group's name", request.group)
        if name in self.groups:
            raise kafka.InconsistentProtocolError(f"group {name!r} has Tailrace's own clients")
        self._check_room_for(name)
        return self.classic.join(request, now)

    def answer(self, request: wire.GroupRequest, now: float) -> wire.Reply | kafka.Reply:
        name = arguments.label("a group's name", request.group)
        if isinstance(request, kafka.GetSeats) and (group := self.classic.get(name)):
            seats = list(group.seats.values())
            return kafka.Seats(group.phase, group.protocol_type, group.protocol, seats)
        if isinstance(request, wire.Heartbeat):
            self._heartbeat(request, now)
            self._settle(now)
            return self.assignment(name, request.member)
        if isinstance(request, wire.GetCommits):
            return self._commits(request)
        if isinstance(request, wire.GetMembers):
            return self._members(name)
        if isinstance(request, wire.Commit):
            self._commit(request, now)
        elif isinstance(request, wire.DeleteGroup):
            self._delete(name, now)
        else:
            member = self._find(name, request.member.id)
            if member and member.state.instance == request.member.instance:
                self._record([(MemberKey(name, request.member.id), None)], now)
                self._settle(now)
        return wire.Done()

    def names(self) -> set[str]:
        return self.groups.keys() | self.classic.names() | self.offsets.committed.keys()

    def census(self, name: str) -> tuple[int, set[str]]:
        """How many members it has, and which topics they read."""
        if classic := self.classic.get(name):
            offers = (seat.offer(classic.protocol) for seat in classic.seats.values())
            return len(classic.seats), set().union(*(offer.topics for offer in offers))
        group = self.groups.get(name) or Group()
        return len(group.members), group.topics()

    def _find(self, name: str, member_id: str) -> Member | None:
        return self.groups[name].members.get(member_id) if name in self.groups else None

    def _member(self, name: str, claimed: wire.Member) -> Member:
        member = self._find(name, claimed.id)
        if member and member.state.instance != claimed.instance:
            raise FencedError(f"another consumer is now member {claimed.id!r} of group {name!r}")
        if member is None or claimed.generation > member.generation:
            raise RebalancedError(
                f"group {name!r} has no member {claimed.id!r} of generation {claimed.generation}: "
                "it has left, or missed its session_timeout or max_poll_interval"
            )
        return member

    def assignment(self, name: str, claimed: wire.Member) -> wire.Assignment:
        member = self._member(name, claimed)
        is_news = member.generation != claimed.generation
        parts = [wire.Part(*slot) for slot in member.assigned] if is_news else None
        settled = self.groups[name].has_its_share(claimed.id)
        return wire.Assignment(member.generation, parts, settled, self._catalog.version)

    def _heartbeat(self, request: wire.Heartbeat, now: float) -> None:
        claimed, key = request.member, MemberKey(request.group, request.member.id)
        old = self._find(request.group, claimed.id)
        known = (old.state.instance, old.state.replaced) if old else ()
        was_replaced = old and request.rejoins and old.state.instance not in request.rejoins
        if not claimed.generation and claimed.instance not in known and not was_replaced:
            self._record([(key, self._joined(request, old))], now)
        member = self._member(request.group, claimed)
        member.heard_at = now
        if claimed.generation != member.generation:  # It does not know yet what it has to give up.
            return
        releasing = {part.slot for part in request.releasing}
        revoked = {slot: since for slot, since in member.revoked.items() if slot in releasing}
        if revoked != member.revoked or request.topics != member.state.topics:
            state = member.changed(member.assigned, revoked)
            self._record([(key, msgspec.structs.replace(state, topics=self._topics(request)))], now)

    def _topics(self, request: wire.Heartbeat) -> list[str]:
        topics = [self._catalog.topics.get(arguments.topic_name(name)) for name in request.topics]
        total = sum(topic.partitions for topic in topics if topic)
        check_limit(total, _limits.MAX_PARTITIONS, "partitions in the topics of one member")
        return request.topics

    def _joined(self, request: wire.Heartbeat, old: Member | None) -> MemberState:
        arguments.label("member_id", request.member.id)
        session, poll = request.session_timeout_ms, request.max_poll_interval_ms
        arguments.timeout_ms("session_timeout", session / 1000, _limits.MAX_SESSION_TIMEOUT_MS)
        arguments.timeout_ms("max_poll_interval", poll / 1000, _limits.MAX_POLL_INTERVAL_MS)
        state = MemberState(request.member.instance, self._topics(request), session, poll)
        if old:
            inherited = [(slot, 0) for slot in old.assigned]
            return msgspec.structs.replace(state, assigned=inherited, replaced=old.state.instance)
        if self.classic.get(request.group):
            raise GroupActiveError(
                f"group {request.group!r} has Kafka's clients as members; stop them first"
            )
        self._check_room_for(request.group)
        sizes = {name: len(group.members) for name, group in self.groups.items()}
        check_room_for_member(sizes.get(request.group, 0), sum(sizes.values()))
        return state

    def _exists(self, name: str) -> bool:
        return name in self.groups or name in self.offsets.committed or bool(self.classic.get(name))

    def _check_room_for(self, name: str) -> None:
        if not self._exists(name):
            check_limit(len(self.names()) + 1, MAX_GROUPS, "groups at one coordinator")

    def _check_empty(self, name: str) -> None:
        classic, group = self.classic.get(name), self.groups.get(name) or Group()
        if ids := list(classic.seats if classic else group.members):
            raise GroupActiveError(
                f"group {name!r} has {len(ids)} live member(s), such as {min(ids)!r}; "
                "stop them first"
            )

    def _commit(self, request: wire.Commit, now: float) -> None:
        name, claimed = request.group, request.member
        noted = request if isinstance(request, kafka.NotedCommit) else None
        for part in request.parts:
            self._catalog.pin(part)
        if claimed:
            member = self._member(name, claimed)
            for part in request.parts:
                if member.held_since(part.slot) > claimed.generation:
                    raise RebalancedError(
                        f"member {claimed.id!r} of group {name!r} has lost partition "
                        f"{part.partition} of topic {part.topic!r}"
                    )
        elif noted and noted.claim and (noted.claim.generation >= 0 or self.classic.get(name)):
            self.classic.check_commit(name, noted.claim, now, transactional=bool(request.producer))
        elif not (noted and request.producer and self.classic.get(name)):
            # In a transaction, Kafka's older clients cannot say which member the offsets are of.
            self._check_empty(name)
            self._check_room_for(name)
        known = self.offsets.committed.get(name, {})
        if request.expected is not None:
            found = [known[p.slot][0].offset if p.slot in known else None for p in request.parts]
            own_id = request.producer.id if request.producer else None
            contested = self.offsets.pending(name, but_producer_id=own_id)
            if found != request.expected or any(p.slot in contested for p in request.parts):
                raise RebalancedError(f"another consumer has moved the offsets of group {name!r}")
        if added := sum(part.slot not in known for part in request.parts):
            check_limit(len(self.offsets) + added, MAX_OFFSETS, "offsets at one coordinator")
        instance = claimed.instance if claimed else None
        notes = noted.notes if noted else itertools.repeat("")
        entries = [
            (
                OffsetKey(name, p.slot),
                Committed(p.offset, p.epoch, instance, request.sequence, note),
            )
            for p, note in zip(request.parts, notes, strict=False)
        ]
        fresh: list[Entry] = [each for each in entries if not self.offsets.is_superseded(*each)]
        if noted:
            fresh += [(OffsetKey(name, p.slot), None) for p in noted.cleared if p.slot in known]
        self._record(fresh, now, request.producer)

    def _commits(self, request: wire.GetCommits) -> wire.Commits:
        known = self.offsets.committed.get(request.group, {})
        pending = self.offsets.pending(request.group)
        for part in request.parts or ():
            self._catalog.pin(part)
        slots = (
            sorted({*known, *pending}) if request.parts is None else [p.slot for p in request.parts]
        )
        found = [(slot, known[slot][0]) for slot in slots if slot in known]
        parts = [wire.FetchPart(*slot, offset=v.offset, epoch=v.epoch) for slot, v in found]
        unstable = [wire.Part(*slot) for slot in slots if slot in pending]
        if isinstance(request, kafka.GetNotedCommits):
            return kafka.NotedCommits(parts, unstable, [value.note for _, value in found])
        return wire.Commits(parts, unstable)

    def _check_exists(self, name: str) -> None:
        if not self._exists(name):
            raise UnknownGroupError(f"there is no group {name!r}")

    def _members(self, name: str) -> wire.Members:
        self._check_exists(name)
        if classic := self.classic.get(name):
            return wire.Members(members_of(classic), classic.phase == "stable")
        group = self.groups.get(name) or Group()
        members = [
            GroupMember(each, m.state.topics, sorted(s[:2] for s in (*m.assigned, *m.revoked)))
            for each, m in sorted(group.members.items())
        ]
        return wire.Members(members, all(map(group.has_its_share, group.members)))

    def _delete(self, name: str, now: float) -> None:
        self._check_empty(name)
        if self.offsets.pending(name):
            raise GroupActiveError(f"an open transaction has offsets of group {name!r}")
        self._check_exists(name)
        self._record([(OffsetKey(name, slot), None) for slot in self.offsets.committed[name]], now)
