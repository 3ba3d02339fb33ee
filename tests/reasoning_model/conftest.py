"""Fixtures for `make test-reasoning`, which runs on SmolLM3-3B's real weights."""

from importlib.resources import files

import pytest

import explorer
from tests.support import tiny
from tests.support.reference_model import ReferenceModel


@pytest.fixture(scope="session")
def smollm3():
    return explorer.load(tiny.REASONING)


@pytest.fixture(scope="session")
def plain(smollm3):
    return ReferenceModel(tiny.REASONING)


@pytest.fixture(scope="session")
def dated_scenario(tmp_path_factory):
    """Return a function from a bundled scenario's name to a copy with a fixed date.

    The template prints the date, on which a reply would otherwise depend.
    """
    directory = tmp_path_factory.mktemp("scenarios")

    def copy_scenario(name):
        text = (files("explorer.agent") / "bundled" / f"{name}.toml").read_text()
        (path := directory / f"{name}.toml").write_text(f'date = "2027-01-08"\n{text}')
        return str(path)

    return copy_scenario
