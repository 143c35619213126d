"""The `tailrace` command. Nothing imports this package.

Data goes to standard output and all else to standard error. Exit 0 is success, 1 a failure, and 2
a wrong call. Commands import what is slow to load, numba above all, only when they run.
"""

import os
import sys

import click

import tailrace
from broker.cli import (
    bench,
    cluster,
    completion,
    consume,
    demo,
    export,
    groups,
    info,
    keys,
    log,
    produce,
    serve,
    size,
    tier,
    top,
    topics,
    transactions,
    tune,
)
from broker.cli.output import say

_WRONG_CALLS = (
    tailrace.InvalidArgumentError,
    tailrace.InvalidSettingError,
    tailrace.InvalidTopicError,
)
_INTERRUPTED = 130


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> None:
        try:
            super().invoke(context)
            sys.stdout.flush()
        except BrokenPipeError:  # As in `consume | head`. Python would flush, and fail, once more.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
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
        groups.groups,
        transactions.transactions,
        info.broker,
        top.top,
        keys.keys,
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
