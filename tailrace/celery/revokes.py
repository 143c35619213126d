"""Keeps Celery's revokes in a topic, since a worker forgets them sooner than a task may be due.

A record's key is JSON: a task's id, or a stamp's name and value. Its timestamp is the revoke's.
"""

import math
import re
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from kombu import serialization
from kombu.utils import json
from kombu.utils.functional import maybe_list

from tailrace import Consumer, Record
from tailrace.celery.messages import CeleryMessage
from tailrace.celery.topic_table import TopicTable

MAX_REVOKES = 100_000
RETENTION_BYTES = 32 * 2**20
"""This holds that many revokes, even if each is a batch of its own."""
_STALE_SECONDS = 1.0
"""A revoke that is newer than this reaches a running worker as a command."""
_RANDOM_ID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")
"""Celery makes such ids. A chain's later step may be sent with one long after its revoke."""
_REUSED_AFTER_MS = 3 * 3600 * 1000
"""Any other id, or a stamp, is free for new tasks once a worker would have forgotten its revoke."""


def _keys_of(task_ids: object, stamps: dict[str, Any]) -> list[bytes]:
    stamped = [[name, each] for name, some in stamps.items() for each in maybe_list(some) or ()]
    return [json.dumps(each).encode() for each in (*(maybe_list(task_ids) or ()), *stamped)]


def revoked_keys(message: dict[str, Any]) -> list[bytes]:
    """Return what a command of this process revokes on every worker."""
    command = serialization.loads(
        message["body"], message["content_type"], message["content_encoding"], force=True
    )
    if command.get("destination") or command.get("pattern"):
        return []
    if command.get("method") == "revoke":
        return _keys_of(command["arguments"].get("task_id"), {})
    if command.get("method") == "revoke_by_stamped_headers":
        if isinstance(stamps := command["arguments"]["headers"], list):  # From the command line.
            stamps = dict(each.split("=")[:2] for each in stamps)
        return _keys_of(None, stamps)
    return []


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

    def remind_worker(self, message: CeleryMessage, sent_ms: int) -> None:
        """Have Celery discard the task if it is revoked."""
        task_id = message.headers.get("id") or message.properties.get("correlation_id")
        if not (self._times_ms and isinstance(task_id, str)):
            return
        stamps = message.headers.get("stamps")
        own, *stamped = _keys_of(task_id, stamps if isinstance(stamps, dict) else {})
        revoked_ms = max(self._times_ms.get(key, -math.inf) for key in (own, *stamped))
        is_unique = own in self._times_ms and _RANDOM_ID.fullmatch(task_id)
        if is_unique or sent_ms <= revoked_ms + _REUSED_AFTER_MS:
            from celery.worker import state

            state.revoked.add(task_id)
