"""The HTTP server: single and bulk POSTs, live tails, and the console's cost."""

import asyncio
import contextlib
import functools
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Iterator

import psutil
from starlette.types import Receive, Scope, Send

import tailrace
import tailrace.aio
from loadtest import servers
from loadtest.bench.footprint import own_megabytes
from loadtest.bench.harness import (
    Row,
    Sample,
    broker_processes,
    cpu_seconds,
    in_turns,
    is_smoke,
    suite,
    unless_smoke,
)
from loadtest.bench.speed import SIZE, broker
from loadtest.polling import attempts
from tailrace._protocol.limits import GIB, MIB
from tailrace.broker.child import WEB_MODULE
from tailrace.tuning import trials

_HOST = "127.0.0.1"
_VALUE = b"v" * SIZE
_CLIENTS, _TAILS, _WIDE = 50, 1000, 10_000
_OVERVIEW = "/v1/cluster/activity", "/v1/cluster"
_VIEWS = {
    "overview": _OVERVIEW,
    "topics": ("/v1/topics", _OVERVIEW[0]),
    "partitions": ("/v1/topics/{}?partition=0-99",),
    "records": (
        "/v1/topics/{}?partition=0",
        "/v1/topics/{}/records?order=newest&limit=50&pretty=true&partition=0-63",
    ),
}
"""The calls that each view of the console makes."""
_CONSUMER_VIEWS = {
    "groups": ("/v1/groups", _OVERVIEW[0]),
    "a group": ("/v1/groups/{}/summary?first=0", _OVERVIEW[0]),
    "queues": ("/v1/queues", _OVERVIEW[0]),
    "a queue": (
        "/v1/queues/{}/q/summary",
        _OVERVIEW[0],
        "/v1/queues/{}/q/dead?limit=50&pretty=true",
    ),
}
"""The same, for the views that need a group and a queue on the topic."""
_REFRESH_SECONDS = 2.0
_SHARED_SECONDS = 1.0
"""The server gives one reading of the activity to all who ask within this time."""
_READINGS = 20
"""So many span more than the time between two reports of a worker that has the wide topic."""


@contextlib.contextmanager
def _served() -> Iterator[tuple[tailrace.EmbeddedBroker, int]]:
    with broker(http_listen=f"{_HOST}:{(port := servers.free_port())}") as running:
        _get(port, "/v1/topics")
        yield running, port


def _get(port: int, path: str) -> bytes:
    return servers.http_call(f"http://{_HOST}:{port}{path}")


async def _post(port: int, path: str, body: bytes, count: int, kind: str = "text/plain") -> None:
    reader, writer = await asyncio.open_connection(_HOST, port)
    head = f"POST {path} HTTP/1.1\r\nhost: {_HOST}\r\ncontent-type: {kind}\r\n"
    request = f"{head}content-length: {len(body)}\r\n\r\n".encode() + body
    for _ in range(count):
        writer.write(request)
        if not (answer := await reader.readuntil(b"}")).startswith(b"HTTP/1.1 200"):
            raise trials.MiscountError(f"a POST was refused: {answer!r}")
    writer.close()


def _post_singly(port: int, each: int) -> int:
    async def post() -> None:
        await asyncio.gather(
            *(_post(port, "/v1/topics/single/records", _VALUE, each) for _ in range(_CLIENTS))
        )

    asyncio.run(post())
    return each * _CLIENTS


def _posts(url: str, port: int, scale: float) -> Iterator[Sample]:
    each, turns, empty_port = (
        max(1, int(60 * scale)),
        unless_smoke(scale, 5, 1),
        servers.free_port(),
    )
    with servers.running([sys.executable, "-m", __name__, "empty", str(empty_port)], empty_port):
        ports = {"POST": port, "an empty handler": empty_port}
        for warmed in ports.values():
            _post_singly(warmed, 1)
        yield from in_turns(
            {k: functools.partial(_post_singly, v, each) for k, v in ports.items()}, turns, 1e3
        )
    trials.check_count("POST", trials.stored(url, "single"), (1 + turns * each) * _CLIENTS)

    def post_lines() -> int:
        asyncio.run(_post(port, "/v1/topics/bulk/records", lines, bodies, "application/x-ndjson"))
        return count * bodies

    def produce() -> int:
        subprocess.run(
            [servers.TAILRACE, "produce", "bulk", file.name, "--format=json", f"--url={url}"],
            check=True,
            capture_output=True,
        )
        return count * bodies

    count, bodies = int(50_000 * scale), 40
    lines = b'{"value":"%b"}\n' % _VALUE * count
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(lines * bodies)
        yield from in_turns({"NDJSON": post_lines, "tailrace produce": produce}, 1)
    trials.check_count("NDJSON", trials.stored(url, "bulk"), 2 * count * bodies)


async def _time_tails(
    port: int, send: Callable[[], Awaitable[object]], server: psutil.Process, tails: int, sends: int
) -> dict[str, float]:
    """Return the median time from a send to its event, and what the server and the client use."""

    async def arrival(reader: asyncio.StreamReader) -> float:
        await reader.readuntil(b'"headers"')
        return time.perf_counter()

    streams, delays, client_seconds = [], list[float](), 0.0
    for _ in range(tails):
        streams.append(stream := await asyncio.open_connection(_HOST, port))
        stream[1].write(
            b"GET /v1/topics/tailed/records?from=latest HTTP/1.1\r\n"
            b"host: localhost\r\naccept: text/event-stream\r\n\r\n"
        )
        await stream[0].readuntil(b"id: ")
    server_seconds = -cpu_seconds([server])
    for _ in range(sends):
        arrivals = asyncio.gather(*(arrival(reader) for reader, _ in streams))
        await asyncio.sleep(0.02)
        client_seconds -= time.process_time()
        sent_at = time.perf_counter()
        await send()
        delays += (each - sent_at for each in await arrivals)
        client_seconds += time.process_time()
    server_seconds += cpu_seconds([server])
    megabytes = own_megabytes(server)
    for _, writer in streams:
        writer.close()
    return {
        "delay": statistics.median(delays) * 1000,
        "server": server_seconds / sends * 1000,
        "client": client_seconds / sends * 1000,
        "memory": megabytes,
    }


def _tails(running: tailrace.EmbeddedBroker, port: int, scale: float) -> Iterator[Sample]:
    async def through_the_broker(tails: int) -> dict[str, float]:
        async def send() -> None:
            await (await producer.send("tailed", _VALUE))

        (web,) = (each for each in broker_processes(running.pid) if WEB_MODULE in each.cmdline())
        async with tailrace.aio.Producer(running.url) as producer:
            await send()
            return await _time_tails(port, send, web, tails, sends)

    async def from_a_bare_loop(port: int) -> dict[str, float]:
        async def send() -> None:
            trigger.write(b"!")

        answer, trigger = await asyncio.open_connection(_HOST, port)
        with contextlib.closing(trigger):
            trigger.write(b"%d\n" % many)
            server = psutil.Process(int(await answer.readline()))
            return await _time_tails(port, send, server, many, sends)

    many, sends = unless_smoke(scale, _TAILS, 3), unless_smoke(scale, 30, 2)
    found = {
        "one tail": asyncio.run(through_the_broker(1)),
        "many tails": asyncio.run(through_the_broker(many)),
    }
    bare_port = servers.free_port()
    with servers.running([sys.executable, "-m", __name__, "bare", str(bare_port)], bare_port):
        found["a bare loop"] = asyncio.run(from_a_bare_loop(bare_port))
    for name, figures in found.items():
        yield from ((f"{name}, {kind}", figure) for kind, figure in figures.items())


def _beside_a_console(
    running: tailrace.EmbeddedBroker, port: int, scale: float
) -> Iterator[Sample]:
    """A console asks every two seconds, so each turn has one refresh and lasts about as long."""

    def produce(*, is_watched: bool) -> int:
        watcher = threading.Thread(
            target=lambda: [_get(port, each) for each in _OVERVIEW if is_watched]
        )
        watcher.start()
        with trials.scratch_topic(running.url) as topic:
            trials.send_many(running.url, topic, count, SIZE)
        watcher.join()
        return count

    def only_watch() -> None:
        for _ in range(turns):
            time.sleep(unless_smoke(scale, _REFRESH_SECONDS, 0))
            for each in _OVERVIEW:
                _get(port, each)

    def percent_of_a_core(work: Callable[[], object]) -> float:
        processes = broker_processes(running.pid)
        started, used = time.perf_counter(), cpu_seconds(processes)
        work()
        return 100 * (cpu_seconds(processes) - used) / (time.perf_counter() - started)

    count, turns = int(5_000_000 * scale), unless_smoke(scale, 6, 1)
    alone = functools.partial(produce, is_watched=False)
    watched = functools.partial(produce, is_watched=True)
    yield "only a console", percent_of_a_core(only_watch)
    yield "producing", percent_of_a_core(alone)  # It also warms up for the turns.
    yield from in_turns({"watched": watched, "no console": alone, "control": alone}, turns)


def _view_ms(port: int, view: str, topic: str) -> float:
    def once() -> float:
        started = time.perf_counter()
        answers = [json.loads(_get(port, path.format(topic))) for path in _VIEWS[view]]
        trials.check_count(view, len(answers[-1].get("records", range(50))), 50)
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(9)) * 1000


def _views(url: str, port: int, scale: float) -> Iterator[Sample]:
    with tailrace.Admin(url) as admin, tailrace.Producer(url) as producer:

        def make(topic: str, partitions: int, bulk_bytes: float = 0) -> None:
            admin.create_topic(topic, partitions=partitions)
            for _ in range(int(bulk_bytes // MIB)):
                producer.send(topic, block)
            for number in range(min(partitions, 64)):
                producer.send_many(topic, [_VALUE] * 50, partition=number)
            producer.flush()

        block = bytes(MIB)
        make("small", 1)
        yield from ((f"{view}, small", _view_ms(port, view, "small")) for view in _VIEWS)
        make("long", 1, 10 * GIB * scale)
        yield "records, long", _view_ms(port, "records", "long")
        admin.delete_topic("long")
        make("wide", unless_smoke(scale, _WIDE, 4))
        yield from ((f"{view}, wide", _view_ms(port, view, "wide")) for view in _VIEWS)


def _groups_and_queues(url: str, port: int, scale: float) -> Iterator[Sample]:
    """The group has an offset in every partition, and the queue has a job in every partition."""

    def refresh_ms(view: str, pause: float = 0) -> float:
        time.sleep(pause)
        started = time.perf_counter()
        for path in _CONSUMER_VIEWS[view]:
            json.loads(_get(port, path.format(topic)))
        return (time.perf_counter() - started) * 1000

    def await_reports(partitions: int) -> None:
        for _ in attempts(120, 0.05):
            (node,) = json.loads(_get(port, _OVERVIEW[0]))["nodes"]
            lags = [g["lag"] for g in node["activity"]["groups"] if g["group"] == topic]
            ready = [q["ready"] for q in node["activity"]["queues"] if q["topic"] == topic]
            if lags == ready == [partitions]:
                return
        raise trials.MiscountError(f"the reports have a lag of {lags}, and {ready} jobs")

    for size, partitions in {"small": 1, "wide": unless_smoke(scale, _WIDE, 101)}.items():
        with tailrace.Admin(url, timeout=120) as admin, tailrace.Producer(url) as producer:
            admin.create_topic(topic := f"{size}-consumed", partitions=partitions)
            for number in range(partitions):
                producer.send(topic, _VALUE, partition=number)
            producer.flush()
            admin.reset_group(topic, "earliest", topics=[topic])
            tailrace.Queue(url, topic, group="q").close()
            trials.check_count("the queue", admin.describe_queue(topic, "q").ready, partitions)
            if size == "wide" or not is_smoke(scale):
                await_reports(partitions)
            for view in _CONSUMER_VIEWS:
                yield f"{view}, {size}", statistics.median(refresh_ms(view) for _ in range(9))
            pause = unless_smoke(scale, _SHARED_SECONDS, 0)
            alone = [refresh_ms("groups", pause) for _ in range(_READINGS)]
            yield f"read anew, {size}", statistics.mean(alone)
            yield f"the slowest, {size}", max(alone)


def _consumer_views(scale: float) -> Iterator[Sample]:
    """These have a broker of their own, which is small at first."""
    with _served() as (running, port):
        yield from _groups_and_queues(running.url, port, scale)


def _row_of(view: str) -> Row:
    title = f"The view of {view}, {_WIDE:,} partitions"
    return Row(title, "ms", f"{view}, wide", f"{view}, small", at_most=3)


@suite(
    "http",
    Row(f"Single POSTs from {_CLIENTS} clients", "k/s", "POST", "an empty handler", at_least=0.5),
    Row("NDJSON in bulk", "M/s", "NDJSON", "tailrace produce", at_least=0.7),
    Row(f"{_TAILS:,} live tails: the server's memory", "MB", "many tails, memory", at_most=300),
    Row(
        f"{_TAILS:,} live tails: delay, p50",
        "ms",
        "many tails, delay",
        "one tail, delay",
        at_most=3,
    ),
    Row("the floor: a bare loop's delay, p50", "ms", "a bare loop, delay", "one tail, delay"),
    Row("the server's CPU time for one event", "ms", "many tails, server", "a bare loop, server"),
    Row("the client's CPU time for one event", "ms", "many tails, client", "a bare loop, client"),
    Row("`send_many` beside an open console", "M/s", "watched", "no console", at_least=0.98),
    Row("the control: no console either", "M/s", "control", "no console"),
    Row("An idle broker's CPU with a console", "%", "only a console", "producing", at_most=0.02),
    *map(_row_of, _VIEWS | _CONSUMER_VIEWS),
    _row_of("read anew")._replace(title="The view of groups with no reading to share, mean"),
    _row_of("the slowest")._replace(title="the same, the slowest"),
    Row("The newest records of 10 GB", "ms", "records, long", "records, small", at_most=3),
    rounds=3,
)
def http(scale: float) -> Iterator[Sample]:
    with _served() as (running, port):
        yield from _posts(running.url, port, scale)
        yield from _tails(running, port, scale)
        yield from _beside_a_console(running, port, scale)
        yield from _views(running.url, port, scale)
    yield from _consumer_views(scale)


async def _empty(scope: Scope, receive: Receive, send: Send) -> None:
    await receive()
    await send(
        {"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]}
    )
    await send({"type": "http.response.body", "body": b"{}"})


def _write_barely(port: int) -> None:
    """Write one event to every socket for each byte from the first, which says how many come."""
    event = b'data: {"topic":"tailed","value":"%b","headers":[]}\nid: c1_0.1.1.0\n\n' % _VALUE
    with socket.create_server((_HOST, port)) as listener:
        while not (count := (trigger := listener.accept()[0]).recv(16)):
            trigger.close()  # It has only looked whether the port is open.
        trigger.sendall(b"%d\n" % os.getpid())
        tails = []
        for _ in range(int(count)):
            tails.append(tail := listener.accept()[0])
            tail.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            tail.sendall(b"id: \n\n")
        while trigger.recv(1):
            for tail in tails:
                tail.sendall(event)


def _serve_emptily(port: int) -> None:
    from tailrace.broker.web.server import HttpServer

    server = HttpServer(_empty)
    server.config.port = port
    server.run()


if __name__ == "__main__":
    {"bare": _write_barely, "empty": _serve_emptily}[sys.argv[1]](int(sys.argv[2]))
