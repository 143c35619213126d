"""Makes a data directory from a bucket's manifests. Only the coordinators' logs are downloaded."""

from typing import NamedTuple

import msgspec

from tailrace._errors import StorageError
from tailrace._records.walk import walk_batches
from workers import catalog, durable
from workers.api.data_directory import DataDirectory
from workers.api.settings import MAX_WORKERS
from workers.api.topics import INTERNAL, Catalog
from workers.tier import documents
from workers.tier.bucket import Bucket
from workers.tier.documents import Entry, TierManifest
from workers.tier.ledger import Claim, Ledger
from workers.tier.ownership import Ownership, read_manifests
from workers.wal.folders import Folders
from workers.wal.manifest import Home, Manifest, SegmentInfo, Snapshot, now_ms
from workers.wal.reader import NO_LIMIT


class Contents(NamedTuple):
    catalog: Catalog
    entries: list[Entry]
    sizes: dict[str, int]
    manifests: list[TierManifest]

    def check_whole(self) -> None:
        streams = {manifest.stream for manifest in self.manifests}
        oldest = min(streams)
        if missing := [
            n for n in range(oldest.workers) if oldest._replace(worker=n) not in streams
        ]:
            raise StorageError(
                f"the bucket has no manifest of workers {missing}, of {oldest.workers}. If it is a "
                "copy, finish copying it. With --partial their partitions come back empty, and "
                "their objects are deleted"
            )


async def look(bucket: Bucket) -> Contents:
    """What a restore would find now. This changes nothing."""
    manifests = await read_manifests(bucket)
    if not manifests:
        raise StorageError(f"{bucket.url} has no manifest of a broker")
    return Contents(*documents.joined(manifests), manifests)


async def restore(
    bucket: Bucket, directory: DataDirectory, *, partial: bool = False
) -> tuple[Contents, list[str]]:
    """Return what was found, and what was missing. The last owner cannot write there any more."""
    harmless = {directory.own_bucket.name, "lost+found"}
    if {path.name for path in directory.root.glob("*")} - harmless:
        raise StorageError(f"{directory.root} is not empty; restore into a new directory")
    found = await look(bucket)  # So that a wrong call takes nothing over.
    if not partial:
        found.check_whole()
    durable.make_folder(directory.in_use)
    claim = Claim.new(0, 1)
    await Ownership(bucket, claim).take_over()
    found = await look(bucket)
    # Each worker of the last owner may write one more manifest before it notices.
    latest = {each.stream: each.sequence for each in found.manifests}
    claim.layout = documents.next_layout(latest) + MAX_WORKERS
    topics = _renewed(found.catalog, max(each.written_ms for each in found.manifests))
    (first,) = documents.shared_out(topics, found.entries, found.sizes, claim.layout, 1)
    await bucket.create(first.key, durable.pack(first))
    Ledger.create(directory, claim, [first])
    folders = Folders(directory)
    problems: list[str] = []
    names = {topic.id: name for name, topic in topics.with_internal().items()}
    for entry in found.entries:
        home = folders.home(names[entry.topic_id], entry.topic_id, entry.partition)
        manifest = Manifest(entry.topic_id, entry.start_offset, entry.epochs)
        manifest.compacted_offset, manifest.tombstones = entry.compacted_offset, entry.tombstones
        manifest.snapshot = Snapshot(entry.end_offset)
        if names[entry.topic_id] in INTERNAL:
            folders.make(home)
            manifest.segments = await _download(bucket, home, entry, problems)
        else:
            manifest.evicted_offset = entry.end_offset
        folders.save(home, manifest)
    durable.save(directory.catalog, topics)  # Last: without it, no broker starts here.
    catalog.prepare(directory)
    return found, problems


def _renewed(old: Catalog, written_ms: int) -> Catalog:
    """Topics that were not tiered come back as new ones, so that their readers are told."""
    restored_ms = max(now_ms(), written_ms + 1)
    version, topics = max(old.version + 1, restored_ms), {}  # Above the ids that were lost too.
    for name, topic in old.topics.items():
        version += 1
        topics[name] = topic if topic.tiered else msgspec.structs.replace(topic, id=version)
    return Catalog(version, topics, old.first_version, restored_ms)


async def _download(
    bucket: Bucket, home: Home, entry: Entry, problems: list[str]
) -> list[SegmentInfo]:
    """Each range becomes a segment. Its index is made when it is needed."""
    infos = []
    for each in entry.ranges:
        key = documents.object_key(each.object)
        found = await bucket.read(key, each.position, each.size) if each.object else None
        content = bytes(found or b"")
        if walk_batches(content, each.base_offset, each.end_offset, NO_LIMIT)[1] < each.end_offset:
            problems.append(
                f"some of offsets {each.base_offset} to {each.end_offset - 1} of {home.folder} are "
                "lost, so groups or transactional ids may go on from an earlier state"
            )
        durable.replace_file(home.folder / f"{each.stem}.log", content)
        infos.append(SegmentInfo(*(getattr(each, name) for name in SegmentInfo.__struct_fields__)))
    return infos
