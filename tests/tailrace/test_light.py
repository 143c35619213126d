"""A client without kernels: what it loads, when, and that it stores and reads the same."""

import asyncio
import contextlib
import threading
import zlib

import msgpack
import msgspec
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

import tailrace
from tailrace import aio
from tailrace._client.encoding import RowEncoder, rows_of
from tailrace._client.kernels import kernels
from tailrace._protocol.records.builder import BatchBuilder
from tests.support import produce, python, records, values

SMALL = """
import asyncio, sys, tailrace
from tailrace import aio
url, topic = sys.argv[1:]

async def main():
    async with aio.Producer(url) as producer, aio.Consumer(url, topic, start=100) as consumer:
        await (await producer.send(topic, b"last", partition=0))
with tailrace.Producer(url) as producer:
    for n in range(50):
        producer.send(topic, b"v", key=b"%d" % n, headers={"h": b"1"}).result()
    producer.send_many(topic, [b"v"] * 50)
with tailrace.Consumer(url, topic, group=topic) as consumer:
    print(len(list(consumer.read_to_end())))
    consumer.commit()
asyncio.run(main())
print([name for name in ("numba", "numpy", "llvmlite") if name in sys.modules])
"""


def test_a_process_that_sends_and_reads_a_hundred_records_loads_no_numba(url, topic):
    assert python(SMALL, url, topic).split() == ["100", "[]"]


BULK = """
{first}
import os, sys, threading, time, tailrace
from tailrace._client.kernels import kernels

class Gate:
    "Holds the import of llvmlite until bulk traffic has gone both ways."
    is_open = is_reached = False
    def find_spec(self, name, *_):
        while name == "llvmlite" and not self.is_open:
            self.is_reached = True
            sleep(0.01)

sys.meta_path.insert(0, gate := Gate())
url, topic = sys.argv[1:]
sent = [b"%d" % n for n in range(200_000)]
with tailrace.Producer(url) as producer:
    producer.send_many(topic, sent[:110_000], keys=sent[:110_000]).result()
    with tailrace.Consumer(url, topic) as consumer:
        read = [record.value for record in consumer.read_to_end()]
        while not gate.is_reached:
            time.sleep(0.01)
        assert not kernels.loaded
        gate.is_open = True
        if not (child := os.fork()):  # In the middle of the load.
            with tailrace.Consumer(url, topic) as own:
                count = len(own.poll_batches(60))
            os._exit(0 if count else 1)
        assert os.waitpid(child, 0)[1] == 0
        while not kernels.is_ready():
            time.sleep(0.01)
        producer.send_many(topic, sent[110_000:]).result()
        read += [record.value for record in consumer.read_to_end()]
print(read == sent)
"""
PLAIN = "from time import sleep"
GEVENT = f"{PLAIN}; from gevent import monkey; monkey.patch_all()"


@pytest.mark.parametrize("first", [PLAIN, GEVENT], ids=["threads", "gevent"])
def test_bulk_traffic_loads_the_kernels_and_goes_on_meanwhile(url, topic, first):
    assert python(BULK.format(first=first), url, topic).split() == ["True"]


def test_a_process_may_end_while_the_kernels_load(url, topic):
    program = """
import sys, tailrace
producer = tailrace.Producer(sys.argv[1])
producer.send_many(sys.argv[2], [b"v"] * 110_000).result()
producer.send(sys.argv[2], b"last")
assert tailrace._client.kernels.kernels.state.name != "UNLOADED"
"""
    python(program, url, topic)
    assert len(values(url, topic)) == 110_001


def test_bulk_traffic_goes_on_without_kernels_where_machine_code_may_not_be_made(url, topic):
    program = """
import ctypes, sys, time, tailrace
from tailrace._client.kernels import kernels
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1  # As systemd's MemoryDenyWriteExecute does.
if ctypes.CDLL(None).prctl(PR_SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0):
    sys.exit(print("unsupported"))
with tailrace.Producer(sys.argv[1]) as producer:
    producer.send_many(sys.argv[2], [b"v"] * 110_000).result()
    while kernels.state.name == "LOADING":
        time.sleep(0.01)
    producer.send_many(sys.argv[2], [b"v"] * 1000).result()
print(kernels.state.name)
"""
    if (said := python(program, url, topic)) == "unsupported\n":
        pytest.skip("PR_SET_MDWE needs Linux 6.3")
    assert said == "FAILED\n"
    assert len(values(url, topic)) == 111_000


BLOBS = st.none() | st.binary(max_size=40)
ROWS = st.tuples(
    BLOBS,
    BLOBS,
    st.none() | st.integers(0, 2**40),
    st.none() | st.lists(st.tuples(st.text("hé", max_size=3), BLOBS), max_size=2),
    st.none() | st.integers(0, 4),
)


@given(
    st.lists(ROWS, min_size=1, max_size=16),
    st.integers(2, 5),
    st.sampled_from(["murmur2", "crc32"]),
    st.sampled_from([150, 400, 10**6]),
)
def test_rows_go_to_the_same_partitions_with_and_without_kernels(
    rows, fields, partitioner, max_bytes
):
    def placed(payloads):
        return [
            (partition, index, [*row[:3], [tuple(each) for each in row[3] or ()]])
            for partition, form, data, indexes in payloads
            for index, row in zip(indexes, rows_of(form, data, 7), strict=True)
        ]

    packed, encoder = (
        msgspec.msgpack.encode([row[:fields] for row in rows]),
        RowEncoder("none", partitioner),
    )
    light = encoder.split(packed, len(rows), 7, 5, 3, max_bytes)
    builder = BUILDERS[partitioner]
    built = builder.build(packed, 7, 5, 3, max_bytes)
    for each in built:
        builder.seal(each.batch, -1, -1, -1)
    assert placed(light) == placed((n, "batch", batch, at.tolist()) for n, batch, at in built)
    for _, form, data, indexes in light:
        assert form == "records"
        assert len(indexes) == 1 or len(builder.build(data, 7, 1, 0, 2**30)[0].batch) <= max_bytes


BUILDERS = {name: BatchBuilder("none", name) for name in ("murmur2", "crc32")}


@contextlib.contextmanager
def relayed(url, change):
    """Yield the URL of a relay. `change(header, payloads)` may edit each message, either way."""
    context, stop = zmq.Context(), threading.Event()
    front, backs, poller = context.socket(zmq.ROUTER), {}, zmq.Poller()
    port = front.bind_to_random_port("tcp://127.0.0.1")
    poller.register(front, zmq.POLLIN)

    def edited(header, *payloads):
        header, payloads = msgpack.unpackb(header), list(payloads)
        change(header[2], payloads)
        return [msgpack.packb(header), *payloads]

    def relay():
        while not stop.is_set():
            for socket, _ in poller.poll(10):
                if socket is not front:
                    (address,) = (at for at, each in backs.items() if each is socket)
                    front.send_multipart([address, *edited(*socket.recv_multipart())])
                    continue
                address, *frames = front.recv_multipart()
                if address not in backs:
                    backs[address] = context.socket(zmq.DEALER)
                    backs[address].connect(url)
                    poller.register(backs[address], zmq.POLLIN)
                backs[address].send_multipart(edited(*frames))

    (thread := threading.Thread(target=relay)).start()
    try:
        yield f"tcp://127.0.0.1:{port}"
    finally:
        stop.set()
        thread.join()
        context.destroy(linger=0)


def test_an_older_broker_is_sent_only_what_it_knows(url, topic):
    def as_released(body, _):
        body.pop("features", None)
        seen.add((body["type"], body.get("format")))

    seen = set()
    with relayed(url, as_released) as old:
        with tailrace.Producer(old) as producer:
            offsets = [producer.send(topic, b"%d" % n).result().offset for n in range(3)]
        assert (offsets, values(old, topic)) == ([0, 1, 2], [b"0", b"1", b"2"])
    assert {("produce", "batch"), ("fetch", "batch")} == {each for each in seen if each[1]}
    assert not {"subscribe", "get_endpoint"} & {kind for kind, _ in seen}


@pytest.mark.parametrize("kind", ["produce", "pushed"])
def test_records_that_are_damaged_on_their_way_are_refused(url, topic, kind):
    def damage(body, payloads):
        if body["type"] == kind and payloads and not damaged:
            assert body["parts"][0]["checksum"] == zlib.crc32(payloads[0])
            damaged.append(payloads[0])
            payloads[0] = payloads[0].replace(b"pear", b"peas")

    damaged = []
    with relayed(url, damage) as through:
        if kind == "produce":
            with pytest.raises(tailrace.CorruptBatchError):
                produce(through, topic, [b"pear"])
            assert records(url, topic) == []
            return
        produce(url, topic, [b"pear"])
        with tailrace.Consumer(through, topic) as consumer:
            with pytest.raises(tailrace.CorruptBatchError):
                consumer.poll(30)
            assert [record.value for record in consumer.poll(30)] == [b"pear"]
    assert not kernels.loaded


def test_a_push_that_goes_missing_skips_no_record(url, topic):
    def lose_the_first(body, payloads):
        if body["type"] == "pushed" and not lost:
            lost.append(body.copy())
            body.clear()
            body["type"] = "unreadable"

    lost = []
    produce(url, topic, [b"a"])
    with relayed(url, lose_the_first) as through, tailrace.Consumer(through, topic) as consumer:
        assert [record.value for record in consumer.poll(0)] == [b"a"]
    assert lost


def test_a_record_after_a_wait_leaves_at_once_and_the_next_ones_share_a_batch(url, topic):
    def count(body, payloads):
        if body["type"] == "produce":
            sizes.append(len(msgpack.unpackb(payloads[0])))

    sizes = []
    with relayed(url, count) as through, tailrace.Producer(through) as producer:
        producer.send(topic, b"0").result()
        with producer._driver._lock:  # So that no tick ends the linger.
            receipts = [producer.send(topic, b"%d" % n) for n in range(1, 6)]
        assert [receipt.result().offset for receipt in receipts] == [1, 2, 3, 4, 5]
    assert sizes == [1, 1, 4]


@pytest.mark.parametrize("partitions", [2, 3, 4])
def test_awaited_records_without_keys_take_the_partitions_in_turn(url, admin, topic, partitions):
    admin.create_topic(topic, partitions=partitions)
    with tailrace.Producer(url) as producer:
        taken = [producer.send(topic, b"v").result().partition for _ in range(3 * partitions)]
    assert sorted(taken) == sorted([*range(partitions)] * 3)


def test_a_replaced_fetch_does_not_repeat_what_a_subscription_pushes(url, admin, topic):
    def refuse_the_first_subscription(body, _):
        if body["type"] == "subscribe" and not parked.is_set():
            body["parts"].append({"topic": "missing", "partition": 0, "offset": 0})
        if body["type"] == "fetch" and not parked.is_set():
            body["max_wait_ms"] = 60_000
            parked.set()

    async def read(through):
        async with aio.Consumer(through, topic) as consumer:
            waiting = asyncio.create_task(consumer.poll(60))
            await asyncio.to_thread(parked.wait, 60)
            waiting.cancel()
            assert await consumer.poll(0) == []  # This replaces the parked fetch.
            # The loop stands still, so the next poll subscribes before it reads the answer.
            produce(url, topic, [b"once"])
            return [record.value for _ in range(3) for record in await consumer.poll(0)]

    admin.create_topic(topic)
    parked = threading.Event()
    with relayed(url, refuse_the_first_subscription) as through:
        assert asyncio.run(read(through)) == [b"once"]
