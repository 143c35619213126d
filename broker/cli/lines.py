"""Cuts what `produce` reads into lines, a block at a time."""

import codecs
import io
from collections.abc import Callable, Iterator

from broker.cli.output import say
from tailrace import RecordTooLargeError
from tailrace._limits import MAX_RECORD_BYTES, MIB, format_bytes

_MAX_LINE_BYTES = 2 * MAX_RECORD_BYTES  # Base64 makes the largest record longer.


def read_lines(stream: io.BufferedIOBase, on_read: Callable[[int], None]) -> Iterator[list[bytes]]:
    """Yield lines, less their line feeds, as soon as they are whole: a pipe may trickle."""
    unfinished: list[bytes] = []
    while block := stream.read1(MIB):
        on_read(len(block))
        *lines, rest = block.split(b"\n")
        if lines:
            lines[0] = b"".join([*unfinished, lines[0]])
            unfinished.clear()
            yield lines
        unfinished.append(rest)
        if sum(map(len, unfinished)) > _MAX_LINE_BYTES:
            raise RecordTooLargeError(
                f"a line is over the limit of {format_bytes(_MAX_LINE_BYTES)}"
            )
    if last := b"".join(unfinished):
        yield [last]


def cleaned(line: bytes) -> bytes:
    return line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\r")


class Quirks:
    """Says, once each, what is stored although it may be only an editor's doing."""

    def __init__(self) -> None:
        self._left: dict[str, Callable[[list[bytes]], bool]] = {
            "a byte order mark": lambda lines: lines[0].startswith(codecs.BOM_UTF8),
            "carriage returns (CRLF)": lambda lines: lines[0].endswith(b"\r"),
            "blank lines": lambda lines: not all(lines),
        }

    def mention(self, lines: list[bytes]) -> None:
        for name in [name for name, found_in in self._left.items() if found_in(lines)]:
            del self._left[name]
            say(f"Note: the input has {name}, which the records keep; --clean drops them.")
