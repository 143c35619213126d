"""`tailrace tier`."""

import asyncio
import os
import time
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

import tailrace
from broker.cli import options
from broker.cli.output import print_json, print_table, say
from tailrace._client.keys import Target
from tailrace._limits import format_bytes

if TYPE_CHECKING:
    from workers.api.data_directory import DataDirectory
    from workers.api.reports import Reports, WorkerReport
    from workers.tier.bucket import Bucket
    from workers.tier.restore import Contents

_FRESH_SECONDS, _FRESH_STEP_SECONDS = 60.0, 0.1
Pairs = list[tuple[str, str]]


@click.group()
def tier() -> None:
    """See how far the bucket is, and rebuild a broker from it."""


def _open(
    config: Path | None, data_dir: str | None, pairs: Pairs
) -> "tuple[Bucket, DataDirectory]":
    from broker.settings import load
    from workers.api.data_directory import DataDirectory
    from workers.tier.bucket import Bucket

    settings = load(
        ([("data_directory", data_dir)] if data_dir else []) + pairs, os.environ, config
    )
    directory = DataDirectory(settings.data_directory)
    if not (settings.tier_url or directory.own_bucket.is_dir()):
        raise click.UsageError("give the bucket, as in --set tier_url=s3://BUCKET/PREFIX")
    url = settings.tier_url or directory.own_bucket.as_uri()
    return Bucket(url, settings.tier_endpoint), directory


@tier.command()
@options.config
@options.data_dir
@options.settings
@click.option("--partial", is_flag=True, help="Go on although a worker's manifest is missing.")
@options.as_json
def restore(
    config: Path | None, data_dir: str | None, settings: Pairs, partial: bool, as_json: bool
) -> None:
    """Make a new data directory from the bucket alone, and print where each partition ends.

    The records stay in the bucket. The broker that wrote them cannot use it any more.
    """
    from workers.tier import restore as restoring

    bucket, directory = _open(config, data_dir, settings)
    contents, problems = asyncio.run(restoring.restore(bucket, directory, partial=partial))
    _print_contents(contents, as_json)
    for problem in problems:
        say(f"Warning: {problem}")
    say(f"Restored {directory.root}. Start a broker there with the same tier_url.")
    if problems:
        raise SystemExit(1)


def _print_contents(contents: "Contents", as_json: bool) -> None:
    entries = {(entry.topic_id, entry.partition): entry for entry in contents.entries}
    topics = sorted(contents.catalog.topics.items())
    rows = []
    for name, topic in topics:
        for number in range(topic.partitions if topic.tiered else 0):
            entry = entries.get((topic.id, number))
            rows.append(
                (name, number, *((entry.start_offset, entry.end_offset) if entry else (0, 0)))
            )
    empty = [name for name, topic in topics if not topic.tiered]
    if as_json:
        heads = "topic", "partition", "start_offset", "end_offset"
        print_json(
            {
                "partitions": [dict(zip(heads, row, strict=True)) for row in rows],
                "not_tiered": empty,
            }
        )
        return
    print_table(("topic", "partition", "start offset", "end offset"), rows)
    if empty:
        print(f"Not tiered, so without records: {' '.join(empty)}")


class _TopicStatus(msgspec.Struct):
    local_bytes: int = 0
    tiered_bytes: int = 0
    backlog_bytes: int = 0


@tier.command()
@options.config
@options.data_dir
@options.settings
@options.as_json
@options.target
def status(
    config: Path | None, data_dir: str | None, settings: Pairs, as_json: bool, target: Target
) -> None:
    """Print a running broker's backlog, and why it does not drain.

    With --config, --data-dir or --set, ask the bucket instead what a restore would find.
    """
    if config or data_dir or settings:
        from workers.tier.restore import look

        contents = asyncio.run(look(_open(config, data_dir, settings)[0]))
        _print_contents(contents, as_json)
        contents.check_whole()
    else:
        _print_backlog(_fresh_reports(options.connect(target)).workers, as_json)


def _print_backlog(workers: "list[WorkerReport]", as_json: bool) -> None:
    topics = defaultdict[str, _TopicStatus](_TopicStatus)
    for name, share in sorted(
        (each for w in workers for each in w.topics.items()), key=lambda e: e[0]
    ):
        if share.tiered_bytes is not None:
            topics[name].local_bytes += share.size_bytes
            topics[name].tiered_bytes += share.tiered_bytes
            topics[name].backlog_bytes += share.backlog_bytes
    tiers = [worker.tier for worker in workers if worker.tier]
    backlog_bytes = sum(topic.backlog_bytes for topic in topics.values())
    seconds = max((each.backlog_seconds for each in tiers), default=0.0)
    objects, errors = sum(t.objects for t in tiers), sorted({t.error for t in tiers if t.error})
    if as_json:
        totals = {"backlog_bytes": backlog_bytes, "backlog_seconds": seconds, "objects": objects}
        print_json(
            {"url": tiers[0].url if tiers else None, **totals, "errors": errors, "topics": topics}
        )
    elif not tiers:
        print("No topic is tiered.")
    else:
        backlog = f"{format_bytes(backlog_bytes)}; the oldest change has waited {seconds:.0f} s"
        summary = {
            "bucket": f"{tiers[0].url}; objects: {objects}",
            "backlog": backlog if seconds else "none",
        }
        print_table(None, [*summary.items(), *(("error", error) for error in errors)])
        print()
        print_table(
            ("topic", "on disk", "in bucket", "backlog"),
            ((name, *map(format_bytes, msgspec.structs.astuple(t))) for name, t in topics.items()),
        )


def _fresh_reports(admin: tailrace.Admin) -> "Reports":
    """Posted after the call began, so that "no backlog" covers every earlier ack."""
    first, deadline = options.reports(admin), time.monotonic() + _FRESH_SECONDS
    while True:
        time.sleep(_FRESH_STEP_SECONDS)
        latest = options.reports(admin)
        if all(new.at != old.at for old, new in zip(first.workers, latest.workers, strict=False)):
            return latest
        if time.monotonic() > deadline:
            raise click.ClickException("a worker does not report; see 'tailrace broker info'")
