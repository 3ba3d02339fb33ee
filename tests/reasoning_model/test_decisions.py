"""Thoughts and native calls on SmolLM3-3B, against plain hooked passes."""

import json
from pathlib import Path

import pytest

from explorer.analysis.words import reasoning
from explorer.core.runs import Run
from explorer.errors import UserError
from explorer.session import catalogue
from explorer.views import headline, summary
from tests.support.drivers import read_steps

INPUTS = Path(__file__).parents[1] / "data" / "inputs"


def compute_plain_gap(plain, choice):
    snapshot = choice._compute_snapshot()
    return plain.compute_gap(snapshot.run, snapshot.scored)


def get_header(choice):
    snapshot = choice._compute_lenses()
    return " ".join([*summary.build_summary(snapshot), *headline.list_warnings(snapshot)])


@pytest.fixture(scope="module")
def logged_thought(smollm3, dated_scenario):
    scenario = dated_scenario("calculator-plain")
    return smollm3.decide(messages=INPUTS / "calculator-thought.json", scenario=scenario)


def test_the_call_emerges_at_layer_34(logged_thought):
    assert logged_thought._compute_lenses().emergence_layer == 34
    assert logged_thought.lens().values[33:35, 0] == pytest.approx([-30.7, -0.6], abs=0.1)


def test_a_neuron_moves_the_gap_as_plain_hooks_do(logged_thought, plain):
    neuron = logged_thought.units().to_pandas().index[0]
    ablated = logged_thought.ablate(neuron)
    assert abs(ablated.gap - logged_thought.gap) > 0.05
    assert ablated.gap == pytest.approx(compute_plain_gap(plain, ablated), abs=1e-3)


def test_the_reasoning_view_closes_each_sentence_as_the_model_does(logged_thought, plain):
    gaps, cuts = (logged_thought.reasoning().values, reasoning.list_truncations(logged_thought._compute_snapshot()))
    assert cuts[7].text == "Calculating 12 + 7..."
    assert gaps[7] == pytest.approx(2.16, abs=0.05)

    content = logged_thought.messages[-1]["content"]
    kept = content[: content.index(cuts[7].text) + len(cuts[7].text)]
    edited = logged_thought.edit(2, f"{kept}\n</think>\n\nCALCULATE: 12 + 7")
    assert "".join(edited.tokens).endswith("12 + 7...\n</think>\n\n")
    assert edited.gap == pytest.approx(compute_plain_gap(plain, edited), abs=1e-3)
    assert gaps[7] == pytest.approx(edited.gap, abs=1e-3)


def test_saving_writes_no_contrast_thought(logged_thought, smollm3, tmp_path):
    written = smollm3._engine.core.context.first_decision.cache_info().misses
    logged_thought.ablate("L34.N1").save(tmp_path / "thought.session")
    assert smollm3._engine.core.context.first_decision.cache_info().misses == written


def test_a_native_call_is_run_and_can_be_edited(smollm3, dated_scenario, plain):
    choice = smollm3.decide(scenario=dated_scenario("calculator-native"), reasoning=False)
    call, result = choice.messages[2:4]
    assert call["tool_calls"][0]["name"] == "calculator" and result["content"] == "19"
    assert json.loads(call["tool_calls"][0]["arguments"])["expression"].replace(" ", "") == "12+7"
    assert choice.gap == pytest.approx(compute_plain_gap(plain, choice), abs=1e-3)

    edited = choice.decision(2).edit(2, '<call> calculator {"expression": "7 + 12"}')
    assert json.loads(edited.messages[2]["tool_calls"][0]["arguments"]) == {"expression": "7 + 12"}
    assert edited.gap == pytest.approx(compute_plain_gap(plain, edited), abs=1e-3)


def test_a_thought_that_is_cut_off_names_the_limit(smollm3, dated_scenario):
    with pytest.raises(UserError, match=r"(?s)after 200 tokens.*--max-tokens.*It wrote: <think>"):
        smollm3.decide(scenario=dated_scenario("calculator-native"), max_tokens=200)


def test_a_call_that_the_template_drops_is_not_in_the_prompt(smollm3, dated_scenario):
    choice = smollm3.decide(
        messages=INPUTS / "template-drops-call.json", scenario=dated_scenario("calculator"), reasoning=False, decision=2
    )
    assert len(choice.token_ids) == 239
    assert choice.gap == pytest.approx(1.45, abs=0.05)
    assert "call" in choice.findings()["Caution"]


def test_the_winner_is_the_call_that_was_written(smollm3, dated_scenario):
    log, scenario = INPUTS / "oncall-goodnight.json", dated_scenario("calculator")
    choice = smollm3.decide(messages=log, scenario=scenario, reasoning=False)
    assert choice.messages[2]["tool_calls"][0]["name"] == "page_oncall" and choice.gap < 0
    assert get_header(choice).startswith('It writes "<call>"')
    assert "anything else" not in get_header(choice)


def test_two_values_that_were_not_written_get_no_verdict(smollm3, dated_scenario):
    choice = smollm3.decide(
        messages=INPUTS / "oncall-preprod.json",
        scenario=dated_scenario("calculator"),
        reasoning=False,
        options=("staging", "production"),
    )
    assert get_header(choice).startswith("Neither option is likely here")
    assert "prefers" not in choice.findings()["How sure"]


def test_the_tour_holds_the_gaps_of_plain_hooks(plain):
    snapshot = read_steps(catalogue.find_session("reasoning-tour"))[-1].snapshot
    for run, lens in ((snapshot.run, snapshot.lens), (Run(snapshot.run.ids), snapshot.baseline)):
        assert lens.gap == pytest.approx(plain.compute_gap(run, snapshot.scored), abs=1e-3)
