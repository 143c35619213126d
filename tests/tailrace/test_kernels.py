"""The kernels against independent implementations: crc32c, zlib and kafka-python."""

import os
import random
import re
import zlib

import crc32c
import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kafka.partitioner.default import murmur2
from kafka.record.memory_records import MemoryRecords
from msgspec.structs import astuple

from tailrace import InvalidRecordError
from tailrace._protocol.limits import MAX_TIMESTAMP_MS
from tailrace._protocol.records import crc, layout, validate
from tailrace._protocol.records.builder import BatchBuilder
from tailrace._protocol.records.compression import Inflater
from tailrace._protocol.records.objects import RecordReader
from tailrace._protocol.records.unpacker import Unpacker
from tests.support import ROOT, kafka_batch, python

blobs = st.none() | st.binary(max_size=300) | st.sampled_from([b"x" * 70_000, b"y" * 200])
header_lists = st.lists(st.tuples(st.text(max_size=40), blobs), max_size=3)
rows = st.lists(
    st.tuples(st.integers(0, MAX_TIMESTAMP_MS), blobs, blobs, header_lists), min_size=1, max_size=20
)


def packed(some_rows):
    return msgpack.packb([[value, key, ms, headers] for ms, key, value, headers in some_rows])


def unpacked(batches, max_bytes=1 << 20, offset=0):
    """Return the rows that a worker would send, which must equal a consumer's own records."""
    unpacker, found = Unpacker(memoryview(batches), "t", 3, offset, Inflater()), []
    while not unpacker.finished:
        found += msgpack.unpackb(unpacker.unpack(max_bytes), use_list=False)
    reader, records = RecordReader(memoryview(batches), "t", 3, offset, Inflater()), []
    while not reader.finished:
        records += reader.records(max_bytes)
    assert [(*astuple(each)[:-1], tuple(each.headers) or None) for each in records] == found
    assert reader.offset == unpacker.offset
    return found


def test_crc_is_right():
    noise = memoryview(random.Random(2).randbytes(300_000))
    sizes = [*range(70), *range(12_080, 12_110), 24_191, 24_192, 24_193, 262_144]
    assert crc.crc32c(b"123456789") == 0xE3069283
    for size in sizes:
        for start in (0, 1, 5):
            data = noise[start : start + size]
            assert crc.crc32c(data) == crc32c.crc32c(data)


@pytest.mark.parametrize(("cpu", "has_instruction"), [(None, True), ("generic", False)])
def test_crc_uses_the_instruction_where_the_cpu_has_it(tmp_path, cpu, has_instruction):
    env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DUMP_OPTIMIZED": "1"}
    env |= {"NUMBA_CPU_NAME": cpu} if cpu else {}
    code = (
        "import tailrace._protocol.records.crc as c, random, crc32c\n"
        "for n in [*range(70), 12095, 12096, 12097, 262144]:\n"
        "    data = random.Random(n).randbytes(n)\n"
        "    assert c.crc32c(data) == crc32c.crc32c(data)\n"
    )
    compiled = python(code, env=env, cwd=ROOT)
    assert "define" in compiled
    assert bool(re.search(r"llvm\.(x86\.sse42|aarch64)\.crc32", compiled)) == has_instruction


@given(rows)
def test_kafka_python_reads_what_we_encode(some_rows):
    batch = MemoryRecords(bytes(BatchBuilder().build_one(packed(some_rows), 0))).next_batch()
    assert batch.validate_crc()
    assert batch.max_timestamp == max(row[0] for row in some_rows)
    assert [(r.timestamp, r.key, r.value, r.headers) for r in batch] == some_rows


@given(rows, st.sampled_from([1, 100, 1 << 20]), st.integers(0, 3))
def test_we_validate_and_decode_what_kafka_python_encodes(some_rows, max_bytes, skipped):
    batch = kafka_batch(some_rows)
    problem, count, latest, _ = validate.check_records(batch, False)
    assert (problem, count, latest) == (0, len(some_rows), max(row[0] for row in some_rows))
    expected = [
        ("t", 3, offset, ms, key, value, tuple(headers) or None)
        for offset, (ms, key, value, headers) in enumerate(some_rows)
    ]
    assert unpacked(batch, max_bytes, skipped) == expected[skipped:]


def test_a_run_of_plain_and_compressed_batches_decodes_in_order():
    batches, expected = bytearray(), []
    for number, codec in enumerate([0, 1, 0, 0, 1, 1, 0]):
        values = [b"%d-%d" % (number, n) * 50 for n in range(10)]
        batch = bytearray(kafka_batch([(1, None, value, []) for value in values], codec))
        layout.stamp(batch, len(expected), 1)
        batches += batch
        expected += values
    for max_bytes in (1, 700, 1 << 20):
        found = unpacked(batches, max_bytes, 13)
        assert [(row[2], row[5]) for row in found] == list(enumerate(expected))[13:]


@given(st.lists(st.binary(min_size=1, max_size=40), min_size=1), st.integers(1, 300))
def test_keys_go_where_java_and_librdkafka_send_them(keys, partitions):
    references = {"murmur2": lambda key: murmur2(key) & 0x7FFFFFFF, "crc32": zlib.crc32}
    for name, reference in references.items():
        source = msgpack.packb([[b"v", key] for key in keys])
        built = BatchBuilder(partitioner=name).build(source, 0, partitions, 0, 100)
        placed = {int(row): each.partition for each in built for row in each.rows}
        assert placed == {row: reference(key) % partitions for row, key in enumerate(keys)}
        for each in built:
            BatchBuilder.seal(each.batch, -1, -1, -1)
            assert [row[4] for row in unpacked(each.batch)] == [keys[row] for row in each.rows]


@given(st.binary(min_size=1, max_size=4) | st.text(min_size=1, max_size=2).map(str.encode))
def test_a_header_name_passes_only_if_python_can_decode_it(name):
    batch = kafka_batch([(0, None, None, [("#" * len(name), None)])])
    batch = batch[: -len(name) - 1] + name + batch[-1:]
    decodes = name.decode(errors="ignore").encode() == name
    assert validate.check_records(batch, False)[0] == (0 if decodes else validate.BAD_HEADER_NAME)


@pytest.mark.parametrize(
    "name",
    [b"\xc0\x80", b"\xe0\x9f\xbf", b"\xed\xa0\x80", b"\xf0\x8f\xbf\xbf", b"\xf4\x90\x80\x80"],
)
def test_overlong_forms_and_surrogates_are_no_header_names(name):
    batch = kafka_batch([(0, None, None, [("#" * len(name), None)])]).replace(
        b"#" * len(name), name
    )
    assert validate.check_records(batch, False)[0] == validate.BAD_HEADER_NAME


@pytest.mark.parametrize(
    "payload",
    [[], {}, ["text"], [[]], [[b"v", 1]], [[b"v", None, -2]], [[b"v", None, 2**63]],
     [[b"v", None, float("nan")]], [[b"v", None, 1, [["h"]]]], [[b"v", None, 1, [[b"h", b"v"]]]],
     [[b"v", None, 1, None, 0]], [None] * 100_001],
    ids=lambda payload: repr(payload)[:40],
)  # fmt: skip
def test_malformed_rows_are_refused(payload):
    with pytest.raises(InvalidRecordError):
        BatchBuilder().build_one(msgpack.packb(payload), 0)
