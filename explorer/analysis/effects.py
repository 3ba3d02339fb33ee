"""Measured effects: the model is run once with each target changed."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from msgspec import field

from explorer.analysis.query import Priority, ScoredQuery
from explorer.core.events import Emit, Progress, QueryResult
from explorer.core.runs import Change, Intervention, Interventions, Run, get_reference_run
from explorer.core.targets import InterventionTarget, Node, Scope, TokenSpan
from explorer.core.units import Kind, Layout

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

_PARTIAL_SECONDS = 0.2
_TARGET_BATCH_SIZE = 2**14  # listing more would keep a toggle waiting


class EffectsQuery(ScoredQuery[np.ndarray], frozen=True):
    """The change in the gap for each target, or NaN until it is measured.

    Other interventions stay active. One on the target itself is removed first.
    """

    label = "measuring"
    persistent = True
    change: Change = field(name="change")

    def get_costs(self, layout: Layout) -> np.ndarray:
        """Return the relative cost of each target. The cheapest are measured first."""
        raise NotImplementedError

    def get_targets(self, layout: Layout, indices: np.ndarray) -> Sequence[InterventionTarget]:
        raise NotImplementedError

    def refine_costs(self, context: "AnalysisContext") -> np.ndarray:
        """Return the costs, refined with the loaded model where a subclass can do so."""
        return self.get_costs(context.layout)

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> np.ndarray:
        costs, last_emit = self.refine_costs(context), time.monotonic()
        effects = np.full(len(costs), np.nan, np.float32)
        done, total = 0.0, float(costs.sum())
        for indices, values in self._measure_batches(context, np.argsort(costs, kind="stable")):
            effects[indices], done = values, done + float(costs[indices].sum())
            if time.monotonic() - last_emit > _PARTIAL_SECONDS and done < total:
                last_emit = time.monotonic()
                emit(QueryResult(effects.copy()))
                emit(Progress(self.label, done, total))
        return effects

    def is_valid_result(self, result: np.ndarray, layout: Layout) -> bool:
        return result.shape == self.get_costs(layout).shape

    def is_complete(self, result: np.ndarray) -> bool:
        return not np.isnan(result).any()

    def merge_results(self, earlier: np.ndarray, unfinished: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(unfinished), earlier, unfinished)

    def _measure_batches(
        self, context: "AnalysisContext", order: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for indices in np.split(order, range(_TARGET_BATCH_SIZE, len(order), _TARGET_BATCH_SIZE)):
            groups: dict[Run, dict[int, Interventions]] = defaultdict(dict)
            for index, target in zip(indices.tolist(), self.get_targets(context.layout, indices), strict=True):
                groups[get_reference_run(self.run, target)][index] = (Intervention(target, self.change),)
            for run, variants in groups.items():
                group_indices = np.array(list(variants))
                for batch, effects in context.backend.measure_effects(run, self.scored, [*variants.values()]):
                    yield group_indices[batch], effects


class TargetEffectsQuery(EffectsQuery, frozen=True):
    listed: tuple[InterventionTarget, ...] = field(name="listed")

    def get_costs(self, layout: Layout) -> np.ndarray:
        return np.ones(len(self.listed))

    def get_targets(self, layout: Layout, indices: np.ndarray) -> list[InterventionTarget]:
        return [self.listed[index] for index in indices.tolist()]


class UnitEffectsQuery(EffectsQuery, frozen=True):
    scope: Scope | TokenSpan = field(name="scope")
    rows: tuple[int, ...] = field(name="rows")  # in the layout

    @property
    def priority(self) -> Priority:
        return Priority.DETAIL if self.scope == "decision" else Priority.LONG_JOB

    def get_unit_rows(self, layout: Layout) -> np.ndarray:
        return np.array(self.rows, np.int64)

    def get_targets(self, layout: Layout, indices: np.ndarray) -> list[InterventionTarget]:
        return [Node(unit, self.scope) for unit in layout.get_units(self.get_unit_rows(layout)[indices])]

    def get_costs(self, layout: Layout) -> np.ndarray:
        """Return the number of blocks to run for each unit."""
        ends = [layout.get_slice(layer, Kind.RESID).stop for layer in range(layout.layer_count)]
        return layout.layer_count - np.searchsorted(ends, self.get_unit_rows(layout), side="right")

    def is_valid_result(self, result: np.ndarray, layout: Layout) -> bool:
        rows = self.get_unit_rows(layout)
        if isinstance(self.scope, TokenSpan):
            self.scope.validate_target(layout, len(self.run.ids))
        return super().is_valid_result(result, layout) and bool(((rows >= 0) & (rows < layout.size)).all())

    def to_comparable(self, result: np.ndarray, layout: Layout) -> object:
        column = np.full(layout.size, np.nan, np.float32)
        column[self.get_unit_rows(layout)] = result
        return column


class SweepQuery(UnitEffectsQuery, frozen=True):
    """The effect of every unit of `kinds`, in `layer` or in all layers. `rows` is empty."""

    label = "sweeping"
    kinds: tuple[Kind, ...] = field(name="kinds")
    layer: int | None = field(name="layer")

    @property
    def priority(self) -> Priority:
        return Priority.LONG_JOB

    def get_unit_rows(self, layout: Layout) -> np.ndarray:
        return _get_sweep_rows(layout, self.kinds, self.layer)

    def is_valid_result(self, result: np.ndarray, layout: Layout) -> bool:
        return 0 <= (self.layer or 0) < layout.layer_count and super().is_valid_result(result, layout)

    def prepare_verification(self, stored: np.ndarray, layout: Layout) -> tuple[EffectsQuery, np.ndarray]:
        """Verify only the measured units, since a cancelled sweep is incomplete."""
        measured = ~np.isnan(stored)
        rows = tuple(self.get_unit_rows(layout)[measured].tolist())
        return UnitEffectsQuery(self.run, self.scored, self.change, self.scope, rows), stored[measured]


@lru_cache(64)
def _get_sweep_rows(layout: Layout, kinds: tuple[Kind, ...], layer: int | None) -> np.ndarray:
    return np.sort(layout.get_rows(kinds, layer))
