"""The socket between the supervisor and each child, and what every child does first.

The supervisor sends a `Config`, and later a pair of rings for each peer. The child says when it is
ready. SIGTERM asks it to stop.
"""

import ctypes
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from ringbuf.layout import Descriptors
from tailrace._errors import TailraceError
from tailrace._values import WorkerInfo
from tailrace._wire import Error
from workers.api.settings import BrokerSettings

LOG_FORMAT = "%(asctime)s %(levelname)s {role}: %(message)s"
_PR_SET_PDEATHSIG = 1
_MAX_MESSAGE_BYTES = 65_536


class Config(Struct, tag=True):
    settings: BrokerSettings
    supervisor_pid: int
    role: str
    index: int
    cpus: list[int]
    """All that the broker may use."""
    log_descriptor: int


class Attach(Struct, tag=True):
    """Comes with the descriptors of fresh rings, which replace any earlier ones to that peer."""

    worker: WorkerInfo


class Detach(Struct, tag=True):
    """The peer has died."""

    worker: WorkerInfo | None


class Ready(Struct, tag=True):
    url: str = ""
    """Where a front listens."""


class Serving(Struct, tag=True):
    """A front has its workers and the catalog."""


class AddressInUse(Struct, tag=True):
    pass


class Failed(Struct, tag=True):
    error: Error


Control = Config | Attach | Detach | Ready | Serving | AddressInUse | Failed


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


def start_logging(role: str, descriptor: int) -> None:
    stream = open(descriptor, "a", encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
    logging.basicConfig(stream=stream, level=logging.INFO, format=LOG_FORMAT.format(role=role))


def join_supervisor() -> tuple[ControlSocket, Config]:
    """Tie this process's life to its supervisor's, and return what that has to say."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The supervisor turns Ctrl-C into a drain.
    control = ControlSocket(socket.socket(fileno=int(sys.argv[1])))
    config, _ = control.receive()
    if not isinstance(config, Config) or os.getppid() != config.supervisor_pid:
        raise SystemExit(1)
    start_logging(config.role, config.log_descriptor)
    return control, config
