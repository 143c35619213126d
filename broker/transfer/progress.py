"""How far a copy has come, and where each record went. It is a compacted topic at the destination.

Keys are JSON and values are msgpack. A topic has a `Claim`, under `[topic]`. Each transaction adds
a `Step` for each partition that it has moved on, under `[topic, partition, first source offset]`.
The timestamp of a partition's last step is its `caught_up_ms`.
"""

from bisect import bisect_right
from collections import defaultdict
from itertools import pairwise
from operator import itemgetter

import msgspec

from tailrace.broker.transfer.ends import NAME, CopyError, Place, Row
from tailrace.workers.clock import wall_ms

FORMAT = 1
MAX_STEPS = 4096
"""Beyond this many in a partition, old steps are thinned out. An offset in a step that is gone is
translated to the end of the step before, so its group reads some records again."""
_decode_key = msgspec.json.Decoder(tuple[str | int, ...]).decode


class Claim(msgspec.Struct):
    """Says which topic of the source a topic of the destination is the copy of."""

    source_id: str
    destination_id: str
    format: int = FORMAT


class Step(msgspec.Struct, array_like=True):
    next_offset: int
    """Where the source is to be read next."""
    destination_offset: int
    """Where the step's first record went. If it has none, this is past all earlier records."""
    runs: list[tuple[int, int]]
    """The source offsets of its records: the first of each unbroken run, and how many it has."""


def runs_of(rows: list[Row]) -> list[tuple[int, int]]:
    if not rows or rows[-1][0] - rows[0][0] == len(rows) - 1:
        return [(rows[0][0], len(rows))] if rows else []
    cuts = [0, *(n for n in range(1, len(rows)) if rows[n][0] != rows[n - 1][0] + 1), len(rows)]
    return [(rows[start][0], stop - start) for start, stop in pairwise(cuts)]


def first_hole(rows: list[Row], start: int, stop: int) -> int | None:
    """Return the first offset from `start` to `stop` that none of the rows has."""
    if len(rows) == stop - start:
        return None
    return start + bisect_right(range(len(rows)), start, key=lambda n: rows[n][0] - n)


def _row(key: tuple[str | int, ...], value: bytes | None, at_ms: int | None = None) -> Row:
    return 0, at_ms or wall_ms(), msgspec.json.encode(key), value, None


class TransferProgress:
    def __init__(self) -> None:
        self.claims: dict[str, Claim] = {}
        self._steps: defaultdict[Place, list[tuple[int, bytes]]] = defaultdict(list)
        """Each partition's steps, still encoded, with their first source offsets."""
        self.caught_up_ms: dict[Place, int] = {}
        """For each partition, a time at which the source had nothing beyond what is now copied, or
        at which nothing had been copied. A tombstone that the copy still needs lasts for
        `delete.retention.ms` from then."""

    def load(self, rows: list[Row]) -> None:
        latest = {key: (value, at_ms) for _, at_ms, key, value, _ in rows}
        try:
            for raw_key, (value, at_ms) in latest.items():
                match _decode_key(raw_key or b""):
                    case (str(topic),) if value:
                        self.claims[topic] = msgspec.msgpack.decode(value, type=Claim)
                    case (str(topic), int(number), int(offset)) if value:
                        self._steps[topic, number].append((offset, value))
                        known_ms = self.caught_up_ms.get((topic, number), at_ms)
                        self.caught_up_ms[topic, number] = max(known_ms, at_ms)
        except msgspec.DecodeError as cause:
            raise CopyError(f"topic {NAME!r} has a record that no copy wrote: {cause}") from None
        if any(claim.format > FORMAT for claim in self.claims.values()):
            raise CopyError(f"topic {NAME!r} was written by a newer Tailrace; use that one")
        for steps in self._steps.values():
            steps.sort()

    def claim(self, topic: str, claim: Claim) -> list[Row]:
        """Begin the topic anew. Return the rows that store this."""
        self.claims[topic], rows = claim, [_row((topic,), msgspec.msgpack.encode(claim))]
        for place in [each for each in self._steps if each[0] == topic]:
            rows += (_row((*place, offset), None) for offset, _ in self._steps.pop(place))
        return rows

    def last(self, place: Place) -> Step | None:
        steps = self._steps.get(place)
        return msgspec.msgpack.decode(steps[-1][1], type=Step) if steps else None

    def last_row(self, place: Place) -> Row:
        """Return the row that stores the partition's last step, and its `caught_up_ms`."""
        start, value = self._steps[place][-1]
        return _row((*place, start), value, self.caught_up_ms.get(place))

    def advance(
        self, place: Place, start: int, stop: int, rows: list[Row], stored_at: int | None
    ) -> list[Row]:
        """Note that the source was read from `start` to `stop`. Return the rows that store this."""
        if stored_at is None:
            stored_at = self.translate(place, start) or 0
        steps, value = (
            self._steps[place],
            msgspec.msgpack.encode(Step(stop, stored_at, runs_of(rows))),
        )
        if steps and steps[-1][0] == start:  # That step only said where the partition began.
            steps.pop()
        steps.append((start, value))
        changes = [self.last_row(place)]
        if len(steps) > MAX_STEPS:
            dropped = slice(1, MAX_STEPS // 2, 2)
            changes += (_row((*place, offset), None) for offset, _ in steps[dropped])
            del steps[dropped]
        return changes

    def translate(self, place: Place, offset: int) -> int | None:
        """Return the destination's offset of the first record at or after that one of the source.

        Where that is not known, the result is an earlier offset, so that no record is skipped.
        """
        if not (steps := self._steps.get(place)):
            return None
        index = max(0, bisect_right(steps, offset, key=itemgetter(0)) - 1)
        step = msgspec.msgpack.decode(steps[index][1], type=Step)
        passed = sum(min(max(offset - first, 0), count) for first, count in step.runs)
        return step.destination_offset + passed
