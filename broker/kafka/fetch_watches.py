"""Tells a fetch session which of its partitions have to be read, by a subscription at each worker.

These subscriptions push no records, only the names of the partitions that have changed. A Kafka
client chooses the offsets and the limits of each fetch, so the gateway reads nothing ahead of it.
"""

import asyncio
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol
from uuid import UUID

from tailrace._protocol import wire
from tailrace._protocol.limits import PUSH_COST_BYTES
from tailrace.broker.front.front import STRAGGLER_SECONDS
from tailrace.workers.api import link
from tailrace.workers.api.kafka import Envelope

Key = tuple[str | UUID | None, int]
"""A topic's name or id, as the client gives it, and a partition."""

_PUSHES_AHEAD = 2
"""One push for the changes before a fetch, and one to wake it. An absent client gets no more."""


class WatchCaller(Protocol):
    """What the subscriptions need of their connection's `Caller`."""

    def start(
        self, request: link.Request, *, on_push: Callable[[wire.Pushed], None] | None = None
    ) -> tuple[int, asyncio.Future[Any]]: ...
    def cut_short(self, request_id: int) -> None: ...


@dataclass(eq=False)
class _Watch:
    """One subscription. Its first push names all of its partitions."""

    caller: WatchCaller
    worker: int
    keys: dict[tuple[str, int], Key]
    request_id: int = 0
    spent_pushes: int = 0
    renewal: asyncio.Future[Any] | None = None
    """The last `AddCredit`, until it is answered."""


class Watches:
    def __init__(self) -> None:
        self.due: set[Key] = set()
        """The partitions that the next read has to include."""
        self.was_cut_off = False
        """A subscription has ended since `renew`. The client may have gone, or the broker stops."""
        self._by_worker: dict[int, _Watch] = {}
        self._watched: set[Key] = set()
        self._on_news: Callable[[], None] | None = None

    def __len__(self) -> int:
        return len(self._watched)

    def __contains__(self, key: Key) -> bool:
        return key in self._watched

    def subscribe(
        self, caller: WatchCaller, worker: int, parts: Mapping[Key, wire.ReadPart]
    ) -> None:
        """Watch these partitions, in place of the worker's present ones."""
        if old := self._by_worker.get(worker):
            self._end(old)
        watch = _Watch(caller, worker, {(p.topic, p.partition): key for key, p in parts.items()})
        self._by_worker[worker] = watch
        self._watched.update(parts)
        request = wire.Subscribe(list(parts.values()), _PUSHES_AHEAD * PUSH_COST_BYTES)
        watch.request_id, ending = caller.start(
            Envelope(request, names_only=True), on_push=functools.partial(self._on_push, watch)
        )
        ending.add_done_callback(lambda _: self._on_end(watch))

    def close(self) -> None:
        for watch in list(self._by_worker.values()):
            self._end(watch)

    async def renew(self) -> None:
        """Learn of all that has changed until now, except from a worker that is late."""
        self.was_cut_off = False
        for watch in self._by_worker.values():
            if not watch.renewal:
                self._add_credit(watch)
        if renewals := self.renewals():
            await asyncio.wait(renewals, timeout=STRAGGLER_SECONDS)

    def renewals(self) -> list[asyncio.Future[Any]]:
        return [watch.renewal for watch in self._by_worker.values() if watch.renewal]

    def _add_credit(self, watch: _Watch) -> None:
        request = wire.AddCredit(watch.request_id, watch.spent_pushes * PUSH_COST_BYTES)
        watch.spent_pushes, watch.renewal = 0, watch.caller.start(request)[1]
        watch.renewal.add_done_callback(functools.partial(self._on_credited, watch))

    def _on_credited(self, watch: _Watch, renewal: asyncio.Future[Any]) -> None:
        watch.renewal = None
        if isinstance(renewal.result()[0], wire.Error):
            self._on_end(watch)
        else:
            self._tell()

    def _on_push(self, watch: _Watch, pushed: wire.Pushed) -> None:
        if not self._is_open(watch):
            return
        watch.spent_pushes += 1
        for part in pushed.parts:
            self.due.add(key := watch.keys[part.topic, part.partition])
            if part.error:  # The worker has dropped it.
                self._watched.discard(key)
        self._tell()

    def listen(self, on_news: Callable[[], None] | None) -> None:
        """Have a fetch told whenever more may be due, or a late worker has answered."""
        self._on_news = on_news
        self._tell()

    def _tell(self) -> None:
        if self._on_news:
            for watch in self._by_worker.values():
                if watch.spent_pushes >= _PUSHES_AHEAD and not watch.renewal:
                    self._add_credit(watch)
            self._on_news()

    def _is_open(self, watch: _Watch) -> bool:
        return self._by_worker.get(watch.worker) is watch

    def _on_end(self, watch: _Watch) -> None:
        if self._is_open(watch):
            self._end(watch)
            self.was_cut_off = True
            self._tell()

    def _end(self, watch: _Watch) -> None:
        del self._by_worker[watch.worker]
        self._watched.difference_update(watch.keys.values())
        self.due.update(watch.keys.values())
        watch.caller.cut_short(watch.request_id)
