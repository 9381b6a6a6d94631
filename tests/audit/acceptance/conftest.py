import pytest

from tests.audit.acceptance.floor import open_floor


@pytest.fixture
def floor(tmp_path, railcheck, monkeypatch):
    return open_floor(tmp_path, railcheck, monkeypatch)
