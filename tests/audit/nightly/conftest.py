import functools

import pytest

from railcheck.fakes.sim.cluster import Cluster
from tests.lab.nights import Nights, webhook_server


@pytest.fixture
def nights_of(railcheck, monkeypatch):
    return functools.partial(Nights, railcheck, monkeypatch)


@pytest.fixture
def nights(nights_of, tmp_path):
    return nights_of(tmp_path, Cluster(3))


@pytest.fixture
def webhook(monkeypatch):
    with webhook_server(monkeypatch) as server:
        yield server
