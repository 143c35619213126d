"""One worker's manifest: what its partitions have in the bucket, and getting that written down.

    object stored -> its ranges adopted -> manifest on this disk -> in the bucket -> checked

Only after the last step may a segment leave the disk, or an object be deleted. A worker that dies
in between writes the same manifest again.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

from tailrace._errors import StorageError
from workers import durable
from workers.api.topics import Catalog
from workers.partitions import epochs
from workers.partitions.segmented import SegmentedPartition
from workers.tier import documents
from workers.tier.bucket import Bucket
from workers.tier.collect import collect
from workers.tier.documents import Entry, Range, TierManifest
from workers.tier.ledger import Ledger
from workers.tier.ownership import Listing, Ownership, read_document
from workers.wal.files import storage_error
from workers.wal.folders import Folders
from workers.wal.manifest import now_ms


class Shelf(ABC):
    """Where a worker's partitions' ranges are written down."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes = sizes
        """Of the objects that they name, and of any that is about to be named."""
        self.has_garbage = True
        self._touched: set[SegmentedPartition] = set()

    def touch(self, partitions: list[SegmentedPartition]) -> None:
        self._touched.update(partitions)

    @property
    @abstractmethod
    def used(self) -> bool:
        """Whether anything has ever been tiered."""

    @property
    @abstractmethod
    def settled(self) -> bool:
        """Whether `publish` has nothing to do."""

    @abstractmethod
    def ranges_of(self, partition: SegmentedPartition) -> list[Range]:
        """For a partition that is being opened."""

    @abstractmethod
    def is_current(self, partition: SegmentedPartition | None, catalog: Catalog) -> bool:
        """Whether it has that partition's start, or with None, the catalog."""

    @abstractmethod
    async def check(self) -> object:
        """Raise unless the bucket is the right one, and ours."""

    @abstractmethod
    async def new_object(self) -> str: ...

    @abstractmethod
    async def publish(self, get_catalog: Callable[[], Catalog]) -> list[SegmentedPartition]:
        """Write down the ranges of the touched partitions, and return those that remain."""

    @abstractmethod
    async def collect(self) -> bool:
        """Return whether all garbage is gone."""


class OwnShelf(Shelf):
    """A single node's."""

    def __init__(self, ledger: Ledger, worker: int, folders: Folders, bucket: Bucket) -> None:
        self.manifest = ledger.load(worker)
        """As it is on this disk."""
        self._ownership = Ownership(bucket, ledger.claim)
        super().__init__(dict(self.manifest.objects))
        self._path = ledger.path(worker)
        self._folders = folders
        self._bucket = bucket
        self._entries = {(each.topic_id, each.partition): each for each in self.manifest.entries}
        self._confirmed = False

    @property
    def used(self) -> bool:
        return bool(self.manifest.sequence)

    async def new_object(self) -> str:
        return self.manifest.stream.new_object(self.manifest.sequence + 1)

    async def collect(self) -> bool:
        return await collect(self._bucket, self._ownership, self.manifest)

    def ranges_of(self, partition: SegmentedPartition) -> list[Range]:
        """Raises unless they fill what the partition's disk lacks."""
        entry = self._entries.get((partition.topic.id, partition.number))
        ranges = entry.ranges if entry else []
        if ranges and ranges[-1].end_offset > partition.written_offset:
            raise StorageError(
                f"the bucket has {partition} up to offset {ranges[-1].end_offset}, and this disk "
                f"only to {partition.written_offset}; put its files back, or use 'tailrace tier "
                "restore'"
            )
        offset = partition.start_offset
        for info in sorted(
            [*ranges, *partition.manifest.segments], key=lambda each: each.base_offset
        ):
            if info.base_offset <= offset:
                offset = max(offset, info.end_offset)
        if offset < partition.manifest.evicted_offset:
            raise StorageError(
                f"{self._path} does not say where offset {offset} of {partition} is in the bucket; "
                "put that file back, or use 'tailrace tier restore'"
            )
        return ranges

    @property
    def settled(self) -> bool:
        return self._confirmed and not self._touched

    def is_current(self, partition: SegmentedPartition | None, catalog: Catalog) -> bool:
        if partition is None:
            return catalog.version == self.manifest.catalog.version
        entry = self._entries.get((partition.topic.id, partition.number))
        return partition.start_offset == (entry.start_offset if entry else 0)

    async def check(self) -> Listing:
        return await self._ownership.check(lambda: [self.manifest])

    async def publish(self, get_catalog: Callable[[], Catalog]) -> list[SegmentedPartition]:
        if not self._confirmed:
            await self.check()
            await self._confirm()
        offered = set(self._touched)
        touched = [each for each in offered if not each.deleted]
        catalog = get_catalog()
        ids = {topic.id for topic in catalog.with_internal().values()}
        entries = {key: entry for key, entry in self._entries.items() if key[0] in ids}
        for partition in touched:
            if (entry := _entry(partition)).end_offset:
                entries[entry.topic_id, entry.partition] = entry
        if entries != self._entries or catalog.version != self.manifest.catalog.version:
            await self._save(catalog, entries)
            await self._confirm()
        self._touched -= offered
        for partition in touched:
            assert partition.remote
            published = entries.get((partition.topic.id, partition.number))
            partition.remote.note_published(published.end_offset if published else 0)
        return touched

    async def _save(self, catalog: Catalog, entries: dict[tuple[int, int], Entry]) -> None:
        old, listed = self.manifest, list(entries.values())
        objects = documents.named_objects(listed, self.sizes)
        new = TierManifest(old.stream, old.sequence + 1, now_ms(), catalog, listed, objects)
        try:
            await asyncio.to_thread(self._folders.save_document, self._path, new)
        except OSError as cause:
            raise storage_error(cause, "write its manifest of the bucket") from None
        self.has_garbage |= len(objects) < len(self.sizes)
        self.manifest, self._entries, self.sizes = new, entries, dict(objects)
        self._confirmed = False

    async def _confirm(self) -> None:
        manifest, bucket = self.manifest, self._bucket
        if manifest.sequence:
            created = await bucket.create(manifest.key, durable.pack(manifest))
            if not created and await read_document(bucket, manifest.key, TierManifest) != manifest:
                raise self._ownership.overtaken()
            older = (await self.check()).get(manifest.stream, [])[:-1]
            await bucket.delete(list(map(manifest.stream.key, older)))
        self._confirmed = True


def _entry(partition: SegmentedPartition) -> Entry:
    remote = partition.remote
    assert remote
    ranges, start_offset = [each.info for each in remote.segments], partition.start_offset
    end_offset = ranges[-1].end_offset if ranges else start_offset
    # Where the bucket is behind the compaction, a key may still have two records.
    stale = (each.info.base_offset for each in partition.segments if remote.is_stale(each))
    compacted_offset = min(partition.manifest.compacted_offset, next(stale, end_offset))
    begun = [each for each in partition.manifest.epochs if each[1] < end_offset]
    times = partition.manifest.tombstones
    tombstones = [(min(offset, compacted_offset), ms) for offset, ms in times]
    return Entry(
        partition.topic.id,
        partition.number,
        start_offset,
        compacted_offset,
        epochs.since(begun, start_offset),
        ranges,
        tombstones,
    )
