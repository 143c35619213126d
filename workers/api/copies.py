"""What a sequencer asks of the nodes that keep copies of its segments, and what they answer.

These cross between releases in a rolling upgrade. Like a client's, they may only gain fields.
"""

from typing import Literal

from msgspec import Struct

from tailrace import _wire as wire

Condition = Literal["intact", "recovered", "torn", "damaged"]
"""An `intact` copy's end is known from writing it, and a `recovered` one's from reading it after a
restart. A `torn` one then had a tail to cut off: usual after a power cut, but perhaps damage.
"""


class Address(wire.Part, kw_only=True):
    directory: str
    """The node refuses the request unless this is the id of its data directory."""
    epoch: int
    segment: int = 0
    draft: bool = False
    """A copy of a closed segment that is still being written, beside any earlier one."""


class AppendPart(Address, kw_only=True):
    offset: int


class AppendCopies(wire.Body, tag="append_copies"):
    """With a payload of stamped batches for each part. Answered with `Produced`, after the sync."""

    parts: list[AppendPart]


class Span(Struct):
    """All of a segment, or of one copy."""

    id: int
    base_offset: int
    end_offset: int
    size: int = 0
    records: int = 0
    max_timestamp_ms: int = -1
    written_ms: int = 0


class CreateCopy(wire.Body, tag="create_copy"):
    """Its payload is the state of the producers."""

    to: Address
    base_offset: int
    revision: int
    """Of etcd, at which the copy is listed."""


class FinishCopy(wire.Body, tag="finish_copy"):
    """Makes a draft the copy."""

    to: Address
    span: Span
    has_losses: bool


class SealCopy(wire.Body, tag="seal_copy"):
    to: Address


class Sealed(wire.Body, tag="sealed"):
    span: Span | None
    """None if there is no copy: `intact` then means that it was never created."""
    condition: Condition


class CheckCopies(wire.Body, tag="check_copies"):
    """Tells a node which copies it should have, and where the closed ones end."""

    to: Address
    closed: list[Span]
    listed: list[int]
    revision: int


class Checked(wire.Body, tag="checked"):
    faulty: list[int]
    """Of the closed ones and of `to.segment`, those that are missing, short or damaged."""


class ReadCopy(wire.Body, tag="read_copy"):
    to: Address
    offset: int
    stop_offset: int
    """Nothing at or past this is released."""
    max_bytes: int


class SearchCopy(wire.Body, tag="search_copy"):
    """Answered with the one offset that is first at or after that time, or else with a hole."""

    to: Address
    offset: int
    stop_offset: int
    timestamp_ms: int


class CopyRun(wire.Body, tag="copy_run"):
    """Batches, in the payload, or offsets that this copy cannot give."""

    start: tuple[int, int]
    end: tuple[int, int]
    """Each is a position and an offset."""
    hole: bool = False
    max_timestamp_ms: int = -1


class ReadState(wire.Body, tag="read_state"):
    """Answered with `Done`, and the newest state that the copy has, or an empty payload."""

    to: Address


class SaveState(wire.Body, tag="save_state"):
    to: Address


class Probe(wire.Body, tag="probe"):
    """A front answers this by itself, unless one of its workers is down or stalled."""


class Vitals(wire.Body, tag="vitals"):
    directory: str
    room_bytes: int
    """Above `min_free_bytes`."""
    load: int = 0
    """The requests that wait for its workers."""
    news: int = 0
    """Changes whenever its copies may be in another condition than before."""
    catalog_version: int = 0
    in_touch: bool = True
    reaches: list[int] = []  # noqa: RUF012 (msgspec copies it)


CopyRequest = (
    CreateCopy | FinishCopy | SealCopy | CheckCopies | ReadCopy | SearchCopy | ReadState | SaveState
)
CopyReply = Sealed | Checked | CopyRun | Vitals
