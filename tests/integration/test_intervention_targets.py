"""Removals, readings, units at any token and paths, against plain hooks and known figures."""

import json
from itertools import chain, product
from pathlib import Path as File

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from explorer.core.alignment import align_tokens
from explorer.core.runs import ZERO, Intervention, Run, Scale, SetValues
from explorer.core.targets import AttentionEdge, Node, Path, TokenSpan, parse_target
from explorer.core.units import KINDS, Kind, Unit
from explorer.errors import UserError
from explorer.model.execution import prefill
from explorer.model.kernels import attention
from tests.support import reference_model as reference
from tests.support import tiny
from tests.support.backends import (
    CONTRAST,
    IDS,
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

DATA = File(__file__).parents[1] / "data"
LAST = len(IDS) - 1
PATHS = ("L1.H1@10/L5.H2=", "L1.H1@10/L3.MLP@all=", "L3.ATTN/L3.MLP", "L0.MLP@all/OUT*2")


def generate_interventions(layout, rng):
    """An endless mix, on few units so that they meet."""
    sites = [site for site in product(range(layout.layer_count), KINDS) if layout.count_units(*site)]

    def pick_option(options):
        return options[rng.integers(len(options))]

    def pick_span(longest=4):
        first = int(rng.integers(len(IDS)))
        return TokenSpan(first, min(LAST, first + int(rng.integers(longest))))

    def pick_node(kinds=KINDS):
        site = pick_option([site for site in sites if site[1] in kinds])
        unit = Unit(*site, int(rng.integers(min(2, layout.count_units(*site)))))
        return Node(unit, pick_option(["decision", "all", pick_span(), pick_span()]))

    while True:
        change = pick_option([ZERO, Scale(2.5), PATCH, PATCH])
        low, high = sorted([pick_node(KINDS[:4]), pick_node(KINDS[:4])], key=lambda item: item.unit.depth)
        head, single = pick_node([Kind.HEAD]).unit, pick_node()
        if single.unit.kind is Kind.RESID and change == ZERO:  # a norm of nothing is all rounding
            single = pick_node(KINDS[:4])
        yield pick_option(
            [
                Intervention(single, change),
                Intervention(single, change),
                Intervention(pick_span(2)),
                Intervention(AttentionEdge(pick_option([head, Unit(head.layer, Kind.ATTN), None]), pick_span(2))),
                Intervention(Path(low, high if low.unit.depth < high.unit.depth else None), change),
            ]
        )


@subjects
def test_mixed_interventions_equal_plain_hooks(family, incremental, tmp_path, monkeypatch):
    monkeypatch.setattr(prefill, "CHUNK_SIZE", 9)
    monkeypatch.setattr(attention, "_MAX_SHARED_PREFIX_QUERIES", 8)
    backend, reference_model = create_backend_and_reference(tiny.build_model(tmp_path, family), incremental=incremental)
    rng = np.random.default_rng(list(family.encode()))
    mix = generate_interventions(backend.get_features(KINDS).layout, rng)
    for count in (0, 2, 3, 5):
        run = Run(IDS).add_interventions(next(mix) for _ in range(count))
        note = ", ".join(map(str, run.interventions))
        gap = reference_model.compute_gap(run, SCORED)
        assert backend.compute_gap(run, SCORED) == approx_array(gap), note
        assert backend.compute_attention(run)[5] == approx_array(reference_model.compute_attention(run, 5)), note

        variants = [[next(mix) for _ in range(size)] for size in (1, 1, 1, 1, 1, 2, 3)]
        variants += [parse_interventions(text) for text in PATHS] if count == 2 else []
        for variant, effect in zip(variants, measure_effects(backend, run, variants), strict=True):
            expected = reference_model.compute_gap(run.add_interventions(variant), SCORED)
            assert gap + effect == approx_array(expected), f"{note} + {', '.join(map(str, variant))}"

        written = IDS + tuple(chain.from_iterable(backend.generate_tokens(run, IDS, 3)))
        assert written[-1] == reference_model.compute_logits(run, written[:-1]).argmax(), note
        for ids in (written, (*IDS[:11], 7, 8, 9)):
            (actual,) = np.concatenate(list(backend.compute_logprobs(run, ids, len(ids) - 1)))
            assert actual[:99] == approx_array(reference_model.compute_logprobs(run, ids)[:99]), note

        assert backend.compute_gradient_x_input(run, SCORED) == approx_array(
            reference_model.gradient_x_input(run, SCORED)
        )
        unit = Unit(1, Kind.HEAD, 3)
        row = backend.get_features(KINDS).get_index(unit)
        figures = backend.compute_unit_statistics(run, SCORED, "decision", CONTRAST)
        slope = reference_model.compute_slope(run, SCORED, Intervention(Node(unit), PATCH))
        assert figures["patch_estimated"][row] == approx_array(slope), note
        slopes = backend.compute_token_attribution(run, SCORED, KINDS, ZERO)
        slope = reference_model.compute_slope(run, SCORED, Intervention(Node(unit, TokenSpan(3, 3))))
        assert slopes[row, 3] == approx_array(slope), note
        seen, trial = [], reference.ReferenceRun(reference_model, run)
        trial.compute_logits([(unit, lambda values, seen=seen: seen.append(values.norm(dim=1)))])
        assert backend.describe_unit(run, unit)[0] == approx_array(trial.scatter_values(seen[0])), note


@pytest.mark.parametrize("case", json.loads((DATA / "places.json").read_text()))
def test_known_gaps_of_real_models(case):
    ids, contrast, scored = map(tuple, (case["ids"], case["contrast_ids"], case["scored"]))
    _, backend = create_backend(case["model"], (contrast,))
    variants = [
        parse_interventions(*case.get("ablate", []), *(f"{place}=" for place in case.get("patch", [])))
        for case in case["cases"]
    ]
    gap, expected = backend.compute_gap(Run(ids), scored), [case["gap"] for case in case["cases"]]
    assert gap == approx_array(case["gap"], 1e-3)
    assert gap + measure_effects(backend, Run(ids), variants, scored) == approx_array(expected, 1e-3)
    assert [backend.compute_gap(Run(ids).add_interventions(variant), scored) for variant in variants] == approx_array(
        expected, 1e-3
    )


def densify_paths(paths):
    sides = np.zeros((2, len(paths.senders.values), len(IDS)))
    for side, (values, tokens) in zip(sides, paths[:2], strict=True):
        side[:, tokens] = values
    return paths._replace(senders=sides[0], receivers=sides[1])


@pytest.mark.parametrize(
    ("family", "incremental"), [("llama", True), ("gpt_oss", True), ("lfm2", True), ("gpt_oss", False)]
)
@pytest.mark.parametrize("is_long", [False, True])
def test_estimates_are_the_slopes_of_plain_hooks(family, incremental, is_long, tmp_path, monkeypatch):
    backend, reference_model = create_backend_and_reference(tiny.build_model(tmp_path, family), incremental=incremental)
    if is_long:
        force_long_prompt_paths(monkeypatch)
    kinds, node = [Kind.HEAD, Kind.MLP, Kind.ATTN], Node(Unit(3, Kind.HEAD, 1), TokenSpan(12, 14))
    index = backend.get_features(kinds).get_index
    early, late = Unit(1, Kind.HEAD, 2), Unit(5, Kind.ATTN)
    for run, change in [(build_run("@3", "L1.H2@8-9*2"), ZERO), (build_run("L0.MLP@all="), PATCH)]:

        def compute_expected_slope(place, run=run, change=change):
            return approx_array(reference_model.compute_slope(run, SCORED, Intervention(place, change)), 2e-5)

        tokens = backend.compute_token_attribution(run, SCORED, kinds, change)
        paths = densify_paths(backend.compute_path_attribution(run, SCORED, node, change, kinds))
        into_output = densify_paths(backend.compute_path_attribution(run, SCORED, None, change, kinds)).senders
        for token in (3, 4, 9, 12):
            sender = Node(early, TokenSpan(token, token))
            assert tokens[index(early), token] == compute_expected_slope(sender)
            assert paths.senders[index(early), token] == compute_expected_slope(Path(sender, node))
        assert into_output[index(late), LAST] == compute_expected_slope(Path(Node(late), None))
        assert not paths.senders[index(late)].any()
        assert not paths.receivers[index(early)].any()
        everywhere = backend.compute_attribution_scores(run, SCORED, change, "all")[backend.get_features(kinds).rows]
        assert everywhere == approx_array(tokens.sum(1), 2e-5)

    # A small change is all first order.
    run, slight = build_run("@3"), Scale(0.98)
    paths = densify_paths(backend.compute_path_attribution(run, SCORED, node, slight, kinds))
    receivers = [Node(late), Node(Unit(5, Kind.HEAD, 2)), Node(Unit(4, Kind.MLP), TokenSpan(13, 13))]
    variants = [[Intervention(Path(node, receiver), slight)] for receiver in (*receivers, None)]
    actual = [
        paths.receivers[index(receiver.unit), position]
        for receiver, position in zip(receivers, (14, 14, 13), strict=True)
    ]
    assert [*actual, paths.output] == pytest.approx(measure_effects(backend, run, variants), 0.05, 1e-5)

    # So is the head's effect here, but not the reading's effect on the head.
    readings, head = backend.estimate_knockout_effects(run, SCORED), Unit(5, Kind.HEAD, 2)
    assert readings[5][2, 3] == 0
    blocked = run.add_interventions([Intervention(AttentionEdge(head, TokenSpan(12, 12)))])
    seen = []
    reference_model.compute_logits(blocked, hooks=[(head, lambda values: seen.append(values[-1].numpy().copy()))])
    moved = Intervention(Node(head), SetValues(seen[0].tobytes()))
    assert readings[5][2, 12] == approx_array(reference_model.compute_slope(run, SCORED, moved), 2e-5)


def test_integrated_gradients_average_the_way_to_the_contrast(tiny_model):
    other = (*IDS[:9], 4162, *IDS[10:])
    backend, reference_model = create_backend_and_reference(tiny_model, contrasts=(other,))
    actual = backend.compute_token_attribution(Run(IDS), SCORED, [Kind.HEAD], PATCH, steps=4)
    head, embedding = Unit(2, Kind.HEAD, 1), reference_model.model.get_input_embeddings()
    change = (reference_model.get_activations(head, other) - reference_model.get_activations(head, IDS)).detach()
    theirs, slopes = embedding.weight[list(other)], []
    for share in (0, 0.25, 0.5, 0.75):
        gate = change.new_zeros(len(IDS), 1).requires_grad_()
        with embedding.register_forward_hook(lambda _, __, out, s=share: out.lerp(theirs, s)):
            logits = reference_model.compute_logits(Run(IDS), hooks=[(head, lambda v, g=gate: v.add_(g * change))])
        reference.compute_logit_gap(logits, SCORED).backward()
        slopes.append(gate.grad[:, 0].numpy())
    assert actual[backend.get_features([Kind.HEAD]).get_index(head)] == approx_array(np.mean(slopes, 0), 2e-5)


@pytest.mark.parametrize("incremental", [True, False])
def test_what_cannot_be_done_is_said(tmp_path, incremental):
    _, backend = create_backend(tiny.build_model(tmp_path, "gpt_oss"), incremental=incremental)
    assert backend.compute_gap(build_run("L1.H0:10-14"), SCORED)
    for run, message in [
        (build_run("L0.H0:10-14"), "every token that a head of layer 0 can read"),  # its whole window
        (build_run("L1.H0:0-7", "ATTN:8-12", "@13-14"), "every token that a head of layer"),
        (build_run("@0-14"), "removes every token"),
        (build_run("@3*2"), "not scaled or patched"),
        (build_run("L1.H0@15"), "no token 15"),
        (build_run("L1.N0"), "no neurons"),
    ]:
        with pytest.raises(UserError, match=message):
            backend.compute_gap(run, SCORED)
        with pytest.raises(UserError, match=message):
            measure_effects(backend, Run(IDS), [run.interventions])


@settings(max_examples=300)
@given(*[st.lists(st.integers(0, 2), min_size=1, max_size=7)] * 2)
def test_alignment_follows_its_definition(ours, theirs):
    assert list(map(list, align_tokens(ours, theirs))) == reference.align_tokens(ours, theirs)


@pytest.mark.parametrize("is_long", [False, True])
def test_figures_at_a_token_lift_a_units_own_change_there(tiny_model, is_long, monkeypatch):
    backend, reference_model = create_backend_and_reference(tiny_model)
    if is_long:
        force_long_prompt_paths(monkeypatch)
    others, layout = build_run("@3", "L0.MLP@6*2"), backend._structure.layout
    _, *slopes = backend.compute_token_statistics(
        others.add_interventions(parse_interventions("L1.H0@10")), SCORED, 10, CONTRAST
    )
    own, beside = (parse_target(name) for name in ("L1.H0@10", "L2.N3@10"))
    for actual, change in zip(slopes, (ZERO, PATCH), strict=True):
        for node, run in ((own, others), (beside, others.add_interventions(parse_interventions("L1.H0@10")))):
            expected = reference_model.compute_slope(run, SCORED, Intervention(node, change))
            assert actual[layout.get_row(node.unit)] == approx_array(expected, 2e-5) and expected
