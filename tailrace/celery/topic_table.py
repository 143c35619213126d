"""State that processes share through a topic, and that each builds from its records."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from tailrace import Consumer, LogRewoundError, Record, TailraceError, UnknownTopicError


class TopicTable(ABC):
    """Threads may share a table."""

    def __init__(self, open_consumer: Callable[[], Consumer[Any, Any]]) -> None:
        self._open_consumer = open_consumer
        self._consumer: Consumer[Any, Any] | None = None
        self._lock = threading.Lock()

    @abstractmethod
    def _clear(self) -> None:
        """Forget all records, since the topic is about to be read from its start."""

    @abstractmethod
    def _apply(self, record: Record[Any, Any]) -> None:
        """Take in the topic's next record."""

    def _catch_up(self) -> None:
        """The caller holds the lock."""
        try:
            self._read_to_end()
        except (UnknownTopicError, LogRewoundError):  # It has been deleted, or restored.
            self._read_to_end()

    def _read_to_end(self) -> None:
        if self._consumer is None:
            self._consumer = self._open_consumer()
            self._clear()
        try:
            for record in self._consumer.read_to_end():
                self._apply(record)
        except TailraceError as error:
            if not error.retriable:
                consumer, self._consumer = self._consumer, None
                consumer.close()
            raise
