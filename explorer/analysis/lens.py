"""The logit lens and the attention weights, both from a single forward pass."""

import math
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from msgspec import field

from explorer.analysis.base import Analysis, JsonObject
from explorer.analysis.query import Priority, ScoredQuery, UnitMaskGetter, is_complete_array
from explorer.core.base import ArrayRecord, Record
from explorer.core.events import EarlyGap, Emit
from explorer.core.runs import TIE_TOLERANCE, Metric, get_span
from explorer.core.units import Kind, Layout
from explorer.figures.result import Result

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext
    from explorer.analysis.subject import Subject

TopTokens = tuple[tuple[str, float], ...]

_ATTENTION_SCALE = 10_000
_EMERGENCE_RANGE = math.log(10_000)  # below the final log-probability
UNLIKELY_LOGPROB = math.log(0.01)


class SpanScore(Record, frozen=True):
    """The scores of a whole span, whose lens describes only its least certain token."""

    gap: float = field(name="gap")
    margin: float = field(name="margin")  # positive if greedy decoding writes the span
    piece: str = field(name="piece")  # the least certain token


class Lens(ArrayRecord, frozen=True):
    """One row for the embeddings, then one per block. The last row is the model's output."""

    logprobs: np.ndarray = field(name="logprobs")  # rows × the two options
    # each row's likeliest tokens and their log-probabilities
    top: tuple[TopTokens, ...] = field(name="top")
    # for each layer, heads × tokens
    attention: tuple[np.ndarray, ...] | None = field(name="attention", default=None)
    span: SpanScore | None = field(name="span", default=None)

    @property
    def blocks(self) -> np.ndarray:
        return self.logprobs[1:]

    @property
    def outputs(self) -> np.ndarray:
        """The two options' log-probabilities at the model's output."""
        return -np.logaddexp(0, [-self.span.gap, self.span.gap]) if self.span else self.logprobs[-1]

    @property
    def gap(self) -> float:
        return self.span.gap if self.span else float(self.logprobs[-1, 0] - self.logprobs[-1, 1])

    @property
    def has_unlikely_options(self) -> bool:
        """Whether both options are under 1% at the output, and neither is the top token."""
        best = float(self.logprobs[-1].max())
        return best < min(UNLIKELY_LOGPROB, self.top[-1][0][1] - TIE_TOLERANCE)

    def get_margin(self, scored: Metric) -> float:
        """Return the gap, with `*` as the top other token, so its sign matches greedy decoding."""
        if None not in scored:
            return self.gap
        if self.span:
            return self.span.margin
        named = float(self.logprobs[-1, 1 - scored.index(None)])
        first, second = (logprob for _, logprob in (self.top[-1] * 2)[:2])
        lead = named - (second if named > (first + second) / 2 else first)
        return -lead if scored[0] is None else lead

    def get_emerging_option(self, scored: Metric) -> int:
        """Return the winner's index, or the named option's: `*` is near 1 in every early layer."""
        return 1 - scored.index(None) if None in scored else int(self.gap <= 0)

    def find_emergence_layer(self, scored: Metric) -> int:
        """Return the block with the largest lasting rise in that option's log-probability.

        Intermediate layers fluctuate by tens of nats at negligible probabilities, so a rise counts
        only as far as no later block reverses it, and only within `_EMERGENCE_RANGE` of the output.
        """
        logprobs = self.blocks[:, self.get_emerging_option(scored)]
        lasting = np.minimum.accumulate(logprobs[::-1])  # from the last block to the first
        rises = -np.diff(np.maximum(lasting, logprobs[-1] - _EMERGENCE_RANGE))
        return len(rises) - int(rises.argmax()) if len(rises) else 0

    def get_attention_weights(self, layer: int) -> np.ndarray | None:
        """Return `layer`'s weights at stored precision, so that a replay renders identically."""
        return None if self.attention is None else _dequantize_weights(_quantize_weights(self.attention[layer]))


class LogitLensQuery(ScoredQuery[Lens], frozen=True):
    label = "running"
    default_priority = Priority.VIEW

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> Lens:
        if self.run.interventions:  # unembedding every layer is a third of a toggle's time
            emit(EarlyGap(context.backend.compute_gap(self.run, self.scored)))
        logprobs, tokens, top_logprobs = context.backend.compute_lens(self.run, self.scored)
        top = tuple(
            tuple(zip(map(context.tokens.piece, ids), row, strict=True))
            for ids, row in zip(tokens.tolist(), top_logprobs.tolist(), strict=True)
        )
        return Lens(logprobs, top, context.backend.compute_attention(self.run), self._score_span(context))

    def _score_span(self, context: "AnalysisContext") -> SpanScore | None:
        if not (span := get_span(self.scored)):
            return None
        backend, run, scored = context.backend, self.run, self.scored
        piece = context.tokens.piece(span[backend.find_least_certain_token(run.ids, scored)])
        return SpanScore(backend.compute_gap(run, scored), backend.compute_margin(run, scored), piece)

    def is_valid_result(self, result: Lens, layout: Layout) -> bool:
        shapes = [(layout.count_units(n, Kind.HEAD), len(self.run.ids)) for n in range(layout.layer_count)]
        return (
            is_complete_array(result.logprobs, layout.layer_count + 1, 2)
            and bool((result.logprobs <= 1e-3).all())
            and len(result.top) == layout.layer_count + 1
            and all(result.top)
            and (result.attention is None or [weights.shape for weights in result.attention] == shapes)
        )

    def prune_result(self, result: Lens, units: UnitMaskGetter) -> Lens:
        return result.replace_fields(attention=result.attention and tuple(map(_quantize_weights, result.attention)))

    def to_comparable(self, result: Lens, layout: Layout) -> object:
        rounded = [_dequantize_weights(_quantize_weights(weights)) for weights in result.attention or ()]
        return result.replace_fields(attention=tuple(rounded) or None)


class GapQuery(ScoredQuery[float], frozen=True):
    """The gap without the lens, which needs only two rows of the unembedding."""

    label = "running"

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> float:
        return context.backend.compute_gap(self.run, self.scored)


class LensAnalysis(Analysis, frozen=True):
    query_types: ClassVar = {"lens": LogitLensQuery}

    def to_result(self, subject: "Subject") -> Result | None:
        lens, decision = subject.lens, subject.decision
        if lens is None or decision is None:
            return None
        axes = {"layer": range(len(lens.blocks)), "option": decision.pair}
        return Result("Logit lens", "log-probability", lens.blocks, axes, "lines")

    def to_json(self, subject: "Subject") -> JsonObject:
        lens, baseline = subject.lens, subject.baseline
        return {
            "lens_logprobs": lens and lens.blocks,
            "top_tokens": lens and lens.top[-1],
            "emergence_layer": baseline and subject.emergence_layer,
        }


def _quantize_weights(weights: np.ndarray) -> np.ndarray:
    if weights.dtype == np.uint16:
        return weights
    return np.rint(weights * _ATTENTION_SCALE).astype(np.uint16)


def _dequantize_weights(quantized: np.ndarray) -> np.ndarray:
    return quantized.astype(np.float32) / _ATTENTION_SCALE
