"""Writes to the terminal. Nothing that a user or a broker supplied can act on it."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Sequence

import msgspec

_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text)


def say(message: str) -> None:
    """Nobody listening is no reason to stop, and must not pass for the end of standard output."""
    with contextlib.suppress(OSError):
        os.write(2, printable(message).encode(errors="backslashreplace") + b"\n")


def print_json(value: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def print_table(
    heads: Sequence[str] | None, rows: Iterable[Sequence[object]], blank: str = "None"
) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*heads or (), box=None, show_header=bool(heads), pad_edge=False)
    for row in rows:
        cells = (blank if cell is None else printable(str(cell)) for cell in row)
        table.add_row(*(Text(cell, overflow="fold") for cell in cells))
    console = Console(width=None if sys.stdout.isatty() else 1000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
