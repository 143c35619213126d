"""When each record is due. It is fixed beforehand, so nothing that the broker does can move it."""

import bisect
import math

from loadtest.scenarios.load import Load


class Schedule:
    """Each second's records are due evenly over the first `duty` of that second."""

    def __init__(self, load: Load, duty: float) -> None:
        self.total = math.ceil(load.rate * load.seconds)
        self._rate = load.rate
        self._spacing = duty / load.rate

    def due_at(self, index: int) -> float:
        """In seconds from the start."""
        second, place = divmod(index, self._rate)
        return second + place * self._spacing

    def due_by(self, elapsed: float) -> int:
        return bisect.bisect_right(range(self.total), elapsed, key=self.due_at)
