"""Pane 4: a table of units, such as the active ones or a study's consensus."""

from typing import Any, ClassVar

import numpy as np
from rich.segment import Segment

from explorer.analysis.maps import alignment
from explorer.analysis.query import Query
from explorer.analysis.units import measurements
from explorer.analysis.units.analysis import LISTED_KINDS, UnitsAnalysis
from explorer.analysis.units.measurements import list_active_units
from explorer.analysis.units.table import Table
from explorer.core.runs import Interventions
from explorer.core.targets import InterventionTarget, Node
from explorer.formatting import format_count, format_signed
from explorer.keys import get_key
from explorer.state import tokens
from explorer.state.listing import get_displayed_table, get_listed_rows, get_units_analysis
from explorer.views.listing import ListView
from explorer.views.rendering.lines import fit_height, get_page, join_fitting
from explorer.views.units import actions
from explorer.views.units import rows as table_rows
from explorer.views.units.rows import Entry
from explorer.views.view import Frame, RenderOutput, go_to_layer
from explorer.workspace import interventions
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot


class UnitTable(ListView[Any]):
    pane = "units"
    empty_message = "The table has no rows yet."
    meaning = (
        "The gap is log P(first option) − log P(second).\n\n"
        "value: the unit's activation; contrast: the same on the contrast prompts.\n"
        "direct: its push on the gap straight through the output, which is what it looks like; "
        "loud is a cruder version.\n"
        "zeroed: how the gap changes when the unit is switched off, at the decision or at all "
        "positions as the scope says.\n"
        "patched: the same when it is given its value on the contrast prompts, at the decision.\n"
        "~ marks an estimate from the gradient; the others come from really running the model.\n\n"
        "made up for: a large push, but others step in when it is zeroed. bystander: patching it "
        "does little either. indirect: a large effect, little push. always on: zeroing "
        "matters, but the unit does the same for the other option.\n\n"
        "The view key lists heads, sublayers and the active interventions."
    )
    limit = (
        "Only measured figures are causes, and only on this prompt. Estimates can miss a unit; "
        "a sweep cannot. A study tells whether it recurs."
    )
    keys = (
        "toggle why previous_layer next_layer flip undo ask rerun measure trace circuit at_token "
        "sort "
        "jump view patch sweep findings save"
    )
    labels: ClassVar = {"view": "list"}

    def get_analysis(self, snapshot: Snapshot) -> UnitsAnalysis:
        return get_units_analysis(snapshot)

    def list_rows(self, snapshot: Snapshot) -> np.ndarray:
        """Return the layout rows of the listed units."""
        return get_listed_rows(snapshot) if snapshot.model else np.empty(0, np.int64)

    def list_items(self, snapshot: Snapshot) -> Any:
        return self.list_rows(snapshot)

    def build_entries(self, snapshot: Snapshot, positions: range) -> list[Entry]:
        rows, table = self.list_rows(snapshot)[positions.start : positions.stop], snapshot.table
        if span := tokens.get_table_span(snapshot):
            nodes = (Node(unit, span) for unit in snapshot.layout.get_units(rows))
            pairs = zip(nodes, rows.tolist(), strict=True)
            return [(str(n), row, interventions.find_intervention(snapshot, n), "") for n, row in pairs]
        return [
            (str(unit), row, snapshot.find_unit_intervention(unit), table.get_note(row) if table else "")
            for row, unit in zip(rows.tolist(), snapshot.layout.get_units(rows), strict=True)
        ]

    def render_lines(self, snapshot: Snapshot, frame: Frame) -> RenderOutput:
        if (table := get_displayed_table(snapshot)) is None:
            return "Estimating every unit…"
        if not (count := len(items := self.list_items(snapshot))):
            return self.get_empty_message(snapshot)
        position = self.get_cursor(snapshot, items)
        shown = get_page(position, frame.height - 2, count)
        entries, ranked = self.build_entries(snapshot, shown), self.name in LISTED_KINDS
        lines = table_rows.render_rows(snapshot, frame, entries, position - shown.start, ranked)
        text = f"{position + 1:,}/{count:,}{self._format_footer(snapshot, table)}"
        row = entries[position - shown.start][1]
        note = "" if row is None or tokens.get_table_span(snapshot) else table.get_note(row)
        first, *rest = text.split(" · ")
        items = [first, *(f" · {item}" for item in rest)]
        name = entries[position - shown.start][0]
        noted = [Segment(note and f"{name}: {note} · ", frame.palette.accent)]
        footer = join_fitting([noted, *([Segment(t, frame.palette.muted)] for t in items)], frame.width)
        return [*fit_height(lines, frame.height - 1), footer]

    def move_cursor(self, snapshot: Snapshot, frame: Frame, across: int, down: int) -> ActionResult | None:
        if across:
            return go_to_layer(snapshot, snapshot.layer + across)
        return super().move_cursor(snapshot, frame, 0, down)

    def handle_select(self, snapshot: Snapshot, frame: Frame) -> ActionResult | None:
        """Move the other panes to the unit under the cursor."""
        unit = self.get_unit(snapshot, frame)
        return ActionResult(actions.focus_unit(snapshot, unit), f"go to {unit}", "go to")

    def get_target(self, snapshot: Snapshot, frame: Frame) -> InterventionTarget:
        row = self.get_cursor_item(snapshot)
        return Node(snapshot.layout.get_unit(row), tokens.get_table_span(snapshot) or "decision")

    def plan_measurement(self, snapshot: Snapshot, frame: Frame) -> list[Query[Any]]:
        unit = self.get_unit(snapshot, frame)
        return [*measurements.build_unit_queries(snapshot, unit, tokens.get_table_span(snapshot))]

    def _format_footer(self, snapshot: Snapshot, table: Table) -> str:
        listed, units = get_listed_rows(snapshot), table.units
        text = f" · ~ estimate · {np.count_nonzero(~np.isnan(table.zeroed[listed])):,} measured"
        if table.recorded and np.isnan(units.activation[listed]).any():
            text = f" · the rest of {len(listed):,} was not recorded"
        if self.name == "sublayers" and not (units.embedding_direct is None or units.bias_direct is None):
            embedding, biases = (format_signed(units.embedding_direct), format_signed(units.bias_direct))
            text += f" · direct: embedding {embedding}, biases {biases}"
        if table.contrast and table.contrast.strays:
            text += f" · {format_count(len(table.contrast.strays), 'contrast prompt')} without the other option"
        span = tokens.get_table_span(snapshot)
        return f" · {alignment.describe_alignment(snapshot, span.first)}{text}" if span else text


class InterventionTable(UnitTable):
    name = "active"

    def build_entries(self, snapshot: Snapshot, positions: range) -> list[Entry]:
        rows = {
            snapshot.find_unit_intervention(unit): snapshot.layout.get_row(unit) for unit in list_active_units(snapshot)
        }
        return [
            (str(e.target), rows.get(e), e, "not applied" if e in snapshot.inactive_reasons else str(e.change))
            for e in snapshot.interventions[positions.start : positions.stop]
        ]

    def get_empty_message(self, snapshot: Snapshot) -> str:
        return f"No intervention is active. Press {get_key('view')} for the neurons, then {get_key('toggle')} on one."

    def list_items(self, snapshot: Snapshot) -> Interventions:
        return snapshot.interventions

    def get_target(self, snapshot: Snapshot, frame: Frame) -> InterventionTarget:
        return self.get_cursor_item(snapshot).target

    def toggle_target(self, snapshot: Snapshot, frame: Frame) -> ActionResult:
        """Remove the intervention under the cursor.

        One unit may have two rows, since steering adds to its other interventions.
        """
        active = self.get_cursor_item(snapshot)
        return interventions.remove_intervention(snapshot, active, active.target)


class ConsensusTable(UnitTable):
    name = "consensus"

    def is_available(self, snapshot: Snapshot) -> bool:
        return bool(snapshot.study and snapshot.study.consensus)
