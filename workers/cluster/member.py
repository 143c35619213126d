"""What a node does with the copies that sequencers give it. It does no I/O but through its `Disk`.

It trusts a sequencer about what is released and where a segment ends. It decides only whom to
refuse, what to say of a copy's condition, and when a copy may go.
"""

from collections.abc import Collection, Iterable
from typing import Protocol

from msgspec import Struct

from tailrace import _wire as wire
from tailrace._errors import FencedError, NotOwnerError, StorageError, TailraceError
from tailrace._wire import Payload
from workers.api import copies
from workers.api.copies import Address, Condition, CopyRun, Span
from workers.cluster.documents import Log
from workers.cluster.ports import Answer, OnAppended


class Seal(Struct):
    """What a node remembers of a log, apart from its copies."""

    epoch: int = 0
    created: int = 0
    """The id of the last open segment that it has made a copy of. Ids rise."""
    revision: int = 0
    """Its copies were listed at this revision of etcd, or before."""


class Copy(Protocol):
    @property
    def span(self) -> Span: ...
    @property
    def end_offset(self) -> int: ...
    @property
    def closed(self) -> bool: ...
    @property
    def condition(self) -> Condition: ...

    def append(self, batches: Payload, on_synced: OnAppended) -> None: ...
    def sync(self) -> None: ...
    def close(self, span: Span) -> None:
        """End it there, for good."""

    def state(self) -> bytes: ...
    def save_state(self, state: Payload) -> None: ...
    async def read(self, offset: int, stop_offset: int, max_bytes: int) -> Answer: ...
    async def search(self, timestamp_ms: int, offset: int, stop_offset: int) -> CopyRun: ...


class Disk(Protocol):
    """What returns is durable, unless it says otherwise. Failures are TailraceErrors."""

    def seal(self, log: Log) -> Seal: ...
    def save_seal(self, log: Log, seal: Seal) -> None: ...
    def ids(self, log: Log) -> Collection[int]: ...
    def find(self, log: Log, segment: int, *, draft: bool = False) -> Copy | None: ...
    def create(self, log: Log, segment: int, base: int, state: Payload, *, draft: bool) -> None: ...
    def promote(self, log: Log, span: Span, *, has_losses: bool) -> None: ...
    def drop(self, log: Log, segment: int) -> None: ...


class Member:
    def __init__(self, directory: str, disk: Disk) -> None:
        self.doubtful: set[Log] = set()
        """The logs of which it may have copies that are listed no more."""
        self._directory = directory
        self._disk = disk
        self._seals: dict[Log, Seal] = {}

    def _seal_of(self, log: Log) -> Seal:
        if log not in self._seals:
            self._seals[log] = self._disk.seal(log)
        return self._seals[log]

    def _log_of(self, to: Address) -> Log:
        if to.directory != self._directory:  # ★ Else a wiped node would say "never created".
            raise NotOwnerError(f"its data directory is {self._directory}, not {to.directory}")
        return Log(to.topic_id, to.partition)

    def _admit(self, to: Address) -> Log:
        log = self._log_of(to)
        if to.epoch < self._seal_of(log).epoch:  # ★ One seal stops the old sequencer.
            raise FencedError("the log has a later sequencer")
        return log

    def _note(self, log: Log, epoch: int, created: int = 0, revision: int = 0) -> None:
        old = self._seal_of(log)
        new = Seal(max(old.epoch, epoch), max(old.created, created), max(old.revision, revision))
        if new != old:
            self._disk.save_seal(log, new)  # ★ Before the answer.
            self._seals[log] = new

    def append(self, part: copies.AppendPart, batches: Payload, on_reply: OnAppended) -> None:
        try:
            copy = self._disk.find(self._admit(part), part.segment, draft=part.draft)
            if copy is None or copy.closed or copy.condition == "damaged":
                raise StorageError("its copy of the segment is missing, closed or damaged")
            if copy.end_offset != part.offset:
                raise StorageError(f"its copy ends at {copy.end_offset}, not {part.offset}")
            copy.append(batches, on_reply)  # ★ It answers after the sync.
        except TailraceError as error:
            on_reply(error)

    async def answer(self, request: copies.CopyRequest, payload: Payload) -> Answer:
        if isinstance(request, copies.ReadCopy | copies.SearchCopy):
            return await self._read(request)
        to, disk = request.to, self._disk
        if isinstance(request, copies.ReadState):
            copy = disk.find(self._log_of(to), to.segment)
            return Answer(wire.Done(), memoryview(copy.state() if copy else b""))
        if isinstance(request, copies.CheckCopies):
            return Answer(self._check(self._log_of(to), request))
        log = self._admit(to)
        if isinstance(request, copies.SealCopy):
            return Answer(self._seal(log, to))
        if isinstance(request, copies.CreateCopy):
            self._create(log, request, payload)
        elif isinstance(request, copies.FinishCopy):
            draft = disk.find(log, to.segment, draft=True)
            if draft is None or draft.end_offset != request.span.end_offset:
                raise StorageError("its draft of the segment is missing or short")
            disk.promote(log, request.span, has_losses=request.has_losses)
        elif payload and (copy := disk.find(log, to.segment)):
            copy.save_state(payload)
        return Answer(wire.Done())

    def _create(self, log: Log, request: copies.CreateCopy, state: Payload) -> None:
        to = request.to
        # A late repeat must not put an empty copy in the place of a lost one.
        if not to.draft and to.segment <= self._seal_of(log).created:
            raise StorageError("it has had that segment before")
        if not to.draft and self._disk.find(log, to.segment):  # A repair has overtaken this.
            raise StorageError("it has that segment already")
        self._disk.create(log, to.segment, request.base_offset, state, draft=to.draft)
        self._note(log, to.epoch, 0 if to.draft else to.segment, request.revision)

    def _seal(self, log: Log, to: Address) -> copies.Sealed:
        self._note(log, to.epoch)
        copy = self._disk.find(log, to.segment)
        if copy is None:
            never_had = to.segment > self._seal_of(log).created  # ★ Else it has gone missing.
            return copies.Sealed(None, "intact" if never_had else "damaged")
        copy.sync()  # ★ The segment may be closed with all of this, and counted as complete here.
        return copies.Sealed(copy.span, copy.condition)

    def _check(self, log: Log, request: copies.CheckCopies) -> copies.Checked:
        seal = self._seal_of(log)
        seal.revision = max(seal.revision, request.revision)
        if set(self._disk.ids(log)) - set(request.listed):
            self.doubtful.add(log)
        faulty = []
        for span in request.closed:
            copy = self._disk.find(log, span.id)
            if copy and not copy.closed and copy.end_offset >= span.end_offset:
                copy.close(span)
            if not (copy and copy.closed and _is_sound(copy)):
                faulty.append(span.id)
        if request.to.segment and not _is_sound(self._disk.find(log, request.to.segment)):
            faulty.append(request.to.segment)
        return copies.Checked(faulty)

    async def _read(self, request: copies.ReadCopy | copies.SearchCopy) -> Answer:
        copy = self._disk.find(self._log_of(request.to), request.to.segment)
        end_offset = copy.end_offset if copy else 0
        hole = CopyRun((0, end_offset), (0, request.stop_offset), hole=True)
        if copy is None or request.offset >= end_offset:
            return Answer(hole)
        stop = min(request.stop_offset, end_offset)
        if isinstance(request, copies.ReadCopy):
            return await copy.read(request.offset, stop, request.max_bytes)
        found = await copy.search(request.timestamp_ms, request.offset, stop)
        return Answer(hole if found.start[1] == stop < request.stop_offset else found)

    def sweep(self, log: Log, listed: Iterable[int], revision: int) -> bool:
        """Drop the copies that a linearizable read does not list. Return False if it is too old."""
        if revision < self._seal_of(log).revision:  # ★
            return False
        for segment in set(self._disk.ids(log)) - set(listed):
            self._disk.drop(log, segment)
        return True

    def forget(self, log: Log) -> None:
        """Its topic was deleted."""
        self._seals.pop(log, None)


def _is_sound(copy: Copy | None) -> bool:
    return copy is not None and copy.condition != "damaged"
