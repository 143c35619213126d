"""Checks of what applications pass to the clients."""

import math
from collections.abc import Sequence

from tailrace._errors import InvalidArgumentError, InvalidTopicError
from tailrace._limits import MAX_TOPIC_NAME


def seconds(name: str, value: float, *, allow_zero: bool = False) -> float:
    if not isinstance(value, int | float) or math.isnan(value) or value < 0:
        raise InvalidArgumentError(f"{name} must be a number of seconds, not {value!r}")
    if value == 0 and not allow_zero:
        raise InvalidArgumentError(f"{name} must be more than 0 seconds")
    return value


def whole_number(name: str, value: int, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value < 2**63:
        raise InvalidArgumentError(f"{name} must be an integer of {least} or more, not {value!r}")
    return int(value)


def choice(name: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise InvalidArgumentError(f"{name} must be one of {', '.join(choices)}; not {value!r}")
    return value


def topic_name(name: str) -> str:
    """Return `name` if it can name a topic, and so a folder. The broker checks with this too."""
    plain = isinstance(name, str) and name.isascii() and 0 < len(name) <= MAX_TOPIC_NAME
    if not plain or name in (".", "..") or not all(c.isalnum() or c in "._-" for c in name):
        raise InvalidTopicError(
            f"{ascii(name)[:300]} is not a topic name: use 1 to {MAX_TOPIC_NAME} letters, digits, "
            "'.', '_' and '-', other than '.' and '..'"
        )
    if name.startswith("__"):
        raise InvalidTopicError(f"topic names that start with '__' are reserved: {name!r}")
    return name
