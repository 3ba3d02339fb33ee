"""First-order effects of all units from one backward pass, and direct attribution."""

from typing import TYPE_CHECKING

import msgspec
import numpy as np
from msgspec import field

from explorer.analysis.query import Priority, ScoredQuery, UnitMaskGetter, apply_unit_mask
from explorer.core.base import ArrayRecord
from explorer.core.events import Emit
from explorer.core.runs import Contrast
from explorer.core.targets import Scope
from explorer.core.units import Layout

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext


class UnitStats(ArrayRecord, frozen=True):
    """Per-unit arrays, indexed by the model's layout. NaN means unknown."""

    # a neuron's value; the length of any other unit's vector
    activation: np.ndarray = field(name="activation")
    direct: np.ndarray = field(name="direct")
    loudness: np.ndarray = field(name="loudness")
    estimated: np.ndarray = field(name="estimated")  # of zeroing
    embedding_direct: float | None = field(name="embedding_direct")
    bias_direct: float | None = field(name="bias_direct")
    patch_estimated: np.ndarray | None = field(name="patch_estimated", default=None)


class _UnitStatsQuery(ScoredQuery[UnitStats], frozen=True):
    label = "estimating"
    by_unit = True

    def is_valid_result(self, result: UnitStats, layout: Layout) -> bool:
        return all(array.shape == (layout.size,) for array in _get_arrays(result).values())

    def prune_result(self, result: UnitStats, units: UnitMaskGetter) -> UnitStats:
        return result.replace_fields(
            **{name: apply_unit_mask(units, array) for name, array in _get_arrays(result).items()}
        )


class EstimateQuery(_UnitStatsQuery, frozen=True):
    scope: Scope = field(name="scope")
    contrast: Contrast | None = field(name="contrast")

    @property
    def priority(self) -> Priority:
        return Priority.DETAIL if self.scope == "decision" else Priority.JOB

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> UnitStats:
        stats = context.backend.compute_unit_statistics(self.run, self.scored, self.scope, self.contrast)
        return UnitStats(**stats)


class TokenEstimateQuery(_UnitStatsQuery, frozen=True):
    """Estimates at `token`, before the decision, where no unit has a direct effect."""

    token: int = field(name="token")
    contrast: Contrast | None = field(name="contrast")

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> UnitStats:
        activation, zeroed, patched = context.backend.compute_token_statistics(
            self.run, self.scored, self.token, self.contrast
        )
        unknown = np.full_like(activation, np.nan)
        return UnitStats(activation, unknown, unknown, zeroed, None, None, patched)


def _get_arrays(stats: UnitStats) -> dict[str, np.ndarray]:
    fields = msgspec.structs.asdict(stats)
    return {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
