"""The files that hold compiled kernels.

A file's name has a digest of all that goes into its machine code, so a cache can be copied, shared
between installs, or read-only. A file that fails its checksum counts as missing.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import llvmlite
import msgspec
from llvmlite import binding

from tailrace._protocol import limits
from tailrace._protocol.records import layout
from tailrace._protocol.records.machine_code import NUMBA_FOLDER, MachineCode

_CHECKSUM_BYTES = 4
_DIGEST_BYTES = 12
_COMPILER_VARIABLES = ("BOUNDSCHECK", "CPU_NAME", "CPU_FEATURES", "ENABLE_AVX", "OPT")


def _digest(*parts: object) -> str:
    return hashlib.blake2b(msgspec.msgpack.encode(parts), digest_size=_DIGEST_BYTES).hexdigest()


def _constants(module: ModuleType) -> dict[str, str]:
    return {name: repr(each) for name, each in vars(module).items() if type(each) is int}


@functools.cache
def _digest_of_surroundings() -> str:
    """Cover the compiler, the CPU, and this package, whose helpers any kernel may call."""
    chosen = {name: os.environ.get(f"NUMBA_{name}") for name in _COMPILER_VARIABLES}
    host = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    files = [NUMBA_FOLDER / "_version.py", *sorted(Path(__file__).parent.glob("*.py"))]
    return _digest(
        sys.implementation.cache_tag,
        getattr(sys, "abiflags", ""),
        llvmlite.__version__,
        binding.get_process_triple(),
        chosen,
        None if chosen["CPU_NAME"] == "generic" else host,
        *map(Path.read_bytes, files),
        # A client imports these early, so after an upgrade they may differ from their files.
        *map(_constants, (limits, layout)),
    )


def _digest_of_module(name: str) -> str:
    """Cover a module's source and constants, and those of the modules whose functions it has."""
    parts: dict[str, object] = {}
    waiting = [name]
    while waiting:
        name = waiting.pop()
        if name not in parts and name.startswith("tailrace.") and not name.startswith(__package__):
            members = vars(module := sys.modules[name])
            parts[name] = Path(members["__file__"]).read_bytes(), _constants(module)
            waiting += (each.__module__ for each in members.values() if inspect.isfunction(each))
    return _digest(_digest_of_surroundings(), parts)


def _folders(source: Path) -> Iterator[Path]:
    """Yield the folders to look in. The last is the first that can be written, if any can."""
    users = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tailrace")
    folders = [Path(chosen)] if (chosen := os.environ.get("NUMBA_CACHE_DIR")) else []
    folders += [source.parent / "__pycache__", *filter(Path.is_absolute, [users])]
    for folder in folders:
        yield folder
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                return


class CacheEntry:
    """One kernel's place in the cache."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._source = Path(inspect.getfile(function))
        digest = _digest_of_module(function.__module__)
        self._name = f"{self._source.stem}.{function.__name__}.{digest}.kernel"

    def _checksum(self, content: bytes) -> bytes:
        """The checksum covers the name too, so that one kernel's file cannot pass for another's."""
        return zlib.crc32(content, zlib.crc32(self._name.encode())).to_bytes(_CHECKSUM_BYTES)

    def load(self) -> MachineCode | None:
        for folder in _folders(self._source):
            with contextlib.suppress(OSError):
                stored = (folder / self._name).read_bytes()
                content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
                if checksum == self._checksum(content):
                    return msgspec.msgpack.decode(content, type=MachineCode)
        return None

    def save(self, code: MachineCode) -> None:
        """If this fails, as it does on a full disk, the next process compiles the kernel too."""
        *_, folder = _folders(self._source)
        draft = folder / f"{self._name}.{os.urandom(8).hex()}"
        content = msgspec.msgpack.encode(code)
        with contextlib.suppress(OSError):
            try:
                draft.write_bytes(content + self._checksum(content))
                draft.replace(folder / self._name)
            finally:
                draft.unlink(missing_ok=True)
