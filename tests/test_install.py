"""The distribution, installed outside the checkout as users install it."""

import os
import shutil
import site
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The source as it is now, committed to a repository of its own."""
    folder = tmp_path_factory.mktemp("source") / "tailrace"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "data"))
    git = "git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"
    for step in (["init"], ["add", "."], ["commit", "-m", "Test", "--no-gpg-sign"]):
        run(*git, *step)
    return folder


def install(source, folder):
    """Into a new environment, which borrows only the dependencies from this one."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    pip = folder / "bin/python", "-m", "pip", "install", "--no-index", "--no-deps"
    run(*pip, "--no-build-isolation", "--ignore-installed", source, cwd=folder)
    found = run(folder / "bin/python", "-c", "import workers; print(workers.__file__)", cwd=folder)
    assert found.startswith(str(packages))
    return packages


def run_demo(environment, folder, **variables):
    for name in ("workers.py", "broker.py"):
        (folder / name).write_text("raise SystemExit('the wrong module')\n")
    env = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA")}
    shown = run(
        environment / "bin/tailrace", "demo", "--events", 5000, cwd=folder, env=env | variables
    )
    assert "Verified: all 5,000 events" in shown


def test_demo_runs_from_a_wheel_with_no_writable_cache_folder(repository, tmp_path):
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        repository,
        cwd=tmp_path,
    )
    (wheel,) = tmp_path.glob("*.whl")
    shipped = {
        name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if "-info" not in name
    }
    assert shipped == {"tailrace", "broker", "workers", "ringbuf", "tuning"}
    packages = install(wheel, tmp_path / "env")
    # A file in the place of each cache folder stops root too, which permissions would not.
    for cache in list(packages.glob("**/__pycache__")):
        shutil.rmtree(cache)
        cache.touch()
    run_demo(tmp_path / "env", tmp_path, HOME="/dev/null", XDG_CACHE_HOME="/dev/null")
    assert not list(tmp_path.glob("**/*.nbi"))


def test_demo_runs_from_a_git_url(repository, tmp_path):
    packages = install(f"git+file://{repository}", tmp_path / "env")
    run_demo(tmp_path / "env", tmp_path)
    assert list(packages.glob("**/*.nbi"))
