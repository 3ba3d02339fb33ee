"""Actions that sort the unit table, or move it to a unit or a token."""

from typing import Any

import numpy as np

from explorer.analysis.attention.weights import mask_sink
from explorer.analysis.units.analysis import LISTED_KINDS
from explorer.core.units import Kind, Unit
from explorer.errors import UserError
from explorer.keys import get_key
from explorer.state import tokens
from explorer.state.listing import get_displayed_table
from explorer.workspace.records import ActionResult, Display, State
from explorer.workspace.snapshot import Snapshot


def jump_to_unit(snapshot: Snapshot, unit: Unit) -> ActionResult:
    snapshot.layout.check_unit(unit)
    listing = next(name for name, kinds in LISTED_KINDS.items() if unit.kind in kinds)
    table, row = get_displayed_table(snapshot), snapshot.layout.get_row(unit)
    if snapshot.recorded and table and np.isnan(table.units.activation[row]):
        raise UserError(f"{unit} was not recorded at this step. Press {get_key('go_live')} to continue live.")
    state = focus_unit(snapshot, unit).update_display(side="both").set_view("units", listing)
    return ActionResult(state.set_cursor("unit", row).replace_fields(ranked_by=None), f"go to {unit}", "go to")


def focus_unit(snapshot: Snapshot, unit: Unit) -> State:
    """Return the state with the layer of `unit` and, for a head, its most-attended token."""
    state = snapshot.state.update_display(layer=unit.layer)
    if unit.kind is not Kind.HEAD:
        return state
    weights = snapshot.lens and snapshot.lens.get_attention_weights(unit.layer)
    token = 0 if weights is None else int(mask_sink(weights[unit.index]).argmax())
    return state.set_cursor("attention", unit.index, token)


def sort_table(snapshot: Snapshot, /, caption: str, **changes: Any) -> ActionResult:
    """Apply `changes`, force a new sort even if nothing changed, and reset the cursor."""
    state = snapshot.state.update_display(**changes).set_cursor("unit").replace_fields(ranked_by=None)
    return ActionResult(state, caption, " ".join(changes))


def toggle_token_tracking(snapshot: Snapshot) -> ActionResult:
    """Switch the table between the token under pane 1's cursor and the decision."""
    listing = snapshot.display.views.get("units", "neurons")
    follows = not tokens.is_following_cursor(snapshot) or listing not in LISTED_KINDS
    state = snapshot.state.set_view("units", listing if listing in LISTED_KINDS else "heads")
    caption = f"list units at the {'token under the cursor' if follows else 'decision'}"
    return ActionResult(tokens.set_follow_cursor(state, follows), caption, "at token")


def restore_row_order(state: State, first: np.ndarray | None, display: Display) -> State:
    """Move the rows in `first` to the top of the table, and restore the cursors of `display`."""
    if first is None or state.rows is None:
        return state
    rest = state.rows[~np.isin(state.rows, first)]
    cursors = state.display.cursors | display.cursors
    return state.update_display(cursors=cursors).replace_fields(rows=np.concatenate([first, rest]))
