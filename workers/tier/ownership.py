"""Makes sure that one data directory alone writes to a prefix, and finds the manifests there.

A broker checks after each manifest that it writes, and between choosing objects and deleting them.
A restore takes the prefix over before it reads. So neither can remove what the other relies on.
"""

import asyncio
from collections.abc import Callable

from tailrace._errors import StorageError
from workers import durable
from workers.tier import documents
from workers.tier.bucket import Bucket, BucketError
from workers.tier.documents import MANIFESTS, OWNERS, Document, Owner, Stream, TierManifest
from workers.tier.ledger import Claim

Listing = dict[Stream, list[int]]
"""The sequences of the manifests in the bucket, in order."""
_READ_TRIES = 10


async def read_document(bucket: Bucket, key: str, kind: type[Document]) -> Document | None:
    found = await bucket.read(key)
    return None if found is None else documents.unpack(bytes(found), kind, f"{bucket.url}/{key}")


async def _list_manifests(bucket: Bucket) -> Listing:
    return documents.parse_manifests(await bucket.sizes(MANIFESTS))


def newest_whole_layout(listing: Listing) -> int:
    """Of those for which each worker has a manifest, or 0. The ones before it do not count."""
    whole = (
        stream.layout
        for stream in listing
        if stream.worker == 0
        and all(stream._replace(worker=n) in listing for n in range(stream.workers))
    )
    return max(whole, default=0)


async def read_manifests(bucket: Bucket) -> list[TierManifest]:
    """All that count."""
    for _ in range(_READ_TRIES):
        listing = await _list_manifests(bucket)
        oldest = newest_whole_layout(listing)
        keys = [s.key(sequences[-1]) for s, sequences in listing.items() if s.layout >= oldest]
        found = await asyncio.gather(*(read_document(bucket, key, TierManifest) for key in keys))
        if all(found):  # Else one has just been replaced.
            return list(filter(None, found))
    raise BucketError(f"the manifests in {bucket.url} keep changing")


class Ownership:
    def __init__(self, bucket: Bucket, claim: Claim) -> None:
        self._bucket = bucket
        self._claim = claim
        self._own_key: str | None = None

    async def take_over(self) -> None:
        last = await self._last_key()
        if not await self._sign(int(last.rpartition("/")[2]) + 1 if last else 1):
            raise StorageError(f"another restore is taking over {self._bucket.url}")

    async def _last_key(self) -> str | None:
        keys = await self._bucket.sizes(OWNERS)
        return max((key for key in keys if key.rpartition("/")[2].isdecimal()), default=None)

    async def _sign(self, number: int) -> bool:
        key = f"{OWNERS}/{number:010d}"
        await self._bucket.create(key, durable.pack(Owner(self._claim.id)))
        return await self._is_ours(key)

    async def _is_ours(self, key: str) -> bool:
        if key != self._own_key:
            owner = await read_document(self._bucket, key, Owner)
            if owner is None:
                raise BucketError(f"{self._bucket.url}/{key} has gone")
            if owner.id == self._claim.id:
                self._own_key = key
        return key == self._own_key

    async def check(self, get_own: Callable[[], list[TierManifest]]) -> Listing:
        """Take the prefix if it is free. Raise StorageError unless it is ours, and not ahead."""
        url, claim = self._bucket.url, self._claim
        before = get_own()
        listing, last = await _list_manifests(self._bucket), await self._last_key()
        own = get_own()  # Only now, since the worker may have published meanwhile.
        if last is None and any(manifest.objects for manifest in own):
            raise StorageError(
                f"{url} has no trace of this broker's tiered records; check tier_url"
            )
        if not (await self._is_ours(last) if last else await self._sign(1)):
            raise StorageError(
                f"{url} is in use by another broker. Give this one a prefix of its own, or take "
                "that one's place with 'tailrace tier restore'"
            )
        others = {s: n[-1] for s, n in listing.items() if s[:2] != (claim.layout, claim.workers)}
        if documents.next_layout(others) > claim.layout or any(
            listing.get(manifest.stream, [0])[-1] > manifest.sequence for manifest in own
        ):
            raise self.overtaken()
        if any(listing.get(m.stream, [m.sequence])[-1] < m.sequence - 1 for m in before):
            raise StorageError(
                f"{url} has older manifests than this broker has stored, so it must be an old "
                "copy of the bucket; check tier_url"
            )
        return listing

    def overtaken(self) -> StorageError:
        return StorageError(
            f"{self._bucket.url} has later manifests than this data directory, which must be an "
            "old copy of the one that wrote them. Use 'tailrace tier restore' instead"
        )
