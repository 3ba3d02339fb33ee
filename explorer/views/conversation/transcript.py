"""Pane 1's base view: the text, its cursor and removed spans. Subclasses add a tint."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from rich.segment import Segment
from rich.style import Style

from explorer.analysis.query import Query
from explorer.analysis.words import removals
from explorer.core.targets import InterventionTarget, TokenSpan
from explorer.errors import require_value
from explorer.formatting import escape_text
from explorer.state import selection
from explorer.state.selection import has_just_rerun
from explorer.views.conversation.text_layout import FlowOptions, Row, TextFlow, TokenPosition, wrap_conversation
from explorer.views.rendering.lines import Line, fit_height, join_fitting, render_top_tokens
from explorer.views.rendering.themes import Palette
from explorer.views.view import UNBOUNDED, Frame, RenderOutput, View, dim_if_stale
from explorer.workspace import conversations
from explorer.workspace.conversations import get_rerun
from explorer.workspace.records import ActionResult, State
from explorer.workspace.snapshot import Snapshot

Tint = Callable[[int], Style | None]

_MIN_LEGEND_HEIGHT = 10  # rows
_STRIKETHROUGH = Style(strike=True)


class TintScale(NamedTuple):
    low: str
    high: str
    is_signed: bool = True

    def render_line(self, palette: Palette) -> Line:
        tints = palette.diverging_tints if self.is_signed else palette.ramp_tints[1:]
        samples = (Segment("ab", tint) for tint in tints)
        return [Segment(f"{self.low} ", palette.muted), *samples, Segment(f" {self.high}", palette.muted)]


class TextView(View):
    """A view whose cursor selects text."""

    pane = "conversation"

    def get_target(self, snapshot: Snapshot, frame: Frame) -> InterventionTarget:
        return selection.get_selected_target(snapshot)

    def plan_measurement(self, snapshot: Snapshot, frame: Frame) -> list[Query[Any]]:
        chosen = require_value(selection.get_selection(snapshot), selection.NO_SEGMENT)
        return [removals.build_ablation_query(snapshot, [chosen])]


class ConversationView(TextView):
    name = "none"
    tint_scale: ClassVar[TintScale | None] = None
    meaning = (
        "The tokens that the model saw. ▶ is the decision that all panes explain, and ▹ another. "
        "Reasoning is dim. Enter makes the token under the cursor the decision; in a rerun, it "
        "goes on in that branch. Space strikes out the word under the cursor, and ⟦ ⟧ mark what "
        "the model then does not see.\n\n"
        "The view key changes the tint: the attention of the head under pane 3's cursor; "
        "gradient × input, which is positive where more of a token favours the first option, "
        "underlined where attention agrees; or where a described unit fires. The last views "
        "measure what removing each part of the text does."
    )
    limit = "A tint shows what is read, or a local slope. Neither shows that the token was needed."
    keys = (
        "previous_view select view ask toggle follow_up next_decision options system_prompt "
        "branches template rerun undo"
    )
    labels: ClassVar = {
        "select": "decide here",
        "view": "tint",
        "previous_view": "which words?",
        "toggle": "strike out",
    }

    def get_title(self, snapshot: Snapshot) -> str:
        tinted_by = snapshot.decision and self.get_subtitle(snapshot)
        return f"Conversation · {tinted_by}" if tinted_by else "Conversation"

    @property
    def label(self) -> str:
        return "plain" if self.name == "none" else self.name

    def get_subtitle(self, snapshot: Snapshot) -> str:
        return ""

    def build_tint(self, snapshot: Snapshot, palette: Palette) -> Tint:
        return lambda _: None

    def render_legend(self, snapshot: Snapshot, frame: Frame) -> list[Line] | None:
        """Return the legend's lines, or None while its results are pending."""
        return [
            render_labelled("next token", render_top_tokens(require_value(snapshot.lens).top[-1], frame.palette), frame)
        ]

    def build_flow(self, snapshot: Snapshot, width: int) -> TextFlow:
        options = self.get_flow_options(snapshot)
        return wrap_conversation(snapshot.conversation, snapshot.decision, get_rerun(snapshot), options, width)

    def get_flow_options(self, snapshot: Snapshot) -> FlowOptions:
        struck = tuple(removals.get_removed_spans(snapshot))
        omissions = snapshot.branch.removal.omissions if snapshot.branch.removal else ()
        return FlowOptions(snapshot.display.template, struck, self.list_revealed_spans(snapshot), omissions=omissions)

    def list_revealed_spans(self, snapshot: Snapshot) -> tuple[TokenSpan, ...]:
        """Return the removed spans that have only template tokens, which are otherwise hidden."""
        if snapshot.decision is None:
            return ()
        spans = snapshot.conversation.threads[snapshot.decision.thread].spans
        return tuple(
            removed
            for removed in removals.get_removed_spans(snapshot)
            if not any(span.start <= removed.last and removed.first < span.stop for span in spans)
        )

    def sync_state(self, snapshot: Snapshot) -> State:
        """Clear the range anchor once the selected range is removed."""
        if snapshot.display.cursors.get("anchor") and (
            selection.get_selection(snapshot) in removals.get_removed_spans(snapshot)
        ):
            return snapshot.state.set_cursor("anchor")
        return snapshot.state

    def get_selection(self, snapshot: Snapshot) -> TokenSpan | None:
        """Return the span to highlight in addition to the token under the cursor."""
        is_read = snapshot.display.views.get("attention") == "readers"
        is_range = bool(snapshot.display.cursors.get("anchor"))
        return selection.get_selection(snapshot) if is_range or is_read else None

    def render_lines(self, snapshot: Snapshot, frame: Frame) -> RenderOutput:
        flow, footer, top = self._get_viewport(snapshot, frame)
        window = frame.height - len(footer)
        cursor = self.get_cursor(snapshot, flow) if frame.focused else None
        rows = flow.rows[top : top + window]
        lines = self.render_rows(snapshot, rows, cursor, frame, self.get_selection(snapshot))
        return fit_height(lines, window) + dim_if_stale(snapshot, footer, frame.palette)

    def render_full(self, snapshot: Snapshot, palette: Palette, width: int) -> list[Line]:
        frame = Frame(palette, width, UNBOUNDED)
        lines = self.render_rows(snapshot, self.build_flow(snapshot, width).rows, None, frame, None)
        return lines + self._render_footer(snapshot, frame)

    def render_rows(
        self,
        snapshot: Snapshot,
        rows: list[Row],
        cursor: TokenPosition | None,
        frame: Frame,
        selected: TokenSpan | None,
    ) -> list[Line]:
        palette, marked = frame.palette, selected.positions if selected else range(0)
        styles = {"text": None, "marker": palette.accent, "chosen": palette.warning}
        tint, thread = (self.build_tint(snapshot, palette), snapshot.decision and snapshot.decision.thread)
        lines = []
        for row in rows:
            line = []
            for text, kind, position in row:
                index = position[1] if position and position[0] == thread else -1
                style = (tint(index) if index >= 0 else None) or styles.get(kind, palette.muted)
                if position is not None and position == cursor:
                    text, style = text or "▏", palette.cursor
                elif index in marked:
                    style = frame.cursor_style
                if kind == "struck":
                    style = _STRIKETHROUGH + (
                        frame.cursor_style if index in marked or position == cursor else palette.muted
                    )
                line.append(Segment(text, style))
            lines.append(list(Segment.simplify(line)))
        return lines

    def get_cursor(self, snapshot: Snapshot, flow: TextFlow) -> TokenPosition | None:
        """Return the position of the token under the cursor, which defaults to the decision."""
        decision: Any = snapshot.decision and (snapshot.decision.thread, snapshot.decision.position)
        choices = (snapshot.display.cursors.get("token"), decision, *flow.positions[-1:])
        return next((choice for choice in choices if choice in flow.row_of), None)

    def move_cursor(self, snapshot: Snapshot, frame: Frame, across: int, down: int) -> ActionResult | None:
        flow = self.build_flow(snapshot, frame.width)
        if (cursor := self.get_cursor(snapshot, flow)) is None:
            return None
        if across or abs(down) == UNBOUNDED:
            return _set_cursor(snapshot, flow.move_by_tokens(cursor, across + down))
        return _set_cursor(snapshot, flow.move_by_rows(cursor, down))

    def handle_click(self, snapshot: Snapshot, frame: Frame, x: int, y: int) -> ActionResult | None:
        flow, _, top = self._get_viewport(snapshot, frame)
        position = flow.find_token(top + y, x) if top + y < len(flow.rows) else None
        return position and _set_cursor(snapshot, position)

    def handle_select(self, snapshot: Snapshot, frame: Frame) -> ActionResult | None:
        cursor = self.get_cursor(snapshot, self.build_flow(snapshot, frame.width))
        if cursor and cursor[0] < 0:
            return conversations.enter_rerun(snapshot)
        return cursor and conversations.place_decision(snapshot, *cursor)

    def _render_footer(self, snapshot: Snapshot, frame: Frame) -> list[Line]:
        if snapshot.lens is None:
            return [[Segment(escape_text(frame.failure), frame.palette.error)]] * bool(frame.failure)
        status = "not recorded" if snapshot.recorded else escape_text(frame.failure) or "computing…"
        lines = self.render_legend(snapshot, frame) or [[Segment(status, frame.palette.muted)]]
        if frame.height >= _MIN_LEGEND_HEIGHT and self.tint_scale:
            lines.insert(0, self.tint_scale.render_line(frame.palette))
        if frame.height == UNBOUNDED and removals.get_removed_spans(snapshot):
            lines.append([Segment("⟦struck out⟧: the model does not see it", frame.palette.muted)])
        return lines[: max(0, frame.height - 2)]

    def _get_viewport(self, snapshot: Snapshot, frame: Frame) -> tuple[TextFlow, list[Line], int]:
        """Return the text flow, the footer and the index of the first visible row.

        Pages are counted from the end, which stays visible until the cursor leaves it.
        """
        flow, footer = self.build_flow(snapshot, frame.width), self._render_footer(snapshot, frame)
        cursor, last = self.get_cursor(snapshot, flow), len(flow.rows) - 1
        is_writing = not snapshot.conversation.stop or get_rerun(snapshot)
        has_cursor = "token" in snapshot.display.cursors or selection.is_segment_view(snapshot)
        is_awaited = get_rerun(snapshot) and has_just_rerun(snapshot)
        follows_end = is_awaited or (is_writing and not has_cursor)
        row = last if cursor is None or follows_end else flow.row_of[cursor]
        window = max(1, frame.height - len(footer))
        return flow, footer, max(0, last + 1 - ((last - row) // window + 1) * window)


def make_level_tint(levels: np.ndarray, styles: tuple[Style, ...]) -> Tint:
    return lambda index: styles[levels[index]] if index < len(levels) and levels[index] >= 0 else None


def _set_cursor(snapshot: Snapshot, position: TokenPosition) -> ActionResult:
    return selection.record_cursor_move(snapshot, snapshot.state.set_cursor("token", *position))


def render_labelled(label: str, items: list[Line], frame: Frame) -> Line:
    return join_fitting([[Segment(f"{label}: ", frame.palette.muted)], *items], frame.width)
