"""Base class of `Choice`: it runs analyses and workspace actions synchronously."""

import time
from collections.abc import Callable
from typing import Self

from explorer.analysis.base import Analysis, RequiredQueries
from explorer.analysis.contrast import MISSING_CONTRAST
from explorer.analysis.decision import DecisionAnalysis
from explorer.analysis.driver import compute_results, require_run, run_analysis
from explorer.analysis.query import Priority, Query
from explorer.analysis.result_cache import ResultCache
from explorer.analysis.units.analysis import UnitsAnalysis
from explorer.core.model import ModelInfo
from explorer.engine.client import EngineClient
from explorer.errors import require_value
from explorer.figures.result import Result
from explorer.workspace.interventions import resolve_pending
from explorer.workspace.records import ActionResult, Display, State
from explorer.workspace.relocation import get_isolation
from explorer.workspace.snapshot import Action, P, Snapshot, Step


class ChoiceBase:
    """Choices derived from one `decide` call share a cache, freed with the last of them."""

    def __init__(
        self, engine: EngineClient, info: ModelInfo, state: State, caption: str = "", parent: "ChoiceBase | None" = None
    ) -> None:
        self._engine, self._info, self._state, self._parent = engine, info, state, parent
        self._cache: ResultCache = parent._cache if parent else ResultCache()
        self._caption, self._created_at = caption or state.branches[0].label, time.time()
        self._state = resolve_pending(self._compute_snapshot())
        require_run(self._compute_snapshot())

    def _compute_snapshot(self, list_queries: Callable[[Snapshot], RequiredQueries] = lambda _: ()) -> Snapshot:
        """Return a snapshot that has the results of all queries from `list_queries`."""
        snapshot = Snapshot(self._state, self._info)
        return compute_results(snapshot, list_queries, self._engine.run_query, self._cache)

    def _run_query[A](self, query: Query[A]) -> A:
        return require_value(self._compute_snapshot(lambda _: [query]).get_result(query))

    def _run_analysis(self, analysis: Analysis) -> Snapshot:
        snapshot = Snapshot(self._state, self._info)
        return run_analysis(analysis, snapshot, self._engine.run_query, self._cache)

    def _compute_result(self, analysis: Analysis) -> Result:
        result = analysis.to_result(self._run_analysis(analysis))
        return require_value(result, f"{analysis!r} has no values at this decision.")

    def _compute_lenses(self) -> Snapshot:
        return self._run_analysis(Analysis())

    def _require_contrast(self, message: str = MISSING_CONTRAST) -> Snapshot:
        """Return a snapshot with a contrast, which may depend on the baseline's winner."""
        snapshot = self._compute_snapshot(lambda s: [] if s.contrast else [s.baseline_query])
        require_value(snapshot.contrast, message)
        return snapshot

    def _validate_layer(self, layer: int | None) -> int | None:
        if layer is not None:
            self._info.layout.check_layer(layer)
        return layer

    def _apply_action(self, action: Action[P], *args: P.args, **kwargs: P.kwargs) -> Self:
        """Return the choice that results from `action`, after running its jobs."""
        return self._apply_result(action(self._compute_snapshot(), *args, **kwargs))

    def _apply_result(self, result: ActionResult | None) -> Self:
        if result is None:
            return self
        choice = self
        if result.caption:
            choice = type(self)(self._engine, self._info, result.state, result.caption, self)
        for job in result.jobs:
            choice = choice._apply_action(job.on_result, self._run_query(job.query))
        return choice

    def _build_steps(self) -> dict[int, Step]:
        """Return a step for each ancestor, with its lens, and one for this choice.

        The last step also has the results of the fast queries that a replay shows by default.
        """
        lineage: list[ChoiceBase] = [self]
        while parent := lineage[-1]._parent:
            lineage.append(parent)
        self._compute_lenses()
        self._compute_snapshot(_list_fast_queries)
        steps = [Step(c._caption, c._created_at, _set_default_display(c._compute_lenses())) for c in lineage]
        return dict(enumerate(reversed(steps)))


def _list_fast_queries(snapshot: Snapshot) -> RequiredQueries:
    """Return the queries that run only the decision's token and generate no reply."""
    queries = (*UnitsAnalysis().list_queries(snapshot), *DecisionAnalysis().list_queries(snapshot))
    return [query for query in queries if query and query.priority <= Priority.DETAIL]


def _set_default_display(snapshot: Snapshot) -> Snapshot:
    """Set what a session stores for its replay: the layer, the table's order and any circuit."""
    views = {"lens": "circuit"} if get_isolation(snapshot) else {}
    state = snapshot.state.replace_fields(
        display=Display(snapshot.emergence_layer, views), rows=UnitsAnalysis().rank_rows(snapshot)
    )
    return snapshot.replace_fields(state=state)
