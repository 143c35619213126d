"""Reads requests and writes responses, by kio's schemas, in one form for every version.

A request becomes `Fields`. kio reads each value, but not arrays or record bytes. For an array it
would reserve memory for whatever count a request claims, and abort the process if that fails.
It would also copy the record bytes.
"""

import dataclasses
import functools
import struct
import typing
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from typing import Any, NamedTuple

from kio.index import load_request_schema, load_response_schema
from kio.serial import entity_writer, readers
from kio.serial.errors import SerialError

from tailrace._protocol.errors import ProtocolError
from tailrace._protocol.limits import KIB, MAX_PARTITIONS

Pieces = list[bytearray | memoryview]
"""The pieces of one frame, to be sent in order."""

MAX_ITEMS = 4 * MAX_PARTITIONS
"""The most items in all the arrays of one request together."""
_OLD_CREATE_TOPICS = 19, 1
"""Faust sends this, and kio lacks it. It is the next version without the throttle time."""
_EPOCH = datetime.fromtimestamp(0, UTC)
_HEADER = struct.Struct(">hhi")
_LENGTH = struct.Struct(">i")
_STRING_LENGTH = struct.Struct(">h")
_JOINED_BYTES = 32 * KIB
"""A smaller piece is copied onto the piece before it, to save a system call."""
_FIXED_SIZE = {
    "bool": readers.read_boolean,
    "int8": readers.read_int8,
    "int16": readers.read_int16,
    "int32": readers.read_int32,
    "int64": readers.read_int64,
    "timedelta_i32": readers.read_int32,
    "timedelta_i64": readers.read_int64,
    "uuid": readers.read_uuid,
}


class _LeftOut:
    """Equals the default of any tagged field, so that kio does not write the field."""

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0


class Fields(SimpleNamespace):
    """A request or a response, by kio's field names.

    A request's times are in ms. A response has the fields of all versions.
    """

    throttle_time = timedelta(0)
    current_leader = node_endpoints = diverging_epoch = snapshot_id = _LeftOut()
    topic_config_error_code = zk_migration_ready = _LeftOut()

    def get(self, name: str, default: Any = None) -> Any:
        """Return a field that not every version has."""
        return vars(self).get(name, default)


class Header(NamedTuple):
    key: int
    version: int
    correlation_id: int


class _Decoder:
    def __init__(self, data: memoryview, at: int) -> None:
        self._data = data
        self._at = at
        self._items_left = MAX_ITEMS

    def read(self, reader: Callable[[Any, int], tuple[Any, int]]) -> Any:
        value, size = reader(self._data, self._at)
        self._at += size
        return value

    def length(self, flexible: bool) -> int:
        """Read a length, which is -1 for null."""
        length: int = self.read(readers.read_unsigned_varint if flexible else readers.read_int32)
        length -= flexible
        if not -1 <= length <= len(self._data) - self._at:
            raise ProtocolError(f"a length of {length} does not fit the request")
        return length

    def count(self, count: int) -> range:
        self._items_left -= count
        if self._items_left < 0:
            raise ProtocolError(f"the request has over {MAX_ITEMS:,} items")
        return range(count)

    def view(self, flexible: bool) -> memoryview:
        length = max(0, self.length(flexible))
        self._at += length
        return self._data[self._at - length : self._at]

    def skip_tags(self) -> None:
        for _ in self.count(self.read(readers.read_unsigned_varint)):
            self.read(readers.read_unsigned_varint)
            size = self.read(readers.read_unsigned_varint)
            self._at += size


_Read = Callable[[_Decoder], Any]


def _value_reader(kind: str, flexible: bool, nullable: bool) -> _Read:
    if kind == "records":
        return lambda decoder: decoder.view(flexible)
    if kind == "bytes":
        return lambda decoder: bytes(decoder.view(flexible))
    strings = (
        (readers.read_legacy_string, readers.read_nullable_legacy_string),
        (readers.read_compact_string, readers.read_compact_string_nullable),
    )
    reader: Any = strings[flexible][nullable] if kind == "string" else _FIXED_SIZE[kind]
    return lambda decoder: decoder.read(reader)


def _field_reader(field: "dataclasses.Field[Any]", flexible: bool) -> _Read:
    kind: Any = field.type
    if nullable := type(None) in typing.get_args(kind):
        kind = typing.get_args(kind)[0]
    if hasattr(kind, "__flexible__"):  # It is an entity of its own.
        read = _entity_reader(kind)
        return lambda d: read(d) if not nullable or d.read(readers.read_int8) >= 0 else None
    if typing.get_origin(kind) is not tuple:
        return _value_reader(field.metadata["kafka_type"], flexible, nullable)
    if primitive := field.metadata.get("kafka_type"):
        read_item = _value_reader(primitive, flexible, False)
    else:
        read_item = _entity_reader(typing.get_args(kind)[0])

    def read_array(decoder: _Decoder) -> list[Any] | None:
        if (count := decoder.length(flexible)) < 0:
            return None if nullable else []
        return [read_item(decoder) for _ in decoder.count(count)]

    return read_array


@functools.cache
def _entity_reader(schema: Any) -> _Read:
    flexible = schema.__flexible__
    plain = [field for field in dataclasses.fields(schema) if "tag" not in field.metadata]
    steps = [(field.name, _field_reader(field, flexible)) for field in plain]

    def read_entity(decoder: _Decoder) -> Fields:
        entity = Fields(**{name: read(decoder) for name, read in steps})
        if flexible:
            decoder.skip_tags()
        return entity

    return read_entity


def read_header(frame: memoryview) -> Header:
    if len(frame) < _HEADER.size:
        raise ProtocolError(f"{len(frame)} bytes are too few for a request")
    return Header._make(_HEADER.unpack_from(frame))


@functools.cache
def request_schema(key: int, version: int) -> Any:
    return load_request_schema(key, version + ((key, version) == _OLD_CREATE_TOPICS))


@functools.cache
def response_schema(key: int, version: int) -> Any:
    if (key, version) != _OLD_CREATE_TOPICS:
        return load_response_schema(key, version)
    newer: Any = load_response_schema(key, version + 1)
    (topics,) = (each for each in dataclasses.fields(newer) if each.name == "topics")
    shared = {"__flexible__": False, "__header_schema__": newer.__header_schema__}
    return dataclasses.make_dataclass(newer.__name__, [("topics", topics.type)], namespace=shared)


def read_request(header: Header, frame: memoryview) -> Fields:
    """Decode a request of a supported version, and add its `version` and `client_id`."""
    schema, decoder = request_schema(header.key, header.version), _Decoder(frame, _HEADER.size)
    try:
        client_id = decoder.read(readers.read_nullable_legacy_string)
        if schema.__flexible__:
            decoder.skip_tags()
        request: Fields = _entity_reader(schema)(decoder)
    except (SerialError, ValueError) as cause:
        raise ProtocolError(f"a malformed {schema.__name__}: {cause}") from None
    request.version, request.client_id = header.version, client_id or ""
    return request


def read_embedded(schema: Any, data: bytes) -> Fields | None:
    """Decode a consumer's subscription or assignment. Later versions only append fields."""
    try:
        entity: Fields = _entity_reader(schema)(_Decoder(memoryview(data), 2))
    except (SerialError, ValueError, ProtocolError):
        return None
    return entity


class _Encoder:
    def __init__(self) -> None:
        self._last = bytearray(_LENGTH.size)
        self.pieces: Pieces = [self._last]

    def write(self, data: bytes | memoryview) -> None:
        if len(data) < _JOINED_BYTES:
            self._last += data
        else:
            self._last = bytearray()
            self.pieces += memoryview(data), self._last


class EncodedArray:
    """The items of a response's last array, which its handler encodes a few at a time.

    kio would take many seconds for a million of them, and cannot pause. The response has this as
    `rows`, and leaves the array itself empty.
    """

    def __init__(self, flexible: bool) -> None:
        self._flexible = flexible
        self._tags = b"\0" if flexible else b""
        self._count = 0
        self._pieces = [bytearray()]

    def _length(self, length: int, legacy: struct.Struct) -> bytes:
        return _varint(length + 1) if self._flexible else legacy.pack(length)

    def string(self, text: str) -> bytes:
        data = text.encode()
        return self._length(len(data), _STRING_LENGTH) + data

    def extend(self, items: list[bytes]) -> None:
        """Each item is its fields, without the tagged ones."""
        self._count += len(items)
        last = self._pieces[-1]
        if len(last) >= _JOINED_BYTES:
            self._pieces.append(last := bytearray())
        last += self._tags.join([*items, b""])

    def splice(self, pieces: Pieces) -> Pieces:
        """Return a response's pieces with the rows in place of the empty array at their end."""
        empty = self._length(0, _LENGTH) + self._tags
        head = bytearray(pieces[-1][: -len(empty)]) + self._length(self._count, _LENGTH)
        return [*pieces[:-1], head, *self._pieces, bytearray(self._tags)]


@functools.lru_cache(maxsize=1024)
def _varint(number: int) -> bytes:
    rest, low = divmod(number, 0x80)
    return bytes([low | 0x80]) + _varint(rest) if rest else bytes([low])


def write_response(header: Header, response: Fields) -> Pieces:
    """Large record bytes are pieces of their own, and are not copied."""
    schema: Any = response_schema(header.key, header.version)
    out: Any = _Encoder()
    entity_writer(schema.__header_schema__)(out, header)
    entity_writer(schema)(out, response)
    pieces = list(filter(None, out.pieces))
    if rows := response.get("rows"):
        pieces = list(filter(None, rows.splice(pieces)))
    _LENGTH.pack_into(pieces[0], 0, sum(map(len, pieces)) - _LENGTH.size)
    return pieces


def time_of(ms: int) -> datetime:
    """Return a time as kio writes it."""
    return _EPOCH + timedelta(milliseconds=ms)


def bare_frame(data: bytes) -> Pieces:
    return [bytearray(_LENGTH.pack(len(data)) + data)]
