"""What is written to the bucket beside the records, and under which names.

    owners/<number>                                   the highest names the broker that may write
    manifests/<layout>-<workers>-<worker>/<sequence>  the highest is that worker's
    objects/<layout>-<worker>-<sequence>-<random>     first named by that worker's manifest

A *layout* is one sharing of the partitions among workers. Nothing is ever overwritten.
"""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from msgspec import Struct, field

from tailrace._errors import StorageError
from workers import durable
from workers.api.topics import Catalog, owner_of
from workers.wal.manifest import SegmentInfo, now_ms

FORMAT_VERSION = 1
OWNERS, MANIFESTS, OBJECTS = "owners", "manifests", "objects"
_MANIFEST_KEY = re.compile(rf"{MANIFESTS}/(\d+)-(\d+)-(\d+)/(\d+)")
_OBJECT_KEY = re.compile(rf"{OBJECTS}/(\d+)-(\d+)-(\d+)-[0-9a-f]+")


class Range(SegmentInfo, array_like=True):
    """Batches of one partition that follow each other in one object, and then their index.

    `id` is that of the local segment that they were read from. Without an object they were lost.
    """

    object: str = ""
    position: int = 0
    index_bytes: int = 0
    index_crc: int = 0
    source_bytes: int = 0
    """Where they end in that segment."""


class Entry(Struct):
    """One partition. Its ranges leave no hole from its start."""

    topic_id: int
    partition: int
    start_offset: int
    compacted_offset: int
    epochs: list[tuple[int, int]]
    ranges: list[Range]
    tombstones: list[tuple[int, int]] = []

    @property
    def end_offset(self) -> int:
        return self.ranges[-1].end_offset if self.ranges else self.start_offset


class Stream(NamedTuple):
    """One worker's manifests."""

    layout: int
    workers: int
    worker: int

    def key(self, sequence: int) -> str:
        return f"{MANIFESTS}/{self.layout}-{self.workers}-{self.worker}/{sequence:020d}"

    def new_object(self, sequence: int) -> str:
        return f"{self.layout}-{self.worker}-{sequence}-{os.urandom(4).hex()}"


class Versioned(Struct, kw_only=True):
    format: int = FORMAT_VERSION


class Owner(Versioned):
    id: str


class TierManifest(Versioned):
    stream: Stream
    sequence: int = 0
    """0 stands for none yet."""
    written_ms: int = 0
    catalog: Catalog = field(default_factory=Catalog)
    entries: list[Entry] = []
    objects: dict[str, int] = {}
    """The size of each that a range names."""

    @property
    def key(self) -> str:
        return self.stream.key(self.sequence)


Document = TypeVar("Document", bound=Versioned)


def unpack(content: bytes, kind: type[Document], source: object) -> Document:
    if (found := durable.unpack(content, Versioned, source).format) > FORMAT_VERSION:
        raise StorageError(
            f"{source} has format {found}, from a newer Tailrace; this one reads format "
            f"{FORMAT_VERSION}. Upgrade Tailrace to use it"
        )
    return durable.unpack(content, kind, source)


def object_key(name: str) -> str:
    return f"{OBJECTS}/{name}"


def parse_object(key: str) -> tuple[int, ...] | None:
    """Its layout, worker and sequence, if it is one of ours."""
    named = _OBJECT_KEY.fullmatch(key)
    return tuple(map(int, named.groups())) if named else None


def parse_manifests(keys: Iterable[str]) -> dict[Stream, list[int]]:
    """The sequences of each stream, in order."""
    found: dict[Stream, list[int]] = {}
    for named in filter(None, map(_MANIFEST_KEY.fullmatch, sorted(keys))):
        layout, workers, worker, sequence = map(int, named.groups())
        found.setdefault(Stream(layout, workers, worker), []).append(sequence)
    return found


def next_layout(latest: dict[Stream, int]) -> int:
    """It counts every manifest before it. So a copy of a data directory shows if it is behind."""
    totals: dict[int, int] = {}
    for stream, sequence in latest.items():
        totals[stream.layout] = totals.get(stream.layout, stream.layout) + sequence
    return max(totals.values(), default=0) + 1


def named_objects(entries: Iterable[Entry], sizes: dict[str, int]) -> dict[str, int]:
    return {r.object: sizes[r.object] for entry in entries for r in entry.ranges if r.object}


def joined(manifests: list[TierManifest]) -> tuple[Catalog, list[Entry], dict[str, int]]:
    """What they say together. Of two that have a partition, the later layout counts."""
    catalog = max((each.catalog for each in manifests), key=lambda each: each.version)
    ids = {topic.id for topic in catalog.with_internal().values()}
    ordered = sorted(manifests, key=lambda each: each.stream)
    entries = {
        (e.topic_id, e.partition): e for m in ordered for e in m.entries if e.topic_id in ids
    }
    sizes = {name: size for each in manifests for name, size in each.objects.items()}
    return catalog, list(entries.values()), sizes


def shared_out(
    catalog: Catalog, entries: list[Entry], sizes: dict[str, int], layout: int, workers: int
) -> list[TierManifest]:
    """The first manifests of a layout."""
    names = {topic.id: name for name, topic in catalog.with_internal().items()}
    shares: list[list[Entry]] = [[] for _ in range(workers)]
    for entry in entries:
        shares[owner_of(names[entry.topic_id], entry.partition, workers)].append(entry)
    return [
        TierManifest(
            Stream(layout, workers, n), 1, now_ms(), catalog, share, named_objects(share, sizes)
        )
        for n, share in enumerate(shares)
    ]
