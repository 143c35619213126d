"""The socket between the supervisor and each child, and what every child does first.

The supervisor sends a `Config`, and later a pair of rings for each peer. The child says when it is
ready. SIGTERM asks it to stop.
"""

import faulthandler
import functools
import gc
import logging
import operator
import os
import signal
import socket
import sys
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from tailrace._protocol.errors import StartupError, TailraceError
from tailrace._protocol.limits import MIB
from tailrace._protocol.values import WorkerInfo
from tailrace._protocol.wire import Error
from tailrace.ringbuf import libc
from tailrace.workers.api import logs
from tailrace.workers.api.keyring import Keyring
from tailrace.workers.api.settings import BrokerSettings

SHOW_STACKS = signal.SIGUSR1
"""This signal makes a child print the stack of each thread on standard error."""
_USUAL_GC_THRESHOLDS, _LOADING_GC_THRESHOLD = (700, 10, 100), 200_000
"""A full collection walks each partition's objects, and stalls the loop, so it is made rare."""
_MAX_MESSAGE_BYTES, _MAX_DESCRIPTORS = 65_536, 16

ROUTER = 0
"""Fronts are numbered, and the router is the first. Workers call each other through it."""


class Control(Struct, tag=True):
    """The base of every message on the socket."""


class Config(Control):
    settings: BrokerSettings
    supervisor_pid: int
    role: str
    """The child's name in logs and metrics."""
    index: int
    """The child's number among the workers, or among the fronts."""
    cpus: list[int]
    """Every CPU that the broker may use."""
    board: int
    """The descriptor of the `Board`."""
    listening_socket: int = -1
    """The descriptor of a front's socket, if the supervisor listens on its behalf."""
    gateway_loads: int = -1
    """The descriptor of the gateways' `Loads`."""

    def descriptors(self) -> dict[str, int]:
        """Return the fields that are descriptors, in the order in which they go with this."""
        names = "board", "listening_socket", "gateway_loads"
        return {name: number for name in names if (number := getattr(self, name)) >= 0}


class Attach(Control):
    """Connects a front and a worker. Its descriptors are fresh rings, which replace any older."""

    front: int
    worker: WorkerInfo
    url: str
    """Where the router listens, once it is ready."""


class Detach(Control):
    """Tells a front that a worker has died, or a worker that the front with this number has."""

    peer: WorkerInfo | int


class Update(Control):
    """Tells a front how a worker is doing."""

    worker: WorkerInfo


class KeyUpdate(Control):
    """Gives a child a descriptor from which it reads the secret key and the allow-list."""


class Ready(Control):
    url: str = ""
    """Where a front listens."""


class Serving(Control):
    """A front reports that it has links to all workers, and the catalog."""


class Trouble(Control):
    """A worker reports why some partitions are out of service. An empty text means none is."""

    text: str


class Flush(Control):
    """The broker is about to stop. A worker echoes this once it has uploaded its backlog."""


class AddressInUse(Control):
    pass


class Failed(Control):
    error: Error


_ANY_CONTROL = functools.reduce(operator.or_, Control.__subclasses__())


class ControlSocket:
    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: Control, descriptors: Sequence[int] = ()) -> None:
        socket.send_fds(self.socket, [msgspec.msgpack.encode(message)], descriptors)

    def receive(self) -> tuple[Control | None, list[int]]:
        """Return the next message and its descriptors. None means that the other end is gone."""
        try:
            raw, descriptors, _, _ = socket.recv_fds(
                self.socket, _MAX_MESSAGE_BYTES, _MAX_DESCRIPTORS
            )
        except ConnectionError:
            return None, []
        return (msgspec.msgpack.decode(raw, type=_ANY_CONTROL) if raw else None), descriptors

    def receive_keyring(self, settings: BrokerSettings) -> Keyring | None:
        """Return the keyring of a secured broker, which the supervisor sends after the config."""
        if not settings.secret_key_file:
            return None
        message, descriptors = self.receive()
        if not isinstance(message, KeyUpdate):
            raise SystemExit(1)
        return Keyring.take(*descriptors)

    def fail(self, error: TailraceError) -> SystemExit:
        self.send(Failed(Error.of(error)))
        return SystemExit(1)


def finish_loading() -> None:
    """Hide all loaded objects from the garbage collector.

    Walking them would slow the start, and each full collection.
    """
    gc.freeze()
    gc.set_threshold(*_USUAL_GC_THRESHOLDS)


def join_supervisor() -> tuple[ControlSocket, Config]:
    """Tie this process's life to its supervisor's, and return the socket and the config."""
    libc.set_parent_death_signal(signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The supervisor turns Ctrl-C into a drain.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    faulthandler.register(SHOW_STACKS)
    gc.set_threshold(_LOADING_GC_THRESHOLD)
    # A child allocates memory for each message. By default glibc gives it back at once, and
    # faulting it in again takes a quarter of the router's CPU.
    libc.keep_freed_memory(4 * MIB, 32 * MIB)
    control = ControlSocket(socket.socket(fileno=int(sys.argv[1])))
    config, descriptors = control.receive()
    if not isinstance(config, Config) or os.getppid() != config.supervisor_pid:
        raise SystemExit(1)
    # The descriptors that are left over are the data directory's locks, which stay open.
    own_numbers = dict(zip(config.descriptors(), descriptors, strict=False))
    config = msgspec.structs.replace(config, **own_numbers)
    try:
        logs.start(config.role, config.settings)
    except StartupError as error:  # The folder has gone since the broker started.
        logs.start(config.role, msgspec.structs.replace(config.settings, log_directory=None))
        logging.getLogger(__name__).error("%s", error)
    return control, config
