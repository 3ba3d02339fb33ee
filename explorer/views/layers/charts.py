"""Shared code of pane 2's charts: the cursor, and the two options' series and legend."""

import math
from abc import abstractmethod
from typing import ClassVar

import numpy as np
from rich.segment import Segment

from explorer.analysis.lens import Lens
from explorer.analysis.verdict import format_option_name
from explorer.errors import require_value
from explorer.formatting import format_probability
from explorer.views.rendering.lines import Line
from explorer.views.rendering.plot import Chart, Series
from explorer.views.rendering.themes import Palette
from explorer.views.view import Frame, RenderOutput, View, dim_if_stale, go_to_layer
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot

LN10 = math.log(10)


class ChartView(View):
    pane = "lens"
    always_reported = True
    meaning = (
        "Each layer's output, read as if it were the last. The lines are the two options' "
        "probabilities; under interventions the baseline stays as a dim trace. ◇ marks where the "
        "winner makes its largest lasting rise.\n\n"
        "The view key shows more charts. Patching: the gap when one layer's output is replaced by "
        "that of the contrast prompts; ◆ marks its largest step. Certainty: both options and the "
        "entropy at each token of the reply. Scatters: measured effects against their estimates, "
        "and against direct pushes."
    )
    limit = "The lens shows when a choice becomes readable. It may have been made layers earlier: patching tells."
    keys = "previous_layer next_layer view linear flip findings sweep undo ask maximise"
    labels: ClassVar = {"view": "chart"}

    @abstractmethod
    def build_chart(self, snapshot: Snapshot, frame: Frame, lens: Lens, baseline: Lens) -> Chart | str:
        """Return the chart, or a message while its results are pending."""

    def get_chart(self, snapshot: Snapshot, frame: Frame) -> Chart | str:
        if snapshot.lens is None or snapshot.baseline is None:
            return "Computing…"
        return self.build_chart(snapshot, frame, snapshot.lens, snapshot.baseline)

    def render_lines(self, snapshot: Snapshot, frame: Frame) -> RenderOutput:
        chart = self.get_chart(snapshot, frame)
        if isinstance(chart, str):
            return chart
        return dim_if_stale(snapshot, chart.render_lines(frame.width, frame.height), frame.palette)

    def get_cursor(self, snapshot: Snapshot) -> int:
        return snapshot.layer

    def set_cursor(self, snapshot: Snapshot, index: int) -> ActionResult | None:
        return go_to_layer(snapshot, index)

    def move_cursor(self, snapshot: Snapshot, frame: Frame, across: int, down: int) -> ActionResult | None:
        return self.set_cursor(snapshot, self.get_cursor(snapshot) + across + down)

    def handle_click(self, snapshot: Snapshot, frame: Frame, x: int, y: int) -> ActionResult | None:
        chart = self.get_chart(snapshot, frame)
        if isinstance(chart, str):
            return None
        return self.set_cursor(snapshot, round(chart.plot.column_to_x(x, frame.width)))


def get_markers(palette: Palette) -> tuple[str, str]:
    return ("braille", "braille") if palette.colour else ("●", "○")


def build_option_series(x: range, y: np.ndarray, palette: Palette) -> list[Series]:
    markers = get_markers(palette)
    return [Series(tuple(x), tuple(y[:, n].tolist()), palette.options[n], markers[n]) for n in (1, 0)]


def build_option_legend(snapshot: Snapshot, logprobs: np.ndarray, palette: Palette, name_width: int = 12) -> Line:
    """Return each option's colour, name and probability.

    A `name_width` of 0 omits the names; the colours match those of the header.
    """
    marks = ("━", "━") if palette.colour else get_markers(palette)
    return [
        Segment(
            f"{marks[n]} "
            f"{f'{format_option_name(option, name_width)} ' * bool(name_width)}"
            f"{format_probability(logprobs[n])} ",
            palette.options[n],
        )
        for n, option in enumerate(require_value(snapshot.decision).options)
    ]
