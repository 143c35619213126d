"""Java's and Go's clients, Streams and the console tools, all running across one fault."""

import contextlib
import re
import subprocess
import time
from pathlib import Path

import pytest

import tailrace
from loadtest import apache_kafka, servers
from tests.kafka.support import cluster_with_gateways
from tests.support import records, values, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

PROGRAMS = Path(__file__).with_name("programs")
LIBRARIES = ["franz-go", "franz-go-848", "sarama", "sarama-newest"]
PROTOCOLS = ["classic", "consumer"]
PARTITIONS, LINES, PATIENCE_SECONDS = 3, 30, 240
TOOLS = "org.apache.kafka.tools"


def stored(url, topic, **options):
    return values(url, topic, timeout=PATIENCE_SECONDS, **options)


class Programs:
    """Processes that run until their input ends. A failure shows what each has said."""

    def __init__(self, folder, bootstrap):
        self.folder, self.bootstrap, self._running = folder, bootstrap, {}

    def __enter__(self):
        return self

    def __exit__(self, kind, error, _):
        for name, process in self._running.items():
            process.kill()
            process.communicate()
            if error:
                said = (self.folder / f"{name}.err").read_text(errors="replace")
                error.add_note(f"{name} said: {said[-2000:]}")

    def start(self, name, command):
        with (
            (self.folder / f"{name}.out").open("wb") as out,
            (self.folder / f"{name}.err").open("wb") as err,
        ):
            self._running[name] = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=out, stderr=err
            )

    def printed(self, name):
        return (self.folder / f"{name}.out").read_bytes().split(b"\n")[:-1]

    def tell(self, name, lines):
        self._running[name].stdin.write(b"".join(line + b"\n" for line in lines))

    def until(self, condition, *arguments):
        def holds():
            assert not [name for name, each in self._running.items() if each.poll() is not None]
            return condition(*arguments)

        wait_until(holds, PATIENCE_SECONDS)

    def finish(self, name, last=b""):
        self._running[name].communicate(last, PATIENCE_SECONDS)
        assert self._running[name].returncode == 0, name
        del self._running[name]


class Relays:
    """Programs that send numbered lines to NAME-in, and copy that to NAME-out exactly once."""

    def __init__(self, programs, url, admin, names, feeders):
        self.programs, self.url, self.names, self.feeders = programs, url, names, feeders
        self.sent = []
        for name in names:
            for end in ("in", "out"):
                admin.create_topic(f"{name}-{end}", partitions=PARTITIONS)

    def feed(self):
        self.sent += (lines := [b"%d" % (len(self.sent) + n) for n in range(LINES)])
        for name in self.feeders:
            self.programs.tell(name, lines)

    def has_copied(self, name):
        return len(stored(self.url, f"{name}-out")) >= len(self.sent)

    def catch_up(self):
        for name in self.names:
            self.programs.until(self.has_copied, name)

    def finish(self):
        for name in self.feeders:
            self.programs.finish(name)
        expected = [self.sent[number::PARTITIONS] for number in range(PARTITIONS)]
        for name in self.names:
            for topic in (f"{name}-in", f"{name}-out"):
                found = [[] for _ in expected]
                for record in records(self.url, topic, timeout=PATIENCE_SECONDS):
                    found[record.partition].append(record.value)
                assert found == expected, topic
            with_aborted = stored(self.url, f"{name}-out", isolation="read_uncommitted")
            assert len(with_aborted) > len(self.sent), name


def go_clients(programs, url, admin):
    relays = Relays(programs, url, admin, LIBRARIES, LIBRARIES)
    for name in LIBRARIES:
        programs.start(name, [servers.go_program(PROGRAMS / "go"), name, programs.bootstrap, name])
    return relays


def java_clients(programs, url, admin):
    def start(name, source, *arguments):
        command = apache_kafka.client_command(
            str(PROGRAMS / source), programs.bootstrap, *arguments
        )
        programs.start(name, command)

    relays = Relays(programs, url, admin, PROTOCOLS, ["feed"])
    start("feed", "Feed.java")
    for name in PROTOCOLS:
        start(name, "Pipeline.java", name, name, name)
    return relays


class Streams:
    """Each round brings a new price, and orders at the times of all prices so far."""

    def __init__(self, programs, url, admin):
        self.programs, self.url = programs, url
        self.first_ms, self.prices, self.expected = int(time.time() * 1000) - 60_000, [], []
        for topic in ("prices", "orders", "priced"):
            admin.create_topic(topic)
        source, state = str(PROGRAMS / "Versions.java"), programs.folder / "state"
        command = apache_kafka.client_command(
            source, programs.bootstrap, state, jar=servers.STREAMS_JAR
        )
        programs.start("streams", command)

    def feed(self):
        """The orders leave out the new price, which Streams may not have read by then."""
        times_ms = [self.first_ms + 1000 * turn for turn in range(len(self.prices) + 1)]
        with tailrace.Producer(self.url, delivery_timeout=PATIENCE_SECONDS) as producer:
            for price, time_ms in zip(self.prices, times_ms, strict=False):
                order = b"%d" % len(self.expected)
                producer.send("orders", order, key=b"tea", timestamp_ms=time_ms)
                self.expected.append(order + b" at " + price)
            self.prices.append(b"%d" % (10 + len(self.prices)))
            producer.send("prices", self.prices[-1], key=b"tea", timestamp_ms=times_ms[-1])

    def _has_all(self):
        with contextlib.suppress(tailrace.UnknownTopicError):
            has_price = self.prices[-1] in stored(self.url, "versions-copy-changelog")
            return has_price and len(stored(self.url, "priced")) >= len(self.expected)

    def catch_up(self):
        self.programs.until(self._has_all)

    def finish(self):
        self.programs.finish("streams")
        assert stored(self.url, "priced") == self.expected


class Console:
    """The console producer and consumer. The consumer may print a record twice."""

    def __init__(self, programs, url, admin):
        self.programs, self.url, self.sent = programs, url, []
        admin.create_topic("console", partitions=PARTITIONS)
        patient = "--message-send-max-retries=10000", "--request-timeout-ms=30000"
        programs.start("writer", self._command("ConsoleProducer", *patient, "--timeout=5"))
        reading = "--group=console", "--from-beginning"
        programs.start("reader", self._command("consumer.ConsoleConsumer", *reading))

    def _command(self, tool, *arguments):
        where = f"--bootstrap-server={self.programs.bootstrap}", "--topic=console"
        return apache_kafka.client_command(f"{TOOLS}.{tool}", *where, *arguments)

    def _ask(self, tool, *arguments):
        where = f"--bootstrap-server={self.programs.bootstrap}"
        return apache_kafka.run_tool(f"{TOOLS}.{tool}", where, "--describe", *arguments)

    def feed(self):
        self.sent += (lines := [b"%d" % (len(self.sent) + n) for n in range(LINES)])
        self.programs.tell("writer", lines)

    def catch_up(self):
        self.programs.until(lambda: set(self.programs.printed("reader")) >= set(self.sent))

    def finish(self):
        self.programs.finish("writer")
        assert sorted(stored(self.url, "console")) == sorted(self.sent)
        self.programs.until(self._shows_survivors_as_leaders)
        self.programs.until(self._shows_the_group)

    def _shows_survivors_as_leaders(self):
        shown = self._ask("TopicCommand", "--topic=console")
        return len(re.findall(r"Leader: [23]\s", shown)) == PARTITIONS

    def _shows_the_group(self):
        patience = f"--timeout={PATIENCE_SECONDS * 1000}"
        shown = self._ask("consumer.group.ConsumerGroupCommand", "--group=console", patience)
        return len(re.findall(r"^console +console +\d", shown, re.MULTILINE)) == PARTITIONS


def run_through(fault, kinds, programs, url, admin):
    parties = [kind(programs, url, admin) for kind in kinds]
    for event in (None, fault, None):
        for party in parties:
            party.feed()
        if event:
            event()
        for party in parties:
            party.catch_up()
    for party in parties:
        party.finish()
    wait_until(lambda: not any(n.endswith(("-before", "-after")) for n in admin.list_topics()))


@pytest.fixture(autouse=True)
def _built(need):
    """A build beside the brokers would starve them."""
    need("go")
    try:
        servers.go_program(PROGRAMS / "go")
    except servers.MissingServerError as missing:
        pytest.skip(str(missing))


def test_go_clients_lose_and_repeat_nothing_through_a_kill_of_a_single_node(tmp_path):
    """test_java.py has the Java clients on a single node."""
    with (
        tailrace.EmbeddedBroker(workers=1) as broker,
        tailrace.Admin(broker.url, timeout=PATIENCE_SECONDS) as admin,
        Programs(tmp_path, broker.bootstrap_servers) as programs,
    ):
        run_through(lambda: broker.restart(kill=True), [go_clients], programs, broker.url, admin)


def test_clients_streams_and_tools_lose_and_repeat_nothing_through_a_failover(tmp_path, need):
    def fail_over():
        cluster.nodes[1].kill()  # It is the controller, and the first of the bootstrap servers.
        cluster.await_settled(repaired=False)

    for program in ("etcd", "java", servers.KAFKA_JAR, servers.STREAMS_JAR):
        need(program)
    with contextlib.ExitStack() as stack:
        cluster, addresses = cluster_with_gateways(tmp_path, stack)
        admin = stack.enter_context(cluster.admin())
        programs = stack.enter_context(Programs(tmp_path, ",".join(addresses)))
        kinds = [Streams, Console, java_clients, go_clients]
        run_through(fail_over, kinds, programs, cluster.url, admin)
    assert not any("Traceback" in node.log for node in cluster.nodes.values())
