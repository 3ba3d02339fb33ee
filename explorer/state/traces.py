"""Navigation between units along paths. The visited nodes are stored in `cursors`."""

from collections.abc import Sequence
from dataclasses import replace

from explorer.analysis.tracing import Endpoint, TraceAnalysis, format_endpoint
from explorer.core.targets import InterventionTarget, Node, Path, TokenSpan, get_node_position
from explorer.errors import require_value
from explorer.state import tokens
from explorer.workspace.records import ActionResult, State
from explorer.workspace.snapshot import Snapshot

_SCOPES = {"decision": -1, "all": -2}


def read_endpoints(snapshot: Snapshot, cursor: str) -> list[Endpoint]:
    """Decode the endpoints stored in `cursor`, skipping those invalid at this decision."""
    numbers = snapshot.display.cursors.get(cursor, ()) if snapshot.model else ()
    ends: list[Endpoint] = []
    for row, first, last in zip(numbers[::3], numbers[1::3], numbers[2::3], strict=False):
        if row < 0:
            ends.append(None)
        elif row < snapshot.layout.size and first <= last < len(snapshot.pieces):
            unit = snapshot.layout.get_unit(row)
            ends.append(
                Node(unit, TokenSpan(first, last))
                if first >= 0
                else Node(unit, "decision" if first == _SCOPES["decision"] else "all")
            )
    return ends


def store_endpoints(snapshot: Snapshot, state: State, cursor: str, ends: Sequence[Endpoint]) -> State:
    def encode_endpoint(end: Endpoint) -> tuple[int, int, int]:
        """Return the unit's row, or -1 for the logits, and its first and last positions."""
        if end is None:
            return -1, 0, 0
        bounds = (end.scope.first, end.scope.last) if isinstance(end.scope, TokenSpan) else (_SCOPES[end.scope], 0)
        return snapshot.layout.get_row(end.unit), *bounds

    return state.set_cursor(cursor, *(number for end in ends for number in encode_endpoint(end)))


def get_trace_history(snapshot: Snapshot) -> list[Endpoint]:
    return read_endpoints(snapshot, "trail")


def get_trace_analysis(snapshot: Snapshot) -> TraceAnalysis:
    return TraceAnalysis(*get_trace_history(snapshot)[-1:])


def start_trace(snapshot: Snapshot, target: InterventionTarget | None, follow: bool = True) -> ActionResult:
    """Start a new trace at `target`. Unless `follow` is set, keep the current layer."""
    require_value(snapshot.decision)
    result = set_trace_history(snapshot, [TraceAnalysis.from_target(snapshot, target).node])
    return result if follow else replace(result, state=result.state.update_display(layer=snapshot.layer))


def set_trace_history(snapshot: Snapshot, ends: Sequence[Endpoint], selected: Path | None = None) -> ActionResult:
    """Show the trace of the last node in `ends`, with the other panes focused on it."""
    state = store_endpoints(snapshot, snapshot.state.set_view("units", "trace"), "trail", ends)
    state = store_endpoints(snapshot, state, "path", [selected.sender, selected.receiver] if selected else [])
    current = ends[-1]
    return ActionResult(focus_node(snapshot, state, current) if current else state, f"trace {format_endpoint(current)}")


def focus_node(snapshot: Snapshot, state: State, node: Node) -> State:
    return tokens.focus_unit(snapshot, state, node.unit, get_node_position(node, len(snapshot.pieces)))
