"""Starts, pins, watches and restarts the fronts and the workers, and stops them in order.

Each pair of a front and a worker gets fresh rings when both are ready, so that neither ever reads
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

from broker import claims, security
from broker.child import Child
from broker.front.keyring import Keyring
from broker.health import Health
from broker.settings import check_cluster
from broker.systemd import Notifier
from ringbuf.layout import Descriptors
from tailrace import InvalidSettingError, StartupError, WorkerInfo
from tailrace._limits import MIB
from tuning import placement
from workers.api import control, logs
from workers.api.board import PULSE_SECONDS, Board
from workers.api.settings import BrokerSettings

_RING_BYTES = 4 * MIB
_PARENT_CHECK_SECONDS = 0.25
_FRONT_STOP_SECONDS = 10.0
_WORKER_STOP_SECONDS = 3600.0
"""Syncing many partitions takes long. One that makes no progress is killed much sooner."""
_log = logging.getLogger(__name__)


class Supervisor:
    """`on_ready` is given the settings, with the ports that it got.

    With `parent_pid` it is embedded: it stops when that process ends, and starts the gateway only
    when a client connects there.
    """

    def __init__(
        self,
        settings: BrokerSettings,
        on_ready: Callable[[BrokerSettings], None],
        notifier: Notifier,
        parent_pid: int | None = None,
    ) -> None:
        self._settings = settings
        self._on_ready = on_ready
        self._notifier = notifier
        self._parent_pid = parent_pid
        self._cpus = placement.allowed_cpus()
        self._router = Child("router")
        self._fronts = [self._router]
        self._kafka_socket: socket.socket | None = None
        self._unannounced: set[Child] = {self._router}
        """The fronts that have yet to serve."""
        self._workers = [
            Child(n, placement.cpu_for(n, self._cpus) if settings.pin_workers else None)
            for n in range(settings.workers)
        ]
        self._health = Health(self._fronts, self._workers)
        self._board = Board.create(settings.workers)
        self._keyring: Keyring | None = None
        self._described: dict[Child, dict[Child, WorkerInfo]] = {}
        """What each front has been told of each worker."""
        self._selector = selectors.DefaultSelector()
        self._reload_due = False
        self._clean = True
        self._lock = -1

    def run(self) -> bool:
        """Serve until SIGTERM or SIGINT. Return whether all was synced."""
        settings = self._settings
        _raise_descriptor_limit()
        self._catch_signals()
        logs.start("supervisor", settings)
        claims.check_address(settings.listen)
        check_cluster(settings)
        security.check_exposure(settings)
        self._keyring = security.load_keyring(settings)
        if settings.metrics_listen:
            from broker.metrics.server import start_server

            start_server(settings, self._board, self._health)
        self._lock = claims.claim_directory(settings, self._check_if_due)
        try:
            if settings.kafka_listen:
                self._listen_for_kafka(settings.kafka_listen)
            while not self._health.stopping:
                self._watch(self._start_due())
        finally:
            self._health.stopping = True
            self._notifier.report(self._health)
            if self._kafka_socket:
                self._stop_waiting_for_kafka()
                self._kafka_socket.close()
            for front in reversed(self._fronts):  # Workers call each other through the router.
                self._stop([front], _FRONT_STOP_SECONDS)
            self._stop(self._workers, _WORKER_STOP_SECONDS)
            os.close(self._lock)
        return self._clean

    def _listen_for_kafka(self, address: str) -> None:
        self._kafka_socket = claims.claim_kafka_address(address)
        address = f"{address.rpartition(':')[0]}:{self._kafka_socket.getsockname()[1]}"
        self._settings = msgspec.structs.replace(self._settings, kafka_listen=address)
        if self._parent_pid is None:
            self._fronts.append(Child("gateway"))
            self._unannounced.update(self._fronts)
        else:
            self._selector.register(self._kafka_socket, selectors.EVENT_READ)

    def _stop_waiting_for_kafka(self) -> None:
        if self._kafka_socket and self._kafka_socket in self._selector.get_map():
            self._selector.unregister(self._kafka_socket)

    def _catch_signals(self) -> None:
        def stop(*_: object) -> None:
            self._health.stopping = True

        def reload(*_: object) -> None:
            self._reload_due = True

        self._bell, self._clapper = socket.socketpair()
        self._clapper.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ)
        signal.set_wakeup_fd(self._clapper.fileno())
        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGINT, stop)
        signal.signal(signal.SIGHUP, reload)

    def _start_due(self) -> float:
        """Start the children whose time has come. Return how long until the next one's."""
        wait = PULSE_SECONDS if self._parent_pid is None else _PARENT_CHECK_SECONDS
        for child in self._health.children:
            if child.process is None:
                pause = child.start_at - time.monotonic()
                if pause > 0:
                    wait = min(wait, pause)
                else:
                    self._start(child)
        return wait

    def _start(self, child: Child) -> None:
        config = control.Config(
            self._settings, os.getpid(), child.role, child.index, self._cpus, self._board.descriptor
        )
        # With the lock, so that no other broker starts before every one of these is gone.
        inherited = [self._lock]
        if child.front == "gateway" and self._kafka_socket:
            config.kafka_socket = self._kafka_socket.fileno()
            inherited.append(config.kafka_socket)
        pid = child.start(config, inherited)
        assert child.control
        self._selector.register(child.control.socket, selectors.EVENT_READ, child)
        if child.front:
            self._described[child] = {}
            self._hand_over_keys(child)
        if child.cpu is not None:
            try:
                placement.pin(pid, child.cpu)
            except (psutil.Error, OSError, ValueError) as cause:
                _log.warning("%s cannot be pinned to CPU %d: %s", child.role, child.cpu, cause)

    def _hand_over_keys(self, front: Child) -> None:
        if self._keyring:
            with self._keyring.shared() as descriptor:
                front.tell(control.Keys(), [descriptor])

    def _reload(self) -> None:
        self._reload_due = False
        if not (self._keyring and self._settings.allow_list_file):
            _log.info("SIGHUP reloads the allow-list, and this broker has none")
            return
        try:
            self._keyring.grants = security.read_allow_list(Path(self._settings.allow_list_file))
        except InvalidSettingError as error:
            _log.error("keeping the allow-list as it was: %s", error)
            self._health.allow_list_refused = True
        else:
            self._health.allow_list_refused = False
            for front in self._fronts:
                self._hand_over_keys(front)

    def _check_if_due(self) -> None:
        if time.monotonic() - self._health.checked_at < PULSE_SECONDS:
            return
        self._health.checked_at = time.monotonic()
        for child in self._health.children:
            # Not the time that has passed: a host that was suspended has no hung children.
            child.check(PULSE_SECONDS, self._settings.hang_timeout_ms / 1000)
        logs.rotate(self._settings)
        self._notifier.report(self._health)

    def _update_fronts(self) -> None:
        for front, described in self._described.items():
            for worker in self._workers if front.ready else ():
                if (found := worker.describe()) != described.get(worker):
                    described[worker] = found
                    front.tell(control.Update(found))

    def _watch(self, seconds: float) -> None:
        check_in = self._health.checked_at + PULSE_SECONDS - time.monotonic()
        for key, _ in self._selector.select(min(seconds, check_in)):
            if key.fileobj is self._kafka_socket:
                self._stop_waiting_for_kafka()
                self._fronts.append(Child("gateway"))
            elif key.data is None:
                self._bell.recv(4096)
            else:
                self._hear(key.data)
        if self._reload_due:
            self._reload()
        self._check_if_due()
        self._update_fronts()
        if self._parent_pid not in (None, os.getppid()):
            self._health.stopping = True

    def _hear(self, child: Child) -> None:
        assert child.control
        message, _ = child.control.receive()
        if message is None:
            self._bury(child)
        elif self._health.stopping:
            return
        elif isinstance(message, control.Ready):
            child.note_ready()
            if child is self._router:  # Its successors must take the same port.
                self._settings = msgspec.structs.replace(self._settings, listen=message.url)
            for other in self._workers if child.front else self._fronts:
                self._connect(*((child, other) if child.front else (other, child)))
        elif isinstance(message, control.Serving) and not self._health.serving:
            self._unannounced.discard(child)
            if not self._unannounced:
                self._health.serving = True
                self._announce()
        elif isinstance(message, control.AddressInUse) and not self._health.serving:
            raise claims.address_in_use(self._settings.listen)
        elif isinstance(message, control.Failed):
            if not self._health.serving:
                raise message.error.exception()
            _log.error("%s cannot start: %s", child.role, message.error.message)

    def _announce(self) -> None:
        claims.sign(self._lock, self._settings.listen)
        defaults = self._settings.topic_defaults
        if not (defaults.acks_after_sync or self._settings.cluster_etcd):
            _log.warning("log_flush_interval_messages is above 1: %s", defaults.describe_acks())
        self._on_ready(self._settings)
        self._notifier.report(self._health)

    def _connect(self, front: Child, worker: Child) -> None:
        if front.front and front.ready and worker.ready:
            attach = control.Attach(front.front, worker.describe(), self._settings.listen)
            with contextlib.closing(Descriptors.create(_RING_BYTES)) as rings:
                for child in (worker, front):
                    child.tell(attach, rings)

    def _bury(self, child: Child) -> None:
        assert child.control
        self._selector.unregister(child.control.socket)
        was_ready = child.ready
        status = child.reap()
        how = f"by {signal.strsignal(-status)}" if status < 0 else f"with status {status}"
        if not self._health.serving and not self._health.stopping:
            raise StartupError(f"{child.role} ended {how} while the broker started")
        if not self._health.stopping:
            pause = max(0.0, child.start_at - time.monotonic())
            when = f"in {pause:.2f} s, as it keeps crashing" if child.state == "crashing" else "now"
            _log.error("%s ended %s; restarting it %s", child.role, how, when)
        elif status and was_ready:
            _log.error("%s ended %s while the broker stopped", child.role, how)
            self._clean = False
        for other in self._workers if child.front else self._fronts:
            other.tell(control.Detach(child.front or child.describe()))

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


def _raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
