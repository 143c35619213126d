"""Lets long work share a worker's loop with its rounds."""

import asyncio
import os
import time

_SLICE_SECONDS = 0.0002


class Pacer:
    def __init__(self) -> None:
        self._pause_at = time.monotonic() + _SLICE_SECONDS

    async def breathe(self) -> None:
        """Call between steps. Once a slice of time is used, it lets all else that is ready run."""
        if time.monotonic() >= self._pause_at:
            os.sched_yield()  # To the router's threads, which may have been woken on this CPU.
            # Twice: the loop queues what it has just polled behind a task that yields once.
            await asyncio.sleep(0)
            await asyncio.sleep(0)
            self._pause_at = time.monotonic() + _SLICE_SECONDS
