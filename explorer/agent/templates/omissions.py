"""Finding what a chat template was given and left out of its rendering."""

import json
import re
from collections.abc import Iterator
from typing import Any

from explorer.agent.templates.chat import ChatRenderer, TemplateRejectedError, Turn
from explorer.agent.templates.chat_format import ChatFormat
from explorer.agent.templates.turns import TurnConverter
from explorer.core.scenario import REASONING_KEYS, Scenario

THOUGHTS_LEFT_OUT = "This chat template leaves out earlier thoughts, so later turns do not see them."
TEXT_LEFT_OUT = "This chat template leaves out or rewrites the text of some {} turns."
CALLS_LEFT_OUT = "This chat template hides the model's own calls, so later turns do not see them."
TOOLS_UNDEFINED = "The log does not define its tools, so the model is shown none. Give them with --tools FILE."
TOOLS_LEFT_OUT = 'This chat template leaves out the tools\' definitions; "verbatim": false in the log adds them.'
VARIABLE_UNREAD = "This chat template does not read the request's `{}`."

_SENTINEL = re.compile(r"sentinel_(?:call|tool)_\d+")


def describe_omissions(
    chat: ChatRenderer, chat_format: ChatFormat, scenario: Scenario, converter: TurnConverter, text: str
) -> Iterator[str]:
    """Yield a remark for each kind of input that `text`, the rendering of `converter`, lacks."""
    reasoning_format, turns = chat_format.reasoning_format, converter.turns
    missing = find_missing_roles(turns, text)
    thoughts = [
        {"role": turn["role"], "content": turn[key]}
        for turn in turns
        for key in REASONING_KEYS
        if isinstance(turn.get(key), str)
    ]
    if missing:
        replies = [turn for turn in turns if turn["role"] == "assistant"]
        thoughts += [t | {"content": reasoning_format.split_reasoning(_get_texts(t)[0])[0]} for t in replies]
        answers = [
            turn | {"content": reasoning_format.split_reasoning(part)[1] if turn["role"] == "assistant" else part}
            for turn in turns
            for part in _get_texts(turn)
        ]
        missing = find_missing_roles(answers, text)
    if find_missing_roles(thoughts, text):
        yield THOUGHTS_LEFT_OUT
    yield from map(TEXT_LEFT_OUT.format, sorted(missing))
    kinds = find_missing_functions(chat, converter)
    if "call" in kinds:
        yield CALLS_LEFT_OUT
    if "tool" in kinds:
        yield TOOLS_LEFT_OUT
    for name, value in scenario.chat_template_kwargs.items():
        is_read = re.search(rf"\b{re.escape(name)}\b", chat.source)
        if value != [] and not is_read:
            yield VARIABLE_UNREAD.format(name)


def find_missing_roles(turns: list[Turn], text: str) -> set[str]:
    """Return the roles of the turns whose content is not in the rendering `text`."""
    roles: set[str] = set()
    cursor = 0
    for turn in turns:
        for content in () if turn["role"] in roles else map(str.strip, _get_texts(turn)):
            forms = (content, json.dumps(content, ensure_ascii=False)[1:-1])
            starts = (text.find(form, origin) for origin in (cursor, 0) for form in forms)
            start = next((index for index in starts if index >= 0), None)
            if start is None:
                roles.add(turn["role"])
            else:
                cursor = start
    return roles


def find_missing_functions(chat: ChatRenderer, converter: TurnConverter) -> set[str]:
    """Return "call" if the template drops any call, and "tool" if it drops any definition.

    One name can stand in a definition, a call, a result and the text, so this renders a copy in
    which each definition and each call has a unique name.
    """
    sentinels: list[str] = []

    def rename(entry: dict[str, Any], kind: str) -> dict[str, Any]:
        if "function" in entry:
            return entry | {"function": rename(entry["function"], kind)}
        sentinels.append(f"sentinel_{kind}_{len(sentinels)}")
        return entry | {"name": sentinels[-1]}

    turns = [
        turn | {"tool_calls": [rename(call, "call") for call in turn["tool_calls"]]} if turn.get("tool_calls") else turn
        for turn in converter.turns
    ]
    variables = converter.variables
    if converter.has_tools_variable:
        variables = variables | {"tools": [rename(tool, "tool") for tool in variables["tools"]]}
    try:
        text = chat.render_text(turns, variables, prompt=False) if sentinels else ""
    except TemplateRejectedError:  # the template checks the names, so it reads them
        return set()
    return {name.split("_")[1] for name in set(sentinels) - set(_SENTINEL.findall(text))}


def _get_texts(turn: Turn) -> list[str]:
    content = turn.get("content", "")
    return [content] if isinstance(content, str) else [part["text"] for part in content] or [""]
