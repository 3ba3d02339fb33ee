"""Pane 2: measured effects against their estimates, or against direct logit attribution."""

import numpy as np
from rich.segment import Segment

from explorer.analysis.effects import SweepQuery
from explorer.analysis.lens import Lens
from explorer.keys import get_key
from explorer.state.listing import get_listed_rows
from explorer.views.layers.charts import ChartView
from explorer.views.rendering.lines import choose_fitting
from explorer.views.rendering.plot import Axis, Chart, Plot, Series
from explorer.views.view import Frame
from explorer.workspace.snapshot import Snapshot

_SCATTER_GRID = 240


class ScatterChart(ChartView):
    def get_title(self, snapshot: Snapshot) -> str:
        return f"Measured against {self.name}"

    def handle_click(self, snapshot: Snapshot, frame: Frame, x: int, y: int) -> None:
        return None

    def is_reported(self, snapshot: Snapshot) -> bool:
        return bool(snapshot.list_run_results(SweepQuery))

    def build_chart(self, snapshot: Snapshot, frame: Frame, lens: Lens, baseline: Lens) -> Chart | str:
        palette, width, height = frame.palette, frame.width, frame.height
        table, name, listed = snapshot.fresh.table, self.name, get_listed_rows(snapshot)
        if table is None:
            return "Estimating every unit…"
        predicted, zeroed = getattr(table.units, name), table.zeroed
        rows = listed[~np.isnan(zeroed[listed] + predicted[listed])]
        if not len(rows):
            return f"No listed unit is measured yet. Press {get_key('sweep')} to sweep this layer."
        x, y = predicted[rows], zeroed[rows]
        limit = max(float(np.abs(x).max()), float(np.abs(y).max()), 1e-6)
        # One point for each spot that the screen can tell apart, however many units there are.
        cells = np.rint(np.stack([x, y]) / limit * _SCATTER_GRID).astype(np.int64)
        _, distinct = np.unique(cells[0] * 4 * _SCATTER_GRID + cells[1], return_index=True)
        slope = 1 if name == "estimated" else -1
        series = (
            Series((-limit, limit), (-slope * limit, slope * limit), palette.muted),
            Series(tuple(x[distinct].tolist()), tuple(y[distinct].tolist()), palette.options[0], "•", False),
        )
        axes = (Axis.from_values([-limit, limit], count) for count in (width // 10, height // 3))
        agreement = "an exact estimate" if name == "estimated" else "a purely direct unit"
        named, line = Segment(f"x {name}  y zeroed  "), "x = y" if slope > 0 else "x = −y"
        legends = ([named, Segment(f"line: {text}", palette.muted)] for text in (agreement, line))
        legend = choose_fitting(width, *legends)
        hint = "" if len(rows) == len(listed) or snapshot.recorded else f"; {get_key('sweep')} measures all"
        caption = [Segment(f"{len(rows):,} of {len(listed):,} measured{hint}", palette.muted)]
        return Chart(legend, Plot(series, next(axes), next(axes), palette.muted), caption)
