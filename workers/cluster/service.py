"""One worker's share of a cluster, put together."""

import asyncio
import contextlib
import functools
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from tailrace import _wire as wire
from tailrace._client.keys import ClientKeys, read_pair
from tailrace._errors import BrokerUnavailableError, TailraceError
from tailrace._limits import MAX_PARTITIONS
from workers.api import link
from workers.api.control import Config
from workers.api.copies import AppendCopies, CopyRequest, CopyRun
from workers.api.data_directory import DataDirectory
from workers.api.extents import Extent
from workers.api.reports import ClusterReport, GroupReport, TopicReport, Traffic
from workers.api.roster import Roster
from workers.cluster import founding, identity
from workers.cluster.caretaker import Caretaker
from workers.cluster.copies import Copies
from workers.cluster.documents import Keys, Log
from workers.cluster.etcd import Etcd
from workers.cluster.fleet import Fleet
from workers.cluster.member import Member
from workers.cluster.network import PROBE_SECONDS, Network
from workers.cluster.operations import Operations
from workers.cluster.owned import ClusterPartitions
from workers.cluster.peers import ClusterPeers
from workers.cluster.ports import EtcdError, Ports
from workers.cluster.presence import Presence
from workers.cluster.shelf import ClusterShelf
from workers.cluster.sweeper import Sweeper
from workers.cluster.view import View
from workers.partitions.base import Read
from workers.tier.bucket import Bucket

_OPENED_AT_ONCE = 16
_FIRST_PROBES_SECONDS = 0.02
_RANGES_SECONDS = 0.5


class Cluster:
    def __init__(self, config: Config) -> None:
        self._settings = settings = config.settings
        self._index = config.index
        self._directory = DataDirectory(settings.data_directory)
        me = identity.load(self._directory)
        assert me
        loop, keys, dice = asyncio.get_running_loop(), Keys(settings.cluster_name), random.Random()
        self._etcd = Etcd(settings, config.cpus)
        self.view = view = View(keys, me.cluster)
        self.owned = owned = ClusterPartitions(settings, config.index, view)
        fleet = Fleet(me.directory, loop.time, dice, settings.cluster_repair_delay_ms / 1000)
        self._copies = Copies(owned.store, lambda: self._tell(link.CopiesChanged()))
        self._member = Member(me.directory, self._copies)
        pair = read_pair(settings.secret_key_file) if settings.secret_key_file else None
        curve = ClientKeys(pair, pair.public) if pair else None
        self._network = network = Network(fleet, self._member, curve, owned.commit_soon)
        token = functools.partial(random.SystemRandom().getrandbits, 62)
        turns = asyncio.Semaphore(_OPENED_AT_ONCE)
        self.ports = ports = Ports(self._etcd, keys, network, fleet, turns, token)
        self._caretaker = Caretaker(settings, ports, owned)
        self._sweeper = Sweeper(ports, view, owned, self._member, self._copies)
        owned.connect(ports, self._copies, network.flush, self._caretaker.pace)
        self.peers = ClusterPeers(view, network)
        self._operations = Operations(settings, ports, view, network)
        self._presence = Presence(settings, self._etcd, keys, view, fleet)
        self._send: Callable[[link.Body], None] | None = None
        self._published: tuple[int, Roster] = -1, Roster()
        self._shelf: ClusterShelf | None = None

    async def start(self) -> None:
        """Return once it knows the cluster's map. That takes an etcd that answers."""
        view = self.view
        while self._index == 0:
            with contextlib.suppress(EtcdError):
                await founding.finish(self._settings, self.ports)
                break
            await asyncio.sleep(PROBE_SECONDS)
        view.on_change, view.on_epoch = self._on_view, self.owned.on_epoch
        self._etcd.follow(self.ports.keys.map, view.take)
        while view.charter is None or view.charter.founder:
            await view.reach(view.revision + 1)
        self.owned.apply(view.catalog)

    async def run(self) -> None:
        """Until it is cancelled."""
        self.owned.following = True
        self._on_view()
        chores = [self._probe_often(), self._caretaker.run(), self._sweeper.run()]
        if self._index == 0:
            chores.append(self._presence.run(self._publish))
        if self._shelf:
            chores.append(self._shelf.run())
        await asyncio.gather(*chores)

    def shelf(self, bucket: Bucket) -> ClusterShelf:
        self._shelf = ClusterShelf(
            self._settings, self._index, self.ports, self.view, self.owned, bucket
        )
        return self._shelf

    async def _probe_often(self) -> None:
        for _ in range(int(1 / _FIRST_PROBES_SECONDS)):  # So that a start is quick.
            self._network.probe(self.view.roster.nodes, counted=False)
            await asyncio.sleep(_FIRST_PROBES_SECONDS)
        while True:
            self._network.probe(self.view.roster.nodes)
            self.owned.tick()
            await asyncio.sleep(PROBE_SECONDS)

    async def stop(self) -> None:
        self._network.close()
        await self._presence.leave()

    def _on_view(self) -> None:
        self.ports.fleet.set_nodes(self.view.roster.nodes, self.view.gone)
        if self.owned.following:
            self._network.probe(self.view.roster.nodes, counted=False)
            self.owned.follow()
            self._publish()

    # The fronts

    def attach(self, send: Callable[[link.Body], None], url: str | None) -> None:
        """A front is new. `send` reaches them all, and `url` comes with the router."""
        self._send, self._published = send, (-1, Roster())
        if url:
            self._presence.url = self._settings.advertise or url
        self._publish()

    def _tell(self, body: link.Body) -> None:
        if self._send:
            self._send(body)

    def _publish(self) -> None:
        if self._index:
            return
        topics, roster = self.view.catalog, self._presence.roster()
        if topics.version != self._published[0]:
            self._tell(topics)
            with contextlib.suppress(OSError):  # It is only for the tools that read a stopped node.
                self.owned.store.folders.save_document(self._directory.catalog, topics)
        if roster != self._published[1]:
            self._tell(roster)
        self._published = topics.version, roster

    # Requests

    def append(
        self,
        request: AppendCopies,
        payloads: Sequence[memoryview],
        reply: Callable[[wire.Produced], None],
    ) -> None:
        results, waiting = [wire.ProducedPart() for _ in payloads], len(payloads)

        def settle(result: wire.ProducedPart, error: TailraceError | None) -> None:
            nonlocal waiting
            result.error, waiting = wire.Error.of(error) if error else None, waiting - 1
            if not waiting:
                reply(wire.Produced(results))

        for part, batches, result in zip(request.parts, payloads, results, strict=True):
            self._member.append(part, batches, functools.partial(settle, result))

    async def answer(
        self,
        request: CopyRequest | link.ListLogs | wire.CatalogRequest | wire.ClusterRequest,
        payload: bytes,
    ) -> tuple[link.Reply, list[memoryview | Extent]]:
        try:
            if isinstance(request, link.ListLogs):
                return link.Logs([await self._caretaker.summary()]), []
            if not isinstance(request, CopyRequest):
                return await self._operations.answer(request), []
            answer = await self._member.answer(request, payload)
        except TailraceError as error:
            return wire.Error.of(error), []
        return answer.reply, [answer.shareable or answer.payload]

    async def read_copy(self, asked: wire.ReadPart, max_bytes: int) -> Read:
        """For a client whom the sequencer has sent here. After any error it goes back there."""
        copy = self._copies.find(Log(asked.topic_id, asked.partition), asked.segment)
        if (
            copy
            and copy.closed
            and not copy.has_losses
            and (span := copy.span).base_offset <= asked.offset < span.end_offset
        ):
            reply, batches, shareable = await copy.read(asked.offset, span.end_offset, max_bytes)
            if isinstance(reply, CopyRun) and shareable:
                next_offset = reply.end[1]
                part = wire.FetchedPart(asked.topic, asked.partition, next_offset, span.end_offset)
                return Read(part, batches, shareable)
        raise BrokerUnavailableError(
            f"node {self._settings.node_id} has no such copy, or not whole"
        )

    async def report(self) -> ClusterReport:
        found, roster = await self._caretaker.summary(), self.view.roster
        return ClusterReport(
            len(roster.nodes),
            len(self.ports.fleet.answering()),
            self._etcd.in_touch,
            found.logs,
            found.under_replicated,
            found.waiting,
            self._caretaker.repaired_bytes,
        )

    async def ranges_elsewhere(self, groups: Iterable[GroupReport]) -> dict[str, TopicReport]:
        """For the lag of those groups. A node that is slow to answer is left out."""
        ids = {each for g in groups for each in (*g.topics, *(offset[0] for offset in g.offsets))}
        by_node = defaultdict(list)
        for topic in (each for each in self.view.catalog.topics.values() if each.id in ids):
            for number in range(topic.partitions):
                node = self.view.roster.sequencer(topic.name, number)
                if node and node.directory != self.ports.fleet.own:
                    by_node[node.directory].append(wire.OffsetsPart(topic.name, number, topic.id))
        found: dict[str, TopicReport] = {}
        for directory, parts in by_node.items():
            with contextlib.suppress(TailraceError):
                request = wire.GetOffsets(parts[:MAX_PARTITIONS])
                reply = (await self._network.ask(directory, request, (), _RANGES_SECONDS)).reply
                assert isinstance(reply, wire.Offsets)
                for part, ends in zip(request.parts, reply.parts, strict=True):
                    share = found.setdefault(part.topic, TopicReport(part.topic_id, Traffic()))
                    if not ends.error:
                        share.ranges.append((part.partition, ends.start_offset, ends.end_offset))
        return found
