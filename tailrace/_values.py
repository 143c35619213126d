"""The plain values that the clients hand to applications."""

from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from msgspec import Struct

GapReason = Literal["trimmed", "evicted", "lost"]
Header = tuple[str, bytes | None]
SettingValue = bool | int | float | str | None


if TYPE_CHECKING:
    _Name = str

    class _Named: ...

else:  # Decoded as `Record[Literal[name]]`, all records of a topic share one string.
    _Name = TypeVar("_Name")
    _Named = Generic[_Name]


class Record(Struct, _Named, array_like=True, gc=False):
    """One record of a partition. A `value` of None is a tombstone."""

    topic: _Name
    partition: int
    offset: int
    timestamp_ms: int
    key: bytes | None
    value: bytes | None
    # None when there are none: an empty list for each record would double the cost of decoding.
    _headers: list[Header] | None = None

    @property
    def headers(self) -> list[Header]:
        """The (name, value) pairs, in the order in which they were sent."""
        return self._headers or []

    def __repr__(self) -> str:
        names = (*self.__struct_fields__[:-1], "headers")
        return f"Record({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


class Ack(Struct, frozen=True):
    """Where a record was stored. For `send_many`: where the first of `count` records was."""

    topic: str
    partition: int
    offset: int
    count: int = 1


class Gap(Struct, frozen=True):
    """Offsets that a reader cannot have, and why. `last_offset` is inclusive."""

    topic: str
    partition: int
    first_offset: int
    last_offset: int
    reason: GapReason

    def __str__(self) -> str:
        return (
            f"offsets {self.first_offset} to {self.last_offset} in partition {self.partition} "
            f"of topic {self.topic!r} are {self.reason}"
        )


class PartitionDescription(Struct, frozen=True):
    """A partition's readable range. `end_offset` is exclusive."""

    id: int
    start_offset: int
    end_offset: int
    size_bytes: int
    problems: list[str]
    """Damage found since its worker started, and why it cannot be written, expired or compacted."""


class TopicDescription(Struct, frozen=True):
    """A topic, with every setting in force: its own, or else the broker's default."""

    name: str
    id: int
    partitions: list[PartitionDescription]
    settings: dict[str, SettingValue]


class WorkerInfo(Struct, frozen=True):
    """A worker process. `pid` is None while it is down, and `cpu` if it is not pinned."""

    id: int
    pid: int | None
    cpu: int | None
    restarts: int


class BrokerInfo(Struct, frozen=True):
    """A running broker. `log_bytes` is None while a worker does not answer."""

    version: str
    pid: int
    router_pid: int
    data_directory: str
    storage_mode: str
    workers: list[WorkerInfo]
    topics: int
    partitions: int
    log_bytes: int | None
    disk_free_bytes: int
