"""Editing the circuit on screen.

Once a circuit is found, its nodes are stored in `Display.cursors`, where the user can add and
remove them and where they persist across other interventions.
"""

from dataclasses import replace
from functools import lru_cache

from explorer.analysis.circuit.analysis import MAX_CIRCUIT_NODES, CircuitAnalysis, validate_node
from explorer.analysis.circuit.queries import Circuit, CircuitQuery, is_circuit_node
from explorer.analysis.contrast import MISSING_CONTRAST
from explorer.core.targets import Node
from explorer.errors import UserError, require_value
from explorer.state import selection, traces
from explorer.workspace import causes
from explorer.workspace.circuits import build_circuit_analysis, isolate_nodes
from explorer.workspace.records import ActionResult, State
from explorer.workspace.relocation import get_isolation, get_manual_interventions
from explorer.workspace.snapshot import Snapshot


def get_members(snapshot: Snapshot) -> tuple[Node, ...]:
    isolation = get_isolation(snapshot)
    return isolation.nodes if isolation else _read_nodes(snapshot, "circuit")


def get_excluded_nodes(snapshot: Snapshot) -> tuple[Node, ...]:
    """Return the nodes drawn beside the circuit: runners-up, dropped and looked-up nodes."""
    included = get_members(snapshot)
    candidates = (*_read_nodes(snapshot, "beside the circuit"), *_read_nodes(snapshot, "circuit"))
    return tuple(node for node in dict.fromkeys(candidates) if node not in included)


def has_nodes(snapshot: Snapshot) -> bool:
    return bool(get_members(snapshot) or get_excluded_nodes(snapshot))


def get_selected_node(snapshot: Snapshot) -> Node | None:
    nodes = (*get_members(snapshot), *get_excluded_nodes(snapshot))
    return next((n for n in (*_read_nodes(snapshot, "node"), *nodes) if n in nodes), None)


def select_node(snapshot: Snapshot, node: Node) -> ActionResult:
    """Select `node`, adding it to the excluded nodes if it is not drawn yet."""
    node, state = validate_node(snapshot, node), snapshot.state
    if node not in (*get_members(snapshot), *get_excluded_nodes(snapshot)):
        state = _store_nodes(snapshot, state, get_members(snapshot), (*get_excluded_nodes(snapshot), node))
    state = traces.store_endpoints(snapshot, state, "node", [node])
    return ActionResult(traces.focus_node(snapshot, state, node), f"go to {node}", "go to")


def find_circuit(snapshot: Snapshot) -> ActionResult:
    require_value(snapshot.decision)
    snapshot = snapshot if snapshot.recorded else causes.adopt_cause_contrast(snapshot)
    require_value(snapshot.contrast, MISSING_CONTRAST)
    state = snapshot.state.set_view("lens", "circuit")
    if is_isolated(snapshot) or _is_edited(snapshot):
        return ActionResult(state, "show the circuit")
    return ActionResult(_store_nodes(snapshot, state, (), ()).set_cursor("node"), "find the circuit")


def clear_circuit(snapshot: Snapshot) -> ActionResult | None:
    if not _is_edited(snapshot):
        return None
    return ActionResult(_store_nodes(snapshot, snapshot.state, (), ()).set_cursor("node"), "clear the circuit")


def _is_edited(snapshot: Snapshot) -> bool:
    results = ((q, a) for q, a in snapshot.results if isinstance(q, CircuitQuery))
    node_sets = (set(result.nodes) for query, result in results if query.nodes is None)
    return has_nodes(snapshot) and set(get_members(snapshot)) not in node_sets


def store_found_circuit(snapshot: Snapshot) -> State:
    if has_nodes(snapshot) or (result := get_circuit(snapshot)) is None or not result.nodes:
        return snapshot.state
    return _store_nodes(snapshot, snapshot.state, result.nodes, result.runners_up)


@lru_cache(2)
def get_circuit_analysis(snapshot: Snapshot) -> CircuitAnalysis:
    return build_circuit_analysis(snapshot, get_members(snapshot) if has_nodes(snapshot) else None)


@lru_cache(2)
def get_circuit(snapshot: Snapshot) -> Circuit | None:
    return get_circuit_analysis(snapshot).get_circuit(snapshot)


def toggle_node(snapshot: Snapshot, node: Node) -> ActionResult:
    node, included = validate_node(snapshot, node), get_members(snapshot)
    excluded = tuple(other for other in get_excluded_nodes(snapshot) if other != node)
    if node in included:
        included, excluded = tuple(other for other in included if other != node), (*excluded, node)
    elif len(included) < MAX_CIRCUIT_NODES:
        included = (*included, node)
    else:
        raise UserError(f"A circuit has at most {MAX_CIRCUIT_NODES} nodes. Drop one first.")
    state = isolate_nodes(snapshot, included).state if is_isolated(snapshot) else snapshot.state
    caption = f"add {node} to the circuit" if node in included else f"drop {node} from the circuit"
    return ActionResult(_store_nodes(snapshot, state, included, excluded), caption)


def toggle_isolation(snapshot: Snapshot) -> ActionResult:
    """Isolate the circuit and rerun the reply or, if it is isolated, restore the other heads."""
    if is_isolated(snapshot):
        state = snapshot.state.push_history(interventions=get_manual_interventions(snapshot), kept=None)
        state = _store_nodes(snapshot, state, get_members(snapshot), get_excluded_nodes(snapshot))
        return ActionResult(state, "restore the other heads")
    if not has_nodes(snapshot):
        raise UserError("There is no circuit to keep yet. Wait until it is found.")
    require_value(snapshot.contrast, MISSING_CONTRAST)
    isolated = isolate_nodes(snapshot, get_members(snapshot))
    rerun = selection.rerun_and_follow(snapshot.replace_fields(state=isolated.state))
    return replace(rerun, caption=isolated.caption)


def is_isolated(snapshot: Snapshot) -> bool:
    return get_isolation(snapshot) is not None


@lru_cache(8)
def _read_nodes(snapshot: Snapshot, cursor: str) -> tuple[Node, ...]:
    ends = traces.read_endpoints(snapshot, cursor)
    return tuple(dict.fromkeys(end for end in ends if end and is_circuit_node(end)))


def _store_nodes(snapshot: Snapshot, state: State, included: tuple[Node, ...], excluded: tuple[Node, ...]) -> State:
    state = traces.store_endpoints(snapshot, state, "circuit", included)
    return traces.store_endpoints(snapshot, state, "beside the circuit", excluded)
