"""Messages as the request that was logged, with nothing adapted to a template."""

import json
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from explorer.agent.templates.chat import Turn, build_call_entry, build_tool_schema
from explorer.core.conversation import Conversation
from explorer.core.scenario import REASONING_KEYS, Message


def build_turn(message: Message, *, keep_parts: bool = True) -> Turn:
    """Fill the message's `layout` with its present text, thought and calls.

    Without `keep_parts`, content that was logged as text parts is one string.
    """
    layout: Turn = json.loads(message.layout) if message.layout else {}
    turn: Turn = {"role": message.role} | layout
    if message.content or "content" in layout or not (message.tool_calls or layout):
        parts = _split_parts(message.content, layout.get("content")) if keep_parts else None
        turn["content"] = message.content if parts is None else parts
    reasoning_keys = [key for key in REASONING_KEYS if key in layout]
    for key in reasoning_keys or REASONING_KEYS[:1]:
        if message.reasoning:
            turn[key] = message.reasoning
        elif turn.get(key) is None:
            turn.pop(key, None)
    if message.tool_calls:
        entries = list(map(build_call_entry, message.tool_calls))
        if len(logged := layout.get("tool_calls", ())) == len(entries):
            entries = list(map(_fill_call, logged, entries))
        turn["tool_calls"] = entries
    if not layout:
        identifiers = {"tool_call_id": message.tool_call_id, "name": message.name}
        turn |= {key: value for key, value in identifiers.items() if value}
    return turn


def build_request(conversation: Conversation) -> dict[str, Any]:
    """Return the request that the log reader turns into the same prompts as `conversation`."""
    scenario, messages = conversation.scenario, merge_prefills(conversation.messages)
    request: dict[str, Any] = {"messages": list(map(build_turn, messages))}
    if scenario.style == "native":
        request["tools"] = list(map(build_tool_schema, scenario.tools))
    if scenario.chat_template_kwargs:
        request["chat_template_kwargs"] = scenario.chat_template_kwargs
    if scenario.reasoning is not None:
        request["think"] = scenario.reasoning
    if messages[-1].is_prefill:
        request |= {"continue_final_message": True, "add_generation_prompt": False}
    return request if scenario.verbatim else request | {"verbatim": False}


def merge_prefills(messages: Sequence[Message]) -> list[Message]:
    """Return `messages` with each prefill and its completion as one message."""
    merged: list[Message] = []
    for message in messages:
        if merged and merged[-1].is_prefill and message.role == "assistant":
            prefill = merged.pop()
            message = message.replace_fields(
                content=prefill.content + message.content, reasoning=prefill.reasoning + message.reasoning
            )
        merged.append(message)
    return merged


def expire_reasoning(messages: Sequence[Message]) -> list[Message]:
    """Return `messages` without the thoughts that the request for the next reply omitted."""
    return [
        message.replace_fields(reasoning="")
        if message.reasoning_lifetime is not None and len(messages) - index > message.reasoning_lifetime
        else message
        for index, message in enumerate(messages)
    ]


def _split_parts(content: str, lengths: Any) -> list[dict[str, str]] | None:
    """Return the logged text parts, or None if there were none or `content` was edited."""
    if not isinstance(lengths, list):
        return None
    starts = accumulate((length + 1 for length in lengths), initial=0)
    texts = [content[start : start + size] for start, size in zip(starts, lengths, strict=False)]
    is_unchanged = "\n".join(texts) == content
    return [{"type": "text", "text": text} for text in texts] if is_unchanged else None


def _fill_call(layout: dict[str, Any], entry: dict[str, Any]) -> dict[str, Any]:
    if "function" in layout:
        return layout | {"function": layout["function"] | entry["function"]}
    return layout | entry["function"]
