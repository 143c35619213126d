"""The scripts behind `Admin` for groups and transactions."""

from collections.abc import Iterable, Mapping
from typing import Literal

from tailrace import _wire as wire
from tailrace._client import arguments
from tailrace._client.admin import AdminCore
from tailrace._client.consumer import Key
from tailrace._client.session import Answer, Script, Session
from tailrace._errors import (
    InvalidArgumentError,
    UnknownGroupError,
    UnknownPartitionError,
    UnknownTopicError,
)
from tailrace._limits import MAX_PARTITIONS
from tailrace._values import GroupDescription, GroupPartition, Start, TransactionDescription, lag_of

Places = Start | Mapping[Key, Start]


class GroupAdminCore:
    def __init__(self, session: Session, topics: AdminCore) -> None:
        self._session = session
        self._topics = topics

    def _ask(self, request: wire.Request, kind: type[Answer]) -> Script[Answer]:
        return self._session.ask(request, kind, self._topics.timeout)

    def _slots(self, topics: set[str], required: Iterable[str] = ()) -> Script[list[wire.Slot]]:
        """Every partition of those of the topics that exist."""
        try:
            metadata = yield from self._topics.metadata(sorted(topics))
        except UnknownTopicError:
            yield from self._topics.metadata(required)
            metadata = yield from self._topics.metadata(None)
        found = sorted((t.name, t.id, len(t.owners)) for t in metadata.topics if t.name in topics)
        return [(name, n, topic_id) for name, topic_id, count in found for n in range(count)]

    def list_groups(self) -> Script[list[str]]:
        return sorted((yield from self._ask(wire.ListGroups(), wire.Groups)).found)

    def describe_group(self, name: str) -> Script[GroupDescription]:
        group = yield from self._ask(wire.GetMembers(arguments.label("group", name)), wire.Members)
        commits = yield from self._ask(wire.GetCommits(name), wire.Commits)
        committed = {part.slot: part.offset for part in commits.parts}
        holders = {key: member.id for member in group.members for key in member.assignment}
        topics = {slot[0] for slot in committed}.union(*(each.topics for each in group.members))
        slots = yield from self._slots(topics)
        ranges = yield from self._topics.offsets([wire.OffsetsPart(*slot) for slot in slots])
        partitions = []
        for slot, found in zip(slots, ranges, strict=True):
            offset = committed.get(slot)
            lag = lag_of(offset, found.start_offset, found.end_offset)
            key = slot[:2]
            partitions.append(GroupPartition(*key, offset, found.end_offset, lag, holders.get(key)))
        state: Literal["stable", "rebalancing"] = "stable" if group.settled else "rebalancing"
        return GroupDescription(
            name, state if group.members else "empty", group.members, partitions
        )

    def reset_group(
        self, name: str, to: Places, topics: Iterable[str] | None, dry_run: bool
    ) -> Script[dict[Key, int]]:
        arguments.label("group", name)
        if isinstance(topics, str) or (topics is not None and isinstance(to, Mapping)):
            raise InvalidArgumentError(
                "topics takes a list of names, and only if `to` is one place"
            )
        places = yield from (
            self._picked(to) if isinstance(to, Mapping) else self._whole(name, to, topics)
        )
        if len(places) > MAX_PARTITIONS:
            raise InvalidArgumentError(f"reset at most {MAX_PARTITIONS:,} partitions at a time")
        parts = []
        for start in set(places.values()):
            slots = [slot for slot, place in places.items() if place == start]
            found = yield from self._topics.resolve(slots, start, "read_committed")
            parts += [
                wire.FetchPart(*slot, offset=offset, epoch=epoch)
                for slot, (offset, epoch) in zip(slots, found, strict=True)
            ]
        # Without parts it changes nothing, but is refused as the real one would be.
        yield from self._ask(wire.Commit(name, [] if dry_run else parts), wire.Done)
        return dict(sorted(((part.topic, part.partition), part.offset) for part in parts))

    def _whole(
        self, name: str, to: Start, topics: Iterable[str] | None
    ) -> Script[dict[wire.Slot, Start]]:
        start, required = arguments.start(to), list(topics or ())
        names = set(required)
        if not names:
            yield from self._ask(wire.Commit(name, []), wire.Done)
            commits = yield from self._ask(wire.GetCommits(name), wire.Commits)
            names = {part.topic for part in commits.parts}
        if not names:
            raise UnknownGroupError(f"there is no group {name!r}; to make it, name its topics")
        return dict.fromkeys((yield from self._slots(names, required)), start)

    def _picked(self, places: Mapping[Key, Start]) -> Script[dict[wire.Slot, Start]]:
        if not all(isinstance(key, tuple) and len(key) == 2 for key in places):
            raise InvalidArgumentError("a mapping for `to` has (topic, partition) pairs as keys")
        names = {arguments.topic_name(topic) for topic, _ in places}
        slots = {slot[:2]: slot for slot in (yield from self._slots(names, names))}
        for topic, partition in places.keys() - slots.keys():
            raise UnknownPartitionError(f"topic {topic!r} has no partition {partition!r}")
        return {slots[key]: arguments.start(start) for key, start in places.items()}

    def delete_group(self, name: str) -> Script[None]:
        yield from self._ask(wire.DeleteGroup(arguments.label("group", name)), wire.Done)

    def list_transactions(self) -> Script[list[TransactionDescription]]:
        reply = yield from self._ask(wire.ListTransactions(), wire.Transactions)
        return sorted(reply.found, key=lambda each: each.transactional_id)

    def abort_transaction(self, transactional_id: str) -> Script[None]:
        name = arguments.label("transactional_id", transactional_id)
        yield from self._ask(wire.AbortTransaction(name), wire.Done)
