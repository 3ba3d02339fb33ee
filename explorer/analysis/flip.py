"""Greedy search for a small set of units or text segments that flips the decision.

Each step measures the highest-ranked candidates and keeps the best. Once the winner has changed,
the interventions that the flip does not need are pruned.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from msgspec import field

from explorer.analysis.base import Analysis, Finding, JsonObject, RequiredQueries
from explorer.analysis.query import ScoredQuery
from explorer.analysis.subject import Subject
from explorer.analysis.units.measurements import get_change_and_scope
from explorer.core.base import Record, get_stored_fields
from explorer.core.events import Emit, Progress
from explorer.core.runs import (
    Intervention,
    Interventions,
    Patch,
    Run,
    Scale,
    get_removed_positions,
    get_span,
    get_token_pair,
    is_flip,
)
from explorer.core.targets import Node, Scope, TokenSpan
from explorer.core.units import Kind, Layout, select_top_indices
from explorer.errors import require_value
from explorer.formatting import format_count, format_signed, quote_text

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

MAX_STEPS = 24
_CANDIDATE_COUNT = 47
_SEGMENT_BATCH_SIZE = 12

# From the run so far and its margin: the next intervention, if any helps.
SearchStep = Callable[[Run, float], Intervention | None]


class FlipResult(Record, frozen=True):
    interventions: Interventions = field(name="interventions")
    gaps: tuple[float, ...] = field(name="gaps")  # at the start, then after each intervention
    top_token: str = field(name="top_token")
    other_is_top: bool = field(name="other_is_top")
    texts: tuple[str, ...] = field(name="texts", default=())  # of the passages, if it removes some
    # set where the gaps' signs do not tell, as can be against `*`
    is_flipped: bool | None = field(name="is_flipped", default=None)

    @property
    def flipped(self) -> bool:
        return is_flip(self.gaps[0], self.gaps[-1]) if self.is_flipped is None else self.is_flipped


class FlipQuery(ScoredQuery[FlipResult], frozen=True):
    label = "searching for a flip"
    persistent = True
    change: Scale | Patch = field(name="change")
    kinds: tuple[Kind, ...] = field(name="kinds")
    scope: Scope = field(name="scope")
    # to remove in place of units, likeliest first
    parts: tuple[tuple[TokenSpan, str], ...] = field(name="parts", default=())

    def rank_candidates(self, context: "AnalysisContext", run: Run, direction: int) -> list[Intervention]:
        layout = context.layout
        scores = context.backend.compute_attribution_scores(run, self.scored, self.change, self.scope) * direction
        targets = (intervention.target for intervention in run.interventions)
        active = [layout.get_row(target.unit) for target in targets if isinstance(target, Node)]
        available = np.setdiff1d(layout.get_rows(self.kinds), active)
        units = layout.get_units(available[select_top_indices(scores[available], _CANDIDATE_COUNT)])
        return [Intervention(Node(unit, self.scope), self.change) for unit in units]

    def _select_unit(self, context: "AnalysisContext", direction: int, run: Run, gap: float) -> Intervention | None:
        candidates = self.rank_candidates(context, run, direction)
        gains = context.measure_effects(run, self.scored, [(candidate,) for candidate in candidates]) * direction
        return candidates[gains.argmax()] if (gains > 0).any() else None

    def _select_segment(
        self, context: "AnalysisContext", direction: int, gains: dict[TokenSpan, float], run: Run, gap: float
    ) -> Intervention | None:
        """Return the removal of the shortest segment that flips, or else of the best one.

        Later steps measure only the segments with the highest `gains` so far.
        """
        removed = get_removed_positions(run)
        available = [span for span, _ in self.parts if not removed.issuperset(span.positions)]
        if gains:
            available = sorted(available, key=lambda span: -gains.get(span, 0))[:_SEGMENT_BATCH_SIZE]
        for start in range(0, len(available), _SEGMENT_BATCH_SIZE):
            batch = available[start : start + _SEGMENT_BATCH_SIZE]
            effects = context.measure_effects(run, self.scored, [(Intervention(span),) for span in batch])
            gains.update(zip(batch, (effects * direction).tolist(), strict=True))
            if flipping := [span for span in batch if is_flip(-direction, gap + gains[span] * direction)]:
                return Intervention(min(flipping, key=lambda span: len(span.positions)))
        best = max(available, key=gains.__getitem__, default=None)
        return Intervention(best) if best and gains[best] > 0 else None

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> FlipResult:
        def compute_margin(added: list[Intervention]) -> float:
            return context.backend.compute_margin(self.run.add_interventions(added), self.scored)

        chosen: list[Intervention] = []
        start = margin = compute_margin(chosen)
        direction = -1 if start > 0 else 1
        step: SearchStep = partial(self._select_unit, context, direction)
        if self.parts:
            step = partial(self._select_segment, context, direction, {})
        while len(chosen) < MAX_STEPS and not is_flip(start, margin):
            emit(Progress(f"{self.label}, step {len(chosen) + 1}", abs(margin - start), abs(start)))
            if (best := step(self.run.add_interventions(chosen), margin)) is None:
                break
            chosen.append(best)
            margin = compute_margin(chosen)
        for intervention in chosen[:-1] if is_flip(start, margin) else ():
            others = [item for item in chosen if item != intervention]
            chosen = others if is_flip(start, compute_margin(others)) else chosen

        runs = (self.run.add_interventions(chosen[:count]) for count in range(len(chosen) + 1))
        gaps = tuple(context.backend.compute_gap(run, self.scored) for run in runs)
        top = int(context.backend.compute_lens(self.run.add_interventions(chosen), self.scored)[1][-1][0])
        pair = get_token_pair(self.scored, context.backend.find_least_certain_token(self.run.ids, self.scored))
        original, other = pair if start > 0 else pair[::-1]
        other_is_top = top != original if other is None else top == other
        if get_span(self.scored):  # its margin is that of greedy decoding
            other_is_top = is_flip(start, margin)
        texts = tuple(text for item in chosen for span, text in self.parts if span == item.target)
        flip = FlipResult(tuple(chosen), gaps, context.tokens.piece(top), other_is_top, texts)
        return flip if flip.flipped == is_flip(start, margin) else flip.replace_fields(is_flipped=not flip.flipped)

    def is_valid_result(self, result: FlipResult, layout: Layout) -> bool:
        for intervention in result.interventions:
            intervention.target.validate_target(layout, len(self.run.ids))
        count = len(result.interventions)
        return len(result.gaps) == count + 1 and len(result.texts) in (0, count)


class FlipAnalysis(Analysis, frozen=True):
    """The latest flip search from the subject's run, or else the search `query`."""

    query_types: ClassVar = {"flip": FlipQuery}
    query: FlipQuery | None = None

    def list_queries(self, subject: Subject) -> RequiredQueries:
        return [self.query]

    def get_flip(self, subject: Subject) -> FlipResult | None:
        searches = subject.list_run_results(FlipQuery)
        return searches[-1][1] if searches else subject.get_result(self.query)

    def to_json(self, subject: Subject) -> JsonObject:
        if not ((flip := self.get_flip(subject)) and flip.flipped):
            return {"flip": None}
        targets = (intervention.target for intervention in flip.interventions)
        units = [str(target.unit if isinstance(target, Node) else target) for target in targets]
        fields = get_stored_fields(flip, "gaps", "top_token", "other_is_top")
        return {"flip": {"units": units, "gap": flip.gaps[-1], **fields}}

    def list_findings(self, subject: Subject) -> Iterator[Finding]:
        if flip := self.get_flip(subject):
            yield "Flip", describe_flip(flip)


def build_flip_query(subject: Subject, patching: bool, heads: bool) -> FlipQuery:
    run, kinds = require_value(subject.run), (Kind.HEAD if heads else Kind.NEURON,)
    change, scope = get_change_and_scope(subject, patching)
    if patching or not len(subject.layout.get_rows(kinds)):
        return FlipQuery(run, subject.scored, change, (Kind.NEURON, Kind.HEAD), scope)
    return FlipQuery(run, subject.scored, change, kinds, scope)


def describe_flip(flip: FlipResult) -> str:
    if not flip.interventions:
        return "No single unit or part that was tried moves the gap toward a flip."
    texts = [f" {quote_text(text, 40)}" for text in flip.texts] or [""] * len(flip.interventions)
    path = zip(flip.interventions, texts, flip.gaps[1:], strict=True)
    steps = ", ".join(f"{edit.target}{text} {format_signed(gap)}" for edit, text, gap in path)
    verb = "Patching" if isinstance(flip.interventions[0].change, Patch) else "Zeroing"
    action = f"{verb} {format_count(len(flip.interventions), 'unit')}"
    action = f"Removing {format_count(len(flip.texts), 'part')}" if flip.texts else action
    if not flip.flipped:
        return (
            f"No flip was found. {action} takes the gap from {format_signed(flip.gaps[0])} to "
            f"{format_signed(flip.gaps[-1])}."
        )
    top = (
        "The other option becomes the top token."
        if flip.other_is_top
        else f"But the top token is {quote_text(flip.top_token)}, not the other option."
    )
    noun = "the gap" if is_flip(flip.gaps[0], flip.gaps[-1]) else "the decision, from a gap"
    return f"{action} flips {noun} of {format_signed(flip.gaps[0])}. After each: {steps}. {top}"
