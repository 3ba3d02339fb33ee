"""A snapshot or a study as Rich renderables, for standard output."""

from collections.abc import Iterable, Iterator

from rich import box
from rich.console import RenderableType
from rich.panel import Panel
from rich.segment import SegmentLines
from rich.table import Table
from rich.text import Text

from explorer.core.study import Study
from explorer.experiments.study.summary import build_group_table, build_prompt_table, build_unit_table, summarize_study
from explorer.formatting import escape_text
from explorer.state.parameters import list_findings
from explorer.views import headline, registry
from explorer.views.experiments import study as study_views
from explorer.views.rendering.lines import Line, fit_line
from explorer.views.rendering.themes import Palette
from explorer.workspace.snapshot import Snapshot

_PLOT_HEIGHT = 16


def render_decision_report(snapshot: Snapshot, palette: Palette, width: int) -> Iterator[RenderableType]:
    inner = width - 4
    yield _add_border("Findings", render_topics(list_findings(snapshot), palette), palette)
    yield _render_panel("Decision", headline.render_header(snapshot, palette, inner), palette, inner)
    for view in (item for pane in registry.PANES for item in registry.list_views(snapshot, pane)):
        viewed = registry.with_view(snapshot, view)
        lines = view.render_full(viewed, palette, inner) if view.is_reported(viewed) else ""
        if not isinstance(lines, str):
            yield _render_panel(view.get_title(viewed), lines, palette, inner)


def render_study_report(study: Study, palette: Palette, width: int) -> Iterator[RenderableType]:
    inner = width - 4
    yield _add_border("Verdict", render_topics(summarize_study(study), palette), palette)
    yield render_table(build_group_table(study))
    for chart in study_views.build_charts(study, palette, inner, _PLOT_HEIGHT - 4):
        yield _render_panel(
            chart.caption[0].text.capitalize(), chart.render_lines(inner, _PLOT_HEIGHT - 4)[:-1], palette, inner
        )
    yield render_table(build_unit_table(study), "* consensus · r: correlation of activation with the gap")
    heading, *rows = build_prompt_table(study)
    if failed := [row for row, prompt in zip(rows, study.prompts, strict=True) if prompt.status != "ok"]:
        yield render_table([heading, *failed])


def render_topics(pairs: Iterable[tuple[str, str]], palette: Palette) -> Table:
    rows = Table.grid(padding=(0, 2))
    for topic, text in pairs:
        rows.add_row(Text(escape_text(topic), palette.accent), Text(escape_text(text)))
    return rows


def render_table(rows: list[list[str]], caption: str = "") -> Table:
    result = Table(box=box.SIMPLE_HEAD, caption=Text(caption) if caption else None, pad_edge=False)
    for number, name in enumerate(rows[0]):
        result.add_column(Text(name), overflow="fold", no_wrap=number == 0 and name != "prompt")
    for row in rows[1:]:
        result.add_row(*(Text(escape_text(cell)) for cell in row))
    return result


def _render_panel(title: str, lines: list[Line], palette: Palette, width: int) -> Panel:
    return _add_border(title, SegmentLines([fit_line(line, width) for line in lines], new_lines=True), palette)


def _add_border(title: str, body: RenderableType, palette: Palette) -> Panel:
    return Panel(body, title=Text(title), title_align="left", border_style=palette.muted)
