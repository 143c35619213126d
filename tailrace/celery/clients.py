"""The clients that all of a process's kombu connections to one broker share."""

import contextlib
import functools
import os
import threading
from typing import Any

from tailrace import (
    Admin,
    Consumer,
    Gap,
    Producer,
    Queue,
    TopicExistsError,
    UnknownTopicError,
)
from tailrace.celery import topics
from tailrace.celery.bindings import BindingTable, ExchangeBinding
from tailrace.celery.mailboxes import CeleryMailbox, MailboxReader
from tailrace.celery.messages import log
from tailrace.celery.options import TransportOptions
from tailrace.celery.revokes import MAX_REVOKES, RETENTION_BYTES, RevokeTable

_MAX_RESULT_MAILBOXES = 1000
_MAX_KNOWN_TOPICS = 10_000


class SharedClients:
    def __init__(self, options: TransportOptions) -> None:
        self.options = options
        self.producer = Producer(
            list(options.urls), delivery_timeout=options.timeout, **options.keys
        )
        self.bindings = BindingTable(
            self.topic(topics.BINDINGS), self.producer, self._read_bindings
        )
        self.revokes = RevokeTable(self._read_revokes)
        self.readers = {
            name: MailboxReader(self.topic(name), functools.partial(self._read_new, name))
            for name in (topics.BROADCASTS, topics.EVENTS, topics.REPLIES)
        }
        self.result_mailboxes: dict[str, CeleryMailbox] = {}
        """The `rpc://` backend declares its queue on one connection, and reads it on others."""
        self._known: set[str] = set()
        self._lock = threading.RLock()

    def topic(self, name: str) -> str:
        return f"{self.options.prefix}.{name}"

    def admin(self, timeout: float | None = None) -> Admin:
        options = self.options
        return Admin(list(options.urls), timeout=timeout or options.timeout, **options.keys)

    # Queues of tasks

    def queue_topic(self, queue: str) -> str:
        return topics.queue_topic(self.options.prefix, queue)

    def open_queue(self, queue: str) -> Queue[Any, Any]:
        options = self.options
        return Queue(
            list(options.urls),
            self.queue_topic(queue),
            group=topics.GROUP,
            lease=options.lease,
            max_attempts=options.max_attempts,
            on_gap=_log_lost_tasks,
            timeout=options.timeout,
            **options.keys,
        )

    def ensure_queue(self, queue: str) -> str:
        """Return the queue's topic. Only a queue that exists keeps its tasks from retention."""
        if (topic := self.queue_topic(queue)) not in self._known:
            self.open_queue(queue).close()
            self._note(topic)
        return topic

    def is_known_queue(self, queue: str) -> bool:
        return self.queue_topic(queue) in self._known

    def delete_queue(self, queue: str) -> None:
        self._known.discard(topic := self.queue_topic(queue))
        self.bindings.remove(lambda binding: binding.queue == queue)
        with self.admin() as admin, contextlib.suppress(UnknownTopicError):
            admin.delete_topic(topic)

    def _note(self, topic: str) -> None:
        if len(self._known) >= _MAX_KNOWN_TOPICS:
            self._known.clear()
        self._known.add(topic)

    # The shared topics

    def ensure_ephemeral(self, name: str) -> str:
        if (topic := self.topic(name)) not in self._known:
            size = self.options.buffer_bytes
            self._create(topic, cleanup_policy="ephemeral", ephemeral_buffer_bytes=size)
            self._note(topic)
        return topic

    def _create(self, topic: str, **settings: Any) -> None:
        """A topic that exists keeps its settings, and then needs no right to create it."""
        with self.admin() as admin:
            try:
                admin.describe_topic(topic)
            except UnknownTopicError:
                with contextlib.suppress(TopicExistsError):
                    admin.create_topic(topic, **settings)

    def _read_new(self, name: str) -> Consumer[Any, Any]:
        self._known.discard(self.topic(name))
        return self._consumer(self.ensure_ephemeral(name), start="latest", on_gap=_log_missed)

    def _read_bindings(self) -> Consumer[Any, Any]:
        self._create(topic := self.topic(topics.BINDINGS), cleanup_policy="compact")
        return self._consumer(topic)

    def ensure_revokes(self) -> str:
        """Look each time, since a send would make a deleted topic again, with a time limit."""
        limits = {"retention_ms": -1, "retention_bytes": RETENTION_BYTES}
        self._create(topic := self.topic(topics.REVOKES), cleanup_policy="delete", **limits)
        return topic

    def _read_revokes(self) -> Consumer[Any, Any]:
        return self._consumer(self.ensure_revokes(), start=-MAX_REVOKES, on_gap=_log_missed)

    def _consumer(self, topic: str, **more: Any) -> Consumer[Any, Any]:
        options = self.options
        return Consumer(list(options.urls), topic, timeout=options.timeout, **options.keys, **more)

    # Results

    def open_result_mailbox(self, name: str) -> None:
        with self._lock:
            mailboxes = self.result_mailboxes
            if (mailbox := mailboxes.pop(name, None)) is None:
                binding = ExchangeBinding("", "direct", name, name)
                self.readers[topics.REPLIES].bind(mailbox := CeleryMailbox(name), binding)
            mailboxes[name] = mailbox  # The one that was declared longest ago comes first.
            if len(mailboxes) > _MAX_RESULT_MAILBOXES:
                oldest = next(each for each in mailboxes.values() if not each.on_record)
                if oldest.records:
                    log.warning("the unread results in the queue %r are dropped", oldest.name)
                self.close_result_mailbox(oldest.name)

    def close_result_mailbox(self, name: str) -> bool:
        with self._lock:
            if mailbox := self.result_mailboxes.pop(name, None):
                self.readers[topics.REPLIES].unbind(mailbox)
            return mailbox is not None


def _log_lost_tasks(gap: Gap) -> None:
    log.error("tasks were removed before they ran: %s", gap)


def _log_missed(gap: Gap) -> None:
    log.warning("commands, replies or events may have been missed: %s", gap)


def shared_clients(options: TransportOptions) -> SharedClients:
    """A forked child gets clients of its own, since it has none of its parent's threads."""
    with _locks.setdefault(pid := os.getpid(), threading.RLock()):
        return _clients_of(pid, options)


_locks: dict[int, threading.RLock] = {}


@functools.lru_cache(maxsize=64)
def _clients_of(pid: int, options: TransportOptions) -> SharedClients:
    return SharedClients(options)
