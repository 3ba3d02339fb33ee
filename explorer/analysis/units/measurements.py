"""Queries that estimate and measure the effects of units."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from explorer.analysis.contrast import MISSING_CONTRAST
from explorer.analysis.effects import SweepQuery, UnitEffectsQuery
from explorer.analysis.query import Query
from explorer.analysis.subject import Subject
from explorer.analysis.units.estimates import EstimateQuery
from explorer.core.runs import ZERO, Contrast, Patch, Scale
from explorer.core.targets import Node, Scope, TokenSpan
from explorer.core.units import Kind, Unit
from explorer.errors import require_value


def get_change_and_scope(subject: Subject, patching: bool) -> tuple[Scale | Patch, Scope]:
    """Return the change to measure and its scope.

    Zeroing follows the current scope; patching always applies at the decision.
    """
    if patching:
        return Patch(require_value(subject.contrast, MISSING_CONTRAST)), "decision"
    return ZERO, subject.scope


def build_estimate_query(subject: Subject, contrast: Contrast | None) -> EstimateQuery:
    return EstimateQuery(require_value(subject.run), subject.scored, subject.scope, contrast)


def build_effects_query(
    subject: Subject, rows: tuple[int, ...], patching: bool, span: TokenSpan | None = None
) -> UnitEffectsQuery:
    """Return the query that measures `rows`, at `span` if given.

    `span` is a token before the decision at which the unit table is positioned.
    """
    change, scope = get_change_and_scope(subject, patching)
    return UnitEffectsQuery(require_value(subject.run), subject.scored, change, span or scope, rows)


def list_missing_queries(
    subject: Subject, rows: np.ndarray, patching: bool, span: TokenSpan | None = None
) -> Iterator[UnitEffectsQuery]:
    """Yield the query for the units in `rows` that are not measured yet.

    A partial result for explicit rows counts as missing; otherwise its query would be replaced as
    values arrive.
    """
    change, scope = get_change_and_scope(subject, patching)
    target = change, span or scope
    for query, result in subject.list_run_results(UnitEffectsQuery):
        if (query.change, query.scope) == target and (not query.rows or query.is_complete(result)):
            rows = rows[~np.isin(rows, query.get_unit_rows(subject.layout)[~np.isnan(result)])]
    if len(rows):
        yield build_effects_query(subject, tuple(np.unique(rows).tolist()), patching, span)


def build_unit_queries(subject: Subject, unit: Unit, span: TokenSpan | None = None) -> list[UnitEffectsQuery]:
    rows = (subject.layout.get_row(unit),)
    return [
        build_effects_query(subject, rows, patching, span) for patching in (False, True)[: 1 + bool(subject.contrast)]
    ]


def build_sweep_query(
    subject: Subject, kinds: tuple[Kind, ...], layer: int | None, patching: bool, span: TokenSpan | None = None
) -> SweepQuery:
    run, (change, scope) = require_value(subject.run), get_change_and_scope(subject, patching)
    return SweepQuery(run, subject.scored, change, span or scope, (), kinds, layer)


def list_layer_queries(
    subject: Subject, layer: int, select_rows: Callable[[list[np.ndarray]], np.ndarray] | None = None
) -> Iterator[Query[Any]]:
    """Yield the estimate query, then the missing

    The measurements cover the heads of `layer`, the units with interventions, and those that
    `select_rows` picks from the rankings.
    """
    layout, table = subject.layout, subject.table
    estimate = build_estimate_query(subject, subject.contrast if subject.contrast_stats else None)
    yield estimate
    if table is None or subject.get_result(estimate) is None:
        return
    units, heads = table.units, layout.get_rows([Kind.HEAD], layer)
    rows = np.r_[heads, np.array([layout.get_row(unit) for unit in list_active_units(subject)], np.int64)]
    for patching, ranking in ((False, units.direct), (True, units.patch_estimated)):
        if ranking is not None:
            top_rows = select_rows([units.estimated, ranking]) if select_rows else rows
            yield from list_missing_queries(subject, np.r_[top_rows, rows], patching)


def list_active_units(subject: Subject) -> list[Unit]:
    targets = (item.target for item in subject.active_interventions)
    has_decision = subject.decision is not None
    return [p.unit for p in targets if has_decision and isinstance(p, Node) and isinstance(p.scope, str)]
