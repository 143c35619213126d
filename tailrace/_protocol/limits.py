"""Fixed limits that the clients and the broker agree on. docs/protocol.md lists them."""

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

MAX_RECORD_BYTES = 64 * MIB
"""The most that a topic's `max_message_bytes` can be."""

BATCH_SLACK_BYTES = 64 * KIB
"""What a batch may have beyond `max_message_bytes`, so that the largest record fits in one."""

USUAL_BATCH_BYTES = MIB
"""A batch of this size is accepted however low `max_message_bytes` is."""

MAX_BATCH_BYTES = MAX_RECORD_BYTES + BATCH_SLACK_BYTES
MAX_REQUEST_BYTES = MAX_BATCH_BYTES + 4 * MIB
MAX_HEADER_BYTES = 32 * MIB
"""The largest header that the other limits allow is a Kafka group's assignment, on its way between
two nodes, in which each partition spells out its topic's name."""

MAX_FETCH_BYTES = 16 * MIB
MAX_FETCH_WAIT_MS = 60_000
MAX_PACKED_RECORDS = 100_000
MAX_PARTITIONS = 16_384
"""The most partitions in one topic, and in one request."""

MAX_TOPICS = 10_000
MAX_TOTAL_PARTITIONS = 100_000
MAX_TOPIC_NAME = 249
MAX_TIMESTAMP_MS = 253_402_300_799_999
"""The end of the year 9999."""

MAX_UNSETTLED_BATCHES = 32
"""How many of a producer's latest batches a partition remembers, to recognise a repeat."""

MAX_LABEL = 255
"""Characters in the name of a group, a member or a transactional producer."""

MAX_SUBSCRIBED_TOPICS = 1000
MIN_TIMEOUT_MS = 100
MAX_SESSION_TIMEOUT_MS = 3_600_000
MAX_POLL_INTERVAL_MS = 86_400_000
MAX_TRANSACTION_TIMEOUT_MS = 900_000

MAX_LEASE_MS = 3_600_000
MAX_ATTEMPTS = 1_000_000_000
MAX_DELAY_MS = 50 * 365 * 86_400_000
"""This is less than the time since 1970, so a timestamp cannot pass for a delay."""
MAX_TAKEN_JOBS = 10_000
"""The most jobs that one request takes."""
MAX_JOBS_IN_FLIGHT = 100_000
"""The most jobs that one queue lends from one partition at a time."""
MAX_ERROR_LENGTH = 2000
"""Characters of the last error that a dead letter keeps."""

CREDIT_BYTES = 16 * MIB
"""What one connection may have in flight at one worker."""

REQUEST_COST_BYTES = 64 * KIB
"""What a request costs on top of its payloads, which bounds the number of requests too."""

FETCH_COST_BYTES = MIB

PUSH_COST_BYTES = 4 * KIB
"""What a push takes of its subscription's credit, on top of its payloads."""

SUBSCRIPTION_IDLE_SECONDS = 60.0
"""A subscription ends when it has had no `add_credit` for this long."""


def format_bytes(count: float) -> str:
    """Write a size as people read it: `9.1 MiB`."""
    for unit, size in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if count >= size:
            return f"{count / size:.1f}".removesuffix(".0") + f" {unit}"
    return f"{count:.0f} B"
