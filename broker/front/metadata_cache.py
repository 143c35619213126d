"""A front's copy of the catalog: which topics there are, and who owns their partitions."""

import os
import shutil
from collections.abc import Callable

import msgspec

from tailrace._protocol import wire
from tailrace._protocol.errors import BrokerUnavailableError, TailraceError
from tailrace._protocol.values import BrokerInfo, WorkerInfo
from tailrace._version import __version__
from tailrace.broker.front.cluster_membership import ClusterMembership
from tailrace.workers.api.copies import Address
from tailrace.workers.api.leader_epochs import LeaderEpochs
from tailrace.workers.api.link import Usage
from tailrace.workers.api.rights import Rights
from tailrace.workers.api.settings import BrokerSettings
from tailrace.workers.api.tickets import WorkerEndpoint
from tailrace.workers.api.topics import INTERNAL, Catalog, CatalogChange, Topic, owner_of

_THIS_NODE = 0


def _untold_epochs(membership: ClusterMembership | None) -> LeaderEpochs:
    """Return the epochs for a worker that is down, or is still recovering its logs.

    A Kafka client that is given no epoch forgets its own, and would miss a fork. So a single node
    gives the lowest, which is fenced later. In a cluster, that would hide a new leader from it.
    """
    return LeaderEpochs(usual=0 if membership else 1)


class MetadataCache:
    def __init__(self, settings: BrokerSettings, membership: ClusterMembership | None) -> None:
        self.catalog = Catalog(version=-1)
        self.workers = [WorkerInfo(index, None, None, 0) for index in range(settings.workers)]
        self.endpoints: dict[int, WorkerEndpoint] = {}
        self.leader_epochs = [_untold_epochs(membership) for _ in self.workers]
        """What each worker has told."""
        self.url = settings.listen
        """Where the router listens. Only the router knows a port that was chosen at the start."""
        self.settings = settings
        self.membership = membership

    def adopt(self, news: Catalog | CatalogChange) -> None:
        if isinstance(news, Catalog):
            self.catalog = news
        else:
            self.catalog.apply(news)

    def forget_worker(self, worker: int) -> None:
        self.endpoints.pop(worker, None)
        self.leader_epochs[worker] = _untold_epochs(self.membership)

    def locate(self, part: wire.Part, internal: bool) -> int:
        """Return the part's worker, and give the part the id of the topic that has its name now."""
        if isinstance(part, Address):
            return self.owner(part.topic, part.partition)
        if self.membership and part.topic_id > self.catalog.version:
            raise BrokerUnavailableError(f"this node has yet to hear of topic {part.topic!r}")
        if not (internal and part.topic in INTERNAL):
            self.catalog.pin(part, internal=internal)
        return self.owner(part.topic, part.partition)

    def owner(self, topic: str, partition: int) -> int:
        return owner_of(topic, partition, len(self.workers))

    def describe(self, request: wire.GetMetadata, rights: Rights | None) -> wire.Reply:
        if (names := request.topics) is None:
            names = [name for name in self.catalog.of_clients() if not rights or rights.sees(name)]
        try:
            wanted = map(self.catalog.topic, dict.fromkeys(names))
            topics = [self._describe(topic, request.partitions) for topic in wanted]
        except TailraceError as error:
            return wire.Error.of(error)
        nodes: list[tuple[int, str | None]] = [(_THIS_NODE, None)]
        if self.membership:
            nodes = [(node.id, node.url) for node in self.membership.live()]
        return wire.Metadata(self.catalog.version, nodes, topics)

    def owners(self, topic: Topic, some: slice | None = None) -> list[tuple[int, int]]:
        """Return the node and the worker of each partition, or of some."""
        if self.membership:
            owners = self.membership.owners(topic)
            return owners[some] if some else owners
        numbers = range(topic.partitions)[some or slice(None)]
        first, workers = self.owner(topic.name, 0), len(self.workers)
        return [(_THIS_NODE, (first + n) % workers) for n in numbers]

    def epochs_of(self, name: str) -> Callable[[int], int]:
        """Return a function that gives a partition's epoch, or 0 if it has none or that is unknown.

        A node that does not hear from etcd knows none, since it would miss a takeover.
        """
        topic, membership = self.catalog.topics.get(name), self.membership
        if not topic or topic.ephemeral or (membership and not membership.in_touch):
            return lambda _: 0
        first, tables = self.owner(name, 0), self.leader_epochs
        return lambda number: tables[(first + number) % len(tables)].get(topic.id, number)

    def _describe(self, topic: Topic, partitions: tuple[int, int] | None) -> wire.TopicMetadata:
        first, last = partitions or (0, topic.partitions - 1)
        first = min(first, topic.partitions - 1)
        owners = self.owners(topic, slice(first, max(first, last) + 1))
        settings = self.settings.settings_of(topic)
        return wire.TopicMetadata(
            topic.name,
            topic.id,
            owners,
            msgspec.structs.asdict(settings),
            settings.batch_bytes,
            skipped=first,
            remaining=topic.partitions - first - len(owners),
        )

    def info(self, replies: list[Usage | wire.Error]) -> wire.Info:
        """Describe the broker, given the replies that have come from its workers."""
        log_bytes = [reply.log_bytes for reply in replies if isinstance(reply, Usage)]
        try:
            free_bytes = shutil.disk_usage(self.settings.data_directory).free
        except OSError:
            free_bytes = 0
        topics = self.catalog.of_clients()
        return wire.Info(
            BrokerInfo(
                version=__version__,
                pid=os.getppid(),
                router_pid=os.getpid(),
                data_directory=self.settings.data_directory,
                storage_mode=self.settings.storage_mode,
                workers=self.workers,
                topics=len(topics),
                partitions=sum(topic.partitions for topic in topics.values()),
                log_bytes=sum(log_bytes) if len(log_bytes) == len(self.workers) else None,
                disk_free_bytes=free_bytes,
            )
        )
