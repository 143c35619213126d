"""Jobs, and what `Admin` does, over HTTP."""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import tailrace
from tailrace._protocol.wire import QueueInfo
from tailrace._tools import Target
from tailrace.broker.web.reading import Access
from tailrace.broker.web.taking import JobId, JobSource
from tests.support import produce, values, wait_until


def ids(jobs):
    return {"ids": [each["id"] for each in jobs]}


def test_every_described_call_is_served_as_described(api, admin, url, topic):
    name = "a/b <é>"
    own, group, queue = (
        f"/v1/topics/{topic}",
        f"/v1/groups/{quote(topic + name, '')}",
        f"/v1/queues/{topic}/g",
    )
    api("POST", "/v1/topics", {"name": topic, "settings": {"retention_ms": "2h"}})
    api("PATCH", own, {"partitions": 2, "settings": {"cleanup_policy": "compact"}})
    assert {"name": topic, "partitions": 2, "cleanup_policy": "compact"} in api(
        "GET", "/v1/topics"
    )["topics"]
    for key in "aabcdefg":
        api("POST", f"{own}/records?key={key}&partition=1", key.encode())
    api("POST", f"{own}/compact")
    api("DELETE", f"{own}/records?partition=1&before=2")
    assert api.values(topic) == list("bcdefg")
    found = api("GET", f"{own}?partition=1")
    assert (
        found["partition_count"],
        found["partitions"][0]["start_offset"],
        found["settings"]["retention_ms"],
    ) == (2, 2, 7_200_000)

    api("POST", f"{group}/reset", {"to": "earliest", "topics": [topic]})
    assert (
        api("POST", f"{group}/reset", {"to": "latest", "dry_run": True})["offsets"][1]["offset"]
        == 8
    )
    assert [each["lag"] for each in api("GET", group)["partitions"]] == [0, 6]
    assert api("GET", f"{group}/summary")["lag"] == 6
    assert topic + name in api("GET", "/v1/groups")["groups"]
    api("DELETE", group)
    assert api.refusal("GET", group) == (404, "unknown_group")

    done, again, dead, kept = api("POST", f"{queue}/take", {"max_jobs": 4, "timeout": 30})["jobs"]
    api("POST", f"{queue}/ack", ids([done]))
    api("POST", f"{queue}/retry", ids([again]) | {"delay": 600})
    api("POST", f"{queue}/reject", ids([dead]) | {"error": "no such user"})
    api("POST", f"{queue}/renew", ids([kept]))
    assert {"topic": topic, "group": "g"} in api("GET", "/v1/queues")["queues"]
    assert [api("GET", queue)[each] for each in ("ready", "delayed", "in_flight", "dead")] == [
        2,
        1,
        1,
        1,
    ]
    assert api("GET", f"{queue}/summary").items() >= {"ready": 2, "report_age_ms": None}.items()
    (letter,) = api("GET", f"{queue}/dead")["records"]
    assert (letter["value"], dict(letter["headers"])["tailrace-error"]) == ("d", "no such user")
    assert api("POST", f"{queue}/redrive") == {"count": 1}
    assert api("POST", f"{queue}/purge") == {"count": 4}

    assert api("GET", "/v1/cluster")["cluster"] is None
    wait_until(
        lambda: topic in api("GET", "/v1/cluster/activity")["nodes"][0]["activity"]["topics"]
    )
    api("DELETE", queue)
    api("DELETE", own)
    assert topic not in admin.list_topics()
    assert api.called == {
        op["operationId"] for path in api.description["paths"].values() for op in path.values()
    }


def test_errors_are_json_with_the_brokers_codes(api, admin, topic):
    admin.create_topic(topic, max_message_bytes=2000)
    for wanted, request in {
        (404, "unknown_topic"): ("GET", "/v1/topics/no-such-topic/records"),
        (400, "invalid_topic"): ("POST", "/v1/topics/..%2Fetc/records", b"x"),
        (409, "topic_exists"): ("POST", "/v1/topics", {"name": topic}),
        (400, "invalid_setting"): ("PATCH", f"/v1/topics/{topic}", {"settings": {"colour": 1}}),
        (400, "invalid_argument"): ("POST", "/v1/topics", b"[" * 100_000),
        (413, "record_too_large"): ("POST", f"/v1/topics/{topic}/records", bytes(5000)),
        (404, "unknown_partition"): ("POST", f"/v1/topics/{topic}/records?partition=3", b"x"),
        (404, "unknown_queue"): (
            "POST",
            f"/v1/queues/{topic}/g/ack",
            {"ids": ["1.1.100.1.0.0.1.0"]},
        ),
        (404, "not_found"): ("GET", "/static/../app.py"),
        (405, "method_not_allowed"): ("PUT", "/v1/topics"),
    }.items():
        assert api.refusal(*request) == wanted
    assert api("POST", f"/v1/topics/{topic}/records", b"x")["offset"] == 0


def test_a_job_whose_lease_runs_out_goes_to_another_worker(api, url, topic):
    queue = f"/v1/queues/{topic}/g"
    produce(url, topic, ["a"])
    first = api("POST", f"{queue}/take", {"lease": 0.1})["jobs"]
    second = api("POST", f"{queue}/take", {"timeout": 60})["jobs"]
    assert [(each["value"], each["attempt"]) for each in first + second] == [("a", 1), ("a", 2)]
    for call in ("ack", "renew", "retry", "reject"):
        assert api.refusal("POST", f"{queue}/{call}", ids(first)) == (409, "lease_lost")
    for odd in ("", "1.2", second[0]["id"].replace(".30000.", ".1.")):
        assert api.refusal("POST", f"{queue}/ack", {"ids": [odd]})[0] == 400
    for _ in range(2):  # A client may repeat an ack whose answer it has missed.
        api("POST", f"{queue}/ack", ids(second))
    assert api("POST", f"{queue}/take")["jobs"] == []


def test_an_id_from_a_history_that_the_log_has_lost_settles_nothing(api, url, topic):
    queue = f"/v1/queues/{topic}/g"
    produce(url, topic, ["a"])
    (job,) = api("POST", f"{queue}/take")["jobs"]
    lost = JobId.parse(job["id"])._replace(epoch=1)
    assert api.refusal("POST", f"{queue}/ack", {"ids": [str(lost)]}) == (409, "lease_lost")
    api("POST", f"{queue}/renew", ids([job]))


def test_takes_on_other_terms_never_share_a_member():
    source, queue = (
        JobSource(Access(Target("tcp://127.0.0.1:1", {}))),
        QueueInfo("t", "g", 1, "d", False),
    )
    short, long = (
        {source._next_member(queue, ms, 5).id for _ in range(3000)} for ms in (100, 600_000)
    )
    assert (len(short), len(long), short & long) == (1024, 1024, set())


def test_many_waiting_workers_each_get_a_job_of_their_own(api, admin, url, topic):
    admin.create_topic(topic, partitions=4)
    assert api("POST", f"/v1/queues/{topic}/g/take") == {"jobs": [], "gaps": []}
    with ThreadPoolExecutor(24) as pool:
        waits = [
            pool.submit(api, "POST", f"/v1/queues/{topic}/g/take", {"timeout": 60, "lease": 600})
            for _ in range(24)
        ]
        for number in range(24):
            produce(url, topic, [str(number)], partition=number % 4)
        assert sorted(int(job["value"]) for each in waits for job in each.result()["jobs"]) == list(
            range(24)
        )


def test_a_gap_among_jobs_is_reported_until_it_is_acked(api, admin, url, topic):
    queue = f"/v1/queues/{topic}/g"
    api("POST", f"{queue}/take")
    produce(url, topic, ["gone"])
    admin.delete_records(topic, 0, 1)
    for _ in range(2):
        (gap,) = api("POST", f"{queue}/take", {"lease": 0.1, "timeout": 60})["gaps"]
    assert (gap["first_offset"], gap["last_offset"], gap["reason"]) == (0, 0, "trimmed")
    api("POST", f"{queue}/ack", ids([gap]))
    assert api("POST", f"{queue}/take", {"timeout": 0.5}) == {"jobs": [], "gaps": []}


def test_one_dead_letter_is_redriven_once_and_the_others_stay(api, admin, url, topic):
    def letters():
        return [each["value"] for each in api("GET", f"/v1/queues/{topic}/g/dead")["records"]]

    produce(url, topic, list("abc"))
    for group in ("other", "g"):
        with tailrace.Queue(url, topic, group=group, dead_letter=f"{topic}-dead") as queue:
            for job in queue.take(max_jobs=3, timeout=60):
                job.reject()
    assert [admin.redrive(topic, "g", offset=n) for n in (4, 4, 0, 99)] == [1, 0, 0, 0]
    assert (letters(), admin.describe_queue(topic, "g").dead) == (["c", "a"], 2)
    with tailrace.Queue(url, topic, group="g") as queue:
        (job,) = queue.take(max_jobs=3, timeout=60)
        assert (job.value, job.attempt) == (b"b", 1)
        job.ack()
    assert admin.redrive(topic, "g") == 2
    assert (letters(), admin.describe_queue(topic, "g").ready) == ([], 2)
    assert len(values(url, f"{topic}-dead")) == 6
    assert admin.describe_queue(topic, "other").dead == 3
