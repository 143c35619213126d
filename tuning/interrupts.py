"""Lets a signal end the trials, but not the cleaning up after them. For the main thread only."""

import contextlib
import signal
import sys
from collections.abc import Callable, Iterator

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def _handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    """A signal exits through every `finally`, with the status that a shell would give."""

    def leave(number: int, _: object) -> None:
        # Not a flag: Python drops an exception raised in a finalizer, and the next must then work.
        if not isinstance(sys.exception(), SystemExit):
            raise SystemExit(128 + number)

    with _handled_by(leave):
        yield


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """A signal takes effect at the end of the block."""
    arrived: list[int] = []
    try:
        with _handled_by(lambda number, _: arrived.append(number)):
            yield
    finally:
        if arrived:
            signal.raise_signal(arrived[0])
