"""A worker of a pool that copies a topic into SQLite, at least once. Run as many as you like.

    python worker_pool.py URL TOPIC DATABASE

The database commits first and the group second, so a crash in between repeats some records. The
primary key makes the repeat harmless.
"""

import contextlib
import sqlite3
import sys

import tailrace

SCHEMA = """CREATE TABLE IF NOT EXISTS events (
    partition INTEGER, offset INTEGER, value BLOB, PRIMARY KEY (partition, offset)
)"""


def main(url, topic, path):
    with (
        contextlib.closing(sqlite3.connect(path, timeout=60)) as database,
        tailrace.Consumer(url, topic, group="sqlite", session_timeout=5) as consumer,
    ):
        database.execute(SCHEMA)
        while True:
            rows = [(r.partition, r.offset, r.value) for r in consumer.poll(max_records=1000)]
            with database:
                database.executemany("INSERT OR IGNORE INTO events VALUES (?, ?, ?)", rows)
            # If another worker has the partition by now, it stores these again.
            with contextlib.suppress(tailrace.RebalancedError):
                consumer.commit()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        main(*sys.argv[1:])
