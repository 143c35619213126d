"""The partitions that one worker owns, kept in step with the catalog."""

import asyncio
import logging
from pathlib import Path

from tailrace import _wire as wire
from tailrace._errors import NotOwnerError, StorageError, TailraceError, UnknownTopicError
from workers.api.settings import BrokerSettings
from workers.api.topics import Catalog, owner_of
from workers.partition import Partition
from workers.wal.files import storage_error
from workers.wal.store import SegmentStore

_log = logging.getLogger(__name__)


class OwnedPartitions:
    """Those with a folder are opened at the start, and the others on first use."""

    def __init__(self, settings: BrokerSettings, index: int, catalog: Catalog) -> None:
        self.catalog = catalog
        self._settings = settings
        self._index = index
        self._store = SegmentStore(settings)
        self._open: dict[tuple[int, int], Partition] = {}
        """By topic id and number."""
        self._written: dict[Partition, None] = {}
        """Those that were appended to in this round."""

    def _owns(self, topic: str, number: int) -> bool:
        return owner_of(topic, number, self._settings.workers) == self._index

    def _folders(self, topic: str = "*") -> list[Path]:
        folders = self._store.directory.topics.glob(f"{topic}/*")
        return [
            folder
            for folder in folders
            if folder.name.isdecimal() and self._owns(folder.parent.name, int(folder.name))
        ]

    def recover(self) -> None:
        """Open every partition that has files. One that fails does not stop the others."""
        for folder in self._folders():
            topic = self.catalog.topics.get(folder.parent.name)
            try:
                if topic:
                    self.get(wire.Part(topic.name, int(folder.name), topic.id))
                else:
                    self._finish_deleting(folder)
            except (TailraceError, OSError) as error:
                _log.error("%s", error)
        self._empty_trash()

    def _finish_deleting(self, folder: Path) -> None:
        manifest = self._store.load_manifest(folder)
        if manifest and manifest.topic_id > self.catalog.version:
            raise StorageError(f"leaving {folder} alone: it is newer than the catalog")
        self._store.discard(folder)

    def _empty_trash(self) -> None:
        asyncio.get_running_loop().run_in_executor(None, self._store.empty_trash)

    def get(self, part: wire.Part) -> Partition:
        partition = self._open.get((part.topic_id, part.partition))
        if partition:
            return partition
        topic = self.catalog.topics.get(part.topic)
        if topic is None or topic.id != part.topic_id:
            raise UnknownTopicError(f"topic {part.topic!r} was deleted")
        if not self._owns(topic.name, part.partition):
            raise NotOwnerError(f"worker {self._index} does not own that partition")
        settings = self._settings.topic_defaults.overridden(topic.settings)
        try:
            partition = Partition(self._store, topic, part.partition, settings)
        except OSError as cause:
            raise storage_error(
                cause, f"open partition {part.partition} of {topic.name!r}"
            ) from None
        self._open[topic.id, part.partition] = partition
        return partition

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
                self._open[key].topic = topic
                self._open[key].settings = self._settings.topic_defaults.overridden(topic.settings)
            else:
                self._open.pop(key).delete()
        if None in changed.values():
            self._empty_trash()

    def note_written(self, partition: Partition) -> None:
        self._written[partition] = None

    def commit(self) -> None:
        """End the round: sync once what has to be synced, and release it."""
        written, self._written = self._written, {}
        to_sync = {segment: each for each in written if (segment := each.segment_to_sync())}
        for segment, failure in self._store.sync(to_sync).items():
            to_sync[segment].fence(failure)
        for partition in written:
            partition.end_round()

    def log_bytes(self) -> int:
        return sum(partition.size_bytes for partition in self._open.values())

    def tick(self) -> None:
        self._store.tick()

    def close(self) -> bool:
        """Return whether every partition was synced."""
        synced = True
        for partition in self._open.values():
            try:
                partition.close()
            except OSError as cause:
                _log.error("cannot close %s: %s", partition, cause)
                synced = False
        return synced
