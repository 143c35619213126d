"""What a front knows of its node's place in a cluster, and what it says when it is probed."""

import random
import shutil
from collections.abc import Collection

from tailrace._errors import BrokerUnavailableError, NotOwnerError
from workers.api.board import STALLED_SECONDS, Board, slot_of
from workers.api.copies import Vitals
from workers.api.roster import Node, Roster
from workers.api.settings import BrokerSettings
from workers.api.topics import Topic, owner_of


class Standing:
    def __init__(self, settings: BrokerSettings, board: Board) -> None:
        self._settings = settings
        self._board = board
        self._roster = Roster()
        self._owners: dict[str, list[tuple[int, int]]] = {}
        self._news = 0
        self.note_news()

    def adopt(self, roster: Roster) -> None:
        if (roster.nodes, roster.live) != (self._roster.nodes, self._roster.live):
            self._owners.clear()
        self._roster = roster

    def note_news(self) -> None:
        self._news = random.getrandbits(62)

    def forget_topics(self) -> None:
        self._owners.clear()

    def check_in_touch(self) -> None:
        """What it could tell a client may be out of date, and another node would know better."""
        if self._roster.adrift:
            raise NotOwnerError(f"node {self._settings.node_id} is cut off from its cluster")

    def live(self) -> list[Node]:
        return [node for node in self._roster.nodes if node.id in self._roster.live]

    def owners(self, topic: Topic) -> list[tuple[int, int]]:
        if topic.name not in self._owners:
            places = [self._place(topic.name, number) for number in range(topic.partitions)]
            self._owners[topic.name] = places
        return self._owners[topic.name]

    def _place(self, topic: str, partition: int) -> tuple[int, int]:
        node = self._roster.sequencer(topic, partition)
        if node is None:
            raise BrokerUnavailableError("no node of the cluster is live yet")
        return node.id, owner_of(topic, partition, node.workers)

    def is_stalled(self) -> bool:
        slots = map(slot_of, range(self._settings.workers))
        return max(map(self._board.silent_seconds, slots)) > STALLED_SECONDS

    def vitals(self, attached: Collection[int], load: int, catalog_version: int) -> Vitals:
        settings, roster = self._settings, self._roster
        if len(attached) < settings.workers or self.is_stalled():
            raise BrokerUnavailableError("one of its workers is down or stalled")
        own = next((node for node in roster.nodes if node.id == settings.node_id), Node(0, ""))
        try:
            room_bytes = shutil.disk_usage(settings.data_directory).free - settings.min_free_bytes
        except OSError as cause:
            raise BrokerUnavailableError(str(cause)) from None
        return Vitals(
            own.directory,
            room_bytes,
            load,
            self._news,
            catalog_version,
            roster.in_touch,
            roster.reaches,
        )
