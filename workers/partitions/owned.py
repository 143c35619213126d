"""The partitions that one worker owns, kept in step with the catalog."""

import asyncio
import functools
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable

from tailrace import _wire as wire
from tailrace._errors import NotOwnerError, StorageError, TailraceError, UnknownTopicError
from workers.api.reports import Histogram, Traffic
from workers.api.settings import BrokerSettings
from workers.api.topics import INTERNAL, Catalog, Topic, TopicSettings, owner_of
from workers.partitions.base import Partition
from workers.partitions.ephemeral import EphemeralPartition
from workers.partitions.on_disk import DiskPartition
from workers.partitions.segmented import SegmentedPartition
from workers.wal.files import storage_error
from workers.wal.manifest import Home, Manifest
from workers.wal.reader import Run
from workers.wal.replay import replay
from workers.wal.store import SegmentStore

_NO_TOPIC = 0
_log = logging.getLogger(__name__)


class OwnedPartitions:
    """Those with a folder are opened at the start, and the others on first use."""

    def __init__(self, settings: BrokerSettings, index: int, catalog: Catalog) -> None:
        self.catalog = catalog
        self.store = SegmentStore(settings, index)
        self.traffic: defaultdict[int, Traffic] = defaultdict(Traffic)
        """By topic id."""
        self.syncs = Histogram()
        """How long each round waited for the disk."""
        self._settings = settings
        self._index = index
        self._open: dict[tuple[int, int], Partition] = {}
        """By topic id and number."""
        self._unopened: set[Home] = set()
        """Those that failed to open."""
        self._written: dict[Partition, None] = {}
        """Those that were appended to in this round."""
        self._changed: set[Partition] = set()
        """Those that were appended to since the last checkpoint."""
        self._next_commit: asyncio.Handle | None = None
        self.on_catalog: list[Callable[[], None]] = []
        self.on_open: Callable[[SegmentedPartition], None] | None = None
        """May raise, and the partition then fails to open."""
        self.on_change_hands: list[Callable[[Partition], None]] = []
        """In a cluster: told of each partition that has come here, or has been abandoned."""

    def _topic(self, name: str) -> Topic | None:
        return self.catalog.topics.get(name) or INTERNAL.get(name)

    def owns(self, topic: str, number: int) -> bool:
        return owner_of(topic, number, self._settings.workers) == self._index

    def is_here(self, topic: str, number: int) -> bool:
        """Whether this node is the one to serve it."""
        return True

    def settings_of(self, topic: Topic) -> TopicSettings:
        return self._settings.settings_of(topic)

    def recover(self) -> None:
        """Open every partition that has files. One that fails does not stop the others."""
        directory = self.store.folders.directory
        replay(directory, self.catalog, self._index)
        for folder in directory.partitions():
            name = folder.parent.name
            if not (folder.name.isdecimal() and self.owns(name, int(folder.name))):
                continue
            try:
                if topic := self._topic(name):
                    self.get(wire.Part(name, int(folder.name), topic.id))
                else:
                    self._manifest(Home(folder, _NO_TOPIC, int(folder.name)))
            except (TailraceError, OSError) as error:
                _log.error("%s", error)

    def _manifest(self, home: Home) -> Manifest:
        """Load it, after removing what a deleted topic of that name has left there."""
        folders = self.store.folders
        manifest = folders.load(home)
        if manifest is None:
            return Manifest(home.topic_id)
        if manifest.topic_id == home.topic_id:
            folders.tidy(home, manifest)
            return manifest
        if not self.catalog.first_version < manifest.topic_id <= self.catalog.version:
            raise StorageError(f"leaving {home.folder} alone: the catalog never had its topic")
        folders.discard_partition(home._replace(topic_id=manifest.topic_id))
        return Manifest(home.topic_id)

    def get(self, part: wire.Part) -> Partition:
        partition = self._open.get((part.topic_id, part.partition))
        if partition:
            return partition
        topic = self._topic(part.topic)
        if topic is None or topic.id != part.topic_id:
            raise UnknownTopicError(f"topic {part.topic!r} was deleted")
        if not self.owns(topic.name, part.partition):
            raise NotOwnerError(f"worker {self._index} does not own that partition")
        settings = self.settings_of(topic)
        folders, number = self.store.folders, part.partition
        self._unopened.add(home := folders.home(topic.name, topic.id, number))
        try:
            manifest = self._manifest(home)
            if settings.ephemeral:
                partition = EphemeralPartition(folders, topic, number, settings, manifest)
            else:
                partition = DiskPartition(self.store, topic, number, settings, manifest)
                if self.on_open:
                    self.on_open(partition)
        except OSError as cause:
            raise storage_error(
                cause, f"open partition {part.partition} of {topic.name!r}"
            ) from None
        self._unopened.remove(home)
        self._open[topic.id, number] = partition
        return partition

    def opened(self) -> list[Partition]:
        return list(self._open.values())

    def on_disk(self) -> list[SegmentedPartition]:
        """Those that have segments, here or in the bucket."""
        durable = (each for each in self._open.values() if isinstance(each, SegmentedPartition))
        return [each for each in durable if each.segments or (each.remote and each.remote.segments)]

    def scrubs(self) -> list[Callable[[int], AsyncIterator[Run]]]:
        """For each segment on this disk, what reads it in steps of a size."""
        return [functools.partial(p.runs, each) for p in self.on_disk() for each in p.segments]

    def apply(self, catalog: Catalog) -> None:
        if catalog.version <= self.catalog.version:
            return
        before, self.catalog = self.catalog, catalog
        changed = {
            old.id: new if (new := catalog.topics.get(name)) and new.id == old.id else None
            for name, old in before.topics.items()
            if catalog.topics.get(name) != old
        }
        for key in [key for key in self._open if key[0] in changed]:
            if topic := changed[key[0]]:
                self._open[key].configure(topic, self.settings_of(topic))
            else:
                self._open.pop(key).delete()
                self.traffic.pop(key[0], None)
        for home in [each for each in self._unopened if changed.get(each.topic_id, True) is None]:
            self._unopened.remove(home)
            self.store.folders.discard_partition(home)
        self.store.folders.empty_trash()
        for tell in self.on_catalog:
            tell()

    def note_written(self, partition: Partition) -> None:
        self._written[partition] = None

    def released(self, partition: Partition) -> "asyncio.Future[TailraceError | None]":
        """For a write outside a round: ends a round soon, and says if the partition failed."""
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[TailraceError | None] = loop.create_future()

        def settle(error: TailraceError | None) -> None:
            if not outcome.cancelled():
                outcome.set_result(error)

        partition.check_writable()
        if partition.released_offset == partition.written_offset:
            settle(None)
        else:
            partition.when_released(partition.written_offset, settle)
            self.note_written(partition)
            self.commit_soon()
        return outcome

    def commit_soon(self) -> None:
        self._next_commit = self._next_commit or asyncio.get_running_loop().call_soon(self.commit)

    def commit(self) -> None:
        """End the round: make durable what has to be, and release it."""
        written, self._written, self._next_commit = self._written, {}, None
        self._changed.update(written)
        to_sync = {
            segment: partition
            for partition in written
            if isinstance(partition, DiskPartition) and (segment := partition.segment_to_sync())
        }
        if to_sync:
            started = time.perf_counter()
            for segment, failure in self.store.syncer.commit(to_sync).items():
                to_sync[segment].fence(failure)
            self.syncs.observe(time.perf_counter() - started)
        for partition in written:
            partition.end_round()

    def take_changed(self) -> list[SegmentedPartition]:
        changed, self._changed = self._changed, set()
        return [partition for partition in changed if isinstance(partition, SegmentedPartition)]

    def log_bytes(self) -> int:
        return sum(partition.size_bytes for partition in self.on_disk())

    def close(self) -> bool:
        """Return whether every partition was synced."""
        synced = True
        for partition in self._open.values():
            try:
                partition.close()
            except OSError as cause:
                _log.error("cannot close %s: %s", partition, cause)
                synced = False
        self.store.syncer.close()
        return synced
