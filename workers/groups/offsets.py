"""The offsets that groups have committed, and those that wait for a transaction to end.

Of two entries for one key the later in the log wins, whenever their transactions end, since that is
the one that compaction keeps.
"""

from collections.abc import Iterator

from tailrace._wire import Slot
from workers.groups.entries import Committed, OffsetKey

_Placed = tuple[Committed, int]
"""With the offset of its entry."""


class Offsets:
    def __init__(self) -> None:
        self.committed: dict[str, dict[Slot, _Placed]] = {}
        self._pending: dict[int, dict[OffsetKey, _Placed]] = {}
        """By producer id."""

    def __len__(self) -> int:
        return sum(map(len, self.committed.values())) + sum(map(len, self._pending.values()))

    def put(
        self, key: OffsetKey, value: Committed | None, at: int, producer_id: int | None
    ) -> None:
        if value and producer_id is not None:
            self._pending.setdefault(producer_id, {})[key] = value, at
            return
        group = self.committed.setdefault(key.group, {})
        if value is None:
            group.pop(key.slot, None)
        elif key.slot not in group or group[key.slot][1] < at:
            group[key.slot] = value, at
        if not group:
            del self.committed[key.group]

    def end_transaction(self, producer_id: int, commit: bool) -> None:
        for key, (value, at) in self._pending.pop(producer_id, {}).items():
            if commit:
                self.put(key, value, at, None)

    def pending(self, group: str, but_producer_id: int | None = None) -> set[Slot]:
        others = (keys for each, keys in self._pending.items() if each != but_producer_id)
        return {key.slot for keys in others for key in keys if key.group == group}

    def is_superseded(self, key: OffsetKey, value: Committed) -> bool:
        """Whether the same member has made a later commit there."""
        return value.instance is not None and any(
            known.instance == value.instance and known.sequence > value.sequence
            for known in self._values(key)
        )

    def _values(self, key: OffsetKey) -> Iterator[Committed]:
        if placed := self.committed.get(key.group, {}).get(key.slot):
            yield placed[0]
        yield from (keys[key][0] for keys in self._pending.values() if key in keys)
