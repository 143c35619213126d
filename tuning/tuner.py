"""Probes, tries and reports: all of `tailrace tune` but its options and its output."""

import itertools
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct, structs

import tailrace
from tailrace._values import SettingValue
from tuning import arena, config, disk, duel, host, interrupts, profiles, scratch, search
from tuning.advice import advise

Progress = Callable[[str, float], None]
"""Is told what is being done, and what share of all is done."""


class TrialOptions(Struct, frozen=True, kw_only=True):
    seconds: float
    record_bytes: int


class Report(Struct, frozen=True, kw_only=True):
    profile: profiles.Profile
    host: host.Host
    disk: disk.Disk
    trials: list[search.Trial]
    settings: list[config.Line]
    advice: list[str]
    config: str


def tune(
    profile: profiles.Profile,
    data_directory: Path,
    *,
    root: Path,
    cpus: list[int],
    defaults: profiles.Defaults,
    max_workers: int,
    options: TrialOptions | None,
    progress: Progress,
) -> Report:
    """Without `options` there are no trials, and nothing is written."""
    machine, storage = host.probe(root, cpus), disk.probe(root, data_directory)
    counts = profiles.worker_counts(profile, machine, defaults, max_workers)
    questions = profiles.questions(profile, defaults, counts)
    trials, method = list[search.Trial](), "No trials were run."
    if options:
        arena.check_room(storage.free_bytes, machine.memory_bytes, max(counts))
        try_relaxed = profile != "durability"
        total = search.count_trials(questions, try_relaxed)
        workload = profiles.workload(profile)
        with (
            interrupts.unwinding(),
            scratch.folder_in(disk.nearest_folder(data_directory)) as folder,
        ):
            progress("Timing syncs", 0)
            storage = structs.replace(storage, sync=disk.sync_cost(folder))
            venue = arena.Arena(
                folder=folder,
                workload=workload,
                partitions=max(counts),
                record_bytes=options.record_bytes,
                duel_seconds=options.seconds / total,
            )
            trials = search.search(questions, _reporting(venue, total, progress), try_relaxed)
        method = (
            f"Trials: {workload.name}, with one client on this host and records of "
            f"{options.record_bytes:,} B."
        )

    answers = {question.name: search.answer(question, trials) for question in questions}
    workers = answers["workers"].value
    assert isinstance(workers, int)
    lines = [
        config.Line("data_directory", str(data_directory), "Its file system is the one probed."),
        *answers.values(),
        *search.flush_lines(trials),
        *profiles.derived(profile, machine, storage, defaults, workers),
    ]
    title = f"Written by tailrace tune {tailrace.__version__}, for {profile}."
    heading = [title, *machine.describe(), *storage.describe(), method]
    advice = advise(machine, storage)
    return Report(
        profile=profile,
        host=machine,
        disk=storage,
        trials=trials,
        settings=lines,
        advice=advice,
        config=config.render(heading, lines, advice),
    )


def _reporting(venue: arena.Arena, total: int, progress: Progress) -> search.Compare:
    finished = itertools.count()

    def compare(holder: arena.Settings, name: str, value: SettingValue) -> duel.Verdict:
        before = next(finished)

        def on_round(rounds: int) -> None:
            share = (before + rounds / duel.ROUNDS) / total
            progress(f"Trying {name} = {config.literal(value)}", share)

        on_round(0)
        return venue.compare(holder, {**holder, name: value}, on_round)

    return compare
