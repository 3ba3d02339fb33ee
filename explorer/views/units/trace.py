"""Pane 4: the paths into one unit and out of it."""

from collections.abc import Sequence
from typing import Any, ClassVar

from rich.segment import Segment

from explorer.analysis.base import RequiredQueries
from explorer.analysis.effects import EffectsQuery
from explorer.analysis.query import Query
from explorer.analysis.tracing import (
    MEASURED_PATH_COUNT,
    PathEffect,
    TraceAnalysis,
    build_path_query,
    format_endpoint,
    interleave_links,
)
from explorer.analysis.units.measurements import list_layer_queries
from explorer.core.targets import Path, get_node_position
from explorer.core.units import Unit
from explorer.errors import UserError, require_value
from explorer.formatting import format_compact, quote_text
from explorer.keys import get_key
from explorer.state import traces
from explorer.views.listing import ListView
from explorer.views.rendering.lines import Line, join_columns
from explorer.views.rendering.themes import Palette
from explorer.views.units.rows import get_marker
from explorer.views.view import Frame, RenderOutput
from explorer.workspace import interventions
from explorer.workspace.records import ActionResult, State
from explorer.workspace.snapshot import Snapshot

_NAME_WIDTH = 14
_LARGE_WIDTH = 56


class PathsView(ListView[PathEffect]):
    pane = "units"
    name = "trace"
    always_reported = True
    meaning = (
        "The senders of the traced unit (from) and its receivers (to), strongest first. OUT is the "
        "logits. A figure is the change of the gap when the sender is patched from the contrast, "
        "or zeroed if there is none, and only that receiver sees it. ~ marks an estimate; the "
        "leaders are measured.\n\n"
        "Enter or right walks to the unit under the cursor, and left goes back. Space switches the "
        "path off, and p patches it."
    )
    limit = "A path leaves out all that goes by way of the sublayers between its two ends."
    keys = "select left toggle patch measure sweep circuit undo view"
    labels: ClassVar = {"select": "walk", "left": "back", "view": "list", "sweep": "measure all"}

    def is_available(self, snapshot: Snapshot) -> bool:
        return bool(traces.get_trace_history(snapshot))

    def get_analysis(self, snapshot: Snapshot) -> TraceAnalysis:
        return traces.get_trace_analysis(snapshot)

    def list_queries(self, snapshot: Snapshot) -> RequiredQueries:
        yield from super().list_queries(snapshot)
        yield from list_layer_queries(snapshot, snapshot.layer)

    def sync_state(self, snapshot: Snapshot) -> State:
        """Put the cursor on a listed path. It stores the path, so it survives result updates."""
        links = snapshot.get_result(query := self.get_analysis(snapshot).build_query(snapshot))
        if not (query and links and query.is_complete(links)):
            return snapshot.state
        paths = [link.path for link in interleave_links(links)]
        if not paths or _get_selected_path(snapshot) in paths:
            return snapshot.state
        return _select_path(snapshot, max(interleave_links(links), key=lambda e: e in links.senders).path)

    def list_items(self, snapshot: Snapshot) -> list[PathEffect]:
        return interleave_links(self.get_analysis(snapshot).get_links(snapshot))

    def get_empty_message(self, snapshot: Snapshot) -> str:
        if self.get_analysis(snapshot).get_links(snapshot) is None:
            return "Tracing…"
        return f"No path into or out of this unit changes the gap. Press {get_key('left')} to go back."

    def format_heading(self, snapshot: Snapshot, frame: Frame) -> str:
        columns = f"{'estimated':>10}{'measured':>10}" if frame.width >= _LARGE_WIDTH else f"{'effect':>7}"
        return f"    path {'':<{_NAME_WIDTH}}{columns} token"

    def render_row(self, snapshot: Snapshot, frame: Frame, link: PathEffect) -> Line:
        palette, end = frame.palette, self.get_analysis(snapshot).get_other_end(link.path)
        active, side = (
            interventions.find_intervention(snapshot, link.path),
            "from" if end == link.path.sender else "to",
        )
        estimated = "–" if link.estimated is None else f"~{format_compact(link.estimated)}"
        measured = "" if link.measured is None else format_compact(link.measured)
        figures = [Segment(f"{estimated:>10}", palette.muted), Segment(f"{measured:>10}")]
        if frame.width < _LARGE_WIDTH:
            figures = [Segment(f"{measured or estimated:>7}", None if measured else palette.muted)]
        piece = quote_text(snapshot.pieces[get_node_position(end, len(snapshot.pieces))], 12) if end else ""
        name = f"[{get_marker(active)}] {side:<5}{format_endpoint(end):<{_NAME_WIDTH}}"
        return [Segment(name, active and palette.warning), *figures, Segment(f" {piece}", palette.muted)]

    def format_summary(self, snapshot: Snapshot, items: Sequence[PathEffect], width: int) -> str:
        trail = [format_endpoint(end) for end in traces.get_trace_history(snapshot)]
        texts = [" › ".join(names) for names in (trail, ["…", *trail[-2:]], ["…", trail[-1]])]
        return next((text for text in texts if len(text) <= width), texts[-1])

    def get_cursor(self, snapshot: Snapshot, items: Sequence[PathEffect]) -> int:
        selected = _get_selected_path(snapshot)
        return next((index for index, link in enumerate(items) if link.path == selected), 0)

    def set_cursor(self, snapshot: Snapshot, items: Sequence[PathEffect], position: int) -> ActionResult:
        return ActionResult(_select_path(snapshot, items[position].path))

    def render_full(self, snapshot: Snapshot, palette: Palette, width: int) -> RenderOutput:
        if (links := self.get_analysis(snapshot).get_links(snapshot)) is None:
            return ""
        frame = Frame(palette, width // 2 - 1, 0)
        senders, receivers = (
            [
                [Segment(self.format_heading(snapshot, frame), palette.muted)],
                *(self.render_row(snapshot, frame, link) for link in side[:MEASURED_PATH_COUNT]),
            ]
            for side in (links.senders, links.receivers)
        )
        return join_columns(senders, receivers if links.receivers else [], width // 2 + 1)

    def move_cursor(self, snapshot: Snapshot, frame: Frame, across: int, down: int) -> ActionResult | None:
        if across:
            return self.handle_select(snapshot, frame) if across > 0 else _go_back(snapshot)
        return super().move_cursor(snapshot, frame, 0, down)

    def handle_select(self, snapshot: Snapshot, frame: Frame) -> ActionResult:
        end = self.get_analysis(snapshot).get_other_end(self.get_target(snapshot, frame))
        return traces.set_trace_history(snapshot, [*traces.get_trace_history(snapshot), end])

    def get_target(self, snapshot: Snapshot, frame: Frame) -> Path:
        rows = self.list_items(snapshot)
        path = rows[self.get_cursor(snapshot, rows)].path if rows else _get_selected_path(snapshot)
        return require_value(path, "No path is listed yet.")

    def get_unit(self, snapshot: Snapshot, frame: Frame) -> Unit:
        return require_value(
            self.get_analysis(snapshot).get_other_end(self.get_target(snapshot, frame)), "OUT is not a unit."
        ).unit

    def plan_measurement(self, snapshot: Snapshot, frame: Frame) -> list[Query[Any]]:
        return [build_path_query(snapshot, [self.get_target(snapshot, frame)])]

    def plan_sweep(self, snapshot: Snapshot) -> tuple[EffectsQuery, str]:
        links = require_value(
            snapshot.get_result(self.get_analysis(snapshot).build_query(snapshot)), "No path is listed yet."
        )
        return build_path_query(snapshot, [link.path for link in interleave_links(links)]), "the listed paths"


def _get_selected_path(snapshot: Snapshot) -> Path | None:
    sender, receiver, *_ = (*traces.read_endpoints(snapshot, "path"), None, None)
    return sender and Path(sender, receiver)


def _select_path(snapshot: Snapshot, path: Path) -> State:
    return traces.store_endpoints(snapshot, snapshot.state, "path", [path.sender, path.receiver])


def _go_back(snapshot: Snapshot) -> ActionResult:
    *earlier, current = traces.get_trace_history(snapshot)
    if not earlier:
        raise UserError(f"The trace began here. Press {get_key('view')} for the table.")
    ends = [end for end in (current, earlier[-1]) if end]
    sender, receiver, *_ = (*sorted(ends, key=lambda end: end.unit.depth), None, None)
    return traces.set_trace_history(snapshot, earlier, sender and Path(sender, receiver))
