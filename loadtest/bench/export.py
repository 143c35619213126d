"""`tailrace export --json-columns`, beside the last release's, and pyarrow's on the same lines."""

import json
import random
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq

import tailrace
from loadtest import servers
from loadtest.bench import release
from loadtest.bench.harness import Row, Sample, is_smoke, suite
from loadtest.bench.speed import broker
from tailrace.tuning import trials

_BYTES = 128e6
_WIDTHS = (6, 60)
_FIELD = "value_field_0"
_PEER = (
    sys.executable,
    "-c",
    "import sys, pyarrow.json, pyarrow.parquet; pyarrow.parquet.write_table("
    "pyarrow.json.read_json(sys.argv[1]), sys.argv[2], compression='zstd')",
)


def _documents(width: int, size: float) -> Iterator[bytes]:
    """JSON objects with that many fields, until they take `size` bytes."""
    rng = random.Random(width)
    while size > 0:
        fields: list[object] = []
        while len(fields) < width:
            fields += rng.getrandbits(50), round(rng.uniform(0, 500), 2), rng.random() < 0.9
            fields += f"user-{rng.getrandbits(16)}", rng.choice(["view", "buy"]), [1, 2]
        document = json.dumps({f"field_{n}": each for n, each in enumerate(fields)}).encode()
        size -= len(document)
        yield document


def _cpu_seconds(*command: str | Path) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


@suite(
    "export",
    *(
        Row(title, "MB per CPU s", f"export, {width}", f"{peer}, {width} fields", at_least=aim)
        for width in _WIDTHS
        for title, peer, aim in (
            (f"`tailrace export --json-columns`, {width} fields", "pyarrow from a file", None),
            ("the same", "release", 0.5),
        )
    ),
)
def _rates(scale: float) -> Iterator[Sample]:
    released = release.command(release.source(scale))
    for width in _WIDTHS:
        documents = list(_documents(width, _BYTES * scale))
        megabytes = sum(map(len, documents)) / 1e6
        with (
            broker() as running,
            trials.scratch_topic(running.url) as topic,
            tempfile.TemporaryDirectory() as folder,
        ):
            with tailrace.Producer(running.url) as producer:
                producer.send_many(topic, documents)
            warm, lake, old, lines, converted = (
                Path(folder, name) for name in ("warm", "lake", "old", "lines", "converted")
            )
            lines.write_bytes(b"\n".join(documents))
            export = "export", "--json-columns", "--url", running.url, topic
            if not is_smoke(scale):  # The release compiles its kernels when it is first used.
                _cpu_seconds(*released, *export, warm)
            yield f"export, {width}", megabytes / _cpu_seconds(servers.TAILRACE, *export, lake)
            yield f"release, {width} fields", megabytes / _cpu_seconds(*released, *export, old)
            theirs = _cpu_seconds(*_PEER, lines, converted)
            yield f"pyarrow from a file, {width} fields", megabytes / theirs
            for path, name in (lake, _FIELD), (old, _FIELD), (converted, "field_0"):
                column = pq.read_table(path, columns=[name])[name]
                trials.check_count(name, len(column) - column.null_count, len(documents))
