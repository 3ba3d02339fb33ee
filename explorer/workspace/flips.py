"""Starting a flip search, and applying the interventions that it finds."""

from functools import partial

from explorer.analysis.flip import FlipQuery, FlipResult, describe_flip
from explorer.core.runs import Patch
from explorer.errors import Advice
from explorer.workspace.interventions import add_interventions
from explorer.workspace.records import ActionResult, Job
from explorer.workspace.snapshot import Snapshot

STALE_RESULT = f" That was before your last change; {Advice.UNDO}"


def start_flip_search(snapshot: Snapshot, query: FlipQuery) -> ActionResult:
    caption = f"search for a flip by {'patching' if isinstance(query.change, Patch) else 'zeroing'}"
    return ActionResult(snapshot.state, caption, jobs=(Job(query, partial(on_flip_result, query=query)),))


def on_flip_result(snapshot: Snapshot, flip: FlipResult, query: FlipQuery) -> ActionResult:
    """Apply the interventions of `flip`, but only if the run of `query` is still current."""
    text = describe_flip(flip)
    has_contrast = not isinstance(query.change, Patch) or query.change == Patch(snapshot.contrast)
    if snapshot.run != query.run or snapshot.scored != query.scored or not has_contrast:
        return ActionResult(snapshot.state, message=f"{text} Not applied.{STALE_RESULT}")
    if not flip.flipped:
        return ActionResult(snapshot.state, message=text)
    interventions = (e.replace_fields(change=Patch()) if isinstance(e.change, Patch) else e for e in flip.interventions)
    result = add_interventions(snapshot, interventions)
    state = result.state.update_current(flip=query)
    return ActionResult(state, f"flip with {result.caption}", message=text)
