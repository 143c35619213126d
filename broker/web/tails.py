"""Live tails, as server-sent events. All tails of a topic share one reader of its end.

A tail that has caught up sleeps, and the feed writes small pieces straight to its connection. To
wake its task and pass through the server's layers would take several times as long as the write.
"""

import asyncio
import contextlib
import itertools
import logging
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator

import msgspec

from tailrace import Gap, Record
from tailrace._protocol.errors import (
    BrokerUnavailableError,
    InternalError,
    OverloadedError,
    TailraceError,
)
from tailrace._protocol.retries import backoff_seconds
from tailrace._tools import FetchPosition, Positions
from tailrace.broker.web import cursors, limits
from tailrace.broker.web.failures import failure_of
from tailrace.broker.web.outlet import Outlet
from tailrace.broker.web.reading import START, Access, Filter, Piece, TopicView, pieces_of
from tailrace.broker.web.shapes import shown

_KEEP_ALIVE_SECONDS = 15.0
_CATCH_UP_RECORDS, _WRITE_BYTES = 1000, 64 * 1024
_PIECE_OVERHEAD_BYTES = 1024
_SMALL_BYTES, _SMALL_RECORDS = 16 * 1024, 32
"""The limits for a piece that is written without regard to how fast the client reads."""
_ID_ON_EACH_PARTITIONS = 64
"""In a wider topic only the last event of a write has an id, since a cursor is long."""
_RETRY_SECONDS = 0.5
_encode = msgspec.json.Encoder().encode
_log = logging.getLogger(__name__)

_Event = tuple[bytes, FetchPosition]
"""An event without its id, and the position after it."""


def _event(content: Record | Gap, pretty: bool) -> bytes:
    if isinstance(content, Gap):
        return b"event: gap\ndata: %b\n" % _encode(content)
    return b"data: %b\n" % _encode(shown(content, pretty=pretty))


class _FedPiece:
    def __init__(self, piece: Piece) -> None:
        self.piece = piece
        content = piece.content
        self.size_bytes = _PIECE_OVERHEAD_BYTES + (
            0 if isinstance(content, Gap) else len(content.data)
        )
        self.is_small = isinstance(content, Gap) or (
            self.size_bytes <= _SMALL_BYTES and len(content.offsets) <= _SMALL_RECORDS
        )
        self.last_write: tuple[object, bytes] = None, b""
        """What was last made of it, and for a tail in which state. Most are in the same."""
        self._plain: list[_Event] | None = None

    def events(self, wanted: Filter, pretty: bool) -> list[_Event]:
        """The events for tails without options are made only once."""
        piece, is_plain = self.piece, wanted == Filter() and not pretty
        if is_plain and self._plain is not None:
            return self._plain
        if isinstance(piece.content, Gap):
            return [(_event(piece.content, pretty), piece.end)]
        found = [(_event(r, pretty), piece.end.at(r.offset + 1)) for r in piece.records(wanted)]
        self._plain = found if is_plain else self._plain
        return found


class _LiveFeed:
    """Follows the end of a topic, and keeps the last pieces."""

    def __init__(self, access: Access, view: TopicView) -> None:
        self.positions = {n: view.at(n, log.stable_offset) for n, log in view.logs.items()}
        self.count = self.tails = 0
        """How many pieces it has had, and how many tails use it."""
        self.has_ended = False
        self.error: TailraceError | None = None
        self._pieces: deque[_FedPiece] = deque()
        self._size_bytes = 0
        self._waiting: dict[asyncio.Future[None], Callable[[_FedPiece], bool]] = {}
        self._timer = asyncio.get_running_loop().call_later(_KEEP_ALIVE_SECONDS, self._keep_alive)
        self._task = asyncio.create_task(self._follow(access, view))
        self._task.add_done_callback(self._on_done)

    def _on_done(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled():
            _log.error("a live tail failed", exc_info=task.exception())
            self.end(InternalError("the broker's log has the cause"))

    def _wake(self) -> None:
        for woken in self._waiting:
            if not woken.done():
                woken.set_result(None)

    def _keep_alive(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_KEEP_ALIVE_SECONDS, self._keep_alive)
        self._wake()

    def end(self, error: TailraceError | None) -> None:
        if not self.has_ended:
            self.has_ended, self.error = True, error
            self._task.cancel()
            self._timer.cancel()
            self._wake()

    async def _follow(self, access: Access, view: TopicView) -> None:
        for failures in itertools.count():
            reader = access.reader(view, dict(self.positions), None)
            try:
                await reader.run(reader.open())
                while span := await reader.run(reader.next_span()):
                    for piece in pieces_of(view.name, span):
                        self._add(fed := _FedPiece(piece))
                        self._hand_out(fed)
                    await asyncio.sleep(0)
            except TailraceError as error:
                if not error.retriable:
                    self.end(error)
            finally:
                reader.disconnect()
            await asyncio.sleep(backoff_seconds(failures))

    def _add(self, fed: _FedPiece) -> None:
        self._pieces.append(fed)
        self.positions[fed.piece.partition] = fed.piece.end
        self.count, self._size_bytes = self.count + 1, self._size_bytes + fed.size_bytes
        while self._size_bytes > limits.FEED_BYTES and len(self._pieces) > 1:
            self._size_bytes -= self._pieces.popleft().size_bytes

    def _hand_out(self, fed: _FedPiece) -> None:
        for woken, pass_on in self._waiting.items():
            if not (woken.done() or (fed.is_small and pass_on(fed))):
                woken.set_result(None)
        fed.last_write = None, b""

    def piece(self, number: int) -> _FedPiece | None:
        """Return None if the piece is no longer kept."""
        return (
            self._pieces[number - self.count] if self.count - number <= len(self._pieces) else None
        )

    async def wait(self, pass_on: Callable[[_FedPiece], bool]) -> None:
        """Wait for a piece that is large or that `pass_on` declines, or for the next keep-alive."""
        self._waiting[woken := asyncio.get_running_loop().create_future()] = pass_on
        try:
            await woken
        finally:
            del self._waiting[woken]


class Feeds:
    """One login's feeds."""

    _all_feeds = _all_tails = 0

    def __init__(self, access: Access) -> None:
        self.access = access
        self._feeds: dict[int, _LiveFeed] = {}
        self._is_closed = False

    @contextlib.contextmanager
    def joining(self, whole: TopicView) -> Iterator[_LiveFeed]:
        """`whole` has all partitions of the topic."""
        if self._is_closed:
            raise BrokerUnavailableError("the server is stopping")
        feed = self._feeds.get(whole.id)
        if Feeds._all_tails >= limits.MAX_TAILS or (
            not feed and Feeds._all_feeds >= limits.MAX_FEEDS
        ):
            raise OverloadedError(
                f"a server has at most {limits.MAX_TAILS:,} live tails, "
                f"of {limits.MAX_FEEDS} topics"
            )
        if not feed or feed.has_ended:
            feed = self._feeds[whole.id] = _LiveFeed(self.access, whole)
        Feeds._all_feeds += not feed.tails
        feed.tails, Feeds._all_tails = feed.tails + 1, Feeds._all_tails + 1
        try:
            yield feed
        finally:
            feed.tails, Feeds._all_tails = feed.tails - 1, Feeds._all_tails - 1
            if not feed.tails:
                Feeds._all_feeds -= 1
                feed.end(None)
                if self._feeds.get(whole.id) is feed:
                    del self._feeds[whole.id]

    def close(self, error: TailraceError | None) -> None:
        self._is_closed = True
        for feed in self._feeds.values():
            feed.end(error)


class LiveTail:
    """One client's stream. While it is behind the feed, it reads pages of its own."""

    def __init__(
        self,
        view: TopicView,
        partitions: range,
        positions: Positions,
        wanted: Filter,
        pretty: bool,
        outlet: Outlet,
    ) -> None:
        self._view, self._partitions, self._positions = view, partitions, positions
        self._wanted, self._pretty, self._outlet = wanted, pretty, outlet
        self._number = 0
        """The number of the feed's piece that is next."""

    def _id(self) -> bytes:
        return b"id: %b\n" % cursors.encode(self._view.id, self._positions).encode()

    def _writes(self, events: list[tuple[int, _Event]]) -> Iterator[bytes]:
        positions, lines, size_bytes = self._positions, list[bytes](), 0
        for index, (partition, (event, after)) in enumerate(events, 1):
            positions[partition], size_bytes = after, size_bytes + len(event)
            is_last = size_bytes >= _WRITE_BYTES or index == len(events)
            has_id = is_last or len(positions) <= _ID_ON_EACH_PARTITIONS
            lines += event, self._id() if has_id else b"", b"\n"
            if is_last:
                yield b"".join(lines)
                lines, size_bytes = [], 0

    async def stream(self, feeds: Feeds, whole: TopicView) -> AsyncGenerator[bytes]:
        """What may refuse the tail happens before the first write, which has only an id."""
        with feeds.joining(whole) as feed:
            yield b"retry: 1000\n%b\n" % self._id()
            try:
                while not feed.has_ended:
                    self._number = feed.count
                    ends = {n: at for n, at in feed.positions.items() if n in self._partitions}
                    async for write in self._catch_up(feeds.access, feed, ends):
                        yield write
                    async for write in self._keep_up(feed):
                        yield write
                error = feed.error
            except TailraceError as failure:
                error = failure
            if error:
                yield b"event: error\ndata: %b\n\n" % _encode(failure_of(error)[1])

    async def _catch_up(
        self, access: Access, feed: _LiveFeed, ends: Positions
    ) -> AsyncGenerator[bytes]:
        while not feed.has_ended:
            try:
                page = await access.forwards(
                    self._view, self._positions, ends, self._wanted, _CATCH_UP_RECORDS
                )
            except TailraceError as error:
                if not error.retriable:
                    raise
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            for write in self._writes(
                [(e.partition, (_event(e, self._pretty), at)) for e, at in page.events]
            ):
                yield write
            self._positions = page.positions
            if not page.more:
                return

    async def _keep_up(self, feed: _LiveFeed) -> AsyncGenerator[bytes]:
        """Pass on the feed's pieces, until the next is no longer kept."""
        while not feed.has_ended:
            if self._number == feed.count:
                await feed.wait(self._pass_on)
                if self._number == feed.count:
                    yield b"%b\n" % self._id()  # It keeps proxies from closing the connection.
                continue
            if (fed := feed.piece(self._number)) is None:
                return
            self._number += 1
            if self._lacks(fed.piece):
                for write in self._writes(self._events_of(fed)):
                    yield write
                self._positions[fed.piece.partition] = fed.piece.end

    def _lacks(self, piece: Piece) -> bool:
        offset = self._positions.get(piece.partition, START).offset
        return piece.partition in self._partitions and offset < piece.end.offset

    def _events_of(self, fed: _FedPiece) -> list[tuple[int, _Event]]:
        partition, events = fed.piece.partition, fed.events(self._wanted, self._pretty)
        offset = self._positions.get(partition, START).offset
        return [(partition, each) for each in events if each[1].offset > offset]

    def _pass_on(self, fed: _FedPiece) -> bool:
        """Write the piece at once. Return False if the client has yet to take earlier writes."""
        if not self._outlet.is_clear():
            return False
        self._number += 1
        if self._lacks(piece := fed.piece):
            state, write = fed.last_write
            if state != (self._wanted, self._pretty, self._positions):
                state = self._wanted, self._pretty, self._positions.copy()
                write = b"".join(self._writes(self._events_of(fed)))
                fed.last_write = state, write
            self._outlet.write(write)
            self._positions[piece.partition] = piece.end
        return True
