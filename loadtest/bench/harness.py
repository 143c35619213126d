"""Runs contestants in turn, and reports medians and ratios."""

import ctypes
import mmap
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import psutil

from tailrace._protocol.limits import GIB, MIB
from tailrace.tuning.trials import percentile

ROUTER, GATEWAY, WORKER = "tailrace.broker.router", "tailrace.broker.kafka", "tailrace.workers"

SMOKE_SCALE = 0.005
"""The scale at which the tests run each suite, to see that it works. Its figures mean nothing."""

_LIBC = ctypes.CDLL(None)
_Size = TypeVar("_Size", int, float)
Sample = tuple[str, float]
Round = Callable[[float], Iterator[Sample]]
"""Takes the scale, 1 for a full run, and measures each contestant once."""


class Row(NamedTuple):
    title: str
    unit: str
    ours: str
    peer: str | None = None
    """With a peer, `at_least` and `at_most` apply to the ratio. Without, they apply to `ours`."""
    at_least: float | None = None
    at_most: float | None = None
    charted: str = ""
    """The row's label in the chart. A row without a label is not drawn."""


class Suite(NamedTuple):
    measure: Round
    rows: Sequence[Row]
    rounds: int | None = None
    """The most rounds, for a suite that is too long to repeat as often as the others."""
    name: str = ""


def suite(name: str, *rows: Row, rounds: int | None = None) -> Callable[[Round], Suite]:
    """Turn a function that measures one round into the suite that reports these rows."""
    return lambda measure: Suite(measure, rows, rounds, name)


class Result(NamedTuple):
    row: Row
    figure: float
    """The ratio of the medians, if there is a peer."""
    cells: list[str]


def is_smoke(scale: float) -> bool:
    return scale <= SMOKE_SCALE


def unless_smoke(scale: float, size: _Size, smoke_size: _Size) -> _Size:
    """Return a size that does not follow the scale, or a smaller one in a smoke run."""
    return smoke_size if is_smoke(scale) else size


def touch_memory(size: float) -> None:
    """Use and free that much memory, for the next contestant to take.

    A virtual machine may give free pages back to its host. Using such a page again costs more than
    anything else that a contestant does with it, so results would depend on the order of runs. A
    process takes single pages and the page cache takes larger blocks, so both kinds are used.
    """
    length = max(int(min(size, 4 * GIB)), mmap.PAGESIZE)
    block = bytes(min(length, MIB))
    with (
        mmap.mmap(-1, length // 2, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE),
        tempfile.TemporaryFile(buffering=0) as file,
    ):
        for _ in range(length // len(block)):
            file.write(block)


def rotating(names: list[str], turns: int) -> Iterator[str]:
    """Yield every name once for each turn. Each turn starts one name later than the last."""
    for turn in range(turns):
        first = turn % len(names)
        yield from names[first:] + names[:first]


def in_turns(
    contestants: Mapping[str, Callable[[], int]], turns: int, unit: float = 1e6
) -> Iterator[Sample]:
    """Return each contestant's units a second over all its turns. A turn returns its units.

    This resolves differences of a few percent. The host's speed drifts by far more within seconds,
    so turns are short, and their order rotates.
    """
    names = list(contestants)
    records, seconds = dict.fromkeys(names, 0), dict.fromkeys(names, 0.0)
    for name in rotating(names, turns):
        started = time.perf_counter()
        records[name] += contestants[name]()
        seconds[name] += time.perf_counter() - started
    return ((name, records[name] / seconds[name] / unit) for name in names)


def percentiles(name: str, seconds: Sequence[float]) -> Iterator[Sample]:
    """`NAME, p50` and `NAME, p99`, in µs."""
    return ((f"{name}, p{rank}", percentile(seconds, rank) * 1e6) for rank in (50, 99))


def broker_processes(pid: int) -> list[psutil.Process]:
    supervisor = psutil.Process(pid)
    return [supervisor, *supervisor.children()]


def cpu_seconds_during(work: Callable[[], object], pid: int, *modules: str) -> list[float]:
    """Run `work`. Return, for each module, the CPU time of the broker's processes that run it."""
    groups = [[p for p in broker_processes(pid) if module in p.cmdline()] for module in modules]
    assert all(groups), f"the broker has no process for one of {modules}"
    before = list(map(cpu_seconds, groups))
    work()
    return [cpu_seconds(group) - start for group, start in zip(groups, before, strict=True)]


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """Return the CPU time, with that of threads that have ended. psutil has only ticks."""
    total, clock = 0.0, ctypes.c_int()
    for process in processes:
        if failure := _LIBC.clock_getcpuclockid(process.pid, ctypes.byref(clock)):
            raise OSError(failure, os.strerror(failure))
        total += time.clock_gettime(clock.value)
    return total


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
