"""`tailrace consume`."""

import contextlib
import sys
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import click

import tailrace
from broker.cli import options
from broker.cli.json_records import encode_lines
from broker.cli.output import printable, say
from tailrace._client.consumer import Start

_PLACES = "earliest|latest|OFFSET|TIME"


def _place(_: object, __: object, given: str | None) -> Start | None:
    from workers.api.setting_kinds import Milliseconds

    if given is None:
        return None
    text = given.strip().lower()
    if text in ("earliest", "latest"):
        return "earliest" if text == "earliest" else "latest"
    with contextlib.suppress(ValueError):
        if text.isdecimal():
            return int(text)
        return datetime.fromisoformat(text.upper()).astimezone()
    with contextlib.suppress(ValueError, OverflowError):
        if (age := text.removesuffix("ago").strip())[-1:].isalpha():
            return datetime.now(UTC) - timedelta(milliseconds=Milliseconds(0)(age))
    raise click.BadParameter(
        f"{given!r} is not earliest, latest, an offset, a date such as 2026-01-31 or "
        "2026-01-31T09:30+01:00, or an age such as 2h"
    )


@click.command()
@click.argument("topic")
@click.option(
    "--from",
    "start",
    metavar=_PLACES,
    default="earliest",
    callback=_place,
    help="Where to start. TIME is an ISO date, local unless it says, or an age such as 2h.",
)
@click.option("--until", metavar=_PLACES, callback=_place, help="Stop before this place.")
@click.option(
    "--partition",
    "partitions",
    type=click.IntRange(0),
    multiple=True,
    help="Read only this partition. May be repeated.",
)
@click.option("--follow", "-f", is_flag=True, help="Wait for new records, and do not stop.")
@options.record_format
@options.url
def consume(
    topic: str,
    start: Start,
    until: Start | None,
    partitions: tuple[int, ...],
    follow: bool,
    form: str,
    url: str,
) -> None:
    """Print a topic's records, one a line, up to its end.

    Offsets that cannot be read are reported on standard error. If any were lost, exit 1.
    """
    if follow and until is not None:
        raise click.UsageError("--follow never stops, so it cannot go with --until")
    options.connect(url)
    gaps: list[tailrace.Gap] = []

    def on_gap(gap: tailrace.Gap) -> None:
        gaps[:] = [gap] if gap.reason == "lost" else gaps
        say(f"Gap: {gap}")

    assign = {topic: partitions} if partitions else None
    with tailrace.Consumer(url, topic, assign=assign, start=start, on_gap=on_gap) as consumer:
        stop = "latest" if until is None else until
        ends = None if follow else consumer._driver.run(consumer._core.ends(stop))
        for chunk in consumer._chunks(ends):
            _write(encode_lines(chunk) if form == "json" else _text(chunk))
    if gaps:
        raise SystemExit(1)


def _text(records: Iterator[tailrace.Record]) -> bytes:
    return b"\n".join([*(record.value or b"" for record in records), b""])


def _write(lines: bytes) -> None:
    if sys.stdout.isatty():
        shown = map(printable, lines.decode(errors="backslashreplace").split("\n"))
        lines = "\n".join(shown).encode()
    sys.stdout.buffer.write(lines)
    sys.stdout.buffer.flush()
