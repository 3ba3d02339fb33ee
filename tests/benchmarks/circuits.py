"""Maps and circuits, each on a prompt whose lens is shown and whose contrast is not yet read."""

from statistics import median

import numpy as np
import torch

from explorer.analysis.circuit.queries import CircuitQuery
from explorer.analysis.maps.queries import MapEffectsQuery
from explorer.core.alignment import count_common_prefix
from explorer.core.runs import Intervention, Patch
from explorer.core.targets import Node, TokenSpan
from explorer.core.units import Kind, Unit
from tests.benchmarks.baselines import Baselines
from tests.benchmarks.timing import (
    measure_median_time,
    print_comparison_heading,
    print_ratio,
    print_speedup,
    run_peer_script,
    time_call,
)
from tests.support.drivers import NAMES, create_engine, start_exploration
from tests.support.tiny import DEFAULT, GPT2

_FORM = "<|endoftext|>When John and Mary went to the shops, {} gave the bag to"


def run_benchmarks(peers, directory):
    print_comparison_heading("Maps and circuits")
    _benchmark_gpt2(peers)
    _benchmark_default_model()


def _benchmark_gpt2(peers):
    engine = create_engine(GPT2)
    snapshot = _build_snapshot(engine, text=_FORM.format("John"), options=NAMES, contrast=[_FORM.format("Mary")])
    (theirs,) = engine.context.get_contrast_ids(snapshot.contrast)
    seconds, effects = _time_residual_map(engine, snapshot, 7)
    job = {"model": GPT2, "ids": snapshot.run.ids, "contrast": theirs, "scored": snapshot.scored}
    peer = run_peer_script(peers, "peer_map.py", job)
    # Its rows are each block's input, and ours each block's output.
    assert np.allclose(snapshot.lens.gap + effects[:-1], peer["gaps"][1:], atol=1e-3)
    print_speedup("GPT-2's residual map, 12 × 15", seconds, "TransformerLens", peer["seconds"])
    _compare_with_batched_hooks(snapshot, theirs, seconds, effects)

    seconds, circuit = _time_uncached(
        engine, snapshot, CircuitQuery(snapshot.run, snapshot.scored, snapshot.contrast), 3
    )
    plain = _build_baselines(GPT2, snapshot, theirs)
    patched = [Intervention(node, Patch(snapshot.contrast)) for node in circuit.nodes]
    gap = plain.plain.compute_gap(snapshot.run.add_interventions(patched), snapshot.scored)
    assert abs((snapshot.lens.gap - gap) / circuit.difference - circuit.score.lost) < 1e-3
    description = f"GPT-2's circuit, with {len(circuit.curve)} sizes and {len(circuit.paths)} paths"
    print_ratio(description, seconds, "a plain pass", measure_median_time(plain.forward, 9))


def _compare_with_batched_hooks(snapshot, theirs, seconds, effects):
    """By hand: one batch for each layer, with a row for each token from the first that differs."""
    model, ids = Baselines(GPT2, snapshot.decision).model, torch.tensor([snapshot.run.ids])
    tokens = torch.arange(count_common_prefix(snapshot.run.ids, theirs), ids.shape[1])

    def compute_baseline_map():
        states, gaps = [], []
        blocks = model.transformer.h
        hooks = [b.register_forward_hook(lambda *call: states.append(call[-1])) for b in blocks]
        model(torch.tensor([theirs]), use_cache=False, logits_to_keep=1)
        for hook in hooks:
            hook.remove()
        for block, state in zip(blocks, states, strict=True):

            def patch_output(_, __, output, state=state):
                output[range(len(tokens)), tokens] = state[0, tokens]

            with block.register_forward_hook(patch_output):
                logits = model(ids.expand(len(tokens), -1), use_cache=False, logits_to_keep=1).logits
            gaps.append(logits[:, -1, snapshot.scored[0]] - logits[:, -1, snapshot.scored[1]])
        return torch.stack(gaps).numpy()

    assert np.allclose(snapshot.lens.gap + effects[:, tokens], compute_baseline_map(), atol=1e-3)
    print_speedup("The same", seconds, "batched hooks", measure_median_time(compute_baseline_map, 3))


def _benchmark_default_model():
    engine = create_engine(DEFAULT)
    snapshot = _build_snapshot(engine, contrast=["What is the capital of France?"])
    seconds, effects = _time_residual_map(engine, snapshot, 3)
    first = int(np.flatnonzero(effects.any(axis=0))[0])
    plain = _build_baselines(DEFAULT, snapshot, *engine.context.get_contrast_ids(snapshot.contrast))
    for layer, token in ((8, 151), (16, 154)):
        cell = Intervention(Node(Unit(layer, Kind.RESID), TokenSpan(token, token)), Patch(snapshot.contrast))
        gap = plain.plain.compute_gap(snapshot.run.add_interventions([cell]), snapshot.scored)
        assert abs(snapshot.lens.gap + effects[layer, token] - gap) < 1e-3
    cells = effects[:, first:].size
    against = f"a plain pass for each of {cells} cells, extrapolated"
    print_speedup(
        "The default question's residual map", seconds, against, cells * measure_median_time(plain.forward, 3)
    )


def _build_snapshot(engine, **arguments):
    return start_exploration(engine, **arguments).live.snapshot


def _build_baselines(name, snapshot, theirs):
    baselines = Baselines(name, snapshot.decision)
    baselines.plain.contrasts = [theirs]
    return baselines


def _time_residual_map(engine, snapshot, repeats):
    query = MapEffectsQuery(snapshot.run, snapshot.scored, Patch(snapshot.contrast), Kind.RESID)
    seconds, answer = _time_uncached(engine, snapshot, query, repeats)
    return seconds, query.to_grid(answer, snapshot.layout)


def _time_uncached(engine, snapshot, query, repeats):
    def time_query():
        engine.context.backend.clear_caches()
        engine.run_query(snapshot.lens_query)
        return time_call(engine.run_query, query)

    runs = [time_query() for _ in range(repeats)]
    return median(seconds for seconds, _ in runs), runs[-1][1]
