"""Circuit search across prompt pairs: select heads on one half and test on the other.

Prompts differ in length, so a head is patched at all tokens. Shares are fractions of the pairs'
summed gap differences, so that a pair with a small difference cannot dominate.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from explorer.analysis.circuit.queries import SMALL_SIZES, CircuitEvaluator, list_heads, select_circuit_size
from explorer.analysis.query import Query
from explorer.core.base import Record
from explorer.core.circuit import CircuitScore, format_share
from explorer.core.events import Emit
from explorer.core.runs import Contrast, Metric, Run
from explorer.core.study import PairedCircuit, ShareEstimate, StudyVerdict
from explorer.core.targets import Node
from explorer.core.units import Layout, Unit, select_top_indices
from explorer.errors import UserError
from explorer.experiments.study.design import MIN_GROUP_SIZE, RANDOM_SET_COUNT

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

MIN_PAIRS = 2 * MIN_GROUP_SIZE
QUESTION = "Is there a circuit?"

_RESAMPLE_COUNT = 1000

HeadSets = tuple[tuple[Unit, ...], ...]


class PairJob(Record, frozen=True):
    run: Run
    scored: Metric
    contrast: Contrast
    sets: HeadSets = ()  # to try; with none, every head is estimated


class PairResult(Record, frozen=True):
    weight: float = 0.0  # |g − c|, or 0 if the pair has no difference to carry
    shares: tuple[float, ...] = ()
    points: tuple[CircuitScore, ...] = ()


class PairCircuitQuery(Query[list[tuple[PairResult, None]]], frozen=True):
    label = "studying"
    jobs: tuple[PairJob, ...]

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> list[tuple[PairResult, None]]:
        return [(_evaluate_pair(context, pair), None) for pair in self.jobs]


def _evaluate_pair(context: "AnalysisContext", pair: PairJob) -> PairResult:
    try:
        evaluator = CircuitEvaluator.from_contrast(context, pair.run, pair.scored, pair.contrast)
    except UserError:
        return PairResult()
    if not pair.sets:
        return PairResult(abs(evaluator.difference), tuple(evaluator.estimate_shares().sum(axis=1).tolist()))
    sets = [[Node(head, "all") for head in heads] for heads in pair.sets]
    return PairResult(abs(evaluator.difference), (), evaluator.score_sets(sets))


# Given a stage's name, its label and its pairs, each one's result.
PairEvaluator = Callable[[str, str, dict[int, PairJob]], dict[int, PairResult]]


def find_paired_circuit(
    pairs: dict[int, PairJob], evaluate: PairEvaluator, layout: Layout, seed: int
) -> tuple[PairedCircuit | None, StudyVerdict]:
    rng, heads = np.random.default_rng(seed), list_heads(layout)
    halves = _split_pairs(pairs, rng)
    if len(pairs) < MIN_PAIRS or not heads:
        return None, _make_inconclusive_verdict()
    ranked = _filter_usable(evaluate("ranking", "ranking heads", {index: pairs[index] for index in halves[0]}))
    if len(ranked) < MIN_GROUP_SIZE:
        return None, _make_inconclusive_verdict()
    scores = np.abs(_compute_weighted_mean([result.shares for result in ranked.values()], ranked))
    order = tuple(heads[index] for index in select_top_indices(scores, len(heads)))

    def measure_sets(stage: str, label: str, indices: Sequence[int], sets: HeadSets) -> dict[int, PairResult]:
        return _filter_usable(
            evaluate(stage, label, {index: pairs[index].replace_fields(sets=sets) for index in indices})
        )

    sizes = sorted({min(size, len(heads)) for size in SMALL_SIZES if size})
    curves = measure_sets("sizing", "sizing the circuit", [*ranked], tuple(order[:n] for n in sizes))
    means = _compute_weighted_mean(_stack_shares(curves), curves).tolist()
    size = select_circuit_size([CircuitScore(n, *shares) for n, shares in zip(sizes, means, strict=True)])
    controls = (
        tuple(heads[index] for index in rng.choice(len(heads), size, replace=False)) for _ in range(RANDOM_SET_COUNT)
    )
    tested = measure_sets("testing", "testing the circuit", halves[1], (order[:size], *controls))
    if len(tested) < MIN_GROUP_SIZE:
        return None, _make_inconclusive_verdict()
    kept, lost = _bootstrap_shares(tested, rng)
    circuit = PairedCircuit(order[:size], kept, lost, tuple(ranked), tuple(tested))
    return circuit, _make_verdict(circuit, len(pairs))


def _split_pairs(pairs: dict[int, PairJob], rng: np.random.Generator) -> tuple[list[int], list[int]]:
    """Split the indices in two, keeping identical runs in one half to prevent leakage."""
    by_run: dict[Run, list[int]] = {}
    for index, pair in pairs.items():
        by_run.setdefault(pair.run, []).append(index)
    groups = list(by_run.values())
    order = rng.permutation(len(groups))
    first, second = (sorted(index for n in order[half::2] for index in groups[n]) for half in (0, 1))
    return first, second


def _filter_usable(results: dict[int, PairResult]) -> dict[int, PairResult]:
    return {index: result for index, result in results.items() if result.weight}


def _stack_shares(results: dict[int, PairResult]) -> np.ndarray:
    """Return the kept and lost shares, with shape (pairs, sets, 2)."""
    return np.array([[(p.kept, p.lost) for p in result.points] for result in results.values()])


def _compute_weighted_mean(values: Any, results: dict[int, PairResult]) -> np.ndarray:
    return np.asarray(np.average(values, 0, [result.weight for result in results.values()]))


def _bootstrap_shares(tested: dict[int, PairResult], rng: np.random.Generator) -> list[ShareEstimate]:
    values, count = _stack_shares(tested), len(tested)
    draws = rng.multinomial(count, [1 / count] * count, _RESAMPLE_COUNT)
    weights = draws * [result.weight for result in tested.values()]
    low, high = np.percentile(weights @ values[:, 0] / weights.sum(1, keepdims=True), [2.5, 97.5], 0)
    return [
        ShareEstimate(mean, float(low[index]), float(high[index]), tuple(controls))
        for index, (mean, *controls) in enumerate(_compute_weighted_mean(values, tested).T.tolist())
    ]


def _make_inconclusive_verdict() -> StudyVerdict:
    reason = (
        f"The test needs attention heads, and {MIN_PAIRS} prompts whose contrast moves the gap: "
        f"{MIN_GROUP_SIZE} in each half."
    )
    return StudyVerdict(QUESTION, None, "cannot tell", reason)


def _make_verdict(circuit: PairedCircuit, pair_count: int) -> StudyVerdict:
    kept, lost = circuit.kept, circuit.lost
    score = CircuitScore(len(circuit.heads), kept.mean, lost.mean)
    beats_random = all(share.mean > max(share.random) for share in (kept, lost))
    loses, keeps = (f"{format_share(x.mean)} ({format_share(x.low)} to {format_share(x.high)})" for x in (lost, kept))
    evidence = (
        f"On {len(circuit.held_out)} held-out pairs {score.size} heads lose {loses} and keep "
        f"{keeps}; {RANDOM_SET_COUNT} random sets of that size lose at most "
        f"{format_share(max(lost.random))} and keep at most {format_share(max(kept.random))}."
    )
    if unused := pair_count - len(circuit.held_out) - len(circuit.chosen_on):
        evidence += f" Left out, for a contrast that does not move the gap: {unused}."
    word = score.verdict if beats_random or not score.is_circuit else "no better than random"
    return StudyVerdict(QUESTION, score.is_circuit and beats_random, word, evidence)
