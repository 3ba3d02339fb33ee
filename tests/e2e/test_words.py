"""Parts, removals, readings, edits and reasoning: by keystroke, and against plain passes."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import explorer
from explorer.agent.parsing.reasoning import DEFAULT_REASONING
from explorer.agent.parsing.segments import split_segments, walk_segments
from explorer.analysis.words.survey import SegmentAblationQuery
from explorer.core.events import QueryResult
from explorer.core.runs import Run
from explorer.core.scenario import Message
from explorer.core.targets import TokenSpan
from explorer.datasets.scenarios import load_scenario
from explorer.errors import UserError
from tests.support import scripted, templates, tiny
from tests.support.drivers import (
    NAMES,
    TEXT,
    create_live_app,
    get_screen_text,
    press_keys,
    run_app,
    run_command,
    run_json_command,
    wait_until,
)

SUPPORT = str(Path(__file__).parents[1] / "data" / "support.toml")


def build_reference_gap(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def compute_gap(ids, scored, first=0, last=-1):
        with torch.no_grad():
            logits = model(torch.tensor([[*ids[:first], *ids[last + 1 :]]])).logits[0, -1]
        return float(logits[scored[0]] - logits[scored[1]])

    return compute_gap


@pytest.fixture(scope="module")
def small_model():
    return explorer.load(tiny.SMALL)


def test_words_and_readings_are_reported_saved_verified_and_exported(capsys, tmp_path):
    session, page = tmp_path / "words.session", tmp_path / "words.html"
    report_argv = ["report", "--model", tiny.GPT2, "--text", TEXT, "--options", *NAMES, "--layer", 9]
    data = run_json_command(capsys, *report_argv, "--words", "--readings", "--save", session)
    gap, ids, scored = build_reference_gap(tiny.GPT2), data["token_ids"], data["option_token_ids"]
    assert len(data["words"]) == len(ids)
    for part in data["words"]:
        without = gap(ids, scored, part["first"], part["last"])
        assert part["effect"] == pytest.approx(without - data["gap"], abs=1e-3)
    assert np.isfinite(np.array(data["readings"], float)).all()
    assert np.shape(data["readings"]) == (12, len(ids))
    blocked = run_json_command(capsys, *report_argv, "--ablate", "L9.H9:3")
    assert data["readings"][9][3] == pytest.approx(blocked["gap"] - data["gap"], abs=1e-3)
    assert blocked["words"] is None and {"Words", "Readings"} <= data["findings"].keys()
    assert run_command(capsys, "verify", session)[0] == 0
    assert run_command(capsys, "export", session, "--output", page)[0] == 0
    assert "Effect of removing" in page.read_text()
    status, out, _ = run_command(capsys, *report_argv, "--words", "--readings", "--remove", " shops")
    assert status == 0 and "⟦ shops⟧" in out and "Effect of blocking" in out


def test_five_keys_find_the_example_and_the_reading():
    async def drive_app():
        async with run_app(create_live_app(model=tiny.DEFAULT), (80, 24)) as pilot:
            app = pilot.app
            await press_keys(pilot, "3", "V")
            await press_keys(pilot, "enter", "space")
            assert "FLIPPED" in get_screen_text(app) and "off: L24.H10:80" in get_screen_text(app)
            assert app.stage.snapshot.lens.gap == pytest.approx(-0.61617, abs=1e-3)
            await press_keys(pilot, "u", "1", "V", "V", "z")
            text = get_screen_text(app)
            assert text.index("−7.83 flips") < text.index("Never do arithmetic yourself.")
            await press_keys(pilot, "z", "v", "3", "V", "1")
            assert "[ ] L" in get_screen_text(app) and "Heads reading" in get_screen_text(app)

    asyncio.run(drive_app())


def test_five_keys_name_the_support_agents_refund_example():
    async def drive_app():
        async with run_app(create_live_app(model=tiny.DEFAULT, scenario=SUPPORT), (80, 24)) as pilot:
            await pilot.press("1", "V", "V", "enter", "enter")
            await wait_until(lambda: "flips The mug in order" in get_screen_text(pilot.app))

    asyncio.run(drive_app())


def test_keys_strike_ranges_flip_edit_and_save(tmp_path):
    async def drive_app():
        async with run_app(create_live_app(model=tiny.SMALL)) as pilot:
            app, path = pilot.app, tmp_path / "mine.toml"
            await pilot.press("1", "V", "g", "minus", "l", "space", "v")
            await press_keys(pilot)
            assert "⟦You have one tool, a calculator. Never do arithmetic yourself.⟧" in (get_screen_text(app))
            await pilot.press("u", "V", "f", "v")
            await press_keys(pilot)
            removed = [intervention.target for intervention in app.stage.snapshot.run.interventions]
            assert app.stage.snapshot.flipped and all(intervention.last < 143 for intervention in removed)
            await pilot.press("c", "V", "g", *"lllll", "e", "end", "0", "tab", "enter", "v")
            await press_keys(pilot)
            await press_keys(pilot, "B")
            assert "original" in get_screen_text(app) and "edit message 2" in get_screen_text(app)
            path.write_text("mine")
            await press_keys(pilot, "3")
            app.screen.body.value = str(path)
            await press_keys(pilot, "enter")
            assert path.read_text() == "mine"
            await press_keys(pilot, "y")
            assert load_scenario(str(path)).examples[1].content == "CALCULATE: 31 * 40"

    asyncio.run(drive_app())


def test_a_saved_variant_reads_back_the_same(small_model, tmp_path):
    edited = small_model.decide().edit(5, 'What "colour"\nis snow?').remove(" Never do arithmetic yourself.")
    scenario, log = (edited.save_variant(tmp_path / name) for name in ("a.toml", "a.json"))
    for again in (
        small_model.decide(scenario=str(scenario)),
        small_model.decide(messages=json.loads(log.read_text())["messages"], scenario=str(scenario)),
    ):
        assert again.token_ids == edited.token_ids[:11] + edited.token_ids[16:]
    with pytest.raises(UserError, match="exists"):
        edited.save_variant(scenario)


def test_a_thought_is_closed_after_each_sentence(small_model):
    def decide_with_thought(thought):
        reply = {"role": "assistant", "content": DEFAULT_REASONING.wrap_reasoning(thought) + "ANSWER: 19"}
        return small_model.decide(messages=[{"role": "user", "content": "What is 12 + 7?"}, reply])

    sentences = ["It is a sum.", " I could CALCULATE it.", " But I know the ANSWER."]
    gaps = decide_with_thought("".join(sentences)).reasoning().values
    assert gaps[1:] == pytest.approx([decide_with_thought("".join(sentences[:n])).gap for n in (1, 2, 3)], abs=1e-3)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gptoss"])
def test_a_tools_definition_is_a_part(name):
    scenario = load_scenario("calculator-native")
    messages = Message("system", "Be brief. Be right."), Message("user", "What is 2 + 2?")
    read = scripted.replay_messages(templates.get_template(name), scenario, *messages, Message("assistant", "4"))
    parts = list(walk_segments(split_segments(read, read.decisions[0])))
    (tool,) = (part for part in parts if part.level == "tool")
    assert scenario.tools[0].description in tool.text and "Be brief" not in tool.text
    assert "Be right." in [part.text for part in parts if part.level == "sentence"]
    assert len({part.tokens for part in parts}) == len(parts)


@pytest.mark.parametrize("deciding", [0, 1, 17, 49, 50, 83, 99])
def test_halving_finds_the_deciding_sentence_within_ten_passes(deciding):
    """On a stand-in for the model, whose readings mislead and whose other effects are noise."""
    sentences = tuple(TokenSpan(20 * index, 20 * index + 19) for index in range(100))
    worth = np.random.default_rng(deciding).normal(0, 0.1, 100)
    worth[deciding], passes, found_after = -4, [], []

    def compute_effects(run, scored, variants):
        numbers = [[intervention.target.first // 20 for intervention in variant] for variant in variants]
        passes.extend((100 - min(gone) - len(gone)) / 100 for gone in numbers)
        return np.array([worth[gone].sum() for gone in numbers])

    def on_event(event):
        if isinstance(event, QueryResult) and not np.isnan(event.value.effects[deciding]):
            found_after.append(sum(passes))

    backend = SimpleNamespace(
        compute_gap=lambda *_: 2.0,
        estimate_knockout_effects=lambda *_: [np.r_[np.zeros(60), 1, np.zeros(1949)][None]],
        measure_effects=lambda *report_argv: [(np.arange(len(report_argv[-1])), compute_effects(*report_argv))],
    )
    lab = SimpleNamespace(layout=None, backend=backend, measure_effects=compute_effects)
    query = SegmentAblationQuery(Run((0,) * 2010), (0, 1), sentences, (-1,) * 100, (False,) * 100, None)
    assert query.compute_result(lab, on_event).finished and found_after[0] < 9
