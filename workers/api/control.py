"""The socket between the supervisor and each child, and what every child does first.

The supervisor sends a `Config`, and later a pair of rings for each peer. The child says when it is
ready. SIGTERM asks it to stop.
"""

import ctypes
import faulthandler
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from ringbuf.layout import Descriptors
from tailrace._errors import StartupError, TailraceError
from tailrace._values import WorkerInfo
from tailrace._wire import Error
from workers.api import logs
from workers.api.settings import BrokerSettings

SHOW_STACKS = signal.SIGUSR1
"""Makes a child print where its threads are, on standard error."""
_PR_SET_PDEATHSIG = 1
_USUAL_GC_THRESHOLDS, _LOADING_GC_THRESHOLD = gc.get_threshold(), 200_000
_MAX_MESSAGE_BYTES = 65_536


FrontName = Literal["router", "gateway"]


class Config(Struct, tag=True):
    settings: BrokerSettings
    supervisor_pid: int
    role: str
    index: int
    cpus: list[int]
    """All that the broker may use."""
    board: int
    """Its descriptor."""
    kafka_socket: int = -1
    """For the gateway, the descriptor of its listening socket."""


class Attach(Struct, tag=True):
    """Comes with the descriptors of fresh rings, which replace any earlier ones to that peer."""

    front: FrontName
    worker: WorkerInfo
    url: str
    """Where the router listens, once it is ready."""


class Detach(Struct, tag=True):
    """The peer has died."""

    peer: WorkerInfo | FrontName


class Update(Struct, tag=True):
    """Tells a front how a worker is doing."""

    worker: WorkerInfo


class Keys(Struct, tag=True):
    """Comes with a descriptor from which a front reads its secret key and the allow-list."""


class Ready(Struct, tag=True):
    url: str = ""
    """Where a front listens."""


class Serving(Struct, tag=True):
    """A front has its workers and the catalog."""


class AddressInUse(Struct, tag=True):
    pass


class Failed(Struct, tag=True):
    error: Error


Control = Config | Attach | Detach | Update | Keys | Ready | Serving | AddressInUse | Failed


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
                self.socket, _MAX_MESSAGE_BYTES, len(Descriptors._fields)
            )
        except ConnectionError:
            return None, []
        return (msgspec.msgpack.decode(raw, type=Control) if raw else None), descriptors

    def fail(self, error: TailraceError) -> SystemExit:
        self.send(Failed(Error.of(error)))
        return SystemExit(1)


def finish_loading() -> None:
    """To walk numba's objects would take a sixth of a start, and most of each full collection."""
    gc.freeze()
    gc.set_threshold(*_USUAL_GC_THRESHOLDS)


def join_supervisor() -> tuple[ControlSocket, Config]:
    """Tie this process's life to its supervisor's, and return what that has to say."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The supervisor turns Ctrl-C into a drain.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    faulthandler.register(SHOW_STACKS)
    gc.set_threshold(_LOADING_GC_THRESHOLD)
    control = ControlSocket(socket.socket(fileno=int(sys.argv[1])))
    config, _ = control.receive()
    if not isinstance(config, Config) or os.getppid() != config.supervisor_pid:
        raise SystemExit(1)
    try:
        logs.start(config.role, config.settings)
    except StartupError as error:  # The folder has gone since the broker started.
        logs.start(config.role, msgspec.structs.replace(config.settings, log_directory=None))
        logging.getLogger(__name__).error("%s", error)
    return control, config
