"""Loads the kernels in a thread, once a process has enough traffic to gain from them.

They and NumPy take a fifth of a second to load, or much longer when numba has to compile. Until
then, clients use the `records` format, which needs only msgspec.
"""

import _thread
import atexit
import importlib
import logging
import os
import sys
import time
from enum import Enum, auto
from typing import Any

from tailrace._protocol.limits import KIB, MIB
from tailrace._transport.session import Script, Session

SMALL_RECORDS, SMALL_BYTES = 16, 16 * KIB
"""A batch within both of these limits costs less in the `records` format, kernels or not."""
POLL_SECONDS = 0.01

_BULK_RECORDS, _BULK_BYTES, _BULK_SECONDS = 100_000, 32 * MIB, 5.0
"""This much in larger batches, within that time, is bulk. A smaller job ends before the load."""
# `gather` is for `RecordBatch.to_arrow`, which must not compile it on an event loop.
_MODULES = (
    "crc",
    "walk",
    "validate",
    "encode",
    "builder",
    "unpacker",
    "columns",
    "objects",
    "gather",
)
_PAUSE_SECONDS = 60.0
_log = logging.getLogger("tailrace")


class LoadState(Enum):
    UNLOADED = auto()
    LOADING = auto()
    LOADED = auto()
    FAILED = auto()


def _native(name: str) -> Any:
    """Return a part of `_thread` without gevent's patch, since a greenlet would stall the rest."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey.get_original("_thread", name) if monkey else getattr(_thread, name)


class _Loader:
    def __init__(self) -> None:
        self.state = LoadState.UNLOADED
        self.loaded = False
        self._importing = _native("allocate_lock")()
        """The thread holds this while it imports a module."""
        self._thread_id: int | None = None
        self._paused = self._holds_lock = False
        self._records = self._bytes = 0
        self._counted_from = 0.0

    def note_traffic(self, records: int, size_bytes: int) -> None:
        """Start to load if the traffic is bulk."""
        if records <= SMALL_RECORDS and size_bytes <= SMALL_BYTES:
            return
        if (now := time.monotonic()) - self._counted_from > _BULK_SECONDS:
            self._counted_from, self._records, self._bytes = now, 0, 0
        self._records += records
        self._bytes += size_bytes
        if self._records >= _BULK_RECORDS or self._bytes >= _BULK_BYTES:
            self.start()

    def start(self) -> None:
        if self.state is LoadState.UNLOADED:
            try:
                self.state = LoadState.LOADING
                _native("start_new_thread")(self._load_aside, ())
            except RuntimeError:  # There are too many threads, or Python is shutting down.
                self.state = LoadState.FAILED
            except BaseException:  # A signal handler has raised. A second thread would do no harm.
                self.state = LoadState.UNLOADED
                raise

    def is_ready(self) -> bool:
        """For a caller that cannot do without the kernels. It asks again until this is True."""
        self.start()
        if self.state is LoadState.FAILED:  # Try here, so that the caller sees the cause.
            for name in _MODULES:
                _import(name)
            self.state, self.loaded = LoadState.LOADED, True
        return self.loaded

    def wait(self, session: Session) -> Script[None]:
        while not self.is_ready():
            session.check_open()
            yield session.clock() + POLL_SECONDS

    def _load_aside(self) -> None:
        self._thread_id = _native("get_ident")()
        try:
            for name in _MODULES:
                with self._importing:
                    if self._paused:
                        self.state = LoadState.UNLOADED
                        return
                    _import(name)
            self.state, self.loaded = LoadState.LOADED, True
        except Exception:  # noqa: BLE001  Clients work without the kernels.
            self.state = LoadState.FAILED
            _log.exception("the kernels have failed to load, so bulk traffic stays slower")

    def pause(self) -> None:
        """Stop between two modules. A fork or an exit must not come in the middle of an import."""
        if self.state is LoadState.LOADING and self._thread_id != _native("get_ident")():
            self._paused = True
            self._holds_lock = self._importing.acquire(timeout=_PAUSE_SECONDS)

    def resume(self) -> None:
        self._paused = False
        if self._holds_lock:
            self._holds_lock = False
            self._importing.release()

    def forget_thread(self) -> None:
        self.resume()
        if self.state is LoadState.LOADING:
            self.state = LoadState.UNLOADED


def _import(name: str) -> None:
    importlib.import_module(f"tailrace._protocol.records.{name}")


kernels = _Loader()
atexit.register(
    kernels.pause
)  # This runs after the clients' own hooks, which may need the kernels.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=kernels.pause, after_in_parent=kernels.resume, after_in_child=kernels.forget_thread
    )
