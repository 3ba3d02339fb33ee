"""Pane 2: both options and the entropy at each token of the reply."""

import numpy as np
from rich.segment import Segment

from explorer.analysis.certainty import CertaintyAnalysis, build_certainty_query
from explorer.analysis.lens import Lens
from explorer.formatting import quote_text
from explorer.keys import get_key
from explorer.views.layers.charts import LN10, ChartView, build_option_legend, build_option_series
from explorer.views.rendering.plot import Axis, Chart, Plot, Series
from explorer.views.view import Frame
from explorer.workspace import conversations
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot


class CertaintyChart(ChartView):
    name = "certainty"
    title = "Certainty along the reply, log"
    analysis = CertaintyAnalysis()

    def get_cursor(self, snapshot: Snapshot) -> int:
        certainty = snapshot.get_result(build_certainty_query(snapshot))
        point = max((0, *snapshot.display.cursors.get("certainty", ())))
        return min(point, len(certainty.entropy) - 1) if certainty else 0

    def set_cursor(self, snapshot: Snapshot, to: int) -> ActionResult:
        return ActionResult(snapshot.state.set_cursor("certainty", to))

    def handle_select(self, snapshot: Snapshot, frame: Frame) -> ActionResult | None:
        certainty, decision = (snapshot.get_result(build_certainty_query(snapshot)), snapshot.decision)
        if certainty is None or decision is None:
            return None
        return conversations.place_decision(snapshot, decision.thread, certainty.start + self.get_cursor(snapshot))

    def build_chart(self, snapshot: Snapshot, frame: Frame, lens: Lens, baseline: Lens) -> Chart | str:
        palette, width, height = frame.palette, frame.width, frame.height
        certainty, decision = (snapshot.get_result(build_certainty_query(snapshot)), snapshot.decision)
        if certainty is None or decision is None:
            return "Computing…"
        count = len(certainty.entropy)
        point, logs = self.get_cursor(snapshot), certainty.logprobs / LN10
        entropy = np.log10(np.maximum(certainty.entropy, 1e-12))
        marker = "braille" if palette.colour else "+"
        series = [Series(tuple(range(count)), tuple(entropy.tolist()), palette.warning, marker)]
        plot = Plot(
            (*series, *build_option_series(range(count), logs, palette)),
            Axis.from_values([0, max(1, count - 1)], width // 9, whole=True),
            Axis.from_log_range(min(logs.min(), entropy.min()), (height - 2) // 3, int(entropy.max() > 0)),
            palette.muted,
            verticals=((point, palette.accent),),
        )
        legend = build_option_legend(snapshot, certainty.logprobs[point], palette)
        name = f"{'━' if palette.colour else '+'} entropy {certainty.entropy[point]:.2g}"
        thread = snapshot.conversation.threads[decision.thread]
        caption = [
            Segment(f"token {point} ", palette.accent),
            Segment(quote_text(thread.pieces[certainty.start + point])),
            Segment(f"  {get_key('select')} decides here" * frame.focused, palette.muted),
        ]
        return Chart([*legend, Segment(name, palette.warning)], plot, caption)
