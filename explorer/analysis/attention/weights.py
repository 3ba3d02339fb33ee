"""The weight of each head's attention from the decision token to each token."""

import numpy as np

from explorer.analysis.base import Analysis, JsonObject
from explorer.analysis.subject import Subject
from explorer.core.units import Kind
from explorer.figures.result import Result, format_token_labels


class AttentionAnalysis(Analysis, frozen=True):
    layer: int | None = None  # None: the emergence layer

    def to_result(self, subject: Subject) -> Result | None:
        layer, weights = subject.resolve_layer(self.layer), self.to_json(subject)["attention"]
        if weights is None or not len(weights):
            return None
        axes = build_head_axes(subject, layer)
        return Result(f"Attention in layer {layer}", "weight", weights, axes, "heat")

    def to_json(self, subject: Subject) -> JsonObject:
        lens, layer = subject.lens, subject.resolve_layer(self.layer)
        exact = lens.attention[layer] if lens and lens.attention and not subject.recorded else None
        return {"attention": get_attention_weights(subject, layer) if exact is None else exact}


def get_attention_weights(subject: Subject, layer: int) -> np.ndarray | None:
    """Return the weights in `layer` at stored precision, with shape (heads, tokens)."""
    return subject.lens and subject.lens.get_attention_weights(layer)


def build_head_axes(subject: Subject, layer: int) -> dict[str, list[str]]:
    heads = subject.layout.get_units(subject.layout.get_rows([Kind.HEAD], layer))
    return {"head": list(map(str, heads)), "token": format_token_labels(subject.pieces)}


def mask_sink(weights: np.ndarray, sink_shown: bool = False) -> np.ndarray:
    """Zero the first token's weights, unless `sink_shown` or it is the only token.

    The first token is an attention sink, whose weight would dominate the colour scale.
    """
    if sink_shown or weights.shape[-1] < 2:
        return weights
    return np.concatenate([np.zeros_like(weights[..., :1]), weights[..., 1:]], axis=-1)
