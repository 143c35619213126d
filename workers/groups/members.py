"""One group's members, and the steps that take each from what it holds to what it should.

A partition moves in two steps. It is revoked from its holder, which says when it has let go, and
only then is it assigned to another. So it never has two holders, and no other partition pauses.
"""

import math
from collections.abc import Iterator

import msgspec

from tailrace._wire import Slot
from workers.api.topics import Catalog
from workers.groups.assignor import assign
from workers.groups.entries import MemberState


class Member:
    def __init__(self, state: MemberState, generation: int, heard_at: float) -> None:
        self.state = state
        self.generation = generation
        self.assigned = {slot: since or generation for slot, since in state.assigned}
        self.revoked = dict(state.revoked)
        self.heard_at = heard_at
        self.revoked_at: dict[Slot, float] = {}

    def held_since(self, slot: Slot) -> float:
        return self.assigned.get(slot) or self.revoked.get(slot) or math.inf

    def is_overdue(self, now: float) -> bool:
        """Whether it has fallen silent, or keeps a partition that it should have given up."""
        session = self.state.session_timeout_ms / 1000
        stuck_for = now - min(self.revoked_at.values(), default=now)
        patience = session + self.state.max_poll_interval_ms / 1000
        return now - self.heard_at > session or stuck_for > patience

    def changed(self, assigned: dict[Slot, int], revoked: dict[Slot, int]) -> MemberState:
        return msgspec.structs.replace(
            self.state, assigned=sorted(assigned.items()), revoked=sorted(revoked.items())
        )


class Group:
    def __init__(self) -> None:
        self.members: dict[str, Member] = {}
        self.target: dict[str, set[Slot]] | None = None
        """What each member should hold. None once the members or their topics have changed."""

    def put(self, member_id: str, state: MemberState | None, generation: int, now: float) -> None:
        old = self.members.pop(member_id, None)
        if not (old and state and old.state.topics == state.topics):
            self.target = None
        if state:
            old = old if old and old.state.instance == state.instance else None
            new = self.members[member_id] = Member(state, generation, old.heard_at if old else now)
            revoked_at = old.revoked_at if old else {}
            new.revoked_at = {slot: revoked_at.get(slot, now) for slot in new.revoked}

    def topics(self) -> set[str]:
        return set().union(*(member.state.topics for member in self.members.values()))

    def has_its_share(self, member_id: str) -> bool:
        held = self.members[member_id].assigned.keys()
        return self.target is not None and held >= self.target[member_id]

    def steps(self, catalog: Catalog) -> Iterator[tuple[str, MemberState]]:
        """The next state of each member that can come closer to its share now."""
        members = self.members
        if self.target is None:
            topics = filter(None, map(catalog.topics.get, sorted(self.topics())))
            self.target = assign(
                {name: member.state.topics for name, member in members.items()},
                {t.name: [(t.name, n, t.id) for n in range(t.partitions)] for t in topics},
                {slot: name for name, member in members.items() for slot in member.assigned},
            )
        taken = {slot for each in members.values() for slot in (*each.assigned, *each.revoked)}
        for name, member in members.items():
            share = self.target[name]
            if member.assigned.keys() != share:
                held = member.assigned | member.revoked
                assigned = {s: held.get(s, 0) for s in share if s in held or s not in taken}
                if assigned != member.assigned:
                    revoked = {slot: since for slot, since in held.items() if slot not in share}
                    yield name, member.changed(assigned, revoked)
