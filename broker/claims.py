"""Makes sure that no other broker has the data directory, the bucket or the address."""

import asyncio
import errno
import fcntl
import logging
import os
import socket
import time
from collections.abc import Callable

import psutil

from tailrace import (
    Admin,
    AuthenticationError,
    InvalidArgumentError,
    InvalidSettingError,
    StartupError,
    StorageError,
    TailraceError,
)
from tailrace._client.sockets import check_url
from workers import catalog, durable
from workers.api.data_directory import DataDirectory
from workers.api.setting_kinds import split_address
from workers.api.settings import BrokerSettings
from workers.tier.ledger import Ledger
from workers.wal.replay import replay

_DYING_SECONDS = 10.0
"""How long the workers of a broker that was killed may take to let go."""
_BUCKET_SECONDS = 3.0
_log = logging.getLogger(__name__)


def claim_directory(settings: BrokerSettings, on_progress: Callable[[], None]) -> int:
    """Lock and prepare the directory. It stays locked while any copy of the descriptor is open."""
    directory = DataDirectory(settings.data_directory)
    try:
        if not directory.root.is_dir():
            durable.make_folder(directory.root)
        lock = os.open(directory.lock, os.O_RDWR | os.O_CREAT, durable.PRIVATE_FILE)
        try:
            _take(lock, directory)
            sign(lock, "")
            catalog.prepare(directory)
            topics = catalog.load(directory)
            catalog.check_against(topics.topics, settings)
            # Before owners are assigned: their number may have changed.
            replay(directory, topics, on_progress=on_progress)
            if settings.cluster_etcd:
                from workers.cluster.joining import join

                join(directory, settings)
            elif topics.in_cluster:
                raise StartupError(f"{directory.root} belongs to a cluster; set cluster_etcd")
            elif settings.tier_url:
                _claim_bucket(directory, settings)
        except BaseException:
            os.close(lock)
            raise
    except OSError as cause:
        raise StartupError(f"cannot use {directory.root} as the data directory: {cause}") from None
    return lock


def _claim_bucket(directory: DataDirectory, settings: BrokerSettings) -> None:
    """The workers check again before each write, so a bucket that is away does not stop a start."""
    assert settings.tier_url
    ledger = Ledger.prepare(directory, settings.workers)
    if settings.tier_url == directory.own_bucket.as_uri():
        return
    from workers.tier.bucket import Bucket, BucketError
    from workers.tier.ownership import Ownership

    ownership = Ownership(Bucket(settings.tier_url, settings.tier_endpoint), ledger.claim)
    try:
        asyncio.run(asyncio.wait_for(ownership.check(ledger.load_all), _BUCKET_SECONDS))
    except (BucketError, TimeoutError) as cause:
        _log.warning("starting without the bucket: %s", str(cause) or "it does not answer")
    except StorageError as conflict:
        raise StartupError(str(conflict)) from None


def sign(lock: int, url: str) -> None:
    """Say in the lock file who holds it. Always the same length, so a full disk does not matter."""
    os.pwrite(lock, f"{os.getpid()} {url}".encode().ljust(255) + b"\n", 0)


def _take(lock: int, directory: DataDirectory) -> None:
    deadline = time.monotonic() + _DYING_SECONDS
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            pid, _, url = os.pread(lock, 256, 0).decode(errors="replace").strip().partition(" ")
        if _is_running(pid) or time.monotonic() >= deadline:
            where = f", on {url}" if url else ""
            raise StartupError(f"{directory.root} is in use by another broker (pid {pid}{where})")
        time.sleep(0.02)


def _is_running(pid: str) -> bool:
    try:
        return psutil.Process(int(pid)).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except (ValueError, psutil.Error):
        return False


def check_address(url: str) -> None:
    try:
        check_url(url.replace("//*:", "//0.0.0.0:"))
    except InvalidArgumentError as cause:
        raise InvalidSettingError(f"listen: {cause}") from None
    # ZeroMQ would take a live path away from its listener without a word.
    if url.startswith("ipc://"):
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            path = url.removeprefix("ipc://")
            outcome = probe.connect_ex("\0" + path[1:] if path.startswith("@") else path)
        if outcome in (0, errno.EAGAIN):
            raise address_in_use(url)
        if os.path.isfile(path):
            raise StartupError(f"cannot listen on {url}: it would replace that file")


def claim_kafka_address(address: str) -> socket.socket:
    """The supervisor keeps this socket, so clients queue there while the gateway starts."""
    host, port = split_address(address)
    family, deadline = socket.AF_INET6 if ":" in host else socket.AF_INET, time.monotonic() + 1
    while True:
        try:
            server = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
            # Connections inherit it. Else those of a host that has died would stay for ever.
            server.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            return server
        except OSError as cause:  # The gateway of a broker that was killed may be the last to go.
            if cause.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise StartupError(f"kafka_listen: cannot listen on {address}: {cause}") from None
        time.sleep(0.02)


def address_in_use(url: str) -> StartupError:
    try:
        local = url.replace("//*:", "//127.0.0.1:").replace("//0.0.0.0:", "//127.0.0.1:")
        with Admin(local, timeout=3) as admin:
            other = admin.info()
    except AuthenticationError:
        return StartupError(f"{url} is in use by another broker, or another program with keys")
    except TailraceError:
        return StartupError(f"{url} is in use by another program")
    return StartupError(
        f"{url} is in use by another broker (pid {other.pid}, data in {other.data_directory})"
    )
