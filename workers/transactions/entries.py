"""The values of `__transaction_state`. A key is a transactional id, and null removes it."""

from typing import Literal

from msgspec import Struct

from tailrace._values import TransactionStatus
from tailrace._wire import ProducerId, Slot


class Decision(Struct, frozen=True):
    producer: ProducerId
    commit: bool
    successor: ProducerId | None
    """What its client goes on with. None if it was aborted because another client took over."""
    imposed: bool = False
    """Its client did not ask for it."""


class State(Struct, frozen=True):
    instance: int
    producer: ProducerId
    """Of the open transaction, or else of the next one."""
    timeout_ms: int
    changed_ms: int
    status: TransactionStatus | Literal["idle"] = "idle"
    started_ms: int = 0
    slots: list[Slot] = []
    """Where the transaction may write, and so where its markers go."""
    groups: list[str] = []
    decision: Decision | None = None
    """The latest. While committing or aborting, it is being carried out."""
    replaced: int | None = None
    """The instance that this one took over from."""
    alias: int | None = None
    """The one producer id by which a client of Kafka's protocol knows all its transactions."""

    @property
    def predecessor(self) -> Decision | None:
        """How the transaction before `producer` ended, unless that was another client's."""
        return self.decision if self.decision and self.decision.successor == self.producer else None


Entry = tuple[str, State | None]
