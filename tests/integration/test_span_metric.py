"""The log-odds of a teacher-forced continuation as a metric, against plain hooks."""

from itertools import chain

import numpy as np
import pytest
from transformers import AutoTokenizer

from explorer.core.runs import ZERO, Intervention, Run, Scale, SetValues
from explorer.core.targets import AttentionEdge, Node, Path, TokenSpan, parse_target
from explorer.core.units import KINDS, Kind, Unit
from explorer.errors import UserError
from explorer.model.execution import incremental_executor, output, prefill
from explorer.model.kernels import attention
from tests.integration.test_intervention_targets import PATHS, generate_interventions
from tests.support import tiny
from tests.support.backends import (
    CONTRAST,
    IDS,
    OTHERS,
    PATCH,
    approx_array,
    build_run,
    create_backend_and_reference,
    force_long_prompt_paths,
    measure_effects,
    parse_interventions,
)
from tests.support.reference_model import ReferenceRun, compute_logit_gap

SPAN = (4162, 28, 2644, 19)
METRIC = (SPAN, None)


def assert_effects_match(backend, reference, run, variants, metric, tolerance=2e-4):
    gap = backend.compute_gap(run, metric)
    assert gap == approx_array(reference.compute_gap(run, metric), tolerance), run.interventions
    effects = measure_effects(backend, run, variants, metric)
    for variant, effect in zip(variants, effects, strict=True):
        # As a difference: a relative tolerance on the whole gap would hide small errors.
        expected = reference.compute_gap(run.add_interventions(variant), metric) - gap
        assert effect == approx_array(expected, tolerance), (run.interventions, variant)


@pytest.mark.parametrize("incremental", [True, False])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_mixed_interventions_equal_plain_hooks(family, incremental, tmp_path, monkeypatch):
    monkeypatch.setattr(prefill, "CHUNK_SIZE", 8)  # a chunk ends inside the span
    monkeypatch.setattr(attention, "_MAX_SHARED_PREFIX_QUERIES", 8)
    monkeypatch.setattr(output, "_MAX_LOGIT_ROWS", 9)
    backend, reference = create_backend_and_reference(tiny.build_model(tmp_path, family), OTHERS, incremental)
    features, unit = backend.get_features(KINDS), Unit(1, Kind.HEAD, 3)
    mix = generate_interventions(features.layout, np.random.default_rng([incremental, *family.encode()]))
    for count, fixed in ((0, (*PATHS[1::2], "@11", "@12", "@14", "L5.MLP", "L3.H1:12")), (3, ())):
        run = Run(IDS).add_interventions(next(mix) for _ in range(count))
        variants = [[next(mix) for _ in range(size)] for size in (1, 1, 1, 2)]
        assert_effects_match(backend, reference, run, [*variants, *map(parse_interventions, fixed)], METRIC)

    row = features.get_index(unit)
    statistics = backend.compute_unit_statistics(run, METRIC, "all", CONTRAST)
    for name, added in (
        ("patch_estimated", Intervention(Node(unit), PATCH)),
        ("estimated", Intervention(Node(unit, "all"))),
    ):
        assert statistics[name][row] == approx_array(reference.compute_slope(run, METRIC, added)), name
    expected = reference.gradient_x_input(run, METRIC)
    assert backend.compute_gradient_x_input(run, METRIC) == approx_array(expected)


@pytest.mark.parametrize(
    ("family", "incremental", "is_long"),
    [("llama", True, False), ("llama", True, True), ("lfm2", True, False), ("gpt_oss", False, True)],
)
def test_estimates_are_the_derivatives_of_plain_hooks(family, incremental, is_long, tmp_path, monkeypatch):
    backend, reference = create_backend_and_reference(tiny.build_model(tmp_path, family), OTHERS, incremental)
    if is_long:
        force_long_prompt_paths(monkeypatch)
        monkeypatch.setattr(incremental_executor, "MAX_INCREMENTAL_TOKENS", 3)
    get_index, unit = backend.get_features(KINDS).get_index, Unit(1, Kind.HEAD, 2)
    get_head_index = backend.get_features([Kind.HEAD]).get_index
    sender, receiver = Node(unit, TokenSpan(12, 12)), parse_target("L3.H1@all")
    for run, change in ((build_run("@3", "L3.H0:9"), ZERO), (build_run("L1.H2@all*2"), PATCH)):
        scores = {
            Node(unit, scope): backend.compute_attribution_scores(run, METRIC, change, scope)[get_index(unit)]
            for scope in ("decision", "all")
        }
        by_token = backend.compute_token_attribution(run, METRIC, KINDS, change)
        assert by_token.shape[1] == len(IDS)
        scores[sender] = by_token[get_index(unit), 12]
        paths = backend.compute_path_attribution(run, METRIC, receiver, change, [Kind.HEAD])
        values, tokens = paths.senders
        scores[Path(sender, receiver)] = values[get_head_index(unit), tokens.tolist().index(12)]
        for target, score in scores.items():
            expected = reference.compute_slope(run, METRIC, Intervention(target, change))
            assert score == approx_array(expected, 5e-5) and expected, target
        at_token = backend.compute_token_statistics(run, METRIC, 12, CONTRAST)[1 + (change == PATCH)]
        assert at_token[get_index(unit)] == approx_array(scores[sender], 5e-5)
        variant = [Intervention(Path(receiver, None), change)]
        assert paths.output == approx_array(measure_effects(backend, run, [variant], METRIC)[0])

    # For a small change, first-order estimates are accurate.
    run, change, head = build_run("@3"), Scale(0.98), Unit(5, Kind.HEAD, 2)
    paths = backend.compute_path_attribution(run, METRIC, receiver, change, [Kind.HEAD])
    assert paths.receivers.tokens[-1] == len(IDS) - 1
    variant = [Intervention(Path(receiver, Node(head)), change)]
    expected = pytest.approx(measure_effects(backend, run, [variant], METRIC)[0], 0.05, 2e-5)
    assert paths.receivers.values[get_head_index(head), -1] == expected

    # A knockout's estimate is first-order in the head's exact change.
    knockouts, outputs = backend.estimate_knockout_effects(run, METRIC), []
    blocked = run.add_interventions([Intervention(AttentionEdge(unit, TokenSpan(12, 12)))])
    reference.compute_logits(blocked, hooks=[(unit, lambda values: outputs.append(values[-1].numpy().copy()))])
    added = Intervention(Node(unit), SetValues(outputs[0].tobytes()))
    assert knockouts[1].shape[1] == len(IDS)
    assert knockouts[1][2, 12] == approx_array(reference.compute_slope(run, METRIC, added), 5e-5)


@pytest.fixture(scope="module", params=[True, False], ids=["incremental", "full"])
def subject(request, tiny_model):
    return create_backend_and_reference(tiny_model, incremental=request.param)


def test_a_one_token_span_equals_the_pair_against_all_other_tokens(subject):
    backend, _ = subject
    run, variants = build_run("L1.H2", "L2.MLP@all*2"), [*map(parse_interventions, ("@5", *PATHS))]

    def compute_figures(metric):
        backend.clear_caches()
        return [
            backend.compute_gap(run, metric),
            backend.compute_margin(run, metric),
            backend.compute_lens(run, metric).logprobs,
            measure_effects(backend, run, variants, metric),
            backend.compute_unit_statistics(run, metric, "all", CONTRAST),
            backend.compute_token_attribution(run, metric, KINDS, PATCH, steps=2),
            backend.estimate_knockout_effects(run, metric),
            list(backend.analyze_prompts(OTHERS, [metric] * 2, [Kind.HEAD])),
        ]

    np.testing.assert_equal(compute_figures(((7,), None)), compute_figures((7, None)))
    np.testing.assert_equal(compute_figures((None, (7,))), compute_figures((None, 7)))


def test_a_span_shares_no_cache_entry_with_a_prompt_of_the_same_tokens(subject):
    backend, reference = subject
    for run, metric in 2 * [(Run(IDS + SPAN[:-1]), (SPAN[-1], None)), (Run(IDS), (None, SPAN))]:
        assert backend.compute_gap(run, metric) == approx_array(reference.compute_gap(run, metric))
    expected = [reference.compute_gap(Run(OTHERS[0]), METRIC), reference.compute_gap(Run(OTHERS[1]), (7, 8))]
    assert backend.compute_gaps(OTHERS, [METRIC, (7, 8)]) == approx_array(expected)


def test_integrated_gradients_leave_the_spans_embeddings_unchanged(tiny_model):
    backend, reference = create_backend_and_reference(tiny_model, OTHERS[:1])
    unit, embedding = Unit(2, Kind.HEAD, 1), reference.model.get_input_embeddings()
    change = reference.get_activations(unit, OTHERS[0]) - reference.get_activations(unit, IDS)
    target = embedding.weight[list(OTHERS[0] + SPAN[:-1])]
    gate = change.new_zeros(len(IDS), 1).requires_grad_()
    hooks = [(unit, lambda values: values[: len(IDS)].add_(gate * change))]
    for weight in (0, 0.5):
        with embedding.register_forward_hook(lambda _, __, x, w=weight: x.lerp(target, w)):
            compute_logit_gap(
                ReferenceRun.from_metric(reference, Run(IDS), METRIC).compute_logits(hooks), METRIC
            ).backward()
    scores = backend.compute_token_attribution(Run(IDS), METRIC, KINDS, PATCH, steps=2)
    row = backend.get_features(KINDS).get_index(unit)
    assert scores[row] == approx_array(gate.grad[:, 0] / 2, 5e-5)


def test_the_margin_is_positive_only_if_greedy_decoding_writes_the_span(subject):
    backend, _ = subject
    run = build_run("L1.H2", "L2.MLP@all*2")
    greedy = tuple(chain.from_iterable(backend.generate_tokens(run, IDS, 3)))
    assert backend.compute_margin(run, (greedy, None)) > 0
    assert backend.compute_margin(run, (None, greedy)) < 0
    assert backend.compute_margin(run, ((*greedy, 7), None)) < 0


def test_the_lens_and_direct_attribution_use_the_least_certain_token(subject):
    backend, reference = subject
    greedy = tuple(chain.from_iterable(backend.generate_tokens(Run(IDS), IDS, 2)))
    metric, pair = ((*greedy, 7, greedy[0]), None), (7, None)
    logprobs = ReferenceRun.from_metric(reference, Run(IDS), metric).compute_logits().log_softmax(1)
    assert logprobs[range(4), list(metric[0])].argmin() == 2
    assert backend.find_least_certain_token(IDS, metric) == 2

    # The same interventions, on a run whose decision is at that token.
    run = build_run("L1.H2", "L2.MLP@all*2")
    token_run = build_run("L1.H2@14", "L2.MLP@all*2", ids=IDS + greedy)
    logprobs = backend.compute_lens(run, metric).logprobs
    assert logprobs[-1, 0] - logprobs[-1, 1] == approx_array(reference.compute_gap(token_run, pair))
    assert logprobs == approx_array(backend.compute_lens(token_run, pair).logprobs)
    actual = backend.compute_unit_statistics(run, metric, "decision", None)
    expected = backend.compute_unit_statistics(token_run, pair, "decision", None)
    rows = backend.get_features([Kind.NEURON, Kind.MLP]).rows
    for name in ("direct", "loudness"):
        assert actual[name][rows] == approx_array(expected[name][rows]), name
    assert actual["bias_direct"] == approx_array(expected["bias_direct"])
    at_decision = backend.compute_unit_statistics(run, pair, "decision", None)
    assert actual["activation"] == approx_array(at_decision["activation"])


def test_invalid_uses_of_a_span_are_refused(subject):
    backend, _ = subject
    for metric in (((), None), (SPAN, 7), (SPAN, SPAN)):
        with pytest.raises(UserError, match="a span must be non-empty, and paired with None"):
            backend.compute_gap(Run(IDS), metric)
    with pytest.raises(UserError, match="scores one token each"):
        list(backend.analyze_prompts([IDS], [METRIC], [Kind.HEAD]))


def test_a_likely_continuation_of_gpt2_equals_plain_hooks():
    encode = AutoTokenizer.from_pretrained(tiny.GPT2).encode
    ids, contrast_ids = (
        tuple(encode(f"We love {city}. We love {city}. We love")) for city in ("New York City", "old Cape Town")
    )
    metric = (tuple(encode(" New York City")), None)
    backend, reference = create_backend_and_reference(tiny.GPT2, (contrast_ids,))
    run = build_run("L5.H5", ids=ids)
    assert -3 < backend.compute_gap(run, metric) < 3  # so that log(1 − P) matters
    texts = ("L11.MLP", "L11.N7@all*9", "L10.H7@all=", "@8", "@9", "ATTN:8-10", "L8.H6/L9.H9@all")
    assert_effects_match(backend, reference, run, [*map(parse_interventions, texts)], metric, 1e-3)
    scores = backend.compute_attribution_scores(run, metric, ZERO, "all")
    added = parse_interventions("L9.H9@all")[0]
    row = backend.get_features(KINDS).get_index(added.target.unit)
    assert scores[row] == approx_array(reference.compute_slope(run, metric, added), 1e-3)
