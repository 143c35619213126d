"""All that a sequencer sees of the world. Its clock is the running loop's."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tailrace._errors import BrokerUnavailableError, TailraceError
from tailrace._wire import Payload
from workers.api.copies import Address, AppendPart, CopyRequest
from workers.api.extents import Extent
from workers.api.link import Reply
from workers.cluster.documents import Keys, Put
from workers.cluster.fleet import Fleet

MAX_OPERATIONS = 120
"""Of one transaction. etcd takes 128."""


class EtcdError(BrokerUnavailableError):
    """The request may or may not have taken effect, and may yet."""


class Stored(NamedTuple):
    value: bytes
    revision: int


class Transaction(NamedTuple):
    """A key that ends in a slash stands for all below it."""

    expects: Sequence[tuple[str, int]] = ()
    """The revision of each key's last change, or 0 if it must be absent."""
    needs: Sequence[str] = ()
    """Keys that must be there."""
    puts: Sequence[Put] = ()
    deletes: Sequence[str] = ()
    reads: Sequence[str] = ()
    """Afterwards, whether or not it took effect."""
    lease: int = 0


class Outcome(NamedTuple):
    applied: bool
    revision: int
    found: dict[str, Stored]


class Store(Protocol):
    in_touch: bool
    """Whether the last word from it was an answer."""

    async def transact(self, transaction: Transaction) -> Outcome:
        """Linearizable. Raises EtcdError."""


class Answer(NamedTuple):
    reply: Reply
    payload: memoryview = memoryview(b"")
    shareable: memoryview | Extent | None = None
    """The payload in a cheaper form, if it is on this machine."""


OnAppended = Callable[[TailraceError | None], None]


def append_part(to: Address, offset: int) -> AppendPart:
    return AppendPart(
        *to.slot,
        directory=to.directory,
        epoch=to.epoch,
        segment=to.segment,
        draft=to.draft,
        offset=offset,
    )


class Members(Protocol):
    def append(self, part: AppendPart, batches: Payload, on_reply: OnAppended) -> None:
        """It calls back later, or never."""

    async def call(self, request: CopyRequest, payload: Payload = b"") -> Answer:
        """Raises TailraceError, at the latest after a few seconds."""


@dataclass
class Ports:
    store: Store
    keys: Keys
    members: Members
    fleet: Fleet
    turns: asyncio.Semaphore
    """Bounds the segments that a worker opens at once, since each costs its members syncs."""
    token: Callable[[], int]
    """Never gives the same number twice, on any node."""
