"""A `RecordBatch` as Arrow's. Only `to_arrow` and the export import this, and with it pyarrow."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tailrace._batch import RecordBatch
from tailrace._records.columns import gather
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


def to_arrow(batch: RecordBatch) -> pa.RecordBatch:
    def blobs(starts: NDArray[np.int64], lengths: NDArray[np.int64], kind: pa.DataType) -> pa.Array:
        present = np.packbits(lengths != NULL, bitorder="little")
        buffers = present, *gather(batch.data.data, starts, lengths)
        return pa.Array.from_buffers(kind, len(lengths), list(map(pa.py_buffer, buffers)))

    name_starts, name_lengths, value_starts, value_lengths = batch._headers
    names = blobs(name_starts, name_lengths, pa.large_string())
    headers = [names, blobs(value_starts, value_lengths, pa.large_binary())]
    arrays = [
        pa.array(np.full(len(batch), batch.partition, np.int32)),
        pa.array(batch.offsets.copy()),
        pa.array(batch.timestamps_ms.copy(), _TIMESTAMP, mask=batch.timestamps_ms == NULL),
        blobs(batch.key_starts, batch.key_lengths, pa.large_binary()),
        blobs(batch.value_starts, batch.value_lengths, pa.large_binary()),
        pa.LargeListArray.from_arrays(
            np.concatenate(([0], batch._header_ends)),
            pa.StructArray.from_arrays(headers, fields=list(_HEADER)),
        ),
    ]
    return pa.RecordBatch.from_arrays(arrays, schema=SCHEMA)
