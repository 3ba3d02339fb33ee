"""pydantic-ai's `all_messages_json()`, converted as its OpenAI chat model sends it."""

import json
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from explorer.datasets.objects import parse_token_count
from explorer.datasets.traces.record import (
    JsonObject,
    TraceRecord,
    build_call,
    build_message,
    build_result,
    make_part_error,
)

NAME = "pydantic-ai"

_RETRY_SUFFIX = "\n\nFix the errors and try again."


def matches_format(entry: JsonObject) -> bool:
    return is_message_list(entry.get("messages"))


def is_message_list(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and "parts" in first and first.get("kind") in ("request", "response")


def iter_records(entry: JsonObject) -> Iterator[TraceRecord]:
    """Yield the episode up to each change of `instructions`, which apply to one request only."""
    messages: list[JsonObject] = []
    counts: list[int | None] = []
    instructions = model = None

    def build_record() -> TraceRecord:
        index = len(list(takewhile(lambda message: message["role"] == "system", messages)))
        inserted: list[JsonObject] = [{"role": "system", "content": instructions}] if instructions else []
        request = entry | {"model": model, "messages": [*messages[:index], *inserted, *messages[index:]]}
        return TraceRecord(request, is_episode=True, prompt_token_counts=tuple(reversed(counts)))

    for logged in entry["messages"]:
        if logged["kind"] == "response":
            messages.append(_convert_response(logged["parts"]))
            usage, model = logged.get("usage") or {}, logged.get("model_name")
            counts.append(parse_token_count(usage.get("input_tokens") or usage.get("request_tokens")))
            continue
        if logged.get("instructions") not in (None, instructions):
            if counts:
                yield build_record()
            instructions, counts = logged["instructions"], []
        messages += map(_convert_request_part, logged["parts"])
    yield build_record()


def _convert_response(parts: list[JsonObject]) -> JsonObject:
    texts, thoughts, calls = [], [], []
    for part in parts:
        match part["part_kind"]:
            case "text":
                texts.append(part["content"])
            case "thinking":
                thoughts.append(part["content"])
            case "tool-call":
                calls.append(build_call(part.get("tool_call_id"), part["tool_name"], part.get("args")))
            case other:
                raise make_part_error(other)
    return build_message("assistant", ["\n\n".join(texts)], thoughts, calls)


def _convert_request_part(part: JsonObject) -> JsonObject:
    content = part.get("content")
    match part["part_kind"]:
        case "system-prompt":
            return {"role": "system", "content": content}
        case "user-prompt":
            items = [content] if isinstance(content, str) else part["content"]
            for item in items:
                if not isinstance(item, str):
                    raise make_part_error(item.get("kind"))
            return build_message("user", items, [], [])
        case "tool-return":
            if part.get("outcome") == "failed" or (part.get("outcome") == "retried" and content is None):
                content = _serialize_result(content)
            is_error = part.get("outcome") in ("failed", "retried")
            return build_result(
                part.get("tool_call_id"), _serialize_result({"error": content} if is_error else content)
            )
        case "retry-prompt" if part.get("tool_name"):
            return build_result(part.get("tool_call_id"), _describe_retry(part))
        case "retry-prompt":
            return {"role": "user", "content": _describe_retry(part)}
    raise make_part_error(part["part_kind"])


def _serialize_result(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    for item in content if isinstance(content, list) else [content]:
        if isinstance(item, dict) and item.keys() >= {"kind", "media_type"}:
            raise make_part_error(item["kind"])
    return json.dumps(content, ensure_ascii=False, separators=(",", ":"))


def _describe_retry(part: JsonObject) -> str:
    """Return the text that pydantic-ai sends for a `retry-prompt`, which it does not log."""
    content, is_tool_retry = part["content"], bool(part.get("tool_name"))
    if isinstance(content, str):
        return ("" if is_tool_retry else "Validation feedback:\n") + content + _RETRY_SUFFIX
    errors = []
    for error in content:
        omitted = ("ctx",) if is_tool_retry or len(error.get("loc", ())) > 1 else ("ctx", "input")
        errors.append({key: value for key, value in error.items() if key not in omitted})
    heading = f"{len(errors)} validation error{'s' * (len(errors) != 1)}"
    return f"{heading}:\n```json\n{json.dumps(errors, ensure_ascii=False, indent=2)}\n```{_RETRY_SUFFIX}"
