"""A transactional producer's side of the two-phase commit.

A partition is enlisted before its first batch goes out. To commit, every batch is flushed, the
consumer's offsets are added, and the coordinator is asked to end it. One failure dooms the whole.
"""

import functools
import logging
from typing import TYPE_CHECKING, Any

from tailrace import _wire as wire
from tailrace._client.identity import Identity, random_id
from tailrace._client.session import NEVER, Script, Session, as_error, backoff_seconds
from tailrace._errors import (
    FencedError,
    InvalidArgumentError,
    NotEnlistedError,
    TailraceError,
    TransactionAbortedError,
    UnknownTransactionError,
)
from tailrace._records.layout import TRANSACTIONAL

if TYPE_CHECKING:
    from tailrace._client.producer import ProducerCore, ProducerOptions

_ABORT_SECONDS = 3.0
"""An abort that takes longer is left to the next transaction, or to the time-out."""
_log = logging.getLogger("tailrace")


class Transaction(Identity):
    attributes = TRANSACTIONAL

    def __init__(self, session: Session, name: str, producer: wire.ProducerId) -> None:
        super().__init__(producer.id, producer.epoch)
        self.producer = producer
        self.takes_records = True
        self.failure: TailraceError | None = None
        self.touched = False
        """The coordinator may have heard of it."""
        self._session = session
        self._name = name
        self._enlisted: set[wire.Slot] = set()
        self._wanted: set[wire.Slot] = set()
        self._asking = False
        self._retry_at = 0.0
        self._failures = 0

    def admits(self, slot: wire.Slot) -> bool:
        if slot not in self._enlisted:
            self._wanted.add(slot)
        return slot in self._enlisted

    def refused(self, slot: wire.Slot) -> None:
        self._enlisted.discard(slot)

    def advance(self, now: float) -> float:
        """Enlist the partitions that batches wait for. Return when a retry is due."""
        if not self._wanted or self._asking or self.failure:
            return NEVER
        if now < self._retry_at:
            return self._retry_at
        if self._session.reach(url := self._session.url):
            slots = sorted(self._wanted)
            request = wire.Enlist(self._name, self.producer, [wire.Part(*slot) for slot in slots])
            self.touched = True
            self._session.send(url, request, (), functools.partial(self._on_reply, slots))
            self._asking = True
        return NEVER

    def _on_reply(
        self, slots: list[wire.Slot], reply: wire.Reply | TailraceError, _: object
    ) -> None:
        self._asking = False
        self._wanted.clear()
        if isinstance(reply, wire.Done):
            self._enlisted.update(slots)
        elif (error := as_error(reply)).retriable:
            self._failures += 1
            self._retry_at = self._session.clock() + backoff_seconds(self._failures)
        else:
            self.failure = self.failure or error


class Transactor:
    """The scripts of a producer with a `transactional_id`."""

    def __init__(
        self, session: Session, core: "ProducerCore[Any]", options: "ProducerOptions"
    ) -> None:
        assert options.transactional_id is not None
        self._session = session
        self._core = core
        self._name = options.transactional_id
        self._timeout = options.delivery_timeout
        self._init = wire.InitProducer(self._name, random_id(), options.transaction_timeout_ms)
        self._next: wire.ProducerId | None = None
        self._ending: wire.EndTransaction | None = None
        """Until it is answered. It is sent again before the next transaction begins."""

    def open(self) -> Script[None]:
        """Take the id over, which fences its last holder and ends what that left open."""
        self._next = yield from self._session.ask(self._init, wire.ProducerId, self._timeout)

    def begin(self) -> Script[None]:
        self._check_none_open()
        try:
            yield from self._end(self._timeout)
        except TransactionAbortedError:  # A commit in doubt, which its caller was told of.
            yield from self._end(self._timeout)
        if self._next is None:
            yield from self.open()
        self._check_none_open()
        assert self._next
        self._core.enter(Transaction(self._session, self._name, self._next))

    def _check_none_open(self) -> None:
        if self._core.transaction:
            raise InvalidArgumentError("the producer is in a transaction already; they do not nest")

    def commit(self, offsets: wire.Commit | None) -> Script[None]:
        """If this raises, `abort` is to follow."""
        transaction = self._core.transaction
        assert transaction
        transaction.takes_records = False
        yield from self._core.flush(None)
        if transaction.failure:
            raise transaction.failure
        if offsets:
            transaction.touched, offsets.producer = True, transaction.producer
            yield from self._add_offsets(transaction.producer, offsets)
        if transaction.touched:
            self._ending = wire.EndTransaction(self._name, transaction.producer, commit=True)
            yield from self._end(self._timeout)
        else:  # There is nothing to end, but a zombie should learn that it is one.
            check = wire.Enlist(self._name, transaction.producer)
            yield from self._session.ask(check, wire.Done, self._timeout)
        self._core.leave()

    def _add_offsets(self, producer: wire.ProducerId, offsets: wire.Commit) -> Script[None]:
        enlist = wire.Enlist(self._name, producer, group=offsets.group)
        deadline, failures = self._session.clock() + self._timeout, 0
        while True:
            yield from self._session.ask(enlist, wire.Done, self._timeout)
            try:
                yield from self._session.ask(offsets, wire.Done, self._timeout)
            except NotEnlistedError as error:  # Its worker has restarted in between.
                failures += 1
                yield from self._session.back_off(error, failures, deadline)
            else:
                return

    def abort(self, cause: BaseException) -> Script[None]:
        """Raises only to say better than `cause` what has happened."""
        transaction = self._core.transaction
        if transaction is None:
            return
        self._core.leave()
        if isinstance(cause, UnknownTransactionError):
            self._next = None
        elif self._ending and self._ending.commit:
            return
        elif transaction.touched or isinstance(cause, TransactionAbortedError):
            self._ending = wire.EndTransaction(self._name, transaction.producer, commit=False)
        if isinstance(cause, TailraceError):
            cause.maybe_written = False
        if not self._ending:
            return
        try:
            yield from self._end(min(self._timeout, _ABORT_SECONDS))
        except TailraceError as error:
            if not isinstance(error, FencedError):
                _log.warning("the transaction of %r has yet to be aborted: %s", self._name, error)
            return
        if type(cause) is FencedError:  # A partition cannot tell a time-out from a takeover.
            raise TransactionAbortedError(
                f"the transaction of {self._name!r} was aborted: it took longer than its "
                "transaction_timeout, or an operator ended it"
            ) from None

    def _end(self, timeout: float) -> Script[None]:
        if not (ending := self._ending):
            return
        try:
            self._next = yield from self._session.ask(ending, wire.ProducerId, timeout)
        except TransactionAbortedError:
            self._ending = wire.EndTransaction(self._name, ending.producer, commit=False)
            raise
        except UnknownTransactionError:
            self._next = self._ending = None
            raise
        self._ending = None
