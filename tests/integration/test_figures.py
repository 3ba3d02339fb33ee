"""Real models against figures from plain float32 passes with hooks."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from explorer.api.model import Model
from explorer.core.runs import Intervention, Patch, Run, Scale
from explorer.core.targets import Node
from explorer.core.units import KINDS, Kind, Unit, select_top_indices
from explorer.engine.in_process_client import InProcessClient
from explorer.workspace import interventions
from tests.support import sentences
from tests.support.backends import build_run
from tests.support.drivers import NAMES, TEXT, create_engine, run_json_command, start_exploration
from tests.support.reference_model import ReferenceModel
from tests.support.tiny import DEFAULT, GPT2, PYTHIA, SMALL

CASES = json.loads((Path(__file__).parents[1] / "data" / "figures.json").read_text())
FRANCE = "What is the capital of France?"


def approx_values(value, within=1e-3):
    return pytest.approx(np.asarray(value), abs=within)


def open_decision(get_engine, case):
    own = {name: case[name] for name in ("prompt", "text", "options") if name in case}
    return Model(InProcessClient(get_engine(case["model"]))).decide(contrast=FRANCE, **own)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["model"])
def test_report_json_has_the_expected_figures(case, capsys):
    argv = ["--prompt", case["prompt"]] if "prompt" in case else ["--text", case["text"], "--options", *case["options"]]
    data = run_json_command(capsys, "report", "--model", case["model"], "--layer", case["attention_layer"], *argv)
    assert len(data["token_ids"]) == case["token_count"]
    assert data["option_token_ids"] == case["option_token_ids"]
    assert data["gap"] == data["baseline_gap"] == approx_values(case["gap"])
    assert np.array(data["lens_logprobs"]) == approx_values(case["lens_logprobs"])
    rows = np.array(data["attention"])[:, 1:]
    assert np.c_[rows.argmax(1) + 1, rows.max(1)] == approx_values(case["attention_peaks_without_first_token"])
    gradient = np.array(data["gradient_x_input"])
    top = select_top_indices(np.abs(gradient), 5)
    assert np.c_[top, gradient[top]] == approx_values(case["gradient_x_input_top"])
    for column in ("estimated", "direct"):
        neurons = sorted((u for u in data["units"] if ".N" in u["unit"]), key=lambda u: -abs(u[column]))
        assert all(unit["measured"] is not None for unit in neurons[:15])
        assert neurons[-1]["measured"] is None


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["model"])
def test_ablations_and_patches(case, get_engine):
    choice = open_decision(get_engine, case)
    for ablation in case["ablations"]:
        everywhere = [f"{name}@all" for name in ablation["zero"]]
        assert choice.ablate(ablation["zero"]).gap == approx_values(ablation["gap"])
        assert choice.ablate(everywhere).gap == approx_values(ablation["gap_all_positions"])
    for patch in case["patches"]:
        assert patch["contrast"] == FRANCE
        assert choice.patch(patch["patch"]).gap == approx_values(patch["gap"])


@pytest.fixture(scope="module")
def small(get_engine):
    snapshot = start_exploration(get_engine(SMALL), contrast=[FRANCE]).live.snapshot
    return snapshot, ReferenceModel(SMALL, contrasts=get_engine(SMALL).context.get_contrast_ids(snapshot.contrast))


@st.composite
def generate_interventions(draw):
    kind = draw(st.sampled_from([Kind.NEURON, Kind.HEAD, *KINDS]))
    count = {Kind.NEURON: 1536, Kind.HEAD: 9}.get(kind, 1)
    unit = Unit(draw(st.integers(0, 29)), kind, draw(st.integers(0, count - 1)))
    change = draw(st.sampled_from([Scale(0), Scale(-1), Scale(0.5), Scale(2), Patch()]))
    scope = "decision" if change == Patch() else draw(st.sampled_from(["decision", "all"]))
    return Intervention(Node(unit, scope), change)


@settings(max_examples=12)
@given(st.lists(generate_interventions(), min_size=1, max_size=4, unique_by=lambda item: item.target.unit))
def test_any_interventions_equal_plain_hooks_and_lift_exactly(get_engine, small, chosen):
    start, reference = small
    snapshot = start.replace_fields(state=interventions.add_interventions(start, chosen).state)
    assert get_engine(SMALL).run_query(snapshot.lens_query).gap == approx_values(
        reference.compute_gap(snapshot.run, start.scored)
    )
    for item in chosen:
        snapshot = snapshot.replace_fields(state=interventions.toggle_ablation(snapshot, item.target).state)
        lens = get_engine(SMALL).run_query(snapshot.lens_query)
    assert np.array_equal(lens.logprobs, start.baseline.logprobs)


def test_a_swept_layer_equals_plain_hooks_and_16_bit_weights_change_nothing(get_engine):
    choice, reference = open_decision(get_engine, CASES[0]), ReferenceModel(DEFAULT)
    swept, ids = choice.sweep(28), tuple(choice.token_ids)
    scored = tuple(CASES[0]["option_token_ids"])
    gap = reference.compute_gap(Run(ids), scored)
    for index in [759, *random.Random(0).sample(range(2560), 8)]:
        expected = reference.compute_gap(build_run(f"L28.N{index}", ids=ids), scored) - gap
        assert swept.to_pandas().loc[f"L28.N{index}"].item() == approx_values(expected, 1e-4)
    for weights, precision in (("16", "bfloat16"), ("32", "float32")):
        model = Model(InProcessClient(create_engine(DEFAULT, weights=weights)))
        other = model.decide().sweep(28).values
        assert model.info.precision == precision and other == approx_values(swept.values, 1e-4)
        assert select_top_indices(np.abs(other), 15).tolist() == select_top_indices(np.abs(swept.values), 15).tolist()


@pytest.mark.parametrize("case", [CASES[0], CASES[2]], ids=lambda case: case["model"])
def test_direct_pushes_sum_to_the_gap(case, get_engine):
    own = {name: case[name] for name in ("prompt", "text") if name in case}
    own["options"] = tuple(case["options"]) if "options" in case else None
    snapshot = start_exploration(get_engine(case["model"]), contrast=[FRANCE], **own).live.snapshot
    units = snapshot.table.units
    sublayers = units.direct[snapshot.layout.get_rows([Kind.MLP, Kind.ATTN])].sum()
    assert sublayers + units.embedding_direct + units.bias_direct == approx_values(case["gap"])


def test_three_neurons_flip_the_default_decision_and_its_reply(get_engine):
    choice = open_decision(get_engine, CASES[0])
    contents = ["CALCULATE: 12 + 7", "TOOL RESULT: 19", "ANSWER: 19"]
    assert [m["content"] for m in choice.messages[-3:]] == contents
    flipped = choice.flip()
    assert len(flipped.interventions) <= 3 and flipped.flipped and not choice.interventions
    assert [m["content"] for m in flipped.rerun().messages[-2:]] == ["What is 12 + 7?", contents[-1]]


def test_two_tools_are_decided_in_two_stages(get_engine):
    run = start_exploration(get_engine(DEFAULT), scenario="two-tools", contrast=["Who wrote Hamlet?"])
    conversation = run.live.snapshot.conversation
    first, second, _ = conversation.decisions
    assert first.pair == ("CALL", "ANSWER")
    assert "".join(second.shared) == "CALL get_"
    assert [option.piece for option in second.options] == ["weather", "time"]
    assert conversation.messages[-2].content == "TOOL RESULT: light rain"


def test_gpt2_name_movers_match_the_literature(get_engine):
    """Wang et al., arXiv 2211.00593."""
    model = Model(InProcessClient(get_engine(GPT2)))
    tables = [
        model.decide(text=text, options=(right, wrong)).units("all", heads=True).to_pandas()
        for text, right, wrong in sentences.generate_name_sentences(24, sentences.NAMES)
    ]
    mean = sum(tables) / len(tables)
    ranked = list(mean.sort_values("direct", ascending=False).index)
    assert set(ranked[:3]) == {"L9.H9", "L9.H6", "L10.H0"}
    assert set(ranked[-2:]) == {"L10.H7", "L11.H10"}
    assert abs(mean.measured["L9.H9"]) < mean.direct["L9.H9"] / 3


def test_pythia_equals_plain_hooks(get_engine):
    names = ("L2.H3", "L4.N9@all")
    snapshot = start_exploration(get_engine(PYTHIA), text=TEXT, options=NAMES, ablate=names).live.snapshot
    expected = ReferenceModel(PYTHIA).compute_gap(build_run(*names, ids=snapshot.run.ids), snapshot.scored)
    # Its logits are in the thousands, where float32 itself resolves little more than this.
    assert snapshot.lens.gap == approx_values(expected, 5e-3)
