"""Reads a log's segments from whichever copy has the offsets, and records what none has.

Down is not lost. While any listed copy cannot be asked, a reader gets an error and tries again.
"""

import logging
from typing import NamedTuple

from msgspec.structs import replace

from tailrace._errors import BrokerUnavailableError, TailraceError
from tailrace._records.walk import walk_batches
from workers.api.copies import CopyRequest, CopyRun, ReadCopy, ReadState, SearchCopy
from workers.api.extents import Extent
from workers.cluster.documents import Placed
from workers.cluster.listing import Change, Listing, PlacedSegment
from workers.cluster.ports import Answer, Ports
from workers.cluster.state import State
from workers.wal.reader import NO_LIMIT, Run
from workers.wal.store import SegmentGoneError
from workers.wal.watermark import Mark

_log = logging.getLogger(__name__)


class Found(NamedTuple):
    run: Run
    shareable: memoryview | Extent | None = None


class Reader:
    def __init__(self, ports: Ports, listing: Listing) -> None:
        self._ports = ports
        self._listing = listing

    def sources(self, info: Placed) -> list[str]:
        """The likeliest first."""
        fleet = self._ports.fleet
        listed = [directory for directory in info.copies if directory not in fleet.gone]
        return sorted(
            listed,
            key=lambda directory: (
                not fleet.vitals(directory),
                not info.copies[directory],
                directory != fleet.own,
                fleet.is_shunned(directory),
            ),
        )

    def silent_sources(self, info: Placed) -> list[str]:
        return [each for each in self.sources(info) if not self._ports.fleet.vitals(each)]

    def waiting_for(self, directories: list[str], what: str) -> BrokerUnavailableError:
        names = " or ".join(map(self._ports.fleet.name, directories))
        return BrokerUnavailableError(
            f"{what} of {self._listing} waits for {names}; see 'tailrace cluster status'"
        )

    async def _ask(self, request: CopyRequest, silent: list[str]) -> Answer | None:
        """A copy that gives no answer is added to `silent`."""
        try:
            return await self._ports.members.call(request)
        except TailraceError:
            silent.append(request.to.directory)
            return None

    async def run_at(
        self, segment: PlacedSegment, offset: int, stop_offset: int, max_bytes: int
    ) -> Found:
        """The run whose first batch holds `offset`. If it is lost, etcd says so by then."""
        while not segment.retired:
            info = segment.info
            # ★ A copy may have more than was released, or than the segment was closed with.
            stop = min(stop_offset, info.end_offset)
            for first, end in info.lost:
                if first <= offset < end:
                    return Found(Run(Mark(0, first), Mark(0, end), None))
                stop = min(stop, first) if offset < first else stop
            found = await self._ask_all(info, offset, stop, max_bytes)
            if isinstance(found, Found):
                return found
            await self._record_loss(segment, info, found)
        raise SegmentGoneError

    async def _ask_all(self, info: Placed, offset: int, stop: int, max_bytes: int) -> Found | range:
        """A range is what every copy is known to lack."""
        hole, silent = range(info.base_offset, stop), list[str]()
        for directory in self.sources(info):
            request = ReadCopy(self._listing.address(directory, info.id), offset, stop, max_bytes)
            if (answer := await self._ask(request, silent)) is None:
                continue
            reply = answer.reply
            assert isinstance(reply, CopyRun)
            start, end = Mark(*reply.start), Mark(*reply.end)
            if reply.hole:
                hole = range(max(hole.start, start.offset), min(hole.stop, end.offset))
            elif _arrived_whole(answer, start, end):
                run = Run(start, end, answer.payload, reply.max_timestamp_ms)
                return Found(run, answer.shareable)
            else:
                silent.append(directory)
        if silent:
            raise self.waiting_for(silent, f"offset {offset}")
        return hole

    async def _record_loss(self, segment: PlacedSegment, asked: Placed, hole: range) -> None:
        def decide() -> Change | None:
            if segment.retired or segment.info is not asked:  # A copy may have moved meanwhile.
                return None
            lost: list[tuple[int, int]] = []
            for first, end in sorted([*asked.lost, (hole.start, hole.stop)]):
                if lost and first <= lost[-1][1]:
                    first, end = lost[-1][0], max(end, lost.pop()[1])
                lost.append((first, end))
            return Change([replace(asked, lost=lost)])

        await self._listing.verify()  # A reader is not to hang on an etcd that is away.
        if await self._listing.change(decide):
            _log.error("offsets %d to %d of %s are lost", hole[0], hole[-1], self._listing)

    async def offset_at(
        self, segment: PlacedSegment, timestamp_ms: int, offset: int, stop_offset: int
    ) -> int | None:
        """Where copies have holes instead, the last of those, so that a reader meets any gap."""
        info, silent = segment.info, list[str]()
        hole_at = offset = max(offset, info.base_offset)
        stop = min(stop_offset, info.end_offset)
        for directory in self.sources(info):
            to = self._listing.address(directory, info.id)
            request = SearchCopy(to, offset, stop, timestamp_ms)
            if (answer := await self._ask(request, silent)) is None:
                continue
            reply = answer.reply
            assert isinstance(reply, CopyRun)
            if not reply.hole:
                return reply.start[1] if reply.start[1] < stop else None
            hole_at = max(hole_at, reply.start[1])
        if segment.retired:
            raise SegmentGoneError
        if silent:
            raise self.waiting_for(silent, "a search by time")
        return hole_at if offset < stop else None

    async def state_of(self, info: Placed) -> State | None:
        """None if no copy has one, or ever will."""
        silent: list[str] = []
        for directory in self.sources(info):
            answer = await self._ask(ReadState(self._listing.address(directory, info.id)), silent)
            if answer and (state := State.unpack(answer.payload)):
                return state
        if silent:
            raise self.waiting_for(silent, "the state of the producers")
        return None


def _arrived_whole(answer: Answer, start: Mark, end: Mark) -> bool:
    if answer.shareable is not None:  # It was checked just now, in this process.
        return True
    return walk_batches(answer.payload, start.offset, end.offset, NO_LIMIT)[1] == end.offset
