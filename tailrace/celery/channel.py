"""kombu's channel: it hands messages to consumers, and turns their answers into settlements."""

import itertools
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from amqp.protocol import queue_declare_ok_t
from kombu.exceptions import ChannelError
from kombu.transport.base import StdChannel

from tailrace import QueueDescription, Record, UnknownQueueError, UnknownTopicError
from tailrace.celery import topics
from tailrace.celery.clients import SharedClients, shared_clients
from tailrace.celery.exchanges import ChannelExchanges
from tailrace.celery.feeds import PrefetchWindow, TaskFeed, TaskJob
from tailrace.celery.mailboxes import CeleryMailbox
from tailrace.celery.messages import CeleryMessage, log, message_of
from tailrace.celery.options import TransportOptions


class _ChannelConsumer(NamedTuple):
    source: TaskFeed | CeleryMailbox
    callback: Callable[[CeleryMessage], object]
    no_ack: bool


@dataclass(slots=True)
class _UnackedTask:
    message: CeleryMessage
    feed: TaskFeed
    job: TaskJob
    had_eta: bool


@dataclass(slots=True)
class _UnackedLetter:
    mailbox: CeleryMailbox
    record: Record[Any, Any]


class TailraceChannel(StdChannel):
    """kombu calls these methods as it calls those of an AMQP channel, with more arguments."""

    def __init__(self, connection: Any, options: TransportOptions, channel_id: int) -> None:
        self.connection = connection
        self.channel_id = channel_id
        self.closed = False
        self._options = options
        self._pid = os.getpid()
        self._ring: Callable[[], None] = connection.ring
        self._exchanges = ChannelExchanges(options, connection.exchange_types)
        self._window = PrefetchWindow()
        self._feeds: list[TaskFeed] = []
        self._polled: dict[str, TaskFeed] = {}
        self._consumers: dict[str, _ChannelConsumer] = {}
        self._tasks: dict[int, _UnackedTask] = {}
        self._letters: dict[int, _UnackedLetter] = {}
        self._tags = itertools.count(1)

    @property
    def _clients(self) -> SharedClients:
        return shared_clients(self._options)

    # Exchanges and queues

    def exchange_declare(self, exchange: str, **options: Any) -> None:
        self._exchanges.declare_exchange(exchange, options.get("type") or "direct")

    def exchange_delete(self, exchange: str, **_: Any) -> None:
        self._clients.bindings.remove(lambda binding: binding.exchange == exchange)

    def queue_declare(self, queue: str = "", passive: bool = False, **options: Any) -> Any:
        """Only a passive declaration counts the messages, since the broker has to read them."""
        if not passive:
            queue = queue or f"amq.gen-{uuid.uuid4()}"
            is_temporary = bool(options.get("auto_delete") or options.get("exclusive"))
            self._exchanges.declare_queue(queue, is_temporary=is_temporary)
            return queue_declare_ok_t(queue, 0, 0)
        if mailbox := self._exchanges.mailbox(queue):
            return queue_declare_ok_t(queue, len(mailbox.records), 0)
        if found := self._describe(queue):
            return queue_declare_ok_t(queue, found.ready, 0)
        raise ChannelError(f"NOT_FOUND - no queue {queue!r}", (50, 10), "queue_declare", "404")

    def _describe(self, queue: str) -> QueueDescription | None:
        with self._clients.admin() as admin:
            try:
                return admin.describe_queue(self._clients.queue_topic(queue), topics.GROUP)
            except (UnknownTopicError, UnknownQueueError):
                return None

    def queue_bind(self, queue: str, exchange: str, routing_key: str = "", **_: Any) -> None:
        self._exchanges.bind(self._exchanges.binding(queue, exchange, routing_key or ""))

    def queue_unbind(self, queue: str, exchange: str, routing_key: str = "", **_: Any) -> None:
        unwanted = queue, exchange, routing_key or ""
        self._clients.bindings.remove(lambda b: (b.queue, b.exchange, b.routing_key) == unwanted)
        self.connection.client.declared_entities.clear()

    def queue_purge(self, queue: str, **_: Any) -> int:
        if mailbox := self._exchanges.mailbox(queue):
            count = len(mailbox.records)
            mailbox.records.clear()
            return count
        with self._clients.admin() as admin:
            try:
                return admin.purge_queue(self._clients.queue_topic(queue), topics.GROUP)
            except (UnknownTopicError, UnknownQueueError):
                return 0

    def queue_delete(self, queue: str, if_empty: bool = False, **_: Any) -> None:
        self.connection.client.declared_entities.clear()
        if self._exchanges.close_mailbox(queue):
            return
        found = self._describe(queue) if if_empty else None
        if not (found and found.ready + found.delayed + found.in_flight):
            self._clients.delete_queue(queue)

    def after_reply_message_received(self, queue: str) -> None:
        self._exchanges.close_mailbox(queue)
        if self.connection:  # kombu declares a durable reply queue only once for a connection.
            self.connection.client.declared_entities.clear()

    # Publishing

    def prepare_message(
        self,
        body: Any,
        priority: int | None = None,
        content_type: str | None = None,
        content_encoding: str | None = None,
        headers: dict[str, Any] | None = None,
        properties: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        return {
            "body": body,
            "content_type": content_type,
            "content_encoding": content_encoding,
            "headers": headers or {},
            "properties": {"priority": priority or 0, **(properties or {})},
        }

    def basic_publish(
        self, message: dict[str, Any], exchange: str = "", routing_key: str = "", **_: Any
    ) -> None:
        self._exchanges.publish(message, exchange or "", routing_key or "")

    # Consuming

    def basic_qos(
        self, prefetch_size: int = 0, prefetch_count: int = 0, apply_global: bool = False
    ) -> None:
        self._window.resize(prefetch_count)
        self._ring()

    def basic_consume(
        self,
        queue: str,
        no_ack: bool,
        callback: Callable[[CeleryMessage], object],
        consumer_tag: str,
        **_: Any,
    ) -> str:
        if mailbox := self._exchanges.mailbox(queue):
            self._consumers[consumer_tag] = _ChannelConsumer(mailbox, callback, no_ack)
            mailbox.on_record = self._ring
            self._ring()
        else:
            feed = self._open_feed(queue)
            self._consumers[consumer_tag] = _ChannelConsumer(feed, callback, no_ack)
            feed.start(self._ring)
        return consumer_tag

    def _open_feed(self, queue: str) -> TaskFeed:
        for spent in [feed for feed in self._feeds if feed.is_stopped and not feed.held]:
            self._feeds.remove(spent)
            spent.close()
        clients = self._clients
        self._feeds.append(
            feed := TaskFeed(clients.open_queue(queue), self._window, clients.revokes)
        )
        return feed

    def basic_cancel(self, consumer_tag: str) -> None:
        consumer = self._consumers.pop(consumer_tag, None)
        if consumer is None or self._pid != os.getpid():
            return
        if isinstance(consumer.source, TaskFeed):
            consumer.source.stop()
        else:
            consumer.source.on_record = None

    def basic_get(self, queue: str, no_ack: bool = False, **_: Any) -> CeleryMessage | None:
        if mailbox := self._exchanges.mailbox(queue):
            return self._next_letter(mailbox, no_ack)
        if queue not in self._polled:
            self._polled[queue] = self._open_feed(queue)
        feed = self._polled[queue]
        return self._next_task(feed, feed.take_now, no_ack)

    def deliver_one(self) -> bool:
        """Give one message to its consumer, and return whether there was one."""
        for tag, consumer in list(self._consumers.items()):
            source, callback, no_ack = consumer
            if isinstance(source, TaskFeed):
                message = self._next_task(source, source.next_job, no_ack)
            elif no_ack or not 0 < self._window.limit <= len(self._letters):
                message = self._next_letter(source, no_ack)
            else:
                continue
            if message:
                if self._consumers.pop(tag, None):
                    self._consumers[tag] = consumer  # The others come first next time.
                callback(message)
                return True
        return False

    def _next_task(
        self, feed: TaskFeed, next_job: Callable[[], TaskJob | None], no_ack: bool
    ) -> CeleryMessage | None:
        while job := next_job():
            try:
                message = message_of(job, self, next(self._tags), job.attempt)
            except ValueError as error:
                log.error("%s; it becomes a dead letter", error)
                feed.settle(job.reject, error)
                continue
            feed.revokes.remind_worker(message, job.timestamp_ms)
            if no_ack:
                feed.settle(job.ack)
            else:
                had_eta = bool(message.headers.get("eta"))
                self._tasks[message.delivery_tag] = _UnackedTask(message, feed, job, had_eta)
                if had_eta:
                    self._window.count_due(1)
            return message
        return None

    def _next_letter(self, mailbox: CeleryMailbox, no_ack: bool) -> CeleryMessage | None:
        while True:
            try:
                record = mailbox.records.popleft()
                message = message_of(record, self, next(self._tags), 1)
            except IndexError:
                return None
            except ValueError as error:
                log.error("%s; it is dropped", error)
                continue
            if not no_ack:
                self._letters[message.delivery_tag] = _UnackedLetter(mailbox, record)
            return message

    # Settling

    def _pop_task(self, tag: int) -> _UnackedTask | None:
        if (task := self._tasks.pop(tag, None)) and task.had_eta:
            self._window.count_due(-1)
        return task

    def basic_ack(self, delivery_tag: int, multiple: bool = False) -> None:
        earlier = (
            [tag for tag in (*self._tasks, *self._letters) if tag < delivery_tag]
            if multiple
            else []
        )
        for tag in (*earlier, delivery_tag):
            if (task := self._pop_task(tag)) is None:
                self._settle_letter(tag, requeue=False)
            elif error := _decode_error(task.message):
                task.feed.settle(task.job.reject, error)
            else:
                task.feed.settle(task.job.ack)

    def basic_reject(self, delivery_tag: int, requeue: bool = False) -> None:
        if (task := self._pop_task(delivery_tag)) is None:
            self._settle_letter(delivery_tag, requeue=requeue)
            return
        feed, job, headers = task.feed, task.job, task.message.headers
        if not requeue or job.attempt >= self._options.max_attempts:
            names = headers.get("task"), headers.get("id"), job.attempt
            log.warning("the task %s[%s] becomes a dead letter, in attempt %d", *names)
        if requeue:
            feed.settle(job.retry, 0, error="the worker has requeued the task too often")
        else:
            feed.settle(
                job.reject, _decode_error(task.message) or "the worker has rejected the task"
            )

    def _settle_letter(self, tag: int, *, requeue: bool) -> None:
        if letter := self._letters.pop(tag, None):
            if requeue:
                letter.mailbox.put(letter.record)
            self._ring()
        elif self.closed:
            log.warning("a task ended after its channel was closed, and may run again")

    def basic_recover(self, requeue: bool = True) -> None:
        """Give back every unacknowledged message, with no attempt used."""
        for task in filter(None, map(self._pop_task, list(self._tasks))):
            task.feed.settle(task.job.release)
        for tag in list(self._letters):
            self._settle_letter(tag, requeue=True)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        if self._pid == os.getpid():  # In a forked child, all of this is the parent's.
            for tag in list(self._consumers):
                self.basic_cancel(tag)
            self.basic_recover()
            self._exchanges.close()
            while self._feeds:
                self._feeds.pop().close()
        self.connection.close_channel(self)
        self.connection = None


def _decode_error(message: CeleryMessage) -> Exception | None:
    return message.errors[0][1] if message.errors else message.decode_error
