"""One coordinator's classic groups: finds each request's group, within the limits."""

import functools
from collections.abc import Callable, Iterable

from tailrace import _limits
from tailrace import _wire as wire
from tailrace._client import arguments
from tailrace._errors import InvalidArgumentError
from tailrace._values import GroupMember
from workers.api import kafka
from workers.api.kafka import Claim, Seat
from workers.coordination.state_log import Appender
from workers.groups.classic import ClassicGroup
from workers.groups.entries import Entry, Generation, GenerationKey
from workers.groups.limits import MAX_CLASSIC_BYTES, check_limit, check_room_for_member

_ITEM_BYTES = 64
"""About what each offer, topic and partition takes in memory, beside its bytes."""


class ClassicGroups:
    def __init__(self, log: Appender[Entry], on_change: Callable[[str], None]) -> None:
        self._groups: dict[str, ClassicGroup] = {}
        self._log = log
        self._on_change = on_change

    def __bool__(self) -> bool:
        return bool(self._groups)

    def get(self, name: str) -> ClassicGroup | None:
        """If it has members."""
        group = self._groups.get(name)
        return group if group and group.seats else None

    def names(self) -> set[str]:
        return set(filter(self.get, self._groups))

    def load(self, name: str, stored: Generation | None, now: float) -> ClassicGroup:
        group = self._groups[name] = ClassicGroup(
            lambda generation: self._log.append([(GenerationKey(name), generation)]),
            functools.partial(self._on_change, name),
            stored,
            now,
        )
        return group

    def tick(self, now: float) -> None:
        for name, group in list(self._groups.items()):
            group.tick(now)
            if not (group.seats or group.invited):
                del self._groups[name]

    def _find(self, name: str) -> ClassicGroup:
        if name not in self._groups:
            raise kafka.UnknownMemberError(f"group {name!r} has no members of Kafka's protocol")
        return self._groups[name]

    def join(self, request: kafka.Join, now: float) -> kafka.Joined | Claim:
        seat = request.seat
        if seat.instance_id is not None:
            arguments.label("group.instance.id", seat.instance_id)
        for name, milliseconds, most in (
            ("session.timeout.ms", seat.session_timeout_ms, _limits.MAX_SESSION_TIMEOUT_MS),
            ("max.poll.interval.ms", seat.rebalance_timeout_ms, _limits.MAX_POLL_INTERVAL_MS),
        ):
            try:
                arguments.timeout_ms(name, milliseconds / 1000, most)
            except InvalidArgumentError as cause:
                raise kafka.SessionTimeoutError(str(cause)) from None
        group = self._groups.get(request.group)
        old = group.known_as(seat) if group else None
        if not (old or (group and seat.id in group.invited)):
            check_room_for_member(_size(group), sum(map(_size, self._groups.values())))
        self._check_bytes(_offer_bytes(seat) - (_offer_bytes(old) if old else 0))
        return (group or self.load(request.group, None, now)).join(request, now)

    def _check_bytes(self, added: int) -> None:
        if added > 0:
            seats = [seat for group in self._groups.values() for seat in group.seats.values()]
            used = sum(map(_offer_bytes, seats)) + _share_bytes(seat.share for seat in seats)
            check_limit(used + added, MAX_CLASSIC_BYTES, "bytes of members at one coordinator")

    def joined(self, name: str, claim: Claim, now: float) -> kafka.Joined | None:
        return self._find(name).joined(claim, now)

    def answer(
        self, request: kafka.Sync | kafka.Beat | kafka.Quit, now: float
    ) -> kafka.Share | wire.Done | None:
        group = self._find(request.group)
        if isinstance(request, kafka.Sync):
            before = _share_bytes(s.share for s in group.seats.values()) if request.shares else 0
            self._check_bytes(_share_bytes(request.shares.values()) - before)
            return group.sync(request, now)
        if isinstance(request, kafka.Quit):
            group.quit(request.claim, now)
        else:
            group.hear(request.claim, now)
            group.check_not("joining")
        return wire.Done()

    def check_commit(self, name: str, claim: Claim, now: float, *, transactional: bool) -> None:
        """While the others join, a member still has its partitions, and commits before it joins."""
        group = self._find(name)
        group.hear(claim, now)
        if not transactional:
            group.check_not("syncing")


def members_of(group: ClassicGroup) -> list[GroupMember]:
    return [
        GroupMember(
            seat.id,
            sorted(seat.offer(group.protocol).topics),
            sorted(seat.share.partitions) if seat.share else [],
        )
        for _, seat in sorted(group.seats.items())
    ]


def _size(group: ClassicGroup | None) -> int:
    return len(group.seats) + len(group.invited) if group else 0


def _offer_bytes(seat: Seat) -> int:
    return sum(len(each.metadata) + _ITEM_BYTES * (1 + len(each.topics)) for each in seat.offers)


def _share_bytes(shares: Iterable[kafka.Share | None]) -> int:
    return sum(len(each.data) + _ITEM_BYTES * len(each.partitions) for each in shares if each)
