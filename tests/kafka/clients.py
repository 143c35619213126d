"""Five of Kafka's clients as processes, behind one interface."""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from loadtest import servers
from tests.support import wait_until

NAMES = ["confluent-kafka", "kafka-python", "aiokafka", "kcat", "kafkajs"]
_PROGRAMS = Path(__file__).with_name("programs")


class Seen(NamedTuple):
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    headers: list
    timestamp_ms: int

    @classmethod
    def of(cls, record):
        return cls(*(getattr(record, field) for field in cls._fields))


def _raw(text):
    return None if text is None else text.encode("latin-1")


def _command(name, action, options):
    if name == "kafkajs":
        return [servers.find("node"), _PROGRAMS / "client.js", action, json.dumps(options)]
    if name != "kcat":
        return [sys.executable, _PROGRAMS / "client.py", name, action, json.dumps(options)]
    command, topic = [servers.find("kcat"), "-b", options.pop("servers")], options.pop("topic")
    group, flags = options.pop("group_id", None), options.pop("flags", [])
    for key, value in options.items():
        command += ["-X", f"{key.replace('_', '.')}={str(value).replace('True', 'true')}"]
    # Without -E it ends as soon as no broker is up.
    if action == "produce":
        return [*command, "-E", "-P", "-t", topic, "-K", "\t", *flags]
    return [*command, "-E", "-X", "auto.offset.reset=earliest", "-J", "-u", "-G", group, topic]


class Client:
    def __init__(self, name, action, bootstrap, topic, **options):
        self.name = name
        self._out, self._err = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        env = {**os.environ, "KAFKAJS_NO_PARTITIONER_WARNING": "1"}
        if name == "kafkajs":
            env["NODE_PATH"] = servers.node_modules("kafkajs@2.2.4")
        self.process = subprocess.Popen(
            _command(name, action, {"servers": bootstrap, "topic": topic, **options}),
            stdin=subprocess.PIPE,
            stdout=self._out,
            stderr=self._err,
            env=env,
        )

    def __enter__(self):
        return self

    def __exit__(self, kind, error, _):
        self.process.kill()
        self.process.wait()
        if error:
            error.add_note(f"{self.name} said: {self.said[-3000:]}")
        self._out.close()
        self._err.close()

    @property
    def said(self):
        return os.pread(self._err.fileno(), 2**24, 0).decode(errors="replace")

    def send(self, value, key=b"k", partition=0, headers=(), timestamp_ms=1):
        """kcat takes only a key and a value."""
        if self.name == "kcat":
            line = key + b"\t" + value
        else:
            row = [partition, key, value, headers, timestamp_ms]
            line = json.dumps(row, default=lambda data: data.decode("latin-1")).encode()
        self.process.stdin.write(line + b"\n")
        self.process.stdin.flush()

    def finish(self):
        """Wait for every ack."""
        self.process.stdin.close()
        assert self.process.wait(150) == 0

    @property
    def seen(self):
        *lines, _ = os.pread(self._out.fileno(), 2**26, 0).split(b"\n")
        return [self._parse(json.loads(line)) for line in lines]

    def _parse(self, row):
        if self.name == "kcat":
            flat = row.get("headers", [])
            headers = zip(flat[::2], flat[1::2], strict=True)
            row = [row["partition"], row["offset"], row["key"], row["payload"], headers, row["ts"]]
        headers = [(name, _raw(value)) for name, value in row[4]]
        return Seen(row[0], row[1], _raw(row[2]), _raw(row[3]), headers, row[5])

    @property
    def values(self):
        return [each.value for each in self.seen]

    def await_value(self, value):
        wait_until(lambda: value in self.values or self.process.poll() is not None, 120)
        assert value in self.values

    def stop(self):
        """Commit, and leave the group."""
        self.process.terminate()
        assert self.process.wait(60) == 0


def producer(name, bootstrap, topic, **options):
    return Client(name, "produce", bootstrap, topic, **options)


def consumer(name, bootstrap, topic, **options):
    return Client(name, "consume", bootstrap, topic, **{"group_id": f"{topic}-{name}", **options})


def for_each(scenario, names=NAMES):
    """Run it for all at once, since they mostly wait for their default time-outs."""
    with ThreadPoolExecutor(len(names)) as pool:
        failures = [run.exception() for run in [pool.submit(scenario, name) for name in names]]
    if any(failures):
        failed = [name for name, failure in zip(names, failures, strict=True) if failure]
        raise ExceptionGroup(f"failed for {failed}", list(filter(None, failures)))
