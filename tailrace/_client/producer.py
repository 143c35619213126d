"""A producer's buffer: it gathers records into stages, within a bound, and answers receipts.

`send` only appends a row to its topic's open stage. All else, from packing to choosing partitions,
is done for a stage at once, when it is full, has lingered, or is waited for.
"""

from collections.abc import Callable, Iterable
from time import time
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from tailrace._client import arguments
from tailrace._client.delivery import Delivery
from tailrace._client.identity import Identity, random_id
from tailrace._client.session import NEVER, Script, Session
from tailrace._client.stage import Stage, place_of
from tailrace._client.transactions import Transaction, Transactor
from tailrace._errors import (
    BufferFullError,
    ClosedError,
    InvalidArgumentError,
    TailraceError,
    TransactionAbortedError,
    WaitTimeoutError,
)
from tailrace._limits import KIB, MAX_TRANSACTION_TIMEOUT_MS, MIB, format_bytes
from tailrace._records import rows
from tailrace._records.layout import CODECS, NULL
from tailrace._records.rows import ROW_OVERHEAD_BYTES
from tailrace._values import Ack

DEFAULT_LINGER = 0.005
DEFAULT_BUFFER_BYTES = 32 * MIB
DEFAULT_DELIVERY_TIMEOUT = 120.0
DEFAULT_TRANSACTION_TIMEOUT = 60.0
INTERRUPTED_FLUSH_SECONDS = 3.0
"""How long a producer that is closed by Ctrl-C or a cancellation waits for its records."""
ENDED_EARLY = "a producer ended before all of its records were stored: %s"
_STAGE_BYTES = 256 * KIB
_BULK_STAGE_BYTES, _BULK_STAGES_PER_REQUEST = 512 * KIB, 2
"""For `send_many`, to spread the cost of a batch and a request. `send` gains nothing by it."""
_SAMPLES = 16


class BaseReceipt(Struct, gc=False, eq=False):
    _stage: Stage
    _row: int
    _all: list[Stage] | None = None
    """For `send_many`: every stage that it filled."""

    def _outcome(self) -> Ack | TailraceError | None:
        if self._all is None:
            return self._stage.outcome(self._row)
        if not all(stage.done for stage in reversed(self._all)):
            return None
        for stage in self._all:
            if stage.error:
                return stage.error
        first = self._stage.outcome(0) or Ack(self._stage.topic, -1, -1)
        assert isinstance(first, Ack)
        return msgspec.structs.replace(first, count=sum(stage.count for stage in self._all))

    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        return self._outcome() is not None

    def __repr__(self) -> str:
        return f"<Receipt: {self._outcome() or 'pending'}>"


ReceiptType = TypeVar("ReceiptType", bound=BaseReceipt)


class ProducerOptions:
    def __init__(
        self,
        linger: float,
        buffer_bytes: int,
        delivery_timeout: float,
        compression: str | None,
        partitioner: str,
        idempotent: bool = True,
        transactional_id: str | None = None,
        transaction_timeout: float = DEFAULT_TRANSACTION_TIMEOUT,
    ) -> None:
        self.linger = arguments.seconds("linger", linger, allow_zero=True)
        self.buffer_bytes = arguments.whole_number("buffer_bytes", buffer_bytes, 1)
        self.delivery_timeout = arguments.seconds("delivery_timeout", delivery_timeout)
        self.compression = arguments.choice("compression", compression or "none", CODECS)
        self.partitioner = arguments.choice("partitioner", partitioner, rows.PARTITIONERS)
        self.idempotent = idempotent
        self.transactional_id = transactional_id
        self.transaction_timeout_ms = arguments.timeout_ms(
            "transaction_timeout", transaction_timeout, MAX_TRANSACTION_TIMEOUT_MS
        )
        if transactional_id is not None:
            arguments.label("transactional_id", transactional_id)
            if not idempotent:
                raise InvalidArgumentError("a producer with a transactional_id is idempotent")
        if linger >= delivery_timeout:
            raise InvalidArgumentError("linger must be shorter than delivery_timeout")


class ProducerCore(Generic[ReceiptType]):
    """`nudge` tells the driver that `advance` has a new time to keep. Making one loads numba."""

    def __init__(
        self,
        session: Session,
        options: ProducerOptions,
        producer: object,
        receipt: type[ReceiptType],
        nudge: Callable[[], None],
    ) -> None:
        from tailrace._records.builder import BatchBuilder

        self._session = session
        self._options = options
        self._producer = producer
        self._receipt = receipt
        self._nudge = nudge
        builder = BatchBuilder(options.compression, options.partitioner)
        identity = Identity(random_id() if options.idempotent else NULL)
        self._delivery = Delivery(session, builder, identity, self._on_done)
        self._transactor = Transactor(session, self, options) if options.transactional_id else None
        self.transaction: Transaction | None = None
        self._stage_bytes = min(_STAGE_BYTES, options.buffer_bytes // 4)
        self._open: dict[str, Stage] = {}
        self._hurried: set[str] = set()
        """The topics whose open stage someone waits for."""
        self._unsettled: dict[Stage, None] = {}
        """Open and sealed stages alike, oldest first."""
        self._used_bytes = 0
        self._failure: TailraceError | None = None
        """The first since the last flush."""
        self._interrupted = False
        session.after_fork.append(self._open.clear)

    def open(self) -> Script[None]:
        if self._transactor:
            yield from self._transactor.open()

    @property
    def transactor(self) -> Transactor:
        if self._transactor is None:
            raise InvalidArgumentError("a transaction needs a producer with a transactional_id")
        return self._transactor

    def enter(self, transaction: Transaction) -> None:
        self.transaction = self._delivery.identity = transaction

    def leave(self) -> None:
        """Drop what the transaction has not stored. The caller reports its failure, if any."""
        self.abandon(TransactionAbortedError("the record's transaction was aborted"))
        self.transaction = self._failure = None

    def try_send(
        self, topic: str, value: Any, key: Any, headers: Any, timestamp_ms: Any, partition: Any
    ) -> ReceiptType | None:
        """Add a record to an open stage, or return None if it takes the `send` script.

        This is the hot path, and needs no lock: see `Stage.pack`.
        """
        row: object
        if headers is timestamp_ms is partition is None and type(value) is bytes:
            if key is None:
                row, size = (value, None, time() * 1000.0), len(value)
            elif type(key) is bytes:
                row, size = (value, key, time() * 1000.0), len(value) + len(key)
            else:
                row, size = rows.make_row(value, key, None, None, None)
        else:
            row, size = rows.make_row(value, key, timestamp_ms, headers, partition)
        try:
            stage = self._open[topic]
        except (KeyError, TypeError):
            return None
        room = stage.room - size - ROW_OVERHEAD_BYTES
        if room < 0:
            return None
        stage.room = room  # Threads may overwrite each other here, which only blurs the size.
        gathered, receipt = stage.rows, self._receipt
        index = len(gathered)
        gathered.append(row)
        if stage.open and gathered[index] is row:
            return receipt(stage, index)
        index = place_of(row, gathered)
        return None if index < 0 else receipt(stage, index)

    def send(
        self, topic: str, value: Any, key: Any, headers: Any, timestamp_ms: Any, partition: Any
    ) -> Script[ReceiptType]:
        row, size = rows.make_row(value, key, timestamp_ms, headers, partition)
        size += ROW_OVERHEAD_BYTES
        reserved = max(size, self._stage_bytes)
        if arguments.topic_name(topic) in self._open:
            if receipt := self.try_send(topic, value, key, headers, timestamp_ms, partition):
                return receipt  # Another thread has just opened a stage.
            self._seal(topic)
            yield 0.0  # Send it. On an event loop, let the other tasks run too.
        yield from self._make_room(topic, reserved)
        stage = self._new_stage(topic, reserved)
        stage.room -= size
        stage.rows.append(row)
        self._open[topic] = stage
        if not self._options.linger:
            self._seal(topic)
            self._session.news += 1  # So that the driver sends it now.
        return self._receipt(stage, 0)

    def send_many(
        self,
        topic: str,
        values: Iterable[object],
        keys: Iterable[object] | None,
        headers: Iterable[object] | None,
        timestamps_ms: Iterable[object] | None,
        partition: object,
    ) -> Script[ReceiptType]:
        """Check all the records now, outside the driver's lock, and return the script."""
        arguments.topic_name(topic)
        columns = rows.make_columns(values, keys, timestamps_ms, headers, partition)
        return self._send_columns(topic, columns)

    def _send_columns(self, topic: str, columns: list[list[Any]]) -> Script[ReceiptType]:
        stages, start, total = [], 0, len(columns[0])
        if not total:
            empty = Stage(self._producer, topic, 0, 0.0, 0.0)
            empty.done = True
            return self._receipt(empty, 0, [])
        sample = columns[0][:: total // _SAMPLES + 1]
        row_bytes = ROW_OVERHEAD_BYTES + sum(len(value or b"") for value in sample) // len(sample)
        stage_bytes = min(_BULK_STAGE_BYTES, self._options.buffer_bytes // 4)
        while start < total:
            count = min(total - start, max(1, stage_bytes // row_bytes))
            packed = rows.pack_columns(columns, start, start + count)
            row_bytes = ROW_OVERHEAD_BYTES + len(packed) // count
            if count > 1 and len(packed) > 2 * stage_bytes:
                continue  # These are larger than the ones before: take fewer.
            try:
                yield from self._make_room(topic, len(packed))
            except BufferFullError as error:
                raise BufferFullError(
                    f"{error}; only the first {start} records were taken"
                ) from None
            stage = self._new_stage(topic, len(packed))
            stage.packed, stage.count = packed, count
            self._delivery.add(stage)
            stages.append(stage)
            start += count
            if start == total or not len(stages) % _BULK_STAGES_PER_REQUEST:
                yield 0.0
        return self._receipt(stages[0], 0, stages)

    def _fits(self, size: int) -> bool:
        return not self._used_bytes or self._used_bytes + size <= self._options.buffer_bytes

    def _make_room(self, topic: str, size: int) -> Script[None]:
        """Wait until `size` bytes fit. The topic then has no open stage."""
        patience = self._options.delivery_timeout / 2
        deadline = self._session.clock() + patience
        while True:
            for name in [topic] if self._fits(size) else list(self._open):
                self._seal(name)
            if self._fits(size):
                return
            if self._session.clock() >= deadline:
                raise BufferFullError(
                    f"the buffer of {format_bytes(self._options.buffer_bytes)} stayed full for "
                    f"{patience:g} s: the broker at {self._session.url} is away or too slow"
                )
            yield deadline

    def _new_stage(self, topic: str, size: int) -> Stage:
        if self._transactor and not (self.transaction and self.transaction.takes_records):
            raise InvalidArgumentError(
                "a producer with a transactional_id sends only in `with producer.transaction():`"
            )
        if self.transaction and self.transaction.failure:
            raise self.transaction.failure.with_traceback(None)
        now, timeout = self._session.clock(), self._options.delivery_timeout
        stage = Stage(self._producer, topic, size, now, timeout)
        self._unsettled[stage] = None
        self._used_bytes += size
        self._nudge()
        return stage

    def _seal(self, topic: str) -> None:
        if stage := self._open.pop(topic, None):
            stage.pack()
            unused = stage.room
            stage.bytes -= unused
            self._used_bytes -= unused
            self._delivery.add(stage)

    def _on_done(self, stage: Stage) -> None:
        del self._unsettled[stage]
        self._used_bytes -= stage.bytes
        self._failure = self._failure or stage.error
        if self.transaction:
            self.transaction.failure = self.transaction.failure or stage.error
        self._session.news += 1

    def interrupted(self) -> None:
        """Distrust the queues. Once all that is in flight is answered, they are made anew."""
        self._interrupted = True
        self._nudge()

    def _start_afresh(self) -> None:
        self._delivery = self._delivery.afresh()
        self._used_bytes = sum(stage.bytes for stage in self._unsettled)
        for stage in list(self._unsettled):
            if self._open.get(stage.topic) is not stage:
                stage.pack()
                self._delivery.add(stage)
        self._interrupted = False

    def advance(self) -> float:
        """Seal, send and give up on what is due. Return when to be called again."""
        now, wake_at = self._session.clock(), NEVER
        if self._interrupted and self._session.idle:
            self._start_afresh()
        while self._hurried:
            self._seal(self._hurried.pop())
        while self._open:
            oldest = next(iter(self._open.values()))
            if now < oldest.opened_at + self._options.linger:
                wake_at = oldest.opened_at + self._options.linger
                break
            self._seal(oldest.topic)
        if self._unsettled:
            deadline = next(iter(self._unsettled)).deadline
            if now >= deadline:
                late = [stage for stage in self._unsettled if now >= stage.deadline]
                self._delivery.abandon(late, f"in {self._options.delivery_timeout:g} s")
            wake_at = min(wake_at, deadline)
        if self._unsettled and self.transaction and self.transaction.failure:
            self.abandon(self.transaction.failure)
        news = self._session.news
        wake_at = min(
            wake_at,
            NEVER if self._interrupted else self._delivery.advance(now),
            self.transaction.advance(now) if self.transaction else NEVER,
            self._session.advance(),
        )
        return wake_at if self._session.news == news else now  # A reset leaves work to do.

    def _deadline(self, timeout: float | None) -> float:
        if timeout is None:
            return NEVER  # Each stage has a deadline of its own.
        return self._session.clock() + arguments.seconds("timeout", timeout, allow_zero=True)

    def wait(self, receipt: BaseReceipt, timeout: float | None) -> Script[None]:
        deadline = self._deadline(timeout)
        # Not sealed here: on an event loop, tasks that wait in the same turn share the stage.
        if self._open.get(receipt._stage.topic) is receipt._stage:
            self._hurried.add(receipt._stage.topic)
        while not receipt.done():
            yield deadline
            if self._session.clock() >= deadline and not receipt.done():
                raise WaitTimeoutError(f"no acknowledgement in {timeout:g} s; it may yet come")

    def flush(self, timeout: float | None) -> Script[None]:
        """Wait for all that was sent until now. Raise the first failure since the last flush."""
        deadline = self._deadline(timeout)
        for topic in list(self._open):
            self._seal(topic)
        for stage in list(self._unsettled):
            while not stage.done:
                yield deadline
                if self._session.clock() >= deadline and not stage.done:
                    raise WaitTimeoutError(f"records are still unacknowledged after {timeout:g} s")
        self.raise_failure()

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def abandon(self, reason: str | TailraceError = "before the producer was closed") -> None:
        """Fail all that is unsettled."""
        for topic in list(self._open):
            self._seal(topic)
        self._delivery.abandon(list(self._unsettled), reason)


def result_of(receipt: BaseReceipt, closed: ClosedError | None = None) -> Ack:
    """Closing settles every receipt, and its outcome is worth more than that error."""
    outcome = receipt._outcome() or closed
    assert outcome is not None
    if isinstance(outcome, TailraceError):
        raise outcome.with_traceback(None)
    return outcome
