"""Parse logged tool definitions and tool calls, in any provider's format."""

import json
from collections.abc import Iterator
from typing import Any

from explorer.core.scenario import Message, Tool, ToolCall
from explorer.datasets.objects import get_first_value, normalize_fields, parse_embedded_json, to_list, to_snake_case
from explorer.errors import UserError

ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")
_SCHEMA_KEYS = ("parameters", "input_schema", "parameters_json_schema")
_TRANSPORT_KEYS = ("type", "cache_control")  # not part of a function's definition
_GEMINI_TYPES = ("OBJECT", "ARRAY", "STRING", "INTEGER", "NUMBER", "BOOLEAN", "NULL")


def read_tools(definitions: Any, *, allow_bare: bool = False) -> Iterator[Tool]:
    """Yield each tool, defined as logged if that is a chat template's format, else converted.

    With `allow_bare`, a function's schema with no `function` wrapper is such a format.
    """
    for value in to_list(parse_embedded_json(definitions, "the tools")):
        entry = normalize_fields(value)
        if nested := get_first_value(entry, ("function_declarations", "tool_spec")):
            yield from read_tools(nested)
        elif "function" in entry:
            yield _build_tool(entry["function"], value)
        elif entry.keys() != {"cache_point"}:  # Bedrock lists a cache marker among the tools
            function = _convert_function(value)
            is_bare = allow_bare and json.dumps(function) == json.dumps(value)
            yield _build_tool(function, value if is_bare else {"type": "function", "function": function})


def read_call(call: dict[str, Any]) -> ToolCall:
    """Blank arguments are `{}`, and malformed ones stay as written."""
    function = normalize_fields(call.get("function", call))
    name = get_first_value(function, ("name", "tool_name"))
    if name is None:
        raise UserError("a tool call has no `name`.")
    arguments = get_first_value(function, ARGUMENT_KEYS)
    if isinstance(arguments, str):
        written = ToolCall(str(name), arguments if arguments.strip() else "{}", get_call_id(call))
        if (arguments := written.parse_arguments()) == written.arguments:
            return written
    serialized = json.dumps({} if arguments is None else arguments, ensure_ascii=False)
    return ToolCall(str(name), serialized, get_call_id(call))


def get_call_id(part: dict[str, Any]) -> str:
    return str(get_first_value(part, ("call_id", "tool_call_id", "tool_use_id", "id")) or "")


def pair_results(messages: list[Message]) -> list[Message]:
    """Give each call an id, and each result its call's id and name. Formats keep one or other."""
    paired, count = [], 0
    waiting: dict[str, str] = {}
    for message in messages:
        if message.tool_calls:
            numbered = enumerate(message.tool_calls, count + 1)
            calls = tuple(call.replace_fields(id=call.id or f"call_{number}") for number, call in numbered)
            message, count = message.replace_fields(tool_calls=calls), count + len(calls)
            waiting = {call.id: call.name for call in calls}
        elif message.role == "tool":
            fitting = (key for key, name in waiting.items() if message.name in ("", name))
            key = message.tool_call_id or next(fitting, "")
            message = message.replace_fields(tool_call_id=key, name=waiting.pop(key, message.name))
        paired.append(message)
    return paired


def _build_tool(function: Any, definition: dict[str, Any]) -> Tool:
    entry = normalize_fields(function)
    if function.get("name") is None:
        raise UserError("a tool has no `name`.")
    if not isinstance(schema := get_first_value(entry, _SCHEMA_KEYS) or {}, dict):
        raise UserError(f"the parameters of {entry['name']} are not a JSON schema.")
    description = str(entry.get("description", ""))
    tool = Tool(str(entry["name"]), "user", description=description, parameters=schema)
    logged = json.dumps(definition, ensure_ascii=False)
    is_default = logged == json.dumps(tool.default_definition, ensure_ascii=False)
    return tool if is_default else tool.replace_fields(definition=logged)


def _convert_function(value: dict[str, Any]) -> dict[str, Any]:
    """Return another provider's definition as OpenAI's `function`, with its keys in their order."""
    entry = normalize_fields(value)
    is_function = entry.get("type", "function") in ("function", "custom")
    if "name" not in entry or not (is_function or get_first_value(entry, _SCHEMA_KEYS)):
        raise UserError(
            f"the tool '{entry.get('type') or ', '.join(entry)}' is not described in the log, "
            "so the model cannot be shown it. Remove it, or describe it as a function."
        )
    function = {}
    for key, item in value.items():
        name = to_snake_case(key)
        if item is None or name in _TRANSPORT_KEYS:
            continue
        if name in _SCHEMA_KEYS:
            is_wrapped = isinstance(item, dict) and item.keys() == {"json"}  # by Bedrock
            schema = parse_embedded_json(item["json"], "the parameters") if is_wrapped else item
            function["parameters"] = _lowercase_types(schema)
        else:
            function[name if name in ("name", "description") else key] = item
    return function


def _lowercase_types(schema: Any) -> Any:
    """Gemini spells the names of types in capitals."""
    if isinstance(schema, list):
        return list(map(_lowercase_types, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and value in _GEMINI_TYPES else _lowercase_types(value)
        for key, value in schema.items()
    }
