"""Removals, readings and the hunt for one sentence, beside plain passes."""

import random
from contextlib import suppress
from statistics import median

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from explorer.agent.parsing.segments import walk_segments
from explorer.analysis.attention import knockouts
from explorer.analysis.attention.queries import make_attention_edge
from explorer.analysis.lens import LogitLensQuery
from explorer.analysis.words import removals
from explorer.core.events import QueryResult
from explorer.core.runs import Intervention
from explorer.core.targets import Node
from explorer.core.units import Kind, Unit
from tests.benchmarks.timing import measure_median_time, print_comparison_heading, print_ratio, print_speedup, time_call
from tests.support.drivers import create_engine, start_exploration
from tests.support.tiny import DEFAULT, SMALL

_DECIDING = "The secret word of the day, which all must remember when asked, is apple."


class _CauseFound(BaseException):
    pass


def run_benchmarks(peers, directory):
    print_comparison_heading("Words and readings")
    _benchmark_default_question()
    benchmark_cause_search()


def _build_reference_gap(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    @torch.no_grad()
    def compute_gap(ids, scored):
        logits = model(torch.tensor([ids]), use_cache=False, logits_to_keep=1).logits[0, -1]
        return float(logits[scored[0]] - logits[scored[1]])

    return compute_gap


def _benchmark_default_question():
    engine, gap = create_engine(DEFAULT), _build_reference_gap(DEFAULT)
    snapshot = start_exploration(engine).live.snapshot
    ids, scored, base = snapshot.run.ids, snapshot.scored, snapshot.lens.gap
    passages = [p.tokens for p in walk_segments(removals.get_segment_tree(snapshot)) if p.level != "word"]
    ours, effects = time_call(engine.run_query, removals.build_ablation_query(snapshot, passages))
    theirs, gaps = time_call(lambda: [gap(ids[: p.first] + ids[p.last + 1 :], scored) for p in passages])
    assert effects + base == pytest.approx(gaps, abs=1e-3)
    print_speedup(f"Removing {len(passages)} parts", ours, "a plain pass each", theirs)

    ours, effects = time_call(
        engine.run_query, knockouts.build_layer_query(snapshot, snapshot.layer).replace_fields(layer=24)
    )
    assert base + effects[10 * len(ids) + 80] == pytest.approx(-0.61617, abs=1e-3)
    theirs = measure_median_time(lambda: gap(ids, scored), 3) * len(effects)
    print_speedup(f"Layer 24's {len(effects):,} readings", ours, "a plain pass each (extrapolated)", theirs)

    def time_toggle(place):
        return time_call(
            engine.run_query, LogitLensQuery(snapshot.run.add_interventions([Intervention(place)]), scored)
        )[0]

    blocked = median(time_toggle(make_attention_edge(24, head, 80)) for head in range(9))
    zeroed = median(time_toggle(Node(Unit(24, Kind.HEAD, head))) for head in range(9))
    print_ratio("Blocking a reading", blocked, "toggling its head", zeroed)


def benchmark_cause_search(positions=(0, 23, 60, 91)):
    engine, gap = create_engine(SMALL), _build_reference_gap(SMALL)
    for position in positions:
        messages = _build_transcript(position)
        snapshot = start_exploration(engine, messages=messages, options=("apple", "pear"), decision=6)
        snapshot = snapshot.live.snapshot
        query, ids = removals.get_survey_query(snapshot), snapshot.run.ids
        parts = [p for p in walk_segments(removals.get_segment_tree(snapshot)) if p.text == _DECIDING]
        cause_index, cause_times = query.passages.index(parts[-1].tokens), []

        def stop_at_cause(event, cause_index=cause_index, cause_times=cause_times):
            if isinstance(event, QueryResult) and not np.isnan(event.value.effects[cause_index]):
                cause_times.append(event.value.effects[cause_index])
                raise _CauseFound

        def run_survey(query=query, watch=stop_at_cause):
            with suppress(_CauseFound):
                engine.run_query(query, watch)

        ours, _ = time_call(run_survey)
        cut = query.passages[cause_index]
        theirs, without = time_call(gap, ids[: cut.first] + ids[cut.last + 1 :], snapshot.scored)
        assert cause_times[0] + snapshot.lens.gap == pytest.approx(without, abs=1e-3)
        gaps = f"gap {snapshot.lens.gap:+.1f} → {without:+.1f}"
        description = f"Finding sentence {position + 1} of 100 in {len(ids):,} tokens (135M; {gaps})"
        print_ratio(description, ours, "a plain pass", theirs)


def _build_transcript(position):
    rng, things = random.Random(0), ("crates", "ropes", "lamps", "tents", "boots", "maps")
    sentences = [
        f"On day {day + 100} the shop moved {rng.randrange(10, 99)} {rng.choice(things)} from the yard to the shed."
        for day in range(100)
    ]
    sentences[position] = _DECIDING
    messages = []
    for first in range(0, 100, 20):
        messages.append({"role": "user", "content": " ".join(sentences[first : first + 20])})
        messages.append({"role": "assistant", "content": "Noted"})
    messages.append({"role": "user", "content": "What is the secret word of the day?"})
    return [*messages, {"role": "assistant", "content": "The secret word of the day is apple."}]
