"""`tailrace log dump` tells records that readers get from those that they do not."""

import contextlib
import json

import tailrace
from tests.support import cli, produce, values


def test_records_of_aborted_and_open_transactions_are_marked(tmp_path, url, topic):
    with tailrace.EmbeddedBroker(tmp_path, workers=1) as broker:
        with tailrace.Admin(broker.url) as admin:
            admin.create_topic("t", segment_bytes=1)  # So each marker is in a later file.
        with tailrace.Producer(broker.url, transactional_id="x") as producer:
            with contextlib.suppress(ZeroDivisionError), producer.transaction():
                producer.send("t", b"dropped").result()
                produce(broker.url, "t", [b"plain"])
                raise ZeroDivisionError
            with producer.transaction():
                producer.send("t", b"kept")
            with producer.transaction():
                producer.send("t", b"pending").result()
                dumped = cli("log", "dump", tmp_path / "topics/t", "--records").stdout
    lines = map(json.loads, dumped.splitlines())
    assert {e["value"]: [k for k in ("aborted", "undecided") if e.get(k)] for e in lines} == {
        "dropped": ["aborted"],
        "plain": [],
        "kept": [],
        "pending": ["undecided"],
    }
    first = min(tmp_path.glob("topics/t/0/*.log"))
    assert b"kind=transactional aborted=True" in cli("log", "dump", first).stdout
    sent = cli("produce", topic, "--format", "json", input=dumped, url=url)
    assert sent.returncode == 1
    assert b"left out" in sent.stderr
    assert b"line 4 is marked as undecided" in sent.stderr
    assert values(url, topic) == [b"plain", b"kept"]
