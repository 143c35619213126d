"""What one worker knows of the nodes' health, and the copysets that it picks from them."""

import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from tailrace._errors import DiskFullError, NotEnoughReplicasError
from workers.api.copies import Vitals
from workers.api.roster import Node

_SHORTEST_SHUN_SECONDS, _LONGEST_SHUN_SECONDS = 1.0, 30.0


@dataclass
class _Health:
    node: Node
    vitals: Vitals | None = None
    """The last that it gave."""
    late: bool = False
    silent_since: float | None = None
    shunned_until: float = -_LONGEST_SHUN_SECONDS
    shun_seconds: float = 0.0


class Fleet:
    """It knows each node by the id of its data directory."""

    def __init__(
        self, own: str, clock: Callable[[], float], dice: random.Random, grace_seconds: float
    ) -> None:
        self.own = own
        self.gone: Collection[str] = ()
        """Those that will never answer again. One that is merely unknown may be new."""
        self._clock = clock
        self._dice = dice
        self._grace_seconds = grace_seconds
        self._known: dict[str, _Health] = {}

    def set_nodes(self, nodes: Iterable[Node], gone: Collection[str]) -> None:
        before, self._known, self.gone = self._known, {}, gone
        for node in nodes:
            health = before.get(node.directory) or _Health(node, silent_since=self._clock())
            self._known[node.directory], health.node = health, node

    def node(self, directory: str) -> Node | None:
        return health.node if (health := self._known.get(directory)) else None

    def name(self, directory: str) -> str:
        node = self.node(directory)
        return f"node {node.id}" if node else f"the node with directory {directory}"

    # Hearing

    def note(self, directory: str, vitals: Vitals | None) -> None:
        """With None, it has stopped answering."""
        if health := self._known.get(directory):
            if vitals and vitals.directory == directory:
                health.vitals, health.silent_since, health.late = vitals, None, False
            elif health.silent_since is None:
                health.silent_since = self._clock()

    def note_late(self, directory: str) -> None:
        if health := self._known.get(directory):
            health.late = True

    def shun(self, directory: str) -> None:
        """Pick it only as a last resort for a while, and for longer if it keeps failing."""
        now, health = self._clock(), self._known.get(directory)
        if health and now >= health.shunned_until:
            again = now - health.shunned_until < _LONGEST_SHUN_SECONDS
            doubled = min(2 * health.shun_seconds, _LONGEST_SHUN_SECONDS)
            health.shun_seconds = doubled if again else _SHORTEST_SHUN_SECONDS
            health.shunned_until = now + health.shun_seconds

    # Judging

    def vitals(self, directory: str) -> Vitals | None:
        """None unless it answers."""
        health = self._known.get(directory)
        return health.vitals if health and health.silent_since is None else None

    def answering(self) -> list[Node]:
        return [each.node for each in self._known.values() if each.silent_since is None]

    def is_late(self, directory: str) -> bool:
        """Whether it is silent, or has owed the answer to a probe for a whole period."""
        return not self.vitals(directory) or self._known[directory].late

    def is_shunned(self, directory: str) -> bool:
        health = self._known.get(directory)
        return health is not None and self._clock() < health.shunned_until

    def keeps(self, directory: str) -> bool:
        """Whether a copy there counts: its node is to stay, and has not been down for too long."""
        health = self._known.get(directory)
        if health is None:
            return directory not in self.gone
        since = health.silent_since
        overdue = since is not None and self._clock() - since >= self._grace_seconds
        return not (overdue or health.node.draining)

    def is_fit(self, directory: str) -> bool:
        """For new copies."""
        vitals, node = self.vitals(directory), self.node(directory)
        roomy = vitals and vitals.room_bytes > 0
        return bool(roomy and node and not node.draining and not self.is_shunned(directory))

    def fit(self) -> list[str]:
        return list(filter(self.is_fit, self._known))

    def standing(self) -> object:
        """Changes whenever a log may need another look."""
        return len(self.gone), [
            (each, self.keeps(each), self.is_fit(each), (v := self.vitals(each)) and v.news)
            for each in self._known
        ]

    def check_room(self, least: int) -> None:
        """Raise if full disks leave fewer nodes than that."""
        full = [h.node.id for h in self._known.values() if h.vitals and h.vitals.room_bytes <= 0]
        if full and len(self._known) - len(full) < least:
            raise DiskFullError(f"the disks of nodes {full} are below min_free_bytes")

    # Picking

    def pick(self, count: int, beside: Collection[str] = ()) -> list[str]:
        """Up to that many fit ones: in the least used racks, at random, by room and load."""
        left = {each: self._known[each] for each in self.fit() if each not in beside}
        racks = Counter(node.rack for node in map(self.node, beside) if node)
        picked: list[str] = []
        while left and len(picked) < count:
            fewest = min(racks[each.node.rack] for each in left.values())
            weights = {
                directory: each.vitals.room_bytes / (1 + each.vitals.load)
                for directory, each in left.items()
                if each.vitals and racks[each.node.rack] == fewest
            }
            picked += self._dice.choices(list(weights), list(weights.values()))
            racks[left.pop(picked[-1]).node.rack] += 1
        return picked

    def copyset(self, replicas: int, min_replicas: int) -> list[str]:
        """Any that answer make up `min_replicas`, if too few are fit."""
        picked = self.pick(replicas)
        if len(picked) < min_replicas:
            others = [node.directory for node in self.answering() if node.directory not in picked]
            others.sort(key=lambda directory: self._known[directory].shunned_until)
            picked += others[: min_replicas - len(picked)]
        if len(picked) < min_replicas:
            raise NotEnoughReplicasError(
                f"only {len(picked)} of the cluster's {len(self._known)} nodes can be reached, and "
                f"min_replicas is {min_replicas}"
            )
        return picked
