"""Answers the requests of the groups that hash to one partition of `__consumer_offsets`."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from tailrace._protocol import arguments, wire
from tailrace._protocol.errors import GroupActiveError, RebalancedError, UnknownGroupError
from tailrace.workers.api import kafka
from tailrace.workers.api.link import Reply
from tailrace.workers.api.topics import Catalog, TopicChange
from tailrace.workers.coordination.state_log import MAX_ENTRIES, Appender
from tailrace.workers.groups import limits
from tailrace.workers.groups.classic import ClassicGroup
from tailrace.workers.groups.entries import Committed, ConfigsKey, Entry, Key, OffsetKey, Value
from tailrace.workers.groups.group import Group, Parked
from tailrace.workers.groups.incremental import IncrementalGroup
from tailrace.workers.groups.limits import check_limit
from tailrace.workers.groups.native import NativeGroup
from tailrace.workers.groups.offsets import GroupOffsets
from tailrace.workers.groups.share import ShareGroup

KINDS: tuple[type[Group], ...] = (NativeGroup, IncrementalGroup, ShareGroup, ClassicGroup)
_KIND_BY_KEY = {kind.KEY: kind for kind in KINDS}
_KIND_BY_REQUEST = {each: kind for kind in KINDS for each in (kind.COMMIT, *kind.HANDLERS)}


class GroupCoordinator:
    """`wake` is called with a group's name when its parked requests may have an answer."""

    def __init__(self, log: Appender[Entry], catalog: Catalog, wake: Callable[[str], None]) -> None:
        self.groups: dict[str, Group] = {}
        """The groups of every kind, by name. A name has members of only one kind at a time."""
        self.offsets = GroupOffsets()
        self._configs: dict[str, kafka.GroupConfigs] = {}
        """They are kept for the gateway, and outlive their groups as in Kafka."""
        self.log = log
        self.catalog = catalog
        self.wake = wake
        self._swept = False
        """True once the offsets of deleted topics have been removed."""

    def apply(
        self, key: Key, value: Value | None, offset: int, producer_id: int | None, now: float
    ) -> None:
        """Take in an entry while the log is loaded."""
        if isinstance(key, OffsetKey):
            assert isinstance(value, Committed | None)
            self.offsets.put(key, value, offset, producer_id)
            return
        if isinstance(key, ConfigsKey):
            self._configs.pop(key.group, None)
            if isinstance(value, kafka.GroupConfigs):
                self._configs[key.group] = value
            return
        group = self._group(key.group, _KIND_BY_KEY[type(key)])
        group.apply(key, value, offset, now)
        if group.members:
            self.groups[key.group] = group

    def tick(self, now: float) -> None:
        for name, group in list(self.groups.items()):
            group.tick(now)
            if not group.size:
                del self.groups[name]
        if not self._swept:
            topics = self.catalog.topics
            gone = [
                (OffsetKey(name, tp), None)
                for name, tps in self.offsets.committed.items()
                for tp in tps
                if tp[0] not in topics or topics[tp[0]].id != tp[2]
            ]
            self._record(gone)
            self._swept = True

    def set_catalog(self, catalog: Catalog, changes: Sequence[TopicChange]) -> None:
        """The next tick acts on the changes."""
        self.catalog, names = catalog, {change.name for change in changes}
        self._swept &= not any(change.deleted for change in changes)
        for group in self.groups.values():
            group.on_topics_changed(names)

    def answer(self, request: kafka.GroupRequest, now: float) -> Reply | Parked:
        name, kind = arguments.label("a group's name", request.group), type(request)
        if handler := self.HANDLERS.get(kind):
            return handler(self, request, now) or wire.Done()
        group = self._group(name, _KIND_BY_REQUEST[kind])
        return group.HANDLERS[kind](group, request, now)

    # The table of groups

    def _group(self, name: str, kind: type[Group]) -> Group:
        """Return the group if it is of this kind, and else an empty one that is in no table."""
        group = self.groups.get(name)
        return group if group and type(group) is kind else kind(name, self)

    def active(self, name: str) -> Group | None:
        """Return the group if it has members."""
        group = self.groups.get(name)
        return group if group and group.members else None

    def admit(self, group: Group, *, adds_member: bool) -> None:
        """Put a group that a client joins into the table, or raise if the client may not join."""
        if (other := self.active(group.name)) and other is not group:
            raise GroupActiveError(
                f"group {group.name!r} has {other.CLIENTS} as members; stop them first"
            )
        self._check_room_for(group.name)
        if adds_member:
            total = sum(each.size for each in self.groups.values() if type(each) is type(group))
            check_limit(group.size + 1, limits.MAX_GROUP_MEMBERS, "members of one group")
            check_limit(total + 1, limits.MAX_MEMBERS, "members at one coordinator")
        self.groups[group.name] = group

    def names(self) -> set[str]:
        return {*filter(self.active, self.groups), *self.offsets.committed}

    def summaries(self, names: Sequence[str]) -> list[kafka.GroupSummary]:
        found = ((name, self.active(name)) for name in names if self._exists(name))
        return [group.summary() if group else kafka.GroupSummary(name) for name, group in found]

    def _exists(self, name: str) -> bool:
        return name in self.offsets.committed or bool(self.active(name))

    def _check_exists(self, name: str) -> None:
        if not self._exists(name):
            raise UnknownGroupError(f"there is no group {name!r}")

    def _check_room_for(self, name: str) -> None:
        if not self._exists(name):
            stored = self.offsets.committed
            others = sum(each not in stored for each in filter(self.active, self.groups))
            check_limit(len(stored) + others + 1, limits.MAX_GROUPS, "groups at one coordinator")

    def _check_empty(self, name: str) -> None:
        if group := self.active(name):
            raise GroupActiveError(
                f"group {name!r} has {len(group.members)} live member(s), such as "
                f"{min(group.members)!r}; stop them first"
            )

    def _describe(self, request: wire.GetMembers | kafka.GetClassicMembers, now: float) -> Reply:
        self._check_exists(request.group)
        group = self.active(request.group)
        return group.describe(request) if group else wire.Members([], True)

    def _delete(self, request: wire.DeleteGroup, now: float) -> None:
        name = request.group
        if request.evict and (group := self.active(name)):
            group.evict_all(now)
            if not self._exists(name):
                return
        self._check_empty(name)
        if self.offsets.pending(name):
            raise GroupActiveError(f"an open transaction has offsets of group {name!r}")
        self._check_exists(name)
        self._record([(OffsetKey(name, tp), None) for tp in self.offsets.committed[name]])

    def _configure(self, request: kafka.ConfigureGroup, now: float) -> Reply:
        old = self._configs.get(request.group, kafka.GroupConfigs({}))
        values = {k: v for k, v in (old.values | request.changes).items() if v is not None}
        new, key = kafka.GroupConfigs(values), ConfigsKey(request.group)
        if new != old:
            count = len(self._configs) + (not old.values)
            check_limit(count, limits.MAX_GROUPS, "groups with configs at one coordinator")
            entry = key, new if values else None
            self.apply(*entry, self.log.append([entry]), None, now)
        return new

    # Offsets

    def _record(
        self,
        entries: Sequence[tuple[OffsetKey, Committed | None]],
        producer: wire.ProducerId | None = None,
    ) -> None:
        known = self.offsets.committed
        if added := sum(key.tp not in known.get(key.group, ()) for key, _ in entries):
            check_limit(len(self.offsets) + added, limits.MAX_OFFSETS, "offsets at one coordinator")
        for start in range(0, len(entries), MAX_ENTRIES):
            some = entries[start : start + MAX_ENTRIES]
            for offset, entry in enumerate(some, self.log.append(some, producer)):
                self.offsets.put(*entry, offset, producer.id if producer else None)

    def _check_commit(self, request: wire.Commit | kafka.OffsetCommit, now: float) -> None:
        group = self.active(name := request.group)
        if not (group and group.COMMIT is type(request)):
            group = self._group(name, _KIND_BY_REQUEST[type(request)])
        if not group.check_commit(request, now):
            self._check_empty(name)
            self._check_room_for(name)

    def _pin(self, parts: Sequence[wire.Part]) -> None:
        """Give each part its topic's id, or raise if the partition does not exist."""
        for part in parts:
            self.catalog.pin(part)

    def _start(self, request: wire.Commit) -> None:
        """Set a new group's first offsets, in the partitions that have no offset and no reader."""
        name, group = request.group, self.active(request.group)
        known = self.offsets.committed.get(name, {}).keys() | self.offsets.pending(name)
        read = group.topics() if group else ()
        self._check_room_for(name)
        unset = [p for p in request.parts if not (p.tp in known or p.topic in read)]
        self._record([_entry(name, part) for part in unset])

    def _commit(self, request: wire.Commit, now: float) -> None:
        name, parts = request.group, request.parts
        self._pin(parts)
        if request.initial:
            self._start(request)
            return
        self._check_commit(request, now)
        if request.expected is not None:
            known = self.offsets.committed.get(name, {})
            found = [known[p.tp][0].offset if p.tp in known else None for p in parts]
            own_id = request.producer.id if request.producer else None
            contested = self.offsets.pending(name, but_producer_id=own_id)
            if found != request.expected or any(p.tp in contested for p in parts):
                raise RebalancedError(f"another consumer has moved the offsets of group {name!r}")
        instance = request.member.instance if request.member else None
        entries = [_entry(name, p, instance=instance, sequence=request.sequence) for p in parts]
        self._record([e for e in entries if not self.offsets.is_superseded(*e)], request.producer)

    def _offset_commit(self, request: kafka.OffsetCommit, now: float) -> None:
        name, parts = request.group, request.parts
        self._pin(parts)
        self._check_commit(request, now)
        epochs = request.leader_epochs or [-1] * len(parts)
        given = zip(parts, request.metadata, epochs, strict=False)
        entries = [_entry(name, p, metadata=text, leader_epoch=epoch) for p, text, epoch in given]
        known = self.offsets.committed.get(name, {})
        cleared = [(OffsetKey(name, part.tp), None) for part in request.cleared if part.tp in known]
        self._record([*entries, *cleared], request.producer)

    def _delete_offsets(self, request: kafka.DeleteOffsets, now: float) -> Reply:
        self._check_exists(name := request.group)
        group, known = self.active(name), self.offsets.committed.get(name, {})
        if group and group.summary().protocol_type != kafka.CONSUMER:
            self._check_empty(name)
        in_use = group.topics() if group else set()
        tps = {part.tp for part in request.parts if part.topic not in in_use}
        if not tps.isdisjoint(self.offsets.pending(name)):
            raise GroupActiveError(f"an open transaction has offsets of group {name!r}")
        self._record([(OffsetKey(name, tp), None) for tp in tps if tp in known])
        return kafka.TopicsInUse(sorted(in_use))

    def _commits(self, request: wire.GetCommits | kafka.OffsetFetch, now: float) -> Reply:
        known = self.offsets.committed.get(request.group, {})
        pending = self.offsets.pending(request.group)
        self._pin(request.parts or ())
        tps = sorted({*known, *pending}) if request.parts is None else [p.tp for p in request.parts]
        found = [(tp, known[tp][0]) for tp in tps if tp in known]
        parts = [
            wire.FetchPart(*tp, offset=v.offset, epoch=v.epoch, horizon=v.horizon)
            for tp, v in found
        ]
        unstable = [wire.Part(*tp) for tp in tps if tp in pending]
        if isinstance(request, kafka.OffsetFetch):
            texts, epochs = [v.metadata for _, v in found], [v.leader_epoch for _, v in found]
            return kafka.OffsetFetchReply(parts, unstable, texts, epochs)
        return wire.Commits(parts, unstable)

    HANDLERS: ClassVar[dict[type, Callable[[Any, Any, float], Reply | None]]] = {
        wire.GetMembers: _describe,
        kafka.GetClassicMembers: _describe,
        wire.DeleteGroup: _delete,
        wire.Commit: _commit,
        kafka.OffsetCommit: _offset_commit,
        wire.GetCommits: _commits,
        kafka.OffsetFetch: _commits,
        kafka.DeleteOffsets: _delete_offsets,
        kafka.ConfigureGroup: _configure,
    }
    """The requests that are the same for every kind of group. A reply of None means `Done`."""


GROUP_REQUESTS = {*GroupCoordinator.HANDLERS, *(each for kind in KINDS for each in kind.HANDLERS)}


def _entry(group: str, part: wire.FetchPart, **fields: Any) -> tuple[OffsetKey, Committed]:
    value = Committed(part.offset, part.epoch, horizon=part.horizon or 0, **fields)
    return OffsetKey(group, part.tp), value
