"""Measured effects of token removal and of attention knockout at the decision."""

from collections.abc import Iterable

import numpy as np
from msgspec import field

from explorer.analysis.effects import EffectsQuery
from explorer.analysis.query import Priority
from explorer.core.runs import ZERO, Metric, Run
from explorer.core.targets import AttentionEdge, InterventionTarget, TokenSpan
from explorer.core.units import Layout

_MAX_DETAIL_EDGES = 64


class TokenAblationQuery(EffectsQuery, frozen=True):
    """The effect of removing each span, or knocking out each edge, in `listed` separately."""

    listed: tuple[TokenSpan | AttentionEdge, ...] = field(name="listed")

    @classmethod
    def from_targets(
        cls, run: Run, scored: Metric, targets: Iterable[TokenSpan | AttentionEdge]
    ) -> "TokenAblationQuery":
        return cls(run, scored, ZERO, tuple(dict.fromkeys(targets)))

    @property
    def priority(self) -> Priority:
        if len(self.listed) <= _MAX_DETAIL_EDGES and TokenSpan not in map(type, self.listed):
            return Priority.DETAIL
        return Priority.JOB if len(self.listed) == 1 else Priority.LONG_JOB

    def get_targets(self, layout: Layout, indices: np.ndarray) -> list[InterventionTarget]:
        return [self.listed[index] for index in indices.tolist()]

    def get_costs(self, layout: Layout) -> np.ndarray:
        """Return the number of tokens to recompute for each target."""
        length = len(self.run.ids)
        return np.array([length - p.last if type(p) is TokenSpan else 1 for p in self.listed], int)

    def is_valid_result(self, result: np.ndarray, layout: Layout) -> bool:
        for target in self.listed:
            target.validate_target(layout, len(self.run.ids))
        return super().is_valid_result(result, layout)

    def prepare_verification(self, stored: np.ndarray, layout: Layout) -> tuple[EffectsQuery, np.ndarray]:
        return restrict_to_measured(self, stored, layout)


def restrict_to_measured(
    query: EffectsQuery, stored: np.ndarray, layout: Layout
) -> tuple[TokenAblationQuery, np.ndarray]:
    """Return a query for the targets that `stored` has measured, and their effects."""
    measured = np.flatnonzero(~np.isnan(stored))
    targets = tuple(p for p in query.get_targets(layout, measured) if isinstance(p, TokenSpan | AttentionEdge))
    return TokenAblationQuery(query.run, query.scored, query.change, targets), stored[measured]
