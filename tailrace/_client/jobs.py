"""A job as an application holds it, and the options of a queue's client."""

import math
import random
import time
from collections.abc import Callable
from datetime import datetime
from enum import Enum, auto
from typing import Any, NamedTuple

from tailrace._protocol import arguments, wire
from tailrace._protocol.errors import InvalidArgumentError, TailraceError
from tailrace._protocol.limits import MAX_DELAY_MS, MAX_ERROR_LENGTH
from tailrace._protocol.records import rows
from tailrace._protocol.values import Header, K, Record, Start, V
from tailrace._transport.session import copy_of

Backoff = float | Callable[[int], float] | None

DEFAULT_LEASE = 30.0
DEFAULT_MAX_ATTEMPTS = 5
_HEADERS = 3
"""The place of the headers in a row."""
_MAX_BACKOFF_SECONDS, _JITTER = 600.0, 1.25


class QueueOptions(NamedTuple):
    topic: str
    group: str
    lease_ms: int
    max_attempts: int
    backoff: Callable[[int], float]
    dead_letter: str | None
    order_by_key: bool
    job_timeout: float | None
    start: Start
    timeout: float
    is_patient: bool
    """Whether a loop without an end outlasts the broker's absence."""


def _doubling(attempt: int) -> float:
    seconds = min(2.0 ** min(attempt - 1, 16), _MAX_BACKOFF_SECONDS / _JITTER)
    return seconds * random.uniform(1, _JITTER)


def backoff_of(backoff: Backoff) -> Callable[[int], float]:
    if backoff is None or callable(backoff):
        return backoff or _doubling
    arguments.delay_ms("backoff", backoff)
    return lambda _: backoff


def with_delay(headers: object, delay: float | None, deliver_at: datetime | None) -> list[Header]:
    """Return the headers of a record that queues are to hold back."""
    if deliver_at is None:
        assert delay is not None
        if isinstance(delay, datetime):
            raise InvalidArgumentError("delay is a number of seconds; a datetime is for deliver_at")
        due_ms = math.ceil(time.time() * 1000) + arguments.delay_ms("delay", delay)
    elif delay is not None:
        raise InvalidArgumentError("give delay or deliver_at, and not both")
    elif not isinstance(deliver_at, datetime) or deliver_at.utcoffset() is None:
        raise InvalidArgumentError(
            f"deliver_at must be a datetime with a time zone, such as UTC; not {deliver_at!r}"
        )
    elif (due_ms := math.ceil(deliver_at.timestamp() * 1000)) > time.time() * 1000 + MAX_DELAY_MS:
        raise InvalidArgumentError(f"deliver_at must be within 50 years, not {deliver_at}")
    others = [pair for pair in rows.header_pairs(headers) or () if pair[0] != wire.DELIVER_AT]
    return [*others, (wire.DELIVER_AT, b"%d" % max(0, due_ms))]


def all_with_delay(
    columns: list[list[Any]], delay: float | None, deliver_at: datetime | None
) -> list[list[Any]]:
    """Like `with_delay`, for the columns of `send_many`."""
    added, count = with_delay(None, delay, deliver_at), len(columns[0])
    columns = columns + [[None] * count] * (_HEADERS + 1 - len(columns))
    own = columns[_HEADERS]  # The last such header counts.
    columns[_HEADERS] = (
        [[*each, *added] if each else added for each in own] if any(own) else [added] * count
    )
    return columns


class Verdict(Enum):
    """What the application has decided for a job. A `wire.Failure` is a verdict too."""

    ACK = auto()
    RELEASE = auto()
    IN_TRANSACTION = auto()


class BaseJob(Record[V, K], gc=True, eq=False):
    """A record that a queue has leased to this process."""

    attempt: int = 1
    """Counts from 1."""
    _core: Any = None
    _taken_at: float = 0.0
    _epoch: int = 0
    _verdict: Any = None
    _outcome: Any = None
    """True once the verdict is durable, or else the error that says why it never will be."""

    def _decide(self, verdict: Verdict | wire.Failure, is_awaited: bool = False) -> None:
        """Note the verdict for the next request. This needs no lock. A second ack does nothing.

        A caller that waits sends that request itself, so the background is not woken for it.
        """
        core = self._core
        if self._verdict is None and self._outcome is None and not core.session.closed:
            core.decided.append((self, verdict))
            self._verdict = verdict
            if not is_awaited:
                core.nudge()
        elif isinstance(self._outcome, TailraceError):
            raise copy_of(self._outcome)
        elif self._verdict is None:
            raise core.session.closed_error()
        elif self._verdict is Verdict.IN_TRANSACTION:
            if verdict is not Verdict.ACK:
                raise InvalidArgumentError("the job's transaction acks it; raise to abort that")
        elif self._verdict is not verdict:
            raise InvalidArgumentError(f"the job at offset {self.offset} is settled already")

    def _failure(self, delay: float | None, error: object, *, rejects: bool) -> wire.Failure:
        delay_ms = None
        if not rejects:
            seconds = self._core.options.backoff(self.attempt) if delay is None else delay
            delay_ms = arguments.delay_ms("backoff's result" if delay is None else "delay", seconds)
        if isinstance(error, BaseException):
            error = f"{type(error).__name__}: {error}"
        text = str(error).encode(errors="backslashreplace").decode()
        return wire.Failure(self.offset, self.attempt, delay_ms, text[:MAX_ERROR_LENGTH])

    @property
    def is_settled(self) -> bool:
        """Whether the job has been acked, retried, rejected or released, or its lease is lost."""
        return self._verdict is not None or self._outcome is not None

    def __repr__(self) -> str:
        names = (*Record.__struct_fields__[:-1], "headers", "attempt")
        return f"Job({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def __reduce__(self) -> Any:
        raise TypeError("a job cannot be pickled; pass its value, and settle it in this process")
