"""Pane 2: the gap with the model's reasoning truncated after each sentence."""

from typing import ClassVar

from rich.segment import Segment

from explorer.analysis.lens import Lens
from explorer.analysis.words import reasoning, removals
from explorer.analysis.words.reasoning import EMPTY_THOUGHT, ReasoningAnalysis, is_sign_the_winner
from explorer.core.targets import InterventionTarget
from explorer.errors import require_value
from explorer.formatting import format_signed, quote_text
from explorer.views.layers.charts import ChartView
from explorer.views.rendering.lines import choose_fitting, fit_line
from explorer.views.rendering.plot import Axis, Chart, Plot, Series
from explorer.views.view import Frame
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot


class ReasoningChart(ChartView):
    name = "reasoning"
    title = "Gap by sentences thought"
    analysis = ReasoningAnalysis()
    meaning = (
        "The gap at the decision if the thought had ended after each of its sentences; 0 is an "
        "empty thought. ◆ marks the sentence from which on the same option always wins.\n\n"
        "Space closes the thought after the sentence under the cursor, and every pane follows."
    )
    limit = "The model is made to stop early. Left to itself, it might have thought something else."
    keys = "toggle view findings undo rerun maximise"
    labels: ClassVar = {"toggle": "close thought here", "view": "chart"}

    def is_available(self, snapshot: Snapshot) -> bool:
        return bool(reasoning.list_truncations(snapshot))

    def get_cursor(self, snapshot: Snapshot) -> int:
        gaps, cursor = (reasoning.get_truncation_gaps(snapshot), snapshot.display.cursors.get(self.name))
        cuts, struck = reasoning.list_truncations(snapshot), removals.get_removed_spans(snapshot)
        closed = [index for index, cut in enumerate(cuts) if cut.removed in struck]
        index = (cursor or closed or [reasoning.find_commitment_index(gaps) if gaps else 0])[0]
        return max(0, min(index, len(cuts) - 1))

    def set_cursor(self, snapshot: Snapshot, to: int) -> ActionResult:
        return ActionResult(snapshot.state.set_cursor(self.name, to))

    def get_target(self, snapshot: Snapshot, frame: Frame) -> InterventionTarget:
        removed = reasoning.list_truncations(snapshot)[self.get_cursor(snapshot)].removed
        return require_value(removed, "The thought ends here already. Move to an earlier sentence.")

    def build_chart(self, snapshot: Snapshot, frame: Frame, lens: Lens, baseline: Lens) -> Chart | str:
        if (gaps := reasoning.get_truncation_gaps(snapshot)) is None:
            return "Closing the thought after each sentence…"
        palette, cursor, settled = (frame.palette, self.get_cursor(snapshot), reasoning.find_commitment_index(gaps))
        first, second = (quote_text(option, 12) for option in require_value(snapshot.decision).pair)
        plot = Plot(
            (
                Series(tuple(range(len(gaps))), tuple(gaps), palette.accent),
                Series((settled,), (gaps[settled],), palette.warning, "◆", False),
            ),
            Axis.from_values([0, len(gaps) - 1], frame.width // 9, whole=True),
            Axis.from_values([0, *gaps], (frame.height - 2) // 2),
            palette.muted,
            verticals=((cursor, palette.accent),),
            horizontals=((0, palette.muted),),
        )
        legend = [
            Segment(f"◆ {'settled' if is_sign_the_winner(snapshot) else 'sign fixed'} at {settled}  ", palette.warning),
            Segment(f"above 0: {first}  ", palette.options[0]),
            Segment(f"below: {second}", palette.options[1]),
        ]
        text = quote_text(reasoning.list_truncations(snapshot)[cursor].text, 200) if cursor else EMPTY_THOUGHT
        caption = [Segment(f"{cursor}: gap {format_signed(gaps[cursor])} ", palette.accent), Segment(text)]
        return Chart(choose_fitting(frame.width, legend, legend[:2]), plot, fit_line(caption, frame.width))

    def is_reported(self, snapshot: Snapshot) -> bool:
        return reasoning.get_truncation_gaps(snapshot) is not None
