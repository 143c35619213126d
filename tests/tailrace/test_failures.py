"""Who hears of a record that fails, and that it takes no other record with it."""

import asyncio
import contextlib
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

import tailrace
from tailrace import aio
from tailrace._client.delivery import Delivery
from tailrace._transport.thread_driver import ThreadDriver
from tests.support import records, values, wait_until

TOO_LARGE = bytes(2000)


@pytest.fixture
def strict(admin, topic):
    admin.create_topic(topic, max_message_bytes=1000, flush_messages=10**6)
    return topic


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.ERROR]


def test_a_failure_is_logged_at_once_and_the_rest_are_summed_up(caplog):
    with tailrace.EmbeddedBroker(workers=1, auto_create_topics=False) as broker:
        producer = tailrace.Producer(broker.url)
        producer.send("missing", b"v")
        (first,) = wait_until(lambda: errors(caplog))
        assert "'missing'" in first
        for _ in range(49_999):
            producer.send("missing", bytes(100))
        with pytest.raises(tailrace.UnknownTopicError):
            producer.close()
    counts = [int(line.split()[4].replace(",", "")) for line in errors(caplog)]
    assert sum(counts) == 50_000
    assert len(counts) < 10


@pytest.mark.parametrize("told_by", ["receipt", "flush", "another flush", "close"])
def test_a_bad_record_does_not_hide_that_good_ones_have_failed(url, strict, told_by):
    producer = tailrace.Producer(url)
    receipts = [
        producer.send_many(strict, [TOO_LARGE]),
        producer.send_many(strict, [b"good"], partition=1),
    ]
    wait_until(lambda: all(each.done() for each in receipts))
    with ThreadPoolExecutor(1) as pool, pytest.raises(tailrace.UnknownPartitionError):
        {
            "receipt": producer._core.join(receipts, strict).result,  # As `send_table` does.
            "flush": producer.flush,
            "another flush": lambda: pool.submit(producer.flush).result(),
            "close": producer.close,
        }[told_by]()
    producer.close()


def test_a_threads_bad_record_does_not_hide_the_failure_of_another_threads(url, strict):
    with tailrace.Producer(url, linger=60) as producer:
        producer.send(strict, TOO_LARGE)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(producer.send, strict, b"good", partition=1).result()
        with pytest.raises(tailrace.UnknownPartitionError):
            producer.flush()


def test_a_flush_that_is_cancelled_while_callbacks_run_leaves_its_failure_to_the_next(url, strict):
    async def main():
        async def on_error(_):
            asyncio.get_running_loop().call_later(0.05, flushing.cancel)
            await asyncio.wait([flushing])

        async with aio.Producer(url, on_error=on_error, linger=60) as producer:
            await producer.send(strict, TOO_LARGE)
            await asyncio.wait([flushing := asyncio.create_task(producer.flush())])
            assert flushing.cancelled()
            with pytest.raises(tailrace.RecordTooLargeError):
                await producer.flush()

    asyncio.run(main())


def test_a_log_handler_may_send_through_the_producer(url, strict):
    class Handler(logging.Handler):
        def emit(self, record):
            producer.send(strict, record.levelname.encode()).result()

    logging.getLogger("tailrace").addHandler(handler := Handler())
    try:
        with tailrace.Producer(url) as producer:
            with pytest.raises(tailrace.RecordTooLargeError):
                producer.send(strict, TOO_LARGE).result()
            assert wait_until(lambda: values(url, strict)) == [b"ERROR"]
    finally:
        logging.getLogger("tailrace").removeHandler(handler)


def flush_fails(producer):
    try:
        producer.flush()
    except tailrace.RecordTooLargeError:
        return True
    return False


def test_a_flush_never_returns_to_a_thread_whose_record_has_failed(url, strict):
    def work(value):
        return [producer.send(strict, value) and flush_fails(producer) for _ in range(300)]

    with tailrace.Producer(url) as producer, ThreadPoolExecutor(2) as pool:
        _, refused = pool.map(work, [b"fine", TOO_LARGE])
    assert refused == [True] * 300
    assert len(values(url, strict)) == 300


def test_each_thread_is_told_once_and_only_of_what_it_may_not_know(url, strict):
    with tailrace.Producer(url, linger=60) as producer, ThreadPoolExecutor(1) as other:
        producer.send(strict, b"fine")
        other.submit(producer.send, strict, TOO_LARGE).result()
        assert [flush_fails(producer), flush_fails(producer)] == [True, False]
        assert [other.submit(flush_fails, producer).result() for _ in range(2)] == [True, False]

        producer.send(strict, b"fine")
        receipt = other.submit(producer.send, strict, TOO_LARGE).result()
        with pytest.raises(tailrace.RecordTooLargeError):
            receipt.result()
        assert not flush_fails(producer)
        assert other.submit(flush_fails, producer).result()


@pytest.mark.parametrize("way", ["plain", "gather", "wait_for"])
def test_a_flush_never_returns_to_a_task_whose_record_has_failed(url, strict, way):
    async def main():
        sent, flushed = asyncio.Event(), asyncio.Event()

        async def bystander():
            await sent.wait()
            with pytest.raises(tailrace.RecordTooLargeError):
                await producer.flush()
            flushed.set()

        async with aio.Producer(url) as producer:
            task = asyncio.create_task(bystander())
            send = producer.send(strict, TOO_LARGE)
            await (asyncio.gather(send) if way == "gather" else send)
            sent.set()
            await flushed.wait()
            with pytest.raises(tailrace.RecordTooLargeError):
                await (
                    asyncio.wait_for(producer.flush(), 60)
                    if way == "wait_for"
                    else producer.flush()
                )
            await producer.flush()
            await task

    asyncio.run(main())


@pytest.mark.parametrize("checked", [1, 2])
def test_close_raises_only_what_no_receipt_has(url, topic, checked):
    producer = tailrace.Producer(url)
    receipts = [producer.send(topic, b"v", partition=7) for _ in range(2)]
    for receipt in receipts[:checked]:
        with pytest.raises(tailrace.UnknownPartitionError):
            receipt.result()
    if checked == 1:
        with pytest.raises(tailrace.UnknownPartitionError):
            producer.close()
    producer.close()


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_a_record_without_a_key_fails_alone_in_a_compacted_topic(url, admin, topic, compression):
    admin.create_topic(topic, cleanup_policy="compact")
    keys = [None if n % 100 == 50 else b"%d" % n for n in range(10_000)]
    with tailrace.Producer(url, compression=compression) as producer:
        receipts = [
            producer.send(topic, bytes(100), key=key, headers={"h": key}, timestamp_ms=n)
            for n, key in enumerate(keys)
        ]
        for key, receipt in zip(keys, receipts, strict=True):
            if key is None:
                with pytest.raises(tailrace.InvalidRecordError, match="no key") as caught:
                    receipt.result()
                assert not caught.value.maybe_written
    good = [(n, key) for n, key in enumerate(keys) if key]
    assert [receipts[n].result().offset for n, _ in good] == list(range(len(good)))
    found = [(r.timestamp_ms, r.key, r.headers) for r in records(url, topic)]
    assert found == [(n, key, [("h", key)]) for n, key in good]


@pytest.mark.parametrize(
    ("change", "bad"),
    [
        ({"cleanup_policy": "compact"}, (b"v", None)),
        ({"max_message_bytes": 1000}, (TOO_LARGE, b"k")),
    ],
    ids=["compacted", "smaller"],
)
def test_a_record_fails_alone_under_a_rule_that_is_new(url, admin, topic, change, bad):
    good = [b"%0100d" % n for n in range(2000)]
    with tailrace.Producer(url) as producer:
        producer.send(topic, b"first", key=b"k").result()
        admin.alter_topic(topic, **change)
        keys = [b"k"] * 7 + [bad[1]] + [b"k"] * 1993
        receipt = producer.send_many(topic, [*good[:7], bad[0], *good[7:]], keys=keys)
        producer.send(topic, b"last", key=b"k")
        with pytest.raises((tailrace.InvalidRecordError, tailrace.RecordTooLargeError)) as caught:
            receipt.result()
    assert caught.value.maybe_written  # Sending them all again would repeat the others.
    assert values(url, topic) == [b"first", *good, b"last"]


def test_send_many_takes_each_item_as_it_was_yielded(url, topic):
    def refilled(wrap=lambda buffer: buffer):
        buffer = bytearray(1)
        for byte in b"abc":
            buffer[0] = byte
            yield wrap(buffer)

    def one_dict():
        headers = {}
        for buffer in refilled():
            headers["h"] = buffer
            yield headers

    with tailrace.Producer(url) as producer:
        producer.send_many(topic, refilled(), keys=refilled(memoryview), headers=one_dict())
    found = [(r.value, r.key, r.headers) for r in records(url, topic)]
    assert found == [(byte, byte, [("h", byte)]) for byte in (b"a", b"b", b"c")]


@pytest.mark.parametrize("entered", [False, True])
@pytest.mark.parametrize("buffer_bytes", [32 << 20, 100_000])
def test_gathered_sends_are_stored_in_the_order_in_which_they_began(
    url, topic, entered, buffer_bytes
):
    sent = [(b"%d" % n).ljust(n % 7 * 50) for n in range(5000)]

    async def main():
        producer = aio.Producer(url, buffer_bytes=buffer_bytes)
        if entered:
            await producer.__aenter__()
        sends = [
            producer.send(topic, value, key=b"k") if n % 50 else producer.send_many(topic, [value])
            for n, value in enumerate(sent)
        ]
        sending = asyncio.gather(*sends)
        await asyncio.sleep(0)
        await producer.close()  # It waits for the sends that have begun.
        await sending

    asyncio.run(main())
    assert values(url, topic) == sent


def test_a_send_that_is_cancelled_in_a_full_buffer_holds_up_no_other(tmp_path):
    async def main():
        producer = aio.Producer(url, buffer_bytes=1000)
        await producer.send("t", b"first".ljust(1000))
        doomed, last = (asyncio.create_task(producer.send("t", v)) for v in (b"doomed", b"last"))
        await asyncio.wait([doomed, last], timeout=0.05)
        assert doomed.cancel()
        with await asyncio.to_thread(tailrace.EmbeddedBroker, listen=url, workers=1):
            await producer.close()
            await last
            assert [value.strip() for value in values(url, "t")] == [b"first", b"last"]

    url = f"ipc://{tmp_path}/late"
    asyncio.run(main())


def test_a_closed_producer_tells_its_partitions(url, admin, topic, monkeypatch):
    admin.create_topic(topic, partitions=3)
    producer, sent = tailrace.Producer(url), []
    for partition in (0, 2):
        producer.send(topic, b"v", partition=partition).result()
    real = producer._session.send

    def spy(node, request, payloads, on_reply):
        real(node, request, payloads, lambda reply, _: on_reply(sent.append((request, reply)), _))

    monkeypatch.setattr(producer._session, "send", spy)
    producer.close()
    ((request, reply),) = sent
    assert (type(request).__name__, [p.partition for p in request.parts]) == (
        "CloseProducer",
        [0, 2],
    )
    assert [part.error for part in reply.parts] == [None, None]


def test_a_task_that_flushes_does_not_take_the_error_of_the_task_that_made_it(url, strict):
    async def main():
        async with aio.Producer(url) as producer:

            async def flush_later():
                await asyncio.sleep(0)
                with pytest.raises(tailrace.RecordTooLargeError):
                    await producer.flush()

            await producer.send(strict, b"good")
            flusher = asyncio.create_task(flush_later())
            await producer.send(strict, TOO_LARGE)
            await flusher
            with pytest.raises(tailrace.RecordTooLargeError):
                await producer.flush()

    asyncio.run(main())


@pytest.mark.parametrize("handled", [False, True])
def test_a_task_that_ends_after_its_failure_leaves_it_to_the_others(url, strict, handled):
    async def main():
        async with aio.Producer(url) as producer:

            async def other():
                with pytest.raises(tailrace.RecordTooLargeError):
                    await producer.flush()

            async def job():
                receipt = await producer.send(strict, TOO_LARGE)
                await asyncio.create_task(other())
                if handled:
                    await asyncio.gather(receipt, return_exceptions=True)

            await asyncio.gather(job())
            with contextlib.suppress(tailrace.RecordTooLargeError):
                await producer.flush()
                return "not told"

    assert (asyncio.run(main()) == "not told") == handled


def test_a_flush_that_raises_its_own_error_leaves_another_threads_to_close(url, admin, strict):
    admin.create_topic(keyed := f"{strict}-keyed", cleanup_policy="compact")
    producer = tailrace.Producer(url)
    wait_until(producer.send(keyed, b"no key").done)

    def other():
        producer.send(strict, TOO_LARGE)
        producer.flush()

    with ThreadPoolExecutor(1) as thread, pytest.raises(tailrace.RecordTooLargeError):
        thread.submit(other).result()
    with pytest.raises(tailrace.InvalidRecordError):
        producer.close()


def test_a_close_after_the_loop_has_ended_raises_for_what_is_left(url, topic):
    producer = aio.Producer(url, linger=60)
    asyncio.run(producer.send(topic, b"v"))
    with pytest.raises(tailrace.TailraceError, match="before the producer was closed"):
        asyncio.run(producer.close())


def test_a_send_that_waits_when_its_transaction_aborts_is_no_part_of_the_next(url, topic):
    async def stumble():
        raise ZeroDivisionError

    async def main():
        async with aio.Producer(url, transactional_id=topic) as producer:
            with pytest.raises(ZeroDivisionError):
                async with producer.transaction():
                    await asyncio.gather(producer.send_many(topic, [bytes(999)] * 9999), stumble())
            async with producer.transaction():
                await producer.send(topic, b"second")

    asyncio.run(main())
    assert values(url, topic) == [b"second"]


def test_an_interruption_after_a_bad_record_fails_no_good_one(url, admin, topic, monkeypatch):
    admin.create_topic(topic, cleanup_policy="compact", max_message_bytes=20_000)
    salvage = Delivery._salvage

    def interrupted(delivery, queue):
        monkeypatch.undo()
        salvage(delivery, queue)
        raise ZeroDivisionError  # As a signal handler may.

    monkeypatch.setattr(Delivery, "_salvage", interrupted)
    # A handler runs in the caller's thread, but the ticker could be first at the broker's answer.
    monkeypatch.setattr(ThreadDriver, "start_ticking", lambda *_: None)
    sent = [b"%03d" % n * 333 for n in range(200)]
    with tailrace.Producer(url, linger=60) as producer:
        for n, value in enumerate(sent):
            producer.send(topic, value, key=None if n == 3 else value[:3])
        with pytest.raises(ZeroDivisionError):
            producer.flush()
        with pytest.raises(tailrace.InvalidRecordError):
            producer.flush()
    assert values(url, topic) == sent[:3] + sent[4:]
