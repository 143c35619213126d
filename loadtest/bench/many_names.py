"""Memory, restart and listings with a million transactional ids and 250,000 groups."""

import contextlib
import itertools
import socket
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import zmq

import tailrace
from loadtest.bench import bystander, footprint, harness
from loadtest.bench.bystander import Bystander
from loadtest.bench.harness import GATEWAY, WORKER, Row, Sample, suite, unless_smoke
from loadtest.bench.speed import broker
from tailrace._protocol import wire
from tailrace.tuning import trials

_IDS, _GROUPS = 1_000_000, 250_000
_IN_FLIGHT = 200
"""This is within a connection's credit at one worker."""
_WAIT_SECONDS, _PAUSE_SECONDS = 300, 0.002
_LEAST_CALLS = 20
_TOPIC = "read-once"
_REQUEST = struct.Struct(">hhih")
"""Kafka's header: the call, its version, the correlation id and the length of the client's id."""
_API_VERSIONS = _REQUEST.pack(18, 0, 1, 0)
_LIST_GROUPS = _REQUEST.pack(16, 4, 1, 0) + b"\0\1\0"
_LIST_TRANSACTIONS = _REQUEST.pack(66, 0, 1, 0) + b"\0\1\1\0"
"""Each request has no tagged fields and only empty filters."""
_ID_PREFIX, _GROUP_PREFIX = "flink-sink-checkpoint-", "console-consumer-"


def _send_all(url: str, requests: Iterator[wire.Request]) -> float:
    """Return the requests a second, with many in flight."""
    count, started = 0, time.perf_counter()
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, _WAIT_SECONDS * 1000
        dealer.connect(url)
        headers = itertools.starmap(wire.encode_header, enumerate(requests, 1))
        in_flight = 0
        while True:
            for header in itertools.islice(headers, _IN_FLIGHT - in_flight):
                dealer.send(header)
                in_flight += 1
            if not in_flight:
                return count / (time.perf_counter() - started)
            if isinstance(reply := wire.decode_reply(dealer.recv())[1], wire.Error):
                raise reply.exception()
            in_flight, count = in_flight - 1, count + 1


@contextlib.contextmanager
def _kafka_connection(address: str) -> Iterator[Callable[[bytes], bytes]]:
    """Yield a function that returns a request's response."""

    def call(request: bytes) -> bytes:
        connection.sendall(len(request).to_bytes(4) + request)
        return stream.read(int.from_bytes(stream.read(4)))

    host, _, port = address.rpartition(":")
    with (
        socket.create_connection((host, int(port)), _WAIT_SECONDS) as connection,
        connection.makefile("rb") as stream,
    ):
        yield call


def _list_by_kafka(address: str, request: bytes, prefix: str) -> int:
    """Return the number of names. A client that decoded them would take longer than the broker."""
    with _kafka_connection(address) as call:
        return call(request).count(prefix.encode())


def _gateway_p99_ms(address: str, is_over: Callable[[], bool]) -> float:
    """Time a call that only the gateway's loop answers, again and again."""
    waits: list[float] = []
    with _kafka_connection(address) as call:
        while len(waits) < _LEAST_CALLS or not is_over():
            started = time.perf_counter()
            call(_API_VERSIONS)
            waits.append(time.perf_counter() - started)
            time.sleep(_PAUSE_SECONDS)
    return trials.percentile(waits, 99) * 1e3


def _names(prefix: str, count: int) -> Iterable[str]:
    return (f"{prefix}{number:07}" for number in range(count))


def _megabytes(pid: int) -> float:
    return sum(map(footprint.own_megabytes, harness.broker_processes(pid)))


def _listing(
    name: str, running: tailrace.EmbeddedBroker, other: Bystander, work: Callable[[], object]
) -> Iterator[Sample]:
    def measure() -> tuple[float, float]:
        started = time.perf_counter()
        cpu_seconds = harness.cpu_seconds_during(work, running.pid, GATEWAY, WORKER)
        return time.perf_counter() - started, sum(cpu_seconds)

    with ThreadPoolExecutor(1) as pool, other.watching():
        measured = pool.submit(measure)
        gateway_ms = _gateway_p99_ms(running.bootstrap_servers, measured.done)
    yield from zip((name, f"{name}, CPU"), measured.result(), strict=True)
    yield f"{name}, ack", other.p99_ms
    yield f"{name}, gateway", gateway_ms


def _listing_rows(title: str, name: str) -> list[Row]:
    return [
        Row(title, "s", name),
        Row("the same: the CPU of the gateway and the workers", "s", f"{name}, CPU"),
        Row("the same: another client's ack, p99", "ms", f"{name}, ack", "quiet, ack", at_most=10),
        Row("the same: another's ApiVersions, p99", "ms", f"{name}, gateway", "quiet, gateway"),
    ]


@suite(
    "many-names",
    Row("Make a million transactional ids", "/s", "made ids"),
    Row("Make 250,000 groups, with an offset each", "/s", "made groups"),
    Row("The broker's memory with them all", "MB", "full", "empty"),
    Row("Restart after a kill, until all coordinators answer", "s", "restart"),
    *_listing_rows("Kafka's ListTransactions", "ids"),
    *_listing_rows("Kafka's ListGroups", "groups"),
    Row("`Admin.list_groups`", "s", "own groups"),
    rounds=1,
)
def _many_names(scale: float) -> Iterator[Sample]:
    ids, groups = (int(count * min(scale, 1)) for count in (_IDS, _GROUPS))
    with broker() as running, tailrace.Admin(running.url, timeout=_WAIT_SECONDS) as admin:
        url, address = running.url, running.bootstrap_servers
        admin.create_topic(_TOPIC)
        yield "empty", _megabytes(running.pid)
        inits = (wire.InitProducer(name, 1, 60_000) for name in _names(_ID_PREFIX, ids))
        yield "made ids", _send_all(url, inits)
        start = [wire.FetchPart(_TOPIC, 0, offset=0)]
        commits = (wire.Commit(name, start) for name in _names(_GROUP_PREFIX, groups))
        yield "made groups", _send_all(url, commits)
        yield "full", _megabytes(running.pid)

        started = time.perf_counter()
        running.restart(kill=True)
        admin.list_transactions()  # It has only the open ones, but every coordinator answers it.
        yield "restart", time.perf_counter() - started

        def list_ids() -> None:
            found = _list_by_kafka(address, _LIST_TRANSACTIONS, _ID_PREFIX)
            trials.check_count("ListTransactions", found, ids)

        def list_groups() -> None:
            found = _list_by_kafka(address, _LIST_GROUPS, _GROUP_PREFIX)
            trials.check_count("ListGroups", found, groups)

        with bystander.started(url) as other:
            quiet_seconds = unless_smoke(scale, 5.0, 0.0)
            yield from _listing("quiet", running, other, lambda: time.sleep(quiet_seconds))
            yield from _listing("ids", running, other, list_ids)
            yield from _listing("groups", running, other, list_groups)
        started = time.perf_counter()
        trials.check_count("list_groups", len(admin.list_groups()), groups)
        yield "own groups", time.perf_counter() - started
