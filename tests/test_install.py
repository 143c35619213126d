"""The distribution, installed outside the checkout in each way that users install it."""

import os
import shutil
import site
import stat
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow

LINKED = "broker", "ringbuf", "tuning", "workers"
OFFLINE = "--no-index", "--no-deps", "--no-build-isolation"
UNCACHED = "workers/wal/__pycache__/damage.*", "_protocol/records/__pycache__/hashing.*"
"""The kernels that each install compiles for itself. It gets the others from the checkout."""

IMPORTABLE = """
import importlib.util, pkgutil, sys
names = {module.name for module in pkgutil.iter_modules()} | set(sys.argv[1:])
print(*filter(importlib.util.find_spec, names))
"""
HAS_COMPILED = """
import sys, tailrace.workers.worker, tailrace._protocol.records.hashing
print("numba" in sys.modules)
"""
# As `celery.utils.imports.import_from_cwd` does it: the folder is first, and only for that import.
AS_CELERY_IMPORTS = """
import importlib, os, sys
sys.path.insert(0, os.getcwd())
tasks = importlib.import_module("workers.tasks")
sys.path.remove(os.getcwd())
print(tasks.describe())
"""
TASKS = """
import broker, tailrace.broker.cli, tailrace.workers
def describe():
    from workers import jobs
    return f"{broker.OWNER}, {jobs.OWNER}, {tailrace.Producer.__name__}"
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_checkout(folder):
    """Copy the source as it is now, with its links and with nothing built."""
    ignored = shutil.ignore_patterns(".*", "__pycache__", "data")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=ignored)
    shutil.copytree(ROOT / ".editable", folder / ".editable", symlinks=True)
    return folder


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def package_files(package):
    """Return the content of each file of a `tailrace` folder, by its path in a wheel."""
    return {
        str(Path(folder, name).relative_to(package.parent)): Path(folder, name).read_bytes()
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if "__pycache__" not in folder
    }


class Environment:
    """A new virtual environment, which borrows only the dependencies from this one."""

    def __init__(self, folder):
        self.folder = folder
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        (self.packages,) = folder.glob("lib/python*/site-packages")
        (self.packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
        self.variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("NUMBA", "PYTHONPATH"))
        }

    def python(self, *arguments, cwd=None):
        command = self.folder / "bin/python", "-P", *arguments
        return run(*command, cwd=cwd or self.folder, env=self.variables)

    def install(self, *source):
        """Return the folder from which `tailrace` is now imported."""
        self.python("-m", "pip", "install", *OFFLINE, "--ignore-installed", "--no-compile", *source)
        code = "import importlib.util; print(importlib.util.find_spec('tailrace').origin)"
        return Path(self.python("-c", code).strip()).parent

    def top_level_names(self):
        """A folder without `__init__.py` can be imported too, so ask for each folder by name."""
        folders = (path.name for top in (ROOT, self.packages) for path in top.iterdir())
        return set(self.python("-c", IMPORTABLE, *filter(str.isidentifier, folders)).split())

    def run_demo(self, application, **variables):
        """Run it in a folder, and with a PYTHONPATH, whose modules have our folders' names."""
        names = "broker.py", "ringbuf.py", "tuning.py", "workers/__init__.py"
        write_files(application, dict.fromkeys(names, "raise SystemExit('the wrong module')\n"))
        env = self.variables | {"PYTHONPATH": str(application)} | variables
        shown = run(
            self.folder / "bin/tailrace", "demo", "--events", 5000, cwd=application, env=env
        )
        assert "Verified: all 5,000 events" in shown


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "env")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The source in a repository of its own, with the caches that a used checkout has."""
    folder = copy_checkout(tmp_path_factory.mktemp("source") / "checkout")
    git = "git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"
    for step in (["init"], ["add", "."], ["commit", "-m", "Test", "--no-gpg-sign"]):
        run(*git, *step)
    return write_files(folder, {f"{top}/__pycache__/a.nbi": "" for top in ("tailrace", *LINKED)})


@pytest.fixture
def without_links(tmp_path):
    """The source as git on Windows writes it: each link is a file that holds its target."""
    folder = copy_checkout(tmp_path / "checkout")
    for name in LINKED:
        (folder / "tailrace" / name).unlink()
    return write_files(folder, {f"tailrace/{name}": f"../{name}" for name in LINKED})


def build_wheel(source, folder):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--no-cache-dir", "-w", folder, source)
    (built,) = folder.glob("*.whl")
    return built


def build_sdist(source, folder):
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=source)
    (built,) = folder.glob("*.tar.gz")
    return built


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    return build_wheel(repository, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def sdist(repository, tmp_path_factory):
    return build_sdist(repository, tmp_path_factory.mktemp("sdist"))


def check_wheel(path, repository):
    with zipfile.ZipFile(path) as archive:
        members = [each for each in archive.infolist() if ".dist-info/" not in each.filename]
        assert not [each for each in members if stat.S_ISLNK(each.external_attr >> 16)]
        shipped = sorted((each.filename, archive.read(each)) for each in members)
    assert {name.split("/")[0] for name, _ in shipped} == {"tailrace"}
    assert shipped == sorted(package_files(repository / "tailrace").items())


def check_sdist(path, repository):
    with tarfile.open(path) as archive:
        assert all(each.isfile() for each in archive)
        names = sorted(name.partition("/")[2] for name in archive.getnames())
    for_the_build = "PKG-INFO", "README.md", "hatch_build.py", "pyproject.toml"
    assert names == sorted([*package_files(repository / "tailrace"), *for_the_build])


def test_archives_hold_each_file_of_the_package_once(repository, wheel, sdist, tmp_path):
    assert "tailrace/workers/wal/damage.py" in package_files(repository / "tailrace")
    check_wheel(wheel, repository)
    check_sdist(sdist, repository)
    check_wheel(build_wheel(sdist, tmp_path), repository)


def test_a_checkout_without_links_builds_the_same_archives(without_links, repository, tmp_path):
    check_wheel(build_wheel(without_links, tmp_path), repository)
    check_sdist(build_sdist(without_links, tmp_path), repository)


def test_a_zip_of_the_repository_builds_the_same_wheel(repository, tmp_path):
    source = tmp_path / "main.zip"
    run("git", "-C", repository, "archive", "--prefix=tailrace-main/", "-o", source, "HEAD")
    check_wheel(build_wheel(source, tmp_path), repository)


def test_a_build_that_would_lack_the_broker_says_why_it_fails(without_links, environment):
    with pytest.raises(AssertionError, match="needs a checkout with symbolic links"):
        environment.install("--editable", without_links)
    shutil.rmtree(without_links / "workers")
    with pytest.raises(AssertionError, match="the source lacks workers/"):
        environment.install(without_links)


def borrow_kernels(package):
    """Copy the checkout's compiled kernels, except UNCACHED. Compiling all takes a minute."""
    for path in cache_files(ROOT / "tailrace"):
        name = path.relative_to(ROOT / "tailrace")
        source = name.parents[1] / f"{name.name.partition('.')[0]}.py"
        if (package / source).exists() and not any(map(name.match, UNCACHED)):
            (package / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, package / name)


def cache_files(package):
    paths = {*package.glob("**/*.kernel"), *(package / "workers").glob("**/*.kernel")}
    return {path: path.stat().st_mtime_ns for path in paths}


@pytest.mark.timeout(600)  # If the checkout's kernels are not compiled yet.
@pytest.mark.parametrize("way", ["wheel", "sdist", "editable", "git URL"])
def test_an_install_adds_one_name_and_works_beside_an_application(
    way, repository, wheel, sdist, environment, tmp_path
):
    source = {
        "wheel": [wheel],
        "sdist": [sdist],
        "editable": ["--editable", tmp_path / "checkout"],
        "git URL": [f"git+file://{repository}"],
    }[way]
    home = copy_checkout(source[1]) / ".editable" if way == "editable" else environment.packages
    before = environment.top_level_names()
    package = environment.install(*source)
    assert package == home / "tailrace"
    assert package_files(package) == package_files(repository / "tailrace")
    assert environment.top_level_names() - before == {"tailrace"}

    # Without `__init__.py`, this `workers` would lose to an installed one anywhere on the path.
    owned = dict.fromkeys(("broker.py", "workers/jobs.py"), "OWNER = 'theirs'\n")
    celery_app = write_files(tmp_path / "celery", owned | {"workers/tasks.py": TASKS})
    (celery_app / "tailrace").mkdir()  # A clone beside the application must not hide the package.
    said = environment.python("-c", AS_CELERY_IMPORTS, cwd=celery_app)
    assert said == "theirs, theirs, Producer\n"

    borrow_kernels(package)
    environment.run_demo(tmp_path / "application")
    cached = cache_files(package)
    for pattern in UNCACHED:
        assert [path for path in cached if path.match(f"{pattern}.kernel")]
    environment.run_demo(tmp_path / "application")
    assert environment.python("-c", HAS_COMPILED) == "False\n"
    assert cache_files(package) == cached


@pytest.mark.timeout(600)
def test_demo_runs_from_a_wheel_with_no_writable_cache_folder(wheel, environment, tmp_path):
    package = environment.install(wheel)
    # A file in the place of each cache folder stops root too, which permissions would not.
    for folder in {path.parent for path in package.glob("**/*.py")}:
        (folder / "__pycache__").touch()
    environment.run_demo(tmp_path / "application", HOME="/dev/null", XDG_CACHE_HOME="/dev/null")
    assert not list(tmp_path.glob("**/*.kernel"))
