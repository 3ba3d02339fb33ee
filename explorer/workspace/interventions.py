"""Actions on the interventions, and undo."""

from collections.abc import Iterable

from explorer.analysis.contrast import describe_missing_contrast
from explorer.core.runs import ZERO, Change, Intervention, Patch, Scale, check_change, merge_interventions
from explorer.core.targets import InterventionTarget, Node, Scope
from explorer.datasets.scenarios import MAX_CONTRAST_PROMPTS
from explorer.errors import UserError
from explorer.workspace.records import ActionResult, State
from explorer.workspace.relocation import apply_relocation
from explorer.workspace.snapshot import Snapshot


def create_intervention(target: InterventionTarget, change: Change) -> Intervention:
    check_change(target, change)
    return Intervention(target, change)


def add_interventions(snapshot: Snapshot, interventions: Iterable[Intervention]) -> ActionResult:
    added, length = tuple(interventions), len(snapshot.baseline_run.ids)
    for item in added:
        create_intervention(item.target, item.change).target.validate_target(snapshot.layout, length)
        snapshot.resolve_quote(item)
        if item.lacks_contrast and not snapshot.contrast:
            raise UserError(describe_missing_contrast(item))
    combined = merge_interventions(snapshot.interventions, added, length)
    return ActionResult(snapshot.state.push_history(interventions=combined), ", ".join(map(str, added)))


def resolve_pending(snapshot: Snapshot) -> State:
    """Return the state with the updates to its interventions that waited for a result.

    New steering gets its direction, which fixes its vector for all later questions, and
    interventions are relocated into an edited conversation.
    """
    state, bound = snapshot.state, tuple(map(snapshot.bind_steering, snapshot.interventions))
    if bound != snapshot.interventions:
        state = state.update_current(interventions=bound)
    return apply_relocation(snapshot, state)


def apply_change(snapshot: Snapshot, target: InterventionTarget, change: Change) -> ActionResult:
    """Apply `change` to `target`, which the user selected on screen.

    A unit's table row follows the current scope and has at most one intervention.
    """
    active = find_intervention(snapshot, target)
    if isinstance(target, Node) and target.scope == "decision" and change != Patch():
        target = Node(target.unit, snapshot.scope)
    others = tuple(item for item in snapshot.interventions if item != active or item.is_steering)
    cleared = snapshot.replace_fields(state=snapshot.state.update_current(interventions=others))
    result = add_interventions(cleared, [Intervention(target, change)])
    return ActionResult(snapshot.state.push_history(interventions=result.state.current.interventions), result.caption)


def toggle_ablation(snapshot: Snapshot, target: InterventionTarget) -> ActionResult:
    active = find_intervention(snapshot, target)
    return apply_change(snapshot, target, ZERO) if active is None else remove_intervention(snapshot, active, target)


def remove_intervention(snapshot: Snapshot, active: Intervention, target: InterventionTarget) -> ActionResult:
    others = tuple(item for item in snapshot.interventions if item != active)
    return ActionResult(snapshot.state.push_history(interventions=others), f"restore {target}")


def toggle_patch(snapshot: Snapshot, target: InterventionTarget) -> ActionResult:
    active = find_intervention(snapshot, target)
    if active and active.change == Patch():
        return toggle_ablation(snapshot, target)
    return apply_change(snapshot, target, Patch())


def find_intervention(snapshot: Snapshot, target: InterventionTarget) -> Intervention | None:
    if isinstance(target, Node) and target.scope == "decision":
        return snapshot.find_unit_intervention(target.unit)
    return next((item for item in snapshot.interventions if item.target == target), None)


def clear_interventions(snapshot: Snapshot) -> ActionResult | None:
    if not snapshot.interventions:
        return None
    return ActionResult(snapshot.state.push_history(interventions=(), kept=None), "clear")


def switch_scope(snapshot: Snapshot) -> ActionResult:
    """Toggle the scope between "decision" and "all".

    Zeroed and scaled units follow it. Patches, steering and interventions on explicit tokens do
    not.
    """
    scope: Scope = "all" if snapshot.scope == "decision" else "decision"

    def apply_scope(item: Intervention) -> Intervention:
        target = item.target
        if isinstance(target, Node) and isinstance(target.scope, str) and type(item.change) is Scale:
            return item.replace_fields(target=Node(target.unit, scope))
        return item

    interventions = merge_interventions((), map(apply_scope, snapshot.interventions), len(snapshot.pieces))
    return ActionResult(snapshot.state.push_history(scope=scope, interventions=interventions), f"scope: {scope}")


def check_contrast(prompts: tuple[str, ...]) -> tuple[str, ...]:
    if len(prompts) > MAX_CONTRAST_PROMPTS or not all(prompt.strip() for prompt in prompts):
        raise UserError(f"Give at most {MAX_CONTRAST_PROMPTS} contrast prompts, none of them empty.")
    return prompts


def set_contrast(snapshot: Snapshot, prompts: tuple[str, ...]) -> ActionResult:
    """Use `prompts` as the contrast. Empty `prompts` restores the scenario's."""
    caption = f"contrast with: {' | '.join(prompts) or 'the scenario'}"
    return ActionResult(snapshot.state.push_history(contrast=check_contrast(prompts)), caption)


def undo_action(snapshot: Snapshot) -> ActionResult:
    return ActionResult(snapshot.state.undo_change(), "undo")


def redo_action(snapshot: Snapshot) -> ActionResult:
    return ActionResult(snapshot.state.redo_change(), "redo")
