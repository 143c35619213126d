"""Which CPUs the workers run on."""

import psutil


def allowed_cpus() -> list[int]:
    return sorted(psutil.Process().cpu_affinity() or [0])


def default_workers(cpus: list[int]) -> int:
    """One CPU is left for the router and for ZeroMQ's I/O thread."""
    return max(1, len(cpus) - 1)


def cpu_for(worker: int, cpus: list[int]) -> int:
    """Counts down from the last CPU, since the first tends to serve the interrupts."""
    return cpus[-1 - worker % len(cpus)]


def pin(pid: int, cpu: int) -> None:
    psutil.Process(pid).cpu_affinity([cpu])
