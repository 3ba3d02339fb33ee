"""Pane 3: the knockout effect of each attention edge, instead of its weight."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
from rich.cells import set_cell_size
from rich.segment import Segment

from explorer.analysis.attention import knockouts
from explorer.analysis.attention.knockouts import NO_HEADS, KnockoutAnalysis
from explorer.analysis.attention.queries import make_attention_edge
from explorer.analysis.attention.weights import get_attention_weights
from explorer.analysis.effects import EffectsQuery
from explorer.analysis.query import Query
from explorer.analysis.words import removals
from explorer.core.targets import AttentionEdge, InterventionTarget
from explorer.core.units import Kind, Unit
from explorer.errors import UserError, require_value
from explorer.formatting import format_signed, quote_text
from explorer.state.tokens import get_selected_cell
from explorer.views.attention.heatmap import AttentionView, get_word_width
from explorer.views.rendering import effect_key
from explorer.views.rendering.grid import render_token_context
from explorer.views.rendering.lines import SIGNED_GLYPHS, Line, choose_fitting, get_width, to_signed_levels
from explorer.views.view import Frame, View
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot


class EdgeView(View):
    """A view whose cursor is on an attention edge."""

    pane = "attention"
    limit = (
        "Other heads may make up for one that is blocked, and a word also reaches the decision "
        "through the tokens after it. Striking it out in pane 1 tells."
    )

    @abstractmethod
    def get_edge(self, snapshot: Snapshot, frame: Frame) -> AttentionEdge:
        """Return the edge under the cursor, or raise `UserError`."""

    def get_target(self, snapshot: Snapshot, frame: Frame) -> InterventionTarget:
        edge = self.get_edge(snapshot, frame)
        return knockouts.find_knockout(snapshot, require_value(edge.heads), edge.tokens) or edge

    def get_unit(self, snapshot: Snapshot, frame: Frame) -> Unit:
        return require_value(self.get_edge(snapshot, frame).heads)

    def plan_measurement(self, snapshot: Snapshot, frame: Frame) -> list[Query[Any]]:
        return [removals.build_ablation_query(snapshot, [self.get_edge(snapshot, frame)])]


class KnockoutView(EdgeView, AttentionView):
    name = "readings"
    meaning = (
        "A reading is one head attending from the decision to one token. Each cell shows how far "
        "blocking it moves the gap: ▼ toward the second option, ▲ toward the first. On the right "
        "is each head's strongest. ~ marks an estimate; the largest are measured unasked, and a "
        "sweep measures the whole layer.\n\n"
        "Space blocks the reading under the cursor, and x marks it. Enter goes through the "
        "model's strongest readings, in any layer."
    )
    keys = "toggle select previous_layer next_layer sweep previous_view measure undo maximise"
    labels: ClassVar = {"toggle": "block", "select": "strongest", "sweep": "measure all", "previous_view": "heads"}

    def get_analysis(self, snapshot: Snapshot) -> KnockoutAnalysis:
        return KnockoutAnalysis(snapshot.layer)

    def get_title(self, snapshot: Snapshot) -> str:
        layer = "" if snapshot.display.layer is None else f" · L{snapshot.layer}"
        return f"Effect of blocking{layer}"

    def get_values(self, snapshot: Snapshot) -> np.ndarray | None:
        """Return the knockout effects, or zeros in the shape of the weights while pending.

        The zeros preserve the cursor position after a toggle.
        """
        values, weights = (
            knockouts.get_best_effects(snapshot, snapshot.layer),
            get_attention_weights(snapshot, snapshot.layer),
        )
        return np.zeros_like(weights) if values is None and weights is not None else values

    def format_headings(self, frame: Frame) -> str:
        return f" {'strongest':<{get_word_width(frame)}} effect"

    def render_rows(
        self, snapshot: Snapshot, frame: Frame, values: np.ndarray, heads: range, token: int
    ) -> list[tuple[Line, Line]]:
        columns, palette = self.get_columns(snapshot, frame), frame.palette
        levels = to_signed_levels(columns.pool_values(values), float(np.abs(values).max()))
        glyphs = (*zip(SIGNED_GLYPHS, palette.diverging, strict=True), ("x", palette.warning), (" ", None))
        cursor_head, width, cells = (min(get_selected_cell(snapshot)[0], heads[-1]), get_word_width(frame), [])
        for head in heads:
            for edge in knockouts.list_knockouts(snapshot):
                if knockouts.find_knockout(snapshot, Unit(snapshot.layer, Kind.HEAD, head), edge.tokens):
                    first, last = map(columns.find_column, (edge.tokens.first, edge.tokens.last))
                    levels[head, first : last + 1] = len(SIGNED_GLYPHS)
            cursor = columns.find_column(token) if frame.focused and head == cursor_head else None
            best = int(np.abs(values[head]).argmax())
            word = set_cell_size(quote_text(snapshot.pieces[best], width - 2), width)
            figure = self._render_effect(snapshot, frame, values, head, best)
            summary = [Segment(f" {word}"), Segment(f"{figure.text:>7}", figure.style)]
            row = columns.render_row(levels[head], glyphs, cursor, palette)
            cells.append((row, summary if values[head].any() else []))
        return cells

    def render_footer(self, snapshot: Snapshot, frame: Frame, values: np.ndarray, head: int, token: int) -> list[Line]:
        palette, peak = frame.palette, float(np.abs(values).max())
        if knockouts.get_best_effects(snapshot, snapshot.layer) is None:
            status = "not recorded" if snapshot.recorded else "estimating…"
            return [[], [Segment(status, palette.muted)]]
        samples = [(f"{g} ", style) for g, style in zip(SIGNED_GLYPHS, palette.diverging, strict=True)]
        edge = make_attention_edge(snapshot.layer, head, token)
        effect = float(knockouts.get_knockout_effects(snapshot, snapshot.layer)[head, token])
        flips = snapshot.would_flip(effect, edge in knockouts.list_knockouts(snapshot))
        named = [
            Segment(f"{edge} ", palette.accent),
            self._render_effect(snapshot, frame, values, head, token),
            Segment(" flips" * flips, palette.error),
        ]
        weights, method = (
            get_attention_weights(snapshot, snapshot.layer),
            "estimated" if np.isnan(effect) else "measured",
        )
        weight = "" if weights is None else f" {method} · weight {weights[head, token]:.0%} ·"
        width = frame.width - get_width(named) - len(weight)
        context = render_token_context(snapshot.pieces, token, palette, width)
        return [
            effect_key.render_legend(snapshot, peak, samples, palette, frame.width),
            choose_fitting(
                frame.width,
                [*named, Segment(weight, palette.muted), *context],
                [*named, Segment(f" {quote_text(snapshot.pieces[token])}")],
            ),
        ]

    def handle_select(self, snapshot: Snapshot, frame: Frame) -> ActionResult | None:
        """Jump to the strongest edge, or from one of the strongest edges to the next."""
        edges = [edge for edge, _ in knockouts.list_strongest_edges(snapshot)]
        if not edges:
            raise UserError("No reading is measured yet.")
        current = make_attention_edge(snapshot.layer, *get_selected_cell(snapshot))
        is_cycling = current in edges and "readings" in snapshot.display.cursors
        edge = edges[(edges.index(current) + 1) % len(edges) if is_cycling else 0]
        head = require_value(edge.heads)
        state = snapshot.state.update_display(layer=head.layer).set_cursor("readings")
        state = state.set_cursor("attention", head.index, edge.tokens.first)
        return ActionResult(state, f"go to {edge}", "go to")

    def plan_sweep(self, snapshot: Snapshot) -> tuple[EffectsQuery, str]:
        query = self.get_analysis(snapshot).build_sweep_query(snapshot)
        return query, f"L{snapshot.layer}'s readings"

    def is_reported(self, snapshot: Snapshot) -> bool:
        return self.get_analysis(snapshot).get_sweep_effects(snapshot) is not None

    def get_edge(self, snapshot: Snapshot, frame: Frame) -> AttentionEdge:
        values = require_value(self.get_values(snapshot))
        if not len(values):
            raise UserError(NO_HEADS)
        return make_attention_edge(snapshot.layer, *self.get_cursor(snapshot, frame, values))

    def _render_effect(self, snapshot: Snapshot, frame: Frame, values: np.ndarray, head: int, token: int) -> Segment:
        if np.isnan(knockouts.get_knockout_effects(snapshot, snapshot.layer)[head, token]):
            return Segment(f"~{format_signed(values[head, token])}", frame.palette.muted)
        return Segment(format_signed(values[head, token]), frame.palette.options[int(values[head, token] < 0)])
