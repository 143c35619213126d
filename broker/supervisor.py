"""Starts, pins, watches and restarts the fronts and the workers, and stops them in order.

Each pair of a front and a worker gets fresh rings when both are ready, so that neither ever reads
what a dead process left half-written. This process stays small: it never loads the kernels.
"""

import contextlib
import importlib.util
import logging
import math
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

from tailrace._protocol.errors import InvalidSettingError, StartupError
from tailrace._protocol.limits import MIB
from tailrace._protocol.values import WorkerInfo
from tailrace.broker import claims, security
from tailrace.broker.child import GATEWAY_MODULE, WEB_MODULE, WORKER_MODULE, Child
from tailrace.broker.health import Health
from tailrace.broker.kafka.loads import CLOSED, Loads, gateway_number
from tailrace.broker.locks import DirectoryLock
from tailrace.broker.settings import check_cluster
from tailrace.broker.systemd import Notifier
from tailrace.ringbuf.layout import Descriptors
from tailrace.tuning import placement
from tailrace.workers.api import control, logs
from tailrace.workers.api.board import PULSE_SECONDS, Board, front_slot, web_slot
from tailrace.workers.api.keyring import Keyring
from tailrace.workers.api.settings import BrokerSettings

_RING_BYTES = 4 * MIB
_PARENT_CHECK_SECONDS = 0.25
_SLOW_START_SECONDS = 10.0
_FRONT_STOP_SECONDS = _FLUSH_SECONDS = 10.0
_WORKER_STOP_SECONDS = 3600.0
"""Syncing many partitions takes long. A worker that makes no progress is killed much sooner."""
_log = logging.getLogger(__name__)


class Supervisor:
    """Calls `on_ready` once the broker serves, with settings that name the ports in use.

    With `parent_pid` the broker is embedded: it stops when that process ends, tells systemd
    nothing, and starts the gateways only when a Kafka client connects.
    """

    def __init__(
        self,
        settings: BrokerSettings,
        on_ready: Callable[[BrokerSettings], None],
        parent_pid: int | None = None,
    ) -> None:
        self._settings = settings
        self._on_ready = on_ready
        self._notifier = Notifier(None if parent_pid else os.environ.pop("NOTIFY_SOCKET", None))
        self._parent_pid = parent_pid
        self._cpus = placement.allowed_cpus()
        self._fronts: list[Child] = []
        self._router = self._add_front("router", "tailrace.broker.router")
        self._gateways: list[Child] = []
        self._kafka_socket: socket.socket | None = None
        self._http_socket: socket.socket | None = None
        self._loads = Loads.create(settings.kafka_gateways)
        self._unannounced: set[Child] = {self._router}
        """The fronts that have yet to serve."""
        self._workers = [Child(f"worker {n}", WORKER_MODULE, n, n) for n in range(settings.workers)]
        for worker in self._workers if settings.pin_workers else ():
            worker.cpu = placement.cpu_for(worker.index, self._cpus)
        self._health = Health(self._fronts, self._workers)
        if settings.kafka_listen and parent_pid is None:
            self._add_gateways()
            self._unannounced.update(self._gateways)
        self._web = Child("web", WEB_MODULE, 0, web_slot(settings.workers))
        self._board = Board.create()
        self._keyring: Keyring | None = None
        self._described: dict[Child, dict[Child, WorkerInfo]] = {}
        """What each front has been told of each worker."""
        self._selector = selectors.DefaultSelector()
        self._flushing: set[Child] = set()
        self._reload_due = False
        self._explain_at = time.monotonic() + _SLOW_START_SECONDS
        self._clean = True
        self._lock: DirectoryLock | None = None

    def run(self, *, replace_node: bool = False) -> bool:
        """Serve until SIGTERM or SIGINT. Return whether every child then stopped cleanly."""
        _raise_descriptor_limit()
        # A parent may have ignored these. Then children would leave no status, and not stop.
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        with contextlib.ExitStack() as stack:
            for child in self._health.children + [self._web] * bool(self._settings.http_listen):
                child.fork()
                stack.callback(child.discard_fork)
            return self._serve(replace_node=replace_node)

    def _serve(self, *, replace_node: bool) -> bool:
        settings = self._settings
        self._catch_signals()
        logs.start("supervisor", settings)
        address_lock = claims.claim_address(settings.listen)
        check_cluster(settings)
        security.check_exposure(settings)
        self._keyring = security.load_keyring(settings)
        if settings.metrics_listen:
            from tailrace.broker.metrics.server import start_server

            start_server(settings, self._board, self._health)
        self._lock = claims.claim_directory(settings, self._check_if_due, replace_node=replace_node)
        try:
            if settings.kafka_listen:
                self._listen_for_kafka(settings.kafka_listen)
            if settings.http_listen:
                self._listen_for_http(settings.http_listen)
            while not self._health.stopping:
                self._watch(self._start_due())
        finally:
            self._health.stopping = True
            self._notifier.report(self._health)
            if self._http_socket:
                self._http_socket.close()
            self._stop(self._health.web, _FRONT_STOP_SECONDS)
            if settings.tier_url and self._health.serving:
                self._flush_tier()
            if self._kafka_socket:
                self._stop_waiting_for_kafka()
                self._kafka_socket.close()
            self._stop(self._gateways, _FRONT_STOP_SECONDS)
            self._stop([self._router], _FRONT_STOP_SECONDS)  # Workers call each other through it.
            self._stop(self._workers, _WORKER_STOP_SECONDS)
            self._lock.close()
            for descriptor in address_lock:
                os.close(descriptor)
            # Python removes its handlers as it exits, so a repeated signal would kill the process.
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
        return self._clean

    def _add_front(self, role: str, module: str) -> Child:
        number = len(self._fronts)
        self._fronts.append(Child(role, module, number, front_slot(number, self._settings.workers)))
        return self._fronts[number]

    def _add_gateways(self) -> None:
        count = self._settings.kafka_gateways
        roles = [f"gateway {n}" for n in range(count)] if count > 1 else ["gateway"]
        self._gateways = [self._add_front(role, GATEWAY_MODULE) for role in roles]

    def _flush_tier(self) -> None:
        """Upload the backlog while the fronts still run: a cut needs calls between workers."""
        deadline = time.monotonic() + _FLUSH_SECONDS
        self._flushing = {worker for worker in self._workers if worker.state == "running"}
        for worker in self._flushing:
            worker.tell(control.Flush())
        while any(each.process for each in self._flushing) and time.monotonic() < deadline:
            self._watch(deadline - time.monotonic())

    def _listen(self, setting: str, address: str) -> socket.socket:
        server = claims.claim_port(setting, address)
        address = f"{address.rpartition(':')[0]}:{server.getsockname()[1]}"
        self._settings = msgspec.structs.replace(self._settings, **{setting: address})
        return server

    def _listen_for_http(self, address: str) -> None:
        if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
            raise StartupError(
                'the HTTP server needs an extra; in Tailrace\'s folder, run: pip install ".[http]"'
            )
        self._http_socket = self._listen("http_listen", address)

    def _listen_for_kafka(self, address: str) -> None:
        self._kafka_socket = self._listen("kafka_listen", address)
        if not self._gateways:
            self._selector.register(self._kafka_socket, selectors.EVENT_READ)

    def _stop_waiting_for_kafka(self) -> None:
        if self._kafka_socket and self._kafka_socket in self._selector.get_map():
            self._selector.unregister(self._kafka_socket)

    def _catch_signals(self) -> None:
        def stop(*_: object) -> None:
            self._health.stopping = True

        def reload(*_: object) -> None:
            self._reload_due = True

        self._signals, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)
        self._selector.register(self._signals, selectors.EVENT_READ)
        signal.set_wakeup_fd(self._signal_writer.fileno())
        signal.signal(signal.SIGTERM, stop)
        signal.signal(signal.SIGINT, stop)
        signal.signal(signal.SIGHUP, reload)

    def _start_due(self) -> float:
        """Start the children whose time has come. Return the seconds until the next is due."""
        wait = PULSE_SECONDS if self._parent_pid is None else _PARENT_CHECK_SECONDS
        assert self._lock
        for child in self._health.children:
            if child.process is None:
                pause = child.start_at - time.monotonic()
                if pause > 0:
                    wait = min(wait, pause)
                elif not child.is_worker or self._lock.in_place:
                    self._start(child)
                elif not child.trouble:  # A worker would take whatever is at that path for its own.
                    root = self._settings.data_directory
                    child.trouble = f"{child.role} is not started until {root} is back in its place"
                    _log.error("%s", child.trouble)
        return wait

    def _start(self, child: Child) -> None:
        config = control.Config(
            self._settings, os.getpid(), child.role, child.index, self._cpus, self._board.descriptor
        )
        if child.is_gateway:
            assert self._kafka_socket
            config.listening_socket = self._kafka_socket.fileno()
            config.gateway_loads = self._loads.descriptor
        elif self._http_socket and child is self._web:
            config.listening_socket = self._http_socket.fileno()
        assert self._lock
        # Each child holds the lock too, so that no other broker starts before all are gone.
        pid = child.start(config, self._lock.descriptors)
        assert child.control
        self._selector.register(child.control.socket, selectors.EVENT_READ, child)
        if child.is_front:
            self._described[child] = {}
        self._hand_over_keys(child)
        if child.cpu is not None:
            try:
                psutil.Process(pid).cpu_affinity([child.cpu])
            except (psutil.Error, OSError, ValueError) as cause:
                _log.warning("%s cannot be pinned to CPU %d: %s", child.role, child.cpu, cause)

    def _hand_over_keys(self, child: Child) -> None:
        if self._keyring:
            with self._keyring.shared() as descriptor:
                child.tell(control.KeyUpdate(), [descriptor])

    def _reload(self) -> None:
        self._reload_due = False
        for child in (*self._gateways, *self._health.web) if not self._health.stopping else ():
            if child.ready and child.process:  # One that is not ready has yet to read it.
                child.process.send_signal(signal.SIGHUP)  # It reads its certificate again.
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
            # Workers come first, so that they have the list when a front logs that it is reloaded.
            for child in self._health.children:
                self._hand_over_keys(child)

    def _check_if_due(self) -> None:
        if time.monotonic() - self._health.checked_at < PULSE_SECONDS:
            return
        self._health.checked_at = time.monotonic()
        for child in self._health.children:
            # Count one pulse, not the real time, or a suspended host would seem to have hung.
            child.check(PULSE_SECONDS, self._settings.hang_timeout_ms / 1000)
        self._explain_slow_start()
        logs.rotate(self._settings)
        self._keep_claims()
        self._notifier.report(self._health)

    def _explain_slow_start(self) -> None:
        waits = self._parent_pid is None and not all(worker.ready for worker in self._workers)
        if waits and not self._health.serving and time.monotonic() >= self._explain_at:
            self._explain_at = math.inf
            _log.info("the workers are still starting; after an install they compile their kernels")

    def _keep_claims(self) -> None:
        if self._lock is None or self._health.stopping:
            return
        self._lock.keep_file()
        router, file = self._router, claims.socket_file(self._settings.listen)
        if file and router.ready and router.process and not os.path.exists(file):
            _log.error("%s was removed; restarting the router to make it again", file)
            router.process.terminate()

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
                self._add_gateways()
            elif key.data is None:
                self._signals.recv(4096)
            else:
                self._on_message(key.data)
        if self._reload_due:
            self._reload()
        self._check_if_due()
        self._update_fronts()
        if self._parent_pid not in (None, os.getppid()):
            self._health.stopping = True

    def _on_message(self, child: Child) -> None:
        assert child.control
        match child.control.receive()[0]:
            case None:
                self._on_exit(child)
            case control.Flush():
                self._flushing.discard(child)
            case _ if self._health.stopping:
                pass
            case control.Ready(url):
                child.note_ready()
                if child is self._router:  # A restarted router must take the same port.
                    self._settings = msgspec.structs.replace(self._settings, listen=url)
                for other in self._linked_to(child):
                    self._connect(*((child, other) if child.is_front else (other, child)))
            case control.Serving() if not self._health.serving:
                self._unannounced.discard(child)
                if not self._unannounced:
                    self._health.serving = True
                    self._announce()
            case control.AddressInUse() if not self._health.serving:
                raise claims.address_in_use(self._settings.listen)
            case control.Trouble(text):
                child.trouble = text
            case control.Failed(error):
                if not self._health.serving:
                    raise error.exception()
                _log.error("%s cannot start: %s", child.role, error.message)

    def _linked_to(self, child: Child) -> list[Child]:
        """Return the children with which it shares rings. The HTTP server is a client instead."""
        return self._workers if child.is_front else self._fronts if child.is_worker else []

    def _announce(self) -> None:
        assert self._lock
        if self._http_socket:  # Its clients wait in the socket's queue while it starts.
            self._health.web.append(self._web)
        self._lock.sign(self._settings.listen)
        defaults = self._settings.topic_defaults
        if not (defaults.acks_after_sync or self._settings.cluster_etcd):
            _log.warning("log_flush_interval_messages is above 1: %s", defaults.describe_acks())
        self._on_ready(self._settings)
        self._notifier.report(self._health)

    def _connect(self, front: Child, worker: Child) -> None:
        if front.ready and worker.ready:
            attach = control.Attach(front.index, worker.describe(), self._settings.listen)
            with contextlib.closing(Descriptors.create(_RING_BYTES)) as rings:
                for child in (worker, front):
                    child.tell(attach, rings)

    def _on_exit(self, child: Child) -> None:
        assert child.control
        self._selector.unregister(child.control.socket)
        was_ready = child.ready
        status = child.reap()
        if child.is_gateway:
            self._loads.post(gateway_number(child.index), CLOSED)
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
        for other in self._linked_to(child):
            other.tell(control.Detach(child.index if child.is_front else child.describe()))

    def _stop(self, children: list[Child], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for child in children:
            if child.process:
                child.process.terminate()
                child.process.send_signal(signal.SIGCONT)
        while running := [child for child in children if child.process]:
            if time.monotonic() >= deadline:
                for child in running:  # Or each would be given its own second to end.
                    assert child.process
                    child.process.kill()
                self._on_exit(running[0])
            else:
                self._watch(deadline - time.monotonic())


def _raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
