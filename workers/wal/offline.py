"""Reads a data directory without a broker, and without changing a byte of it."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tailrace._limits import MIB
from workers.api.data_directory import DataDirectory
from workers.api.topics import INTERNAL, Catalog
from workers.wal.files import OpenFiles
from workers.wal.folders import Folders
from workers.wal.index import IndexDamagedError
from workers.wal.manifest import Home
from workers.wal.reader import Run, SegmentReader
from workers.wal.recovery import is_torn, survey
from workers.wal.segment import Segment
from workers.wal.watermark import Mark


class Stored(NamedTuple):
    """One partition that is not ephemeral."""

    topic: str
    home: Home


def partitions(directory: DataDirectory, catalog: Catalog) -> Iterator[Stored]:
    """On a node of a cluster, each copy of a segment stands as one."""
    if catalog.in_cluster:
        for name, topic in sorted(catalog.with_internal().items()):
            for folder in sorted(directory.copies.glob(f"{topic.id}/*/*[0-9]")):
                yield Stored(name, Home(folder, topic.id, int(folder.parent.name)))
        return
    folders = Folders(directory)
    for name, topic in sorted(catalog.topics.items()):
        for number in range(topic.partitions):
            if not topic.ephemeral:
                yield Stored(name, folders.home(name, topic.id, number))
    for name, topic in INTERNAL.items():
        for number in range(topic.partitions):
            if directory.partition(name, number).is_dir():
                yield Stored(name, folders.home(name, topic.id, number))


class OfflineLog:
    def __init__(self, directory: DataDirectory, home: Home) -> None:
        manifest = Folders(directory).load(home)
        self._home = home
        self._infos = manifest.segments if manifest and manifest.topic_id == home.topic_id else []
        self.start_offset = manifest.start_offset if manifest and self._infos else 0
        self.notes: list[str] = []
        """What a broker would mend by itself, as found by `runs`."""

    def runs(self) -> Iterator[tuple[Path, Run]]:
        """All that a reader would get, intact or lost, each with its file."""
        files = OpenFiles(writable=False)
        for info in self._infos:
            segment = Segment(files, self._home, info, draft=True)
            if not segment.log.size():  # Else a compaction was cut short just before its rename.
                segment = Segment(files, self._home, info)
            path = Path(segment.log.path)
            if not info.sealed:
                survey(segment)
                if is_torn(segment):
                    self.notes.append(f"{path.name} ends in a torn write, which a start will cut")
            reader, at = SegmentReader(segment, mapped=True), Mark(0, info.base_offset)
            while at.offset < info.end_offset:
                try:
                    run = reader.step(at, info.end_offset, MIB)
                except IndexDamagedError:
                    segment.index.ignore()
                    continue
                if run.end.offset > self.start_offset:
                    yield path, run
                at = run.end
            segment.close()
