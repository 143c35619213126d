import gc
import itertools
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import tailrace
from loadtest import minio, servers
from tailrace._client.bases import BaseConsumer, BaseProducer
from tailrace._client.kernels import LoadState, kernels
from tailrace._client.queue_base import BaseQueue
from tests.support import Served, wait_until

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_numbers = itertools.count()

# A background job ignores Ctrl-C, and under nohup a hang-up. So would the commands under test.
signal.signal(signal.SIGINT, signal.default_int_handler)
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)  # Unlike SIG_IGN, a handler is not inherited.


def pytest_addoption(parser):
    parser.addoption(
        "--path",
        choices=["socket", "port", "router"],
        default="socket",
        help="the path of the clients that run in the tests' own process, unless they choose one",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import stays to the end, so the garbage collector need not search it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Begin with the tests that may take longest, so that none of them runs alone at the end."""

    def is_usual(item):
        limit = item.get_closest_marker("timeout")
        return not (limit and limit.args[0] >= 1200)

    items.sort(key=is_usual)


def _on_tcp(start, *more, **more_options):
    """Give a broker these arguments too, unless it listens on a file."""

    def wrapper(*arguments, **options):
        if options.get("listen", "").startswith("ipc"):
            return start(*arguments, **options)
        return start(*arguments, *more, **more_options | options)

    return wrapper


@pytest.fixture(scope="session", autouse=True)
def path(request):
    chosen = request.config.getoption("--path")
    with pytest.MonkeyPatch.context() as patch:
        for client in (BaseProducer, BaseConsumer, BaseQueue) if chosen != "socket" else ():
            patch.setitem(client.__init__.__kwdefaults__, "direct", chosen == "port" and "ports")
        if chosen == "port":
            embedded, served = tailrace.EmbeddedBroker, Served
            patch.setattr(embedded, "__init__", _on_tcp(embedded.__init__, worker_ports=0))
            patch.setattr(served, "__init__", _on_tcp(served.__init__, "--set", "worker_ports=0"))
        yield chosen


@pytest.fixture(autouse=True)
def _kernels(path):
    """A test begins as a new process does, whatever ran before. Other paths begin with kernels."""
    wait_until(lambda: kernels.state is not LoadState.LOADING, 170)
    if path == "socket":
        kernels.state, kernels.loaded = LoadState.UNLOADED, False
    else:
        wait_until(kernels.is_ready, 170)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"a skip fails in CI: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def shared_broker():
    """For tests that neither stop it nor hurt it."""
    with tailrace.EmbeddedBroker(workers=2) as broker:
        yield broker


@pytest.fixture
def url(shared_broker):
    return shared_broker.url


@pytest.fixture
def admin(url):
    with tailrace.Admin(url) as client:
        yield client


@pytest.fixture
def topic():
    """A name that no topic has had."""
    return f"topic-{next(_numbers)}"


@pytest.fixture
def serve(tmp_path):
    """Starts `tailrace serve` processes, and kills those that are left."""
    started = []

    def start(*arguments, **options):
        started.append(Served(tmp_path, *arguments, **options))
        return started[-1]

    yield start
    for served in started:
        served.kill()


@pytest.fixture
def need():
    """Returns the path of an outside server, or skips the test with the line that installs it."""

    def find(program):
        try:
            return servers.find(program)
        except servers.MissingServerError as missing:
            pytest.skip(str(missing))

    return find


@pytest.fixture(scope="session")
def minio_endpoint():
    try:
        with minio.started() as endpoint:
            yield endpoint
    except servers.MissingServerError as missing:
        pytest.skip(str(missing))
