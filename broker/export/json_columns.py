"""Gives the top-level fields of JSON values columns of their own, beside the raw value.

A field keeps the type that it had in the first cut that held it, so that all files agree.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from broker.export import json_scan as scan
from broker.export.ledger import Fields, FieldType

MAX_FIELDS = 200
_MAX_NAME_LENGTH = 128
_PREFIX = "value_"
_TYPE_OF: dict[int, FieldType] = {
    scan.BOOLEAN: "boolean",
    scan.INTEGER: "integer",
    scan.DOUBLE: "double",
    scan.STRING: "string",
    scan.NESTED: "json",
}
_COLUMNS: dict[FieldType, tuple[pa.DataType, list[int]]] = {
    "boolean": (pa.bool_(), [scan.BOOLEAN]),
    "integer": (pa.int64(), [scan.INTEGER]),
    "double": (pa.float64(), [scan.INTEGER, scan.DOUBLE]),
    "string": (pa.large_string(), [scan.STRING]),
    "json": (pa.large_string(), [scan.NESTED]),
}
"""Each type's column, and the kinds of JSON value that fit in it."""


class _Members(NamedTuple):
    rows: NDArray[np.int64]
    kinds: NDArray[np.int64]
    names: pa.Array
    texts: pa.Array

    def named(self, names: list[str]) -> list[NDArray[np.int64]]:
        """For each name, the indexes of the members that have it."""
        numbers = pc.index_in(self.names, pa.array(names, pa.large_string()))
        numbers = numbers.fill_null(len(names)).cast(pa.uint8()).to_numpy()
        order = np.argsort(numbers, kind="stable")
        return np.split(order, np.searchsorted(numbers[order], range(1, len(names) + 1)))[:-1]


def _members(values: pa.Array) -> _Members:
    _, all_bounds, content = values.buffers()
    bounds = np.frombuffer(all_bounds, np.int64, len(values) + 1, 8 * values.offset)
    data = np.frombuffer(content, np.uint8)[bounds[0] : bounds[-1]]
    table = np.empty((scan.MEMBER_ROWS, np.count_nonzero(data == ord(":")) + 1), np.int64)
    names, texts = np.empty_like(data), np.empty_like(data)
    count = scan.scan_objects(data.data, (bounds - bounds[0])[None], table, names.data, texts.data)

    def strings(row: int, text: NDArray[np.uint8]) -> pa.Array:
        return pa.LargeStringArray.from_buffers(count, pa.py_buffer(table[row]), pa.py_buffer(text))

    return _Members(
        table[scan.ROW, :count],
        table[scan.KIND, :count],
        strings(scan.NAME_BOUND, names),
        strings(scan.TEXT_BOUND, texts),
    )


def learn(lots: Iterator[pa.Array], known: Fields) -> tuple[Fields, set[str]]:
    """Return `known` with the new fields in these values, and notes on what no column takes."""
    fields, notes = dict(known), set()
    folded = {name.lower() for name in fields}  # SQL does not tell `id` from `ID`.
    for members in map(_members, lots):
        for found in pc.unique(members.names.filter(members.kinds != scan.NULL)):
            if (name := found.as_py()) in fields:
                continue
            if len(fields) == MAX_FIELDS:
                notes.add(f"JSON fields after the first {MAX_FIELDS} get no column")
                break
            if name.lower() in folded or len(name) > _MAX_NAME_LENGTH or not name.isprintable():
                notes.add("Some JSON fields get no column, because of their names")
                continue
            own = pc.equal(members.names, found).to_numpy(zero_copy_only=False)
            fields[name] = _TYPE_OF[members.kinds[own & (members.kinds != scan.NULL)][0]]
            folded.add(name.lower())
        for name, indexes in zip(list(fields), members.named(list(fields)), strict=True):
            kinds = members.kinds[indexes]
            if name not in known and fields[name] == "integer" and scan.DOUBLE in kinds:
                fields[name] = "double"
            if not np.isin(kinds, [scan.NULL, *_COLUMNS[fields[name]][1]]).all():
                notes.add(f"Column {_PREFIX}{name} is null where the field has another type")
    return fields, notes


def schema(fields: Fields) -> list[pa.Field]:
    return [pa.field(_PREFIX + name, _COLUMNS[kind][0]) for name, kind in fields.items()]


def extract(values: pa.Array, fields: Fields) -> list[pa.Array]:
    """A column for each field, null where a value lacks it or has it with another type."""
    if not fields:
        return []
    members, columns = _members(values), []
    for kind, indexes in zip(fields.values(), members.named(list(fields)), strict=True):
        arrow_type, fitting = _COLUMNS[kind]
        # Of a name that comes twice in one object the last counts, as in most parsers.
        indexes = indexes[np.diff(members.rows[indexes], append=len(values)) > 0]
        indexes = indexes[np.isin(members.kinds[indexes], fitting)]
        chosen = np.full(len(values), -1)
        chosen[members.rows[indexes]] = indexes
        columns.append(members.texts.take(pa.array(chosen, mask=chosen < 0)).cast(arrow_type))
    return columns
