"""Validation of a native tool call against the tools' definitions. It needs no model."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from explorer.core.scenario import Tool, ToolCall

_MAX_MESSAGE_LENGTH = 200  # characters; jsonschema's messages quote whole values


@dataclass(frozen=True)
class CallError:
    kind: Literal["malformed call", "unknown tool", "invalid arguments"]
    reason: str  # holds the model's text, unescaped

    def __str__(self) -> str:
        return f"{self.kind}: {self.reason}"


UNMARKED_CALL = CallError("malformed call", "it lacks the marker that starts this model's calls")


class UnusableSchemaError(Exception):
    """A tool's schema is not valid JSON Schema, or has a `$ref` to another document."""


def find_call_error(call: ToolCall, tools: Sequence[Tool], *, strict: bool = False) -> CallError | None:
    """Return why `call` is malformed, names none of `tools` or violates its tool's schema.

    If the schema cannot be applied, raise `UnusableSchemaError` with `strict`, else return None.
    """
    try:
        arguments = json.loads(call.arguments)
    except (ValueError, RecursionError) as error:
        return CallError("malformed call", f"the arguments of {call.name} are not JSON: {_describe_error(error)}")
    if not isinstance(arguments, dict):
        return CallError("malformed call", f"the arguments of {call.name} are not a JSON object")
    tool = next((tool for tool in tools if tool.name == call.name), None)
    if tool is None:
        return CallError("unknown tool", f"no tool is named {call.name}")
    try:
        violation = _find_violation(arguments, tool)
    except UnusableSchemaError:
        if strict:
            raise
        return None
    return CallError("invalid arguments", violation) if violation else None


def diagnose_unparsed_call(text: str) -> CallError:
    """Return the error for `text`, which starts at a call's marker and could not be parsed."""
    if body := re.match(r"\s*(?:<[^<>]+>|\[[A-Z_]+\])?[\s\[]*(?=\{)", text):
        try:
            value, _ = json.JSONDecoder(strict=False).raw_decode(text[body.end() :])
        except (ValueError, RecursionError) as error:
            return CallError("malformed call", f"it is not JSON: {_describe_error(error)}")
        if "name" not in value:
            return CallError("malformed call", "it has no `name`")
    return CallError("malformed call", "it does not follow the model's call notation")


def find_unmarked_call(text: str, tools: Sequence[Tool]) -> int | None:
    """Return the offset of an attempted call in `text`, a reply with no call marker, or None.

    A server returns such a reply as an answer. A tool that a sentence only mentions is no call.
    """
    if not tools:
        return None
    name = f"(?:{'|'.join(re.escape(tool.name) for tool in tools)})"
    patterns = (
        r"</?\|?(?:tool|function)[_ ]?(?:calls?|use|code)\b|\[TOOL_CALLS\]",  # another family's marker, or half of one
        rf"""["']?\b(?:name|tool|tool_name|function|action)["']?\s*[:=]\s*["']{name}["']""",  # JSON, or an attribute
        r"""["']name["']\s*:\s*["'][^"'\n]+["']\s*,\s*["']arguments["']\s*:""",  # the same, of an unknown tool
        rf"""<(?:function=)?{name}[\s/>]|\{{\s*["']{name}["']\s*:""",  # the name as a tag or a key
        rf"(?:^|>)[ \t`\[]*(?:\w+(?:: | = |\.))?{name}(?:\(|:?\s*\{{|:? \w+=)",  # at the start of a line
        rf"\b{name}\(\w+ ?=[^\n]*\)[`.\s]*\Z",  # at the end of the reply
    )
    match = re.search("|".join(patterns), text, re.MULTILINE)
    return match.start() if match else None


def _find_violation(arguments: dict[str, Any], tool: Tool) -> str:
    """Return the most relevant violation of the schema of `tool`, or "" if there is none."""
    import jsonschema  # slow to import, and needed only once a call is validated
    import referencing

    try:
        validator_class = jsonschema.validators.validator_for(tool.parameters, jsonschema.Draft202012Validator)
        # The default registry would download a remote `$ref`.
        validator = validator_class(tool.parameters, registry=referencing.Registry())
        violation = jsonschema.exceptions.best_match(validator.iter_errors(arguments))
    except Exception as error:  # an invalid schema fails with any type, in the keyword that reads it
        cause = str(error).partition("\n")[0].removesuffix(" for validator with schema:")
        raise UnusableSchemaError(f"the schema of {tool.name} cannot be applied: {cause[:100]}") from error
    if violation is None:
        return ""
    path = ".".join(map(str, violation.absolute_path))
    message = violation.message
    if len(message) > _MAX_MESSAGE_LENGTH:
        message = f"{message[: _MAX_MESSAGE_LENGTH // 2]}…{message[-_MAX_MESSAGE_LENGTH // 2 :]}"
    return f"{path}: {message}" if path else message


def _describe_error(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
    return str(error)
