"""What a log's released batches say of their producers, in the form that travels with copies.

    length u32 | CRC-32 u32 | msgpack [format, snapshot, the rows of aborted transactions]

Each copy gets the state at its segment's base, and now and then a later one.
"""

import msgspec

from tailrace._errors import StorageError
from tailrace._records.layout import BatchHeader
from tailrace._wire import Payload
from workers import durable
from workers.partitions.aborted import AbortedIndex
from workers.partitions.producers import Producers
from workers.wal.manifest import Snapshot

_FORMAT = 1
_decode = msgspec.msgpack.Decoder(tuple[int, Snapshot, bytes]).decode


class State:
    def __init__(self, producers: Producers | None = None, offset: int = 0) -> None:
        self.producers = producers or Producers()
        self.offset = offset

    def apply(self, header: BatchHeader, batch: Payload, offset: int, now_ms: int) -> None:
        self.offset = offset + header.last_offset_delta + 1
        if header.producer_id >= 0:
            self.producers.apply(header, batch, offset, now_ms)
            self.producers.release(self.offset)

    def pack(self) -> bytes:
        producers = self.producers
        snapshot = Snapshot(self.offset, producers.known, producers.transactions)
        return durable.frame(
            msgspec.msgpack.encode((_FORMAT, snapshot, producers.aborted.packed(0)))
        )

    @classmethod
    def unpack(cls, content: Payload) -> "State | None":
        """None if it is missing or damaged."""
        body = durable.unframe(content)
        if not body:
            return None
        version, snapshot, rows = _decode(body)
        if version > _FORMAT:
            raise StorageError("a newer Tailrace has written the state of this log; upgrade")
        producers = Producers()
        producers.known, producers.transactions = snapshot.producers, snapshot.transactions
        producers.aborted = AbortedIndex(rows)
        return cls(producers, snapshot.offset)
