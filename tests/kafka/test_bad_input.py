"""What is malformed, unsupported or stuck costs only its own connection."""

import contextlib
import random
import socket
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kio.serial import entity_reader

import tailrace
from loadtest.bench.footprint import own_megabytes
from tailrace.broker.claims import claim_port
from tailrace.broker.kafka import codec
from tailrace.broker.kafka.apis import APIS
from tailrace.broker.kafka.framing import Framer
from tests.kafka.support import batch, fields_of, gateway_of
from tests.kafka.wire import Wire, fetching, frame
from tests.support import info, produce, wait_until

SAMPLES = [
    frame(api.name, version, **fields_of(api.name))[4:]
    for api in APIS.values()
    for version in range(api.lowest, api.highest + 1)
]


def mutated(dice, sample):
    data = bytearray(sample)
    for _ in range(dice.randint(1, 3)):
        at = dice.randrange(8, len(data) + 1)
        odd = dice.choice(
            [b"\xff" * 4, b"\x7f\xff\xff\xff", bytes(4), b"\x80", dice.randbytes(1), b""]
        )
        data[at : at + dice.choice([len(odd)] * 8 + [1, 1000])] = odd
    return bytes(data)


def read(data):
    return codec.read_request(codec.read_header(view := memoryview(data)), view)


def test_requests_are_read_as_kio_reads_them():
    def same(ours, theirs):
        if isinstance(ours, codec.Fields):
            shared = vars(ours).keys() - {"version", "client_id"}
            return all(same(getattr(ours, name), getattr(theirs, name)) for name in shared)
        if isinstance(ours, list):
            return all(same(*pair) for pair in zip(ours, theirs, strict=True))
        return ours == (theirs.total_seconds() * 1000 if hasattr(theirs, "days") else theirs)

    for sample in SAMPLES:
        schema = codec.request_schema(*struct.unpack_from(">hh", sample))
        _, at = entity_reader(schema.__header_schema__)(sample, 0)
        assert same(read(sample), entity_reader(schema)(sample, at)[0])


def test_a_damaged_request_is_read_or_refused_and_a_cut_one_is_refused():
    dice, refused = random.Random(1), 0
    for sample in SAMPLES:
        for _ in range(150):
            try:
                read(mutated(dice, sample))
            except tailrace.ProtocolError:
                refused += 1
        for size in range(len(sample)):
            with pytest.raises(tailrace.ProtocolError):
                read(sample[:size])
    assert 0.2 < refused / (150 * len(SAMPLES)) < 0.9


@settings(max_examples=60)
@given(st.lists(st.integers(1, 70_000), max_size=6), st.randoms(use_true_random=True))
def test_frames_are_whole_however_their_bytes_arrive(sizes, dice):
    frames, framer = list(map(dice.randbytes, sizes)), Framer(70_000)
    stream = b"".join(len(each).to_bytes(4) + each for each in frames)
    while stream:
        space = framer.space()
        count = min(len(space), len(stream), dice.choice([1, 3, 5000, 10**6]))
        space[:count], stream = stream[:count], stream[count:]
        framer.advance(count)
    assert list(framer.frames) == frames
    assert not framer.midway


@pytest.mark.slow
def test_damaged_requests_bring_down_no_process(serve):
    served, dice = serve("--workers", 1, "--set", "kafka_listen=127.0.0.1:0"), random.Random(2)
    produce(served.url, "fuzzed", [b"x"])
    for sample in SAMPLES * 6:
        data = mutated(dice, sample)
        with Wire(served.kafka) as kafka:
            kafka.socket.sendall(len(data).to_bytes(4) + data)
            kafka.socket.shutdown(socket.SHUT_WR)
            kafka.read_frame()
    assert info(served.url).workers[0].restarts == 0
    assert served.stop() == 0
    assert "Traceback" not in served.log
    assert "ended" not in served.log


def test_a_too_new_api_versions_is_answered_in_version_0(kafka):
    kafka.socket.sendall(struct.pack(">ihhih", 12, 18, 99, 7, -1) + b"\0\0")
    answer = kafka.read_frame()
    assert struct.unpack_from(">ihi", answer) == (7, 35, len(APIS))
    assert len(answer) == 10 + 6 * len(APIS)
    assert not kafka.call("ApiVersions").error_code


@pytest.mark.parametrize(
    "sent",
    [
        b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
        b"\x16\x03\x01\x02\x00\x01\x00",
        b"\x7f\xff\xff\xff",
        b"\xff\xff\xff\xff",
        bytes(4),
        b"\0\0\0\2\0\3",
        struct.pack(">ihhih", 10, 999, 0, 1, -1),
        struct.pack(">ihhih", 10, 0, 2, 1, -1),
        struct.pack(">ihhih", 10, 1, 99, 1, -1),
        struct.pack(">ihhihi", 14, 3, 1, 1, -1, 2**31 - 1),
        struct.pack(">ihhihi", 200_014, 3, 1, 1, -1, 100_000) + bytes(200_000),
    ],
    ids="http tls huge negative empty short call old new lying-count many-items".split(),  # noqa: SIM905
)
def test_it_closes_only_that_connection(kafka, bootstrap, sent):
    with Wire(bootstrap) as bad:
        with contextlib.suppress(ConnectionError):
            bad.socket.sendall(sent)
        assert bad.read_frame() == b""
    assert kafka.call("Metadata", topics=[]).brokers


def test_a_resource_that_is_asked_for_again_and_again_is_described_once(kafka):
    asked = [{"resource_type": 4, "resource_name": name} for name in ("0", "1")] * 5000
    own, other = kafka.call("DescribeConfigs", resources=asked).results
    assert (own.error_code.name, other.error_code.name) == ("none", "invalid_request")


def test_a_group_that_is_named_again_and_again_has_its_offsets_fetched_once(kafka):
    asked = [{"group_id": "g", "topics": None}] * 5000
    assert len(kafka.call("OffsetFetch", 9, groups=asked).groups) == 1


def test_the_listener_notices_dead_hosts():
    with claim_port("kafka_listen", "127.0.0.1:0") as server, socket.socket() as client:
        client.connect(server.getsockname())
        with server.accept()[0] as accepted:
            assert accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


@pytest.mark.slow
def test_clients_that_never_read_or_stop_in_a_frame_cost_bounded_memory(tailrace_broker):
    broker = tailrace_broker
    produce(broker.url, "t", [bytes(8 * 10**6)])
    with Wire(broker.bootstrap_servers) as kafka, contextlib.ExitStack() as stack:
        gateway = gateway_of(broker)
        before, descriptors = own_megabytes(gateway), gateway.num_fds()
        stuck = [stack.enter_context(Wire(broker.bootstrap_servers)) for _ in range(105)]
        for each in stuck[:100]:
            each.socket.sendall((60 * 10**6).to_bytes(4) + b"cut")
        for each in stuck[100:]:
            each.socket.sendall(frame("Fetch", **fetching("t", 0)) * 200)
        for offset in range(1, 200):
            assert kafka.produce("t", batch(b"light")) == offset
        assert own_megabytes(gateway) < before + 80
        # Whoever has moved within a second of a sweep may stay, if what is left is under 64 MiB.
        # No two of these are, and by the second round all of the stuck ones are old enough.
        for _ in range(2):
            for _ in range(3):
                heavy = stack.enter_context(Wire(broker.bootstrap_servers))
                heavy.socket.sendall((60 * 10**6).to_bytes(4) + bytes(40 * 10**6))
            wait_until(lambda: own_megabytes(gateway) < before + 80, 20)
        wait_until(lambda: gateway.num_fds() < descriptors + 5, 10)
        assert kafka.produce("t", batch(b"light")) == 200
