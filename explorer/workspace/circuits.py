"""Circuit isolation: every head outside the circuit is patched at every token."""

from explorer.analysis.circuit.analysis import CircuitAnalysis
from explorer.analysis.circuit.queries import iter_complement, make_patches
from explorer.core.runs import Patch, merge_interventions
from explorer.core.targets import Node
from explorer.workspace.records import ActionResult, CircuitIsolation
from explorer.workspace.relocation import get_isolation, get_manual_interventions, is_head_patch
from explorer.workspace.snapshot import Snapshot


def build_circuit_analysis(snapshot: Snapshot, nodes: tuple[Node, ...] | None) -> CircuitAnalysis:
    """Return the analysis of `nodes`, by default the isolated ones, with every head active."""
    if (isolation := get_isolation(snapshot)) is None:
        return CircuitAnalysis(nodes)
    state = snapshot.state.update_current(interventions=get_manual_interventions(snapshot))
    run = snapshot.replace_fields(state=state).run
    return CircuitAnalysis(isolation.nodes if nodes is None else nodes, run)


def isolate_nodes(snapshot: Snapshot, nodes: tuple[Node, ...]) -> ActionResult:
    manual, ids = get_manual_interventions(snapshot), snapshot.baseline_run.ids
    patches = make_patches(tuple(iter_complement(nodes, snapshot.layout, len(ids))), Patch())
    combined = merge_interventions(manual, patches, len(ids))
    displaced = tuple(item for item in manual if item not in combined or is_head_patch(item))
    state = snapshot.state.push_history(interventions=combined, kept=CircuitIsolation(ids, nodes, displaced))
    isolated = snapshot.replace_fields(state=state)
    query = build_circuit_analysis(isolated, nodes).build_query(isolated)
    return ActionResult(state.update_current(circuit=query), "keep only the circuit")
