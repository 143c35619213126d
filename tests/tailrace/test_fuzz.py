import os
import random

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace._protocol import wire
from tests.support import ROOT, python
from tests.tailrace.fuzz_kernels import mutated

PARTS = [{"topic": "t", "partition": 0, "offset": 5}]
HEADERS = [
    msgpack.packb([1, 7, body])
    for body in (
        {"type": "produce", "parts": PARTS, "format": "batch"},
        {"type": "fetch", "parts": PARTS, "max_bytes": 10, "max_wait_ms": 10},
        {"type": "create_topic", "topic": "t", "settings": {"a": 1.5, "b": "c"}},
        {"type": "get_metadata", "topics": ["t"], "unknown": [[{"x": None}]]},
    )
]
anything = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.binary()
    | st.sampled_from(["produce", "fetch", "ping", "t", "batch"]),
    lambda inner: st.lists(inner, max_size=4)
    | st.dictionaries(st.sampled_from(["type", "parts", "topic", "partition", "offset"]), inner),
)  # fmt: skip


@pytest.mark.slow
def test_no_input_takes_a_kernel_outside_its_buffers():
    code = "from tests.tailrace.fuzz_kernels import main; main(30_000); print('clean')"
    assert python(code, env={**os.environ, "NUMBA_BOUNDSCHECK": "1"}, cwd=ROOT) == "clean\n"


def answerable(header):
    """Decode, and return whether that gave a request. Either way a reply can be encoded."""
    request_id, body = wire.decode_request(header)
    assert msgpack.unpackb(wire.encode_header(request_id, body))[1] == request_id
    return not isinstance(body, wire.Error)


def test_a_mutated_header_is_a_request_or_an_error():
    dice = random.Random(4)
    taken = sum(answerable(mutated(dice, dice.choice(HEADERS))) for _ in range(50_000))
    assert 5000 < taken < 45_000


@given(anything, anything)
def test_any_msgpack_is_a_request_or_an_error(request_id, body):
    answerable(msgpack.packb([1, request_id, body]))
    answerable(msgpack.packb([1, 5, body]))


def test_deep_nesting_is_an_error():
    header = msgpack.packb([1, 5, {"type": "ping", "x": None}])[:-1] + b"\x91" * 1_000_000 + b"\xc0"
    assert wire.decode_request(header)[1].code == "bad_request"
