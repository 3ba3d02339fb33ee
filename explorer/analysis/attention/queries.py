"""Knockout queries that cover every edge of a layer, or of the model."""

from typing import TYPE_CHECKING

import numpy as np
from msgspec import field

from explorer.analysis.effects import EffectsQuery
from explorer.analysis.query import Priority, ScoredQuery, is_complete_array
from explorer.analysis.words.ablation import restrict_to_measured
from explorer.core.events import Emit
from explorer.core.targets import AttentionEdge, InterventionTarget, TokenSpan
from explorer.core.units import Kind, Layout, Unit

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext


class LayerKnockoutQuery(EffectsQuery, frozen=True):
    """The knockout effect of every single-token edge in `layer`, in head-major order."""

    label = "measuring the readings"
    default_priority = Priority.LONG_JOB
    layer: int = field(name="layer")

    def get_targets(self, layout: Layout, indices: np.ndarray) -> list[InterventionTarget]:
        cells = (divmod(index, len(self.run.ids)) for index in indices.tolist())
        return [make_attention_edge(self.layer, head, token) for head, token in cells]

    def get_costs(self, layout: Layout) -> np.ndarray:
        return np.ones(layout.count_units(self.layer, Kind.HEAD) * len(self.run.ids))

    def is_valid_result(self, result: np.ndarray, layout: Layout) -> bool:
        layout.check_layer(self.layer)
        return super().is_valid_result(result, layout)

    def prepare_verification(self, stored: np.ndarray, layout: Layout) -> tuple[EffectsQuery, np.ndarray]:
        return restrict_to_measured(self, stored, layout)


class KnockoutEstimateQuery(ScoredQuery[tuple[np.ndarray, ...]], frozen=True):
    """Estimated knockout effects as heads × tokens per layer, from one backward pass."""

    label = "estimating the readings"
    default_priority = Priority.DETAIL

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> tuple[np.ndarray, ...]:
        return context.backend.estimate_knockout_effects(self.run, self.scored)

    def is_valid_result(self, result: tuple[np.ndarray, ...], layout: Layout) -> bool:
        return len(result) == layout.layer_count and all(
            is_complete_array(scores, layout.count_units(layer, Kind.HEAD), len(self.run.ids))
            for layer, scores in enumerate(result)
        )


def make_attention_edge(layer: int, head: int, token: int) -> AttentionEdge:
    return AttentionEdge(Unit(layer, Kind.HEAD, head), TokenSpan(token, token))
