"""The keys of a logged message, kept so that a chat template is given the same ones."""

import json
from typing import Any

from explorer.core.scenario import REASONING_KEYS, Message
from explorer.datasets.functions import ARGUMENT_KEYS

_CHAT_ROLES = ("system", "developer", "user", "assistant", "tool")
# Keys that only other formats have. Their messages are converted, so they have no layout to keep.
_FOREIGN_KEYS = {"type", "parts", "function_call", "reasoning_details", "additional_kwargs"}


def build_layout(logged: dict[str, Any], message: Message, texts: list[str]) -> str:
    """Return the `Message.layout` of `message`, which was read from `logged` and holds `texts`."""
    entry = {key: value for key, value in logged.items() if value is not None}
    content = entry.get("content", "")
    lengths = list(map(len, texts)) if "\n".join(texts) == message.content else None
    has_parts = isinstance(content, list) and all(map(_is_text_part, content))
    if (
        entry.get("role") in _CHAT_ROLES
        and not entry.keys() & _FOREIGN_KEYS
        and (isinstance(content, str) or has_parts)
        and ("content" in entry or not message.content)
    ):
        layout = {key: _strip_value(key, value) for key, value in entry.items()}
        if has_parts:
            layout["content"] = lengths
        if "tool_name" in layout:  # Ollama's key for the name
            layout["name"] = layout.pop("tool_name")
    elif message.role != "tool":
        role = "developer" if entry.get("role") == "developer" else message.role
        layout = {"role": role, "content": lengths if len(texts) > 1 else None}
        if layout == {"role": message.role, "content": None}:
            return ""
        layout |= {"name": message.name} if message.name else {}
    else:
        return ""
    is_default = layout == {"role": message.role, "content": None}
    is_implied = is_default and message.role != "tool" and not message.tool_calls
    return "" if is_implied else json.dumps(layout, ensure_ascii=False)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text"


def _strip_value(key: str, value: Any) -> Any:
    """Return None for the values that `Message` holds in fields of its own."""
    if key == "content" or (key in REASONING_KEYS and value):
        return None
    if key == "tool_calls":
        calls = value if isinstance(value, list) else [value]
        return list(map(_strip_call, calls))
    return value


def _strip_call(call: dict[str, Any]) -> dict[str, Any]:
    if isinstance(call.get("function"), dict):
        return call | {"function": _strip_call(call["function"])}
    if call.keys() & ARGUMENT_KEYS[1:]:  # another format's call, which is converted
        return {"type": "function", "id": call.get("id", ""), "function": {}}
    return call | {"arguments": None}
