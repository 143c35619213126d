"""How an application's objects become a record's bytes, and come back.

Bytes go as they are, text as UTF-8, and an array as `.npy`. Anything else goes through a codec.
Nothing is added to the bytes, so any other client reads them.
"""

import functools
import math
import re
import sys
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from enum import Enum
from typing import Any, Literal, Protocol

import msgspec

from tailrace._client.class_checks import (
    MAX_KNOWN_TYPES,
    check_attributes,
    check_inner_attributes,
    is_array_type,
    serializer_of,
    validator_of,
)
from tailrace._protocol.errors import InvalidArgumentError, InvalidRecordError

Decode = Callable[[Any], Any]


class CustomCodec(Protocol):
    def encode(self, value: Any, /) -> bytes: ...

    def decode(self, data: bytes, /) -> Any: ...


Codec = Literal["json", "msgpack"] | CustomCodec

_TEXT_KEYS = {
    f"{name}Type" for name in ("UUID", "DateTime", "Date", "Time", "TimeDelta", "Decimal")
}
"""The types that JSON has as strings, by msgspec's names. As keys, they have no quotes."""
_FRACTION = re.compile(r"\.(\d+)")
_NOT_FINITE = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")
"""How msgpack begins a NaN or an infinity. Other bytes can look the same."""


def check_codec(codec: object) -> None:
    if isinstance(codec, str):
        is_valid = codec in ("json", "msgpack")
    else:
        is_valid = all(callable(getattr(codec, name, None)) for name in ("encode", "decode"))
    if not is_valid:
        raise InvalidArgumentError(
            f"codec must be 'json', 'msgpack' or an object with encode and decode, not {codec!r}"
        )


def name_of(kind: Any) -> str:
    return kind.__qualname__ if type(kind) is not str and isinstance(kind, type) else str(kind)


def is_table(value: object) -> bool:
    return hasattr(type(value), "__arrow_c_stream__") and hasattr(type(value), "columns")


def _leaves(plain: object) -> Iterator[object]:
    left = [plain]
    while left:
        if isinstance(each := left.pop(), dict):
            left += each.values()
        elif isinstance(each, list | tuple | set | frozenset):
            left += each
        else:
            yield each


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _dump_model(model: Any) -> object:
    """Return a pydantic model's JSON form, unless pydantic has dropped a value from that."""
    dump = serializer_of(model.__class__).to_python
    text = to_json(plain := dump(model, mode="json", round_trip=True))
    is_masked = b"*" * 10 in text
    for each in _leaves(dump(model, round_trip=True)) if is_masked or b"null" in text else ():
        if _is_not_finite(each):
            raise ValueError(f"a pydantic model's JSON form cannot hold the float {each}; use None")
        if is_masked and hasattr(each, "get_secret_value"):
            raise ValueError("pydantic would store a secret as asterisks; give it a serializer")
    return plain


def _to_plain(value: Any) -> object:
    """Convert what msgspec does not know."""
    if hasattr(value, "__pydantic_serializer__") and not isinstance(value, type):
        return _dump_model(value)
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.generic | numpy.ndarray):
        if value.dtype.kind == "m":
            raise TypeError("a timedelta64 would lose its unit; use a datetime.timedelta")
        if value.dtype.names:
            raise TypeError("its fields would lose their names; use a dict, or send a whole array")
        # `tolist` would make a bare integer of a time in nanoseconds.
        plain = (value.astype(str) if value.dtype.kind == "M" else value).tolist()
        if not isinstance(plain, numpy.generic):
            return plain
    if isinstance(value, datetime):  # As pandas has. Its missing time equals nothing.
        return value.isoformat() if value == value else None
    if value is None or isinstance(value, bool | tuple | frozenset):  # Only as a key are they new.
        raise TypeError(f"JSON cannot hold the key {value!r:.100}; use text, or codec='msgpack'")
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if is_table(value):
        raise TypeError("it is a table; use send_table, which sends a record for each row")
    raise TypeError(
        f"a codec cannot store type {name_of(type(value))}; use a dict, a list, a dataclass, a "
        "Struct, or an attrs or pydantic model, or give the producer a `codec` of your own"
    )


def _from_plain(kind: Any, plain: object) -> object:
    if hasattr(kind, "__pydantic_validator__"):
        _check_finite(plain)
        return validator_of(kind).validate_json(to_json(plain), by_name=True, by_alias=True)
    return plain  # msgspec refuses it, unless it has the type.


_json_encoder = msgspec.json.Encoder(enc_hook=_to_plain)
to_json, to_json_lines = _json_encoder.encode, _json_encoder.encode_lines
"""Beware that these write null for a float that is not finite."""
to_msgpack = msgspec.msgpack.Encoder(enc_hook=_to_plain).encode
_to_sorted_json = msgspec.json.Encoder(enc_hook=_to_plain, order="deterministic").encode


def _check_finite(value: object) -> None:
    """JSON has no NaN and no infinity, and msgspec would write null in their place."""
    try:
        if not _NOT_FINITE.search(to_msgpack(value)):
            return
    except OverflowError:  # It has an integer of over 64 bits.
        pass
    for each in filter(_is_not_finite, _leaves(msgspec.to_builtins(value, enc_hook=_to_plain))):
        raise ValueError(f"JSON cannot hold the float {each}; use None, or codec='msgpack'")


def time_key(text: str) -> str:
    """Give an ISO 8601 time one spelling, whatever its unit was: that of a `datetime`."""

    def fraction(found: re.Match[str]) -> str:
        digits = found[1].rstrip("0")
        return digits and "." + digits.ljust(6 if len(digits) <= 6 else 9, "0")

    return _FRACTION.sub(fraction, text).replace("+00:00", "Z")


def _to_key(value: object) -> bytes:
    """Write a UUID or a time as its text, and 7.0 as 7, so that they meet their equals."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    elif isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC)
    if not (data := _to_sorted_json(value)).startswith(b'"'):
        return data
    text: str = msgspec.json.decode(data)
    is_time = isinstance(value, datetime) or type(value).__name__ == "datetime64"
    return (time_key(text) if is_time else text).encode()


def _as_it_is(value: Any) -> Any:
    return value


class FieldEncoder:
    """Makes the bytes of values, or of keys. A key's bytes do not depend on the codec."""

    def __init__(self, role: Literal["value", "key"], codec: Codec = "json") -> None:
        self.codec = codec
        self._role = role
        self._json = to_json if role == "value" else _to_key
        self._by_type: dict[type, Callable[[Any], bytes]] = {}

    def encode(self, value: object) -> bytes | None:
        """Return bytes that no later change to `value` affects."""
        try:
            encode = self._by_type.get(type(value)) or self._choose(type(value))
            data = encode(value)
            if encode is self._json:
                if data.partition(b"null")[1]:  # The cheapest search.
                    _check_finite(value)
                if "attr" in sys.modules and data.rfind(b"{") > 0:  # It may have an inner object.
                    check_inner_attributes(value, in_keys=False)
            elif encode is to_msgpack and "attr" in sys.modules:
                check_inner_attributes(value, in_keys=True)
        except RecursionError:
            raise self._refusal(value, "it contains itself, or nests too deep") from None
        except (TypeError, ValueError, OverflowError, BufferError, msgspec.EncodeError) as cause:
            raise self._refusal(value, cause) from cause
        return data

    def _refusal(self, value: object, cause: object) -> InvalidRecordError:
        return InvalidRecordError(f"invalid {self._role} of type {name_of(type(value))}: {cause}")

    def _choose(self, kind: type) -> Callable[[Any], bytes]:
        encode: Callable[[Any], bytes]
        if kind is bytes or kind is type(None):
            encode = _as_it_is
        elif issubclass(kind, bytes | bytearray | memoryview):
            encode = bytes
        elif issubclass(kind, str):
            encode = str.encode
        elif issubclass(kind, Enum) and all(isinstance(each.value, str) for each in kind):
            encode = _text_of_member
        elif is_array_type(kind):
            from tailrace._client import arrays

            encode = arrays.encode
        elif isinstance(self.codec, str):
            check_attributes(kind)
            encode = self._json if self.codec == "json" else to_msgpack
            if hasattr(kind, "__pydantic_serializer__"):  # msgspec would take it for a dataclass.
                encode = functools.partial(_encode_model, encode)
        else:
            encode = self._encode_custom
        if len(self._by_type) < MAX_KNOWN_TYPES:
            self._by_type[kind] = encode
        return encode

    def _encode_custom(self, value: object) -> bytes:
        assert not isinstance(self.codec, str)
        data: object = self.codec.encode(value)
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"the codec has returned {name_of(type(data))}, and not bytes")
        return bytes(data)


def _encode_model(encode: Callable[[Any], bytes], model: object) -> bytes:
    return encode(_dump_model(model))


def _text_of_member(member: Enum) -> bytes:
    return str.encode(member.value)


def _essence(kind: Any) -> msgspec.inspect.Type:
    """Describe the type without its metadata, and without None, which needs no decoding."""
    found = msgspec.inspect.type_info(kind)
    if isinstance(found, msgspec.inspect.UnionType):
        others = [each for each in found.types if not isinstance(each, msgspec.inspect.NoneType)]
        found = found if others[1:] else others[0]
    return found.type if isinstance(found, msgspec.inspect.Metadata) else found


def _is_text(essence: msgspec.inspect.Type) -> bool:
    if isinstance(essence, msgspec.inspect.EnumType):
        return all(isinstance(each.value, str) for each in essence.cls)
    if isinstance(essence, msgspec.inspect.LiteralType):
        return all(isinstance(each, str) for each in essence.values)
    return isinstance(essence, msgspec.inspect.StrType)


class FieldDecoder:
    """`decode` makes an object of that type from bytes, or raises any exception."""

    def __init__(self, option: str, kind: Any, codec: Codec = "json") -> None:
        import msgspec.inspect

        self.name, self._is_key = name_of(kind), option == "key_type"
        self.takes_views = False
        """Whether `decode` makes a view of what it is given, and takes a `memoryview`."""
        try:
            self.decode: Decode = self._choose(Any if kind is object else kind, codec)
        except (TypeError, NameError, msgspec.MsgspecError) as cause:
            raise InvalidArgumentError(f"{option} cannot be {self.name}: {cause}") from None

    def _choose(self, kind: Any, codec: Codec) -> Decode:
        essence = _essence(kind)
        own_class: Any = getattr(essence, "cls", None)
        own_class = getattr(own_class, "__origin__", own_class)
        is_model = hasattr(own_class, "__pydantic_validator__")
        if isinstance(essence, msgspec.inspect.BytesType):
            return _as_it_is
        if isinstance(essence, msgspec.inspect.ByteArrayType | msgspec.inspect.MemoryViewType):
            return lambda data: msgspec.convert(data, kind)
        if _is_text(essence) or (self._is_key and type(essence).__name__ in _TEXT_KEYS):
            return (
                bytes.decode if kind is str else lambda data: msgspec.convert(data.decode(), kind)
            )
        if is_array_type(own_class):
            from tailrace._client import arrays

            self.takes_views = True
            return arrays.decode
        if not isinstance(codec, str):
            return lambda data: _as_type(codec.decode(data), kind)
        if isinstance(essence, msgspec.inspect.CustomType) and not is_model:
            raise TypeError(
                "give a type such as dict, str, a dataclass, a Struct, or an attrs or pydantic "
                "model, or give a `codec` that makes it"
            )
        if is_model:
            validator = validator_of(own_class)
            if codec == "json":
                return functools.partial(validator.validate_json, by_name=True, by_alias=True)
            return lambda data: _from_plain(own_class, msgspec.msgpack.decode(data))
        module = msgspec.json if codec == "json" else msgspec.msgpack
        decode: Decode = module.Decoder(kind, dec_hook=_from_plain).decode
        return decode


def _as_type(value: object, kind: Any) -> object:
    return value if type(value) is kind else msgspec.convert(value, kind, dec_hook=_from_plain)
