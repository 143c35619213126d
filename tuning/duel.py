"""Says whether a challenger beats the holder by more than the noise.

The two take turns, in the order AB BA AB, so that a drift in the host's load hits both alike. Each
round gives a ratio. The gain is their geometric mean, and the noise its 99% confidence interval.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence

from msgspec import Struct

ROUNDS = 8
_STUDENT_T = {4: 5.841, 5: 4.604, 6: 4.032, 7: 3.707, 8: 3.499}
"""For 99%, two-sided, by the number of rounds. Fewer rounds than these decide nothing."""
_LEAST_NOISE = 0.05
"""Two starts of one broker differ too, which rounds on the same two brokers cannot show."""


class Verdict(Struct, frozen=True):
    rounds: list[tuple[float, float]]
    """The holder's speed and the challenger's. More is better."""
    gain: float | None = None
    """0.1 is 10% faster. None if there were too few rounds."""
    noise: float | None = None
    wins: bool = False

    def describe(self) -> str:
        if self.gain is None or self.noise is None:
            return "ran out of time"
        change = f"{self.gain:.0%} faster" if self.gain >= 0 else f"{-self.gain:.0%} slower"
        return f"was {change} (noise {self.noise:.0%}, {len(self.rounds)} rounds)"


def judge(rounds: Sequence[tuple[float, float]]) -> Verdict:
    if len(rounds) not in _STUDENT_T:
        return Verdict(list(rounds))
    ratios = [math.log(challenger / holder) for holder, challenger in rounds]
    spread = _STUDENT_T[len(ratios)] * statistics.stdev(ratios) / math.sqrt(len(ratios))
    gain, noise = math.expm1(statistics.fmean(ratios)), max(math.expm1(spread), _LEAST_NOISE)
    return Verdict(list(rounds), gain, noise, gain > noise)


def fight(
    holder: Callable[[], float],
    challenger: Callable[[], float],
    seconds: float,
    on_round: Callable[[int], None],
) -> Verdict:
    """No round starts after `seconds`."""
    rounds: list[tuple[float, float]] = []
    deadline = time.monotonic() + seconds
    while len(rounds) < ROUNDS and time.monotonic() < deadline:
        if len(rounds) % 2:
            first = challenger()
            rounds.append((holder(), first))
        else:
            rounds.append((holder(), challenger()))
        on_round(len(rounds))
    return judge(rounds)
