"""The `why` action: open the conversation without the cause, once that is confirmed."""

from functools import partial

from explorer.analysis.why.analysis import get_explanation, get_target
from explorer.analysis.why.queries import WhyQuery
from explorer.analysis.why.records import Explanation
from explorer.workspace import causes
from explorer.workspace.records import ActionResult, Job
from explorer.workspace.snapshot import Snapshot


def open_cause(snapshot: Snapshot) -> ActionResult:
    """Remove the cause, searching for it first if need be. Where there is none to remove, show the words view."""
    target, result = get_target(snapshot), get_explanation(snapshot)
    if target and not (snapshot.interventions or snapshot.recorded or causes.get_cause_removal(snapshot)):
        if cause := causes.get_first_cause(snapshot):
            return causes.remove_cause(snapshot, cause)
        if result is None or result.verdict == "incomplete":
            query = WhyQuery(target, is_first_only=True)
            return ActionResult(snapshot.state, jobs=(Job(query, partial(_on_cause_found, query=query)),))
    return ActionResult(snapshot.state.set_view("conversation", "words"), "conversation: words", "view conversation")


def _on_cause_found(snapshot: Snapshot, result: Explanation, query: WhyQuery) -> ActionResult | None:
    return open_cause(snapshot) if get_target(snapshot) == query.target and not snapshot.interventions else None
