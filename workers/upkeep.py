"""What a worker does unasked: retention, compaction, the scrub, and the store's own chores."""

import asyncio
import contextlib
import logging
import random

from tailrace._errors import TailraceError
from tailrace._limits import KIB
from workers.api.settings import BrokerSettings
from workers.compaction.cleaner import Cleaner
from workers.pacing import Pacer
from workers.partitions.owned import OwnedPartitions
from workers.wal.manifest import now_ms
from workers.wal.store import SegmentGoneError

_TICK_SECONDS = 1.0
_FIRST_SCRUB_SECONDS = 60.0
_SCRUB_STEP_BYTES = 512 * KIB
_log = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, owned: OwnedPartitions, settings: BrokerSettings) -> None:
        self.cleaner = Cleaner(settings.log_cleaner_memory_bytes)
        self._owned = owned
        self._settings = settings

    async def run(self) -> None:
        """Until it is cancelled."""
        try:
            await asyncio.gather(self._tick(), self._check_often(), self._scrub_often())
        finally:
            self.cleaner.close()

    async def _tick(self) -> None:
        while True:
            self._owned.store.tick()
            pacer = Pacer()
            for partition in self._owned.take_changed():
                partition.checkpoint()
                await pacer.breathe()
            await asyncio.sleep(_TICK_SECONDS)

    async def _check_often(self) -> None:
        while True:
            await asyncio.sleep(self._settings.log_retention_check_interval_ms / 1000)
            await self.check()

    async def check(self) -> None:
        """Apply retention to each partition, and start the compactions that are due."""
        pacer = Pacer()
        for each in self._owned.opened():
            each.expire_producers(now_ms() - self._settings.producer_id_expiration_ms)
            await pacer.breathe()
        for partition in self._owned.on_disk():
            try:
                if not (partition.deleted or partition.compacting):
                    await partition.expire()
                    if partition.settings.compacts:
                        await self.cleaner.consider(partition)
                    else:
                        partition.upkeep_error = None
            except TailraceError as error:
                if not partition.upkeep_error or not error.retriable:
                    _log.error("%s", error)
                partition.upkeep_error = error
            await pacer.breathe()

    async def _scrub_often(self) -> None:
        interval = self._settings.scrub_interval_ms / 1000
        await asyncio.sleep(min(interval, _FIRST_SCRUB_SECONDS))
        while self._settings.scrub_bytes_per_second:
            await asyncio.gather(self.scrub(), asyncio.sleep(interval))

    async def scrub(self) -> None:
        """Check every stored batch, slowly. The partitions note and log what is damaged."""
        scrubs = self._owned.scrubs()
        random.shuffle(scrubs)  # So that a broker that is often restarted gets round too.
        for runs in scrubs:
            try:
                with contextlib.suppress(SegmentGoneError):
                    async for run in runs(_SCRUB_STEP_BYTES):
                        await asyncio.sleep(
                            len(run.data or b"") / self._settings.scrub_bytes_per_second
                        )
            except TailraceError as error:
                _log.error("%s", error)
