"""Gives a log's batches their offsets, and releases each when a whole copyset has synced it.

It never waits for a member that fails or lags. It closes the segment at the release point, opens
the next on another copyset, and sends the rest again. etcd is asked only then.
"""

import asyncio
import contextlib
import itertools
import logging
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from tailrace._client.session import backoff_seconds
from tailrace._errors import (
    BrokerUnavailableError,
    FencedError,
    NotEnoughReplicasError,
    TailraceError,
)
from tailrace._limits import GIB
from tailrace._records import layout
from tailrace._records.layout import BatchHeader
from tailrace._wire import Payload
from workers.api.copies import CreateCopy, SaveState
from workers.api.topics import TopicSettings
from workers.cluster.documents import SEGMENT_OFFSETS, Placed
from workers.cluster.listing import Change, DeposedError, Listing, PlacedSegment
from workers.cluster.ports import MAX_OPERATIONS, Ports
from workers.cluster.reading import Reader
from workers.cluster.state import State
from workers.cluster.stream import STALL_SECONDS, Batch, Stream
from workers.cluster.takeover import Takeover
from workers.partitions import epochs
from workers.wal.manifest import now_ms

_TICK_SECONDS = 0.05
_SLOW_SECONDS, _VERY_SLOW_SECONDS = 0.05, 0.25
"""A member that drags so much is replaced if there is a spare, and then even if there is none."""
_MAX_SEGMENT_BYTES = 3 * GIB
"""While etcd is away a segment outgrows its setting, up to what its index can address."""
_VERIFY_SECONDS = 1.0
_log = logging.getLogger(__name__)


class Sequencer:
    def __init__(self, ports: Ports, listing: Listing, settings: TopicSettings) -> None:
        self.listing = listing
        self.reader = Reader(ports, listing)
        self.settings = settings
        self.state = State()
        """At the release point."""
        self.anchor: PlacedSegment | None = None
        """The newest segment whose copies have a state. It and those after it have to stay."""
        self.switching = False
        self.written_offset = 0
        self.unreleased_bytes = 0
        self.trouble: TailraceError | None = None
        """Why the log cannot move."""
        self.on_release: Callable[[int], None] = lambda _: None
        self.on_trouble: Callable[[TailraceError], None] = lambda _: None
        self._ports = ports
        self._clock = asyncio.get_running_loop().time
        self._stream: Stream | None = None
        self._unsent: deque[Batch] = deque()
        self._sent_bytes = 0
        """To the open segment."""
        self._renewal: asyncio.Future[TailraceError | None] | None = None
        self._moved_at = self._clock()
        self._wake = asyncio.Event()

    @property
    def copyset(self) -> list[str]:
        return self._stream.copyset if self._stream else []

    async def take_over(self) -> None:
        """After `listing.take`. It waits for as long as the copies that it needs are down."""
        listing = self.listing
        takeover = Takeover(self._ports, listing, self.reader)
        for failures in itertools.count():
            try:
                async with self._ports.turns:
                    await takeover.close_open_segment()
                    self.state, self.anchor = await takeover.load_state()
                break
            except DeposedError:
                raise
            except TailraceError as error:
                self.trouble = error
                await asyncio.sleep(backoff_seconds(failures))
        self.trouble, self.written_offset = None, listing.end_offset

    # Appending

    def append(self, batch: memoryview, header: BatchHeader) -> None:
        """Stamp it and queue it. `flush` sends it."""
        offset = self.written_offset
        layout.stamp(batch, offset, self.listing.record.epoch)
        self.written_offset += header.last_offset_delta + 1
        if not self.unreleased_bytes:
            self._moved_at = self._clock()
            self._wake.set()
        self.unreleased_bytes += len(batch)
        self._unsent.append(Batch(bytes(batch), header, offset, self.written_offset))

    def flush(self) -> None:
        while self._stream and self._unsent and self._fits(self._unsent[0]):
            self._sent_bytes += len(self._unsent[0].data)
            self._stream.send(self._unsent.popleft())
        if self._unsent and not (self._stream and self._stream.unreleased):
            self._wake.set()

    def _fits(self, batch: Batch) -> bool:
        segment = self.listing.open_segment
        assert segment
        info, size = segment.info, self._sent_bytes + len(batch.data)
        if batch.end_offset > info.ceiling or size > _MAX_SEGMENT_BYTES:
            return False
        full = (
            size > self.settings.roll_bytes or now_ms() - info.created_ms >= self.settings.roll_ms
        )
        return not (full and self._sent_bytes and self._ports.store.in_touch)

    def _release(self, batches: list[Batch]) -> None:
        segment = self.listing.open_segment
        assert segment
        info, now = segment.info, now_ms()
        for batch in batches:
            self.state.apply(batch.header, batch.data, batch.offset, now)
            self.unreleased_bytes -= len(batch.data)
            info.size += len(batch.data)
            info.records += batch.header.records
            info.max_timestamp_ms = max(info.max_timestamp_ms, batch.header.max_timestamp_ms)
        info.end_offset, info.written_ms = batches[-1].end_offset, now
        self.trouble, self._moved_at = None, self._clock()
        self.on_release(info.end_offset)
        self.flush()

    def _on_failure(self, directory: str, error: TailraceError) -> None:
        self._stop_stream()
        if isinstance(error, FencedError):
            self.listing.depose()
        else:
            self._shun(directory, str(error))
            self._wake.set()

    def _shun(self, directory: str, why: str) -> None:
        fleet = self._ports.fleet
        if not fleet.is_shunned(directory):
            _log.warning("%s steers around %s: %s", self.listing, fleet.name(directory), why)
        fleet.shun(directory)

    def _stop_stream(self) -> None:
        if self._stream:
            self._unsent.extendleft(reversed(self._stream.stop()))
            self._stream = None

    def close(self) -> None:
        self._stop_stream()
        self.listing.depose()
        if self._renewal:
            self._renewal.set_result(DeposedError())
            self._renewal = None

    # Changing segments

    def renew(self) -> asyncio.Future[TailraceError | None]:
        """Have the next segment opened. The future gives why that has failed, if it has."""
        loop = asyncio.get_running_loop()
        if self.listing.deposed.is_set():
            raise DeposedError
        self._renewal = self._renewal or loop.create_future()
        self._wake.set()
        return asyncio.shield(self._renewal)

    async def run(self) -> None:
        """Keep the log moving, until it is cancelled or raises DeposedError."""
        failures = 0
        while True:
            ticked = await self._rest()
            renewal, self._renewal = self._renewal, None
            failure: TailraceError | None = DeposedError()
            try:
                if self._has_laggard(ticked) or renewal or self._is_blocked():
                    self.switching = True
                    await self._switch()
                failure, failures = None, 0
            except DeposedError:
                raise
            except TailraceError as error:
                failure, failures = error, failures + 1
                if not self._stream or isinstance(error, NotEnoughReplicasError):
                    self.trouble = error
                await asyncio.sleep(backoff_seconds(failures))
            finally:
                self.switching = False
                if renewal:
                    renewal.set_result(failure)
            self.flush()
            if not self.unreleased_bytes:
                self.trouble = None

    async def _rest(self) -> bool:
        """Return whether a whole tick has passed."""
        try:
            async with asyncio.timeout(_TICK_SECONDS if self.unreleased_bytes else None):
                await self._wake.wait()
        except TimeoutError:
            return True
        self._wake.clear()
        return False

    def check_progress(self) -> None:
        """To be called now and then, so that those who wait hear why they do."""
        if self.unreleased_bytes and self._clock() - self._moved_at >= STALL_SECONDS:
            away = "its members do not" if self._ports.store.in_touch else "etcd does not"
            error = BrokerUnavailableError(f"{self.listing} cannot go on: {away} answer")
            self.trouble = self.trouble or error
            self.on_trouble(self.trouble)

    def _is_blocked(self) -> bool:
        self.flush()
        return bool(self._unsent) and not (self._stream and self._stream.unreleased)

    def _has_laggard(self, ticked: bool) -> bool:
        if self._stream is None:
            return False
        stream, fleet = self._stream, self._ports.fleet
        spare = bool(set(fleet.fit()) - set(stream.copyset))
        slow = stream.dragging(_SLOW_SECONDS if spare else _VERY_SLOW_SECONDS)
        # To leave out a member that is only busy would add a repair to its load, and cost a copy.
        lagging = stream.tick(_TICK_SECONDS * ticked, lambda each: spare or fleet.is_late(each))
        if not lagging and len(set(fleet.fit()) - set(slow)) < self.settings.fewest_replicas:
            return False
        for directory in lagging or slow:
            self._shun(directory, "it does not answer" if lagging else "it is slow")
        return bool(lagging or slow) and self._ports.store.in_touch

    def pick_copyset(self) -> list[str]:
        return self._ports.fleet.copyset(self.settings.replicas, self.settings.fewest_replicas)

    async def _switch(self) -> None:
        listing = self.listing
        async with self._ports.turns:
            self.pick_copyset()  # Without one, this raises before etcd is asked.
            if self._stream:  # It may yet go on, but not once etcd has been asked to end it.
                await self._verify()
            copyset = self.pick_copyset()
            self._stop_stream()
            offset = listing.end_offset
            new = Placed(listing.new_id(), offset, offset, written_ms=now_ms(), created_ms=now_ms())
            new.ceiling, new.epoch = offset + SEGMENT_OFFSETS, listing.record.epoch
            new.copies = dict.fromkeys(copyset, False)
            await listing.change(lambda: self._succession(new))
            # ★ Before the first append, or a seal could not tell "never created" from "not yet".
            state = self.state.pack()
            created = await asyncio.gather(*(self._create(new, each, state) for each in copyset))
        if not all(created):
            raise BrokerUnavailableError(f"{listing} cannot open a segment for now")
        self.anchor, self._sent_bytes = listing.by_id[new.id], 0
        addresses = [listing.address(directory, new.id) for directory in copyset]
        self._stream = Stream(
            self._ports.members, addresses, offset, self._clock, self._release, self._on_failure
        )

    async def _verify(self) -> None:
        try:
            async with asyncio.timeout(_VERIFY_SECONDS):
                await self.listing.verify()
        except TimeoutError:
            self._ports.store.in_touch = False
            raise BrokerUnavailableError(f"{self.listing} gets no answer from etcd") from None

    def _succession(self, new: Placed) -> Change:
        """★ One change closes the open segment at the release point, and opens the next."""
        listing, record = self.listing, self.listing.record
        useless = [s for s in listing.segments if s.info.empty and s is not self.anchor]
        put = [new]
        if (old := listing.open_segment) and old not in useless:
            put.append(replace(old.info, sealed=True, copies=dict.fromkeys(old.info.copies, True)))
        known = epochs.since(record.epochs, record.start_offset)
        if not known or known[-1][0] != record.epoch:
            known = epochs.begin(known, new.base_offset, record.epoch)
        return Change(put, useless[2 - MAX_OPERATIONS :], {"epochs": known})

    async def _create(self, info: Placed, directory: str, state: Payload) -> bool:
        to = self.listing.address(directory, info.id)
        try:
            await self._ports.members.call(
                CreateCopy(to, info.base_offset, self.listing.revision), state
            )
        except FencedError:
            raise self.listing.depose() from None
        except TailraceError as error:
            self._shun(directory, str(error))
            return False
        return True

    # Beside the appends

    async def confirm(self) -> None:
        """Return only if no other sequencer had begun to serve by the time of the call."""
        if self._stream is None and (error := await self.renew()):
            raise error
        stream, listing = self._stream, self.listing
        if stream is None:
            await listing.verify()
            return
        # With no state to save, a member only says whether it has been sealed.
        asks = [SaveState(listing.address(d, listing.segments[-1].info.id)) for d in stream.copyset]
        calls = map(self._ports.members.call, asks)
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        for directory, outcome in zip(stream.copyset, outcomes, strict=True):
            if isinstance(outcome, TailraceError):
                if stream is self._stream and (
                    self._ports.store.in_touch or isinstance(outcome, FencedError)
                ):
                    self._on_failure(directory, outcome)
                await listing.verify()
                return

    async def checkpoint(self) -> int:
        """Shorten the next takeover. Return the size of the state."""
        state, segment = self.state.pack(), self.listing.open_segment
        for directory in self.copyset if segment else ():
            assert segment
            with contextlib.suppress(TailraceError):
                to = self.listing.address(directory, segment.info.id)
                await self._ports.members.call(SaveState(to), state)
        return len(state)

    def is_removable(self, segment: PlacedSegment) -> bool:
        """Whether a takeover could do without it."""
        anchor, info = self.anchor, segment.info
        if anchor is None or segment is anchor:
            return False
        return info.sealed and (info.empty or info.end_offset <= anchor.info.base_offset)
