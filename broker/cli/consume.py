"""`tailrace consume`."""

import signal
import sys
from collections.abc import Iterator

import click

import tailrace
from broker.cli import options
from broker.cli.json_records import encode_lines
from broker.cli.output import printable, say
from tailrace._client.keys import Target
from tailrace._values import Start


@click.command()
@click.argument("topic")
@click.option(
    "--from",
    "start",
    metavar=options.PLACES,
    default="earliest",
    callback=options.place,
    help="Where to start. TIME is an ISO date, local unless it says, or an age such as 2h.",
)
@click.option(
    "--until", metavar=options.PLACES, callback=options.place, help="Stop before this place."
)
@click.option(
    "--partition",
    "partitions",
    type=click.IntRange(0),
    multiple=True,
    help="Read only this partition. May be repeated.",
)
@click.option("--group", help="Go on from this group's offsets, and commit what is printed.")
@click.option("--uncommitted", is_flag=True, help="Print open and aborted transactions too.")
@options.follow
@options.record_format
@options.target
def consume(
    topic: str,
    start: Start,
    until: Start | None,
    partitions: tuple[int, ...],
    group: str | None,
    uncommitted: bool,
    follow: bool,
    form: str,
    target: Target,
) -> None:
    """Print a topic's records, one a line, up to its end.

    Offsets that cannot be read are reported on standard error. If any were lost, or trimmed
    before the group had read them, exit 1.
    """
    if follow and until is not None:
        raise click.UsageError("--follow never stops, so it cannot go with --until")
    admin = options.connect(target)
    if group is not None:  # So that it leaves the group, and the others need not wait for it.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    lost = False

    def on_gap(gap: tailrace.Gap) -> None:
        nonlocal lost
        lost |= consumer._core.is_loss(gap)
        say(f"Gap: {gap}")

    assign = {topic: partitions} if partitions else None
    with tailrace.Consumer(
        target.url,
        topic,
        group=group,
        assign=assign,
        start=start,
        on_gap=on_gap,
        isolation="read_uncommitted" if uncommitted else "read_committed",
        **target.keys,
    ) as consumer:
        stop = "latest" if until is None else until
        ends = None if follow else consumer._driver.run(consumer._core.ends(stop))
        if group is not None and not (follow or partitions):
            total, held = len(admin.describe_topic(topic).partitions), len(consumer.assignment())
            if held < total:
                say(f"Other members of {group} hold {total - held} of the {total} partitions.")
        for chunk in consumer._chunks(ends):
            _write(encode_lines(chunk) if form == "json" else _text(chunk))
            if group is not None:
                consumer._call_back()  # A gap is told of before it is committed.
                _commit(consumer)
        if group is not None:
            _commit(consumer)
    if lost:
        raise SystemExit(1)


def _commit(consumer: tailrace.Consumer) -> None:
    try:
        consumer.commit()
    except tailrace.RebalancedError as error:  # As after a long wait for a full pipe.
        say(f"Some records will be read again: {error}")


def _text(records: Iterator[tailrace.Record]) -> bytes:
    return b"\n".join([*(record.value or b"" for record in records), b""])


def _write(lines: bytes) -> None:
    if sys.stdout.isatty():
        shown = map(printable, lines.decode(errors="backslashreplace").split("\n"))
        lines = "\n".join(shown).encode()
    sys.stdout.buffer.write(lines)
    sys.stdout.buffer.flush()
