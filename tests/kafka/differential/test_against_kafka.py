"""Tailrace answers as a real Kafka does, but for the differences that docs/kafka.md lists."""

import functools
from pathlib import Path

import pytest

import tailrace
from loadtest import apache_kafka, servers
from tests.kafka.differential import shares  # noqa: F401 (it adds its scenarios)
from tests.kafka.differential.probe import Probe
from tests.kafka.differential.scenarios import SCENARIOS, random_calls

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

DOCS = Path(__file__).parents[3] / "docs/kafka.md"
ALL = SCENARIOS | {f"random{n}": functools.partial(random_calls, seed=n) for n in range(3)}
DEFAULTS = ["flush.messages", "flush.ms", "local.retention.ms", "max.message.bytes", "segment.ms"]
DIFFERENCES = {
    "Versions": [
        "api_versions: the highest of ApiVersions",
        "api_versions: the highest of DeleteGroups",
        "api_versions: the highest of TxnOffsetCommit",
    ],
    "Versions for brokers": ["api_versions: the highest of AddPartitionsToTxn"],
    "Requests that Kafka refuses": [
        "api_versions: the lowest of CreateTopics",
        "api_versions: a bad client_software_name",
        "api_versions: a bad client_software_version",
    ],
    "Defaults": [f"configs: default of {name}" for name in DEFAULTS],
    "Timestamps in the future": [
        "configs: default of message.timestamp.after.max.ms",
        "timestamps_and_codecs: in two hours, by default",
    ],
    "Further configs": [
        "configs: default of ephemeral.buffer.bytes",
        "configs: default of replicas",
    ],
    "A config's source": [
        "configs: set by the topic",
        "replaced_configs: an omitted cleanup policy",
    ],
    "Refused configs": ["configs: set an unclean election"],
    "Placing replicas": ["topics: an assignment", "placement: move nowhere"],
    "`validate_only`": ["topics: an id for a topic that is not made"],
    "Authorized operations": ["topics: authorized operations"],
    "An invalid record": ["produce: the record at fault"],
    "Fetch sessions": ["fetch_sessions: on another connection"],
    "Leader epochs": [
        "leader_epochs: the end of one to come",
        "leader_epochs: asked in one to come",
    ],
    "Aborted records": [
        "old_transactions: who hides what is aborted",
        "new_transactions: who hides what is aborted",
    ],
    "Internal topics": [
        "old_transactions: its internal topics",
        "new_transactions: its internal topics",
    ],
    "A late EndTxn": [
        "new_transactions: a late commit",
        "new_transactions: abort what is committed",
    ],
    "A group without members": [
        "offsets: as a member of no group",
        "offsets: the protocol type without members",
        "share_group: no offsets",
        "share_group: no offsets: listed",
    ],
    "A share group's configs": [
        "share_configs: default of isolation.level",
        "share_configs: a short lock",
        "share_configs: a session's length",
    ],
    "Dead letters": [
        "api_versions: share.version",
        "dead_letter_topics: a letter's key and value",
    ],
    "`errors.deadletterqueue.group.enable`": [
        "dead_letter_topics: letters in a topic that is not enabled"
    ],
    "Acknowledgements": ["share_deliveries: accept beyond the end"],
    "Assignors": ["consumer_group: the range assignor"],
    "DescribeGroups": ["consumer_group: describe as a classic group"],
}
"""By the first cell of a row in the table of differences, the steps that show it."""


def test_each_difference_has_its_row():
    rows = {line.split("|")[1].strip() for line in DOCS.read_text().splitlines() if line[:1] == "|"}
    assert DIFFERENCES.keys() <= rows


def test_no_other_answer_differs(need):
    """It is one test, so that only one of pytest's workers starts a Kafka."""
    need(servers.KAFKA_JAR)
    differing = {}
    with (
        apache_kafka.started() as kafka,
        tailrace.EmbeddedBroker(workers=2, accept_any_replicas=False) as broker,
    ):
        for name, scenario in ALL.items():
            theirs, ours = (run(scenario, name, at) for at in (kafka, broker.bootstrap_servers))
            assert len(theirs) > 5
            for step in theirs | ours:
                if theirs.get(step) != ours.get(step):
                    differing[f"{name}: {step}"] = {"Kafka": theirs.get(step), "we": ours.get(step)}
    listed = {step for steps in DIFFERENCES.values() for step in steps}
    assert {step: both for step, both in differing.items() if step not in listed} == {}
    assert listed <= differing.keys()


def run(scenario, name, address):
    probe = Probe(address, name.replace("_", "-"))
    with probe.wire:
        for key_type in (0, 1):  # Kafka makes its coordinators' topics on the first of these.
            probe.call("FindCoordinator", 6, key_type=key_type, coordinator_keys=["any"])
        scenario(probe)
    return probe.steps
