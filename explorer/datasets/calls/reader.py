"""Enumerate the model calls of a log.

A request with its response is one call. In a transcript, which logs no requests, each assistant
turn is one.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import msgspec

from explorer.core.scenario import Message
from explorer.datasets.calls.source import LogSource, iter_log_records
from explorer.datasets.logs.conversation import LoggedConversation
from explorer.datasets.logs.parser import NO_MESSAGES, parse_requests
from explorer.datasets.logs.shapes import is_exchange
from explorer.errors import UserError
from explorer.formatting import format_count
from explorer.json_stream import JsonRecord, TornLineError

TORN_LINE = "The log's last line is incomplete, and is left out."
TORN_FILE = "its only line is not valid JSON: it ends before its value does."

_CHAIN_KEYS = ("previous_response_id", "conversation")


@dataclass(frozen=True)
class LogPosition:
    offset: int = 0  # in bytes
    line: int = 1
    call_count: int = 0  # before `offset`


@dataclass(frozen=True)
class LoggedCall:
    number: int  # 1-based, as for --call
    end: LogPosition  # from which `iter_calls` yields the calls that are appended later
    # Returns the request's messages and then its reply, if any. An unreadable call has a
    # `problem`. The turns that a server kept for `previous_response_id` need `find_call`.
    parse: Callable[[], LoggedConversation] = field(repr=False)
    exchange: dict[str, Any] | None = field(default=None, repr=False)  # a line that `record` writes


_START = LogPosition()


def iter_calls(source: LogSource, start: LogPosition = _START) -> Iterator[LoggedCall]:
    """Yield the calls after `start`. An incomplete last line is left for a later iteration."""
    return _number_calls(iter_log_records(source, start.offset, start.line), start.call_count)


def find_call(source: LogSource, number: int | None) -> LoggedConversation:
    """Return call `number`, or the last if None, with the turns that it inherits from a chain."""
    remarks: dict[str, None] = {}

    def iter_records() -> Iterator[JsonRecord]:
        for record in iter_log_records(source):
            if isinstance(record.value, TornLineError):
                remarks[TORN_LINE] = None
            yield record

    call, chain = None, list[tuple[int, bytes]]()
    for call in _number_calls(iter_records(), 0):
        if call.exchange and "input" in call.exchange["request"]:  # encoded, to save memory
            chain.append((call.end.line - 1, msgspec.json.encode(call.exchange)))
        if call.number == number:
            break
    if call is None:
        raise UserError(TORN_FILE if remarks else NO_MESSAGES)
    if number not in (None, call.number):
        torn_hint = " Its last line is incomplete." * bool(remarks)
        raise UserError(f"it holds {format_count(call.number, 'call')}. There is no call {number}.{torn_hint}")
    if call.exchange and "input" in (request := call.exchange["request"]) and any(map(request.get, _CHAIN_KEYS)):
        logged = parse_requests((line, msgspec.json.decode(data)) for line, data in chain)[-1]
    else:
        logged = call.parse()
    return replace(logged, remarks=logged.remarks | remarks)


def select_last_call(logged: LoggedConversation) -> LoggedConversation:
    return _cut_call(logged, _list_reply_indices(logged)[-1])


def _number_calls(records: Iterator[JsonRecord], count: int) -> Iterator[LoggedCall]:
    pending: list[JsonRecord] = []  # values that may depend on their neighbours
    for record in records:
        value = record.value
        if isinstance(value, TornLineError):
            break
        if not (is_exchange(value) or (isinstance(value, UserError) and count and not pending)):
            pending.append(record)
            continue
        for call in _split_calls(pending, count):
            count = call.number
            yield call
        pending, count = [], count + 1
        end = LogPosition(record.end_offset, record.end_line, count)
        yield LoggedCall(count, end, partial(_parse_exchange, record), value if is_exchange(value) else None)
    yield from _split_calls(pending, count)


def _parse_exchange(record: JsonRecord) -> LoggedConversation:
    parsed = parse_requests([(record.line, record.value)], allow_missing_history=True)
    return parsed[-1] if parsed else LoggedConversation(problem=f"line {record.line}: its request has no messages.")


def _split_calls(records: list[JsonRecord], count: int) -> Iterator[LoggedCall]:
    if not records:
        return
    conversations = parse_requests((record.line, record.value) for record in records)
    conversations = [logged for logged in conversations if logged.is_model_call]
    if all(logged.start_time for logged in conversations):  # exports list the newest span first
        conversations.sort(key=lambda logged: logged.start_time)
    parsers = [partial(_cut_call, logged, index) for logged in conversations for index in _list_reply_indices(logged)]
    end = LogPosition(records[-1].end_offset, records[-1].end_line, count + len(parsers))
    for number, parse in enumerate(parsers, count + 1):
        yield LoggedCall(number, end, parse)


def _list_reply_indices(logged: LoggedConversation) -> list[int]:
    """Return the index of each call's reply. That of a reply which is not logged is past the end."""
    messages = logged.messages
    first = logged.request_length
    if logged.is_episode:
        first = min(logged.prompt_token_counts, default=len(messages))
    elif first is None:  # a request has a `model`, and cannot end with a reply
        is_request = logged.model and not any(message.is_reply for message in messages[-1:])
        first = len(messages) if is_request else 0
    indices = [index for index in range(max(first, 1), len(messages)) if messages[index].is_reply]
    return indices if indices and not logged.problem else [len(messages)]


def _cut_call(logged: LoggedConversation, reply_index: int) -> LoggedConversation:
    messages: list[Message] = logged.messages[: reply_index + 1]
    return replace(logged, messages=messages, request_length=reply_index)
