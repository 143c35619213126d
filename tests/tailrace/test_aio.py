import asyncio
import inspect

import pytest

import tailrace
from tailrace import aio
from tests.support import Raw, produce, python, values


def run(test):
    """Lets pytest run a coroutine function."""

    def wrapper(**fixtures):
        asyncio.run(test(**fixtures))

    wrapper.__signature__ = inspect.signature(test)
    return wrapper


@pytest.mark.parametrize("name", ["Producer", "Consumer", "Admin"])
def test_both_clients_have_the_same_calls(name):
    def calls(cls):
        members = inspect.getmembers(cls, inspect.isfunction)
        public = [(n, f) for n, f in members if n == "__init__" or not n.startswith("_")]
        return {n: inspect.signature(f).parameters for n, f in public}

    assert calls(getattr(aio, name)) == calls(getattr(tailrace, name))


@run
async def test_the_whole_round_trip(url, topic):
    sent = [b"%d" % n for n in range(50_000)]
    async with aio.Admin(url) as admin, aio.Producer(url, compression="lz4") as producer:
        await admin.create_topic(topic, partitions=2)
        for value in sent[:30_000]:
            receipt = await producer.send(topic, value, partition=1)
        assert await receipt == tailrace.Ack(topic, 1, 29_999)
        assert (await (await producer.send_many(topic, sent[30_000:], partition=1))).count == 20_000
        assert (await admin.describe_topic(topic)).partitions[1].end_offset == len(sent)
        assert await admin.offset_at(topic, 1, 0) == 0
    async with aio.Consumer(url, topic) as consumer:
        assert [record.value async for record in consumer.read_to_end()] == sent
        await consumer.seek(topic, 1, 5)
        assert [record.offset for record in await consumer.poll(max_records=2)] == [5, 6]
        async for record in consumer:
            assert record.offset == 7
            break
        assert await consumer.lag() == {(topic, 0): 0, (topic, 1): len(sent) - 8}


@run
async def test_tasks_that_wait_together_share_batches(url, topic):
    async def one(producer):
        return (await (await producer.send(topic, b"v"))).offset

    async with aio.Producer(url) as producer:
        assert await asyncio.gather(*(one(producer) for _ in range(500))) == list(range(500))
        receipts = [await producer.send(topic, b"v") for _ in range(3)]
        assert [ack.offset for ack in await asyncio.gather(*receipts)] == [500, 501, 502]
    with Raw(url) as raw:
        size = raw.call("get_offsets", parts=[{"topic": topic, "partition": 0}])["parts"][0][
            "size_bytes"
        ]
    assert size < 503 * 12  # A batch for each would take 61 bytes more for each.


@run
async def test_a_poll_leaves_the_loop_free_and_a_cancelled_one_loses_nothing(url, admin, topic):
    admin.create_topic(topic)
    seen = []
    async with aio.Consumer(url, topic) as consumer, aio.Producer(url, linger=0) as producer:
        for n in range(200):
            poll = asyncio.create_task(consumer.poll(1000))
            await producer.send(topic, b"%d" % n)
            await asyncio.wait([poll], timeout=n % 10 * 0.0002)
            if not poll.cancel():
                seen += poll.result()
        await producer.flush()
        seen += [record async for record in consumer.read_to_end()]
    assert [int(record.value) for record in seen] == list(range(200))


@run
async def test_send_waits_for_room_and_failures_are_raised(url, topic, tmp_path):
    async with aio.Producer(url, buffer_bytes=5000) as producer:
        for _ in range(100):
            await producer.send(topic, bytes(1000))
    assert len(values(url, topic)) == 100

    producer = aio.Producer(f"ipc://{tmp_path}/nobody", buffer_bytes=1000, delivery_timeout=0.4)
    receipt = await producer.send("t", bytes(1000))
    with pytest.raises(tailrace.BufferFullError):
        await producer.send("t", bytes(1000))
    with pytest.raises(tailrace.DeliveryTimeoutError):
        await receipt
    await producer.close()  # The receipt has told of it.
    with pytest.raises(tailrace.ClosedError):
        await producer.send("t", b"v")


def test_kernels_never_compile_or_load_on_the_event_loop(url, topic):
    code = """
import asyncio, sys, threading
from tailrace import aio
from tailrace._protocol.records.kernel_cache import CacheEntry
threads, load = set(), CacheEntry.load
def spy(entry):
    threads.add(threading.current_thread() is threading.main_thread())
    return load(entry)
CacheEntry.load = spy
async def main(url, topic):
    async with aio.Producer(url, compression="gzip") as producer:
        await producer.send(topic, b"v" * 1000, key=b"k")
    print(len(await aio.Consumer(url, topic).poll()), threads)
asyncio.run(main(*sys.argv[1:]))
"""
    assert python(code, url, topic) == "1 {False}\n"


@run
async def test_resume_wakes_a_loop_that_waits_in_another_task(url, topic):
    produce(url, topic, [b"v"])
    async with aio.Consumer(url, topic, timeout=0.2) as consumer:
        consumer.pause(topic)
        first = asyncio.ensure_future(anext(aiter(consumer)))
        assert not (await asyncio.wait([first], timeout=0.3))[0]
        consumer.resume(topic)
        assert (await first).offset == 0


@run
async def test_a_receipt_that_is_awaited_during_close_gets_its_ack(url, topic):
    async with aio.Producer(url) as producer:
        receipts = [await producer.send(topic, b"v") for _ in range(20)]
        waiting = asyncio.gather(*receipts)
    assert [ack.offset for ack in await waiting] == list(range(20))
