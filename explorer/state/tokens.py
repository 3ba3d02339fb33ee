"""The token under pane 1's cursor and the cell under pane 3's, which other panes follow."""

from explorer.core.targets import Node, TokenSpan, make_node
from explorer.core.units import Kind, Unit
from explorer.errors import require_value
from explorer.workspace.records import State
from explorer.workspace.snapshot import Snapshot

_FOLLOW_CURSOR_KEY = "table at token"


def get_cursor_token(snapshot: Snapshot) -> int:
    """Return the cursor's token index, clamped to the decision's last token."""
    last, cursor = len(snapshot.pieces) - 1, snapshot.display.cursors.get("token", ())
    is_same_thread = len(cursor) == 2 and snapshot.decision and cursor[0] == snapshot.decision.thread
    return max(0, min(cursor[1], last) if is_same_thread else last)


def set_token_cursor(snapshot: Snapshot, state: State, token: int) -> State:
    token = max(0, min(token, len(snapshot.pieces) - 1))
    return state.set_cursor("token", require_value(snapshot.decision).thread, token)


def focus_unit(snapshot: Snapshot, state: State, unit: Unit, token: int) -> State:
    """Move the other panes to the layer of `unit`, to `token` and, for a head, to its row."""
    state = set_token_cursor(snapshot, state.update_display(layer=unit.layer), token)
    head, key_token, *_ = (*state.display.cursors.get("attention", ()), 0, 0)
    if unit.kind is Kind.HEAD:
        return state.set_cursor("attention", unit.index, key_token)
    return state.set_cursor("attention", head, token)


def is_following_cursor(snapshot: Snapshot) -> bool:
    return bool(snapshot.display.cursors.get(_FOLLOW_CURSOR_KEY))


def set_follow_cursor(state: State, enabled: bool) -> State:
    return state.set_cursor(_FOLLOW_CURSOR_KEY, *[1] * enabled)


def get_table_span(snapshot: Snapshot) -> TokenSpan | None:
    """Return the token span that the unit table shows, or None for the decision."""
    is_ranked = snapshot.display.views.get("units") not in ("active", "consensus", "trace")
    if not (is_ranked and is_following_cursor(snapshot)):
        return None
    token = get_cursor_token(snapshot)
    return TokenSpan(token, token) if token < len(snapshot.pieces) - 1 else None


def get_cell_node(snapshot: Snapshot, unit: Unit, token: int) -> Node:
    """Return the node for `unit` at `token`, regardless of the current scope."""
    if snapshot.scope == "all":
        return Node(unit, TokenSpan(token, token))
    return make_node(unit, token, len(snapshot.pieces))


def get_selected_cell(snapshot: Snapshot) -> tuple[int, int]:
    """Return the head and the token under the heatmap's cursor."""
    head, token, *_ = (*snapshot.display.cursors.get("attention", ()), 0, 0)
    return max(0, head), max(0, min(token, len(snapshot.pieces) - 1))
