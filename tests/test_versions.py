"""The product on conda-forge's newest Python, and with the lowest versions that it states."""

import asyncio
import json
import re
import shutil
import subprocess
import tomllib
import urllib.request

import duckdb
import pytest

from loadtest import minio, servers
from loadtest.cluster import EtcdProcess
from tailrace import EmbeddedBroker
from tailrace.workers.tier.bucket import Bucket
from tailrace.workers.tier.contents import look
from tests import main_job
from tests.kafka.support import batch
from tests.kafka.wire import Wire
from tests.support import ROOT, values, wait_until
from tests.test_install import copy_checkout, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
SYSTEM_MODULES = "errno", "fcntl", "mmap", "os", "resource", "select", "signal", "socket"
MISSING_NAMES = """
import ast, importlib, pathlib, sys
for package in ("tailrace", "broker", "workers", "ringbuf", "tuning"):
    for path in pathlib.Path(package).rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imported = {name.name for n in nodes if isinstance(n, ast.Import) for name in n.names}
        for node in nodes:
            module = isinstance(node, ast.Attribute) and getattr(node.value, "id", None)
            if module in imported and module in sys.argv:
                if not hasattr(importlib.import_module(module), node.attr):
                    print(f"{path}: {module}.{node.attr}")
"""


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """The source with nothing built. Nothing of this environment reaches what is run in it."""
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "NUMBA_CACHE_DIR", "MAKEFLAGS"):
        monkeypatch.delenv(name, raising=False)
    folder = copy_checkout(tmp_path / "clone")
    yield folder
    for installed in (folder, tmp_path / "python"):  # Together they take about a gigabyte.
        shutil.rmtree(installed, ignore_errors=True)


def conda_python(folder, wanted):
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is missing; it installs conda-forge's builds of Python")
    run("micromamba", "create", "--yes", "--prefix", folder, "--channel", "conda-forge", wanted)
    return folder / "bin/python"


def lowest_versions():
    """Each requirement that has a lower bound, pinned to it."""
    extras = PROJECT["optional-dependencies"].values()
    stated = [*PROJECT["dependencies"], *(each for extra in extras for each in extra)]
    assert all(">=" in each for each in PROJECT["dependencies"])
    return [each.split(",")[0].replace(">=", "==") for each in stated if ">=" in each]


def test_demo_and_main_job_run_on_the_newest_python(clone, tmp_path):
    python = conda_python(tmp_path / "python", "python>=3.14")
    assert run(python, "-c", MISSING_NAMES, *SYSTEM_MODULES, cwd=clone) == ""
    assert "Verified: all" in run("make", "demo", f"PYTHON={python}", cwd=clone)
    main_job.run(clone / ".venv/bin/tailrace", evicted=False)


def test_every_part_runs_with_the_lowest_stated_versions(clone, tmp_path, need, minio_endpoint):
    need("etcd")
    oldest = PROJECT["requires-python"].replace(">=", "=")
    run(conda_python(tmp_path / "python", f"python{oldest}"), "-m", "venv", clone / ".venv")
    run(clone / ".venv/bin/pip", "install", "--no-compile", clone, *lowest_versions())
    program = clone / ".venv/bin/tailrace"
    assert "Verified: all" in run(program, "demo", "--events", 20_000)
    main_job.run(program, evicted=False)

    etcd, log, metrics = (
        EtcdProcess(tmp_path),
        tmp_path / "serve.log",
        f"127.0.0.1:{servers.free_port()}",
    )
    settings = {
        "data_directory": tmp_path / "data",
        "listen": f"tcp://127.0.0.1:{servers.free_port()}",
        "kafka_listen": "127.0.0.1:0",
        "metrics_listen": metrics,
        "cluster_etcd": etcd.url,
        "node_id": 1,
        "default_replicas": 1,
        "default_min_replicas": 1,
        "tier_url": f"s3://{minio.BUCKET}/lowest",
        "tier_endpoint": minio_endpoint,
        "tier_max_delay_ms": 100,
    }
    command = [program, "serve", *(f"--set={key}={value}" for key, value in settings.items())]
    with log.open("wb") as stderr, subprocess.Popen(command, stderr=stderr) as node:
        try:
            wait_until(lambda: "ready on" in log.read_text() or node.poll() is not None, 300)
            assert node.poll() is None, log.read_text()
            gateway = re.search(r"Kafka clients: (\S+);", log.read_text())[1]
            bucket = Bucket(settings["tier_url"], minio_endpoint)
            use_every_part(program, settings["listen"], gateway, metrics, bucket, tmp_path / "out")
        finally:
            node.kill()
            etcd.close()
    assert "Traceback" not in log.read_text()


def use_every_part(program, url, gateway, metrics, bucket, out):
    def tailrace(*arguments, **options):
        return run(program, *arguments, "--url", url, **options)

    tailrace("topics", "create", "t")
    for codec in ("gzip", "snappy", "lz4", "zstd"):
        line = json.dumps({"codec": codec, "text": "a" * 500})
        tailrace("produce", "t", "--compression", codec, input=line)
    with Wire(gateway) as kafka:
        assert kafka.produce("t", batch(b'{"codec": "kafka"}')) == 4
        assert b'"kafka"' in kafka.fetch("t", 4).records
    tailrace("export", "t", out, "--json-columns")
    exported = duckdb.sql(f"select * from '{out}/**/*.parquet' order by \"offset\"")
    assert exported.select("value_codec").fetchall() == [
        (codec,) for codec in ("gzip", "snappy", "lz4", "zstd", "kafka")
    ]
    tailrace("topics", "create", "cold", "--set", "tiered=true", "--set", "local_retention_bytes=0")
    tailrace("produce", "cold", input="in the bucket")
    tailrace("backup", out.with_name("backup"))
    with EmbeddedBroker(out.with_name("backup"), workers=1) as opened:
        assert values(opened.url, "cold") == [b"in the bucket"]
    wait_until(lambda: asyncio.run(look(bucket)).entries)
    assert url in tailrace("cluster", "status")
    assert url in tailrace("top")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{metrics}/metrics", timeout=60) as page:
        assert b"tailrace_" in page.read()
