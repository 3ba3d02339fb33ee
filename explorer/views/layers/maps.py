"""Pane 2: the effect at each layer and token, or of each head at the decision."""

from typing import Any, ClassVar

import numpy as np
from rich.cells import set_cell_size
from rich.segment import Segment

from explorer.analysis.effects import EffectsQuery
from explorer.analysis.maps import alignment
from explorer.analysis.maps import cells as map_cells
from explorer.analysis.maps.analysis import MAP_NOUNS, MapAnalysis, get_map_node, is_map_complete
from explorer.analysis.query import Query
from explorer.core.targets import Node
from explorer.core.units import Kind
from explorer.errors import require_value
from explorer.formatting import escape_text, format_compact, format_duration
from explorer.keys import get_key
from explorer.state import tokens
from explorer.state.tokens import get_selected_cell
from explorer.views.layers.map_grid import GUTTER, MapGrid
from explorer.views.rendering.lines import SIGNED_GLYPHS, SIGNED_STEPS, Line, choose_fitting, fit_height
from explorer.views.rendering.themes import Palette
from explorer.views.units.rows import get_marker
from explorer.views.view import UNBOUNDED, Frame, RenderOutput, View
from explorer.workspace import interventions
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot

_MIN_LABEL_WIDTH = 3  # the narrowest column with its own label
_MIN_ALIGNMENT_HEIGHT = 12


class MapView(View):
    pane = "lens"
    shared_figure = "map"
    meaning = (
        "Each cell is the change of the gap when one layer's residual, attention or MLP is patched "
        "from the contrast at one token, or zeroed if there is no contrast. The map of heads has "
        "each head at the decision.\n\n"
        "▲ △ + raise the gap and ▼ ▽ - lower it; · is under 8% of the largest. A dim cell, or one "
        "with ~, is an estimate that is not measured yet. A cell that stands for several shows the "
        "strongest. ← names the contrast's token from which a patch takes its value. Tokens before "
        "the first that differs may be left out, since patching them does nothing."
    )
    limit = "It shows where the difference from this contrast lies, not all that the model needs."
    keys = "toggle patch view sweep at_token trace circuit measure undo maximise"
    labels: ClassVar = {"view": "chart", "sweep": "measure all"}

    def __init__(self, name: str) -> None:
        self.name, self.kind = f"map {name}", map_cells.MAPS[name]
        self._is_head_map = self.kind is Kind.HEAD

    def is_available(self, snapshot: Snapshot) -> bool:
        return snapshot.model is None or bool(len(snapshot.layout.get_rows([self.kind])))

    def get_analysis(self, snapshot: Snapshot) -> MapAnalysis:
        return MapAnalysis(self.kind)

    def render_lines(self, snapshot: Snapshot, frame: Frame) -> RenderOutput:
        grid = self._build_grid(snapshot, frame)
        if grid is None:
            return "Estimating the map…"
        lines = grid.render_lines(self._get_cursor(snapshot), frame.focused, frame.palette)
        lines += self._render_labels(snapshot, frame, grid)
        footer = [self._render_legend(snapshot, frame, grid), self._render_caption(snapshot, frame)]
        return fit_height(lines, frame.height - 2) + footer

    def render_full(self, snapshot: Snapshot, palette: Palette, width: int) -> RenderOutput:
        height = max(_MIN_ALIGNMENT_HEIGHT, snapshot.layout.layer_count + 5)
        drawn = self.render_lines(snapshot, Frame(palette, width, height))
        return drawn if isinstance(drawn, str) else [line for line in drawn[:-1] if line]

    def is_reported(self, snapshot: Snapshot) -> bool:
        return is_map_complete(snapshot, self.kind)

    def move_cursor(self, snapshot: Snapshot, frame: Frame, across: int, down: int) -> ActionResult | None:
        if snapshot.run is None:
            return None
        across, down = (down, 0) if abs(down) == UNBOUNDED else (across, down)
        layer, column = self._get_cursor(snapshot)
        return self._set_cursor(snapshot, layer - down, max(0, column + across))

    def handle_click(self, snapshot: Snapshot, frame: Frame, x: int, y: int) -> ActionResult | None:
        grid = self._build_grid(snapshot, frame)
        if grid is None or y >= len(grid.rows) or (token := grid.columns.find_token(x - GUTTER)) is None:
            return None
        return self._set_cursor(
            snapshot, *grid.find_peak_cell(grid.rows[y], grid.spans[grid.columns.find_column(token)])
        )

    def get_target(self, snapshot: Snapshot, frame: Frame) -> Node:
        require_value(snapshot.decision)
        node = get_map_node(snapshot, self.kind, *self._get_cursor(snapshot))
        snapshot.layout.check_unit(node.unit)
        token = len(snapshot.pieces) - 1 if self._is_head_map else self._get_cursor(snapshot)[1]
        return tokens.get_cell_node(snapshot, node.unit, token)

    def plan_measurement(self, snapshot: Snapshot, frame: Frame) -> list[Query[Any]]:
        return [map_cells.build_cell_query(snapshot, self.get_unit(snapshot, frame), self._get_cursor(snapshot)[1])]

    def plan_sweep(self, snapshot: Snapshot) -> tuple[EffectsQuery, str]:
        return map_cells.build_map_query(snapshot, self.kind), f"the map ({MAP_NOUNS[self.kind]})"

    def _get_cursor(self, snapshot: Snapshot) -> tuple[int, int]:
        if not self._is_head_map:
            return snapshot.layer, tokens.get_cursor_token(snapshot)
        last = max(0, snapshot.layout.count_units(snapshot.layer, Kind.HEAD) - 1)
        return snapshot.layer, min(get_selected_cell(snapshot)[0], last)

    def _set_cursor(self, snapshot: Snapshot, layer: int, column: int) -> ActionResult:
        layers, count = map_cells.get_map_cells(snapshot, self.kind).exists.shape
        node = get_map_node(snapshot, self.kind, max(0, min(layer, layers - 1)), column := min(column, count - 1))
        token = len(snapshot.pieces) - 1 if self._is_head_map else column
        state = tokens.focus_unit(snapshot, snapshot.state, node.unit, token)
        return ActionResult(state, f"go to {node}", "go to")

    def _build_grid(self, snapshot: Snapshot, frame: Frame) -> MapGrid | None:
        cells = map_cells.get_map_cells(snapshot, self.kind) if snapshot.run else None
        if cells is None or np.isnan(cells.best_values).all():
            return None
        start, max_columns = 0, (frame.width - GUTTER) // 6
        if not self._is_head_map:
            first = min(map_cells.get_first_patched_token(snapshot), self._get_cursor(snapshot)[1])
            start = max(0, min(first, len(snapshot.pieces) - max_columns))
        height = frame.height - 3 - self._count_extra_rows(snapshot, frame)
        return MapGrid.from_cells(cells, start, frame.width, height)

    def _count_extra_rows(self, snapshot: Snapshot, frame: Frame) -> int:
        """Return the number of label rows for token indices and aligned contrast tokens."""
        fits = not self._is_head_map and frame.height >= _MIN_ALIGNMENT_HEIGHT
        return fits * (1 + bool(snapshot.contrast))

    def _render_labels(self, snapshot: Snapshot, frame: Frame, grid: MapGrid) -> list[Line]:
        palette, width, cursor = (frame.palette, grid.columns.widths[0], self._get_cursor(snapshot)[1])
        shown = range(grid.start, grid.cells.exists.shape[1])

        def render_row(name: str, texts: list[str]) -> Line:
            line = [Segment(f"{name:<{GUTTER}}", palette.muted)]
            for index, text in zip(shown, texts, strict=True):
                word = set_cell_size(escape_text(text).strip().center(width - 1), width - 1)
                line.append(Segment(f"{word} ", palette.accent if index == cursor else None))
            return line

        texts = [str(index) if self._is_head_map else snapshot.pieces[index] for index in shown]
        name = "head" if self._is_head_map else f"@{grid.start}→"
        if width < _MIN_LABEL_WIDTH:
            sizes = np.abs(np.nan_to_num(grid.cells.best_values[:, grid.start :])).max(axis=0)
            (labels,) = grid.columns.render_labels(sizes, tuple(texts), max(1, frame.width - GUTTER), 1)
            return [[Segment(f"{name:<{GUTTER}}", palette.muted), *labels]]
        if not self._count_extra_rows(snapshot, frame):
            return [render_row(name, texts)]
        rows = [
            render_row("token", texts),
            render_row("@", [str(index) * (len(str(index)) < width) for index in shown]),
        ]
        partners = [alignment.get_aligned_token(snapshot, index) or "" for index in shown]
        return rows + [render_row("← from", partners)] * bool(snapshot.contrast)

    def _render_legend(self, snapshot: Snapshot, frame: Frame, grid: MapGrid) -> Line:
        palette, cells, state = frame.palette, grid.cells, "all measured"
        if cells.unmeasured_count:
            seconds = map_cells.estimate_map_seconds(snapshot, self.kind) or 0
            is_slow = seconds > map_cells.AUTO_MEASURE_SECONDS
            state = (
                f"~ estimate; {get_key('sweep')} takes {format_duration(seconds)}" if is_slow else "~ or dim: estimate"
            )
        glyphs = [Segment(glyph, style) for glyph, style in zip(SIGNED_GLYPHS, palette.diverging, strict=True)]
        peak, status = f"{grid.peak:.2g}", Segment(f"  {state}", palette.muted)
        threshold = Segment(f"· under {SIGNED_STEPS[0] * grid.peak:.2g}", palette.muted)
        long = [Segment(f"change of the gap: −{peak} "), *glyphs, Segment(f" +{peak}  "), threshold]
        short = [glyphs[0], glyphs[-1], Segment(f"gap ±{peak}")]
        return choose_fitting(frame.width, [*long, status], [*short, status])

    def _render_caption(self, snapshot: Snapshot, frame: Frame) -> Line:
        palette = frame.palette
        cursor, cells = self._get_cursor(snapshot), map_cells.get_map_cells(snapshot, self.kind)
        node, value = get_map_node(snapshot, self.kind, *cursor), cells.best_values[cursor]
        if not cells.exists[cursor]:
            return [Segment(f"This model has no {node.unit}.", palette.muted)]
        figure = "…" if np.isnan(value) else "~" * int(np.isnan(cells.measured[cursor])) + format_compact(value)
        active = interventions.find_intervention(snapshot, node)
        line = [
            Segment(f"[{get_marker(active)}] " * bool(active), palette.warning),
            Segment(f"{node} ", palette.accent),
            Segment(f"{figure} ", palette.strong),
        ]
        locations = (
            "at the decision" if self._is_head_map else alignment.describe_alignment(snapshot, cursor[1], brief=brief)
            for brief in (False, True)
        )
        return choose_fitting(frame.width, *([*line, Segment(text)] for text in locations), line)
