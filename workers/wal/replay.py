"""Puts what is in journals back into its segments, before anything opens those.

An entry holds acknowledged bytes at a place that is never written again, so to replay it twice does
no harm. This module loads no kernel, since the supervisor runs it too.
"""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Callable

from tailrace._errors import StorageError
from workers import durable
from workers.api.data_directory import DataDirectory
from workers.api.topics import Catalog
from workers.wal import watermark
from workers.wal.files import File, OpenFiles
from workers.wal.folders import Folders
from workers.wal.journal import Entry, read_entries
from workers.wal.manifest import Home, now_ms
from workers.wal.watermark import Mark

_log = logging.getLogger(__name__)


def replay(
    directory: DataDirectory,
    catalog: Catalog,
    worker: int | None = None,
    on_progress: Callable[[], None] = lambda: None,
) -> None:
    """Replay and remove one worker's journals, or all."""
    names = {topic.id: topic.name for topic in catalog.with_internal().values()}
    folders, files, in_cluster = Folders(directory), OpenFiles(), directory.copies.is_dir()
    for path in sorted(directory.journals.glob(f"{'*' if worker is None else worker}-*")):
        by_home = defaultdict(list)
        for entry in read_entries(path):
            copy = directory.copy(entry.topic_id, entry.partition, entry.segment_id)
            if in_cluster and copy.is_dir():
                by_home[Home(copy, entry.topic_id, entry.partition)].append(entry)
            elif name := names.get(entry.topic_id):
                by_home[folders.home(name, entry.topic_id, entry.partition)].append(entry)
        complete = True
        for home, entries in by_home.items():
            on_progress()
            try:
                _restore(folders, files, home, entries)
            except StorageError as error:  # That partition will not open either.
                _log.error("keeping %s, because %s", path, error)
                complete = False
        if complete:
            path.unlink()
            durable.sync_folder(directory.journals)


def _restore(folders: Folders, files: OpenFiles, home: Home, entries: list[Entry]) -> None:
    listing = folders.load(home)
    if listing is None or not listing.segments or listing.segments[-1].sealed:
        return  # A segment is synced before it is sealed.
    info = listing.segments[-1]
    entries = [entry for entry in entries if entry.segment_id == info.id]
    if not entries:
        return
    log = File(files, f"{home.folder}/{info.stem}.log")
    marker = File(files, f"{home.folder}/{watermark.FILE_NAME}")
    try:
        log.create()
        for entry in entries:
            log.write(entry.position, entry.batches)
        log.sync()
        end = Mark(entries[-1].position + len(entries[-1].batches), entries[-1].end_offset)
        marked = watermark.read(home.folder, info)
        if not marked or end > marked[0]:
            info.written_ms = now_ms()
            # It may trail, and a full disk must not stop a start.
            with contextlib.suppress(OSError):
                watermark.write(marker, info, end)
    finally:
        log.close()
        marker.close()
