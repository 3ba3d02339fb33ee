"""Pane 3: the heads that attend to pane 1's selection, and their knockout effects."""

from collections.abc import Sequence
from typing import ClassVar

from rich.segment import Segment

from explorer.analysis.attention import knockouts
from explorer.analysis.attention.readers import ReadersAnalysis, rank_attending_heads
from explorer.analysis.base import RequiredQueries
from explorer.analysis.effects import EffectsQuery
from explorer.analysis.words import removals
from explorer.core.targets import AttentionEdge
from explorer.errors import require_value
from explorer.formatting import format_signed, quote_text
from explorer.state import selection
from explorer.views.attention.readings import EdgeView
from explorer.views.listing import ListView
from explorer.views.rendering import effect_key
from explorer.views.rendering.lines import Line
from explorer.views.view import Frame
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot


class AttendingHeads(EdgeView, ListView[tuple[AttentionEdge, float]]):
    name = "readers"
    empty_message = "Select some words in pane 1 to see which heads read them."
    meaning = (
        "Every head of the model, by the share of its attention that goes from the decision to "
        "the words selected in pane 1. Beside it is the measured effect on the gap of blocking "
        "just that.\n\n"
        "Space blocks it. Enter shows the head among its layer's readings."
    )
    keys = "toggle conversation select view undo maximise"
    labels: ClassVar = {"toggle": "block", "conversation": "select words", "select": "show head"}

    def get_title(self, snapshot: Snapshot) -> str:
        chosen = selection.get_selection(snapshot)
        return f"Heads reading {quote_text(selection.get_span_text(snapshot, chosen), 40) if chosen else '…'}"

    def list_queries(self, snapshot: Snapshot) -> RequiredQueries:
        chosen = selection.get_selection(snapshot)
        return ReadersAnalysis(chosen).list_queries(snapshot) if chosen else ()

    def list_items(self, snapshot: Snapshot) -> list[tuple[AttentionEdge, float]]:
        chosen = selection.get_selection(snapshot)
        return rank_attending_heads(snapshot, chosen) if chosen else []

    def format_heading(self, snapshot: Snapshot, frame: Frame) -> str:
        return f"    {'head':<8}{'attention':>9} blocked"

    def render_row(self, snapshot: Snapshot, frame: Frame, item: tuple[AttentionEdge, float]) -> Line:
        (edge, share), palette = item, frame.palette
        effect = removals.get_removal_effects(snapshot).get(edge)
        is_off = bool(knockouts.find_knockout(snapshot, require_value(edge.heads), edge.tokens))
        return [
            Segment(f"[{'x' if is_off else ' '}] {edge.heads!s:<8}", palette.warning if is_off else None),
            Segment(f"{share:>9.1%}  "),
            effect_key.render_effect(effect, palette),
            Segment(" flips" * snapshot.would_flip(effect, is_off), palette.error),
        ]

    def format_summary(self, snapshot: Snapshot, items: Sequence[tuple[AttentionEdge, float]], width: int) -> str:
        effects = removals.get_removal_effects(snapshot)
        measured = [edge for edge, _ in items if edge in effects]
        if not measured:
            return "none measured"
        best = max(measured, key=lambda edge: abs(effects[edge]))
        return f"strongest {best.heads} {format_signed(effects[best])}"

    def get_cursor(self, snapshot: Snapshot, items: Sequence[tuple[AttentionEdge, float]]) -> int:
        """Return the cursor's row. It stores a head, since a toggle may reorder the rows."""
        heads = [(h.layer, h.index) for edge, _ in items if (h := edge.heads)]
        cursor = snapshot.display.cursors.get(self.name)
        return heads.index(cursor) if cursor in heads else 0

    def set_cursor(
        self, snapshot: Snapshot, items: Sequence[tuple[AttentionEdge, float]], position: int
    ) -> ActionResult:
        head = require_value(items[position][0].heads)
        return ActionResult(snapshot.state.set_cursor(self.name, head.layer, head.index))

    def handle_select(self, snapshot: Snapshot, frame: Frame) -> ActionResult | None:
        edge = self.get_edge(snapshot, frame)
        head = require_value(edge.heads)
        weights = require_value(require_value(snapshot.lens).get_attention_weights(head.layer))[head.index]
        token = max(edge.tokens.positions, key=lambda index: weights[index])
        state = snapshot.state.update_display(layer=head.layer).set_view(self.pane, "readings")
        return ActionResult(state.set_cursor("attention", head.index, token), f"go to {head}", "go to")

    def plan_sweep(self, snapshot: Snapshot) -> tuple[EffectsQuery, str]:
        analysis = ReadersAnalysis(self.get_cursor_item(snapshot)[0].tokens)
        return analysis.list_queries(snapshot)[-1], "the heads"

    def get_edge(self, snapshot: Snapshot, frame: Frame) -> AttentionEdge:
        return self.get_cursor_item(snapshot)[0]
