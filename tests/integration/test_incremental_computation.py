"""What the backend computes and what it spares, counted in tokens through blocks. Also sampling."""

from collections import Counter

import numpy as np
import pytest
import torch

from explorer.core.runs import ZERO, Run
from explorer.core.targets import Node
from explorer.core.units import Kind, Unit
from explorer.model.attribution import estimates
from explorer.model.execution import checkpointing, incremental_executor
from explorer.model.execution.incremental import IncrementalRunner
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
    generate_reply,
    measure_effects,
    parse_interventions,
)


@pytest.fixture(scope="module")
def instrumented_backend(tiny_model):
    model, backend = create_backend(tiny_model)
    work = Counter()  # of each layer, the tokens that it has taken in
    for layer, block in enumerate(model.structure.blocks):
        block.input_layernorm.register_forward_hook(
            lambda _, __, out, layer=layer: work.update({layer: out.shape[:2].numel()})
        )
    if step := model.executor.loader.get_step():
        run_programs = step._interpreter.run_programs

        def count_step(contexts, first_layer, token_count):
            run_programs(contexts, first_layer, token_count)
            work.update(dict.fromkeys(range(first_layer, tiny.LAYERS), token_count))

        step._interpreter.run_programs = count_step
    return backend, work


@pytest.fixture
def counting_backend(instrumented_backend):
    backend, work = instrumented_backend
    backend.clear_caches()
    backend.compute_lens(Run(IDS), SCORED)
    work.clear()
    return instrumented_backend


@pytest.mark.parametrize(
    ("place", "lowest", "tokens"),
    [("L4.H1", 4, 1), ("L3.H1:2-5", 3, 1), ("L3.MLP@all", 3, 15), ("L2.N1@10", 2, 5), ("@9", 0, 5)],
)
def test_an_intervention_runs_only_its_own_rectangle(counting_backend, place, lowest, tokens):
    backend, work = counting_backend
    backend.compute_lens(build_run(place), SCORED)
    backend.compute_attention(build_run(place))
    assert work == dict.fromkeys(range(lowest, tiny.LAYERS), tokens)


def test_other_prompts_leave_the_one_on_screen_ready(counting_backend):
    backend, work = counting_backend
    for token in range(20):
        measure_effects(backend, Run((token, *IDS)), [parse_interventions("L1.H1")])
    work.clear()
    backend.compute_lens(build_run("L5.H1"), SCORED)
    assert work == {5: 1}


def test_a_long_gradient_runs_each_block_once(counting_backend, monkeypatch):
    backend, work = counting_backend
    force_long_prompt_paths(monkeypatch)
    backend.compute_gradient_x_input(Run(IDS), SCORED)
    assert work == dict.fromkeys(range(tiny.LAYERS), len(IDS))


def test_long_estimates_run_each_block_once_and_none_below_their_unit(counting_backend, monkeypatch):
    backend, work = counting_backend
    force_long_prompt_paths(monkeypatch)
    monkeypatch.setattr(incremental_executor, "MAX_INCREMENTAL_TOKENS", 3)
    backend.compute_token_attribution(Run(IDS), SCORED, [Kind.HEAD], ZERO)
    assert work == dict.fromkeys(range(tiny.LAYERS), len(IDS))
    monkeypatch.setattr(estimates, "_MAX_BATCHED_SUFFIX", 0)
    backend.compute_lens(run := build_run("L4.H1@all"), SCORED)
    work.clear()
    backend.compute_unit_statistics(run, SCORED, "all", None)
    assert [tokens // len(IDS) for _, tokens in sorted(work.items())] == [1, 1, 1, 1, 2, 2]


def test_a_multi_token_runner_keeps_only_the_activations_that_fit(counting_backend, monkeypatch):
    backend, work = counting_backend
    force_long_prompt_paths(monkeypatch)
    two_blocks = 2 * checkpointing.estimate_block_bytes(backend._structure, len(IDS))
    monkeypatch.setattr(checkpointing, "_ACTIVATION_BUDGET_BYTES", two_blocks)
    backend.compute_token_attribution(Run(IDS), SCORED, [Kind.HEAD], ZERO)
    assert [tokens // len(IDS) for _, tokens in sorted(work.items())] == [2, 2, 2, 2, 1, 1]


def test_a_story_runs_one_block(counting_backend):
    backend, work = counting_backend
    backend.describe_unit(Run(IDS), Unit(4, Kind.NEURON, 1))
    assert [layer for layer, tokens in work.items() if tokens >= len(IDS)] == [4]


def test_patches_before_the_first_difference_are_exactly_nothing(counting_backend):
    backend, work = counting_backend
    variants = [parse_interventions(f"L{layer}.RESID@{token}=") for layer in range(6) for token in range(5)]
    assert not measure_effects(backend, Run(IDS), variants).any()
    assert not work


def test_contrasts_are_computed_once_however_often_the_reading_is_cancelled(counting_backend):
    backend, work = counting_backend

    def cancel_each_new_pass():
        if work[0] > work[tiny.LAYERS - 1] + wasted and work[tiny.LAYERS - 1] > finished:
            raise KeyboardInterrupt

    cancellations = 0
    while True:
        finished = work[tiny.LAYERS - 1]
        wasted = work[0] - finished
        try:
            with hook_dispatch.use_pause_callback(cancel_each_new_pass):
                backend.compute_contrast_activation(CONTRAST)
            break
        except KeyboardInterrupt:
            cancellations += 1
    backend.compute_gaps(OTHERS, [SCORED] * 2)
    assert cancellations == 2
    assert work[tiny.LAYERS - 1] == (len(OTHERS[0]) - 9) + (len(OTHERS[1]) - 5)


def test_batches_halve_when_memory_runs_out(counting_backend, monkeypatch):
    backend, _ = counting_backend
    variants = [parse_interventions(f"L2.N{index}") for index in range(20)]
    expected, outputs = (measure_effects(backend, Run(IDS), variants), IncrementalRunner.compute_outputs)

    def compute_within_limit(runner, base, rows):
        if len(rows) > 4:
            raise torch.OutOfMemoryError
        return outputs(runner, base, rows)

    monkeypatch.setattr(IncrementalRunner, "compute_outputs", compute_within_limit)
    assert measure_effects(backend, Run(IDS), variants) == approx_array(expected, 1e-5)


def test_edits_over_the_incremental_token_limit_give_the_same_figures(tiny_model, monkeypatch):
    backend, run = create_backend(tiny_model)[1], build_run("L1.H1@7/L4.H0", "L2.H0:3")
    variants = [parse_interventions(text) for text in ("L2.H1@all", "L1.MLP@6=", "L0.H1@2/L3.H1", "L3.N1")]

    def compute_results():
        slopes = backend.compute_token_attribution(run, SCORED, [Kind.HEAD], ZERO)
        return np.concatenate([measure_effects(backend, run, variants), slopes.ravel()])

    expected = compute_results()
    monkeypatch.setattr(incremental_executor, "MAX_INCREMENTAL_TOKENS", 3)
    assert compute_results() == approx_array(expected, 2e-5)


def test_a_sample_depends_only_on_the_seed_and_the_context(counting_backend):
    backend, _ = counting_backend
    options = {"temperature": 1.0, "seed": 5}
    sample = generate_reply(backend, IDS, 12, **options)
    assert len(list(backend.generate_tokens(Run(()), IDS, 8, sample, **options))) == 1
    assert generate_reply(backend, IDS, 12, hint=sample[:4] + IDS, **options) == sample
    assert generate_reply(backend, IDS + sample[:5], 7, **options) == sample[5:]
    assert generate_reply(backend, IDS, 12, temperature=1.0, seed=6) != sample
    # So hot that only the noise counts: had two prompts the same noise, they would agree.
    hot = [generate_reply(backend, ids, 1, temperature=1e4, seed=5) for ids in (IDS, *OTHERS)]
    assert len(set(hot)) == 3


def test_samples_follow_the_tempered_distribution(tiny_model):
    backend, reference = create_backend_and_reference(tiny_model)
    chances, tokens = (reference.compute_logits(Run(IDS)) / 0.1).softmax(0).topk(2)
    drawn = Counter(generate_reply(backend, IDS, 1, temperature=0.1, seed=n)[0] for n in range(300))
    assert 0.1 < chances[0] < 0.9
    assert [drawn[token] / 300 for token in tokens.tolist()] == approx_array(chances, 0.08)


def test_measuring_paths_runs_held_sublayers_on_one_row(counting_backend):
    backend, _ = counting_backend
    rows, mlp = [], backend._structure.blocks[2].mlp.act_fn
    paths = [parse_interventions(f"L0.H{head}/L4.H{to}") for head in range(3) for to in range(2)]
    with mlp.register_forward_hook(lambda _, __, out: rows.append(len(out))):
        assert measure_effects(backend, Run(IDS), paths).any()
    assert set(rows) == {1}


def test_paths_hold_only_the_tokens_that_the_contrast_changes(counting_backend):
    backend, _ = counting_backend
    paths = backend.compute_path_attribution(Run(IDS), SCORED, Node(Unit(3, Kind.HEAD, 1)), PATCH)
    assert paths.senders.tokens.tolist() == list(range(5, len(IDS)))
    assert paths.receivers.values.shape[1] == 1
