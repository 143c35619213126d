"""Copies one topic to another in upper case, exactly once, however it is stopped.

    python exactly_once.py URL SOURCE TARGET NAME

Give each process of a pool a NAME of its own, and the same one after a restart.
"""

import contextlib
import sys

import tailrace


def main(url, source, target, name):
    with (
        # First, so that what a predecessor left open is aborted before its offsets are needed.
        tailrace.Producer(url, transactional_id=name) as producer,
        tailrace.Consumer(url, source, group="upper", member_id=name) as consumer,
    ):
        while True:
            try:
                with producer.transaction(consumer):
                    for record in consumer.poll(max_records=1000):
                        producer.send(target, record.value.upper(), key=record.key)
            except (tailrace.RebalancedError, tailrace.TransactionAbortedError):
                continue  # The output is aborted, and the input will be read again.
            except tailrace.DataLossError as loss:
                print(loss, file=sys.stderr)  # The next transaction goes on after the gap.


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main(*sys.argv[1:])
