"""Deletes the objects that no manifest names, and that no upload is about to name.

A worker decides on its own objects alone. Those of earlier layouts may be shared among the workers,
and go only when the bucket has a manifest of each.
"""

from workers.tier import documents
from workers.tier.bucket import Bucket
from workers.tier.documents import OBJECTS, TierManifest
from workers.tier.ownership import Ownership, newest_whole_layout, read_manifests


async def collect(bucket: Bucket, ownership: Ownership, own: TierManifest) -> bool:
    """`own` is in the bucket. Return whether this is all, or other workers have yet to publish."""
    stream, garbage, inherited = own.stream, set(), set()
    for key in (await bucket.sizes(OBJECTS)).keys() - map(documents.object_key, own.objects):
        if origin := documents.parse_object(key):
            layout, worker, sequence = origin
            if layout < stream.layout:
                inherited.add(key)
            elif (layout, worker) == (stream.layout, stream.worker) and sequence <= own.sequence:
                garbage.add(key)
    manifests = await read_manifests(bucket) if inherited else []
    listing = await ownership.check(lambda: [own])
    # Judged by what was read: a layout that has become whole since may name other objects.
    whole = sum(each.stream.layout == stream.layout for each in manifests) == stream.workers
    if whole:
        garbage |= inherited - {documents.object_key(n) for each in manifests for n in each.objects}
    oldest = newest_whole_layout(listing)
    replaced = [
        s.key(n) for s, sequences in listing.items() if s.layout < oldest for n in sequences
    ]
    await bucket.delete(replaced)
    await bucket.delete(sorted(garbage))
    return whole or not inherited
