"""`tailrace top`."""

import contextlib
import functools
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import click

import tailrace
from broker.cli import options
from broker.cli.output import print_json
from tailrace._client.keys import Target

if TYPE_CHECKING:
    from broker.cli.activity import Meter

_WARM_UP_SECONDS = 3.0
_WARM_UP_STEP_SECONDS = 0.2
_ANSWER_SECONDS = 2.0
_ALL_LINES = 1_000_000


@click.command()
@click.option(
    "--interval", type=click.FloatRange(1, 3600), default=1.0, help="Seconds between updates."
)
@options.as_json
@options.target
def top(interval: float, as_json: bool, target: Target) -> None:
    """Watch topics, workers and the lag of groups, until q or Ctrl-C.

    With --json, or if the output is not a terminal, print the present figures once.
    """
    from rich.console import Console

    from broker.cli.activity import Meter
    from broker.cli.dashboard import Dashboard

    admin = options.connect(target)
    admin._core.timeout = _ANSWER_SECONDS
    ask = functools.partial(options.reports, admin)
    meter, console = Meter(ask()), Console()
    deadline = time.monotonic() + _WARM_UP_SECONDS
    while not meter.warm and time.monotonic() < deadline:
        time.sleep(_WARM_UP_STEP_SECONDS)
        meter.take(ask())
    if as_json:
        print_json(meter.activity())
    elif sys.stdout.isatty():
        _watch(target.url, meter, lambda: meter.take(ask()), interval)
    else:
        dashboard = Dashboard(target.url)
        dashboard.record(meter.activity())
        console.width = max(console.width, 120)
        console.print(dashboard.draw(console.width, _ALL_LINES))


def _watch(url: str, meter: "Meter", update: Callable[[], None], interval: float) -> None:
    from rich.live import Live

    from broker.cli.dashboard import Dashboard

    dashboard = Dashboard(url, "q quits")
    dashboard.record(meter.activity())
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Restore the screen.
    with _keyboard() as quits_within, Live(screen=True, auto_refresh=False) as live:
        while True:
            live.update(dashboard.draw(*live.console.size), refresh=True)
            if quits_within(interval):
                return
            try:
                update()
                dashboard.record(meter.activity())
            except tailrace.BrokerUnavailableError as error:
                dashboard.trouble = str(error)


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], bool]]:
    """Gives a function that waits that long, unless it is to quit."""
    sources = [0] if os.isatty(0) else []

    def quits_within(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while select.select(sources, [], [], max(0, deadline - time.monotonic()))[0]:
            if os.read(0, 1).lower() in (b"q", b""):
                return True
        return False

    with contextlib.ExitStack() as stack:
        for source in sources:
            stack.callback(termios.tcsetattr, source, termios.TCSADRAIN, termios.tcgetattr(source))
            tty.setcbreak(source)
        yield quits_within
