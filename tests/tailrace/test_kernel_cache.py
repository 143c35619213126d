"""A cached kernel loads without numba. One that is damaged or outdated is compiled again."""

import os
import shutil

import pytest

from tests.support import ROOT, produce, python, values
from tests.test_install import cache_files

pytestmark = pytest.mark.slow

CHECK = """
import resource, signal, sys
if sys.argv[1:]:  # No file can be written, even by root.
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
from tailrace._protocol.records.crc import crc32c
assert crc32c(b"123456789") == 0xE3069283
print("compiled" if "numba" in sys.modules else "cached")
"""


def flip_machine_code(content):
    at = content.index(b"\x7fELF") + 64
    return content[:at] + bytes(b ^ 0x55 for b in content[at : at + 64]) + content[at + 64 :]


DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "garbled machine code": flip_machine_code,
}


def run(cache, *arguments):
    return python(CHECK, *arguments, env={**os.environ, "NUMBA_CACHE_DIR": str(cache)}).strip()


@pytest.fixture(scope="module")
def warm_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    assert run(folder) == "compiled"
    return folder


def damaged(warm_cache, folder, kind):
    shutil.copytree(warm_cache, folder, dirs_exist_ok=True)
    (file,) = folder.glob("crc.crc32c.*")
    file.write_bytes(DAMAGE[kind](file.read_bytes()))
    return folder


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_file_is_compiled_again_once(warm_cache, tmp_path, kind):
    cache = damaged(warm_cache, tmp_path, kind)
    assert [run(cache), run(cache)] == ["compiled", "cached"]


def test_a_damaged_file_that_cannot_be_replaced_is_passed_over(warm_cache, tmp_path):
    cache = damaged(warm_cache, tmp_path, "garbled machine code")
    assert [run(cache, "unwritable"), run(cache)] == ["compiled", "compiled"]


OWN_NUMBA = """
import numba
assert numba.njit(lambda n: sum([n, 1]))(2) == 3
"""


@pytest.mark.parametrize("code", [OWN_NUMBA + CHECK, CHECK + OWN_NUMBA], ids=["before", "after"])
def test_an_application_can_use_numba_itself(code):
    assert python(code + "print(crc32c(b'a'))").split()[-1] == str(0xC1D04330)


def test_a_kernel_follows_a_helper_or_a_constant_that_changes_in_another_file(tmp_path):
    (tmp_path / "sum.py").write_text(
        "from tailrace._protocol.records.jit import kernel\n"
        "from tailrace.part import scaled\n"
        "@kernel\n"
        "def total(n: int) -> int: return scaled(n) + 1\n"
    )
    code = "import sys, tailrace; tailrace.__path__ += sys.argv[1:]; import tailrace.sum as s; "

    def total(operator, factor):
        (tmp_path / "factor.py").write_text(f"FACTOR = {factor}")
        (tmp_path / "part.py").write_text(
            "from tailrace._protocol.records.jit import helper\n"
            "from tailrace.factor import FACTOR\n"
            "@helper\n"
            f"def scaled(n): return n {operator} FACTOR\n"
        )
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
        return int(python(code + "print(s.total(10))", tmp_path, env=env))

    assert [total("*", 2), total("*", 3), total("+", 3)] == [21, 31, 14]


def test_a_broker_starts_with_every_file_damaged(serve, tmp_path, monkeypatch):
    served = serve("--workers", 1)
    produce(served.url, "t", [b"kept"])
    served.stop()
    files = sorted(cache_files(ROOT / "tailrace"))
    assert len(files) > 5
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(cache := tmp_path / "cache"))
    cache.mkdir()
    for file, content in zip(files, [each.read_bytes() for each in files[1:]] + [b""], strict=True):
        (cache / file.name).write_bytes(content)
    assert values(serve("--workers", 1).url, "t") == [b"kept"]
