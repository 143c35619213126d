"""Fetch. Workers hide aborted batches, so none are listed."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable

from kio.schema.errors import ErrorCode as Code
from msgspec import UNSET

from tailrace._protocol import wire
from tailrace._protocol.limits import MAX_FETCH_BYTES, MAX_FETCH_WAIT_MS
from tailrace._protocol.records import layout, markers
from tailrace._protocol.values import Isolation
from tailrace.broker.kafka import codes, epochs, topic_ids
from tailrace.broker.kafka.caller import Caller
from tailrace.broker.kafka.codec import Fields
from tailrace.broker.kafka.fetch_sessions import MAX_UNWATCHED, Ends, FetchSession, SessionError
from tailrace.broker.kafka.fetch_watches import Key, Watches
from tailrace.broker.kafka.offsets import within
from tailrace.broker.kafka.produce import partition_of
from tailrace.workers.api.kafka import Envelope

Place = tuple[str, int]

_UNKNOWN_ENDS = -1, -1, -1
_NOTHING = memoryview(b"")
_GAPS = {
    "trimmed": Code.offset_out_of_range,
    "evicted": Code.offset_out_of_range,
    # With "out of range" a client would move by itself, by auto.offset.reset, and tell nobody.
    "lost": Code.corrupt_message,
}
_LOST_PAUSE_SECONDS = 0.2
"""The delay before a lost range is reported, since some clients retry at once, for ever."""


def _passable(batches: memoryview, next_offset: int, epoch: int) -> memoryview:
    """Replace a run of empty batches with a marker at its end, which every client steps over.

    KafkaJS would fetch the run itself again and again.
    """
    if not batches or any(header.records for header, _ in layout.split(batches)):
        return batches
    marker = markers.marker(0, 0, commit=True)
    layout.stamp(marker, next_offset - 1, epoch or layout.NULL)
    return marker


class _Gathering:
    """Reads for one fetch, again and again until it has `min_bytes` or its time is up.

    In a session it reads the partitions that are due, and adds those that become due meanwhile.
    """

    def __init__(self, caller: Caller, request: Fields, session: FetchSession | None) -> None:
        self.topics: list[Fields] = []
        self.codes: dict[Place, Code] = {}
        self.ends: dict[Place, Ends] = {}
        self.has_loss = False
        self._caller, self._request, self._session = caller, request, session
        self._watches = Watches() if session is None else session.watches
        self._parts: dict[Place, wire.ReadPart] = {}
        self._limits: dict[Place, int] = {}
        self._pieces: dict[Place, list[memoryview]] = {}
        self._last_epochs: dict[Place, int] = {}
        self._size_bytes = 0
        self._taken: set[Key] = set()
        self._at_end: set[Place] = set()
        """The partitions at whose end the last read has found the client."""
        self._changed: set[Key] = set()
        """The partitions that have become due since the last read began."""
        self._read_id = 0
        self._has_more = False
        """A partition has been added since the last read began."""
        self._woken = asyncio.Event()
        self._add(request.topics)

    def _add(self, topics: list[Fields]) -> None:
        self._caller.name_topics(topics, "topic")
        self.topics += topics
        for topic in topics:
            for each in topic.partitions:
                place = topic.topic, partition_of(each.partition)
                offset = within(each.fetch_offset)
                self._parts[place] = wire.ReadPart(*place, topic.pinned, offset=offset)
                self._limits[place] = max(0, each.partition_max_bytes)

    def _on_news(self) -> None:
        """Add the partitions that are due, and end a wait that does not include them."""
        topics = self._session.take_due() if self._session else []
        for topic in topics:
            self._changed.update(each.key for each in topic.partitions)
            topic.partitions = [each for each in topic.partitions if each.key not in self._taken]
            self._taken.update(each.key for each in topic.partitions)
        self._add(topics := [topic for topic in topics if topic.partitions])
        if topics and not self._has_more:
            self._has_more = True
            self._caller.cut_short(self._read_id)
        self._woken.set()

    async def run(self, wait_ms: int) -> None:
        ends_at = time.monotonic() + wait_ms / 1000
        await self._watches.renew()
        self._watches.listen(self._on_news)
        try:
            await self._read_until(ends_at)
            if self.is_empty and not self.codes and (self._has_more or self._watches.renewals()):
                # An empty response would say that a late worker has nothing.
                await self._await_news(None, self._watches.renewals)
                await self._read_until(0)
        finally:
            self._watches.listen(None)
        # Only now is it sure that the gateway knows the epochs in which the workers have read.
        for place in self._fenced():
            self._fence(place)

    async def _read_until(self, ends_at: float) -> None:
        enough = min(self._request.min_bytes, self._request.max_bytes, MAX_FETCH_BYTES)
        while True:
            wait_ms = max(0, math.ceil((ends_at - time.monotonic()) * 1000))
            if self._watches.was_cut_off or self._fenced():
                wait_ms = 0
            if self._limits:
                may_go_on = await self._read(wait_ms)
            else:
                self._has_more = False
                await self._await_news(wait_ms / 1000, lambda: len(self._watches) > 0)
                may_go_on = self._has_more
            if not (may_go_on and wait_ms) or (self._size_bytes and self._size_bytes >= enough):
                return

    async def _await_news(self, seconds: float | None, may_come: Callable[[], object]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while may_come() and not (self._has_more or self._watches.was_cut_off):
                    self._woken.clear()
                    await self._woken.wait()

    async def _read(self, wait_ms: int) -> bool:
        """Return whether a further read could add to the response."""
        request, places = self._request, list(self._limits)
        parts = [self._parts[place] for place in places]
        isolation: Isolation = "read_committed" if request.isolation_level else "read_uncommitted"
        room = max(min(request.max_bytes, MAX_FETCH_BYTES) - self._size_bytes, 0)
        read = wire.Fetch(parts, room, wait_ms, "batch", isolation)
        most = max(self._limits.values())
        self._at_end, self._changed, self._has_more = set(), set(), False
        self._read_id, answer = self._caller.start(Envelope(read, partition_bytes=most))
        reply, payloads = await answer
        if isinstance(reply, wire.Error):
            reply = wire.Fetched([wire.FetchedPart(*place, error=reply) for place in places])
            payloads = [_NOTHING] * len(places)
        assert isinstance(reply, wire.Fetched)
        for each in () if reply.ranges is UNSET else reply.ranges:
            place = each.topic, each.partition
            self.ends[place] = each.end_offset, each.stable_offset, each.start_offset
            stop_offset = each.stable_offset if request.isolation_level else each.end_offset
            if stop_offset <= self._parts[place].offset <= each.end_offset:
                self._at_end.add(place)
        for part, batches in zip(reply.parts, payloads, strict=True):
            self._take(part, batches)
        return bool(reply.parts or self._has_more) and all(payloads)

    def is_idle(self, place: Place, key: Key) -> bool:
        return place in self._at_end and key not in self._changed

    def _take(self, part: wire.FetchedPart, batches: memoryview) -> None:
        place = part.topic, part.partition
        if batches:
            self._pieces.setdefault(place, []).append(batches)
            self._parts[place].offset = part.next_offset
            self._last_epochs[place] = part.epoch
            self._size_bytes += len(batches)
            self._limits[place] -= len(batches)
            if self._limits[place] <= 0:
                del self._limits[place]
        elif place in self._pieces:  # The next fetch reports whatever follows these records.
            return
        elif part.error:
            self.codes[place] = codes.of(part.error, codes.PARTITION)
        elif part.gap:
            self.codes[place] = _GAPS[part.gap]
            self.has_loss |= part.gap == "lost"

    @property
    def is_empty(self) -> bool:
        return not self._size_bytes

    def _fenced(self) -> list[Place]:
        found: list[Place] = []
        for topic in self.topics:
            epoch_of = self._caller.metadata.epochs_of(topic.topic)
            found += (
                (topic.topic, partition_of(each.partition))
                for each in topic.partitions
                if epochs.is_fenced(each, epoch_of(each.partition))
            )
        return found

    def _fence(self, place: Place) -> None:
        """Withhold what was found at an offset that may mean another record to the client."""
        if self.codes.get(place) in (None, *_GAPS.values()):
            self.codes[place] = Code.fenced_leader_epoch
            self._pieces.pop(place, None)
            self.ends.pop(place, None)

    def pop_records(self, place: Place) -> memoryview:
        if not (pieces := self._pieces.pop(place, None)):
            return _NOTHING
        batches = pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))
        return _passable(batches, self._parts[place].offset, self._last_epochs[place])


async def _gather(caller: Caller, request: Fields, session: FetchSession | None) -> _Gathering:
    wait_ms = min(max(request.max_wait, 0), MAX_FETCH_WAIT_MS) if request.min_bytes > 0 else 0
    await (found := _Gathering(caller, request, session)).run(wait_ms)
    if found.has_loss and found.is_empty:
        await asyncio.sleep(min(_LOST_PAUSE_SECONDS, wait_ms / 1000))
    return found


def _watch_idle(caller: Caller, session: FetchSession, read: list[Fields]) -> None:
    """Subscribe anew, if a fetch has read many idle partitions only because none is watched."""
    owner = caller.metadata.owner
    unwatched = [
        owner(topic.topic, each.partition)
        for topic in read
        for each in topic.partitions
        if each.is_idle and each.key not in session.watches
    ]
    if len(unwatched) <= MAX_UNWATCHED:
        return
    topics = {given: session.topic(given, []) for given in {key[0] for key in session.served()}}
    caller.name_topics(topics.values(), "topic")
    parts: dict[int, dict[Key, wire.ReadPart]] = {worker: {} for worker in unwatched}
    for key in session.served():
        topic, number = topics[key[0]], key[1]
        if (worker := owner(topic.topic, number)) in parts:
            parts[worker][key] = wire.ReadPart(topic.topic, number, topic.pinned, offset=0)
    for worker, own in parts.items():
        session.watches.subscribe(caller, worker, own)


async def fetch(caller: Caller, request: Fields) -> Fields:
    try:
        session = caller.fetch_sessions.resume(caller.id, request)
    except SessionError as error:
        return Fields(error_code=error.code, session_id=0, responses=())
    is_full = not (session and request.session_epoch)
    found = await _gather(caller, request, session)

    def answer(topic: Fields, asked: Fields) -> Fields | None:
        place = topic.topic, partition_of(asked.partition)
        code = topic_ids.code_for(topic, found.codes.get(place, Code.none))
        ends, records = found.ends.get(place), found.pop_records(place)
        is_news = session and session.note(
            asked, code, ends, has_records=bool(records), is_idle=found.is_idle(place, asked.key)
        )
        if not (is_full or is_news):
            return None
        high_watermark, stable_offset, start_offset = ends or _UNKNOWN_ENDS
        return Fields(
            partition_index=asked.partition,
            error_code=code,
            high_watermark=high_watermark,
            last_stable_offset=stable_offset,
            log_start_offset=start_offset,
            aborted_transactions=(),
            preferred_read_replica=-1,
            records=records,
        )

    answers = [[answer(topic, each) for each in topic.partitions] for topic in found.topics]
    if session and not is_full:
        _watch_idle(caller, session, found.topics)
    for topic, own in zip(found.topics, answers, strict=True):
        topic.partitions = list(filter(None, own))
    topics = [topic for topic in found.topics if is_full or topic.partitions]
    return Fields(error_code=Code.none, session_id=session.id if session else 0, responses=topics)
