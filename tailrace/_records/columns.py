"""Turns fetched batches into columns, in the layout of Arrow's large types.

One kernel finds where each record's fields lie, and another copies one field of every record.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tailrace._errors import InvalidRecordError
from tailrace._limits import MIB
from tailrace._records import layout
from tailrace._records.compression import Inflater
from tailrace._records.jit import Bytes, Table, helper, kernel
from tailrace._records.layout import NULL
from tailrace._records.memory import copy, i32, i64, u16
from tailrace._records.validate import open_record
from tailrace._records.varint import read_field, read_varint
from tailrace._records.walk import DAMAGED, batch_bytes

_RUN_BYTES = MIB
_MALFORMED = -1

# The rows of the table of records, and of that of headers. A span takes two: start and length.
_OFFSET, _TIMESTAMP, _HEADERS_END, _KEY, _VALUE, _RECORD_ROWS = 0, 1, 2, 3, 5, 7
_HEADER_NAME, _HEADER_VALUE, _HEADER_ROWS = 0, 2, 4


class Blobs(NamedTuple):
    """Item `i` is `data[bounds[i]:bounds[i + 1]]` if `present[i]`, and otherwise null."""

    present: NDArray[np.bool_]
    bounds: NDArray[np.int64]
    data: NDArray[np.uint8]


class Columns(NamedTuple):
    """Some records of one partition. They share no memory with the batches."""

    offsets: NDArray[np.int64]
    timestamps_ms: NDArray[np.int64]
    keys: Blobs
    values: Blobs
    header_bounds: NDArray[np.int64]
    """Record `i` has the headers from `header_bounds[i]` to before `header_bounds[i + 1]`."""
    header_names: Blobs
    header_values: Blobs


@helper
def _whole_batch_bytes(data: Bytes, at: int) -> int:
    size = batch_bytes(data, at) if len(data) - at >= layout.HEADER_BYTES else DAMAGED
    return size if size <= len(data) - at else DAMAGED


@helper
def _put_span(table: Table, row: int, index: int, at: int, length: int) -> None:
    if index < table.shape[1]:
        table[row, index], table[row + 1, index] = at, length


@kernel
def _plain_bytes(data: Bytes) -> int:
    """The size of the batches before the first compressed one, or _MALFORMED."""
    at = 0
    while at < len(data):
        size = _whole_batch_bytes(data, at)
        if size == DAMAGED:
            return _MALFORMED
        if u16(data, at + layout.ATTRIBUTES_AT) & layout.CODEC_MASK:
            break
        at += size
    return at


@kernel
def _locate(
    data: Bytes, offset: int, stop_offset: int, records: Table, headers: Table
) -> tuple[int, int, int]:
    """Describe the records between those offsets, as far as the tables have room.

    Returns how many there are or _MALFORMED, how many headers they have, and the offset after
    the last batch.
    """
    count = header_count = end = 0
    next_offset = offset
    while end < len(data):
        batch_at, size = end, _whole_batch_bytes(data, end)
        if size == DAMAGED:
            return _MALFORMED, 0, 0
        end += size
        base_offset = i64(data, batch_at + layout.BASE_OFFSET_AT)
        base_timestamp = i64(data, batch_at + layout.BASE_TIMESTAMP_AT)
        next_offset = base_offset + i32(data, batch_at + layout.LAST_OFFSET_DELTA_AT) + 1
        marker = u16(data, batch_at + layout.ATTRIBUTES_AT) & layout.CONTROL
        stop = end if marker else batch_at + layout.HEADER_BYTES
        while stop < end:
            timestamp_delta, offset_delta, at, stop = open_record(data, stop, end)
            key_at, key_length, at = read_field(data, at, stop)
            value_at, value_length, at = read_field(data, at, stop)
            own_headers, at = read_varint(data, at, stop)
            if at > stop or not 0 <= own_headers <= stop - at:
                return _MALFORMED, 0, 0
            if not offset <= base_offset + offset_delta < stop_offset:
                continue
            for _ in range(own_headers):
                name_at, name_length, at = read_field(data, at, stop)
                content_at, content_length, at = read_field(data, at, stop)
                if at > stop or name_length == NULL:
                    return _MALFORMED, 0, 0
                _put_span(headers, _HEADER_NAME, header_count, name_at, name_length)
                _put_span(headers, _HEADER_VALUE, header_count, content_at, content_length)
                header_count += 1
            _put_span(records, _KEY, count, key_at, key_length)
            _put_span(records, _VALUE, count, value_at, value_length)
            if count < records.shape[1]:
                records[_OFFSET, count] = base_offset + offset_delta
                records[_TIMESTAMP, count] = base_timestamp + timestamp_delta
                records[_HEADERS_END, count] = header_count
            count += 1
    return count, header_count, next_offset


@kernel
def _gather(data: Bytes, table: Table, row: int, out: Bytes) -> int:
    out_at = 0
    for index in range(table.shape[1]):
        if table[row + 1, index] > 0:
            out_at = copy(out, out_at, data, table[row, index], table[row + 1, index])
    return out_at


def _blobs(data: Bytes, table: Table, row: int) -> Blobs:
    lengths = table[row + 1]
    bounds = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(np.maximum(lengths, 0), out=bounds[1:])
    out = np.empty(bounds[-1], np.uint8)
    _gather(data, table, row, out.data)
    return Blobs(lengths != NULL, bounds, out)


def _tables(records: int, headers: int) -> tuple[Table, Table]:
    return np.empty((_RECORD_ROWS, records), np.int64), np.empty((_HEADER_ROWS, headers), np.int64)


def _malformed(offset: int) -> InvalidRecordError:
    return InvalidRecordError(f"a batch at or after offset {offset} is malformed")


def read_columns(
    batches: memoryview, offset: int, stop_offset: int, inflater: Inflater
) -> Iterator[tuple[Columns, int]]:
    """The records from `offset` to before `stop_offset`, each lot with the offset to go on from.

    However far the batches expand, no more than a MiB and one batch is inflated at a time.
    """
    while batches and offset < stop_offset:
        run = bytearray()
        while batches and len(run) < _RUN_BYTES:
            size = _plain_bytes(batches)
            if size == _MALFORMED:
                raise _malformed(offset)
            if size:
                run += batches[:size]
            else:
                size = layout.read_header(batches).length + layout.UNCOUNTED_BYTES
                run += inflater.inflate(batches[:size])
            batches = batches[size:]
        count, header_count, next_offset = _locate(run, offset, stop_offset, *_tables(0, 0))
        if count == _MALFORMED:
            raise _malformed(offset)
        records, headers = _tables(count, header_count)
        _locate(run, offset, stop_offset, records, headers)
        offset = min(max(offset, next_offset), stop_offset)
        columns = Columns(
            records[_OFFSET].copy(),
            records[_TIMESTAMP].copy(),
            _blobs(run, records, _KEY),
            _blobs(run, records, _VALUE),
            np.concatenate(([0], records[_HEADERS_END])),
            _blobs(run, headers, _HEADER_NAME),
            _blobs(run, headers, _HEADER_VALUE),
        )
        yield columns, offset
