"""Consuming by column."""

import asyncio
import contextlib

import pytest

import tailrace
import tailrace.aio
from tests.support import produce, records


def rows_of(batch):
    def field(start, length):
        return None if length < 0 else batch.data[start : start + length].tobytes()

    keys = map(field, batch.key_starts, batch.key_lengths)
    values = map(field, batch.value_starts, batch.value_lengths)
    rows = zip(batch.offsets, batch.timestamps_ms, keys, values, strict=True)
    return [(batch.topic, batch.partition, *row) for row in rows]


def drain(consumer, count):
    batches = []
    while sum(map(len, batches)) < count:
        batches += consumer.poll_batches(60)
    return batches


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_columns_and_arrow_hold_what_records_do(url, admin, topic, compression):
    admin.create_topic(topic, partitions=3)
    with tailrace.Producer(url, compression=compression) as producer:
        producer.send(topic, None, key=b"", headers=[("é", None), ("h", b"1")], timestamp_ms=5)
        producer.send_many(topic, [b"%0999d" % n for n in range(9000)])
    expected = sorted(records(url, topic), key=lambda r: (r.partition, r.offset))
    with tailrace.Consumer(url, topic) as consumer:
        batches = sorted(drain(consumer, len(expected)), key=lambda b: b.partition)
        assert consumer.poll_batches(0) == []
        assert set(consumer.lag().values()) == {0}
    assert [row for batch in batches for row in rows_of(batch)] == [
        (r.topic, r.partition, r.offset, r.timestamp_ms, r.key, r.value) for r in expected
    ]
    arrow = [row for batch in batches for row in batch.to_arrow().to_pylist()]
    assert [(a["key"], a["value"], [tuple(h.values()) for h in a["headers"]]) for a in arrow] == [
        (r.key, r.value, r.headers) for r in expected
    ]
    with pytest.raises(ValueError, match="read-only"):
        batches[0].value_starts[0] = 10**9


def test_it_takes_turns_with_poll_and_a_commit_covers_it(url, topic):
    produce(url, topic, [b"%d" % n for n in range(10)])
    with tailrace.Consumer(url, topic, group=topic) as consumer:
        assert [record.offset for record in consumer.poll(60, max_records=3)] == [0, 1, 2]
        assert consumer.poll_batches(60)[0].offsets.tolist() == list(range(3, 10))
        consumer.commit()
        produce(url, topic, [b"next"])
        assert [record.value for record in consumer.poll(60)] == [b"next"]
    assert [record.offset for record in records(url, topic, group=topic)] == [10]


def test_it_hides_what_was_aborted_and_reports_a_gap(url, admin, topic):
    with tailrace.Producer(url, transactional_id=topic) as producer:
        for value in (b"trimmed", b"aborted", b"kept"):
            with contextlib.suppress(KeyError), producer.transaction():
                producer.send(topic, value).result()
                if value == b"aborted":
                    raise KeyError
    gaps = []
    with tailrace.Consumer(url, topic, start=0, on_gap=gaps.append) as consumer:
        admin.delete_records(topic, 0, 1)
        assert [row[-1] for row in rows_of(*consumer.poll_batches(60))] == [b"kept"]
        assert consumer.position(topic, 0) == 6
    assert gaps == [tailrace.Gap(topic, 0, 0, 0, "trimmed")]


def test_the_asyncio_consumer_has_it_too(url, topic):
    async def main():
        async with tailrace.aio.Consumer(url, topic) as consumer:
            return await consumer.poll_batches(60)

    produce(url, topic, [b"a", b"b"])
    assert [row[-1] for row in rows_of(*asyncio.run(main()))] == [b"a", b"b"]
