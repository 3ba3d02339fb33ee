"""Mapping of messages to token spans, for which chat templates give no offsets."""

import codecs
import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from operator import attrgetter, itemgetter

from explorer.agent.parsing.reasoning import ReasoningFormat
from explorer.agent.templates.tokens import TokenCodec
from explorer.core.alignment import count_common_prefix
from explorer.core.conversation import Conversation, Decision, MessageSpan, Thread
from explorer.core.scenario import RAW_TEXT, Message

_HEADER_BYTES = 64
_SHORT_MESSAGE_BYTES = 200
_EMPTY_THREAD = Thread((), (), ())


def get_byte_offsets(tokens: TokenCodec, ids: Sequence[int]) -> list[int]:
    """Return the start offset of each token, followed by the end offset of the last."""
    return [0, *accumulate(len(tokens.bytes_of(token)) for token in ids)]


def make_thread(
    tokens: TokenCodec, ids: Sequence[int], spans: Sequence[MessageSpan], base: Thread = _EMPTY_THREAD
) -> Thread:
    """Return the thread of `ids`, reusing the pieces of the prefix that it shares with `base`."""
    ids = tuple(ids)
    start = count_common_prefix(base.ids, ids)
    while start and "\\x" in base.pieces[start - 1]:  # back to the start of a split character
        start -= 1
    pieces = base.pieces[:start] + tuple(map(tokens.piece, ids[start:]))
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    split = (index for index in range(start, len(ids)) if "\\x" in pieces[index])
    joined = tuple((index, decoder.decode(tokens.bytes_of(ids[index]))) for index in split)
    reused = base.joined[: bisect_left(base.joined, start, key=itemgetter(0))]
    return Thread(ids, pieces, tuple(spans), reused + joined)


def extend_threads(
    tokens: TokenCodec,
    reasoning_format: ReasoningFormat,
    threads: tuple[Thread, ...],
    ids: Sequence[int],
    messages: Sequence[Message],
    *,
    exact: bool,
    hides_calls: bool,
) -> tuple[Thread, ...]:
    """Add a fresh rendering: to the last thread if it continues that one, else as a new thread.

    Without `exact`, equal text is enough, and the ids that the model really wrote are kept.
    With `hides_calls`, the rendering holds no calls to search for.
    """
    last, ids = threads[-1] if threads else _EMPTY_THREAD, tuple(ids)
    spans = last.spans
    kept = last.ids[: spans[-1].stop] if spans else ()
    shared_count = count_common_prefix(kept, ids)
    if shared_count < len(kept) and not exact:
        text = tokens.decode_bytes(kept[shared_count:])
        boundary = shared_count + bisect_left(get_byte_offsets(tokens, ids[shared_count:]), len(text))
        if tokens.decode_bytes(ids[shared_count:boundary]) == text:
            ids, shared_count = kept + ids[boundary:], len(kept)
    if shared_count == len(kept):
        threads = threads[:-1]
    else:
        spans = spans[: bisect_left(spans, shared_count, key=attrgetter("stop"))]
    pending = [m.replace_fields(tool_calls=()) if hides_calls else m for m in messages[len(spans) :]]
    located = _locate_messages(tokens, reasoning_format, ids, pending, spans)
    return (*threads, make_thread(tokens, ids, located, last))


def fork_conversation(tokens: TokenCodec, conversation: Conversation, decision: Decision) -> Conversation:
    """Truncate `conversation` at the start of the reply that contains `decision`."""
    index = conversation.find_message_index(decision.thread, decision.position)
    is_past = decision.position > conversation.threads[decision.thread].spans[index].stop
    if is_past or conversation.messages[index].role != "assistant":  # only text can go on there
        ids = decision.ids[: decision.position]
        message = Message("text", tokens.decode_bytes(ids).decode(errors="replace"))
        thread = make_thread(tokens, ids, [MessageSpan(0, len(ids))])
        return Conversation(RAW_TEXT, (message,), threads=(thread,), fork_index=1)

    def truncate_thread(thread: Thread) -> Thread:
        if len(thread.spans) <= index:
            return thread
        return make_thread(tokens, thread.ids[: thread.spans[index].start], thread.spans[:index])

    earlier = conversation.threads[: decision.thread]
    intact_count = sum(len(thread.spans) <= index for thread in earlier)
    kept = (*map(truncate_thread, earlier[: intact_count + 1]), truncate_thread(conversation.threads[decision.thread]))
    return conversation.replace_fields(
        messages=conversation.messages[:index],
        preamble_length=min(conversation.preamble_length, index),
        threads=kept,
        decisions=tuple(
            other
            for other in conversation.decisions
            if conversation.find_message_index(other.thread, other.position) < index
        ),
        stop=None,
        fork_index=index,
    )


def _locate_messages(
    tokens: TokenCodec,
    reasoning_format: ReasoningFormat,
    ids: tuple[int, ...],
    messages: Sequence[Message],
    known_spans: tuple[MessageSpan, ...],
) -> list[MessageSpan]:
    """Return `known_spans` and then the spans of `messages`, which follow those in `ids`."""
    origin = known_spans[-1].stop if known_spans else 0
    text, offsets = tokens.decode_bytes(ids[origin:]), get_byte_offsets(tokens, ids[origin:])
    spans, after = list(known_spans), 0
    for message in messages:
        first, last = after, len(ids) - origin
        if message.role != "text":
            start, stop = _find_message_bytes(text, offsets[after], message, reasoning_format)
            first = max(after, bisect_right(offsets, start) - 1)
            last = max(first, bisect_left(offsets, stop))
        spans.append(MessageSpan(origin + first, origin + last))
        after = last
    return spans


def _find_message_bytes(
    text: bytes, cursor: int, message: Message, reasoning_format: ReasoningFormat
) -> tuple[int, int]:
    """Return the byte range of `message` in `text`; empty if the template rewrote it."""
    header = text.find(message.role.encode(), cursor, cursor + _HEADER_BYTES)
    origins = [header + len(message.role), cursor] if header >= 0 else [cursor]
    forms = [
        message.content,
        reasoning_format.split_reasoning(message.content)[1],
        json.dumps(message.content, ensure_ascii=False)[1:-1],
        message.content.partition("\n")[0],  # a template may rejoin text parts
        *(call.name for call in message.tool_calls),
    ]
    for needle in filter(None, (form.strip().encode() for form in forms)):
        # A short question may also occur in the tools' definitions, but not as a whole turn.
        if message.role == "user" and len(needle) < _SHORT_MESSAGE_BYTES:
            turn = re.compile(rb"(?<![\w\"'])" + re.escape(needle) + rb"(?=\s*(?:[<\[]|\Z))")
            if match := turn.search(text, origins[0]):
                return match.span()
        for origin in origins:
            if (start := text.find(needle, origin)) >= 0:
                return start, start + len(needle)
    return cursor, cursor
