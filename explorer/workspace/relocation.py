"""Carrying interventions into another branch: which ones, and at which token indices."""

from difflib import SequenceMatcher

from explorer.core.alignment import count_common_prefix
from explorer.core.runs import Intervention, Interventions, Patch, TokenIds, merge_interventions
from explorer.core.targets import AttentionEdge, InterventionTarget, Node, Path, TokenSpan
from explorer.core.units import Kind
from explorer.workspace.records import CircuitIsolation, Relocation, State
from explorer.workspace.snapshot import Snapshot


def create_relocation(snapshot: Snapshot, carried: Interventions, *, is_prefix_only: bool = False) -> Relocation | None:
    """Return the interventions that are not in `carried`, with the ids that number them."""
    moved = tuple(item for item in get_manual_interventions(snapshot) if item not in carried)
    if not moved or snapshot.decision is None:
        return None
    thread = snapshot.conversation.threads[snapshot.decision.thread]
    return Relocation(thread.ids, moved, is_prefix_only)


def apply_relocation(snapshot: Snapshot, state: State) -> State:
    """Once the edited decision is known, restore interventions on unchanged tokens."""
    pending, decision = state.current.relocation, snapshot.decision
    if pending is None or decision is None:
        return state
    old, new = pending.ids, snapshot.conversation.threads[decision.thread].ids
    if pending.is_prefix_only:
        old = new = old[: count_common_prefix(old, new)]
    positions = _match_tokens(old, new)
    restored = (
        item.replace_fields(target=target)
        for item in pending.interventions
        if (target := _renumber_target(item.target, positions))
    )
    interventions = merge_interventions(state.current.interventions, restored, len(decision.ids))
    return state.update_current(interventions=interventions, relocation=None)


def get_isolation(snapshot: Snapshot) -> CircuitIsolation | None:
    isolation, decision = snapshot.current.kept, snapshot.decision
    is_current = isolation and decision and isolation.ids == decision.ids
    return isolation if is_current and any(map(is_head_patch, snapshot.interventions)) else None


def get_manual_interventions(snapshot: Snapshot) -> Interventions:
    """Return the interventions that circuit isolation did not generate."""
    if (isolation := get_isolation(snapshot)) is None:
        return snapshot.interventions
    others = (item for item in snapshot.interventions if not is_head_patch(item))
    return merge_interventions(isolation.displaced, others, len(isolation.ids))


def is_head_patch(intervention: Intervention) -> bool:
    target = intervention.target
    is_head = isinstance(target, Node) and target.unit.kind is Kind.HEAD
    return is_head and intervention.change == Patch()


def _match_tokens(old: TokenIds, new: TokenIds) -> dict[int, int]:
    """Return the new position of each old token that remains."""
    tail = count_common_prefix(old[::-1], new[::-1])
    old_stop, new_stop = len(old) - tail, len(new) - tail
    head = count_common_prefix(old[:old_stop], new[:new_stop])
    matcher = SequenceMatcher(None, old[head:old_stop], new[head:new_stop], autojunk=False)
    blocks = [(head + a, head + b, size) for a, b, size in matcher.get_matching_blocks()]
    blocks += [(0, 0, head), (old_stop, new_stop, tail)]
    return {a + offset: b + offset for a, b, size in blocks for offset in range(size)}


def _renumber_target(target: InterventionTarget, positions: dict[int, int]) -> InterventionTarget | None:
    """Return None if the edit changed any token that `target` names."""
    match target:
        case TokenSpan():
            return _renumber_span(target, positions)
        case Node():
            return _renumber_node(target, positions)
        case AttentionEdge(heads, tokens):
            span = _renumber_span(tokens, positions)
            return span and AttentionEdge(heads, span)
        case Path(sender, receiver):
            start, end = _renumber_node(sender, positions), receiver
            if receiver is not None and (end := _renumber_node(receiver, positions)) is None:
                return None
            return start and Path(start, end)
    return target


def _renumber_node(node: Node, positions: dict[int, int]) -> Node | None:
    if not isinstance(node.scope, TokenSpan):
        return node
    span = _renumber_span(node.scope, positions)
    return span and Node(node.unit, span)


def _renumber_span(span: TokenSpan, positions: dict[int, int]) -> TokenSpan | None:
    shift = positions.get(span.first, 0) - span.first
    is_intact = all(positions.get(index) == index + shift for index in span.positions)
    return TokenSpan(span.first + shift, span.last + shift) if is_intact else None
