"""`tailrace serve`."""

import logging
import os
from pathlib import Path

import click

from broker.cli import options
from broker.cli.output import say
from tailrace._wire import DEFAULT_URL


@click.command()
@options.config
@options.data_dir
@click.option("--listen", metavar="URL", help=f"The address to serve on.  [default: {DEFAULT_URL}]")
@click.option("--workers", metavar="N", help="Worker processes.  [default: the CPUs, less one]")
@click.option(
    "--insecure", is_flag=True, help="Serve beyond loopback without keys, to whoever connects."
)
@options.settings
def serve(
    config: Path | None,
    data_dir: str | None,
    listen: str | None,
    workers: str | None,
    insecure: bool,
    settings: list[tuple[str, str]],
) -> None:
    """Run a broker until SIGTERM or Ctrl-C. SIGHUP reloads its allow-list."""
    from broker.settings import load
    from broker.supervisor import Supervisor
    from broker.systemd import Notifier
    from workers.api.settings import BrokerSettings

    flags = {"data_directory": data_dir, "listen": listen, "workers": workers}
    flags["insecure"] = "true" if insecure else None
    given = [(key, value) for key, value in flags.items() if value is not None]
    loaded = load(given + settings, os.environ, config)

    def announce(ready: BrokerSettings) -> None:
        kafka = f"; Kafka clients: {ready.kafka_listen}" if ready.kafka_listen else ""
        where = ready.listen + kafka
        message = f"ready on {where}; workers: {ready.workers}; data: {ready.data_directory}"
        logging.getLogger(__name__).info("%s", message)
        if loaded.log_directory:
            say(message)

    if not Supervisor(loaded, announce, Notifier.from_environment()).run():
        raise SystemExit(1)
