"""The `tailrace` command, with a module for each subcommand. Nothing imports this package.

Data goes to standard output and all else to standard error. Exit 0 is success, 1 a failure, and 2
a wrong call. Commands import what is slow to load, the kernels above all, only when they run.
"""

import sys
from typing import Any

import click

import tailrace
from tailrace.broker.cli import (
    backup,
    bench,
    cluster,
    completion,
    consume,
    copy,
    demo,
    export,
    groups,
    info,
    keys,
    log,
    produce,
    queues,
    serve,
    size,
    streams,
    tier,
    top,
    topics,
    transactions,
    tune,
    work,
)
from tailrace.broker.cli.output import say

_WRONG_CALLS = (
    tailrace.InvalidArgumentError,
    tailrace.InvalidSettingError,
    tailrace.InvalidTopicError,
)
_INTERRUPTED = 130


class _Commands(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        streams.install()
        try:
            return super().main(*arguments, **options)
        except OSError as error:  # Printing the help or the version has failed.
            say(f"Error: {error}")
            sys.exit(1)

    def invoke(self, context: click.Context) -> None:
        try:
            super().invoke(context)
        except (tailrace.TailraceError, OSError) as error:
            say(f"Error: {error}")
            context.exit(2 if isinstance(error, _WRONG_CALLS) else 1)
        except KeyboardInterrupt:
            context.exit(_INTERRUPTED)


@click.group(
    cls=_Commands,
    commands=[
        serve.serve,
        topics.topics,
        produce.produce,
        consume.consume,
        export.export,
        copy.copy,
        groups.groups,
        queues.queues,
        work.work,
        transactions.transactions,
        info.broker,
        top.top,
        keys.keys,
        backup.backup,
        tier.tier,
        cluster.cluster,
        log.log,
        demo.demo,
        bench.bench,
        tune.tune,
        size.size,
        completion.completion,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(tailrace.__version__, prog_name="tailrace")
def main() -> None:
    """Tailrace, a durable, partitioned log broker."""
