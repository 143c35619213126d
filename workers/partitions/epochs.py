"""A partition's epochs, each with its first offset.

Each process writes in an epoch of its own. So if one released records that then did not survive,
their offsets come back in a later epoch, and a reader that has seen them can be told.
"""

from bisect import bisect_left, bisect_right
from operator import itemgetter

Epochs = list[tuple[int, int]]
_MAX_EPOCHS = 1000


def begin(epochs: Epochs, first_offset: int) -> Epochs:
    kept = [each for each in epochs[1 - _MAX_EPOCHS :] if each[1] < first_offset]
    return [*kept, (epochs[-1][0] + 1 if epochs else 1, first_offset)]


def before(epochs: Epochs, offset: int) -> int:
    """The epoch of the record before `offset`, or 0."""
    index = bisect_left(epochs, offset, key=itemgetter(1))
    return epochs[index - 1][0] if index else 0


def end_of(epochs: Epochs, epoch: int, log_end_offset: int) -> int:
    index = bisect_right(epochs, epoch, key=itemgetter(0))
    return min(epochs[index][1], log_end_offset) if index < len(epochs) else log_end_offset
