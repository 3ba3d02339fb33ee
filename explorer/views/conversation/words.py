"""Pane 1: the effect of removing each segment, as a tint and as a ranked list."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from rich.segment import Segment

from explorer.agent.parsing.segments import TextSegment
from explorer.analysis.effects import EffectsQuery
from explorer.analysis.flip import FlipQuery
from explorer.analysis.words import removals
from explorer.analysis.words.analysis import WordsAnalysis, list_measured
from explorer.core.targets import TokenSpan
from explorer.errors import require_value
from explorer.formatting import format_count, format_signed, quote_text
from explorer.state import selection
from explorer.views.conversation import segment_rows
from explorer.views.conversation.text_layout import FlowOptions, Row, TextFlow, TokenPosition
from explorer.views.conversation.transcript import ConversationView, TextView, Tint, make_level_tint
from explorer.views.listing import ListView
from explorer.views.rendering import effect_key
from explorer.views.rendering.lines import Line, fit_line, join_fitting, to_signed_levels
from explorer.views.rendering.themes import Palette
from explorer.views.view import UNBOUNDED, Frame, RenderOutput
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot

_MARGIN_WIDTH = 7  # cells, for the figures beside the text
_MIN_WIDTH_FOR_MARGIN = 36
_REPORTED_PER_LEVEL = 8  # parts of each level


class AblationView(TextView):
    shared_figure = "parts"
    analysis = WordsAnalysis()
    meaning = (
        "The model is run without each part of the text. The effect is how far that moves the "
        "gap: below zero, toward the second option. Parts are measured from coarse to fine, first "
        "where the effect is largest; until its turn comes, a part has the tint of the one "
        "around it.\n\n"
        "Enter switches between sentences, messages, exchanges and words. Space strikes out what "
        "is selected, and ⟦ ⟧ mark it. The range key holds one end while the cursor takes the "
        "other. The flip key looks for a few parts, the question aside, whose removal flips the "
        "decision. The edit key edits the message under the cursor.\n\n"
        "The view keys lead to the same parts as a ranked list, and back."
    )
    limit = (
        "Parts that cancel can hide in a quiet whole, and two that say the same hide each other. "
        "A sweep measures them all, and striking one out shows the other."
    )
    keys = "toggle select previous_view flip system_prompt range sweep measure undo maximise findings"
    labels: ClassVar = {
        "toggle": "strike out",
        "select": "level",
        "previous_view": "list",
        "system_prompt": "edit",
        "sweep": "measure all",
    }

    def handle_select(self, snapshot: Snapshot, frame: Frame) -> ActionResult | None:
        return selection.cycle_level(snapshot)

    def plan_sweep(self, snapshot: Snapshot) -> tuple[EffectsQuery, str]:
        return removals.build_missing_query(snapshot), "the remaining parts"

    def plan_flip_search(self, snapshot: Snapshot, patching: bool) -> FlipQuery:
        if patching:
            return super().plan_flip_search(snapshot, patching)
        return removals.build_segment_flip_query(snapshot, selection.get_level(snapshot) == "word")

    def is_reported(self, snapshot: Snapshot) -> bool:
        return bool(list_measured(snapshot))


class AblationTint(AblationView, ConversationView):
    name = "words"

    def get_title(self, snapshot: Snapshot) -> str:
        return f"Effect of removing each {selection.get_level(snapshot)}"

    def build_flow(self, snapshot: Snapshot, width: int) -> TextFlow:
        return super().build_flow(snapshot, width - _MARGIN_WIDTH * (width >= _MIN_WIDTH_FOR_MARGIN))

    def get_flow_options(self, snapshot: Snapshot) -> FlowOptions:
        """Start each segment on a new row, except at word level, so its effect is unambiguous."""
        parts = () if selection.get_level(snapshot) == "word" else selection.list_segments(snapshot)
        return super().get_flow_options(snapshot)._replace(row_starts=frozenset(map(removals.find_first_word, parts)))

    def list_revealed_spans(self, snapshot: Snapshot) -> tuple[TokenSpan, ...]:
        """Also reveal tool definitions and the template's own system prompt, which are segments."""
        parts = removals.iter_at_level(removals.get_segment_tree(snapshot), "sentence")
        hidden = (part.tokens for part in parts if part.level == "tool" or part.message < 0)
        return (*super().list_revealed_spans(snapshot), *hidden)

    def handle_select(self, snapshot: Snapshot, frame: Frame) -> ActionResult | None:
        """Cycle the segment level or, with no decision, set one as the other views do."""
        return (AblationView if snapshot.decision else ConversationView).handle_select(self, snapshot, frame)

    def get_selection(self, snapshot: Snapshot) -> TokenSpan | None:
        return selection.get_selection(snapshot)

    def build_tint(self, snapshot: Snapshot, palette: Palette) -> Tint:
        values, peak = _get_token_effects(snapshot)
        return make_level_tint(to_signed_levels(values, peak), palette.diverging_tints)

    def render_rows(
        self,
        snapshot: Snapshot,
        rows: list[Row],
        cursor: TokenPosition | None,
        frame: Frame,
        selected: TokenSpan | None,
    ) -> list[Line]:
        """End each row, if it fits, with the largest effect of a segment that starts in it."""
        lines = super().render_rows(snapshot, rows, None, frame, selected)
        if frame.width < _MIN_WIDTH_FOR_MARGIN or snapshot.decision is None:
            return lines
        thread = snapshot.decision.thread
        starts = {
            (thread, removals.find_first_word(part)): effect
            for part, effect in removals.rank_segments(snapshot, selection.list_segments(snapshot))
        }
        for row, line in zip(rows, lines, strict=True):
            positions = {cell.position for cell in row if cell.position} & starts.keys()
            if effects := [starts.pop(position) for position in positions]:
                figure = effect_key.render_effect(max(effects, key=abs), frame.palette)
                line[:] = [*fit_line(line, frame.width - len(figure.text)), figure]
        return lines

    def render_legend(self, snapshot: Snapshot, frame: Frame) -> list[Line] | None:
        palette, peak = frame.palette, _get_token_effects(snapshot)[1]
        if not peak:
            return None if frame.height == UNBOUNDED else [[], self._render_caption(snapshot, frame)]
        samples = [("", style) for style in palette.diverging_tints]
        key = effect_key.render_legend(snapshot, peak, samples, palette, frame.width)
        return [key] if frame.height == UNBOUNDED else [key, self._render_caption(snapshot, frame)]

    def get_cursor(self, snapshot: Snapshot, flow: TextFlow) -> TokenPosition | None:
        if (part := selection.get_cursor_segment(snapshot)) is None:
            return super().get_cursor(snapshot, flow)
        positions = ((require_value(snapshot.decision).thread, index) for index in part.tokens.positions)
        return next((pos for pos in positions if pos in flow.row_of), super().get_cursor(snapshot, flow))

    def move_cursor(self, snapshot: Snapshot, frame: Frame, across: int, down: int) -> ActionResult | None:
        """Move the cursor by segments. At word level, vertical moves go by rows."""
        parts, current = selection.list_segments(snapshot), selection.get_cursor_segment(snapshot)
        if current is None:
            return None
        if selection.get_level(snapshot) == "word" and 0 < abs(down) < UNBOUNDED:
            moved = super().move_cursor(snapshot, frame, 0, down)
            if moved and selection.get_cursor_segment(snapshot.replace_fields(state=moved.state)) != current:
                return moved
        index = max(0, min(parts.index(current) + across + down, len(parts) - 1))
        return selection.go_to_segment(snapshot, parts[index])

    def _render_caption(self, snapshot: Snapshot, frame: Frame) -> Line:
        if (chosen := selection.get_selection(snapshot)) is None:
            return []
        effect, palette = removals.get_removal_effects(snapshot).get(chosen), frame.palette
        is_struck = chosen in removals.get_removed_spans(snapshot)
        figure = effect_key.render_effect(effect, palette)
        line = [Segment(f"without {chosen}: ", palette.muted)]
        if effect is None:
            return [*line, Segment("not measured yet", palette.muted)]
        flips = " flips" * snapshot.would_flip(effect, is_struck)
        line += [Segment(figure.text.strip(), figure.style), Segment(flips, palette.error)]
        gap = require_value(snapshot.lens).gap + effect * (not is_struck)
        after = [Segment(f", gap {format_signed(gap)}", palette.muted)]
        text = [Segment(f"  {quote_text(selection.get_span_text(snapshot, chosen), 200)}")]
        return join_fitting([line, after, text], frame.width)


class AblationList(AblationView, ListView[TextSegment]):
    name = "parts"
    title = "Effect of removing · ranked"
    empty_message = "There is no text to remove yet."
    labels: ClassVar = AblationView.labels | {"previous_view": "back", "view": "text"}
    keys = AblationView.keys.replace("previous_view", "view").replace(" range", "")

    def list_items(self, snapshot: Snapshot) -> list[TextSegment]:
        effects = removals.get_removal_effects(snapshot)
        return sorted(selection.list_segments(snapshot), key=lambda p: -abs(effects.get(p.tokens, 0)))

    def format_heading(self, snapshot: Snapshot, frame: Frame) -> str:
        return segment_rows.format_heading(frame.width)

    def render_row(self, snapshot: Snapshot, frame: Frame, item: TextSegment) -> Line:
        return segment_rows.render_row(snapshot, item, frame.palette, frame.width)

    def format_summary(self, snapshot: Snapshot, items: Sequence[TextSegment], width: int) -> str:
        return f"{selection.get_level(snapshot)}s · {len(removals.rank_segments(snapshot, items)):,} measured"

    def get_cursor(self, snapshot: Snapshot, items: Sequence[TextSegment]) -> int:
        return items.index(require_value(selection.get_cursor_segment(snapshot)))

    def set_cursor(self, snapshot: Snapshot, items: Sequence[TextSegment], position: int) -> ActionResult:
        return selection.go_to_segment(
            snapshot.replace_fields(state=snapshot.state.set_cursor("anchor")), items[position]
        )

    def render_full(self, snapshot: Snapshot, palette: Palette, width: int) -> RenderOutput:
        """Render the segments with the largest effects at every level."""
        measured, lines = (list_measured(snapshot), [[Segment(segment_rows.format_heading(width), palette.muted)]])
        for rank, level in reversed([*enumerate(removals.LEVELS)]):
            if parts := [part for part, _ in measured if removals.get_level_rank(part.level) == rank]:
                lines.append([Segment(f"{format_count(len(parts), level)} measured", palette.accent)])
                lines += [
                    segment_rows.render_row(snapshot, part, palette, width) for part in parts[:_REPORTED_PER_LEVEL]
                ]
        return lines


def _get_token_effects(snapshot: Snapshot) -> tuple[np.ndarray, float]:
    """Return the effect of the finest measured segment at each token, and the peak magnitude."""
    values, effects = np.full(len(snapshot.pieces), np.nan), removals.get_removal_effects(snapshot)
    finest = removals.get_level_rank(selection.get_level(snapshot))

    def fill_effects(parts: Sequence[TextSegment]) -> None:
        for part in parts:
            inner = part.inner if removals.get_level_rank(part.level) > finest else ()
            if part.tokens in effects:
                is_split = inner and all(child.tokens in effects for child in inner)
                effect = np.nan if is_split else effects[part.tokens]
                values[part.tokens.first : part.tokens.last + 1] = effect
            fill_effects(inner)

    fill_effects(removals.get_segment_tree(snapshot))
    return values, float(np.abs(np.nan_to_num(values)).max(initial=0))
