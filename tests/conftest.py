import itertools
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import tailrace
from loadtest import minio, servers
from tests.support import Served

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

_numbers = itertools.count()

# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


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
