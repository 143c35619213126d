"""The commands under "With tiered topics" on the operations page."""

import contextlib
import shutil

import pytest

import tailrace
from loadtest import servers
from tests.pages import blocks
from tests.support import produce, values, wait_until
from tests.test_docs_shell import FOR_TIERING, Shell, local

pytestmark = pytest.mark.slow
SERVE = "tailrace serve --config tailrace.toml"


class Operator:
    """It stands in for systemd, and puts this folder's paths in the place of the page's."""

    def __init__(self, folder, stack):
        self.service, self._drill = Shell(folder, stack), Shell(folder, stack)
        self._config, self.ran = folder / "tailrace.toml", []
        self._places = {
            "sudo -u tailrace ": "",
            "/etc/tailrace/": "",
            "/backups/tailrace": "backup",
            ":5590": f":{servers.free_port()}",
        }
        self.configure("tailrace")

    def configure(self, prefix):
        url = (self._config.parent / prefix).as_uri()
        self._config.write_text(f'tier_url = "{url}"\ntier_max_delay_ms = 50\nworkers = 1\n')

    def follow(self, heading):
        """Return what each command has said."""
        (block,), said = blocks("operations.md", "sh", f"### {heading}"), []
        self.ran.append(block)
        for there, here in self._places.items():
            block = block.replace(there, here)
        for line in local(block).splitlines():
            if line == "systemctl stop tailrace":
                self.service.stop_broker()
            elif line == "systemctl start tailrace":
                self.service.serve(SERVE)
            elif line.endswith(" &"):
                self._drill.serve(line.removesuffix(" &"))
            else:
                said.append(self.service.run(f"{line}; echo status $?"))
        self._drill.stop_broker()
        return said

    @property
    def url(self):
        return self.service.env["TAILRACE_URL"]

    def click(self, value):
        end_offset = produce(self.url, "clicks", [value]).offset + 1
        with tailrace.Admin(self.url) as admin:
            wait_until(
                lambda: admin.describe_topic("clicks").partitions[0].tiered_offset == end_offset
            )


def test_a_drill_a_lost_disk_and_a_lost_bucket_cost_what_the_page_says(tmp_path):
    with contextlib.ExitStack() as stack:
        operator = Operator(tmp_path, stack)
        operator.service.serve(SERVE)
        operator.service.run("tailrace topics create clicks --set tiered=true")
        produce(operator.url, "plain", [b"backed up"])
        operator.click(b"one")
        operator.service.run("tailrace backup backup")

        status, restore, consume = operator.follow("A restore drill")
        assert status.endswith("status 0\n")
        assert "come back empty: plain" in restore
        assert consume == "one\nstatus 0\n"
        operator.click(b"two")

        operator.service.stop_broker()
        shutil.rmtree(tmp_path / "data")
        (tmp_path / "data").mkdir()
        for said in operator.follow("The disk is lost"):
            assert said.endswith("status 0\n"), said
        assert values(operator.url, "plain") == [b"backed up"]
        assert values(operator.url, "clicks") == [b"one", b"two"]
        operator.click(b"three")

        shutil.rmtree(tmp_path / "tailrace")
        (said,) = operator.follow("The bucket is lost")
        assert said.endswith("status 1\n")
        assert "offsets 1 to 1 of partition 0 of topic 'clicks' are lost" in said
        operator.configure("new")
        operator.service.serve(SERVE)
        operator.click(b"four")
        assert values(operator.url, "clicks", on_gap=lambda _: None) == [b"three", b"four"]
        operator.service.stop_broker()
    assert operator.ran == FOR_TIERING
