"""The clients for asyncio. They take the same options as the blocking ones, and behave alike.

A client belongs to the event loop that first uses it. Entering a producer or a consumer, or its
first call, loads the kernels in a thread, so that they never compile on the loop.
"""

import asyncio
import contextlib
import importlib
import inspect
import logging
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any, Self

from tailrace._batch import RecordBatch
from tailrace._client import admin, consumer, membership, producer
from tailrace._client.consumer import Ends, Item
from tailrace._client.enlistment import Enlistment
from tailrace._client.group_admin import GroupAdminCore, Places
from tailrace._client.group_consumer import Offsets, in_group, make_core
from tailrace._client.keys import KeyFile, load_keys
from tailrace._client.loop_driver import LoopDriver
from tailrace._client.session import Session, Urls
from tailrace._errors import ClosedError, InvalidArgumentError, TailraceError
from tailrace._records.rows import Headers
from tailrace._values import (
    Ack,
    BrokerInfo,
    Gap,
    GroupDescription,
    Isolation,
    Record,
    SettingValue,
    Start,
    TopicDescription,
    TransactionDescription,
)
from tailrace._wire import DEFAULT_URL, Payload

__all__ = ["Admin", "Consumer", "Producer", "Receipt"]

_log = logging.getLogger("tailrace")


class Receipt(producer.BaseReceipt, gc=False, eq=False):
    """Await it to send at once and learn where the record is. It raises if the record failed."""

    async def result(self, timeout: float | None = None) -> Ack:
        if not self.done():
            owner: Producer = self._stage.producer
            assert owner._core
            try:
                await owner._driver.run(owner._core.wait(self, timeout))
            except ClosedError as closed:
                return producer.result_of(self, closed)
        return producer.result_of(self)

    def __await__(self) -> Generator[Any, None, Ack]:
        return self.result().__await__()

    __hash__ = object.__hash__  # asyncio.gather needs it.


class Producer:
    """Sends records in batches, in order for each partition."""

    def __init__(
        self,
        url: Urls = DEFAULT_URL,
        *,
        linger: float = producer.DEFAULT_LINGER,
        buffer_bytes: int = producer.DEFAULT_BUFFER_BYTES,
        delivery_timeout: float = producer.DEFAULT_DELIVERY_TIMEOUT,
        compression: str | None = None,
        partitioner: str = "murmur2",
        idempotent: bool = True,
        transactional_id: str | None = None,
        transaction_timeout: float = producer.DEFAULT_TRANSACTION_TIMEOUT,
        key_file: KeyFile = None,
        broker_key_file: KeyFile = None,
    ) -> None:
        self._options = producer.ProducerOptions(
            linger,
            buffer_bytes,
            delivery_timeout,
            compression,
            partitioner,
            idempotent,
            transactional_id,
            transaction_timeout,
        )
        self._session = Session(url, keys=load_keys(key_file, broker_key_file))
        self._driver = LoopDriver(self._session, self._advance)
        self._core: producer.ProducerCore[Receipt] | None = None
        self._opening = asyncio.Lock()

    def _advance(self) -> float:
        return (self._core or self._session).advance()

    async def _open(self) -> producer.ProducerCore[Receipt]:
        async with self._opening:
            if self._core is None:
                await asyncio.to_thread(importlib.import_module, "tailrace._records.builder")
                core = producer.ProducerCore(
                    self._session, self._options, self, Receipt, self._driver.nudge
                )
                await self._driver.run(core.open())
                self._core = core
        return self._core

    async def send(
        self,
        topic: str,
        value: Payload | None,
        *,
        key: Payload | None = None,
        headers: Headers | None = None,
        timestamp_ms: int | None = None,
        partition: int | None = None,
    ) -> Receipt:
        """Buffer one record, waiting only if the buffer is full. None is a tombstone."""
        core = self._core or await self._open()
        receipt = core.try_send(topic, value, key, headers, timestamp_ms, partition)
        if receipt is None:
            return await self._driver.run(
                core.send(topic, value, key, headers, timestamp_ms, partition)
            )
        return receipt

    async def send_many(
        self,
        topic: str,
        values: Iterable[Payload | None],
        *,
        keys: Iterable[Payload | None] | None = None,
        headers: Iterable[Headers | None] | None = None,
        timestamps_ms: Iterable[int | None] | None = None,
        partition: int | None = None,
    ) -> Receipt:
        """Send many records at once, several times faster than `send`, under one receipt."""
        core = self._core or await self._open()
        return await self._driver.run(
            core.send_many(topic, values, keys, headers, timestamps_ms, partition)
        )

    @contextlib.asynccontextmanager
    async def transaction(self, consumer: "Consumer | None" = None) -> AsyncIterator[None]:
        """Commit all that is sent in the block, with the consumer's positions, or else none of it.

        An exception aborts, and takes the consumer back to its last commit.
        """
        transactor = (await self._open()).transactor
        if isinstance(consumer, Consumer):
            await consumer._open()
        with Enlistment(consumer) as reader:
            await self._driver.run(transactor.begin())
            try:
                yield
                await self._driver.run(transactor.commit(reader.offsets()))
            except BaseException as cause:
                if not self._session.closed:
                    await self._driver.run(transactor.abort(cause))
                raise

    async def flush(self, timeout: float | None = None) -> None:
        """Wait for all records sent so far. Raise, once, if any failed since the last flush."""
        self._session.check_open()
        if self._core:
            await self._driver.run(self._core.flush(timeout))

    async def close(self, timeout: float | None = None) -> None:
        """Flush, and let go of the connection. What `timeout` leaves unacknowledged fails."""
        if self._session.closed:
            return
        try:
            await self.flush(timeout)
        finally:
            if self._core:
                self._core.abandon()
            self._driver.close("the producer is closed")
        if self._core:
            self._core.raise_failure()  # Of what other tasks sent during the flush.

    async def __aenter__(self) -> Self:
        try:
            await self._open()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if kind not in (asyncio.CancelledError, KeyboardInterrupt):
            await self.close()
            return
        try:
            await self.close(producer.INTERRUPTED_FLUSH_SECONDS)
        except TailraceError as failure:
            _log.error(producer.ENDED_EARLY, failure)


class Consumer(consumer.Positions):
    """Reads partitions in order. Its callbacks may be coroutine functions."""

    def __init__(
        self,
        url: Urls = DEFAULT_URL,
        *topics: str,
        group: str | None = None,
        assign: Mapping[str, Iterable[int]] | None = None,
        start: Start = "earliest",
        fetch_bytes: int = consumer.DEFAULT_FETCH_BYTES,
        on_gap: Callable[[Gap], object] | None = None,
        timeout: float = admin.DEFAULT_TIMEOUT,
        isolation: Isolation = "read_committed",
        member_id: str | None = None,
        session_timeout: float = membership.DEFAULT_SESSION_TIMEOUT,
        max_poll_interval: float = membership.DEFAULT_MAX_POLL_INTERVAL,
        on_assign: membership.OnPartitions | None = None,
        on_revoke: membership.OnPartitions | None = None,
        key_file: KeyFile = None,
        broker_key_file: KeyFile = None,
    ) -> None:
        joining = membership.options(
            group, member_id, session_timeout, max_poll_interval, on_assign, on_revoke
        )
        self._options = consumer.ConsumerOptions(
            topics, assign, start, fetch_bytes, on_gap, timeout, isolation, joining
        )
        self._session = Session(url, keys=load_keys(key_file, broker_key_file))
        self._driver: LoopDriver = LoopDriver(
            self._session, lambda: (self._made or self._session).advance()
        )
        self._made: consumer.ConsumerCore | None = None
        self._opened: consumer.ConsumerCore | None = None
        self._opening = asyncio.Lock()

    @property
    def _core(self) -> consumer.ConsumerCore:  # type: ignore[override]
        if self._opened is None:
            raise InvalidArgumentError("the consumer has no positions yet: enter it, or poll")
        return self._opened

    async def _open(self) -> consumer.ConsumerCore:
        async with self._opening:
            if self._opened is None:
                for module in ("tailrace._records.unpacker", "tailrace._records.columns"):
                    await asyncio.to_thread(importlib.import_module, module)
                core = self._made = self._made or make_core(self._session, self._options)
                await self._driver.run(core.open())
                self._opened = core
        return self._opened

    async def _call_back(self) -> bool:
        """Run the callbacks that are due. Return whether any was."""
        calls = self._core.calls
        due = bool(calls)
        while calls:
            if inspect.isawaitable(outcome := calls.popleft()()):
                await outcome
        return due

    async def poll(self, timeout: float = 1.0, max_records: int | None = None) -> list[Record]:
        """Return the records that are ready. Empty means the broker had none for `timeout`."""
        core = self._opened or await self._open()
        deadline = core.deadline(timeout, max_records)
        return await self._poll(deadline, lambda: core.take_list(max_records))

    async def poll_batches(self, timeout: float = 1.0) -> list[RecordBatch]:
        """Like `poll`, but by column, which is several times faster."""
        core = self._opened or await self._open()
        return await self._poll(core.deadline(timeout, None), core.take_batches)

    async def _poll(self, deadline: float, take: Callable[[], list[Item]]) -> list[Item]:
        while await self._driver.run(self._core.wait(deadline)):
            if not await self._call_back() and (taken := take()):
                return taken
        return []

    def read_to_end(self) -> AsyncIterator[Record]:
        """Iterate up to where each partition ends when the iteration starts."""
        return _Records(self, to_end=True)

    def __aiter__(self) -> AsyncIterator[Record]:
        """Iterate for ever, waiting for new records."""
        return _Records(self, to_end=False)

    async def seek(self, topic: str, partition: int, start: Start) -> None:
        """Go to "earliest", "latest", an offset, or the first record at or after a datetime."""
        await self._driver.run((await self._open()).seek(topic, partition, start))

    async def lag(self) -> dict[tuple[str, int], int]:
        """How many offsets lie between the position and the end, for each partition."""
        return await self._driver.run((await self._open()).lag())

    async def commit(self, offsets: Offsets = None) -> None:
        """Store the group's place, durably: after all that has been handed out, or as given.

        `offsets` is the last record that is done, or {(topic, partition): next_offset}.
        """
        await self._driver.run(in_group(await self._open(), "commit").commit(offsets))

    async def close(self) -> None:
        """Leave the group, without committing, and let go of the connection."""
        try:
            with contextlib.suppress(ClosedError):
                if self._made:
                    await self._driver.run(self._made.leave())
        finally:
            self._driver.close("the consumer is closed")

    async def __aenter__(self) -> Self:
        try:
            await self._open()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                self._core.announce_end()
                await self._call_back()
        finally:
            await self.close()


class _Records:
    """Not a generator, which an error or a cancellation would end as if it were complete."""

    def __init__(self, owner: Consumer, *, to_end: bool) -> None:
        self._owner = owner
        self._to_end = to_end
        self._ends: Ends | None = None
        self._chunk: Iterator[Record] = iter(())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Record:
        owner = self._owner
        while (record := next(self._chunk, None)) is None:
            core = owner._opened or await owner._open()
            if self._to_end and self._ends is None:
                self._ends = await owner._driver.run(core.ends())
            if not await owner._driver.run(core.wait(ends=self._ends)):
                raise StopAsyncIteration
            if not await owner._call_back():
                self._chunk = core.take()
        return record


class Admin:
    """Manages topics and groups. A call fails after `timeout` without an answer."""

    def __init__(
        self,
        url: Urls = DEFAULT_URL,
        *,
        timeout: float = admin.DEFAULT_TIMEOUT,
        key_file: KeyFile = None,
        broker_key_file: KeyFile = None,
    ) -> None:
        session = Session(url, keys=load_keys(key_file, broker_key_file))
        self._core = admin.AdminCore(session, timeout)
        self._groups = GroupAdminCore(session, self._core)
        self._driver = LoopDriver(session, session.advance)

    async def create_topic(
        self, topic: str, *, partitions: int = 1, exist_ok: bool = False, **settings: SettingValue
    ) -> None:
        """With `exist_ok`, raise only if the topic is there with other partitions or settings."""
        await self._driver.run(self._core.create_topic(topic, partitions, exist_ok, settings))

    async def alter_topic(self, topic: str, **settings: SettingValue) -> None:
        """Change settings. None puts one back to the broker's default."""
        await self._driver.run(self._core.alter_topic(topic, None, settings))

    async def add_partitions(self, topic: str, total: int) -> None:
        """Grow the topic to `total` partitions. Keys then map to other partitions than before."""
        await self._driver.run(self._core.alter_topic(topic, total, {}))

    async def delete_topic(self, topic: str) -> None:
        await self._driver.run(self._core.delete_topic(topic))

    async def delete_records(self, topic: str, partition: int, before_offset: int) -> None:
        """Remove the records below that offset. Readers that are behind it get a gap."""
        await self._driver.run(self._core.delete_records(topic, partition, before_offset))

    async def compact(self, topic: str) -> None:
        """Compact all that the topic holds now, and return when that is done."""
        await self._driver.run(self._core.compact(topic))

    async def list_topics(self) -> list[str]:
        return await self._driver.run(self._core.list_topics())

    async def describe_topic(self, topic: str) -> TopicDescription:
        return await self._driver.run(self._core.describe_topic(topic))

    async def offset_at(self, topic: str, partition: int, timestamp_ms: int) -> int | None:
        """The offset of the first record at or after that time, or None."""
        return await self._driver.run(self._core.offset_at(topic, partition, timestamp_ms))

    async def list_groups(self) -> list[str]:
        return await self._driver.run(self._groups.list_groups())

    async def describe_group(self, group: str) -> GroupDescription:
        """Its members, and its committed offset and lag in each partition."""
        return await self._driver.run(self._groups.describe_group(group))

    async def reset_group(
        self, group: str, to: Places, *, topics: Iterable[str] | None = None, dry_run: bool = False
    ) -> dict[tuple[str, int], int]:
        """Set the offsets of a group that has no members, and return them.

        `to` is whatever a consumer's `start` takes, or a mapping of (topic, partition) to that.
        """
        return await self._driver.run(self._groups.reset_group(group, to, topics, dry_run))

    async def delete_group(self, group: str) -> None:
        """Remove the offsets of a group that has no members."""
        await self._driver.run(self._groups.delete_group(group))

    async def list_transactions(self) -> list[TransactionDescription]:
        """Those that have not ended."""
        return await self._driver.run(self._groups.list_transactions())

    async def abort_transaction(self, transactional_id: str) -> None:
        """Abort its open transaction. The producer is told, and may begin another."""
        await self._driver.run(self._groups.abort_transaction(transactional_id))

    async def info(self) -> BrokerInfo:
        return await self._driver.run(self._core.info())

    async def close(self) -> None:
        self._driver.close("the admin client is closed")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
