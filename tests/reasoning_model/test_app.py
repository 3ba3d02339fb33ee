"""The main job in the app, while SmolLM3-3B thinks and calls its calculator."""

import pytest

from explorer.analysis.words import reasoning
from tests.support import tiny
from tests.support.drivers import (
    create_live_app,
    create_replay_app,
    get_screen_text,
    press_keys,
    read_steps,
    run_app,
    wait_until,
)

SLOW_SECONDS = 1200


async def test_a_view_and_a_toggle_do_not_wait_for_later_replies(dated_scenario):
    app = create_live_app(model=tiny.REASONING, scenario=dated_scenario("calculator-plain"))
    async with app.run_test(size=(160, 48)) as pilot:
        await wait_until(lambda: app.stage.snapshot.table is not None, SLOW_SECONDS)
        await pilot.press("2", "V")
        await wait_until(lambda: reasoning.get_truncation_gaps(app.stage.snapshot), SLOW_SECONDS)
        assert app.stage.snapshot.conversation.stop is None

        await press_keys(pilot, "escape")
        assert app.stage.snapshot.conversation.stop == "cancelled"
        assert "Neurons · L34" in get_screen_text(app)
        await press_keys(pilot, "4")
        pane, before = app.explorer.units, app.stage.snapshot
        row = before.layout.get_row(pane.view.get_unit(before, pane.frame))
        await press_keys(pilot, "space")
        after, effect = (app.stage.snapshot, before.table.get_column("effect", slice(row, row + 1))[0])
        assert after.lens.gap - before.lens.gap == pytest.approx(effect, abs=1e-3)
        path = app.stage.autosave.path

    assert read_steps(path)[-1].snapshot.lens.gap == after.lens.gap
    async with run_app(create_replay_app(path)) as pilot:
        assert "CALCULATE" in get_screen_text(pilot.app) and pilot.app.sessions.worker is None
