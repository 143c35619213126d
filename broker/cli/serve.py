"""`tailrace serve`."""

import logging
import os
from pathlib import Path

import click

from broker.cli import options
from broker.cli.output import say
from tailrace._wire import DEFAULT_URL


@click.command()
@click.option("--config", type=click.Path(path_type=Path), help="A TOML or JSON file of settings.")
@click.option("--data-dir", metavar="DIR", help="Where the logs are kept.  [default: ./data]")
@click.option("--listen", metavar="URL", help=f"The address to serve on.  [default: {DEFAULT_URL}]")
@click.option("--workers", metavar="N", help="Worker processes.  [default: the CPUs, less one]")
@options.settings
def serve(
    config: Path | None,
    data_dir: str | None,
    listen: str | None,
    workers: str | None,
    settings: list[tuple[str, str]],
) -> None:
    """Run a broker until SIGTERM or Ctrl-C."""
    from broker.settings import load
    from broker.supervisor import Supervisor

    flags = {"data_directory": data_dir, "listen": listen, "workers": workers}
    given = [(key, value) for key, value in flags.items() if value is not None]
    loaded = load(given + settings, os.environ, config)

    def announce(url: str) -> None:
        message = f"ready on {url}; workers: {loaded.workers}; data: {loaded.data_directory}"
        logging.getLogger(__name__).info("%s", message)
        if loaded.log_directory:
            say(message)

    if not Supervisor(loaded, announce).run():
        raise SystemExit(1)
