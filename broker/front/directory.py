"""What a front can say from its copy of the catalog: which topics there are, and where."""

import os
import shutil

import msgspec

from broker.front.rights import Rights
from broker.front.standing import Standing
from tailrace import __version__
from tailrace import _wire as wire
from tailrace._errors import BrokerUnavailableError, TailraceError
from tailrace._values import BrokerInfo, WorkerInfo
from workers.api.copies import Address
from workers.api.settings import BrokerSettings
from workers.api.topics import INTERNAL, Catalog, Topic, owner_of

_THIS_NODE = 0


class Directory:
    def __init__(self, settings: BrokerSettings, standing: Standing | None) -> None:
        self.catalog = Catalog(version=-1)
        self.workers = [WorkerInfo(index, None, None, 0) for index in range(settings.workers)]
        self._settings = settings
        self.standing = standing

    def locate(self, part: wire.Part, *, internal: bool = False) -> int:
        """Return the part's worker, and pin the part to the topic that has its name now."""
        if isinstance(part, Address):
            return self.owner(part.topic, part.partition)
        if self.standing and part.topic_id > self.catalog.version:
            raise BrokerUnavailableError(f"this node has yet to hear of topic {part.topic!r}")
        if not (internal and part.topic in INTERNAL):
            self.catalog.pin(part)
        return self.owner(part.topic, part.partition)

    def owner(self, topic: str, partition: int) -> int:
        return owner_of(topic, partition, len(self.workers))

    def metadata(
        self, names: list[str] | None, rights: Rights | None
    ) -> wire.Metadata | wire.Error:
        if names is None:
            names = [name for name in self.catalog.topics if not rights or rights.sees(name)]
        try:
            wanted = dict.fromkeys(names)
            topics = [self._describe(self.catalog.topic(name)) for name in wanted]
        except TailraceError as error:
            return wire.Error.of(error)
        nodes: list[tuple[int, str | None]] = [(_THIS_NODE, None)]
        if self.standing:
            nodes = [(node.id, node.url) for node in self.standing.live()]
        return wire.Metadata(self.catalog.version, nodes, topics)

    def owners(self, topic: Topic) -> list[tuple[int, int]]:
        """The node and the worker of each partition."""
        if self.standing:
            return self.standing.owners(topic)
        first, workers = self.owner(topic.name, 0), len(self.workers)
        return [(_THIS_NODE, (first + n) % workers) for n in range(topic.partitions)]

    def _describe(self, topic: Topic) -> wire.TopicMetadata:
        owners, settings = self.owners(topic), self._settings.settings_of(topic)
        return wire.TopicMetadata(
            topic.name, topic.id, owners, msgspec.structs.asdict(settings), settings.batch_bytes
        )

    def info(self, log_bytes: list[int]) -> wire.Info:
        """`log_bytes` has an item for each worker that answered."""
        try:
            free_bytes = shutil.disk_usage(self._settings.data_directory).free
        except OSError:
            free_bytes = 0
        return wire.Info(
            BrokerInfo(
                version=__version__,
                pid=os.getppid(),
                router_pid=os.getpid(),
                data_directory=self._settings.data_directory,
                storage_mode=self._settings.storage_mode,
                workers=self.workers,
                topics=len(self.catalog.topics),
                partitions=sum(topic.partitions for topic in self.catalog.topics.values()),
                log_bytes=sum(log_bytes) if len(log_bytes) == len(self.workers) else None,
                disk_free_bytes=free_bytes,
            )
        )
