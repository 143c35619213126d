"""Turns a table into records, a bounded number of rows at a time."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import pyarrow as pa

from tailrace._client import table_cells, table_pandas
from tailrace._client.codecs import FieldEncoder, name_of, time_key, to_msgpack
from tailrace._client.table_json import json_rows
from tailrace._protocol.errors import InvalidArgumentError, InvalidRecordError
from tailrace._protocol.limits import MIB

_CHUNK_ROWS, _CHUNK_BYTES = 16_384, 2 * MIB
_IN_MEMORY = ("pandas", "polars", "pyarrow")


class EncodedRows(NamedTuple):
    values: list[Any]
    keys: list[Any] | None


class TableWriter:
    """A table in memory is checked whole before its first chunk, and a stream chunk by chunk."""

    def __init__(
        self, table: object, key: str | None, values: FieldEncoder, keys: FieldEncoder
    ) -> None:
        if not hasattr(table, "__arrow_c_stream__"):
            raise InvalidArgumentError(
                f"send_table takes an Arrow, pandas or Polars table, not {name_of(type(table))}; "
                "collect a lazy frame first, and give a list of objects to send_many"
            )
        try:
            stream = pa.RecordBatchReader.from_stream(_prepared(table))
        except (pa.ArrowException, ValueError, OverflowError) as cause:
            advice = "; use to_frame()" if hasattr(table, "to_frame") else ""
            raise InvalidRecordError(f"the table has no Arrow form: {cause}{advice}") from cause
        self._names = [name for name in stream.schema.names if not table_pandas.is_stand_in(name)]
        if not self._names or len(set(self._names)) < len(self._names):
            raise InvalidRecordError(f"a table needs columns with distinct names: {self._names}")
        if key is not None and key not in self._names:
            raise InvalidArgumentError(f"key must name one of the columns {self._names}: {key!r}")
        self._key, self._values, self._keys = key, values, keys
        self._row_type = table_cells.row_type(dict.fromkeys(self._names, Any))
        self._taken_rows = 0
        for name in self._names:
            with _naming(name):
                table_cells.stored_type(stream.schema.field(name).type)
        batches: Iterable[pa.RecordBatch] = map(self._check, stream)
        if type(table).__module__.partition(".")[0] in _IN_MEMORY and hasattr(table, "shape"):
            batches = list(batches)
        self._slices = (each for batch in batches for each in _slices(batch))

    def _check(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        check = functools.partial(table_cells.check_leaf, is_json=self._values.codec == "json")
        for name in self._names:
            with _naming(name):
                table_cells.to_stored(batch.column(name), check)
        return batch

    def next_chunk(self) -> EncodedRows | None:
        if (batch := next(self._slices, None)) is None:
            return None
        columns = [table_cells.to_stored(batch[n], table_cells.store_leaf) for n in self._names]
        values, keys = self._encode(columns), None
        if self._key is not None:
            plain = table_cells.to_list(columns[self._names.index(self._key)])
            if _holds_times(batch[self._key].type):
                plain = [each and time_key(each) for each in plain]
            keys = list(map(self._keys.encode, plain))
        self._taken_rows += len(values)
        return EncodedRows(values, keys)

    def _encode(self, columns: list[pa.Array]) -> list[Any]:
        codec = self._values.codec
        if codec == "json":
            return json_rows(self._names, columns)
        cells = list(map(table_cells.to_list, columns))
        if codec == "msgpack" and self._row_type:
            return list(map(to_msgpack, map(self._row_type, *cells)))
        rows = (dict(zip(self._names, row, strict=True)) for row in zip(*cells, strict=True))
        return list(map(to_msgpack if codec == "msgpack" else self._values.encode, rows))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if error and self._taken_rows:
            error.add_note(f"Up to the first {self._taken_rows:,} rows of the table were sent.")


def _holds_times(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_timestamp(kind) or pa.types.is_time(kind))


def _prepared(table: Any) -> object:
    """Keep what the frame's own conversion to Arrow would drop, or refuse it."""
    library = {kind.__module__.partition(".")[0] for kind in type(table).__mro__}
    if not hasattr(type(table), "columns"):
        return table
    if "polars" in library:
        for name in (name for name, kind in table.schema.items() if str(kind) == "Object"):
            raise ValueError(f"column {name!r} holds Python objects; cast it to text")
    elif "pandas" in library:
        return table_pandas.to_arrow(table)
    return table


@contextlib.contextmanager
def _naming(column: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, pa.ArrowException) as cause:
        raise InvalidRecordError(f"invalid column {column!r}: {cause}") from None


def _slices(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    row_bytes = max(1, batch.nbytes // max(1, len(batch)))
    step = max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // row_bytes))
    return (batch.slice(start, step) for start in range(0, len(batch), step))
