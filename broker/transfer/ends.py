"""What a copy needs of the broker at each of its ends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from tailrace._protocol.errors import TailraceError

Place = tuple[str, int]
Row = tuple[int, int, bytes | None, bytes | None, Any]
"""A record's offset, timestamp, key, value and headers."""
Rows = dict[Place, list[Row]]
OnLoss = Callable[[Place, int, int], None]
"""Takes the first and the last offset of a range that the source no longer has."""

NAME = "tailrace-copy"
"""The transactional id at the destination, and the topic there that has the progress."""
CONFIGS = (
    "cleanup.policy",
    "compression.type",
    "delete.retention.ms",
    "max.compaction.lag.ms",
    "max.message.bytes",
    "min.cleanable.dirty.ratio",
    "min.compaction.lag.ms",
    "retention.bytes",
    "retention.ms",
    "segment.bytes",
    "segment.ms",
)
"""The configs that a new topic gets. Those in force count, since the brokers' defaults differ."""
TIMESTAMP_TYPE = "message.timestamp.type"
TIMEOUT_SECONDS = 60.0


class CopyError(TailraceError):
    pass


def gone_back(place: Place, offset: int) -> CopyError:
    return CopyError(
        f"partition {place[1]} of {place[0]!r} at the source no longer reaches offset {offset}, up "
        "to which it has been copied"
    )


class TopicShape(NamedTuple):
    id: str
    """Kafka's topic id, in hexadecimal."""
    partitions: int
    configs: dict[str, str]
    """`CONFIGS` and `TIMESTAMP_TYPE`, by Kafka's names."""


class OffsetBounds(NamedTuple):
    start: int
    stable: int
    """Where a read of committed records ends for now."""
    end: int


class RowReader(ABC):
    """Reads committed records."""

    @abstractmethod
    def poll(self, seconds: float) -> Rows: ...

    @abstractmethod
    def positions(self) -> Mapping[Place, int]:
        """Return where the next poll begins. That may lie beyond markers and aborted records."""

    @abstractmethod
    def close(self) -> None: ...


class CopyEnd(ABC):
    reports_missed_tombstones: ClassVar[bool]
    """Whether a reader's `on_loss` is told of tombstones that compaction has removed."""

    @abstractmethod
    def topic_names(self) -> list[str]: ...

    @abstractmethod
    def describe(self, names: Collection[str]) -> dict[str, TopicShape]: ...

    @abstractmethod
    def create(self, name: str, partitions: int, configs: Mapping[str, str]) -> None: ...

    @abstractmethod
    def grow(self, name: str, partitions: int) -> None: ...

    @abstractmethod
    def ranges(self, places: Collection[Place]) -> dict[Place, OffsetBounds]: ...

    @abstractmethod
    def read(
        self, starts: Mapping[Place, int], on_loss: OnLoss, new: Collection[Place] = ()
    ) -> RowReader:
        """The `new` partitions are read from their starts, so no earlier deletion is missed."""

    @abstractmethod
    def take_over(self) -> None:
        """Take the transactional id. That ends an earlier copy, and aborts what it has left."""

    @abstractmethod
    def write(self, rows: Rows, progress: Callable[[dict[Place, int]], list[Row]]) -> None:
        """Store the rows in one transaction, with those that `progress` returns for topic `NAME`.

        It is given the offset of the first row in each partition.
        """

    @abstractmethod
    def alterations(self, rows: list[Row]) -> Iterator[tuple[int, str]]:
        """Yield each way in which `write` would change these rows, after the first such offset."""

    @abstractmethod
    def queues(self) -> list[tuple[str | None, str]]:
        """Return each queue's topic and name. The topic is None if the broker does not show it."""

    @abstractmethod
    def group_names(self) -> list[str]: ...

    @abstractmethod
    def committed(self, group: str) -> dict[Place, int]: ...

    @abstractmethod
    def commit(self, group: str, offsets: Mapping[Place, int]) -> bool:
        """Return False if the group has members, and so has kept its offsets."""

    @abstractmethod
    def close(self) -> None: ...
