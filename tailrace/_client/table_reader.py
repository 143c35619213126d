"""Gathers a consumer's batches into one Arrow table, converting them as they come."""

import heapq
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tailrace._client import table_cells, table_pandas
from tailrace._client.codecs import Codec, FieldDecoder, FieldEncoder
from tailrace._client.typed_reader import decode_each, invalid_value
from tailrace._protocol.errors import InvalidArgumentError, InvalidValueError
from tailrace._protocol.json_columns import cells as json_columns
from tailrace._protocol.json_columns.members import Omission
from tailrace._protocol.json_columns.types import Fields
from tailrace._protocol.records.arrow import SCHEMA
from tailrace._protocol.records.batch import RecordBatch
from tailrace._protocol.values import Record

_TOMBSTONE = "it is a tombstone; take those with `on_invalid`, or read without a schema"
_json = FieldEncoder("value")
_log = logging.getLogger("tailrace")


class _TypedRows:
    """Makes rows of a schema. msgspec checks each value, since Arrow would convert some."""

    def __init__(self, schema: pa.Schema, codec: Codec) -> None:
        self._schema = schema
        self._stored = stored = table_cells.stored_type(pa.struct(list(schema)))
        self._categories = list(map(table_cells.listed_categories, schema))
        self._struct = table_cells.row_type(
            {f.name: table_cells.python_type(f.type) for f in stored}
        )
        kind = self._struct or get_args(table_cells.python_type(stored))[0]
        self.decode = FieldDecoder("schema", kind, codec).decode
        self.schema = self.convert([]).schema

    def convert(self, rows: list[Any]) -> pa.RecordBatch:
        if self._struct:
            fields = zip(self._struct.__struct_fields__, self._stored, strict=True)
            stored = [pa.array(list(map(attrgetter(name), rows)), f.type) for name, f in fields]
        else:
            stored = pa.array(rows, self._stored).flatten()
        for column, listed in zip(stored, self._categories, strict=True):
            if (
                listed is not None
                and not pc.all(pc.is_in(column.drop_null(), listed), min_count=0).as_py()
            ):
                raise ValueError(
                    f"{column[0].as_py()!r:.100} is not among the categories of its Enum"
                )
        columns = list(map(table_cells.from_stored, stored, self._schema.types))
        for field, column in zip(self._schema, columns, strict=True):
            if column.null_count and not field.nullable:
                raise ValueError(f"it has no {field.name!r}")
        typed = [f.with_type(each.type) for f, each in zip(self._schema, columns, strict=True)]
        return pa.RecordBatch.from_arrays(columns, schema=pa.schema(typed, self._schema.metadata))


class TableReader:
    """`would_raise` says whether an invalid record ends the read, so that no more are sought."""

    def __init__(
        self,
        schema: pa.Schema | None,
        codec: Codec,
        would_raise: Callable[[InvalidValueError], bool],
    ) -> None:
        self._would_raise = would_raise
        if schema is not None:
            try:
                schema = table_pandas.with_index_fields(pa.schema(schema))
                self._typed_rows = _TypedRows(schema, codec)
            except (TypeError, ValueError, pa.ArrowException) as cause:
                raise InvalidArgumentError(f"schema is no usable Arrow schema: {cause}") from None
        self._schema = schema
        self._decode = None if codec == "json" else FieldDecoder("value_type", object, codec).decode
        self._next_offsets: dict[tuple[str, int], int] = {}
        self._fields: Fields = {}
        self._omitted = Counter[Omission]()
        self._pieces: list[tuple[pa.RecordBatch, dict[str, pa.Array], Fields]] = []
        """Some records, their JSON columns, and the types that the fields had then."""
        self._typed: list[pa.RecordBatch] = []
        self._topics: list[tuple[str, int]] = []
        """The topic and the length of each piece."""

    def add(self, batches: list[RecordBatch]) -> list[InvalidValueError]:
        """Return an error for each record that does not fit the schema, and so has no row."""
        errors = []
        for batch in batches:
            # A partition that was revoked and assigned again repeats some records.
            place = batch.topic, batch.partition
            first = int(np.searchsorted(batch.offsets, self._next_offsets.get(place, 0)))
            if first == len(batch):
                continue
            self._next_offsets[place] = batch.offsets.item(-1) + 1
            records = batch.to_arrow().slice(first)
            if self._schema is None:
                self._pieces.append((records, self._parse(records, self._omitted), self._fields))
                self._topics.append((batch.topic, len(records)))
            else:
                for index, cause in self._convert(records):
                    record = _record(records[index : index + 1], batch.topic)
                    errors.append(invalid_value(record, "value", "row of the schema", cause))
                    if self._would_raise(errors[-1]):
                        return errors
        return errors

    def _as_json(self, values: pa.Array) -> pa.Array:
        if self._decode is None:
            return values
        return pa.array(map(self._transcode, values.to_pylist()), values.type, size=len(values))

    def _transcode(self, value: bytes | None) -> bytes | None:
        assert self._decode
        try:
            return None if value is None else _json.encode(self._decode(value))
        except Exception:  # noqa: BLE001  A codec may raise anything. This is then no JSON.
            return b"?"

    # With the export's columns

    def _parse(self, records: pa.RecordBatch, omitted: Counter[Omission]) -> dict[str, pa.Array]:
        cells, self._fields, left_out = json_columns.parse(
            self._as_json(records["value"]), self._fields
        )
        omitted.update(left_out)
        return dict(zip(self._fields, json_columns.extract(cells, self._fields), strict=True))

    def _widened(self) -> Iterator[pa.RecordBatch]:
        fields, added = self._fields, json_columns.schema(self._fields)
        schema = pa.schema([*SCHEMA, *added])
        self._pieces.reverse()
        while self._pieces:
            records, columns, earlier = self._pieces.pop()
            if any(fields[name] != kind for name, kind in earlier.items()):
                columns = self._parse(records, Counter())
            arrays = [
                columns[name] if name in columns else pa.nulls(len(records), field.type)
                for name, field in zip(fields, added, strict=True)
            ]
            yield pa.RecordBatch.from_arrays([*records.columns, *arrays], schema=schema)

    # With a schema

    def _convert(self, records: pa.RecordBatch) -> Iterator[tuple[int, Exception]]:
        """Keep the rows that fit. Yield the index of each other one, in order, with the cause."""
        values = records["value"].to_numpy(False).tolist()
        rows, failures = decode_each(self._typed_rows.decode, values)
        if records["value"].null_count:
            deleted = {n: ValueError(_TOMBSTONE) for n, each in enumerate(values) if each is None}
            failures = dict(sorted((failures | deleted).items()))
        good = [n for n in range(len(rows)) if n not in failures] if failures else range(len(rows))
        return heapq.merge(
            failures.items(), self._keep([rows[n] for n in good] if failures else rows, good)
        )

    def _keep(self, rows: list[Any], indexes: Sequence[int]) -> Iterator[tuple[int, Exception]]:
        """Convert all of the rows, or else each half, down to the rows at fault."""
        try:
            self._typed.append(self._typed_rows.convert(rows))
        except (ValueError, ArithmeticError, pa.ArrowException) as cause:
            if half := len(rows) // 2:
                yield from self._keep(rows[:half], indexes[:half])
                yield from self._keep(rows[half:], indexes[half:])
            else:
                yield indexes[0], cause

    def finish(self) -> pa.Table:
        if self._schema is not None:
            table = pa.Table.from_batches(self._typed, self._typed_rows.schema)
            empty = [name for name in table.column_names if table[name].null_count == len(table)]
            if empty and len(table):
                _log.warning("no value has any of the schema's fields %s", empty)
            return table
        for omission, count in self._omitted.items():
            _log.warning("read_table has left %s %s in the column 'value'", count, omission.value)
        schema = pa.schema([*SCHEMA, *json_columns.schema(self._fields)])
        table = pa.Table.from_batches(self._widened(), schema)
        if len({topic for topic, _ in self._topics}) > 1:
            names = [pa.repeat(topic, count) for topic, count in self._topics]
            table = table.add_column(0, "topic", pa.chunked_array(names))
        return table


def _record(one: pa.RecordBatch, topic: str) -> Record:
    (row,) = one.drop_columns("timestamp").to_pylist()
    timestamp_ms = one["timestamp"].cast(pa.int64()).fill_null(-1)[0].as_py()
    headers = [(each["name"], each["value"]) for each in row["headers"]]
    place = topic, row["partition"], row["offset"]
    return Record(*place, timestamp_ms, row["key"], row["value"], headers or None)
