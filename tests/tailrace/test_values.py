"""Objects, text and arrays as values and keys."""

import asyncio
import collections
import dataclasses
import datetime
import decimal
import enum
import gc
import io
import json
import pickle
import re
import uuid
import weakref
from typing import Annotated, Any, Literal

import attrs
import msgpack
import msgspec
import numpy as np
import pandas as pd
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kafka import KafkaConsumer, TopicPartition

import tailrace
from tailrace import aio
from tailrace._client import arrays
from tailrace._client.codecs import FieldDecoder, FieldEncoder
from tailrace._client.kernels import kernels
from tests.support import produce, python, records, values, wait_until


class Order(msgspec.Struct):
    id: int
    note: str | None = None


@dataclasses.dataclass
class Point:
    x: float
    at: datetime.datetime


@attrs.define
class Pet:
    name: str


class User(pydantic.BaseModel):
    user_id: uuid.UUID = pydantic.Field(alias="userId")
    balance: Annotated[decimal.Decimal, pydantic.Field(ge=0)]
    score: float = 0.0


class Loose(pydantic.BaseModel):
    written: int = pydantic.Field(0, serialization_alias="w")
    read: int = pydantic.Field(0, validation_alias="r")
    anything: Any = None
    secret: pydantic.SecretStr | None = None


@pydantic.dataclasses.dataclass
class Aliased:
    x: int = pydantic.Field(alias="X")


@attrs.define
class Account:
    _balance: int = 0


class Colour(enum.Enum):
    RED = "red"


USER = User(userId=uuid.UUID(int=7), balance=decimal.Decimal("0.10"))
NOW = datetime.datetime(2030, 1, 2, 3, 4, 5, 678901, datetime.UTC)
TYPED = [
    (Order, Order(2**63 - 1)),
    (Order | None, Order(1, "null")),
    (Point, Point(0.1, NOW)),
    (Pet, Pet("Rex")),
    (User, USER),
    (list[User], [USER, USER]),
    (Loose, Loose(written=1, r=2, anything="*" * 10)),
    (Aliased, Aliased(X=1)),
    (dict, {"a": [1, None, {"é": 2.5}]}),
    (Any, [True, "x"]),
    (int, 0),
    (str, "é\0"),
    (str | None, ""),
    (Literal["on", "off"], "on"),
    (Colour, Colour.RED),
    (bytes, b"\xff"),
]


@pytest.fixture(params=["light", "with kernels"])
def _either_decoder(request):
    if request.param == "with kernels":
        wait_until(kernels.is_ready, 170)


@pytest.mark.parametrize("codec", ["json", "msgpack", msgspec.msgpack])
def test_each_kind_of_value_comes_back_as_its_type(url, topic, codec):
    cases = [
        each
        for each in TYPED
        if isinstance(codec, str) or not re.search("User|Loose", str(each[0]))
    ]
    with tailrace.Producer(url, codec=codec) as producer:
        for _, value in cases:
            producer.send(topic, value)
    for offset, (kind, value) in enumerate(cases):
        with tailrace.Consumer(url, topic, value_type=kind, codec=codec, start=offset) as consumer:
            (record,) = consumer.poll(30, max_records=1)
        assert (record.value, type(record.value)) == (value, type(value))


def test_a_kafka_client_reads_plain_json_msgpack_and_npy(shared_broker, url, topic):
    for codec in ("json", "msgpack"):
        with tailrace.Producer(url, codec=codec) as producer:
            producer.send(topic, Order(7), key="clé", headers={"source": "wéb", "raw": b"\xff"})
    produce(url, topic, [np.eye(2)])
    consumer = KafkaConsumer(bootstrap_servers=shared_broker.bootstrap_servers)
    consumer.assign([TopicPartition(topic, 0)])
    consumer.seek_to_beginning()
    first, second, third = next(consumer), next(consumer), next(consumer)
    consumer.close()
    assert json.loads(first.value) == msgpack.unpackb(second.value) == {"id": 7, "note": None}
    assert first.key == second.key == "clé".encode()
    assert first.headers == [("source", "wéb".encode()), ("raw", b"\xff")]
    assert np.load(io.BytesIO(third.value)).tolist() == [[1, 0], [0, 1]]


def test_send_many_takes_a_mixture_and_copies_each_as_it_is_yielded(url, topic):
    def refilled():
        value = {}
        for value["n"] in range(2):
            yield value

    produce(url, topic, ["a", b"b", None, 1], keys=[7, "7", None, {"b": 1, "a": 2}])
    produce(url, topic, refilled(), headers=[{"h": "x"}, [("h", None)]])
    found = records(url, topic)
    assert [r.value for r in found] == [b"a", b"b", None, b"1", b'{"n":0}', b'{"n":1}']
    assert [r.key for r in found[:4]] == [b"7", b"7", None, b'{"a":2,"b":1}']
    assert [r.headers for r in found[4:]] == [[("h", b"x")], [("h", None)]]


@pytest.mark.parametrize(
    "key", [uuid.UUID(int=1), NOW, NOW.date(), decimal.Decimal("1.50"), 7, "x"], ids=type
)
def test_a_key_has_the_same_bytes_from_send_and_from_a_table(url, topic, key):
    with tailrace.Producer(url) as producer:
        producer.send(topic, b"", key=key)
        producer.send_table(topic, pd.DataFrame({"k": [key, None]}), key="k")
    first, second, _ = records(url, topic)
    assert first.key == second.key == str(key).replace(" ", "T").replace("+00:00", "Z").encode()
    assert records(url, topic, key_type=type(key))[0].key == key


class Crossed(pydantic.BaseModel):
    id: int = pydantic.Field(alias="uuid")
    old_id: int = pydantic.Field(alias="id")


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (object(), "type object; use a dict"),
        ({"f": print}, "builtin_function_or_method"),
        ({"x": [1, float("nan")]}, "cannot hold the float nan; use None, or codec='msgpack'"),
        ([2**70, np.float32("inf")], "cannot hold the float inf"),
        (USER.model_copy(update={"score": float("nan")}), "cannot hold the float nan"),
        (Loose(anything={"x": float("inf")}), "cannot hold the float inf"),
        (Loose(secret="hunter2"), "secret as asterisks"),
        (Account(5), "private attribute _balance"),
        ({"a": Account(5)}, "private attribute _balance of Account"),
        (attrs.make_class("Tally", {"_n": attrs.field(init=False, default=0)})(), "attribute _n"),
        ({"a": enum.Enum("Bank", {"OURS": Account(5)}).OURS}, "_balance of Account"),
        (Crossed(uuid=1, id=2), "field id would be read back as old_id"),
        ({True: 1}, "cannot hold the key True"),
        ({"a": {None: 1}}, "cannot hold the key None"),
        ({(1, 2): 1}, "cannot hold the key"),
        ({"a": np.zeros(1, [("x", int)])}, "lose their names"),
        ({"d": np.timedelta64(1, "ns")}, "lose its unit"),
        ("\ud800", "surrogates"),
        (nested(100_000), "nests too deep"),
        (np.array([{}]), "holds Python objects"),
        (np.ma.masked_array([1], [True]), "mask"),
        (pd.DataFrame({"a": [1]}), "use send_table"),
    ],
    ids=range(22),
)
def test_a_value_that_cannot_be_encoded_raises_at_send_and_stores_nothing(url, topic, value, words):
    with tailrace.Producer(url) as producer:
        producer.send(topic, b"first")
        with pytest.raises(tailrace.InvalidRecordError, match=words):
            producer.send(topic, value)
        with pytest.raises(tailrace.InvalidRecordError, match=words):
            producer.send_many(topic, [Order(1), value])
    assert values(url, topic) == [b"first"]


@attrs.define
class Cached:
    held: Any
    _cache: Any = attrs.field(init=False, eq=False, factory=Account)


@dataclasses.dataclass
class Box:
    _held: Any


class Untracked(msgspec.Struct, gc=False, array_like=True):
    held: Any


def undeclared(held):
    (holder := attrs.make_class("Open", [], slots=False)()).held = held
    return holder


HOLDERS = {
    "dict": lambda held: {"a": 1, "b": held},
    "OrderedDict": lambda held: collections.OrderedDict(a=held),
    "list": lambda held: [1, held],
    "named tuple": collections.namedtuple("Pair", "held other", defaults=["{"]),
    "dataclass": Box,
    "attrs": Cached,
    "undeclared": undeclared,
    "Struct": Untracked,
    "array": lambda held: [np.array([None, held], object)],
}


@pytest.mark.parametrize("role", ["json", "msgpack", "key"])
@pytest.mark.parametrize("outer", HOLDERS)
def test_a_private_attribute_is_refused_wherever_it_is(outer, role):
    encode = (FieldEncoder("key") if role == "key" else FieldEncoder("value", role)).encode
    for inner in [lambda held: held, *HOLDERS.values()]:
        assert b"Rex" in encode(HOLDERS[outer](inner(Pet("Rex"))))
        with pytest.raises(tailrace.InvalidRecordError, match="_balance of Account"):
            encode(HOLDERS[outer](inner(Account(5))))


def test_a_private_attribute_is_refused_in_a_set_and_in_a_key_of_a_dict():
    secret = attrs.make_class("Secret", ["_word"], frozen=True)("x")
    for value in {secret}, {"a": 1, secret: 2}:
        with pytest.raises(tailrace.InvalidRecordError, match="_word of Secret"):
            FieldEncoder("value", "msgpack").encode(value)


def by_alias(**aliases):
    config = pydantic.ConfigDict(serialize_by_alias=True, defer_build=True)
    return pydantic.create_model(
        "Aliased", __config__=config, n=(int, pydantic.Field(0, **aliases))
    )


@pytest.mark.parametrize("codec", ["json", "msgpack"])
def test_a_model_that_would_not_read_a_field_that_it_writes_is_refused(url, topic, codec):
    one_way = by_alias(serialization_alias="N")
    for kind in one_way, pydantic.create_model("Outer", type=(list[one_way], [{"type": "model"}])):
        with pytest.raises(tailrace.InvalidArgumentError, match="n is written as 'N'"):
            tailrace.Consumer(url, topic, value_type=kind, codec=codec)
    choices = pydantic.AliasChoices("other", "N")
    for kind in by_alias(alias="N"), by_alias(serialization_alias="N", validation_alias=choices):
        data = FieldEncoder("value", codec).encode([kind(N=5)])
        assert FieldDecoder("value_type", list[kind], codec).decode(data)[0].n == 5
    FieldDecoder("value_type", by_alias(serialization_alias="N", exclude=True), codec)
    with pytest.raises(msgspec.ValidationError, match="n is written as 'N'"):
        FieldDecoder("value_type", list[one_way], codec).decode(data)


@pytest.mark.parametrize("one", [{"a": 1}, "text", USER, pd.DataFrame({"a": [1]})], ids=type)
def test_send_many_does_not_take_one_value_apart(url, topic, one):
    with pytest.raises(tailrace.InvalidRecordError, match=f"not a {type(one).__name__}; "):
        produce(url, topic, one)


def test_an_option_that_cannot_work_is_refused_at_once(url, topic):
    for options, words in [
        ({"value_type": io.BytesIO}, "value_type cannot be BytesIO: give a type such as"),
        ({"key_type": Order | Point}, "key_type cannot be"),
        ({"codec": "pickle"}, "codec must be"),
        ({"codec": pickle}, "codec must be"),
    ]:
        with pytest.raises(tailrace.InvalidArgumentError, match=words):
            tailrace.Consumer(url, topic, **options)


BAD = [b"{", b'{"id": "x"}', b"", b"\xff", b'{"id": 1, "x": ' + b"[" * 100_000]


def with_bad_values(url, topic):
    """Return the id of each record, or the raw value of each that is invalid."""
    sent = [BAD[0], 1, 2, BAD[1], BAD[2], None, *range(3, 5000), BAD[3], 5000, BAD[4]]
    produce(url, topic, [Order(each) if isinstance(each, int) else each for each in sent])
    return sent


@pytest.mark.usefixtures("_either_decoder")
@pytest.mark.parametrize("way", ["poll", "loop", "on_invalid"])
def test_an_invalid_value_is_reported_in_its_place_and_stops_nothing(url, admin, topic, way):
    sent, seen = with_bad_values(url, topic), []
    options = {"on_invalid": lambda e: seen.append(e.record.value)} if way == "on_invalid" else {}
    with tailrace.Consumer(url, topic, value_type=Order, group=topic, **options) as consumer:
        loop = consumer.read_to_end()
        while len(seen) < len(sent):
            try:
                for record in consumer.poll(30) if way == "poll" else loop:
                    seen.append(record.value and record.value.id)
            except tailrace.InvalidValueError as error:
                where = f"offset {len(seen)} of partition 0 of topic {topic!r} is no Order"
                assert where in str(pickle.loads(pickle.dumps(error)))  # noqa: PT017
                seen.append(error.record.value)
            assert consumer.position(topic, 0) == len(seen)
        consumer.commit()
    assert seen == sent
    assert admin.describe_group(topic).partitions[0].lag == 0


def test_asyncio_reads_typed_values_and_keys_and_awaits_on_invalid(url, topic):
    async def main():
        async def park(error):
            parked.append((error.record.key, str(error).partition(" at ")[0]))

        async with aio.Producer(url) as producer:
            for key in (1, "x", None):
                await producer.send(topic, Order(1), key=key)
        options = {"value_type": Order, "key_type": int, "on_invalid": park}
        async with aio.Consumer(url, topic, **options) as consumer:
            return [(r.key, r.value) async for r in consumer.read_to_end()]

    parked = []
    assert asyncio.run(main()) == [(1, Order(1)), (None, Order(1))]
    assert parked == [(b"x", "the key")]


def test_an_on_invalid_that_raises_is_called_again(url, topic):
    produce(url, topic, [b"bad", Order(1)])
    calls = []

    def park(error):
        calls.append(error.record.offset)
        if len(calls) == 1:
            raise OSError

    with tailrace.Consumer(url, topic, value_type=Order, on_invalid=park) as consumer:
        with pytest.raises(OSError):  # noqa: PT011
            consumer.poll(30)
        assert [r.value for r in consumer.poll(30)] == [Order(1)]
    assert calls == [0, 0]


def test_an_invalid_value_that_aborts_a_transaction_does_not_abort_the_next(url, topic):
    produce(url, topic, [Order(0), b"bad", Order(2)])
    with (
        tailrace.Consumer(url, topic, value_type=Order, group=topic) as consumer,
        tailrace.Producer(url, transactional_id=topic) as producer,
    ):

        def copy():
            with producer.transaction(consumer):
                for record in consumer.read_to_end():
                    producer.send(f"{topic}-out", record.value)

        with pytest.raises(tailrace.InvalidValueError):
            copy()
        copy()
    assert values(url, f"{topic}-out", value_type=Order) == [Order(0), Order(2)]


def test_a_validator_that_fails_only_once_is_not_blamed_on_the_value(url, topic):
    class Interrupted:
        errors = [TimeoutError()]  # noqa: RUF012  As an alarm's handler would raise.
        encode = staticmethod(msgspec.json.encode)

        def decode(self, data):
            if self.errors:
                raise self.errors.pop()
            return json.loads(data)

    produce(url, topic, [1, 2])
    with tailrace.Consumer(url, topic, codec=Interrupted()) as consumer:
        with pytest.raises(TimeoutError):
            consumer.poll(30)
        assert [r.value for r in consumer.read_to_end()] == [1, 2]


def test_a_value_that_refers_to_its_record_is_collected(url, topic):
    produce(url, topic, [Point(1, NOW)])
    (record,) = records(url, topic, value_type=Point)
    record.value.record, value = record, weakref.ref(record.value)
    del record
    gc.collect()
    assert value() is None


ARRAYS = [
    np.arange(24, dtype=">i2").reshape(2, 3, 4)[:, ::2],
    np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    np.array([(1, "é")], [("n", "u8"), ("s", "U3")]),
    np.array(["2030-01-01T00:00:00.000000001"], "M8[ns]"),
    np.array(True),
    np.empty((0, 3)),
    np.random.default_rng(1).integers(0, 255, (1024, 1024, 8), np.uint8),
]


@pytest.mark.usefixtures("_either_decoder")
def test_arrays_come_back_as_views_that_stay_valid(url, admin, topic):
    admin.create_topic(topic, max_message_bytes=9 << 20)
    produce(url, topic, [*ARRAYS, b"junk", None])
    parked = []
    *found, tombstone = values(url, topic, value_type=np.ndarray, on_invalid=parked.append)
    admin.delete_topic(topic)
    for sent, array in zip(ARRAYS, found, strict=True):
        np.testing.assert_array_equal(array, sent, strict=True)
        assert (array.flags.owndata, array.flags.writeable) == (False, False)
    assert (tombstone, [(type(e.record.value), e.record.value) for e in parked]) == (
        None,
        [(bytes, b"junk")],
    )


@pytest.mark.parametrize(
    ("descr", "shape", "words"),
    [
        ("|O", (1,), "Python objects"),
        ("<i8", (2**40, 2**40), "no array of shape"),
        ("<i8", (-1, -1), "cannot have"),
        ("|V0", (2**60,), "cannot have"),
        ("<i8", (1,) * 33, "32 dimensions"),
        ([(f"field{n}", "<i8") for n in range(1000)], (1,), "header is over"),
    ],
    ids=range(6),
)
def test_a_hostile_array_is_refused_by_its_header(descr, shape, words):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        file, {"descr": descr, "shape": shape, "fortran_order": False}
    )
    with pytest.raises(ValueError, match=words):
        arrays.decode(file.getvalue() + bytes(8))


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text("nul\xcb\x7f"),
        lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["a", "null"]), inner),
        max_leaves=8,
    )
)
def test_json_gives_back_what_was_sent_unless_the_send_raises(value):
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        with pytest.raises(tailrace.InvalidRecordError):
            FieldEncoder("value").encode([value])
    else:
        assert FieldDecoder("value_type", list).decode(FieldEncoder("value").encode([value])) == [
            value
        ]


def test_objects_load_neither_numpy_nor_pyarrow_nor_opentelemetry(url, topic):
    code = """
import sys, tailrace
with tailrace.Producer(sys.argv[1]) as producer:
    producer.send(sys.argv[2], {"a": None}, key="k").result()
with tailrace.Consumer(*sys.argv[1:], value_type=dict) as consumer:
    print(consumer.poll(30)[0].value, {"numpy", "pyarrow", "opentelemetry"} & sys.modules.keys())
"""
    assert python(code, url, topic) == "{'a': None} set()\n"


PROGRAM = """
from typing import assert_type
import msgspec, tailrace
from tailrace import aio

class Order(msgspec.Struct):
    id: int

def handle(record: tailrace.Record[Order, str], raw: tailrace.Record) -> None:
    assert_type(record.key, str | None)
    assert_type(raw.value, bytes | None)

def read(url: str) -> None:
    with tailrace.Producer(url) as producer:
        receipt = producer.send("t", Order(1), key=1, headers={"a": "b"})
        receipt.add_done_callback(lambda each: each.result().offset)
    with tailrace.Consumer(url, "t", value_type=Order, key_type=str) as consumer:
        for record in consumer:
            assert_type(record.value, Order)
            record.value.name  # type: ignore[attr-defined]
            consumer.commit(record)
    assert_type(tailrace.Consumer(url, ["t"]).poll()[0].value, bytes | None)
    assert_type(tailrace.Consumer(url, "t").poll()[0].key, bytes | None)
    compacted = tailrace.Consumer[Order | None](url, "t", value_type=Order)
    assert_type(compacted.poll()[0].value, Order | None)

async def wait(url: str) -> None:
    async for record in aio.Consumer(url, "t", value_type=list[Order]):
        assert_type(record.value, list[Order])

typed: tailrace.Consumer[Order] | None = None
"""


@pytest.mark.slow
def test_mypy_knows_the_types_in_a_users_program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    code = "import program, mypy.api; print(mypy.api.run(['--strict', 'program.py'])[0])"
    assert python(code, cwd=tmp_path).startswith("Success")
