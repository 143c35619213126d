"""Runs a broker and its clients, and takes a turn of the kind that each line of its input names.

It uses only public names that every release has, and imports nothing else of the checkout.
"""

import os
import sys

import tailrace

_LIST_RECORDS, _RECORD_BYTES = 10_000, 100
_WAIT_SECONDS = 600


def _main(count: int) -> None:
    values = [os.urandom(_RECORD_BYTES) for _ in range(min(count, _LIST_RECORDS))]
    lists = count // len(values)

    def send_many(topic: str = "sent") -> int:
        for _ in range(lists):
            producer.send_many(topic, values)
        producer.flush()
        return lists * len(values)

    def send() -> int:
        for _ in range(fewer := max(1, lists // 4)):
            for value in values:
                producer.send("sent", value)
        producer.flush()
        return fewer * len(values)

    def consume() -> int:
        with tailrace.Consumer(broker.url, "read") as consumer:
            seen = sum(1 for _ in consumer.read_to_end())
        assert seen == readable, (seen, readable)
        return seen

    with (
        tailrace.EmbeddedBroker(workers=1) as broker,
        tailrace.Producer(broker.url) as producer,
    ):
        readable, sent = send_many("read"), 0
        with tailrace.Consumer(broker.url, "read") as consumer:
            assert consumer.poll_batches(_WAIT_SECONDS)  # This waits for the kernels.
        print(tailrace.__file__, flush=True)
        for kind in map(str.strip, sys.stdin):
            moved = {"send_many": send_many, "send": send, "consume": consume}[kind]()
            sent += 0 if kind == "consume" else moved
            print(moved, flush=True)
        stored = producer.send("sent", b"").result().offset
        assert stored == sent, (stored, sent)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
