"""The record to which every trace format is converted, and helpers for building it."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from explorer.errors import UserError

JsonObject = dict[str, Any]

# Raised by an adapter for a field that is missing or has another type.
SHAPE_ERRORS = (AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class TraceRecord:
    """One model call, or with `is_episode` a whole run, in a form that `logs` parses."""

    request: JsonObject = field(default_factory=dict)  # `messages`, `tools`, `model` and settings
    response: Any = None  # of a call
    labels: JsonObject = field(default_factory=dict)
    is_episode: bool = False  # `request` holds the replies too, and is merged with no other
    # The server's count of the prompt's tokens, for each reply from the last backwards.
    prompt_token_counts: tuple[int | None, ...] = ()
    start_time: str = ""  # sorts chronologically within one file
    error: str = ""  # of a failed call
    problem: str = ""  # why it cannot be read
    is_model_call: bool = True
    omits_tools: bool = False  # the model was shown tools, even if it called none
    # Refuse it if its tools are not defined, or if a call has several replies.
    is_strict: bool = True


def convert_or_refuse(format_name: str, convert: Callable[..., TraceRecord], *arguments: Any) -> TraceRecord:
    """Return `convert(*arguments)`, or a record with a `problem`, so that its siblings stay readable."""
    try:
        return convert(*arguments)
    except UserError as error:
        return TraceRecord(problem=str(error))
    except SHAPE_ERRORS as error:
        return TraceRecord(problem=describe_shape_error(format_name, error))


def describe_shape_error(format_name: str, error: Exception) -> str:
    detail = f"it lacks {error!s:.60}" if isinstance(error, KeyError) else "a field has an unexpected type"
    return f"it is not in {format_name}'s format: {detail}."


def decode_json(value: Any) -> Any:
    """Return the JSON value in the string `value`, or else `value` itself."""
    if isinstance(value, str):
        with suppress(ValueError):
            decoded = json.loads(value)
            json.dumps(decoded, ensure_ascii=False).encode()  # half a surrogate pair is no text
            return decoded
    return value


def select_scalars(entry: JsonObject, *keys: str) -> JsonObject:
    return {key: entry[key] for key in keys if isinstance(entry.get(key), str | int | float)}


def build_call(identifier: Any, name: Any, arguments: Any) -> JsonObject:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": str(identifier)} | call if identifier else call


def build_result(identifier: Any, content: Any) -> JsonObject:
    return {"role": "tool", "content": content} | ({"tool_call_id": str(identifier)} if identifier else {})


def build_message(role: str, texts: list[str], thoughts: list[str], calls: list[JsonObject]) -> JsonObject:
    """Return a message in OpenAI's chat format. Several `texts` are its text parts."""
    content = [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)
    optional = {"reasoning_content": "\n\n".join(filter(None, thoughts)), "tool_calls": calls}
    return {"role": role, "content": content} | {key: value for key, value in optional.items() if value}


def make_part_error(part_type: Any) -> UserError:
    return UserError(f"a part of type {part_type!r:.60} is not text. Remove it.")
