"""Partitions' folders: their manifests, what a crash leaves in them, and the room on their disk."""

import asyncio
import contextlib
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tailrace._errors import DiskFullError, StorageError
from tailrace._limits import KIB, format_bytes
from workers import durable
from workers.api.data_directory import DataDirectory
from workers.wal import manifest
from workers.wal.files import NO_SPACE
from workers.wal.manifest import Home, Manifest

_RESERVE_BYTES = 256 * KIB
_FREE_SPACE_SECONDS = 0.01
_SEGMENT_FILE = re.compile(r"(\d{20})(\.log|\.index|\.timeindex)(\.\d+)?")
_log = logging.getLogger(__name__)


class Folders:
    def __init__(self, directory: DataDirectory, min_free_bytes: int = 0) -> None:
        self.directory = directory
        self._min_free_bytes = min_free_bytes
        self._free_bytes = 0
        self._free_known_until = 0.0
        self._trash_waits = True
        self._emptying: asyncio.Future[None] | None = None

    def home(self, topic: str, topic_id: int, partition: int) -> Home:
        return Home(self.directory.partition(topic, partition), topic_id, partition)

    def _receipt(self, home: Home) -> Path:
        """An empty file that says that the partition has a folder, so that its loss shows."""
        return self.directory.in_use / f"{home.topic_id}-{home.partition}"

    # Manifests

    def load(self, home: Home) -> Manifest | None:
        """Return the manifest in that folder, which may be an older or a newer topic's."""
        found = durable.load(home.folder / manifest.FILE_NAME, Manifest)
        if found is None and any(log.stat().st_size for log in home.folder.glob("*.log")):
            raise StorageError(f"{home.folder} has segments but no manifest; restore it")
        if found is None and self._receipt(home).exists():
            raise StorageError(
                f"{home.folder} has lost its files; restore them, or remove "
                f"{self._receipt(home)} to start the partition again at offset 0"
            )
        return found

    def make(self, home: Home) -> None:
        if not home.folder.is_dir():
            try:
                durable.make_folder(home.folder)
            except FileNotFoundError:  # Another worker has just removed the topic's empty folder.
                durable.make_folder(home.folder)

    def save(self, home: Home, listing: Manifest) -> None:
        self.make(home)
        self.save_document(home.folder / manifest.FILE_NAME, listing)
        with contextlib.suppress(OSError):  # Unsynced, it may trail the manifest but not lead it.
            self._receipt(home).touch(durable.PRIVATE_FILE)

    def save_document(self, path: Path, document: object) -> None:
        """It may use the reserve, so that what frees space can be recorded."""
        self.on_reserve(lambda: durable.save(path, document))

    def tidy(self, home: Home, listing: Manifest) -> None:
        """Finish what a crash cut short. Only what the manifest has superseded is removed."""
        listed = {info.stem: info for info in listing.segments}
        sealed_ends = (info.end_offset for info in listing.segments if info.sealed)
        end_offset = max(listing.start_offset, listing.evicted_offset, *sealed_ends)
        for path, (stem, kind, draft) in _segment_files(home.folder):
            info = listed.get(stem)
            if info and draft == info.draft_suffix:
                path.replace(path.with_name(stem + kind))
            elif draft or (not info and (int(stem) < end_offset or not path.stat().st_size)):
                self.discard(path)
            elif not info and kind == ".log":
                raise StorageError(f"{path} is newer than its manifest; restore a matching one")

    # Removing

    def discard(self, path: Path) -> None:
        """Remove a file or a folder: from its place at once, and from the disk in a thread."""
        self._trash_waits = True
        try:
            path.rename(self.directory.trash / os.urandom(8).hex())
        except OSError:
            _remove(path)

    def discard_partition(self, home: Home) -> None:
        _remove(self._receipt(home))
        self.discard(home.folder)
        with contextlib.suppress(OSError):
            home.folder.parent.rmdir()

    def empty_trash(self) -> None:
        def remove_all() -> None:
            for path in self.directory.trash.glob("*"):
                _remove(path)

        if self._trash_waits and (self._emptying is None or self._emptying.done()):
            self._trash_waits = False
            self._emptying = asyncio.get_running_loop().run_in_executor(None, remove_all)

    # Room

    def check_space(self, needed_bytes: int) -> int:
        """Raise below `min_free_bytes`. Else return about how much more there is."""
        now = time.monotonic()
        if now >= self._free_known_until or self._free_bytes < self._min_free_bytes + needed_bytes:
            self._free_bytes = shutil.disk_usage(self.directory.root).free
            self._free_known_until = now + _FREE_SPACE_SECONDS
        if self._free_bytes < self._min_free_bytes:
            raise DiskFullError(
                f"the broker's disk has {format_bytes(self._free_bytes)} free, which is below "
                f"min_free_bytes ({format_bytes(self._min_free_bytes)})"
            )
        self._free_bytes -= needed_bytes
        return self._free_bytes - self._min_free_bytes

    def on_reserve(self, write: Callable[[], None]) -> None:
        """Write, and if the disk is full, give up the reserve and try once more."""
        try:
            write()
        except OSError as cause:
            if cause.errno not in NO_SPACE:
                raise
            self.directory.reserve.unlink(missing_ok=True)
            write()

    def keep_reserve(self) -> None:
        """Set a little room aside, if there is some to spare."""
        reserve = self.directory.reserve
        with contextlib.suppress(OSError):
            if not reserve.exists() and shutil.disk_usage(reserve.parent).free > 4 * _RESERVE_BYTES:
                reserve.touch(durable.PRIVATE_FILE)
                with reserve.open("ab") as file:
                    os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)


def _segment_files(folder: Path) -> Iterator[tuple[Path, tuple[str, ...]]]:
    for path in sorted(folder.iterdir()):
        if named := _SEGMENT_FILE.fullmatch(path.name):
            yield path, named.groups("")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
        return
    try:
        path.unlink(missing_ok=True)
    except OSError as cause:
        _log.warning("%s", cause)
