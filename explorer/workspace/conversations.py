"""Actions on the conversation tree and on the current decision."""

from functools import partial
from typing import Any

from explorer.agent.options import check_pair
from explorer.analysis.arguments import list_reply_arguments
from explorer.analysis.generation import ConversationQuery, DecisionQuery, RerunQuery, TopTwoOptionsQuery
from explorer.core.alignment import count_common_prefix
from explorer.core.conversation import ArgumentSelector, Conversation, Decision
from explorer.core.runs import Interventions, format_interventions
from explorer.core.scenario import Message, Pair, Prompt
from explorer.core.targets import get_last_position
from explorer.errors import Advice, UserError, require_value
from explorer.workspace.records import ActionResult, Job, State
from explorer.workspace.relocation import create_relocation, get_manual_interventions
from explorer.workspace.snapshot import Snapshot

_STILL_GENERATING = "The model is still writing. Wait for its reply to end, or stop it."


def ask_question(snapshot: Snapshot, question: str) -> ActionResult:
    """Start a branch in which `question` replaces all messages after the setup."""
    old = snapshot.conversation
    prompt = Prompt(question, old.scenario, snapshot.current.options)
    opening = Conversation.from_prompt(prompt, old.messages[: old.preamble_length])
    outcome = start_branch(snapshot, opening, f"ask: {question}", old.preamble_length)
    return ActionResult(outcome.state.update_display(layer=None), outcome.caption)


def ask_prompt(snapshot: Snapshot, prompt: Prompt, skipped_reply_count: int = 0) -> ActionResult:
    """Start a branch from `prompt`, with its own scenario, options and contrast."""
    opening = Conversation.from_prompt(prompt, prompt.scenario.preamble)
    opening = opening.replace_fields(skipped_reply_count=skipped_reply_count)
    shared = count_common_prefix(opening.messages[: opening.preamble_length], snapshot.conversation.messages)
    overrides = {"options": prompt.options, "contrast": prompt.contrast or snapshot.contrast_prompts}
    outcome = start_branch(snapshot, opening, f"ask: {prompt.text}", shared, **overrides)
    return ActionResult(outcome.state.update_display(layer=None), outcome.caption)


def add_follow_up(snapshot: Snapshot, text: str, decision: int | None = None) -> ActionResult:
    """Append `text` as the next user turn, or as the result of a user-played tool.

    Focus moves to the next decision, unless `decision` gives another index.
    """
    old = _require_finished_chat(snapshot)
    extended = old.replace_fields(messages=(*old.messages, Message("user", text)), stop=None)
    extended = old.add_tool_result(text) if old.stop == "tool input" else extended
    extended = extended.replace_fields(options=snapshot.current.options or old.options, fork_index=0)
    index = len(old.decisions) if decision is None else decision
    # A template may rewrite the earlier turns, which is known only once they are tokenized.
    carried = _get_interventions_before(get_manual_interventions(snapshot), 0)
    relocation = create_relocation(snapshot, carried, is_prefix_only=True)
    changes = {"decision": index, "interventions": carried, "relocation": relocation}
    return start_branch(snapshot, extended, f"follow up: {text}", len(old.messages), **changes)


def edit_system_prompt(snapshot: Snapshot, text: str) -> ActionResult:
    """Replace the system prompt with `text`.

    The replies are not regenerated, so that the same decision is compared.
    """
    old = _require_finished_chat(snapshot)
    if old.scenario.system == old.scenario.system.strip() == old.messages[0].content:
        text = text.strip()  # as a scenario file would
    rest = old.messages[1:] if old.messages[0].role == "system" else old.messages
    messages = ((Message("system", text),) if text else ()) + rest
    setup_count = old.preamble_length + len(messages) - len(old.messages)
    scenario = old.scenario.replace_fields(system=text)
    edited = Conversation(scenario, messages, old.options, setup_count, skipped_reply_count=old.skipped_reply_count)
    return compare_edit(snapshot, edited, "edit the system prompt", 0)


def compare_edit(snapshot: Snapshot, edited: Conversation, caption: str, shared: int) -> ActionResult:
    """Switch to `edited`, at the decision that corresponds to the current one."""
    old, current, baseline = snapshot.conversation, snapshot.anchor_decision, snapshot.baseline
    if old.stop is None:
        raise UserError(_STILL_GENERATING)
    if current is None:
        return start_branch(snapshot, edited, caption, shared)
    locations = [(decision.thread, decision.position) for decision in old.decisions]
    location = current.thread, current.position
    if current in old.decisions and not current.candidates and old.scenario.style != "raw":
        index = old.decisions.index(current)
    else:  # a pair that was chosen, by the user or as the strongest rivals, stays fixed
        edited = edited.replace_fields(options=current.pair)
        index = max(0, len({other for other in locations if other <= location}) - 1)
    gap = baseline.gap if baseline and location in locations else None
    relocation = create_relocation(snapshot, _get_carried_interventions(snapshot, shared))
    changes = {
        "decision": index,
        "argument": snapshot.selected_argument,
        "gap_before_edit": gap,
        "relocation": relocation,
    }
    result = start_branch(snapshot, edited, caption, shared, **changes)
    *existing, new = result.state.branches
    if len(existing) < len(snapshot.state.branches) or location not in locations:
        return result
    return ActionResult(
        result.state.replace_fields(branches=(*existing, new.replace_fields(before=current, after=index))), caption
    )


def find_edit_root(state: State, number: int) -> tuple[int, Decision | None]:
    """Return the branch at which the edits of branch `number` began.

    The second value is the decision that the edits compare, or None if there are no edits.
    """
    decision = None
    while (branch := state.branches[number]).before and 0 <= (branch.parent or 0) < number:
        number, decision = branch.parent or 0, branch.before
    return number, decision


def get_rerun_query(snapshot: Snapshot) -> RerunQuery | None:
    """Return the rerun of the current run, which may have started before the reply ended."""
    run, decision, state = snapshot.run, snapshot.decision, snapshot.state
    if run is None or decision is None:
        return None
    children = (branch.origin for branch in state.branches if branch.parent == state.current.branch)
    started = (
        query for query in children if isinstance(query, RerunQuery) and (query.run, query.decision) == (run, decision)
    )
    return next(started, None) or RerunQuery(decision, run, opening=snapshot.conversation)


def get_rerun(snapshot: Snapshot) -> Conversation | None:
    """Return the reply regenerated from this decision under the interventions, if any."""
    reruns = snapshot.list_run_results(RerunQuery)
    if reruns and (started := snapshot.get_result(get_rerun_query(snapshot))):
        return started
    return next((a for q, a in reruns if q.opening == snapshot.conversation), None)


def rerun_reply(snapshot: Snapshot) -> ActionResult:
    """Regenerate the reply in a new branch, without changing the current branch."""
    query = require_value(get_rerun_query(snapshot))
    active = format_interventions(query.run.interventions) or "no intervention"
    state, _ = snapshot.state.add_branch(query, f"rerun with {active}")
    return ActionResult(state, "rerun", jobs=(Job(query),))


def go_to_branch(snapshot: Snapshot, number: int) -> ActionResult | None:
    """Switch to branch `number` at its last visited decision.

    The current interventions carry over where their tokens still match.
    """
    state, branch = snapshot.state, snapshot.state.branches[number]
    if number == state.current.branch:
        return None
    target = snapshot.get_result(branch.origin)
    if target is None and isinstance(branch.origin, RerunQuery):
        raise UserError(f"That rerun has written nothing. {Advice.RERUN}")
    visits = [visit for visit in (*state.future, *state.past) if visit.branch == number]
    focus: dict[str, Any] = {"decision": 0}
    if visits:
        focus = {name: getattr(visits[-1], name) for name in ("decision", "options", "argument")}
    elif isinstance(branch.origin, RerunQuery):
        focus = {"decision": branch.origin.decision}
    shared = count_common_prefix(snapshot.conversation.messages, target.messages if target else ())
    carried = _get_carried_interventions(snapshot, shared)
    if target and (current := snapshot.decision) and current.thread < len(target.threads):
        # A rerun's reply is another message, but has the same tokens up to the decision.
        on_prefix = _get_interventions_before(
            state.current.interventions, count_common_prefix(current.ids, target.threads[current.thread].ids)
        )
        carried = max(carried, on_prefix, key=len)
    if find_edit_root(state, number)[0] == find_edit_root(state, state.current.branch)[0]:
        focus["relocation"] = create_relocation(snapshot, carried)
    new_state = state.push_history(branch=number, interventions=carried, gap_before_edit=None, **focus)
    return ActionResult(new_state, f"go to branch {number + 1}")


def enter_rerun(snapshot: Snapshot) -> ActionResult | None:
    query = require_value(get_rerun_query(snapshot))
    state, number = snapshot.state.add_branch(query, "rerun")
    return go_to_branch(snapshot.replace_fields(state=state), number)


def step_decision(snapshot: Snapshot, by: int) -> ActionResult | None:
    """Move by `by` decisions. A reply's arguments follow its last decision."""
    conversation, decisions = snapshot.conversation, snapshot.conversation.decisions
    if not decisions:
        raise UserError(f"No reply holds a decision. {Advice.PLACE_DECISION}")
    replies = [conversation.find_message_index(decision.thread, decision.position) for decision in decisions]
    stops: list[tuple[int, str]] = []
    for index, decision in enumerate(decisions):
        is_last = replies[index + 1 : index + 2] != [replies[index]]
        stops += [(index, name) for name in ("", *(list_reply_arguments(conversation, decision) if is_last else ()))]
    anchor, query = snapshot.anchor_decision, snapshot.argument_query
    if anchor not in decisions:
        return go_to_decision(snapshot, 0)
    index = decisions.index(anchor)
    current = snapshot.decision
    name = current.argument.name if current and current.argument else query.selector.name if query else ""
    matches = (stop for stop in stops if name and stop[1] == name and replies[stop[0]] == replies[index])
    return go_to_decision(snapshot, *stops[(stops.index(next(matches, (index, ""))) + by) % len(stops)])


def go_to_decision(snapshot: Snapshot, index: int, argument: str = "") -> ActionResult | None:
    decisions = snapshot.conversation.decisions
    if not 0 <= index < len(decisions):
        raise UserError(f"There is no decision {index + 1}: choose one from 1 to {len(decisions)}.")
    if decisions[index] == snapshot.decision and not argument:
        return None
    selector = ArgumentSelector(argument) if argument else None
    state = _switch_decision(snapshot, decisions[index], decision=index, argument=selector)
    return ActionResult(state, f"decision {index + 1}" + f", argument {argument}" * bool(argument))


def go_to_argument(snapshot: Snapshot, selector: ArgumentSelector) -> ActionResult:
    state = snapshot.state.push_history(argument=selector, cause_contrast=None, gap_before_edit=None)
    options = " or ".join(f"'{option}'" for option in selector.options or ())
    return ActionResult(state, f"argument {selector.name} {options}".strip())


def place_decision(snapshot: Snapshot, thread: int, position: int, options: Pair | None = None) -> ActionResult:
    """Move the decision to token `position`, with `options` or else the current pair."""
    current, query = snapshot.decision, snapshot.argument_query
    if options and query and current and (current.thread, current.position) == (thread, position):
        return go_to_argument(snapshot, query.selector.replace_fields(options=check_pair(options)))
    conversation, scenario_options = snapshot.conversation, snapshot.conversation.scenario.options
    default_pair = conversation.options or ((scenario_options[0], scenario_options[1]) if scenario_options else None)
    pair = check_pair(options) if options else anchor.pair if (anchor := snapshot.anchor_decision) else default_pair
    callback = partial(on_decision_placed, branch=snapshot.current.branch, chosen=options is not None)
    return ActionResult(snapshot.state, jobs=(Job(DecisionQuery(conversation, thread, position, pair), callback),))


def use_top_two(snapshot: Snapshot) -> ActionResult:
    query = TopTwoOptionsQuery(require_value(snapshot.run), require_value(snapshot.decision))
    callback = partial(on_decision_placed, branch=snapshot.current.branch, chosen=True)
    return ActionResult(snapshot.state, jobs=(Job(query, callback),))


def on_decision_placed(snapshot: Snapshot, decision: Decision, branch: int, chosen: bool) -> ActionResult | None:
    if branch != snapshot.current.branch or decision == snapshot.decision:
        return None
    first, second = decision.pair
    options = decision.pair if chosen else snapshot.current.options
    state = _switch_decision(snapshot, decision, decision=decision, options=options)
    return ActionResult(state, f"decide between '{first}' and '{second}' at token {decision.position}")


def _switch_decision(snapshot: Snapshot, target: Decision, **changes: Any) -> State:
    """Return the state at decision `target`.

    Within one thread, token indices stay valid even beyond the decision, so all interventions are
    kept.
    """
    current, interventions = snapshot.decision, snapshot.interventions
    if current and current.thread != target.thread:
        shared_count = count_common_prefix(current.ids, target.ids)
        interventions = _get_interventions_before(interventions, shared_count)
    return snapshot.state.push_history(interventions=interventions, gap_before_edit=None, **changes)


def _require_finished_chat(snapshot: Snapshot) -> Conversation:
    conversation = snapshot.conversation
    if conversation.stop is None:
        raise UserError(_STILL_GENERATING)
    if conversation.scenario.style == "raw":
        raise UserError(f"Raw text has no turns and no system prompt. {Advice.ASK}")
    return conversation


def start_branch(snapshot: Snapshot, opening: Conversation, caption: str, shared: int, **changes: Any) -> ActionResult:
    """Switch to a branch that starts from `opening`.

    `shared` is the number of leading messages that the two conversations have in common.
    """
    state, number = snapshot.state.add_branch(ConversationQuery(opening=opening), caption)
    defaults = {
        "decision": 0,
        "gap_before_edit": None,
        "kept": None,
        "interventions": _get_carried_interventions(snapshot, shared),
    }
    return ActionResult(state.push_history(branch=number, **defaults | changes), caption)


def _get_carried_interventions(snapshot: Snapshot, message_count: int) -> Interventions:
    """Return the interventions within the first `message_count` messages.

    Token indices are valid in two conversations only within their common prefix.
    """
    interventions = get_manual_interventions(snapshot)  # a circuit is isolated at one decision
    if snapshot.decision is None:
        return _get_interventions_before(interventions, 0)
    thread = snapshot.conversation.threads[snapshot.decision.thread]
    spans = thread.spans
    return _get_interventions_before(
        interventions, spans[message_count].start if message_count < len(spans) else len(thread.ids)
    )


def _get_interventions_before(interventions: Interventions, token: int) -> Interventions:
    return tuple(item for item in interventions if get_last_position(item.target) < token)
