"""What Langfuse's observations and LangSmith's runs share: a type, an input and an output."""

import re
from typing import Any

from explorer.datasets.objects import get_first_value, normalize_fields
from explorer.datasets.traces.record import JsonObject, decode_json
from explorer.errors import UserError

_MODEL_CALL_TYPES = ("generation", "llm")
_SPAN_KEYS = ("type", "run_type", "input", "inputs", "output", "outputs")  # never labels
_PAYLOAD_KEYS = {"role", "messages", "contents", "content", "choices", "candidates", "message", "output", "type"}
_FLATTENED_MESSAGES = re.compile(r"(system|developer): .*\n(user|human): ", re.DOTALL | re.IGNORECASE)


def is_span(entry: JsonObject) -> bool:
    """Return whether `entry`, with snake-case keys, is a trace or one of its spans."""
    has_payload = bool(entry.keys() & {"input", "inputs", "output", "outputs"})
    is_traced = entry.keys() & {"run_type", "observations"} or entry.keys() >= {"trace_id", "type"}
    return bool(is_traced) and (has_payload or "start_time" in entry)


def describe_other_span(entry: JsonObject) -> str:
    """Return why the span `entry` is not a request, or "" if it is a model call."""
    span_type = str(get_first_value(entry, ("run_type", "type")) or "trace")
    if span_type.lower() in _MODEL_CALL_TYPES:
        return ""
    return (
        f"it is a trace export with a span of type {span_type:.40}, whose `input` is not a "
        "question. Export only the model's calls (GENERATION or llm), as JSON."
    )


def require_model_call(entry: JsonObject) -> None:
    """Raise `UserError` unless the span `entry` is a model call with a request as its input."""
    if problem := describe_other_span(entry):
        raise UserError(problem)
    to_request(decode_payload(get_first_value(entry, ("input", "inputs"))))


def get_labels(entry: JsonObject) -> JsonObject:
    return {k: v for k, v in entry.items() if isinstance(v, str | int | float) and k not in _SPAN_KEYS}


def decode_payload(payload: Any) -> Any:
    """Exports may hold messages as a string of JSON, encoded once or twice. Other strings are text."""
    decoded = decode_json(payload)
    text = decoded if isinstance(decoded, str) else payload
    decoded = decode_json(decoded)
    first = decoded[0] if isinstance(decoded, list) and decoded else decoded
    return decoded if isinstance(first, dict) and normalize_fields(first).keys() & _PAYLOAD_KEYS else text


def to_request(payload: Any) -> JsonObject:
    """Return a model call's input as a request."""
    if payload is None:
        raise UserError("a model call in the trace has no `input`. Export it with its input.")
    if isinstance(payload, str):
        if _FLATTENED_MESSAGES.match(payload):
            raise UserError(
                "the `input` of a model call in the trace is its messages joined as text. Log them as JSON."
            )
        if isinstance(decode_json(payload), dict):
            payload = decode_json(payload)
    request = normalize_fields(payload) if isinstance(payload, dict) else {"messages": payload}
    if not request.keys() & {"messages", "contents", "input"}:
        raise UserError("the `input` of a model call in the trace holds no `messages`.")
    return request
