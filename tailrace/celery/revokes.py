"""Keeps Celery's revokes in a topic, since a worker forgets them sooner than a task may be due.

A record's key is a task's id, and its timestamp is the time of the revoke.
"""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from kombu import serialization
from kombu.utils.functional import maybe_list

from tailrace import Consumer, Record
from tailrace.celery.topic_table import TopicTable

MAX_REVOKES = 100_000
RETENTION_BYTES = 32 * 2**20
"""This holds that many revokes, even if each is a batch of its own."""
_STALE_SECONDS = 1.0
"""A revoke that is newer than this reaches a running worker as a command."""


def revoked_ids(message: dict[str, Any]) -> list[str]:
    """Return the tasks that a command of this process revokes on every worker."""
    command = serialization.loads(
        message["body"], message["content_type"], message["content_encoding"], force=True
    )
    if command.get("method") != "revoke" or command.get("destination") or command.get("pattern"):
        return []
    return list(map(str, maybe_list(command["arguments"].get("task_id")) or ()))


class RevokeTable(TopicTable):
    def __init__(self, open_consumer: Callable[[], Consumer[Any, Any]]) -> None:
        super().__init__(open_consumer)
        self._times_ms = OrderedDict[bytes | None, int]()
        self._stale_at = 0.0

    def refresh(self) -> None:
        with self._lock:
            if (now := time.monotonic()) >= self._stale_at:
                self._catch_up()
                self._stale_at = now + _STALE_SECONDS

    def _clear(self) -> None:
        self._times_ms.clear()

    def _apply(self, record: Record[Any, Any]) -> None:
        self._times_ms[record.key] = record.timestamp_ms
        self._times_ms.move_to_end(record.key)
        if len(self._times_ms) > MAX_REVOKES:
            self._times_ms.popitem(last=False)

    def remind_worker(self, task_id: object, task: Record[Any, Any]) -> None:
        """Have Celery discard a revoked task. One that was sent after the revoke is a new task."""
        revoked_ms = self._times_ms.get(str(task_id).encode(errors="replace"))
        if revoked_ms is not None and task.timestamp_ms <= revoked_ms:
            from celery.worker import state

            state.revoked.add(task_id)
