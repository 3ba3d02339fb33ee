"""The `/` action, which moves the cursor to any intervention target."""

from dataclasses import replace

from explorer.analysis.circuit.queries import is_circuit_node
from explorer.analysis.tracing import normalize_node, parse_endpoint
from explorer.core.targets import AttentionEdge, Node, Path, TokenSpan
from explorer.core.units import Kind, Unit
from explorer.errors import require_value
from explorer.state import circuits, tokens, traces
from explorer.views.units import actions
from explorer.views.view import View
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot


def jump_to_target(snapshot: Snapshot, text: str, view: View) -> tuple[ActionResult, str]:
    """Return the result of jumping to the target in `text`, and the pane that shows it.

    `view` is the focused view. The circuit view keeps the focus if the target is a circuit node.
    """
    target = parse_endpoint(text)
    if target is None:
        return traces.start_trace(snapshot, None), "units"
    if not (isinstance(target, Node) and isinstance(target.scope, str)):
        require_value(snapshot.decision)
    target.validate_target(snapshot.layout, len(snapshot.pieces))
    result = ActionResult(snapshot.state, f"go to {target}", "go to")
    match target:
        case Node() if view.name == "circuit" and is_circuit_node(target):
            return circuits.select_node(snapshot, target), "lens"
        case Node(unit, TokenSpan(first, _)):
            state = tokens.set_follow_cursor(tokens.set_token_cursor(snapshot, snapshot.state, first), True)
            return replace(
                result, state=actions.jump_to_unit(snapshot.replace_fields(state=state), unit).state
            ), "units"
        case Node(unit, _):
            state = tokens.set_follow_cursor(snapshot.state, False)
            return actions.jump_to_unit(snapshot.replace_fields(state=state), unit), "units"
        case AttentionEdge(heads, TokenSpan(first, _)):
            head = heads or Unit(snapshot.layer, Kind.ATTN)
            state = snapshot.state.update_display(layer=head.layer).set_cursor("attention", head.index, first)
            return replace(result, state=state), "attention"
        case Path(sender, receiver):
            ends = (normalize_node(snapshot, sender), receiver and normalize_node(snapshot, receiver))
            return traces.set_trace_history(snapshot, [ends[1]], Path(*ends)), "units"
    assert isinstance(target, TokenSpan)
    return replace(result, state=tokens.set_token_cursor(snapshot, snapshot.state, target.first)), "conversation"
