"""Which CPUs the workers run on."""

import functools
import math
from pathlib import Path

import psutil

from tuning import cgroups, topology
from tuning.kernel_files import ROOT


def allowed_cpus() -> list[int]:
    return sorted(psutil.Process().cpu_affinity() or [0])


def usable_cpus(cpus: list[int], quota: float | None) -> int:
    """How many can be kept busy. A part of a CPU counts as one."""
    return len(cpus) if quota is None else min(len(cpus), math.ceil(quota))


def default_workers(cpus: list[int], root: Path = ROOT) -> int:
    """One CPU is left for the router and for ZeroMQ's I/O thread."""
    return max(1, usable_cpus(cpus, cgroups.cpu_quota(root)) - 1)


def cpu_for(worker: int, cpus: list[int], root: Path = ROOT) -> int:
    """Each physical core gets a worker before any gets a second.

    Counts down from the last core, since the first tends to serve the interrupts.
    """
    return _pinning_order(root, tuple(cpus))[worker % len(cpus)]


@functools.lru_cache(maxsize=1)  # It reads a file for each core, and every worker asks.
def _pinning_order(root: Path, cpus: tuple[int, ...]) -> list[int]:
    turns = (
        (turn, -core[0], cpu)
        for core in topology.cores(root, list(cpus))
        for turn, cpu in enumerate(reversed(core))
    )
    return [cpu for _, _, cpu in sorted(turns)]


def pin(pid: int, cpu: int) -> None:
    psutil.Process(pid).cpu_affinity([cpu])
