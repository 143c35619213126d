import os
import subprocess
import sys

import psutil
import pytest

import tailrace
from tests.support import gone, info, produce, python, values, wait_until


def test_data_outlives_the_broker_and_opens_with_any_number_of_workers(tmp_path):
    sent = [b"%d" % n for n in range(100)]
    with (
        tailrace.EmbeddedBroker(tmp_path, workers=3) as broker,
        tailrace.Admin(broker.url) as admin,
    ):
        admin.create_topic("t", partitions=5)
        produce(broker.url, "t", sent, keys=sent)
    for workers in (1, 2):
        with tailrace.EmbeddedBroker(tmp_path, workers=workers) as broker:
            assert len(info(broker.url).workers) == workers
            assert sorted(values(broker.url, "t")) == sorted(sent)


def test_it_is_not_pinned_ignores_the_environment_and_cleans_up(monkeypatch):
    monkeypatch.setenv("TAILRACE_WORKERS", "nonsense")
    with tailrace.EmbeddedBroker() as broker:
        worker = info(broker.url).workers[0]
        assert worker.cpu is None
        assert psutil.Process(worker.pid).cpu_affinity() == psutil.Process().cpu_affinity()
        processes = [psutil.Process(broker.pid), *psutil.Process(broker.pid).children()]
    assert all(map(gone, processes))
    assert not broker.data_directory.exists()


def test_a_wrong_setting_is_a_typed_error():
    with pytest.raises(tailrace.InvalidSettingError, match="did you mean storage_mode"):
        tailrace.EmbeddedBroker(storagemod="file")


def test_it_dies_with_its_parent_but_not_with_the_thread_that_made_it(tmp_path):
    code = """
import sys, tailrace, concurrent.futures as futures
with futures.ThreadPoolExecutor() as pool:
    broker = pool.submit(tailrace.EmbeddedBroker, sys.argv[1]).result()
print(broker.url, flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as parent:
        produce(parent.stdout.readline().strip(), "t", [b"v"])
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(family) >= 3
    wait_until(lambda: all(map(gone, family)))


def test_an_application_may_have_modules_with_our_names_and_no_main_guard(tmp_path):
    for name in ("workers", "broker", "ringbuf", "tuning"):
        (tmp_path / f"{name}.py").write_text("MINE = True\n")
    code = """
import broker, workers, tailrace
with tailrace.EmbeddedBroker() as running, tailrace.Producer(running.url) as producer:
    print(producer.send("t", b"v").result().offset, broker.MINE, workers.MINE)
"""
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    assert python(code, cwd=tmp_path, env=env) == "0 True True\n"


def test_the_fixture_needs_no_set_up_in_another_project(tmp_path):
    (tmp_path / "test_app.py").write_text(
        "import tailrace\n"
        "def test_it(tailrace_broker):\n"
        "    assert tailrace.Admin(tailrace_broker.url).list_topics() == []\n"
    )
    assert "1 passed" in python("import pytest; pytest.main([])", cwd=tmp_path)


def test_importing_and_administering_do_not_load_numba(url):
    code = """
import sys, tailrace.aio
tailrace.Admin(sys.argv[1]).list_topics()
print("numpy" in sys.modules)
"""
    assert python(code, url) == "False\n"


def test_a_forked_childs_exit_leaves_the_broker_and_its_folder_alone():
    code = """
import os, sys, tailrace
with tailrace.EmbeddedBroker() as broker:
    if os.fork() == 0:
        sys.exit()
    os.wait()
    with tailrace.Producer(broker.url) as producer:
        print(producer.send("t", b"v").result().offset)
"""
    assert python(code) == "0\n"
