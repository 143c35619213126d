"""How much one group coordinator holds. docs/groups.md lists these."""

from tailrace._errors import LimitExceededError
from tailrace._limits import MIB

MAX_GROUPS = 1024
MAX_OFFSETS = 250_000
MAX_GROUP_MEMBERS = 1000
MAX_MEMBERS = 4096
"""Of each kind: Tailrace's own clients and Kafka's are counted apart."""
MAX_CLASSIC_BYTES = 8 * MIB
"""Of offers and shares. A generation is one record, so this also keeps that within a batch."""


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise LimitExceededError(f"{count:,} {what} are over the limit of {limit:,}")


def check_room_for_member(in_group: int, at_coordinator: int) -> None:
    check_limit(in_group + 1, MAX_GROUP_MEMBERS, "members of one group")
    check_limit(at_coordinator + 1, MAX_MEMBERS, "members at one coordinator")
