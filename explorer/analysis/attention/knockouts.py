"""Estimated and measured effects of knocking out attention edges at the decision."""

from collections.abc import Iterator
from functools import lru_cache
from typing import ClassVar

import numpy as np

from explorer.analysis.attention.queries import KnockoutEstimateQuery, LayerKnockoutQuery, make_attention_edge
from explorer.analysis.attention.weights import build_head_axes
from explorer.analysis.base import Analysis, Finding, JsonObject, RequiredQueries
from explorer.analysis.subject import Subject
from explorer.analysis.words import removals
from explorer.core.runs import ZERO
from explorer.core.targets import AttentionEdge, TokenSpan
from explorer.core.units import Kind, Unit, select_top_indices
from explorer.errors import Advice, UserError, require_value
from explorer.figures.result import Result
from explorer.formatting import format_signed, quote_text

TOP_EDGE_COUNT = 15
_FINDING_EDGE_COUNT = 3

NO_HEADS = f"This layer is recurrent or convolutional, so it has no attention. {Advice.CHANGE_LAYER}"


class KnockoutAnalysis(Analysis, frozen=True):
    query_types: ClassVar = {"reading estimates": KnockoutEstimateQuery, "readings": LayerKnockoutQuery}
    layer: int | None = None  # None: the emergence layer
    exhaustive: bool = False  # measure every edge of the layer, not only the top estimates

    def list_queries(self, subject: Subject) -> RequiredQueries:
        if self.exhaustive:
            yield self.build_sweep_query(subject)
        yield from _list_top_edge_queries(subject, subject.resolve_layer(self.layer))

    def build_sweep_query(self, subject: Subject) -> LayerKnockoutQuery:
        if not subject.layout.count_units(layer := subject.resolve_layer(self.layer), Kind.HEAD):
            raise UserError(NO_HEADS)
        return build_layer_query(subject, layer)

    def get_sweep_effects(self, subject: Subject) -> np.ndarray | None:
        """Return the layer's effects as heads × tokens if all are measured, else None."""
        layer = subject.resolve_layer(self.layer)
        is_swept = subject.run and subject.results.has_complete_result(build_layer_query(subject, layer))
        return get_knockout_effects(subject, layer) if is_swept else None

    def to_result(self, subject: Subject) -> Result | None:
        if (effects := self.get_sweep_effects(subject)) is None:
            return None
        axes = build_head_axes(subject, layer := subject.resolve_layer(self.layer))
        return Result(f"Readings in layer {layer}", "effect of blocking", effects, axes, "signed heat")

    def to_json(self, subject: Subject) -> JsonObject:
        strongest = [{"place": str(edge), "effect": effect} for edge, effect in list_strongest_edges(subject)]
        return {"readings": self.get_sweep_effects(subject), "strongest_readings": strongest or None}

    def list_findings(self, subject: Subject) -> Iterator[Finding]:
        blocked = list_knockouts(subject)
        named = [
            f"{edge}, of {quote_text(subject.pieces[edge.tokens.first])} ({format_signed(effect)}"
            f"{', flips' * subject.would_flip(effect, edge in blocked)})"
            for edge, effect in list_strongest_edges(subject)[:_FINDING_EDGE_COUNT]
        ]
        if named:
            yield ("Readings", f"Of those measured, blocking these moves the gap most: {'; '.join(named)}.")


def _build_estimate_query(subject: Subject) -> KnockoutEstimateQuery | None:
    return subject.run and KnockoutEstimateQuery(subject.run, subject.scored)


def build_layer_query(subject: Subject, layer: int) -> LayerKnockoutQuery:
    return LayerKnockoutQuery(require_value(subject.run), subject.scored, ZERO, layer)


def _list_top_edge_queries(subject: Subject, layer: int) -> RequiredQueries:
    """Return the estimate query, then queries for the model's and the layer's top edges."""
    query = _build_estimate_query(subject)
    if (estimates := subject.get_result(query)) is None:
        return [query]
    layer_edges = _find_top_edges(estimates, [layer])
    cells = [edge for edge in list_knockouts(subject) if _get_cell(edge)]
    top_query = removals.build_ablation_query(subject, _find_top_edges(estimates, range(len(estimates))) + cells)
    is_swept = subject.results.has_complete_result(build_layer_query(subject, layer))
    return [query, top_query, None if is_swept else removals.build_ablation_query(subject, layer_edges)]


def list_knockouts(subject: Subject) -> list[AttentionEdge]:
    targets = (item.target for item in subject.run.interventions) if subject.run else ()
    return [target for target in targets if isinstance(target, AttentionEdge)]


def find_knockout(subject: Subject, head: Unit, tokens: TokenSpan) -> AttentionEdge | None:
    """Return the active knockout that blocks `head` from all of `tokens`, if any."""
    covering = (head, Unit(head.layer, Kind.ATTN), None)
    edges = (edge for edge in list_knockouts(subject) if edge.heads in covering)
    return next((e for e in edges if e.tokens.first <= tokens.first and tokens.last <= e.tokens.last), None)


@lru_cache(4)
def get_knockout_effects(subject: Subject, layer: int) -> np.ndarray:
    """Return the layer's effects as heads × tokens, with NaN where not measured."""
    shape = subject.layout.count_units(layer, Kind.HEAD), len(subject.pieces)
    swept = subject.get_result(build_layer_query(subject, layer))
    values = np.full(shape, np.nan, np.float32) if swept is None else swept.reshape(shape).copy()
    for target, effect in removals.get_removal_effects(subject).items():
        cell = isinstance(target, AttentionEdge) and _get_cell(target)
        if cell and cell[0] == layer and np.isnan(values[cell[1:]]):
            values[cell[1:]] = effect
    return values


@lru_cache(4)
def get_best_effects(subject: Subject, layer: int) -> np.ndarray | None:
    """Return the measured effects where available, and the estimates elsewhere."""
    if subject.run is None:
        return None
    values, estimates = (get_knockout_effects(subject, layer), subject.get_result(_build_estimate_query(subject)))
    if estimates is None:
        return None if np.isnan(values).any() else values
    return np.where(np.isnan(values), estimates[layer], values)


@lru_cache(4)
def list_strongest_edges(subject: Subject) -> list[tuple[AttentionEdge, float]]:
    """Return the single-head, single-token edges with the largest measured effects.

    All layers are included.
    """
    measurements = removals.get_removal_effects(subject).items()
    edge_effects = {p: effect for p, effect in measurements if isinstance(p, AttentionEdge) and _get_cell(p)}
    for query, effects in subject.list_run_results(LayerKnockoutQuery):
        for index in select_top_indices(np.abs(effects), TOP_EDGE_COUNT).tolist():
            if not np.isnan(effects[index]):
                edge_effects[make_attention_edge(query.layer, *divmod(index, len(query.run.ids)))] = float(
                    effects[index]
                )
    return sorted(edge_effects.items(), key=lambda pair: -abs(pair[1]))[:TOP_EDGE_COUNT]


def _find_top_edges(estimates: tuple[np.ndarray, ...], layers: range | list[int]) -> list[AttentionEdge]:
    candidates = [
        (-abs(float(values.flat[index])), layer, index // values.shape[1], index % values.shape[1])
        for layer in layers
        for values in [estimates[layer]]
        for index in select_top_indices(np.abs(values).ravel(), TOP_EDGE_COUNT).tolist()
    ]
    return [make_attention_edge(layer, h, t) for size, layer, h, t in sorted(candidates)[:TOP_EDGE_COUNT] if size]


def _get_cell(edge: AttentionEdge) -> tuple[int, int, int] | None:
    """Return (layer, head, token) if `edge` is a single heatmap cell, or else None."""
    head, tokens = edge.heads, edge.tokens
    is_cell = head and head.kind is Kind.HEAD and tokens.first == tokens.last
    return (head.layer, head.index, tokens.first) if head and is_cell else None
