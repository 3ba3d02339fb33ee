"""Measured effects of removing text segments, and the queries that measure more."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np

from explorer.agent.parsing.reasoning import TAG
from explorer.agent.parsing.segments import (
    SegmentLevel,
    TextSegment,
    find_question_segment,
    split_segments,
    walk_segments,
)
from explorer.analysis.flip import FlipQuery
from explorer.analysis.subject import Subject
from explorer.analysis.units.table import NOTABLE_EFFECT
from explorer.analysis.words.ablation import TokenAblationQuery
from explorer.analysis.words.survey import SegmentAblationQuery
from explorer.core.conversation import Conversation, Decision
from explorer.core.runs import TIE_TOLERANCE, ZERO, Metric, Run, get_removed_positions
from explorer.core.targets import AttentionEdge, InterventionTarget, TokenSpan
from explorer.errors import Advice, UserError, require_value

LEVELS: tuple[SegmentLevel, ...] = ("word", "sentence", "message", "exchange")
MARKUP = re.compile(rf"(?:(?:{TAG.pattern})\w*)*(?:{TAG.pattern})")  # such as a thought's delimiters


def get_segment_tree(subject: Subject) -> tuple[TextSegment, ...]:
    return split_segments(subject.conversation, subject.decision) if subject.decision else ()


def get_level_rank(level: SegmentLevel) -> int:
    """Return the index of `level` in `LEVELS`. A tool definition ranks as a sentence."""
    return LEVELS.index("sentence" if level == "tool" else level)


def iter_at_level(parts: Iterable[TextSegment], level: SegmentLevel) -> Iterator[TextSegment]:
    """Yield the coarsest segments no coarser than `level`, or leaves if there are none."""
    for part in parts:
        is_fine = get_level_rank(part.level) <= get_level_rank(level) or not part.inner
        yield from [part] if is_fine else iter_at_level(part.inner, level)


@lru_cache(8)
def get_removal_effects(subject: Subject) -> dict[InterventionTarget, float]:
    """Return the effect of every token span and listed edge measured on this run."""
    results: list[tuple[tuple[InterventionTarget, ...], np.ndarray]] = [
        (q.passages, result.effects) for q, result in subject.list_run_results(SegmentAblationQuery)
    ]
    results += [(query.listed, result) for query, result in subject.list_run_results(TokenAblationQuery)]
    return {
        targets[index]: float(values[index])
        for targets, values in results
        for index in np.flatnonzero(~np.isnan(values)).tolist()
    }


def rank_segments(subject: Subject, parts: Iterable[TextSegment]) -> list[tuple[TextSegment, float]]:
    """Return the measured segments in `parts` with their effects, largest first."""
    measured = get_removal_effects(subject)
    pairs = [(part, measured[part.tokens]) for part in parts if part.tokens in measured]
    return sorted(pairs, key=lambda pair: -abs(pair[1]))


def get_removed_spans(subject: Subject) -> dict[TokenSpan, InterventionTarget]:
    """Map each removed span to the target that specified it, oldest first."""
    active = subject.active_interventions if subject.run else ()
    located = ((subject.resolve_quote(edit).target, edit.target) for edit in active)
    return {span: target for span, target in located if isinstance(span, TokenSpan)}


def get_question_span(subject: Subject) -> TokenSpan | None:
    segment = subject.decision and find_question_segment(subject.conversation, subject.decision)
    return segment and segment.tokens


def exclude_question(subject: Subject, parts: Iterable[TextSegment]) -> list[TextSegment]:
    """Return `parts` without the question, pure markup, or the decision's own token."""
    last = len(subject.pieces) - 1
    protected = [TokenSpan(last, last), *filter(None, [get_question_span(subject)])]
    return [p for p in parts if not (any(map(p.overlaps_span, protected)) or MARKUP.fullmatch(p.text))]


def list_influential_segments(subject: Subject, side: int = 1) -> list[tuple[TextSegment, float]]:
    """Return the measured segments with a notable effect, strongest first.

    Their removal lowers (`side=1`) or raises (`side=-1`) the winner's margin.
    """
    if subject.lens is None or not get_removal_effects(subject):
        return []
    removed, sign = get_removed_spans(subject), -side if subject.margin > 0 else side
    candidates = exclude_question(
        subject, (p for p in walk_segments(get_segment_tree(subject)) if p.tokens not in removed)
    )
    # An effect that flips the decision is notable, however small.
    threshold = min(NOTABLE_EFFECT, abs(subject.margin) + TIE_TOLERANCE)
    return [pair for pair in rank_segments(subject, candidates) if pair[1] * sign >= threshold]


def build_ablation_query(subject: Subject, targets: Iterable[TokenSpan | AttentionEdge]) -> TokenAblationQuery:
    return TokenAblationQuery.from_targets(require_value(subject.run), subject.scored, targets)


def build_missing_query(subject: Subject, finest: SegmentLevel = "word") -> TokenAblationQuery:
    """Return the query for every unmeasured segment down to the level `finest`."""
    measured, parts = (
        get_removal_effects(subject),
        _list_removable(get_segment_tree(subject), require_value(subject.run)),
    )
    spans = (part.tokens for part in parts if get_level_rank(part.level) >= get_level_rank(finest))
    return build_ablation_query(subject, (span for span in spans if span not in measured))


def get_survey_query(subject: Subject) -> SegmentAblationQuery | None:
    """Return the survey query, or None once every segment has been measured."""
    if subject.run is None or subject.decision is None:
        return None
    query = _build_survey_query(subject.conversation, subject.decision, subject.run, subject.scored)
    measured = get_removal_effects(subject)
    return None if all(span in measured for span in query.passages) else query


def build_segment_flip_query(subject: Subject, words: bool = False) -> FlipQuery:
    """Return a flip search over sentences and coarser segments.

    Search over words if `words` is set or there are no other segments.
    """
    removable = exclude_question(subject, _list_removable(get_segment_tree(subject), require_value(subject.run)))
    measured = get_removal_effects(subject)
    parts = [part for part in removable if (part.level == "word") == words] or removable
    if not parts:
        raise UserError(f"There is nothing to remove but the question. {Advice.REMOVE_QUESTION}")
    sign = -1 if subject.lens and subject.margin > 0 else 1
    parts.sort(key=lambda part: (-measured.get(part.tokens, 0) * sign, -part.tokens.last))
    candidates = tuple((part.tokens, part.text) for part in parts)
    return FlipQuery(require_value(subject.run), subject.scored, ZERO, (), "decision", candidates)


def _list_removable(parts: Iterable[TextSegment], run: Run) -> list[TextSegment]:
    """Return the segments, at every level, whose removal leaves at least one token."""
    remaining = set(range(len(run.ids))) - get_removed_positions(run)
    first, last = min(remaining, default=0), max(remaining, default=0)
    return [part for part in walk_segments(parts) if first < part.tokens.first or part.tokens.last < last]


@lru_cache(8)
def _build_survey_query(
    conversation: Conversation, decision: Decision, run: Run, scored: Metric
) -> SegmentAblationQuery:
    parts = _list_removable(split_segments(conversation, decision), run)
    segment = find_question_segment(conversation, decision)
    parent_indices = {inner.tokens: index for index, part in enumerate(parts) for inner in part.inner}
    return SegmentAblationQuery(
        run,
        scored,
        tuple(part.tokens for part in parts),
        tuple(parent_indices.get(part.tokens, -1) for part in parts),
        tuple(part.level == "word" for part in parts),
        segment and segment.tokens,
    )


def find_first_word(segment: TextSegment) -> int:
    """Return the position of the first token of the first word in `segment`."""
    return next(iter_at_level([segment], "word")).tokens.first
