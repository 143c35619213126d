"""The image's steps and its entry point in a clean root, and the files that run it."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import yaml

import tailrace
from loadtest import servers
from loadtest.cluster import EtcdProcess
from tests.support import ROOT, cli, values, wait_until
from tests.test_install import run
from tests.web.support import Api

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

DEPLOY = ROOT / "deploy"
STEPS = re.findall(r"(?m)^([A-Z]+) (.*)", (DEPLOY / "Dockerfile").read_text().replace("\\\n", ""))
LAST = dict(STEPS)
SURROUNDINGS = (
    "import os; "
    "print(os.getuid(), os.statvfs('/').f_flag & os.ST_RDONLY > 0, os.path.exists('/src'))"
)


def test_the_files_match_their_schemas():
    tools = Path(sys.executable).parent
    run(tools / "check-jsonschema", "--builtin-schema=vendor.compose-spec", DEPLOY / "compose.yml")
    said = run(tools / "kubernetes-validate", "--strict", *DEPLOY.glob("kubernetes/*.yml"))
    assert said.count(" passed ") == 5


def copy_from_host(root, paths):
    for path in map(Path, paths):
        (to := root / path.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, to)


def make_base(root):
    """Stand in for the base image: a Python, the libraries that wheels expect, and 3 commands."""
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is missing; it installs conda-forge's builds of Python")
    wanted = "python=" + re.search(r"python:([\d.]+)", LAST["FROM"])[1]
    place = "--prefix", root / "usr/local", "--relocate-prefix", "/usr/local", "--always-copy"
    run("micromamba", "create", "--yes", *place, "--channel", "conda-forge", wanted)
    commands = [f"/bin/{name}" for name in ("sh", "env")] + ["/usr/bin/install"]
    libraries = set(re.findall(r"(/\S+) \(0x", run("ldd", *commands)))
    (libc,) = (Path(each) for each in libraries if "/libc.so" in each)
    for name in ("m", "dl", "rt", "pthread", "util", "resolv", "stdc++", "gcc_s", "z"):
        libraries.update(libc.parent.glob(f"lib{name}.so.?"))
    copy_from_host(root, [*commands, *libraries])
    for name in ("dev", "etc", "proc", "sys", "tmp"):
        (root / name).mkdir()


def entering(root, env, mode="rw", user="0:0", mounts=()):
    """Return what goes before a command, to run it as process 1 of that root."""
    namespaces = "unshare", "--mount", "--pid", "--kill-child"
    enter = "sh", Path(__file__).with_name("enter.sh"), root, mode, user, *mounts, "--"
    return [*map(str, namespaces + enter), "/bin/env", "-i", *map("=".join, env.items())]


class Image:
    """Each stage has a root of its own. Only what .dockerignore lets through is copied."""

    def __init__(self, folder):
        self.folder, stages = folder, {}
        make_base(folder / "base")
        # The build reaches the package index as this host does.
        to_index = {k: v for k, v in os.environ.items() if re.match(r"(?i)pip_|\w+_proxy$", k)}
        files = ["/etc/hosts", "/etc/resolv.conf", "/etc/pip.conf", to_index.get("PIP_CERT", "")]
        for verb, rest in STEPS:
            if verb == "FROM":
                name = rest.partition(" AS ")[2] or "image"
                self.root = stages[name] = folder / name
                self.env = {"PATH": "/usr/local/bin:/usr/bin:/bin"}
                run("cp", "--archive", "--link", folder / "base", self.root)
                copy_from_host(self.root, filter(os.path.isfile, files))
            elif verb == "ENV":
                self.env |= dict(each.split("=", 1) for each in rest.split())
            elif verb == "RUN":
                run(*entering(self.root, to_index | self.env), "sh", "-c", rest)
            elif verb == "COPY":
                *option, source, target = rest.split()
                (to := self.root / target[1:]).parent.mkdir(parents=True, exist_ok=True)
                if option:
                    stage = stages[option[0].removeprefix("--from=")]
                    run("cp", "--archive", "--link", stage / source[1:], to)
                else:
                    copy_from_checkout(source, to)
        (self.root / "keys").mkdir()  # An engine makes its mount points.


def copy_from_checkout(source, target):
    allowed = re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text())
    assert source in (".", *allowed)
    for name in allowed if source == "." else [source]:
        to = target / name if source == "." else target
        to.parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, to, True, shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, to)


class Container:
    """It has the image's user and a read-only root, and volumes and loopback ports of its own."""

    def __init__(self, image, stack, env, *mounts):
        self.folder = Path(tempfile.mkdtemp(dir=image.folder))
        run("cp", "--archive", "--link", image.root, root := self.folder / "root")
        run("cp", "--archive", image.root / "data", self.folder)
        run("install", "--directory", "--mode=1777", self.folder / "tmp")
        self._ports = {port: servers.free_port() for port in ("5570", "5580", "9092", "9570")}
        env = {name: self.local(value) for name, value in (image.env | env).items()}
        own = [f"{self.folder}{path}:{path}" for path in (LAST["VOLUME"], "/tmp")]
        self.inside = entering(root, env, "ro", LAST["USER"], [*own, *mounts])
        self._log = self.folder / "log"
        command = [*self.inside, *json.loads(LAST["ENTRYPOINT"]), *json.loads(LAST["CMD"])]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, stderr=log)
        stack.callback(self._kill)

    def _signal(self, number):
        for first in psutil.Process(self.process.pid).children():
            first.send_signal(number)

    def _kill(self):
        if self.process.poll() is None:
            self._signal(signal.SIGKILL)
            self.process.wait(60)

    def local(self, text):
        return re.sub(
            r"(?<![\w.])[\w.-]+:(\d{4})\b",
            lambda found: f"127.0.0.1:{self._ports.get(found[1], found[1])}",
            text,
        )

    def await_healthy(self):
        def is_healthy():
            assert self.process.poll() is None, self._log.read_text()
            return "ready on" in self._log.read_text() and not (
                subprocess.run([*self.inside, *check], capture_output=True).returncode
            )

        check = json.loads(self.local(LAST["HEALTHCHECK"].partition("CMD ")[2]))
        wait_until(is_healthy, 180)

    def compiled_kernels(self):
        return list(self.folder.glob("tmp/**/*.kernel"))

    def stop(self):
        self._signal(signal.SIGTERM)
        assert self.process.wait(120) == 0, self._log.read_text()


def pods(image, stack, name, **own):
    """Start the pods of a StatefulSet, with the environment that Kubernetes would give them."""
    (found,) = (
        d
        for d in yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text())
        if d["kind"] == "StatefulSet"
    )
    (spec,), started = found["spec"]["template"]["spec"]["containers"], []
    for index in range(found["spec"]["replicas"]):
        fields = {
            "metadata.namespace": "shop",
            "metadata.labels['apps.kubernetes.io/pod-index']": str(index),
        }
        env = {}
        for each in spec["env"]:
            value = each.get("value") or fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
            env[each["name"]] = re.sub(
                r"\$\((\w+)\)", lambda found, known=env: known[found[1]], value
            )
        started.append(Container(image, stack, env | own, f"{image.folder}/keys:/keys"))
    ports = {each["name"]: each["containerPort"] for each in spec["ports"]}
    for pod in started:
        pod.await_healthy()
        for probe in (
            spec[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")
        ):
            assert servers.http_call(pod.local(f"http://pod:{ports[probe['port']]}{probe['path']}"))
    return started


def test_the_image_serves_in_a_clean_root_as_each_file_runs_it(need):
    if os.geteuid():
        pytest.skip("it takes root to enter the image's root as its user")
    need("etcd")
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        image = Image(root)
        service = yaml.safe_load((DEPLOY / "compose.yml").read_text())["services"]["tailrace"]
        single = Container(image, stack, service["environment"])
        single.await_healthy()
        api = Api(single.local("http://host:5580"))
        api("POST", "/v1/topics/t/records", b"hello", {"host": "tailrace:5580"})
        assert values(single.local("tcp://host:5570"), "t") == [b"hello"]
        with api.open("GET", "/static/console.js") as response:
            assert response.status == 200
        assert run(*single.inside, "python", "-c", SURROUNDINGS) == "10001 True False\n"
        single.stop()
        assert list(image.root.glob("opt/**/*.kernel"))
        assert single.compiled_kernels() == []

        elsewhere = *single.inside, "NUMBA_CPU_NAME=generic", "python", "-c"
        run(*elsewhere, "import tailrace._protocol.records.crc")
        assert single.compiled_kernels()  # Another processor's kernels have a place to go.

        (keys := root / "keys").mkdir()
        cli("keys", "new", "broker", cwd=keys)
        entry = cli("keys", "new", "shop", "--produce=*", "--consume=*", cwd=keys).stdout
        (keys / "allow-list.toml").write_bytes(entry)
        run("sh", "-c", f"chgrp 10001 {keys}/* && chmod 440 {keys}/*")
        own = {"key_file": keys / "shop.key_secret", "broker_key_file": keys / "broker.key"}
        etcd = stack.enter_context(contextlib.closing(EtcdProcess(root)))
        for name, env in {
            "single.yml": {},
            "cluster.yml": {"TAILRACE_CLUSTER_ETCD": etcd.url},
        }.items():
            started = pods(image, stack, name, **env)
            with tailrace.Producer(started[0].local("tcp://pod:5570"), **own) as producer:
                producer.send("t", name)
            assert values(started[-1].local("tcp://pod:5570"), "t", **own) == [name.encode()]
            for pod in started:
                pod.stop()
                assert pod.compiled_kernels() == []
