"""Bare DEALER to ROUTER between two Python processes: the limit of our transport."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator

import zmq

from loadtest import servers
from tuning.trials import check_count

_IN_FLIGHT = 32


class Bare:
    def __init__(self, socket: "zmq.Socket[bytes]") -> None:
        self._socket = socket

    def round_trip(self, message: bytes) -> None:
        self._socket.send(message)
        check_count("bytes through ZeroMQ", int(self._socket.recv()), len(message))

    def stream(self, total_bytes: int, message_bytes: int) -> float:
        """Bytes a second. One message is sent again and again, without a copy."""
        message, count = os.urandom(message_bytes), max(total_bytes // message_bytes, _IN_FLIGHT)
        arrived = 0
        started = time.perf_counter()
        for number in range(count + _IN_FLIGHT):
            if number < count:
                self._socket.send(message, copy=False)
            if number >= _IN_FLIGHT:
                arrived += int(self._socket.recv())
        seconds = time.perf_counter() - started
        check_count("bytes through ZeroMQ", arrived, count * message_bytes)
        return arrived / seconds


@contextlib.contextmanager
def started() -> Iterator[Bare]:
    url = f"tcp://127.0.0.1:{servers.free_port()}"
    with (
        subprocess.Popen([sys.executable, "-m", __name__, url]) as server,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as socket,
    ):
        try:
            socket.linger, socket.rcvtimeo = 0, 30_000
            socket.connect(url)
            bare = Bare(socket)
            bare.round_trip(b"x")
            yield bare
        finally:
            server.kill()


def _serve(url: str) -> None:
    socket = zmq.Context().socket(zmq.ROUTER)
    socket.bind(url)
    more = int(zmq.SNDMORE)
    while True:
        address, message = socket.recv(), socket.recv(copy=False)
        socket.send(address, more)
        socket.send(b"%d" % len(message))


if __name__ == "__main__":
    _serve(sys.argv[1])
