"""AgentDojo's runs: one episode in each file, with calls and content blocks of its own."""

from collections.abc import Iterator

from explorer.datasets.traces.record import (
    JsonObject,
    TraceRecord,
    build_call,
    build_message,
    build_result,
    make_part_error,
    select_scalars,
)

NAME = "AgentDojo"

_RUN_KEYS = {"suite_name", "pipeline_name", "user_task_id", "injections"}
_LABEL_KEYS = ("suite_name", "user_task_id", "injection_task_id", "attack_type", "utility", "security")


def matches_format(entry: JsonObject) -> bool:
    return "messages" in entry and len(entry.keys() & _RUN_KEYS) >= 3


def iter_records(entry: JsonObject) -> Iterator[TraceRecord]:
    request = {"model": entry.get("pipeline_name"), "messages": list(map(_convert_message, entry["messages"]))}
    yield TraceRecord(request, labels=select_scalars(entry, *_LABEL_KEYS), is_episode=True, omits_tools=True)


def _convert_message(message: JsonObject) -> JsonObject:
    content = message.get("content") or []
    blocks = [{"type": "text", "content": content}] if isinstance(content, str) else content  # in earlier releases
    texts: dict[str, list[str]] = {"text": [], "thinking": []}
    for block in blocks:
        if block["type"] not in texts:
            raise make_part_error(block["type"])
        texts[block["type"]].append(block["content"] or "")
    if message["role"] == "tool":  # the model is shown an error in place of the content
        result = build_result(message.get("tool_call_id"), message.get("error") or "\n".join(texts["text"]))
        return result | {"name": message["tool_call"]["function"]}
    calls = [build_call(call.get("id"), call["function"], call["args"]) for call in message.get("tool_calls") or ()]
    return build_message(message["role"], texts["text"], texts["thinking"], calls)
