"""Every method of the backend on tiny random models of many families, against plain hooks."""

import pickle
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch

from explorer.core.runs import ZERO, Intervention, Run
from explorer.core.targets import Node
from explorer.core.units import KINDS, Kind, Unit
from explorer.model.execution import incremental_executor, prefill
from explorer.model.interventions import hook_dispatch
from tests.support import tiny
from tests.support.backends import (
    CONTRAST,
    IDS,
    OTHERS,
    PATCH,
    SCORED,
    approx_array,
    build_run,
    create_backend,
    create_backend_and_reference,
    force_long_prompt_paths,
    measure_effects,
    parse_interventions,
    subjects,
)
from tests.support.reference_model import compute_logit_gap

ACTIVE = ("L1.H2", "L2.MLP*2", "L5.H0@all*-1")


def sample_units(layout):
    sites = [(layer, kind) for layer in (0, 1, 4, 5) for kind in KINDS if layout.count_units(layer, kind)]
    return [Unit(layer, kind, layout.count_units(layer, kind) // 2) for layer, kind in sites]


@subjects
def test_every_method_equals_plain_hooks(family, incremental, tmp_path, monkeypatch):
    monkeypatch.setattr(prefill, "CHUNK_SIZE", 6)
    monkeypatch.setattr(prefill, "_DENSE_BYTES", 5000)  # the first chunk's
    backend, reference = create_backend_and_reference(tiny.build_model(tmp_path, family), incremental=incremental)
    layout, run = backend.get_features(KINDS).layout, build_run(*ACTIVE)

    assert backend.compute_gap(run.baseline, SCORED) == approx_array(reference.compute_gap(run.baseline, SCORED))
    lens, attention = backend.compute_lens(run, SCORED), backend.compute_attention(run)
    for layer in range(tiny.LAYERS):
        assert lens.logprobs[layer + 1] == approx_array(reference.compute_lens(run, SCORED, layer))
        if layout.count_units(layer, Kind.HEAD):
            assert attention[layer] == approx_array(reference.compute_attention(run, layer))
    top = reference.compute_logprobs(run).topk(5)
    assert (lens.top[-1].tolist(), lens.top_logprobs[-1]) == (top[1].tolist(), approx_array(top[0]))

    units = sample_units(layout) + [intervention.target.unit for intervention in run.interventions]
    changes = [[Intervention(Node(unit), change)] for unit in units for change in (ZERO, PATCH)]
    gaps = [reference.compute_gap(run.add_interventions(variant), SCORED) for variant in changes]
    assert measure_effects(backend, run, changes) + reference.compute_gap(run, SCORED) == approx_array(gaps)

    figures = backend.compute_unit_statistics(run, SCORED, "decision", CONTRAST)
    everywhere = backend.compute_unit_statistics(run, SCORED, "all", None)["estimated"]
    for unit in units[::-3] + units[-3:]:
        row, others = layout.get_row(unit), run.remove_target(Node(unit, "all"))
        for actual, added in [
            (figures["estimated"], Intervention(Node(unit))),
            (figures["patch_estimated"], Intervention(Node(unit), PATCH)),
            (everywhere, Intervention(Node(unit, "all"))),
        ]:
            assert actual[row] == approx_array(reference.compute_slope(others, SCORED, added)), added

    expected = reference.gradient_x_input(run, SCORED)
    assert backend.compute_gradient_x_input(run, SCORED) == approx_array(expected)
    by_token = backend.compute_token_attribution(run, SCORED, [Kind.HEAD, Kind.MLP], ZERO)
    force_long_prompt_paths(monkeypatch)
    assert backend.compute_gradient_x_input(run, SCORED) == approx_array(expected)
    for max_tokens in (incremental_executor.MAX_INCREMENTAL_TOKENS, 3):
        monkeypatch.setattr(incremental_executor, "MAX_INCREMENTAL_TOKENS", max_tokens)
        assert backend.compute_token_attribution(run, SCORED, [Kind.HEAD, Kind.MLP], ZERO) == approx_array(by_token)

    written = IDS + tuple(chain.from_iterable(backend.generate_tokens(run, IDS, 5, hint=IDS)))
    logprobs = np.concatenate(list(backend.compute_logprobs(run, written[:-1], len(IDS) - 1)))
    for row, length in zip(logprobs, range(len(IDS), len(IDS) + 5), strict=True):
        expected = reference.compute_logprobs(run, written[:length])
        assert (written[length], row[:99]) == (expected.argmax(), approx_array(expected[:99]))

    head = Unit(3, Kind.HEAD, 1)
    assert backend.describe_unit(run.baseline, head)[0] == approx_array(
        reference.get_activations(head, IDS).norm(dim=1)
    )
    activation = backend.compute_contrast_activation(CONTRAST)[layout.get_row(head)]
    assert activation == approx_array(reference.get_aligned_activations(head, IDS)[-1].norm())

    sequences = [IDS, *OTHERS, IDS[:2], IDS[:1]]  # padded to one length, where the family allows
    scoreds = [SCORED, SCORED[::-1], (None, 7), (7, None), SCORED]
    expected = list(map(reference.compute_gap, map(Run, sequences), scoreds))
    assert backend.compute_gaps(sequences, scoreds) == approx_array(expected)
    features = backend.get_features([Kind.HEAD])
    surveyed = list(backend.analyze_prompts(sequences, scoreds, [Kind.HEAD]))
    assert [rows[-1, 0] - rows[-1, 1] for rows, _ in surveyed] == approx_array(expected)
    values, slopes = surveyed[2][1][:, features.get_columns(head)]
    zeroing = Intervention(Node(head))
    assert -values @ slopes == approx_array(reference.compute_slope(Run(sequences[2]), scoreds[2], zeroing))

    own = backend.compute_unit_statistics(run.baseline, SCORED, "decision", None)
    if not hasattr(reference.config, "final_logit_softcapping") or family == "gemma3_text":
        rest = own["embedding_direct"] + own["bias_direct"]
        sublayers = own["direct"][layout.get_rows([Kind.MLP, Kind.ATTN])].sum()
        assert sublayers + rest == approx_array(backend.compute_gap(run.baseline, SCORED))
    if reference.get_module(3, "H").bias is None:
        heads, whole = (own["direct"][layout.get_slice(3, kind)] for kind in (Kind.HEAD, Kind.ATTN))
        assert heads.sum() == approx_array(whole[0])


@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text", "gpt2", "qwen3_5_text", "qwen3_moe"])
def test_sixteen_bit_weights_equal_float32(family, tmp_path):
    directory = tiny.build_model(tmp_path, family, torch.bfloat16)
    (_, full), (model, half) = (create_backend(directory, weights=item) for item in ("32", "16"))
    assert model.info.precision == "bfloat16"
    assert half.compute_lens(Run(IDS), SCORED).logprobs == approx_array(full.compute_lens(Run(IDS), SCORED).logprobs)
    ours, theirs = (item.compute_unit_statistics(Run(IDS), SCORED, "decision", None) for item in (half, full))
    assert ours["estimated"] == approx_array(theirs["estimated"])
    assert ours["direct"] == approx_array(theirs["direct"])


def test_short_prompts_and_those_at_the_rope_switch(tmp_path):
    backend, reference = create_backend_and_reference(tiny.build_model(tmp_path, "phi3"))
    for length in (1, 2, 12, 13, 14):
        run = Run(IDS[:length])
        assert backend.compute_gap(run, (7, None)) == approx_array(reference.compute_gap(run, (7, None)))
    logprobs = np.concatenate(list(backend.compute_logprobs(Run(()), IDS, 9)))
    expected = [reference.compute_logprobs(Run(IDS[:length]))[7] for length in range(10, len(IDS) + 1)]
    assert logprobs[:, 7] == approx_array(expected)


def test_loudness_and_promoted_tokens_follow_their_definitions(tiny_model):
    backend, reference = create_backend_and_reference(tiny_model)
    unit, figures = (Unit(3, Kind.NEURON, 7), backend.compute_unit_statistics(Run(IDS), SCORED, "all", None))
    row, activation = (backend.get_features(KINDS).get_index(unit), reference.get_activations(unit, IDS)[-1, 0])
    direction, norm = reference.get_module(3, "N").weight[:, 7], reference.model.model.norm
    assert figures["activation"][row] == approx_array(activation)
    loud = compute_logit_gap(reference.model.lm_head(norm(direction)), SCORED)
    assert figures["loudness"][row] == approx_array(activation * loud)
    scale = reference.get_activations("L5.RESID", IDS)[-1].square().mean().rsqrt()
    shifts = reference.model.lm_head(activation * direction * norm.weight * scale)
    assert figures["direct"][row] == approx_array(compute_logit_gap(shifts, SCORED))
    assert backend.describe_unit(build_run("L3.N7"), unit)[1][:999] == approx_array((shifts - shifts.mean())[:999])


def test_features_travel_and_fix_a_unit(tiny_model):
    backend, reference = create_backend_and_reference(tiny_model, contrasts=OTHERS[:1])
    features = pickle.loads(pickle.dumps(backend.get_features([Kind.HEAD, Kind.RESID])))
    ((_, (values, _)),) = backend.analyze_prompts(OTHERS[:1], [SCORED], [Kind.HEAD, Kind.RESID])
    fixed = Run(IDS).add_interventions([features.make_patch(Unit(2, Kind.HEAD, 1), values)])
    assert backend.compute_gap(fixed, SCORED) == approx_array(reference.compute_gap(build_run("L2.H1="), SCORED))


def test_loading_leaves_the_files_as_they_were(tiny_model):
    file = Path(tiny_model) / "model.safetensors"
    before = file.read_bytes()
    create_backend(tiny_model)[1].compute_gap(Run(IDS), SCORED)
    assert file.read_bytes() == before


@pytest.mark.parametrize(("checkpointed", "incremental"), [(False, True), (True, True), (True, False)])
def test_interruptions_at_any_moment_change_no_figure(tiny_model, checkpointed, incremental, monkeypatch):
    if checkpointed:
        force_long_prompt_paths(monkeypatch)
    _, backend = create_backend(tiny_model, incremental=incremental)
    ours = build_run("L1.H1", "L4.MLP@all", "L3.H0:2-5", "L0.MLP@10=", "L1.H0@11/L4.H1")
    theirs = build_run("L0.MLP", "L2.ATTN:1")
    variants = [parse_interventions(text) for text in ("L2.N1", "L2.H1@3", "@4", "@5", "L1.H2/OUT")]

    def compute_results():
        backend.clear_caches()
        return [
            measure_effects(backend, ours, variants),
            backend.compute_gradient_x_input(ours, SCORED),
            backend.compute_attribution_scores(ours, SCORED, ZERO, "all"),
            backend.compute_unit_statistics(ours, SCORED, "decision", CONTRAST)["direct"],
            list(chain.from_iterable(backend.generate_tokens(ours, IDS, 4))),
        ]

    def run_urgent_query():
        return backend.compute_attribution_scores(theirs, SCORED, ZERO, "decision")

    undisturbed, expected = compute_results(), run_urgent_query()
    rng, interruptions = np.random.default_rng(0), []

    def maybe_interrupt():
        if rng.random() < 0.03:
            with hook_dispatch.use_pause_callback(lambda: None):
                interruptions.append(run_urgent_query())

    with hook_dispatch.use_pause_callback(maybe_interrupt):
        disturbed = compute_results()
    assert len(interruptions) > 10
    for one, other in zip(disturbed, undisturbed, strict=True):
        assert one == approx_array(other, 1e-4)
    assert np.array(interruptions) == approx_array([expected] * len(interruptions), 1e-4)
