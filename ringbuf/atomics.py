"""Atomic access to aligned 64-bit words of a buffer. Each name states its memory ordering."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

_BUFFER = numba.types.MemoryView(numba.uint8, 1, "C")
_int = numba.int64


def _word(context: Any, builder: Any, args: Any) -> Any:
    data = context.make_array(_BUFFER)(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), ir.IntType(64).as_pointer())


def _load_typer(_: Any, buffer: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_word(context, builder, args), "seq_cst", 8)

    return _int(_BUFFER, _int), generate


def _exchange_typer(_: Any, buffer: Any, at: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("xchg", _word(context, builder, args), args[2], "seq_cst")

    return _int(_BUFFER, _int, _int), generate


_load = intrinsic(_load_typer)
_exchange = intrinsic(_exchange_typer)


def _compiled(function: Callable[..., int], *types: Any) -> Any:
    try:
        return numba.njit(cache=True, _nrt=False)(function).compile(types)
    except (RuntimeError, OSError):  # No cache folder is writable, or its disk is full.
        return numba.njit(_nrt=False)(function).compile(types)


def _load_word(buffer: memoryview, at: int) -> Any:
    return _load(buffer, at)


def _exchange_word(buffer: memoryview, at: int, value: int) -> Any:
    return _exchange(buffer, at, value)


load_seq_cst: Callable[[memoryview, int], int] = _compiled(_load_word, _BUFFER, _int)
exchange_seq_cst: Callable[[memoryview, int, int], int] = _compiled(
    _exchange_word, _BUFFER, _int, _int
)
