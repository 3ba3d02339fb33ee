"""Unit description: the tokens that a unit promotes, and its activation per token."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np
from msgspec import field

from explorer.analysis.base import Analysis, JsonObject
from explorer.analysis.lens import TopTokens
from explorer.analysis.query import RunQuery, is_complete_array
from explorer.analysis.subject import Subject
from explorer.core.base import ArrayRecord, get_stored_fields
from explorer.core.events import Emit
from explorer.core.units import Layout, Unit, select_top_indices
from explorer.figures.result import Result, format_token_labels

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

_TOP_TOKEN_COUNT = 8


class UnitDescription(ArrayRecord, frozen=True):
    promotes: TopTokens = field(name="promotes")
    suppresses: TopTokens = field(name="suppresses")
    firing: np.ndarray = field(name="firing")  # its activation at every token up to the decision


class UnitDescriptionQuery(RunQuery[UnitDescription], frozen=True):
    label = "reading the unit"
    persistent = True
    unit: Unit = field(name="unit")

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> UnitDescription:
        activations, shifts = context.backend.describe_unit(self.run, self.unit)
        return UnitDescription(*rank_logit_shifts(context, shifts, _TOP_TOKEN_COUNT), activations)

    def is_valid_result(self, result: UnitDescription, layout: Layout) -> bool:
        return is_complete_array(result.firing, len(self.run.ids))


class DescriptionAnalysis(Analysis, frozen=True):
    query_types: ClassVar = {"story": UnitDescriptionQuery}
    unit: Unit | None = None

    def list_queries(self, subject: Subject) -> list[UnitDescriptionQuery | None]:
        return [subject.run and self.unit and UnitDescriptionQuery(subject.run, self.unit)]

    def get_description(self, subject: Subject) -> UnitDescription | None:
        return subject.get_result(*self.list_queries(subject))

    def to_result(self, subject: Subject) -> Result | None:
        description = self.get_description(subject)
        axes = {"token": format_token_labels(subject.pieces)}
        return description and Result(f"{self.unit} fires", "activation", description.firing, axes, "bars")

    def to_json(self, subject: Subject) -> JsonObject:
        description, unit = self.get_description(subject), {"unit": str(self.unit)}
        return {"unit_story": description and get_stored_fields(description) | unit}


def rank_logit_shifts(context: "AnalysisContext", shifts: np.ndarray | None, count: int) -> tuple[TopTokens, TopTokens]:
    """Return the `count` most promoted and the `count` most suppressed tokens.

    Both are empty if `shifts` is None, as it is when the model's residual path is not linear.
    """
    if shifts is None:
        return (), ()
    promotes, suppresses = (
        tuple((context.tokens.piece(t), float(shifts[t])) for t in select_top_indices(scores, count).tolist())
        for scores in (shifts, -shifts)
    )
    return promotes, suppresses
