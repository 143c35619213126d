"""Checks of what applications pass to the clients."""

import math
import re
from collections.abc import Callable, Sequence
from datetime import datetime

from tailrace._protocol.errors import InvalidArgumentError, InvalidTopicError
from tailrace._protocol.limits import MAX_DELAY_MS, MAX_LABEL, MAX_TOPIC_NAME, MIN_TIMEOUT_MS
from tailrace._protocol.values import Start

_TOPIC_NAME = re.compile(rf"[A-Za-z0-9._-]{{1,{MAX_TOPIC_NAME}}}")
_URL = re.compile(r"tcp://(\[[0-9a-fA-F:.]+\]|[\w.-]+):(?P<port>\d{1,5})|ipc://.{1,107}", re.ASCII)
_MAX_PORT = 65_535
_KAFKA_ADDRESS = re.compile(r"(kafka://|PLAINTEXT://)?[\w.-]+:\d{1,5}", re.ASCII)
USE_OWN_PORT = "give the broker's `listen` address, which an EmbeddedBroker has as `url`"


def check_url(url: str) -> str:
    parsed = isinstance(url, str) and url.isprintable() and _URL.fullmatch(url)
    if not parsed or int(parsed["port"] or 0) > _MAX_PORT:
        is_kafkas = isinstance(url, str) and _KAFKA_ADDRESS.fullmatch(url)
        raise InvalidArgumentError(
            f"{url!r} is not a broker's URL: use tcp://HOST:PORT or ipc://PATH"
            + (f". If that is the Kafka port, {USE_OWN_PORT}" if is_kafkas else "")
        )
    return url


def seconds(name: str, value: float, *, allow_zero: bool = False) -> float:
    if not isinstance(value, int | float) or math.isnan(value) or value < 0:
        raise InvalidArgumentError(f"{name} must be a number of seconds, not {value!r}")
    if value == 0 and not allow_zero:
        raise InvalidArgumentError(f"{name} must be more than 0 seconds")
    return value


def timeout_ms(name: str, value: float, most_ms: int) -> int:
    """Check a time-out in seconds that the broker enforces, and return it in milliseconds."""
    if not MIN_TIMEOUT_MS <= seconds(name, value) * 1000 <= most_ms:
        raise InvalidArgumentError(
            f"{name} must be {MIN_TIMEOUT_MS / 1000:g} to {most_ms / 1000:g} seconds, not {value:g}"
        )
    return round(value * 1000)


def label(name: str, value: str) -> str:
    """Return `value` if it can name a group, a member or a transactional producer."""
    if not (isinstance(value, str) and 0 < len(value) <= MAX_LABEL and value.isprintable()):
        raise InvalidArgumentError(
            f"{name} must be 1 to {MAX_LABEL} printable characters, not {ascii(value)[:300]}"
        )
    return value


def function(name: str, value: object) -> Callable[..., object]:
    if not callable(value):
        raise InvalidArgumentError(f"{name} must be a function, not {value!r}")
    return value


def whole_number(name: str, value: int, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value < 2**63:
        raise InvalidArgumentError(f"{name} must be an integer of {least} or more, not {value!r}")
    return int(value)


def choice(name: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise InvalidArgumentError(f"{name} must be one of {', '.join(choices)}; not {value!r}")
    return value


def start(value: Start) -> Start:
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise InvalidArgumentError(f"{value} has no time zone; give it one, such as UTC")
        return value
    if isinstance(value, str):
        choice("start, unless an offset or a datetime,", value, ("earliest", "latest"))
        return value
    return whole_number("an offset, or minus a number of records,", value, -(2**63))


def delay_ms(name: str, value: float) -> int:
    """Check a delay in seconds, and return it in milliseconds, rounded up."""
    if isinstance(value, bool) or seconds(name, value, allow_zero=True) * 1000 > MAX_DELAY_MS:
        raise InvalidArgumentError(
            f"{name} counts seconds from now, up to 50 years, and cannot be {value!r}"
        )
    return math.ceil(value * 1000)


def pattern(value: str | re.Pattern[str]) -> re.Pattern[str]:
    try:
        (compiled := re.compile(value)).match("")
    except (re.error, TypeError) as cause:
        raise InvalidArgumentError(
            f"pattern must be a regular expression such as 'orders.*', not {value!r}: {cause}"
        ) from None
    return compiled


def topic_name(name: str) -> str:
    """Return `name` if it can name a topic, and so a folder. The broker checks with this too."""
    if not isinstance(name, str):
        raise InvalidTopicError(
            f"a topic's name is a str, and comes first; not {type(name).__name__} {name!r:.100}"
        )
    if not _TOPIC_NAME.fullmatch(name) or name in (".", ".."):
        raise InvalidTopicError(
            f"{ascii(name)[:300]} is not a topic name: use 1 to {MAX_TOPIC_NAME} letters, digits, "
            "'.', '_' and '-', other than '.' and '..'"
            + ("; to read several topics, a consumer takes `pattern`" if "*" in name else "")
        )
    if name.startswith("__"):
        raise InvalidTopicError(f"topic names that start with '__' are reserved: {name!r}")
    return name
