"""The decorators that declare kernels and their parts.

numba is imported only if a kernel is missing from the cache. That import takes longer than all the
rest of a worker's start.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from tailrace._protocol.records import kernel_cache
from tailrace._protocol.records.machine_code import MachineCode
from tailrace._protocol.wire import Payload

Function = TypeVar("Function", bound=Callable[..., Any])

Bytes = Payload
"""Any contiguous run of bytes. If a kernel writes to it, the caller must pass a writable one."""
Column = NDArray[np.uint32]
Table = NDArray[np.int64]

_NUMBA_TYPES = {
    int: "int64",
    float: "float64",
    Bytes: "MemoryView(uint8, 1, 'C')",
    Column: "uint32[::1]",
    Table: "int64[:, ::1]",
}
_FILLED_BYTES = 8192

# numba has yet to hear of these.
_helpers: list[Callable[..., Any]] = []
_intrinsics: list[tuple[Callable[..., Any], Callable[..., Any], list[str | None], str]] = []


def allocate(size: int) -> memoryview:
    """Return room for a kernel's output. NumPy does not fill it, but its call costs more."""
    return memoryview(bytearray(size)) if size <= _FILLED_BYTES else np.empty(size, np.uint8).data


def helper(function: Function) -> Function:
    """Let kernels call `function`, which is inlined into them."""
    _helpers.append(function)
    return function


def intrinsic(
    generate: Callable[..., Any], *parameters: object, returns: type = int
) -> Callable[..., Any]:
    """Return a function for kernels, whose instructions `generate` emits as a numba lowering."""

    def placeholder(*_: object) -> None:
        raise NotImplementedError("only a kernel can call an intrinsic")

    types = [None if each is Bytes else _NUMBA_TYPES[each] for each in parameters]
    _intrinsics.append((placeholder, generate, types, _NUMBA_TYPES[returns]))
    return placeholder


def kernel(function: Function) -> Function:
    """Load or compile `function` now, for the types that it is annotated with, for Python to call.

    The result is the bare entry point. It skips numba's dispatch on types, so it takes `bytes`,
    a `bytearray` or a `memoryview` as they are, in under 100 ns. It holds the GIL.
    """
    entry = kernel_cache.CacheEntry(function)
    if (code := entry.load()) is None:
        entry.save(code := _compile(function))
    return cast(Function, code.link(function))


def _compile(function: Callable[..., Any]) -> MachineCode:
    from tailrace._protocol.records import compiler

    with compiler.LOCK:
        while _helpers:
            compiler.add_helper(_helpers.pop())
        while _intrinsics:
            compiler.add_intrinsic(*_intrinsics.pop())
        parameters = inspect.signature(function).parameters.values()
        return compiler.compile_kernel(function, [_NUMBA_TYPES[p.annotation] for p in parameters])
