"""This disk's copy of the manifests, so that a broker starts and serves while its bucket is away.

tier/claim              who this directory is to the bucket, and its layout
tier/<layout>-<worker>  that worker's last manifest, which is written here before it is there
"""

import os
from pathlib import Path

from tailrace._errors import StorageError
from workers import durable
from workers.api.data_directory import DataDirectory
from workers.tier import documents
from workers.tier.documents import Stream, TierManifest, Versioned

FIRST_LAYOUT = 1


class Claim(Versioned):
    id: str
    layout: int
    workers: int

    @classmethod
    def new(cls, layout: int, workers: int) -> "Claim":
        return cls(os.urandom(16).hex(), layout, workers)


class Ledger:
    def __init__(self, directory: DataDirectory, claim: Claim | None = None) -> None:
        self._folder = directory.tier
        path = self._folder / "claim"
        self.claim = claim or documents.unpack(path.read_bytes(), Claim, path)

    @classmethod
    def prepare(cls, directory: DataDirectory, workers: int) -> "Ledger":
        """Make it, or share its partitions out anew, before any worker runs."""
        if not (directory.tier / "claim").exists():
            if any(directory.tier.glob("*-*")):
                raise StorageError(f"{directory.tier}/claim is missing; restore it")
            return cls.create(directory, Claim.new(FIRST_LAYOUT, workers), [])
        old = cls(directory)
        if old.claim.workers == workers:
            return old
        layout, manifests = old.claim.layout, [each for each in old.load_all() if each.sequence]
        if manifests:
            layout = documents.next_layout({each.stream: each.sequence for each in manifests})
            manifests = documents.shared_out(*documents.joined(manifests), layout, workers)
        return cls.create(directory, Claim(old.claim.id, layout, workers), manifests)

    @classmethod
    def create(
        cls, directory: DataDirectory, claim: Claim, manifests: list[TierManifest]
    ) -> "Ledger":
        ledger = cls(directory, claim)
        durable.make_folder(directory.tier)
        paths = [ledger.path(each.stream.worker) for each in manifests]
        for path, manifest in zip(paths, manifests, strict=True):
            durable.save(path, manifest)
        durable.save(directory.tier / "claim", claim)
        for path in set(directory.tier.glob("*-*")) - set(paths):
            path.unlink()
        return ledger

    def succession(self) -> Claim:
        """For a cluster that goes on from this directory, with one stream of manifests."""
        latest = {each.stream: each.sequence for each in self.load_all() if each.sequence}
        return Claim(self.claim.id, documents.next_layout(latest), 1)

    def path(self, worker: int) -> Path:
        return self._folder / f"{self.claim.layout}-{worker}"

    def load(self, worker: int) -> TierManifest:
        try:
            return documents.unpack(self.path(worker).read_bytes(), TierManifest, self.path(worker))
        except FileNotFoundError:
            return TierManifest(Stream(self.claim.layout, self.claim.workers, worker))

    def load_all(self) -> list[TierManifest]:
        return list(map(self.load, range(self.claim.workers)))
