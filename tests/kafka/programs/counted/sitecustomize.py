"""Makes a broker's processes log each message of a read on their rings, with its partitions."""

import os

from tailrace._protocol import wire
from tailrace.workers.api.link import Link

_READS = wire.Fetch, wire.Fetched, wire.Subscribe, wire.Pushed, wire.AddCredit
_log = os.open(os.environ["READS_LOG"], os.O_WRONLY | os.O_APPEND)
_send = Link.send


def send(link, serial, body, payloads=()):
    if isinstance(message := getattr(body, "request", body), _READS):
        parts = len(getattr(message, "ranges", ()) or getattr(message, "parts", ()))
        os.write(_log, f"{type(message).__name__} {parts}\n".encode())
    _send(link, serial, body, payloads)


Link.send = send
