"""Keeps a log's segments at their number of copies, and takes out of the list what has no use.

| A copy that is                 | Is replaced                                |
|--------------------------------|--------------------------------------------|
| wiped, damaged, short, drained | at once                                    |
| on a node that is down         | after `cluster_repair_delay_ms`            |

The sequencer reads the segment as any reader does, so each batch comes from a copy where it passes
its CRC. A lost range becomes an empty batch in the new copy, and stays lost in the list.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from msgspec.structs import replace

from tailrace._errors import BrokerUnavailableError, FencedError, TailraceError
from tailrace._limits import MIB
from tailrace._wire import Payload
from workers.api.copies import AppendPart, CheckCopies, Checked, CreateCopy, FinishCopy
from workers.cluster.documents import Placed, span_of
from workers.cluster.listing import Change, PlacedSegment
from workers.cluster.ports import MAX_OPERATIONS, Ports, append_part
from workers.cluster.sequencer import Sequencer
from workers.compaction.rewrite import empty_batch
from workers.partitions.segmented import AnySegment
from workers.wal.manifest import SegmentInfo
from workers.wal.store import SegmentGoneError

Pieces = Callable[[], AsyncIterator[tuple[int, Payload]]]
"""Gives a segment's batches from its start, a run at a time, each with its first offset."""

_STEP_BYTES = MIB
_APPEND_SECONDS = 10.0
_CHECKS_AT_ONCE = 100


class Repair:
    """`pace` is awaited with the size of each step of a repair."""

    def __init__(
        self, ports: Ports, sequencer: Sequencer, pace: Callable[[int], Awaitable[None]]
    ) -> None:
        self._ports = ports
        self._fleet = ports.fleet
        self._sequencer = sequencer
        self._listing = sequencer.listing
        self._pace = pace
        self._checked: dict[str, tuple[int, set[int], set[int]]] = {}
        """For each node: its news, its closed copies and all its copies, when it was last asked."""
        self._faulty_open: int | None = None
        self._own_drafts: set[int] = set()
        self.unchecked = False
        """A node that answers has copies that it has yet to vouch for."""

    # Judging

    def _good(self, info: Placed) -> list[str]:
        return [d for d, complete in info.copies.items() if complete and self._fleet.keeps(d)]

    def _awaited(self, info: Placed) -> list[str]:
        """Those that have been down for only a while, and may turn out to be complete."""
        fleet = self._fleet
        down = (d for d, complete in info.copies.items() if not (complete or fleet.vitals(d)))
        return list(filter(fleet.keeps, down))

    def reachable_copies(self, segment: PlacedSegment) -> int:
        info = segment.info
        whole = (d for d, complete in info.copies.items() if complete or not info.sealed)
        return sum(bool(self._fleet.vitals(directory)) for directory in whole)

    def needed(self) -> list[PlacedSegment]:
        """The segments that hold records or state."""
        anchor, start_offset = self._sequencer.anchor, self._listing.record.start_offset
        return [
            segment
            for segment in self._listing.segments
            if segment is anchor
            or not (
                segment.info.empty
                or segment.info.all_lost
                or segment.info.end_offset <= start_offset
            )
        ]

    # Tending. `tidy` and `mend` never run at once for a log.

    async def tidy(self) -> None:
        """All that takes no copying."""
        await self._drop_useless()
        await self._audit()
        if self._should_renew():
            await self._sequencer.renew()
        while not self.unchecked and self._surplus():
            await self._listing.change(self._surplus)

    async def _drop_useless(self) -> None:
        listing, start_offset = self._listing, self._listing.record.start_offset

        def is_useless(segment: PlacedSegment) -> bool:
            info = segment.info
            if info.draft:
                return info.id not in self._own_drafts
            spent = info.empty or info.end_offset <= start_offset
            return spent and self._sequencer.is_removable(segment)

        def decide() -> Change | None:
            drop = list(filter(is_useless, listing.by_id.values()))
            return Change(drop=drop[:MAX_OPERATIONS]) if drop else None

        while decide():
            await listing.change(decide)

    async def _audit(self) -> None:
        listing, self.unchecked = self._listing, False
        holders = {d for segment in listing.by_id.values() for d in segment.info.copies}
        for directory in sorted(holders | self._checked.keys()):
            if directory in self._fleet.gone:
                self._checked.pop(directory, None)
            elif vitals := self._fleet.vitals(directory):
                try:
                    await self._check(directory, vitals.news)
                except TailraceError:
                    self.unchecked = True

    async def _check(self, directory: str, news: int) -> None:
        listing = self._listing
        held = [each for each in listing.by_id.values() if directory in each.info.copies]
        listed = {each.info.id for each in held}
        last_news, done, last_listed = self._checked.get(directory, (None, set(), set()))
        done = done & listed if news == last_news else set()
        due = [s for s in held if s.info.sealed and not s.info.draft and s.info.id not in done]
        if news == last_news and not due and last_listed <= listed:
            self._checked[directory] = news, done, listed
            return
        self.unchecked |= len(due) > _CHECKS_AT_ONCE
        due = due[:_CHECKS_AT_ONCE]
        is_member = directory in self._sequencer.copyset
        open_id = listing.segments[-1].info.id if is_member else 0
        request = CheckCopies(
            listing.address(directory, open_id),
            [span_of(each.info) for each in due],
            sorted(listed),
            listing.revision,
        )
        reply = (await self._ports.members.call(request)).reply
        assert isinstance(reply, Checked)
        if open_id in reply.faulty:
            self._faulty_open = open_id
        await self._mark(directory, {each: each.info.id not in reply.faulty for each in due})
        self._checked[directory] = news, done | {each.info.id for each in due}, listed

    async def _mark(self, directory: str, complete: dict[PlacedSegment, bool]) -> None:
        def decide() -> Change | None:
            put = [
                replace(segment.info, copies=segment.info.copies | {directory: whole})
                for segment, whole in complete.items()
                if not segment.retired and segment.info.copies.get(directory) != whole
            ]
            return Change(put) if put else None

        await self._listing.change(decide)

    def _should_renew(self) -> bool:
        sequencer, fleet, listing = self._sequencer, self._fleet, self._listing
        anchor, segment, copyset = sequencer.anchor, listing.open_segment, sequencer.copyset
        start_offset = listing.record.start_offset
        if sequencer.switching:
            return False
        if anchor and anchor.info.all_lost:
            return True
        if any(
            not s.info.empty and s.info.end_offset <= start_offset and not sequencer.is_removable(s)
            for s in listing.segments
        ):
            return True
        if segment is None:
            return False
        if not copyset:
            return anchor is not None
        cramped = (vitals.room_bytes <= 0 for vitals in map(fleet.vitals, copyset) if vitals)
        best = min(sequencer.settings.replicas, len(fleet.fit()))
        return (
            segment.info.id == self._faulty_open
            or len(copyset) < best
            or len(copyset) > sequencer.settings.replicas
            or (best >= len(copyset) and any(cramped))
            or (best >= sequencer.settings.fewest_replicas and not all(map(fleet.keeps, copyset)))
        )

    def _surplus(self) -> Change | None:
        fleet, replicas, put = self._fleet, self._sequencer.settings.replicas, []
        for segment in self._listing.segments:
            info = segment.info
            sure = [directory for directory in self._good(info) if fleet.vitals(directory)]
            if len(sure) >= replicas:
                kept = sure[:replicas]
            else:  # ★ Until then, any of them may have what the others lack.
                useless = info.all_lost and segment is not self._sequencer.anchor
                kept = [] if useless else [d for d in info.copies if d not in fleet.gone]
            if info.sealed and len(kept) < len(info.copies):
                put.append(replace(info, copies={each: info.copies[each] for each in kept}))
        return Change(put[:MAX_OPERATIONS]) if put else None

    def _target(self, segment: PlacedSegment) -> str | None:
        info = segment.info
        counted = self._good(info)
        if len(counted) >= self._sequencer.settings.fewest_replicas:  # Else it cannot wait.
            counted += self._awaited(info)
        if not info.sealed or info.all_lost or len(counted) >= self._sequencer.settings.replicas:
            return None
        listed = [d for d in info.copies if d not in counted and self._fleet.is_fit(d)]
        return next(iter(listed or self._fleet.pick(1, counted)), None)

    def has_work(self) -> bool:
        return any(map(self._target, self.needed()))

    async def mend(self) -> None:
        """Make one copy, of the segment that has the fewest and can be read."""
        failure = None
        for segment in sorted(self.needed(), key=lambda each: len(self._good(each.info))):
            if not segment.retired and (target := self._target(segment)):
                try:
                    await self._mend(segment, target)
                    return
                except SegmentGoneError:
                    continue
                except TailraceError as error:
                    failure = error
        if failure:
            raise failure

    async def _mend(self, segment: PlacedSegment, target: str) -> None:
        reader = self._sequencer.reader

        async def pieces() -> AsyncIterator[tuple[int, Payload]]:
            offset, end_offset = segment.info.base_offset, segment.info.end_offset
            while offset < end_offset:
                run = (await reader.run_at(segment, offset, end_offset, _STEP_BYTES)).run
                yield offset, run.data or empty_batch(offset, run.end.offset)
                offset = run.end.offset
                await self._pace(len(run.data or b""))

        state = await reader.state_of(segment.info) if segment is self._sequencer.anchor else None
        if not segment.info.empty:  # So that no target is listed for a copy that cannot be made.
            await reader.run_at(segment, segment.info.base_offset, segment.info.end_offset, 1)
        if segment.info.all_lost:
            return
        await self._mark(target, {segment: False})  # ★ Or it might drop the copy as unlisted.
        await self._write(segment.info, target, pieces, state.pack() if state else b"")
        await self._mark(target, {segment: True})

    async def _write(self, info: Placed, target: str, pieces: Pieces, state: Payload) -> None:
        listing, members = self._listing, self._ports.members
        to = listing.address(target, info.id, draft=True)
        async with self._blaming(target):
            await members.call(CreateCopy(to, info.base_offset, listing.revision), state)
        async for offset, batches in pieces():
            async with self._blaming(target):
                await self._append(append_part(to, offset), batches)
        has_losses = bool(listing.by_id.get(info.id, PlacedSegment(info)).info.lost)
        async with self._blaming(target):
            await members.call(FinishCopy(to, span_of(info), has_losses))

    @contextlib.asynccontextmanager
    async def _blaming(self, directory: str) -> AsyncIterator[None]:
        try:
            yield
        except FencedError:
            raise self._listing.depose() from None
        except TailraceError:
            self._fleet.shun(directory)
            raise

    async def _append(self, part: AppendPart, batches: Payload) -> None:
        outcome: asyncio.Future[TailraceError | None] = asyncio.get_running_loop().create_future()
        self._ports.members.append(
            part, batches, lambda error: None if outcome.done() else outcome.set_result(error)
        )
        await asyncio.wait([outcome], timeout=_APPEND_SECONDS)
        if not outcome.done():
            raise BrokerUnavailableError(f"{self._fleet.name(part.directory)} does not answer")
        if error := outcome.result():
            raise error

    # For compaction

    async def replace(self, old: list[AnySegment], like: SegmentInfo, pieces: Pieces) -> None:
        """Put a segment with a new id in the place of those, or raise SegmentGoneError."""
        listing, copyset = self._listing, self._sequencer.pick_copyset()
        new = Placed(*(getattr(like, name) for name in SegmentInfo.__struct_fields__))
        new.id, new.epoch, new.ceiling = listing.new_id(), listing.record.epoch, like.end_offset
        new.copies, new.draft = dict.fromkeys(copyset, False), True
        whole = replace(new, copies=dict.fromkeys(copyset, True), draft=False)

        def swap() -> Change | None:
            placed = [each for each in old if isinstance(each, PlacedSegment)]
            return None if any(each.retired for each in old) else Change([whole], placed)

        self._own_drafts.add(new.id)
        try:
            await listing.verify()
            await listing.change(lambda: Change([new]))  # ★ As for a repair.
            for target in copyset:
                await self._write(new, target, pieces, b"")
            if not await listing.change(swap):
                raise SegmentGoneError
        finally:
            self._own_drafts.remove(new.id)
