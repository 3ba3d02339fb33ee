"""Maps, traces and circuits without a screen, against plain hooks and published heads."""

import json

import numpy as np
import pytest
import torch

import explorer
from explorer.analysis.maps import cells as map_cells
from explorer.controller import jobs
from explorer.core.runs import ZERO, Intervention, Patch, Run
from explorer.core.targets import parse_target
from explorer.core.units import Kind
from explorer.errors import UserError
from explorer.session.store import SessionWriter
from explorer.state import circuits
from explorer.views import registry
from explorer.views.rendering.themes import Palette, load_themes
from explorer.views.view import Frame
from tests.support import sentences, tiny
from tests.support.drivers import NAMES, create_engine, read_steps, run_command, run_json_command, start_exploration
from tests.support.reference_model import ReferenceModel

FORM = "<|endoftext|>When John and Mary went to the shops, {} gave the bag to"
TEXT, CONTRAST = FORM.format("John"), FORM.format("Mary")
FLAGS = ("--model", tiny.GPT2, "--text", TEXT, "--options", *NAMES, "--contrast", CONTRAST)
# Wang et al., arXiv 2211.00593
_HEADS = {0: (1, 10), 2: (2,), 3: (0,), 4: (11,), 5: (5, 8, 9), 6: (9,), 7: (3, 9), 8: (6, 10)}
_HEADS |= {9: (0, 6, 7, 9), 10: (0, 1, 2, 6, 7, 10), 11: (2, 9, 10)}
PUBLISHED = {f"L{layer}.H{head}" for layer, heads in _HEADS.items() for head in heads}


@pytest.fixture(scope="module")
def gpt2():
    return explorer.load(tiny.GPT2)


@pytest.fixture(scope="module")
def names(gpt2):
    return gpt2.decide(text=TEXT, options=NAMES, contrast=[CONTRAST])


def build_reference_gap(model, name, choice, contrast, options):
    """A function from places to the gap with them patched, or zeroed, by plain hooks."""
    theirs = model.decide(text=contrast, options=options).token_ids
    reference, snapshot = (ReferenceModel(name, contrasts=[tuple(theirs)]), choice._compute_snapshot())

    def compute_gap(places, change=None):
        change = change or Patch(snapshot.contrast)
        run = Run(tuple(choice.token_ids)).add_interventions(Intervention(place, change) for place in places)
        return float(reference.compute_gap(run, snapshot.scored))

    return compute_gap, float(reference.compute_gap(Run(tuple(theirs)), snapshot.scored))


def compute_circuit_gap(gpt2, choice, nodes):
    """Every other head takes its value on the contrast, which is as long."""
    model, theirs = (ReferenceModel(tiny.GPT2).model, gpt2.decide(text=CONTRAST, options=NAMES).token_ids)
    spared = torch.zeros(12, len(theirs), 12, dtype=torch.bool)
    for node in nodes:
        spared[node.unit.layer, node.scope.first, node.unit.index] = True
    for block, mask in zip(model.transformer.h, spared.repeat_interleave(64, 2), strict=True):
        block.attn.c_proj.register_forward_pre_hook(lambda _, x, m=mask: x[0].where(m, x[0][1]))
    first, second = choice._compute_snapshot().scored
    logits = model(torch.tensor([choice.token_ids, theirs])).logits[0, -1]
    return float(logits[first] - logits[second])


def test_lost_kept_and_paths_equal_plain_hooks(gpt2, names):
    gap, theirs = build_reference_gap(gpt2, tiny.GPT2, names, CONTRAST, NAMES)
    circuit, ours = names.circuit(), gap([])
    inside = [parse_target(name if "@" in name else f"{name}@14") for name in circuit.nodes]
    kept = compute_circuit_gap(gpt2, names, inside)
    assert circuit.lost == pytest.approx((ours - gap(inside)) / (ours - theirs), abs=1e-3)
    assert circuit.kept == pytest.approx((kept - theirs) / (ours - theirs), abs=1e-3)
    assert names.keep_only(circuit.nodes).gap == pytest.approx(kept, abs=1e-3)
    for name, effect in list(zip(circuit.paths.axes["path"], circuit.paths.values, strict=True))[:12:3]:
        assert effect == pytest.approx(gap([parse_target(name)]) - ours, abs=1e-3)
    curve = circuit.to_pandas()
    assert curve.loc[0].tolist() == pytest.approx([0, 0], abs=1e-3)
    assert curve.loc[20].tolist() == pytest.approx([0.95, 1.09], abs=0.01)


@pytest.mark.parametrize(
    ("form", "right", "wrong"),
    [
        ("Then Sarah and David had lunch at the office.{} gave a drink to", " David", " Sarah"),
        ("While Tom and Amy were cooking dinner,{} handed the knife to", " Amy", " Tom"),
    ],
)
def test_other_sentences_have_the_published_circuit(gpt2, form, right, wrong):
    text, contrast = (f"<|endoftext|>{form.format(name)}" for name in (wrong, right))
    choice = gpt2.decide(text=text, options=(right, wrong), contrast=[contrast])
    circuit, repeated = choice.circuit(), len(choice.tokens) - 5
    assert len(circuit.nodes) <= 30 and circuit.kept >= 0.8
    assert {name.partition("@")[0] for name in circuit.nodes[:8]} <= PUBLISHED
    assert f"L5.H5@{repeated}" in circuit.nodes


def test_a_fact_moves_from_the_subject_to_the_decision(gpt2):
    text, contrast = (f"The {it} is in the city of" for it in ("Eiffel Tower", "Colosseum"))
    choice = gpt2.decide(text=text, options=(" Paris", " Rome"), contrast=[contrast])
    values = choice.map("resid").values
    known = {(2, 4): 0.68675, (7, 4): 0.44331, (11, 4): 2.42477, (7, 9): 1.88755, (9, 9): -0.87844}
    assert [choice.gap + values[position] for position in known] == pytest.approx([*known.values()], abs=1e-3)
    strongest = np.abs(values).argmax(axis=1)
    assert set(strongest[:8]) <= {1, 2, 3, 4} and set(strongest[9:]) == {9}
    assert not values[:, 0].any()


@pytest.mark.parametrize("family", ["gemma2", "lfm2", "qwen3_moe"])
def test_maps_and_traces_equal_plain_hooks_beside_other_interventions(tmp_path, family):
    name, options = tiny.build_model(tmp_path, family), (" red", " blue")
    model, text, contrast = explorer.load(name), "The old grey owl is", "The hen is"
    for patching in (True, False):
        plain = model.decide(text=text, options=options, contrast=[contrast] * patching)
        choice = plain.patch("L0.MLP@1") if patching else plain.ablate("L0.MLP@1")
        gap, _ = build_reference_gap(model, name, choice, contrast, options)
        other, change = parse_target("L0.MLP@1"), None if patching else ZERO
        measured = {"L3.H2": choice.map("heads").values[3, 2]}
        for kind, token in (("attn", 0), ("attn", 2), ("mlp", 3), ("mlp", 4)):
            measured[f"L3.{kind}@{token}"] = choice.map(kind).values[3, token]
        measured |= choice.trace("L3.H1@3").to_pandas()["measured"][:3].to_dict()
        measured |= choice.trace("L1.MLP").to_pandas()["measured"][:2].to_dict()
        measured |= {f"{unit}@2": x for unit, x in _get_measured_effects(choice, 2, patching)}
        expected = [gap([other, parse_target(item)], change) - choice.gap for item in measured]
        assert list(measured.values()) == pytest.approx(expected, abs=1e-3)


def _get_measured_effects(choice, token, patching):
    table = choice.units_at(token, 1, heads=True).to_pandas()
    return table["patch_measured" if patching else "measured"].items()


def test_the_calculator_is_not_called_a_circuit():
    model = explorer.load(tiny.DEFAULT)
    choice = model.decide(prompt="What is 12 + 7?", contrast=["What is the capital of France?"])
    circuit = choice.circuit()
    assert circuit.verdict == "necessary, not sufficient"
    assert circuit.lost >= 0.8 and circuit.to_pandas()["kept"].max() < 0.8


def test_what_cannot_be_traced_or_found_is_named(gpt2, names):
    alone = gpt2.decide(text=TEXT, options=NAMES)
    same = gpt2.decide(text=TEXT, options=NAMES, contrast=[TEXT])
    for attempt, cause in (
        (alone.circuit, "needs contrast"),
        (same.circuit, "no difference"),
        (lambda: names.circuit(["L3.MLP"]), "heads at single tokens"),
        (lambda: names.trace("L3.RESID"), "heads, neurons or sublayers"),
        (lambda: names.trace("@3"), "starts from a head"),
        (lambda: names.trace("L3.H0@15"), "no token 15"),
        (lambda: names.map("neurons"), "no map"),
        (lambda: names.ablate("@3").units_at(3), "is removed"),
    ):
        with pytest.raises(UserError, match=cause):
            attempt()


def test_a_report_is_saved_verified_and_exported(capsys, tmp_path):
    session, page = tmp_path / "names.session", tmp_path / "names.html"
    request_arguments = ("--map", "resid", "--trace", "L8.H6", "--circuit", "--save", session)
    report = run_json_command(capsys, "report", *FLAGS, *request_arguments)
    assert report["gap"] + report["map"][6][10] == pytest.approx(-2.71828, abs=1e-3)
    assert np.shape(report["map"]) == (12, 15) and not np.any(np.array(report["map"])[:, :10])
    assert report["senders"][0]["place"] == "L5.H5@10/L8.H6"
    assert report["gap"] + report["senders"][0]["measured"] == pytest.approx(2.27081, abs=1e-3)
    assert report["receivers"][0]["place"] == "L8.H6/L9.H9"
    circuit = report["circuit"]
    assert {"size": len(circuit["nodes"]), "kept": circuit["kept"], "lost": circuit["lost"]} in circuit["curve"]
    mover, inductor = circuit["roles"]["L9.H9"], circuit["roles"]["L5.H5@10"]
    assert (mover["reads"][0][0], mover["promotes"][0][0].strip()) == (4, "Mary")
    assert inductor["reads"][0][0] == 3  # the token after the first "John"
    assert run_command(capsys, "verify", session)[0] == 0
    assert run_command(capsys, "export", session, "--output", page)[0] == 0
    for title in ("Map · residual patched", "Paths of L8.H6", "Necessary and sufficient"):
        assert title in page.read_text()
    for figure, label in (("map", "residual patched"), ("circuit", "necessary and sufficient")):
        picture = tmp_path / f"{figure}.svg"
        assert run_command(capsys, "export", session, "--output", picture, "--figure", figure)[0] == 0
        assert label in picture.read_text()


def test_a_long_map_waits_and_a_kept_circuit_replays(tiny_model, monkeypatch, tmp_path):
    monkeypatch.setattr(map_cells, "AUTO_MEASURE_SECONDS", 0)
    steps, palette = {}, Palette.from_theme(load_themes()[0]["dark"], colour=False)
    request_arguments = {"text": "The old grey owl is", "options": (" red", " blue"), "contrast": ["A hen was"]}
    run = start_exploration(create_engine(tiny_model), steps.__setitem__, **request_arguments)

    def render_text(snapshot):
        lines = registry.get_active_view(snapshot, "lens").render_lines(snapshot, Frame(palette, 78, 18))
        return "\n".join("".join(segment.text for segment in line) for line in lines)

    waiting = run.run_action(registry.show_view, "lens", "map mlp")
    assert "M takes" in render_text(waiting) and 0 < map_cells.get_map_cells(waiting, Kind.MLP).unmeasured_count < 30
    swept = run.run_action(jobs.start_sweep, *registry.get_active_view(waiting, "lens").plan_sweep(waiting))
    assert "all measured" in render_text(swept) and "~" not in render_text(swept)
    verdict = render_text(run.run_action(circuits.find_circuit)).splitlines()[0]
    run.run_action(circuits.toggle_isolation)
    SessionWriter(tmp_path / "kept.session").create_file(steps)
    assert " lose " in verdict and verdict in render_text(read_steps(tmp_path / "kept.session")[-1].snapshot)


def test_a_study_tests_a_circuit_on_pairs_that_did_not_choose_it(capsys, tmp_path):
    rows = [
        {"text": text, "contrast": text.replace(f",{wrong}", f",{right}"), "options": [right, wrong]}
        for text, right, wrong in sentences.generate_name_sentences(12, sentences.NAMES)
    ]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    study = run_json_command(capsys, "study", tmp_path / "pairs.jsonl", "--model", tiny.GPT2)
    circuit, verdict = study["circuit"], study["verdicts"][-1]
    assert circuit["lost"]["low"] > 0.8 and circuit["kept"]["mean"] > 0.7
    assert verdict["answer"] == (circuit["kept"]["mean"] >= 0.8) and "necessary" in verdict["word"]
    assert sorted(circuit["chosen_on"] + circuit["held_out"]) == list(range(12))
    assert set(circuit["heads"][:6]) <= PUBLISHED
    for share in (circuit["kept"], circuit["lost"]):
        assert max(share["random"]) < share["low"] < share["mean"] < share["high"]
