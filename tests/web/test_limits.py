"""The server's limits and its hard times. It runs in this process, so that limits can be lower."""

import asyncio
import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import psutil
import pytest

from tailrace._client import span_reader
from tailrace._protocol import wire
from tailrace._protocol.limits import KIB, MIB
from tailrace._transport.session import Session
from tailrace.broker.web import limits, reading, tails, taking
from tailrace.broker.web.app import make_app
from tailrace.broker.web.call import ApiCall
from tailrace.broker.web.logins import Logins
from tailrace.broker.web.server import HttpServer
from tailrace.workers.api.settings import BrokerSettings
from tests.support import Served, hung, info, produce, values, wait_until
from tests.web.support import NDJSON, Api

EVENTS = {"accept": "text/event-stream"}
OVERLOADED = 503, "overloaded"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Tests may pause this broker, and kill its worker."""
    served = Served(tmp_path_factory.mktemp("limits"), "--workers=1")
    yield served.url
    served.kill()


@pytest.fixture(scope="module")
def loop():
    """The server's locks belong to the first loop that waits for them."""
    with asyncio.Runner() as runner:
        thread = threading.Thread(target=(loop := runner.get_loop()).run_forever)
        thread.start()
        yield loop
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


class LocalApi(Api):
    def __init__(self, listener, server):
        super().__init__(f"http://127.0.0.1:{listener.getsockname()[1]}")
        self.connections = server.server_state.connections
        assert self.description
        wait_until(lambda: not self.connections)

    def begin(self, text):
        """Return a connection that has sent this, and that takes in little while it is not read."""
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * KIB)
        client.settimeout(30)
        client.connect(self.address)
        client.sendall(text.encode())
        return client


@pytest.fixture
def start(url, loop, monkeypatch):
    """Starts a server with these limits, and returns its client."""

    def start(**lowered):
        for name, value in lowered.items():
            monkeypatch.setattr(limits, name, value)
        settings = BrokerSettings(listen=url, workers=1)
        logins = Logins(settings, None)
        server = HttpServer(make_app(settings, logins))
        listener = socket.create_server(("127.0.0.1", 0))

        async def serve():
            await server.serve([listener])
            await logins.close()

        stack.callback(asyncio.run_coroutine_threadsafe(serve(), loop).result, 60)
        stack.callback(setattr, server, "should_exit", True)
        stack.callback(loop.call_soon_threadsafe, logins.end_waits)
        return LocalApi(listener, server)

    with contextlib.ExitStack() as stack:
        yield start
    assert (ApiCall.held_bytes, tails.Feeds._all_tails, tails.Feeds._all_feeds) == (0, 0, 0)


def head(method, topic, *lines, query="", version="1.1"):
    first = f"{method} /v1/topics/{topic}/records?{query} HTTP/{version}"
    return "\r\n".join([first, "host: localhost", *lines, "", ""])


def rest_of(client):
    """Return all that comes until the server ends the connection."""
    pieces = []
    with client, contextlib.suppress(ConnectionResetError):
        while piece := client.recv(MIB):
            pieces.append(piece)
    return b"".join(pieces)


def refusal_of(client):
    top, _, body = rest_of(client).partition(b"\r\n\r\n")
    return int(top.split()[1]), json.loads(body)["code"]


def calls_of(monkeypatch, owner, name):
    """Return a list that gets the arguments of each call of that method."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or method(*given))
    return calls


def test_a_client_that_is_slow_to_send_loses_its_connection_and_a_quiet_tail_does_not(
    start, url, topic
):
    api = start(STUCK_SECONDS=0.5)
    produce(url, topic, ["old"])
    with api.tail(topic, "from=latest") as events:
        silent, half_a_head = api.begin(""), api.begin(head("POST", topic)[:-4])
        half_a_second_head = api.begin(head("GET", topic) + head("GET", topic)[:-4])
        idle = api.begin(head("GET", topic))
        half_a_body = api.begin(head("POST", topic, "content-length: 2") + "x")
        assert (rest_of(silent), rest_of(half_a_head)) == (b"", b"")
        assert [rest_of(each).count(b"HTTP/1.1 200") for each in (idle, half_a_second_head)] == [
            1,
            1,
        ]
        assert refusal_of(half_a_body) == (408, "slow_request")
        produce(url, topic, ["new"])
        assert next(events)[1]["value"] == "new"
    assert values(url, topic) == [b"old", b"new"]


def test_a_head_that_trickles_in_gets_no_more_time(start, topic):
    client = start(STUCK_SECONDS=0.3).begin(head("GET", topic, "slow: ")[:-4])
    with client, pytest.raises(ConnectionError):
        wait_until(lambda: client.sendall(b"a"), 30)


@pytest.mark.parametrize("accept", ["text/event-stream", "application/json"])
def test_a_tail_or_a_page_that_is_never_read_costs_only_its_connection(start, url, topic, accept):
    api = start(STUCK_SECONDS=1)
    produce(url, topic, ["x" * 20_000] * 400)
    with api.tail(topic, "from=latest") as events:
        unread = api.begin(head("GET", topic, f"accept: {accept}", query="limit=400"))
        assert unread.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: len(api.connections) == 1)
        assert rest_of(unread).count(b'"offset"') < 400
        assert api("POST", f"/v1/topics/{topic}/records", b"new")["offset"] == 400
        assert next(events)[1]["value"] == "new"
        wait_until(lambda: tails.Feeds._all_tails == 1)


def test_little_is_kept_for_a_tail_that_is_not_read_and_it_misses_nothing(start, url, topic):
    api, count = start(FEED_BYTES=64 * KIB), 60
    produce(url, topic, ["old"])
    accept = "accept: text/event-stream"
    with api.begin(head("GET", topic, accept, query="from=latest", version="1.0")) as slow:
        lines = slow.makefile("rb")
        assert lines.readline().split()[1] == b"200"
        (transport,) = (each.transport for each in api.connections)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * KIB)
        with api.tail(topic, "from=latest") as quick:
            for offset in range(1, count + 1):
                api("POST", f"/v1/topics/{topic}/records", b"x" * 12_000)
                assert next(quick)[1]["offset"] == offset
        assert 0 < transport.get_write_buffer_size() < 200 * KIB
        found = (json.loads(line[6:]) for line in lines if line.startswith(b"data: "))
        assert [each["offset"] for each in islice(found, count)] == list(range(1, count + 1))
        lines.close()


def test_tails_and_their_topics_are_limited_until_one_ends(start, admin, topic):
    def refusal(name):
        with api.open("GET", f"/v1/topics/{name}/records", None, EVENTS) as response:
            return response.status != 200 and (response.status, json.load(response)["code"])

    api, names = start(MAX_TAILS=3, MAX_FEEDS=2), [f"{topic}-{each}" for each in "abc"]
    for name in names:
        admin.create_topic(name)
    with api.tail(names[0]) as events:
        with api.tail(names[1]):
            assert refusal(names[2]) == OVERLOADED
            with api.tail(names[0]):
                assert refusal(names[0]) == OVERLOADED
        wait_until(lambda: not refusal(names[2]))
        api("POST", f"/v1/topics/{names[0]}/records", b"still")
        assert next(events)[1]["value"] == "still"


def test_connections_beyond_the_limit_are_refused_and_the_earlier_ones_served(start, url, topic):
    api = start(MAX_CONNECTIONS=1, MAX_REFUSED=1)
    produce(url, topic, ["a"])
    first, refused, closed = (api.begin("") for _ in range(3))
    assert rest_of(closed) == b""
    first.sendall(head("GET", topic).encode())
    assert first.recv(12) == b"HTTP/1.1 200"
    refused.sendall(head("GET", topic).encode())
    assert refusal_of(refused) == OVERLOADED
    first.close()
    wait_until(lambda: not api.connections)
    assert api.values(topic) == ["a"]


def test_large_bodies_share_a_limit_that_small_ones_pass(start, topic):
    api, path = start(ALL_BODIES_BYTES=2 * MIB), f"/v1/topics/{topic}/records"
    large = head("POST", topic, f"content-length: {3 * MIB}", "connection: close") + "x" * 2 * MIB
    with api.begin(large):
        wait_until(lambda: ApiCall.held_bytes == 2 * MIB)
        assert api("POST", path, b"small")["offset"] == 0
        second = api.begin(large[: -MIB - 1])
        assert second.recv(12) == b"HTTP/1.1 503"
        second.close()
    wait_until(lambda: not ApiCall.held_bytes)
    assert api("POST", path, bytes(900_000))["offset"] == 1


def test_what_passes_a_limit_on_size_or_number_is_refused(start, admin, url, topic):
    api, path, queue = start(), f"/v1/topics/{topic}/records", f"/v1/queues/{topic}/g"
    admin.create_topic(topic)
    too_large, invalid = (413, "body_too_large"), (400, "invalid_argument")
    for end in (b"\n", b"\r"):
        assert api.refusal("POST", path, b'{"value":""}%b' % end * 1_000_001, NDJSON) == too_large
    assert api.refusal("POST", "/v1/topics", None, {"content-length": 4 * MIB + 1}) == too_large
    assert api("POST", f"{queue}/take", b"{}".ljust(4 * MIB))["jobs"] == []
    assert api.refusal("POST", f"{queue}/take", {"timeout": 60.1}) == invalid
    assert api.refusal("POST", f"{queue}/ack", {"ids": ["1.1.100.1.0.0.1.0"] * 10_001}) == invalid
    assert api.refusal("GET", f"{path}?limit=10001") == invalid
    assert api.refusal("GET", f"{path}?last=10001") == invalid
    assert (api.values(topic, "limit=10000"), values(url, topic)) == ([], [])


def test_the_newest_records_are_found_among_a_limited_number_of_partitions(start, admin, topic):
    api, path = start(MAX_NEWEST_PARTITIONS=2), f"/v1/topics/{topic}/records"
    admin.create_topic(topic, partitions=5)
    for number in (0, 2, 4):
        api(
            "POST",
            path + f"?partition={number}",
            json.dumps({"value": str(number), "timestamp_ms": number}),
            NDJSON,
        )
    status, answer = api.attempt("GET", f"{path}?order=newest")
    assert (status, "give a range" in answer["message"]) == (400, True)
    assert api.values(topic, "order=newest&partition=1-4") == ["4", "2"]


def test_a_search_that_runs_out_of_time_says_so_and_goes_on_from_its_cursor(start, url, topic):
    api, path = start(SCAN_SECONDS=0), f"/v1/topics/{topic}/records?grep=needle"
    produce(url, topic, ["x" * 20_000] * 200 + ["needle"])
    pages = [api("GET", path)]
    while pages[-1]["more"]:
        pages.append(api("GET", f"{path}&from={pages[-1]['next']}"))
    assert pages[0]["records"] == []
    assert [each["value"] for page in pages for each in page["records"]] == ["needle"]
    assert api.refusal("GET", f"{path}&last=1")[1] == "limit_exceeded"


def test_further_reads_wait_for_their_turn(start, url, topic, monkeypatch):
    async def held_up(*given):
        await go_on.wait()
        return await read_further(*given)

    api, go_on, read_further = start(), asyncio.Event(), reading._read_further
    produce(url, topic, ["a"])
    monkeypatch.setattr(reading, "_read_further", held_up)
    asked, begun = (calls_of(monkeypatch, reading.Access, name) for name in ("_reading", "reader"))
    with ThreadPoolExecutor(20) as pool:
        pages = [pool.submit(api.values, topic, "order=newest") for _ in range(20)]
        wait_until(lambda: len(asked) == 20)
        count = len(begun)
        go_on._loop.call_soon_threadsafe(go_on.set)
    assert (count, [each.result() for each in pages]) == (16, [["a"]] * 20)


def test_a_broker_that_does_not_answer_is_waited_for_only_so_long(start, url, topic):
    path = f"/v1/topics/{topic}/records"
    produce(url, topic, ["a"])
    api = start(BROKER_SECONDS=0.3)
    with hung(url):
        assert [api.refusal(method, path)[0] for method in ("GET", "POST")] == [503, 503]
    wait_until(lambda: api.attempt("GET", path)[0] == 200)


def test_tails_ride_out_a_brokers_outage_at_the_end_and_far_behind(start, url, topic, monkeypatch):
    def offsets(events, count):
        return [data.get("offset") for _, data, _ in islice(events, count)]

    monkeypatch.setattr(span_reader, "_TIMEOUT_SECONDS", 0.3)
    api, readers = start(PAGE_BYTES=MIB), calls_of(monkeypatch, reading.Access, "reader")
    produce(url, topic, ["x" * 20_000] * 1000)
    with (
        api.tail(topic, "from=latest") as at_the_end,
        api.tail(topic) as behind,
        ThreadPoolExecutor() as pool,
    ):
        with hung(url):
            catching_up = pool.submit(offsets, behind, 1001)
            readers.clear()
            # The feed has given up on a reader, and the other tail on two of its own.
            wait_until(
                lambda: (
                    catching_up.done() or 0 < sum(r[-1] is None for r in readers) < len(readers) - 1
                )
            )
        produce(url, topic, ["after"])
        assert offsets(at_the_end, 1) == [1000]
        assert catching_up.result() == list(range(1001))


def test_a_feed_that_fails_ends_its_tails_and_the_next_tail_gets_a_new_one(
    start, url, topic, monkeypatch, caplog
):
    api = start()
    produce(url, topic, ["x" * 20_000] * 400)
    # This tail is stuck in a write, so it holds on to the feed that fails.
    with api.begin(head("GET", topic, "accept: text/event-stream")) as unread:
        assert unread.recv(12) == b"HTTP/1.1 200"
        with api.tail(topic, "from=latest") as events, monkeypatch.context() as patch:
            patch.setattr(tails, "pieces_of", lambda *_: 1 / 0)
            produce(url, topic, ["a"])
            assert [(kind, data["code"]) for kind, data, _ in events] == [("error", "internal")]
        assert "ZeroDivisionError" in caplog.text
        with api.tail(topic, "last=1") as events:
            assert next(events)[1]["value"] == "a"
            produce(url, topic, ["b"])
            assert next(events)[1]["value"] == "b"


def test_a_take_waits_without_spinning_after_a_worker_has_restarted(start, url, topic, monkeypatch):
    monkeypatch.setattr(taking, "_MEMBERS", 1)  # The worker knows each member, as after many takes.
    api, take = start(), f"/v1/queues/{topic}/g/take"
    produce(url, topic, ["held"])
    assert len(api("POST", take, {"lease": 600})["jobs"]) == 1
    psutil.Process(old := info(url).workers[0].pid).kill()
    wait_until(lambda: info(url).workers[0].pid not in (old, None))
    produce(url, topic, ["new"])
    found = []
    while "new" not in found:
        found += (
            job["value"] for job in api("POST", take, {"lease": 600, "timeout": 30})["jobs"] or [{}]
        )
    sent = calls_of(monkeypatch, Session, "send")
    api("POST", take, {"lease": 600, "timeout": 0.5})
    assert 0 < sum(isinstance(each[2], wire.Take) for each in sent) < 12
