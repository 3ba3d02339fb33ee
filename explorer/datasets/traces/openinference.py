"""A span in the OpenInference conventions, whose messages are indexed attributes."""

import json

from explorer.datasets.messages import extract_text, is_message
from explorer.datasets.objects import parse_token_count
from explorer.datasets.request_settings import select_settings
from explorer.datasets.traces.attributes import INCOMPLETE_SPAN, collect_items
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

_REDACTED = "__REDACTED__"


def is_model_call(attributes: JsonObject) -> bool:
    return attributes.get("openinference.span.kind") == "LLM" or has_messages(attributes)


def has_messages(attributes: JsonObject) -> bool:
    return any(key.startswith("llm.input_messages.") for key in attributes)


def convert_span(attributes: JsonObject, *, is_complete: bool = True) -> TraceRecord:
    """Without `is_complete`, attributes were dropped, and only the raw bodies can be relied on."""
    counts = (parse_token_count(attributes.get("llm.token_count.prompt")),)
    if not (is_complete and has_messages(attributes)):
        body = decode_json(attributes.get("input.value"))
        if isinstance(body, dict) and any(map(is_message, body.get("messages") or ())):
            return TraceRecord(body, decode_json(attributes.get("output.value")), prompt_token_counts=counts)
        raise UserError("a model call's span has no `llm.input_messages`." if is_complete else INCOMPLETE_SPAN)
    messages: list[JsonObject] = []
    for message in map(_convert_message, collect_items(attributes, "llm.input_messages")):
        # The Responses API logs each call of one reply as a message.
        if message.get("tool_calls") and messages and messages[-1]["role"] == "assistant":
            messages[-1:] = _merge_outputs([messages[-1], message]) or ()
        else:
            messages.append(message)
    parameters = decode_json(attributes.get("llm.invocation_parameters")) or {}
    tools = [decode_json(item["tool.json_schema"]) for item in collect_items(attributes, "llm.tools")]
    request = select_settings(parameters) | {
        "model": parameters.get("model") or attributes.get("llm.model_name"),
        "messages": messages,
        "tools": tools or parameters.get("tools") or parameters.get("functions") or None,
    }
    outputs = list(map(_convert_message, collect_items(attributes, "llm.output_messages")))
    response = decode_json(attributes.get("output.value"))
    has_choices = isinstance(response, dict) and "choices" in response  # otherwise they are items of one reply
    reply = _merge_outputs(outputs[:1] if has_choices else outputs) or (response if has_choices else None)
    return TraceRecord(request, reply, prompt_token_counts=counts)


def _merge_outputs(outputs: list[JsonObject]) -> list[JsonObject] | None:
    if len(outputs) < 2:
        return outputs or None
    texts = [extract_text(output["content"]) for output in outputs if output["content"]]
    thoughts = [output.get("reasoning_content", "") for output in outputs]
    calls = [call for output in outputs for call in output.get("tool_calls", ())]
    return [build_message("assistant", ["".join(texts)], thoughts, calls)]


def _convert_message(item: JsonObject) -> JsonObject:
    if _REDACTED in item.values():
        raise UserError("the text of its messages is redacted. Record it without hiding inputs and outputs.")
    content = item.get("message.content") or ""  # some exports have parsed a string of JSON
    texts = [content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)] * bool(content)
    thoughts = []
    for part in collect_items(item, "message.contents"):
        part_type, text = part.get("message_content.type", "text"), part.get("message_content.text")
        if part_type in ("reasoning", "thinking"):
            thoughts.append(text or "")
        elif part_type == "text" and texts != [text]:  # some libraries log the text in both forms
            texts.append(text or "")
        elif part_type not in ("text", "tool_use"):  # a call is among `tool_calls` too
            raise make_part_error(part_type)
    name = {"name": item["message.name"]} if item.get("message.name") else {}
    if item["message.role"] == "tool" or item.get("message.tool_call_id"):
        return build_result(item.get("message.tool_call_id"), "\n".join(texts)) | name
    calls = [
        build_call(call.get("tool_call.id"), call["tool_call.function.name"], call.get("tool_call.function.arguments"))
        for call in collect_items(item, "message.tool_calls")
    ]
    if function_name := item.get("message.function_call_name"):
        calls.append(build_call(None, function_name, item.get("message.function_call_arguments_json")))
    return build_message(item["message.role"], texts, thoughts, calls) | name
