"""A session as a self-contained HTML report, with no scripts or external resources."""

import base64
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import jinja2
from rich.segment import Segment
from rich.style import Style

from explorer import paths
from explorer.core.runs import format_interventions
from explorer.core.study import Study
from explorer.errors import require_value
from explorer.experiments.check import summary as check
from explorer.experiments.check.verdicts import CheckVerdict
from explorer.experiments.study.summary import build_group_table, build_prompt_table, build_unit_table, summarize_study
from explorer.export import figures
from explorer.figures.result import Result
from explorer.files import read_toml
from explorer.formatting import escape_text, format_signed
from explorer.state.parameters import list_findings
from explorer.views import headline, registry, summary
from explorer.views.rendering.lines import Line
from explorer.views.rendering.themes import Palette, Theme
from explorer.workspace.checks import list_verdicts
from explorer.workspace.snapshot import Snapshot, Step

_PANE_WIDTH = 76  # of a pane, in cells


def write_page(steps: Callable[[], Iterator[Step]], file: IO[str]) -> None:
    """Write the report. `steps` is called twice, as a session may not fit in memory."""
    theme = read_toml(paths.get_bundled_directory("themes") / "light.toml", Theme)
    palette = Palette.from_theme(theme)
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"visible": escape_text, "css": _to_css, "source": _to_data_uri}
    report = _Report(step.snapshot for step in steps())
    last, emitted = report.last, set[object]()
    file.writelines(
        environment.get_template("page.html.jinja").generate(
            theme=theme,
            last=last,
            leading_text=[text for snapshot in report.list_runs() for text in summary.build_summary(snapshot)],
            subject=report.subject,
            runs=[_build_run_section(snapshot, report, palette, emitted) for snapshot in report.list_runs()],
            tried=[["question", "intervention", "options", "gap"], *report.tried.values()],
            check=(check_verdicts := list_verdicts(last)) and _build_check_section(last, check_verdicts),
            study=last.study and _build_study_section(last, last.study),
            steps=(_build_step_section(step, palette) for step in steps()),
        )
    )


class _Report:
    """A summary of all steps. Its subject is the last decision that has results."""

    def __init__(self, snapshots: Iterable[Snapshot]) -> None:
        self.tried: dict[object, list[str]] = {}
        self.viewed: set[str] = set()  # the figures that the user had on screen
        self._plain: dict[object, Snapshot] = {}
        subject = None
        for self.last in snapshots:
            snapshot = self.last
            if snapshot.lens and snapshot.baseline and snapshot.run:
                subject = snapshot
                self.viewed |= {registry.get_active_view(snapshot, pane).figure_name for pane in registry.PANES}
                pair = " over ".join(option.strip() for option in require_value(snapshot.decision).pair)
                question = snapshot.branch.label.removeprefix("ask: ")
                row = [question, _describe_interventions(snapshot), pair, format_signed(snapshot.lens.gap)]
                self.tried[snapshot.lens_query] = row
                if not snapshot.run.interventions:
                    self._plain[snapshot.lens_query] = snapshot
        self.subject = subject or self.last

    def list_runs(self) -> list[Snapshot]:
        """Return the baseline snapshot, then the one with the last interventions."""
        candidates = self._plain.get(self.subject.baseline_query), self.subject
        return [run for run in dict.fromkeys(candidates) if run and run.lens]


def _describe_interventions(snapshot: Snapshot) -> str:
    return format_interventions(snapshot.active_interventions) or "none"


def _build_run_section(snapshot: Snapshot, report: _Report, palette: Palette, emitted: set[object]) -> dict[str, Any]:
    """Build a section without the findings and figures in `emitted`, and add its own."""
    snapshot = registry.restore_snapshot(snapshot)
    findings = [(topic, text) for topic, text in list_findings(snapshot) if text not in emitted]
    emitted.update(text for _, text in findings)
    offered = (view for pane in registry.PANES for view in registry.list_views(snapshot, pane))
    requested = report.viewed | {view.figure_name for view in offered if view.is_reported(snapshot)}
    results = (result for _, result in figures.iter_figures(snapshot, requested))
    new = {r.values.tobytes(): r for r in results if r.values.tobytes() not in emitted}
    emitted.update(new)
    interventions = snapshot.run and snapshot.run.interventions
    return {
        "title": f"With {_describe_interventions(snapshot)}" if interventions else "The decision as the model made it",
        "findings": findings,
        "conversation": _render_panes(snapshot, palette, ["conversation"]),
        "figures": list(new.values()),
    }


def _list_pane_figures(snapshot: Snapshot, pane: str) -> list[Result]:
    results = (figures.get_result(view, snapshot) for view in registry.list_views(snapshot, pane))
    return [result for result in results if result]


def _build_check_section(snapshot: Snapshot, check_verdicts: list[CheckVerdict]) -> dict[str, Any]:
    return {
        "findings": list(check.summarize_check(check_verdicts[0])),
        "figures": _list_pane_figures(snapshot, "check"),
        "tables": check.build_tables(*check_verdicts),
    }


def _build_study_section(snapshot: Snapshot, study: Study) -> dict[str, Any]:
    return {
        "findings": list(summarize_study(study)),
        "figures": _list_pane_figures(snapshot, "study"),
        "tables": [build_group_table(study), build_unit_table(study), build_prompt_table(study)],
    }


def _build_step_section(step: Step, palette: Palette) -> dict[str, Any]:
    snapshot = registry.restore_snapshot(step.snapshot)
    return {
        "action": step.action,
        "note": step.note,
        "headline": headline.render_header(snapshot, palette, 200) if snapshot.lens else [],
        "findings": list_findings(snapshot),
        "panes": _render_panes(snapshot, palette, registry.PANES),
    }


def _render_panes(snapshot: Snapshot, palette: Palette, panes: Iterable[str]) -> list[tuple[str, list[Line]]]:
    views = (registry.get_active_view(snapshot, pane) for pane in panes)
    rendered = ((view.get_title(snapshot), view.render_full(snapshot, palette, _PANE_WIDTH)) for view in views)
    return [(title, lines) for title, lines in rendered if not isinstance(lines, str)]


def _to_css(segment: Segment) -> str:
    style = segment.style or Style.null()
    return (style + Style(bgcolor="#ffffff") if style.reverse else style).get_html_style()


def _to_data_uri(result: Result) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(figures.render_image(result, ".svg")).decode()
