"""Building a `CheckQuery` from a snapshot, and reading its verdicts."""

from textwrap import shorten

from explorer.agent.parsing.segments import walk_segments
from explorer.analysis.contrast import get_preamble
from explorer.analysis.words import removals
from explorer.core.checks import UNSET_SCENARIO, Variant
from explorer.core.conversation import Conversation
from explorer.core.runs import format_interventions
from explorer.core.scenario import Message, Prompt, Scenario
from explorer.datasets.prompts import PromptFile, PromptSet, get_scenario_prompts
from explorer.errors import Advice, UserError, require_value
from explorer.experiments.check.analysis import CheckAnalysis, get_verdict
from explorer.experiments.check.queries import CheckQuery
from explorer.experiments.check.questions import detach_scenario, record_omissions, validate_labels, validate_size
from explorer.experiments.check.replies import count_preceding_replies, get_max_position
from explorer.experiments.check.verdicts import CheckVerdict, evaluate_check
from explorer.workspace.snapshot import Snapshot


def list_verdicts(snapshot: Snapshot) -> list[CheckVerdict]:
    """Return the verdicts of the latest check and then of its blame, if complete."""
    return list(filter(None, (get_verdict(snapshot, check) for check in snapshot.state.checks)))


def get_check_analysis(snapshot: Snapshot) -> CheckAnalysis:
    check = next(iter(snapshot.state.checks), None)
    return CheckAnalysis(check, check is not None and is_check_current(snapshot, check))


def get_partial_blame(snapshot: Snapshot) -> CheckVerdict | None:
    plan = next(iter(snapshot.state.checks[1:]), None)
    result = snapshot.get_result(plan)
    return evaluate_check(plan.restrict_to_result(result), result) if plan and result else None


def has_questions(snapshot: Snapshot) -> bool:
    state, scenario = snapshot.state, snapshot.conversation.scenario
    return bool(state.checks or state.study or scenario.study or scenario.contrast)


def read_questions(snapshot: Snapshot, file: PromptFile) -> PromptSet:
    """Read `file` as replacements for the current question, in the same style."""
    scenario = snapshot.conversation.scenario
    if scenario.style == "raw":
        return file.read_prompts(scenario, require_value(snapshot.decision).pair, "raw")
    return file.read_prompts(scenario, None, "chat")


def build_check(snapshot: Snapshot, prompt_set: PromptSet | None = None) -> CheckQuery:
    """Return a check of the current decision on `prompt_set`.

    If `prompt_set` is None, use the most recently used questions.
    """
    conversation, decision = snapshot.conversation, require_value(snapshot.decision)
    locations = [(each.thread, each.position) for each in conversation.decisions]
    if (decision.thread, decision.position) not in locations:
        raise UserError(
            "This decision was placed on a token, so other questions have none like it. " + Advice.NEXT_DECISION
        )
    found = build_variants(snapshot)
    questions = _select_questions(snapshot, prompt_set, found)
    if len({frozenset(each.options or ()) for each in questions}) == 1:  # none has its own
        questions = tuple(each.replace_fields(options=decision.pair) for each in questions)
    else:
        questions = tuple(each.replace_fields(options=each.options or decision.pair) for each in questions)
    reply = count_preceding_replies(conversation, decision)
    if prompt_set is None and snapshot.state.checks:
        changes = {"variants": found, "questions": questions, "reply": reply, "samples": 1, "validates_calls": True}
        return snapshot.state.checks[0].replace_fields(**changes)
    study_source = snapshot.study.source if snapshot.study else None
    check = CheckQuery(found, questions, reply, validates_calls=True)
    return record_omissions(check, prompt_set or PromptSet((), study_source))


def build_variants(snapshot: Snapshot) -> tuple[Variant, ...]:
    """Return the variants: the original, then any edited prompt, then any interventions."""
    conversation, decision = snapshot.conversation, require_value(snapshot.decision)
    preamble = require_value(get_preamble(conversation, decision), "This decision answers no question.")
    variant_list = [_make_variant(conversation.scenario, preamble)]
    original = find_unedited_conversation(snapshot)
    if original.scenario != conversation.scenario:
        original_setup, rest = (original.messages[: original.preamble_length], preamble[conversation.preamble_length :])
        variant_list = [
            _make_variant(original.scenario, original_setup + rest),
            variant_list[0].replace_fields(name="edited"),
        ]
    require_value(snapshot.run)
    if interventions := snapshot.resolved:
        token, spans = get_max_position(interventions), conversation.threads[decision.thread].spans
        if token >= spans[len(preamble)].start and conversation.scenario.style != "raw":
            raise UserError(
                f"Token {token} belongs to this question, so other questions do not have it. "
                "Restore it, or act on the text before the question."
            )
        name = _name_removal_variant(snapshot) or f"with {format_interventions(interventions)}"
        beginning = decision.ids[: token + 1]
        variant_list.append(
            variant_list[-1].replace_fields(name=name, interventions=interventions, prefix_ids=beginning)
        )
    return tuple(variant_list)


def _make_variant(scenario: Scenario, preamble: tuple[Message, ...]) -> Variant:
    turns = preamble[1:] if preamble and preamble[0].role == "system" else preamble
    examples = [(message.role, message.content) for message in scenario.examples]
    has_examples = [(message.role, message.content) for message in turns[: len(examples)]] == examples
    return Variant("original", scenario, preamble, history_length=len(turns) - len(examples) * has_examples)


def is_question_open(snapshot: Snapshot, requested: CheckQuery) -> bool:
    """Return whether a question of the latest check is open, with no change since."""
    latest, question = snapshot.state.checks[:1], snapshot.conversation.question
    return any(
        is_check_current(snapshot, check)
        and any(prompt.text == question for prompt in check.questions)
        and (
            check.questions == requested.questions
            or (is_default_decision(snapshot) and _has_option_subsets(check, snapshot))
        )
        and snapshot.get_result(check) is not None
        for check in latest
    )


def is_check_current(snapshot: Snapshot, check: CheckQuery) -> bool:
    """Return whether the last variant of `check` matches `snapshot`, question aside."""
    try:
        current, checked = build_variants(snapshot)[-1], check.variants[-1]
    except UserError:
        return False
    reply = count_preceding_replies(snapshot.conversation, require_value(snapshot.decision))
    if check.validates_calls and all(question.messages for question in check.questions):
        # Logged questions have their own history, and are checked at their own step.
        current, checked = (variant.replace_fields(preamble=variant.setup) for variant in (current, checked))
        reply = check.reply
    current, checked = (variant.replace_fields(name="", history_length=0) for variant in (current, checked))
    return current == checked and reply == check.reply


def _name_removal_variant(snapshot: Snapshot) -> str:
    """Return a name that quotes the removed text, or "" unless only parts are removed."""
    removed = removals.get_removed_spans(snapshot)
    if len(removed) != len(snapshot.active_interventions):
        return ""
    texts = {part.tokens: part.text for part in walk_segments(removals.get_segment_tree(snapshot))}
    if not removed.keys() <= texts.keys():
        return ""
    excerpts = (shorten(texts[span], 40, placeholder="…") for span in removed)
    return "without " + ", ".join(f'"{text}"' for text in excerpts)


def _has_option_subsets(check: CheckQuery, snapshot: Snapshot) -> bool:
    """Return whether each question's options are a proper subset of the scenario's."""
    options = set(snapshot.conversation.scenario.options)
    return all(set(question.options or ()) < options for question in check.questions)


def is_default_decision(snapshot: Snapshot) -> bool:
    return snapshot.current.options is None and snapshot.current.decision == 0


def _select_questions(
    snapshot: Snapshot, prompt_set: PromptSet | None, variant_list: tuple[Variant, ...]
) -> tuple[Prompt, ...]:
    state, scenario = snapshot.state, snapshot.conversation.scenario
    if prompt_set is None and state.checks:
        return state.checks[0].questions
    prompt_set = prompt_set or PromptSet(state.study.prompts if state.study else get_scenario_prompts(scenario, None))
    questions = tuple(
        detach_scenario(prompt, scenario, [scenario.examples]).replace_fields(scenario=UNSET_SCENARIO)
        for prompt in prompt_set.prompts
    )
    pair = require_value(snapshot.decision).pair
    validate_size(questions)
    validate_labels(
        prompt_set,
        [question.replace_fields(options=question.options or pair) for question in questions],
        variant_list[:1],
    )
    return questions


def _strip_setup_text(scenario: Scenario) -> Scenario:
    return scenario.replace_fields(system="", examples=())


def find_unedited_conversation(snapshot: Snapshot) -> Conversation:
    """Return the ancestor conversation that precedes the first edit of the setup."""
    branches, original, branch = snapshot.state.branches, snapshot.conversation, snapshot.branch
    for _ in branches:  # a bound, since a file's parents could form a ring
        if branch.parent is None or not 0 <= branch.parent < len(branches):
            break
        branch = branches[branch.parent]
        ancestor = branch.origin.opening
        if _strip_setup_text(ancestor.scenario) != _strip_setup_text(original.scenario):
            break
        original = ancestor if ancestor.scenario != original.scenario else original
    return original
