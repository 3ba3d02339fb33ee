"""Pane 4: the neurons, heads or sublayers, in the order that the user chose."""

from typing import Any

import numpy as np

from explorer.analysis.effects import EffectsQuery
from explorer.analysis.units import measurements
from explorer.analysis.units.analysis import AUTO_MEASURE_COUNT, LISTED_KINDS
from explorer.analysis.units.table import Table
from explorer.core.targets import InterventionTarget, Node
from explorer.core.units import KINDS
from explorer.keys import get_key
from explorer.state import tokens
from explorer.state.listing import get_displayed_table, get_listed_rows
from explorer.views.rendering.themes import Palette
from explorer.views.units import rows as table_rows
from explorer.views.units.table import UnitTable
from explorer.views.view import Frame, RenderOutput
from explorer.workspace.records import ActionResult, State
from explorer.workspace.snapshot import Snapshot


class RankedTable(UnitTable):
    """A sorted table of units.

    The cursor stores a unit, not a row index, so a unit can be selected before the rows exist.
    """

    def get_title(self, snapshot: Snapshot) -> str:
        is_at_decision = snapshot.scope == "decision" and not tokens.get_table_span(snapshot)
        suffix = " · at the cursor" * (is_at_decision and tokens.is_following_cursor(snapshot))
        return super().get_title(snapshot) + suffix

    def sync_state(self, snapshot: Snapshot) -> State:
        """Sort the rows again when measurements arrive, but keep their order across toggles."""
        state, display, table = (snapshot.state, snapshot.display, get_displayed_table(snapshot))
        listing = (self.name, tokens.get_table_span(snapshot), None if display.whole_model else display.layer)
        ranking = (snapshot.decision, display.order, display.side, snapshot.scope)
        listed_by = listing, ranking, table and table.recorded
        if state.rows is not None and state.ranked_by and state.ranked_by[0] == listed_by:
            _, run, measured_count = state.ranked_by
            if run != snapshot.run or measured_count >= _count_measured(table):
                return state
        ranked_by = listed_by, snapshot.run, _count_measured(table)
        rows = self.get_analysis(snapshot).rank_rows(snapshot)
        if rows is None:
            return state if state.rows is None else state.replace_fields(rows=None)
        # A ranking of stale values is replaced when the current ones arrive.
        return state.replace_fields(rows=rows, ranked_by=None if snapshot.is_stale("table") else ranked_by)

    def list_rows(self, snapshot: Snapshot) -> np.ndarray:
        return np.empty(0, np.int64) if snapshot.state.rows is None else snapshot.state.rows

    def get_cursor(self, snapshot: Snapshot, items: Any) -> int:
        return int((items == max((-1, *snapshot.display.cursors.get("unit", ())))).argmax())

    def set_cursor(self, snapshot: Snapshot, items: Any, position: int) -> ActionResult:
        return ActionResult(snapshot.state.set_cursor("unit", int(items[position])))

    def get_target(self, snapshot: Snapshot, frame: Frame) -> InterventionTarget:
        cursor = snapshot.display.cursors.get("unit")
        if snapshot.state.rows is None and cursor and cursor[0] in get_listed_rows(snapshot):
            return Node(snapshot.layout.get_unit(cursor[0]), tokens.get_table_span(snapshot) or "decision")
        return super().get_target(snapshot, frame)

    def get_empty_message(self, snapshot: Snapshot) -> str:
        if get_displayed_table(snapshot) is None:
            return super().get_empty_message(snapshot)
        if snapshot.state.rows is None:
            return (
                f"Waiting for contrast prompts. Press {get_key('sort')} for another order, "
                f"or {get_key('contrast')} to give some."
            )
        if len(get_listed_rows(snapshot)):
            return f"No unit is on this side. Press {get_key('side')} for the other."
        return f"This layer has no {self.name} of its own to list. Press {get_key('view')} for its other units."

    def plan_sweep(self, snapshot: Snapshot) -> tuple[EffectsQuery, str]:
        patching, span = snapshot.display.order == "patched", tokens.get_table_span(snapshot)
        if snapshot.display.whole_model:
            query = measurements.build_sweep_query(snapshot, LISTED_KINDS[self.name], None, patching, span)
            return query, f"all {self.name}{span or ''}"
        return measurements.build_sweep_query(
            snapshot, KINDS, snapshot.layer, patching, span
        ), f"L{snapshot.layer}{span or ''}"

    def is_reported(self, snapshot: Snapshot) -> bool:
        return self.name != "sublayers"

    def render_full(self, snapshot: Snapshot, palette: Palette, width: int) -> RenderOutput:
        if not len(self.list_rows(snapshot)):
            return ""
        entries = self.build_entries(snapshot, range(AUTO_MEASURE_COUNT))
        return table_rows.render_rows(snapshot, Frame(palette, width, 0), entries, None, True)


def _count_measured(table: Table | None) -> int:
    columns = (table.zeroed, table.patched) if table else ()
    return sum(int(np.count_nonzero(~np.isnan(column))) for column in columns)
