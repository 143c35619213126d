"""A worker's calls to the sequencers of other logs, on whichever node they are."""

import asyncio
from collections import defaultdict
from typing import cast

import msgspec

from tailrace import _wire as wire
from tailrace._errors import BrokerUnavailableError, TailraceError
from workers.api.link import Admit, Inquire, PeerRequest, Relayed, WriteMarkers
from workers.api.topics import coordinator_for
from workers.cluster.network import Network
from workers.cluster.view import View
from workers.coordination.peers import PATIENCE_SECONDS, Answer, Peers


class ClusterPeers(Peers):
    def __init__(self, view: View, network: Network) -> None:
        super().__init__()
        self._view = view
        self._network = network

    def _directory(self, topic: str, partition: int) -> str:
        node = self._view.roster.sequencer(topic, partition)
        if node is None:
            raise BrokerUnavailableError("no node of the cluster is live")
        return node.directory

    async def call(self, request: PeerRequest, kind: type[Answer]) -> Answer:
        if isinstance(request, Admit | WriteMarkers):
            return cast(Answer, await self._scatter(request))
        seconds = PATIENCE_SECONDS
        if isinstance(request, Inquire):
            place = coordinator_for(request.producer.id)
        else:
            assert isinstance(request, Relayed)
            place = request.topic, request.partition
            seconds += getattr(request.request, "max_wait_ms", 0) / 1000
        reply = (await self._network.ask(self._directory(*place), request, (), seconds)).reply
        assert isinstance(reply, kind)
        return reply

    async def _scatter(self, request: Admit | WriteMarkers) -> wire.Produced:
        results = [wire.ProducedPart()] * len(request.parts)
        by_node = defaultdict(list)
        for index, part in enumerate(request.parts):
            by_node[self._directory(part.topic, part.partition)].append(index)

        async def ask(directory: str, indexes: list[int]) -> None:
            share = msgspec.structs.replace(request, parts=[request.parts[i] for i in indexes])
            try:
                reply = (await self._network.ask(directory, share, (), PATIENCE_SECONDS)).reply
                assert isinstance(reply, wire.Produced)
            except TailraceError as error:
                reply = wire.Produced(
                    [wire.ProducedPart(error=wire.Error.of(error))] * len(indexes)
                )
            for index, part in zip(indexes, reply.parts, strict=True):
                results[index] = part

        await asyncio.gather(*(ask(*each) for each in by_node.items()))
        return wire.Produced(results)
