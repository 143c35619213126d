"""`tailrace broker`."""

import click

from broker.cli import options
from broker.cli.output import print_json, print_table
from tailrace._client.keys import Target
from tailrace._limits import format_bytes


@click.group()
def broker() -> None:
    """Look at a running broker."""


@broker.command()
@options.as_json
@options.target
def info(as_json: bool, target: Target) -> None:
    """Print the broker's workers, topics and disk use."""
    found = options.connect(target).info()
    if as_json:
        print_json(found)
        return
    logs = "unknown" if found.log_bytes is None else format_bytes(found.log_bytes)
    summary = {
        "broker": f"Tailrace {found.version} at {target.url}, pid {found.pid}",
        "data": f"{found.data_directory} ({found.storage_mode})",
        "topics": f"{found.topics}; partitions: {found.partitions}",
        "disk": f"{logs} in logs, {format_bytes(found.disk_free_bytes)} free",
    }
    print_table(None, summary.items())
    print()
    print_table(
        ("worker", "pid", "cpu", "restarts", "state"),
        [
            (w.id, w.pid or "down", "any" if w.cpu is None else w.cpu, w.restarts, w.state)
            for w in found.workers
        ],
    )
