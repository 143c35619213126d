"""Splits a cut's records by date, and encodes each date's as a Parquet file."""

from collections.abc import Iterator
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from broker.export import json_columns
from broker.export.ledger import Fields
from tailrace._limits import MIB
from tailrace._records.arrow import SCHEMA

_DAY_MS = 86_400_000
_FIRST_DATE = date(1970, 1, 1)
_NO_DAY = -1
_NO_DATE = "__HIVE_DEFAULT_PARTITION__"
"""Hive's name for null, which query engines know."""
_GROUP_ROWS, _GROUP_BYTES = 65_536, 16 * MIB


def group_rows(table: pa.Table) -> int:
    """How many rows make a row group, and are worked on at a time."""
    return max(1, min(_GROUP_ROWS, len(table) * _GROUP_BYTES // max(1, int(table.nbytes))))


def by_date(table: pa.Table) -> Iterator[tuple[str, NDArray[np.int64]]]:
    """Each date's folder, and the numbers of its rows in the order of partition and offset."""
    if not len(table):
        return
    days = table["timestamp"].cast(pa.int64()).fill_null(_NO_DAY * _DAY_MS).to_numpy() // _DAY_MS
    order = np.lexsort((table["partition"].to_numpy(), days))
    for rows in np.split(order, np.flatnonzero(np.diff(days[order])) + 1):
        day = int(days[rows[0]])
        yield f"date={_NO_DATE if day == _NO_DAY else _FIRST_DATE + timedelta(day)}", rows


def encode(table: pa.Table, rows: NDArray[np.int64], fields: Fields) -> memoryview:
    schema = pa.schema([*SCHEMA, *json_columns.schema(fields)])
    sink, step = pa.BufferOutputStream(), group_rows(table)
    with pq.ParquetWriter(sink, schema, compression="zstd", write_page_checksum=True) as writer:
        for start in range(0, len(rows), step):
            group = table.take(rows[start : start + step])
            extra = json_columns.extract(group["value"].combine_chunks(), fields)
            writer.write_table(pa.Table.from_arrays([*group.columns, *extra], schema=schema))
    return memoryview(sink.getvalue()).cast("B")
