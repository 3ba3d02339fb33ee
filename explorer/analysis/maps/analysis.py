"""An effect map as an array, as JSON and as a finding."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from explorer.analysis.base import Analysis, Finding, JsonObject, RequiredQueries
from explorer.analysis.effects import EffectsQuery
from explorer.analysis.maps.cells import MAPS, build_map_query, get_map_cells, list_map_queries
from explorer.analysis.maps.queries import AlignmentQuery, MapEffectsQuery, MapEstimateQuery
from explorer.analysis.subject import Subject
from explorer.core.targets import Node, make_node
from explorer.core.units import Kind, Unit
from explorer.figures.result import Result, format_token_labels
from explorer.formatting import format_signed, quote_text

MAP_NOUNS = {Kind.RESID: "residual", Kind.ATTN: "attention", Kind.MLP: "MLP", Kind.HEAD: "heads"}


class MapAnalysis(Analysis, frozen=True):
    """Layers × tokens or, for heads, layers × heads at the decision."""

    query_types: ClassVar = {"map estimates": MapEstimateQuery, "map": MapEffectsQuery, "alignment": AlignmentQuery}
    kind: Kind | None = None  # None: that of the latest complete map, or else the residual
    exhaustive: bool = False  # measure every cell, however long that takes

    def get_kind(self, subject: Subject) -> Kind:
        return self.kind or _find_latest_kind(subject) or Kind.RESID

    def get_title(self, subject: Subject) -> str:
        verb = "patched" if subject.contrast else "zeroed"
        return f"Map · {MAP_NOUNS[self.get_kind(subject)]} {verb}"

    def list_queries(self, subject: Subject) -> RequiredQueries:
        kind = self.get_kind(subject)
        return [build_map_query(subject, kind)] if self.exhaustive else list_map_queries(subject, kind)

    def to_result(self, subject: Subject) -> Result | None:
        kind = self.get_kind(subject)
        cells = get_map_cells(subject, kind) if subject.run else None
        if cells is None or np.isnan(cells.best_values).all():
            return None
        # A measured map makes the better figure.
        if cells.unmeasured_count and _find_latest_kind(subject):
            return None
        layer_count, column_count = cells.exists.shape
        columns = {"head": range(column_count)} if kind is Kind.HEAD else {"token": format_token_labels(subject.pieces)}
        quantity = "change of the gap" + ", partly estimated" * bool(cells.unmeasured_count)
        is_same_choice = bool(subject.contrast_stats and not subject.contrast_stats.takes_other_option)
        title = self.get_title(subject) + ", from a contrast that chooses alike" * is_same_choice
        axes = {"layer": range(layer_count), **columns}
        return Result(title, quantity, cells.best_values, axes, "signed heat")

    def to_json(self, subject: Subject) -> JsonObject:
        if not is_map_complete(subject, kind := self.get_kind(subject)):
            return {}
        name = next(name for name, other in MAPS.items() if other is kind)
        return {"map": get_map_cells(subject, kind).measured, "map_kind": name}

    def list_findings(self, subject: Subject) -> Iterator[Finding]:
        if not is_map_complete(subject, kind := self.get_kind(subject)):
            return
        values = get_map_cells(subject, kind).measured
        layer, column = divmod(int(np.nanargmax(np.abs(values))), values.shape[1])
        verb, text = "Patching" if subject.contrast else "Zeroing", ""
        if kind is Kind.RESID:
            peaks = np.abs(values).argmax(axis=1)
            starts = np.flatnonzero(np.diff(peaks, prepend=-1)).tolist()
            stages = (f"{quote_text(subject.pieces[peaks[start]])}@{peaks[start]} from L{start}" for start in starts)
            text = f" The strongest token is {', then '.join(stages)}."
        node = get_map_node(subject, kind, layer, column)
        yield ("Where", f"{verb} {node} moves the gap most ({format_signed(values[layer, column])}).{text}")


def get_map_node(subject: Subject, kind: Kind, layer: int, column: int) -> Node:
    if kind is Kind.HEAD:
        return Node(Unit(layer, kind, column))
    return make_node(Unit(layer, kind), column, len(subject.pieces))


def is_map_complete(subject: Subject, kind: Kind) -> bool:
    has_map = subject.run is not None and len(subject.layout.get_rows([kind])) > 0
    return has_map and subject.results.has_complete_result(build_map_query(subject, kind))


def _find_latest_kind(subject: Subject) -> Kind | None:
    """Return the kind of the most recent map that is fully measured, if any."""
    complete = {build_map_query(subject, kind): kind for kind in MAP_NOUNS if is_map_complete(subject, kind)}
    queries = (query for query, _ in reversed(subject.list_run_results(EffectsQuery)))
    return next((complete[query] for query in queries if query in complete), None)
