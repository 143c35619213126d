"""Tiering in a cluster: a log's ranges are in etcd, so that they follow its sequencer.

    the object's name in etcd -> object stored -> its ranges in etcd, if that name is still there

One worker, the sequencer of the first log of offsets, also writes all of them to the bucket as one
manifest, for a restore. It alone deletes objects: those that it had listed before it read etcd, and
that neither a range nor an upload named then. No log can ever name those again.
"""

import asyncio
import contextlib
import functools
import logging
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import cast

import msgspec

from tailrace._errors import StorageError, TailraceError
from workers import durable
from workers.api.settings import MAX_WORKERS, BrokerSettings
from workers.api.topics import GROUPS, INTERNAL, Catalog, Topic
from workers.cluster.documents import Log, LogRecord, decode_range, log_of
from workers.cluster.listing import Change, DeposedError
from workers.cluster.owned import ClusterPartitions
from workers.cluster.partition import ReplicatedPartition
from workers.cluster.ports import MAX_OPERATIONS, EtcdError, Ports, Stored, Transaction
from workers.cluster.view import View
from workers.partitions.segmented import SegmentedPartition
from workers.tier import documents
from workers.tier.bucket import Bucket
from workers.tier.documents import OBJECTS, Entry, Range, Stream, TierManifest
from workers.tier.ledger import FIRST_LAYOUT, Claim
from workers.tier.ownership import Listing, Ownership
from workers.tier.shelf import Shelf
from workers.wal.manifest import now_ms

_LEAST_PAUSE_SECONDS, _LISTING_SHARE = 0.2, 0.05
_log = logging.getLogger(__name__)


def _tiling(stored: Iterable[Stored], sizes: dict[str, int]) -> tuple[list[Range], list[Range]]:
    """The ranges that count, in order, and those that later ones overlap."""
    kept: list[Range] = []
    replaced = []
    for each in sorted(stored, key=lambda each: -each.revision):
        new, size = decode_range(each.value)
        at = bisect_right(kept, new.base_offset, key=lambda other: other.end_offset)
        if at < len(kept) and kept[at].base_offset < new.end_offset:
            replaced.append(new)
        else:
            kept.insert(at, new)
            sizes[new.object] = size
    return kept, replaced


class ClusterShelf(Shelf):
    def __init__(
        self,
        settings: BrokerSettings,
        worker: int,
        ports: Ports,
        view: View,
        owned: ClusterPartitions,
        bucket: Bucket,
    ) -> None:
        super().__init__({})
        self._pause_seconds = max(_LEAST_PAUSE_SECONDS, settings.tier_max_delay_ms / 4000)
        self._number = (settings.node_id or 0) * MAX_WORKERS + worker
        self._ports = ports
        self._view = view
        self._owned = owned
        self._bucket = bucket
        self._claim: Claim | None = None
        self._upload_key = f"{ports.keys.uploads}{settings.node_id}-{worker}"
        self._upload_revision: int | None = None
        """Of that key: 0 if it is absent, and None if that is not known."""
        self._stored = weakref.WeakKeyDictionary[SegmentedPartition, dict[int, Range]]()
        """What etcd has of each partition, by base offset."""

    @property
    def used(self) -> bool:
        return self._view.has_bucket

    @property
    def settled(self) -> bool:
        return not self._touched

    def is_current(self, partition: SegmentedPartition | None, catalog: Catalog) -> bool:
        return True

    def ranges_of(self, partition: SegmentedPartition) -> list[Range]:
        kept, replaced = _tiling(cast(ReplicatedPartition, partition).listing.ranges, self.sizes)
        self._stored[partition] = {each.base_offset: each for each in (*replaced, *kept)}
        return kept

    async def check(self) -> Listing:
        if self._claim is None:
            key, new = self._ports.keys.bucket, msgspec.json.encode(Claim.new(FIRST_LAYOUT, 1))
            transaction = Transaction([(key, 0)], puts=[(key, new)], reads=[key])
            stored = (await self._ports.store.transact(transaction)).found[key]
            self._claim = msgspec.json.decode(stored.value, type=Claim)
            self._ownership = Ownership(self._bucket, self._claim)
        named = TierManifest(Stream(0, 0, 0), objects={k: v for k, v in self.sizes.items() if k})
        return await self._ownership.check(lambda: [named])

    async def _announce(self, name: str | None) -> None:
        key, store = self._upload_key, self._ports.store
        revision, self._upload_revision = self._upload_revision, None
        if revision is None:
            stored = (await store.transact(Transaction(reads=[key]))).found.get(key)
            revision = stored.revision if stored else 0
        puts, deletes = ([(key, name.encode())], []) if name else ([], [key])
        outcome = await store.transact(Transaction([(key, revision)], puts=puts, deletes=deletes))
        if not outcome.applied:
            raise EtcdError("an earlier request has only now taken effect")
        self._upload_revision = outcome.revision if name else 0

    async def new_object(self) -> str:
        await self.check()
        assert self._claim
        name = Stream(self._claim.layout, 1, self._number).new_object(0)
        await self._announce(name)
        return name

    async def publish(self, get_catalog: Callable[[], Catalog]) -> list[SegmentedPartition]:
        offered = set(self._touched)
        for partition in offered:
            remote, listing = partition.remote, cast(ReplicatedPartition, partition).listing
            assert remote
            next_change = functools.partial(self._next_change, partition)
            with contextlib.suppress(DeposedError):
                while not partition.deleted and await listing.change_soon(next_change):
                    pass
                ends = (each.info.end_offset for each in remote.segments[-1:])
                remote.note_published(max(ends, default=partition.start_offset))
        self._touched -= offered
        held = [each for each in self._stored if not each.deleted]
        names = {each.object for partition in held for each in self._stored[partition].values()}
        self.sizes = {name: size for name, size in self.sizes.items() if name in names}
        if self._upload_revision != 0:
            await self._announce(None)
        return [each for each in offered if not each.deleted]

    def _next_change(self, partition: SegmentedPartition) -> Change | None:
        """New ranges go first, and never only some of those that replace an old one."""
        assert partition.remote
        stored, keys = self._stored[partition], self._ports.keys
        log = Log(partition.topic.id, partition.number)
        wanted = {each.info.base_offset: each.info for each in partition.remote.segments}
        new = [each for base, each in wanted.items() if stored.get(base) is not each]
        inside = [(each.base_offset, each.end_offset) for each in stored.values()]
        while len(new) > MAX_OPERATIONS:
            cuts = range(MAX_OPERATIONS, 0, -1)
            clean = (n for n in cuts if not any(a < new[n].base_offset < b for a, b in inside))
            if not (count := next(clean, 0)):
                raise StorageError(
                    f"a segment of {partition} has too many lost ranges to be tiered"
                )
            del new[count:]
        old = [] if new else list(stored.keys() - wanted.keys())[:MAX_OPERATIONS]
        stored.update((each.base_offset, each) for each in new)
        for base in old:
            del stored[base]
        transaction = Transaction(
            expects=[(self._upload_key, self._upload_revision or 0)] if new else [],
            puts=[keys.put_range(log, each, self.sizes) for each in new],
            deletes=[f"{keys.ranges(log)}{base}" for base in old],
        )
        return Change(also=transaction) if new or old else None

    async def collect(self) -> bool:
        """That is left to `run`."""
        return True

    # For the whole cluster

    async def run(self) -> None:
        """Until it is cancelled."""
        seen, pause, failing, clock = 0, 0.0, False, asyncio.get_running_loop().time
        while True:
            await asyncio.sleep(max(pause, self._pause_seconds))
            chosen = self._owned.owns(GROUPS.name, 0) and self._owned.is_here(GROUPS.name, 0)
            if not (chosen and self.used) or seen == self._view.revision:
                continue
            started_at, revision = clock(), self._view.revision
            try:
                seen, failing = revision if await self._write_manifest() else 0, False
            except TailraceError as error:
                if not failing:
                    _log.error("the bucket's manifest stays behind: %s", error)
                failing = True
            pause = 0.0 if failing else (clock() - started_at) / _LISTING_SHARE

    async def _write_manifest(self) -> bool:
        """Return False if an upload was under way, whose object may yet become garbage."""
        bucket, keys = self._bucket, self._ports.keys
        await self.check()
        assert self._claim
        objects = await bucket.sizes(OBJECTS)
        reads = [keys.map, keys.all_ranges, keys.uploads]
        _, revision, found = await self._ports.store.transact(Transaction(reads=reads))
        if not self._view.is_ours(found.get(keys.charter)):
            raise StorageError("etcd has lost this cluster's keys")
        stream = Stream(self._claim.layout, 1, 0)
        manifest = await asyncio.to_thread(self._manifest, stream, revision, found)
        await bucket.create(manifest.key, durable.pack(manifest))
        listing = await self.check()
        pending = [s.value.decode() for key, s in found.items() if key.startswith(keys.uploads)]
        named = set(map(documents.object_key, (*manifest.objects, *pending)))
        older = [
            each.key(sequence)
            for each, sequences in listing.items()
            for sequence in sequences
            if (each.layout, sequence) < (stream.layout, revision)
        ]
        await bucket.delete(older)
        await bucket.delete([key for key in objects.keys() - named if documents.parse_object(key)])
        return not pending

    def _manifest(self, stream: Stream, revision: int, found: dict[str, Stored]) -> TierManifest:
        keys, decode = self._ports.keys, msgspec.json.decode
        catalog = decode(found[keys.catalog].value, type=Catalog)
        ranges = defaultdict(list)
        for key, stored in found.items():
            if key.startswith(keys.topics):
                topic = decode(stored.value, type=Topic)
                catalog.topics[topic.name] = topic
            elif key.startswith(keys.all_ranges):
                ranges[log_of(key, keys.all_ranges)].append(stored)
        ids = {t.id for t in catalog.with_internal().values() if t.tiered or t.name in INTERNAL}
        entries: list[Entry] = []
        sizes: dict[str, int] = {}
        for key, stored in found.items():
            if key.startswith(keys.logs) and (log := log_of(key, keys.logs)).topic_id in ids:
                record = decode(stored.value, type=LogRecord)
                tiling = _tiling(ranges[log], sizes)[0]
                kept = [each for each in tiling if each.end_offset > record.start_offset]
                entry = Entry(*log, record.start_offset, 0, [], kept)
                entry.epochs = [each for each in record.epochs if each[1] < entry.end_offset]
                entries += [entry] if entry.end_offset else []
        objects = documents.named_objects(entries, sizes)
        return TierManifest(stream, revision, now_ms(), catalog, entries, objects)
