"""The clients for asyncio. They have the same options and behaviour as the blocking clients.

A client belongs to the event loop that first uses it. The kernels load in a thread, so they never
compile on the loop.
"""

import asyncio
import contextlib
import functools
import inspect
import sys
import weakref
from asyncio import current_task
from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Sequence,
)
from contextvars import ContextVar
from datetime import datetime
from importlib import import_module
from time import time
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self

from tailrace._client.admin import AdminCore
from tailrace._client.aio_queue import Job, Queue
from tailrace._client.bases import BaseAdmin, BaseConsumer, BaseProducer, described_as
from tailrace._client.batches import FULL, Sender
from tailrace._client.callbacks import MAX_BACKLOG
from tailrace._client.consumer import Callback, ConsumerCore, Ends, Item, Marks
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
from tailrace._transport.loop_driver import LoopDriver
from tailrace._transport.session import NEVER, ClientState, Result, Script, Session

__all__ = ["Admin", "Consumer", "Job", "Producer", "Queue", "Receipt"]

if sys.version_info >= (3, 12):
    _task_of = current_task
else:  # There `current_task` wraps this in Python, and would take a sixth of a send's time.
    _task_of = asyncio.tasks._current_tasks.get  # type: ignore[attr-defined]

if TYPE_CHECKING:
    import pyarrow

_P = ParamSpec("_P")
_last_sender: ContextVar[Callable[[], Sender | None]] = ContextVar("sender", default=lambda: None)
"""The task that last sent in this context."""


def _when_ended(task: Any, pass_on: Callable[[Iterable[Sender]], None]) -> None:
    """Pass a failure on when its task ends: the task may have sent for others, as in `gather`."""
    loop = task.get_loop()
    if task.done():
        pass_on(asyncio.all_tasks(loop))
    else:
        task.add_done_callback(lambda _: pass_on(asyncio.all_tasks(loop)))


class Receipt(BaseReceipt, gc=False, eq=False):
    """The future outcome of a `send` or a `send_many`. Awaiting it is the same as `result()`."""

    async def result(self, timeout: float | None = None) -> Ack:
        """Send without lingering, and return where the record was stored, or raise its error."""
        batch = self._batch
        core = batch.producer
        core.was_awaited = True
        if batch.is_alone and not batch.done and timeout is None and not core.session.closed:
            await core.driver.next_news()  # The usual news is the ack.
        if not (batch.done if batch.is_alone else self._outcome()):
            try:
                await core.driver.run(core.wait(self, timeout))
            except ClosedError as closed:
                return self._result(closed)
        return self._result()

    def __await__(self) -> Generator[Any, None, Ack]:
        return self.result().__await__()

    __hash__ = object.__hash__  # asyncio.gather needs it.


class Producer(BaseProducer):
    """Sends records in batches, in order for each partition."""

    def _start(self, session: Session) -> None:
        options = self._options
        kind = TransactionalProducerCore if options.transactional_id else ProducerCore
        self._core: ProducerCore[Receipt] = kind(session, options, Receipt, _when_ended)
        self._appendable = self._core.appendable
        self._driver: LoopDriver = LoopDriver(self._core)
        self._core.driver, self._core.nudge = self._driver, self._driver.nudge
        self._driver.close_when_process_ends()
        self._loop: asyncio.AbstractEventLoop | None = None
        """Known from the first send on, since looking it up costs a system call."""
        self._sender: Sender = session
        """The task that last sent. The first value equals no task."""

    def _note_sender(self) -> Sender:
        self._follow_fork()
        self._driver.check_loop()
        self._loop, self._sender = asyncio.get_running_loop(), current_task()
        _last_sender.set(weakref.ref(self._sender))
        return self._sender

    async def send(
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
        task: Sender = _task_of(self._loop)
        if task is not self._sender:
            task = self._note_sender()
        # The usual case of `try_send` is spelled out. Only the loop's thread closes a batch.
        if headers is None and timestamp_ms is None and partition is None and value is not None:
            try:
                batch = self._appendable[topic]
            except (KeyError, TypeError):
                batch = FULL
            if batch.sender is task:
                room = batch.room - (len(value) + (len(key) if key else 0) + ROW_OVERHEAD_BYTES)
                if room >= 0:
                    batch.room, gathered = room, batch.rows
                    gathered.append((value, key, time() * 1000.0))
                    return Receipt(batch, len(gathered) - 1)
        if self._session.closed:
            task = self._note_sender()
        core, receipt = self._core, None
        if core.appendable:
            receipt = core.try_send(task, topic, value, key, headers, timestamp_ms, partition)
        if receipt is None:
            if len(core.callbacks.tasks) > MAX_BACKLOG:
                await self._finish_callbacks(None)
            row, size = rows.make_row(value, key, timestamp_ms, headers, partition)
            if core.was_awaited:
                receipt = self._driver.post(core.send_alone, task, topic, row, size)
            if receipt is None:
                return await self._driver.run(core.send(task, topic, row, size))
        return receipt

    async def send_many(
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
        task = self._note_sender()
        columns = self._columns(topic, values, keys, timestamps_ms, headers, partition)
        if delay is not None or deliver_at is not None:
            columns = all_with_delay(columns, delay, deliver_at)
        return await self._driver.run(self._core.send_many(task, topic, columns))

    async def send_table(self, topic: str, table: object, *, key: str | None = None) -> Receipt:
        """Send a record for each row of an Arrow, pandas or Polars table, under one receipt.

        `key` names the column that has the keys. A thread encodes the rows.
        """
        self._follow_fork()
        receipts = []
        module = await asyncio.to_thread(import_module, "tailrace._client.table_writer")
        make = functools.partial(module.TableWriter, table, key, self._values, self._keys)
        with await asyncio.to_thread(make) as writer:
            while chunk := await asyncio.to_thread(writer.next_chunk):
                receipts.append(await self.send_many(topic, chunk.values, keys=chunk.keys))
        return self._core.join(receipts, arguments.topic_name(topic))

    @property
    def connected(self) -> bool:
        """Whether the broker answers. From the first read on, it is asked every second."""
        self._follow_fork()
        session = self._session
        self._driver.call_from_anywhere(session.keep_in_contact)
        return session.is_in_contact()

    @contextlib.asynccontextmanager
    async def transaction(
        self, consumer: "Consumer[Any, Any] | Job[Any, Any] | Sequence[Job[Any, Any]] | None" = None
    ) -> AsyncIterator[None]:
        """Commit all that is sent in the block, with the consumer's positions, or else none of it.

        An exception aborts, and takes the consumer back to its last commit. In the place of a
        consumer, give a job or a list of jobs, and the commit acks them.
        """
        core, block = transactional(self._core), enlist(consumer)
        if isinstance(consumer, Consumer):
            reader = in_group(await consumer._open(), TRANSACTION_PURPOSE)
            await consumer._driver.run(reader.settle_commits())
        try:
            with block:
                try:
                    await self._driver.run(core.begin(block))
                    yield
                    await self._driver.run(core.commit(block.offsets()))
                except BaseException as cause:
                    if not self._session.closed:
                        await self._driver.run(core.abort(block, cause))
                    raise
        finally:
            block.is_over = True
            block.finish_exit()

    async def flush(self, timeout: float | None = None) -> None:
        """Wait for all records sent so far.

        Raise if a record of this task has failed since the task's last flush, or if any other
        record has failed and no caller has been told.
        """
        callers: list[Sender] = [task := current_task()]
        # A task that runs only this call, as `wait_for` makes, flushes for the task that made it.
        is_bare = task and getattr(task.get_coro(), "cr_code", None) is Producer.flush.__code__
        if is_bare and (maker := _last_sender.get()()):
            callers.append(maker)
        self._follow_fork()
        try:
            await self._driver.run(self._core.flush(timeout, callers))
        except TailraceError as error:
            try:
                await self._finish_callbacks(timeout)
            except BaseException:
                self._driver.call(self._core.owe_again, callers[-1], error)
                raise
            raise
        await self._finish_callbacks(timeout)

    async def _finish_callbacks(self, timeout: float | None) -> None:
        callbacks = self._core.callbacks
        if self._session.state is not ClientState.FORKED:
            callbacks.run()
            if callbacks.tasks and current_task() not in callbacks.tasks:
                await asyncio.wait(callbacks.tasks, timeout=self._core.callback_seconds(timeout))

    async def close(self, timeout: float | None = None) -> None:
        """Flush, and disconnect. Records that are unacknowledged after `timeout` fail."""
        self._survives_forks = False
        try:
            await self._driver.finish(timeout)
        except TailraceError:
            await self._finish_callbacks(timeout)
            raise
        await self._finish_callbacks(timeout)

    async def __aenter__(self) -> Self:
        self._reopen()
        try:
            await self._driver.run(self._core.open())
            await self._driver.run(self._session.make_contact())  # So that `connected` is right.
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        if kind in (asyncio.CancelledError, KeyboardInterrupt):
            await self._driver.finish_quietly(briefly=True)
        else:
            await self.close()


class Consumer(BaseConsumer[V, K]):
    """Reads partitions in order. Its callbacks may be coroutine functions."""

    def _start(self, options: ConsumerOptions) -> None:
        self._driver: LoopDriver = LoopDriver(self._core)
        self._is_open = False
        self._called = 0
        self._turn = asyncio.Lock()
        """Held by the task that opens the consumer, or runs a callback."""

    def _opened(self) -> ConsumerCore:
        if not self._is_open:
            raise InvalidArgumentError("the consumer has no positions yet: enter it, or poll")
        return self._core

    async def _open(self) -> ConsumerCore:
        if not self._is_open:
            async with self._turn:
                if not self._is_open:
                    await self._driver.run(self._core.open())
                    self._is_open = True
        return self._core

    async def _wait(self, deadline: float = NEVER, ends: Ends | None = None) -> bool:
        """Run the callbacks that come due. Return whether there is something to take."""
        self._check_outside_callback(current_task())
        core = self._core
        while isinstance(ready := await self._driver.run(core.wait(deadline, ends)), Callback):
            called = self._called
            async with self._turn:
                if called == self._called:  # Otherwise another task has run it meanwhile.
                    await self._call_back(ready)
        return ready

    async def _call_back(self, callback: Callback) -> None:
        try:
            self._calling = current_task()
            if inspect.isawaitable(outcome := self._callbacks[callback.name](callback.argument)):
                await outcome
        except BaseException as error:
            if callback.is_over(error):
                self._driver.call(callback.finish)
            if isinstance(error, StopAsyncIteration):  # It would end a loop over records.
                raise RuntimeError(f"{callback.name} raised StopAsyncIteration") from error
            raise
        finally:
            self._calling, self._called = None, self._called + 1
        self._driver.call(callback.finish)

    async def poll(
        self, timeout: float = 1.0, max_records: int | None = None
    ) -> list[Record[V, K]]:
        """Return the records that are ready, or [] if the broker had none for `timeout` seconds."""
        core = await self._open()
        deadline = core.deadline(timeout, max_records)
        return await self._poll(deadline, lambda marks: core.take_list(marks, max_records))

    async def poll_batches(self, timeout: float = 1.0) -> list[RecordBatch]:
        """Like `poll`, but return the records by column, which is several times faster."""
        core = await self._open()
        if not kernels.loaded:
            await self._driver.run(kernels.wait(core.session))
        return await self._poll(core.deadline(timeout, None), core.take_batches)

    async def _poll(self, deadline: float, take: Callable[[Marks], list[Item]]) -> list[Item]:
        while await self._wait(deadline):
            marks: Marks = {}
            try:
                if taken := self._driver.call(take, marks):
                    return taken
            except BaseException:
                try:
                    self._driver.call(self._core.put_back, marks)
                except BaseException:  # A signal handler has raised meanwhile.
                    self._driver.call(self._core.put_back, marks)
                    raise
                raise
        return []

    async def read_table(self, schema: "pyarrow.Schema | None" = None) -> "pyarrow.Table":
        """Read to where each partition ends now, and return the records as an Arrow table.

        It has the export's columns, or else those of `schema`. If this raises, nothing is consumed.
        """
        core = await self._open()
        await self._driver.run(kernels.wait(core.session))
        module = await asyncio.to_thread(import_module, "tailrace._client.table_reader")
        reader, ends = (
            module.TableReader(schema, self._codec, self._core.would_raise),
            await self._driver.run(core.ends()),
        )
        with core.withholding(self._driver.call) as marks:
            while await self._wait(ends=ends):
                batches = self._driver.call(core.take_batches, marks)
                for error in await asyncio.to_thread(reader.add, batches):
                    if callback := self._driver.call(core.on_invalid_row, error):
                        await self._call_back(callback)
            return await asyncio.to_thread(reader.finish)

    def read_to_end(self) -> AsyncIterator[Record[V, K]]:
        """Iterate up to where each partition ends when the iteration starts."""
        return _Records(self, to_end=True)

    def __aiter__(self) -> AsyncIterator[Record[V, K]]:
        """Iterate for ever, waiting for new records."""
        return _Records(self, to_end=False)

    async def seek(self, topic: str, partition: int, start: Start) -> None:
        """Go to "earliest", "latest", an offset, or the first record at or after a datetime."""
        await self._driver.run((await self._open()).seek(topic, partition, start))

    async def lag(self) -> dict[tuple[str, int], int]:
        """Return, for each partition, how many offsets lie between the position and the end."""
        return await self._driver.run((await self._open()).lag())

    async def commit(self, offsets: Offsets = None, *, wait: bool = True) -> None:
        """Store the group's offsets durably. By default, commit every record handed out so far.

        `offsets` is the last record that is done, or {(topic, partition): next_offset}. Without
        `wait`, the commit goes on in the background, and a later call raises if it has failed.
        """
        await self._driver.run(in_group(await self._open(), "commit").commit(offsets, wait=wait))

    async def close(self) -> None:
        """Wait for the commits that were asked for, leave the group, and disconnect."""
        await self._driver.finish()

    async def __aenter__(self) -> Self:
        try:
            await self._open()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None and (callback := self._driver.call(self._core.last_callback)):
                await self._call_back(callback)
        finally:
            await self.close()


class _Records:
    """Iterates over records. An error or a cancellation would end a generator as if complete."""

    def __init__(self, owner: Consumer[Any, Any], *, to_end: bool) -> None:
        self._owner = owner
        self._to_end = to_end
        self._ends: Ends | None = None
        self._chunk: Iterator[Record] = iter(())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Record[Any, Any]:
        owner = self._owner
        while (record := next(self._chunk, None)) is None:
            core = await owner._open()
            if self._to_end and self._ends is None:
                self._ends = await owner._driver.run(core.ends())
            if not await owner._wait(ends=self._ends):
                raise StopAsyncIteration
            self._chunk = owner._driver.call(core.take)
        return record


def _admin_call(
    script: Callable[Concatenate[QueueAdminCore, _P], Script[Result]],
) -> Callable[Concatenate["Admin", _P], Coroutine[Any, Any, Result]]:
    """Make a method of `Admin` that runs one of the core's scripts."""

    async def method(self: "Admin", /, *args: _P.args, **kwargs: _P.kwargs) -> Result:
        return await self._driver.run(script(self._core, *args, **kwargs))

    return described_as(script, method)


class Admin(BaseAdmin):
    """Manages topics, groups and queues. A call waits up to `timeout` seconds."""

    def _start(self) -> None:
        self._driver: LoopDriver = LoopDriver(self._core)

    create_topic = _admin_call(AdminCore.create_topic)
    alter_topic = _admin_call(AdminCore.alter_topic)
    add_partitions = _admin_call(AdminCore.add_partitions)
    delete_topic = _admin_call(AdminCore.delete_topic)
    delete_records = _admin_call(AdminCore.delete_records)
    compact = _admin_call(AdminCore.compact)
    list_topics = _admin_call(AdminCore.list_topics)
    describe_topic = _admin_call(AdminCore.describe_topic)
    offset_at = _admin_call(AdminCore.offset_at)
    list_groups = _admin_call(AdminCore.list_groups)
    describe_group = _admin_call(AdminCore.describe_group)
    reset_group = _admin_call(AdminCore.reset_group)
    delete_group = _admin_call(AdminCore.delete_group)
    list_queues = _admin_call(QueueAdminCore.list_queues)
    describe_queue = _admin_call(QueueAdminCore.describe_queue)
    redrive = _admin_call(QueueAdminCore.redrive)
    purge_queue = _admin_call(QueueAdminCore.purge_queue)
    delete_queue = _admin_call(QueueAdminCore.delete_queue)
    list_transactions = _admin_call(AdminCore.list_transactions)
    abort_transaction = _admin_call(AdminCore.abort_transaction)
    info = _admin_call(AdminCore.info)

    async def close(self) -> None:
        self._driver.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
