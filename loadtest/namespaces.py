"""A network of its own for a cluster: a bridge, and a namespace for each node. It needs root.

The process that makes it runs in a new namespace itself, so nothing here touches the machine's.
"""

import contextlib
import os
import subprocess
import time
from collections.abc import Iterator, Sequence

from loadtest import servers

HUB = "10.77.0.254"
"""Where etcd and the clients are."""
_MARK = "LOADTEST_OWN_NETWORK"


def inside(command: Sequence[str]) -> list[str]:
    return [
        "unshare",
        "--net",
        "env",
        f"{_MARK}=1",
        "sh",
        "-c",
        '"$0" link set lo up && exec "$@"',
        servers.find("ip"),
        *command,
    ]


def is_inside() -> bool:
    return _MARK in os.environ


def _ip(line: str, prefix: Sequence[str] = ()) -> None:
    subprocess.run([*prefix, servers.find("ip"), *line.split()], check=True)


class Network:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        assert is_inside()
        self._stack = stack
        self._holders: dict[int, int] = {}
        _ip("link add hub type bridge")
        stack.callback(_ip, "link delete hub")
        _ip(f"address add {HUB}/24 dev hub")
        _ip("link set hub up")

    @staticmethod
    def address(node: int) -> str:
        return f"10.77.0.{node}"

    def prefix(self, node: int) -> list[str]:
        """For a command that is to run on that node."""
        if node not in self._holders:
            self._add(node)
        return ["nsenter", "--net", "--target", str(self._holders[node])]

    def _add(self, node: int) -> None:
        holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self._holders[node] = self._stack.enter_context(holder).pid
        self._stack.callback(holder.kill)
        while os.readlink(f"/proc/{holder.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
            if holder.poll() is not None:
                raise RuntimeError("cannot make a network namespace")
            time.sleep(0.01)
        _ip(f"link add to{holder.pid} master hub up type veth peer name wire netns {holder.pid}")
        for line in (
            f"address add {self.address(node)}/24 dev wire",
            "link set wire up",
            "link set lo up",
        ):
            _ip(line, self.prefix(node))

    @contextlib.contextmanager
    def dropping(self, node: int, to: str, port: int | None = None) -> Iterator[None]:
        """The node's packets to that address vanish. With a port, it can still be called."""
        rule = f"to {to} {f'ipproto tcp dport {port}' if port else ''} blackhole"
        _ip(f"rule add {rule}", self.prefix(node))
        try:
            yield
        finally:
            _ip(f"rule delete {rule}", self.prefix(node))
