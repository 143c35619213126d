"""A member's disk. Each copy is a folder with one ordinary segment, its manifest and its watermark.

    state        of the log's producers at the segment's base; `checkpoint` may have a later one
    condition    is there once the copy is known not to be intact
    losses       is there if empty batches stand for lost ones

A copy of a closed segment is written in `<id>.draft`, and has a manifest only once it is whole.
"""

import contextlib
import glob
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

from tailrace._errors import BrokerUnavailableError, CorruptBatchError, StorageError
from tailrace._records.compression import Inflater
from tailrace._records.walk import walk_batches
from tailrace._wire import Payload
from workers import durable
from workers.api.copies import Condition, CopyRun, Span
from workers.cluster.documents import Log, span_of, take_span
from workers.cluster.member import Seal
from workers.cluster.ports import Answer, OnAppended
from workers.wal import manifest, watermark
from workers.wal.files import storage_error
from workers.wal.index import INTERVAL_BYTES, IndexDamagedError
from workers.wal.manifest import Home, Manifest, SegmentInfo, now_ms
from workers.wal.reader import NO_LIMIT, Run
from workers.wal.segment import Segment
from workers.wal.store import SegmentGoneError, SegmentStore

STATE_FILE = "state"
_CHECKPOINT_FILE, _CONDITION_FILE, _LOSSES_FILE = "checkpoint", "condition", "losses"
_DRAFT = ".draft"
_SPARE_BYTES = 2**62
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def _disk_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        raise storage_error(cause, doing) from None
    except SegmentGoneError:
        raise BrokerUnavailableError("the copy has just been replaced") from None


class DiskCopy:
    def __init__(
        self, copies: "Copies", segment: Segment, *, closed: bool, reopened: bool = False
    ) -> None:
        self.segment = segment
        self.closed = closed
        self.draft = segment.home.folder.name.endswith(_DRAFT)
        self._copies = copies
        self._store = copies.store
        self._folder = segment.home.folder
        self._marked: Condition = "recovered" if reopened else "intact"
        self.has_losses = (self._folder / _LOSSES_FILE).exists()
        segment.is_copy = True
        with contextlib.suppress(FileNotFoundError):
            torn = (self._folder / _CONDITION_FILE).read_bytes() == b"torn"
            self._marked = "torn" if torn else "damaged"

    @property
    def span(self) -> Span:
        return span_of(self.segment.info)

    @property
    def end_offset(self) -> int:
        return self.segment.info.end_offset

    @property
    def condition(self) -> Condition:
        segment = self.segment
        if segment.sync_failure or (self.closed and segment.log.size() < segment.info.size):
            return "damaged"
        return self._marked

    def mark(self, condition: Condition, why: str) -> None:
        if self._marked not in (condition, "damaged"):
            self._marked = condition
            if condition == "damaged":
                _log.error("the copy in %s is damaged: %s", self._folder, why)
                self._copies.on_damage()
            with contextlib.suppress(OSError):
                durable.replace_file(self._folder / _CONDITION_FILE, condition.encode())

    def append(self, batches: Payload, on_synced: OnAppended) -> None:
        segment, view = self.segment, memoryview(batches)
        info, steps, at = segment.info, [], 0
        offset = info.end_offset
        while at < len(view):
            size, end_offset, latest, _ = walk_batches(view[at:], offset, NO_LIMIT, INTERVAL_BYTES)
            if not size:
                raise CorruptBatchError("a batch was damaged on its way to the copy")
            steps.append((size, end_offset - offset, latest))
            at, offset = at + size, end_offset
        with _disk_errors("write a copy"):
            self._store.folders.on_reserve(lambda: segment.write(view, _SPARE_BYTES))
        for step in steps:
            segment.note_written(*step)
        info.records, info.written_ms = offset - info.base_offset, now_ms()
        if self.draft:  # The journal would take it for the copy that it is to replace.
            self.sync()
            on_synced(None)
        else:
            self._copies.unsynced.setdefault(segment, []).append(on_synced)

    def sync(self) -> None:
        with _disk_errors("sync a copy"):
            self._store.syncer.sync(self.segment)
        self._store.syncer.mark(self.segment)

    def close(self, span: Span) -> None:
        if self.condition == "damaged":
            return
        segment = self.segment
        with _disk_errors("close a copy"):
            self._store.syncer.sync(segment)
            info = SegmentInfo(span.id, span.base_offset, span.end_offset, sealed=True)
            take_span(info, span)
            if self.end_offset > span.end_offset:
                segment.index.flush()
                try:
                    segment.index.cut_after(span.end_offset - 1)
                except IndexDamagedError:
                    segment.index.clear()
            else:  # A repaired copy is smaller, if empty batches stand for lost ones.
                info.size = segment.info.size
            self._copies.write_manifest(segment.home, info)
            segment.info, self.closed = info, True
            segment.synced = segment.durable = segment.end
            segment.trim()  # No reader has had those bytes.
            segment.close()

    def state(self) -> bytes:
        for name in (_CHECKPOINT_FILE, STATE_FILE):
            with _disk_errors("read a copy"), contextlib.suppress(FileNotFoundError):
                if durable.unframe(content := (self._folder / name).read_bytes()):
                    return content
        return b""

    def save_state(self, state: Payload) -> None:
        file = self._store.file(self.segment.home, _CHECKPOINT_FILE)
        with _disk_errors("write a copy"), contextlib.closing(file):
            file.create()
            file.write(0, state)

    async def run_at(self, offset: int, stop_offset: int, max_bytes: int) -> Run:
        run = await self._store.search(
            self.segment, lambda reader: reader.run_at(offset, stop_offset, max_bytes)
        )
        if run.data is None:
            self.mark("damaged", f"it lacks offsets {run.start.offset} to {run.end.offset - 1}")
        return run

    async def read(self, offset: int, stop_offset: int, max_bytes: int) -> Answer:
        with _disk_errors("read a copy"):
            run = await self.run_at(offset, stop_offset, max_bytes)
        found = CopyRun(run.start, run.end, run.data is None, run.max_timestamp_ms)
        if run.data is None:
            return Answer(found)
        return Answer(found, run.data, self._store.shareable(self.segment, run))

    async def search(self, timestamp_ms: int, offset: int, stop_offset: int) -> CopyRun:
        inflater = self._copies.inflater
        with _disk_errors("read a copy"):
            found = await self._store.search(
                self.segment,
                lambda reader: reader.first_since(timestamp_ms, offset, stop_offset, inflater),
            )
        at, hole = found or (stop_offset, False)
        return CopyRun((0, at), (0, at + 1), hole)

    async def runs(self, max_bytes: int) -> AsyncIterator[Run]:
        offset, stop_offset = self.segment.info.base_offset, self.segment.durable.offset
        while offset < (stop := min(stop_offset, self.end_offset)):
            try:
                run = await self.run_at(offset, stop, max_bytes)
            except OSError as cause:
                raise storage_error(cause, "read a copy") from None
            yield run
            offset = run.end.offset


class Copies:
    def __init__(self, store: SegmentStore, on_damage: Callable[[], None]) -> None:
        self.store = store
        self.on_damage = on_damage
        self.inflater = Inflater()
        self.unsynced: dict[Segment, list[OnAppended]] = {}
        self._directory = store.folders.directory
        self._logs: dict[Log, dict[int, DiskCopy | None]] = {}
        """None until it is opened."""
        self._drafts: dict[tuple[Log, int], DiskCopy] = {}

    def _home(self, log: Log, segment: int, *, draft: bool = False) -> Home:
        folder = self._directory.copy(*log, segment)
        return Home(folder.with_name(folder.name + _DRAFT * draft), *log)

    def _seal_path(self, log: Log) -> Path:
        return self._directory.seals / str(log.topic_id) / str(log.partition)

    def seal(self, log: Log) -> Seal:
        with _disk_errors("read a seal"):
            try:
                return durable.load(self._seal_path(log), Seal) or Seal()
            except StorageError as error:  # Its open copies must take nothing more from anyone.
                for copy in filter(None, (self.find(log, each) for each in list(self._of(log)))):
                    if not copy.closed:
                        copy.mark("damaged", str(error))
                return Seal(created=max(self._of(log), default=0))

    def save_seal(self, log: Log, seal: Seal) -> None:
        path = self._seal_path(log)
        with _disk_errors("write a seal"):
            if not path.parent.is_dir():
                durable.make_folder(path.parent)
            self.store.folders.save_document(path, seal)

    def write_manifest(self, home: Home, info: SegmentInfo) -> None:
        listing = Manifest(home.topic_id, info.base_offset, segments=[info])
        self.store.folders.save_document(home.folder / manifest.FILE_NAME, listing)

    # Finding

    def logs(self) -> set[Log]:
        """Of all workers."""
        # Unlike a path's own, this glob passes over a folder that another worker has just removed.
        folders = self._directory.copies, self._directory.seals
        names = (each.split("/") for top in folders for each in glob.glob("*/*", root_dir=top))
        return {Log(int(a), int(b)) for a, b in names if a.isdecimal() and b.isdecimal()}

    def known_logs(self) -> set[Log]:
        return set(self._logs)

    def _of(self, log: Log) -> dict[int, DiskCopy | None]:
        if log not in self._logs:
            folder = self._home(log, 0).folder.parent
            with _disk_errors("list its copies"):
                for draft in folder.glob(f"*{_DRAFT}"):
                    if (draft / manifest.FILE_NAME).exists() and not draft.with_suffix("").exists():
                        draft.rename(draft.with_suffix(""))
                    else:
                        self.store.folders.discard(draft)
                names = os.listdir(folder) if folder.is_dir() else []
            self._logs[log] = dict.fromkeys(int(name) for name in names if name.isdecimal())
        return self._logs[log]

    def ids(self, log: Log) -> set[int]:
        return {*self._of(log), *(segment for of, segment in self._drafts if of == log)}

    def find(self, log: Log, segment: int, *, draft: bool = False) -> DiskCopy | None:
        if draft:
            return self._drafts.get((log, segment))
        copies = self._of(log)
        if segment in copies and copies[segment] is None:
            with _disk_errors("open a copy"):
                copies[segment] = self._open(self._home(log, segment))
        return copies.get(segment)

    def _open(self, home: Home) -> DiskCopy | None:
        try:
            listing = durable.load(home.folder / manifest.FILE_NAME, Manifest)
            if listing is None:
                return None
            (info,) = listing.segments
            closed, marked = info.sealed, watermark.read(home.folder, info)
            copy = DiskCopy(self, self.store.open(home, info), closed=closed, reopened=True)
        except StorageError as error:
            _log.error("the copy in %s counts as missing: %s", home.folder, error)
            return None
        if not closed and (info.sealed or not marked):  # ★ Its end says nothing of the log's.
            copy.mark("damaged", "it is short of its watermark, or has none")
        elif copy.segment.was_torn:
            copy.mark("torn", "")
        return copy

    def opened(self) -> Iterator[DiskCopy]:
        return (copy for copies in self._logs.values() for copy in copies.values() if copy)

    # Changing

    def create(self, log: Log, segment: int, base: int, state: Payload, *, draft: bool) -> None:
        copies, home = self._of(log), self._home(log, segment, draft=draft)
        self._discard(self._drafts.pop((log, segment), None) if draft else None, home)
        with _disk_errors("create a copy"):
            self.store.folders.on_reserve(lambda: self.store.folders.make(home))
            made = self.store.create(home, base, segment_id=segment)
            self.store.folders.on_reserve(
                lambda: durable.replace_file(home.folder / STATE_FILE, bytes(state))
            )
            if draft:
                self._drafts[log, segment] = DiskCopy(self, made, closed=False)
                return
            watermark.write(made.watermark, made.info, made.end)
            made.watermark.sync()
            self.write_manifest(home, made.info)
        copies[segment] = DiskCopy(self, made, closed=False)

    def promote(self, log: Log, span: Span, *, has_losses: bool) -> None:
        draft, home = self._drafts.pop((log, span.id)), self._home(log, span.id)
        if has_losses:
            with _disk_errors("finish a copy"):
                durable.replace_file(draft.segment.home.folder / _LOSSES_FILE, b"")
        draft.close(span)
        draft.segment.retire()
        copies = self._of(log)
        self._discard(copies.get(span.id), home)
        copies[span.id] = None
        with _disk_errors("finish a copy"):
            draft.segment.home.folder.rename(home.folder)
            durable.sync_folder(home.folder.parent)

    def _discard(self, copy: DiskCopy | None, home: Home) -> None:
        if copy:
            copy.segment.retire()
        if home.folder.exists():
            self.store.folders.discard(home.folder)

    def drop(self, log: Log, segment: int) -> None:
        self._discard(self._of(log).pop(segment, None), self._home(log, segment))
        self._discard(self._drafts.pop((log, segment), None), self._home(log, segment, draft=True))
        self.store.folders.empty_trash()

    def drop_log(self, log: Log) -> None:
        """For a deleted topic."""
        for segment in self.ids(log):
            self.drop(log, segment)
        del self._logs[log]
        for path in (self._home(log, 0).folder.parent, self._seal_path(log)):
            self.store.folders.discard(path)
            with contextlib.suppress(OSError):
                path.parent.rmdir()

    def commit(self) -> bool:
        """Sync this round's appends, and answer them. Return whether there were any."""
        unsynced, self.unsynced = self.unsynced, {}
        failures = self.store.syncer.commit([each for each in unsynced if not each.retired])
        if failures:
            self.on_damage()
        for segment, callbacks in unsynced.items():
            error = storage_error(failures[segment], "sync a copy") if segment in failures else None
            self.store.syncer.mark(segment)  # Before the ack, so that damage to it is no tear.
            for callback in callbacks:
                callback(StorageError("the copy was dropped") if segment.retired else error)
        return bool(unsynced)

    def close(self) -> bool:
        """Return whether every copy was synced."""
        synced = True
        for copy in (each for each in self.opened() if not each.segment.info.sealed):
            try:
                self.store.finish(copy.segment)
                copy.segment.watermark.sync()
            except OSError as cause:
                _log.error("cannot close the copy in %s: %s", copy.segment.home.folder, cause)
                synced = False
        return synced
