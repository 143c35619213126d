"""One of the supervisor's children: a front, a worker or the HTTP server, across its restarts."""

import contextlib
import logging
import math
import socket
import subprocess
import time
from collections.abc import Callable, Sequence

from tailrace._protocol.launch import launch
from tailrace._protocol.values import ProcessState, WorkerInfo
from tailrace.broker.forking import Fork
from tailrace.broker.hang_detector import HangDetector
from tailrace.workers.api.board import STALLED_SECONDS, Board
from tailrace.workers.api.control import SHOW_STACKS, Config, Control, ControlSocket

WORKER_MODULE, GATEWAY_MODULE = "tailrace.workers", "tailrace.broker.kafka"
WEB_MODULE = "tailrace.broker.web"
_STEADY_SECONDS = 10.0
"""A child that served this long is restarted at once. Each quicker death doubles the pause."""
_CRASHING_DEATHS = 3
_LONGEST_PAUSE_SECONDS = 5.0
_log = logging.getLogger(__name__)

_Process = subprocess.Popen[bytes] | Fork
_Spawned = tuple[_Process, ControlSocket]


class Child:
    """`index` is its number among the fronts or the workers, and `slot` its place on the board."""

    def __init__(self, role: str, module: str, index: int, slot: int) -> None:
        self.role, self._module, self.index, self.slot = role, module, index, slot
        self.is_worker = module == WORKER_MODULE
        self.is_front = module not in (WORKER_MODULE, WEB_MODULE)
        self.is_gateway = module == GATEWAY_MODULE
        self.cpu: int | None = None
        self.process: _Process | None = None
        self.control: ControlSocket | None = None
        self.restarts = 0
        self.trouble = ""
        """Why a worker does not serve all of its partitions."""
        self.start_at = 0.0
        """When the child is to be started, while it is down."""
        self._forked: _Spawned | None = None
        self._detector: HangDetector | None = None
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
        detector = self._detector  # The metrics' thread reads this too.
        if detector and detector.silent_seconds >= STALLED_SECONDS:
            return "stalled"
        if self._quick_deaths >= _CRASHING_DEATHS and not self._steady:
            return "crashing"
        return "running" if self.ready else "starting"

    def describe(self) -> WorkerInfo:
        pid = process.pid if (process := self.process) else None
        return WorkerInfo(self.index, pid, self.cpu, self.restarts, self.state)

    def fork(self) -> None:
        """Make the first process now, which waits for `start`. A later one is a new interpreter."""
        self._forked = self._spawn(Fork)

    def discard_fork(self) -> None:
        """End the first process, if it still waits."""
        if self._forked:
            (process, control), self._forked = self._forked, None
            process.kill()
            process.wait()
            control.socket.close()

    def _spawn(self, how: Callable[[str, list[str], list[int]], _Process]) -> _Spawned:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        ours.setblocking(False)  # A stopped child must not stop the supervisor.
        with theirs:
            return how(self._module, [str(theirs.fileno())], [theirs.fileno()]), ControlSocket(ours)

    def start(self, config: Config, locks: Sequence[int]) -> int:
        """Start the process, and return its id. It holds the locks until it ends."""
        self.process, self.control = self._forked or self._spawn(launch)
        self._forked, self._doomed, self.trouble = None, False, ""
        self._detector = HangDetector(self.process.pid, Board(config.board), self.slot)
        self.tell(config, [*config.descriptors().values(), *locks])
        return self.process.pid

    def tell(self, message: Control, descriptors: Sequence[int] = ()) -> None:
        if self.control and self.process:
            try:
                self.control.send(message, descriptors)
            except OSError:  # The child is dead, or has long stopped reading its messages.
                self.process.kill()

    def check(self, elapsed: float, hang_seconds: float) -> None:
        """Make a hung child print its stacks, and kill it at the next check."""
        if not (self.process and self._detector):
            return
        if self._doomed:
            self.process.kill()
            return
        self._detector.check(elapsed, starting=not self.ready)
        if self._detector.silent_seconds >= hang_seconds:
            _log.error("%s has made no progress for %g s; killing it", self.role, hang_seconds)
            self.process.send_signal(SHOW_STACKS)
            self._doomed = True

    def reap(self) -> int:
        """Give the process a second to end, kill it, and return its exit status."""
        assert self.process
        assert self.control
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1.0)
        self.process.kill()
        status = self.process.wait()
        self.control.socket.close()
        self._quick_deaths = 0 if self._steady else self._quick_deaths + 1
        self.process, self.control, self._detector, self._ready_at = None, None, None, math.inf
        pause = min(0.01 * 2 ** min(self._quick_deaths, 10), _LONGEST_PAUSE_SECONDS)
        self.start_at = time.monotonic() + pause
        self.restarts += 1
        self.trouble = ""
        return status
