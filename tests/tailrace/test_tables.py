"""`send_table` and `read_table`."""

import asyncio
import datetime
import json
import math
import uuid
import zlib
from decimal import Decimal

import duckdb
import msgspec
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import tailrace
from tailrace import aio
from tests.support import produce, records, values

NANOSECONDS = 1_900_000_000_123_456_789
NOON = datetime.datetime(2030, 1, 1, 12)
EVENT = pa.struct([("at", pa.timestamp("ns", "UTC")), ("tags", pa.list_(pa.binary()))])
TABLE = pa.table(
    {
        "signed": pa.array([-(2**63), 2**53 + 1, None]),
        "unsigned": pa.array([2**64 - 1, 0, None], pa.uint64()),
        "double": pa.array([0.1 + 0.2, 5e-324, None]),
        "single": pa.array([0.1, -0.0, None], pa.float32()),
        "flag": pa.array([True, False, None]),
        'a "text"\n': pa.array(['é"\n\\', "", None]),
        "like a time": pa.array(["2030-01-01", "007", None], pa.string_view()),
        "zoned": pa.array([NANOSECONDS, -1, None], pa.timestamp("ns", "Europe/Paris")),
        "naive": pa.array([1, 0, None], pa.timestamp("s")),
        "date": pa.array([datetime.date(1, 1, 1), datetime.date(9999, 12, 31), None]),
        "time": pa.array([1, 86_399_999_999_999, None], pa.time64("ns")),
        "duration": pa.array([-1, 2**62, None], pa.duration("ns")),
        "decimal": pa.array([Decimal("1234567890123456789.010"), 0, None], pa.decimal128(30, 3)),
        "bytes": pa.array([b"\xff\0", b"", None]),
        "uuid": pa.array([uuid.UUID(int=1).bytes, bytes(16), None], pa.uuid()),
        "category": pa.array(["a", "a", None]).dictionary_encode(),
        "list": pa.array([[2**62 + 1, None], [], None]),
        "pair": pa.array([[1, 2], [3, 4], None], pa.list_(pa.int8(), 2)),
        "map": pa.array([[(1, "a")], [], None], pa.map_(pa.int32(), pa.string())),
        "event": pa.array([{"at": NANOSECONDS, "tags": [b"x", None]}, {}, None], EVENT),
        "nothing": pa.nulls(3),
    }
)


def send(url, topic, table, codec="json", **options):
    with tailrace.Producer(url, codec=codec) as producer:
        return producer.send_table(topic, table, **options).result()


def read(url, topic, schema=None, **options):
    with tailrace.Consumer(url, topic, **options) as consumer:
        return consumer.read_table(schema)


@pytest.mark.parametrize("codec", ["json", "msgpack"])
@pytest.mark.parametrize("table", [TABLE, TABLE.slice(1).drop_columns('a "text"\n')], ids=len)
def test_every_type_comes_back_exact_with_its_schema(url, topic, table, codec):
    assert send(url, topic, table, codec).count == len(table)
    back = read(url, topic, table.schema, codec=codec)
    assert [name for name in table.column_names if back[name] != table[name]] == []
    assert back.schema == table.schema


@pytest.mark.parametrize("text", ["plain é", 'a "quote"', "back\\slash", "line\nend", "", None])
def test_a_table_is_stored_as_the_same_bytes_as_its_rows(url, topic, text):
    numbers = {"whole": 1.0, "large": 1e22, "zero": -0.0, "least": -(2**63), "none": None}
    rows = [
        {'na"me': each, **numbers, "flag": flag, "count": count, "nested": [{"text": each}]}
        for each, flag, count in (("\0", True, 1), ("first", None, 2), (text, False, None))
    ]
    with tailrace.Producer(url) as producer:
        producer.send_table(topic, pa.Table.from_pylist(rows).slice(1))
        producer.send_many(topic, rows[1:])
    stored = values(url, topic)
    assert (len(stored), stored[:2]) == (4, stored[2:])


def test_without_a_schema_the_columns_are_the_exports_and_no_value_changes(url, topic):
    send(url, topic, TABLE, key="signed")
    back = read(url, topic).drop_columns("timestamp")
    first, _, last = back.to_pylist()
    assert back.column_names[:5] == ["partition", "offset", "key", "value", "headers"]
    assert back["value_signed"] == TABLE["signed"]
    assert back["value_double"] == TABLE["double"]
    assert (first["key"], last["key"]) == (b"-9223372036854775808", None)
    assert first["value_unsigned"] == str(2**64 - 1)
    assert first["value_zoned"] == "2030-03-17T17:46:40.123456789Z"
    assert first["value_decimal"] == "1234567890123456789.010"
    assert json.loads(first["value_list"]) == [2**62 + 1, None]
    assert {value for name, value in last.items() if name.startswith("value_")} == {None}


def test_pandas_polars_and_duckdb_tables_are_read_as_objects_too(url, topic):
    at = datetime.datetime(2030, 1, 2, 3, 4, 5, 6, datetime.UTC)
    data = {"id": [1, 2], "at": [at, at], "name": ["a", None]}
    frame = pl.DataFrame(data).with_columns(pl.col("name").cast(pl.Categorical))
    send(url, topic, frame, key="name")
    assert pl.from_arrow(read(url, topic, frame.schema.to_arrow())).equals(frame)
    send(url, topic, pd.DataFrame(data), key="name")
    send(url, topic, duckdb.sql("select * from frame"), key="name")
    rows = [{"id": 1, "name": "a"}, {"id": 2, "name": None}]
    expected = [(row["name"], row | {"at": "2030-01-02T03:04:05.000006Z"}) for row in rows]
    found = records(url, topic, value_type=dict, key_type=str)
    assert [(r.key, r.value) for r in found] == expected * 3


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (pa.table({"x": [0.0] * 50_000 + [math.nan]}), "column 'x': JSON cannot hold NaN"),
        (pl.DataFrame({"x": [[{"y": math.inf}]]}), "column 'x': JSON cannot hold NaN"),
        (pa.table({"x": pa.array([2**40], pa.timestamp("s"))}), "outside the years"),
        (pa.table({"x": pa.nulls(1, pa.month_day_nano_interval())}), "cannot hold the type"),
        (pa.table([[1], [2]], ["x", "x"]), "distinct names"),
        (pd.DataFrame({"x": [1, "a"]}), "no Arrow form"),
        (pl.DataFrame({"x": [uuid.UUID(int=1)]}), "'x' holds Python objects"),
        (pd.DataFrame({"x": pd.period_range("2030-01", periods=1, freq="M")}), "lose its unit"),
        (pd.DataFrame({"x": [1]}, pd.Index([2], name="x")), "index differs from its column 'x'"),
        (pd.DataFrame({"x": pd.cut([1, 9], [0, 5, 10])}), "which end is closed"),
        (pd.DataFrame({"x": [NOON.date(), NOON]}), "'x' has values that would change as date32"),
        (pd.DataFrame({"x": [NOON, NOON.replace(tzinfo=datetime.UTC)]}), "would change"),
        (pd.DataFrame({"x": [pd.Timestamp(NANOSECONDS)]}, dtype=object), "would change"),
        (pd.DataFrame({"x": ["a", b"b"]}), "would change as binary"),
        (pd.Series([1]), "to_frame"),
        ([{"x": 1}], "not list; "),
    ],
    ids=range(16),
)
def test_a_table_that_cannot_be_encoded_stores_nothing(url, admin, topic, table, words):
    admin.create_topic(topic)
    with pytest.raises(tailrace.TailraceError, match=words):
        send(url, topic, table)
    assert values(url, topic) == []


def test_a_stream_that_fails_says_how_much_was_sent(url, topic):
    table = pa.concat_tables([pa.table({"x": [1.0, 2.0]}), pa.table({"x": [math.nan]})])
    with pytest.raises(tailrace.InvalidRecordError) as raised:
        send(url, topic, table.to_reader())
    assert "first 2 rows" in raised.value.__notes__[0]
    assert len(values(url, topic)) == 2


def test_msgpack_keeps_what_json_cannot(url, topic):
    table = pa.table({"x": [math.inf, -math.inf, math.nan]})
    send(url, topic, table, "msgpack")
    assert (
        str(read(url, topic, table.schema, codec="msgpack")["x"].to_pylist()) == "[inf, -inf, nan]"
    )


def test_a_column_that_widens_late_changes_no_earlier_value(url, admin, topic, caplog):
    other = f"{topic}-other"
    produce(url, topic, [{"n": 2**53 + 1, "pad": "x" * 1000}] * 3000)
    produce(url, topic, [{"n": 0.5, "new": True}, b"not json", None])
    produce(url, other, [{"n": 1}])
    table = read(url, [topic, other], fetch_bytes=100_000).sort_by("topic")
    assert table["value_n"].to_pylist() == [str(2**53 + 1)] * 3000 + ["0.5", None, None, "1"]
    assert table["value_new"].null_count == len(table) - 1
    assert table["topic"].to_pylist()[-2:] == [topic, other]
    assert "1 values that are no JSON object" in caplog.text


MISFITS = [b"{", b'{"n": 1.5}', b'{"n": 1} {"n": 2}', b"null", b"[1]", b"", b'{"s": "\xff"}']
MISFITS.append(b'{"x": ' + b"[" * 200_000 + b"]" * 200_000 + b"}")
SCHEMA = pa.schema([("n", pa.int8()), ("s", pa.string())])


def test_a_row_that_does_not_fit_the_schema_goes_to_on_invalid(url, topic):
    produce(url, topic, [{"n": 1}, *MISFITS, None, {"n": 300}, b'{\n"n": 2, "more": 1}'])
    parked = []
    assert read(url, topic, SCHEMA, on_invalid=parked.append)["n"].to_pylist() == [1, 2]
    assert [error.record.value for error in parked] == [*MISFITS, None, b'{"n":300}']
    assert "it is a tombstone" in str(parked[-2])


def test_a_read_that_raises_consumes_nothing_and_the_next_gets_past_the_cause(url, admin, topic):
    produce(url, topic, [{"n": 1}, b"{", {"n": 2}])
    with tailrace.Consumer(url, topic, group=topic) as consumer:
        with pytest.raises(tailrace.InvalidValueError, match="offset 1"):
            consumer.read_table(SCHEMA)
        assert consumer.position(topic, 0) == 0
        assert consumer.read_table(SCHEMA)["n"].to_pylist() == [1, 2]
        consumer.commit()
        assert consumer.read_table().num_rows == 0
    assert admin.describe_group(topic).partitions[0].committed_offset == 3


def test_a_callback_cannot_commit_rows_that_the_caller_has_yet_to_get(url, admin, topic):
    produce(url, topic, [{"n": 1}, b"{"])

    def commit(error):
        with pytest.raises(tailrace.InvalidArgumentError, match="yet to return"):
            consumer.commit(error.record)
        consumer.commit()
        committed.append(admin.describe_group(topic).partitions[0].committed_offset)

    committed = []
    with tailrace.Consumer(url, topic, group=topic, on_invalid=commit) as consumer:
        consumer.read_table(SCHEMA)
    assert committed == [0]


def test_asyncio_sends_and_reads_a_table_of_many_chunks(url, admin, topic):
    admin.create_topic(topic, partitions=3)
    table = pa.table({"n": range(30_000)})

    async def main():
        async with aio.Producer(url) as producer:
            assert (await (await producer.send_table(topic, table[:0]))).count == 0
            assert (await (await producer.send_table(topic, table, key="n"))).count == len(table)
        async with aio.Consumer(url, topic) as consumer:
            return await consumer.read_table(table.schema)

    assert asyncio.run(main()).sort_by("n") == table


def test_a_pandas_index_is_kept_unless_it_only_numbers_the_rows(url, topic):
    frame = pd.DataFrame({"id": [101, 102], "x": [5, 6]})
    for each in (frame.set_index("id"), frame.set_index("id", drop=False), frame):
        send(url, topic, each[:1])
    send(url, topic, frame[["x"]].set_axis(pd.date_range("2030", periods=2, unit="s"))[:1])
    first, last = {"id": 101, "x": 5}, {"index": "2030-01-01T00:00:00", "x": 5}
    assert values(url, topic, value_type=dict) == [first, first, first, last]


@pytest.mark.filterwarnings("ignore:The DataFrame has non-str index name")
def test_an_index_that_repeats_a_column_is_no_conflict(url, topic):
    frame = pd.DataFrame({"id": [101, None], "x": [5, 6]})
    repeating = frame.set_index("id", drop=False)
    for each in (
        repeating.convert_dtypes(),
        repeating.convert_dtypes(dtype_backend="pyarrow"),
        frame.groupby("id", dropna=False).agg({"id": ["count"], "x": ["sum"]}),
        frame.set_axis([0, 1], axis=1).assign(y=1).set_index([1, 0]),
    ):
        assert send(url, topic, each).count == 2


def test_an_unnamed_index_of_integers_may_be_ids_so_it_is_kept(url, topic):
    frame = pd.DataFrame({"cents": {1001: 5, 1007: 6}})
    send(url, topic, frame[:1])
    send(url, topic, frame.reset_index()[1:])
    rows = [{"cents": 5, "index": 1001}, {"index": 1007, "cents": 6, "level_0": 1}]
    assert values(url, topic, value_type=dict) == rows


def test_a_column_of_objects_of_one_kind_is_sent(url, topic):
    zones = [NOON.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=n))) for n in (0, 9)]
    cells = {"d": [NOON.date(), math.nan], "t": [NOON.time(), None], "b": [b"x", pd.NA]}
    send(url, topic, pd.DataFrame(cells | {"naive": [NOON, pd.NaT], "at": zones}, dtype=object))
    nothing = dict.fromkeys([*cells, "naive"])
    assert values(url, topic, value_type=dict)[1] == nothing | {"at": "2030-01-01T03:00:00.000000Z"}


def test_the_reader_is_told_of_a_column_that_no_record_has(url, topic, caplog):
    send(url, topic, pd.DataFrame({"v": [1]}))
    read(url, topic, pa.schema([("w", pa.int64())]))
    assert "fields ['w']" in caplog.text


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(1, 4, name="id"),
        pd.RangeIndex(10, 40, 10),
        pd.Index([7, 3, 4]),
        pd.Index(["a", "b", "c"]),
        pd.MultiIndex.from_arrays([[5, 5, 6], ["a", "b", "a"]], names=[None, "letter"]),
    ],
    ids=range(5),
)
def test_a_frames_schema_gives_each_row_its_own_index_back(url, topic, index):
    frame = pd.DataFrame({"n": [10, 20, 30]}, index)
    send(url, topic, frame[::-1])
    back = read(url, topic, pa.Schema.from_pandas(frame)).to_pandas()
    assert list(back["n"].items()) == list(frame["n"][::-1].items())
    assert back.index.names == index.names


def test_a_frames_schema_adds_no_index_that_repeats_a_column(url, topic):
    send(url, topic, frame := pd.DataFrame({"shop": ["a"]}).set_index("shop", drop=False))
    assert read(url, topic, pa.Schema.from_pandas(frame)).to_pandas()["shop"].to_dict() == {0: "a"}


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Tokyo"])
def test_a_time_is_the_same_key_in_any_unit_and_zone(url, topic, unit, zone):
    times = pd.Series([pd.Timestamp(NOON, tz=zone), pd.Timestamp(NANOSECONDS, tz=zone)])
    frame = pd.DataFrame({"at": times.dt.as_unit(unit)})
    send(url, topic, frame, key="at")
    produce(url, topic, [None] * 2, keys=list(frame["at"]))
    others = [frame["at"][0].to_pydatetime(), *([] if zone else frame["at"].to_numpy()[1:])]
    produce(url, topic, [None] * len(others), keys=others)
    keys = [record.key for record in records(url, topic)]
    assert keys == (keys[:2] * 3)[: len(keys)]


def test_an_ordered_categorical_does_not_come_back_in_a_wrong_order(url, topic):
    frame = pd.DataFrame({"c": pd.Categorical(["hi", "lo"], ["lo", "hi"], ordered=True)})
    send(url, topic, frame)
    ordered = pa.Schema.from_pandas(frame).field("c")
    for field in ordered, pa.field("nested", pa.list_(ordered)):
        with pytest.raises(tailrace.InvalidArgumentError, match="'c' is ordered"):
            read(url, topic, pa.schema([field]))
    listed = pl.Schema({"c": pl.Enum(["lo", "hi"])}).to_arrow()
    assert pl.from_arrow(read(url, topic, listed))["c"].sort().to_list() == ["lo", "hi"]
    produce(url, topic, [{"c": None}, {"c": "mid"}])
    with pytest.raises(tailrace.InvalidValueError, match="'mid' is not among"):
        read(url, topic, listed)


def test_tables_and_objects_agree_on_durations_and_uuids(url, topic):
    row = {"d": datetime.timedelta(-2, 1, 5), "u": uuid.UUID(int=1)}
    table = pa.Table.from_pylist([row])
    send(url, topic, table)
    produce(url, topic, [row])
    kind = msgspec.defstruct("Both", [("d", datetime.timedelta), ("u", uuid.UUID)])
    assert values(url, topic, value_type=kind) == [kind(**row)] * 2
    assert read(url, topic, table.schema).to_pylist() == [row] * 2


def test_a_number_that_its_column_would_change_is_invalid(url, topic):
    kinds = {"f": pa.float32(), "g": pa.float64(), "d": pa.decimal128(38), "t": pa.duration("s")}
    sent = [{"f": 1e300}, {"g": 2**53 + 1}, {"d": str(2**128 + 1)}, {"d": "x"}, {"t": "PT0.5S"}]
    produce(url, topic, [*sent, {"f": 1, "g": 2**53}])
    parked = []
    assert len(read(url, topic, pa.schema(kinds), on_invalid=parked.append)) == 1
    assert [json.loads(error.record.value) for error in parked] == sent


def test_whatever_a_codec_raises_makes_one_row_invalid(url, topic):
    class Zipped:
        encode = staticmethod(lambda value: zlib.compress(json.dumps(value).encode()))
        decode = staticmethod(lambda data: json.loads(zlib.decompress(data)))

    produce(url, topic, [b"junk"])
    send(url, topic, pa.table({"n": [1]}), Zipped())
    parked = []
    assert read(url, topic, SCHEMA, codec=Zipped(), on_invalid=parked.append)["n"].to_pylist() == [
        1
    ]
    assert [error.record.value for error in parked] == [b"junk"]


def test_a_second_read_cannot_take_the_rows_of_one_that_fails(url, topic):
    produce(url, topic, [{"n": 1}, b"{", {"n": 2}])

    async def park(_):
        for read_again in (consumer.read_table, poll):
            with pytest.raises(tailrace.InvalidArgumentError, match="is in read_table"):
                await asyncio.create_task(read_again())
        raise KeyError

    async def poll():
        await asyncio.to_thread(produce, url, topic, [{"n": 3}])
        await consumer.poll(30)

    async def main():
        async with consumer:
            with pytest.raises(KeyError):
                await consumer.read_table(SCHEMA)
            assert consumer.position(topic, 0) == 0

    consumer = aio.Consumer(url, topic, on_invalid=park)
    asyncio.run(main())
