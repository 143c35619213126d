"""What a worker does for the transactions that write to its partitions."""

import asyncio
import logging

from tailrace import _wire as wire
from tailrace._errors import TailraceError
from workers.api.link import Admit, Inquire, Verdict, WriteMarkers
from workers.coordination.peers import Peers
from workers.partitions.owned import OwnedPartitions
from workers.partitions.segmented import SegmentedPartition

_FIRST_INQUIRY_SECONDS, _INQUIRY_SECONDS = 1.0, 30.0
_log = logging.getLogger(__name__)


class Participant:
    def __init__(self, owned: OwnedPartitions, peers: Peers) -> None:
        self._owned = owned
        self._peers = peers

    async def answer(self, request: Admit | WriteMarkers) -> wire.Produced:
        results = [wire.ProducedPart() for _ in request.parts]
        waits = []
        for part, result in zip(request.parts, results, strict=True):
            try:
                partition = self._owned.get(part)
                assert isinstance(partition, SegmentedPartition)
                if isinstance(request, Admit):
                    partition.producers.admit(request.producer, request.alias)
                else:
                    partition.end_transaction(request.producer, commit=request.commit)
                    waits.append((result, self._owned.released(partition)))
            except TailraceError as error:
                result.error = wire.Error.of(error)
        for result, released in waits:
            if failure := await released:
                result.error = wire.Error.of(failure)
        return wire.Produced(results)

    async def run(self) -> None:
        """End the transactions that their coordinators will not, until it is cancelled.

        Damage to a marker, or to a coordinator's log, would else hold up readers for ever.
        """
        await asyncio.sleep(_FIRST_INQUIRY_SECONDS)
        while True:
            answered = await self._inquire()
            await asyncio.sleep(_INQUIRY_SECONDS if answered else _FIRST_INQUIRY_SECONDS)

    async def _inquire(self) -> bool:
        answered = True
        for partition in self._owned.on_disk():
            for producer in partition.producers.open_transactions():
                try:
                    verdict = await self._peers.call(Inquire(producer), Verdict)
                    if verdict.commit is not None and not partition.producers.has_ended(producer):
                        outcome = "committing" if verdict.commit else "aborting"
                        _log.error("%s a transaction that was left open in %s", outcome, partition)
                        partition.end_transaction(producer, commit=verdict.commit)
                        await self._owned.released(partition)
                except TailraceError as error:
                    answered &= not error.retriable
        return answered
