"""A FastStream application, as it would be written for Kafka: it prices each order.

python faststream_pipeline.py 127.0.0.1:9092
"""

import asyncio
import sys

from faststream import FastStream
from faststream.kafka import KafkaBroker

CENTS = {"pear": 40, "plum": 25}

broker = KafkaBroker(sys.argv[1])


@broker.subscriber("orders", group_id="pricing", auto_offset_reset="earliest")
@broker.publisher("invoices")
async def price(fruit: str, count: int) -> dict[str, int]:
    return {"cents": CENTS[fruit] * count}


asyncio.run(FastStream(broker).run())
