"""Shares partitions out evenly among a group's members, and moves as few as it can."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Mapping

from tailrace._wire import Slot


class _Shares:
    def __init__(self, subscriptions: Mapping[str, Collection[str]]) -> None:
        self.load = dict.fromkeys(sorted(subscriptions), 0)
        self.slots: defaultdict[tuple[str, str], list[Slot]] = defaultdict(list)
        """By member and topic."""
        self.readers: defaultdict[str, list[str]] = defaultdict(list)
        for member in self.load:
            for topic in sorted(subscriptions[member]):
                self.readers[topic].append(member)

    def give(self, member: str, slot: Slot) -> None:
        self.slots[member, slot[0]].append(slot)
        self.load[member] += 1

    def deal(self, topic: str, slots: list[Slot]) -> None:
        lightest = sorted((self.load[member], member) for member in self.readers[topic])
        for slot in slots:
            load, member = lightest[0]
            self.give(member, slot)
            heapq.heapreplace(lightest, (load + 1, member))

    def move_one(self, topic: str, *, only_from_heaviest: bool) -> bool:
        readers, load = self.readers[topic], self.load.__getitem__
        giver = max((each for each in readers if self.slots[each, topic]), key=load)
        taker = min(readers, key=load)
        if load(giver) - load(taker) < 2:
            return False
        if only_from_heaviest and load(giver) < max(map(load, readers)):
            return False
        self.load[giver] -= 1
        self.give(taker, self.slots[giver, topic].pop())
        return True


def assign(
    subscriptions: Mapping[str, Collection[str]],
    partitions: Mapping[str, list[Slot]],
    owners: Mapping[Slot, str],
) -> dict[str, set[Slot]]:
    """Return each member's share. `partitions` has the topics that someone subscribes to.

    No member has a partition that a reader of its topic with two fewer could take.
    """
    shares = _Shares(subscriptions)
    free: defaultdict[str, list[Slot]] = defaultdict(list)
    for topic, slots in partitions.items():
        readers = set(shares.readers[topic])
        for slot in slots:
            if owners.get(slot) in readers:
                shares.give(owners[slot], slot)
            else:
                free[topic].append(slot)
    for topic in sorted(free, key=lambda each: (len(shares.readers[each]), each)):
        shares.deal(topic, free[topic])
    # The heaviest give first, or a member might give up one partition and then be handed another.
    for strict in (True, False):
        topics = sorted(partitions)
        # A partition of each topic in turn, so that a newcomer gets a part of each.
        while moving := [t for t in topics if shares.move_one(t, only_from_heaviest=strict)]:
            while moving := [t for t in moving if shares.move_one(t, only_from_heaviest=strict)]:
                pass
    target: dict[str, set[Slot]] = {member: set() for member in subscriptions}
    for (member, _), slots in shares.slots.items():
        target[member].update(slots)
    return target
