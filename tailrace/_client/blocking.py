"""The blocking clients, for threads and for gevent. `tailrace.aio` mirrors them."""

import contextlib
import inspect
import operator
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from itertools import chain, cycle, repeat
from time import time
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self

from tailrace._client import membership
from tailrace._client.admin import AdminCore
from tailrace._client.bases import BaseAdmin, BaseConsumer, BaseProducer, described_as
from tailrace._client.batches import FULL, index_of
from tailrace._client.blocking_queue import Job
from tailrace._client.callbacks import MAX_BACKLOG
from tailrace._client.consumer import Callback, Ends, Item, Marks
from tailrace._client.consumer_options import ConsumerOptions
from tailrace._client.enlistment import TRANSACTION_PURPOSE, enlist
from tailrace._client.group_consumer import Offsets, in_group
from tailrace._client.jobs import all_with_delay, with_delay
from tailrace._client.kernels import kernels
from tailrace._client.producer import ProducerCore
from tailrace._client.queue_admin import QueueAdminCore
from tailrace._client.receipt import BaseReceipt
from tailrace._client.transactional_producer import TransactionalProducerCore, transactional
from tailrace._protocol import arguments
from tailrace._protocol.errors import ClosedError, InvalidArgumentError, TailraceError
from tailrace._protocol.records import rows
from tailrace._protocol.records.batch import RecordBatch
from tailrace._protocol.records.rows import ROW_OVERHEAD_BYTES, Headers
from tailrace._protocol.values import Ack, K, Record, Start, V
from tailrace._transport.session import NEVER, Result, Script, Session
from tailrace._transport.thread_driver import ThreadDriver

if TYPE_CHECKING:
    import pyarrow

_P = ParamSpec("_P")
_TICK_SECONDS = (0.001, 0.005)
"""The least and the most time between a producer's ticks. Within these, it is `linger`."""
_HEARTBEAT_TICK_SECONDS = 0.1


class _Thread:
    """Identifies a thread or a greenlet. Unlike a thread's number, it is never reused."""


class _Current(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


_current = _Current()


class Receipt(BaseReceipt, gc=False, eq=False):
    """The future outcome of a `send` or a `send_many`."""

    def result(self, timeout: float | None = None) -> Ack:
        """Send without lingering, and return where the record was stored, or raise its error."""
        core = self._batch.producer
        core.was_awaited = True
        if self._outcome() is None:
            try:
                core.driver.run(core.wait(self, timeout))
            except ClosedError as closed:
                return self._result(closed)
        return self._result()


class Producer(BaseProducer):
    """Sends records in batches, in order for each partition. Threads may share one."""

    def _start(self, session: Session) -> None:
        options = self._options
        kind = TransactionalProducerCore if options.transactional_id else ProducerCore
        self._core: ProducerCore[Receipt] = kind(session, options, Receipt)
        self._appendable = self._core.appendable
        self._driver: ThreadDriver = ThreadDriver(self._core)
        self._core.driver, self._core.nudge = self._driver, self._driver.nudge
        try:
            self._driver.run(self._core.open())
            self._driver.start_ticking(sorted((options.linger, *_TICK_SECONDS))[1])
        except BaseException:
            self._driver.close()
            raise

    def send(
        self,
        topic: str,
        value: Any,
        *,
        key: Any = None,
        headers: Headers | None = None,
        timestamp_ms: int | None = None,
        partition: int | None = None,
        delay: float | None = None,
        deliver_at: datetime | None = None,
    ) -> Receipt:
        """Buffer one record, and wait only if the buffer is full. A None value is a tombstone.

        Queues hold the record back for `delay` seconds, or until `deliver_at`. Consumers do not.
        """
        if delay is not None or deliver_at is not None:
            headers = with_delay(headers, delay, deliver_at)
        if type(value) is not bytes:
            value = self._values.encode(value)
        if key is not None and type(key) is not bytes:
            key = self._keys.encode(key)
        # The usual case of `try_send` is spelled out, since a call would take a sixth of the time.
        if headers is None and timestamp_ms is None and partition is None and value is not None:
            try:
                batch = self._appendable[topic]
            except (KeyError, TypeError):
                batch = FULL
            room = batch.room - (len(value) + (len(key) if key else 0) + ROW_OVERHEAD_BYTES)
            if room >= 0 and batch.sender is _current.thread:
                batch.room = room
                gathered, short = batch.rows, (value, key, time() * 1000.0)
                index = len(gathered)
                gathered.append(short)
                if batch.open and gathered[index] is short:
                    return Receipt(batch, index)
                if (index := index_of(short, gathered)) >= 0:
                    return Receipt(batch, index)
        if self._session.closed:
            self._follow_fork()
        core, sender = self._core, _current.thread
        receipt = None
        if self._appendable:
            receipt = core.try_send(sender, topic, value, key, headers, timestamp_ms, partition)
        if receipt is None:
            if len(core.callbacks.due) > MAX_BACKLOG:
                core.callbacks.run(core.callback_seconds(None))
            row, size = rows.make_row(value, key, timestamp_ms, headers, partition)
            if core.was_awaited:
                receipt = self._driver.post(core.send_alone, sender, topic, row, size)
            if receipt is None:
                return self._driver.run(core.send(sender, topic, row, size))
        return receipt

    def send_many(
        self,
        topic: str,
        values: Iterable[object],
        *,
        keys: Iterable[object] | None = None,
        headers: Iterable[Headers | None] | None = None,
        timestamps_ms: Iterable[int | None] | None = None,
        partition: int | None = None,
        delay: float | None = None,
        deliver_at: datetime | None = None,
    ) -> Receipt:
        """Send many records at once, several times faster than `send`, under one receipt."""
        columns = self._columns(topic, values, keys, timestamps_ms, headers, partition)
        if delay is not None or deliver_at is not None:
            columns = all_with_delay(columns, delay, deliver_at)
        return self._driver.run(self._core.send_many(_current.thread, topic, columns))

    def send_table(self, topic: str, table: object, *, key: str | None = None) -> Receipt:
        """Send a record for each row of an Arrow, pandas or Polars table, under one receipt.

        `key` names the column that has the keys.
        """
        from tailrace._client.table_writer import TableWriter

        self._follow_fork()
        receipts = []
        with TableWriter(table, key, self._values, self._keys) as writer:
            while chunk := writer.next_chunk():
                receipts.append(self.send_many(topic, chunk.values, keys=chunk.keys))
        return self._core.join(receipts, arguments.topic_name(topic))

    @property
    def connected(self) -> bool:
        """Whether the broker answers. This asks it, and waits for up to a second."""
        self._follow_fork()
        return not self._session.closed and self._driver.run(self._session.make_contact())

    @contextlib.contextmanager
    def transaction(
        self, consumer: "Consumer[Any, Any] | Job[Any, Any] | Sequence[Job[Any, Any]] | None" = None
    ) -> Iterator[None]:
        """Commit all that is sent in the block, with the consumer's positions, or else none of it.

        An exception aborts, and takes the consumer back to its last commit. In the place of a
        consumer, give a job or a list of jobs, and the commit acks them.
        """
        core, block = transactional(self._core), enlist(consumer)
        if isinstance(consumer, Consumer):
            consumer._driver.run(in_group(consumer._core, TRANSACTION_PURPOSE).settle_commits())
        try:
            with block:
                try:
                    self._driver.run(core.begin(block))
                    yield
                    self._driver.run(core.commit(block.offsets()))
                except BaseException as cause:
                    if not self._session.closed:
                        self._driver.run(core.abort(block, cause))
                    raise
        finally:
            block.is_over = True
            block.finish_exit()

    def flush(self, timeout: float | None = None) -> None:
        """Wait for all records sent so far.

        Raise if a record of this thread has failed since the thread's last flush, or if any other
        record has failed and no caller has been told.
        """
        self._follow_fork()
        try:
            self._driver.run(self._core.flush(timeout, [_current.thread]))
        except TailraceError as error:
            try:
                self._finish_callbacks(timeout)
            except BaseException:
                self._driver.call(self._core.owe_again, _current.thread, error)
                raise
            raise
        self._finish_callbacks(timeout)

    def _finish_callbacks(self, timeout: float | None) -> None:
        if not self._session.closed:
            self._core.callbacks.run(self._core.callback_seconds(timeout))

    def close(self, timeout: float | None = None) -> None:
        """Flush, and disconnect. Records that are unacknowledged after `timeout` fail."""
        self._survives_forks = False
        self._driver.finish(timeout)

    def __enter__(self) -> Self:
        self._reopen()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is KeyboardInterrupt:
            self._driver.finish_quietly(briefly=True)
        else:
            self.close()


class Consumer(BaseConsumer[V, K]):
    """Reads partitions in order. One thread at a time may use it, but any thread may close it."""

    def _start(self, options: ConsumerOptions) -> None:
        self._driver: ThreadDriver = ThreadDriver(self._core)
        try:
            self._driver.run(self._core.open())
            if (joining := options.group) and not options.picks_partitions:
                interval = membership.heartbeat_seconds(joining.session_timeout_ms)
                self._driver.start_ticking(min(interval / 4, _HEARTBEAT_TICK_SECONDS))
        except BaseException:
            self.close()
            raise

    def _wait(self, deadline: float = NEVER, ends: Ends | None = None) -> bool:
        """Run the callbacks that come due. Return whether there is something to take."""
        self._check_outside_callback(threading.get_ident())
        while isinstance(ready := self._driver.run(self._core.wait(deadline, ends)), Callback):
            self._call_back(ready)
        return ready

    def _call_back(self, callback: Callback) -> None:
        try:
            self._calling = threading.get_ident()
            if inspect.iscoroutine(outcome := self._callbacks[callback.name](callback.argument)):
                outcome.close()
                raise InvalidArgumentError(f"{callback.name} is async; use tailrace.aio.Consumer")
        except BaseException as error:
            if callback.is_over(error):
                self._driver.call(callback.finish)
            if isinstance(error, StopIteration):  # It would end a loop over records.
                raise RuntimeError(f"{callback.name} raised StopIteration") from error
            raise
        finally:
            self._calling = None
        self._driver.call(callback.finish)

    def poll(self, timeout: float = 1.0, max_records: int | None = None) -> list[Record[V, K]]:
        """Return the records that are ready, or [] if the broker had none for `timeout` seconds."""
        deadline = self._core.deadline(timeout, max_records)
        return self._poll(deadline, lambda marks: self._core.take_list(marks, max_records))

    def poll_batches(self, timeout: float = 1.0) -> list[RecordBatch]:
        """Like `poll`, but return the records by column, which is several times faster."""
        if not kernels.loaded:
            self._driver.run(kernels.wait(self._core.session))
        return self._poll(self._core.deadline(timeout, None), self._core.take_batches)

    def _poll(self, deadline: float, take: Callable[[Marks], list[Item]]) -> list[Item]:
        while self._wait(deadline):
            marks: Marks = {}
            try:
                if taken := self._driver.call(take, marks):
                    return taken
            except BaseException:
                try:
                    if marks:
                        self._driver.call(self._core.put_back, marks)
                except BaseException:  # A signal handler has raised meanwhile.
                    self._driver.call(self._core.put_back, marks)
                    raise
                raise
        return []

    def read_table(self, schema: "pyarrow.Schema | None" = None) -> "pyarrow.Table":
        """Read to where each partition ends now, and return the records as an Arrow table.

        It has the export's columns, or else those of `schema`. If this raises, nothing is consumed.
        """
        from tailrace._client.table_reader import TableReader

        reader, core = TableReader(schema, self._codec, self._core.would_raise), self._core
        self._driver.run(kernels.wait(core.session))
        ends = self._driver.run(core.ends())
        with core.withholding(self._driver.call) as marks:
            while self._wait(ends=ends):
                for error in reader.add(self._driver.call(core.take_batches, marks)):
                    if callback := self._driver.call(core.on_invalid_row, error):
                        self._call_back(callback)
            return reader.finish()

    def read_to_end(self) -> Iterator[Record[V, K]]:
        """Iterate over the records, up to where each partition ends now."""
        return self._records(self._driver.run(self._core.ends()))

    def __iter__(self) -> Iterator[Record[V, K]]:
        """Iterate for ever, waiting for new records."""
        return self._records(None)

    def _next_chunk(self, ends: Ends | None) -> Iterator[Record] | None:
        return self._driver.call(self._core.take) if self._wait(ends=ends) else None

    def _records(self, ends: Ends | None) -> Iterator[Record[Any, Any]]:
        """Return an iterator over the records that can be used again after it has raised.

        An exception would end a generator for good, and also a chain whose source raises it. So
        this chain's source runs no Python: it gives `waiter` and a chunk in turns. `waiter` is an
        empty iterator that fetches the next chunk as it ends, or tries again if it raises.
        """
        box: deque[Iterator[Record] | None] = deque(maxlen=1)

        def fill_box() -> Record:
            box.append(self._next_chunk(ends))
            raise StopIteration

        waiter = map(operator.call, repeat(fill_box))
        return chain.from_iterable(map(next, cycle((repeat(waiter), iter(box.pop, None)))))

    def seek(self, topic: str, partition: int, start: Start) -> None:
        """Go to "earliest", "latest", an offset, or the first record at or after a datetime."""
        self._driver.run(self._core.seek(topic, partition, start))

    def lag(self) -> dict[tuple[str, int], int]:
        """Return, for each partition, how many offsets lie between the position and the end."""
        return self._driver.run(self._core.lag())

    def commit(self, offsets: Offsets = None, *, wait: bool = True) -> None:
        """Store the group's offsets durably. By default, commit every record handed out so far.

        `offsets` is the last record that is done, or {(topic, partition): next_offset}. Without
        `wait`, the commit goes on in the background, and a later call raises if it has failed.
        """
        core = in_group(self._core, "commit")
        if not wait:
            self._driver.start_ticking(_HEARTBEAT_TICK_SECONDS)
        self._driver.run(core.commit(offsets, wait=wait))

    def close(self) -> None:
        """Wait for the commits that were asked for, leave the group, and disconnect."""
        self._driver.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None and (callback := self._driver.call(self._core.last_callback)):
                self._call_back(callback)
        finally:
            self.close()


def admin_call(
    script: Callable[Concatenate[QueueAdminCore, _P], Script[Result]],
) -> Callable[Concatenate["Admin", _P], Result]:
    """Make a method of `Admin` that runs one of the core's scripts."""

    def method(self: "Admin", /, *args: _P.args, **kwargs: _P.kwargs) -> Result:
        return self._driver.run(script(self._core, *args, **kwargs))

    return described_as(script, method)


class Admin(BaseAdmin):
    """Manages topics, groups and queues. Threads may share one. A call waits up to `timeout`."""

    def _start(self) -> None:
        self._driver: ThreadDriver = ThreadDriver(self._core)

    create_topic = admin_call(AdminCore.create_topic)
    alter_topic = admin_call(AdminCore.alter_topic)
    add_partitions = admin_call(AdminCore.add_partitions)
    delete_topic = admin_call(AdminCore.delete_topic)
    delete_records = admin_call(AdminCore.delete_records)
    compact = admin_call(AdminCore.compact)
    list_topics = admin_call(AdminCore.list_topics)
    describe_topic = admin_call(AdminCore.describe_topic)
    offset_at = admin_call(AdminCore.offset_at)
    list_groups = admin_call(AdminCore.list_groups)
    describe_group = admin_call(AdminCore.describe_group)
    reset_group = admin_call(AdminCore.reset_group)
    delete_group = admin_call(AdminCore.delete_group)
    list_queues = admin_call(QueueAdminCore.list_queues)
    describe_queue = admin_call(QueueAdminCore.describe_queue)
    redrive = admin_call(QueueAdminCore.redrive)
    purge_queue = admin_call(QueueAdminCore.purge_queue)
    delete_queue = admin_call(QueueAdminCore.delete_queue)
    list_transactions = admin_call(AdminCore.list_transactions)
    abort_transaction = admin_call(AdminCore.abort_transaction)
    info = admin_call(AdminCore.info)

    def close(self) -> None:
        self._driver.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
