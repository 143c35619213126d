"""Makes batches of packed rows, for the Python producer and on behalf of plain clients."""

from typing import NamedTuple

import numpy as np

from tailrace._errors import InvalidRecordError
from tailrace._limits import MAX_PACKED_RECORDS
from tailrace._records import encode, layout
from tailrace._records.compression import compress
from tailrace._records.hashing import assign_partitions
from tailrace._records.jit import Column
from tailrace._records.rows import PARTITIONERS
from tailrace._wire import Payload

_PLAIN_FIELDS = 4
_ROUTED_FIELDS = 5
_UNLIMITED = 2**62
_IN_ORDER = np.arange(MAX_PACKED_RECORDS, dtype=np.uint32)
_PROBLEMS = {
    encode.NOT_AN_ARRAY: "the payload is not a msgpack array of records",
    encode.TOO_MANY_ROWS: f"{{}} records in one payload are over the limit of {MAX_PACKED_RECORDS}",
    encode.BAD_ROW: "record {} is not a bin value or [value, key, timestamp_ms, headers], "
    "is cut short, or has a timestamp outside the years 1970 to 9999",
    encode.TRAILING_BYTES: "the payload has bytes after its {} records",
}


class Built(NamedTuple):
    partition: int
    batch: memoryview
    """To be sealed before it is sent."""
    rows: Column
    """Which rows it holds, in ascending order."""


class BatchBuilder:
    """Holds the table that the encoding kernels work in. For one thread at a time."""

    seal = staticmethod(encode.seal_batch)

    def __init__(self, compression: str = "none", partitioner: str = PARTITIONERS[0]) -> None:
        self._table = np.empty((MAX_PACKED_RECORDS, encode.COLUMNS), np.int64)
        self._compression = compression
        self._partitioner = PARTITIONERS.index(partitioner)

    def _scan(self, packed: Payload, max_fields: int, now_ms: int) -> tuple[int, int]:
        problem, rows, bound = encode.scan_rows(packed, self._table, max_fields, now_ms)
        if problem:
            raise InvalidRecordError(_PROBLEMS[problem].format(rows))
        if not rows:
            raise InvalidRecordError("the payload has no records")
        return rows, layout.HEADER_BYTES + bound

    def build_one(self, packed: Payload, now_ms: int) -> memoryview:
        """Return one sealed batch of all the rows. Those without a timestamp get `now_ms`."""
        rows, bound = self._scan(packed, _PLAIN_FIELDS, now_ms)
        out = np.empty(bound, np.uint8).data
        _, size = encode.write_batch(packed, self._table, _IN_ORDER, 0, rows, _UNLIMITED, out)
        self.seal(out[:size], layout.NULL, layout.NULL, layout.NULL)
        return out[:size]

    def build(
        self, packed: Payload, now_ms: int, partitions: int, keyless: int, max_bytes: int
    ) -> list[Built]:
        """Sort the rows into partitions and batches. A row over `max_bytes` gets one to itself."""
        rows, bound = self._scan(packed, _ROUTED_FIELDS, now_ms)
        table, order = self._table, _IN_ORDER
        if not assign_partitions(packed, table, rows, partitions, self._partitioner, keyless):
            # A stable sort of 16-bit numbers is a radix sort.
            by_partition = table[:rows, encode.PARTITION].astype(np.uint16)
            order = by_partition.argsort(kind="stable").astype(np.uint32)
        built, first = [], 0
        out = memoryview(b"")
        while first < rows:
            if len(out) < bound:  # Leave room for the headers of the batches to come.
                out = np.empty(bound + layout.HEADER_BYTES * min(rows - first, 256), np.uint8).data
            count, size = encode.write_batch(packed, table, order, first, rows, max_bytes, out)
            batch, out = out[:size], out[size:]
            bound -= size - layout.HEADER_BYTES
            if self._compression != "none":
                batch = compress(batch, self._compression)
            partition = table.item(order.item(first), encode.PARTITION)
            built.append(Built(partition, batch, order[first : first + count]))
            first += count
        return built
