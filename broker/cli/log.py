"""`tailrace log`."""

import fcntl
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from broker.cli import options
from broker.cli.json_records import encode_lines
from broker.cli.output import print_json, printable, say
from tailrace import Gap, StorageError
from tailrace._limits import MIB, format_bytes
from tailrace._records import layout

if TYPE_CHECKING:
    from workers.api.data_directory import DataDirectory
    from workers.wal.offline import Stored
    from workers.wal.reader import Run

_path = click.argument("path", required=False, type=click.Path(exists=True, path_type=Path))
_data_dir = click.option(
    "--data-dir",
    type=click.Path(path_type=Path),
    default="data",
    envvar="TAILRACE_DATA_DIRECTORY",
    show_envvar=True,
    help="Used if there is no PATH.  [default: ./data]",
)


@click.group()
def log() -> None:
    """Read a stopped broker's files. Nothing is changed.

    PATH is a data directory, or a topic's folder, a partition's folder or a segment in one.
    """


def _select(path: Path) -> "tuple[DataDirectory, list[Stored], Path | None]":
    from workers import catalog
    from workers.api.data_directory import DataDirectory
    from workers.wal import offline

    path = path.resolve()
    candidates = map(DataDirectory, [path, *path.parents[:4]])
    directory = next((each for each in candidates if each.catalog.is_file()), None)
    if directory is None or not directory.check_format():
        raise click.ClickException(f"{path} is not in a Tailrace data directory")
    if _in_use(directory.lock):
        say("Note: a broker is running here, so a file that it removes may be reported as lost.")
    elif any(directory.journals.glob("*")):
        say("Note: the next start may add records from the journal, which this does not read.")
    file = path if path.is_file() else None
    stored = offline.partitions(directory, catalog.load(directory))
    folder = path.parent if file else path
    return directory, [each for each in stored if each.home.folder.is_relative_to(folder)], file


def _in_use(lock: Path) -> bool:
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as cause:
        return isinstance(cause, BlockingIOError)
    return False


def _batches(run: "Run") -> Iterator[tuple[int, layout.BatchHeader, memoryview]]:
    position = run.start.position
    for header, batch in layout.split(run.data or memoryview(b"")):
        yield position, header, batch
        position += len(batch)


def _gap(stored: "Stored", run: "Run", start_offset: int) -> Gap:
    first = max(run.start.offset, start_offset)
    return Gap(stored.topic, stored.home.partition, first, run.end.offset - 1, "lost")


@log.command()
@_path
@_data_dir
@click.option("--records", is_flag=True, help="Print records, as `consume --format json` does.")
@options.as_json
def dump(path: Path | None, data_dir: Path, records: bool, as_json: bool) -> None:
    """Print a line for each batch. Exit 1 if any is damaged."""
    from tailrace._records.compression import Inflater
    from tailrace._records.unpacker import Unpacker
    from workers.wal.offline import OfflineLog

    directory, partitions, only_file = _select(path or data_dir)
    inflater, damaged = Inflater(), False
    for stored in partitions:
        partition, offline = stored.home.partition, OfflineLog(directory, stored.home)
        for file, run in offline.runs():
            if only_file and file.stem != only_file.stem:
                continue
            if run.data is None:
                damaged = True
                say(f"Gap: {_gap(stored, run, offline.start_offset)}")
            elif records:
                unpacker = Unpacker(
                    run.data, stored.topic, partition, offline.start_offset, inflater
                )
                while not unpacker.finished:
                    sys.stdout.buffer.write(encode_lines(unpacker.records(MIB)))
            else:
                for position, header, batch in _batches(run):
                    _print_batch(stored, file, position, header, batch, as_json)
    if damaged:
        raise SystemExit(1)


def _kind(header: layout.BatchHeader, batch: memoryview) -> str:
    from tailrace._records import markers

    if header.attributes & layout.CONTROL:
        return "commit" if markers.commits(batch) else "abort"
    return "transactional" if header.attributes & layout.TRANSACTIONAL else "plain"


def _print_batch(
    stored: "Stored",
    file: Path,
    position: int,
    header: layout.BatchHeader,
    batch: memoryview,
    as_json: bool,
) -> None:
    fields = {
        "topic": stored.topic,
        "partition": stored.home.partition,
        "file": file.name,
        "position": position,
        "first_offset": header.base_offset,
        "last_offset": header.base_offset + header.last_offset_delta,
        "records": header.records,
        "bytes": header.length + layout.UNCOUNTED_BYTES,
        "epoch": header.epoch,
        "compression": layout.CODECS[header.attributes & layout.CODEC_MASK],
        "max_timestamp_ms": header.max_timestamp_ms,
        "producer_id": header.producer_id,
        "producer_epoch": header.producer_epoch,
        "sequence": header.base_sequence,
        "kind": _kind(header, batch),
    }
    plain = (f"{name}={value}" for name, value in fields.items())
    print(msgspec.json.encode(fields).decode() if as_json else " ".join(plain))


@log.command()
@_path
@_data_dir
@options.as_json
def verify(path: Path | None, data_dir: Path, as_json: bool) -> None:
    """Check every batch against its CRC and its place. Exit 1 if records are lost."""
    from workers.wal.offline import OfflineLog

    directory, partitions, _ = _select(path or data_dir)
    lost, errors, intact_bytes = [], [], 0
    for stored in partitions:
        try:
            offline = OfflineLog(directory, stored.home)
            for _, run in offline.runs():
                intact_bytes += len(run.data or b"")
                if run.data is None:
                    lost.append(_gap(stored, run, offline.start_offset))
            for note in offline.notes:
                say(f"Note: in {stored.home.folder}, {note}.")
        except (StorageError, OSError) as error:
            errors.append(str(error))
    if as_json:
        report = {"partitions": len(partitions), "intact_bytes": intact_bytes}
        print_json(report | {"lost": lost, "errors": errors})
    else:
        for problem in (*lost, *errors):
            print(printable(str(problem)))
        outcome = f"problems: {len(lost) + len(errors)}" if lost or errors else "no damage"
        print(f"Partitions: {len(partitions)}; {format_bytes(intact_bytes)} intact; {outcome}")
    if lost or errors:
        raise SystemExit(1)
