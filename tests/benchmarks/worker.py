"""The worker's times on the default model, beside the peers and the hand-written baselines."""

import random
import time
from functools import cache
from statistics import mean, median
from unittest.mock import patch

import numpy as np
import pytest
import torch

from explorer.analysis.lens import LogitLensQuery
from explorer.analysis.units import measurements
from explorer.analysis.units.estimates import EstimateQuery
from explorer.api.model import Model
from explorer.core.conversation import Conversation
from explorer.core.runs import Run
from explorer.core.scenario import Prompt
from explorer.core.units import KINDS, Kind
from explorer.datasets.prompts import get_scenario_prompts
from explorer.engine.in_process_client import InProcessClient
from explorer.experiments.study.survey import PROMPTS_PER_JOB, PromptSurveyQuery
from explorer.model.kernels.linear import compute_product, get_weight
from tests.benchmarks.baselines import Baselines
from tests.benchmarks.timing import (
    format_duration,
    measure_median_time,
    print_comparison_heading,
    print_heading,
    print_row,
    print_speedup,
    run_peer_script,
    time_call,
)
from tests.support.backends import build_run
from tests.support.drivers import create_engine, start_exploration
from tests.support.tiny import DEFAULT

LAYERS, NEURONS, SWEPT = 32, 2560, 28
HOOKS = "hooks with a cache"
_PEER_UNITS = [(layer, 11 * layer + 3) for layer in (0, 4, 8, 12, 16, 20, 24, 28, 31)]


class BenchmarkContext:
    def __init__(self, peers):
        self.engine, self.peers = create_engine(DEFAULT), peers
        self.snapshot = start_exploration(self.engine).live.snapshot
        self.context, self.backend = self.engine.context, self.engine.context.backend
        self.decision, self.conversation = self.snapshot.decision, self.snapshot.conversation
        self.hand = Baselines(DEFAULT, self.decision)
        self._fresh = iter(random.Random(0).sample(range(400, NEURONS), 2000))

    def build_ablated_run(self, layer, neuron):
        return build_run(f"L{layer}.N{neuron}", ids=self.decision.ids)

    def time_toggle(self, layer, neuron=None):
        """Seconds until the gap is sent, and until the lens and attention are; then the gap."""
        run, sent = (self.build_ablated_run(layer, next(self._fresh) if neuron is None else neuron), [])
        start = time.perf_counter()
        lens = self.engine.run_query(
            LogitLensQuery(run, self.decision.scored), lambda _: sent.append(time.perf_counter())
        )
        return sent[0] - start, time.perf_counter() - start, lens.gap

    def time_peers(self):
        """Each way's median for one bare ablation, once its gaps are seen to equal ours."""
        decision, plain = self.decision, self.hand.plain
        ours = [self.time_toggle(*unit)[2] for unit in _PEER_UNITS]
        runs = [self.build_ablated_run(*unit) for unit in _PEER_UNITS]
        results = {"plain hooks": [time_call(plain.compute_gap, run, decision.scored) for run in runs]}
        results[HOOKS] = [time_call(self.hand.ablate_with_cache, layer, [n]) for layer, n in _PEER_UNITS]
        for peer in ("TransformerLens", "nnsight"):
            job = {"peer": peer, "model": DEFAULT, "ids": decision.ids, "scored": decision.scored, "units": _PEER_UNITS}
            results[peer] = run_peer_script(self.peers, "peers.py", job)
        print_heading("One ablation, gap only", "How", "Median", "Largest difference from our gaps")
        for name, pairs in results.items():
            error = max(abs(float(gap) - own) for (_, gap), own in zip(pairs, ours, strict=True))
            assert error < 1e-3, name
            print_row(name, format_duration(median(seconds for seconds, _ in pairs)), f"{error:.0e}")
        return {name: median(seconds for seconds, _ in pairs) for name, pairs in results.items()}


@cache
def get_benchmark_context(peers):
    context = BenchmarkContext(peers)
    return context, context.time_peers()


def get_fastest_peer(peers):
    times = get_benchmark_context(peers)[1]
    return min(((name, times[name]) for name in ("TransformerLens", "nnsight")), key=lambda pair: pair[1])


def run_benchmarks(peers):
    (b, times), (peer, bare) = get_benchmark_context(peers), get_fastest_peer(peers)
    # Both are bound by memory, whose speed drifts on a shared machine, so they take turns.
    rounds = [
        [(*b.time_toggle(layer)[:2], time_call(b.hand.ablate_with_cache, layer, [0])[0]) for layer in range(LAYERS)]
        for _ in range(7)
    ]
    gaps, toggles, cached = np.median(rounds, axis=0).T.tolist()
    times[HOOKS] = mean(cached)
    print_comparison_heading("In the worker")
    for name in (peer, HOOKS):
        print_speedup("Toggle until the gap, mean over layers", mean(gaps), name, times[name])
    choice, neurons = Model(InProcessClient(b.engine)).decide(), iter(range(400))
    choice.lens()
    calls = [
        [time_call(lambda n=n: choice.ablate(f"L{n}.N{next(neurons)}").gap)[0] for n in range(LAYERS)] for _ in range(5)
    ]
    print_speedup("The same through the Python API", np.median(calls, axis=0).mean(), peer, bare)
    print_speedup(f"Toggle with lens and attention, layer {SWEPT}", toggles[SWEPT], peer, bare)
    print_speedup("The same", toggles[SWEPT], HOOKS, cached[SWEPT])
    for name in (peer, HOOKS):
        print_speedup("The same, mean over layers", mean(toggles), name, times[name])

    query = measurements.build_sweep_query(b.snapshot, KINDS, SWEPT, False)
    sweep = measure_median_time(lambda: b.engine.run_query(query))
    batches = {size: time_call(b.hand.ablate_with_cache, SWEPT, list(range(size))) for size in (16, 64, 128)}
    swept = b.engine.run_query(query) + b.snapshot.lens.gap
    assert swept[:128] == pytest.approx(batches[128][1].numpy(), abs=1e-3)
    batched = min(seconds / size for size, (seconds, _) in batches.items()) * NEURONS
    print_speedup(f"Exact sweep of layer {SWEPT}", sweep, f"{peer} (extrapolated)", bare * NEURONS)
    print_speedup("The same", sweep, "batched hooks with a cache (extrapolated)", batched)

    both = measure_median_time(b.hand.forward_and_backward)
    estimates = measure_median_time(
        lambda: b.engine.run_query(EstimateQuery(b.snapshot.run, b.decision.scored, "decision", None))
    )
    print_speedup("Estimates and direct pushes of every unit", estimates, "forward and backward", both)
    _benchmark_replies(b)
    _benchmark_generation_rate(b)
    _benchmark_new_decisions(b)
    _benchmark_study(b)
    _benchmark_hardware_limits(b, toggles, sweep)


def _benchmark_replies(b):
    ids = list(b.decision.ids)
    story = b.context.tokens.encode_fragment("Once upon a time, in a village by the sea,")
    for description, context, limit in (("Writing the reply", ids, 13), ("Writing 48 tokens of a story", story, 48)):

        def generate_reply(context=context, limit=limit):
            b.backend.clear_caches()
            return [t for run in b.backend.generate_tokens(Run(()), context, limit) for t in run]

        assert generate_reply() == b.hand.generate(context, limit)
        theirs = measure_median_time(lambda context=context, limit=limit: b.hand.generate(context, limit), 3)
        print_speedup(
            f"{description}, from a cold cache",
            measure_median_time(generate_reply, 3),
            "`generate`, same tokens",
            theirs,
        )


def _benchmark_generation_rate(b):
    def time_passes():
        """Return the time of one pass, after a cold prefill and with no guessed tokens."""
        b.backend.clear_caches()
        chunks = b.backend.generate_tokens(Run(()), b.decision.ids, 32)
        next(chunks)
        return time_call(list, chunks)[0] / 31

    with patch.object(b.backend._executor, "can_verify_drafts", False):
        ours = median(time_passes() for _ in range(3))
        with patch.object(b.backend._executor.loader, "_step", None):
            blocks = median(time_passes() for _ in range(3))
    print_speedup("A generated token, with no guesses", ours, "without the prepared step", blocks)


def _benchmark_new_decisions(b):
    scenario, forward = b.conversation.scenario, measure_median_time(b.hand.forward)

    def run_question(text):
        growing = b.context.create_agent(scenario).run_conversation(
            Conversation.from_prompt(Prompt(text, scenario), scenario.preamble)
        )
        decision = next(item.decisions[0] for item in growing if item.decisions)
        b.engine.run_query(LogitLensQuery(Run(decision.ids), decision.scored))

    questions = [prompt.text for prompt in get_scenario_prompts(scenario, None)[1::6]]
    asking = median(time_call(run_question, text)[0] for text in questions)
    print_speedup("A new question, until gap and lens", asking, "a forward pass", forward)

    def time_jump():
        b.backend.clear_caches()
        opening = Conversation.from_prompt(Prompt(scenario.question, scenario), scenario.preamble)
        *_, written = b.context.create_agent(scenario).run_conversation(opening)
        later = written.decisions[1]
        return time_call(b.engine.run_query, LogitLensQuery(Run(later.ids), later.scored))[0]

    jumping = median(time_jump() for _ in range(3))
    print_speedup("Another decision, until gap and lens", jumping, "a forward pass", forward)


def _benchmark_study(b):
    prompts = get_scenario_prompts(b.conversation.scenario, None)
    b.backend.clear_caches()
    jobs = [(prompt, ()) for prompt in prompts]
    parts = [jobs[offset : offset + PROMPTS_PER_JOB] for offset in range(0, len(jobs), PROMPTS_PER_JOB)]
    seconds, results = time_call(
        lambda: [item for part in parts for item, _ in b.engine.run_query(PromptSurveyQuery(tuple(part)))]
    )
    plain = mean(time_call(b.hand.forward_and_backward, item.decision.ids)[0] for item in results[::8])
    description = f"Study: decision, lens and estimates on {len(prompts)} prompts"
    print_speedup(description, seconds, "forward and backward on each (extrapolated)", plain * len(prompts))


def _benchmark_hardware_limits(b, toggles, sweep):
    """How close we come to what the machine can do."""
    memory = torch.ones(2**28)
    bandwidth = memory.nbytes / min(time_call(memory.sum)[0] for _ in range(9))
    rows, weight = torch.ones(1024, 960), torch.ones(2560, 960)
    rate = 2 * len(rows) * weight.numel() / min(time_call(compute_product, rows, weight)[0] for _ in range(50))
    block = sum(parameter.nbytes for parameter in b.backend._structure.blocks[0].parameters())
    head = get_weight(b.backend._structure.unembedding).nbytes
    print_heading("Share of the machine's limits", "What", "Limit", "Share")
    for layer in (0, 16, SWEPT):
        share = ((LAYERS - layer) * block + head) / bandwidth / toggles[layer]
        print_row(
            f"Toggle at layer {layer}, {format_duration(toggles[layer])}",
            f"memory, {bandwidth / 1e9:.0f} GB/s",
            f"{share:.0%}",
        )
    down = get_weight(b.backend._structure.points[SWEPT, Kind.NEURON].module)
    operations = 2 * NEURONS * ((LAYERS - SWEPT - 1) * block + down.nbytes) / down.itemsize
    print_row(
        f"Sweep of layer {SWEPT}", f"matrix products, {rate / 1e9:.0f} GFLOP/s", f"{operations / rate / sweep:.0%}"
    )
