"""Topics, their settings, and which worker owns which partition."""

import zlib
from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Struct

from tailrace._client.arguments import topic_name
from tailrace._errors import UnknownPartitionError, UnknownTopicError
from tailrace._limits import GIB, KIB, MAX_RECORD_BYTES, MIB
from tailrace._values import SettingValue
from tailrace._wire import Body, Part
from workers.api.kafka import CoordinatorRequest, GroupRequest
from workers.api.setting_kinds import (
    HOUR_MS,
    UNLIMITED,
    Choice,
    Count,
    Milliseconds,
    Size,
    ratio,
    switch,
)

CLEANUP_POLICIES = ("delete", "compact", "compact,delete", "ephemeral")
MAX_REPLICAS = 9
_SMALLEST_ROLL_BYTES = MIB
_SHORTEST_ROLL_MS = 1000


def _capped(value: int, applies: bool, retention: int, least: int) -> int:
    return min(value, max(retention, least)) if applies and retention != UNLIMITED else value


class TopicSettings(Struct, frozen=True):
    """docs/settings.md explains each."""

    # Positions in a segment's indexes have 32 bits.
    segment_bytes: Annotated[int, Size(1, 2 * GIB)] = GIB
    segment_ms: Annotated[int, Milliseconds(1)] = 24 * HOUR_MS
    retention_ms: Annotated[int, Milliseconds(UNLIMITED)] = 168 * HOUR_MS
    retention_bytes: Annotated[int, Size(UNLIMITED)] = UNLIMITED
    cleanup_policy: Annotated[str, Choice(CLEANUP_POLICIES)] = "delete"
    min_cleanable_dirty_ratio: Annotated[float, ratio] = 0.5
    delete_retention_ms: Annotated[int, Milliseconds(0)] = 24 * HOUR_MS
    flush_messages: Annotated[int, Count(1)] = 1
    flush_ms: Annotated[int, Milliseconds(0)] = 1000
    max_message_bytes: Annotated[int, Size(1, MAX_RECORD_BYTES)] = 8 * MIB
    ephemeral_buffer_bytes: Annotated[int, Size(KIB)] = 64 * MIB
    tiered: Annotated[bool, switch] = False
    local_retention_ms: Annotated[int, Milliseconds(UNLIMITED)] = 24 * HOUR_MS
    local_retention_bytes: Annotated[int, Size(UNLIMITED)] = UNLIMITED
    replicas: Annotated[int, Count(1, MAX_REPLICAS)] = 1
    min_replicas: Annotated[int, Count(1, MAX_REPLICAS)] = 1

    @property
    def fewest_replicas(self) -> int:
        return min(self.min_replicas, self.replicas)

    @property
    def acks_after_sync(self) -> bool:
        return self.flush_messages == 1

    @property
    def ephemeral(self) -> bool:
        return self.cleanup_policy == "ephemeral"

    @property
    def compacts(self) -> bool:
        return "compact" in self.cleanup_policy

    @property
    def expires(self) -> bool:
        return "delete" in self.cleanup_policy

    @property
    def span_bytes(self) -> int:
        """Retention removes whole segments, so they must not be much larger than it."""
        return _capped(self.segment_bytes, self.expires, self.retention_bytes, _SMALLEST_ROLL_BYTES)

    @property
    def span_ms(self) -> int:
        return _capped(self.segment_ms, self.expires, self.retention_ms, _SHORTEST_ROLL_MS)

    @property
    def roll_bytes(self) -> int:
        """Whole segments leave the disk too."""
        return _capped(
            self.span_bytes, self.tiered, self.local_retention_bytes, _SMALLEST_ROLL_BYTES
        )

    @property
    def roll_ms(self) -> int:
        return _capped(self.span_ms, self.tiered, self.local_retention_ms, _SHORTEST_ROLL_MS)

    @property
    def batch_bytes(self) -> int:
        """The largest batch of several records that suits the topic."""
        ring_share = self.ephemeral_buffer_bytes // 4 if self.ephemeral else MAX_RECORD_BYTES
        return min(self.max_message_bytes, ring_share)

    def describe_acks(self) -> str:
        if self.ephemeral:
            return "records are kept only in memory, until newer ones or a restart evict them"
        if self.replicas > 1:
            return (
                f"records are acknowledged after they are synced on {self.replicas} nodes, or on "
                f"as few as {self.fewest_replicas} while the others are away"
            )
        if self.acks_after_sync:
            return "records are acknowledged after they are synced to disk"
        return (
            f"records are acknowledged before they are synced, every {self.flush_messages} "
            f"records or {self.flush_ms} ms, so a power cut can lose them"
        )

    def overridden(self, settings: Mapping[str, SettingValue]) -> "TopicSettings":
        return msgspec.structs.replace(self, **settings)


BROKER_NAMES = {
    "log_segment_bytes": "segment_bytes",
    "log_roll_hours": "segment_ms",
    "log_retention_hours": "retention_ms",
    "log_retention_bytes": "retention_bytes",
    "log_cleanup_policy": "cleanup_policy",
    "log_cleaner_min_cleanable_ratio": "min_cleanable_dirty_ratio",
    "log_cleaner_delete_retention_ms": "delete_retention_ms",
    "log_flush_interval_messages": "flush_messages",
    "log_flush_interval_ms": "flush_ms",
    "message_max_bytes": "max_message_bytes",
    "log_tiered": "tiered",
    "log_local_retention_ms": "local_retention_ms",
    "log_local_retention_bytes": "local_retention_bytes",
    "default_replicas": "replicas",
    "default_min_replicas": "min_replicas",
}
"""The broker settings that are the defaults of topic settings."""


class Topic(Struct, frozen=True):
    name: str
    id: int
    """Never reused."""
    partitions: int
    settings: dict[str, SettingValue]
    """Only its own. The others follow the broker's defaults."""

    @property
    def tiered(self) -> bool:
        return bool(self.settings.get("tiered"))

    @property
    def ephemeral(self) -> bool:
        return self.settings.get("cleanup_policy") == "ephemeral"


COORDINATORS = 16
"""The partitions of each internal topic. Names are hashed onto them, so it can never change."""

_INTERNAL_SETTINGS: dict[str, SettingValue] = msgspec.structs.asdict(
    TopicSettings(cleanup_policy="compact", segment_bytes=2 * MIB, delete_retention_ms=600_000)
)
del _INTERNAL_SETTINGS["replicas"], _INTERNAL_SETTINGS["min_replicas"]
GROUPS = Topic("__consumer_offsets", 2, COORDINATORS, _INTERNAL_SETTINGS)
TRANSACTIONS = Topic("__transaction_state", 3, COORDINATORS, _INTERNAL_SETTINGS)
INTERNAL = {topic.name: topic for topic in (GROUPS, TRANSACTIONS)}
"""The coordinators' logs. They are in no catalog, and no client can name them."""


def coordinator_of(name: str) -> int:
    """The partition of an internal topic that holds a group or a transactional id."""
    return zlib.crc32(name.encode()) % COORDINATORS


def coordinator_for(subject: CoordinatorRequest | int) -> tuple[str, int]:
    """The internal topic and partition for a request, or for a transaction's producer id."""
    if isinstance(subject, int):
        return TRANSACTIONS.name, subject % COORDINATORS
    if isinstance(subject, GroupRequest):
        return GROUPS.name, coordinator_of(subject.group)
    return TRANSACTIONS.name, coordinator_of(subject.transactional_id)


def owner_of(topic: str, partition: int, workers: int) -> int:
    # By name, not by id: a folder then keeps its owner when its topic is deleted and made again,
    # so the removal and the creation cannot race.
    return (zlib.crc32(topic.encode()) + partition) % workers


class Catalog(Body, tag="catalog"):
    """All topics. Worker 0 writes it, and the fronts pass each version on to the other workers."""

    version: int = 0
    """Rises with each change. A new topic takes it as its id."""
    topics: dict[str, Topic] = {}  # noqa: RUF012 (msgspec copies it)
    first_version: int = 0
    """The time when it was made, so that no two data directories share their topics' ids."""
    restored_ms: int = 0
    """When it was last restored from a bucket. What producers did before that may be lost."""
    in_cluster: bool = False
    """Then it is etcd's, and the one in a data directory is only a copy."""

    def with_internal(self) -> dict[str, Topic]:
        return self.topics | INTERNAL

    def topic(self, name: str) -> Topic:
        topic = self.topics.get(name)
        if topic is None:
            raise UnknownTopicError(f"there is no topic {topic_name(name)!r}")
        return topic

    def pin(self, part: Part) -> Topic:
        """Return the topic that a client's part names, and give the part its id."""
        topic = self.topic(part.topic)
        if part.topic_id not in (0, topic.id):
            raise UnknownTopicError(f"topic {topic.name!r} was deleted; another has its name now")
        if part.partition >= topic.partitions:
            raise UnknownPartitionError(
                f"topic {topic.name!r} has no partition {part.partition}: its partitions are "
                f"0 to {topic.partitions - 1}"
            )
        part.topic_id = topic.id
        return topic
