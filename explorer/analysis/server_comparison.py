"""Whether a logged call is reproduced here: its model, its prompt's length and its reply."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

from msgspec import field

from explorer.agent.templates.history import THOUGHT_EMPTY
from explorer.analysis.base import JsonObject
from explorer.analysis.query import Priority, RunQuery
from explorer.analysis.subject import Subject
from explorer.core.base import Record
from explorer.core.events import Emit
from explorer.core.runs import TIE_TOLERANCE, TokenIds
from explorer.core.units import Layout
from explorer.formatting import format_probability, quote_text

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

_CONTEXT_CHARACTERS = 24
_MAX_SHORT_REPLY_TOKENS = 64  # a longer reply is scored as a job, so that it delays no pane


class Divergence(Record, frozen=True):
    """The first token of a logged reply that greedy decoding does not write."""

    index: int = field(name="index")  # in the reply
    preceding_text: str = field(name="preceding_text")
    logged_token: str = field(name="logged_token")
    logged_logprob: float = field(name="logged_logprob")
    top_token: str = field(name="top_token")
    top_logprob: float = field(name="top_logprob")


class ReplyComparison(Record, frozen=True):
    divergence: Divergence | None = field(name="divergence", default=None)


class LoggedReplyQuery(RunQuery[ReplyComparison], frozen=True):
    """Compare `reply`, which follows the run's first `prompt_length` tokens, with greedy decoding."""

    label = "scoring the logged reply"
    prompt_length: int = field(name="prompt_length")
    reply: TokenIds = field(name="reply")

    @property
    def priority(self) -> Priority:
        return Priority.DETAIL if len(self.reply) <= _MAX_SHORT_REPLY_TOKENS else Priority.LONG_JOB

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> ReplyComparison:
        ids, tokens = (*self.run.ids[: self.prompt_length], *self.reply[:-1]), context.tokens
        rows = chain.from_iterable(context.backend.compute_logprobs(self.run, ids, self.prompt_length - 1))
        for index, (logged, row) in enumerate(zip(self.reply, rows, strict=True)):
            top = int(row.argmax())
            if row[top] - row[logged] < TIE_TOLERANCE:
                continue
            # The same text may be split into other tokens than those that the model wrote.
            if not tokens.decode_bytes(self.reply[index:]).startswith(tokens.bytes_of(top) or b"\xff"):
                preceding = tokens.decode_bytes(self.reply[:index]).decode(errors="replace")[-_CONTEXT_CHARACTERS:]
                logged_piece, top_piece = tokens.piece(logged), tokens.piece(top)
                return ReplyComparison(
                    Divergence(index, preceding, logged_piece, float(row[logged]), top_piece, float(row[top]))
                )
        return ReplyComparison()

    def is_valid_result(self, result: ReplyComparison, layout: Layout) -> bool:
        found = result.divergence
        return found is None or -1e9 < found.logged_logprob <= found.top_logprob <= 1


@dataclass(frozen=True)
class _ServedReply:
    prompt_length: int
    logged_prompt_length: int | None
    ids: TokenIds


def _find_served_reply(subject: Subject) -> _ServedReply | None:
    """Return the reply that contains the decision, if a server wrote it."""
    conversation, decision = subject.conversation, subject.decision
    if decision is None or not (counts := conversation.get_served_replies()):
        return None
    index = conversation.find_message_index(decision.thread, decision.position)
    thread = conversation.threads[decision.thread]
    span = thread.spans[index]
    # In a later thread the reply is history, which the template may have rewritten.
    is_original = all(len(earlier.spans) <= index for earlier in conversation.threads[: decision.thread])
    if index not in counts or not is_original or not 0 < span.start <= decision.position:
        return None
    # The first token of an empty thought replaces the last token of the prompt.
    is_merged = THOUGHT_EMPTY in conversation.remarks and counts[index] == span.start + 1
    return _ServedReply(span.start, span.start if is_merged else counts[index], thread.ids[span.start : span.stop])


def build_reply_query(subject: Subject) -> LoggedReplyQuery | None:
    served = _find_served_reply(subject)
    if served is None or not served.ids:
        return None
    return LoggedReplyQuery(subject.baseline_run, served.prompt_length, served.ids)


def describe_differences(subject: Subject) -> Iterator[str]:
    """Yield a remark for each sign that the decision's run is not the one that the server saw."""
    server_log = subject.conversation.server_log
    if server_log is None:
        return
    if subject.model and server_log.model and not _is_same_name(server_log.model, subject.model.name):
        logged_name = quote_text(_get_base_name(server_log.model), 60)
        yield f"The log names the model {logged_name}, and this is {_get_base_name(subject.model.name)}; see --model."
    served = _find_served_reply(subject)
    if served and served.logged_prompt_length not in (None, served.prompt_length):
        yield (
            f"The prompt has {served.prompt_length:,} tokens here and had {served.logged_prompt_length:,} on the "
            "server; --chat-template takes the server's template."
        )
    comparison = subject.get_result(build_reply_query(subject))
    if comparison and (found := comparison.divergence):
        location = f"after {quote_text(found.preceding_text, 60)}" if found.index else "at its start"
        yield (
            f"This model would not write the logged reply: {location} it prefers {quote_text(found.top_token)} "
            f"({format_probability(found.top_logprob)}) to {quote_text(found.logged_token)} "
            f"({format_probability(found.logged_logprob)})."
        )


def serialize_comparison(subject: Subject) -> JsonObject:
    server_log, served = subject.conversation.server_log, _find_served_reply(subject)
    if server_log is None or served is None:
        return {}
    comparison = subject.get_result(build_reply_query(subject))
    return {
        "logged_call": {
            "model": _get_base_name(server_log.model) or None,
            "prompt_tokens": served.prompt_length,
            "logged_prompt_tokens": served.logged_prompt_length,
            "reply_reproduced": comparison and comparison.divergence is None,
            "divergence": comparison and comparison.divergence,
        }
    }


def _get_base_name(name: str) -> str:
    """Return `name` without its owner or directory, which an export must not reveal."""
    return re.split(r"[/\\]", name.rstrip("/\\"))[-1]


def _is_same_name(logged: str, loaded: str) -> bool:
    """A server's name for a model may add a quantisation or a file suffix to that of its source."""
    logged, loaded = (re.sub(r"[\W_]", "", _get_base_name(name)).lower() for name in (logged, loaded))
    return re.fullmatch(rf"{re.escape(loaded)}((gguf|awq|gptq|latest|(i?q|b?fp?|int)\d)\w*)?", logged[:200]) is not None
