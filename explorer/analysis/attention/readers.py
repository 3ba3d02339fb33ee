"""The heads that attend to a token span, and the effect of knocking out each one's edge."""

import numpy as np

from explorer.analysis.attention.knockouts import TOP_EDGE_COUNT
from explorer.analysis.base import Analysis
from explorer.analysis.lens import Lens
from explorer.analysis.subject import Subject
from explorer.analysis.words import removals
from explorer.analysis.words.ablation import TokenAblationQuery
from explorer.core.targets import AttentionEdge, TokenSpan
from explorer.core.units import Kind, select_top_indices
from explorer.errors import require_value
from explorer.figures.result import Result


class ReadersAnalysis(Analysis, frozen=True):
    tokens: TokenSpan

    def list_queries(self, subject: Subject) -> list[TokenAblationQuery]:
        """Return the knockouts of the heads that attend most to `tokens`, then of the rest."""
        edges = [edge for edge, _ in rank_attending_heads(subject, self.tokens)]
        batches = edges[:TOP_EDGE_COUNT], edges[TOP_EDGE_COUNT:]
        return [removals.build_ablation_query(subject, batch) for batch in batches if batch]

    def to_result(self, subject: Subject) -> Result | None:
        effects = removals.get_removal_effects(subject)
        if not (edges := rank_attending_heads(subject, self.tokens)):
            return None
        values = np.array([(share, effects.get(edge, np.nan)) for edge, share in edges])
        axes = {"reading": [str(edge) for edge, _ in edges], "column": ["attention", "effect"]}
        return Result(f"Heads reading {self.tokens}", "attention; effect of blocking", values, axes, "bars")


def rank_attending_heads(subject: Subject, tokens: TokenSpan) -> list[tuple[AttentionEdge, float]]:
    """Return every head's edge to `tokens` with its attention, highest first.

    A knocked-out head has zero attention, so it is ranked by its baseline attention.
    """
    if not (subject.lens and subject.lens.attention and subject.baseline):
        return []
    layout, shares = subject.layout, _sum_attention(subject.lens, tokens)
    heads, ranks = layout.get_units(layout.get_rows([Kind.HEAD])), shares
    if subject.baseline.attention:
        ranks = np.where(shares > 0, shares, _sum_attention(subject.baseline, tokens))
    order = select_top_indices(ranks, len(ranks)).tolist()
    return [(AttentionEdge(heads[index], tokens), float(shares[index])) for index in order]


def _sum_attention(lens: Lens, tokens: TokenSpan) -> np.ndarray:
    rows = tuple(weights[:, tokens.first : tokens.last + 1] for weights in lens.attention or ())
    sliced = lens.replace_fields(attention=rows)
    return np.concatenate([require_value(sliced.get_attention_weights(layer)).sum(1) for layer in range(len(rows))])
