"""Starts, pins, watches and restarts the router and the workers, and stops them in order.

Each pair of a router and a worker gets fresh rings when both are ready, so that neither ever reads
what a dead process left half-written. This process stays small: it never loads numba.
"""

import contextlib
import logging
import os
import resource
import selectors
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
import psutil

from broker import claims
from broker.child import Child
from ringbuf.layout import Descriptors
from tailrace import StartupError, WorkerInfo
from tailrace._limits import MIB
from tuning import placement
from workers import durable
from workers.api import control
from workers.api.settings import BrokerSettings

_RING_BYTES = 4 * MIB
_PARENT_CHECK_SECONDS = 0.25
_ROUTER_STOP_SECONDS = 10.0
_WORKER_STOP_SECONDS = 40.0
_log = logging.getLogger(__name__)


class Supervisor:
    """`on_ready` is given the URL. With `parent_pid`, the broker stops when that process ends."""

    def __init__(
        self,
        settings: BrokerSettings,
        on_ready: Callable[[str], None],
        parent_pid: int | None = None,
    ) -> None:
        self._settings = settings
        self._on_ready = on_ready
        self._parent_pid = parent_pid
        self._cpus = placement.allowed_cpus()
        self._router = Child("broker.router", "router")
        self._workers = [
            Child(
                "workers",
                f"worker {n}",
                n,
                placement.cpu_for(n, self._cpus) if settings.pin_workers else None,
            )
            for n in range(settings.workers)
        ]
        self._selector = selectors.DefaultSelector()
        self._serving = False
        self._stopping = False
        self._clean = True
        self._lock = self._log_descriptor = -1

    def run(self) -> bool:
        """Serve until SIGTERM or SIGINT. Return whether all was synced."""
        _raise_descriptor_limit()
        self._catch_signals()
        self._log_descriptor = _open_log(self._settings.log_directory)
        control.start_logging("supervisor", self._log_descriptor)
        claims.check_address(self._settings.listen)
        self._lock = claims.claim_directory(self._settings)
        try:
            while not self._stopping:
                self._watch(self._start_due())
        finally:
            self._stopping = True
            self._stop([self._router], _ROUTER_STOP_SECONDS)
            self._stop(self._workers, _WORKER_STOP_SECONDS)
            os.close(self._lock)
        return self._clean

    def _catch_signals(self) -> None:
        def stop(*_: object) -> None:
            self._stopping = True

        self._bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ)
        signal.set_wakeup_fd(self._clapper.fileno())
        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGINT, stop)

    def _start_due(self) -> float:
        """Start the children whose time has come. Return how long until the next one's."""
        wait = 3600.0 if self._parent_pid is None else _PARENT_CHECK_SECONDS
        for child in (*self._workers, self._router):
            if child.process is None:
                pause = child.start_at - time.monotonic()
                if pause > 0:
                    wait = min(wait, pause)
                else:
                    self._start(child)
        return wait

    def _start(self, child: Child) -> None:
        config = control.Config(
            self._settings, os.getpid(), child.role, child.index, self._cpus, self._log_descriptor
        )
        # With the lock, so that no other broker starts before every one of these is gone.
        pid = child.start(config, [self._lock, self._log_descriptor])
        assert child.control
        self._selector.register(child.control.socket, selectors.EVENT_READ, child)
        if child.cpu is not None:
            try:
                placement.pin(pid, child.cpu)
            except (psutil.Error, OSError, ValueError) as cause:
                _log.warning("%s cannot be pinned to CPU %d: %s", child.role, child.cpu, cause)

    def _watch(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            if key.data is None:
                self._bell.recv(4096)
            else:
                self._hear(key.data)
        if self._parent_pid not in (None, os.getppid()):
            self._stopping = True

    def _hear(self, child: Child) -> None:
        assert child.control
        message, _ = child.control.receive()
        if message is None:
            self._bury(child)
        elif self._stopping:
            return
        elif isinstance(message, control.Ready):
            child.ready = True
            if child is self._router:  # Its successors must take the same port.
                self._settings = msgspec.structs.replace(self._settings, listen=message.url)
            for worker in self._workers if child is self._router else [child]:
                self._connect(worker)
        elif isinstance(message, control.Serving) and not self._serving:
            self._serving = True
            self._announce()
        elif isinstance(message, control.AddressInUse) and not self._serving:
            raise claims.address_in_use(self._settings.listen)
        elif isinstance(message, control.Failed):
            if not self._serving:
                raise message.error.exception()
            _log.error("%s cannot start: %s", child.role, message.error.message)

    def _announce(self) -> None:
        claims.sign(self._lock, self._settings.listen)
        defaults = self._settings.topic_defaults
        if not defaults.acks_after_sync:
            _log.warning("log_flush_interval_messages is above 1: %s", defaults.describe_acks())
        self._on_ready(self._settings.listen)

    def _connect(self, worker: Child) -> None:
        if self._router.ready and worker.ready:
            with contextlib.closing(Descriptors.create(_RING_BYTES)) as rings:
                for child in (worker, self._router):
                    child.tell(control.Attach(_describe(worker)), rings)

    def _bury(self, child: Child) -> None:
        assert child.control
        self._selector.unregister(child.control.socket)
        was_ready = child.ready
        status = child.reap()
        how = f"by {signal.strsignal(-status)}" if status < 0 else f"with status {status}"
        if not self._serving and not self._stopping:
            raise StartupError(f"{child.role} ended {how} while the broker started")
        if not self._stopping:
            _log.error("%s ended %s; restarting it", child.role, how)
        elif status and was_ready:
            _log.error("%s ended %s while the broker stopped", child.role, how)
            self._clean = False
        if child is self._router:
            for worker in self._workers:
                worker.tell(control.Detach(None))
        else:
            self._router.tell(control.Detach(_describe(child)))

    def _stop(self, children: list[Child], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for child in children:
            if child.process:
                child.process.terminate()
                child.process.send_signal(signal.SIGCONT)
        while running := [child for child in children if child.process]:
            if time.monotonic() >= deadline:
                self._bury(running[0])
            else:
                self._watch(deadline - time.monotonic())


def _describe(worker: Child) -> WorkerInfo:
    pid = worker.process.pid if worker.process else None
    return WorkerInfo(worker.index, pid, worker.cpu, worker.restarts)


def _raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _open_log(directory: str | None) -> int:
    if directory is None:
        return os.dup(2)
    try:
        Path(directory).mkdir(durable.PRIVATE_FOLDER, parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        return os.open(Path(directory, "tailrace.log"), flags, durable.PRIVATE_FILE)
    except OSError as cause:
        raise StartupError(f"cannot write a log in {directory}: {cause}") from None
