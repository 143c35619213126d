"""The blocking clients, for threads and for gevent. `tailrace.aio` mirrors them."""

import atexit
import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from types import TracebackType
from typing import Self

from tailrace._batch import RecordBatch
from tailrace._client import admin, consumer, membership, producer
from tailrace._client.consumer import Ends, Item
from tailrace._client.enlistment import Enlistment
from tailrace._client.group_admin import GroupAdminCore, Places
from tailrace._client.group_consumer import Offsets, in_group, make_core
from tailrace._client.keys import KeyFile, load_keys
from tailrace._client.session import Session, Urls
from tailrace._client.thread_driver import ThreadDriver
from tailrace._errors import ClosedError, TailraceError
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

_TICK_SECONDS = (0.001, 0.005)
_HEARTBEAT_TICK_SECONDS = 0.1
_log = logging.getLogger("tailrace")


class Receipt(producer.BaseReceipt, gc=False, eq=False):
    """Stands for the outcome of a `send` or a `send_many`."""

    def result(self, timeout: float | None = None) -> Ack:
        """Send at once, wait for the broker, and return where the record is. Raise if it failed."""
        if not self.done():
            owner: Producer = self._stage.producer
            try:
                owner._driver.run(owner._core.wait(self, timeout))
            except ClosedError as closed:
                return producer.result_of(self, closed)
        return producer.result_of(self)


class Producer:
    """Sends records in batches, in order for each partition. Threads may share one."""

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
        options = producer.ProducerOptions(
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
        self._driver = ThreadDriver(self._session, lambda: self._core.advance())
        self._core: producer.ProducerCore[Receipt] = producer.ProducerCore(
            self._session, options, self, Receipt, self._driver.nudge
        )
        self._driver.on_interrupt = self._core.interrupted
        try:
            self._driver.run(self._core.open())
        except BaseException:
            self._driver.close("the producer is closed")
            raise
        self._driver.start_ticking(sorted((linger, *_TICK_SECONDS))[1])
        atexit.register(self._close_briefly)

    def send(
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
        receipt = self._core.try_send(topic, value, key, headers, timestamp_ms, partition)
        if receipt is None:
            return self._driver.run(
                self._core.send(topic, value, key, headers, timestamp_ms, partition)
            )
        return receipt

    def send_many(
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
        return self._driver.run(
            self._core.send_many(topic, values, keys, headers, timestamps_ms, partition)
        )

    @contextlib.contextmanager
    def transaction(self, consumer: "Consumer | None" = None) -> Iterator[None]:
        """Commit all that is sent in the block, with the consumer's positions, or else none of it.

        An exception aborts, and takes the consumer back to its last commit.
        """
        transactor = self._core.transactor
        with Enlistment(consumer) as reader:
            self._driver.run(transactor.begin())
            try:
                yield
                self._driver.run(transactor.commit(reader.offsets()))
            except BaseException as cause:
                if not self._session.closed:
                    self._driver.run(transactor.abort(cause))
                raise

    def flush(self, timeout: float | None = None) -> None:
        """Wait for all records sent so far. Raise, once, if any failed since the last flush."""
        self._driver.run(self._core.flush(timeout))

    def close(self, timeout: float | None = None) -> None:
        """Flush, and let go of the connection. What `timeout` leaves unacknowledged fails."""
        if self._session.closed:
            return
        try:
            self.flush(timeout)
        finally:
            atexit.unregister(self._close_briefly)
            self._driver.close("the producer is closed", self._core.abandon)
        self._core.raise_failure()  # Of what other threads sent during the flush.

    def _close_briefly(self) -> None:
        try:
            self.close(producer.INTERRUPTED_FLUSH_SECONDS)
        except TailraceError as error:
            _log.error(producer.ENDED_EARLY, error)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if kind is KeyboardInterrupt:
            self._close_briefly()
        else:
            self.close()


class Consumer(consumer.Positions):
    """Reads partitions in order. For one thread at a time, but any may close it."""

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
        options = consumer.ConsumerOptions(
            topics, assign, start, fetch_bytes, on_gap, timeout, isolation, joining
        )
        self._session = Session(url, keys=load_keys(key_file, broker_key_file))
        self._driver: ThreadDriver = ThreadDriver(self._session, lambda: self._core.advance())
        self._core = make_core(self._session, options)
        try:
            self._driver.run(self._core.open())
        except BaseException:
            self.close()
            raise
        if joining and not options.picks_partitions:
            interval = membership.heartbeat_seconds(joining.session_timeout_ms)
            self._driver.start_ticking(min(interval / 4, _HEARTBEAT_TICK_SECONDS))
            atexit.register(self.close)

    def _call_back(self) -> bool:
        """Run the callbacks that are due, outside the lock. Return whether any was."""
        calls = self._core.calls
        due = bool(calls)
        while calls:
            calls.popleft()()
        return due

    def poll(self, timeout: float = 1.0, max_records: int | None = None) -> list[Record]:
        """Return the records that are ready. Empty means the broker had none for `timeout`."""
        deadline = self._core.deadline(timeout, max_records)
        return self._poll(deadline, lambda: self._core.take_list(max_records))

    def poll_batches(self, timeout: float = 1.0) -> list[RecordBatch]:
        """Like `poll`, but by column, which is several times faster."""
        return self._poll(self._core.deadline(timeout, None), self._core.take_batches)

    def _poll(self, deadline: float, take: Callable[[], list[Item]]) -> list[Item]:
        while self._driver.run(self._core.wait(deadline)):
            if not self._call_back() and (taken := self._driver.call(take)):
                return taken
        return []

    def read_to_end(self) -> Iterator[Record]:
        """Iterate up to where each partition ends now."""
        return chain.from_iterable(self._chunks(self._driver.run(self._core.ends())))

    def __iter__(self) -> Iterator[Record]:
        """Iterate for ever, waiting for new records."""
        return chain.from_iterable(self._chunks(None))

    def _chunks(self, ends: Ends | None) -> Iterator[Iterator[Record]]:
        while True:
            try:
                if not self._driver.run(self._core.wait(ends=ends)):
                    return
                if self._call_back():
                    continue
                chunk = self._driver.call(self._core.take)
            except BaseException as error:  # noqa: BLE001
                # Raised here, it would end the iteration, which would then look complete.
                chunk = _raising(error)
            yield chunk

    def seek(self, topic: str, partition: int, start: Start) -> None:
        """Go to "earliest", "latest", an offset, or the first record at or after a datetime."""
        self._driver.run(self._core.seek(topic, partition, start))

    def lag(self) -> dict[tuple[str, int], int]:
        """How many offsets lie between the position and the end, for each partition."""
        return self._driver.run(self._core.lag())

    def commit(self, offsets: Offsets = None) -> None:
        """Store the group's place, durably: after all that has been handed out, or as given.

        `offsets` is the last record that is done, or {(topic, partition): next_offset}.
        """
        self._driver.run(in_group(self._core, "commit").commit(offsets))

    def close(self) -> None:
        """Leave the group, without committing, and let go of the connection."""
        atexit.unregister(self.close)
        try:
            with contextlib.suppress(ClosedError):
                self._driver.run(self._core.leave())
        finally:
            self._driver.close("the consumer is closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                self._driver.call(self._core.announce_end)
                self._call_back()
        finally:
            self.close()


class Admin:
    """Manages topics and groups. Threads may share one. A call waits `timeout` for an answer."""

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
        self._driver = ThreadDriver(session, session.advance)

    def create_topic(
        self, topic: str, *, partitions: int = 1, exist_ok: bool = False, **settings: SettingValue
    ) -> None:
        """With `exist_ok`, raise only if the topic is there with other partitions or settings."""
        self._driver.run(self._core.create_topic(topic, partitions, exist_ok, settings))

    def alter_topic(self, topic: str, **settings: SettingValue) -> None:
        """Change settings. None puts one back to the broker's default."""
        self._driver.run(self._core.alter_topic(topic, None, settings))

    def add_partitions(self, topic: str, total: int) -> None:
        """Grow the topic to `total` partitions. Keys then map to other partitions than before."""
        self._driver.run(self._core.alter_topic(topic, total, {}))

    def delete_topic(self, topic: str) -> None:
        self._driver.run(self._core.delete_topic(topic))

    def delete_records(self, topic: str, partition: int, before_offset: int) -> None:
        """Remove the records below that offset. Readers that are behind it get a gap."""
        self._driver.run(self._core.delete_records(topic, partition, before_offset))

    def compact(self, topic: str) -> None:
        """Compact all that the topic holds now, and return when that is done."""
        self._driver.run(self._core.compact(topic))

    def list_topics(self) -> list[str]:
        return self._driver.run(self._core.list_topics())

    def describe_topic(self, topic: str) -> TopicDescription:
        return self._driver.run(self._core.describe_topic(topic))

    def offset_at(self, topic: str, partition: int, timestamp_ms: int) -> int | None:
        """The offset of the first record at or after that time, or None."""
        return self._driver.run(self._core.offset_at(topic, partition, timestamp_ms))

    def list_groups(self) -> list[str]:
        return self._driver.run(self._groups.list_groups())

    def describe_group(self, group: str) -> GroupDescription:
        """Its members, and its committed offset and lag in each partition."""
        return self._driver.run(self._groups.describe_group(group))

    def reset_group(
        self, group: str, to: Places, *, topics: Iterable[str] | None = None, dry_run: bool = False
    ) -> dict[tuple[str, int], int]:
        """Set the offsets of a group that has no members, and return them.

        `to` is whatever a consumer's `start` takes, or a mapping of (topic, partition) to that.
        """
        return self._driver.run(self._groups.reset_group(group, to, topics, dry_run))

    def delete_group(self, group: str) -> None:
        """Remove the offsets of a group that has no members."""
        self._driver.run(self._groups.delete_group(group))

    def list_transactions(self) -> list[TransactionDescription]:
        """Those that have not ended."""
        return self._driver.run(self._groups.list_transactions())

    def abort_transaction(self, transactional_id: str) -> None:
        """Abort its open transaction. The producer is told, and may begin another."""
        self._driver.run(self._groups.abort_transaction(transactional_id))

    def info(self) -> BrokerInfo:
        return self._driver.run(self._core.info())

    def close(self) -> None:
        self._driver.close("the admin client is closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _raising(error: BaseException) -> Iterator[Record]:
    yield from ()
    raise error
