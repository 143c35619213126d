"""Fixed limits that the clients and the broker agree on. docs/protocol.md lists them."""

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

MAX_RECORD_BYTES = 64 * MIB
"""The most that a topic's `max_message_bytes` can be."""

BATCH_SLACK_BYTES = 64 * KIB
"""What a batch may have beyond `max_message_bytes`, so that the largest record fits in one."""

USUAL_BATCH_BYTES = MIB
"""A batch of this size is taken however low `max_message_bytes` is."""

MAX_BATCH_BYTES = MAX_RECORD_BYTES + BATCH_SLACK_BYTES
MAX_REQUEST_BYTES = MAX_BATCH_BYTES + 4 * MIB
MAX_HEADER_BYTES = 4 * MIB
MAX_FETCH_BYTES = 16 * MIB
MAX_FETCH_WAIT_MS = 60_000
MAX_PACKED_RECORDS = 100_000
MAX_PARTITIONS = 16_384
"""Of one topic, and of one request."""

MAX_TOPICS = 10_000
MAX_TOPIC_NAME = 249
MAX_TIMESTAMP_MS = 253_402_300_799_999
"""The end of the year 9999."""

MAX_UNSETTLED_BATCHES = 32
"""How far back a partition recognises a producer's batch as one that it has stored."""

MAX_LABEL = 255
"""Characters in the name of a group, a member or a transactional producer."""

MAX_SUBSCRIBED_TOPICS = 1000
MIN_TIMEOUT_MS = 100
MAX_SESSION_TIMEOUT_MS = 3_600_000
MAX_POLL_INTERVAL_MS = 86_400_000
MAX_TRANSACTION_TIMEOUT_MS = 900_000

CREDIT_BYTES = 16 * MIB
"""What one connection may have in flight at one worker."""

REQUEST_COST_BYTES = 64 * KIB
"""What a request costs on top of its payloads, which bounds the number of requests too."""

FETCH_COST_BYTES = MIB


def format_bytes(count: float) -> str:
    """Write a size as people read it: `9.1 MiB`."""
    for unit, size in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if count >= size:
            return f"{count / size:.1f}".removesuffix(".0") + f" {unit}"
    return f"{count:.0f} B"
