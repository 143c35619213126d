"""The summaries of groups and queues, which ask at most a page of partitions."""

import time

import pytest

import tailrace
from tailrace._protocol import wire
from tailrace._tools import ToolAdmin
from tailrace.broker.metrics.activity import ActivityMeter
from tailrace.broker.web.totals import NodeTotals, ReportedTotals
from tailrace.workers.api.reports import BrokerReports
from tests.support import produce, wait_until


@pytest.mark.slow
def test_a_wide_summary_has_the_totals_of_all_partitions_or_none_from_the_reports(api, url, topic):
    def reported(path, **expected):
        def found():
            summary = api("GET", path)
            is_reported = summary["report_age_ms"] is not None
            return is_reported and summary.items() >= expected.items() and summary

        return wait_until(found)

    def check_age_until_it_grows(path, figure, before):
        """A figure that lacks the last record is at least as old as that record."""

        def has_grown():
            least_ms = 1000 * (time.monotonic() - acked_at)
            summary = api("GET", path)
            assert summary[figure] > before or summary["report_age_ms"] >= least_ms - 1
            return summary[figure] > before

        acked_at = time.monotonic()
        wait_until(has_grown)

    def totals_of(reports):
        return ReportedTotals([NodeTotals(reports, ActivityMeter(reports).activity(), 0)])

    group, queue, other = f"/v1/groups/{topic}", f"/v1/queues/{topic}/g", f"{topic}-b"
    with ToolAdmin(url) as admin:
        admin.create_topic(topic, partitions=102)
        for name, partition in ((topic, 0), (topic, 101), (other, 0)):
            produce(url, name, list("abc"), partition=partition)
        produce(url, topic, ["later"], partition=100, delay=3600)
        admin.reset_group(topic, "earliest", topics=[topic, other])
        admin.reset_group(topic, {(topic, 101): 1})
        _, dead = (
            api("POST", f"{queue}/take", {"timeout": 60, "lease": 600})["jobs"][0] for _ in range(2)
        )
        api("POST", f"{queue}/reject", {"ids": [dead["id"]]})
        assert api("GET", f"{group}/summary")["partition_count"] == 103

        with tailrace.Consumer(url, topic, group=topic) as consumer:
            wait_until(lambda: consumer.poll(0.05) or consumer.assignment())
            pages = [reported(f"{group}/summary?first={n}", lag=9) for n in (0, 100, 200)]
            whole = api("GET", group)
        assert [len(each["partitions"]) for each in pages] == [100, 3, 0]
        assert [row for each in pages for row in each["partitions"]] == whole["partitions"]
        assert [each["partition_count"] for each in pages[0]["members"]] == [102]
        counts = {"ready": 4, "delayed": 1, "in_flight": 1, "dead": 1}
        assert reported(f"{queue}/summary", **counts)["oldest_ready_ms"] > 0
        assert api("GET", queue).items() >= counts.items()

        raw = admin.reports()
        reports = BrokerReports(raw.front, raw.workers)
        topics = admin.metadata([topic, other]).topics
        assert totals_of(reports).lag(topic, topics) == 9
        (queue_id,) = {q.id for each in reports.workers for q in each.queues if q.topic == topic}
        known, remade = (wire.QueueInfo(topic, "g", queue_id + n, "", False) for n in (0, 1))
        assert totals_of(reports).shares(topics[0], known)
        assert totals_of(reports).shares(topics[0], remade) is None
        reports.workers[0].topics[topic].ranges.pop()
        assert totals_of(reports).lag(topic, topics) is None
        assert totals_of(reports).shares(topics[0], known) is None

        for path, figure, before in ((group, "lag", 9), (queue, "ready", 5)):
            produce(url, topic, ["d"], partition=0)
            check_age_until_it_grows(f"{path}/summary", figure, before)
        reported(f"{group}/summary", lag=11)

        admin.delete_topic(other)  # The reports still have it.
        assert api("GET", f"{group}/summary")["lag"] == 8
        api("DELETE", queue)
        assert api.refusal("GET", f"{queue}/summary") == (404, "unknown_queue")
        admin.delete_group(topic)
        assert api.refusal("GET", f"{group}/summary") == (404, "unknown_group")
        admin.delete_topic(topic)
