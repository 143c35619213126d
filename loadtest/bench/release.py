"""The main rates, beside those of the last release, which is taken from the repository."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path

from loadtest.bench import release_client
from loadtest.bench.harness import Row, Sample, in_turns, is_smoke, suite, unless_smoke
from loadtest.bench.speed import TURNS
from loadtest.servers import CHECKOUT

_COMMIT = "4ffa8ce"
_KINDS = {"send_many": "`send_many`", "send": "`send()`", "consume": "Consume as `Record` objects"}


def source(scale: float) -> Path:
    """Return the release's folder, which is kept for the sake of its compiled kernels.

    A smoke run takes the checkout instead, so the tests need no history and compile nothing.
    """
    if is_smoke(scale):
        return CHECKOUT
    if not (folder := Path(sys.prefix, f"release-{_COMMIT}")).exists():
        archive = subprocess.check_output(["git", "archive", _COMMIT], cwd=CHECKOUT)
        unpacked = Path(tempfile.mkdtemp(dir=sys.prefix))
        subprocess.run(["tar", "-x", "-C", unpacked], input=archive, check=True)
        unpacked.rename(folder)
    return folder


def _python(folder: Path) -> list[str]:
    return ["env", f"PYTHONPATH={folder}", sys.executable, "-P"]


def command(folder: Path) -> list[str]:
    """Return the `tailrace` command of the source in that folder."""
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    module, function = project["scripts"]["tailrace"].split(":")
    return [*_python(folder), "-c", f"from {module} import {function}; {function}()"]


@contextlib.contextmanager
def _contestant(folder: Path, count: int) -> Iterator[Callable[[str], int]]:
    """Yield a function that takes a turn of the given kind, and returns its records."""
    arguments = [*_python(folder), release_client.__file__, str(count)]
    with subprocess.Popen(
        arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    ) as process:
        assert process.stdout
        answer = process.stdout.readline
        assert (imported := answer()).startswith(f"{folder}{os.sep}tailrace"), imported

        def turn(kind: str) -> int:
            print(kind, file=process.stdin)
            return int(answer())

        yield turn
    assert process.returncode == 0


@suite(
    "release",
    *(
        row
        for kind, title in _KINDS.items()
        for row in (
            Row(title, "M/s", f"checkout, {kind}", f"release, {kind}", at_least=0.95),
            Row("the control: the release again", "M/s", f"control, {kind}", f"release, {kind}"),
        )
    ),
)
def _rates(scale: float) -> Iterator[Sample]:
    folders = {"checkout": CHECKOUT, "release": source(scale), "control": source(scale)}
    with contextlib.ExitStack() as stack:
        contestants = {
            name: stack.enter_context(_contestant(folder, int(300_000 * scale)))
            for name, folder in folders.items()
        }
        for kind in _KINDS:
            turns = {
                f"{name}, {kind}": functools.partial(turn, kind)
                for name, turn in contestants.items()
            }
            for warm_up in turns.values():
                warm_up()
            yield from in_turns(turns, unless_smoke(scale, TURNS, 1))
