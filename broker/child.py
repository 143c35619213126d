"""One of the supervisor's children: a front or a worker, across its restarts."""

import contextlib
import logging
import math
import socket
import subprocess
import time
from collections.abc import Sequence

from broker.vitals import Vitals
from tailrace._launch import launch
from tailrace._limits import MIB
from tailrace._values import ProcessState, WorkerInfo
from workers.api.board import GATEWAY_SLOT, ROUTER_SLOT, STALLED_SECONDS, Board, slot_of
from workers.api.control import SHOW_STACKS, Config, Control, ControlSocket, FrontName

_STEADY_SECONDS = 10.0
"""A child that served this long is restarted at once. Each quicker death doubles the pause."""
_CRASHING_DEATHS = 3
_LONGEST_PAUSE_SECONDS = 5.0
_FRONTS = {"router": ("broker.router", ROUTER_SLOT), "gateway": ("broker.kafka", GATEWAY_SLOT)}
_FRONT_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(4 * MIB), "MALLOC_TRIM_THRESHOLD_": str(32 * MIB)}
"""A front allocates each message. By default glibc gives that memory back at once, and to fault
it in again took a quarter of the router's CPU."""
_log = logging.getLogger(__name__)


class Child:
    """Is given a front's name, or a worker's number."""

    def __init__(self, which: FrontName | int, cpu: int | None = None) -> None:
        if isinstance(which, int):
            self.role, self.index = f"worker {which}", which
            self._module, self._slot = "workers", slot_of(which)
        else:
            self.role, self.index = which, 0
            self._module, self._slot = _FRONTS[which]
        self.front = None if isinstance(which, int) else which
        self.cpu = cpu
        self.process: subprocess.Popen[bytes] | None = None
        self.control: ControlSocket | None = None
        self.restarts = 0
        self.start_at = 0.0
        """While it is down: when it is to be started."""
        self._variables = _FRONT_MALLOC if self.front else {}
        self._vitals: Vitals | None = None
        self._ready_at = math.inf
        self._quick_deaths = 0
        self._doomed = False

    @property
    def ready(self) -> bool:
        return self._ready_at < math.inf

    def note_ready(self) -> None:
        self._ready_at = time.monotonic()

    @property
    def _steady(self) -> bool:
        return time.monotonic() - self._ready_at > _STEADY_SECONDS

    @property
    def state(self) -> ProcessState:
        vitals = self._vitals  # The metrics' thread reads this too.
        if vitals and vitals.silent_seconds >= STALLED_SECONDS:
            return "stalled"
        if self._quick_deaths >= _CRASHING_DEATHS and not self._steady:
            return "crashing"
        return "running" if self.ready else "starting"

    def describe(self) -> WorkerInfo:
        pid = process.pid if (process := self.process) else None
        return WorkerInfo(self.index, pid, self.cpu, self.restarts, self.state)

    def start(self, config: Config, inherited: Sequence[int]) -> int:
        """Return its process id."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            descriptors = [theirs.fileno(), config.board, *inherited]
            self.process = launch(
                self._module, [str(theirs.fileno())], descriptors, defaults=self._variables
            )
        ours.setblocking(False)  # A stopped child must not stop the supervisor.
        self.control, self._doomed = ControlSocket(ours), False
        self._vitals = Vitals(self.process.pid, Board(config.board), self._slot)
        self.tell(config)
        return self.process.pid

    def tell(self, message: Control, descriptors: Sequence[int] = ()) -> None:
        if self.control and self.process:
            try:
                self.control.send(message, descriptors)
            except OSError:  # It is dead, or has not read its messages for a very long time.
                self.process.kill()

    def check(self, elapsed: float, hang_seconds: float) -> None:
        """Have it show its stacks if it hangs, and kill it the next time."""
        if not (self.process and self._vitals):
            return
        if self._doomed:
            self.process.kill()
            return
        self._vitals.check(elapsed, starting=not self.ready)
        if self._vitals.silent_seconds >= hang_seconds:
            _log.error("%s has made no progress for %g s; killing it", self.role, hang_seconds)
            self.process.send_signal(SHOW_STACKS)
            self._doomed = True

    def reap(self) -> int:
        """Return its exit status. Its socket has closed, or it is to be killed now."""
        assert self.process
        assert self.control
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1.0)
        self.process.kill()
        status = self.process.wait()
        self.control.socket.close()
        self._quick_deaths = 0 if self._steady else self._quick_deaths + 1
        self.process, self.control, self._vitals, self._ready_at = None, None, None, math.inf
        pause = min(0.01 * 2 ** min(self._quick_deaths, 10), _LONGEST_PAUSE_SECONDS)
        self.start_at = time.monotonic() + pause
        self.restarts += 1
        return status
