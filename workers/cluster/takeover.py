"""What a new sequencer does before it serves: end the open segment, and learn the log's state.

| The members' answers                        | The segment is closed                           |
|---------------------------------------------|-------------------------------------------------|
| some are intact                             | at the shortest of those                        |
| one is recovered, or two or all are torn    | at the longest of those                         |
| the rest are down                           | not yet: the log waits                          |
| the rest are damaged, or gone for good      | at its ceiling, and lost from the longest's end |

After a power cut a watermark may be old, and damage can then make a copy short without a trace.
That is why a recovered copy does not bind the longer ones.
"""

import asyncio
import logging

from msgspec.structs import replace

from tailrace._errors import FencedError, TailraceError
from tailrace._limits import MIB
from tailrace._records import layout
from workers.api.copies import SealCopy, Sealed, Span
from workers.cluster.documents import Placed, span_of, take_span
from workers.cluster.listing import Change, Listing, PlacedSegment
from workers.cluster.ports import Ports
from workers.cluster.reading import Reader
from workers.cluster.state import State
from workers.wal.manifest import now_ms

_STRAGGLER_SECONDS = 0.25
"""One intact answer is enough. The others only save a repair."""
_log = logging.getLogger(__name__)


class Takeover:
    """Each step may be repeated after a TailraceError."""

    def __init__(self, ports: Ports, listing: Listing, reader: Reader) -> None:
        self._ports = ports
        self._listing = listing
        self._reader = reader

    async def close_open_segment(self) -> None:
        segment = self._listing.open_segment
        if segment is None:
            return
        answers = await self._seal_all(segment.info)
        closed = self._decide(segment.info, answers)
        await self._listing.change(lambda: Change([closed]) if closed else Change(drop=[segment]))

    async def _seal(self, info: Placed, directory: str, answers: dict[str, Sealed]) -> None:
        try:
            to = self._listing.address(directory, info.id)
            reply = (await self._ports.members.call(SealCopy(to))).reply
        except FencedError:
            self._listing.depose()
        except TailraceError:
            pass
        else:
            assert isinstance(reply, Sealed)
            answers[directory] = reply

    async def _seal_all(self, info: Placed) -> dict[str, Sealed]:
        answers: dict[str, Sealed] = {}
        asked = [self._seal(info, each, answers) for each in self._reader.sources(info)]
        calls = list(map(asyncio.create_task, asked))
        try:
            while (left := [call for call in calls if not call.done()]) and not _intact(answers):
                await asyncio.wait(left, return_when=asyncio.FIRST_COMPLETED)
            if left:
                await asyncio.wait(left, timeout=_STRAGGLER_SECONDS)
        finally:
            for call in calls:
                call.cancel()
        return dict(answers)

    def _decide(self, info: Placed, answers: dict[str, Sealed]) -> Placed | None:
        """None if it was never written to, because a member never had it."""
        intact = _intact(answers)
        if any(answer.span is None for answer in intact):
            return None
        found = [answer for answer in answers.values() if answer.condition in ("recovered", "torn")]
        untorn = any(answer.condition == "recovered" for answer in found)
        closed = replace(info, sealed=True)
        if intact:  # ★ The shortest: the longer ones' tails are not on every member.
            take_span(closed, min(_spans(intact), key=_end))
        elif untorn or len(found) >= min(2, len(info.copies)):
            take_span(closed, max(_spans(found), key=_end))
        elif silent := [each for each in self._reader.sources(info) if each not in answers]:
            raise self._reader.waiting_for(silent, "the takeover")
        else:
            self._give_up(closed, _spans(list(answers.values())))
        sound = {
            directory
            for directory, answer in answers.items()
            if answer.span
            and answer.span.end_offset >= closed.end_offset
            and answer.condition != "damaged"
        }
        # ★ Only those that answered are complete. The others stay, as sources of a prefix.
        closed.copies = {directory: directory in sound for directory in info.copies}
        return closed

    def _give_up(self, closed: Placed, spans: list[Span]) -> None:
        take_span(closed, max(spans, key=_end, default=span_of(closed)))
        if not spans:  # What the record says of an open segment's end is not vouched for.
            closed.end_offset, closed.size, closed.records = closed.base_offset, 0, 0
        first = closed.end_offset
        closed.end_offset, closed.written_ms = closed.ceiling, now_ms()  # ★ No offset comes again.
        closed.lost = [(a, min(b, first)) for a, b in closed.lost if a < first]
        if first < closed.ceiling:
            closed.lost.append((first, closed.ceiling))
        _log.error(
            "no copy of the open segment of %s is intact, so records from offset %d on may be "
            "lost; it goes on at offset %d",
            *(self._listing, first, closed.ceiling),
        )

    async def load_state(self) -> tuple[State, PlacedSegment | None]:
        """Return the state at the log's end, and the segment whose copies it was made from."""
        listing, state, anchor = self._listing, State(), None
        for segment in reversed(listing.segments):
            if found := await self._reader.state_of(segment.info):
                state, anchor = found, segment
                break
        for segment in listing.segments:
            info = segment.info
            while (offset := max(state.offset, info.base_offset)) < info.end_offset:
                run = (await self._reader.run_at(segment, offset, info.end_offset, MIB)).run
                for header, batch in layout.split(run.data or memoryview(b"")):
                    state.apply(header, batch, header.base_offset, info.written_ms)
                state.offset = run.end.offset
                await asyncio.sleep(0)
        state.offset = listing.end_offset
        return state, anchor


def _intact(answers: dict[str, Sealed]) -> list[Sealed]:
    return [answer for answer in answers.values() if answer.condition == "intact"]  # ★


def _spans(answers: list[Sealed]) -> list[Span]:
    return [answer.span for answer in answers if answer.span]


def _end(span: Span) -> int:
    return span.end_offset
