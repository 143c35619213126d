"""Starts a child as a fork of the supervisor, which has already imported half of what it needs."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from tailrace._protocol.launch import environment

_STANDARD_ERROR = 2


class Fork:
    """Runs `main` of the module's `__main__`, as `launch` would. The methods are `Popen`'s.

    The child inherits the caller's memory. So the caller must not yet have started a thread, caught
    a signal or used a data directory.
    """

    def __init__(self, module: str, arguments: Sequence[str], descriptors: Sequence[int]) -> None:
        unwanted = _open_descriptors() - {_STANDARD_ERROR, *descriptors}
        self._process = multiprocessing.get_context("fork").Process(
            target=_run, args=(module, arguments, unwanted), daemon=True
        )
        gc.freeze()  # A collection would copy each page that the two processes share.
        self._process.start()
        assert self._process.pid
        self.pid = self._process.pid

    def send_signal(self, number: int) -> None:
        if self._process.exitcode is None:  # Once it is reaped, its id may be another's.
            os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def wait(self, timeout: float | None = None) -> int:
        self._process.join(timeout)
        if (status := self._process.exitcode) is None:
            raise subprocess.TimeoutExpired(self._process.name, timeout or 0)
        return status


def _open_descriptors() -> set[int]:
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
            os.fstat(int(name))
            found.add(int(name))
    return found


def _run(module: str, arguments: Sequence[str], unwanted: set[int]) -> None:
    # The supervisor's objects still know these numbers, so no file of the child's may get one.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in unwanted - {nothing}:
        os.dup2(nothing, descriptor, inheritable=descriptor < _STANDARD_ERROR)
    os.environ["SPT_NOENV"] = "1"  # The title must not overwrite the environment.
    from setproctitle import setproctitle

    setproctitle(module)
    os.environ.update(environment())  # Only now: setproctitle looks beside the first variable.
    sys.argv = [module, *arguments]
    try:
        importlib.import_module(f"{module}.__main__").main()
    except Exception:  # noqa: BLE001  The hook logs it. `multiprocessing` would only print it.
        sys.excepthook(*sys.exc_info())
        raise SystemExit(1) from None
