"""A decision's context as a tree of removable text segments.

An exchange contains messages, a message contains tool definitions and sentences, and those contain
words. The header of the current reply and the start token belong to no segment.
"""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, groupby, pairwise
from typing import Literal

from explorer.agent.parsing.prose import split_sentences, split_words
from explorer.core.base import Record
from explorer.core.conversation import Conversation, Decision, MessageSpan
from explorer.core.scenario import Tool
from explorer.core.targets import TokenSpan

SegmentLevel = Literal["exchange", "message", "tool", "sentence", "word"]

START_TOKEN = re.compile(r"<s>|<bos>|<\W?(begin|start|end)\W?_?of\W?_?(text|sentence)\W?>", re.I)
_END_OF_TURN = re.compile(
    r"</s>|\[/(INST|SYSTEM_PROMPT|TOOL_RESULTS)\]|<turn\|>|<\|(call|return)\|>"
    r"|<(?!.*(header|role|think))[^<>]*(?<![a-z])(end|eo[tms])[^<>]*>",
    re.I,
)


class TextSegment(Record, frozen=True):
    level: SegmentLevel
    tokens: TokenSpan
    text: str  # without the template's tokens; an exchange's is its first message's
    message: int  # the index of its message; an exchange's first
    inner: tuple["TextSegment", ...] = ()

    def overlaps_span(self, other: TokenSpan) -> bool:
        return self.tokens.first <= other.last and other.first <= self.tokens.last


def walk_segments(segments: Iterable[TextSegment]) -> Iterator[TextSegment]:
    """Yield `segments` and their descendants in pre-order, which is text order."""
    for segment in segments:
        yield segment
        yield from walk_segments(segment.inner)


def get_decision_pieces(conversation: Conversation, decision: Decision) -> list[str]:
    """Return the display text of each token of `decision`."""
    context = conversation.threads[decision.thread].get_display_pieces()[: decision.position]
    return [*context, *conversation.get_pieces(decision)[decision.position :]]


@lru_cache(16)
def split_segments(conversation: Conversation, decision: Decision) -> tuple[TextSegment, ...]:
    """Return the top-level segments. No two segments in the tree have the same span."""
    pieces = get_decision_pieces(conversation, decision)[: decision.position]
    start = int(bool(pieces and START_TOKEN.fullmatch(pieces[0])))
    messages = list(_iter_message_segments(conversation, decision, pieces, start))
    segments: list[TextSegment] = []
    for question, group in groupby(messages, lambda m: conversation.find_question_index(m.message)):
        first, *rest = members = tuple(group)
        tokens = TokenSpan(first.tokens.first, members[-1].tokens.last)
        is_exchange = question is not None and bool(rest)
        segments += [first.replace_fields(level="exchange", tokens=tokens, inner=members)] if is_exchange else members
    return _collapse_duplicates(segments, TokenSpan(start, len(decision.ids) - 1))


def find_question_segment(conversation: Conversation, decision: Decision) -> TextSegment | None:
    """Return the message segment that `decision` responds to, or None for raw text."""
    index = conversation.find_question_index(conversation.find_message_index(decision.thread, decision.position))
    if index is None or conversation.messages[index].role == "text":
        return None
    candidates = (p for p in walk_segments(split_segments(conversation, decision)) if p.message == index)
    return next((segment for segment in candidates if segment.level == "message"), None)


def _collapse_duplicates(segments: Iterable[TextSegment], outer: TokenSpan) -> tuple[TextSegment, ...]:
    """Replace each segment that has the same span as its parent with its children."""
    kept: list[TextSegment] = []
    for segment in segments:
        inner = _collapse_duplicates(segment.inner, segment.tokens)
        kept += inner if segment.tokens == outer else [segment.replace_fields(inner=inner)]
    return tuple(kept)


def _iter_message_segments(
    conversation: Conversation, decision: Decision, pieces: Sequence[str], start: int
) -> Iterator[TextSegment]:
    end = len(pieces)
    spans = [
        MessageSpan(max(start, span.start), min(end, span.stop))
        for span in conversation.threads[decision.thread].spans
        if span.start <= end
    ]
    if not spans:
        return
    ends = [start, *(span.stop for span in spans)]
    boundaries = [find_turn_boundary(pieces, after, span.start) for after, span in zip(ends, spans, strict=False)]
    tools = find_tool_spans(pieces, spans, conversation.scenario.tools)

    def build_message(index: int, first: int, stop: int, content: MessageSpan) -> TextSegment:
        tool_segments = [_make_segment("tool", pieces, a, b, index) for a, b in tools if first <= a and b <= stop]
        sentence_segments = (
            _make_segment("sentence", pieces, a, b, index)
            for a, b in split_sentences(pieces, content.start, content.stop)
        )
        inner = tuple(sorted([*tool_segments, *sentence_segments], key=lambda segment: segment.tokens.first))
        text = "".join(pieces[content.start : content.stop] or pieces[first:stop]).strip()
        return TextSegment("message", TokenSpan(first, stop - 1), text, index, inner)

    if boundaries[0] > start:  # a system prompt of the template's own
        yield build_message(-1, start, boundaries[0], MessageSpan(start, start))
    for index, (first, stop) in enumerate(pairwise(boundaries)):
        if first < stop:
            yield build_message(index, first, stop, spans[index])
    if (last := spans[-1]).start < last.stop:
        yield build_message(len(spans) - 1, last.start, last.stop, last)


def find_turn_boundary(pieces: Sequence[str], first: int, stop: int) -> int:
    """Return the position in `first:stop` where one turn ends and the next header begins."""
    turn_ends = [position for position in range(first, stop) if _END_OF_TURN.fullmatch(pieces[position].strip())]
    boundary = turn_ends[-1] + 1 if turn_ends else first
    while boundary < stop and pieces[boundary].isspace():
        boundary += 1
    return boundary


def _make_segment(level: SegmentLevel, pieces: Sequence[str], first: int, stop: int, index: int) -> TextSegment:
    word_ranges = () if level == "word" else split_words(pieces, first, stop)
    words = tuple(_make_segment("word", pieces, a, b, index) for a, b in word_ranges)
    return TextSegment(level, TokenSpan(first, stop - 1), "".join(pieces[first:stop]).strip(), index, words)


def find_tool_spans(
    pieces: Sequence[str], spans: Sequence[MessageSpan], tools: Sequence[Tool]
) -> list[tuple[int, int]]:
    """Return the token range of each tool definition that the template rendered."""
    if not tools:
        return []
    masked = list(pieces)
    for span in spans:
        masked[span.start : span.stop] = ("\n" * len(p) for p in pieces[span.start : span.stop])
    text, ends = "".join(masked), list(accumulate(map(len, pieces)))
    ranges = _find_json_definitions(text, {tool.name for tool in tools}) or _find_text_definitions(text, tools)
    return [(bisect_right(ends, first), bisect_left(ends, stop) + 1) for first, stop in ranges]


def _find_json_definitions(text: str, names: set[str]) -> list[tuple[int, int]]:
    ranges, decoder, stop = [], json.JSONDecoder(), 0
    for match in re.finditer(r'\{\s*"', text):
        with suppress(ValueError, RecursionError, AttributeError, TypeError):
            if names and match.start() >= stop:
                entry, end = decoder.raw_decode(text, match.start())
                function = entry.get("function", entry)
                if function.get("name") in names and "arguments" not in function:
                    names.remove(function["name"])
                    ranges.append((match.start(), stop := end))
    return ranges


def _find_text_definitions(text: str, tools: Sequence[Tool]) -> list[tuple[int, int]]:
    """Locate non-JSON definitions: from the first to the last line that mentions a tool."""
    starts = {}
    for tool in tools:
        if tool.description and (description_start := text.find(tool.description)) >= 0:
            name_start = text.rfind(tool.name, max(0, description_start - 80), description_start)
            first_mention = description_start if name_start < 0 else name_start
            starts[text.rfind("\n", 0, first_mention) + 1] = tool
    ranges = []
    for first, limit in pairwise([*sorted(starts), len(text)]):
        tool = starts[first]
        limit = min(limit, (text + "\n\n").find("\n\n", first + len(tool.description)))
        terms = (tool.name, tool.description, *map(str, tool.parameters.get("properties", ())))
        last = max(text.rfind(term, first, limit) + len(term) for term in terms)
        ranges.append((first, min(limit, (text + "\n").find("\n", last))))
    return [(first, stop) for first, stop in ranges if first < stop]
