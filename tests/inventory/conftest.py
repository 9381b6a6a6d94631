import textwrap

import pytest

from railcheck.inventory.errors import InputError
from railcheck.inventory.load import load_inventory

CATALOGUE = {"pcie.link": {}, "gpu.thermal": {"warn_celsius": 83, "fail_celsius": 90}}


@pytest.fixture
def write(tmp_path):
    def save(text, name="inventory"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).removeprefix("\n"))
        return path

    return save


@pytest.fixture
def load(write):
    return lambda text, hosts=None, exclude=None: load_inventory(write(text), hosts, CATALOGUE, exclude)


@pytest.fixture
def refusal(load, tmp_path):
    """The message with which an inventory is refused, without its folder."""

    def message(*args):
        with pytest.raises(InputError) as caught:
            load(*args)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return message
