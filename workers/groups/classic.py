"""One group of Kafka's classic protocol: all members join, and one of them assigns the partitions.

    stable -- a member comes, goes or changes --> joining -- all have joined --> syncing
       ^----------------------- the leader has sent the shares ----------------------'

The broker passes offers and shares on unread. A generation is stored once it has its shares, so
after a restart the members of the last stable one go on, and those of a later one join again.
"""

from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from tailrace._errors import FencedError, RebalancedError
from workers.api.kafka import (
    Claim,
    InconsistentProtocolError,
    Join,
    Joined,
    Phase,
    RebalancingError,
    Seat,
    Share,
    Sync,
    UnknownMemberError,
)
from workers.groups.entries import Generation

_NO_GENERATION = Generation(0, "", "", "", [])
FIRST_JOIN_SECONDS = 1.0
"""How long an empty group holds its first member, as Kafka does for three seconds.

kafka-python joins before it knows the partitions. Answered at once, it assigns none, and can then
miss the answer to the join that would mend that.
"""


class ClassicGroup:
    """`save` appends to the log, or raises. `wake` has the parked requests asked again."""

    def __init__(
        self,
        save: Callable[[Generation | None], object],
        wake: Callable[[], None],
        stored: Generation | None = None,
        now: float = 0.0,
    ) -> None:
        self._save = save
        self._wake = wake
        self._stored = stored
        stored = stored or _NO_GENERATION
        self.phase: Phase = "stable"
        self.generation, self.leader = stored.number, stored.leader
        self.protocol_type, self.protocol = stored.protocol_type, stored.protocol
        self.seats = {seat.id: seat for seat in stored.seats}
        self.invited: dict[str, float] = {}
        """The ids that were given out and have not joined yet, each with when it lapses."""
        self._heard_at = dict.fromkeys(self.seats, now)
        self._waiting: set[str] = set()
        """Who has asked for this phase to end. They cannot send heartbeats meanwhile."""
        self._phase_ends_at = self._held_until = 0.0

    def _store(self, generation: Generation | None) -> None:
        if generation or self._stored:
            self._save(generation)
            self._stored = generation

    def _enter(self, phase: Phase, now: float) -> None:
        self._heard_at.update(dict.fromkeys(self._waiting, now))
        self.phase, self._waiting = phase, set()
        longest_ms = max((seat.rebalance_timeout_ms for seat in self.seats.values()), default=0)
        self._phase_ends_at = now + longest_ms / 1000
        self._wake()

    # Who is who

    def _static(self, instance_id: str | None) -> Seat | None:
        if instance_id is None:
            return None
        return next((s for s in self.seats.values() if s.instance_id == instance_id), None)

    def _seat(self, claim: Claim) -> Seat:
        if seat := self.seats.get(claim.member_id):
            return seat
        if self._static(claim.instance_id):
            raise FencedError(f"another consumer is now instance {claim.instance_id!r}")
        raise UnknownMemberError(f"the group has no member {claim.member_id!r}")

    def hear(self, claim: Claim, now: float) -> Seat:
        """Raise unless it is a member of this generation."""
        seat = self._seat(claim)
        if claim.generation != self.generation:
            raise RebalancedError(f"the group is at generation {self.generation}")
        self._heard_at[seat.id] = now
        return seat

    def check_not(self, phase: Phase) -> None:
        if self.phase == phase:
            raise RebalancingError("the group is rebalancing; join again")

    # Joining

    def known_as(self, seat: Seat) -> Seat | None:
        return self.seats.get(seat.id) or self._static(seat.instance_id)

    def join(self, request: Join, now: float) -> Joined | Claim:
        """Return the answer, or else the claim with which to ask `joined` until there is one."""
        seat, old = request.seat, self.known_as(request.seat)
        if seat.id and seat.id not in self.invited:
            self._seat(Claim(seat.id, seat.instance_id))
        self._check_offers(request, old)
        if not seat.id and seat.instance_id is None and request.asks_again:
            self.invited[request.fresh_id] = now + seat.session_timeout_ms / 1000
            return Joined(request.fresh_id)
        seat = replace(seat, id=seat.id or request.fresh_id, share=old.share if old else None)
        if not self.seats:
            self._held_until = now + FIRST_JOIN_SECONDS
        unchanged = old is not None and self._changes_nothing(old, seat)
        if old and old.id != seat.id:
            self._succeed(old, seat)
        self.invited.pop(seat.id, None)
        self.seats[seat.id], self._heard_at[seat.id] = seat, now
        self.protocol_type = request.protocol_type
        if not unchanged and self.phase != "joining":
            self._enter("joining", now)
        claim = Claim(seat.id, seat.instance_id)
        answer = self.joined(claim, now)
        if answer and old and unchanged and answer.leader == seat.id != old.id:
            return Joined(seat.id, self.generation, self.protocol, old.id)  # Else it would assign.
        return answer or claim

    def _check_offers(self, request: Join, old: Seat | None) -> None:
        others = [seat for seat in self.seats.values() if seat is not old]
        if others and request.protocol_type != self.protocol_type:
            raise InconsistentProtocolError(f"the group's members speak {self.protocol_type!r}")
        if not (request.protocol_type and _common([request.seat, *others])):
            raise InconsistentProtocolError("no way of assigning suits all of the group's members")

    def _changes_nothing(self, old: Seat, new: Seat) -> bool:
        if self.phase == "joining":
            return False
        if old.id == new.id:  # A leader joins again when it sees that partitions have changed.
            return old.offers == new.offers and (self.phase == "syncing" or new.id != self.leader)
        before, after = ([(o.name, set(o.topics)) for o in seat.offers] for seat in (old, new))
        return self.phase == "stable" and before == after

    def _succeed(self, old: Seat, new: Seat) -> None:
        """A static member has restarted. If that were not stored, a restart would fence it."""
        stored = self._stored
        if stored and (before := [s for s in stored.seats if s.instance_id == new.instance_id]):
            seats = [replace(s, id=new.id) if s is before[0] else s for s in stored.seats]
            leader = new.id if stored.leader == before[0].id else stored.leader
            self._store(replace(stored, seats=seats, leader=leader))
        if self.leader == old.id:
            self.leader = new.id
        self._drop(old.id)

    def joined(self, claim: Claim, now: float) -> Joined | None:
        seat = self._seat(claim)
        if self.phase == "joining":
            self._waiting.add(seat.id)
            if not self._has_gathered(now):
                return None
            self._begin_generation(now)
        seats = list(self.seats.values()) if seat.id == self.leader else []
        return Joined(seat.id, self.generation, self.protocol, self.leader, seats)

    def _has_gathered(self, now: float) -> bool:
        everyone = len(self._waiting) == len(self.seats)
        return self.phase == "joining" and everyone and now >= self._held_until

    def _begin_generation(self, now: float) -> None:
        seats = list(self.seats.values())
        common = _common(seats)
        votes = Counter(next(o.name for o in seat.offers if o.name in common) for seat in seats)
        self.protocol = votes.most_common(1)[0][0]
        if self.leader not in self._waiting:
            self.leader = next(seat.id for seat in seats if seat.id in self._waiting)
        self.generation += 1
        self._enter("syncing", now)

    def sync(self, request: Sync, now: float) -> Share | None:
        """To be asked again until there is an answer."""
        seat = self.hear(request.claim, now)
        self.check_not("joining")
        if self.phase == "syncing":
            if seat.id != self.leader:
                self._waiting.add(seat.id)
                return None
            seats = [replace(s, share=request.shares.get(s.id)) for s in self.seats.values()]
            self._store(
                Generation(self.generation, self.protocol_type, self.protocol, self.leader, seats)
            )
            self.seats = {each.id: each for each in seats}
            self._enter("stable", now)
        return self.seats[seat.id].share or Share()

    # Leaving

    def quit(self, claim: Claim, now: float) -> None:
        if self.invited.pop(claim.member_id, None) is None:
            by_instance = None if claim.member_id else self._static(claim.instance_id)
            self._remove([(by_instance or self._seat(claim)).id], now)

    def tick(self, now: float) -> None:
        self.invited = {each: until for each, until in self.invited.items() if until > now}
        late = self.phase != "stable" and now > self._phase_ends_at
        overdue = [
            seat.id
            for seat in self.seats.values()
            if seat.id not in self._waiting
            and (
                now - self._heard_at[seat.id] > seat.session_timeout_ms / 1000
                # Only its session ends a static member, unless it is the leader that all wait for.
                or (late and (seat.instance_id is None or self.phase == "syncing"))
            )
        ]
        if late and self.phase == "joining" and self._waiting:
            for member_id in overdue:
                self._drop(member_id)
            self._begin_generation(now)
        elif overdue:
            self._remove(overdue, now)
        elif self._has_gathered(now):
            self._begin_generation(now)

    def _drop(self, member_id: str) -> None:
        del self.seats[member_id], self._heard_at[member_id]
        self._waiting.discard(member_id)
        self._wake()

    def _remove(self, ids: list[str], now: float) -> None:
        if len(ids) == len(self.seats):
            self._store(None)
        for member_id in ids:
            self._drop(member_id)
        if not self.seats or self.phase != "joining":
            self._enter("joining" if self.seats else "stable", now)
        elif self._has_gathered(now):
            self._begin_generation(now)


def _common(seats: list[Seat]) -> set[str]:
    return set.intersection(*({offer.name for offer in seat.offers} for seat in seats))
