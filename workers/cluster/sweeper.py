"""Drops a worker's copies that are listed no more, and those of deleted topics."""

import asyncio
import contextlib

import msgspec

from tailrace._errors import TailraceError
from workers.cluster.copies import Copies
from workers.cluster.documents import Log, Placed
from workers.cluster.member import Member
from workers.cluster.owned import ClusterPartitions
from workers.cluster.ports import Ports, Transaction
from workers.cluster.view import View

_TURN_SECONDS = 1.0
_DOUBT_SECONDS = 3600.0
"""This often it looks at every log, whether or not a sequencer has given it cause."""


class Sweeper:
    def __init__(
        self, ports: Ports, view: View, owned: ClusterPartitions, member: Member, copies: Copies
    ) -> None:
        self._ports = ports
        self._view = view
        self._owned = owned
        self._member = member
        self._copies = copies
        self._topic_ids: set[int] = set()
        owned.on_catalog.append(self._on_catalog)

    def _on_catalog(self) -> None:
        before = self._topic_ids
        self._topic_ids = {topic.id for topic in self._owned.catalog.topics.values()}
        if before - self._topic_ids:
            self._drop_deleted()

    def _drop_deleted(self) -> None:
        """A topic's id is never used again, so this needs no read."""
        catalog = self._owned.catalog
        ids = {topic.id for topic in catalog.with_internal().values()}
        for log in self._copies.logs() | self._copies.known_logs():
            if log.topic_id not in ids and log.topic_id <= catalog.version:
                with contextlib.suppress(TailraceError):
                    self._copies.drop_log(log)
                self._member.forget(log)

    def _doubt_all(self) -> None:
        self._drop_deleted()
        names = {t.id: name for name, t in self._owned.catalog.with_internal().items()}
        self._member.doubtful.update(
            log
            for log in self._copies.logs()
            if log.topic_id in names and self._owned.owns(names[log.topic_id], log.partition)
        )

    async def run(self) -> None:
        """Until it is cancelled."""
        await asyncio.gather(self._watch_lease(), self._sweep_often())

    async def _watch_lease(self) -> None:
        """★ A sequencer that began while this node was away does not know to tell it what moved.

        So every lease is cause for a look, the first too: it may come long after the start.
        """
        view, fleet, seen = self._view, self._ports.fleet, None
        while True:
            node = fleet.node(fleet.own)
            if node and (lease := view.leases.get(node.id, seen)) != seen:
                seen = lease
                self._doubt_all()
            await view.reach(view.revision + 1)

    async def _sweep_often(self) -> None:
        member, clock, doubt_at = self._member, asyncio.get_running_loop().time, 0.0
        while True:
            if clock() >= doubt_at:
                doubt_at = clock() + _DOUBT_SECONDS
                self._doubt_all()
            for log in list(member.doubtful):
                member.doubtful.discard(log)
                try:
                    done = await self._sweep(log)
                except TailraceError:
                    member.doubtful.add(log)
                    break
                if not done:
                    member.doubtful.add(log)
            await asyncio.sleep(_TURN_SECONDS)

    async def _sweep(self, log: Log) -> bool:
        """Return False if it has to be done again."""
        keys, decode = self._ports.keys, msgspec.json.decode
        _, revision, found = await self._ports.store.transact(
            Transaction(reads=[keys.charter, keys.segments(log)])
        )
        if not self._view.is_ours(found.pop(keys.charter, None)):
            return True
        infos = (decode(stored.value, type=Placed) for stored in found.values())
        listed = [info.id for info in infos if self._ports.fleet.own in info.copies]
        return self._member.sweep(log, listed, revision)
