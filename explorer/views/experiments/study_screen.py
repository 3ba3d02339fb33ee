"""The study's one pane: verdicts, the units × prompts heatmap and plots."""

from typing import ClassVar

from rich.segment import Segment

from explorer.analysis.base import Analysis
from explorer.core.study import Study
from explorer.experiments.study.summary import StudyAnalysis, summarize_study
from explorer.formatting import escape_text
from explorer.keys import get_key
from explorer.views.experiments import study as views
from explorer.views.rendering.lines import Line, fit_height, get_page, join_columns, wrap_text
from explorer.views.view import UNBOUNDED, Frame, RenderOutput, View
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot

_CHART_HEIGHT = 11
_TALL_HEIGHT = 30  # rows from which the plots fit beside the heatmap


def get_cursor(snapshot: Snapshot, study: Study) -> tuple[int, int]:
    """Return the indices of the unit and the prompt under the cursor."""
    unit, prompt, *_ = (*snapshot.display.cursors.get("study", ()), 0, 0)
    return max(0, min(unit, len(study.units) - 1)), max(0, min(prompt, len(study.prompts) - 1))


class StudyScreen(View):
    pane = "study"
    title = "Study · estimated zero effect, units × prompts"
    meaning = (
        "Each cell is a unit's estimated zero effect on one prompt: ▲ raises the gap and ▼ lowers "
        "it. * marks the consensus, chosen on half of the prompts and tested on the other half. "
        "! is a wrong decision and ? none. Enter opens the prompt in the explorer."
    )
    limit = (
        "Beating random units proves little. Only the test against shuffled labels shows that the "
        "units are specific to the decision."
    )
    keys = "select view findings study"
    labels: ClassVar = {"select": "explore this prompt", "study": "back", "findings": "tables"}

    @property
    def figure_name(self) -> str:
        return "study" if self.name == "heatmap" else "gaps"

    def get_analysis(self, snapshot: Snapshot) -> Analysis:
        return StudyAnalysis(snapshot.state.study, by_unit=self.name == "heatmap")

    def render_lines(self, snapshot: Snapshot, frame: Frame) -> RenderOutput:
        study, palette = snapshot.study, frame.palette
        if study is None:
            text = f"No study yet. Its progress is at the top right; if it has stopped, press {get_key('study')} twice."
            return wrap_text(text, frame.width, palette.muted) if snapshot.model else text
        lines = _render_verdicts(study, frame)
        if self.name == "plots":
            return lines + _render_plots(study, frame, frame.height - len(lines))
        cursor, (units, prompts) = (get_cursor(snapshot, study), _get_viewport(snapshot, study, frame))
        heat = join_columns(
            views.render_heatmap(study, palette, units, prompts, cursor),
            views.render_unit_stats(study, units, palette),
            views.GUTTER + len(prompts),
        )
        plots = _render_plots(study, frame, _CHART_HEIGHT) if frame.height >= _TALL_HEIGHT else []
        body = fit_height(lines + heat, frame.height - len(plots) - 2)
        return body + views.render_cell_detail(study, *cursor, palette) + plots

    def move_cursor(self, snapshot: Snapshot, frame: Frame, across: int, down: int) -> ActionResult | None:
        if snapshot.study is None:
            return None
        across, down = (down, 0) if abs(down) == UNBOUNDED else (across, down)
        unit, prompt = get_cursor(snapshot, snapshot.study)
        return ActionResult(snapshot.state.set_cursor("study", unit + down, prompt + across))

    def handle_click(self, snapshot: Snapshot, frame: Frame, x: int, y: int) -> ActionResult | None:
        if (study := snapshot.study) is None:
            return None
        (units, prompts), x = _get_viewport(snapshot, study, frame), x - views.GUTTER
        y -= len(_render_verdicts(study, frame)) + 1
        if x < 0 or y < 0:
            return None
        return ActionResult(snapshot.state.set_cursor("study", units.start + y, prompts.start + x))


def _get_viewport(snapshot: Snapshot, study: Study, frame: Frame) -> tuple[range, range]:
    unit, prompt = get_cursor(snapshot, study)
    used = len(_render_verdicts(study, frame)) + _CHART_HEIGHT * (frame.height >= _TALL_HEIGHT) + 3
    return (
        get_page(unit, frame.height - used, len(study.units)),
        get_page(prompt, frame.width - views.GUTTER, len(study.prompts)),
    )


def _render_verdicts(study: Study, frame: Frame) -> list[Line]:
    palette = frame.palette
    lines = wrap_text(next(summarize_study(study))[1], frame.width, palette.muted)[:1]
    width = max([15, *(len(item.label) + 2 for item in study.verdicts)])
    for verdict in study.verdicts:
        style = palette.accent if verdict.answer else palette.error
        evidence = [[Segment(escape_text(verdict.evidence))]]
        if frame.height >= _TALL_HEIGHT:
            evidence = wrap_text(verdict.evidence, frame.width - width)
        lines += join_columns([[Segment(f"{escape_text(verdict.label).upper():<{width}}", style)]], evidence, width)
    return [*lines, []]


def _render_plots(study: Study, frame: Frame, height: int) -> list[Line]:
    width = frame.width // 3
    lines: list[Line] = []
    for number, chart in enumerate(views.build_charts(study, frame.palette, width - 1, height)):
        lines = join_columns(lines, chart.render_lines(width - 1, height), number * width)
    return lines
