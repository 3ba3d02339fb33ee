"""Parse a log's JSON values into conversations.

A value is a message, a request, a response, or a list or an envelope of those. A response continues
the preceding request, and a request that repeats an earlier conversation extends it.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from explorer.core.scenario import Message
from explorer.datasets.functions import pair_results, read_tools
from explorer.datasets.logs.conversation import ConversationIndex, LoggedConversation, is_same_agent, merge_into
from explorer.datasets.logs.shapes import (
    ENVELOPE_KEYS,
    EXTERNAL_CONTEXT_KEYS,
    HISTORY_KEYS,
    INPUT_KEYS,
    QUESTION_KEYS,
    REPLY_KEYS,
    SYSTEM_KEYS,
    THREAD_KEYS,
    TOOL_KEYS,
    has_history,
    is_exchange,
    is_log,
)
from explorer.datasets.messages import append_entry, extract_text, is_message
from explorer.datasets.objects import get_first_value, normalize_fields, read_prompt_token_count, to_list
from explorer.datasets.request_settings import (
    APPLIED_KEYS,
    continues_last_message,
    flatten_settings,
    read_settings,
)
from explorer.datasets.traces import pydantic_ai
from explorer.datasets.traces.formats import SUPPORTED_FORMATS, find_adapter, iter_trace_records
from explorer.datasets.traces.record import TraceRecord
from explorer.errors import UserError
from explorer.formatting import quote_text

MAX_MESSAGES = 2000
STORED_CONVERSATION = "The server may have held earlier turns of conversation {}, which the log lacks."
NO_MESSAGES = f"it holds no messages and no model calls. {SUPPORTED_FORMATS}"
CALL_FAILED = "The logged call failed ({}), so the reply is this model's own."


def parse_conversations(values: Iterable[tuple[int, Any]]) -> list[LoggedConversation]:
    """Parse (line number, value) pairs. An error invalidates only its own conversation."""
    if conversations := _LogParser(merges=True).parse_values(values):
        return conversations
    raise UserError(NO_MESSAGES)


def parse_requests(
    values: Iterable[tuple[int, Any]], *, allow_missing_history: bool = False
) -> list[LoggedConversation]:
    """Parse (line number, value) pairs into one conversation for each request.

    With `allow_missing_history`, a request may continue a response that `values` lack.
    """
    return _LogParser(merges=False, allow_missing_history=allow_missing_history).parse_values(values)


class _LogParser:
    def __init__(self, *, merges: bool, allow_missing_history: bool = False) -> None:
        self._merges, self._allow_missing_history = merges, allow_missing_history
        self.conversations: list[LoggedConversation] = []
        self._current = self._start_conversation()
        self._is_whole = False  # whether lines hold whole conversations, and not single messages
        self._index = ConversationIndex()
        self._by_id: dict[str, LoggedConversation] = {}  # of threads, and of batched requests
        # By response id: the conversation, and its message count after that response.
        self._by_response: dict[str, tuple[LoggedConversation, int]] = {}
        self._last_response: dict[str, str] = {}  # the response id, by server-side conversation id
        self._conversation_id = ""  # that of the latest request
        self._is_streaming = False  # whether the last reply was an unfinished chunk
        self._awaits_reply = False  # whether the latest request has no response yet

    def parse_values(self, values: Iterable[tuple[int, Any]]) -> list[LoggedConversation]:
        for line, value in values:
            self.parse_value(line, value)
        conversations = [logged for logged in self.conversations if logged.messages or logged.problem]
        episodes_have_calls = any(logged.is_episode and _has_calls(logged) for logged in conversations)
        for logged in conversations:
            logged.messages = pair_results(logged.messages)
            # A logged request shows that the server got no tools; a transcript or a trace may omit them.
            if not logged.has_exchange and (episodes_have_calls if logged.is_episode else _has_calls(logged)):
                logged.lacks_tools = True
            logged.lacks_tools &= not logged.tools
        return conversations

    def parse_value(self, line: int, value: Any) -> None:
        try:
            self._dispatch_value(line, value)
        except (UserError, RecursionError) as error:
            self._current.problem = self._current.problem or f"line {line}: {error}"

    def _start_conversation(self) -> LoggedConversation:
        self._current = LoggedConversation()
        self.conversations.append(self._current)
        return self._current

    def _dispatch_value(self, line: int, value: Any) -> None:
        if isinstance(value, UserError):
            if self._is_whole:
                self._start_conversation()
            raise value
        if isinstance(value, TraceRecord):
            self._parse_trace_record(line, value)
        elif pydantic_ai.is_message_list(value):
            self._parse_object(line, {"messages": value})
        elif isinstance(value, list) and value and is_message(value[0]):
            self._parse_request({}, value)
        elif isinstance(value, list):
            for item in value:
                self.parse_value(line, item)
        elif is_exchange(value):
            self._parse_exchange(line, normalize_fields(value))
        elif isinstance(value, dict):
            self._parse_object(line, normalize_fields(value))
        else:
            raise UserError(f"{value!r:.40} stands where an object should. {SUPPORTED_FORMATS}")

    def _start_record(self) -> LoggedConversation:
        """Start a conversation, so that an error in the next record affects no other."""
        if self._is_whole or self._current.messages or self._current.problem:
            self._start_conversation()
        self._is_whole = True
        return self._current

    def _parse_exchange(self, line: int, entry: dict[str, Any]) -> None:
        self._start_record().has_exchange = True
        status = entry.get("status")
        if entry.get("error") or (isinstance(status, int) and status >= 400):
            self._parse_failure(line, entry["request"], _describe_failure(status, entry.get("error")))
        else:
            self._parse_object(line, entry)

    def _parse_failure(self, line: int, request: dict[str, Any], failure: str) -> None:
        self._dispatch_value(line, request)  # a partial response is not the model's reply
        self._current.failure, self._current.request_length = failure, len(self._current.messages)

    def _parse_trace_record(self, line: int, record: TraceRecord) -> None:
        logged = self._start_record()
        logged.start_time, logged.is_model_call = record.start_time, record.is_model_call
        logged.is_episode, logged.is_strict = record.is_episode, record.is_strict
        if record.problem:
            raise UserError(record.problem)
        request = normalize_fields(record.request)
        if record.error:
            self._parse_failure(line, request, _describe_failure(None, record.error))
        else:
            self._parse_object(line, request if record.response is None else request | {"response": record.response})
        logged.labels = record.labels | logged.labels
        logged = self._current  # the conversation that the request continues, if any
        logged.lacks_tools |= record.omits_tools
        replies = [index for index, message in enumerate(logged.messages) if message.is_reply]
        _require_whole_history(logged.messages)
        if record.is_episode:
            counts = record.prompt_token_counts or (None,) * len(replies)
            logged.prompt_token_counts = dict(zip(reversed(replies), counts, strict=False))
            return
        if logged.request_length is None:
            logged.request_length = len(logged.messages)
        elif record.is_strict and len(logged.messages) > logged.request_length + 1:
            raise UserError("the output of a model call in the trace is several messages, not one reply.")
        elif any(record.prompt_token_counts) and logged.request_length in replies:
            logged.prompt_token_counts[logged.request_length] = record.prompt_token_counts[0]

    def _parse_object(self, line: int, entry: dict[str, Any]) -> None:
        if adapter := find_adapter(entry):
            for record in iter_trace_records(adapter, entry):
                self.parse_value(line, record)
            return
        if entry.keys() & QUESTION_KEYS and not has_history(entry):
            self._start_record()
            column = next(key for key in QUESTION_KEYS if key in entry)
            raise UserError(
                f"it is a data set's row with the column `{column}`, not a conversation. "
                "Give the file to `study` or `check`, or write the row as `messages`."
            )
        stored = entry.get("conversation")  # the Responses API names a conversation by its id
        if isinstance(stored, str | dict) and entry.keys() & {"input", "output"}:
            identifier = stored.get("id") if isinstance(stored, dict) else stored
            entry = {k: v for k, v in entry.items() if k != "conversation"}
            entry["stored_conversation"] = str(identifier)
        history = get_first_value(entry, (*HISTORY_KEYS, *INPUT_KEYS))
        envelope = get_first_value(entry, ENVELOPE_KEYS)
        reply = get_first_value(entry, REPLY_KEYS)
        if history is None and (thread := get_first_value(entry, (*THREAD_KEYS, "custom_id"))):
            if str(thread) not in self._by_id:
                self._by_id[str(thread)] = self._start_conversation() if self._by_id else self._current
            self._current = self._by_id[str(thread)]
        # Anthropic's and Ollama's responses continue a request's final assistant message.
        is_continuation = entry.keys() & {"stop_reason", "done"} or entry.get("type") == "message"
        if history is None and is_continuation and self._awaits_reply:
            self._mark_prefill()
            self._current.request_length = len(self._current.messages)
        if history is None and is_message(entry) and not isinstance(reply, dict):
            self._add_messages([entry])
            if is_continuation:
                self._record_usage(entry)
            return
        if isinstance(history, list) and not is_message(history[0]) and is_log(history):
            self._dispatch_value(line, history)
        elif history is not None:
            self._parse_request(entry, history)
        elif envelope is not None:
            self._dispatch_value(line, envelope)
        elif reply is None and not (self._is_whole and entry.keys() & {"usage_metadata", "done"}):
            self._parse_settings(entry)
        elif isinstance(reply, str) and not (self._awaits_reply or "done" in entry):
            self._start_conversation()
            raise UserError("it holds a reply to no request. Give its question as `messages`.")
        if reply is not None:
            if self._awaits_reply:
                self._current.request_length = len(self._current.messages)
            self._parse_response(line, reply)
            self._by_response[str(entry.get("id"))] = self._current, len(self._current.messages)
            self._last_response[self._conversation_id] = str(entry.get("id"))
        if reply is not None or (history is None and "usage_metadata" in entry):
            self._record_usage(entry)
        if "done" in entry:
            self._is_streaming = not entry["done"]

    def _record_usage(self, response: dict[str, Any]) -> None:
        logged, index = self._current, self._current.request_length
        if index is not None and index == len(logged.messages) - 1:
            counts = logged.prompt_token_counts
            counts[index] = read_prompt_token_count(response) or counts.get(index)
            logged.response_model = logged.response_model or str(response.get("model", ""))

    def _parse_settings(self, entry: dict[str, Any]) -> None:
        """Take the system prompt, the tools and the settings, which are beside the messages."""
        if not entry.keys() & {*SYSTEM_KEYS, *TOOL_KEYS, *HISTORY_KEYS, *INPUT_KEYS, *APPLIED_KEYS}:
            keys = ", ".join(f"{key:.40}" for key in list(entry)[:5]) or "no keys"
            raise UserError(f"an object with {keys} is not a message, a request or a response. {SUPPORTED_FORMATS}")
        request, logged = flatten_settings(entry), self._current
        if external := [key for key in EXTERNAL_CONTEXT_KEYS if request.get(key)]:
            raise UserError(f"the model also read `{external[0]}`. Put that text in a message.")
        is_chat = isinstance(request.get("tools"), list) and "messages" in request
        tools = read_tools(get_first_value(request, TOOL_KEYS), allow_bare=is_chat)
        logged.tools, logged.settings = tuple(tools) or logged.tools, read_settings(request)
        if system := extract_text(get_first_value(request, SYSTEM_KEYS)):
            logged.instructions = system
            logged.messages.insert(0, Message("system", system))

    def _parse_request(self, entry: dict[str, Any], history: Any) -> None:
        logged = self._start_conversation() if self._current.messages or self._current.problem else self._current
        consumed_keys = {*HISTORY_KEYS, *INPUT_KEYS, *SYSTEM_KEYS, *TOOL_KEYS, *REPLY_KEYS}
        consumed_keys |= {*APPLIED_KEYS, "stored_conversation"}
        logged.labels = {key: value for key, value in entry.items() if key not in consumed_keys}
        logged.model = str(get_first_value(entry, ("model", "model_id")) or "")
        self._is_whole, self._is_streaming = True, False
        self._conversation_id = entry.get("stored_conversation", "")
        earlier, inherited_count = self._inherit_history(entry)
        self._add_messages([{"role": "user", "content": history}] if isinstance(history, str) else history)
        # Data sets repeat a question there; chains add one.
        question = get_first_value(entry, INPUT_KEYS)
        is_chain = any(entry.get(key) is history for key in ("history", "chat_history"))
        repeatable = logged.messages[-1:] if is_chain else logged.messages
        is_repeated_question = any((m.role, m.content) == ("user", question) for m in repeatable)
        if question and question is not history and not is_repeated_question:
            self._add_messages([{"role": "user", "content": question}] if isinstance(question, str) else question)
        if entry:
            system, first = extract_text(get_first_value(entry, SYSTEM_KEYS)), logged.messages[:1]
            is_repeated = first and (first[0].role, first[0].content) == ("system", system)
            if system and is_repeated and "instructions" not in entry:
                del logged.messages[0]
            self._parse_settings(entry)
        request = flatten_settings(entry)
        if continues_last_message(request):
            self._mark_prefill()
        elif request.get("add_generation_prompt") is False and not any(m.is_reply for m in logged.messages[-1:]):
            unapplied = (*logged.settings.unapplied, "add_generation_prompt")
            logged.settings = replace(logged.settings, unapplied=unapplied)
        self._awaits_reply = True
        if logged.is_episode or not self._merges:
            return
        if earlier is None:
            self._current = self._index.merge_continuation(logged)
        elif len(earlier.messages) == inherited_count and is_same_agent(earlier, logged):
            self._current = merge_into(earlier, logged)
        if self._current is not logged:
            self.conversations.pop()

    def _inherit_history(self, entry: dict[str, Any]) -> tuple[LoggedConversation | None, int]:
        """Copy the messages that the server kept for `entry`. Return their source and count."""
        logged, previous = self._current, entry.get("previous_response_id")
        if self._conversation_id and not previous:
            previous = self._last_response.get(self._conversation_id)
            if previous is None:
                logged.remarks[STORED_CONVERSATION.format(self._conversation_id)] = None
        if not previous or (self._allow_missing_history and str(previous) not in self._by_response):
            return None, 0
        if str(previous) not in self._by_response:
            raise UserError(f"it continues the response {previous}, which the log lacks.")
        earlier, count = self._by_response[str(previous)]
        logged.messages = earlier.messages[bool(earlier.instructions) : count]
        logged.problem, logged.remarks = earlier.problem, dict(earlier.remarks)
        return earlier, count

    def _mark_prefill(self) -> None:
        messages = self._current.messages
        if messages and messages[-1].role == "assistant" and not messages[-1].tool_calls:
            messages[-1] = messages[-1].replace_fields(is_prefill=True)

    def _parse_response(self, line: int, reply: Any) -> None:
        match reply:
            case str():
                self._add_messages([{"role": "assistant", "content": reply}])
            case [dict(first), *_] if is_message(first):
                self._add_messages(reply)
            case [dict(first), *_]:  # of several choices, an agent goes on with the first
                choice = normalize_fields(first)
                message = get_first_value(choice, ("message", "content"))
                if message is None and (self._awaits_reply or "delta" in choice):
                    raise UserError("a response holds no whole message. Log it without streaming.")
                # Gemini's last chunk may be empty.
                if normalize_fields(message or {}).keys() - {"role"}:
                    self._add_messages([{"role": "assistant"} | message])
            case _:
                self._dispatch_value(line, reply)

    def _add_messages(self, entries: Any) -> None:
        logged, self._awaits_reply = self._current, False
        for entry in to_list(entries):
            try:
                append_entry(logged.messages, entry, logged.remarks, is_chunk=self._is_streaming)
            except UserError as error:
                raise UserError(f"message {len(logged.messages) + 1}: {error}") from error
            if len(logged.messages) > MAX_MESSAGES:
                raise UserError(f"it is over the limit of {MAX_MESSAGES:,} messages.")


def _has_calls(logged: LoggedConversation) -> bool:
    return any(message.tool_calls for message in logged.messages)


def _require_whole_history(messages: list[Message]) -> None:
    """Refuse a traced call whose first tool result follows no question or no call."""
    for index, message in enumerate(messages):
        if message.role == "tool":
            earlier = messages[:index]
            if not (any(m.role == "user" for m in earlier) and any(m.tool_calls for m in earlier)):
                raise UserError("the trace lacks the turns before a tool's result. Log whole requests.")
            return


def _describe_failure(status: Any, error: Any) -> str:
    while isinstance(error, dict) and (inner := error.get("message") or error.get("error")):
        error = inner
    parts = [f"status {status}"] * isinstance(status, int) + [quote_text(str(error)[:500], 120)] * bool(error)
    return ": ".join(parts)
