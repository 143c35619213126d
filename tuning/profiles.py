"""What each profile tries, and what it derives from the host without a trial."""

from typing import Literal, NamedTuple

from msgspec import Struct

from tailrace._limits import GIB, MIB, format_bytes
from tailrace._values import SettingValue
from tuning import workloads
from tuning.config import Line
from tuning.disk import Disk
from tuning.host import Host

Profile = Literal["throughput", "latency", "durability"]

_DAY_SECONDS = 86_400
_MAX_SCRUB_BYTES_PER_SECOND = 32 * MIB


class Defaults(Struct, frozen=True, kw_only=True):
    """The broker's own, on this host. They are handed in, since this package cannot import them."""

    workers: int
    pin_workers: bool
    storage_mode: str
    min_free_bytes: int
    ephemeral_memory_bytes: int
    scrub_bytes_per_second: int


class Question(NamedTuple):
    """A setting whose value the trials decide."""

    name: str
    default: SettingValue
    meaning: str
    """Of the default."""
    challengers: list[SettingValue]


def workload(profile: Profile) -> workloads.Workload:
    return workloads.ACKS if profile == "latency" else workloads.STREAM


def worker_counts(profile: Profile, host: Host, defaults: Defaults, most: int) -> list[int]:
    """The default first."""
    counts = [defaults.workers, min(len(host.cores), host.usable_cpus) - 1, host.usable_cpus]
    # One client cannot load many workers, so a small count would win in bulk for the wrong reason.
    if profile == "latency":
        counts.append(defaults.workers // 2)
    return list(dict.fromkeys(min(max(count, 1), most) for count in counts))


def questions(profile: Profile, defaults: Defaults, counts: list[int]) -> list[Question]:
    asked = [
        Question("workers", counts[0], "the usable CPUs, less one for the router", [*counts[1:]]),
        Question("pin_workers", defaults.pin_workers, "each worker keeps to one CPU", [False]),
    ]
    if profile != "latency":  # It changes only large reads.
        meaning = "large reads go from mapped files to the socket"
        asked.append(Question("storage_mode", defaults.storage_mode, meaning, ["file"]))
    return asked


def derived(
    profile: Profile, host: Host, disk: Disk, defaults: Defaults, workers: int
) -> list[Line]:
    lines = []
    if host.memory_bytes and host.memory_bytes // 2 < defaults.ephemeral_memory_bytes:
        reason = (
            f"Half of the {format_bytes(host.memory_bytes)} of memory. With the default, "
            f"{format_bytes(defaults.ephemeral_memory_bytes)}, ephemeral topics could get the "
            "broker killed. It does not start if those that exist need more than this."
        )
        lines.append(Line("ephemeral_memory_bytes", _mib(host.memory_bytes // 2), reason))
    if profile == "durability":
        lines += [_headroom(disk, defaults), _scrub(disk, defaults, workers)]
    return lines


def _headroom(disk: Disk, defaults: Defaults) -> Line:
    wanted = min(disk.total_bytes // 100, disk.free_bytes // 4, 4 * GIB)
    reason = (
        "Produce stops while commits and compaction still have room: 1% of the disk, but no more "
        "than 4 GiB or a quarter of what is free now, and no less than the default."
    )
    return Line("min_free_bytes", _mib(max(wanted, defaults.min_free_bytes)), reason)


def _scrub(disk: Disk, defaults: Defaults, workers: int) -> Line:
    daily = disk.total_bytes // (workers * _DAY_SECONDS) + MIB
    rate = max(min(daily, _MAX_SCRUB_BYTES_PER_SECOND), defaults.scrub_bytes_per_second)
    rate -= rate % MIB
    reason = (
        "Damage is found before a reader meets it: at this rate for each worker, a full disk is "
        f"checked in {disk.total_bytes / (rate * workers) / 3600:,.1f} h."
    )
    return Line("scrub_bytes_per_second", _mib(rate), reason)


def _mib(count: int) -> str:
    return f"{count // MIB}MiB"
