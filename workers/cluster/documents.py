"""What is in etcd, and under which keys. Values are JSON.

    map/cluster                      its id, and the format of all that follows
    map/catalog, map/topics/<id>     the catalog, with its topics apart
    map/nodes/<id>, map/live/<id>    each node, and an empty key under its lease
    map/gone/<directory>             data directories whose copies will never come back
    map/logs/<topic>/<partition>     a log's epoch. Every change to the log rewrites it
    map/bucket                       the cluster's claim to its bucket
    starting/<id>                    keeps a node's id for it, until it is live
    segments/<topic>/<partition>/<id>
    ranges/<topic>/<partition>/<base offset>     a range in the bucket, and its object's size
    uploads/<node>-<worker>                      the object that is about to be named

Every worker follows `map/`. Only a log's sequencer reads its segments and ranges.
"""

from typing import NamedTuple

from msgspec import Struct, json
from msgspec.structs import replace

from tailrace._errors import StartupError
from workers.api.copies import Span
from workers.api.topics import Catalog, Topic
from workers.tier.documents import Range
from workers.wal.manifest import Manifest, SegmentInfo

FORMAT_VERSION = 1
SEGMENT_OFFSETS = 1_000_000_000
"""The most in one segment. If it is lost while open, the log goes on that far above its base."""

Put = tuple[str, bytes]
decode_range = json.Decoder(tuple[Range, int]).decode


class Log(NamedTuple):
    topic_id: int
    partition: int


class Charter(Struct):
    id: str
    founder: str | None
    """The directory whose logs are being taken in. Until that is done, no other node may join."""
    format: int = FORMAT_VERSION

    def check_format(self) -> None:
        if self.format > FORMAT_VERSION:
            raise StartupError(
                f"the cluster has format {self.format}, from a newer Tailrace; this one reads "
                f"format {FORMAT_VERSION}. Upgrade Tailrace to join it"
            )


class LogRecord(Manifest, omit_defaults=True):
    """Its `segments` and its `snapshot` stay empty."""

    epoch: int = 0
    node: int = -1
    token: int = 0
    """Tells the writer of a change from all others, if the answer to it is lost."""


class Placed(SegmentInfo, omit_defaults=True):
    """A segment. ★ Its id is never used again: empty ones share their base offset."""

    ceiling: int = 0
    epoch: int = 0
    copies: dict[str, bool] = {}  # noqa: RUF012 (msgspec copies it)
    """Whether each directory is known to have all of it. The others may have some."""
    lost: list[tuple[int, int]] = []  # noqa: RUF012
    """The ranges of offsets that no copy has, in order. Their ends are exclusive."""
    draft: bool = False
    """It is no part of the log yet."""

    @property
    def empty(self) -> bool:
        return self.end_offset == self.base_offset

    @property
    def all_lost(self) -> bool:
        return self.lost == [(self.base_offset, self.end_offset)]


def span_of(info: SegmentInfo) -> Span:
    return Span(*(getattr(info, name) for name in Span.__struct_fields__))


def take_span(info: SegmentInfo, span: Span) -> None:
    for name in Span.__struct_fields__:
        setattr(info, name, getattr(span, name))


class Keys:
    def __init__(self, cluster_name: str) -> None:
        self.root = f"/{cluster_name}/"
        self.map = f"{self.root}map/"
        self.charter, self.catalog = f"{self.map}cluster", f"{self.map}catalog"
        self.topics, self.nodes, self.live, self.gone, self.logs = (
            f"{self.map}{name}/" for name in ("topics", "nodes", "live", "gone", "logs")
        )
        self.bucket = f"{self.map}bucket"
        self.all_segments, self.all_ranges, self.uploads, self.starting = (
            f"{self.root}{name}/" for name in ("segments", "ranges", "uploads", "starting")
        )

    def log(self, log: Log) -> str:
        return f"{self.logs}{log.topic_id}/{log.partition}"

    def segments(self, log: Log) -> str:
        return f"{self.all_segments}{log.topic_id}/{log.partition}/"

    def ranges(self, log: Log) -> str:
        return f"{self.all_ranges}{log.topic_id}/{log.partition}/"

    def put_catalog(self, catalog: Catalog) -> Put:
        return self.catalog, json.encode(replace(catalog, topics={}, in_cluster=True))

    def put_topic(self, topic: Topic) -> Put:
        return f"{self.topics}{topic.id}", json.encode(topic)

    def put_segment(self, log: Log, info: Placed) -> Put:
        return f"{self.segments(log)}{info.id}", json.encode(info)

    def put_range(self, log: Log, info: Range, sizes: dict[str, int]) -> Put:
        value = json.encode((info, sizes.get(info.object, 0)))
        return f"{self.ranges(log)}{info.base_offset}", value

    def of_topic(self, topic_id: int) -> list[str]:
        folders = self.logs, self.all_segments, self.all_ranges
        return [f"{self.topics}{topic_id}", *(f"{folder}{topic_id}/" for folder in folders)]


def log_of(key: str, folder: str) -> Log:
    return Log(*map(int, key.removeprefix(folder).split("/")[:2]))
