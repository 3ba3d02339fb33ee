"""Typing a call's arguments by the tool's JSON schema, in notations that write values as text."""

import ast
import json
from contextlib import suppress
from typing import Any

_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_JSON_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def parse_value(text: str, name: str, schema: dict[str, Any]) -> Any:
    """Return the value that `text` stands for as the parameter `name` of the tool's `schema`.

    Where a string is allowed or no type is declared, `text` becomes another type only if that
    type is allowed and nothing is lost: `3.10` stays a string, and `3.1` does not.
    """
    types = _collect_types(schema.get("properties", {}).get(name), schema, set())
    value = parse_literal(text.strip())
    if types and "string" not in types:
        return value
    is_allowed = not types or bool(types & _JSON_TYPES.get(type(value), set()))
    is_lossless = isinstance(value, list | dict) or text in (json.dumps(value), repr(value))
    return value if is_allowed and is_lossless and not isinstance(value, str) else text


def parse_literal(text: str) -> Any:
    """Return the value of a JSON or Python literal, or else `text` itself."""
    with suppress(*_PARSE_ERRORS):
        return json.loads(text)
    with suppress(*_PARSE_ERRORS):
        return json.loads(json.dumps(ast.literal_eval(text)))
    with suppress(*_PARSE_ERRORS):  # JSON's true and null among Python's quotes
        return json.loads(text.replace("'", '"'))
    return text


def _collect_types(schema: Any, root: dict[str, Any], visited: set[str]) -> set[str]:
    """Return the JSON types that `schema` allows. `visited` holds the `$ref`s already followed."""
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type", [])
    types = {declared} if isinstance(declared, str) else set(declared)
    for value in [*schema.get("enum", ()), *([schema["const"]] if "const" in schema else ())]:
        types |= _JSON_TYPES[type(value)]
    branches = [branch for key in ("anyOf", "oneOf", "allOf") for branch in schema.get(key, ())]
    if (reference := schema.get("$ref")) and reference not in visited:
        visited.add(reference)
        target = root
        for key in reference.split("/")[1:]:
            target = target.get(key, {})
        branches.append(target)
    return types.union(*(_collect_types(branch, root, visited) for branch in branches))
