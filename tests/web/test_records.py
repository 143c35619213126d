"""Storing, reading and following records over HTTP."""

import codecs
import contextlib
import json
import random
from itertools import islice

import msgspec
import pytest

import tailrace
from tests.support import produce, records, values
from tests.web.support import NDJSON


def pages(api, topic, query):
    page = {"next": "", "more": True}
    while page["more"]:
        yield (page := api("GET", f"/v1/topics/{topic}/records?{query}&from={page['next']}"))


def test_a_body_is_stored_as_it_is_and_shown_as_the_command_line_shows_it(api, url, topic):
    path = f"/v1/topics/{topic}/records"
    assert api("POST", f"{path}?key=k%C3%A9", b"\xff\0") == {
        "partition": 0,
        "offset": 0,
        "count": 1,
    }
    assert api("POST", path, "é\n".encode())["offset"] == 1
    assert api("POST", path, b"")["offset"] == 2
    assert [(r.key, r.value) for r in records(url, topic)] == [
        ("ké".encode(), b"\xff\0"),
        (None, "é\n".encode()),
        (None, b""),
    ]
    assert api.values(topic) == [{"base64": "/wA="}, "é\n", ""]
    api("POST", f"{path}?key=%ff%00", b"binary key")
    assert [api.values(topic, f"key={key}") for key in ("%ff%00", "%fe%00")] == [["binary key"], []]
    for query in ("%ff=1", "from=%ff", "partition=%ff", "order=%ff"):
        assert api.refusal("GET", f"{path}?{query}") == (400, "invalid_argument")
    assert api.refusal("POST", path, b"x", {"content-encoding": "gzip"}) == (
        400,
        "invalid_argument",
    )


@pytest.mark.parametrize(("mark", "end"), [(b"", b"\n"), (codecs.BOM_UTF8, b"\r\n\r\n")])
def test_ndjson_is_taken_as_people_save_it_and_a_page_can_be_sent_again(api, url, topic, mark, end):
    lines = [
        b'{"key": "a", "value": null, "timestamp_ms": 5}',
        b'{"value": "v", "headers": [["h", {"base64": "/w=="}]]}',
    ]
    assert api("POST", f"/v1/topics/{topic}/records", mark + end.join(lines), NDJSON)["count"] == 2
    again = "\n".join(map(json.dumps, api("GET", f"/v1/topics/{topic}/records")["records"]))
    api("POST", f"/v1/topics/{topic}/records", again.encode(), NDJSON)
    found = records(url, topic)
    assert [(r.key, r.value, r.headers) for r in found] == [
        (b"a", None, []),
        (None, b"v", [("h", b"\xff")]),
    ] * 2
    assert found[2].timestamp_ms == 5


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (b'{"value": "a"}\n\n{"id": 7}\n', "line 3"),
        (b'{"value": "a"}\n{"value": "\xff"}', "line 2"),
        (b'{"value": "a"}\n{"value": "cut', "line 2"),
        ('{"value": "a"}\n'.encode("utf-16"), "UTF-16"),
        (b"\n", "no record"),
        (b'{"value": "a"}\n{"value": "b", "undecided": true}', "record 2 is marked as undecided"),
    ],
)
def test_bad_ndjson_names_its_fault_and_stores_nothing(api, admin, url, topic, body, says):
    admin.create_topic(topic)
    status, answer = api.attempt("POST", f"/v1/topics/{topic}/records", body, NDJSON)
    assert (status, answer["code"], says in answer["message"]) == (400, "invalid_record", True)
    assert values(url, topic) == []


@pytest.mark.parametrize("order", ["oldest", "newest"])
@pytest.mark.parametrize(
    ("query", "keeps"),
    [("", lambda n: True), ("key=3&grep=7", lambda n: n % 5 == 3 and "7" in str(n))],
)
def test_pages_have_each_committed_record_once(api, admin, url, topic, order, query, keeps):
    admin.create_topic(topic, partitions=3)
    dice, numbers = random.Random(1), iter(range(1200))
    with tailrace.Producer(url, transactional_id=topic, compression="lz4") as producer:
        while some := list(islice(numbers, dice.randint(1, 90))):
            with contextlib.suppress(ZeroDivisionError), producer.transaction():
                producer.send(topic, "aborted 7", key="3").result()
                raise ZeroDivisionError
            with producer.transaction():
                keys = [str(n % 5) for n in some]
                producer.send_many(
                    topic,
                    list(map(str, some)),
                    keys=keys,
                    timestamps_ms=some,
                    partition=dice.randrange(3),
                )
    found = [
        r for page in pages(api, topic, f"order={order}&limit=37&{query}") for r in page["records"]
    ]
    seen, wanted = [int(each["value"]) for each in found], list(filter(keeps, range(1200)))
    assert (sorted(seen) if order == "oldest" else seen[::-1]) == wanted


def test_a_read_begins_where_it_is_told(api, admin, url, topic):
    admin.create_topic(topic, partitions=2)
    produce(
        url,
        topic,
        list("abcd"),
        keys=list("xyxy"),
        timestamps_ms=[0, 1000, 2000, 3000],
        partition=0,
    )
    produce(url, topic, ["other"], timestamps_ms=[0], partition=1)
    for query, wanted in {
        "partition=0&from=2": "cd",
        "from=1970-01-01T01:00:01+01:00": "bcd",
        "partition=0&last=3&limit=2": "bc",
        "key=x&last=1": "c",
        "from=latest": "",
        "last=0": "",
        "partition=0-0&order=newest&from=2": "ba",
    }.items():
        assert api.values(topic, query) == list(wanted), query
    for query in (
        "from=yesterday",
        "from=1970-01-01T00:00",
        "from=cx",
        "limit=0",
        "lsat=1",
        "last=1&from=0",
        "partition=1-0",
    ):
        assert api.refusal("GET", f"/v1/topics/{topic}/records?{query}") == (
            400,
            "invalid_argument",
        ), query
    assert api.refusal("GET", f"/v1/topics/{topic}/records?partition=2") == (
        404,
        "unknown_partition",
    )
    assert api.refusal("GET", f"/v1/topics/{topic}/records?from=99") == (400, "offset_out_of_range")


def test_a_cursor_is_told_of_a_gap_of_new_partitions_and_of_its_topics_deletion(
    api, admin, url, topic
):
    path = f"/v1/topics/{topic}/records"
    produce(url, topic, list("abcd"))
    cursor = api("GET", f"{path}?limit=1")["next"]
    admin.delete_records(topic, 0, 3)
    admin.add_partitions(topic, 2)
    produce(url, topic, ["new"], partition=1)
    page = api("GET", f"{path}?from={cursor}")
    assert [(g["first_offset"], g["last_offset"], g["reason"]) for g in page["gaps"]] == [
        (1, 2, "trimmed")
    ]
    assert sorted(each["value"] for each in page["records"]) == ["d", "new"]
    with api.tail(topic, "partition=0", cursor) as events:
        assert [kind for kind, _, _ in islice(events, 2)] == ["gap", "record"]
    admin.delete_topic(topic)
    produce(url, topic, list("abcd"))
    assert api.refusal("GET", f"{path}?from={cursor}") == (404, "unknown_topic")


def test_a_page_of_large_records_is_bounded(api, url, topic):
    produce(url, topic, ["x" * 3_000_000] * 5)
    for order in ("oldest", "newest"):
        sizes = [len(page["records"]) for page in pages(api, topic, f"order={order}")]
        assert (sum(sizes), max(sizes)) == (5, 3)


def test_json_and_msgpack_are_formatted_exactly(api, url, topic):
    big = 2**63 + 1
    produce(
        url,
        topic,
        [
            b'{"n":%d}' % big,
            msgspec.msgpack.encode({"n": big}),
            b"12",
            b"\xff",
            b"[" * 500 + b"1," * 5000 + b"1" + b"]" * 500,
        ],
    )
    found = api("GET", f"/v1/topics/{topic}/records?pretty=true")["records"]
    text = f'{{\n  "n": {big}\n}}'
    assert [each.get("pretty") for each in found] == [
        {"format": "json", "text": text},
        {"format": "msgpack", "text": text},
        None,
        None,
        None,
    ]


def test_tails_follow_and_resume_after_any_event(api, admin, url, topic):
    admin.create_topic(topic, partitions=2)
    produce(url, topic, ["old"], partition=1)
    with api.tail(topic) as whole, api.tail(topic, "from=latest&grep=2") as some:
        for partition in (0, 1):
            produce(url, topic, [f"{partition}.{n}" for n in (1, 2, 3)], partition=partition)
        events = list(islice(whole, 7))
        assert sorted(data["value"] for _, data, _ in islice(some, 2)) == ["0.2", "1.2"]
        for count, (_, _, last_id) in enumerate(events[:-1], 1):
            with api.tail(topic, "last=1", last_id) as resumed:
                rest = sorted(data["value"] for _, data, _ in islice(resumed, 7 - count))
            assert rest == sorted(data["value"] for _, data, _ in events[count:])
        admin.delete_topic(topic)
        assert [(kind, data["code"]) for kind, data, _ in whole] == [("error", "unknown_topic")]


def test_tails_that_wait_together_each_get_their_own_records_and_ids(api, admin, url, topic):
    admin.create_topic(topic, partitions=2)
    wanted = {"": "abc", "partition=1": "bc", "key=k": "c", "pretty=true": "abc", "grep=a": "a"}
    with contextlib.ExitStack() as stack:
        tails = [(stack.enter_context(api.tail(topic, q)), q) for q in sorted([*wanted] * 2)]
        for value, place in {"a": "0", "b": "1", "c": "1&key=k"}.items():
            api("POST", f"/v1/topics/{topic}/records?partition={place}", b'["%b"]' % value.encode())
        for events, query in tails:
            found = sorted(islice(events, len(wanted[query])), key=lambda each: each[1]["value"])
            assert "".join(json.loads(data["value"])[0] for _, data, _ in found) == wanted[query]
            assert {"pretty" in data for _, data, _ in found} == {query == "pretty=true"}
            rests = [api.values(topic, f"{query}&from={last_id}") for _, _, last_id in found]
            assert sorted(map(len, rests)) == list(range(len(found)))


def test_a_tail_that_falls_behind_misses_nothing_and_holds_no_other_up(api, url, topic):
    produce(url, topic, ["first"])
    with api.tail(topic) as slow, api.tail(topic) as quick:
        next(quick)
        for step in range(12):
            produce(url, topic, ["x" * 20_000] * 100)
            assert [data["offset"] for _, data, _ in islice(quick, 100)][-1] == 100 * (step + 1)
        assert [data["offset"] for _, data, _ in islice(slow, 1201)] == list(range(1201))
