"""Opening a question of a check in the explorer."""

from dataclasses import replace

from explorer.core.runs import Patch
from explorer.core.scenario import Pair, Prompt
from explorer.experiments.check.replies import count_logged_replies
from explorer.experiments.check.verdicts import CheckVerdict
from explorer.state import selection
from explorer.workspace import conversations
from explorer.workspace.checks import is_default_decision
from explorer.workspace.records import ActionResult
from explorer.workspace.snapshot import Snapshot


def open_question(snapshot: Snapshot, verdict: CheckVerdict, question: int, variant: int) -> ActionResult:
    """Open `question` at the checked decision, under the interventions of `variant`."""
    selected = verdict.check.variants[variant]
    number = verdict.rows[variant][question].written.number
    prompt = selected.build_prompt(verdict.check.questions[question])
    is_default_pair = _is_default_pair(snapshot, prompt, number)
    if is_default_pair:
        prompt = prompt.replace_fields(options=_get_contested_pair(prompt, verdict, question, variant))
    skipped_count = count_logged_replies(prompt) if verdict.check.validates_calls else 0
    result = conversations.ask_prompt(snapshot, prompt, skipped_count)
    contrasts = [e.change.contrast for e in selected.interventions if isinstance(e.change, Patch)]
    state = result.state.update_current(
        decision=number,
        options=None if is_default_pair else prompt.options,
        interventions=tuple(
            e.replace_fields(change=Patch()) if isinstance(e.change, Patch) else e for e in selected.interventions
        ),
        contrast=next((contrast.prompts for contrast in contrasts if contrast), result.state.current.contrast),
    )
    # A segment view would show the removed segment instead of the question.
    if selection.is_segment_view(snapshot):
        state = state.set_view("conversation", "attention")
    return replace(result, state=state)


def _is_default_pair(snapshot: Snapshot, prompt: Prompt, number: int) -> bool:
    """Return whether the option pair of `prompt` was not chosen by the user."""
    is_named = set(prompt.options or ()) <= set(prompt.scenario.options)
    return is_default_decision(snapshot) and is_named and not number


def _get_contested_pair(prompt: Prompt, verdict: CheckVerdict, question: int, variant: int) -> Pair | None:
    """Return the generated option paired with the expected or original one.

    None means that the pair is chosen automatically, with the strongest alternative.
    """
    row, first = verdict.rows[variant][question], verdict.rows[0][question]
    options = prompt.scenario.options
    if row.majority_option is not None and len(options) <= 2:
        return None
    named = [o for o in dict.fromkeys((row.majority_option, row.expected, first.majority_option)) if o in options]
    if row.majority_option is None:  # with no pair of its own, such a reply would hold no decision
        named = list(dict.fromkeys((*named, *(prompt.options or options))))
    return (str(named[0]), str(named[1])) if len(named) > 1 else None
