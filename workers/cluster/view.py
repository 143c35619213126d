"""One worker's copy of the cluster's map. While etcd is away, it stays as it was."""

import asyncio
import logging
from collections.abc import Callable

import msgspec

from workers.api.roster import Node, Roster
from workers.api.topics import Catalog, Topic
from workers.cluster.documents import Charter, Keys, Log, LogRecord, log_of
from workers.cluster.etcd import News
from workers.cluster.ports import Stored

_log = logging.getLogger(__name__)


class View:
    def __init__(self, keys: Keys, cluster_id: str) -> None:
        self.revision = 0
        self.charter: Charter | None = None
        self.catalog = Catalog()
        self.roster = Roster()
        self.gone: set[str] = set()
        self.leases: dict[int, int] = {}
        """For each live node, by id, the revision at which it became so."""
        self.has_bucket = False
        self.on_change: Callable[[], None] = lambda: None
        self.on_epoch: Callable[[Log, int], None] = lambda log, epoch: None
        self._keys = keys
        self._cluster_id = cluster_id
        self._topics: dict[str, Topic] = {}
        self._nodes: dict[str, Node] = {}
        self._moved = asyncio.Event()
        self._foreign = False

    async def reach(self, revision: int) -> None:
        while self.revision < revision:
            await self._moved.wait()

    def is_ours(self, charter: Stored | None) -> bool:
        """If it is not, etcd has lost this cluster's keys, and what it lacks means nothing."""
        found = msgspec.json.decode(charter.value, type=Charter).id if charter else None
        return found == self._cluster_id

    def take(self, news: News) -> None:
        keys = self._keys
        if news.whole:
            self._foreign = not self.is_ours(dict(news.changes).get(keys.charter))
            if self._foreign:  # To believe it would be to delete every topic.
                _log.error("etcd has lost this cluster's keys; going on as if it were down")
            else:
                self._topics, self._nodes, self.leases = {}, {}, {}
        self._foreign |= (keys.charter, None) in news.changes
        if self._foreign:
            return
        changed = False
        for key, stored in news.changes:
            if not key.startswith(keys.logs):
                self._apply(key, stored)
                changed = True
            elif stored:
                epoch = msgspec.json.decode(stored.value, type=LogRecord).epoch
                self.on_epoch(log_of(key, keys.logs), epoch)
        self.revision = news.revision
        if changed:
            topics = {topic.name: topic for topic in self._topics.values()}
            self.catalog = msgspec.structs.replace(self.catalog, topics=topics)
            nodes = sorted(self._nodes.values(), key=lambda node: node.id)
            self.roster = Roster(nodes, [node.id for node in nodes if node.id in self.leases])
            self.on_change()
        self._moved.set()
        self._moved.clear()

    def _apply(self, key: str, stored: Stored | None) -> None:
        keys, decode = self._keys, msgspec.json.decode
        folder, name = key[: key.rindex("/") + 1], key[key.rindex("/") + 1 :]
        if folder == keys.live and stored:
            self.leases[int(name)] = stored.revision
        elif folder == keys.live:
            self.leases.pop(int(name), None)
        elif stored is None:
            self._topics.pop(key, None)
            self._nodes.pop(key, None)
        elif folder == keys.topics:
            self._topics[key] = decode(stored.value, type=Topic)
        elif folder == keys.nodes:
            self._nodes[key] = decode(stored.value, type=Node)
        elif folder == keys.gone:
            self.gone.add(name)
        elif key == keys.bucket:
            self.has_bucket = True
        elif key == keys.catalog:
            self.catalog = decode(stored.value, type=Catalog)
        elif key == keys.charter:
            self.charter = decode(stored.value, type=Charter)
