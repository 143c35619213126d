"""Prints the benchmark as a Markdown table, a suite at a time."""

import importlib
from pathlib import Path

import click

from loadtest.bench import chart, harness, speed
from tailrace.tuning import trials

_MODULES = (
    "speed",
    "versus_kafka",
    "release",
    "latency",
    "objects",
    "queues",
    "celery_tasks",
    "costs",
    "scaling",
    "footprint",
    "storage",
    "upkeep",
    "coordination",
    "operations",
    "export",
    "grep",
    "backup",
    "overload",
    "tiering",
    "replication",
    "width",
    "many_names",
    "gateway",
    "same_client",
    "share_groups",
    "http_api",
    "soak",
)
"""The modules that define suites, in the order in which they run."""
SUITES = {
    suite.name: suite
    for module in _MODULES
    for suite in vars(importlib.import_module(f"loadtest.bench.{module}")).values()
    if isinstance(suite, harness.Suite)
}


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option("--scale", type=click.FloatRange(0.001), default=1.0, help="Below 1, a shorter run.")
@click.option(
    "--chart",
    "chart_path",
    type=click.Path(dir_okay=False, path_type=Path),
    default="bench.png",
    show_default=True,
    help="Where to draw the comparisons with other products.",
)
def main(suites: tuple[str, ...], rounds: int, scale: float, chart_path: Path) -> None:
    """Measure Tailrace beside its peers. Figures are medians, with the lowest and the highest.

    The soak runs only when it is named.
    """
    with speed.broker() as running:
        trials.warm_up(running.url)
    print("| Measure | Tailrace | Peer | Ratio | Aim |\n|---|---|---|---|---|")
    results = []
    for name in suites or [each for each in SUITES if each != "soak"]:
        for result in harness.run(SUITES[name], rounds, scale):
            print(f"| {' | '.join(result.cells)} |", flush=True)
            results.append(result)
    chart.draw(results, chart_path)


if __name__ == "__main__":
    main()
