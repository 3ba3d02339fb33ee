"""Render a session's results as images."""

import io
from collections.abc import Container, Iterable, Iterator

from explorer.errors import UserError
from explorer.figures.result import Result
from explorer.formatting import escape_text
from explorer.state.parameters import list_analyses
from explorer.views import registry
from explorer.views.view import View
from explorer.workspace.snapshot import Snapshot

IMAGE_FORMATS = (".svg", ".png", ".pdf")

_DOTS_PER_INCH = 200


def get_result(view: View, snapshot: Snapshot) -> Result | None:
    """Return the view's result, or None if it has no values, as for a trace with no paths."""
    if not view.is_available(snapshot):
        return None
    is_shown = view is registry.get_active_view(snapshot, view.pane)
    snapshot = snapshot if is_shown else registry.with_view(snapshot, view)
    result = view.get_analysis(snapshot).to_result(snapshot)
    return result if result and result.values.size else None


def iter_figures(snapshot: Snapshot, only: Container[str] | None = None) -> Iterator[tuple[str, Result]]:
    """Yield (name, result) for each figure of `snapshot`, starting with pane 2's view.

    `only` limits the views' figures. Those of analyses that no view draws come last.
    """
    first = registry.get_active_view(snapshot, "study" if snapshot.is_study else "lens")
    seen: set[str] = set()
    for view in (first, *registry.VIEWS):
        is_requested = view.figure_name not in seen and (only is None or view.figure_name in only)
        if is_requested and (result := get_result(view, snapshot)):
            seen.add(view.figure_name)
            yield view.figure_name, result
    for analysis in list_analyses(snapshot) if snapshot.lens else ():
        if analysis.figure_name and (result := analysis.to_result(snapshot)):
            yield analysis.figure_name, result


def find_figure(snapshots: Iterable[Snapshot], name: str | None) -> Result:
    """Return the figure or view `name` from the first of `snapshots` that has it."""
    names: dict[str, None] = {}
    key = name and name.lower()
    named_views = [view for view in registry.VIEWS if view.name == key != view.figure_name]
    for snapshot in snapshots:
        for figure_name, result in iter_figures(snapshot):
            if key is None or figure_name == key:
                return result
            names[figure_name] = None
        for view in named_views:
            if view_result := get_result(view, snapshot):
                return view_result
    if not names:
        raise UserError("That holds no figure.")
    raise UserError(f"There is no figure '{escape_text(name or '')}'. There are: {', '.join(names)}.")


def render_image(result: Result, suffix: str) -> bytes:
    import matplotlib

    file, image_format = io.BytesIO(), suffix.lstrip(".")
    # Text stays text, and in the kind of font that publishers accept.
    with matplotlib.rc_context({"svg.fonttype": "none", "pdf.fonttype": 42}):
        result.plot().savefig(file, format=image_format, dpi=_DOTS_PER_INCH)
    return file.getvalue()
