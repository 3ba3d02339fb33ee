"""Mapping of a question's label to an option, or to expected calls."""

from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

from explorer.agent.expected_calls import CallExpectation, ExpectedCall, is_call_label, parse_expectation
from explorer.agent.parsing import word_matching
from explorer.agent.parsing.arguments import COMMAND_ARGUMENT
from explorer.core.scenario import EVERY_OTHER, TOOL_CALL, Prompt
from explorer.core.study import normalize_label
from explorer.errors import UserError

_MIN_SIMILARITY = 0.65  # two swapped letters in a word of three give 0.67


def match_label(label: str, options: Sequence[str]) -> str | None:
    """Return the member of `options` that matches `label`, or None."""
    for normalize in (str, str.strip, normalize_label):
        for option in options:
            if label and normalize(option) == normalize(label):
                return option
    return None


def get_prompt_options(prompt: Prompt) -> tuple[str, ...]:
    scenario = prompt.scenario
    tools = [tool.name for tool in scenario.tools] if scenario.style == "native" else []
    offered = (*scenario.named_options, *(tools if len(tools) > 1 else ()))
    return offered if set(prompt.options or ()) <= set(offered) else prompt.options or ()


def get_expected_option(prompt: Prompt, candidates: Sequence[str] = ()) -> str | None:
    """Return the option that `prompt`'s label names: directly, by tool, or as a prefix.

    For expected calls, that is the option of the first one.
    """
    option = resolve_option(prompt.expected or prompt.group, prompt, candidates)
    if option is None and (expectation := get_call_expectation(prompt)):
        first_name = next((call.name for call in expectation.calls if not call.is_forbidden), "")
        return resolve_option(first_name, prompt, candidates)
    return option


def get_call_expectation(prompt: Prompt, *, strict: bool = False) -> CallExpectation | None:
    """Return the calls that `prompt`'s label describes, or None if it is another kind of label.

    With `strict`, raise `UserError` for a label that can only be a call and has invalid syntax.
    """
    label, scenario = prompt.expected or prompt.group, prompt.scenario
    if scenario.style == "raw" or not is_call_label(label) or match_label(label, get_prompt_options(prompt)):
        return None
    is_reply_start = resolve_option(label, prompt) is not None
    try:
        expectation = parse_expectation(label)
    except UserError:
        starts_with_tool = any(word_matching.starts_with_word(label, tool.name) for tool in scenario.tools)
        if strict and ((starts_with_tool and scenario.style == "native") or (prompt.expected and not is_reply_start)):
            raise
        return None
    calls = tuple(_resolve_call(call, prompt) for call in expectation.calls)
    tool_names = [tool.name for tool in scenario.tools]
    is_known = any(
        call.name in tool_names or (call.is_forbidden and resolve_option(call.name, prompt)) for call in calls
    )
    if is_reply_start and scenario.style == "commands":  # a command may itself look like a call
        is_known = is_known and all(call.arguments.keys() == {COMMAND_ARGUMENT} or call.is_forbidden for call in calls)
    return replace(expectation, calls=calls) if is_known or (prompt.expected and not is_reply_start) else None


def _resolve_call(call: ExpectedCall, prompt: Prompt) -> ExpectedCall:
    """Return `call` with its tool's own name and, for a command, with its argument as text."""
    tools = prompt.scenario.tools
    names = {tool.command: tool.name for tool in tools if tool.command} | {tool.name: tool.name for tool in tools}
    call = replace(call, name=names.get(match_label(call.name, list(names)) or "", call.name))
    if prompt.scenario.style == "commands":
        return replace(call, arguments={name: str(value) for name, value in call.arguments.items()})
    return call


def resolve_option(label: str, prompt: Prompt, candidates: Sequence[str] = ()) -> str | None:
    """Return the one of `candidates`, by default `prompt`'s options, that `label` names."""
    scenario, options = prompt.scenario, candidates or get_prompt_options(prompt)
    commands = {tool.name: tool.command or TOOL_CALL for tool in scenario.tools}
    if scenario.style == "native":
        commands[scenario.answer] = EVERY_OTHER
    reply_start = commands.get(match_label(label, list(commands)) or "", label)
    return match_label(label, options) or next(iter(word_matching.match_prefixes(reply_start, options)), None)


def is_misspelt_option(label: str, prompt: Prompt) -> bool:
    """Return whether `label`, which names no option of `prompt`, resembles one."""
    keys = map(normalize_label, get_prompt_options(prompt))
    return bool(get_close_matches(normalize_label(label), keys, 1, _MIN_SIMILARITY))


def make_label_error(prompt: Prompt, owner: str) -> UserError:
    """Return the error for a label that matches no option of `owner`.

    Otherwise a misspelled label would count as no label, and could never be scored as wrong.
    """
    return UserError(
        f"'{(prompt.expected or prompt.group)[:60]}' is expected for '{prompt.text[:60]}', but "
        f"{owner} has no such option. Give one of: {', '.join(get_prompt_options(prompt))}."
    )
