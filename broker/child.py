"""One of the supervisor's children: a router or a worker, across its restarts."""

import contextlib
import socket
import subprocess
import time
from collections.abc import Sequence

from tailrace._launch import launch
from workers.api.control import Config, Control, ControlSocket

_STEADY_SECONDS = 10.0
"""A child that lived this long is restarted at once. Each quicker death doubles the pause."""
_LONGEST_PAUSE_SECONDS = 5.0


class Child:
    def __init__(self, module: str, role: str, index: int = 0, cpu: int | None = None) -> None:
        self.role = role
        self.index = index
        self.cpu = cpu
        self.process: subprocess.Popen[bytes] | None = None
        self.control: ControlSocket | None = None
        self.ready = False
        self.restarts = 0
        self.start_at = 0.0
        """While it is down: when it is to be started."""
        self._module = module
        self._quick_deaths = 0

    def start(self, config: Config, inherited: Sequence[int]) -> int:
        """Return its process id."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self.process = launch(
                self._module, [str(theirs.fileno())], [theirs.fileno(), *inherited]
            )
        ours.setblocking(False)  # A stopped child must not stop the supervisor.
        self.control, self.start_at = ControlSocket(ours), time.monotonic()
        self.tell(config)
        return self.process.pid

    def tell(self, message: Control, descriptors: Sequence[int] = ()) -> None:
        if self.control and self.process:
            try:
                self.control.send(message, descriptors)
            except OSError:  # It is dead, or has not read its messages for a very long time.
                self.process.kill()

    def reap(self) -> int:
        """Return its exit status. Its socket has closed, or it is to be killed now."""
        assert self.process
        assert self.control
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1.0)
        self.process.kill()
        status = self.process.wait()
        self.control.socket.close()
        self.process, self.control, self.ready = None, None, False
        now = time.monotonic()
        self._quick_deaths = 0 if now - self.start_at > _STEADY_SECONDS else self._quick_deaths + 1
        self.start_at = now + min(0.01 * 2 ** min(self._quick_deaths, 10), _LONGEST_PAUSE_SECONDS)
        self.restarts += 1
        return status
