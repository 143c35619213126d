"""The records of the next cut, held as Arrow columns."""

import pyarrow as pa

from tailrace._batch import RecordBatch
from tailrace._records.arrow import SCHEMA

_MAX_LOOSE = 256
"""A trickle comes in tiny tables, whose overhead would outweigh their records. They are merged."""


class Rows:
    def __init__(self) -> None:
        self.size_bytes = 0
        self._merged: list[pa.Table] = []
        self._loose: list[pa.Table] = []

    def add(self, batch: RecordBatch) -> None:
        if batch:
            self._loose.append(pa.Table.from_batches([batch.to_arrow()]))
            self.size_bytes += self._loose[-1].nbytes
        if len(self._loose) == _MAX_LOOSE:
            self._merged.append(pa.concat_tables(self._loose).combine_chunks())
            self._loose = []

    def take(self) -> pa.Table:
        """Remove all the rows, and return them in one chunk."""
        tables = [SCHEMA.empty_table(), *self._merged, *self._loose]
        self.size_bytes, self._merged, self._loose = 0, [], []
        return pa.concat_tables(tables).combine_chunks()
