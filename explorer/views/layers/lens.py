"""Pane 2: the lens and the patching curve, layer by layer."""

import math

import numpy as np
from rich.segment import Segment

from explorer.analysis.contrast import MISSING_CONTRAST, PatchingAnalysis
from explorer.analysis.lens import Lens, LensAnalysis
from explorer.formatting import format_signed
from explorer.keys import insert_key_hints
from explorer.views.layers.charts import LN10, ChartView, build_option_legend, build_option_series
from explorer.views.rendering.lines import choose_fitting, get_width, join_fitting, render_top_tokens
from explorer.views.rendering.plot import Axis, Chart, Plot, Series
from explorer.views.rendering.themes import Palette
from explorer.views.view import Frame
from explorer.workspace.snapshot import Snapshot


class LensChart(ChartView):
    name = "lens"
    analysis = LensAnalysis()

    def get_title(self, snapshot: Snapshot) -> str:
        return f"Lens · P by layer, {'linear' if snapshot.display.linear else 'log'} scale"

    def build_chart(self, snapshot: Snapshot, frame: Frame, lens: Lens, baseline: Lens) -> Chart:
        palette, width, height = frame.palette, frame.width, frame.height
        layer, layers, linear = snapshot.layer, range(-1, len(lens.blocks)), snapshot.display.linear
        current, before = (np.exp(result.logprobs) if linear else result.logprobs / LN10 for result in (lens, baseline))
        series = build_option_series(layers, current, palette)
        if lens is not baseline:
            marker = "braille" if palette.colour else "·"
            series[:0] = [Series(tuple(layers), tuple(y), palette.muted, marker) for y in before.T.tolist()]
        lowest = min(current[1:].min(), before[1:].min())  # the embeddings do not set the range
        y = Axis.from_values([0, 1], height // 4) if linear else Axis.from_log_range(lowest, (height - 2) // 3)
        marks = _build_layer_marks(snapshot, palette)
        layer_label = Segment(f"at L{layer} ", palette.accent)
        named, bare = ([layer_label, *build_option_legend(snapshot, lens.blocks[layer], palette, n)] for n in (12, 0))
        mark_legend = [Segment(text, palette.warning) for _, text in marks]
        top = [Segment(f"L{layer} would say ", palette.accent)]
        top += join_fitting(render_top_tokens(lens.top[layer + 1], palette), width - get_width(top))
        plot = Plot(
            (*series, *(mark for mark, _ in marks)),
            _build_layer_axis(-1, len(lens.blocks), width),
            y,
            palette.muted,
            verticals=((layer, palette.accent),),
        )
        baseline_key = [Segment("━ before " if palette.colour else "· before ", palette.muted)]
        baseline_key *= lens is not baseline
        if get_width(named + baseline_key + mark_legend) <= width + 1:
            return Chart(named + baseline_key + mark_legend, plot, top)
        mark_legend = choose_fitting(width + 1, baseline_key + mark_legend, mark_legend)
        return Chart(choose_fitting(width + 1, named, bare), plot, mark_legend)


class PatchingCurve(ChartView):
    name = "patching"
    title = "Patching · gap by layer"
    analysis = PatchingAnalysis()

    def build_chart(self, snapshot: Snapshot, frame: Frame, lens: Lens, baseline: Lens) -> Chart | str:
        palette, width, height = frame.palette, frame.width, frame.height
        contrast, layer = snapshot.contrast_stats, snapshot.layer
        if contrast is None:
            return "Reading the contrast prompts…" if snapshot.contrast else insert_key_hints(MISSING_CONTRAST)
        curve = [baseline.gap, *contrast.curve.tolist()]
        marks = _build_layer_marks(snapshot, palette)
        line = Series(tuple(range(-1, len(curve) - 1)), tuple(curve), palette.options[0])
        padding = (max(curve) - min(curve)) / 8  # keeps the curve off the marks
        plot = Plot(
            (line, *(mark for mark, _ in marks)),
            _build_layer_axis(-1, len(contrast.curve), width),
            Axis.from_values([min(curve) - padding, 0, *curve], height // 3),
            palette.muted,
            verticals=((layer, palette.accent),),
            horizontals=((0, palette.muted),),
        )
        legend = [Segment(text, palette.warning) for _, text in marks]
        if contrast.strays:
            share = f"{len(contrast.strays)}/{len(contrast.prompts)}"
            texts = (f" {share} do not take the other option", f"{share} choose alike", f"{share} alike")
            legend = choose_fitting(width, *([*legend, Segment(text, palette.error)] for text in texts))
        caption = f"gap {format_signed(baseline.gap)} → {format_signed(curve[layer + 1])} if patched"
        return Chart(legend, plot, [Segment(f"L{layer} ", palette.accent), Segment(caption)])


def _build_layer_marks(snapshot: Snapshot, palette: Palette) -> list[tuple[Series, str]]:
    """Return the emergence and commitment markers on the x axis, with their legend text."""
    marks = [(snapshot.emergence_layer, "◇", "emerges")]
    if (contrast := snapshot.contrast_stats) and contrast.commitment is not None:
        marks.append((contrast.commitment, "◆", "commits"))
    return [
        (Series((layer,), (-math.inf,), palette.warning, mark, False), f"{mark} {word} L{layer} ")
        for layer, mark, word in marks
    ]


def _build_layer_axis(first: int, layers: int, width: int) -> Axis:
    return Axis.from_values([first, max(1, layers - 1)], width // 9, whole=True)
