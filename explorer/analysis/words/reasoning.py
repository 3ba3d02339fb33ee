"""The reasoning before a decision, truncated after each of its sentences.

A truncation removes all tokens between that sentence and the closing delimiter. The whitespace
before the delimiter is kept (`agent/templates/reasoning_closure.py`).
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from explorer.agent.parsing.prose import split_sentences
from explorer.agent.parsing.segments import get_decision_pieces
from explorer.analysis.base import Analysis, Finding, JsonObject, RequiredQueries
from explorer.analysis.subject import Subject
from explorer.analysis.words import removals
from explorer.core.conversation import Conversation, Decision
from explorer.core.targets import TokenSpan
from explorer.errors import require_value
from explorer.figures.result import Result
from explorer.formatting import format_signed, quote_text

NO_REASONING = "The model has closed no thought before this decision."

EMPTY_THOUGHT = "an empty thought"

_CLOSING = re.compile(rf"(?:{removals.MARKUP.pattern})\s*\Z")
_OPENING = re.compile(rf"\s*(?:{removals.MARKUP.pattern})?\s*")
_MAX_CLOSING_LENGTH = 200  # characters


class Truncation(NamedTuple):
    sentence: TokenSpan | None  # the last that is kept; None for an empty thought
    text: str
    removed: TokenSpan | None  # None for the whole thought


class ReasoningAnalysis(Analysis, frozen=True):
    def list_queries(self, subject: Subject) -> RequiredQueries:
        removed = [truncation.removed for truncation in list_truncations(subject) if truncation.removed]
        return [removals.build_ablation_query(subject, removed)] if removed else ()

    def to_result(self, subject: Subject) -> Result | None:
        if (gaps := get_truncation_gaps(subject)) is None:
            return None
        labels = [f"{index} {cut.text or EMPTY_THOUGHT}" for index, cut in enumerate(list_truncations(subject))]
        return Result("Reasoning", "gap", np.array(gaps), {"closed after": labels}, "lines")

    def to_json(self, subject: Subject) -> JsonObject:
        gaps = get_truncation_gaps(subject)
        return {
            "reasoning": gaps
            and [
                {"first": span and span.first, "last": span and span.last, "text": text, "gap": gap}
                for (span, text, _), gap in zip(list_truncations(subject), gaps, strict=True)
            ]
        }

    def list_findings(self, subject: Subject) -> Iterator[Finding]:
        if (gaps := get_truncation_gaps(subject)) is None:
            return
        index, count = find_commitment_index(gaps), len(gaps) - 1
        noun = "The choice" if is_sign_the_winner(subject) else "The gap's sign"
        text = (
            f"{noun} is settled by sentence {index} of the thought's {count}, "
            f"{quote_text(list_truncations(subject)[index].text, 60)}: the gap goes "
            "from "
            f"{format_signed(gaps[index - 1])} to {format_signed(gaps[index])}, and keeps its sign."
            if index
            else f"{noun} is settled before the thought: with an empty one the gap is "
            f"{format_signed(gaps[0])}, and it keeps its sign after every sentence."
        )
        yield "Reasoning", text


def is_sign_the_winner(subject: Subject) -> bool:
    """Against `*` a negative gap can be the top token, and unlikely options have no winner."""
    return None not in subject.scored and not require_value(subject.lens).has_unlikely_options


def list_truncations(subject: Subject) -> tuple[Truncation, ...]:
    return _compute_truncations(subject.conversation, subject.decision) if subject.decision else ()


def get_truncation_gaps(subject: Subject) -> list[float] | None:
    """Return the gap for each truncation, or None until all are measured."""
    lens, truncations = subject.fresh.lens, list_truncations(subject)
    # The gap already includes the effects of the removed spans.
    effects = removals.get_removal_effects(subject) | dict.fromkeys(removals.get_removed_spans(subject), 0.0)
    if lens is None or not truncations or any(c.removed and c.removed not in effects for c in truncations):
        return None
    return [lens.gap + (effects[truncation.removed] if truncation.removed else 0) for truncation in truncations]


def find_commitment_index(gaps: list[float]) -> int:
    """Return the first index of `gaps` from which the same option always wins."""
    return max((index + 1 for index, gap in enumerate(gaps[:-1]) if gap * gaps[-1] <= 0), default=0)


@lru_cache(8)
def _compute_truncations(conversation: Conversation, decision: Decision) -> tuple[Truncation, ...]:
    index = conversation.find_message_index(decision.thread, decision.position)
    span = conversation.threads[decision.thread].spans[index]
    if not span.start < span.reasoning_stop <= decision.position:
        return ()
    pieces = get_decision_pieces(conversation, decision)
    reasoning_pieces = pieces[span.start : span.reasoning_stop]
    text, ends = "".join(reasoning_pieces), list(accumulate(map(len, reasoning_pieces)))
    closing = _CLOSING.search(text, max(0, len(text) - _MAX_CLOSING_LENGTH))
    opening = _OPENING.match(text)
    if closing is None or opening is None:
        return ()
    first = span.start + bisect_right(ends, opening.end())
    stop = span.start + min(
        bisect_left(ends, len(text[: closing.start()].rstrip())) + 1, bisect_right(ends, closing.start())
    )
    if not (bounds := list(split_sentences(pieces, first, stop))):
        return ()
    last = bounds[-1][1] - 1
    truncations = [Truncation(None, "", TokenSpan(first, last))]
    for start, end in bounds:
        removed = TokenSpan(end, last) if end <= last else None
        truncations.append(Truncation(TokenSpan(start, end - 1), "".join(pieces[start:end]).strip(), removed))
    return tuple(truncations)
