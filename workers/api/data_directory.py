"""Where things are in a data directory, and the version of its format."""

import os
from pathlib import Path

from tailrace._errors import StartupError
from workers.api.topics import INTERNAL

FORMAT_VERSION = 1
"""Covers every file below the directory. docs/storage.md describes them."""


class DataDirectory:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root)
        self.lock = self.root / "lock"
        self.format = self.root / "format"
        self.catalog = self.root / "catalog"
        self.topics = self.root / "topics"
        self.journals = self.root / "journals"
        self.in_use = self.root / "in-use"
        self.tier = self.root / "tier"
        self.own_bucket = self.root / "bucket"
        """Of an embedded broker that was given no other."""
        self.trash = self.root / "trash"
        self.reserve = self.root / "reserve"
        self.copies = self.root / "copies"
        self.seals = self.root / "seals"
        self.drafts = self.root / "drafts"
        self.identity = self.copies / "identity"

    def copy(self, topic_id: int, partition: int, segment_id: int) -> Path:
        return self.copies / str(topic_id) / str(partition) / str(segment_id)

    def partition(self, topic: str, number: int) -> Path:
        return (self.root if topic in INTERNAL else self.topics) / topic / str(number)

    def partitions(self) -> list[Path]:
        """All that is where a partition's folder would be."""
        internal = [folder for name in INTERNAL for folder in (self.root / name).glob("*")]
        return [*self.topics.glob("*/*"), *internal]

    def check_format(self) -> bool:
        """Return whether the directory has a format yet. Raise if it is not ours."""
        try:
            found = self.format.read_bytes().strip()
        except FileNotFoundError:
            return False
        if found == b"%d" % FORMAT_VERSION:
            return True
        if found.isdigit() and int(found) > FORMAT_VERSION:
            raise StartupError(
                f"{self.root} has format {int(found)}, from a newer Tailrace; this one reads "
                f"format {FORMAT_VERSION}. Upgrade Tailrace to open it"
            )
        raise StartupError(f"{self.format} should hold a format version, but holds {found[:40]!r}")
