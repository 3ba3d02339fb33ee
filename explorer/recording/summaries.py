"""What the list of a log's calls shows of each: its question, its reply and its marks."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from explorer.agent.call_validation import find_call_error
from explorer.core.scenario import Message, Tool, ToolCall
from explorer.datasets.calls.reader import LoggedCall

type MarkKind = Literal["malformed", "invalid", "repeated", "failed", "unreadable"]

_MAX_CHARACTERS = 400  # of each text, since a summary of every call stays in memory
_CALL_MARKER = re.compile(r"<\|?tool_calls?\|?>|\[TOOL_CALLS\]|<\|python_tag\|>|<function=")


@dataclass(frozen=True, slots=True)
class Mark:
    kind: MarkKind
    reason: str


@dataclass(frozen=True, slots=True)
class CallSummary:
    """Its texts come from the log, unescaped."""

    number: int
    question: str = ""
    called: str = ""  # the reply's tool calls
    reply: str = ""  # the reply's text
    marks: tuple[Mark, ...] = ()


@dataclass(frozen=True, slots=True)
class _Turn:
    """A question, and the hashes of the tool calls that have been made since."""

    question: str = ""
    call_hashes: frozenset[int] = frozenset()


class CallSummarizer:
    """Summarizes a log's calls, which must be given in order."""

    def __init__(self) -> None:
        # A request of the Responses API may name its history by a response's or a conversation's id.
        self._turns_by_id: dict[str, _Turn] = {}

    def summarize_call(self, call: LoggedCall) -> CallSummary:
        logged = call.parse()
        if logged.problem:
            return CallSummary(call.number, marks=(Mark("unreadable", _shorten_text(logged.problem)),))
        request = call.exchange["request"] if call.exchange else {}
        conversation = request.get("conversation")
        conversation_id = conversation.get("id") if isinstance(conversation, dict) else conversation
        turn = self._turns_by_id.get(str(request.get("previous_response_id") or conversation_id), _Turn())
        history_length = len(logged.messages) if logged.request_length is None else logged.request_length
        turn = _advance_turn(turn, logged.messages[:history_length])
        replies = [message for message in logged.messages[history_length:] if message.is_reply]
        tool_calls = [tool_call for reply in replies for tool_call in reply.tool_calls]
        text = " ".join(reply.content for reply in replies)
        marks = [Mark("failed", _shorten_text(logged.failure))] if logged.failure else []
        marks += _list_marks(tool_calls, text, logged.tools, turn)
        if call.exchange and "input" in request and isinstance(response := call.exchange.get("response"), dict):
            for identifier in filter(None, (response.get("id"), conversation_id)):
                self._turns_by_id[str(identifier)] = _advance_turn(turn, replies)
        called = _shorten_text(", ".join(map(_format_call, tool_calls)))
        return CallSummary(call.number, turn.question, called, _shorten_text(text), tuple(dict.fromkeys(marks)))


def _advance_turn(turn: _Turn, messages: Sequence[Message]) -> _Turn:
    question, call_hashes = turn.question, set(turn.call_hashes)
    for message in messages:
        if message.role == "user" and not message.from_tool:
            question, call_hashes = _shorten_text(message.content), set()
        call_hashes.update(map(_hash_call, message.tool_calls))
    return _Turn(question, frozenset(call_hashes))


def _list_marks(tool_calls: list[ToolCall], text: str, tools: Sequence[Tool], turn: _Turn) -> Iterator[Mark]:
    if tools and not tool_calls and (marker := _CALL_MARKER.search(text)):
        yield Mark("malformed", f"the server returned {marker[0]} as text, and no tool call")
    seen_hashes = set(turn.call_hashes)
    for call in tool_calls:
        error = find_call_error(call, tools)
        if error and error.kind == "malformed call":
            yield Mark("malformed", _shorten_text(error.reason))
        elif error and tools:  # without definitions, no name is known to be wrong
            yield Mark("invalid", _shorten_text(error.reason))
        if _hash_call(call) in seen_hashes:
            yield Mark("repeated", _shorten_text(f"{call.name} was called with these arguments since the question"))
        seen_hashes.add(_hash_call(call))


def _hash_call(call: ToolCall) -> int:
    return hash((call.name, json.dumps(call.parse_arguments(), sort_keys=True)))


def _format_call(call: ToolCall) -> str:
    if not isinstance(arguments := call.parse_arguments(), dict):
        return f"{call.name}({call.arguments})"
    pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in arguments.items())
    return f"{call.name}({', '.join(pairs)})"


def _shorten_text(text: str) -> str:
    text = text.strip()
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}…"
