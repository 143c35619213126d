"""Prints the benchmark as a Markdown table, a suite at a time."""

import click

from loadtest.bench import coordination, footprint, harness, speed, storage, upkeep
from loadtest.servers import MissingServerError

SUITES = speed.SUITES | footprint.SUITES | storage.SUITES | upkeep.SUITES | coordination.SUITES


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option("--scale", type=click.FloatRange(0.001), default=1.0, help="Below 1, a shorter run.")
def main(suites: tuple[str, ...], rounds: int, scale: float) -> None:
    """Measure Tailrace beside its peers. Figures are medians, with the lowest and the highest."""
    print("| Measure | Tailrace | Peer | Ratio | Aim |\n|---|---|---|---|---|")
    try:
        for name in suites or SUITES:
            for cells in harness.run(SUITES[name], rounds, scale):
                print(f"| {' | '.join(cells)} |", flush=True)
    except MissingServerError as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
