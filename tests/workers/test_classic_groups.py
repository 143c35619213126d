"""Kafka's classic groups, simulated: messages are lost and late, and the coordinator crashes."""

import itertools

import pytest

from tailrace import _wire as wire
from tailrace._errors import FencedError, LimitExceededError, TailraceError
from tests.workers.simulation import MemoryLog, World, faultless_log
from workers.api import kafka
from workers.api.topics import Catalog
from workers.groups import limits
from workers.groups.classic import FIRST_JOIN_SECONDS
from workers.groups.coordinator import GroupCoordinator
from workers.groups.entries import Key, Value

PARTITIONS = 6
_ids = itertools.count()


def joining(member_id="", instance=None, metadata=b"", *, asks_again=False, session_ms=6000):
    offers = [kafka.Offer("range", metadata, ["t"])]
    seat = kafka.Seat(member_id, instance, "c", "h", session_ms, 10_000, offers)
    return kafka.Join("g", "consumer", seat, f"m{next(_ids)}", asks_again)


class Broker:
    """Does what `GroupHost` does."""

    def __init__(self, world):
        self.world, self.log = world, MemoryLog(world, Key, Value)
        self.crash()
        world.every(0.1, lambda: self._try(lambda: self.core.tick(world.now)))

    def crash(self):
        self.core, self.parked = GroupCoordinator(self.log, Catalog(), self._wake), []
        for entry in self.log.crash():
            self.core.apply(*entry, self.world.now)

    def _try(self, step):
        try:
            return step()
        except TailraceError as error:
            return error

    def _wake(self, _):
        def ask_again():
            parked, self.parked = self.parked, []
            for each in parked:
                self._ask(*each)

        self.world.later(0, ask_again)

    def _ask(self, step, reply):
        if (answer := self._try(step)) is None:
            self.parked.append((step, reply))
        elif isinstance(answer, kafka.Claim):
            self._ask(lambda: self.core.classic.joined("g", answer, self.world.now), reply)
        else:
            self.log.when_durable(lambda: self.world.post(lambda: reply(answer)))

    def receive(self, request, reply):
        is_join = isinstance(request, kafka.Join)
        step = self.core.join if is_join else self.core.classic.answer
        self._ask(lambda: step(request, self.world.now), reply)


class Consumer:
    """As Kafka's clients behave. A connection neither repeats a request nor reorders two."""

    def __init__(self, world, broker, instance=None):
        self.world, self.broker, self.instance = world, broker, instance
        self.id, self.generation, self.held, self.alive, self.turn = "", -1, None, True, 0
        self.join()

    def call(self, request, then, patience):
        def reply(answer):
            if self.alive and self.turn == turn:
                self.turn += 1
                self._failed(answer) if isinstance(answer, Exception) else then(answer)

        def arrive():
            if self.alive and self.turn == turn:
                self.broker.receive(request, reply)

        turn = self.turn
        if not self.world.chance(0.05):
            self.world.later(self.world.dice.uniform(0, 0.02), arrive)
        self.world.later(patience, lambda: reply(TimeoutError()))

    def _failed(self, error):
        assert not isinstance(error, FencedError), "no other consumer has its instance id"
        if isinstance(error, kafka.UnknownMemberError):
            self.id = ""
        self.join()

    def join(self):
        self.held = None
        self.call(joining(self.id, self.instance, asks_again=True), self._joined, 15)

    @property
    def claim(self):
        return kafka.Claim(self.id, self.instance, self.generation)

    def _joined(self, joined):
        self.id, self.generation = joined.member_id, joined.generation
        if joined.generation < 0:
            return self.join()
        count = len(joined.seats)
        shares = {
            seat.id: kafka.Share(b"", [("t", p) for p in range(n, PARTITIONS, count)])
            for n, seat in enumerate(joined.seats)
        }
        return self.call(kafka.Sync("g", self.claim, shares), self._synced, 15)

    def _synced(self, share):
        self.held = [number for _, number in share.partitions]
        self._beat()

    def _beat(self, _=None):
        self.world.later(1, lambda: self.call(kafka.Beat("g", self.claim), self._beat, 3))

    def may_commit(self):
        try:
            self.broker.core.classic.get("g").hear(self.claim, self.world.now)
        except (TailraceError, AttributeError):
            return False
        return self.alive and self.held


@pytest.mark.parametrize("seed", range(40))
def test_no_partition_has_two_members_that_may_commit_and_the_group_settles(seed):
    def disturb():
        number, what = world.dice.randrange(len(members)), world.dice.random()
        if not world.faulty:
            return
        if what < 0.3:
            broker.crash()
            return
        old = members[number]
        old.alive = False
        if what < 0.6 and not old.instance:
            broker.receive(kafka.Quit("g", old.claim), lambda _: None)
        members[number] = Consumer(world, broker, old.instance)

    def check():
        held = [
            p for member in members if member.alive and member.may_commit() for p in member.held
        ]
        assert len(held) == len(set(held))
        return held

    broker = Broker(world := World(seed))
    members = [Consumer(world, broker, instance) for instance in (None, None, "a", "b")]
    world.every(7, disturb)
    world.every(0.5, check)
    world.run(200)
    world.faulty = False
    world.run(60)
    assert sorted(check()) == list(range(PARTITIONS))
    assert broker.core.classic.get("g").seats.keys() == {member.id for member in members}
    for member in members:
        member.alive = False
    world.run(30)
    broker.crash()
    assert not broker.core.names()


@pytest.fixture
def core():
    return GroupCoordinator(faultless_log(Key, Value), Catalog(), lambda _: None)


def test_members_that_start_together_share_the_first_generation(core):
    claims = [core.join(joining(), now) for now in (0, 0.9)]
    core.tick(0.95)
    assert core.classic.get("g").phase == "joining"
    core.tick(1)
    assert core.classic.get("g").phase == "syncing"
    assert [core.classic.joined("g", claim, 1).generation for claim in claims] == [1, 1]


def test_a_member_that_heartbeats_but_does_not_join_is_left_behind(core):
    first = core.classic.joined("g", core.join(joining(), -FIRST_JOIN_SECONDS), 0)
    claim = kafka.Claim(first.member_id, None, 1)
    core.classic.answer(kafka.Sync("g", claim, {}), 0)
    second = core.join(joining(), 0)
    for now in (4, 8):
        with pytest.raises(kafka.RebalancingError):
            core.classic.answer(kafka.Beat("g", claim), now)
        core.tick(now)
        assert core.classic.joined("g", second, now) is None
    core.tick(10.1)
    assert [seat.id for seat in core.classic.joined("g", second, 10.1).seats] == [second.member_id]


def test_each_limit_has_a_typed_error(core, monkeypatch):
    monkeypatch.setattr(limits, "MAX_GROUP_MEMBERS", 2)
    with pytest.raises(LimitExceededError, match="bytes of members"):
        core.join(joining(metadata=bytes(2**23)), 0)
    with pytest.raises(kafka.SessionTimeoutError):
        core.join(joining(session_ms=-1), 0)
    for _ in "12":
        core.join(joining(asks_again=True), 0)
    with pytest.raises(LimitExceededError, match="members of one group"):
        core.join(joining(asks_again=True), 0)
    core.tick(7)
    assert core.classic.joined("g", core.join(joining(), 7), 8).generation == 1


def test_members_of_the_two_protocols_are_counted_apart(core, monkeypatch):
    def join_natively(member_id):
        core.answer(wire.Heartbeat("native", wire.Member(member_id, 1), ["t"], 1000, 1000), 0)

    monkeypatch.setattr(limits, "MAX_MEMBERS", 1)
    core.join(joining(), 0)
    join_natively("first")
    for attempt in (lambda: core.join(joining(), 0), lambda: join_natively("second")):
        with pytest.raises(LimitExceededError, match="2 members at one coordinator"):
            attempt()
