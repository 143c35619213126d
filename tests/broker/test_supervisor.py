import contextlib
import os
import signal
import subprocess

import msgpack
import psutil
import pytest

import tailrace
from tests.support import Raw, gone, info, produce, records, stopped, values, wait_until

pytestmark = pytest.mark.slow


def test_workers_are_pinned_and_the_router_is_not(serve):
    allowed = psutil.Process().cpu_affinity()
    assert len(info(serve(data="default").url).workers) == max(1, len(allowed) - 1)
    found = info(serve("--workers", 2).url)
    assert len({worker.cpu for worker in found.workers}) == min(2, len(allowed))
    for worker in found.workers:
        assert psutil.Process(worker.pid).cpu_affinity() == [worker.cpu]
    assert psutil.Process(found.router_pid).cpu_affinity() == allowed


def test_a_child_has_its_name_and_no_listener_of_anothers_and_does_not_load_numba(serve):
    listeners = (f"--set={each}_listen=127.0.0.1:0" for each in ("kafka", "http", "metrics"))
    served = serve("--workers", 1, *listeners)
    found = {}
    for child in served.children():
        ports = {each.laddr.port for each in child.net_connections() if each.status == "LISTEN"}
        found[child.cmdline()[0]] = ports
        assert not any("/numba/np/" in each.path for each in child.memory_maps())
    assert found == {
        "tailrace.workers": set(),
        **{
            f"tailrace.broker.{module}": {int(address.strip("/").rpartition(":")[2])}
            for module, address in (
                ("router", served.url),
                ("kafka", served.kafka),
                ("web", served.console),
            )
        },
    }


def test_signals_that_the_parent_ignores_spoil_no_restart_no_stop_and_no_failed_start(serve):
    ignoring = "env", "--ignore-signal=CHLD,TERM"
    served = serve("--workers", 1, prefix=ignoring)
    refused = serve("--workers", 1, "--set=http_listen=127.0.0.1:0", prefix=ignoring)
    assert refused.process.wait(60) == 1
    os.kill(info(served.url).workers[0].pid, signal.SIGKILL)
    wait_until(lambda: "worker 0 ended by Killed" in served.log)
    produce(served.url, "t", [b"v"])
    assert served.stop() == 0


@pytest.mark.parametrize("victim", ["worker 0", "worker 1", "router"])
def test_a_child_killed_under_load_is_restarted_and_no_ack_is_lost(serve, victim):
    url = serve("--workers", 2, "--set", "log_segment_bytes=200kB").url
    before, receipts = info(url), []
    pid = before.router_pid if victim == "router" else before.workers[int(victim[-1])].pid
    with tailrace.Admin(url) as admin, tailrace.Producer(url, buffer_bytes=500_000) as producer:
        admin.create_topic("t", partitions=4)
        for n in range(100_000):
            receipts.append(producer.send("t", b"%d" % n, key=b"%d" % (n % 64)))
            if n == 50_000:
                os.kill(pid, signal.SIGKILL)
    found = records(url, "t")
    stored = {(record.partition, record.offset): int(record.value) for record in found}
    acks = [receipt.result() for receipt in receipts]
    assert [stored[ack.partition, ack.offset] for ack in acks] == list(range(100_000))
    for partition in range(4):
        first_copies = list(dict.fromkeys(int(r.value) for r in found if r.partition == partition))
        assert first_copies == sorted(first_copies)
    after = info(url)
    assert pid not in [after.router_pid, *(worker.pid for worker in after.workers)]
    assert [psutil.Process(w.pid).cpu_affinity() for w in after.workers] == [
        [w.cpu] for w in before.workers
    ]


def test_requests_in_flight_at_a_dead_worker_fail_as_outcome_unknown(tailrace_broker):
    produce(tailrace_broker.url, "t", [b"v"])
    pid = info(tailrace_broker.url).workers[0].pid
    with Raw(tailrace_broker.url) as raw, stopped(pid):
        raw.send("produce", msgpack.packb([b"v"]), parts=[{"topic": "t", "partition": 0}])
        raw.call("ping")
        os.kill(pid, signal.SIGKILL)
        error = raw.receive()[1]["parts"][0]["error"]
    assert (error["code"], error["maybe_written"]) == ("outcome_unknown", True)


@pytest.mark.parametrize("by", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_answers_what_is_in_flight_and_exits_0(serve, by):
    broker = serve("--workers", 1)
    children = broker.children()
    with Raw(broker.url) as raw:
        raw.call("create_topic", topic="t")
        raw.call("create_topic", topic="quiet")
        sent = {
            raw.send(
                "fetch", parts=[{"topic": "quiet", "partition": 0, "offset": 0}], max_wait_ms=60_000
            )
        }
        with stopped(info(broker.url).workers[0].pid):
            for _ in range(20):
                sent.add(
                    raw.send(
                        "produce", msgpack.packb([b"v"]), parts=[{"topic": "t", "partition": 0}]
                    )
                )
            raw.call("ping")
            broker.process.send_signal(by)
            wait_until(lambda: raw.call("get_metadata").get("code") == "unavailable")
        replies = [raw.receive() for _ in sent]
    assert {request_id for request_id, _, _ in replies} == sent
    assert sorted(part["offset"] for _, body, _ in replies for part in body["parts"]) == list(
        range(20)
    )
    assert broker.process.wait(60) == 0
    assert all(map(gone, children))
    assert values(serve().url, "t") == [b"v"] * 20


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_further_signals_do_not_spoil_a_clean_stop(serve, number):
    process = serve("--workers", 1).process
    process.terminate()
    for _ in range(30_000):
        process.send_signal(number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(0.001)
            break
    assert process.returncode == 0


def test_no_child_outlives_a_killed_supervisor_even_a_stopped_one(serve):
    broker = serve("--workers", 2)
    children = broker.children()
    assert len(children) == 3
    with stopped(children[0].pid):
        broker.process.kill()
        wait_until(lambda: all(map(gone, children)))


@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("format", b"1000\n", "newer Tailrace"),
        ("catalog", b"noise", "catalog"),
        ("catalog", None, "missing"),
    ],
)
def test_a_directory_that_cannot_be_understood_is_refused_and_left_alone(
    tmp_path, name, content, says
):
    with tailrace.EmbeddedBroker(tmp_path) as broker:
        produce(broker.url, "t", [b"v"])
    path = tmp_path / name
    original = path.read_bytes()
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(tailrace.TailraceError, match=says):
        tailrace.EmbeddedBroker(tmp_path)
    path.write_bytes(original)
    with tailrace.EmbeddedBroker(tmp_path) as broker:
        assert values(broker.url, "t") == [b"v"]


def test_start_up_says_that_flush_is_relaxed_in_the_log_directory(serve, tmp_path):
    serve("--set", "log_flush_interval_messages=100", "--set", f"log_directory={tmp_path}/logs")
    assert "power cut can lose" in (tmp_path / "logs/tailrace.log").read_text()


def test_below_min_free_bytes_produce_is_refused():
    with tailrace.EmbeddedBroker(min_free_bytes="1000000TB") as broker:
        with pytest.raises(tailrace.DiskFullError, match="min_free_bytes"):
            produce(broker.url, "t", [b"v"])
        assert values(broker.url, "t") == []
