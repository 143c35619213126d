"""A cluster's nodes, and which of them is a log's sequencer.

That follows from the roster alone, so every node comes to the same answer without asking. It only
suggests who takes a log over: while two nodes disagree, the log's epoch decides.
"""

import hashlib

from msgspec import Struct

from tailrace._wire import Body


class Node(Struct, frozen=True):
    id: int
    directory: str
    """The id of its data directory. Copies are listed under this, so a wiped node has none."""
    rack: str = ""
    url: str = ""
    workers: int = 0
    draining: bool = False
    starts: int = 0
    """Its directory has the same count, unless that is an old copy."""
    kafka: str = ""
    """Where Kafka's clients call it, if they can."""


def _rank(*parts: object) -> bytes:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()


class Roster(Body, tag="roster"):
    """Worker 0 passes each version to its front."""

    nodes: list[Node] = []  # noqa: RUF012 (msgspec copies it)
    live: list[int] = []  # noqa: RUF012
    """Those that hold a lease."""
    in_touch: bool = False
    """Whether this node hears from etcd."""
    adrift: bool = False
    """The others have gone on without this node, or may have."""
    reaches: list[int] = []  # noqa: RUF012
    """The nodes that answer this one."""

    def sequencer(self, topic: str, partition: int) -> Node | None:
        """Each run of partitions is dealt out to the nodes. A dead one's are shared by the rest."""
        serving = [node for node in self.nodes if not node.draining]
        live = [node for node in serving if node.id in self.live]
        if not live:
            return next((node for node in self.nodes if node.id in self.live), None)
        deal, seat = divmod(partition, len(serving))
        dealt = sorted(serving, key=lambda node: _rank(topic, deal, node.id))[seat]
        if dealt.id in self.live:
            return dealt
        return min(live, key=lambda node: _rank(node.id, topic, partition))
