"""A map's cells: which queries measure them, their values, and the estimated run time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from explorer.analysis.effects import EffectsQuery, SweepQuery, UnitEffectsQuery
from explorer.analysis.maps.alignment import build_align_query
from explorer.analysis.maps.queries import (
    MAP_KINDS,
    BlockTimingQuery,
    MapEffectsQuery,
    MapEstimateQuery,
    count_unpatched_tokens,
)
from explorer.analysis.query import Query
from explorer.analysis.subject import Subject
from explorer.analysis.tracing import find_top_cells
from explorer.analysis.units import measurements
from explorer.core.runs import ZERO, Patch
from explorer.core.targets import TokenSpan
from explorer.core.units import Kind, Unit
from explorer.errors import UserError, require_value

MAPS = {"resid": Kind.RESID, "attn": Kind.ATTN, "mlp": Kind.MLP, "heads": Kind.HEAD}
AUTO_MEASURE_SECONDS = 15  # a map that takes longer waits for the user

_TOP_CELL_COUNT = 6


@dataclass(frozen=True, eq=False)
class MapCells:
    """Layers × tokens, or layers × heads. NaN marks an unknown value or a missing unit."""

    measured: np.ndarray
    estimated: np.ndarray
    exists: np.ndarray

    @property
    def best_values(self) -> np.ndarray:
        return np.where(np.isnan(self.measured), self.estimated, self.measured)

    @property
    def unmeasured_count(self) -> int:
        return int(np.count_nonzero(self.exists & np.isnan(self.measured)))


def parse_map_kind(name: str) -> Kind:
    if name.lower() not in MAPS:
        raise UserError(f"There is no map '{name}'. Choose one of {', '.join(MAPS)}.")
    return MAPS[name.lower()]


def build_map_query(subject: Subject, kind: Kind) -> EffectsQuery:
    run, change = require_value(subject.run), subject.default_change
    if not len(subject.layout.get_rows([kind])):
        raise UserError(f"This model has no {kind.name} units, so it has no such map.")
    if kind is Kind.HEAD:
        return SweepQuery(run, subject.scored, change, "decision", (), (kind,), None)
    return MapEffectsQuery(run, subject.scored, change, kind)


def list_timing_queries(subject: Subject) -> list[Query[Any] | None]:
    return [build_align_query(subject), BlockTimingQuery(subject.baseline_run, subject.scored)]


def get_first_patched_token(subject: Subject) -> int:
    """Return the index of the first token at which patching can have an effect."""
    pairing = subject.get_result(build_align_query(subject))
    return count_unpatched_tokens(require_value(subject.run), pairing.shared) if pairing else 0


def estimate_map_seconds(subject: Subject, kind: Kind) -> float | None:
    """Return the estimated time to measure the full map, or None if not yet known."""
    align_query, timing_query = list_timing_queries(subject)
    block_seconds, query = subject.get_result(timing_query), build_map_query(subject, kind)
    if block_seconds is None or (align_query and subject.get_result(align_query) is None):
        return None
    if isinstance(query, MapEffectsQuery):
        return float(block_seconds * query.get_costs(subject.layout, get_first_patched_token(subject)).sum())
    return float(block_seconds * query.get_costs(subject.layout).sum())


def list_map_queries(subject: Subject, kind: Kind) -> Iterator[Query[Any] | None]:
    """Yield the estimate query, then the full map if it is fast, or else its top cells."""
    map_query = build_map_query(subject, kind)
    yield build_align_query(subject)
    if subject.results.has_complete_result(map_query):
        return
    if kind is Kind.HEAD and subject.contrast and not subject.contrast_stats:
        yield subject.contrast_query  # the estimate would generate its replies as a quick query
        return
    estimate = _build_estimate_query(subject, kind)
    yield estimate
    yield from list_timing_queries(subject)
    if (seconds := estimate_map_seconds(subject, kind)) is None or subject.get_result(estimate) is None:
        return
    if seconds <= AUTO_MEASURE_SECONDS or kind is Kind.HEAD:
        yield map_query
        return
    for layer, token, _ in find_top_cells(np.nan_to_num(get_map_cells(subject, kind).estimated), _TOP_CELL_COUNT):
        yield build_cell_query(subject, Unit(layer, kind), token)


def build_cell_query(subject: Subject, unit: Unit, token: int) -> UnitEffectsQuery:
    scope = "decision" if unit.kind is Kind.HEAD else TokenSpan(token, token)
    change, rows = subject.default_change, (subject.layout.get_row(unit),)
    return UnitEffectsQuery(require_value(subject.run), subject.scored, change, scope, rows)  # type: ignore[arg-type]


@lru_cache(4)
def get_map_cells(subject: Subject, kind: Kind) -> MapCells:
    layout, change = subject.layout, subject.default_change
    counts = np.array([layout.count_units(layer, kind) for layer in range(layout.layer_count)])
    if kind is Kind.HEAD:
        exists, rows = np.arange(counts.max()) < counts[:, None], layout.get_rows([kind])
        measured, estimated = np.full((2, *exists.shape), np.nan, np.float32)
        measured[exists] = subject.get_measured_effects(change, "decision")[rows]
        if units := subject.get_result(_build_estimate_query(subject, kind)):
            estimated[exists] = (units.estimated if change == ZERO else units.patch_estimated)[rows]
        return MapCells(measured, estimated, exists)
    exists = np.outer(counts > 0, np.ones(len(subject.pieces), bool))
    measured, estimated = np.full((2, *exists.shape), np.nan, np.float32)
    map_query = MapEffectsQuery(require_value(subject.run), subject.scored, change, kind)
    if (result := subject.get_result(map_query)) is not None:
        measured = map_query.to_grid(result, layout)
    scopes = (q.scope for q, _ in subject.list_run_results(UnitEffectsQuery) if q.change == change)
    for span in {scope for scope in scopes if isinstance(scope, TokenSpan)}:
        column = subject.get_measured_effects(change, span)[layout.get_rows([kind])]
        existing = measured[counts > 0, span.first]
        measured[counts > 0, span.first] = np.where(np.isnan(existing), column, existing)
    if (maps := subject.get_result(_build_estimate_query(subject, kind))) is not None:
        estimated[exists] = maps[MAP_KINDS.index(kind)][exists]
    return MapCells(measured, estimated, exists)


def _build_estimate_query(subject: Subject, kind: Kind) -> Query[Any]:
    change = subject.default_change
    if kind is not Kind.HEAD:
        return MapEstimateQuery(require_value(subject.run), subject.scored, change)
    estimate = measurements.build_estimate_query(subject, subject.contrast)
    return estimate if isinstance(change, Patch) else estimate.replace_fields(scope="decision")
