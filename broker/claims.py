"""Makes sure that no other broker has the data directory, the bucket or the address."""

import asyncio
import contextlib
import errno
import logging
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

from tailrace._protocol import errors, wire
from tailrace._protocol.arguments import check_url
from tailrace._protocol.errors import InvalidSettingError, StartupError
from tailrace._transport.core import Core
from tailrace._transport.session import Session
from tailrace._transport.thread_driver import ThreadDriver
from tailrace.broker.backup import layout as backups
from tailrace.broker.locks import DirectoryLock, lock_name
from tailrace.workers import catalog, catalog_guard, clock, durable, topic_rules
from tailrace.workers.api.data_directory import DataDirectory
from tailrace.workers.api.setting_kinds import local_url, split_address
from tailrace.workers.api.settings import BrokerSettings
from tailrace.workers.tier.local_manifests import LocalManifests, ReadOnly
from tailrace.workers.wal.replay import replay

_BUCKET_SECONDS = 3.0
_log = logging.getLogger(__name__)


def claim_directory(
    settings: BrokerSettings, on_progress: Callable[[], None], *, replace_node: bool = False
) -> DirectoryLock:
    """Lock and prepare the directory."""
    directory = DataDirectory(settings.data_directory)
    try:
        with contextlib.ExitStack() as undo:
            lock = undo.enter_context(contextlib.closing(DirectoryLock(directory)))
            lock.sign("")
            backups.before_serving(directory.root)
            catalog.prepare(directory)
            topics = catalog_guard.load_mended(directory)
            topic_rules.check_against(topics.topics, settings)
            clock.start(directory, topics.first_version)
            with contextlib.suppress(OSError):  # A full disk must not stop a start.
                durable.replace_file(directory.clock, clock.current.save())
            # Replay the journals before any worker starts: the number of workers may have changed.
            replay(directory, topics, on_progress=on_progress)
            if settings.cluster_etcd:
                if (mark := ReadOnly.load(directory)) and mark.cause != "copied":
                    raise StartupError(
                        f"{directory.root} does not own its bucket, so it cannot found a cluster; "
                        "first run 'tailrace tier restore --take-over' or 'tailrace tier detach'"
                    )
                from tailrace.workers.cluster.joining import join

                join(directory, settings, replace=replace_node)
            elif topics.in_cluster:
                raise StartupError(f"{directory.root} belongs to a cluster; set cluster_etcd")
            elif settings.tier_url:
                _claim_bucket(directory, settings)
            undo.pop_all()
    except OSError as cause:
        raise StartupError(f"cannot use {directory.root} as the data directory: {cause}") from None
    return lock


def _claim_bucket(directory: DataDirectory, settings: BrokerSettings) -> None:
    """Claim the prefix. An unreachable bucket stops no start: workers check before each write."""
    assert settings.tier_url
    local_manifests = LocalManifests.prepare(directory, settings.workers)
    if settings.tier_url == directory.own_bucket.as_uri():
        return
    from tailrace.workers.tier.bucket import Bucket, BucketError
    from tailrace.workers.tier.starting import claim_prefix

    bucket = Bucket(settings.tier_url, settings.tier_endpoint)
    claiming = claim_prefix(directory, local_manifests, bucket)
    try:
        asyncio.run(asyncio.wait_for(claiming, _BUCKET_SECONDS))
    except (BucketError, TimeoutError) as cause:
        _log.warning("starting without the bucket: %s", str(cause) or "it does not answer")
        if directory.detached.exists():
            _log.warning("the topics that were detached are not tiered until a start with it")
    except errors.StorageError as conflict:
        raise StartupError(str(conflict)) from None


def claim_address(url: str) -> list[int]:
    """Check the address. Return the descriptors that lock its socket file's name, if it has one."""
    try:
        check_url(url.replace("//*:", "//0.0.0.0:"))
    except errors.InvalidArgumentError as cause:
        raise InvalidSettingError(f"listen: {cause}") from None
    # ZeroMQ would silently take a socket file away from a process that listens on it.
    if url.startswith("ipc://"):
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            path = url.removeprefix("ipc://")
            outcome = probe.connect_ex("\0" + path[1:] if path.startswith("@") else path)
        if outcome in (0, errno.EAGAIN):
            raise address_in_use(url)
        if os.path.isfile(path):
            raise StartupError(f"cannot listen on {url}: it would replace that file")
    if not (file := socket_file(url)):
        return []
    try:
        return lock_name(file)
    except BlockingIOError:
        raise StartupError(f"{url} is in use by another broker") from None
    except OSError as cause:
        raise StartupError(f"cannot listen on {url}: {cause}") from None


def socket_file(url: str) -> Path | None:
    path = url.removeprefix("ipc://")
    return None if path == url or path.startswith(("@", "*")) else Path(path)


def claim_port(setting: str, address: str) -> socket.socket:
    """Listen on the address. The supervisor keeps the socket, so clients queue during a restart."""
    host, port = split_address(address)
    family, deadline = socket.AF_INET6 if ":" in host else socket.AF_INET, time.monotonic() + 1
    while True:
        try:
            server = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
            # Connections inherit this. Without it, those of a dead host would stay for ever.
            server.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            return server
        except OSError as cause:  # A killed broker's gateways may hold the port a moment longer.
            if cause.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise StartupError(f"{setting}: cannot listen on {address}: {cause}") from None
        time.sleep(0.02)


def address_in_use(url: str) -> StartupError:
    try:
        with contextlib.closing(ThreadDriver(Core(session := Session(local_url(url))))) as driver:
            other = driver.run(session.ask(wire.GetInfo(), wire.Info, 3)).broker
    except errors.AuthenticationError:
        return StartupError(f"{url} is in use by another broker, or another program with keys")
    except errors.TailraceError:
        return StartupError(f"{url} is in use by another program")
    return StartupError(
        f"{url} is in use by another broker (pid {other.pid}, data in {other.data_directory})"
    )
