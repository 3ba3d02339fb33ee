"""Convert a logged message, in any provider's format, to `Message` records.

The formats overlap, so there is no format detection: each key and each part type has one meaning.
Unsupported content that a model could have read is an error.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from explorer.core.scenario import Message, Role, ToolCall
from explorer.datasets.functions import get_call_id, read_call
from explorer.datasets.layouts import build_layout
from explorer.datasets.objects import get_first_value, normalize_fields, parse_embedded_json, to_list
from explorer.errors import UserError

_ROLE_ALIASES: dict[Role, str] = {
    "system": "system developer",
    "user": "user human",
    "assistant": "assistant ai gpt chatgpt model bot function_call",
    "tool": "tool function observation ipython function_response tool_response",
}
_ROLES = {name: role for role, names in _ROLE_ALIASES.items() for name in names.split()}
_CALL_ITEMS = ("function_call", "custom_tool_call")
_RESULT_ITEMS = ("function_call_output", "custom_tool_call_output")
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text")
_CONTENT_KEYS = ("content", "parts", "value", "text", "message")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "reasoning_details")
_UNSUPPORTED_KEYS = ("audio", "images", "attachments", "files")
_METADATA_KEYS = {"role", "from", "type", "name", "id", "tool_call_id", "tool_name", "status"}

ERROR_PREFIXED = "A result that the log marks `is_error` is given the prefix 'Error:'."


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    entry = _unwrap_envelope(value)
    kinds = (*_ROLES, *_CALL_ITEMS, *_RESULT_ITEMS, "reasoning")
    return bool(entry.keys() & {"role", "parts"} or entry.keys() >= {"from", "value"}) or (entry.get("type") in kinds)


def append_entry(messages: list[Message], value: Any, remarks: dict[str, None], *, is_chunk: bool = False) -> None:
    """Add a logged entry. It may hold several messages, or be one more piece of the last.

    With `is_chunk`, it continues a streamed reply. Changes to its text are added to `remarks`.
    """
    entry = _unwrap_envelope(value)
    turn = _parse_turn(entry)
    messages += turn.results
    remarks.update(turn.remarks)
    # Gemini splits a reply into parts wherever its stream does, even across messages.
    is_gemini_reply = turn.role == "assistant" and "parts" in entry
    name = get_first_value(entry, ("name", "tool_name")) if not turn.is_piece else None
    message = Message(
        turn.role,
        ("" if is_gemini_reply else "\n").join(turn.texts),
        tuple(turn.calls),
        str(entry.get("tool_call_id", "")),
        ("" if is_gemini_reply else "\n\n").join(filter(None, turn.thoughts)),
        str(name or ""),
        is_prefill=turn.role == "assistant" and True in (entry.get("prefix"), entry.get("partial")),
    )
    if message.role != "assistant" and (message.tool_calls or message.reasoning):
        raise UserError(f"a {message.role} message holds a call or a thought. Correct its role.")
    if (turn.results or turn.is_piece) and not (message.content or turn.calls or message.reasoning):
        return
    last, is_chunk = messages[-1] if messages else None, is_chunk or is_gemini_reply
    is_partial = is_chunk or turn.is_piece or (last and _is_reasoning_only(last))
    if last and last.is_reply and message.role == "assistant" and is_partial:
        thoughts = filter(None, [last.reasoning, message.reasoning])
        messages[-1] = last.replace_fields(
            content=last.content + message.content,
            tool_calls=last.tool_calls + message.tool_calls,
            reasoning=("" if is_chunk else "\n\n").join(thoughts),
            layout="",
        )
    else:
        messages.append(message.replace_fields(layout=build_layout(value, message, turn.texts)))


def extract_text(content: Any) -> str:
    """Return the text of a system prompt or tool result, which may contain only text."""
    turn = _Turn("user")
    turn.add_content(content)
    if turn.calls or turn.thoughts or turn.results:
        raise UserError("a call, a result or a thought stands where only text may.")
    return "\n".join(turn.texts)


@dataclass
class _Turn:
    role: Role
    is_piece: bool = False  # logged apart from the rest of its reply
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    remarks: dict[str, None] = field(default_factory=dict)

    def add_content(self, content: Any) -> None:
        for part in to_list(content):
            if isinstance(part, str | int | float):
                self.texts.append(str(part))
            else:
                self._add_part(normalize_fields(part))

    def _add_part(self, part: dict[str, Any]) -> None:
        match part:
            case {"text": str(text), "thought": True} | {"type": "reasoning.text", "text": text}:
                self.thoughts.append(str(text))
            case {"text": str(text)} if part.get("type", "text") in _TEXT_PARTS:
                self.texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                self.texts.append(text)
            case {"type": "thinking" | "reasoning" | "reasoning.summary"}:
                keys = ("content", "summary", "thinking", "reasoning", "text")
                pieces = to_list(get_first_value(part, keys))
                if part.get("encrypted_content") and not pieces:
                    raise UserError("its reasoning is encrypted. Remove that item.")
                self.thoughts += map(extract_text, pieces)
            case {"type": "custom_tool_call", "input": tool_input}:
                self.calls.append(read_call(part | {"arguments": {"input": tool_input}}))
            case {"type": "tool_use" | "tool_call" | "tool-call" | "function_call"}:
                self.calls.append(read_call(part))
            case {"function_call": call} | {"tool_use": call}:
                self.calls.append(read_call(normalize_fields(call)))
            case {"type": kind} if kind in ("tool_result", "tool-result", *_RESULT_ITEMS):
                self._add_result(part)
            case {"function_response": result} | {"tool_result": result}:
                self._add_result(normalize_fields(result))
            case {"parts": parts}:
                self.add_content(parts)
            case {"cache_point": _}:
                pass
            case _:
                kind = part.get("type") or ", ".join(part)
                raise UserError(f"a part of type '{kind}' is not text. Remove it.")

    def _add_result(self, part: dict[str, Any]) -> None:
        result = _parse_tool_result(part)
        if part.get("is_error") and not result.content.lower().startswith("error"):
            result = result.replace_fields(content=f"Error: {result.content}")
            self.remarks[ERROR_PREFIXED] = None
        self.results.append(result)


def _unwrap_envelope(value: Any) -> dict[str, Any]:
    """Return the message's fields, without LangChain's envelope that names its class."""
    entry = normalize_fields(value)
    match entry:
        case {"lc": _, "id": [*_, str(name)], "kwargs": dict(inner)}:
            return {"type": name.partition("Message")[0].lower()} | normalize_fields(inner)
        case {"type": kind, "data": dict(inner)}:
            return normalize_fields(inner) | {"type": kind}
    return entry


def _parse_turn(entry: dict[str, Any]) -> _Turn:
    if entry.get("type") in (*_CALL_ITEMS, *_RESULT_ITEMS, "reasoning"):
        turn = _Turn("assistant", is_piece=True)
        turn.add_content(entry)
        return turn
    entry = normalize_fields(entry.get("additional_kwargs", {})) | {k: v for k, v in entry.items() if v != []}
    default_role = "user" if "parts" in entry else ""
    role = str(get_first_value(entry, ("role", "from", "type")) or default_role).strip().lower()
    if role not in _ROLES:
        raise UserError(f"the role '{role}' is not one of {', '.join(_ROLE_ALIASES)}.")
    if unsupported := [key for key in _UNSUPPORTED_KEYS if entry.get(key)]:
        raise UserError(f"its `{unsupported[0]}` cannot be shown as text. Remove that.")
    turn = _Turn(_ROLES[role], role == "function_call")
    content = get_first_value(entry, _CONTENT_KEYS)
    calls = to_list(get_first_value(entry, ("tool_calls", "function_call")))
    known_ids = [get_call_id(normalize_fields(call)) for call in calls]
    invalid = to_list(entry.get("invalid_tool_calls"))  # LangChain's list of malformed calls
    calls = [*calls, *(call for call in invalid if get_call_id(normalize_fields(call)) not in known_ids)]
    if turn.is_piece:
        calls = to_list(parse_embedded_json(content, "its calls"))
    elif turn.role == "tool" and "parts" not in entry and not _has_parts(content):
        turn.texts.append(_format_tool_result(content))
    else:
        turn.add_content(content or entry.get("refusal") or content)
    # LangChain repeats among `tool_calls` those that are parts of the content.
    turn.calls = [read_call(normalize_fields(call)) for call in calls] or turn.calls
    if not turn.thoughts:
        reasoning = _Turn("assistant")
        reasoning.add_content(get_first_value(entry, _REASONING_KEYS))
        turn.thoughts = reasoning.texts + reasoning.thoughts
    has_content = turn.calls or turn.thoughts or entry.keys() & {*_CONTENT_KEYS, "refusal"}
    if not has_content and (unknown_keys := [key for key in entry if key not in _METADATA_KEYS and entry[key]]):
        raise UserError(f"it has no `content`, and `{unknown_keys[0]}` is not understood. Rename it.")
    return turn


def _is_reasoning_only(message: Message) -> bool:
    return bool(message.reasoning) and not (message.content or message.tool_calls)


def _parse_tool_result(part: dict[str, Any]) -> Message:
    match get_first_value(part, ("content", "output", "response", "result")):
        case {"output": inner, **rest} | {"result": inner, **rest} | {"content": inner, **rest} if (
            not rest and "response" in part  # Gemini wraps every result in an object
        ):
            text = _format_tool_result(inner)
        case content:
            text = _format_tool_result(content)
    name = get_first_value(part, ("name", "tool_name")) or ""
    return Message("tool", text, tool_call_id=get_call_id(part), name=str(name))


def _has_parts(content: Any) -> bool:
    """Return whether `content` is a list of content parts, rather than a tool's own data."""
    kinds = re.compile(r"text|image|audio|file|document|tool.result")
    return isinstance(content, list) and any(
        isinstance(part, dict) and (kinds.search(str(part.get("type"))) or part.keys() in ({"text"}, {"image"}))
        for part in content
    )


def _format_tool_result(content: Any) -> str:
    match content:
        case [{"json": data, **rest}] if not rest:  # Bedrock's wrapper
            content = data
    if content is None or isinstance(content, str) or _has_parts(content):
        return extract_text(content)
    return json.dumps(content, ensure_ascii=False)
