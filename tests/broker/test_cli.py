import json
import os
import pty
import random
import signal
import subprocess

import pytest

from tests.support import TAILRACE, cli, produce, python, records, values


def access_log(lines):
    """As a web server writes it, with what else ends up in real logs."""
    dice = random.Random(10)
    oddities = [
        b"",
        b"\xff\xfe not UTF-8",
        "ünïcödé".encode(),
        b"\tat a.b(C.java:1)\r",
        b"\0",
        b"x" * 3_000_000,
    ]
    rows = [
        b'10.0.%d.%d - - [25/Dec/2026:10:%02d:00 +0000] "GET /item/%d HTTP/1.1" 200 %d'
        % (dice.randrange(256), dice.randrange(256), n % 60, n, dice.randrange(9999))
        for n in range(lines)
    ]
    for oddity in oddities:
        rows.insert(dice.randrange(lines), oddity)
    return b"\n".join(rows) + b"\n"


def on_a_terminal(url, *arguments):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TAILRACE_URL": url, "TERM": "xterm"}
    with subprocess.Popen([TAILRACE, *map(str, arguments)], stdout=theirs, stderr=theirs, env=env):
        os.close(theirs)
        shown = b""
        try:
            while block := os.read(ours, 65536):
                shown += block
        except OSError:  # How Linux says that the other end has closed.
            pass
    os.close(ours)
    return shown


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["zero-copy-wal", "file"])
def test_a_log_file_piped_in_comes_back_byte_for_byte_after_sigkill(serve, mode):
    content, options = (
        access_log(300_000),
        ("--set", f"storage_mode={mode}", "--set", "log_segment_bytes=8MiB"),
    )
    broker = serve(*options)
    sent = cli("produce", "access", url=broker.url, input=content)
    assert (sent.returncode, sent.stdout) == (0, b"")
    assert b"300,006 records" in sent.stderr
    broker.kill()
    read = cli("consume", "access", url=serve(*options).url)
    assert (read.returncode, read.stderr) == (0, b"")
    assert read.stdout == content


def test_topics_from_creation_to_deletion(url, topic):
    def topics(*arguments):
        done = cli("topics", *arguments, url=url)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    assert topics("create", topic, "--partitions", 2, "--set", "segment.bytes=1MiB") == ""
    assert topic in topics("list").splitlines()
    assert topic in json.loads(topics("list", "--json"))
    assert "after they are synced" in topics("describe", topic)
    topics(
        "alter", topic, "--partitions", 3, "--set", "flush_messages=50", "--unset", "segment_bytes"
    )
    assert "a power cut can lose them" in topics("describe", topic)
    described = json.loads(topics("describe", topic, "--json"))
    assert (len(described["partitions"]), described["settings"]["segment_bytes"]) == (3, 2**30)
    topics("delete", topic)
    assert topic not in topics("list").splitlines()


def test_broker_info(url, shared_broker, topic):
    produce(url, topic, [b"v"])
    found = json.loads(cli("broker", "info", "--json", "--url", url).stdout)
    assert [{"pid", "cpu"} <= worker.keys() for worker in found["workers"]] == [True, True]
    assert min(found["log_bytes"], found["topics"], found["disk_free_bytes"]) > 0
    assert str(shared_broker.data_directory).encode() in cli("broker", "info", url=url).stdout


def test_json_keeps_whole_records_and_produce_reads_it_back(url, topic):
    blobs = [b"\xff\x00", None, b"", 'line\n"é"'.encode(), b'{"base64": "AA=="}']
    produce(
        url,
        topic,
        blobs,
        keys=blobs[::-1],
        headers=[[("h", blob)] for blob in blobs],
        timestamps_ms=range(5),
    )
    dumped = cli("consume", topic, "--format", "json", url=url).stdout
    assert json.loads(dumped.splitlines()[3])["value"] == 'line\n"é"'
    saved = b"\xef\xbb\xbf" + dumped.replace(b"\n", b"\r\n\r\n")
    assert cli("produce", f"{topic}b", "--format", "json", url=url, input=saved).returncode == 0
    original, copy = (
        [(r.key, r.value, r.headers, r.timestamp_ms) for r in records(url, name)]
        for name in (topic, f"{topic}b")
    )
    assert copy == original


def test_a_bad_json_line_is_named_and_the_lines_before_it_are_stored(url, topic):
    done = cli(
        "produce",
        topic,
        "--format",
        "json",
        url=url,
        input=b'{"value":"a"}\n\n{"valu":"b"}\n{"value":"c"}',
    )
    assert (done.returncode, b"line 3" in done.stderr) == (1, True)
    assert values(url, topic) == [b"a"]


def test_an_editors_marks_are_kept_with_a_note_or_dropped_on_request(url, topic):
    saved = b"\xef\xbb\xbfa\r\n\r\nb"
    assert b"CRLF" in cli("produce", topic, url=url, input=saved).stderr
    assert b"Note" not in cli("produce", topic, "--clean", url=url, input=saved).stderr
    assert values(url, topic) == [b"\xef\xbb\xbfa\r", b"\r", b"b", b"a", b"b"]


def test_an_oversized_line_fails_the_command(url, admin, topic):
    admin.create_topic(topic, max_message_bytes=10)
    done = cli("produce", topic, url=url, input=b"short\n" + b"x" * 11 + b"\n")
    assert (done.returncode, b"max_message_bytes" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--from", "2", "--partition", "0"], b"c\nd\n"),
        (["--from", "1", "--until", "3", "--partition", "0"], b"b\nc\n"),
        (["--until", "0"], b""),
        (["--from", "LATEST"], b""),
        (["--from", "2020-01-02T00:00Z", "--until", "2020-01-03T01:00+01:00"], b"b\n"),
        (["--from", "2020-01-02"], b"c\nd\n"),
        (["--from", "2h ago"], b"d\n"),
        (["--partition", "1"], b""),
    ],
    ids=str,
)
def test_consume_from_and_until(url, admin, topic, arguments, expected):
    admin.create_topic(topic, partitions=2)
    days = [1_577_836_800_000 + day * 86_400_000 for day in range(3)]
    produce(url, topic, [b"a", b"b", b"c", b"d"], timestamps_ms=[*days, None], partition=0)
    done = cli("consume", topic, *arguments, url=url, env={"TZ": "EST5"})
    assert (done.returncode, done.stdout) == (0, expected)


def test_a_pipe_trickles_through_produce_and_follow(url, admin, topic):
    admin.create_topic(topic)
    with (
        subprocess.Popen(
            [TAILRACE, "produce", topic, "--url", url], stdin=subprocess.PIPE, bufsize=0
        ) as writer,
        subprocess.Popen(
            [TAILRACE, "consume", topic, "--follow", "--url", url],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        ) as reader,
    ):
        try:
            for line in (b"one\n", b"two\n"):
                writer.stdin.write(line)
                assert reader.stdout.readline() == line
        finally:
            reader.send_signal(signal.SIGINT)
        assert reader.stderr.read() == b""
    assert writer.returncode == 0


def test_consume_into_head_ends_quietly(url, topic):
    produce(url, topic, [b"%0100d" % n for n in range(50_000)])
    script = 'set -o pipefail; "$0" consume "$1" --url "$2" | head -n 1'
    done = subprocess.run(
        ["bash", "-c", script, TAILRACE, topic, url], capture_output=True, timeout=100
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"%0100d\n" % 0, b"")


def test_a_terminal_gets_a_progress_bar_and_no_control_codes_from_records(url, topic, tmp_path):
    (tmp_path / "input").write_bytes(b"\x1b]0;title\x07 \xc2\x9b\n")
    assert b"14/14 bytes" in on_a_terminal(url, "produce", topic, tmp_path / "input")
    assert on_a_terminal(url, "consume", topic) == b"\\x1b]0;title\\x07 \\x9b\r\n"


def test_with_no_broker_every_command_says_so(tmp_path):
    commands = [
        ["topics", "list"],
        ["produce", "t"],
        ["consume", "t"],
        ["broker", "info"],
        ["bench"],
    ]
    pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    running = [
        subprocess.Popen([TAILRACE, *each, "--url", f"ipc://{tmp_path}/none"], **pipes)
        for each in commands
    ]
    for process in running:
        message = process.communicate(timeout=60)[1].decode()
        assert process.returncode == 1
        assert (
            message
            == f"Error: no answer from a broker at ipc://{tmp_path}/none in 3 s; is it running?\n"
        )


@pytest.mark.parametrize(
    ("arguments", "status", "says"),
    [
        (["topics", "create", "../x"], 2, "not a topic name"),
        (["topics", "create", "x", "--set", "nonsense"], 2, "KEY=VALUE"),
        (["topics", "create", "x", "--set", "partitions=2"], 2, "unknown setting"),
        (["topics", "describe", "missing"], 1, "no topic 'missing'"),
        (["topics", "list", "--url", "localhost"], 2, "tcp://HOST:PORT"),
        (["consume", "missing"], 1, "no topic 'missing'"),
        (["consume", "t", "--from", "01/02/2026"], 2, "2026-01-31"),
        (["produce", "t", "/no/such/file"], 2, "No such file"),
        (["serve", "--set", "log.dirs=/x"], 2, "data_directory"),
        (["serve", "--listen", "5570"], 2, "listen"),
        (["serve", "--data-dir", "/dev/null/x"], 1, "cannot use"),
    ],
    ids=str,
)
def test_failures_and_wrong_calls_have_their_status_and_no_traceback(
    url, tmp_path, arguments, status, says
):
    done = cli(*arguments, url=url, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (status, b"")
    assert says in done.stderr.decode()
    assert b"Traceback" not in done.stderr


def test_listing_topics_loads_nothing_heavy(url):
    code = """
import sys, tailrace.broker.cli
tailrace.broker.cli.main(["topics", "list", "--url", sys.argv[1]], standalone_mode=False)
print({"numba", "numpy", "rich"} & set(sys.modules))
"""
    assert python(code, url).endswith("set()\n")


def test_bench_reports_its_figures_and_leaves_no_topic(url, admin):
    before = admin.list_topics()
    figures = json.loads(cli("bench", "--url", url, "--records", 300, "--json").stdout)
    assert figures["records_per_second"].keys() == {"send_many", "send", "consume"}
    assert admin.list_topics() == before


def test_produce_stores_everything_though_nobody_reads_its_messages(url, topic):
    unread, stderr = os.pipe()
    os.close(unread)
    command = [TAILRACE, "produce", topic, "--url", url]
    assert subprocess.run(command, input=b"a\r\n\nb\n", stderr=stderr, timeout=100).returncode == 0
    os.close(stderr)
    assert len(values(url, topic)) == 3


def test_lines_that_end_in_a_carriage_return_alone_get_a_note_even_when_cleaned(url, topic):
    assert b"inside a line" in cli("produce", topic, "--clean", url=url, input=b"a\rb\r").stderr
