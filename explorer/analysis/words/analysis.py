"""The effect of removing each text segment, as an array, as JSON and as sentences."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from explorer.agent.parsing.segments import SegmentLevel, TextSegment, walk_segments
from explorer.analysis.base import Analysis, Finding, JsonObject, RequiredQueries
from explorer.analysis.subject import Subject
from explorer.analysis.units.table import NOTABLE_EFFECT
from explorer.analysis.verdict import format_option_name
from explorer.analysis.words import removals
from explorer.analysis.words.ablation import TokenAblationQuery
from explorer.analysis.words.survey import SegmentAblationQuery
from explorer.core.conversation import Conversation
from explorer.errors import require_value
from explorer.figures.result import Result
from explorer.formatting import format_count, format_signed, quote_text


class WordsAnalysis(Analysis, frozen=True):
    query_types: ClassVar = {"omissions": TokenAblationQuery, "parts": SegmentAblationQuery}
    # Measure every segment down to this level. None: only those that the survey selects.
    finest_level: SegmentLevel | None = None

    def list_queries(self, subject: Subject) -> RequiredQueries:
        survey = None if self.finest_level == "word" else removals.get_survey_query(subject)
        yield survey
        if self.finest_level and (survey is None or subject.results.has_complete_result(survey)):
            remaining = removals.build_missing_query(subject, self.finest_level)
            yield remaining if remaining.listed else None

    def to_result(self, subject: Subject) -> Result | None:
        if not (measured := list_measured(subject)):
            return None
        labels = [f"{part.tokens} {part.level}: {part.text}" for part, _ in measured]
        effects = np.array([effect for _, effect in measured])
        return Result("Words", "effect of removing", effects, {"part": labels}, "bars")

    def to_json(self, subject: Subject) -> JsonObject:
        listed = [
            {"level": p.level, "first": p.tokens.first, "last": p.tokens.last, "text": p.text} | {"effect": effect}
            for p, effect in list_measured(subject)
        ]
        return {"words": listed or None}

    def list_findings(self, subject: Subject) -> Iterator[Finding]:
        yield "Words", describe_removals(subject)


def list_measured(subject: Subject) -> list[tuple[TextSegment, float]]:
    """Return the measured segments of every level with their effects, largest first."""
    if not removals.get_removal_effects(subject):
        return []
    return removals.rank_segments(subject, walk_segments(removals.get_segment_tree(subject)))


def get_source(subject: Subject, part: TextSegment) -> str:
    conversation, question = subject.conversation, removals.get_question_span(subject)
    if part.level == "tool" or part.message < 0:
        return "tools" if part.level == "tool" else "template"
    if question and part.overlaps_span(question):
        return "question"
    role = get_role_name(conversation, part.message)
    is_example = part.message < conversation.preamble_length and role not in ("system", "text")
    return "example" if is_example else role


def describe_kind(subject: Subject, part: TextSegment) -> str:
    origin, kind = get_source(subject, part), "definition" if part.level == "tool" else part.level
    if (origin, kind) == ("example", "exchange"):
        return "example that begins"
    return kind if origin in ("text", "tools") else f"{origin} {kind}"


def describe_removals(subject: Subject) -> str:
    """Describe the segments whose removal changes the winner's margin most.

    It names the one that lowers the margin most at each level and the one that raises it most. The
    question is excluded.
    """
    effects = list_measured(subject)
    if not effects or subject.lens is None:
        return ""
    struck = removals.get_removed_spans(subject)
    eligible = set(removals.exclude_question(subject, (p for p, _ in effects if p.tokens not in struck)))
    ranked = [pair for pair in effects if pair[0] in eligible]
    helping, opposing = (removals.list_influential_segments(subject), removals.list_influential_segments(subject, -1))
    leaders = {part.level: (part, effect) for part, effect in reversed(helping)}

    def describe_segment(part: TextSegment, effect: float) -> str:
        flips = ", flips" * subject.would_flip(effect, False)
        text = f"{describe_kind(subject, part)} {quote_text(part.text, 48)}"
        return f"the {text} ({part.tokens}, {format_signed(effect)}{flips})"

    prefix = f"Of {format_count(len(ranked), 'part')} measured"
    prefix += " outside the question" * bool(removals.get_question_span(subject))
    listed = "; ".join(describe_segment(*pair) for pair in helping if pair == leaders[pair[0].level])
    prefix += " and what is struck out" * bool(struck and removals.get_question_span(subject))
    winner = format_option_name(require_value(subject.decision).get_winner(subject.margin))
    winner += " over the other unlikely option" * subject.lens.has_unlikely_options
    text = (
        f"{prefix}, the lead of {winner} shrinks most without {listed}."
        if listed
        else f"{prefix}, none costs {winner} {NOTABLE_EFFECT} of its lead when it is removed."
    )
    text += "".join(f" It grows most without {describe_segment(*pair)}." for pair in opposing[:1])
    rules = (pair for pair in ranked if get_source(subject, pair[0]) == "system")
    rule = next((pair for pair in rules if pair[0].level == "sentence"), None)
    if rule and rule not in (*leaders.values(), *opposing[:1]):
        text += f" Of the instructions, {describe_segment(*rule)} matters most."
    return text


def get_role_name(conversation: Conversation, index: int) -> str:
    message = conversation.messages[index]
    if conversation.scenario.is_tool_result(message):
        return "tool"
    return "model" if message.role == "assistant" else message.role
