"""CRC-32C, on the CPU's instruction where there is one and by table elsewhere.

The instruction takes three cycles, but a new one can start in every cycle. So long inputs run as
six streams at once, which are then joined: a CRC is linear, and moving a CRC past a stream's worth
of zeros is a table lookup.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from tailrace._protocol.records.jit import Bytes, Table, helper, intrinsic, kernel
from tailrace._protocol.records.memory import i64_le, u8

CASTAGNOLI = 0x82F63B78
ALL_ONES = 0xFFFFFFFF
_STREAM_BYTES = 2016
_STREAMS = 6
_WORD = ir.IntType(64)
_INSTRUCTIONS = {
    "+sse4.2": ("llvm.x86.sse42.crc32.64.64", _WORD),
    "+crc": ("llvm.aarch64.crc32cx", ir.IntType(32)),
}
"""For a feature of the CPU, the name of its instruction and the type of that one's state."""


def zero_tables(polynomial: int, zero_bytes: int) -> Table:
    """Return tables whose `[i, b]` is the state `b << 8 * i` after `zero_bytes` zeros."""

    def after_zero_bit(state: int) -> int:
        return state >> 1 ^ polynomial * (state & 1)

    state = 1 << 31
    for _ in range(8 * zero_bytes):
        state = after_zero_bit(state)
    tables = np.zeros((4, 256), np.int64)
    for bit in reversed(range(32)):
        tables[bit // 8] ^= state * (np.arange(256) >> bit % 8 & 1)
        state = after_zero_bit(state)
    return tables


_PAST_BYTE = zero_tables(CASTAGNOLI, 1)
_PAST_HALF_WORD = zero_tables(CASTAGNOLI, 4)
_PAST_WORD = zero_tables(CASTAGNOLI, 8)
_PAST_STREAM = zero_tables(CASTAGNOLI, _STREAM_BYTES)


@helper
def _past(tables: Table, state: int) -> int:
    low: int = tables[0, state & 255] ^ tables[1, state >> 8 & 255]
    high: int = tables[2, state >> 16 & 255] ^ tables[3, state >> 24 & 255]
    return low ^ high


@helper
def _word_by_table(state: int, word: int) -> int:
    return _past(_PAST_WORD, state ^ word) ^ _past(_PAST_HALF_WORD, word >> 32)


def _generate_word(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    from numba.core import cgutils

    _, _, features = context.codegen().magic_tuple()
    for feature in _INSTRUCTIONS.keys() & features.split(","):
        name, state_type = _INSTRUCTIONS[feature]
        kind = ir.FunctionType(state_type, [state_type, _WORD])
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        state = builder.call(function, [builder.trunc(args[0], state_type), args[1]])
        return builder.zext(state, _WORD)
    by_table = context.typing_context.resolve_value_type(_word_by_table)
    call = by_table.get_call_type(context.typing_context, signature.args, {})
    return context.get_function(by_table, call)(builder, args)


_word: Callable[[int, int], int] = intrinsic(_generate_word, int, int)


@helper
def crc_of(data: Bytes, at: int, end: int) -> int:
    a = ALL_ONES
    while end - at >= _STREAMS * _STREAM_BYTES:
        b = c = d = e = f = 0
        stop = at + _STREAM_BYTES
        while at < stop:
            a = _word(a, i64_le(data, at))
            b = _word(b, i64_le(data, at + _STREAM_BYTES))
            c = _word(c, i64_le(data, at + 2 * _STREAM_BYTES))
            d = _word(d, i64_le(data, at + 3 * _STREAM_BYTES))
            e = _word(e, i64_le(data, at + 4 * _STREAM_BYTES))
            f = _word(f, i64_le(data, at + 5 * _STREAM_BYTES))
            at += 8
        for stream in (b, c, d, e, f):
            a = _past(_PAST_STREAM, a) ^ stream
        at += (_STREAMS - 1) * _STREAM_BYTES
    while end - at >= 8:
        a = _word(a, i64_le(data, at))
        at += 8
    while at < end:
        a = _PAST_BYTE[0, (a ^ u8(data, at)) & 255] ^ a >> 8
        at += 1
    return a ^ ALL_ONES


@kernel
def crc32c(data: Bytes) -> int:
    return crc_of(data, 0, len(data))
