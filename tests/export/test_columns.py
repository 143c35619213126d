import contextlib
import json
import os

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from broker.export import json_columns
from broker.export.rows import Rows
from tailrace import InvalidRecordError
from tailrace._records import layout
from tailrace._records.columns import read_columns
from tailrace._records.compression import Inflater
from tests.support import kafka_batch

INFLATER = Inflater()
blobs = st.none() | st.binary(max_size=20)
headers = st.lists(st.tuples(st.text(max_size=4), blobs), max_size=3)
batches = st.lists(
    st.tuples(
        st.lists(st.tuples(st.integers(0, 2**40), blobs, blobs, headers), max_size=4),
        st.integers(0, len(layout.CODECS) - 1),
        st.booleans(),
    ),
    min_size=1,
    max_size=4,
)


def stamped(rows, codec, offset):
    batch = bytearray(kafka_batch(rows, codec))
    layout.stamp(batch, offset, 1)
    return batch


def lots(data, offset, stop):
    while data and offset < stop:
        batch, offset, data = read_columns(memoryview(data), "t", 0, range(offset, stop), INFLATER)
        yield batch, offset


@given(batches, st.integers(0, 5), st.integers(1, 20))
def test_columns_hold_the_records_in_range_and_no_markers(built, start, count):
    data, expected, offset = bytearray(), [], 0
    for records, codec, marker in built:
        batch = stamped(records, codec, offset)
        layout.set_attributes(batch, layout.CONTROL if marker else 0)
        data += batch
        expected += [] if marker else [(offset + n, *row) for n, row in enumerate(records)]
        offset += max(1, len(records))
    rows, reached = Rows(), None
    for batch, reached in lots(data, start, start + count):  # noqa: B007
        rows.add(batch)
    table = rows.take()
    table.validate(full=True)
    table = table.set_column(2, "timestamp", table["timestamp"].cast(pa.int64()))
    found = [
        (*list(row.values())[1:-1], [(each["name"], each["value"]) for each in row["headers"]])
        for row in table.to_pylist()
    ]
    assert found == [row for row in expected if start <= row[0] < start + count]
    assert reached == min(max(start, offset), start + count)


def test_any_damaged_byte_gives_an_error_or_columns_within_the_batch():
    batch, refused = stamped([(5, b"k", b"value", [("h", b"1")])] * 2, 0, 0), 0
    for at in range(len(batch)):
        for byte in (0, 1, 0x7F, 0xFF):
            damaged = memoryview(batch[:at] + bytes([byte]) + batch[at + 1 :])
            refused += 1
            with contextlib.suppress(InvalidRecordError):
                for found, _ in lots(damaged, 0, 10):
                    assert (found.key_starts + found.key_lengths <= len(batch)).all()
                    assert (found.value_starts + found.value_lengths <= len(batch)).all()
                refused -= 1
    assert refused


def test_batches_that_expand_far_come_a_little_at_a_time():
    data = b"".join(stamped([(1, None, bytes(2**20), [])], 4, offset) for offset in range(8))
    assert [(len(batch), reached) for batch, reached in lots(data, 0, 8)] == [
        (1, offset + 1) for offset in range(8)
    ]


def test_a_trickle_keeps_its_order_when_it_is_merged():
    rows = Rows()
    for offset in range(600):
        batch = memoryview(stamped([(1, None, os.urandom(4), [])], 0, offset))
        rows.add(next(lots(batch, offset, offset + 1))[0])
    assert rows.take()["offset"].to_pylist() == list(range(600))


def as_columns(values, known=None):
    array = pa.array([b"{}", *values], pa.large_binary())[1:]
    fields, notes = json_columns.learn(iter([array]), known or {})
    columns = json_columns.extract(array, fields)
    return {name: column.to_pylist() for name, column in zip(fields, columns, strict=True)}, notes


scalars = (
    st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
)
documents = st.recursive(
    st.none() | scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(documents, st.booleans(), st.sampled_from([None, 2]))
def test_a_field_comes_out_as_python_reads_it(document, escaped, indent):
    value = json.dumps({"é": document, "z": 1}, ensure_ascii=escaped, indent=indent).encode()
    columns, _ = as_columns([value])
    (found,) = columns.get("é", [None])
    assert (json.loads(found) if isinstance(document, list | dict) else found) == document
    assert columns["z"] == [1]


@settings(max_examples=500)
@given(st.integers(0, 60), st.integers(0, 2), st.text('{}[]",:\\ue0-. ', max_size=2))
def test_a_value_has_columns_only_if_python_finds_it_valid(at, cut, inserted):
    whole = '{"a":[1,{"b":-0.5e+1},[],{}],"c":"\\u00e9\\n","d":false,"e":null}'
    text = whole[:at] + inserted + whole[at + cut :]
    try:
        pairs = json.loads(text, object_pairs_hook=list)
        expected = {name for name, field in pairs if field is not None}
    except ValueError:
        expected = set()
    columns, _ = as_columns([text.encode()])
    assert set(columns) == {name for name in expected if name.isprintable()}


def test_odd_values_cost_only_their_own_cells():
    deep = b'{"n":1,"d":' + b"[" * 100 + b"]" * 100 + b"}"
    values = [None, b"", b"[1]", b'{"n":1}{"n":2}', b'{"n":1,"s":"\xff"}', deep]
    values += [b'{"n":"1"}', b'{"n":1.5}', b'{"n":9223372036854775808}', b'{"n":1,"n":null}']
    values += [b'{"n":1,"n":2}', b'{"n":-9223372036854775808}', b'{"n":-0,"N":3}']
    columns, notes = as_columns(values, {"n": "integer"})
    assert columns == {"n": [None] * 10 + [2, -(2**63), 0]}
    assert len(notes) == 2
    assert as_columns([None, None], {"n": "integer"})[0] == {"n": [None, None]}
    assert as_columns([b'{"x":1,"s":"\\ud800"}', b'{"x":1e999}'])[0] == {
        "x": [1.0, float("inf")],
        "s": ["\ufffd", None],
    }


def test_the_number_of_columns_is_bounded():
    columns, notes = as_columns([b'{"f%d":1}' % number for number in range(300)])
    assert len(columns) == json_columns.MAX_FIELDS
    assert notes == {"JSON fields after the first 200 get no column"}
