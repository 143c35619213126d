"""What pandas' own conversion to Arrow would drop or change, above all a frame's index."""

import json
import re
from typing import Any

import numpy as np
import pyarrow as pa

from tailrace._client import table_cells
from tailrace._protocol.errors import InvalidRecordError

is_stand_in = re.compile(r"__index_level_\d+__").fullmatch
"""Whether Arrow has made up this name, for a level that has none or shares a column's."""


def to_arrow(frame: Any) -> pa.Table:
    made = pa.Table.from_pandas(frame.rename_axis(_index_names(frame)), preserve_index=True)
    for (name, column), array in zip(frame.items(), made.columns, strict=False):
        if column.dtype == object and _was_coerced(column, array):
            raise InvalidRecordError(
                f"column {name!r} has values that would change as {array.type}; "
                "give it one type, as with pd.to_datetime"
            )
    return made


def _was_coerced(column: Any, array: pa.ChunkedArray) -> bool:
    """Arrow takes a time for a date, a naive time for one in UTC, and text for bytes."""
    is_suspect = pa.types.is_temporal(array.type) or table_cells.is_binary(array.type)
    return is_suspect and bool(column.dropna().tolist() != array.drop_null().to_pylist())


def _index_names(frame: Any) -> list[object]:
    """Name the levels to keep. Arrow leaves out the others, and any that a column has named."""
    names = list(frame.index.names)
    index = frame.index.set_names([None] * len(names))  # Or a number could be taken for a name.
    for n, name in enumerate(names):
        level = index.get_level_values(n)
        if name is None:
            if level.dtype.kind in "iu" and np.array_equal(level, np.arange(len(level))):
                continue
            names[n] = name = _name_of_level(n, len(names), list(frame.columns))
        if name in list(frame.columns) and not _has_same_values(level, frame[name]):
            raise InvalidRecordError(
                f"the table's index differs from its column {name!r}; rename one of them"
            )
    return names


def _has_same_values(level: Any, column: Any) -> bool:
    """Compare as Python does, so that the kinds of integer and of missing value do not count."""
    one, other = (each.astype(object).to_numpy(na_value=None) for each in (level, column))
    return np.array_equal(one, other)


def _name_of_level(number: int, levels: int, columns: list[Any]) -> str:
    """Name an unnamed level as `reset_index` does."""
    return f"level_{number}" if levels > 1 or "index" in columns else "index"


def with_index_fields(schema: pa.Schema) -> pa.Schema:
    """Have a frame's schema take its index from the fields in which `to_arrow` sends it.

    Arrow describes an even index by its range, and would put that on any rows of the same number.
    """
    if not (described := schema.pandas_metadata):
        return schema
    fields = {each.name: each for each in schema}
    columns = {each["field_name"]: each for each in described["columns"]}
    levels, described["index_columns"] = described["index_columns"], []
    for number, level in enumerate(levels):
        if isinstance(level, dict):
            if (level["name"], level["start"], level["step"]) == (None, 0, 1):
                continue
            column = {"name": level["name"], "pandas_type": "int64", "numpy_type": "int64"}
            field = pa.field("", pa.int64())
        elif is_stand_in(level) and level in fields:
            column, field = columns.pop(level), fields.pop(level)
        else:
            described["index_columns"].append(level)
            continue
        label = column["name"]
        name = _name_of_level(number, len(levels), list(fields)) if label is None else str(label)
        if name not in fields:  # Otherwise the index repeats that column.
            fields[name] = field.with_name(name)
            columns[name] = {"metadata": None} | column | {"field_name": name}
            described["index_columns"].append(name)
    described["columns"] = list(columns.values())
    return pa.schema(fields.values(), schema.metadata | {b"pandas": json.dumps(described)})
