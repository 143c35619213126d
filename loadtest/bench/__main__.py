"""Prints the benchmark as a Markdown table, a suite at a time."""

import click

from loadtest.bench import (
    coordination,
    footprint,
    gateway,
    harness,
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
def main(suites: tuple[str, ...], rounds: int, scale: float) -> None:
    """Measure Tailrace beside its peers. Figures are medians, with the lowest and the highest.

    The soak runs only when it is named.
    """
    print("| Measure | Tailrace | Peer | Ratio | Aim |\n|---|---|---|---|---|")
    try:
        for name in suites or [each for each in SUITES if each not in soak.SUITES]:
            for cells in harness.run(SUITES[name], rounds, scale):
                print(f"| {' | '.join(cells)} |", flush=True)
    except MissingServerError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
