"""Counts what passes through a front, in plain objects of its own process."""

import time
import typing
from collections import defaultdict

from tailrace import _wire as wire
from tailrace._errors import BY_CODE
from tailrace._values import WorkerInfo
from workers.api.reports import FrontReport, LinkReport

_TAGS = {kind: kind.__struct_config__.tag for kind in typing.get_args(wire.Request)}
_WITH_PARTS = (wire.Produced, wire.Fetched, wire.Offsets)


class Tally:
    def __init__(self, workers: int) -> None:
        self.links = [LinkReport() for _ in range(workers)]
        self.requests: defaultdict[type, int] = defaultdict(int)
        # From zero, or Prometheus would miss the rise to the first.
        self._errors = dict.fromkeys(BY_CODE, 0)

    def count_errors(self, reply: wire.Body) -> None:
        if isinstance(reply, _WITH_PARTS):
            for part in reply.parts:
                if part.error:
                    self.count_errors(part.error)
        elif isinstance(reply, wire.Error) and reply.code in self._errors:
            self._errors[reply.code] += 1

    def report(self, workers: list[WorkerInfo]) -> FrontReport:
        requests = {
            tag: self.requests[kind] for kind, tag in _TAGS.items() if kind is not wire.Ping
        }
        return FrontReport(
            time.monotonic(), time.process_time(), workers, self.links, requests, self._errors
        )
