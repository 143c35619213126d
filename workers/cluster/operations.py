"""What clients and operators ask of the cluster as a whole. Any node's worker 0 does it."""

import asyncio
import contextlib
import itertools
from collections import Counter

import msgspec

from tailrace import _wire as wire
from tailrace._client.session import backoff_seconds
from tailrace._errors import (
    BrokerUnavailableError,
    InvalidArgumentError,
    OutcomeUnknownError,
    TailraceError,
)
from tailrace._values import ClusterDescription, NodeDescription, NodeState
from workers import catalog
from workers.api.copies import Probe, Vitals
from workers.api.link import ListLogs, Logs, LogsSummary
from workers.api.roster import Node
from workers.api.settings import BrokerSettings
from workers.cluster.documents import Placed
from workers.cluster.network import PROBE_SECONDS, Network
from workers.cluster.ports import EtcdError, Outcome, Ports, Transaction
from workers.cluster.view import View

_PATIENCE_SECONDS = 8.0
_SPREAD_SECONDS = 1.0
_PROBES_TO_NOTICE = 8


class Operations:
    def __init__(
        self, settings: BrokerSettings, ports: Ports, view: View, network: Network
    ) -> None:
        self._settings = settings
        self._ports = ports
        self._keys = ports.keys
        self._view = view
        self._network = network
        self._turn = asyncio.Lock()

    async def answer(self, request: wire.CatalogRequest | wire.ClusterRequest) -> wire.Reply:
        if isinstance(request, wire.GetCluster):
            return wire.Cluster(await self._describe())
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS), self._turn:
                change = self._node if isinstance(request, wire.ChangeNode) else self._catalog
                while not await change(request):  # type: ignore[arg-type]
                    pass
        except TimeoutError:
            raise OutcomeUnknownError("etcd has not answered in time") from None
        return wire.Done()

    async def _read(self, *keys: str) -> Outcome:
        """Afterwards the view has those keys of the map as they were read, or later."""
        outcome = await self._ports.store.transact(Transaction(reads=keys))
        in_map = [s.revision for key, s in outcome.found.items() if key.startswith(self._keys.map)]
        await self._view.reach(max(in_map, default=0))
        return outcome

    async def _write(self, transaction: Transaction) -> bool:
        """Return False if another change has come first."""
        for failures in itertools.count():
            try:
                outcome = await self._ports.store.transact(transaction)
            except EtcdError:
                await asyncio.sleep(backoff_seconds(failures))
                continue
            if outcome.applied:
                await self._view.reach(outcome.revision)
            elif failures:
                raise OutcomeUnknownError(
                    "etcd's answer was lost; look whether the change was made"
                )
            return outcome.applied
        raise AssertionError

    # Topics

    async def _catalog(self, request: wire.CatalogRequest) -> bool:
        keys = self._keys
        found = (await self._read(keys.catalog, keys.nodes)).found
        if keys.catalog not in found:
            raise BrokerUnavailableError("etcd has lost this cluster's keys")
        old, nodes = self._view.catalog, sum(not node.draining for node in self._view.roster.nodes)
        new = catalog.changed(old, request, self._settings, nodes)
        if new is not old:
            puts = [keys.put_catalog(new)]
            topic, deletes = new.topics.get(request.topic), []
            if topic:
                puts.append(keys.put_topic(topic))
            else:
                deletes = keys.of_topic(old.topics[request.topic].id)
            expects = [(keys.catalog, found[keys.catalog].revision)]
            if not await self._write(Transaction(expects, puts=puts, deletes=deletes)):
                return False
        await asyncio.gather(*(self._spread(n, new.version) for n in self._ports.fleet.answering()))
        return True

    async def _spread(self, node: Node, version: int) -> None:
        """So that the client's next request finds the change, whichever node it goes to."""
        with contextlib.suppress(TailraceError, TimeoutError):
            async with asyncio.timeout(_SPREAD_SECONDS):
                for tries in itertools.count():
                    reply = (await self._network.ask(node.directory, Probe())).reply
                    if isinstance(reply, Vitals) and reply.catalog_version >= version:
                        return
                    await asyncio.sleep(backoff_seconds(tries) / 5)

    # Nodes

    async def _keeps_answering(self, node: Node) -> bool:
        """One that has just stopped passes for running until it has missed a few probes."""
        for _ in range(_PROBES_TO_NOTICE):
            if not self._ports.fleet.vitals(node.directory):
                return False
            await asyncio.sleep(PROBE_SECONDS)
        return True

    async def _node(self, request: wire.ChangeNode) -> bool:
        keys = self._keys
        key, live_key = f"{keys.nodes}{request.node}", f"{keys.live}{request.node}"
        copies = [keys.all_segments] if request.action == "remove" else []
        found = (await self._read(keys.nodes, live_key, keys.catalog, *copies)).found
        if key not in found:
            known = [node.id for node in self._view.roster.nodes]
            raise InvalidArgumentError(f"the cluster has no node {request.node}, only {known}")
        node = msgspec.json.decode(found[key].value, type=Node)
        expects = [(key, found[key].revision)]
        if request.action in ("drain", "resume"):
            if request.action == "drain":
                self._check_enough_without(node)
            new = msgspec.structs.replace(node, draining=request.action == "drain")
            return await self._write(Transaction(expects, puts=[(key, msgspec.json.encode(new))]))
        if live_key in found or await self._keeps_answering(node):
            raise InvalidArgumentError(f"node {node.id} is running; drain it, and stop it first")
        held = sum(
            node.directory in msgspec.json.decode(stored.value, type=Placed).copies
            for name, stored in found.items()
            if name.startswith(keys.all_segments)
        )
        if held:
            raise InvalidArgumentError(
                f"node {node.id} still has {held} copies; start it and let it drain, or give them "
                "up with 'tailrace cluster declare-lost'"
            )
        puts = [(keys.gone + node.directory, b"")]
        return await self._write(Transaction([*expects, (live_key, 0)], puts=puts, deletes=[key]))

    def _check_enough_without(self, node: Node) -> None:
        left = sum(not each.draining and each.id != node.id for each in self._view.roster.nodes)
        if not left:
            raise InvalidArgumentError(f"node {node.id} is the last that is not draining")
        for topic in self._view.catalog.topics.values():
            settings = self._settings.settings_of(topic)
            if settings.replicas > left and not settings.ephemeral:
                raise InvalidArgumentError(
                    f"topic {topic.name!r} has {settings.replicas} replicas, and only {left} nodes "
                    f"would be left without node {node.id}; add a node, or lower its replicas"
                )

    async def _summaries(self, node: Node) -> list[LogsSummary] | None:
        try:
            reply = (await self._network.ask(node.directory, ListLogs())).reply
        except TailraceError:
            return None
        assert isinstance(reply, Logs)
        return reply.found

    async def _describe(self) -> ClusterDescription:
        roster, fleet = self._view.roster, self._ports.fleet
        by_node = await asyncio.gather(*map(self._summaries, roster.nodes))
        summaries = [each for found in by_node for each in found or ()]
        copies = sum((Counter(each.copies) for each in summaries), Counter[str]())
        logs = sum(topic.partitions for topic in self._view.catalog.with_internal().values())
        unheard = max(0, logs - sum(each.logs for each in summaries))
        nodes = []
        for node, found in zip(roster.nodes, by_node, strict=True):
            sequenced, held = sum(each.logs for each in found or ()), copies[node.directory]
            state: NodeState = "up" if node.id in roster.live else "no lease"
            if found is None:
                state = "down"
            elif node.draining:
                state = "draining" if held or unheard or sequenced else "drained"
            vitals = fleet.vitals(node.directory)
            room_bytes = max(0, vitals.room_bytes) if vitals else None
            nodes.append(
                NodeDescription(node.id, node.url, node.rack, state, sequenced, held, room_bytes)
            )
        return ClusterDescription(
            self._settings.cluster_name,
            self._ports.store.in_touch,
            nodes,
            sum(each.under_replicated for each in summaries),
            sum(each.waiting for each in summaries) + unheard,
            [problem for each in summaries for problem in each.problems],
        )
