"""Prints the benchmark as a Markdown table, a suite at a time."""

from pathlib import Path

import click

from loadtest.bench import (
    chart,
    coordination,
    costs,
    footprint,
    gateway,
    harness,
    latency,
    operations,
    overload,
    replication,
    soak,
    speed,
    storage,
    tiering,
    upkeep,
)
from loadtest.servers import MissingServerError

_MODULES = (
    speed,
    latency,
    costs,
    footprint,
    storage,
    upkeep,
    coordination,
    operations,
    overload,
    tiering,
    replication,
    gateway,
    soak,
)
SUITES: dict[str, harness.Suite] = {
    name: suite for each in _MODULES for name, suite in each.SUITES.items()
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
    print("| Measure | Tailrace | Peer | Ratio | Aim |\n|---|---|---|---|---|")
    results = []
    try:
        for name in suites or [each for each in SUITES if each not in soak.SUITES]:
            for result in harness.run(SUITES[name], rounds, scale):
                print(f"| {' | '.join(result.cells)} |", flush=True)
                results.append(result)
    except MissingServerError as error:
        raise click.ClickException(str(error)) from None
    chart.draw(results, chart_path)


if __name__ == "__main__":
    main()
