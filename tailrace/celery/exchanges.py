"""AMQP's exchanges and queues, for one channel: what a declaration makes, and where a message goes.

| A message to | Goes to |
|---|---|
| A queue of tasks | That queue's own durable topic |
| A `*.pidbox` exchange, or the event exchange | An ephemeral topic, and from there to mailboxes |
| Another exchange | What the shared table of bindings says |
| The queue of an `rpc://` backend | The ephemeral topic of replies |
"""

import re
from typing import Any

from kombu.exceptions import OperationalError

from tailrace import InvalidArgumentError, Receipt, TailraceError
from tailrace.celery import messages, topics
from tailrace.celery.bindings import ExchangeBinding
from tailrace.celery.clients import SharedClients, shared_clients
from tailrace.celery.mailboxes import CeleryMailbox, record_key
from tailrace.celery.options import TransportOptions
from tailrace.celery.revokes import revoked_keys

EXCHANGE_TYPES = frozenset({"direct", "topic", "fanout"})
_RESULT_QUEUE = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
"""The `rpc://` backend names its queue with a UUID, and a worker knows nothing else of it."""


class ChannelExchanges:
    def __init__(self, options: TransportOptions, types: dict[str, str]) -> None:
        self._options = options
        self._types = types
        self._temporary: set[str] = set()
        self._mailboxes: dict[str, CeleryMailbox] = {}

    @property
    def _clients(self) -> SharedClients:
        return shared_clients(self._options)

    def _own_topic(self, exchange: str) -> str | None:
        """Return the ephemeral topic of an exchange that Celery itself uses."""
        if exchange.endswith(".pidbox"):
            return topics.REPLIES if exchange.startswith("reply.") else topics.BROADCASTS
        return topics.EVENTS if exchange == self._options.event_exchange else None

    # Declaring

    def declare_exchange(self, exchange: str, kind: str) -> None:
        if kind not in EXCHANGE_TYPES:
            raise InvalidArgumentError(
                f"the exchange {exchange!r} has the type {kind!r}; use direct, topic or fanout"
            )
        self._types[exchange] = kind

    def declare_queue(self, queue: str, *, is_temporary: bool) -> None:
        """A queue's binding says what kind it is, so its topic waits for that or for first use."""
        if is_temporary and _RESULT_QUEUE.fullmatch(queue):
            self._clients.open_result_mailbox(queue)
        elif is_temporary:
            self._temporary.add(queue)
        elif _RESULT_QUEUE.fullmatch(queue):
            self._clients.ensure_queue(queue)

    def binding(self, queue: str, exchange: str, routing_key: str) -> ExchangeBinding:
        return ExchangeBinding(exchange, self._types.get(exchange, "direct"), routing_key, queue)

    def bind(self, binding: ExchangeBinding) -> None:
        clients, queue = self._clients, binding.queue
        clients.close_result_mailbox(queue)
        if topic := self._own_topic(binding.exchange):
            self._bind_mailbox(topic, binding)
        elif queue not in self._temporary or binding.exchange_type == "direct":
            clients.ensure_queue(queue)
            clients.bindings.add(binding)
        elif binding.exchange_type == "fanout":
            self._bind_mailbox(topics.BROADCASTS, binding)
            clients.bindings.add(binding._replace(routing_key="", queue=""))
        else:
            raise InvalidArgumentError(
                f"the topic exchange {binding.exchange!r} cannot have the temporary queue "
                f"{queue!r}; if it carries Celery's events, name it in the option event_exchange"
            )

    def _bind_mailbox(self, topic: str, binding: ExchangeBinding) -> None:
        mailbox = self._mailboxes.setdefault(binding.queue, CeleryMailbox(binding.queue))
        self._clients.readers[topic].bind(mailbox, binding)

    def mailbox(self, queue: str) -> CeleryMailbox | None:
        return self._mailboxes.get(queue) or self._clients.result_mailboxes.get(queue)

    def close_mailbox(self, queue: str) -> bool:
        """Return whether the queue was a mailbox."""
        self._temporary.discard(queue)
        if mailbox := self._mailboxes.pop(queue, None):
            for reader in self._clients.readers.values():
                reader.unbind(mailbox)
        return bool(mailbox) or self._clients.close_result_mailbox(queue)

    def close(self) -> None:
        for queue in list(self._mailboxes):
            self.close_mailbox(queue)

    # Publishing

    def publish(self, message: dict[str, Any], exchange: str, routing_key: str) -> None:
        """Return once the broker has the message. An event does not wait, so no worker stalls."""
        clients, body = self._clients, messages.body_of(message)
        headers = [(messages.ENVELOPE, messages.envelope_of(message, exchange, routing_key))]
        queues, shared = self._destinations(message, exchange, routing_key)
        due_at = messages.due_time(message)
        receipts = [
            clients.producer.send(topic, body, headers=headers, deliver_at=due_at)
            for topic in list(map(clients.ensure_queue, queues))
        ]
        if self._own_topic(exchange) == topics.BROADCASTS and (keys := revoked_keys(message)):
            revokes = clients.ensure_revokes()
            receipts.append(clients.producer.send_many(revokes, [b""] * len(keys), keys=keys))
        if shared:
            topic, key = clients.ensure_ephemeral(shared), record_key(exchange, routing_key)
            receipts.append(clients.producer.send(topic, body, key=key, headers=headers))
        if shared != topics.EVENTS:
            _wait_for(receipts)

    def _destinations(
        self, message: dict[str, Any], exchange: str, routing_key: str
    ) -> tuple[set[str], str | None]:
        """Return the queues that get the message, and the ephemeral topic if one does."""
        if not exchange:
            is_result = "task" not in message["headers"] and _RESULT_QUEUE.fullmatch(routing_key)
            if is_result and not self._clients.is_known_queue(routing_key):
                return set(), topics.REPLIES
            return {routing_key}, None
        if topic := self._own_topic(exchange):
            return set(), topic
        bindings = self._clients.bindings.read()
        queues = {each.queue for each in bindings if each.matches(exchange, routing_key)}
        if not queues:
            raise OperationalError(
                f"no queue is bound to the exchange {exchange!r} for the routing key "
                f"{routing_key!r}; declare the queue, or start one of its workers"
            )
        return queues - {""}, topics.BROADCASTS if "" in queues else None


def _wait_for(receipts: list[Receipt]) -> None:
    for receipt in receipts:
        try:
            receipt.result()
        except TailraceError as error:
            if error.maybe_written or receipts[1:]:  # kombu would send it again, to run twice.
                raise OperationalError(f"the message may have been stored: {error}") from error
            raise
