"""Circuit discovery: heads at positions, their scores, and the paths between them.

With g the gap and c the contrast's gap, patching the circuit *loses* a share of g − c, and patching
every other head at every token *keeps* a share.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np
from msgspec import field

from explorer.analysis.query import ScoredQuery
from explorer.analysis.tracing import find_top_cells
from explorer.core.base import Record
from explorer.core.circuit import CIRCUIT_THRESHOLD, CircuitScore
from explorer.core.events import Emit, Progress, QueryResult
from explorer.core.runs import Contrast, Intervention, Interventions, Metric, Patch, Run
from explorer.core.targets import Node, Path, TokenSpan, get_node_position, make_node
from explorer.core.units import Kind, Layout, Unit
from explorer.errors import UserError

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

MAX_NODES = 30  # in a circuit that is found; the user may add more
MIN_DIFFERENCE = 0.1
SMALL_SIZES = (0, 1, 2, 4, 6, 8, 10, 15, 20, 25, MAX_NODES)

_SIZES = (*SMALL_SIZES, 50, 100, 400)
_INTEGRATION_STEPS = 5  # of the integrated gradients
_RUNNER_UP_COUNT = 4
_PREFERRED_SHARE, _FALLBACK_SHARE = 0.9, 0.5


class Circuit(Record, frozen=True):
    nodes: tuple[Node, ...] = field(name="nodes")  # strongest first
    runners_up: tuple[Node, ...] = field(name="runners_up")
    difference: float = field(name="difference")  # g − c
    # past the circuit's size it goes on down the ranking
    curve: tuple[CircuitScore, ...] = field(name="curve")
    # each one's effect, once measured
    paths: tuple[tuple[Path, float], ...] | None = field(name="paths", default=None)

    @property
    def score(self) -> CircuitScore:
        return next(point for point in self.curve if point.size == len(self.nodes))


@dataclass(frozen=True)
class CircuitEvaluator:
    """Scores sets of heads on one decision and its contrast."""

    context: "AnalysisContext"
    run: Run
    scored: Metric
    patch: Patch
    difference: float

    @classmethod
    def from_contrast(
        cls, context: "AnalysisContext", run: Run, scored: Metric, contrast: Contrast
    ) -> "CircuitEvaluator":
        if not len(context.layout.get_rows([Kind.HEAD])):
            raise UserError("This model has no attention heads, so it has no circuit of them.")
        sources, gap = context.get_contrast_ids(contrast), context.backend.compute_gap(run, scored)
        contrast_gap = fmean(context.backend.compute_gaps(sources, [scored] * len(sources)))
        if abs(gap - contrast_gap) < MIN_DIFFERENCE:
            raise UserError(
                f"The gap is {gap:+.2f} here and {contrast_gap:+.2f} on the contrast, so there is "
                "no "
                "difference for a circuit to carry. Give a contrast that takes the other option."
            )
        return cls(context, run, scored, Patch(contrast), gap - contrast_gap)

    def estimate_shares(self) -> np.ndarray:
        """Return the lost share for heads × tokens, estimated by integrated gradients."""
        scores = self.context.backend.compute_token_attribution(
            self.run, self.scored, [Kind.HEAD], self.patch, _INTEGRATION_STEPS
        )
        return scores / -self.difference

    def score_sets(self, sets: Sequence[Sequence[Node]]) -> tuple[CircuitScore, ...]:
        layout, length = self.context.layout, len(self.run.ids)
        complements = [tuple(iter_complement(nodes, layout, length)) for nodes in sets]
        variants = [make_patches(nodes, self.patch) for nodes in (*sets, *complements)]
        effects = self.context.measure_effects(self.run, self.scored, variants) / self.difference
        set_effects, complement_effects = effects.reshape(2, -1).tolist()
        return tuple(
            CircuitScore(len(nodes), 1 + kept, 0 - lost)
            for nodes, kept, lost in zip(sets, complement_effects, set_effects, strict=True)
        )


class CircuitQuery(ScoredQuery[Circuit], frozen=True):
    label = "measuring the circuit"
    persistent = True
    contrast: Contrast = field(name="contrast")
    nodes: tuple[Node, ...] | None = field(name="nodes", default=None)  # None: find them

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> Circuit:
        evaluator, length = (
            CircuitEvaluator.from_contrast(context, self.run, self.scored, self.contrast),
            len(self.run.ids),
        )
        ranked = self._rank_nodes(evaluator) if self.nodes is None else self.nodes
        sizes = sorted({min(size, len(ranked)) for size in (*_SIZES, len(ranked))})
        curve = evaluator.score_sets([ranked[:size] for size in sizes])
        size = select_circuit_size(curve) if self.nodes is None else len(ranked)
        circuit = Circuit(ranked[:size], _select_runners_up(ranked, size), evaluator.difference, curve)
        emit(QueryResult(circuit))
        emit(Progress("measuring the circuit's paths"))
        paths = list(_iter_paths(circuit.nodes, length))
        variants = [(Intervention(path, evaluator.patch),) for path in paths]
        effects = zip(paths, context.measure_effects(self.run, self.scored, variants).tolist(), strict=True)
        return circuit.replace_fields(paths=tuple(sorted(effects, key=lambda entry: -abs(entry[1]))))

    def _rank_nodes(self, evaluator: CircuitEvaluator) -> tuple[Node, ...]:
        heads, length = list_heads(evaluator.context.layout), len(self.run.ids)
        return tuple(
            make_node(heads[n], position, length)
            for n, position, _ in find_top_cells(evaluator.estimate_shares(), _SIZES[-1])
        )

    def is_complete(self, result: Circuit) -> bool:
        return result.paths is not None

    def is_valid_result(self, result: Circuit, layout: Layout) -> bool:
        nodes = (*result.nodes, *result.runners_up)
        for node in nodes:
            node.validate_target(layout, len(self.run.ids))
        ends = {end for path, _ in result.paths or () for end in (path.sender, path.receiver)}
        return (
            all(is_circuit_node(node) for node in nodes)
            and ends <= {*result.nodes, None}
            and abs(result.difference) >= MIN_DIFFERENCE
            and any(point.size == len(result.nodes) for point in result.curve)
        )

    def to_comparable(self, result: Circuit, layout: Layout) -> object:
        """Sort nodes and paths by name, since those with equal effects may swap ranks."""
        paths = sorted((str(path), effect) for path, effect in result.paths or ())
        nodes = " ".join(sorted(map(str, result.nodes)))
        return result.paths and (nodes, result.difference, result.curve, tuple(paths))


def select_circuit_size(curve: Sequence[CircuitScore]) -> int:
    """Return the smallest size that meets both thresholds, preferably with a margin.

    Failing that, return the size that keeps most if it keeps `_FALLBACK_SHARE`, else the smallest
    that loses `CIRCUIT_THRESHOLD`, else the largest up to `MAX_NODES`.
    """
    small = [point for point in curve if 0 < point.size <= MAX_NODES]
    choices = (
        [point for point in small if min(point.kept, point.lost) >= _PREFERRED_SHARE],
        [point for point in small if point.is_circuit],
        sorted((point for point in small if point.kept >= _FALLBACK_SHARE), key=lambda point: -point.kept),
        [point for point in small if point.lost >= CIRCUIT_THRESHOLD],
        small[-1:],
    )
    return next((points[0].size for points in choices if points), 0)


def _select_runners_up(ranked: Sequence[Node], size: int) -> tuple[Node, ...]:
    """Return the next-ranked nodes whose layer and position the circuit already has."""
    layers, tokens = {n.unit.layer for n in ranked[:size]}, {n.scope for n in ranked[:size]}
    candidates = (node for node in ranked[size:] if node.unit.layer in layers and node.scope in tokens)
    return tuple(candidates)[:_RUNNER_UP_COUNT]


def is_circuit_node(node: Node) -> bool:
    scope = node.scope
    is_one_token = scope.first == scope.last if isinstance(scope, TokenSpan) else scope == "decision"
    return node.unit.kind is Kind.HEAD and is_one_token


def list_heads(layout: Layout) -> list[Unit]:
    return layout.get_units(layout.get_rows([Kind.HEAD]))


def make_patches(nodes: Sequence[Node], patch: Patch) -> Interventions:
    return tuple(Intervention(node, patch) for node in nodes)


def iter_complement(nodes: Sequence[Node], layout: Layout, length: int) -> Iterator[Node]:
    """Yield nodes that cover every head at every token, except `nodes`.

    They use explicit spans: for each unit at "all", the unit table would build a run without it.
    """
    excluded: dict[Unit, set[int]] = defaultdict(set)
    for node in nodes:
        excluded[node.unit] |= set(range(length)) if node.scope == "all" else {get_node_position(node, length)}
    for head in list_heads(layout):
        for before, after in pairwise([-1, *sorted(excluded[head]), length]):
            if after - before > 1:
                yield Node(head, TokenSpan(before + 1, after - 1))


def _iter_paths(nodes: Sequence[Node], length: int) -> Iterator[Path]:
    """Yield the causal paths among `nodes`.

    No path reaches an earlier token, and only the decision token reaches the logits.
    """
    for sender in nodes:
        if sender.scope == "decision":
            yield Path(sender, None)
        for receiver in nodes:
            is_later = get_node_position(sender, length) <= get_node_position(receiver, length)
            if is_later and sender.unit.layer < receiver.unit.layer:
                yield Path(sender, receiver)
