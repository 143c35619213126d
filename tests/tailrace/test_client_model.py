"""Every record is stored or its sender is told, and a loop that ends has seen everything."""

import os

import pytest

from tests.support import ROOT, python

SEEDS = int(os.environ.get("SEEDS", "4"))
READING = {"evictions", "pauses", "raising callbacks"}
IN_HANDLERS = {"closed by a handler", "sent in a handler", "refused in a handler"}
MISHAPS = {
    "producer": {"signals", "pauses", "failed", "stored", *IN_HANDLERS},
    "aio_producer": {"cancellations", "failed", "stored"},
    "consumer": {"signals", "closed by a handler", *READING},
    "aio_consumer": {"cancellations", *READING},
    "pipeline": {"signals", "aborts", *READING},
    "aio_pipeline": {"cancellations", "aborts", *READING},
}


@pytest.mark.parametrize("model", MISHAPS)
def test_no_mishap_makes_a_client_break_its_promise(url, model):
    code = "import sys; from tests.tailrace.client_model import main; main(*sys.argv[1:])"
    met = python(code, url, model, 0, SEEDS, cwd=ROOT).splitlines()
    assert MISHAPS[model] <= set(met)


@pytest.mark.parametrize("sweep", ["failing_call", "flush", "read_table", "job_transaction"])
def test_a_signal_at_any_point_of_a_clean_up_leaves_the_client_whole(url, topic, sweep):
    code = "import sys; from tests.tailrace.signal_sweeps import main; main(*sys.argv[1:])"
    assert int(python(code, url, topic, sweep, cwd=ROOT)) >= 5
