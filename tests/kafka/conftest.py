import pytest

from tests.kafka.wire import Wire


@pytest.fixture
def bootstrap(shared_broker):
    return shared_broker.bootstrap_servers


@pytest.fixture
def kafka(bootstrap):
    with Wire(bootstrap) as connection:
        yield connection


@pytest.fixture
def all_clients(need):
    for program in ("kcat", "node", "npm"):
        need(program)
