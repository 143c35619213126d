"""The examples in the docs, as they are written, and that the public names are there."""

import inspect
import pkgutil
import re
import subprocess

import pytest

import tailrace
from tailrace import aio
from tests.pages import PAGES, blocks
from tests.support import ROOT, cli, python, records

EXAMPLES = {
    f"{page}-{number}": code for page in PAGES for number, code in enumerate(blocks(page, "python"))
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_each_python_example_runs_and_prints_something(name, tmp_path):
    assert python(EXAMPLES[name], cwd=tmp_path)


def test_each_transcript_is_what_the_command_prints():
    for transcript in (each for page in PAGES for each in blocks(page, "console")):
        command, _, shown = transcript.partition("\n")
        assert cli(*command.split()[2:], text=True).stdout == shown


def test_the_json_record_can_be_produced(url, topic):
    (line,) = blocks("cli.md", "json")
    cli("produce", topic, "--format", "json", input=line.encode(), url=url, check=True)
    assert [(r.value, r.headers) for r in records(url, topic)] == [(b"\xff\0", [("h", b"1")])]


@pytest.mark.slow
def test_prometheus_takes_its_config(tmp_path, need):
    (tmp_path / "alerts.yml").symlink_to(ROOT / "deploy/alerts.yml")
    (tmp_path / "config.yml").write_text(*blocks("monitoring.md", "yaml"))
    subprocess.run([need("promtool"), "check", "config", tmp_path / "config.yml"], check=True)


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_to_a_file(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", PAGES[page].read_text())
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_each_path_that_guides_a_reader_through_the_code_exists(page):
    paths = re.findall(r"`([\w.]+/[\w./]*)`", (ROOT / page).read_text())
    assert len(paths) > 5
    assert [each for each in paths if not (ROOT / each).exists() and ".venv" not in each] == []


def test_each_step_of_a_records_way_is_defined_in_the_file_that_the_page_names():
    page = PAGES["architecture.md"].read_text()
    steps = re.findall(r"^\| `([\w/]+)\.py` \| `([\w.]+)` \|", page, re.MULTILINE)
    assert len(steps) > 15
    for path, name in steps:
        module = "tailrace." + path.removeprefix("tailrace/").replace("/", ".")
        assert pkgutil.resolve_name(f"{module}:{name}").__module__ == module


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES)
def test_each_link_to_a_heading_finds_it(page):
    path = PAGES[page]
    links = re.findall(r"\]\((?!https:)([^)#]*)#([^)]+)", path.read_text())
    broken = [link for link in links if link[1] not in anchors(path.parent / (link[0] or page))]
    assert broken == []


def public_names(thing):
    """Its own, and those of its members and their arguments."""
    yield thing.__name__
    if not issubclass(thing, Exception):
        for name, member in inspect.getmembers(thing):
            if not name.startswith("_"):
                yield name
            if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
                yield from list(inspect.signature(member).parameters)[1:]


def test_all_that_is_public_is_documented():
    text = "".join(path.read_text() for path in PAGES.values())
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", text))))
    things = [getattr(module, name) for module in (tailrace, aio) for name in module.__all__]
    missing = {name for thing in things for name in public_names(thing)} - documented
    assert not missing, sorted(missing)
