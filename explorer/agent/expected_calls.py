"""Labels that describe tool calls: their syntax, and their comparison with a reply's calls."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from explorer.agent.parsing.arguments import COMMAND_ARGUMENT
from explorer.core.scenario import ToolCall
from explorer.errors import UserError

BFCL_KEY = "ground_truth"

_NAME = r"<call>|\w[\w.\-:/]*+"
_LABEL_START = re.compile(rf"(?i)\s*(?:[\[{{]|(?:(?:{_NAME}),\s*)*(?:not\s+\S|(?:{_NAME})\s*\())")
_NAME_OR_STRING = re.compile(
    rf"""(?s)"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|(?P<negation>(?i:\bnot)\s+)?(?P<name>{_NAME})"""
)
_STRAIGHT_QUOTES = str.maketrans("“”„‘’\xa0", '"""\'\' ')
_CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")
_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_SYNTAX_HINT = 'Write name(argument="value"), or not name.'
_BFCL_IGNORED = re.compile(r"[-_ ,./*^]")


@dataclass(frozen=True)
class ExpectedCall:
    name: str
    arguments: dict[str, Any]  # those that are not listed may have any value
    is_forbidden: bool = False

    def __str__(self) -> str:
        return "not " * self.is_forbidden + (format_call(self.name, self.arguments) if self.arguments else self.name)

    def find_difference(self, arguments: dict[str, Any]) -> str:
        """Return how `arguments` differ from the expected ones, or "" if they match."""
        for name, expected in self.arguments.items():
            if name not in arguments:
                return f"{name} is missing"
            if not _is_json_equal(arguments[name], expected):
                return f"{name} is {_format_value(arguments[name])}, not {_format_value(expected)}"
        return ""


class BfclCall(ExpectedCall):
    """Each of `arguments` lists its accepted values, with "" if it may be omitted."""

    def __str__(self) -> str:
        listed = (f"{name}={'|'.join(map(_format_value, values))}" for name, values in self.arguments.items())
        return f"{self.name}({', '.join(listed)})"

    def find_difference(self, arguments: dict[str, Any]) -> str:
        return _find_bfcl_difference(arguments, self.arguments)


@dataclass(frozen=True)
class CallExpectation:
    calls: tuple[ExpectedCall, ...]
    is_bfcl: bool = False  # then a reply may make no other call

    def __str__(self) -> str:
        return ", ".join(map(str, self.calls))

    def find_mismatch(self, calls: Sequence[ToolCall]) -> str:
        """Return why a reply with `calls` does not meet this expectation, or "" if it does."""
        written = [(call.name, get_arguments(call)) for call in calls]

        def list_matches(expected: ExpectedCall) -> list[int]:
            named = ((index, arguments) for index, (name, arguments) in enumerate(written) if name == expected.name)
            return [index for index, arguments in named if not expected.find_difference(arguments)]

        for expected in self.calls:
            if expected.is_forbidden and list_matches(expected):
                return f"{str(expected).removeprefix('not ')} is forbidden"
        required = [expected for expected in self.calls if not expected.is_forbidden]
        assigned = _assign_calls(list(map(list_matches, required)))
        for number, expected in enumerate(required):
            if number not in assigned.values():
                rest = (a for index, (name, a) in enumerate(written) if name == expected.name and index not in assigned)
                return next(map(expected.find_difference, rest), f"a call of {expected.name} is missing")
        if self.is_bfcl and len(written) > len(required):
            return f"it makes {len(written)} calls, not {len(required)}"
        return ""


def is_call_label(label: str) -> bool:
    """Return whether `label` begins like a call, a forbidden call, a list or a JSON object."""
    return _LABEL_START.match(label) is not None


@lru_cache(1024)
def parse_expectation(label: str) -> CallExpectation:
    """Parse calls in Python's syntax or as JSON. Nothing is evaluated."""
    try:
        try:
            value = json.loads(label)
        except ValueError:
            value = label
        if isinstance(value, dict) and value.keys() == {BFCL_KEY}:
            return CallExpectation(tuple(map(_read_bfcl_call, value[BFCL_KEY])), is_bfcl=True)
        if calls := tuple(_read_calls(value)):
            return CallExpectation(calls)
        raise UserError("it lists no call. Write `answer` to expect none.")
    except _PARSE_ERRORS as error:
        raise UserError(f"it cannot be parsed. {_SYNTAX_HINT}") from error


def get_arguments(call: ToolCall) -> dict[str, Any]:
    """Return the arguments by name. The rest of a command's line is the argument `argument`."""
    arguments = call.parse_arguments()
    return arguments if isinstance(arguments, dict) else {COMMAND_ARGUMENT: arguments}


def format_call(name: str, arguments: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={_format_value(value)}' for key, value in arguments.items())})"


def _format_value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _read_calls(value: Any) -> Iterator[ExpectedCall]:
    if isinstance(value, list):
        for item in value:
            yield from _read_calls(item)
    elif isinstance(value, dict):
        yield _read_call_object(value)
    elif isinstance(value, str):
        try:
            yield from _parse_source(value)
        except SyntaxError:  # word processors and spreadsheets curl typed quotes
            yield from _parse_source(value.translate(_STRAIGHT_QUOTES))
    else:
        raise UserError(f"{value!r:.40} is not a call. {_SYNTAX_HINT}")


def _read_call_object(value: dict[str, Any]) -> ExpectedCall:
    function = value["function"] if isinstance(value.get("function"), dict) else value
    if not isinstance(name := function.get("name"), str):
        raise UserError("its object has no `name`. Give `name` and `arguments`.")
    if unknown := [key for key in function if key not in ("name", "id", "type", *_ARGUMENT_KEYS)]:
        raise UserError(f"its object has the unknown key `{unknown[0]}`. Give `name` and `arguments`.")
    arguments: Any = next((function[key] for key in _ARGUMENT_KEYS if function.get(key)), {})
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise UserError(f"the `arguments` of {name} are not an object.")
    return ExpectedCall(name, arguments)


def _parse_source(source: str) -> list[ExpectedCall]:
    names: dict[str, str] = {}

    def replace_name(match: re.Match[str]) -> str:
        """Names need not be Python identifiers, so each is replaced by one."""
        name = match["name"]
        if name is None or name[0].isdigit():
            return match[0]
        names[identifier := f"_{len(names)}"] = name
        return "not " * bool(match["negation"]) + identifier

    def read_value(node: ast.expr) -> Any:
        match node:
            case ast.Name(identifier):  # an unquoted word
                return _CONSTANTS.get(names[identifier].lower(), names[identifier])
            case ast.List(items) | ast.Tuple(items):
                return list(map(read_value, items))
            case ast.Dict(keys, values):
                return {read_value(key): read_value(item) for key, item in zip(keys, values, strict=True) if key}
        return json.loads(json.dumps(ast.literal_eval(node)))

    def read_node(node: ast.expr, is_forbidden: bool = False) -> Iterator[ExpectedCall]:
        match node:
            case ast.List(items) | ast.Tuple(items) if not is_forbidden:
                yield from (call for item in items for call in read_node(item))
            case ast.UnaryOp(ast.Not(), operand) if not is_forbidden:
                yield from read_node(operand, is_forbidden=True)
            case ast.Name(identifier):
                yield ExpectedCall(names[identifier], {}, is_forbidden)
            case ast.Call(ast.Name(identifier), [], keywords) if all(keyword.arg for keyword in keywords):
                arguments = {names[str(keyword.arg)]: read_value(keyword.value) for keyword in keywords}
                yield ExpectedCall(names[identifier], arguments, is_forbidden)
            case ast.Call():
                raise UserError(f"an argument has no name. {_SYNTAX_HINT}")
            case ast.Dict() | ast.Constant() if not is_forbidden:  # as a data frame writes an object
                yield from _read_calls(read_value(node))
            case _:
                raise ValueError("not a call")

    return list(read_node(ast.parse(_NAME_OR_STRING.sub(replace_name, source.strip()), mode="eval").body))


def _is_json_equal(first: Any, second: Any) -> bool:
    """Unlike `==`, tell true from 1."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_is_json_equal(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_is_json_equal, first, second))
    return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)


def _assign_calls(matches: list[list[int]]) -> dict[int, int]:
    """Return a maximum matching from written to expected calls, by augmenting paths.

    `matches` lists, for each expected call, the indices of the written calls that satisfy it.
    """
    assigned: dict[int, int] = {}

    def augment_path(expected: int, visited: set[int]) -> bool:
        for index in matches[expected]:
            if index not in visited:
                visited.add(index)
                if index not in assigned or augment_path(assigned[index], visited):
                    assigned[index] = expected
                    return True
        return False

    for expected in range(len(matches)):
        augment_path(expected, set())
    return assigned


def _read_bfcl_call(entry: Any) -> BfclCall:
    if not (isinstance(entry, dict) and len(entry) == 1 and _lists_alternatives(*entry.values())):
        raise UserError(f"its `{BFCL_KEY}` does not list the accepted values of each argument.")
    ((name, arguments),) = entry.items()
    return BfclCall(name, arguments)


def _lists_alternatives(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(item, list) for item in value.values())


def _find_bfcl_difference(arguments: dict[str, Any], accepted: dict[str, list[Any]]) -> str:
    for name, value in arguments.items():
        if name not in accepted:
            return f"{name} is not expected"
        if not any(_is_bfcl_equal(value, alternative) for alternative in accepted[name]):
            return f"{name} is {_format_value(value)}, not {' or '.join(map(_format_value, accepted[name]))}"
    return next((f"{name} is missing" for name in accepted if name not in arguments and "" not in accepted[name]), "")


def _is_bfcl_equal(value: Any, expected: Any) -> bool:
    """Compare strings without case, spaces and some punctuation, as BFCL's scoring does."""
    if isinstance(value, str) and isinstance(expected, str):
        first, second = (_BFCL_IGNORED.sub("", text).lower().replace("'", '"') for text in (value, expected))
        return first == second
    if isinstance(value, list) and (isinstance(expected, list) or expected == ""):
        return len(value) == len(expected) and all(map(_is_bfcl_equal, value, expected))
    if isinstance(value, dict) and _lists_alternatives(expected) and not _find_bfcl_difference(value, expected):
        return True
    return _is_json_equal(value, expected)
