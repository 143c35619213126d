"""Loads, stores and copies on byte buffers: the only way in which kernels touch one.

They cost one instruction each. With `NUMBA_BOUNDSCHECK=1` each raises IndexError instead of
reaching outside its buffer, at a negative position too, which is how the kernels are fuzzed.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from tailrace._protocol.records.jit import Bytes, intrinsic

_I64 = ir.IntType(64)


def _address(context: Any, builder: Any, kind: Any, buffer: Any, at: Any, length: Any) -> Any:
    from numba import config

    array = context.make_array(kind)(context, builder, buffer)
    if config.BOUNDSCHECK:
        # Compared as unsigned, a negative number is a huge one.
        starts_outside = builder.icmp_unsigned(">", at, array.nitems)
        ends_outside = builder.icmp_unsigned(">", length, builder.sub(array.nitems, at))
        with builder.if_then(builder.or_(starts_outside, ends_outside)):
            context.call_conv.return_user_exc(builder, IndexError, ("outside the buffer",))
    return builder.gep(array.data, [at])


def _word_address(context: Any, builder: Any, signature: Any, args: Any, width: int) -> Any:
    address = _address(context, builder, signature.args[0], args[0], args[1], _I64(width))
    return builder.bitcast(address, ir.IntType(8 * width).as_pointer())


def _loader(width: int, *, big_endian: bool, signed: bool) -> Callable[[Bytes, int], int]:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = builder.load(_word_address(context, builder, signature, args, width), align=1)
        word = builder.bswap(word) if big_endian else word
        return builder.sext(word, _I64) if signed else builder.zext(word, _I64)

    return intrinsic(generate, Bytes, int)


def _storer(width: int) -> Callable[[Bytes, int, int], int]:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = builder.trunc(args[2], ir.IntType(8 * width))
        word = builder.bswap(word) if width > 1 else word
        builder.store(word, _word_address(context, builder, signature, args, width), align=1)
        return builder.add(args[1], _I64(width))

    return intrinsic(generate, Bytes, int, int)


def _copy(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    from numba.core import cgutils

    to = _address(context, builder, signature.args[0], args[0], args[1], args[4])
    start = _address(context, builder, signature.args[2], args[2], args[3], args[4])
    cgutils.raw_memcpy(builder, to, start, args[4], 1)
    return builder.add(args[1], args[4])


def _as_float(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.bitcast(args[0], ir.DoubleType())


# Big-endian, but for the `_le` pair. The hosts that numba supports are all little-endian.
u8 = _loader(1, big_endian=False, signed=False)
u16 = _loader(2, big_endian=True, signed=False)
u32 = _loader(4, big_endian=True, signed=False)
i32 = _loader(4, big_endian=True, signed=True)
i64 = _loader(8, big_endian=True, signed=True)
u32_le = _loader(4, big_endian=False, signed=False)
i64_le = _loader(8, big_endian=False, signed=True)

# Each store, and `copy(target, at, source, source_at, length)`, returns the position after it.
put8 = _storer(1)
put16 = _storer(2)
put32 = _storer(4)
put64 = _storer(8)
copy: Callable[[Bytes, int, Bytes, int, int], int] = intrinsic(_copy, Bytes, int, Bytes, int, int)

as_float: Callable[[int], float] = intrinsic(_as_float, int, returns=float)
