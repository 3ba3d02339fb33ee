"""A study's heatmap and plots."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from rich.cells import cell_len
from rich.segment import Segment

from explorer.core.study import Study
from explorer.experiments.study.summary import format_optional
from explorer.formatting import escape_text, format_compact, format_signed, truncate_text
from explorer.views.rendering.lines import SIGNED_GLYPHS, Line, to_signed_levels
from explorer.views.rendering.plot import Axis, Chart, Plot, Series
from explorer.views.rendering.themes import Palette

GUTTER = 12

_GROUP_MARKERS = "●○■□★☆◐◑♠♣+×"


def render_heatmap(
    study: Study, palette: Palette, units: range, prompts: range, cursor: tuple[int, int] | None
) -> list[Line]:
    """Render the estimated zeroing effects, under a row of group or failure markers."""
    # The 95th percentile sets the scale, so that no outlier does.
    levels = to_signed_levels(study.effects, float(np.nanpercentile(np.abs(study.effects), 95)))
    marks = [Segment(f"{'group':<{GUTTER}}", palette.muted)]
    for row in (study.prompts[index] for index in prompts):
        group = study.groups.index(row.group) if row.group in study.groups else 0
        glyph = {"wrong": "!", "no decision": "?"}.get(row.status, _GROUP_MARKERS[group % 12])
        marks.append(Segment(glyph, palette.options[group % 2] if row.status == "ok" else palette.error))
    lines = [marks]
    for unit in units:
        name = f"{study.units[unit].unit}{'*' * study.units[unit].consensus}"
        line = [Segment(f"{name:<{GUTTER}}", palette.accent if cursor and cursor[0] == unit else None)]
        for prompt in prompts:
            level = int(levels[unit, prompt])
            glyph, style = ("·", palette.muted) if level < 0 else (SIGNED_GLYPHS[level], palette.diverging[level])
            line.append(Segment(glyph, palette.cursor if cursor == (unit, prompt) else style))
        lines.append(list(Segment.simplify(line)))
    return lines


def render_unit_stats(study: Study, units: range, palette: Palette) -> list[Line]:
    """Render each unit's main statistics, aligned with its row of the heatmap."""
    heading = ["contrast", "r", *(f"~{truncate_text(escape_text(group), 10)}" for group in study.groups)]
    rows = [
        [format_optional(row.contrast), format_optional(row.correlation), *(format_signed(g.mean) for g in row.groups)]
        for row in study.units
    ]
    widths = [max(map(cell_len, column)) + 2 for column in zip(heading, *rows, strict=True)]

    def align_cells(cells: list[str]) -> str:
        return "".join(" " * (w - cell_len(cell)) + cell for cell, w in zip(cells, widths, strict=True))

    return [[Segment(align_cells(heading), palette.muted)], *([Segment(align_cells(rows[n]))] for n in units)]


def render_cell_detail(study: Study, unit: int, prompt: int, palette: Palette) -> list[Line]:
    row, unit_row, effect = study.prompts[prompt], study.units[unit], study.effects[unit, prompt]
    outcome = f"no decision: {row.detail}" if row.gap is None else f"gap {format_signed(row.gap)}, took {row.detail}"
    groups = "  ".join(
        f"{name} {format_signed(stats.mean)} ({format_signed(stats.low)}, "
        f"{format_signed(stats.high)}) top "
        f"{stats.in_top:.0%}"
        for name, stats in zip(study.groups, unit_row.groups, strict=True)
    )
    return [
        [
            Segment(escape_text(row.text), palette.strong),
            Segment(escape_text(f"  {outcome}"), None if row.status == "ok" else palette.error),
        ],
        [
            Segment(f"{unit_row.unit} ", palette.accent),
            Segment("" if np.isnan(effect) else f"~{format_compact(effect)} here  "),
            Segment(escape_text(f"{groups}  r {format_optional(unit_row.correlation)}"), palette.muted),
        ],
    ]


def build_charts(study: Study, palette: Palette, width: int, height: int) -> Iterator[Chart]:
    def build_chart(caption: str, named: list[tuple[str, list[tuple[float, float]]]], whole_y: bool) -> Chart:
        series, legend = [], []
        for n, (name, points) in enumerate(named):
            marker, style = _GROUP_MARKERS[n % 12], palette.options[n % 2]
            series.append(Series(tuple(x for x, _ in points), tuple(y for _, y in points), style, marker, False))
            legend.append(Segment(f"{marker} {escape_text(name)}  ", style))
        x = Axis.from_values([coord for item in series for coord in item.x], width // 10, whole=True)
        y = Axis.from_values([0, *(coord for item in series for coord in item.y)], height // 3, whole=whole_y)
        return Chart(legend, Plot(tuple(series), x, y, palette.muted), [Segment(caption, palette.muted)])

    decided = [(n, row) for n, row in enumerate(study.prompts) if row.gap is not None]
    by_group = [(g, [(float(n), row.gap or 0) for n, row in decided if row.group == g]) for g in study.groups]
    yield build_chart("gap by prompt", by_group, False)
    tallies = {name: Counter(getattr(row, name) for _, row in decided) for name in ("emergence", "commitment")}
    by_layer = [
        (name, [(layer, float(n)) for layer, n in tally.items() if layer is not None])
        for name, tally in tallies.items()
    ]
    yield build_chart("prompts by layer", by_layer, True)
    if study.convergence is not None:
        shuffles = [(float(n), value) for n, value in enumerate(sorted(study.shuffled))]
        named = [("real", [(float(len(shuffles)), study.convergence)]), ("shuffled labels", shuffles)]
        yield build_chart("how much closer the groups come", named, False)
