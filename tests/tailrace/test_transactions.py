"""Transactions, against a real broker."""

import asyncio
import contextlib

import pytest

import tailrace
from tailrace import aio
from tests.support import Raw, produce, producer_batch, records, values, wait_until


class UndoError(Exception):
    pass


@pytest.fixture
def producer(url, topic):
    """Makes producers with one transactional id, and closes them."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            tailrace.Producer(url, **{"transactional_id": topic} | options)
        )


@contextlib.contextmanager
def aborted(producer, consumer=None):
    with pytest.raises(UndoError), producer.transaction(consumer):  # noqa: PT012
        yield
        producer.flush()
        raise UndoError


def is_stable(admin, topic):
    return all(p.stable_offset == p.end_offset for p in admin.describe_topic(topic).partitions)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_all_of_a_transaction_is_read_or_none(url, admin, topic, producer, compression):
    admin.create_topic(topic, partitions=4)
    other, writer = f"{topic}-b", producer(compression=compression)

    def write(value):
        for partition in range(4):
            writer.send(topic, value, partition=partition)
        writer.send(other, value)

    with writer.transaction():
        write(b"first")
        writer.flush()
        assert values(url, topic) == values(url, other) == []
        assert values(url, other, isolation="read_uncommitted") == [b"first"]
    with aborted(writer):
        write(b"aborted")
    with writer.transaction():
        write(b"last")
    assert values(url, other) == [b"first", b"last"]
    assert sorted(values(url, topic)) == [b"first"] * 4 + [b"last"] * 4
    assert values(url, other, isolation="read_uncommitted") == [b"first", b"aborted", b"last"]
    with Raw(url) as raw:
        raw.call("fetch", parts=[{"topic": other, "partition": 0, "offset": 0}])
        assert b"last" in raw.frames[0]
        assert b"aborted" not in raw.frames[0]


def test_an_open_transaction_holds_back_what_follows_and_markers_are_no_gaps(
    url, admin, topic, producer
):
    writer, gaps = producer(), []
    produce(url, topic, [b"before"])
    with tailrace.Consumer(url, topic, on_gap=gaps.append) as reader:
        with aborted(writer):
            writer.send(topic, b"aborted").result()
            produce(url, topic, [b"after"])
            assert [r.value for r in reader.poll() + reader.poll(0.1)] == [b"before"]
            (partition,) = admin.describe_topic(topic).partitions
            assert (partition.stable_offset, partition.end_offset) == (1, 3)
        assert [(r.offset, r.value) for r in reader.poll(30)] == [(2, b"after")]
        assert (reader.lag(), gaps) == ({(topic, 0): 0}, [])


def test_offsets_commit_with_the_output_and_an_abort_rewinds(url, admin, topic, producer):
    produce(url, topic, [b"0", b"1", b"2", b"3"])
    out, writer = f"{topic}-out", producer()
    with tailrace.Consumer(url, topic, group=topic) as reader:
        with writer.transaction(reader):
            writer.send(out, reader.poll(max_records=1)[0].value)
        early = reader.poll(max_records=1)
        with aborted(writer, reader):
            writer.send_many(out, [r.value for r in early + reader.poll()])
            with pytest.raises(ValueError, match="commits for it"):
                reader.commit()
        assert reader.position(topic, 0) == 1
        assert admin.describe_group(topic).partitions[0].committed_offset == 1
        with writer.transaction(reader):
            writer.send_many(out, [r.value for r in reader.poll()])
    assert values(url, out) == [b"0", b"1", b"2", b"3"]
    assert admin.describe_group(topic).partitions[0].lag == 0


def test_a_partition_changes_hands_only_after_the_transaction_that_read_it(
    url, admin, topic, producer
):
    admin.create_topic(topic, partitions=2)
    for partition in (0, 1):
        produce(url, topic, [b"x"], partition=partition)
    writer = producer()
    with tailrace.Consumer(url, topic, group=topic) as first, contextlib.ExitStack() as stack:
        with writer.transaction(first):
            assert len(list(first.read_to_end())) == 2
            second = stack.enter_context(tailrace.Consumer(url, topic, group=topic))
            assert first.poll(0.3) == second.poll(0.3) == second.assignment() == []
        while not second.assignment():
            assert first.poll(0.01) == second.poll(0.01) == []
        assert second.poll(0) == []


def test_an_evicted_member_cannot_commit_its_transaction(url, topic, producer):
    produce(url, topic, [b"x"])
    out, writer = f"{topic}-out", producer()
    with (
        tailrace.Consumer(url, topic, group=topic, max_poll_interval=1.0) as slow,
        tailrace.Consumer(url, topic, group=topic) as other,
    ):
        for polls_again in (False, True):
            with pytest.raises(tailrace.RebalancedError), writer.transaction(slow):  # noqa: PT012
                writer.send(out, wait_until(slow.poll)[0].value).result()
                other = other or tailrace.Consumer(url, topic, group=topic)
                wait_until(other.poll)
                if polls_again:
                    slow.poll(0)
            other = other.close()
    assert values(url, out) == []


def test_a_zombie_is_fenced_and_its_transaction_aborted(url, admin, topic, producer):
    zombie = producer()
    with pytest.raises(tailrace.FencedError) as fenced, zombie.transaction():  # noqa: PT012
        zombie.send(topic, b"zombie").result()
        successor = producer()
        assert is_stable(admin, topic)
        zombie.send(topic, b"late")
    assert type(fenced.value) is tailrace.FencedError
    with pytest.raises(tailrace.FencedError), zombie.transaction():
        pass
    with successor.transaction():
        successor.send(topic, b"successor")
    assert values(url, topic) == [b"successor"]
    producer()
    with pytest.raises(tailrace.FencedError), successor.transaction():
        pass


@pytest.mark.parametrize("sends_late", [False, True])
@pytest.mark.parametrize("by", ["time-out", "operator"])
def test_a_transaction_ended_from_outside_is_reported_and_the_next_works(
    url, admin, topic, producer, by, sends_late
):
    writer = producer(transaction_timeout=2 if by == "time-out" else 60)
    with pytest.raises(tailrace.TransactionAbortedError), writer.transaction():  # noqa: PT012
        writer.send(topic, b"slow").result()
        if by == "operator":
            (found,) = [t for t in admin.list_transactions() if t.transactional_id == topic]
            assert (found.status, found.partitions) == ("open", [(topic, 0)])
            admin.abort_transaction(topic)
        wait_until(lambda: is_stable(admin, topic))
        if sends_late:
            writer.send(topic, b"late")
    with pytest.raises(tailrace.UnknownTransactionError):
        admin.abort_transaction(topic)
    with writer.transaction():
        writer.send(topic, b"quick")
    assert values(url, topic) == [b"quick"]


def test_late_messages_of_one_transaction_cannot_touch_the_next(url, admin, topic):
    admin.create_topic(topic)
    part, name = {"topic": topic, "partition": 0}, {"transactional_id": topic}
    with Raw(url) as raw:

        def write(producer, sequence, value):
            batch = producer_batch([value], producer["id"], producer["epoch"], sequence, True)
            return raw.produce(topic, batch)

        def commit_offset(producer):
            parts = [part | {"offset": 1}]
            return raw.call("commit", group=topic, parts=parts, producer=producer)

        old = raw.call("init_producer", **name, instance=1, timeout_ms=60_000)
        assert write(old, 0, b"early")["error"]["code"] == "not_enlisted"
        raw.call("enlist", **name, producer=old, parts=[part], group=topic)
        write(old, 0, b"aborted")
        new = raw.call("end_transaction", **name, producer=old, commit=False)
        for _ in ("after the abort", "in the next transaction"):
            assert write(old, 1, b"late")["error"]["code"] == "fenced"
            assert commit_offset(old)["code"] == "fenced"
            for late in (
                raw.call("end_transaction", **name, producer=old, commit=True),
                raw.call("enlist", **name, producer=old, parts=[part]),
            ):
                assert late["code"] == "transaction_aborted"
            assert raw.call("end_transaction", **name, producer=old, commit=False) == new
            raw.call("enlist", **name, producer=new, parts=[part], group=topic)
            assert write(new, 0, b"next") == {"offset": 2}
        raw.call("end_transaction", **name, producer=new, commit=True)
        assert raw.call("get_commits", group=topic)["parts"] == []
        absurd = raw.call("init_producer", **name, instance=2, timeout_ms=10**12)
        assert absurd["code"] == "invalid_argument"
    assert values(url, topic) == [b"next"]
    assert is_stable(admin, topic)


def test_a_failed_record_dooms_its_transaction_even_if_the_error_is_caught(
    url, admin, topic, producer
):
    admin.create_topic(topic, max_message_bytes=100)
    writer = producer()
    with pytest.raises(tailrace.RecordTooLargeError), writer.transaction():  # noqa: PT012
        writer.send(topic, b"small").result()
        writer.send(topic, bytes(1000))
        with contextlib.suppress(tailrace.RecordTooLargeError):
            writer.flush()
    with writer.transaction():
        writer.send(topic, b"next")
    assert values(url, topic) == [b"next"]


def test_an_ephemeral_topic_refuses_transactions(url, admin, topic, producer):
    admin.create_topic(topic, cleanup_policy="ephemeral", ephemeral_buffer_bytes="1MiB")
    writer = producer()
    with pytest.raises(tailrace.InvalidArgumentError, match="is ephemeral"), writer.transaction():
        writer.send(topic, b"x")
    assert values(url, topic, isolation="read_uncommitted") == []


def test_a_topic_that_is_made_anew_fails_one_transaction_only(url, admin, topic, producer):
    writer = producer()
    with writer.transaction():
        writer.send(topic, b"old").result()
        admin.delete_topic(topic)
    with pytest.raises(tailrace.UnknownTopicError), writer.transaction():
        writer.send(topic, b"stale")
    with writer.transaction():
        writer.send(topic, b"new")
    assert values(url, topic) == [b"new"]


def test_compaction_respects_open_and_aborted_transactions(url, admin, topic, producer):
    admin.create_topic(topic, cleanup_policy="compact")
    writer = producer()
    for value in (b"old", b"kept"):
        with writer.transaction():
            writer.send(topic, value, key=b"k")
    with aborted(writer):
        writer.send(topic, b"aborted", key=b"k")
        writer.send(topic, None, key=b"k")
    admin.compact(topic)
    with aborted(writer):
        writer.send(topic, b"open", key=b"k").result()
        admin.compact(topic)
        assert values(url, topic) == [b"kept"]
    admin.compact(topic)
    assert [(r.offset, r.value) for r in records(url, topic, isolation="read_uncommitted")] == [
        (2, b"kept")
    ]


def test_misuse_is_refused(url, topic, producer):
    writer = producer()
    with pytest.raises(ValueError, match="sends only in"):
        writer.send(topic, b"outside")
    with writer.transaction():
        writer.send(topic, b"inside")
        with pytest.raises(ValueError, match="do not nest"), writer.transaction():
            pass
    with (
        tailrace.Consumer(url, topic) as alone,
        pytest.raises(ValueError, match="needs a group"),
        writer.transaction(alone),
    ):
        pass
    with (
        pytest.raises(ValueError, match="needs a producer"),
        producer(transactional_id=None).transaction(),
    ):
        pass
    for options in ({"transactional_id": ""}, {"transaction_timeout": 1e9}, {"idempotent": False}):
        with pytest.raises(tailrace.InvalidArgumentError):
            producer(**options)
    assert values(url, topic) == [b"inside"]


def test_an_asyncio_transaction_commits_and_a_cancelled_one_aborts(url, admin, topic):
    produce(url, topic, [b"0", b"1"])
    out = f"{topic}-out"

    async def main():
        async with (
            aio.Consumer(url, topic, group=topic) as reader,
            aio.Producer(url, transactional_id=topic) as writer,
            aio.Admin(url) as operator,
        ):
            stored = asyncio.Event()

            async def step(hang):
                async with writer.transaction(reader):
                    await (await writer.send_many(out, [r.value for r in await reader.poll()]))
                    stored.set()
                    await asyncio.sleep(hang)

            task = asyncio.create_task(step(600))
            await stored.wait()
            assert topic in [t.transactional_id for t in await operator.list_transactions()]
            task.cancel()
            await asyncio.wait([task])
            with pytest.raises(tailrace.UnknownTransactionError):
                await operator.abort_transaction(topic)
            await step(0)

    asyncio.run(main())
    assert values(url, out) == [b"0", b"1"]
    assert admin.describe_group(topic).partitions[0].committed_offset == 2
