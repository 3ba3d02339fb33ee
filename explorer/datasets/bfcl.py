"""The single-turn files of the Berkeley Function Calling Leaderboard (BFCL), with their answers."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from explorer.agent.expected_calls import BFCL_KEY, parse_expectation
from explorer.core.scenario import EVERY_OTHER, TOOL_CALL
from explorer.datasets.logs.conversation import LoggedConversation
from explorer.datasets.logs.parser import parse_conversations
from explorer.datasets.objects import to_list
from explorer.errors import UserError, prefix_errors
from explorer.files import iter_json_values, read_text, strip_code_fence
from explorer.paths import expand_user

ANSWERS_DIRECTORY = "possible_answer"

# The names of Python's, Java's and JavaScript's types, in lower case. Any other, such as "any", is dropped.
_TYPE_NAMES = {
    "object": "object dict hashmap hashtable",
    "array": "array tuple arraylist queue stack",
    "string": "string char",
    "integer": "integer long short byte bigint",
    "number": "number float double",
    "boolean": "boolean",
}
_JSON_TYPES = {name: json_type for json_type, names in _TYPE_NAMES.items() for name in names.split()}


def is_bfcl(value: Any) -> bool:
    """Return whether `value` is a row of BFCL's questions or answers, or a list that starts with one."""
    match value:
        case [first, *_]:
            return is_bfcl(first)
        case {"id": _, "question": [[{"role": _}, *_], *_]} | {"id": _, "question": [{"role": _}, *_], "function": _}:
            return True
    return isinstance(value, dict) and value.keys() - {"source"} == {"id", BFCL_KEY}


def read_bfcl(entries: Iterable[tuple[int, Any]], path: Path) -> Iterator[LoggedConversation]:
    """Yield a labelled conversation for each row of `entries`, the JSON values of `path`."""
    answers_path = path.parent / ANSWERS_DIRECTORY / path.name
    get_answers = cache(lambda: _read_answers(answers_path))
    for line, value in entries:
        for row in to_list(value):
            if isinstance(row, dict) and BFCL_KEY in row and "question" not in row:
                raise UserError("it holds BFCL's answers. Give the file of questions, one directory up.")
            if _needs_answer(row):
                get_answers()  # a missing file is not the error of one row
            try:
                yield _read_row(row, line, get_answers)
            except UserError as error:
                yield LoggedConversation(problem=f"line {line}: {error}")


def _needs_answer(row: Any) -> bool:
    """The relevance and irrelevance categories have no answers."""
    return isinstance(row, dict) and "function" in row and BFCL_KEY not in row and "relevance" not in str(row.get("id"))


def _read_answers(path: Path) -> dict[str, Any]:
    if not expand_user(path).exists():
        raise UserError(f"BFCL's answers are missing. Put them beside it, in {ANSWERS_DIRECTORY}/{path.name}.")
    text = strip_code_fence(read_text(path))
    with prefix_errors(path):
        rows = [row for _, value in iter_json_values(text) for row in to_list(value)]
    return {str(row.get("id")): row.get(BFCL_KEY) for row in rows if isinstance(row, dict)}


def _read_row(row: Any, line: int, get_answers: Callable[[], dict[str, Any]]) -> LoggedConversation:
    if isinstance(row, UserError):
        raise row
    if not (isinstance(row, dict) and row.keys() >= {"id", "question"}):
        raise UserError("it has no `id` and `question`, as BFCL's rows have.")
    turns = to_list(row["question"])
    turns = turns if all(isinstance(turn, list) for turn in turns) else [turns]
    if len(turns) != 1 or "function" not in row:
        raise UserError(
            f"{row['id']} is scored by running BFCL's own tools over several turns. Give a single-turn category."
        )
    functions = to_list(row["function"])
    if not all(isinstance(function, dict) for function in functions):
        raise UserError(f"the `function` of {row['id']} is not a list of objects.")
    functions = [function | {"parameters": _convert_schema(function.get("parameters", {}))} for function in functions]
    request = {"messages": turns[0], "tools": [{"type": "function", "function": function} for function in functions]}
    logged = parse_conversations([(line, request)])[0]
    group = expected = EVERY_OTHER if "irrelevance" in str(row["id"]) else TOOL_CALL
    if answer := get_answers().get(str(row["id"])) if _needs_answer(row) else row.get(BFCL_KEY):
        expected = _build_label(answer, logged)
    elif "relevance" not in str(row["id"]):
        raise UserError(f"{ANSWERS_DIRECTORY} has no answer for {row['id']}.")
    logged.labels = {"expected": expected, "group": group}
    return logged


def _build_label(answer: Any, logged: LoggedConversation) -> str:
    """Return the label for `answer`, in which a required argument is never optional."""
    required = {tool.name: to_list(tool.parameters.get("required")) for tool in logged.tools}

    def drop_omission(tool: str, argument: str, values: list[Any]) -> list[Any]:
        return [value for value in values if value != ""] or values if argument in required.get(tool, ()) else values

    calls = [
        {call.name: {name: drop_omission(call.name, name, values) for name, values in call.arguments.items()}}
        for call in parse_expectation(json.dumps({BFCL_KEY: answer})).calls
    ]
    return json.dumps({BFCL_KEY: calls}, ensure_ascii=False)


def _convert_schema(schema: Any) -> Any:
    """Return `schema` with JSON Schema's names of types."""
    if not isinstance(schema, dict):
        return schema
    converted: dict[str, Any] = {}
    for key, value in schema.items():
        if key == "type" and isinstance(value, str):
            if value.lower() in _JSON_TYPES:
                converted[key] = _JSON_TYPES[value.lower()]
        elif key == "properties" and isinstance(value, dict):
            converted[key] = {name: _convert_schema(item) for name, item in value.items()}
        else:
            converted[key] = _convert_schema(value) if key == "items" else value
    return converted
