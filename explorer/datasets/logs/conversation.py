"""A conversation as a log holds it, and the merging of requests that continue one another."""

from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from explorer.core.scenario import Message, Tool
from explorer.datasets.request_settings import (
    RequestSettings,
)


@dataclass
class LoggedConversation:
    messages: list[Message] = field(default_factory=list)
    tools: tuple[Tool, ...] = ()
    labels: dict[str, Any] = field(default_factory=dict)  # the other keys beside its messages
    problem: str = ""  # why it cannot be used
    settings: RequestSettings = field(default_factory=RequestSettings)
    remarks: dict[str, None] = field(default_factory=dict)  # on what the reader changed
    instructions: str = ""  # the first message, if it was logged beside the others
    # The message count of the latest request, if that has a response or failed.
    request_length: int | None = None
    failure: str = ""  # the status and error of the latest request
    model: str = ""  # the name in the latest request
    response_model: str = ""  # the name in its response
    # By message index, each reply that a server returned, with its count of the prompt's tokens.
    prompt_token_counts: dict[int, int | None] = field(default_factory=dict)
    lacks_tools: bool = False  # the model was shown tools that the log does not define
    has_exchange: bool = False  # its request is logged whole, with the response or the error
    # These four are as in `TraceRecord`.
    start_time: str = ""
    is_model_call: bool = True
    is_episode: bool = False
    is_strict: bool = False


class ConversationIndex:
    """Finds the earlier conversation that a request repeats and extends."""

    def __init__(self) -> None:
        self._by_content: dict[int, LoggedConversation] = {}

    def merge_continuation(self, logged: LoggedConversation) -> LoggedConversation:
        """Merge `logged` into the earlier conversation that is its prefix. Return that one, or else `logged`."""
        hashes = list(map(_hash_message, logged.messages))
        prefix_hashes = list(accumulate(hashes, lambda *both: hash(both), initial=hash(logged.tools)))
        for earlier in filter(None, map(self._by_content.get, reversed(prefix_hashes[1:]))):
            # Only a retry of a failed request continues a conversation without extending it.
            if earlier.problem or len(earlier.messages) >= len(hashes) + bool(earlier.failure):
                continue
            is_prefix = list(map(_hash_message, earlier.messages)) == hashes[: len(earlier.messages)]
            if is_prefix and is_same_agent(earlier, logged):
                _restore_thoughts(earlier, logged)
                logged = merge_into(earlier, logged)
                break
        self._by_content[prefix_hashes[-1]] = logged
        return logged


def merge_into(earlier: LoggedConversation, logged: LoggedConversation) -> LoggedConversation:
    """Give `earlier` the messages and settings of `logged`, and return it."""
    unapplied = tuple(dict.fromkeys(earlier.settings.unapplied + logged.settings.unapplied))
    earlier.settings = replace(logged.settings, unapplied=unapplied)
    earlier.messages, earlier.remarks = logged.messages, earlier.remarks | logged.remarks
    earlier.request_length, earlier.failure, earlier.model = None, "", logged.model
    earlier.response_model = ""
    return earlier


def _restore_thoughts(earlier: LoggedConversation, logged: LoggedConversation) -> None:
    """Copy the thoughts and prefill marks of `earlier`, which a later request often omits, to `logged`."""
    for index, old in enumerate(earlier.messages):
        new = logged.messages[index].replace_fields(is_prefill=old.is_prefill)
        if old.reasoning and not new.reasoning:
            resent_count = len(earlier.messages) - 1 - index
            lifetime = resent_count if old.reasoning_lifetime is None else old.reasoning_lifetime
            new = new.replace_fields(reasoning=old.reasoning, reasoning_lifetime=lifetime)
        logged.messages[index] = new


def is_same_agent(first: LoggedConversation, second: LoggedConversation) -> bool:
    """Return whether two requests give the template the same input, apart from their turns."""
    return (first.tools, first.settings, first.instructions) == (second.tools, second.settings, second.instructions)


def _hash_message(message: Message) -> int:
    calls = tuple((call.name, call.arguments) for call in message.tool_calls)
    return hash((message.role, message.content, calls))
