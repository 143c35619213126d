"""A compiled kernel, and how it is linked into this process without importing numba.

The code calls a few C functions of numba's, so their two extension modules are loaded on their own.
numba has no public way to do this. These are the steps that it takes for a function in its cache.
"""

import builtins
import ctypes
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from llvmlite import binding
from msgspec import Struct


def _find_numba() -> Path:
    spec = importlib.util.find_spec("numba")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("No module named 'numba'", name="numba")
    return Path(spec.origin).parent


NUMBA_FOLDER = _find_numba()


def _load_extension(name: str) -> ModuleType:
    """Load it under a name of ours, so that a later import of numba finds nothing half done."""
    spec = importlib.machinery.PathFinder.find_spec(f"{__name__}.{name}", [str(NUMBA_FOLDER)])
    if spec is None or spec.loader is None:
        raise ImportError(f"{NUMBA_FOLDER} lacks the extension module {name}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_dynfunc, _helperlib = _load_extension("_dynfunc"), _load_extension("_helperlib")


def _prepare_llvm() -> None:
    binding.check_jit_execution()  # It raises where a kernel's first call would crash.
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.add_symbol("_Py_NoneStruct", id(None))
    for name, address in (_dynfunc.c_helpers | _helperlib.c_helpers).items():
        binding.add_symbol(f"numba_{name}", address)
    for kind in vars(builtins).values():
        if isinstance(kind, type) and issubclass(kind, BaseException):
            binding.add_symbol(f"PyExc_{kind.__name__}", id(kind))


_prepare_llvm()


class MachineCode(Struct, frozen=True):
    object_file: bytes
    entry_point: str
    """The symbol that Python calls."""
    environment: str
    """The symbol of a pointer that numba's code expects to be set."""

    def link(self, source: Callable[..., Any]) -> Callable[..., Any]:
        """Return the code as a function with the name of `source`."""
        # Each kernel has an engine of its own, since the symbols of two compilations may clash.
        target = binding.Target.from_triple(binding.get_process_triple())
        machine = target.create_target_machine(jit=True)
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        engine.add_object_file(binding.ObjectFileRef.from_data(self.object_file))
        engine.finalize_object()
        environment = _dynfunc.Environment({})
        pointer = ctypes.c_void_p.from_address(engine.get_global_value_address(self.environment))
        pointer.value = id(environment)
        module, address = (
            sys.modules[source.__module__],
            engine.get_function_address(self.entry_point),
        )
        linked: Callable[..., Any] = _dynfunc.make_function(
            module, source.__name__, source.__doc__ or "", address, environment, engine
        )
        return linked
