"""The records of the next cut, held as Arrow columns."""

import numpy as np
import pyarrow as pa

from tailrace._records.columns import Blobs, Columns
from tailrace._records.layout import NULL

_HEADER = pa.struct([("name", pa.large_string()), ("value", pa.large_binary())])
_TIMESTAMP = pa.timestamp("ms", "UTC")
SCHEMA = pa.schema(
    [
        pa.field("partition", pa.int32(), nullable=False),
        pa.field("offset", pa.int64(), nullable=False),
        ("timestamp", _TIMESTAMP),
        ("key", pa.large_binary()),
        ("value", pa.large_binary()),
        ("headers", pa.large_list(_HEADER)),
    ]
)
_MAX_LOOSE = 256
"""A trickle comes in tiny tables, whose overhead would outweigh their records. They are merged."""


def _array(blobs: Blobs, kind: pa.DataType) -> pa.Array:
    buffers = np.packbits(blobs.present, bitorder="little"), blobs.bounds, blobs.data
    return pa.Array.from_buffers(kind, len(blobs.present), list(map(pa.py_buffer, buffers)))


def _table(partition: int, columns: Columns) -> pa.Table:
    names = _array(columns.header_names, pa.large_string())
    headers = pa.StructArray.from_arrays(
        [names, _array(columns.header_values, pa.large_binary())], fields=list(_HEADER)
    )
    arrays = [
        pa.array(np.full(len(columns.offsets), partition, np.int32)),
        pa.array(columns.offsets),
        pa.array(columns.timestamps_ms, _TIMESTAMP, mask=columns.timestamps_ms == NULL),
        _array(columns.keys, pa.large_binary()),
        _array(columns.values, pa.large_binary()),
        pa.LargeListArray.from_arrays(columns.header_bounds, headers),
    ]
    return pa.Table.from_arrays(arrays, schema=SCHEMA)


class Rows:
    def __init__(self) -> None:
        self.size_bytes = 0
        self._merged: list[pa.Table] = []
        self._loose: list[pa.Table] = []

    def add(self, partition: int, columns: Columns) -> None:
        if len(columns.offsets):
            self._loose.append(_table(partition, columns))
            self.size_bytes += self._loose[-1].nbytes
        if len(self._loose) == _MAX_LOOSE:
            self._merged.append(pa.concat_tables(self._loose).combine_chunks())
            self._loose = []

    def take(self) -> pa.Table:
        """Remove all the rows, and return them in one chunk."""
        tables = [SCHEMA.empty_table(), *self._merged, *self._loose]
        self.size_bytes, self._merged, self._loose = 0, [], []
        return pa.concat_tables(tables).combine_chunks()
