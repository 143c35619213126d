"""The form that each Arrow type takes in a record, and the way back. No value changes.

JSON has no times, decimals or bytes. So a time or a duration is ISO 8601 text, to the nanosecond,
a decimal or a UUID is text, and bytes are base64. A map is a list of keys and values.
"""

import re
import sys
from collections.abc import Callable, Mapping
from decimal import Decimal
from fractions import Fraction
from functools import partial
from typing import Any, TypedDict
from uuid import UUID

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

MAX_DEPTH = 64
_TEXT = pa.large_string()
_PYTHON_TYPES = {pa.bool_(): bool, pa.float64(): int | float, pa.large_binary(): bytes, _TEXT: str}
_PLAIN_NAME = re.compile(r'[^"\\\x00-\x1f]*')
_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_DURATION = re.compile(r"(-)?P(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+(?:\.\d+)?)S)?)?")
_REFUSED_EXTENSIONS = {
    "pandas.period": "a period in a record would lose its unit; use a timestamp, or text",
    "pandas.interval": "an interval in a record would not say which end is closed; use astype(str)",
}
_Leaf = Callable[[pa.Array, pa.DataType], pa.Array]


def _is_any(kind: pa.DataType, *names: str) -> bool:
    return any(getattr(types, f"is_{name}")(kind) for name in names)


def _is_list(kind: pa.DataType) -> bool:
    return _is_any(kind, "list", "large_list", "fixed_size_list", "map")


def is_binary(kind: pa.DataType) -> bool:
    return _is_any(kind, "binary", "large_binary", "binary_view", "fixed_size_binary")


def _is_uuid(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.uuid"


def _each(convert: Callable[[Any], object], array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Convert a value at a time, for the types that Arrow has no exact cast for."""
    return pa.array([each if each is None else convert(each) for each in array.to_pylist()], kind)


def _duration_text(digits: int, count: int) -> str:
    seconds, fraction = divmod(abs(count), 10**digits)
    return f"{'-' * (count < 0)}PT{seconds}{f'.{fraction:0{digits}}' if fraction else ''}S"


def _duration_count(digits: int, text: str) -> int:
    if not (found := _DURATION.fullmatch(text)):
        raise ValueError(
            f"{text!r:.100} is no ISO 8601 duration in days, hours, minutes and seconds"
        )
    parts = zip(found.groups("0")[1:], (86_400, 3600, 60, 1), strict=True)
    count = sum(Fraction(part) * seconds for part, seconds in parts) * 10**digits
    if count != int(count):
        raise ValueError(f"{text} is finer than the column's unit")
    return -int(count) if found[1] else int(count)


def _item_type(kind: pa.DataType) -> pa.DataType:
    return pa.struct([kind.key_field, kind.item_field]) if types.is_map(kind) else kind.value_type


def stored_type(kind: pa.DataType, depth: int = 0) -> pa.DataType:
    """Return the type that it has in a record. Raise `TypeError` if there is none."""
    if depth > MAX_DEPTH:
        raise TypeError(f"it nests deeper than {MAX_DEPTH} levels")
    if _is_uuid(kind):
        return _TEXT
    if isinstance(kind, pa.BaseExtensionType):
        if reason := _REFUSED_EXTENSIONS.get(kind.extension_name):
            raise TypeError(reason)
        return stored_type(kind.storage_type, depth)
    if types.is_dictionary(kind):
        return stored_type(kind.value_type, depth)
    if types.is_struct(kind):
        if len({each.name for each in kind}) < kind.num_fields:
            raise TypeError("two fields have the same name")
        return pa.struct([(each.name, stored_type(each.type, depth + 1)) for each in kind])
    if _is_list(kind):
        return pa.list_(stored_type(_item_type(kind), depth + 1))
    if _is_any(kind, "integer", "boolean", "null"):
        return kind
    if types.is_floating(kind):
        return pa.float64()
    texts = "string", "large_string", "string_view", "timestamp", "date", "time", "decimal"
    if is_binary(kind) or _is_any(kind, "duration", *texts):
        return pa.large_binary() if is_binary(kind) else _TEXT
    raise TypeError(f"a record cannot hold the type {kind}; cast it")


def listed_categories(field: pa.Field) -> pa.Array | None:
    """Return the categories of a Polars `Enum`. Refuse any other order, which no record has."""
    kind = field.type
    if types.is_dictionary(kind) and kind.ordered and (polars := sys.modules.get("polars")):
        (own,) = polars.from_arrow(pa.schema([field]).empty_table()).dtypes
        if isinstance(own, polars.Enum):
            return pa.array(own.categories.to_list(), _TEXT)
    _check_unordered(field)
    return None


def _check_unordered(field: pa.Field) -> None:
    if types.is_dictionary(field.type) and field.type.ordered:
        raise TypeError(
            f"{field.name!r} is ordered, but no record has its order; "
            "read it unordered, and then set its categories"
        )
    for index in range(field.type.num_fields):
        _check_unordered(field.type.field(index))


def python_type(stored: pa.DataType) -> Any:
    """Return the type by which msgspec checks a value of that stored type."""
    if types.is_null(stored):
        return None
    kind: Any
    define: Any = TypedDict
    if types.is_struct(stored):
        fields = {each.name: python_type(each.type) for each in stored}
        kind = define("Fields", fields, total=False)
    elif types.is_list(stored):
        kind = list[python_type(stored.value_type)]  # type: ignore[misc]
    else:
        kind = int if types.is_integer(stored) else _PYTHON_TYPES[stored]
    return kind | None


def row_type(fields: Mapping[str, Any]) -> Any:
    """Return a Struct for rows, which is faster than a dict, or None if a name is not plain."""
    if not all(map(_PLAIN_NAME.fullmatch, fields)):
        return None
    names = {f"field{index}": name for index, name in enumerate(fields)}
    typed = [(own, fields[name], None) for own, name in names.items()]
    return msgspec.defstruct("Row", typed, rename=names, gc=False)


def _counts(lists: pa.Array) -> pa.Array:
    """Return the offsets of the lists among their flattened items."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return pa.array(np.concatenate(([0], np.cumsum(lengths))), pa.int64())


def to_stored(array: pa.Array, leaf: _Leaf) -> pa.Array:
    """Return the array as structs and plain lists, with `leaf` applied to what they hold."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType) and not _is_uuid(kind):
        return to_stored(array.storage, leaf)
    if types.is_dictionary(kind):
        return to_stored(array.dictionary.cast(_plain(kind.value_type)).take(array.indices), leaf)
    if types.is_struct(kind) and kind.num_fields:
        children = [to_stored(child, leaf) for child in array.flatten()]
        return pa.StructArray.from_arrays(children, [f.name for f in kind], mask=array.is_null())
    if _is_list(kind):
        lists = array.cast(pa.list_(_item_type(kind))) if types.is_map(kind) else array
        items = to_stored(lists.flatten(), leaf)
        return pa.LargeListArray.from_arrays(_counts(lists), items, mask=lists.is_null())
    return leaf(array, kind)


def to_list(stored: pa.Array) -> list[Any]:
    is_flat = not (stored.null_count or types.is_nested(stored.type))
    items: list[Any] = stored.to_numpy(False).tolist() if is_flat else stored.to_pylist()
    return items


def store_leaf(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if _is_uuid(kind):
        return _each(str, array, _TEXT)
    if types.is_duration(kind):
        return _each(partial(_duration_text, _DIGITS[kind.unit]), array.cast(pa.int64()), _TEXT)
    if not types.is_timestamp(kind):
        return array if types.is_struct(kind) else array.cast(stored_type(kind))
    in_utc = array.view(pa.timestamp(kind.unit)).cast(_TEXT)
    texts = pc.binary_replace_slice(in_utc, 10, 11, "T")
    return pc.binary_replace_slice(texts, 99, 99, "Z") if kind.tz else texts


def check_leaf(array: pa.Array, kind: pa.DataType, *, is_json: bool) -> pa.Array:
    """Raise `ValueError` for a value that would not come back as it is."""
    if is_json and types.is_floating(kind):
        if pc.all(pc.is_finite(array.cast(pa.float64()))).as_py() is False:
            raise ValueError("JSON cannot hold NaN or infinity; use null, or codec='msgpack'")
    elif _is_any(kind, "timestamp", "date") and array.null_count < len(array):
        extremes = pa.array(list(pc.min_max(array).values()), kind)
        if not all(each[:4].isdigit() and each[4] == "-" for each in _texts(extremes, kind)):
            raise ValueError("it has a time outside the years 0 to 9999")
    return array


def _texts(array: pa.Array, kind: pa.DataType) -> list[str]:
    texts: list[str] = store_leaf(array, kind).to_pylist()
    return texts


def from_stored(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Return an array of `stored_type(kind)` as `kind`. Raise `ValueError` if it does not fit."""
    if _is_uuid(kind):
        storage = _each(lambda text: UUID(text).bytes, array, kind.storage_type)
        return pa.ExtensionArray.from_storage(kind, storage)
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, from_stored(array, kind.storage_type))
    if types.is_dictionary(kind):
        plain = from_stored(array, _plain(kind.value_type))
        if isinstance(plain.type, pa.BaseExtensionType) or types.is_nested(plain.type):
            return plain  # Arrow cannot make a dictionary of these.
        encoded = plain.dictionary_encode()
        indexes, values = encoded.indices.cast(kind.index_type), encoded.dictionary
        return pa.DictionaryArray.from_arrays(indexes, values.cast(kind.value_type))
    if types.is_struct(kind) and kind.num_fields:
        children = list(map(from_stored, array.flatten(), [each.type for each in kind]))
        fields = [field.with_type(each.type) for field, each in zip(kind, children, strict=True)]
        return pa.StructArray.from_arrays(children, fields=fields, mask=array.is_null())
    if _is_list(kind):
        counts, items = _counts(array), from_stored(array.flatten(), _item_type(kind))
        if types.is_map(kind):
            bounds = counts.cast(pa.int32())
            return pa.MapArray.from_arrays(bounds, *items.flatten(), kind, mask=array.is_null())
        return pa.LargeListArray.from_arrays(counts, items, mask=array.is_null()).cast(kind)
    if types.is_time(kind):
        on_a_day = pc.binary_replace_slice(array, 0, 0, "1970-01-01T")
        return on_a_day.cast(pa.timestamp(kind.unit)).cast(kind)
    if types.is_duration(kind):
        return _each(partial(_duration_count, _DIGITS[kind.unit]), array, pa.int64()).cast(kind)
    if types.is_decimal(kind):  # Arrow's cast would let too many digits overflow.
        return _each(Decimal, array, kind)
    result = array.cast(kind)
    is_narrowed = types.is_floating(kind) and kind != array.type
    if is_narrowed and pc.is_inf(result.cast(array.type)) != pc.is_inf(array):
        raise ValueError(f"a number is too large for {kind}")
    return result


def _plain(kind: pa.DataType) -> pa.DataType:
    return _TEXT if types.is_string_view(kind) else kind
