import contextlib

import pytest

from loadtest.cluster import Cluster


@pytest.fixture
def make_cluster(tmp_path, need):
    """Starts an etcd and that many nodes. No node may have met a bug by the end."""
    need("etcd")
    with contextlib.ExitStack() as stack:

        def make(nodes, **settings):
            cluster = Cluster(tmp_path, stack, **settings)
            if nodes:
                cluster.add(range(1, nodes + 1))
            return cluster

        yield make
    for log in tmp_path.glob("node-*.log"):
        assert "Traceback" not in log.read_text(), log.read_text()
