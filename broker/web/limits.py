"""What one HTTP server takes. docs/http.md lists these."""

from tailrace._protocol.limits import KIB, MAX_RECORD_BYTES, MIB

MAX_CONNECTIONS, MAX_REFUSED = 4096, 256
"""So many further connections get an error for an answer, and any others are closed at once."""
MAX_HEAD_BYTES = 512 * KIB
"""This has room for a cursor in the widest topic."""
MAX_BODY_BYTES = MAX_RECORD_BYTES
MAX_LINES = 1_000_000
MAX_JSON_BYTES = 4 * MIB
"""The limit for a body that has no records."""
ALL_BODIES_BYTES = 256 * MIB
STUCK_SECONDS = 60
"""How long a client may take over a request's head or its body, or leave a response unread."""
BROKER_SECONDS = 10.0

MAX_PAGE_RECORDS, PAGE_BYTES = 10_000, 8 * MIB
SCAN_SECONDS = 3.0
"""A read that has looked for this long is answered with what it has found."""
MAX_READS = 16
"""Further reads wait for their turn."""
MAX_NEWEST_PARTITIONS = 256
MAX_TAILS, MAX_FEEDS, FEED_BYTES = 2048, 64, 2 * MIB
MAX_WAIT_SECONDS = 60
FAILED_LOGINS_PER_MINUTE = 20
SUMMARY_PARTITIONS = 100
"""The most partitions that a summary of a group or a queue asks, if reports have the rest."""
