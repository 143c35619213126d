import contextlib
import gc
import importlib.util
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tailrace._protocol.limits import MIB
from tailrace._tools import KeyFiles, Target, stopping_on_signals
from tailrace.broker.cli import options
from tailrace.broker.cli.output import say

if TYPE_CHECKING:
    from tailrace.broker.transfer.ends import CopyEnd

_KAFKA = "kafka://"
_GC_THRESHOLD = 500_000
"""A step keeps this many objects at most, which the collector would walk again and again."""
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _patterns(_: object, __: object, given: tuple[str, ...]) -> list[re.Pattern[str]]:
    try:
        return list(map(re.compile, given))
    except re.error as cause:
        raise click.BadParameter(
            f"{cause.pattern!r:.100} is no regular expression: {cause}"
        ) from None


def _read_config(path: Path | None) -> dict[str, str]:
    """No message shows a line, since it may hold a password."""
    if path and path.stat().st_size > MIB:
        raise click.UsageError(f"{path} is too large for a config")
    try:
        lines = path.read_text("utf-8-sig").splitlines() if path else []
    except UnicodeDecodeError:
        raise click.UsageError(f"{path} is not UTF-8") from None
    config = {}
    for number, line in enumerate(map(str.strip, lines), 1):
        key, equals, value = line.partition("=")
        if line and not line.startswith("#"):
            if not (equals and re.fullmatch(r"[\w.]+", key.strip())):
                raise click.UsageError(f"line {number} of {path} is not KEY=VALUE")
            config[key.strip()] = value.strip()
    return config


def _open(url: str, config: dict[str, str]) -> "CopyEnd":
    if "@" in url and not url.startswith("ipc://"):
        raise click.UsageError("an address takes no login; put that into a config file")
    if url.startswith(_KAFKA):
        if not importlib.util.find_spec("confluent_kafka"):
            raise click.ClickException(
                "copy needs confluent-kafka for Kafka; install Tailrace with its extra `kafka`: "
                "pip install '.[kafka]'"
            )
        from tailrace.broker.transfer.kafka_end import KafkaEnd

        return KafkaEnd(url.replace(_KAFKA, "").rstrip("/"), config)
    if "://" not in url:
        raise click.UsageError(f"{url!r:.100} needs a scheme: tcp:// for Tailrace, or kafka://")
    from tailrace.broker.transfer.tailrace_end import TailraceEnd

    keys = KeyFiles(
        key_file=config.pop("key_file", None), broker_key_file=config.pop("broker_key_file", None)
    )
    if config:
        raise click.UsageError(f"a config for {url} takes only key_file and broker_key_file")
    options.connect(target := Target(url, keys))
    return TailraceEnd(target)


@click.command()
@click.argument("source")
@click.argument("destination")
@click.option(
    "--topic",
    "patterns",
    metavar="PATTERN",
    multiple=True,
    callback=_patterns,
    help="Copy only the topics whose whole names match this regular expression. May be repeated.",
)
@click.option("--groups", is_flag=True, help="Also translate the offsets of consumer groups.")
@options.follow
@click.option("--source-config", type=_FILE, help="Lines of KEY=VALUE, to log in to the source.")
@click.option("--destination-config", type=_FILE, help="The same for the destination.")
def copy(
    source: str,
    destination: str,
    patterns: list[re.Pattern[str]],
    groups: bool,
    follow: bool,
    source_config: Path | None,
    destination_config: Path | None,
) -> None:
    """Copy topics between Kafka and Tailrace, or between two Tailraces, exactly once.

    SOURCE and DESTINATION are kafka://HOST:PORT or tcp://HOST:PORT. Each run goes on where the
    last one ended. It exits 1 if some records or offsets could not be copied.
    """
    from rich.console import Console
    from rich.progress import Progress

    from tailrace.broker.transfer.transfer import Transfer

    def show(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)

    def stop() -> None:
        transfer.is_stopping = True

    with contextlib.ExitStack() as stack:
        ends = [
            stack.enter_context(contextlib.closing(_open(url, _read_config(config))))
            for url, config in ((source, source_config), (destination, destination_config))
        ]
        bar = Progress(
            console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
        )
        task = stack.enter_context(bar).add_task("Copying", total=None)
        transfer = Transfer(ends[0], ends[1], patterns, groups, follow, say, show)
        gc.set_threshold(_GC_THRESHOLD)
        with stopping_on_signals(stop):
            transfer.run()
    of_groups = f"; groups: {len(transfer.groups):,}" if groups else ""
    say(f"Records copied: {transfer.records:,}; topics: {len(transfer.topics):,}{of_groups}")
    if groups and not transfer.groups:
        say("Warning: the source shows no group with offsets in those topics")
    if transfer.is_stopping and not follow:
        raise click.ClickException("the copy was stopped; run it again to go on")
    if transfer.has_failed:
        raise SystemExit(1)
