import os
import time
import types

import pytest

from tests.workers.log import Log


@pytest.fixture(params=["zero-copy-wal", "file"])
def open_log(request, tmp_path):
    opened = []

    def make(**settings):
        opened.append(Log(tmp_path, request.param, **settings))
        return opened[-1]

    yield make
    for log in opened:
        log.crash()


@pytest.fixture
def clock(monkeypatch):
    """The wall clock, which stands still until `clock.seconds` is changed."""
    frozen = types.SimpleNamespace(seconds=time.time())
    monkeypatch.setattr(time, "time", lambda: frozen.seconds)
    return frozen


@pytest.fixture
def syncs(monkeypatch):
    """The name of each file that is synced from now on. The syncs are real."""
    names, real = [], os.fdatasync

    def spy(descriptor):
        real(descriptor)
        names.append(os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}")))

    monkeypatch.setattr(os, "fdatasync", spy)
    return names
