"""The unit: as systemd's tools judge it, and under a real systemd in namespaces of its own."""

import contextlib
import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT, TAILRACE, wait_until

pytestmark = pytest.mark.slow

UNIT = ROOT / "deploy/tailrace.service"


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def test_systemd_analyze_finds_no_fault_and_little_exposure(need, tmp_path):
    unit = tmp_path / UNIT.name
    unit.write_text(UNIT.read_text().replace("/opt/tailrace/bin/tailrace", TAILRACE))
    verified = run(need("systemd-analyze"), "verify", unit)
    assert (verified.returncode, verified.stderr) == (0, "")
    rated = run(need("systemd-analyze"), "security", "--offline=true", "--threshold=16", unit)
    assert rated.returncode == 0, rated.stdout


class Host:
    def __init__(self, init):
        self._init = init

    def run(self, *command):
        return run("nsenter", "--target", self._init, "--all", *command, timeout=150)

    def show(self, name):
        return self.run("systemctl", "show", "--value", "-p", name, "tailrace").stdout.strip()

    def tailrace(self, *arguments, **options):
        return run("nsenter", "--target", self._init, "--net", TAILRACE, *arguments, **options)


@contextlib.contextmanager
def own_cgroup():
    mounts = [each.mountpoint for each in psutil.disk_partitions(True) if each.fstype == "cgroup2"]
    ours = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    (group := Path(mounts[0], ours, f"tailrace-test-{os.getpid()}")).mkdir()
    try:
        yield group
    finally:
        wait_until(lambda: "populated 0" in (group / "cgroup.events").read_text())
        for folder, _, _ in os.walk(group, topdown=False):
            os.rmdir(folder)


@pytest.fixture
def host(tmp_path):
    if os.geteuid() != 0 or not Path("/lib/systemd/systemd").exists():
        pytest.skip("this needs systemd and root; run: sudo make test")
    namespaces = [f"--{kind}" for kind in ("mount", "pid", "net", "uts", "ipc", "cgroup")]
    boot = "bash", Path(__file__).with_name("boot.sh"), tmp_path, ROOT, sys.base_prefix
    with own_cgroup() as group:
        enter = "sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"
        command = (
            *enter,
            "unshare",
            *namespaces,
            "--kill-child",
            *boot,
            sysconfig.get_path("purelib"),
        )
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as outer:
            try:
                (init,) = wait_until(psutil.Process(outer.pid).children)
                wait_until(lambda: init.name() == "systemd")
                booted = Host(init.pid)
                wait_until(lambda: booted.show("LoadState") == "loaded")
                yield booted
            finally:
                outer.kill()


def test_the_service_starts_reloads_survives_and_stops_under_a_real_systemd(host):
    started = host.run("systemctl", "start", "tailrace")
    assert started.returncode == 0, host.run("cat", "/var/log/tailrace/tailrace.log").stdout
    assert host.show("StatusText") == "serving"
    assert "no topic" in host.tailrace("produce", "t", input="v\n").stderr
    host.tailrace("topics", "create", "t", check=True)
    host.tailrace("produce", "t", input="v\n", check=True)

    def worker():
        return json.loads(host.tailrace("broker", "info", "--json").stdout)["workers"][0]

    first = worker()
    assert host.run("stat", "-c", "%U", f"/proc/{first['pid']}").stdout == "tailrace\n"
    status = host.run("cat", f"/proc/{first['pid']}/status").stdout
    assert f"Cpus_allowed_list:\t{first['cpu']}\n" in status
    assert host.run("find", "/var/cache/tailrace", "-name", "*.kernel").stdout
    fed_at = host.show("WatchdogTimestampMonotonic")
    wait_until(lambda: host.show("WatchdogTimestampMonotonic") != fed_at)

    assert host.run("systemctl", "reload", "tailrace").returncode == 0
    wait_until(lambda: "SIGHUP" in host.run("cat", "/var/log/tailrace/tailrace.log").stdout)
    host.run("sh", "-c", f"kill -KILL {first['pid']}")
    assert host.tailrace("consume", "t").stdout == "v\n"
    assert (worker()["restarts"], host.show("NRestarts")) == (1, "0")

    host.run("sh", "-c", f"kill -KILL {host.show('MainPID')}")
    wait_until(lambda: (host.show("NRestarts"), host.show("SubState")) == ("1", "running"))
    assert host.tailrace("consume", "t").stdout == "v\n"

    assert host.run("systemctl", "stop", "tailrace").returncode == 0
    assert (host.show("Result"), host.show("ActiveState")) == ("success", "inactive")

    host.run("sh", "-c", "echo 'wrokers = 2' >> /etc/tailrace/tailrace.toml")
    assert host.run("systemctl", "start", "tailrace").returncode != 0
    assert (host.show("ExecMainStatus"), host.show("ActiveState")) == ("2", "failed")
