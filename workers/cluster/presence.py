"""Keeps a node's lease for as long as it is fit to be a sequencer. Worker 0 runs this.

Safety never rests on the lease. When it ends, the others take this node's logs over.
"""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable

import msgspec

from workers.api.roster import Node, Roster
from workers.api.settings import BrokerSettings
from workers.cluster.documents import Keys
from workers.cluster.etcd import Etcd
from workers.cluster.fleet import Fleet
from workers.cluster.joining import LEASE_SECONDS
from workers.cluster.ports import EtcdError, Transaction
from workers.cluster.view import View

_REFRESH_SECONDS, _EAGER_SECONDS = 0.5, 0.05
_log = logging.getLogger(__name__)


class Presence:
    def __init__(
        self, settings: BrokerSettings, etcd: Etcd, keys: Keys, view: View, fleet: Fleet
    ) -> None:
        self.url = ""
        """Empty until the router listens."""
        self._settings = settings
        self._etcd = etcd
        self._keys = keys
        self._view = view
        self._fleet = fleet
        self._lease = 0
        self._refreshed_at: float | None = None
        self._complaint = ""

    def roster(self) -> Roster:
        """For this node's front."""
        fleet, roster, now = self._fleet, self._view.roster, asyncio.get_running_loop().time()
        lapsed = self._refreshed_at is None or now - self._refreshed_at > LEASE_SECONDS
        others = (
            fleet.vitals(node.directory) for node in roster.nodes if node.directory != fleet.own
        )
        outrun = any(vitals and vitals.in_touch for vitals in others) or not self._in_company()
        return msgspec.structs.replace(
            roster,
            in_touch=not lapsed,
            adrift=lapsed and outrun and not self._etcd.in_touch,
            reaches=[node.id for node in fleet.answering()],
        )

    def _in_company(self) -> bool:
        """Whether it and half of the live nodes answer each other. Else they would do better."""
        fleet, own = self._fleet, self._settings.node_id
        live = {*self._view.roster.live, own}
        mutual = [
            node
            for node in fleet.answering()
            if node.id in live
            and (vitals := fleet.vitals(node.directory))
            and own in vitals.reaches
        ]
        return 2 * len(mutual) >= len(live)

    async def run(self, publish: Callable[[], None]) -> None:
        """Until it is cancelled."""
        for turn in itertools.count():
            complaint = ""
            try:
                if self.url:
                    complaint = await self._renew()
            except EtcdError as error:
                complaint = str(error)
            settling = not self._refreshed_at and turn * _EAGER_SECONDS < LEASE_SECONDS
            if bool(complaint) != bool(self._complaint) and not settling:
                self._complaint = complaint
                if complaint:
                    _log.warning("this node's lease is not renewed: %s", complaint)
                else:
                    _log.info("this node's lease is renewed again")
            publish()
            await asyncio.sleep(_EAGER_SECONDS if settling else _REFRESH_SECONDS)

    async def _renew(self) -> str:
        """Return why not."""
        keys, fleet = self._keys, self._fleet
        node = fleet.node(fleet.own)
        if node is None:
            return "its directory was replaced, removed or declared lost"
        if node != self._described(node):
            await self._advertise()
            return "its address is being entered"
        if not fleet.vitals(fleet.own):
            return f"it does not answer at {self.url}, or one of its workers is down"
        if not self._in_company():
            return "it is cut off from most nodes"
        asked_at = asyncio.get_running_loop().time()
        if not (self._lease and await self._etcd.refresh(self._lease)):
            self._lease, lease = 0, await self._etcd.grant(LEASE_SECONDS)
            transaction = Transaction(
                expects=[(keys.gone + fleet.own, 0)],
                needs=[keys.charter],
                puts=[(f"{keys.live}{node.id}", b"")],
                deletes=[f"{keys.starting}{node.id}"],
                lease=lease,
            )
            if not (await self._etcd.transact(transaction)).applied:
                return "etcd does not list its directory"
            self._lease = lease
        self._refreshed_at = asked_at
        return ""

    def _described(self, node: Node) -> Node:
        settings = self._settings
        kafka = (settings.kafka_listen and settings.kafka_advertise) or settings.kafka_listen or ""
        return msgspec.structs.replace(node, url=self.url, workers=settings.workers, kafka=kafka)

    async def _advertise(self) -> None:
        key = f"{self._keys.nodes}{self._settings.node_id}"
        stored = (await self._etcd.transact(Transaction(reads=[key]))).found.get(key)
        node = msgspec.json.decode(stored.value, type=Node) if stored else None
        if stored and node and node.directory == self._fleet.own:
            puts = [(key, msgspec.json.encode(self._described(node)))]
            await self._etcd.transact(Transaction([(key, stored.revision)], puts=puts))

    async def leave(self) -> None:
        """So that the others take over now."""
        with contextlib.suppress(EtcdError):
            if self._lease:
                await self._etcd.revoke(self._lease)
