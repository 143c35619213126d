"""The wire, as a client in another language sees it, and the files, as Kafka's tools see them."""

import re

import msgpack
import pytest
from kafka.record.memory_records import MemoryRecords

import tailrace
from tailrace._protocol import errors, wire
from tests.support import ROOT, Raw, info, kafka_batch, produce, python, records, stopped


@pytest.fixture
def raw(url):
    with Raw(url) as connection:
        yield connection


def test_the_example_needs_only_pyzmq_and_msgpack(tailrace_broker):
    code = """
import runpy, sys
for name in "tailrace", "msgspec", "numba", "numpy":
    sys.modules[name] = None
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
    assert python(code, ROOT / "examples/plain_client.py", tailrace_broker.url).splitlines() == [
        "stored at offset 0",
        "0 None b'hello' None",
        "1 b'a key' b'world' [['language', b'en']]",
    ]
    assert records(tailrace_broker.url, "greetings")[1].timestamp_ms == 1700000000000


def test_the_protocol_page_has_every_message_field_and_error():
    documented = set(
        re.findall(
            r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs/protocol.md").read_text()))
        )
    )
    structs = [
        each
        for each in vars(wire).values()
        if isinstance(each, type)
        and each.__module__ == wire.__name__
        and each is not wire._HeaderStart
    ]
    fields = {field for each in structs for field in getattr(each, "__struct_fields__", ())}
    bodies = [*wire.CLIENT_REQUESTS, *wire.subclasses(wire.Reply)]
    tags = {each.__struct_config__.tag for each in bodies}
    assert (fields | tags | errors.BY_CODE.keys()) - documented == {"startup"}


def test_a_plain_client_reads_compressed_batches_a_little_at_a_time(url, raw, topic):
    sent = [b"%d" % n * 100 for n in range(1000)]
    with tailrace.Producer(url, compression="zstd") as producer:
        producer.send_many(topic, sent)
    found = []
    while len(found) < len(sent):
        reply = raw.call(
            "fetch", parts=[{"topic": topic, "partition": 0, "offset": len(found)}], max_bytes=5000
        )
        assert 0 < len(raw.frames[0]) <= 5005
        found += [row[5] for row in msgpack.unpackb(raw.frames[0])]
        assert (reply["parts"][0]["next_offset"], reply["parts"][0]["end_offset"]) == (
            len(found),
            1000,
        )
    assert found == sent


def test_one_request_carries_partitions_of_several_workers(raw, topic):
    raw.call("create_topic", topic=topic, partitions=4)
    numbers = [3, 0, 9, 1, 0]
    parts = [{"topic": topic, "partition": number} for number in numbers]
    produced = raw.call("produce", *(msgpack.packb([b"%d" % n]) for n in numbers), parts=parts)
    assert [part.get("offset") for part in produced["parts"]] == [0, 0, None, 0, 1]
    assert produced["parts"][2]["error"]["code"] == "unknown_partition"
    fetched = raw.call(
        "fetch", parts=[{"topic": topic, "partition": n, "offset": 0} for n in range(4)]
    )
    frames = {
        p["partition"]: msgpack.unpackb(f)
        for p, f in zip(fetched["parts"], raw.frames, strict=True)
    }
    assert {n: [row[5] for row in rows] for n, rows in frames.items()} == {
        0: [b"0", b"0"],
        1: [b"1"],
        3: [b"3"],
    }


def test_metadata_gives_the_owners_of_the_partitions_that_are_asked_for(raw, topic):
    def asked(partitions):
        (found,) = raw.call("get_metadata", topics=[topic], partitions=partitions)["topics"]
        return found.get("skipped", 0), found["owners"], found.get("remaining", 0)

    raw.call("create_topic", topic=topic, partitions=5)
    skipped, owners, remaining = asked(None)
    assert (skipped, len(owners), remaining) == (0, 5, 0)
    assert asked([1, 2]) == (1, owners[1:3], 2)
    assert asked([3, 2**63 - 1]) == (3, owners[3:], 0)
    assert asked([9, 9]) == (4, owners[4:], 0)
    assert asked([2, 0]) == (2, owners[2:3], 2)


def test_a_fetch_over_several_workers_answers_when_any_has_data_even_if_another_hangs():
    with tailrace.EmbeddedBroker(workers=2) as broker, Raw(broker.url) as raw:
        raw.call("create_topic", topic="t", partitions=2)
        owners = raw.call("get_metadata")["topics"][0]["owners"]

        def park_and_feed(offset):
            parts = [{"topic": "t", "partition": n, "offset": offset * n} for n in range(2)]
            parked = raw.send("fetch", parts=parts, max_wait_ms=60_000)
            assert raw.call("ping")["oldest_pending"] == parked  # Replies overtake each other.
            produce(broker.url, "t", [b"v"], partition=1)
            request_id, body, _ = raw.receive()
            assert (request_id, [part["partition"] for part in body["parts"]]) == (parked, [1])

        park_and_feed(0)
        with stopped(info(broker.url).workers[owners[0][1]].pid):
            park_and_feed(1)


@pytest.mark.parametrize("codec", [0, 1, 2, 3, 4])
def test_we_take_kafka_pythons_batches(url, raw, topic, codec):
    rows = [(1000 + n, b"k%d" % n, b"value " * 200, [("h", b"%d" % n)]) for n in range(100)]
    batch = kafka_batch(rows, codec)
    assert batch[22] == codec
    raw.call("create_topic", topic=topic)
    assert [raw.produce(topic, batch)["offset"] for _ in range(2)] == [0, 100]
    assert [(r.timestamp_ms, r.key, r.value, r.headers) for r in records(url, topic)] == rows * 2


def test_kafka_python_reads_our_segments(tmp_path):
    sent = []
    with tailrace.EmbeddedBroker(tmp_path, log_segment_bytes=50_000) as broker:
        for codec in (None, "gzip", "snappy", "lz4", "zstd", None):
            with tailrace.Producer(broker.url, compression=codec) as producer:
                for n in range(500):
                    sent.append((len(sent), n, b"k%d" % n, b"value " * 30, [("h", b"1")]))
                    producer.send(
                        "t", sent[-1][3], key=sent[-1][2], headers=sent[-1][4], timestamp_ms=n
                    )
    found, codecs = [], set()
    for path in sorted(tmp_path.glob("topics/t/0/*.log")):
        reader = MemoryRecords(path.read_bytes())
        while batch := reader.next_batch():
            assert batch.validate_crc()
            codecs.add(batch.compression_type)
            found += [(r.offset, r.timestamp, r.key, r.value, r.headers) for r in batch]
    assert (found, codecs) == (sent, {0, 1, 2, 3, 4})
