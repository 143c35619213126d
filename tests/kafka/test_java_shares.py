"""Kafka 4's Java share consumer, and the tool for share groups."""

import contextlib
import re

import pytest

import tailrace
from loadtest import apache_kafka, servers
from tests.kafka.support import cluster_with_gateways
from tests.kafka.test_java import program
from tests.support import produce, values, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def tool(bootstrap, *arguments):
    main_class = "org.apache.kafka.tools.consumer.group.ShareGroupCommand"
    return apache_kafka.run_tool(
        main_class, "--bootstrap-server", bootstrap, "--group=sharers", *arguments
    )


def work_through(fault, url, bootstrap, admin):
    """Every job ends done or dead, and none that was settled before the fault comes again."""

    def feed():
        for partition in range(3):
            sent.extend(some := [b"%d" % (len(sent) + n) for n in range(20)])
            produce(url, "jobs", some, partition=partition)

    def is_settled():
        found = admin.describe_queue("jobs", "sharers")
        return not (found.ready or found.in_flight)

    sent = []
    admin.create_topic("jobs", partitions=3)
    admin.create_topic("done")
    with program("Shares.java", bootstrap) as until:
        until(lambda: ("jobs", "sharers") in admin.list_queues())
        produce(url, "jobs", [b"bad", b"again"], partition=0)
        feed()
        until(is_settled)
        before = values(url, "done")
        assert sorted(before) == sorted([*sent, b"again"])
        feed()
        fault()
        feed()
        until(is_settled)
    after = values(url, "done")[len(before) :]
    assert set(after) == set(sent) - set(before)
    assert values(url, "jobs.sharers.dead") == [b"bad"]
    described = tool(bootstrap, "--describe")
    assert re.findall(r"sharers +jobs +(\d) +(\d+) +(\d+)", described) == [
        ("0", "62", "0"),
        ("1", "60", "0"),
        ("2", "60", "0"),
    ]


def test_a_share_consumer_works_through_a_kill_and_the_tool_moves_its_group(need):
    need(servers.KAFKA_JAR)
    with tailrace.EmbeddedBroker(workers=2) as broker, tailrace.Admin(broker.url) as admin:
        bootstrap = broker.bootstrap_servers
        work_through(lambda: broker.restart(kill=True), broker.url, bootstrap, admin)
        wait_until(lambda: "sharers" not in admin.list_groups())
        tool(bootstrap, "--reset-offsets", "--topic=jobs:1", "--to-earliest", "--execute")
        assert admin.describe_queue("jobs", "sharers").ready == 60


def test_a_share_consumer_works_through_a_failover(tmp_path, need):
    need(servers.KAFKA_JAR)
    need("etcd")
    with contextlib.ExitStack() as stack:
        cluster, addresses = cluster_with_gateways(tmp_path, stack)
        admin = stack.enter_context(cluster.admin())
        work_through(cluster.nodes[1].kill, cluster.url, ",".join(addresses), admin)
    assert not any("Traceback" in node.log for node in cluster.nodes.values())
