"""Plots as lines of segments. No other module imports plotext."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rich.segment import Segment
from rich.style import Style

from explorer.views.rendering.lines import Line, fit_height

# plotext gets stand-in colour numbers, which are then read back as our own styles.
_FIRST_CODE = 100
_CHUNK = re.compile(r"((?:\x1b\[[\d;]*m)*)([^\x1b]*)")
_FOREGROUND = re.compile(r"38;5;(\d+)")

Ticks = tuple[tuple[float, str], ...]


@dataclass(frozen=True)
class Series:
    x: tuple[float, ...]
    y: tuple[float, ...]
    style: Style
    marker: str = "braille"
    joined: bool = True


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Ticks

    @classmethod
    def from_values(cls, values: Sequence[float], max_intervals: int, *, whole: bool = False) -> "Axis":
        low, high = min(values), max(values)
        if high - low < 1e-9:
            low, high = low - 1, high + 1
        min_step = (high - low) / max(1, max_intervals)
        power = 10.0 ** math.floor(math.log10(min_step))
        step = max(whole, next(power * factor for factor in (1, 2, 5, 10) if power * factor >= min_step))
        marks = range(math.ceil(low / step), math.floor(high / step) + 1)
        return cls(low, high, tuple((n * step, f"{n * step:g}") for n in marks))

    @classmethod
    def from_log_range(cls, lowest: float, max_intervals: int, highest: int = 0) -> "Axis":
        """Return an axis with ticks at powers of ten, for values that are already log10."""
        span = max(1, highest - math.floor(lowest))
        marks = range(highest, highest - span - 1, -math.ceil(span / max(1, max_intervals)))
        labels = tuple((float(n), f"1e{n}" if n < 0 else str(10**n)) for n in marks)
        return cls(highest - span, highest, labels)

    @property
    def label_width(self) -> int:
        return max((len(label) for _, label in self.ticks), default=0)


@dataclass(frozen=True)
class Plot:
    series: tuple[Series, ...]
    x: Axis
    y: Axis
    frame: Style
    verticals: tuple[tuple[float, Style], ...] = ()
    horizontals: tuple[tuple[float, Style], ...] = ()

    def column_to_x(self, column: int, width: int) -> float:
        left = self.y.label_width + 1
        return self.x.low + (self.x.high - self.x.low) * (column - left) / max(1, width - left - 1)


@dataclass(frozen=True)
class Chart:
    legend: Line
    plot: Plot
    caption: Line

    def render_lines(self, width: int, height: int) -> list[Line]:
        body = list(render_plot(self.plot, width, height - 2))
        return [_strip_line(self.legend), *fit_height(body, height - 2), _strip_line(self.caption)]


def _strip_line(line: Line) -> Line:
    """Strip the last segment's trailing spaces, so that they do not count toward the width."""
    return [*line[:-1], *(Segment(last.text.rstrip(), last.style) for last in line[-1:])]


def import_plotext() -> Any:
    import plotext  # slow to import, so the app's first frame goes without it

    return plotext


@lru_cache(32)
def render_plot(plot: Plot, width: int, height: int) -> tuple[Line, ...]:
    plotext = import_plotext()
    if width < 12 or height < 3:
        return ()
    styles: list[Style] = []

    def make_pixel(style: Style) -> object:
        styles.append(style)
        return plotext.pixel(foreground=_FIRST_CODE + len(styles) - 1)

    figure = plotext.figure
    figure.clear()
    plotext.terminal.limit(False, False)
    figure.plot_size(width, height)
    figure.theme("colorless")
    figure.axes(False, side=1)
    if height < 8:
        figure.axes(False, axis=0)
    for name, axis in (("x", plot.x), ("y", plot.y)):
        figure.ruler(name).lim(axis.low, axis.high)
        figure.ruler(name).ticks([value for value, _ in axis.ticks], [label for _, label in axis.ticks])
    for orientation, rules in (("horizontal", plot.horizontals), ("vertical", plot.verticals)):
        for value, style in rules:
            figure.line(value, orientation=orientation, pixel=make_pixel(style), style="dotted")
    for series in (item for item in plot.series if item.x):
        clipped = [min(max(y, plot.y.low), plot.y.high) for y in series.y]
        marker = plotext.marker(series.marker, make_pixel(series.style))
        figure.draw(figure.signal(list(series.x), clipped, marker=marker).lines(series.joined))
    rows = figure.build().string().rstrip("\n").split("\n")
    return tuple(_parse_segments(row, styles, plot.frame) for row in rows)


def _parse_segments(row: str, styles: list[Style], frame: Style) -> Line:
    line: Line = []
    for codes, text in _CHUNK.findall(row):
        colour = _FOREGROUND.search(codes)
        index = int(colour[1]) - _FIRST_CODE if colour else -1
        style = styles[index] if 0 <= index < len(styles) else frame
        if line and (not text.strip() or style is line[-1].style):  # fewer segments, fewer bytes
            line[-1] = Segment(line[-1].text + text, line[-1].style)
        else:
            line.append(Segment(text, style))
    return line
