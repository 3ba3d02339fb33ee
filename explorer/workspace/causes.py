"""Actions on a decision's cause: opening the conversation without it, and using that as the contrast."""

from functools import partial

from explorer.analysis.why.analysis import build_cause_contrast, describe_parts, get_explanation, require_target
from explorer.analysis.why.records import Cause
from explorer.analysis.why.reduction import Reduction, ReductionQuery
from explorer.core.conversation import ArgumentSelector, Decision
from explorer.errors import require_value
from explorer.workspace import conversations
from explorer.workspace.records import ActionResult, CauseRemoval, Job
from explorer.workspace.snapshot import Snapshot


def get_first_cause(snapshot: Snapshot) -> Cause | None:
    result = get_explanation(snapshot)
    return result.causes[0] if result and result.causes else None


def get_cause_removal(snapshot: Snapshot) -> CauseRemoval | None:
    """Return what the current branch lacks, if it is at the decision whose cause was removed."""
    removal, decision = snapshot.branch.removal, snapshot.decision
    return removal if removal and decision and decision.ids == removal.ids else None


def remove_cause(snapshot: Snapshot, cause: Cause) -> ActionResult:
    decision, conversation = require_value(snapshot.decision), snapshot.conversation
    thread = conversation.threads[decision.thread]
    stop = thread.spans[conversation.find_message_index(decision.thread, decision.position)].stop
    query = ReductionQuery(require_target(snapshot), cause, thread.ids[decision.position : stop + 1])
    return ActionResult(snapshot.state, jobs=(Job(query, partial(_open_reduction, original=decision, cause=cause)),))


def use_cause_as_contrast(snapshot: Snapshot, cause: Cause) -> ActionResult:
    state = snapshot.state.push_history(cause_contrast=build_cause_contrast(snapshot, cause), contrast=())
    return ActionResult(state, f"contrast: without {describe_parts(cause.parts, 40)}")


def adopt_cause_contrast(snapshot: Snapshot) -> Snapshot:
    """Return `snapshot` with a cause as its contrast, if one is called for.

    From the conversation without a cause, that goes back to the original. Elsewhere it applies only
    where there is no contrast. Typed contrast prompts always stay.
    """
    if (removal := get_cause_removal(snapshot)) and not snapshot.contrast_prompts:
        focus = {"decision": removal.decision, "argument": removal.argument, "cause_contrast": removal.contrast}
        state = snapshot.state.push_history(
            branch=snapshot.branch.parent or 0, gap_before_edit=None, interventions=(), **focus
        )
        return snapshot.replace_fields(state=state)
    if snapshot.contrast is None and (cause := get_first_cause(snapshot)):
        return snapshot.replace_fields(state=use_cause_as_contrast(snapshot, cause).state)
    return snapshot


def _open_reduction(snapshot: Snapshot, reduction: Reduction, original: Decision, cause: Cause) -> ActionResult | None:
    if snapshot.decision != original:
        return None
    conversation, decision, current = reduction.conversation, reduction.decision, snapshot.current
    locations = [(other.thread, other.position) for other in conversation.decisions]
    after = max(0, sum(location <= (decision.thread, decision.position) for location in locations) - 1)
    same = (
        n
        for n, other in enumerate(conversation.decisions)
        if (other.ids, other.options) == (decision.ids, decision.options)
    )
    index, selector = next(same, None), None
    if decision.argument and conversation.decisions:  # so that it follows later edits
        index, selector = after, ArgumentSelector(decision.argument.name, None if decision.is_span else decision.pair)
    caption = f"without {describe_parts(cause.parts, 40)}"
    focus = {"decision": decision if index is None else index, "argument": selector}
    gap = snapshot.baseline and snapshot.baseline.gap
    result = conversations.start_branch(snapshot, conversation, caption, 0, gap_before_edit=gap, **focus)
    contrast = build_cause_contrast(snapshot, cause)
    removal = CauseRemoval(cause, reduction.omissions, decision.ids, contrast, current.decision, current.argument)
    branches, number = list(result.state.branches), result.state.current.branch
    branches[number] = branches[number].replace_fields(
        before=original, after=after, removal=removal, parent=current.branch
    )
    # Pane 1 shows where the first part stood.
    omission, spans = reduction.omissions[0], conversation.threads[decision.thread].spans
    span = spans[omission.message]
    token = max(span.start, min(omission.position or 0, span.stop - 1))
    state = result.state.replace_fields(branches=tuple(branches), cursor_decision=None)
    return ActionResult(state.update_display(cursors={"token": (decision.thread, token)}), caption)
