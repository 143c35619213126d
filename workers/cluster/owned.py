"""The logs whose sequencer this worker is, kept in step with the roster."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import msgspec

from tailrace import _wire as wire
from tailrace._errors import (
    BrokerUnavailableError,
    NotOwnerError,
    StorageError,
    TailraceError,
    UnknownTopicError,
)
from tailrace._limits import MIB
from workers.api.settings import BrokerSettings
from workers.api.topics import Catalog, Topic, TopicSettings
from workers.cluster.copies import Copies
from workers.cluster.documents import Log
from workers.cluster.ephemeral import SequencedRing
from workers.cluster.listing import DeposedError, Listing
from workers.cluster.partition import ReplicatedPartition
from workers.cluster.ports import Ports
from workers.cluster.repair import Repair
from workers.cluster.sequencer import Sequencer
from workers.cluster.view import View
from workers.partitions.base import Partition
from workers.partitions.owned import OwnedPartitions
from workers.wal.reader import Run
from workers.wal.replay import replay

_MAX_UNRELEASED_BYTES = 64 * MIB
_RETAKE_SECONDS, _FAILED_SECONDS = 0.2, 5.0
_log = logging.getLogger(__name__)


class Post:
    """One log, from when this worker starts to take it over until it lets go."""

    def __init__(self, part: wire.Part) -> None:
        self.part = part
        self.task: asyncio.Task[None]
        self.listing: Listing | None = None
        self.sequencer: Sequencer | None = None
        self.repair: Repair | None = None
        """Set once it serves."""
        self.failure: TailraceError | None = None

    def why_not_serving(self) -> TailraceError:
        trouble = self.failure or (self.sequencer.trouble if self.sequencer else None)
        return trouble or BrokerUnavailableError(
            f"partition {self.part.partition} of topic {self.part.topic!r} is being taken over"
        )


class ClusterPartitions(OwnedPartitions):
    """`connect` has to follow, since the ports need this one's store."""

    def __init__(self, settings: BrokerSettings, index: int, view: View) -> None:
        super().__init__(settings, index, Catalog())
        self.posts: dict[Log, Post] = {}
        self.on_listing: Callable[[Post], None] = lambda _: None
        self._view = view
        self._busy: set[ReplicatedPartition] = set()
        self._unreleased_bytes = 0
        self.following = False
        """Whether it takes logs over: not before the worker runs, nor once it stops."""

    def connect(
        self,
        ports: Ports,
        copies: Copies,
        flush: Callable[[], None],
        pace: Callable[[int], Awaitable[None]],
    ) -> None:
        self._ports, self._copies, self._flush, self._pace = ports, copies, flush, pace

    def recover(self) -> None:
        replay(self.store.folders.directory, self.catalog, self._index)

    def settings_of(self, topic: Topic) -> TopicSettings:
        settings = super().settings_of(topic)
        if "min_replicas" in topic.settings:
            return settings
        # It is internal, or from before the cluster, and must work with any number of nodes.
        nodes = max(1, sum(not node.draining for node in self._view.roster.nodes))
        own = "replicas" in topic.settings
        replicas = settings.replicas if own else min(settings.replicas, nodes)
        min_replicas = min(settings.min_replicas, replicas)
        return msgspec.structs.replace(settings, replicas=replicas, min_replicas=min_replicas)

    def is_here(self, topic: str, number: int) -> bool:
        node = self._view.roster.sequencer(topic, number)
        return self.following and node is not None and node.directory == self._ports.fleet.own

    def get(self, part: wire.Part) -> Partition:
        if partition := self._open.get((part.topic_id, part.partition)):
            return partition
        if post := self.posts.get(Log(part.topic_id, part.partition)):
            raise post.why_not_serving().with_traceback(None)
        topic = self._topic(part.topic)
        if (topic is None or topic.id != part.topic_id) and part.topic_id <= self.catalog.version:
            raise UnknownTopicError(f"topic {part.topic!r} was deleted")
        raise NotOwnerError(f"node {self._settings.node_id} is not the partition's sequencer")

    # Taking and leaving

    def follow(self) -> None:
        """After each change of the view."""
        self.apply(self._view.catalog)
        if not self.following or not self._view.roster.live:  # With none, nobody would do better.
            return
        wanted = {
            Log(topic.id, number): wire.Part(topic.name, number, topic.id)
            for topic in self._view.catalog.with_internal().values()
            for number in range(topic.partitions)
            if self.owns(topic.name, number) and self.is_here(topic.name, number)
        }
        for log in self.posts.keys() - wanted.keys():
            self._leave(self.posts.pop(log))
        for log, part in wanted.items():
            if log not in self.posts:
                post = self.posts[log] = Post(part)
                post.task = asyncio.create_task(self._hold(post))
                post.task.add_done_callback(lambda task: task.cancelled() or task.result())
        for partition in self._open.values():
            partition.configure(partition.topic, self.settings_of(partition.topic))

    def on_epoch(self, log: Log, epoch: int) -> None:
        post = self.posts.get(log)
        if post and post.listing and post.listing.taken and epoch > post.listing.record.epoch:
            post.listing.depose()

    def _leave(self, post: Post) -> None:
        post.task.cancel()
        self._let_go(post)

    def _let_go(self, post: Post) -> None:
        if post.sequencer:
            post.sequencer.close()
        if post.listing:
            post.listing.depose()
        post.listing = post.sequencer = post.repair = None
        if partition := self._open.pop((post.part.topic_id, post.part.partition), None):
            partition.abandon(NotOwnerError(f"{partition} has another sequencer now"))
            for tell in self.on_change_hands:
                tell(partition)

    async def _hold(self, post: Post) -> None:
        while True:
            post.listing = listing = Listing(self._ports, post.part)
            serving = asyncio.create_task(self._serve(post, listing))
            serving.add_done_callback(lambda _, listing=listing: listing.depose())  # type: ignore[misc]
            try:
                await listing.deposed.wait()
            finally:
                serving.cancel()
            self._let_go(post)
            await asyncio.wait([serving])
            post.failure = None
            try:
                with contextlib.suppress(DeposedError):
                    if not serving.cancelled():
                        serving.result()
            except TailraceError as error:
                _log.error("%s", error)
                post.failure = error
            await asyncio.sleep(_FAILED_SECONDS if post.failure else _RETAKE_SECONDS)

    async def _serve(self, post: Post, listing: Listing) -> None:
        assert self._settings.node_id is not None
        ports, name = self._ports, post.part.topic
        async with ports.turns:
            await listing.take(self._settings.node_id)
        await self._view.reach(listing.revision)  # So it knows every topic that its log may name.
        topic = self._view.catalog.with_internal()[name]
        partition: Partition
        if self.settings_of(topic).ephemeral:
            partition = SequencedRing(self.store.folders, topic, self.settings_of(topic), listing)
            await partition.reserve()
            self._start_serving(post, partition)
            await listing.deposed.wait()
            return
        if listing.ranges and not self.on_open:
            raise StorageError(f"topic {name!r} is tiered, so every node needs tier_url")
        post.sequencer = sequencer = Sequencer(ports, listing, self.settings_of(topic))
        await sequencer.take_over()
        repair = Repair(ports, sequencer, self._pace)
        partition = ReplicatedPartition(
            self.store,
            self._view.catalog.with_internal()[name],
            ports,
            sequencer,
            repair,
            lambda: self._unreleased_bytes > _MAX_UNRELEASED_BYTES,
        )
        if self.on_open:
            self.on_open(partition)
        post.repair = repair
        listing.on_change.append(functools.partial(self.on_listing, post))
        self._start_serving(post, partition)
        self.on_listing(post)
        await sequencer.run()

    def _start_serving(self, post: Post, partition: Partition) -> None:
        topic = self._view.catalog.with_internal()[post.part.topic]
        partition.configure(topic, self.settings_of(topic))
        post.failure, self._open[topic.id, partition.number] = None, partition
        for tell in self.on_change_hands:
            tell(partition)

    # Rounds

    def commit(self) -> None:
        self._busy.update(p for p in self._written if isinstance(p, ReplicatedPartition))
        super().commit()
        self._flush()
        started = time.perf_counter()
        if self._copies.commit():
            self.syncs.observe(time.perf_counter() - started)
        self._count_unreleased()

    def _count_unreleased(self) -> None:
        self._busy = {p for p in self._busy if p.sequencer.unreleased_bytes and not p.deleted}
        self._unreleased_bytes = sum(each.sequencer.unreleased_bytes for each in self._busy)

    def tick(self) -> None:
        self._count_unreleased()
        for partition in self._busy:
            partition.sequencer.check_progress()

    def scrubs(self) -> list[Callable[[int], AsyncIterator[Run]]]:
        """Every copy on this disk, whoever its sequencer is."""
        return [copy.runs for copy in self._copies.opened()]

    def log_bytes(self) -> int:
        return sum(copy.segment.info.size for copy in self._copies.opened())

    def close(self) -> bool:
        self.following = False
        while self.posts:
            self._leave(self.posts.popitem()[1])
        synced = self._copies.close()
        return super().close() and synced
