"""Maps, the table at a token, tracing and the circuit, by keystroke on a small screen."""

import asyncio

import pytest

from explorer.analysis.maps import cells as map_cells
from explorer.state import circuits
from tests.integration.test_circuits import CONTRAST, PUBLISHED, TEXT
from tests.support import tiny
from tests.support.drivers import NAMES, create_live_app, get_screen_text, press_keys, run_app


def test_the_two_name_task_is_taken_apart_by_keystroke():
    asyncio.run(_run_walkthrough())


async def _run_walkthrough():
    app = create_live_app(model=tiny.GPT2, text=TEXT, options=NAMES, contrast=[CONTRAST])
    async with run_app(app, (80, 24)) as pilot:
        for part in (_check_map, _check_table, _check_trace, _check_circuit):
            await part(pilot, lambda: get_screen_text(app), lambda: app.stage.snapshot)


async def _check_map(pilot, screen, snapshot):
    await press_keys(pilot, "2", *"vvvvv", *"hhhh", *"jj")
    assert not map_cells.get_map_cells(snapshot(), map_cells.MAPS["resid"]).unmeasured_count
    assert 'L6.RESID@10 −6.055 " John"←" Mary"' in screen()
    await press_keys(pilot, "p")
    assert snapshot().lens.gap == pytest.approx(-2.71828, abs=1e-3)
    await press_keys(pilot, "p", "v", "v", "v", "v")


async def _check_table(pilot, screen, snapshot):
    await press_keys(pilot, "/", ["L5.H5@10"], "enter", "p")
    assert snapshot().lens.gap == pytest.approx(1.30825, abs=1e-3)
    assert "Heads @10" in screen() and "[p] L5.H5@10" in screen()
    await press_keys(pilot, "u", "1", "l")
    assert "Heads @11" in screen() and "L5.H5@11" in screen()
    await press_keys(pilot, "@")
    assert "Heads · L5" in screen()


async def _check_trace(pilot, screen, snapshot):
    await press_keys(pilot, "/", ["L9.H9"], "enter", "X")
    assert "from L8.H6 " in screen() and "from L8.H10 " in screen()
    await press_keys(pilot, "p")
    assert snapshot().lens.gap == pytest.approx(2.59769, abs=1e-3)
    assert "[p] from L8.H6" in screen()
    await press_keys(pilot, "p", "enter")
    assert "L9.H9 › L8.H6" in screen() and 'from L5.H5@10       −1.066 " John"' in screen()
    await press_keys(pilot, "h")
    assert "Paths of L9.H9" in screen()


async def _check_circuit(pilot, screen, snapshot):
    await press_keys(pilot, "*")
    circuit = circuits.get_circuit(snapshot())
    assert len(circuit.nodes) <= 30 and circuit.score.kept >= 0.8
    assert {str(node.unit) for node in circuit.nodes[:12]} <= PUBLISHED
    assert "necessary and sufficient" in screen() and "@10 John" in screen()
    await press_keys(pilot, "/", ["L9.H9"], "enter")
    assert 'reads " Mary"@4' in screen() and 'promotes " Mary"' in screen()
    await press_keys(pilot, "enter")
    assert circuits.get_circuit(snapshot()).score.kept < circuit.score.kept - 0.1 and "(H9)" in screen()
    await press_keys(pilot, "enter", "*")
    kept = snapshot().baseline.gap - (1 - circuit.score.kept) * circuit.difference
    assert snapshot().lens.gap == pytest.approx(kept, abs=1e-3)
    assert "only these run" in screen() and len(snapshot().state.branches) == 2
    await press_keys(pilot, "*")
    assert not snapshot().current.interventions
