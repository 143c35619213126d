"""Celery on Tailrace, with real workers. Their leases outlast every test, so none is waited out."""

import re
import time
import uuid
from datetime import UTC, datetime, timedelta

import kombu
import pytest
from kombu.exceptions import OperationalError

import tailrace
from loadtest import servers
from tailrace.celery.clients import shared_clients
from tailrace.celery.options import parse_options
from tailrace.celery.topics import queue_topic
from tests.adapters.celery_app import ODD_QUEUES, make_app
from tests.adapters.support import Site
from tests.backup.support import restoring_afterwards
from tests.support import cli, wait_until

pytestmark = pytest.mark.slow

POOLS = ["prefork", "threads"]
ALONE = "--without-mingle", "--without-gossip"


class CelerySite(Site):
    group = "celery"

    def __init__(self, url, folder):
        super().__init__(url, folder)
        self.app = make_app(url, self.prefix, folder)

    def start(self, name, pool, queues, *more):
        worker = "worker", "-n", f"{name}@test", "-P", pool, "-c", "2", "-Q", ",".join(queues)
        return self.spawn("celery", "-A", "tests.adapters.celery_app", *worker, "-l", "info", *more)

    def await_workers(self, *names):
        for name in names:
            self.await_notes(f"{name}@test")

    def send(self, task, *arguments, **options):
        return self.app.tasks[task].apply_async(arguments, **options)

    def ping(self, *names):
        replies = self.app.control.ping([f"{name}@test" for name in names], timeout=60)
        return sorted(name for reply in replies for name in reply)

    def __exit__(self, *_):
        super().__exit__()
        self.app.close()


@pytest.fixture(scope="module")
def site(shared_broker, tmp_path_factory):
    """A worker of each pool. Each has a queue that is named after its pool, and shares others."""
    with CelerySite(shared_broker.url, tmp_path_factory.mktemp("celery")) as site:
        site.start("prefork", "prefork", ["prefork", "celery", "everyone", "eu", "paid"], "-E")
        site.start("threads", "threads", ["threads", "celery", "everyone", *ODD_QUEUES], "-E")
        site.await_workers(*POOLS)
        yield site


@pytest.fixture
def own_site(url, tmp_path):
    with CelerySite(url, tmp_path) as site:
        yield site


@pytest.fixture
def name(topic):
    return topic


def test_each_task_runs_once(site, name):
    for value in range(200):
        site.send("mark", name, value)
    site.await_counts("celery")
    assert sorted(note["value"] for note in site.await_notes(name, 200)) == list(range(200))


@pytest.mark.parametrize("pool", POOLS)
def test_results_come_back_over_rpc(site, pool):
    waited, polled = site.send("add", 1, 2, queue=pool), site.send("add", 3, 4, queue=pool)
    wait_until(polled.ready)
    assert (waited.get(timeout=60), polled.get(timeout=60)) == (3, 7)


@pytest.mark.parametrize("pool", POOLS)
def test_a_task_publishes_tasks(site, pool, name):
    site.send("fan_out", name, 20, pool, queue=pool)
    assert sorted(note["value"] for note in site.await_notes(name, 20)) == list(range(20))


@pytest.mark.parametrize("pool", POOLS)
def test_the_broker_holds_a_task_until_its_eta(site, pool, name):
    eta = datetime.now(UTC) + timedelta(seconds=0.5)
    site.send("mark", f"{name}-far", queue=pool, countdown=3600)
    site.send("mark", name, queue=pool, eta=eta)
    site.send("mark", name, queue=pool, eta=eta.replace(tzinfo=None))
    assert all(note["at"] >= eta.timestamp() for note in site.await_notes(name, 2))
    site.await_counts(pool, delayed=1)
    inspect = site.app.control.inspect([f"{pool}@test"], timeout=60)
    assert inspect.scheduled() == {f"{pool}@test": []}
    with site.app.connection() as connection:
        assert connection.default_channel.queue_purge(pool) == 1
    assert len(site.notes(name)) == 2


@pytest.mark.parametrize("pool", POOLS)
def test_a_task_retries_itself_more_often_than_max_attempts(site, pool, name):
    site.send("flaky", name, 7, queue=pool)
    site.await_notes(name, 8)
    site.await_counts(pool)
    assert len(site.notes(name)) == 8


def test_a_requeued_task_runs_again_and_a_rejected_one_is_a_dead_letter(site, name):
    site.send("refuse", f"{name}-rejected", False, queue="paid")
    site.await_counts("paid", dead=1)
    site.send("refuse", name, True, queue="paid")
    site.await_counts("paid", dead=2)
    assert [note["redelivered"] for note in site.notes(name)] == [False] + 4 * [True]
    assert [each["tailrace-attempts"] for each in site.dead_letters("paid")] == [b"1", b"5"]
    assert re.search(r"refuse\[.*\] becomes a dead letter, in attempt 5", site.log())


def test_what_a_worker_cannot_read_is_logged_and_kept_as_a_dead_letter(site, name):
    with tailrace.Producer(site.url) as producer:
        producer.send(f"{site.prefix}.eu", b"from elsewhere")
    with site.app.producer_or_acquire() as producer:
        headers = {"task": "mark", "id": "broken"}
        producer.publish(b"{", "eu", content_type="application/json", headers=headers)
    site.app.send_task("unregistered", queue="eu", ignore_result=True)
    site.await_counts("eu", dead=3)
    errors = b" ".join(each["tailrace-error"] for each in site.dead_letters("eu"))
    assert all(each in errors for each in (b"no valid 'kombu' header", b"DecodeError", b"rejected"))
    assert "has no valid 'kombu' header" in site.log()


def test_a_pool_process_that_dies_is_replaced_and_its_task_runs_again(site, name):
    site.send("die_once", name, queue="prefork")
    first, second = site.await_notes(name, 2)
    assert first["pid"] != second["pid"]
    site.await_counts("prefork")


def test_a_publisher_routes_by_the_bindings_that_workers_have_declared(site, name):
    for key in ("order.eu", "order.eu.paid", "order.us.paid"):
        site.send("mark", name, exchange="orders", routing_key=key)
    keys = sorted(note["routing_key"] for note in site.await_notes(name, 4))
    assert keys == ["order.eu", "order.eu.paid", "order.eu.paid", "order.us.paid"]
    with pytest.raises(OperationalError, match="no queue is bound"):
        site.send("mark", name, exchange="orders", routing_key="order.us.sent")


def test_a_broadcast_task_runs_on_every_worker(site, name):
    site.send("mark", name, exchange="everyone", routing_key="any")
    workers = sorted(note["worker"] for note in site.await_notes(name, 2))
    assert workers == ["prefork@test", "threads@test"]


def test_queues_whose_names_are_no_topic_names_stay_apart(site, name):
    for queue in ODD_QUEUES:
        site.send("mark", name, queue=queue)
    keys = [note["routing_key"] for note in site.await_notes(name, len(ODD_QUEUES))]
    assert sorted(keys) == sorted(ODD_QUEUES)
    topics = {queue_topic(site.prefix, queue) for queue in ODD_QUEUES}
    assert len(topics) == len(ODD_QUEUES)
    assert {(topic, "celery") for topic in topics} <= set(site.admin.list_queues())
    assert f"{site.prefix}.celery.celery.dead" not in topics


def test_a_revoke_holds_although_no_worker_has_heard_it(own_site, name):
    site = own_site
    ready, delayed = site.send("mark", name, "ready"), site.send("mark", name, "due", countdown=1)
    site.send("mark", name, "other")
    site.app.tasks["mark"].si(name, "stamped").stamp(batch="7").apply_async()
    ready.revoke()
    site.app.control.revoke_by_stamped_headers({"batch": ["6", "7"]})
    site.app.control.revoke([delayed.id, "own"])
    site.send("mark", name, "own", task_id="own")
    with tailrace.Producer(site.url) as producer:
        day_ago = int(time.time() - 86_400) * 1000
        for task_id in "reused", (step := str(uuid.uuid4())):
            producer.send(f"{site.prefix}._revokes", b"", key=f'"{task_id}"', timestamp_ms=day_ago)
    site.send("mark", name, "a chain's step", task_id=step)
    site.send("mark", name, "sent after the revoke", task_id="reused")
    site.start("late", "solo", ["celery"], *ALONE)
    site.await_notes(name, 2)
    site.await_counts("celery")
    assert [note["value"] for note in site.notes(name)] == ["other", "sent after the revoke"]
    wait_until(lambda: site.log().count("Discarding revoked task") == 5)


def test_a_worker_outlasts_a_restore_that_takes_a_revoke_back(tmp_path, name):
    with (
        tailrace.EmbeddedBroker(tmp_path / "data", workers=1) as broker,
        CelerySite(broker.url, tmp_path) as site,
    ):
        site.start("only", "solo", ["celery"], *ALONE)
        site.send("mark", name)
        site.await_notes(name)
        with restoring_afterwards(broker, tmp_path / "backup", "other", [b""]):
            site.app.control.revoke("forgotten")
            (
                table := shared_clients(parse_options([site.app.conf.broker_url], {})).revokes
            ).refresh()
        wait_until(lambda: table.refresh() or not table._times_ms)
        site.send("mark", name)
        site.await_notes(name, 2)


def test_a_worker_is_told_to_take_a_queue_to_revoke_and_to_leave_the_queue(site, name):
    control, to = site.app.control, {"destination": ["threads@test"], "reply": True, "timeout": 60}
    control.revoke(site.send("mark", name, "revoked", queue="extra").id, **to)
    for value in range(2):
        site.send("mark", name, value, queue="extra")
        site.await_counts("extra", ready=2 - value)
        control.add_consumer("extra", **to)
        site.await_counts("extra")
        control.cancel_consumer("extra", **to)
    assert [note["value"] for note in site.await_notes(name, 2)] == [0, 1]


def test_events_and_replies_need_no_topic_of_their_own(site, name):
    def on_event(event):
        if event.get("uuid") == task_id:
            seen.append(event["type"])
        receiver.should_stop = "task-succeeded" in seen

    def send(*_, **__):
        site.send("mark", name, task_id=task_id, queue="prefork")

    def topics():
        return {each for each in site.admin.list_topics() if each.startswith(site.prefix)}

    assert site.ping(*POOLS) == ["prefork@test", "threads@test"]
    before = topics()
    for task_id in ("first", "second"):  # noqa: B007  The callbacks read it.
        seen = []
        with site.app.connection() as connection:
            receiver = site.app.events.Receiver(connection, handlers={"*": on_event})
            receiver.on_consume_ready = send
            receiver.capture(timeout=60)
        assert seen == ["task-received", "task-started", "task-succeeded"]
        assert site.ping("threads") == ["threads@test"]
    assert topics() == before
    settings = [site.admin.describe_topic(each).settings for each in before]
    sizes = [s["ephemeral_buffer_bytes"] for s in settings if s["cleanup_policy"] == "ephemeral"]
    assert sizes == 3 * [4 << 20]


def test_a_killed_workers_task_goes_to_another_without_waiting_for_its_lease(site, name):
    worker = site.start("doomed", "prefork", ["moving"], *ALONE)
    site.send("hold", name, queue="moving")
    site.await_notes(name)
    site.app.control.add_consumer("moving", destination=["threads@test"], reply=True, timeout=60)
    site.kill(worker)
    runs = [(note["worker"], note["redelivered"]) for note in site.await_notes(name, 2)]
    assert runs == [("doomed@test", False), ("threads@test", True)]
    site.open_gate(name)
    site.await_counts("moving")


@pytest.mark.parametrize("pool", POOLS)
def test_a_warm_shutdown_ends_running_tasks_and_uses_no_attempt_of_the_others(own_site, pool):
    site = own_site
    for queue in 10 * ["a", "b"]:
        site.send("hold", "held", queue=queue, countdown=0.001)
    worker = site.start("leaving", pool, ["a", "b"], *ALONE)
    site.await_notes("held", 2)
    assert site.ping("leaving")
    # That is the prefetch count, which Celery asks to raise for each task with an ETA.
    wait_until(lambda: site.counts("a")[2] + site.counts("b")[2] == 8)
    worker.terminate()
    wait_until(lambda: "Warm shutdown" in site.log())
    site.open_gate("held")
    assert worker.wait(60) == 0
    assert site.attempts("a") + site.attempts("b") == (20 - len(site.notes("held"))) * [1]


def test_a_worker_stops_and_says_why_if_its_queue_is_deleted(own_site):
    worker = own_site.start("orphan", "solo", ["gone"], *ALONE)
    own_site.await_workers("orphan")
    own_site.admin.delete_topic(f"{own_site.prefix}.gone")
    assert worker.wait(60) != 0
    assert re.search("Unknown(Topic|Queue)Error", own_site.log())


def test_a_worker_and_its_running_task_outlast_a_crash_of_the_broker(tmp_path):
    with tailrace.EmbeddedBroker(workers=1) as broker, CelerySite(broker.url, tmp_path) as site:
        site.start("steady", "prefork", ["celery"], "--without-mingle")
        site.send("hold", "held")
        site.await_notes("held")
        site.send("mark", "stored", queue="unserved")
        site.send("mark", "delayed", countdown=3600)
        broker.restart(kill=True)
        site.send("fan_out", "after", 3, "celery")
        site.await_notes("after", 3)
        site.open_gate("held")
        site.await_counts("celery", delayed=1)
        assert site.counts("unserved") == (1, 0, 0, 0)
        assert site.ping("steady") == ["steady@test"]
        assert "Connection to broker lost" not in site.log()


# Without a worker


def test_purge_drops_ready_and_delayed_tasks(own_site):
    assert own_site.app.control.purge() == 0
    own_site.send("mark", "ready")
    own_site.send("mark", "delayed", countdown=3600)
    assert own_site.app.control.purge() == 2
    assert own_site.counts("celery") == (0, 0, 0, 0)


def test_a_busy_queue_does_not_starve_another_and_the_prefetch_count_holds(own_site):
    got = []
    with own_site.app.connection() as connection:
        queues = [kombu.Queue("a"), kombu.Queue("b")]
        producer = connection.Producer()
        for queue in 100 * "a" + 5 * "b":
            producer.publish(queue, routing_key=queue)
        with connection.Consumer(queues, on_message=got.append, prefetch_count=1):
            while sum(message.payload == "b" for message in got) < 5:
                connection.drain_events(timeout=60)
                with pytest.raises(TimeoutError):
                    connection.drain_events(timeout=0.01)
                got[-1].ack()
    assert len(got) < 100
    assert not any(message.delivery_info["redelivered"] for message in got)


def test_removed_tasks_are_logged_and_the_queue_goes_on(own_site, caplog):
    with own_site.app.connection() as connection, connection.SimpleQueue("q") as queue:
        for value in range(3):
            queue.put(value)
        own_site.admin.delete_records(f"{own_site.prefix}.q", 0, 2)
        assert queue.get(timeout=60).payload == 2
    assert "tasks were removed before they ran" in caplog.text


def test_a_publish_raises_if_no_broker_answers(tmp_path):
    app = make_app(f"tcp://127.0.0.1:{servers.free_port()}", "p", tmp_path, max_retries=0)
    app.conf.broker_connection_timeout = 0.1
    with app, pytest.raises(OperationalError, match=r"127\.0\.0\.1"):
        app.tasks["mark"].apply_async(["never"], retry=False)


@pytest.mark.parametrize("form", ["tailrace://{},{}/{}", "tailrace://{};tailrace://{}/{}"])
def test_a_url_may_list_a_node_that_is_down(own_site, form):
    nodes = f"127.0.0.1:{servers.free_port()}", own_site.url.removeprefix("tcp://")
    own_site.app.conf.broker_url = form.format(*nodes, own_site.prefix)
    own_site.app.conf.broker_connection_timeout = 60
    own_site.send("mark", "stored")
    assert own_site.counts("celery") == (1, 0, 0, 0)
    assert "tailrace://" in own_site.app.bugreport()


def test_options_come_from_the_url_and_from_transport_options():
    url = "tailrace://a,[::1],b:1/shop?key_file=%2Fkey&lease=5&timeout=1"
    options = parse_options([url], {"timeout": 2, "broker_key_file": "b.key", "max_retries": 3})
    assert options.urls == ("tcp://a:5570", "tcp://[::1]:5570", "tcp://b:1")
    assert (options.prefix, options.lease, options.timeout) == ("shop", 5, 2)
    assert options.keys == {"key_file": "/key", "broker_key_file": "b.key"}
    for rest, cause in (("?leas=5", "unknown"), ("?lease=long", "a number"), ("/a.b", "prefix")):
        with pytest.raises(tailrace.InvalidArgumentError, match=cause):
            parse_options([f"tailrace://a{rest}"], {})


def test_keys_in_the_url_are_used_and_a_refusal_says_why(serve, tmp_path):
    rights = "--produce", "p.*", "--consume", "p.*", "--admin", "p._*", "--groups", "celery"
    cli("keys", "new", "broker", cwd=tmp_path, check=True)
    cli("keys", "new", "stranger", cwd=tmp_path, check=True)
    allowed = cli("keys", "new", "shop", *rights, cwd=tmp_path, check=True).stdout
    (tmp_path / "allowed.toml").write_bytes(allowed)
    served = serve(
        f"--set=secret_key_file={tmp_path}/broker.key_secret",
        f"--set=allow_list_file={tmp_path}/allowed.toml",
    )
    url = f"{served.url.replace('tcp', 'tailrace', 1)}/p?broker_key_file={tmp_path}/broker.key"
    with kombu.Connection(f"{url}&key_file={tmp_path}/shop.key_secret") as connection:
        queue = connection.SimpleQueue("q")
        queue.put("hello")
        assert queue.get(timeout=60).payload == "hello"
    with (
        kombu.Connection(f"{url}&key_file={tmp_path}/stranger.key_secret") as connection,
        pytest.raises(tailrace.AuthenticationError),
    ):
        connection.connect()
