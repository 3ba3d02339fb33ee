"""The text selection in pane 1: the segment under the cursor, or a range of segments."""

from bisect import bisect_right
from dataclasses import replace

from explorer.agent.parsing.segments import SegmentLevel, TextSegment, get_decision_pieces
from explorer.analysis.words import removals
from explorer.analysis.words.removals import LEVELS
from explorer.core.targets import InterventionTarget, TokenSpan
from explorer.errors import UserError, require_value
from explorer.workspace import conversations
from explorer.workspace.records import ActionResult, State
from explorer.workspace.snapshot import Snapshot

SEGMENT_VIEWS = ("words", "parts")  # the views whose cursor is on a part, and not on a token
NO_SEGMENT = "No text that the decision has seen is under the cursor. Move it to a word before ▶."


def is_segment_view(snapshot: Snapshot) -> bool:
    return snapshot.display.views.get("conversation") in SEGMENT_VIEWS


def get_level(snapshot: Snapshot) -> SegmentLevel:
    if not is_segment_view(snapshot):
        return "word"
    return LEVELS[(*snapshot.display.cursors.get("level", ()), 1)[0] % len(LEVELS)]


def list_segments(snapshot: Snapshot) -> list[TextSegment]:
    """Return the segments that the cursor steps through, in text order."""
    return list(removals.iter_at_level(removals.get_segment_tree(snapshot), get_level(snapshot)))


def get_cursor_segment(snapshot: Snapshot) -> TextSegment | None:
    """Return the segment under the cursor.

    Until the cursor has moved, this is the most recently removed segment, or else the strongest.
    """
    segments, cursor = list_segments(snapshot), snapshot.display.cursors.get("token")
    if not segments:
        return None
    decision = require_value(snapshot.decision)
    if cursor and len(cursor) == 2 and cursor[0] == decision.thread and cursor[1] < decision.position:
        return _find_segment_at(segments, cursor[1])
    if not is_segment_view(snapshot):
        return None
    if cursor:
        return segments[-1]
    if removed := removals.get_removed_spans(snapshot):
        return next((p for p in segments if p.overlaps_span([*removed][-1])), segments[0])
    strongest = removals.rank_segments(snapshot, removals.exclude_question(snapshot, segments))
    return strongest[0][0] if strongest else segments[-1]


def get_selection(snapshot: Snapshot) -> TokenSpan | None:
    segment, anchor = get_cursor_segment(snapshot), snapshot.display.cursors.get("anchor")
    if segment is None or not anchor:
        return segment and segment.tokens
    ends = segment.tokens, _find_segment_at(list_segments(snapshot), anchor[0]).tokens
    return TokenSpan(min(end.first for end in ends), max(end.last for end in ends))


def get_span_text(snapshot: Snapshot, span: TokenSpan) -> str:
    if (segment := get_cursor_segment(snapshot)) and segment.tokens == span:
        return segment.text
    pieces = get_decision_pieces(snapshot.conversation, require_value(snapshot.decision))
    return "".join(pieces[span.first : span.last + 1]).strip()


def get_selected_target(snapshot: Snapshot) -> InterventionTarget:
    """Return the selected span, or the removal that contains it.

    The latter lets one toggle restore the whole removed text.
    """
    selected = require_value(get_selection(snapshot), NO_SEGMENT)
    enclosing = (
        target
        for span, target in reversed(removals.get_removed_spans(snapshot).items())
        if span.first <= selected.first and selected.last <= span.last
    )
    return next(enclosing, selected)


def go_to_segment(snapshot: Snapshot, target: TextSegment) -> ActionResult:
    """Move the cursor to the first word of `target`, which selects it at every level."""
    first = removals.find_first_word(target)
    return record_cursor_move(
        snapshot, snapshot.state.set_cursor("token", require_value(snapshot.decision).thread, first)
    )


def record_cursor_move(snapshot: Snapshot, state: State) -> ActionResult:
    """Return `state` as a result, captioned only while pane 3 measures the selection.

    A cursor move without a caption is not a session step.
    """
    is_followed = snapshot.display.views.get("attention") == "readers"
    return ActionResult(state, "select text", "select") if is_followed else ActionResult(state)


def cycle_level(snapshot: Snapshot) -> ActionResult:
    next_index = (LEVELS.index(get_level(snapshot)) + 1) % len(LEVELS)
    state = snapshot.state.set_cursor("level", next_index)
    return ActionResult(state, f"select by {LEVELS[next_index]}", "select")


def toggle_range(snapshot: Snapshot) -> ActionResult:
    if snapshot.display.cursors.get("anchor"):
        return record_cursor_move(snapshot, snapshot.state.set_cursor("anchor"))
    if (segment := get_cursor_segment(snapshot)) is None:
        raise UserError(NO_SEGMENT)
    result = go_to_segment(snapshot, segment)
    return replace(result, state=result.state.set_cursor("anchor", segment.tokens.first))


def _find_segment_at(segments: list[TextSegment], token: int) -> TextSegment:
    """Return the segment at `token`. Whitespace belongs to the preceding segment."""
    return segments[max(0, bisect_right(segments, token, key=lambda part: part.tokens.first) - 1)]


def get_selected_message(snapshot: Snapshot) -> int | None:
    """Return the index of the selected part's message.

    Return None for a tool definition or for text that the chat template adds.
    """
    part = get_cursor_segment(snapshot)
    return part.message if part and part.level != "tool" and part.message >= 0 else None


def rerun_and_follow(snapshot: Snapshot) -> ActionResult:
    """Rerun the reply. Pane 1 follows the new text until its cursor moves."""
    result, cursor = conversations.rerun_reply(snapshot), snapshot.display.cursors.get("token", ())
    return replace(result, state=result.state.set_cursor("rerun", *cursor))


def has_just_rerun(snapshot: Snapshot) -> bool:
    """Return whether pane 1's cursor has not moved since the last rerun."""
    cursors = snapshot.display.cursors
    return cursors.get("rerun") == cursors.get("token", ())
