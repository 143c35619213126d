"""The commands under "When a cluster is hit", on three nodes and a real etcd."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import tailrace
from loadtest import minio
from loadtest.cluster import restoring_program
from tests.cluster.support import copies, create, numbered, others
from tests.pages import blocks
from tests.support import TAILRACE, produce, values, wait_until


class Operator:
    """It stands in for systemd, and puts each machine's paths in the place of the page's."""

    def __init__(self, cluster, folder, etcdctl):
        self._cluster, self._folder, self.ran = cluster, folder, []
        flags = cluster.etcd.membership
        member = dict(zip(flags[::2], flags[1::2], strict=True))
        self._env = os.environ | {
            "PATH": os.pathsep.join(
                (*(str(Path(p).parent) for p in (TAILRACE, etcdctl)), os.defpath)
            ),
            "ETCDCTL_ENDPOINTS": cluster.etcd.url,
            "NAME": member["--name"],
            "MEMBERS": member["--initial-cluster"],
            "PEER_URL": member["--initial-advertise-peer-urls"],
        }

    def follow(self, heading, number=0, that_node=None):
        """Return what the block's commands have said."""
        block, said = blocks("operations.md", "sh", f"### {heading}")[number], ""
        self.ran.append(block)
        for line in block.replace("\\\n", "").splitlines():
            command, _, where = map(str.strip, line.partition(" # "))
            nodes = others(self._cluster) if where == "on every node" else [that_node]
            said += "".join(self._run(command, node) for node in nodes)
            for node in nodes if command == "systemctl start tailrace" else ():
                node.await_ready()
        return said

    def _run(self, command, node):
        etcd = self._cluster.etcd
        if command.startswith("systemctl "):
            _, verb, unit = command.split()
            steps = {"stop": etcd.close, "start": etcd.start}
            (steps if unit == "etcd" else {"stop": node.stop, "start": node.launch})[verb]()
            return ""
        if node:
            own = {"node_id": node.id, "data_directory": node.data, "listen": node.url}
            lines = (f'{key} = "{value}"\n' for key, value in (own | node.settings).items())
            (self._folder / "node.toml").write_text("".join(lines))
        for there, here in {
            "sudo -u tailrace ": "",
            "/etc/tailrace/tailrace.toml": "node.toml",
            "/var/lib/etcd": str(etcd.folder),
            "etcdctl snapshot restore": f"{restoring_program()} snapshot restore",
        }.items():
            command = command.replace(there, here)
        running = ",".join(each.url for each in others(self._cluster) if each.running)
        env = self._env | ({} if node else {"TAILRACE_URL": running})
        output = self._folder / "output"
        with output.open("w") as sink, contextlib.ExitStack() as stack:
            options = {"cwd": self._folder, "env": env, "stdout": sink, "stderr": sink}
            process = stack.enter_context(subprocess.Popen(["bash", "-c", command], **options))
            stack.callback(process.kill)
            if "tailrace serve" in command:
                wait_until(lambda: "ready on" in output.read_text() or process.poll() is not None)
                process.send_signal(signal.SIGINT)
            assert process.wait(90) == 0, output.read_text()
        return output.read_text()


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_each_disasters_commands_bring_every_record_back(
    make_cluster, tmp_path, need, minio_endpoint
):
    tier = {"tier_url": f"s3://{minio.BUCKET}/runbook", "tier_endpoint": minio_endpoint}
    cluster = make_cluster(3, tier_max_delay_ms=100, log_retention_check_interval_ms=100, **tier)
    operator, third = Operator(cluster, tmp_path, need("etcdctl")), cluster.nodes[3]
    create(cluster, "t", segment_bytes=1)
    create(cluster, "cold", tiered=True, local_retention_bytes=0)
    counts = itertools.count(0, 10)

    def write_and_check():
        start = next(counts)
        for topic in ("t", "cold"):
            produce(cluster.url, topic, numbered(start, start + 10))
            assert values(cluster.url, topic, timeout=60) == numbered(0, start + 10)
        wait_until(lambda: not copies(cluster, "cold"))

    write_and_check()
    operator.follow("etcd is restored from a snapshot", 0)
    write_and_check()
    operator.follow("etcd is restored from a snapshot", 1)
    wait_until(lambda: all("etcd has gone back in time" in n.log for n in others(cluster)))
    operator.follow("etcd is restored from a snapshot", 2)
    write_and_check()

    cluster.etcd.erase()
    cluster.etcd.start()
    wait_until(lambda: all("etcd has lost this cluster's keys" in n.log for n in others(cluster)))
    assert "Still to be recovered: nodes 2, 3" in operator.follow("etcd is lost")
    write_and_check()

    third.kill()
    third.data.rename(tmp_path / "disk")
    with pytest.raises(tailrace.StartupError, match=r"Is its disk mounted\?"):
        third.start()
    operator.follow("A machine is dead", 0, third)
    write_and_check()
    third.kill()
    shutil.rmtree(third.data)
    cluster.await_settled(repaired=False)
    wait_until(lambda: cluster.status().nodes[2].state == "down")
    assert "declared lost" in operator.follow("A machine is dead", 1)
    (tmp_path / "disk").rename(third.data)
    assert "back in the cluster" in operator.follow("A disk was not mounted", 0, third)
    write_and_check()
    assert len(cluster.await_settled().nodes) == 3
    assert sorted(operator.ran) == sorted(blocks("operations.md", "sh", "## When a cluster is hit"))
