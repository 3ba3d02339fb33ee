"""The keys by which a JSON value is recognized as a part of a log."""

from typing import Any

from explorer.datasets.messages import is_message
from explorer.datasets.objects import normalize_fields
from explorer.datasets.traces.formats import find_adapter

HISTORY_KEYS = ("messages", "conversations", "conversation", "contents", "history", "chat_history")
INPUT_KEYS = ("input", "prompt")  # a table's columns too, unless they hold messages
SYSTEM_KEYS = ("system", "system_prompt", "instructions", "system_instruction")
TOOL_KEYS = ("tools", "functions")
REPLY_KEYS = ("choices", "candidates", "output", "message", "response", "completion")
ENVELOPE_KEYS = ("request", "body", "data")
THREAD_KEYS = ("conversation_id", "session_id", "thread_id")
EXTERNAL_CONTEXT_KEYS = ("cached_content", "context", "instruction")
QUESTION_KEYS = ("instruction", "question", "query", "problem")  # of a data set's rows


def is_exchange(value: Any) -> bool:
    """Return whether `value` is one request with its response or error, as `record` writes."""
    if not (isinstance(value, dict) and isinstance(value.get("request"), dict)):
        return False
    return bool(value.keys() & {"response", "error", "status"})


def is_log(value: Any) -> bool:
    """Return whether a file that starts with `value` holds conversations, not a table."""
    if isinstance(value, list):
        return bool(value) and is_log(value[0])
    if not isinstance(value, dict):
        return False
    entry = normalize_fields(value)
    if find_adapter(entry):
        return True
    if is_message(entry):
        return not entry.keys() & {"prompt", "question"}
    is_request = "input" in entry and bool(entry.keys() & {"instructions", "tools"})
    keys = (*HISTORY_KEYS, *INPUT_KEYS, *ENVELOPE_KEYS, "output")
    return is_request or any(is_log(entry.get(key)) for key in keys)


def has_history(entry: dict[str, Any]) -> bool:
    histories = (entry.get(key) for key in (*HISTORY_KEYS, *INPUT_KEYS, *ENVELOPE_KEYS))
    return is_message(entry) or any(map(is_log, histories))
