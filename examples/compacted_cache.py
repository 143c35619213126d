"""A dict that follows a compacted topic. It reads keys on standard input, and prints their values.

    python compacted_cache.py URL TOPIC

Each process needs every key, so there is no group: it reads the whole topic when it starts.
"""

import sys

import tailrace


class Cache:
    def __init__(self, consumer):
        self._consumer = consumer
        self._values = {}

    def get(self, key):
        """The latest value, as of every write that was acknowledged before this call."""
        for record in self._consumer.read_to_end():
            if record.value is None:
                self._values.pop(record.key, None)
            else:
                self._values[record.key] = record.value
        return self._values.get(key)


def main(url, topic):
    with tailrace.Consumer(url, topic) as consumer:
        cache = Cache(consumer)
        for line in sys.stdin:
            print(cache.get(line.strip().encode()), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
