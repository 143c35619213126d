"""Redis Streams, driven by `redis-benchmark` or by redis-py."""

import contextlib
import csv
import subprocess
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

import redis
import redis.asyncio

from loadtest import servers
from tuning.trials import check_count

_PIPELINE = 1000
_CLIENTS = 10
_RANGE = 1000


class Redis:
    def __init__(self, port: int) -> None:
        self._port = port

    def length(self) -> int:
        with redis.Redis("127.0.0.1", self._port) as client:
            return int(client.xlen("events"))

    @contextlib.contextmanager
    def client(self) -> Iterator[Callable[[bytes], object]]:
        """Gives a function that adds one record, and waits for the answer."""
        with redis.Redis("127.0.0.1", self._port, single_connection_client=True) as client:
            yield lambda value: client.xadd("events", {"v": value})

    @contextlib.asynccontextmanager
    async def async_client(self) -> AsyncIterator[Callable[[bytes], Awaitable[object]]]:
        client = redis.asyncio.Redis(
            host="127.0.0.1", port=self._port, single_connection_client=True
        )
        async with client:
            yield lambda value: client.xadd("events", {"v": value})

    def _benchmark(self, requests: int, pipeline: int, *command: str) -> float:
        options = f"-p {self._port} -c {_CLIENTS} -P {pipeline} -n {requests} --csv".split()
        run = [servers.find("redis-benchmark"), *options, *command]
        report = subprocess.run(run, check=True, capture_output=True, text=True, timeout=600).stdout
        return float(next(csv.DictReader(report.splitlines()))["rps"])

    def add(self, count: int, size: int) -> float:
        """Records a second."""
        count = max(1, count // (_PIPELINE * _CLIENTS)) * _PIPELINE * _CLIENTS
        before = self.length()
        rate = self._benchmark(count, _PIPELINE, "XADD", "events", "*", "v", "x" * size)
        check_count("XADD", self.length() - before, count)
        return rate

    def read(self, count: int) -> float:
        """Records a second. It reads one range again and again, so always from the CPU's cache."""
        check_count("XRANGE", min(self.length(), _RANGE), _RANGE)
        command = "XRANGE", "events", "-", "+", "COUNT", str(_RANGE)
        return self._benchmark(max(count // _RANGE, 40), 4, *command) * _RANGE


@contextlib.contextmanager
def started(appendfsync: str) -> Iterator[Redis]:
    port = servers.free_port()
    with tempfile.TemporaryDirectory() as folder:
        command = [servers.find("redis-server"), "--bind", "127.0.0.1", "--port", str(port)]
        command += ["--dir", folder, "--save", "", "--appendonly", "yes"]
        # A rewrite of the file would fork in the middle of the run, to Redis's cost.
        command += ["--appendfsync", appendfsync, "--auto-aof-rewrite-percentage", "0"]
        with servers.running(command, port):
            yield Redis(port)
