"""An ephemeral partition in a cluster. It has no copies, and only its offsets are in etcd."""

import asyncio
import contextlib
from typing import Any

from tailrace._errors import BrokerUnavailableError, TailraceError
from tailrace._records.layout import BatchHeader
from workers.api.topics import Topic, TopicSettings
from workers.cluster.listing import Change, Listing
from workers.partitions.ephemeral import RESERVED_OFFSETS, EphemeralPartition
from workers.wal.folders import Folders


class SequencedRing(EphemeralPartition):
    """It reserves its offsets well before it needs them."""

    def __init__(
        self, folders: Folders, topic: Topic, settings: TopicSettings, listing: Listing
    ) -> None:
        super().__init__(folders, topic, listing.log.partition, settings, listing.record)
        self._listing = listing
        self._reserving: asyncio.Task[None] | None = None

    async def reserve(self) -> None:
        fields = {"start_offset": self.written_offset + RESERVED_OFFSETS}
        await self._listing.change(lambda: Change(fields=fields))
        self.manifest = self._listing.record

    async def _reserve_aside(self) -> None:
        with contextlib.suppress(TailraceError):
            await self.reserve()
        self._reserving = None

    def _write(self, batch: memoryview, header: BatchHeader) -> None:
        if self.written_offset + RESERVED_OFFSETS // 2 > self.manifest.start_offset:
            self._reserving = self._reserving or asyncio.create_task(self._reserve_aside())
        super()._write(batch, header)

    def _save(self, **changes: Any) -> None:
        raise BrokerUnavailableError(f"{self} has used its offsets, and etcd does not give more")

    async def _verify_end(self) -> None:
        await self._listing.verify()

    def close(self) -> None:
        """What it has reserved stays so."""
