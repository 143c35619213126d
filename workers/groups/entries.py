"""The keys and values of `__consumer_offsets`. A null value removes its key."""

from msgspec import Struct

from tailrace._wire import Slot
from workers.api.kafka import Seat


class MemberKey(Struct, frozen=True, array_like=True, tag="member"):
    group: str
    member: str


class MemberState(Struct, frozen=True, tag="member"):
    """The member's *generation* is the offset of this entry, plus 1."""

    instance: int
    topics: list[str]
    session_timeout_ms: int
    max_poll_interval_ms: int
    assigned: list[tuple[Slot, int]] = []
    """Each with the generation since which the member has held it. 0 stands for this one."""
    revoked: list[tuple[Slot, int]] = []
    """What it has to give up. Until it does, it may commit there, and nobody else gets it."""
    replaced: int | None = None
    """The instance that this one took over from."""


class OffsetKey(Struct, frozen=True, array_like=True, tag="offset"):
    group: str
    slot: Slot


class Committed(Struct, frozen=True, tag="offset", omit_defaults=True):
    offset: int
    epoch: int
    instance: int | None = None
    sequence: int = 0
    note: str = ""
    """Kafka's clients may keep a text with an offset."""


class GenerationKey(Struct, frozen=True, array_like=True, tag="generation"):
    group: str


class Generation(Struct, frozen=True, tag="generation"):
    """The last stable one of a group of Kafka's classic protocol."""

    number: int
    protocol_type: str
    protocol: str
    leader: str
    seats: list[Seat]


Key = MemberKey | OffsetKey | GenerationKey
Value = MemberState | Committed | Generation
Entry = tuple[Key, Value | None]
