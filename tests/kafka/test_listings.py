"""ListGroups and ListTransactions, whose rows the gateway encodes itself, a page at a time."""

import asyncio

import msgspec
import pytest
from kio.schema.errors import ErrorCode as Code

from tailrace.broker.kafka import codec
from tailrace.workers import coordinators, pacing
from tailrace.workers.api.topics import coordinator_of
from tests.kafka.wire import KEYS, Wire

COUNT = 2 * coordinators.PAGE_ROWS + 1


@pytest.fixture(scope="module")
def names(shared_broker):
    """One coordinator has them all, as groups and as ids. Some need two bytes for their length."""
    every = (f"listed-{number}-{'é' * (number % 100)}" for number in range(100 * COUNT))
    chosen = [name for name in every if coordinator_of(name) == 0][:COUNT]
    topics = [{"name": "listed", "partitions": [{"committed_offset": 0}]}]
    with Wire(shared_broker.bootstrap_servers) as kafka:
        kafka.call("Metadata", topics=[{"name": "listed"}])
        ids = {}
        for name in chosen:
            kafka.call("OffsetCommit", group_id=name, topics=topics)
            made = kafka.call("InitProducerId", transactional_id=name, transaction_timeout=1000)
            ids[name] = made.producer_id
        yield ids
        kafka.call("DeleteGroups", groups_names=chosen)


@pytest.mark.parametrize("version", range(6))
def test_each_version_lists_all_groups_of_several_pages(kafka, names, version):
    found = [each for each in kafka.call("ListGroups", version).groups if each.group_id in names]
    assert sorted(each.group_id for each in found) == sorted(names)
    fields = "protocol_type", "group_state", "group_type"
    labels = {tuple(getattr(each, field, None) for field in fields) for each in found}
    assert labels == {
        ("consumer", "Empty" * (version > 3) or None, "classic" * (version > 4) or None)
    }


@pytest.mark.parametrize("version", range(3))
def test_each_version_lists_all_ids_of_several_pages(kafka, names, version):
    found = kafka.call("ListTransactions", version).transaction_states
    own = [each for each in found if each.transactional_id in names]
    assert sorted((each.transactional_id, each.producer_id) for each in own) == sorted(
        names.items()
    )
    assert {each.transaction_state for each in own} == {"Empty"}


def test_filters_apply_to_every_page(kafka, names):
    found = kafka.call("ListTransactions", transactional_id_pattern="listed-.*7-é*")
    wanted = {name for name in names if "7-" in name}
    assert {each.transactional_id for each in found.transaction_states} == wanted != set()
    stable = kafka.call("ListGroups", states_filter=["stable"]).groups
    assert not names.keys() & {each.group_id for each in stable}


@pytest.mark.parametrize("count", [0, 1, 126, 127, 20_000])
@pytest.mark.parametrize("version", [0, 2, 3])
def test_encoded_rows_are_the_bytes_that_kio_writes(version, count):
    groups = [codec.Fields(group_id=f"g{n}", protocol_type="p" * (n % 200)) for n in range(count)]
    rows = codec.EncodedArray(flexible=version >= 3)
    for each in groups:
        rows.extend([rows.string(each.group_id) + rows.string(each.protocol_type)])
    header, fields = codec.Header(KEYS["ListGroups"], version, 7), {"error_code": Code.none}
    ours = codec.write_response(header, codec.Fields(groups=(), rows=rows, **fields))
    assert b"".join(ours) == b"".join(
        codec.write_response(header, codec.Fields(groups=groups, **fields))
    )


def test_a_worker_lets_other_tasks_run_between_the_pages_of_a_listing(monkeypatch):
    async def list_beside_another_task():
        def describe(page):
            events.append(len(page))
            asyncio.get_running_loop().call_soon(events.append, "other")
            return page

        return await coordinators._pages(list(map(str, range(COUNT))), describe)

    events, size = [], coordinators.PAGE_ROWS
    monkeypatch.setattr(pacing.Pacer.__init__, "__defaults__", (0.0,))
    pages = asyncio.run(list_beside_another_task()).pages
    assert events == [size, "other", size, "other", 1, "other"]
    assert [name for page in pages for name in msgspec.msgpack.decode(page)] == [
        str(number) for number in range(COUNT)
    ]
