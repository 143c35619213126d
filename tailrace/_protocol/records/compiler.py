"""Compiles kernels with numba. A type is given as the text of a numba signature."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import lower_builtin, register_jitable, type_callable

from tailrace._protocol.records.machine_code import MachineCode

LOCK: Any = global_compiler_lock

# Kernels never allocate, so they do without numba's runtime and its reference counts.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def add_helper(function: Callable[..., Any]) -> None:
    register_jitable(forceinline=True, **_OPTIONS)(function)


def add_intrinsic(
    placeholder: Callable[..., Any],
    generate: Callable[..., Any],
    parameters: Sequence[str | None],
    returns: str,
) -> None:
    """A parameter without a type takes its argument as it is."""

    def signature_for(*given: object) -> object:
        pairs = zip(parameters, given, strict=True)
        types = (getattr(numba, name) if name else kind for name, kind in pairs)
        return getattr(numba, returns)(*types)

    positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
    named = [inspect.Parameter(f"argument_{n}", positional) for n in range(len(parameters))]
    signature_for.__signature__ = inspect.Signature(named)  # type: ignore[attr-defined]
    type_callable(placeholder)(lambda _: signature_for)
    lower_builtin(placeholder, numba.types.VarArg(numba.types.Any))(generate)


def compile_kernel(function: Callable[..., Any], parameters: Sequence[str]) -> MachineCode:
    dispatcher = numba.njit(f"({', '.join(parameters)},)", **_OPTIONS)(function)
    (result,) = dispatcher.overloads.values()
    _, _, (object_file, _) = result.library.serialize_using_object_code()
    return MachineCode(object_file, result.fndesc.llvm_cpython_wrapper_name, result.fndesc.env_name)
