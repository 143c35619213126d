"""The group coordinator, with the client's real heartbeats, over a simulated network."""

import contextlib
import copy
import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace import _wire as wire
from tailrace._client.membership import GroupOptions, Membership
from tailrace._errors import LimitExceededError, OutcomeUnknownError, TailraceError
from tests.workers.simulation import MemoryLog, World
from workers.api.topics import Catalog, Topic
from workers.groups import coordinator
from workers.groups.assignor import assign
from workers.groups.entries import Key, Value


def catalog(**partitions):
    topics = {name: Topic(name, ord(name), count, {}) for name, count in partitions.items()}
    return Catalog(sum(partitions.values()), topics)


class Broker:
    def __init__(self, world):
        self.world, self.log, self.catalog = world, MemoryLog(world, Key, Value), catalog(a=5, b=2)
        self.acked = Counter()
        """The highest commit of each partition that was answered."""
        self.restart()
        world.every(0.1, self.tick)

    def restart(self):
        self.core = coordinator.GroupCoordinator(self.log, self.catalog, lambda _: None)
        for entry in self.log.crash():
            self.core.apply(*entry, None, self.world.now)

    def tick(self):
        if self.world.chance(0.01):
            self.restart()
        if self.world.chance(0.005):
            self.catalog = catalog(a=self.catalog.topics["a"].partitions + 1, b=2)
            self.core.set_catalog(self.catalog)
        with contextlib.suppress(TailraceError):
            self.core.tick(self.world.now)

    def members(self):
        return self.core.groups["g"].members if self.core.groups else {}

    def take(self, request, answer):
        try:
            reply = self.core.answer(copy.deepcopy(request), self.world.now)
        except TailraceError as error:
            reply = error
        held = [slot for m in self.members().values() for slot in (*m.assigned, *m.revoked)]
        assert len(held) == len(set(held)), "a partition has two holders"
        committed = self.core.offsets.committed.get("g", {})
        assert all(committed[s][0].offset >= n for s, n in self.acked.items()), (
            "a commit was undone"
        )

        def send():
            if isinstance(request, wire.Commit) and isinstance(reply, wire.Done):
                self.acked |= Counter({part.slot: part.offset for part in request.parts})
            self.world.post(lambda: answer(reply))

        self.log.when_durable(send)


class Client:
    """Stands in for the session under a real `Membership`, and for the consumer above it."""

    url, news = "", 0

    def __init__(self, world, broker, topics):
        self.world, self.broker = world, broker
        options = GroupOptions("g", None, 3000, 5000, None, None)
        self.membership = Membership(self, options, topics, lambda: None)
        self.positions, self.sequences = {}, itertools.count(1)
        self.alive, self.asleep_until = True, 0
        world.every(0.1, self.step)

    def clock(self):
        return self.world.now

    def reach(self, _):
        return True

    def send(self, _url, request, _payloads, on_reply):
        waiting = [on_reply]

        def answer(reply):
            if waiting:
                waiting.pop()(reply, [])

        self.world.post(lambda: self.broker.take(request, answer))
        self.world.later(0.6, lambda: answer(OutcomeUnknownError("lost")))

    def reading(self):
        leased = self.alive and self.world.now < self.membership.leased_until
        return self.positions.keys() & self.membership.assigned if leased else set()

    def step(self):
        membership = self.membership
        if self.world.chance(0.005):
            self.asleep_until = self.world.now + self.world.dice.uniform(0, 8)
        if not self.alive or self.world.now < self.asleep_until:
            return
        membership.polled_at = self.world.now
        for slot in self.positions.keys() - membership.assigned:
            del self.positions[slot]
            membership.held.remove(slot)
            membership.report_now()
        if membership.member is None:
            membership.join()
        membership.advance(self.world.now)
        if new := sorted(membership.assigned - self.positions.keys()):
            request = wire.GetCommits("g", [wire.Part(*slot) for slot in new])
            self.send("", request, (), lambda r, _, m=membership.member: self.take_up(new, m, r))
        if reading := sorted(self.reading()):
            for slot in reading:
                self.positions[slot] += 1
            parts = [wire.FetchPart(*slot, offset=self.positions[slot]) for slot in reading]
            commit = wire.Commit("g", parts, membership.member, next(self.sequences))
            self.send("", commit, (), lambda *_: None)

    def take_up(self, slots, member, reply):
        if isinstance(reply, wire.Commits) and member is self.membership.member:
            found = {part.slot: part.offset for part in reply.parts}
            self.positions = {slot: found.get(slot, 0) for slot in slots} | self.positions
            self.membership.held.update(slots)


@pytest.mark.parametrize("seed", range(20))
def test_a_partition_has_one_reader_commits_only_advance_and_the_group_settles(seed):
    world = World(seed)
    broker = Broker(world)
    clients = [Client(world, broker, ["a", "b"])]

    def churn():
        if world.chance(0.05):
            clients.append(Client(world, broker, world.dice.choice([["a"], ["b"], ["a", "b"]])))
        if world.chance(0.04) and len(clients) > 1:
            (gone := clients.pop(world.dice.randrange(1, len(clients)))).alive = False
            if world.chance(0.5):
                gone.membership.leave()
        read = [slot for client in clients for slot in client.reading()]
        assert len(read) == len(set(read)), "a partition has two readers"

    world.every(0.1, churn)
    world.run(40)
    world.faulty = False
    world.run(20)
    assert broker.members().keys() == {client.membership.member.id for client in clients}
    total = sum(topic.partitions for topic in broker.catalog.topics.values())
    assert sum(len(client.reading()) for client in clients) == len(broker.acked) == total
    assert all(client.membership.settled for client in clients)


def slots_of(counts):
    return {name: [(name, n, 1) for n in range(count)] for name, count in counts.items()}


def owners_of(target):
    return {slot: member for member, slots in target.items() for slot in slots}


TOPICS = st.dictionaries(st.sampled_from("abcd"), st.integers(1, 20), min_size=1)


@given(TOPICS, st.lists(st.integers(0, 7), min_size=1, max_size=12))
def test_a_join_moves_only_to_the_newcomer_and_a_leave_only_what_was_left(counts, toggles):
    members, owners = set(), {}
    for name in map(str, toggles):
        members ^= {name}
        target = assign(dict.fromkeys(members, counts), slots_of(counts) if members else {}, owners)
        before, owners = owners, owners_of(target)
        moved = [(before[s], owners[s]) for s in before.keys() & owners if before[s] != owners[s]]
        assert all(name in move for move in moved)
        loads = [len(slots) for slots in target.values()] or [sum(counts.values())]
        assert (sum(loads), max(loads) - min(loads) <= 1) == (sum(counts.values()), True)


@given(TOPICS, st.lists(st.sets(st.sampled_from("abcd")), min_size=1, max_size=6))
def test_members_with_different_topics_share_as_evenly_as_one_move_can_make_it(
    counts, subscriptions
):
    members = {str(n): topics for n, topics in enumerate(subscriptions)}
    partitions = slots_of({t: n for t, n in counts.items() if any(t in s for s in subscriptions)})
    target = assign(members, partitions, {})
    assert (
        sum(map(len, target.values()))
        == len(owners_of(target))
        == sum(map(len, partitions.values()))
    )
    for (topic, _, _), owner in owners_of(target).items():
        assert topic in members[owner]
        assert all(len(target[owner]) - len(target[m]) < 2 for m in members if topic in members[m])
    assert assign(members, partitions, owners_of(target)) == target


def quiet_coordinator(**partitions):
    (world := World(0)).faulty = False
    return coordinator.GroupCoordinator(
        MemoryLog(world, Key, Value), catalog(**partitions), lambda _: None
    )


def join(core, group, member, topics=("a",)):
    return core.answer(
        wire.Heartbeat(group, wire.Member(str(member), 1), list(topics), 1000, 1000), 0
    )


def test_a_member_that_keeps_a_revoked_partition_is_evicted_though_it_heartbeats():
    core = quiet_coordinator(a=2)
    for member in "xy":
        join(core, "g", member)
    for now in (0.9, 1.8, 2.1):
        for member in "xy":
            core.answer(wire.Heartbeat("g", wire.Member(member, 1), ["a"], 1000, 1000), now)
        core.tick(now)
        assert ("x" in core.groups["g"].members) == (now < 2)
    assert len(core.groups["g"].members["y"].assigned) == 2


def test_a_late_join_does_not_take_a_static_member_back():
    core = quiet_coordinator(a=1)
    old, new = (wire.Heartbeat("g", wire.Member("m", n), ["a"], 1000, 1000) for n in (1, 2))
    core.answer(old, 0)
    core.answer(new, 0)
    with pytest.raises(TailraceError, match="another consumer"):
        core.answer(old, 0)


def test_each_limit_has_a_typed_error(monkeypatch):
    for name, limit in {"GROUP_MEMBERS": 2, "MEMBERS": 3, "GROUPS": 3, "OFFSETS": 2}.items():
        monkeypatch.setattr(coordinator, f"MAX_{name}", limit)
    core = quiet_coordinator(a=3, b=16_384)

    def commit(group, count):
        core.answer(wire.Commit(group, [wire.FetchPart("a", n, offset=1) for n in range(count)]), 0)

    for group, member in (("g", 1), ("g", 2), ("h", 1)):
        join(core, group, member)
    commit("i", 2)
    for attempt, says in (
        (lambda: join(core, "g", 3), "members of one group"),
        (lambda: join(core, "h", 2), "members at one coordinator"),
        (lambda: commit("j", 1), "groups at one coordinator"),
        (lambda: commit("i", 3), "offsets at one coordinator"),
        (lambda: join(core, "g", 9, "ab"), "partitions in the topics"),
    ):
        with pytest.raises(LimitExceededError, match=says):
            attempt()
    commit("i", 2)
