"""Gradient × input attribution of the gap to each token, and its agreement with attention."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from explorer.analysis.attention.weights import get_attention_weights, mask_sink
from explorer.analysis.base import Analysis, Finding, JsonObject, RequiredQueries
from explorer.analysis.query import ScoredQuery, is_complete_array
from explorer.analysis.subject import Subject
from explorer.core.events import Emit
from explorer.core.units import Layout, select_top_indices
from explorer.figures.result import Result, format_token_labels
from explorer.formatting import format_signed, quote_text

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext


_AGREEMENT_COUNT = 10


class InputGradientQuery(ScoredQuery[np.ndarray], frozen=True):
    label = "taking gradients"

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> np.ndarray:
        return context.backend.compute_gradient_x_input(self.run, self.scored)

    def is_valid_result(self, result: np.ndarray, layout: Layout) -> bool:
        return is_complete_array(result, len(self.run.ids))


class GradientAnalysis(Analysis, frozen=True):
    query_types: ClassVar = {"gradient": InputGradientQuery}
    runs_in_report = True
    layer: int | None = None  # of the attention to compare with; None: the emergence layer

    def list_queries(self, subject: Subject) -> RequiredQueries:
        return [build_gradient_query(subject)]

    def to_result(self, subject: Subject) -> Result | None:
        if (gradient := get_gradient(subject)) is None:
            return None
        axes = {"token": format_token_labels(subject.pieces)}
        return Result("Gradient × input", "slope", gradient, axes, "bars")

    def to_json(self, subject: Subject) -> JsonObject:
        agreed = sorted(self.find_agreed_tokens(subject))
        return {"gradient_x_input": get_gradient(subject), "agreed_tokens": agreed}

    def list_findings(self, subject: Subject) -> Iterator[Finding]:
        yield "What it reads", " ".join(self._describe_attribution(subject))

    def find_agreed_tokens(self, subject: Subject) -> set[int]:
        """Return the tokens that rank highest by both gradient × input and attention.

        Each ranking keeps at most `_AGREEMENT_COUNT` tokens and excludes the first. Attention is
        the maximum over the heads of `layer`.
        """
        gradient, weights = (get_gradient(subject), get_attention_weights(subject, subject.resolve_layer(self.layer)))
        if gradient is None or weights is None or not len(weights):
            return set()
        by_gradient, by_attention = (
            set(select_top_indices(scores[1:], min(_AGREEMENT_COUNT, len(scores) // 4 + 1)) + 1)
            for scores in (np.abs(gradient), weights.max(axis=0))
        )
        return set(map(int, by_gradient & by_attention))

    def _describe_attribution(self, subject: Subject) -> Iterator[str]:
        layer = subject.resolve_layer(self.layer)
        weights, pieces = get_attention_weights(subject, layer), subject.pieces
        if weights is not None and len(weights):
            weights = mask_sink(weights)
            heads = select_top_indices(weights.max(axis=1), 3).tolist()
            reads = ", ".join(
                f"H{h} on {quote_text(pieces[weights[h].argmax()])} ({weights[h].max():.2f})" for h in heads
            )
            yield f"Layer {layer}'s strongest attention, first token aside: {reads}."
        if (gradient := get_gradient(subject)) is not None:
            top = ", ".join(
                f"{quote_text(pieces[index])} ({format_signed(gradient[index])})"
                for index in select_top_indices(np.abs(gradient), 3)
            )
            agreed = ", ".join(quote_text(pieces[index]) for index in sorted(self.find_agreed_tokens(subject)))
            yield f"Gradient × input points at {top}; the two agree on {agreed or 'no token'}."


def build_gradient_query(subject: Subject) -> InputGradientQuery | None:
    return subject.run and InputGradientQuery(subject.run, subject.scored)


def get_gradient(subject: Subject) -> np.ndarray | None:
    return subject.get_result(build_gradient_query(subject))
