"""A map's cells as lines. Where they do not fit, one cell shows the strongest of several."""

from dataclasses import dataclass

import numpy as np
from rich.segment import Segment
from rich.style import Style

from explorer.analysis.maps.cells import MapCells
from explorer.formatting import format_signed
from explorer.views.rendering.grid import Columns
from explorer.views.rendering.lines import SIGNED_GLYPHS, Line, to_signed_levels
from explorer.views.rendering.themes import Palette

GUTTER = 7

_ESTIMATE_STYLE = Style(dim=True)


@dataclass(frozen=True)
class MapGrid:
    cells: MapCells
    start: int  # the first column in sight
    columns: Columns  # counted from there
    height: int

    @classmethod
    def from_cells(cls, cells: MapCells, start: int, width: int, height: int) -> "MapGrid":
        layers, count = cells.exists.shape
        columns = Columns.from_cursor(0, ("",) * (count - start), "overview", max(1, width - GUTTER))
        return cls(cells, start, columns, max(1, min(layers, height)))

    @property
    def rows(self) -> list[range]:
        """The layers of each row, last layer first."""
        edges = [row * len(self.cells.exists) // self.height for row in range(self.height + 1)]
        return list(map(range, edges, edges[1:]))[::-1]

    @property
    def spans(self) -> list[range]:
        edges = [self.start + offset for offset in (*self.columns.starts, self.columns.stop)]
        return list(map(range, edges, edges[1:]))

    @property
    def peak(self) -> float:
        return float(np.abs(np.nan_to_num(self.cells.best_values)).max())

    def find_peak_cell(self, layers: range, span: range) -> tuple[int, int]:
        """Return the layer and column with the largest magnitude in `layers` × `span`."""
        block = (slice(layers.start, layers.stop), slice(span.start, span.stop))
        sizes = np.nan_to_num(np.abs(self.cells.best_values[block]), nan=-1)
        row, column = divmod(int(sizes.argmax()), len(span))
        return layers.start + row, span.start + column

    def render_lines(self, cursor: tuple[int, int], marked: bool, palette: Palette) -> list[Line]:
        best, spans, width = self.cells.best_values, self.spans, self.columns.widths[0]
        levels, lines = to_signed_levels(best, self.peak), []
        for layers in self.rows:
            name = f"L{layers.start}" + f"-{layers[-1]}" * (len(layers) > 1)
            style = palette.accent if cursor[0] in layers else palette.muted
            line = [Segment(f"{name:<{GUTTER}}", style)]
            for span in spans:
                index = (layers[0], span[0]) if len(layers) * len(span) == 1 else self.find_peak_cell(layers, span)
                is_estimate, level = np.isnan(self.cells.measured[index]), levels[index]
                style = palette.muted if level < 0 else palette.diverging[level]
                style += _ESTIMATE_STYLE if is_estimate else None
                if marked and cursor[0] in layers and cursor[1] in span:
                    style = palette.cursor
                line.append(Segment(_format_cell(best[index], level, is_estimate, width), style))
            lines.append(list(Segment.simplify(line)))
        return lines


def _format_cell(value: float, level: int, is_estimate: bool, width: int) -> str:
    if np.isnan(value):
        return " " * width
    if level < 0:
        return "·".center(width)
    figures = ("~" * int(is_estimate) + format_signed(value, digits) for digits in (2, 1))
    glyphs = "~" * int(is_estimate and width > 1) + SIGNED_GLYPHS[level]
    return next((text for text in figures if len(text) < width), glyphs).center(width)
