"""`tailrace copy`. Here Kafka's end is a gateway; test_moving.py has a real Kafka."""

import contextlib
import random
import re
import signal
import subprocess
import time

import confluent_kafka
import pytest
from kafka import KafkaProducer

import tailrace
from tailrace._protocol.limits import MAX_RECORD_BYTES
from tailrace._tools import KeyFiles, Target
from tailrace.broker.transfer import progress, transfer
from tailrace.broker.transfer.ends import CopyError
from tailrace.broker.transfer.kafka_end import KafkaEnd
from tailrace.broker.transfer.tailrace_end import TailraceEnd
from tests.broker.test_cli import on_a_terminal
from tests.support import TAILRACE, cli, produce, records, values, wait_until


@pytest.fixture(scope="module")
def other():
    with tailrace.EmbeddedBroker(workers=1) as broker:
        yield broker


@pytest.fixture(params=["tcp to tcp", "kafka to tcp", "tcp to kafka"])
def ends(request, shared_broker, other):
    kinds, brokers = request.param.split(" to "), (shared_broker, other)
    return [
        broker.url if kind == "tcp" else f"kafka://{broker.bootstrap_servers}"
        for kind, broker in zip(kinds, brokers, strict=True)
    ]


def contents(url, topic):
    found = records(url, topic)
    rows = [(r.partition, r.offset, r.key, r.value, r.headers, r.timestamp_ms) for r in found]
    return [(partition, *rest) for partition, _, *rest in sorted(rows, key=lambda row: row[:2])]


def opened_end(url):
    scheme, address = url.split("://")
    return KafkaEnd(address, {}) if scheme == "kafka" else TailraceEnd(Target(url, KeyFiles()))


def copy_here(ends, topic=None, *, groups=False):
    """Copy in this process, which saves the command's start. Return its status and warnings."""
    said, patterns = [], [re.compile(topic)] if topic else []
    with contextlib.ExitStack() as stack:
        opened = [stack.enter_context(contextlib.closing(opened_end(each))) for each in ends]
        run = transfer.Transfer(*opened, patterns, groups, False, said.append, lambda *_: None)
        run.run()
    return int(run.has_failed), "\n".join(said)


@contextlib.contextmanager
def following(*arguments):
    command = [TAILRACE, "copy", "--follow", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()
            print(process.stderr.read())


@pytest.mark.slow
def test_records_configs_and_groups_arrive_and_a_second_run_adds_only_what_is_new(
    url, admin, other, ends, topic
):
    admin.create_topic(topic, partitions=2, retention_ms=-1, message_timestamp_type="CreateTime")
    with tailrace.Producer(url, transactional_id=topic) as producer:
        for turn in range(4):
            with contextlib.suppress(KeyError), producer.transaction():
                headers = [("a", b"\xff"), ("a", None)]
                producer.send_many(
                    topic, [b"%d" % turn, b"", None], keys=[b"k", None, b""], partition=0
                )
                producer.send(topic, b"h", headers=headers, timestamp_ms=5, partition=1).result()
                if turn == 1:
                    raise KeyError
    with tailrace.Consumer(url, assign={topic: [0]}) as consumer:
        fifth = list(consumer.read_to_end())[4]
    admin.reset_group(topic, {(topic, 0): fifth.offset, (topic, 1): "latest"})
    arguments = "copy", *ends, f"--topic={topic}", "--groups"
    assert b"Records copied: 12;" in cli(*arguments, check=True).stderr
    produce(url, topic, [b"new"], partition=0)
    assert b"Records copied: 1;" in cli(*arguments, check=True).stderr
    assert contents(other.url, topic) == contents(url, topic)
    assert values(other.url, topic, group=topic) == values(url, topic, group=topic)
    with tailrace.Admin(other.url) as there:
        assert there.describe_topic(topic).settings["retention_ms"] == -1


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_kills_repeat_nothing_and_new_partitions_are_followed(url, admin, other, ends, topic):
    def end_of(number):
        with contextlib.suppress(tailrace.UnknownTopicError, IndexError):
            return there.describe_topic(topic).partitions[number].end_offset
        return 0

    with tailrace.Admin(other.url) as there:
        for turn in range(2):
            produce(url, topic, [b"%d %d" % (turn, n) for n in range(60_000)])
            before = end_of(0)
            with following(*ends, f"--topic={topic}"):  # It is killed at its first write.
                wait_until(lambda before=before: end_of(0) > before + 1, 120)
        with following(*ends, f"--topic={topic}") as process:
            before = end_of(0)
            produce(url, topic, [b"while it follows"])
            wait_until(lambda: end_of(0) > before + 1, 120)
            admin.add_partitions(topic, 2)
            produce(url, topic, [b"in a new partition"], partition=1)
            wait_until(lambda: end_of(1), 120)
            process.send_signal(signal.SIGTERM)
            assert process.wait(120) == 0
    cli("copy", *ends, f"--topic={topic}", check=True)
    assert contents(other.url, topic) == contents(url, topic)


@pytest.mark.slow
def test_a_trickle_into_several_partitions_is_followed(url, admin, other, ends, topic):
    """Kafka's client then mixes records with its reports of each partition's end."""

    def has_arrived():
        assert process.poll() is None
        with contextlib.suppress(tailrace.UnknownTopicError):
            return contents(other.url, topic) == contents(url, topic)

    admin.create_topic(topic, partitions=3)
    with following(*ends, f"--topic={topic}") as process, tailrace.Producer(url) as producer:
        for count in (1, 300):
            for number in range(count):
                producer.send(topic, b"%d" % number, partition=number % 3).result()
            wait_until(has_arrived, 120)


@pytest.mark.slow
@pytest.mark.parametrize("ends", ["tcp to tcp", "kafka to tcp"], indirect=True)
def test_records_behind_an_open_transaction_are_not_passed_over_in_silence(url, other, ends, topic):
    with tailrace.Producer(url, transactional_id=topic) as producer, producer.transaction():
        producer.send(topic, b"open").result()
        produce(url, topic, [b"acknowledged"])
        done = cli("copy", *ends, f"--topic={topic}", text=True)
        assert (done.returncode, "an open transaction" in done.stderr) == (1, True)
    cli("copy", *ends, f"--topic={topic}", check=True)
    assert values(other.url, topic) == [b"open", b"acknowledged"]


@pytest.mark.slow
def test_a_compacted_topic_arrives_without_a_warning(url, admin, other, topic):
    admin.create_topic(topic, cleanup_policy="compact,delete", delete_retention_ms=0)
    produce(url, topic, [b"0", b"1", b"2", None, b"4"], keys=[b"a", b"b", b"c", b"c", b"d"])
    admin.delete_records(topic, 0, 1)
    admin.compact(topic)
    assert b"Warning" not in cli("copy", url, other.url, f"--topic={topic}", check=True).stderr
    assert contents(other.url, topic) == contents(url, topic)


@pytest.mark.slow
@pytest.mark.parametrize("ends", ["tcp to tcp", "kafka to tcp"], indirect=True)
def test_what_the_source_has_dropped_meanwhile_is_reported(url, admin, other, ends, topic):
    admin.create_topic(topic)
    cli("copy", *ends, f"--topic={topic}", check=True)
    produce(url, topic, [b"dropped", b"dropped", b"b"])
    admin.delete_records(topic, 0, 2)
    done = cli("copy", *ends, f"--topic={topic}", text=True)
    assert (done.returncode, "offsets 0 to 1 of partition 0" in done.stderr) == (1, True)
    assert values(other.url, topic) == [b"b"]


@pytest.mark.slow
def test_a_topic_that_is_no_copy_of_this_one_is_left_alone(url, admin, shared_broker, other, topic):
    def refusal(*ends):
        done = cli("copy", *ends, f"--topic={topic}", text=True)
        assert done.returncode == 1
        return done.stderr

    assert "no such topic" in refusal(url, other.url)
    admin.create_topic(topic)
    topics = admin.list_topics()
    assert "the same broker" in refusal(f"kafka://{shared_broker.bootstrap_servers}", url)
    assert "the same broker" in refusal(url, url)
    assert admin.list_topics() == topics
    produce(url, topic, [b"first"])
    cli("copy", url, other.url, f"--topic={topic}", check=True)
    assert "is in use" in refusal(other.url, url)
    admin.delete_topic(topic)
    produce(url, topic, [b"second", b"second"])
    assert "another topic of that name" in refusal(url, other.url)
    assert values(other.url, topic) == [b"first"]
    with tailrace.Admin(other.url) as there:
        there.delete_topic(topic)
    cli("copy", url, other.url, f"--topic={topic}", check=True)
    assert values(other.url, topic) == [b"second", b"second"]
    produce(other.url, topic, [b"of a producer that has moved too soon"])
    assert "is in use" in refusal(url, other.url)


def test_a_queue_that_is_left_behind_is_named(other, topic):
    with tailrace.EmbeddedBroker(workers=1) as source, tailrace.Admin(source.url) as admin:
        for name in (topic, f"{topic}-b"):
            admin.create_topic(name)
            tailrace.Queue(source.url, name, group=f"of-{name}").close()
        admin.reset_group("readers", {(topic, 0): 0})
        for groups in (False, True):
            status, said = copy_here([source.url, other.url], topic, groups=groups)
            assert (status, re.findall("queue '(.*?)'", said)) == (groups, [f"of-{topic}"])
        ends = f"kafka://{source.bootstrap_servers}", other.url
        for chosen in (topic, None):
            status, said = copy_here(ends, chosen, groups=True)
            assert re.findall("group '(.*?)'", said) == [f"of-{topic}", f"of-{topic}-b"]
            assert status == (chosen is None)


@pytest.mark.parametrize("ends", ["tcp to tcp", "kafka to tcp"], indirect=True)
def test_a_removed_tombstone_is_reported(url, admin, ends, topic):
    admin.create_topic(topic, cleanup_policy="compact", delete_retention_ms=0)
    produce(url, topic, [b"0"], keys=[b"gone"])
    copy_here(ends, topic)
    produce(url, topic, [None, b"2"], keys=[b"gone", b"stays"])
    admin.compact(topic)
    assert values(url, topic) == [b"2"]
    status, said = copy_here(ends, topic)
    assert status == 1
    assert re.search(r"offsets? 1 .* partition 0", said)


@pytest.mark.parametrize("ends", ["kafka to tcp"], indirect=True)
def test_tombstones_are_doubted_only_at_a_hole_after_a_long_time_behind(
    url, admin, ends, topic, monkeypatch
):
    def copy_at(hour, *keys):
        monkeypatch.setattr(transfer, "wall_ms", lambda: began_ms + hour * 3_600_000)
        if keys:  # A repeated key leaves a hole.
            produce(url, topic, [b"v"] * len(keys), keys=keys)
            admin.compact(topic)
        status, said = copy_here(ends, topic)
        return status, re.findall(r"tombstones from offset (\d+)", said)

    began_ms = int(time.time() * 1000)
    admin.create_topic(topic, cleanup_policy="compact", delete_retention_ms=24 * 3_600_000)
    assert copy_at(0, b"a", b"a") == (0, [])
    assert copy_at(30, b"b") == (0, [])
    assert copy_at(50) == (0, [])
    assert copy_at(70, b"c", b"c") == (0, [])
    assert copy_at(100, b"d", b"e", b"e") == (1, ["6"])


def test_a_step_that_leaves_the_copy_behind_keeps_the_time_when_it_was_caught_up():
    made, place = progress.TransferProgress(), ("t", 0)
    made.caught_up_ms[place] = 5
    (loaded := progress.TransferProgress()).load(made.advance(place, 0, 1, [], None))
    assert loaded.caught_up_ms == {place: 5}


@pytest.mark.parametrize("ends", ["tcp to kafka"], indirect=True)
def test_records_that_librdkafka_changes_are_named_once_and_others_are_exact(
    url, other, ends, topic
):
    headers = [[("null", None), ("", b""), ("é", b"\0")], [], [("a\0b", b"")], [("\0", b"")]]
    produce(url, topic, [b"v"] * 4, timestamps_ms=[-1, 0, 5, 0], headers=headers)
    status, said = copy_here(ends, topic)
    named = re.findall(r"offset (\d) of partition 0 .*(timestamp 0|NUL)", said)
    assert (status, named) == (1, [("1", "timestamp 0"), ("2", "NUL")])
    assert contents(other.url, topic)[0] == contents(url, topic)[0]


def test_a_header_name_that_is_not_utf8_is_named():
    """Kafka stores such a name, and so does librdkafka's mock cluster. The gateway refuses it."""

    class Latin1(str):
        def encode(self, *_):
            return super().encode("latin-1")

    mock = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
    (node,) = mock.list_topics("t", 120).brokers.values()
    address = f"{node.host}:{node.port}"
    options = {"api_version": (2, 1), "enable_idempotence": False}
    with contextlib.closing(KafkaProducer(bootstrap_servers=address, **options)) as producer:
        for name in ("e", Latin1("é")):
            producer.send("t", b"v", headers=[(name, b"")], partition=0).get(120)
    with (
        contextlib.closing(KafkaEnd(address, {}).read({("t", 0): 0}, print)) as reader,
        pytest.raises(CopyError, match=r"offset 1 of partition 0 .* not UTF-8"),
    ):
        wait_until(lambda: reader.poll(1) is None, 120)


@pytest.mark.parametrize("ends", ["tcp to kafka"], indirect=True)
def test_a_topic_with_the_size_limit_of_dead_letters_is_made_through_the_gateway(
    admin, other, ends, topic
):
    admin.create_topic(topic, max_message_bytes=MAX_RECORD_BYTES)
    assert copy_here(ends, topic) == (0, "")
    with tailrace.Admin(other.url) as there:
        assert there.describe_topic(topic).settings["max_message_bytes"] == MAX_RECORD_BYTES


def test_a_terminal_is_shown_the_progress(url, other, topic):
    produce(url, topic, [b"a", b"b"])
    shown = on_a_terminal(url, "copy", url, other.url, f"--topic={topic}")
    assert re.search(rb"Copying.*100%.*Records copied: 2;", shown, re.DOTALL)


def test_a_wrong_call_is_named_and_shows_no_password(url, tmp_path):
    (config := tmp_path / "login").write_bytes(
        b"\xef\xbb\xbf# a note\r\n\r\nsasl.password: hunter2==\r\n"
    )
    for says, arguments in {
        "needs a scheme": ["localhost:9092", url],
        "takes no login": ["kafka://me:hunter2@127.0.0.1:1", url],
        "no regular expression": [url, url, "--topic=("],
        "line 3 of": ["kafka://127.0.0.1:1", url, f"--source-config={config}"],
    }.items():
        done = cli("copy", *arguments, text=True)
        assert (done.returncode, says in done.stderr, "hunter2" in done.stderr) == (2, True, False)


@pytest.mark.parametrize("most_steps", [4096, 8])
def test_a_translated_offset_skips_no_record_and_is_exact_while_its_step_is_kept(
    monkeypatch, most_steps
):
    monkeypatch.setattr(progress, "MAX_STEPS", most_steps)
    dice, made, stored, place = random.Random(1), progress.TransferProgress(), [], ("t", 0)
    start, end, moved = 5, 0, {}
    for _ in range(50):
        stop = start + dice.randint(1, 9)
        rows = [(n, 0, None, None, None) for n in range(start, stop) if dice.random() < 0.6]
        stored += made.advance(place, start, stop, rows, end if rows else None)
        moved |= {row[0]: end + n for n, row in enumerate(rows)}
        start, end = stop, end + len(rows) + dice.randint(1, 3) * bool(rows)
    (loaded := progress.TransferProgress()).load(stored)
    assert loaded.last(place).next_offset == start
    for offset in range(start + 3):
        left = {there for here, there in moved.items() if here >= offset}
        read = {there for there in moved.values() if there >= loaded.translate(place, offset)}
        assert read == left if most_steps > 50 else read >= left
