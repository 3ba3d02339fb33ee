"""Pane 3: each head's attention weight on each token."""

from collections.abc import Iterable
from itertools import chain, groupby
from typing import ClassVar

import numpy as np
from rich.cells import set_cell_size
from rich.segment import Segment

from explorer.analysis.attention.knockouts import NO_HEADS
from explorer.analysis.attention.weights import AttentionAnalysis, get_attention_weights, mask_sink
from explorer.analysis.base import Analysis
from explorer.analysis.units.table import get_known_value
from explorer.core.targets import InterventionTarget, Node
from explorer.core.units import Kind, Unit
from explorer.errors import require_value
from explorer.formatting import format_compact, quote_text
from explorer.keys import insert_key_hints
from explorer.state.tokens import get_selected_cell
from explorer.views.rendering.grid import Columns, render_token_context
from explorer.views.rendering.lines import (
    HEAT_GLYPHS,
    HEAT_STEPS,
    Line,
    choose_fitting,
    fit_height,
    fit_line,
    get_page,
    get_width,
    to_heat_levels,
)
from explorer.views.rendering.themes import Palette
from explorer.views.units.rows import get_marker
from explorer.views.view import UNBOUNDED, Frame, RenderOutput, View, dim_if_stale
from explorer.workspace.records import ActionResult, State
from explorer.workspace.snapshot import Snapshot

GUTTER = 5

_MEDIUM_WIDTH, _LARGE_WIDTH = 60, 110  # cells


class AttentionView(View):
    pane = "attention"
    shared_figure = "attention"
    meaning = (
        "How much each head reads each token, from the decision position. On the right are its "
        "most-read token with its weight and, given room, its share on @0, a sink where heads "
        "park spare attention.\n\n"
        "Enter jumps to the most-read token. The view key switches between a cell a token, whole "
        "words, and an overview of the whole prompt. The last views measure what blocking a "
        "reading does."
    )
    limit = "Reading a token is not using it. Zero or patch the head and watch the gap."
    keys = "toggle previous_view previous_layer next_layer view select sink patch describe measure undo maximise"
    labels: ClassVar = {"select": "most read", "previous_view": "which readings?"}

    def get_analysis(self, snapshot: Snapshot) -> Analysis:
        return AttentionAnalysis(snapshot.layer)

    def get_title(self, snapshot: Snapshot) -> str:
        display = snapshot.display
        layer = "" if display.layer is None else f" · L{display.layer}"
        return f"Attention{layer}{' · first token included' * display.sink}"

    def sync_state(self, snapshot: Snapshot) -> State:
        """Initialize the cursor to the cell with the largest weight."""
        if "attention" in snapshot.display.cursors:
            return snapshot.state
        weights = get_attention_weights(snapshot, snapshot.layer)
        if weights is None or not len(weights):
            return snapshot.state
        strongest = divmod(int(mask_sink(weights).argmax()), weights.shape[1])
        return snapshot.state.set_cursor("attention", *strongest)

    def get_values(self, snapshot: Snapshot) -> np.ndarray | None:
        """Return the values that determine the colours, with shape (heads, tokens)."""
        weights = get_attention_weights(snapshot, snapshot.layer)
        return None if weights is None else mask_sink(weights, snapshot.display.sink)

    def get_cursor(self, snapshot: Snapshot, frame: Frame, values: np.ndarray) -> tuple[int, int]:
        """Return the head and token under the cursor.

        A cell that pools several tokens shows the largest, so the cursor is on that token.
        """
        (head, token), columns = get_selected_cell(snapshot), self.get_columns(snapshot, frame)
        head = min(head, len(values) - 1)
        sizes = np.abs(values[head])
        shown = columns.find_peak_token(sizes, columns.find_column(token))
        return head, shown if sizes[shown] > sizes[token] else token

    def get_columns(self, snapshot: Snapshot, frame: Frame) -> Columns:
        token = get_selected_cell(snapshot)[1]
        return Columns.from_cursor(token, snapshot.pieces, self.name, self.get_grid_width(frame))

    def get_grid_width(self, frame: Frame) -> int:
        return max(1, frame.width - GUTTER - len(self.format_headings(frame)))

    def format_headings(self, frame: Frame) -> str:
        """Return the headings of the summary columns right of the grid, at the same width."""
        more = "   @0" * (frame.width >= _MEDIUM_WIDTH) + "  zeroed" * (frame.width >= _LARGE_WIDTH)
        return f" {'reads most':<{get_word_width(frame) + 4}}{more}"

    def render_lines(self, snapshot: Snapshot, frame: Frame) -> RenderOutput:
        values, palette, pieces = self.get_values(snapshot), frame.palette, snapshot.pieces
        if values is None or not len(values):
            return "Computing…" if values is None else insert_key_hints(NO_HEADS)
        columns, width = self.get_columns(snapshot, frame), self.get_grid_width(frame)
        (cursor_head, token), (heads, label_rows) = (
            self.get_cursor(snapshot, frame, values),
            self._get_visible_heads(snapshot, frame, len(values)),
        )
        cells, lines = self.render_rows(snapshot, frame, values, heads, token), []
        for head, (row, summary) in zip(heads, cells, strict=True):
            active = snapshot.find_unit_intervention(Unit(snapshot.layer, Kind.HEAD, head))
            style = palette.warning if active else palette.accent if head == cursor_head else palette.muted
            lines.append([Segment(f"H{head:<3}{get_marker(active)}"[:GUTTER], style), *fit_line(row, width), *summary])
        labels = (
            [columns.render_tokens(pieces, token, palette)]
            if self.name == "words"
            else columns.render_labels(np.abs(values).max(axis=0), pieces, width, label_rows)
        )
        labels[0] = [*fit_line(labels[0], width), Segment(self.format_headings(frame), palette.muted)]
        axis = [*labels, columns.render_regions(list_regions(snapshot), palette, width)]
        if len(heads) < len(values):
            hidden = f" {len(heads)} of {len(values)} heads"
            axis[-1] = [*fit_line(axis[-1], width), Segment(hidden, palette.muted)]
        lines += [[Segment(" " * GUTTER), *row] for row in axis]
        footer = self.render_footer(snapshot, frame, values, cursor_head, token)
        return dim_if_stale(snapshot, fit_height(lines, frame.height - 2) + footer, palette)

    def render_rows(
        self, snapshot: Snapshot, frame: Frame, values: np.ndarray, heads: range, token: int
    ) -> list[tuple[Line, Line]]:
        """Return the grid cells and the summary columns for each of `heads`."""
        columns, palette, weights = (
            self.get_columns(snapshot, frame),
            frame.palette,
            require_value(get_attention_weights(snapshot, snapshot.layer)),
        )
        levels = to_heat_levels(columns.pool_values(values), float(values.max()))
        glyphs = tuple(zip(HEAT_GLYPHS, (palette.ramp[0], *palette.ramp), strict=True))
        cursor = {min(get_selected_cell(snapshot)[0], heads[-1]): columns.find_column(token)} if frame.focused else {}
        return [
            (
                columns.render_row(levels[head], glyphs, cursor.get(head), palette),
                _render_summary(snapshot, frame, head, weights[head], int(values[head].argmax())),
            )
            for head in heads
        ]

    def render_footer(self, snapshot: Snapshot, frame: Frame, values: np.ndarray, head: int, token: int) -> list[Line]:
        columns, palette, weights = (
            self.get_columns(snapshot, frame),
            frame.palette,
            require_value(get_attention_weights(snapshot, snapshot.layer)),
        )
        extent = columns.starts[0], columns.stop, len(snapshot.pieces)
        named = [
            Segment(f"H{head} ", palette.accent),
            Segment(f"{weights[head, token]:.1%}", palette.strong),
            Segment(" on", palette.muted),
        ]
        return [
            _render_legend(float(values.max()), *extent, palette, frame.width),
            named + render_token_context(snapshot.pieces, token, palette, frame.width - get_width(named)),
        ]

    def is_reported(self, snapshot: Snapshot) -> bool:
        return self.name == "overview"

    def render_full(self, snapshot: Snapshot, palette: Palette, width: int) -> RenderOutput:
        heads = snapshot.layout.count_units(snapshot.layer, Kind.HEAD)
        return self.render_lines(snapshot, Frame(palette, width, heads + 6))

    def move_cursor(self, snapshot: Snapshot, frame: Frame, across: int, down: int) -> ActionResult | None:
        values = self.get_values(snapshot)
        if values is None or not len(values):
            return None
        (head, token), starts = (self.get_cursor(snapshot, frame, values), self.get_columns(snapshot, frame).starts)
        if abs(down) == UNBOUNDED:  # the ends that matter here are those of the prompt
            across, down = down, 0
        stride = starts[1] - starts[0] if len(starts) > 1 else 1
        head, token = min(head + down, len(values) - 1), token + across * stride
        return ActionResult(snapshot.state.set_cursor("attention", head, token))

    def scroll_pages(self, snapshot: Snapshot, frame: Frame, pages: int) -> ActionResult | None:
        if not snapshot.pieces:
            return None
        return self.move_cursor(snapshot, frame, pages * len(self.get_columns(snapshot, frame).starts), 0)

    def handle_click(self, snapshot: Snapshot, frame: Frame, x: int, y: int) -> ActionResult | None:
        values = self.get_values(snapshot)
        if values is None or not len(values):
            return None
        heads, _ = self._get_visible_heads(snapshot, frame, len(values))
        token = self.get_columns(snapshot, frame).find_token(x - GUTTER)
        token = get_selected_cell(snapshot)[1] if token is None else token
        return ActionResult(snapshot.state.set_cursor("attention", min(heads[0] + y, heads[-1]), token))

    def handle_select(self, snapshot: Snapshot, frame: Frame) -> ActionResult | None:
        """Jump to the head's largest cell."""
        values, head = self.get_values(snapshot), get_selected_cell(snapshot)[0]
        if values is None or head >= len(values):
            return None
        return ActionResult(snapshot.state.set_cursor("attention", head, int(np.abs(values[head]).argmax())))

    def get_target(self, snapshot: Snapshot, frame: Frame) -> InterventionTarget:
        heads = snapshot.layout.count_units(snapshot.layer, Kind.HEAD)
        if not heads or snapshot.display.layer is None:
            return super().get_target(snapshot, frame)
        return Node(Unit(snapshot.layer, Kind.HEAD, min(get_selected_cell(snapshot)[0], heads - 1)))

    def _get_visible_heads(self, snapshot: Snapshot, frame: Frame, heads: int) -> tuple[range, int]:
        """Return the visible heads and the number of rows left for token labels."""
        label_rows = 1 if self.name == "words" else max(1, min(3, frame.height - heads - 3))
        cursor = min(get_selected_cell(snapshot)[0], heads - 1)
        return get_page(cursor, frame.height - label_rows - 3, heads), label_rows


def get_word_width(frame: Frame) -> int:
    return 9 if frame.width < _MEDIUM_WIDTH else 14


def _render_summary(snapshot: Snapshot, frame: Frame, head: int, weights: np.ndarray, best: int) -> Line:
    """Return the head's top token and, if they fit, its sink weight and measured effect."""
    word, muted = get_word_width(frame), frame.palette.muted
    label = set_cell_size(quote_text(snapshot.pieces[best], word - 2), word)
    line = [Segment(f" {label}{weights[best]:>4.0%}")]
    if frame.width >= _MEDIUM_WIDTH:
        line.append(Segment(f"{weights[0]:>5.0%}", muted))
    if frame.width >= _LARGE_WIDTH:
        row = snapshot.layout.get_row(Unit(snapshot.layer, Kind.HEAD, head))
        effect = get_known_value(snapshot.table and snapshot.table.zeroed, row)
        text = "…" if effect is None else format_compact(effect)
        line.append(Segment(f"{text:>8}", muted if snapshot.is_stale("table") else None))
    return line


def _render_legend(peak: float, first: int, stop: int, tokens: int, palette: Palette, width: int) -> Line:
    def render_levels(levels: Iterable[int], lead: str, tail: str) -> Line:
        samples = (
            (
                Segment(HEAT_GLYPHS[level + 1], palette.ramp[level]),
                Segment(f"{100 * HEAT_STEPS[level] * peak:.2g}% ", palette.muted),
            )
            for level in levels
        )
        extent = Segment(f" tokens {first}–{stop - 1}{tail}", palette.muted)
        return [Segment(lead, palette.muted), *chain.from_iterable(samples), extent]

    all_levels, subset = range(len(HEAT_STEPS)), (1, 3, 4)
    return choose_fitting(
        width, render_levels(all_levels, "share of attention: ", f" of {tokens}"), render_levels(subset, "", "")
    )


def list_regions(snapshot: Snapshot) -> list[tuple[int, str]]:
    """Return the first token and name of each prompt region, such as system or question."""
    conversation, decision = snapshot.conversation, require_value(snapshot.decision)
    spans, messages = conversation.threads[decision.thread].spans, conversation.messages
    question = conversation.find_question_index(conversation.find_message_index(decision.thread, decision.position))

    def get_region_name(index: int) -> str:
        if messages[index].role in ("system", "text"):
            return messages[index].role
        if question is None or index < question:
            return "examples" if index < conversation.preamble_length else "history"
        return "question" if index == question else "reply"

    seen = (index for index, span in enumerate(spans) if span.start < decision.position)
    starts = [(spans[next(run)].start, label) for label, run in groupby(seen, get_region_name)]
    return [(start if number else 0, label) for number, (start, label) in enumerate(starts)]
