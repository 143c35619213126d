"""Finds, installs and runs the outside servers that tests and benchmarks need, on loopback."""

import contextlib
import fcntl
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_HOME = Path(sys.prefix, "servers")
"""Installs go inside the virtual environment, and change nothing else on the machine."""
_INSTALL_SECONDS = 600
_START_SECONDS = 30.0


class _Package(NamedTuple):
    source: str
    name: str


_PACKAGES = {
    "redis-server": _Package("conda-forge", "redis-server"),
    "redis-benchmark": _Package("conda-forge", "redis-server"),
    "etcd": _Package("conda-forge", "etcd"),
    "ip": _Package("debian", "iproute2"),
    "kcat": _Package("conda-forge", "kafkacat"),
    "node": _Package("conda-forge", "nodejs"),
    "npm": _Package("conda-forge", "nodejs"),
    "openssl": _Package("debian", "openssl"),
    "minio": _Package("conda-forge", "minio-server"),
    "nats-server": _Package("debian", "nats-server"),
    "prometheus": _Package("debian", "prometheus"),
    "promtool": _Package("debian", "prometheus"),
    "systemd-analyze": _Package("debian", "systemd"),
    "strace": _Package("debian", "strace"),
}


class MissingServerError(Exception):
    """Its message has the line that installs the program."""


def _which(program: str) -> str | None:
    folders = [os.environ.get("PATH", ""), "/usr/sbin", *map(str, _HOME.glob("*/**/*bin"))]
    return shutil.which(program, path=os.pathsep.join(folders))


def _install(package: _Package) -> None:
    def run(*command: str | Path, folder: str | None = None) -> None:
        subprocess.run(
            command, cwd=folder, check=True, capture_output=True, timeout=_INSTALL_SECONDS
        )

    target = _HOME / package.name
    if package.source == "conda-forge":
        run("micromamba", "create", "-y", "-p", target, "-c", "conda-forge", package.name)
        return
    if os.geteuid() == 0:
        run("apt-get", "update")
    with tempfile.TemporaryDirectory() as folder:
        run("apt-get", "download", package.name, folder=folder)
        run("dpkg", "--extract", *Path(folder).glob("*.deb"), target)


def find(program: str) -> str:
    """Return the program's path, after installing it if it is missing and that is possible."""
    package = _PACKAGES[program]
    reason = ""
    try:
        _HOME.mkdir(exist_ok=True)
        with (_HOME / f"{package.source}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Another process may be half-way through installing.
            if not _which(program):
                _install(package)
    except (OSError, subprocess.SubprocessError) as cause:
        reason = f" ({cause})"
    if path := _which(program):
        return path
    installer = "conda install -c conda-forge" if package.source == "conda-forge" else "apt install"
    raise MissingServerError(f"{program} is missing{reason}; run: {installer} {package.name}")


def node_modules(package: str) -> str:
    """Install `NAME@VERSION` from npm unless it is there, and return the folder for NODE_PATH."""
    npm, target = find("npm"), _HOME / package
    with (_HOME / "npm.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (target / "package.json").exists():
            command = [npm, "install", "--ignore-scripts", "--prefix", str(target), package]
            path = os.pathsep.join((os.path.dirname(npm), os.environ.get("PATH", "")))
            subprocess.run(
                command,
                env={**os.environ, "PATH": path},
                check=True,
                capture_output=True,
                timeout=_INSTALL_SECONDS,
            )
    return str(target / "node_modules")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def running(command: Sequence[str], port: int) -> Iterator[None]:
    """Run a server for the length of the block, which starts when it accepts connections."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            deadline = time.monotonic() + _START_SECONDS
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start")
                time.sleep(0.02)
            yield
        finally:
            server.kill()
