"""Reads settings as people write them: in any letter case, with any separators, with units.

A settings Struct annotates each field with its kind: `Annotated[int, Size(1, GIB)]`.
"""

import difflib
import functools
import re
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from urllib.parse import urlsplit

from tailrace._protocol.errors import InvalidSettingError
from tailrace._protocol.limits import format_bytes
from tailrace._protocol.values import SettingValue

Kind = Callable[[object], SettingValue]
"""A kind parses a raw value, or raises a ValueError whose message says what it expected."""

UNLIMITED = -1
HOUR_MS = 3_600_000
_LARGEST = 2**63 - 1
_QUANTITY = re.compile(
    r"([-+]?\d[\d_]{0,30}(?:\.\d{1,30})?(?:e[-+]?\d{1,2})?)\s*([a-z]*)", re.ASCII
)
_ADDRESS = re.compile(r"(\[[0-9a-f:.]+\]|[\w.-]+):\d{1,5}", re.ASCII)
_SIZE_UNITS = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_TIME_UNITS = {"ms": 1, "s": 1000, "m": 60_000, "min": 60_000, "h": HOUR_MS}
_TIME_UNITS |= {"d": 24 * HOUR_MS, "w": 168 * HOUR_MS}
_SWITCHES = dict.fromkeys(("true", "on", "yes", "1"), True)
_SWITCHES |= dict.fromkeys(("false", "off", "no", "0"), False)


def fold(name: str) -> str:
    """Return the name in lower case and without separators."""
    return re.sub(r"[\s._-]", "", name).lower()


def _quantity(raw: object, units: Mapping[str, int], expected: str) -> Fraction:
    match = _QUANTITY.fullmatch(str(raw).strip().lower())
    if not match or match[2] not in units:
        raise ValueError(expected)
    number = Fraction(match[1].replace("_", ""))
    return number if number == UNLIMITED and not match[2] else number * units[match[2]]


def _within(number: Fraction, least: int, most: int, expected: str) -> int:
    if not least <= number <= most or (number < 0 and number != UNLIMITED):
        raise ValueError(expected)
    return round(number)


@dataclass(frozen=True)
class Count:
    least: int
    most: int = _LARGEST

    def __call__(self, raw: object) -> int:
        upper = "or more" if self.most == _LARGEST else f"to {self.most}"
        expected = f"a whole number, {self.least} {upper}"
        number = _quantity(raw, {"": 1}, expected)
        if number.denominator != 1:
            raise ValueError(expected)
        return _within(number, self.least, self.most, expected)


@dataclass(frozen=True)
class Size:
    least: int
    most: int = _LARGEST

    def __call__(self, raw: object) -> int:
        expected = "a size such as 4096, 64MiB or 2GB"
        if self.least == UNLIMITED:
            expected += ", or -1 for no limit"
        elif self.most < _LARGEST:
            expected += f", from {format_bytes(self.least)} to {format_bytes(self.most)}"
        number = _quantity(raw, {"": 1, **_SIZE_UNITS}, expected)
        return _within(number, self.least, self.most, expected)


@dataclass(frozen=True)
class Milliseconds:
    least: int
    bare_unit_ms: int = 1
    """The unit of a number that is given without one."""
    most: int = _LARGEST

    def __call__(self, raw: object) -> int:
        expected = "a time such as 500ms, 30s, 15m, 2h or 7d"
        if self.least == UNLIMITED:
            expected += ", or -1 for no limit"
        elif self.most < _LARGEST:
            expected += f", from {self.least} to {self.most} ms"
        elif self.least:
            expected += f", of {self.least} ms or more"
        number = _quantity(raw, {"": self.bare_unit_ms, **_TIME_UNITS}, expected)
        return _within(number, self.least, self.most, expected)


@dataclass(frozen=True)
class Choice:
    names: tuple[str, ...]

    def __call__(self, raw: object) -> str:
        for name in self.names:
            if sorted(fold(str(raw)).split(",")) == sorted(fold(name).split(",")):
                return name
        raise ValueError("one of " + ", ".join(map(repr, self.names)))


def ratio(raw: object) -> float:
    expected = "a number from 0 to 1"
    number = _quantity(raw, {"": 1}, expected)
    if not 0 <= number <= 1:
        raise ValueError(expected)
    return float(number)


def switch(raw: object) -> bool:
    if fold(str(raw)) not in _SWITCHES:
        raise ValueError("true or false")
    return _SWITCHES[fold(str(raw))]


def text(raw: object) -> str:
    if not isinstance(raw, str) or not raw.strip() or "\0" in raw:
        raise ValueError("some text")
    return raw


WILDCARDS = ("0.0.0.0", "::")


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def local_url(url: str) -> str:
    """Return the URL by which this host reaches a broker that listens on `url`."""
    for wildcard, loopback in ("*", "127.0.0.1"), ("0.0.0.0", "127.0.0.1"), ("[::]", "[::1]"):
        url = url.replace(f"tcp://{wildcard}:", f"tcp://{loopback}:")
    return url


def host_and_port(raw: object) -> str:
    match = _ADDRESS.fullmatch(str(raw).strip().lower())
    if not match or split_address(match[0])[1] > 65_535:
        raise ValueError("HOST:PORT, such as 127.0.0.1:9570")
    return match[0]


def port_range(raw: object) -> str | None:
    if fold(str(raw)) in ("off", "false", "no"):
        return None
    match = re.fullmatch(r"(\d{1,5})(?:\s*-\s*(\d{1,5}))?", str(raw).strip(), re.ASCII)
    first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
    if not (first == last == 0 or 0 < first <= last <= 65_535):
        raise ValueError("a range of ports such as 5581-5588, 0 for any free ports, or off")
    return f"{first}-{last}" if first else "0"


def bucket_url(raw: object) -> str:
    parts = urlsplit(str(raw).strip())
    plain = str(raw).isprintable() and not (parts.query or parts.fragment or "@" in parts.netloc)
    in_cloud = parts.scheme in ("s3", "gs", "az") and parts.netloc
    on_disk = parts.scheme == "file" and not parts.netloc and parts.path.startswith("/")
    if not (plain and (in_cloud or on_disk) and ".." not in parts.path.split("/")):
        raise ValueError("s3://BUCKET/PREFIX, gs://…, az://…, or file:///ABSOLUTE/PATH")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"


def http_url(raw: object) -> str:
    parts = urlsplit(str(raw).strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
        raise ValueError("http://HOST:PORT or https://HOST, without credentials")
    return parts.geturl().rstrip("/")


def http_urls(raw: object) -> str:
    """Parse a list of URLs, or a text that separates them by commas."""
    urls = [http_url(each) for each in (raw if isinstance(raw, list) else str(raw).split(","))]
    if not urls or any(urlsplit(url).path or urlsplit(url).port == 0 for url in urls):
        raise ValueError("one or more of http://HOST:PORT or https://HOST:PORT")
    return ",".join(urls)


def plain_name(raw: object) -> str:
    if not re.fullmatch(r"[\w.-]{1,100}", name := str(raw).strip(), re.ASCII):
        raise ValueError("up to 100 letters, digits, '.', '_' and '-'")
    return name


@functools.cache
def kinds_of(struct: type) -> dict[str, Kind]:
    hints = typing.get_type_hints(struct, include_extras=True).items()
    return {name: hint.__metadata__[0] for name, hint in hints if hasattr(hint, "__metadata__")}


def parse_settings(
    given: Iterable[tuple[str, object]], kinds: Mapping[str, Kind], hints: Mapping[str, str]
) -> dict[str, SettingValue]:
    """Return the values under their own names. `hints` names the setting meant by a wrong key."""
    names = {fold(name): name for name in kinds}
    parsed: dict[str, SettingValue] = {}
    spelled: dict[str, str] = {}
    for key, raw in given:
        name = names.get(fold(key))
        if name is None:
            nearby = names | {fold(wrong): right for wrong, right in hints.items()}
            nearest = difflib.get_close_matches(fold(key)[:100], nearby, 1, 0.5)
            advice = f"did you mean {nearby[nearest[0]]}?" if nearest else "see docs/settings.md"
            raise InvalidSettingError(f"unknown setting {key!r:.100}; {advice}")
        try:
            value = None if raw is None else kinds[name](raw)
        except ValueError as expected:
            raise InvalidSettingError(f"{name} cannot be {raw!r:.100}: use {expected}") from None
        if parsed.setdefault(name, value) != value:
            raise InvalidSettingError(f"{name} is set twice, as {spelled[name]!r} and as {key!r}")
        spelled[name] = key
    return parsed
