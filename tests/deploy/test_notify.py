"""What the broker tells a real notify socket, as a user who is not root."""

import os
import signal
import socket
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import Served, info, produce, stopped, wait_until

# It may read everything, since Python and the checkout may lie in root's home.
NOBODY = "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"
NOBODY += "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"


class Listener:
    def __init__(self, address):
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(address)
        self.socket.settimeout(120)

    def until(self, wanted):
        """The messages up to the first that has that line, each as a set of lines."""
        heard = []
        while not heard or wanted not in heard[-1]:
            heard.append(set(self.socket.recv(4096).decode().splitlines()))
            assert len(heard) < 200
        return heard


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o777)
        yield Path(name)


@pytest.mark.slow
def test_ready_comes_after_recovery_and_the_watchdog_follows_the_workers(folder):
    listener = Listener(str(folder / "notify"))
    os.chmod(folder / "notify", 0o777)
    prefix = "env", f"NOTIFY_SOCKET={folder}/notify", f"NUMBA_CACHE_DIR={folder}/cache"
    prefix += NOBODY if os.geteuid() == 0 else ()
    broker = Served(folder, "--workers", 1, prefix=prefix, wait=False)
    try:
        *starting, _ = listener.until("READY=1")
        assert starting
        assert all(
            lines == {"STATUS=starting", "EXTEND_TIMEOUT_USEC=60000000"} for lines in starting
        )
        url = broker.await_url()
        produce(url, "t", [b"v"])
        worker = info(url).workers[0].pid
        assert psutil.Process(worker).uids().effective != 0
        listener.until("WATCHDOG=1")
        with stopped(worker):
            for _ in range(2):
                assert "WATCHDOG=1" not in listener.until("STATUS=worker 0 is stalled")[-1]
        assert "STATUS=serving" in listener.until("WATCHDOG=1")[-1]
        # /proc shows a fork with its parent's first environment, so look at a restarted worker.
        os.kill(worker, signal.SIGKILL)
        restarted = wait_until(lambda: {info(url).workers[0].pid} - {worker, None}).pop()
        assert "NOTIFY_SOCKET" not in psutil.Process(restarted).environ()
        assert broker.stop() == 0
        assert "EXTEND_TIMEOUT_USEC=60000000" in listener.until("STOPPING=1")[-1]
    finally:
        broker.kill()
        listener.socket.close()
