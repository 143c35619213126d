"""A range in the bucket, as a segment that the usual reader can search."""

import asyncio
import zlib
from collections.abc import Callable

import msgspec

from tailrace._limits import MIB
from workers.tier.cache import CHUNK_BYTES, Cache, Chunk, NotCachedError
from workers.tier.documents import Range
from workers.wal.index import Entry, Index
from workers.wal.reader import SegmentReader
from workers.wal.store import Found, SegmentGoneError

INDEX_INTERVAL_BYTES = 2 * MIB
_decode_index = msgspec.msgpack.Decoder(list[Entry]).decode


class TieredSegment:
    __slots__ = ("_cache", "damaged", "info", "retired")

    def __init__(self, cache: Cache, info: Range) -> None:
        self.info = info
        self.retired = False
        """It is no part of its partition any more, so its object may be gone."""
        self.damaged = not info.object
        """It is left out of merges, which would write its loss down for good."""
        self._cache = cache

    def retire(self) -> None:
        self.retired = True

    def chunks(self, position: int, length: int) -> list[Chunk]:
        info = self.info
        starts = range(
            position - position % CHUNK_BYTES, min(position + length, info.size), CHUNK_BYTES
        )
        return [
            Chunk(info.object, info.position + at, min(CHUNK_BYTES, info.size - at))
            for at in starts
        ]

    def index_chunks(self) -> list[Chunk]:
        info = self.info
        chunk = Chunk(info.object, info.position + info.size, info.index_bytes)
        return [chunk] if chunk.length else []

    def reader(self) -> SegmentReader:
        """Raises NotCachedError, as the reader does."""
        if self.retired:
            raise SegmentGoneError
        packed = b"".join(self._cache.get(self.index_chunks()))
        # Without the index, a search reads from the start, which gives the same answer.
        entries = (
            _decode_index(packed) if packed and zlib.crc32(packed) == self.info.index_crc else []
        )
        index = Index.in_memory(self.info.base_offset, entries, INDEX_INTERVAL_BYTES)
        return SegmentReader(_Opened(self, self._cache, index), mapped=False)

    async def search(self, look: Callable[[SegmentReader], Found]) -> Found:
        loaded = asyncio.Event()
        while True:
            try:
                return look(self.reader())
            except NotCachedError as cold:
                loaded.clear()
                cold.load(loaded)
            await loaded.wait()


class _Opened:
    """The segment and its log, as a reader sees them."""

    reindexed = True

    def __init__(self, segment: TieredSegment, cache: Cache, index: Index) -> None:
        self.info = segment.info
        self.index = index
        self._segment = segment
        self._cache = cache

    @property
    def log(self) -> "_Opened":
        return self

    def size(self) -> int:
        return self.info.size

    def read(self, position: int, length: int) -> memoryview:
        pieces, skip = [], position % CHUNK_BYTES
        for chunk in self._cache.get(self._segment.chunks(position, length)):
            pieces.append(chunk[skip : skip + length])
            skip, length = 0, length - len(pieces[-1])
        return pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))

    view = read
