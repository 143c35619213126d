"""`tailrace copy`. Here Kafka's end is a gateway; test_moving.py has a real Kafka."""

import contextlib
import random
import re
import signal
import subprocess

import pytest

import tailrace
from tailrace.broker.transfer import progress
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
    assert "is in use" in refusal(f"kafka://{shared_broker.bootstrap_servers}", url)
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
