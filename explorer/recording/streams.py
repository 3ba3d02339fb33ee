"""Reassembly of each API's stream into the response that the same call returns unstreamed."""

import re
from abc import ABC, abstractmethod
from typing import Any

from explorer.recording.bodies import parse_object

type JsonObject = dict[str, Any]

_RECORDED_PATH = re.compile(r"/(chat/completions|responses|messages)/?$")


class StreamAssembler(ABC):
    """`add_event` may raise `LookupError`, `TypeError` or `AttributeError` for a malformed event."""

    def __init__(self) -> None:
        self.has_ended = False  # whether the event after which a client stops reading has arrived

    @abstractmethod
    def add_event(self, event: JsonObject) -> None: ...

    @abstractmethod
    def build_response(self) -> JsonObject | None:
        """Return the response so far, or None if the stream had no part of one."""

    def is_complete(self) -> bool:
        return self.has_ended


class ChatAssembler(StreamAssembler):
    """OpenAI's Chat Completions."""

    def __init__(self) -> None:
        super().__init__()
        self._fields: JsonObject = {}
        self._choices: dict[int, JsonObject] = {}

    def add_event(self, event: JsonObject) -> None:
        for part in event.pop("choices", None) or ():
            index = part.pop("index", None) or 0
            message = {"role": "assistant", "content": None}
            choice = self._choices.setdefault(index, {"index": index, "message": message, "finish_reason": None})
            _merge_delta(choice["message"], part.pop("delta", None) or {})
            _merge_delta(choice, {key: part.pop(key) for key in ("logprobs", "token_ids") if key in part})
            _update_fields(choice, part)
        event.pop("obfuscation", None)  # padding that hides a chunk's length
        _update_fields(self._fields, event)

    def build_response(self) -> JsonObject | None:
        if not self._choices:
            return None
        choices = [self._choices[index] for index in sorted(self._choices)]
        for choice in choices:
            for call in choice["message"].get("tool_calls") or ():
                call.pop("index", None)
        return self._fields | {"object": "chat.completion", "choices": choices}

    def is_complete(self) -> bool:
        choices = self._choices.values()
        return bool(choices) and (self.has_ended or all(choice["finish_reason"] for choice in choices))


def _update_fields(target: JsonObject, fields: JsonObject) -> None:
    """Overwrite the values in `target`, except with null or an empty string."""
    target.update({key: value for key, value in fields.items() if value not in (None, "") or key not in target})


def _merge_delta(target: JsonObject, delta: JsonObject) -> None:
    for key, value in delta.items():
        current = target.get(key)
        if isinstance(value, list):
            target[key] = current or []
            for entry in value:
                _merge_entry(target[key], entry, is_tool_call=key == "tool_calls")
        elif isinstance(value, dict):
            target[key] = current or {}
            _merge_delta(target[key], value)
        elif isinstance(value, str) and current and key not in ("role", "type", "id", "format"):
            is_repeated_name = key == "name" and value == current  # some servers send it in every chunk
            target[key] = current if is_repeated_name else current + value
        elif current is None or value not in (None, ""):
            target[key] = value


def _merge_entry(entries: list[Any], entry: Any, is_tool_call: bool) -> None:
    """Merge `entry` into the one of `entries` that it continues, or else append it."""
    if isinstance(entry, dict) and (is_tool_call or "index" in entry):
        # Some servers omit the index or give each call 0. A different id is then another call.
        for earlier in reversed(entries):
            if earlier.get("index") == entry.get("index") and not _starts_entry(earlier, entry):
                _merge_delta(earlier, entry)
                return
    entries.append(entry)


def _starts_entry(earlier: JsonObject, entry: JsonObject) -> bool:
    def is_different(key: str) -> bool:
        return bool(earlier.get(key) and entry.get(key) and earlier[key] != entry[key])

    has_name = bool((entry.get("function") or {}).get("name"))
    is_anonymous = entry.get("index") is None and not entry.get("id")
    return is_different("type") or (has_name and (is_different("id") or is_anonymous))


class ResponsesAssembler(StreamAssembler):
    """OpenAI's Responses. The last event has the whole response; deltas serve a stream that is cut."""

    def __init__(self) -> None:
        super().__init__()
        self._response: JsonObject | None = None
        self._items: dict[int, JsonObject] = {}

    def add_event(self, event: JsonObject) -> None:
        kind = event.get("type", "").removeprefix("response.")
        index = event.get("output_index")
        item = self._items.get(len(self._items) - 1 if index is None else index)
        if isinstance(event.get("response"), dict):
            self._response = event["response"]
            self.has_ended = kind in ("completed", "incomplete", "failed")
        elif kind in ("output_item.added", "output_item.done") and event.get("item"):
            self._items[self._find_item_index(event["item"]) if index is None else index] = event["item"]
        elif item is None:
            return
        elif kind == "function_call_arguments.delta":
            _merge_delta(item, {"arguments": event["delta"]})
        elif kind == "content_part.added":
            _merge_delta(item, {"content": [event["part"]]})
        elif kind in ("output_text.delta", "reasoning_text.delta") and item.get("content"):
            _merge_delta(item["content"][-1], {"text": event["delta"]})

    def _find_item_index(self, item: JsonObject) -> int:
        """Return the index of `item` in a stream whose events have no `output_index`."""
        for index, earlier in self._items.items():
            if any(item.get(key) and item[key] == earlier.get(key) for key in ("id", "call_id")):
                return index
        return len(self._items)

    def build_response(self) -> JsonObject | None:
        if self._response is None or (self.has_ended and self._response.get("output")):
            return self._response
        return self._response | {"output": [self._items[index] for index in sorted(self._items)]}

    def is_complete(self) -> bool:
        """A gateway may send [DONE] after a stream that was cut."""
        return self.has_ended and self._response is not None and self._response.get("status") != "in_progress"


class MessagesAssembler(StreamAssembler):
    """Anthropic's Messages."""

    def __init__(self) -> None:
        super().__init__()
        self._message: JsonObject = {}
        self._blocks: dict[int, JsonObject] = {}

    def add_event(self, event: JsonObject) -> None:
        match kind := event.pop("type", None):
            case "message_start":
                self._message = event["message"]
                self._blocks = dict(enumerate(self._message.get("content") or ()))
            case "content_block_start":
                self._blocks[event["index"]] = event["content_block"]
            case "content_block_delta":
                self._add_delta(self._blocks[event["index"]], event["delta"])
            case "message_delta":
                self._message["usage"] = self._message.get("usage") or {}
                _update_fields(self._message["usage"], event.pop("usage", None) or {})  # cumulative
                _update_fields(self._message, event.pop("delta") | event)
        self.has_ended = kind == "message_stop"

    def _add_delta(self, block: JsonObject, delta: JsonObject) -> None:
        match delta.pop("type", None):
            case "citations_delta":
                block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
            case "signature_delta" | "compaction_delta":
                block.update(delta)
            case _:  # text, thinking or partial_json
                _merge_delta(block, delta)

    def build_response(self) -> JsonObject | None:
        if not self._message:
            return None
        blocks = [dict(self._blocks[index]) for index in sorted(self._blocks)]
        for block in blocks:
            if text := block.pop("partial_json", None):
                arguments = parse_object(text.encode(errors="replace"))
                block["input"] = text if arguments is None else arguments  # malformed ones stay as written
        return self._message | {"content": blocks}

    def is_complete(self) -> bool:
        return bool(self._message and (self.has_ended or self._message.get("stop_reason")))


def create_assembler(path: str) -> StreamAssembler | None:
    """Return an assembler for the API at the URL path `path`, or None if that API is not recorded."""
    match = _RECORDED_PATH.search(path)
    if match is None or "/threads/" in path:  # the Assistants API also has /messages
        return None
    assembler_types: dict[str, type[StreamAssembler]] = {
        "chat/completions": ChatAssembler,
        "responses": ResponsesAssembler,
        "messages": MessagesAssembler,
    }
    return assembler_types[match[1]]()
