"""Langfuse's exports: a trace with its observations, or observations alone."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from explorer.datasets.objects import normalize_fields, parse_token_count, to_list
from explorer.datasets.request_settings import select_settings
from explorer.datasets.traces import genai, openinference, spans
from explorer.datasets.traces.record import JsonObject, TraceRecord, convert_or_refuse, decode_json

NAME = "Langfuse"


def matches_format(entry: JsonObject) -> bool:
    return bool(_list_observations(entry)) or (spans.is_span(entry) and "run_type" not in entry)


def iter_records(entry: JsonObject) -> Iterator[TraceRecord]:
    if observations := _list_observations(entry):
        calls = [item for item in map(normalize_fields, observations) if not spans.describe_other_span(item)]
        yield from sorted(map(_convert_observation, calls), key=lambda record: record.start_time)
    elif problem := spans.describe_other_span(entry):
        yield TraceRecord(problem=problem, is_model_call=False)
    else:
        yield replace(_convert_observation(entry), is_strict=False)


def _list_observations(entry: JsonObject) -> list[JsonObject]:
    trace = entry["trace"] if isinstance(entry.get("trace"), dict) else {}
    observations = to_list(entry.get("observations") or trace.get("observations"))
    return [item for item in observations if isinstance(item, dict) and item.keys() >= {"id", "type"}]


def _convert_observation(entry: JsonObject) -> TraceRecord:
    record = convert_or_refuse(NAME, _convert_generation, entry)
    error = str(entry.get("status_message") or "error") if entry.get("level") == "ERROR" else ""
    return replace(record, labels=spans.get_labels(entry), start_time=str(entry.get("start_time", "")), error=error)


def _convert_generation(entry: JsonObject) -> TraceRecord:
    metadata = _decode_object(entry.get("metadata"))
    attributes = _decode_object(metadata.get("attributes"))  # of a span that arrived through OTLP
    payload, output = (spans.decode_payload(entry.get(key)) for key in ("input", "output"))
    if openinference.has_messages(attributes):
        return openinference.convert_span(attributes)
    if genai.is_message_list(payload):
        return genai.convert_span(attributes | {"gen_ai.input.messages": payload, "gen_ai.output.messages": output})
    parameters = {key: decode_json(value) for key, value in _decode_object(entry.get("model_parameters")).items()}
    request = select_settings(parameters) | {"model": entry.get("model")} | spans.to_request(payload)
    tools = list(map(decode_json, to_list(metadata.get("tools") or attributes.get("ai.prompt.tools") or None)))
    if isinstance(messages := request.get("messages"), list):
        request["messages"], definitions = _split_definitions(messages)
        tools = definitions or tools
    if tools and all(isinstance(tool, dict) for tool in tools):
        request.setdefault("tools", tools)
    usage = _decode_object(entry.get("usage_details") or entry.get("usage"))
    # Cached input has keys of its own, and is not counted under `input`.
    counts = [parse_token_count(n) or 0 for key, n in usage.items() if key == "input" or _is_cached_input(key)]
    return TraceRecord(request, _convert_output(output), prompt_token_counts=(sum(counts) or None,))


def _is_cached_input(key: str) -> bool:
    return "cache" in key and (key.startswith("input_") or key.endswith("_input_tokens"))


def _decode_object(value: Any) -> JsonObject:
    decoded = decode_json(value)
    return decoded if isinstance(decoded, dict) else {}


def _split_definitions(entries: list[Any]) -> tuple[list[Any], list[JsonObject]]:
    """Undo the LangChain handler's conventions.

    It appends tool definitions as tool messages, and may give a result its tool's name as a role.
    """
    messages, definitions, called_names = [], [], set()
    for entry in entries:
        match entry:
            case {"role": "tool", "content": dict(content), **rest} if not rest and (
                content.get("type") == "function" or content.keys() >= {"name", "input_schema"}
            ):
                definitions.append(content)
            case {"role": str(role), "content": content} if role in called_names:
                messages.append({"role": "tool", "name": role, "content": content})
            case _:
                messages.append(entry)
                calls = to_list(entry.get("tool_calls")) if isinstance(entry, dict) else []
                called_names |= {call.get("function", call).get("name") for call in calls}
    return messages, definitions


def _convert_output(output: Any) -> Any:
    match output:
        case {"content": {"parts": _} as content}:  # Google's ADK
            return [content]
        case {"content": _} if "role" not in output:
            return [{"role": "assistant"} | output]
        case str() if isinstance(calls := decode_json(output), list) and _are_sdk_calls(calls):
            return [{"role": "assistant", "tool_calls": calls}]
    return output


def _are_sdk_calls(items: list[Any]) -> bool:
    """Return whether `items` are tool calls of Vercel's AI SDK."""
    return bool(items) and all(isinstance(item, dict) and "toolName" in item for item in items)
