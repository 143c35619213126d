import contextlib
import io
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

import click
import msgspec

import tailrace
from tailrace._protocol.arguments import topic_name
from tailrace._protocol.records.layout import CODECS
from tailrace._tools import Target, ToolAdmin
from tailrace.broker.cli import options
from tailrace.broker.cli.csv_rows import read_csv
from tailrace.broker.cli.documents import DocumentsAndPauses, gathered
from tailrace.broker.cli.input_formats import NotTextError, read_blocks, text_blocks
from tailrace.broker.cli.json_lines import read_json_lines
from tailrace.broker.cli.lines import BadLineError, Quirks, cleaned, read_lines
from tailrace.broker.cli.output import say
from tailrace.broker.json_records import UNDECIDED, decode_line, from_blob
from tailrace.tuning import interrupts

_DELIVERY_SECONDS = 30.0
_STOPPING_SECONDS = 3.0
_PLAIN_JSON = (
    "--format json takes whole records, as `consume` prints them; to store each line as a value, "
    "use --format jsonl"
)


def _separator(_: object, __: object, given: str | None) -> str | None:
    if given in ("tab", r"\t"):
        return "\t"
    if given is not None and (len(given) != 1 or given in '"\r\n'):
        raise click.BadParameter(f"{given!r} is not `tab`, or one character other than a quote")
    return given


@click.command()
@click.argument("topic")
@click.argument("file", type=click.File("rb"), default="-")
@options.record_format(
    text="a line is a value",
    json="a line is an object with the whole record, as `consume` prints it",
    jsonl="a line is a JSON value",
    csv="a row becomes a JSON object, with the names in the header row",
)
@click.option("--key", help="The key of every record that has none of its own.")
@click.option("--key-field", metavar="NAME", help="With jsonl or csv, the field that is the key.")
@click.option(
    "--separator",
    metavar="CHARACTER",
    callback=_separator,
    help="With csv, what is between the cells, or `tab`. By default the header shows it.",
)
@click.option("--partition", type=click.IntRange(0), help="Send every record to this partition.")
@click.option(
    "--delay",
    metavar="TIME",
    callback=options.seconds,
    help="Queues hold each record back for this long, as in 30s or 2h. Consumers do not.",
)
@click.option("--compression", type=click.Choice(CODECS, case_sensitive=False), default="none")
@click.option(
    "--clean", is_flag=True, help="Drop carriage returns, a BOM and blank lines from text."
)
@click.option(
    "--raw", is_flag=True, help="Take the bytes as they are, though they look compressed or UTF-16."
)
@options.target
def produce(
    topic: str,
    file: io.BufferedIOBase,
    form: str,
    key: str | None,
    key_field: str | None,
    separator: str | None,
    partition: int | None,
    delay: float | None,
    compression: str,
    clean: bool,
    raw: bool,
    target: Target,
) -> None:
    """Send each line of FILE, or of standard input, as one record.

    Compressed input is decompressed. Exit 0 means that the broker has acknowledged every line.
    """
    topic_name(topic)
    if key_field is not None and form not in ("jsonl", "csv"):
        raise click.UsageError("--key-field needs --format jsonl or --format csv")
    if separator is not None and form != "csv":
        raise click.UsageError("--separator needs --format csv")
    admin = options.connect(target)
    producer = tailrace.Producer(
        target.url, compression=compression, delivery_timeout=_DELIVERY_SECONDS, **target.keys
    )
    sender = _Sender(producer, topic, None if key is None else os.fsencode(key), partition, delay)
    quirks, started = Quirks(clean=clean), time.monotonic()
    name = "standard input" if file is sys.stdin.buffer else str(getattr(file, "name", ""))
    with producer, interrupts.unwinding(), _progress(file) as on_read:
        blocks = read_blocks(file, on_read)
        try:
            with contextlib.closing(blocks if raw else text_blocks(blocks, file, name)) as text:
                if form == "csv":
                    sender.send_documents(read_csv(read_lines(text), key_field, separator), admin)
                elif form == "jsonl":
                    sender.send_documents(read_json_lines(read_lines(text), key_field), admin)
                elif form == "json":
                    for lines in read_lines(text):
                        sender.send_json(lines)
                else:
                    for lines in read_lines(text):
                        quirks.mention(lines)
                        sender.send_text(_cleaned(lines) if clean else lines, len(lines))
            sender.confirm(wait=True)
        except (NotTextError, BadLineError) as cause:
            sender.confirm(wait=True)
            raise tailrace.InvalidRecordError(
                f"cannot read {name}: {cause}. {sender.outcome()}"
            ) from None
        except SystemExit:
            sender.stop()
            raise
    say(f"Produced {sender.records:,} records to {topic} in {time.monotonic() - started:.2f} s")


def _cleaned(lines: list[bytes]) -> list[bytes]:
    return [line for line in map(cleaned, lines) if line.strip()]


class _Sender:
    def __init__(
        self,
        producer: tailrace.Producer,
        topic: str,
        key: bytes | None,
        partition: int | None,
        delay: float | None,
    ) -> None:
        self._producer = producer
        self._topic = topic
        self._key = key
        self._send_many = partial(producer.send_many, topic, partition=partition, delay=delay)
        self._unconfirmed: deque[tuple[tailrace.Receipt, int, int]] = deque()
        """Each receipt, with the first and the last line that it covers."""
        self._lines = 0
        self._stored_lines = 0
        self.records = 0

    def send_text(self, values: list[bytes], lines: int) -> None:
        keys = None if self._key is None else [self._key] * len(values)
        self._track(self._send_many(values, keys=keys), lines)

    def send_documents(self, documents: DocumentsAndPauses, admin: ToolAdmin) -> None:
        for block in gathered(documents, self._key, admin.max_message_bytes(self._topic)):
            if block.last_line > self._lines:
                receipt = self._send_many(block.values, keys=block.keys)
                self._track(receipt, block.last_line - self._lines)

    def send_json(self, lines: list[bytes]) -> None:
        parsed, problem = [], None
        for number, line in enumerate(map(cleaned, lines), self._lines + 1):
            try:
                if line.strip():
                    parsed.append(decode_line(line))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as cause:
                problem = f"line {number} is not a record: {cause}. The lines before it were sent"
                if isinstance(cause, msgspec.ValidationError):
                    problem += f". {_PLAIN_JSON}"
                break
            if parsed and parsed[-1].undecided:
                parsed.pop()
                problem = f"line {number} {UNDECIDED}. The lines before it were sent"
                break
        if aborted := sum(line.aborted is True for line in parsed):
            say(f"Note: {aborted} records are left out, because they are marked as aborted.")
            parsed = [line for line in parsed if line.aborted is not True]
        receipt = self._send_many(
            [from_blob(line.value) for line in parsed],
            keys=[self._key if line.key is None else from_blob(line.key) for line in parsed],
            headers=[[(n, from_blob(v)) for n, v in line.headers or ()] for line in parsed],
            timestamps_ms=[line.timestamp_ms for line in parsed],
        )
        self._track(receipt, len(lines))
        if problem:
            raise tailrace.InvalidRecordError(problem)

    def _track(self, receipt: tailrace.Receipt, lines: int) -> None:
        self._unconfirmed.append((receipt, self._lines + 1, self._lines + lines))
        self._lines += lines
        self.confirm(wait=False)

    def confirm(self, *, wait: bool) -> None:
        while self._unconfirmed and (wait or self._unconfirmed[0][0].done()):
            receipt, first, last = self._unconfirmed[0]
            try:
                self.records += receipt.result().count
            except tailrace.TailraceError:
                say(f"Not all of lines {first} to {last} were stored; stopped at {self._lines}.")
                raise
            self._unconfirmed.popleft()
            self._stored_lines = last

    def stop(self) -> None:
        """After a signal, wait briefly for the lines in flight, and say how many were stored."""
        with contextlib.suppress(tailrace.TailraceError):
            self._producer.close(_STOPPING_SECONDS)
        with contextlib.suppress(tailrace.TailraceError):
            self.confirm(wait=False)
        say(f"Stopped by a signal. {self.outcome()}.")

    def outcome(self) -> str:
        if not self._stored_lines:
            return "No line was acknowledged"
        return f"Lines 1 to {self._stored_lines} were acknowledged"


@contextlib.contextmanager
def _progress(file: io.BufferedIOBase) -> Iterator[Callable[[int], None]]:
    if not (sys.stderr.isatty() and file.seekable() and not file.isatty()):
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    with progress.Progress(*columns, console=Console(stderr=True)) as bar:
        total = os.fstat(file.fileno()).st_size - file.tell()
        task = bar.add_task("", total=total)
        yield lambda size: bar.advance(task, size)
        bar.update(task, completed=total)  # Some formats are mapped, and not read.
