"""How kernels are compiled and cached."""

import inspect
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from tailrace._wire import Payload

Function = TypeVar("Function", bound=Callable[..., Any])

Bytes = Payload
"""Any contiguous run of bytes. The caller sees to it that one to be written is writable."""
Column = NDArray[np.uint32]
Table = NDArray[np.int64]

_NUMBA_TYPES = {
    int: numba.int64,
    Bytes: numba.types.MemoryView(numba.uint8, 1, "C"),
    Column: numba.uint32[::1],
    Table: numba.int64[:, ::1],
}

# Kernels never allocate, so they do without numba's runtime and its reference counts.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}

# numba's cache notices edits only in a kernel's own file, and ignores the bounds-check switch.
# So the cache entry's name carries a digest of what else goes into the machine code.
_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(__file__).parents[1] / "_limits.py"]
_DIGEST = zlib.crc32(b"".join(map(Path.read_bytes, _SOURCES)), bool(numba.config.BOUNDSCHECK))


def helper(function: Function) -> Function:
    """Let kernels call `function`, which is inlined into them."""
    return cast(Function, register_jitable(forceinline=True, **_OPTIONS)(function))


def kernel(function: Function) -> Function:
    """Compile `function` now, for the types that it is annotated with, for Python to call.

    The result is the bare entry point. It skips numba's dispatch on types, so it takes `bytes`,
    a `bytearray` or a `memoryview` as they are, in under 100 ns. It holds the GIL.
    """
    parameters = inspect.signature(function).parameters.values()
    signature = tuple(_NUMBA_TYPES[parameter.annotation] for parameter in parameters)
    function.__qualname__ += f"_{_DIGEST:08x}"
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function).compile(signature))
    except (RuntimeError, OSError):  # No cache folder is writable, or its disk is full.
        return cast(Function, numba.njit(**_OPTIONS)(function).compile(signature))
