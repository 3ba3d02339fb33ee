"""Rows of the unit table, with the columns that fit."""

import numpy as np
from rich.segment import Segment

from explorer.analysis.units.table import Order, Table
from explorer.core.runs import ZERO, Intervention, Patch
from explorer.core.units import Kind, Unit
from explorer.formatting import format_compact
from explorer.state import tokens
from explorer.state.listing import get_displayed_table, get_units_analysis
from explorer.views.rendering.lines import Line, fit_line, flatten_line
from explorer.views.view import Frame
from explorer.workspace.snapshot import Snapshot

# Each order's column: its heading, its width and what it is, in the order shown.
COLUMNS: dict[Order, tuple[str, int, str]] = {
    "activation": ("value", 7, "activation"),
    "contrast": ("contrast", 10, "difference from the contrast activation"),
    "loudness": ("loud", 7, "loudness"),
    "direct": ("direct", 8, "direct push"),
    "estimated": ("estimate", 10, "estimated effect"),
    "effect": ("zeroed", 8, "effect of zeroing: measured, else estimated"),
    "patched": ("patched", 9, "effect of patching"),
}
_NOTE_WIDTH = 13
_LARGE_WIDTH = 80

# A name, its row in the layout if it is a unit, the intervention on it, and its note.
Entry = tuple[str, int | None, Intervention | None, str]


def get_marker(intervention: Intervention | None) -> str:
    if intervention is None:
        return " "
    return {ZERO: "x", Patch(): "p"}.get(intervention.change, "+" if intervention.is_steering else "×")


def render_rows(snapshot: Snapshot, frame: Frame, entries: list[Entry], cursor: int | None, ranked: bool) -> list[Line]:
    """Return a heading and one line per entry. `cursor` is an index into `entries`."""
    layout, palette, stale = snapshot.layout, frame.palette, snapshot.is_stale("table")
    table = get_displayed_table(snapshot)
    stale = stale and table is snapshot.table
    widest = Unit(layout.layer_count - 1, Kind.NEURON, max(map(max, layout.counts)))
    names = [str(widest), f"L{layout.layer_count - 1}.RESID", *(name for name, *_ in entries)]
    name_width = max(map(len, names))
    orders, notes = _select_columns(snapshot, frame.width - name_width - 4, not ranked)
    heading = [Segment(f"    {'unit':<{name_width}}", palette.muted)]
    for order in orders:
        (label, size, _), sorts = (COLUMNS[order], ranked and order == get_units_analysis(snapshot).effective_order)
        style = palette.accent if sorts else palette.muted
        heading.append(Segment(f"{'▾' * sorts + label:>{size}}", style))
    lines = [[*heading, Segment("  note" * notes, palette.muted)]]
    for position, (name, row, active, note) in enumerate(entries):
        line = [Segment(f"[{get_marker(active)}] {name:<{name_width}}", active and palette.warning)]
        for order in orders:
            text, is_exact = ("", False) if row is None else _format_cell(table, order, row)
            style = None if is_exact and not stale else palette.muted  # type: ignore[assignment]
            line.append(Segment(f"{text:>{COLUMNS[order][1]}}", style))
        if notes:
            is_muted = stale or note in ("", "always on")
            line.append(Segment(f"  {note}", palette.muted if is_muted else palette.accent))
        if position == cursor:
            colour = palette.warning if active else palette.muted if stale else None
            line = flatten_line(fit_line(line, frame.width), frame.cursor_style + colour)
        lines.append(list(Segment.simplify(line)))
    return lines


def _select_columns(snapshot: Snapshot, width: int, notes_first: bool) -> tuple[list[Order], bool]:
    """Return the highest-priority columns that fit in `width`, and whether the notes fit."""
    candidates: list[Order | None] = [None] * notes_first  # None: the notes
    candidates += [get_units_analysis(snapshot).effective_order, "effect", "direct", "activation"]
    candidates += ["patched", None, "estimated", "contrast"] if snapshot.contrast else [None, "estimated"]
    candidates += ["loudness"] if width >= _LARGE_WIDTH else []
    if tokens.get_table_span(snapshot):  # no unit there pushes on the output directly
        candidates = [name for name in candidates if name not in (None, "direct", "loudness", "contrast")]
    selected = set()
    for column in dict.fromkeys(candidates):
        size = _NOTE_WIDTH if column is None else COLUMNS[column][1]
        if size <= width:
            selected.add(column)
            width -= size
    return [order for order in COLUMNS if order in selected], None in selected


def _format_cell(table: Table | None, order: Order, row: int) -> tuple[str, bool]:
    """Return the cell's text, and whether it is an exact value rather than an estimate."""
    if table is None:
        return "…", False
    if order == "contrast":
        values = table.contrast.activation[row : row + 1] if table.contrast else None
    else:
        values = table.get_column(order, slice(row, row + 1))
    if values is None or np.isnan(values[0]):
        return ("…" if values is None and not table.recorded else "–"), False
    exact = {"effect": table.zeroed[row], "patched": table.patched[row], "estimated": np.nan}
    is_estimate = bool(np.isnan(exact.get(order, 0)))
    return "~" * is_estimate + format_compact(float(values[0])), not is_estimate
