"""Makes a broker's processes log each message of a read on their rings, with its partitions."""

import os

from tailrace._protocol import wire
from tailrace.workers.api.link import Link

_READS = wire.Fetch, wire.Fetched, wire.Subscribe, wire.Pushed, wire.AddCredit
_LOG = os.environ["READS_LOG"]
_send = Link.send


def send(link, serial, body, payloads=()):
    if isinstance(message := getattr(body, "request", body), _READS):
        parts = len(getattr(message, "ranges", ()) or getattr(message, "parts", ()))
        with open(_LOG, "a") as log:  # A forked child would lose a descriptor that stayed open.
            log.write(f"{type(message).__name__} {parts}\n")
    _send(link, serial, body, payloads)


Link.send = send
