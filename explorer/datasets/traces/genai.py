"""A span in OpenTelemetry's GenAI conventions, with its messages as JSON or as indexed attributes."""

from collections.abc import Iterator
from typing import Any

from explorer.datasets.objects import parse_token_count, to_list
from explorer.datasets.request_settings import select_settings
from explorer.datasets.traces.attributes import collect_items
from explorer.datasets.traces.record import (
    JsonObject,
    TraceRecord,
    build_call,
    build_message,
    build_result,
    decode_json,
    make_part_error,
)
from explorer.errors import UserError

_MODEL_OPERATIONS = ("chat", "generate_content", "text_completion")
_OTHER_OPERATIONS = ("invoke_", "create_", "execute_", "embed")  # prefixes; an agent's span has messages too
_REQUEST_PREFIX = "gen_ai.request."


def is_model_call(attributes: JsonObject) -> bool:
    operation = str(attributes.get("gen_ai.operation.name")).lower()
    has_messages = "gen_ai.input.messages" in attributes or "gen_ai.prompt.0.role" in attributes
    return operation in _MODEL_OPERATIONS or (has_messages and not operation.startswith(_OTHER_OPERATIONS))


def is_message_list(value: Any) -> bool:
    """Return whether `value` holds these conventions' messages. Gemini's parts have no `type`."""
    parts = value[0].get("parts") if isinstance(value, list) and value and isinstance(value[0], dict) else None
    return isinstance(parts, list) and any(isinstance(part, dict) and "type" in part for part in parts)


def convert_span(attributes: JsonObject) -> TraceRecord:
    messages = _read_messages(attributes, "gen_ai.input.messages", "gen_ai.prompt")
    if not messages:
        raise UserError(
            "a model call's span has no `gen_ai.input.messages`. Record it with message content captured on spans."
        )
    if instructions := decode_json(attributes.get("gen_ai.system_instructions")):
        parts = instructions if isinstance(instructions, list) else [{"type": "text", "content": instructions}]
        system = list(_convert_message({"role": "system", "parts": parts}))
        if messages[: len(system)] != system:  # some libraries log them in both attributes
            index = next((n for n, message in enumerate(messages) if message["role"] != "system"), 0)
            messages[index:index] = system
    parameters = {k.removeprefix(_REQUEST_PREFIX): v for k, v in attributes.items() if k.startswith(_REQUEST_PREFIX)}
    request = select_settings({key: decode_json(value) for key, value in parameters.items()}) | {
        "model": parameters.get("model") or attributes.get("gen_ai.response.model"),
        "messages": messages,
        "tools": _read_tools(attributes) or None,
    }
    replies = _read_messages(attributes, "gen_ai.output.messages", "gen_ai.completion")[:1]  # one for each choice
    count = attributes.get("gen_ai.usage.input_tokens") or attributes.get("gen_ai.usage.prompt_tokens")
    error = str(attributes.get("error.type", ""))
    return TraceRecord(request, replies or None, prompt_token_counts=(parse_token_count(count),), error=error)


def _read_tools(attributes: JsonObject) -> list[JsonObject]:
    if definitions := attributes.get("gen_ai.tool.definitions"):
        return list(map(decode_json, to_list(decode_json(definitions))))
    if parameters := decode_json(attributes.get("model_request_parameters")):  # pydantic-ai's
        tools = (*parameters.get("function_tools", ()), *parameters.get("output_tools", ()))
        keys = ("name", "description", "parameters_json_schema")
        return [{"type": "function"} | {key: tool.get(key) for key in keys} for tool in tools]
    return [
        {"type": "function", "function": {k: decode_json(v) if k == "parameters" else v for k, v in item.items()}}
        for item in collect_items(attributes, "llm.request.functions")
    ]


def _read_messages(attributes: JsonObject, key: str, indexed_prefix: str) -> list[JsonObject]:
    if key not in attributes:
        return list(map(_convert_indexed_message, collect_items(attributes, indexed_prefix)))
    logged = decode_json(attributes[key] or [])
    if not isinstance(logged, list):
        raise UserError(f"`{key}` is not a JSON list. It may have been truncated to a length limit.")
    return [message for item in logged for message in _convert_message(item)]


def _convert_indexed_message(item: JsonObject) -> JsonObject:
    content = item.get("content") or ""
    if item.get("role") == "tool":
        return build_result(item.get("tool_call_id"), content)
    calls = [build_call(c.get("id"), c["name"], c.get("arguments")) for c in collect_items(item, "tool_calls")]
    message = build_message(item["role"], [content], [], calls)
    parts = decode_json(content)  # content parts are logged as a string of JSON
    has_parts = isinstance(parts, list) and any(isinstance(p, dict) and p.get("type") == "text" for p in parts)
    return message | {"content": parts} if has_parts else message


def _convert_message(message: JsonObject) -> Iterator[JsonObject]:
    texts, thoughts, calls = [], [], []
    result_count = 0
    for part in message["parts"]:
        match part["type"]:
            case "text":
                texts.append(part["content"])
            case "reasoning" | "thinking":
                thoughts.append(part["content"])
            case "tool_call":
                calls.append(build_call(part.get("id"), part["name"], part.get("arguments")))
            case "tool_call_response":
                result_count += 1
                yield build_result(part.get("id"), part["response"] if "response" in part else part["result"])
            case other:
                raise make_part_error(other)
    if texts or thoughts or calls or not result_count:
        name = {"name": message["name"]} if message.get("name") else {}
        yield build_message(message["role"], texts, thoughts, calls) | name
