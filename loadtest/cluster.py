"""A real etcd and real nodes on this machine, on loopback or in network namespaces."""

import contextlib
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import psutil

import tailrace
from loadtest import namespaces, servers
from tailrace._client.keys import KeyFiles
from tailrace._values import ClusterDescription

_PATIENCE_SECONDS = 90.0
_TAILRACE = str(Path(sys.executable).with_name("tailrace"))


class Etcd:
    def __init__(self, folder: Path, host: str = "127.0.0.1", tls: Sequence[str] = ()) -> None:
        self.port = servers.free_port()
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}"
        peer = f"http://127.0.0.1:{servers.free_port()}"
        self.folder = folder / f"etcd-{self.port}"
        self._command = [
            *(servers.find("etcd"), "--data-dir", str(self.folder), *tls),
            *("--listen-client-urls", self.url, "--advertise-client-urls", self.url),
            *("--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer),
            *("--initial-cluster", f"default={peer}"),
        ]
        self.start()

    def start(self) -> None:
        """The nodes wait for it."""
        quiet = subprocess.DEVNULL
        self.process = subprocess.Popen(self._command, stdout=quiet, stderr=quiet)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


class Node:
    def __init__(self, folder: Path, number: int, host: str, prefix: Sequence[str]) -> None:
        self.id = number
        self.data, self._log = folder / f"node-{number}", folder / f"node-{number}.log"
        self.port = servers.free_port()
        self.url = f"tcp://{host}:{self.port}"
        self.settings: dict[str, object] = {}
        self.process: subprocess.Popen[bytes] | None = None
        self._prefix = prefix
        self._read_from = 0

    @property
    def log(self) -> str:
        """Of all its runs."""
        return self._log.read_text()

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def launch(self, **changes: object) -> None:
        self.settings |= changes
        settings = {
            "node_id": self.id,
            "data_directory": self.data,
            "listen": self.url,
        } | self.settings
        flags = [f"--set={key}={value}" for key, value in settings.items() if value is not None]
        with self._log.open("ab") as log:
            self._read_from = log.tell()
            self.process = subprocess.Popen([*self._prefix, _TAILRACE, "serve", *flags], stderr=log)

    def await_ready(self) -> None:
        """Raises StartupError, with what it has said."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            running = self.running
            if "ready on" in (said := self._log.read_bytes()[self._read_from :].decode()):
                return
            if not running or time.monotonic() > deadline:
                raise tailrace.StartupError(said)
            time.sleep(0.02)

    def start(self, **changes: object) -> None:
        self.launch(**changes)
        self.await_ready()

    def processes(self) -> list[psutil.Process]:
        assert self.process
        supervisor = psutil.Process(self.process.pid)
        return [supervisor, *supervisor.children()]

    def signal_all(self, number: signal.Signals) -> None:
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.signal_all(signal.SIGSTOP)
        try:
            yield
        finally:
            self.signal_all(signal.SIGCONT)

    def kill(self) -> None:
        if self.process and self.running:
            self.signal_all(signal.SIGSTOP)  # So that none gets to tidy up.
            self.signal_all(signal.SIGKILL)
            self.process.wait()

    def stop(self) -> int:
        assert self.process
        self.process.terminate()
        return self.process.wait(_PATIENCE_SECONDS)

    def wipe(self) -> None:
        self.kill()
        shutil.rmtree(self.data)


class Cluster:
    """All that it starts ends with the stack. `settings` are for every node."""

    def __init__(
        self,
        folder: Path,
        stack: contextlib.ExitStack,
        network: namespaces.Network | None = None,
        etcd: Etcd | None = None,
        **settings: object,
    ) -> None:
        self.etcd = etcd or Etcd(folder, namespaces.HUB if network else "127.0.0.1")
        if not etcd:
            stack.callback(self.etcd.close)
        self.nodes: dict[int, Node] = {}
        self.keys: KeyFiles = {}
        self._folder = folder
        self._stack = stack
        self._network = network
        defaults = {"workers": 1, "pin_workers": False, "insecure": bool(network)}
        self._settings = {"cluster_etcd": self.etcd.url, **defaults, **settings}

    @property
    def url(self) -> str:
        return ",".join(node.url for node in self.nodes.values())

    def node(self, number: int) -> Node:
        """It is not started, and not among `nodes`."""
        network = self._network
        where = (network.address(number), network.prefix(number)) if network else ("127.0.0.1", [])
        node = Node(self._folder, number, *where)
        node.settings |= self._settings
        self._stack.callback(node.kill)
        return node

    def add(self, numbers: Iterable[int]) -> None:
        """Start those, and wait until all is well."""
        added = {number: self.node(number) for number in numbers}
        self.nodes |= added
        for node in added.values():
            node.launch()
        for node in added.values():
            node.await_ready()
        self.await_settled()

    def admin(self) -> tailrace.Admin:
        running = [node.url for node in self.nodes.values() if node.running]
        return tailrace.Admin(running, timeout=_PATIENCE_SECONDS, **self.keys)

    def status(self) -> ClusterDescription:
        with self.admin() as admin:
            return admin._driver.run(admin._core.cluster())

    def sequencer(self, topic: str, partition: int = 0) -> Node:
        with self.admin() as admin:
            (found,) = admin._driver.run(admin._core.metadata([topic])).topics
        return self.nodes[found.owners[partition][0]]

    def await_settled(self, *, repaired: bool = True) -> ClusterDescription:
        """Until just the nodes that run are up, and no log waits."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            found = self.status()
            up = {node.id for node in found.nodes if node.state not in ("down", "no lease")}
            as_run = up == {node.id for node in self.nodes.values() if node.running}
            if as_run and not (found.waiting or (repaired and found.under_replicated)):
                return found
            if time.monotonic() > deadline:
                raise TimeoutError(f"the cluster does not settle: {found}")
            time.sleep(0.25)
