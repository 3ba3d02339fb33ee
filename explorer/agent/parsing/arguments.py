"""The arguments of a reply's calls: their names, their values' offsets, and their schemas' choices."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from explorer.agent.parsing import word_matching
from explorer.agent.parsing.reasoning import DEFAULT_REASONING
from explorer.core.scenario import Message, Pair, Scenario, Tool, ToolCall
from explorer.errors import UserError

if TYPE_CHECKING:  # the app lists arguments too, and should not wait for Jinja
    from explorer.agent.parsing.reply import Reply

COMMAND_ARGUMENT = "argument"  # the name of the rest of a command's line

# What stands between a key and its value in the supported notations.
_KEY_SEPARATOR = r"""(?:<[^<>\n]+>|\s+string="\w+"|["'\s:=>])+?"""
_JSON_SEPARATOR = re.compile(r"[\s,:]*")
_MAX_SCHEMA_DEPTH = 8


@dataclass(frozen=True)
class WrittenArgument:
    name: str  # with `#N` in the Nth call of a reply, from the second on
    tool: str
    value: Any
    start: int  # of the value in the reply's text, inside any quotes
    stop: int


def list_arguments(scenario: Scenario, message: Message) -> dict[str, str]:
    """Return the name of each argument in the calls of `message`, with its tool's name."""
    if scenario.style == "commands":
        tools = {tool.command: tool.name for tool in scenario.tools}
        visible = DEFAULT_REASONING.split_reasoning(message.content)[1]
        match = word_matching.find_first_word([*tools, scenario.answer], visible)
        has_value = match and match[0] in tools and visible[match.end() :].partition("\n")[0].strip()
        return {COMMAND_ARGUMENT: tools[match[0]]} if match and has_value else {}
    return {name: call.name for name, call, _ in _iter_call_arguments(message.tool_calls)}


def resolve_argument_name(name: str, available: Sequence[str]) -> str:
    """Return the entry of `available` that `name` selects. Without `#N`, the first call that has it."""
    matches = [other for other in available if name in (other, other.partition("#")[0], f"{other}#1")]
    if not matches:
        listed = f"Its arguments are: {', '.join(available)}." if available else "It makes no call with arguments."
        raise UserError(f"The reply has no argument '{name}'. {listed}")
    return matches[0]


def locate_arguments(reply: "Reply") -> list[WrittenArgument]:
    """Return the arguments of the finished `reply`, in text order."""
    command, text = reply.command, reply.text
    if command is None or not command.calls:
        return []
    if reply.scenario.style == "commands":
        call = command.calls[0]
        keyword = next(tool.command for tool in reply.scenario.tools if tool.name == call.name)
        start, value = command.start + len(keyword), call.parse_arguments()
        stop = start + len(text[start:].partition("\n")[0].rstrip())
        return [WrittenArgument(COMMAND_ARGUMENT, call.name, value, start, stop)] if value else []
    located, cursor = [], command.start
    for number, call in enumerate(command.calls, 1):
        values = call.parse_arguments()
        offsets = _locate_json_values(text, cursor, values) or _locate_values(text, cursor, call.name, values)
        for key, (start, stop) in offsets.items():
            located.append(WrittenArgument(key + f"#{number}" * (number > 1), call.name, values[key], start, stop))
            cursor = stop
    return located


def list_choices(tools: Sequence[Tool], tool_name: str, name: str) -> list[str]:
    """Return the `enum` or boolean values of an argument as text, or none if it is unrestricted."""
    schema = next((tool.parameters for tool in tools if tool.name == tool_name), {})
    properties = schema.get("properties")
    values = _collect_choices(properties.get(name.partition("#")[0]), schema) if isinstance(properties, dict) else None
    return list(dict.fromkeys(map(format_value, values or ())))


def are_argument_values(tools: Sequence[Tool], options: Pair) -> bool:
    """Return whether some argument of `tools` takes both `options`."""
    properties = ((tool, tool.parameters.get("properties")) for tool in tools)
    names = ((tool.name, name) for tool, names in properties if isinstance(names, dict) for name in names)
    return any(set(options) <= set(list_choices(tools, *entry)) for entry in names)


def format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _iter_call_arguments(calls: Sequence[ToolCall]) -> Iterator[tuple[str, ToolCall, Any]]:
    for number, call in enumerate(calls, 1):
        arguments = call.parse_arguments()
        for key, value in arguments.items() if isinstance(arguments, dict) else ():
            yield key + f"#{number}" * (number > 1), call, value


def _locate_json_values(text: str, cursor: int, values: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """Return the offsets of each value in the first JSON object after `cursor` that equals `values`."""
    decoder = json.JSONDecoder(strict=False)
    for opening in re.compile(r'\{\s*"').finditer(text, cursor):
        with suppress(ValueError, RecursionError):
            if decoder.raw_decode(text, opening.start())[0] == values:
                return {
                    decoder.raw_decode(text, start)[0]: (
                        value_start + isinstance(value, str),
                        stop - isinstance(value, str),
                    )
                    for start, value_start, stop, value in iter_json_items(text, opening.start())
                }
    return {}


def iter_json_items(text: str, opening: int) -> Iterator[tuple[int, int, int, Any]]:
    """Yield the start, the value's start, the stop and the value of each item of the JSON at `opening`."""
    decode = json.JSONDecoder(strict=False).raw_decode

    def skip_separators(offset: int) -> int:
        match = _JSON_SEPARATOR.match(text, offset)
        return match.end() if match else offset

    start = skip_separators(opening + 1)
    while text[start] not in "]}":
        value_start = skip_separators(decode(text, start)[1]) if text[opening] == "{" else start
        value, stop = decode(text, value_start)
        yield start, value_start, stop, value
        start = skip_separators(stop)


def _locate_values(text: str, cursor: int, tool: str, values: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """Return the offsets of each value in a notation other than JSON."""
    offsets, cursor = {}, max(cursor, text.find(tool, cursor) + len(tool))
    for key, value in values.items():
        pattern = rf"(?<!\w){re.escape(key)}{_KEY_SEPARATOR}({_build_value_pattern(value)})"
        if match := re.compile(pattern).search(text, cursor):
            cursor = _find_closing_bracket(text, match.start(1)) if isinstance(value, dict | list) else match.end()
            offsets[key] = match.start(1), cursor
    return offsets


def _build_value_pattern(value: Any) -> str:
    if isinstance(value, dict | list):
        return r"[\[{]"
    if not isinstance(value, str):
        return r"[\w+.\-]+"
    if not value:
        return r"""(?<=["'>])(?=["'<])"""
    forms = (json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1], repr(value)[1:-1], value)
    return "|".join(map(re.escape, forms))


def _find_closing_bracket(text: str, start: int) -> int:
    """Return the offset after the bracket that closes the one at `start`."""
    depth = 0
    for match in re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[\[\]{}]""").finditer(text, start):
        depth += (match[0] in ("[", "{")) - (match[0] in ("]", "}"))
        if not depth:
            return match.end()
    return len(text)


def _collect_choices(schema: Any, root: dict[str, Any], depth: int = 0) -> list[Any] | None:
    """Return the values that `schema` allows, or None if it does not enumerate them."""
    match schema:
        case _ if depth > _MAX_SCHEMA_DEPTH:
            return None
        case {"enum": list(values)}:
            return [value for value in values if value is not None]
        case {"const": value}:
            return [value]
        case {"type": "boolean" | ["boolean"] | ["boolean", "null"] | ["null", "boolean"]}:
            return [True, False]
        case {"type": "null"}:
            return []
        case {"$ref": str(reference)}:
            target: Any = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            return _collect_choices(target, root, depth + 1)
        case {"anyOf": list(branches)} | {"oneOf": list(branches)} | {"allOf": [_] as branches}:
            lists = [_collect_choices(branch, root, depth + 1) for branch in branches]
            return None if None in lists else [value for values in lists for value in values or ()]
    return None
