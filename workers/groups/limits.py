"""How much one group coordinator holds. docs/groups.md lists these."""

from tailrace._errors import LimitExceededError
from tailrace._limits import MIB

MAX_GROUP_MEMBERS = 1000
MAX_GROUPS, MAX_MEMBERS, MAX_OFFSETS = 1024, 4096, 250_000
MAX_CLASSIC_BYTES = 8 * MIB
"""Of offers and shares. A generation is one record, so this also keeps that within a batch."""


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise LimitExceededError(f"{count:,} {what} are over the limit of {limit:,}")
