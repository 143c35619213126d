"""A producer: it buffers records, has them delivered, and reports their outcomes.

`send` only appends a row to its topic's open batch. All else, from packing to choosing partitions,
is done for a whole batch at once, when the batch is full, has lingered, or is waited for.

A caller that waits for each record gains nothing from a batch. So after such a wait, a record that
finds no batch on its way is sent as it comes.
"""

import logging
from collections.abc import Callable, Collection, Iterator
from time import time
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from tailrace._client.accumulator import Accumulator, Columns, SendMany, SendOne, SendProgress
from tailrace._client.batches import AccumulatedBatch, Sender, index_of
from tailrace._client.callbacks import CallbackQueue
from tailrace._client.delivery import Delivery
from tailrace._client.failures import Failures, WhenEnded
from tailrace._client.identity import ProducerIdentity
from tailrace._client.kernels import SMALL_BYTES, kernels
from tailrace._client.receipt import BaseReceipt
from tailrace._client.transaction import ProducerTransaction
from tailrace._protocol import arguments, wire
from tailrace._protocol.errors import TailraceError, WaitTimeoutError
from tailrace._protocol.limits import MIB
from tailrace._protocol.records import rows
from tailrace._protocol.records.layout import NULL
from tailrace._protocol.records.rows import ROW_OVERHEAD_BYTES
from tailrace._protocol.retries import random_id
from tailrace._transport.core import BRIEF_CLOSE_SECONDS, Core
from tailrace._transport.session import NEVER, ClientState, Script, Session, copy_of

DEFAULT_LINGER = 0.005
DEFAULT_BUFFER_BYTES = 32 * MIB
DEFAULT_DELIVERY_TIMEOUT = 120.0
DEFAULT_TRANSACTION_TIMEOUT = 60.0
_CLOSING_SECONDS = 1.0
_MAX_CALLBACK_SECONDS = 3600.0
_encode = msgspec.msgpack.Encoder().encode

ReceiptType = TypeVar("ReceiptType", bound=BaseReceipt)


class ProducerOptions(NamedTuple):
    linger: float
    buffer_bytes: int
    delivery_timeout: float
    compression: str
    partitioner: str
    idempotent: bool
    transactional_id: str | None
    transaction_timeout_ms: int
    on_error: Callable[[TailraceError], object] | None = None


class ProducerCore(Core, Generic[ReceiptType]):
    noun = "producer"
    gathers = True

    def __init__(
        self,
        session: Session,
        options: ProducerOptions,
        receipt: type[ReceiptType],
        when_ended: WhenEnded | None = None,
    ) -> None:
        super().__init__(session)
        self.driver: Any = None
        """The driver through which receipts wait."""
        self.nudge: Callable[[], None] = lambda: None
        """Tells the driver that `advance` has a new deadline."""
        self._options = options
        self._receipt = receipt
        self._failures = Failures(session, when_ended)
        self.callbacks = CallbackQueue(on_loop=when_ended is not None)
        self._identity = ProducerIdentity(random_id() if options.idempotent else NULL)
        self._delivery = self._new_delivery(self._identity)
        self._buffer = Accumulator(
            session,
            options.buffer_bytes,
            options.linger,
            options.delivery_timeout / 2,
            self._new_batch,
            lambda batch: self._delivery.add(batch),  # A recovery replaces the delivery.
        )
        self.appendable = self._buffer.appendable
        self.transaction: ProducerTransaction | None = None
        self.was_awaited = False
        """A receipt has been waited for since the last batch was begun."""
        self._may_send_alone = options.linger <= DEFAULT_LINGER and options.compression == "none"
        self._may_send_alone &= options.transactional_id is None
        self._settled_at = -NEVER
        session.after_fork.append(self.appendable.clear)

    def _new_delivery(self, identity: ProducerIdentity) -> Delivery:
        codec, partitioner = self._options.compression, self._options.partitioner
        return Delivery(self.session, codec, partitioner, identity, self._on_failure, self._on_done)

    def open(self) -> Script[None]:
        if self._options.compression != "none":
            yield from kernels.wait(self.session)

    # Sending

    def try_send(
        self,
        sender: Sender,
        topic: str,
        value: bytes | None,
        key: bytes | None,
        headers: Any,
        timestamp_ms: Any,
        partition: Any,
    ) -> ReceiptType | None:
        """Add a record to an open batch. Return None if the caller has to run `send` instead.

        This is the hot path, and needs no lock: see `AccumulatedBatch.pack`.
        """
        row: object
        if headers is timestamp_ms is partition is None:
            row, size = (value, key, time() * 1000.0), len(value or b"") + len(key or b"")
        else:
            row, size = rows.make_row(value, key, timestamp_ms, headers, partition)
        try:
            batch = self.appendable[topic]
        except (KeyError, TypeError):
            return None
        room = batch.room - size - ROW_OVERHEAD_BYTES
        if room < 0:
            return None
        batch.room = room  # Threads may overwrite each other here, which only blurs the size.
        if sender is not batch.sender:
            batch.other_senders[id(row)] = sender
        gathered, receipt = batch.rows, self._receipt
        index = len(gathered)
        gathered.append(row)
        if batch.open and gathered[index] is row:
            return receipt(batch, index)
        index = index_of(row, gathered)
        return None if index < 0 else receipt(batch, index)

    def send_alone(
        self, sender: Sender, topic: str, row: rows.Row, size: int
    ) -> ReceiptType | None:
        """Send a small record at once. Return None if the caller has to run `send` instead."""
        session = self.session
        if not (self._may_send_alone and size <= SMALL_BYTES and self._buffer.takes_alone()):
            return None
        if session.state is not ClientState.OPEN or type(topic) is not str:
            return None
        fields = list(row)
        if (lane := self._delivery.find_lane(topic, fields)) is None:
            return None
        now, packed = session.clock(), _encode((fields,))
        batch = AccumulatedBatch(
            self, sender, topic, size, 0, now, now + self._options.delivery_timeout
        )
        batch.packed, batch.count, batch.open, batch.is_alone = packed, 1, False, True
        self.was_awaited = False
        self._delivery.send_alone(batch, *lane)
        # Any sooner, and a recovery could route the row again, without the partition that it named.
        self._buffer.add_alone(batch)
        return self._receipt(batch, 0)

    def send(self, sender: Sender, topic: str, row: rows.Row, size: int) -> Script[ReceiptType]:
        send = SendOne(arguments.topic_name(topic), sender, row, size)
        yield from self._buffer.admit(send)
        return self._receipt(send.batches[0], send.index)

    def send_many(self, sender: Sender, topic: str, columns: Columns) -> Script[ReceiptType]:
        """The caller has checked the topic and the records, outside the driver's lock."""
        send = SendMany(topic, sender, columns)
        yield from self._buffer.admit(send)
        if not send.batches:
            return self.join([], send.topic)
        if not self.session.closed:
            yield 0.0  # Send them. On an event loop, let the other tasks run too.
        return self._receipt(send.batches[0], 0, send.batches)

    def _new_batch(self, sender: Sender, topic: str, size: int) -> AccumulatedBatch:
        self.session.check_open()
        self.nudge()
        self.was_awaited = False
        now, timeout = self.session.clock(), self._options.delivery_timeout
        return AccumulatedBatch(self, sender, topic, size, size, now, now + timeout)

    # Outcomes

    def _on_failure(self, topic: str, count: int, error: TailraceError) -> None:
        if self.transaction:  # The transaction's `with` block raises the error.
            self.transaction.failure = self.transaction.failure or error
        else:
            self._failures.log(topic, count, error)
            if on_error := self._options.on_error:
                told = copy_of(error)
                told.topic, told.count = topic, count
                self._call_soon(on_error, told)

    def _on_done(self, batch: AccumulatedBatch) -> None:
        if batch.error:
            self._failures.add(batch)
        if self.transaction:
            self.transaction.failure = self.transaction.failure or batch.error
        self._buffer.release(batch)
        batch.sender, batch.senders = None, ()
        self._settled_at = self.session.clock()
        self.session.notify()
        if watchers := batch.watchers:
            batch.watchers = None
            for function, receipt in watchers:
                self.watch(function, receipt)

    def watch(self, function: Callable[[Any], object], receipt: BaseReceipt) -> None:
        """Have `function` called with the receipt once all of its batches are done."""
        for batch in reversed(receipt._all or (receipt._batch,)):
            if not batch.done:
                if batch.watchers is None:
                    batch.watchers = []
                    self.nudge()
                batch.watchers.append((function, receipt))
                return
        self._call_soon(function, receipt)

    def _call_soon(self, function: Callable[[Any], object], argument: object) -> None:
        self.callbacks.due.append((function, argument))
        self.nudge()

    def run_callbacks(self, *, is_last: bool = False) -> None:
        if self.callbacks.due or is_last:
            wait_seconds = BRIEF_CLOSE_SECONDS if is_last else 0.0
            self.callbacks.run(wait_seconds, is_last=is_last)

    def callback_seconds(self, timeout: float | None) -> float:
        """Return how long a flush or a close with that time-out waits for callbacks."""
        if not (isinstance(timeout, int | float) and timeout >= 0):
            timeout = self._options.delivery_timeout
        return min(timeout, _MAX_CALLBACK_SECONDS)

    def join(self, receipts: list[ReceiptType], topic: str) -> ReceiptType:
        """Return one receipt for the records of several calls of `send_many`."""
        batches = [batch for receipt in receipts for batch in receipt._all or ()]
        first = batches[0] if batches else AccumulatedBatch(self, None, topic, done=True)
        return self._receipt(first, 0, batches)

    def _fail_all(self, reason: str | TailraceError) -> None:
        self._buffer.seal_all()
        self._delivery.abandon(list(self._buffer.unsettled), reason)

    # In the background

    def is_busy(self) -> bool:
        return any(batch.watchers or not batch.is_alone for batch in self._buffer.unsettled)

    def advance(self) -> float:
        """Seal, send and give up on what is due. Return when to be called again."""
        unsettled = self._buffer.unsettled
        if not (unsettled or self.transaction or self._failures.unlogged):
            return self.session.advance()
        now = self.session.clock()
        wake_at = self._buffer.seal_due(now)
        if unsettled:
            deadline = next(iter(unsettled)).deadline
            if now >= deadline:
                late = [batch for batch in unsettled if now >= batch.deadline]
                self._delivery.abandon(late, f"in {self._options.delivery_timeout:g} s")
            wake_at = min(wake_at, deadline)
        if unsettled and self.transaction and self.transaction.failure:
            self._fail_all(self.transaction.failure)
        seen = self.session.notifications
        wake_at = min(
            wake_at,
            self._delivery.advance(now),
            self.transaction.advance(now) if self.transaction else NEVER,
            self._failures.advance(now),
            self.session.advance(),
        )
        return wake_at if self.session.notifications == seen else now  # A reset leaves work to do.

    def recover(self) -> None:
        self._delivery = self._new_delivery(self.transaction or self._identity)
        self._buffer.recover()
        if self.transaction:
            self.transaction.recover()

    # Waiting

    def _deadline(self, timeout: float | None) -> float:
        if timeout is None:
            return NEVER  # Each batch has a deadline of its own.
        return self.session.clock() + arguments.seconds("timeout", timeout, allow_zero=True)

    def wait(self, receipt: BaseReceipt, timeout: float | None) -> Script[None]:
        deadline = self._deadline(timeout)
        self._buffer.seal_soon(batch := receipt._batch)
        while not (batch.done if batch.is_alone else receipt._outcome()):
            yield deadline
            if timeout is not None and self.session.clock() >= deadline and not receipt._outcome():
                raise WaitTimeoutError(f"no acknowledgement in {timeout:g} s; it may yet come")

    def flush(self, timeout: float | None, callers: Collection[Sender] = ()) -> Script[None]:
        deadline = self._deadline(timeout)
        self._failures.raise_for(callers, (yield from self._settle(timeout, lambda: deadline)))

    def owe_again(self, sender: Sender, error: TailraceError) -> None:
        """Undo a flush that was interrupted or cancelled before it could raise that failure."""
        if not isinstance(error, WaitTimeoutError):
            self._failures.owe_again(sender, error)

    def _settle(
        self, timeout: float | None, deadline: Callable[[], float]
    ) -> Script[list[AccumulatedBatch]]:
        """Wait for the outcome of every send that has begun. Return the awaited batches."""

        def wait_until(condition: Callable[[], bool]) -> Script[None]:
            while not condition():
                yield deadline()
                if self.session.clock() >= deadline() and not condition():
                    raise WaitTimeoutError(f"records are still unacknowledged after {timeout:g} s")

        def are_taken() -> bool:
            self._buffer.serve_all()
            while sends and sends[-1].progress is SendProgress.FINISHED:
                sends.pop()
            return not sends

        if sends := self._buffer.waiting():
            yield from wait_until(are_taken)
        self._buffer.seal_all()
        batches = list(self._buffer.unsettled)
        for batch in batches:
            yield from wait_until(lambda batch=batch: batch.done)  # type: ignore[misc]
        return batches

    # Ending

    def close(self, timeout: float | None = None, *, briefly: bool = False) -> Script[None]:
        began_at, deadline = self.session.clock(), self._deadline(timeout)
        yield from self._begin_close()

        def brief_deadline() -> float:
            return max(began_at, self._settled_at) + BRIEF_CLOSE_SECONDS

        if briefly:
            yield from self._settle(BRIEF_CLOSE_SECONDS, brief_deadline)
        else:
            yield from self._settle(timeout, lambda: deadline)
        if not (self.transaction or self.session.closed):
            deadline = min(deadline, self.session.clock() + _CLOSING_SECONDS)
            yield from self.session.tell(self._closing_requests(), deadline)
        self.raise_unreported()

    def _begin_close(self) -> Script[None]:
        yield from super().close()
        self.appendable.clear()

    def _closing_requests(self) -> Iterator[tuple[str, wire.Body]]:
        return self._delivery.closing_requests()

    def raise_unreported(self) -> None:
        self._failures.raise_for(())

    def abandon(self) -> None:
        self._buffer.refuse_waiting(self.session.closed_error())
        self._fail_all("before the producer was closed")
        self._failures.advance(NEVER)

    def warn_of_unfinished(self) -> None:
        batches = list(self._buffer.unsettled)
        if count := sum(batch.count or len(batch.rows) for batch in batches):
            message = (
                f"an asyncio producer was left unclosed with {count:,} record(s) that are not "
                "acknowledged, and are lost if its event loop ends first; await its close()"
            )
            self.session.notices.append((logging.ERROR, message))
