"""Runs contestants in turn, and reports medians and ratios."""

import mmap
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import psutil

from tailrace._limits import GIB

Sample = tuple[str, float]
Round = Callable[[float], Iterator[Sample]]
"""Takes the scale, 1 for a full run, and measures each contestant once."""


class Row(NamedTuple):
    title: str
    unit: str
    ours: str
    peer: str | None = None
    """Without one, `at_least` and `at_most` apply to the figure, and else to the ratio."""
    at_least: float | None = None
    at_most: float | None = None
    charted: str = ""
    """Its label in the chart, if it is there."""


class Suite(NamedTuple):
    measure: Round
    rows: list[Row]
    rounds: int | None = None
    """For a suite that is too long to repeat as often as the others."""


class Result(NamedTuple):
    row: Row
    figure: float
    """The ratio of the medians, if there is a peer."""
    cells: list[str]


def touch_memory(size: float) -> None:
    """Use and free that much memory, for the next contestant to take.

    A virtual machine may give free pages back to its host. Taking one again then costs more than
    all else that a contestant does with it, and who pays depends only on who ran before.
    """
    with mmap.mmap(
        -1, max(int(min(size, 4 * GIB)), mmap.PAGESIZE), flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    ):
        pass


def in_turns(
    contestants: Mapping[str, Callable[[], int]], turns: int, unit: float = 1e6
) -> Iterator[Sample]:
    """Each one's units a second over all its turns. A turn returns how much it has done.

    For differences of a few percent. The host's speed drifts by far more within seconds, so
    turns are short, and their order rotates.
    """
    names = list(contestants)
    records, seconds = dict.fromkeys(names, 0), dict.fromkeys(names, 0.0)
    for turn in range(turns):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            started = time.perf_counter()
            records[name] += contestants[name]()
            seconds[name] += time.perf_counter() - started
    return ((name, records[name] / seconds[name] / unit) for name in names)


def percentiles(name: str, seconds: Sequence[float]) -> Iterator[Sample]:
    """`NAME, p50` and `NAME, p99`, in µs."""
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return ((f"{name}, p{rank}", cuts[rank - 1] * 1e6) for rank in (50, 99))


def broker_processes(pid: int) -> list[psutil.Process]:
    supervisor = psutil.Process(pid)
    return [supervisor, *supervisor.children()]


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """To the nanosecond, which the tick counts in psutil are not. Of threads that still run."""
    total = 0
    for process in processes:
        for thread in process.threads():
            with open(f"/proc/{process.pid}/task/{thread.id}/schedstat", "rb") as counters:
                total += int(counters.read().split()[0])
    return total / 1e9


def run(suite: Suite, rounds: int, scale: float) -> Iterator[Result]:
    samples = defaultdict(list)
    for _ in range(min(rounds, suite.rounds or rounds)):
        for name, value in suite.measure(scale):
            samples[name].append(value)
    for row in suite.rows:
        figure = statistics.median(samples[row.ours])
        cells = [row.title, f"{_spread(samples[row.ours])} {row.unit}", "", ""]
        if row.peer:
            figure /= statistics.median(samples[row.peer])
            cells[2:] = (
                f"{row.peer}: {_spread(samples[row.peer])}",
                f"{figure:.{2 if figure >= 0.1 else 3}f}",
            )
        yield Result(row, figure, [*cells, _verdict(row, figure)])


def _spread(values: list[float]) -> str:
    median, low, high = (
        f"{value:.3g}" if value < 100 else f"{value:.0f}"
        for value in (statistics.median(values), min(values), max(values))
    )
    return median if len(values) == 1 else f"{median} ({low} to {high})"


def _verdict(row: Row, figure: float) -> str:
    if row.at_least is not None:
        return f"≥ {row.at_least:g}: {'met' if figure >= row.at_least else 'MISSED'}"
    if row.at_most is not None:
        return f"≤ {row.at_most:g}: {'met' if figure <= row.at_most else 'MISSED'}"
    return ""
