"""Makes sure that each failed record is reported, both to the log and to a caller.

A receipt raises its own record's error. `flush` raises for the caller's own records, and for any
failure that nobody has been told of. `close` raises only for failures that nobody has been told of.
"""

import functools
import logging
import weakref
from collections.abc import Callable, Collection, Iterable

from tailrace._client.batches import AccumulatedBatch, Sender, gravest
from tailrace._protocol.errors import TailraceError
from tailrace._transport.session import NEVER, Session, copy_of

WhenEnded = Callable[[Sender, Callable[[Iterable[Sender]], None]], None]
"""Once a sender has ended, calls back with the senders on whose behalf it may have sent."""

_LOG_SECONDS = 5.0
_MAX_BATCHES = 1000


class Failures:
    def __init__(self, session: Session, when_ended: WhenEnded | None) -> None:
        self._session = session
        self._when_ended = when_ended
        self._owed = weakref.WeakKeyDictionary[Sender, TailraceError]()
        """Each sender's gravest failure since its last flush."""
        self._batches: dict[AccumulatedBatch, weakref.WeakSet[Sender]] = {}
        """The batches with a failure that no flush has raised, and the senders to raise it for."""
        self._earlier: TailraceError | None = None
        """The gravest unreported failure of the batches that were dropped to bound `_batches`."""
        self._logged_at = -NEVER
        self.unlogged = 0
        self._latest = ""

    def add(self, batch: AccumulatedBatch) -> None:
        """Keep a finished batch that has an error."""
        self._batches[batch] = weakref.WeakSet()
        for rows, error in batch.failures():
            for sender in batch.senders_of(rows):
                is_first = sender not in self._owed
                self._owe(batch, error, [sender])
                if is_first and self._when_ended:
                    self._when_ended(sender, functools.partial(self._pass_on, sender, batch))
        if len(self._batches) > _MAX_BATCHES:
            oldest = next(iter(self._batches))
            self._earlier = gravest([self._earlier, oldest.unreported_error()])
            del self._batches[oldest]

    def _owe(
        self, batch: AccumulatedBatch, error: TailraceError, senders: Iterable[Sender]
    ) -> None:
        for sender in senders:
            self._owed[sender] = gravest([self._owed.get(sender), error]) or error
            if batch in self._batches:
                self._batches[batch].add(sender)

    def _pass_on(self, sender: Sender, batch: AccumulatedBatch, heirs: Iterable[Sender]) -> None:
        if (error := self._owed.pop(sender, None)) and batch.unreported_error():
            self._owe(batch, error, heirs)

    def raise_for(
        self, callers: Collection[Sender], awaited: Iterable[AccumulatedBatch] = ()
    ) -> None:
        """Raise a failure of these callers, or else any failure that is unreported.

        `awaited` batches may be the caller's, so they count even if another flush has raised.
        """
        if own := gravest([self._owed.pop(caller, None) for caller in callers]):
            kept = {b: to for b, to in self._batches.items() if to.isdisjoint(callers)}
            shared = [batch.unreported_error() for batch in self._batches if batch not in kept]
            error = copy_of(gravest([own, self._earlier, *shared]) or own)
            self._batches, self._earlier = kept, None
            raise error
        batches = [*self._batches, *(batch for batch in awaited if batch.error)]
        others = gravest([self._earlier, *map(AccumulatedBatch.unreported_error, batches)])
        self._batches, self._earlier = {}, None
        if others:
            raise copy_of(others)

    def owe_again(self, sender: Sender, error: TailraceError) -> None:
        self._owed[sender] = self._earlier = gravest([copy_of(error), self._earlier]) or error

    def clear(self) -> None:
        self._owed.clear()
        self._batches, self._earlier = {}, None

    def log(self, topic: str, count: int, error: TailraceError) -> None:
        """Log the first failure at once, and sum up the failures that follow soon after."""
        self.unlogged += count
        fate = "may not have been" if error.maybe_written else "was not"
        self._latest = f"the last, for topic {topic!r}, {fate} stored: {error}"
        self.advance(self._session.clock())

    def advance(self, now: float) -> float:
        """Return when the next line is due. With a `now` of NEVER, it is due at once."""
        if self.unlogged and now >= self._logged_at + _LOG_SECONDS:
            message = f"a producer has failed {self.unlogged:,} record(s); {self._latest}"
            self._session.notices.append((logging.ERROR, message))
            self.unlogged, self._logged_at = 0, self._session.clock()
        return self._logged_at + _LOG_SECONDS if self.unlogged else NEVER
