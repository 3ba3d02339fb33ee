"""A line is a list of Rich segments. These helpers lay lines out."""

import textwrap
from collections.abc import Iterable

import numpy as np
from rich.segment import Segment
from rich.style import Style

from explorer.formatting import escape_text, format_probability, quote_text
from explorer.views.rendering.themes import Palette

Line = list[Segment]

HEAT_GLYPHS = " ·░▒▓█"
HEAT_STEPS = np.array([0.01, 0.04, 0.12, 0.3, 0.6])  # shares of the largest value
SIGNED_GLYPHS = "▼▽-+△▲"  # from the most negative to the most positive
SIGNED_STEPS = np.array([0.08, 0.25, 0.55])


def to_heat_levels(values: np.ndarray, peak: float) -> np.ndarray:
    """Quantize `values` to levels 0 (blank) to 5, relative to `peak`."""
    return np.searchsorted(HEAT_STEPS * max(peak, 1e-12), values, side="right")


def to_signed_levels(values: np.ndarray, peak: float) -> np.ndarray:
    """Return indices into a diverging colour ramp, or -1 for NaN and values near zero."""
    size = np.searchsorted(SIGNED_STEPS * max(peak, 1e-12), np.abs(values), side="right")
    return np.where((size == 0) | np.isnan(values), -1, np.where(values > 0, 2 + size, 3 - size))


def get_width(line: Line) -> int:
    return Segment.get_line_length(line)


def fit_line(line: Line, width: int) -> Line:
    """Pad or truncate `line` to exactly `width` cells, with an ellipsis if truncated."""
    if get_width(line) > width > 0:
        cut = Segment.adjust_line_length(line, width - 1)
        return [*cut, Segment("…", cut[-1].style if cut else None)]
    return Segment.adjust_line_length(line, max(0, width))


def justify_line(left: Line, right: Line, width: int) -> Line:
    """Join `left` and `right` into `width` cells. Only `left` is truncated."""
    return fit_line(left, width - get_width(right)) + right


def choose_fitting(width: int, *choices: Line) -> Line:
    """Return the first of `choices` that fits in `width`, or else the last."""
    return next((line for line in choices if get_width(line) <= width), choices[-1])


def join_fitting(items: Iterable[Line], width: int) -> Line:
    """Concatenate the leading `items` that fit in `width`, so that none is truncated."""
    line: Line = []
    for item in items:
        if get_width(line + item) > width:
            break
        line += item
    return line


def render_top_tokens(tokens: Iterable[tuple[str, float]], palette: Palette) -> list[Line]:
    return [
        [Segment(" " * bool(n) + quote_text(piece, 12)), Segment(f" {format_probability(p)}", palette.muted)]
        for n, (piece, p) in enumerate(tokens)
    ]


def wrap_text(text: str, width: int, style: Style | None = None) -> list[Line]:
    wrapped = (textwrap.wrap(escape_text(part), max(1, width)) or [""] for part in text.split("\n"))
    return [[Segment(row, style)] for rows in wrapped for row in rows]


def flatten_line(line: Line, style: Style) -> Line:
    """Return the text of `line` in one `style`."""
    return [Segment("".join(segment.text for segment in line), style)]


def fit_height(lines: list[Line], height: int) -> list[Line]:
    return lines[: max(0, height)] + [[] for _ in range(height - len(lines))]


def join_columns(left: list[Line], right: list[Line], left_width: int) -> list[Line]:
    height = max(len(left), len(right))
    pairs = zip(fit_height(left, height), fit_height(right, height), strict=True)
    return [fit_line(one, left_width) + other for one, other in pairs]


def get_page(cursor: int, window: int, total: int) -> range:
    """Return the visible index range that contains `cursor`.

    Paging sends less output to the terminal than scrolling does.
    """
    window = max(1, window)
    top = max(0, min(cursor // window * window, total - window))
    return range(top, min(total, top + window))
