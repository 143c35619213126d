"""A service that handles a topic's records, and on SIGTERM or Ctrl-C stops without repeating any.

    python asyncio_service.py URL TOPIC

It is never cancelled in mid-batch: it finishes the batch, commits, and leaves the group, so that
the other members get its partitions at once.
"""

import asyncio
import contextlib
import signal
import sys

import tailrace
from tailrace import aio


async def handle(record):
    await asyncio.sleep(0.001)  # Stands for a call to another service.
    print(record.partition, record.offset, flush=True)


async def main(url, topic):
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with aio.Consumer(url, topic, group="service") as consumer:
        while not stopping.is_set():
            for record in await consumer.poll(timeout=0.5, max_records=100):
                await handle(record)
            with contextlib.suppress(tailrace.RebalancedError):
                await consumer.commit()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
