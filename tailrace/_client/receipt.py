"""What a send returns, for both kinds of producer."""

from collections.abc import Callable
from typing import Self

import msgspec
from msgspec import Struct

from tailrace._client.batches import AccumulatedBatch, gravest
from tailrace._protocol import arguments
from tailrace._protocol.errors import ClosedError, TailraceError
from tailrace._protocol.values import Ack
from tailrace._transport.session import copy_of


class BaseReceipt(Struct, gc=False, eq=False):
    _batch: AccumulatedBatch
    _row: int
    _all: list[AccumulatedBatch] | None = None
    """For `send_many`: every batch that it filled."""

    def _outcome(self) -> Ack | TailraceError | None:
        if self._all is None:
            return self._batch.outcome(self._row)
        if not all(accumulated.done for accumulated in reversed(self._all)):
            return None
        if error := gravest([accumulated.error for accumulated in self._all]):
            return error
        first = self._batch.outcome(0) or Ack(self._batch.topic, -1, -1)
        assert isinstance(first, Ack)
        return msgspec.structs.replace(first, count=sum(each.count for each in self._all))

    def _result(self, closed: ClosedError | None = None) -> Ack:
        """Return or raise the outcome. Raise `closed` only if closing has left no outcome."""
        outcome = self._outcome() or closed
        if isinstance(outcome, Ack):
            return outcome
        assert outcome is not None
        error = copy_of(outcome)
        for accumulated in self._all or ():
            accumulated.reported = range(accumulated.count)
        if self._all:  # Unless none of the records is in the log, sending all again repeats some.
            outcomes = (batch.error for accumulated in self._all for batch in accumulated.batches)
            error.maybe_written |= any(not each or each.maybe_written for each in outcomes)
        elif isinstance(self._batch.reported, set):
            self._batch.reported.add(self._row)
        raise error

    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        if self._outcome() is None:
            self._batch.producer.nudge()  # The caller may ask again and again, and never wait.
            return False
        return True

    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Have `callback` called with this receipt once it is done, whether stored or failed."""
        core = self._batch.producer
        arguments.function("callback", callback)
        if not core.session.closed:
            core.driver.call(core.watch, callback, self)
        elif self._outcome() is None:
            raise core.session.closed_error()
        else:
            core.callbacks.call(callback, self)

    def __repr__(self) -> str:
        return f"<Receipt: {self._outcome() or 'pending'}>"
