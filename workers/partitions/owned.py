"""The table of the partitions that one worker owns. It follows the catalog, and ends each round.

A single node and a cluster use the same table, each with its own `Placement` and `Opener`.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection
from typing import Protocol

from tailrace._protocol import wire
from tailrace._protocol.errors import TailraceError
from tailrace.workers.api import topics
from tailrace.workers.api.leader_epochs import EpochsChanged, LeaderEpochs
from tailrace.workers.api.reports import Histogram, Traffic
from tailrace.workers.api.topics import Catalog, CatalogChange, Topic, TopicChange, TopicSettings
from tailrace.workers.catalog import CatalogFile
from tailrace.workers.partitions.base import Partition, new_outcome
from tailrace.workers.partitions.held import HeldWrites
from tailrace.workers.partitions.segmented import SegmentedPartition
from tailrace.workers.wal.reader import Run
from tailrace.workers.wal.store import SegmentStore


class Placement(Protocol):
    """Says which node serves each partition. `OwnedPartitions.owns` says which of its workers."""

    @property
    def fenced(self) -> str:
        """Why this node may serve no partition at all, or "" if it may."""

    def is_here(self, topic: str, number: int) -> bool: ...

    def url_of(self, topic: str, number: int) -> str | None:
        """Return the URL of the node that serves the partition, or None on a single node."""

    def settings_of(self, topic: Topic) -> TopicSettings: ...


class Opener(Protocol):
    """Adds partitions to the table, and looks after the files that hold their records."""

    def recover(self) -> None:
        """Recover this worker's files. It is called once, before the first request."""

    def open(self, part: wire.Part) -> Partition:
        """Open a partition that the table lacks, or raise an error that says why it is not open."""

    def commit(self, written: Collection[Partition]) -> None:
        """Make this round's appends durable, and call `end_round` on each written partition."""

    def scrubs(self) -> list[Callable[[int], AsyncIterator[Run]]]:
        """Return, for each segment on this disk, a function that reads it in steps of a size."""

    def inspect(self) -> AsyncIterator[None]:
        """Check that every file with records is still in place. Yield after each file."""

    def log_bytes(self) -> int: ...

    def close(self) -> bool:
        """Sync and close the files. Return whether every sync succeeded."""


class OwnedPartitions:
    def __init__(
        self, store: SegmentStore, catalog: Catalog, placement: Placement, opener: Opener
    ) -> None:
        self.catalog = catalog
        self.store = store
        self.placement = placement
        self.opener = opener
        self.catalog_file = CatalogFile(self.store.folders)
        """Only worker 0 writes the catalog's file."""
        self.traffic: defaultdict[int, Traffic] = defaultdict(Traffic)
        """Traffic counters, by topic id."""
        self.syncs = Histogram()
        """How long each round waited for the disk."""
        self.index = store.worker
        self._open: dict[tuple[int, int], Partition] = {}
        """The open partitions, by topic id and partition."""
        self._written: dict[Partition, None] = {}
        """The partitions that were appended to in this round."""
        self._changed: set[Partition] = set()
        """The partitions that were appended to since the last checkpoint."""
        self.held = HeldWrites(self.get, self._commit_held)
        self._next_commit: asyncio.Handle | None = None
        self._last_writes: list[Callable[[], None]] = []
        self.on_catalog: list[Callable[[], None]] = []
        self.topic_changes: list[TopicChange] = []
        """The changes for which the `on_catalog` callbacks were last called."""
        self.on_open: Callable[[SegmentedPartition], None] | None = None
        """Called as a durable partition opens. If it raises, the partition fails to open."""
        self.on_leader_change: list[Callable[[Partition], None]] = []
        """In a cluster, these are called for each partition that arrives here or leaves."""
        self.leader_epochs = LeaderEpochs()
        self.on_epochs: Callable[[EpochsChanged], None] = lambda _: None

    def topic_named(self, name: str) -> Topic | None:
        return self.catalog.topics.get(name) or topics.INTERNAL.get(name)

    def owns(self, topic: str, number: int) -> bool:
        return topics.owner_of(topic, number, self.store.workers) == self.index

    def get(self, part: wire.Part) -> Partition:
        return self._open.get((part.topic_id, part.partition)) or self.opener.open(part)

    def get_for_writing(self, part: wire.Part) -> Partition | None:
        """Return None if the write must be held, behind others or until the partition opens."""
        key = part.topic_id, part.partition
        return None if key in self.held.queues else self._open.get(key)

    def add(self, partition: Partition) -> None:
        self._open[partition.topic.id, partition.number] = partition

    def note_epoch(self, topic: Topic, number: int, epoch: int) -> None:
        """Have the fronts know a partition's epoch. Call this before anything is written in it."""
        if epoch and epoch != self.leader_epochs.get(topic.id, number):
            self._change_epochs(EpochsChanged(topic.id, {number: epoch}))
            if partition := self._open.get((topic.id, number)):
                partition.note_change()

    def _change_epochs(self, change: EpochsChanged) -> None:
        self.leader_epochs.apply(change)
        self.on_epochs(change)

    def remove(self, part: wire.Part) -> Partition | None:
        return self._open.pop((part.topic_id, part.partition), None)

    def opened(self) -> list[Partition]:
        return list(self._open.values())

    def opened_of(self, topic: Topic) -> list[Partition]:
        found = (self._open.get((topic.id, number)) for number in range(topic.partitions))
        return list(filter(None, found))

    def on_disk(self) -> list[SegmentedPartition]:
        """Return the partitions that have segments, here or in the bucket."""
        durable = (each for each in self._open.values() if isinstance(each, SegmentedPartition))
        return [each for each in durable if each.segments or (each.remote and each.remote.segments)]

    @property
    def trouble(self) -> str:
        """Why some partition is not served, or "" if all are."""
        folders = self.store.folders
        problems = self.placement.fenced, folders.watch.problem, *folders.troubles.values()
        return next(filter(None, problems), "")

    def apply(self, news: Catalog | CatalogChange) -> None:
        """Update the catalog. Each front passes on every change in order, so repeats are old."""
        if news.version <= self.catalog.version:
            return
        if isinstance(news, CatalogChange):
            self.topic_changes = [self.catalog.apply(news)]
        else:
            self.topic_changes, self.catalog = news.changes_since(self.catalog), news
        for change in self.topic_changes:
            self._follow(change)
        for tell in self.on_catalog:
            tell()
        self.store.folders.empty_trash()

    def _follow(self, change: TopicChange) -> None:
        if change.old is None:
            return
        for partition in self.opened_of(change.old):
            if change.new and not change.deleted:
                partition.configure(change.new, self.placement.settings_of(change.new))
            else:
                self._open.pop((change.old.id, partition.number)).delete()
        if change.deleted:
            self.traffic.pop(change.old.id, None)
            if change.old.id in self.leader_epochs.listed:
                self._change_epochs(EpochsChanged(change.old.id, None))

    def note_written(self, partition: Partition) -> None:
        self._written[partition] = None

    def until_visible(self, partition: Partition) -> "asyncio.Future[TailraceError | None]":
        """End a round soon. The future gives None once all appends are visible, or an error."""
        outcome, settle = new_outcome()
        partition.check_writable()
        if partition.high_watermark == partition.written_offset:
            settle(None)
        else:
            partition.when_visible(partition.written_offset, settle)
            self.note_written(partition)
            self.commit_soon()
        return outcome

    def commit_soon(self) -> None:
        self._next_commit = self._next_commit or asyncio.get_running_loop().call_soon(self.commit)

    def before_commit(self, write: Callable[[], None]) -> None:
        """End a round soon, and call `write` just before its sync."""
        self._last_writes.append(write)
        self.commit_soon()

    def _commit_held(self, written: list[Partition]) -> None:
        if written:
            self._written.update(dict.fromkeys(written))
            self.commit()

    def commit(self) -> None:
        """End the round: sync the appends that need it, and acknowledge them."""
        while self._last_writes:
            self._last_writes.pop()()
        if self._next_commit:
            self._next_commit.cancel()
            self._next_commit = None
        if not self._written:
            self.opener.commit(())  # A cluster's node may still have copies to sync.
            return
        written, self._written = self._written, {}
        self._changed.update(written)
        self.opener.commit(written)

    def take_changed(self) -> list[SegmentedPartition]:
        changed, self._changed = self._changed, set()
        return [partition for partition in changed if isinstance(partition, SegmentedPartition)]

    def close(self) -> bool:
        """Return whether every partition was synced."""
        self.held.close()
        self.store.folders.file_work.finish_all()
        synced = self.opener.close()
        if self.store.folders.watch.in_place:
            self.store.syncer.close()
        return synced
