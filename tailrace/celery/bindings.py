"""Which queues are bound to which exchanges. A compacted topic shares that between processes."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from tailrace import Consumer, Producer, Record
from tailrace.celery.messages import log
from tailrace.celery.topic_table import TopicTable

_WILDCARDS = {"*": r"\.[^.]*", "#": r"(?:\.[^.]*)*"}


class ExchangeBinding(NamedTuple):
    exchange: str
    exchange_type: str
    routing_key: str
    queue: str
    """An empty name stands for every mailbox that is bound to the exchange."""

    def matches(self, exchange: str, routing_key: str) -> bool:
        if exchange != self.exchange:
            return False
        if self.exchange_type == "topic":
            return bool(_pattern(self.routing_key).fullmatch(f".{routing_key}"))
        return self.exchange_type == "fanout" or routing_key == self.routing_key


@functools.lru_cache(maxsize=1024)
def _pattern(binding_key: str) -> re.Pattern[str]:
    words = binding_key.split(".")
    return re.compile("".join(_WILDCARDS.get(word) or rf"\.{re.escape(word)}" for word in words))


class BindingTable(TopicTable):
    """A record's key is a binding, and a tombstone removes it."""

    def __init__(
        self, topic: str, producer: Producer, open_consumer: Callable[[], Consumer[Any, Any]]
    ) -> None:
        super().__init__(open_consumer)
        self._topic = topic
        self._producer = producer
        self._bindings: set[ExchangeBinding] = set()

    def read(self) -> set[ExchangeBinding]:
        """Return the bindings that the broker has now."""
        with self._lock:
            self._catch_up()
            return set(self._bindings)

    def _clear(self) -> None:
        self._bindings = set()

    def _apply(self, record: Record[Any, Any]) -> None:
        try:
            binding = msgspec.json.decode(record.key or b"", type=ExchangeBinding)
        except msgspec.DecodeError as error:
            log.error("offset %d of %r is no binding: %s", record.offset, self._topic, error)
        else:
            (self._bindings.discard if record.value is None else self._bindings.add)(binding)

    def add(self, binding: ExchangeBinding) -> None:
        if binding not in self.read():
            self._write(binding, b"")

    def remove(self, is_unwanted: Callable[[ExchangeBinding], bool]) -> None:
        for binding in filter(is_unwanted, self.read()):
            self._write(binding, None)

    def _write(self, binding: ExchangeBinding, value: bytes | None) -> None:
        self._producer.send(self._topic, value, key=msgspec.json.encode(binding)).result()
