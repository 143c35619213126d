"""The topics that hold an application's queues, bindings and passing messages."""

import hashlib
import re

GROUP = "celery"
"""The name of the Tailrace queue on each topic of tasks."""

# No plain name starts with "_", and every hashed name ends in its hash, so these collide with none.
BINDINGS, BROADCASTS, EVENTS, REPLIES = "_bindings", "_broadcasts", "_events", "_replies"
REVOKES = "_revokes"

_PLAIN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,149}")
_UNFIT = re.compile(r"[^A-Za-z0-9_-]")


def queue_topic(prefix: str, queue: str) -> str:
    """Return the topic of a Celery queue. It is no other queue's topic or dead-letter topic."""
    if _PLAIN.fullmatch(queue) and not queue.endswith(".dead"):
        return f"{prefix}.{queue}"
    digest = hashlib.sha256(queue.encode(errors="surrogatepass")).hexdigest()
    return f"{prefix}._{_UNFIT.sub('_', queue[:100])}-{digest[:32]}"
