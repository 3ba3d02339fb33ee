"""Snapshots of the whole screen, from the bundled tours."""

import pytest

from tests.scripts.screens import SNAPSHOT_DIRECTORY, TOUR_NAMES, render_tour


@pytest.mark.parametrize("name", TOUR_NAMES)
async def test_a_tour_replays_as_its_snapshot(name):
    expected = (SNAPSHOT_DIRECTORY / f"{name}.txt").read_text()
    assert await render_tour(name) == expected, "If the change is intended, run `make screens`."
