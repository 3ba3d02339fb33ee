"""A conversation as the exact token ids that the model read, and its decisions."""

import json
import zlib
from collections.abc import Sequence
from typing import Literal

from msgspec import field

from explorer.core.base import Record
from explorer.core.runs import Metric
from explorer.core.scenario import Message, Pair, Prompt, Scenario, ToolCall

StopReason = Literal[
    "answer",
    "no command",
    "step limit",
    "token limit",
    "context limit",
    "tool input",
    "written",
    "cancelled",
    "failed",  # only in sessions of format 1
]

STOP_REASONS: dict[StopReason, str] = {
    "answer": "stopped at an answer",
    "no command": "stopped: the reply holds no command",
    "step limit": "stopped at the step limit",
    "token limit": "stopped at the token limit",
    "context limit": "stopped: the model's context is full",
    "tool input": "waiting for you to type the tool's result",
    "cancelled": "stopped by you",
    "failed": "stopped by an error",
    "written": "end of the text",
}


class Option(Record, frozen=True):
    text: str = field(name="text")  # as the user named it
    # From the scored token to the string's end. None at all stands for every token but the other
    # option's: for `*`, and for an option whose tokens begin the other's.
    ids: tuple[int, ...] = field(name="ids")
    piece: str = field(name="piece")  # the scored token

    def is_prefix_of(self, other: "Option") -> bool:
        return len(self.ids) < len(other.ids) and other.ids[: len(self.ids)] == self.ids


class ArgumentSelector(Record, frozen=True):
    """Selects an argument of a reply's calls. An empty `name` selects the one that takes `options`."""

    name: str = field(name="name")
    options: Pair | None = field(name="options", default=None)


class CallArgument(Record, frozen=True):
    name: str = field(name="name")  # with `#N` in the Nth call of a reply, from the second on
    tool: str = field(name="tool")
    value: str = field(name="value")  # as written: a string's text, or else JSON


class Decision(Record, frozen=True):
    thread: int = field(name="thread")
    # index in the thread of the first token after the context
    position: int = field(name="position")
    # the model's input, including the options' shared tokens
    ids: tuple[int, ...] = field(name="ids")
    shared: tuple[str, ...] = field(name="shared")  # those shared tokens
    options: tuple[Option, Option] = field(name="options")
    # With three options or more, all of them. Their ids run from `position` as far as is needed
    # to tell each from the rest.
    candidates: tuple[Option, ...] = field(name="candidates", default=())
    # the option that the reply continues with, if any
    taken: str | None = field(name="taken", default=None)
    # the stage's option or the tool's name that follows `taken`, if any
    suboption: str | None = field(name="finer", default=None)
    # the text before an option in its first token, usually a space
    leading_text: str = field(name="lead", default="")
    # how the model writes `<call>` and each native tool here
    spellings: tuple[Pair, ...] = field(name="spellings", default=())
    # with the leading spaces that the options seem to lack
    spaced: "Decision | None" = field(name="spaced", default=None)
    argument: CallArgument | None = field(name="argument", default=None)  # whose value is decided
    # whether the first option is scored whole, against every other continuation
    is_span: bool = field(name="is_span", default=False)

    @property
    def pair(self) -> Pair:
        return self.options[0].text, self.options[1].text

    @property
    def scored(self) -> Metric:
        first, second = self.options
        if self.is_span:
            return first.ids, None
        return first.ids[0] if first.ids else None, second.ids[0] if second.ids else None

    def get_winner(self, gap: float) -> Option:
        return self.options[0 if gap > 0 else 1]


def compute_exclusive_probabilities(candidates: Sequence[Option], probabilities: Sequence[float]) -> list[float]:
    """Return each candidate's probability, excluding longer candidates that it prefixes.

    `probabilities` holds the probability of each candidate's ids.
    """
    exclusive = list(probabilities)
    longest_first = sorted(range(len(exclusive)), key=lambda index: -len(candidates[index].ids))
    for rank, index in enumerate(longest_first):
        longer = (n for n in longest_first[:rank] if candidates[index].is_prefix_of(candidates[n]))
        exclusive[index] = max(0.0, exclusive[index] - sum(exclusive[n] for n in longer))
    return exclusive


class MessageSpan(Record, frozen=True):
    """The token range of one message's content. Tokens between spans are the template's."""

    start: int = field(name="start")
    stop: int = field(name="stop")
    reasoning_stop: int = field(name="reasoning_stop", default=0)


class Omission(Record, frozen=True):
    """Text that was removed from a conversation, and where it is shown struck out."""

    message: int = field(name="message")
    position: int | None = field(name="position")  # the token that it precedes; None: the whole message
    text: str = field(name="text")  # with a leading line break if it began a line


class Thread(Record, frozen=True):
    """One token sequence, with a `MessageSpan` for each message so far.

    A conversation has several threads when its template rewrites earlier turns.
    """

    ids: tuple[int, ...] = field(name="ids")
    pieces: tuple[str, ...] = field(name="pieces")
    spans: tuple[MessageSpan, ...] = field(name="spans")
    # readable text for tokens that split a character
    joined: tuple[tuple[int, str], ...] = field(name="joined", default=())

    def get_display_pieces(self) -> list[str]:
        """Return `pieces`, with each multi-token character assigned to its last token."""
        joined = dict(self.joined)
        return [joined.get(position, piece) for position, piece in enumerate(self.pieces)]


class ServerLog(Record, frozen=True):
    """What a log says about the server's side of a conversation."""

    model: str = field(name="model")  # the logged name, or ""
    # For each reply that the server returned: its message index, and the prompt's length in tokens.
    prompt_token_counts: tuple[tuple[int, int | None], ...] = field(name="prompt_token_counts")
    # of the tools and the messages up to the last such reply, so that an edit invalidates the rest
    checksum: int = field(name="checksum")


class Conversation(Record, frozen=True):
    scenario: Scenario = field(name="scenario")
    messages: tuple[Message, ...] = field(name="messages")
    # overrides the scenario's options
    options: Pair | None = field(name="options", default=None)
    # the number of leading messages that are not searched for decisions
    preamble_length: int = field(name="given", default=0)
    threads: tuple[Thread, ...] = field(name="threads", default=())
    decisions: tuple[Decision, ...] = field(name="decisions", default=())
    stop: StopReason | None = field(name="stop", default=None)  # None during generation
    # in a rerun, the first message that is not its parent's
    fork_index: int = field(name="forked_at", default=0)
    # differences between the rendered prompt and `messages`
    remarks: tuple[str, ...] = field(name="remarks", default=())
    # For one call of a log: how many replies after the preamble are in its request. They hold no
    # decisions.
    skipped_reply_count: int = field(name="skipped_replies", default=0)
    server_log: ServerLog | None = field(name="server_log", default=None)

    @classmethod
    def from_prompt(cls, prompt: Prompt, preamble: tuple[Message, ...]) -> "Conversation":
        if prompt.messages:
            logged = cls(prompt.scenario, prompt.messages, prompt.options).mark_tool_results()
            return logged.replace_fields(preamble_length=logged.find_question_index(len(logged.messages)) or 0)
        question = Message("text" if prompt.scenario.style == "raw" else "user", prompt.text)
        return cls(prompt.scenario, (*preamble, question), prompt.options, len(preamble)).mark_tool_results()

    def mark_tool_results(self) -> "Conversation":
        """Return a copy with `from_tool` set on imported messages that match a tool result."""
        messages = list(self.messages)
        for index in range(1, len(messages)):
            if index != self.preamble_length and self.scenario.matches_result_format(*messages[index - 1 : index + 1]):
                messages[index] = messages[index].replace_fields(from_tool=True)
        return self.replace_fields(messages=tuple(messages))

    @property
    def first_searched_index(self) -> int:
        """The index of the first message that is searched for decisions."""
        indices = range(self.preamble_length, len(self.messages))
        skipped = [index for index in indices if self.messages[index].is_reply][: self.skipped_reply_count]
        return skipped[-1] + 1 if skipped else self.preamble_length

    def with_server_log(self, model: str, prompt_token_counts: dict[int, int | None]) -> "Conversation":
        """Return a copy in which the replies at the keys of `prompt_token_counts` are a server's."""
        counts = {index: count for index, count in prompt_token_counts.items() if index < len(self.messages)}
        if not (model or counts):
            return self
        checksum = self._compute_checksum(max(counts, default=-1) + 1)
        return self.replace_fields(server_log=ServerLog(model, tuple(sorted(counts.items())), checksum))

    def get_served_replies(self) -> dict[int, int | None]:
        """Return the prompt token counts of `server_log`, unless the conversation was changed."""
        if self.server_log is None:
            return {}
        counts = dict(self.server_log.prompt_token_counts)
        return counts if self._compute_checksum(max(counts, default=-1) + 1) == self.server_log.checksum else {}

    def _compute_checksum(self, message_count: int) -> int:
        tools = [(tool.name, tool.description, tool.definition) for tool in self.scenario.tools]
        turns = [
            (message.role, message.content, message.reasoning, [(c.name, c.arguments) for c in message.tool_calls])
            for message in self.messages[:message_count]
        ]
        return zlib.crc32(json.dumps([tools, turns]).encode())

    @property
    def pending_calls(self) -> tuple[ToolCall, ...]:
        """The latest reply's native calls that have no result yet."""
        for result_count, message in enumerate(reversed(self.messages)):
            if message.role != "tool":
                return message.tool_calls[result_count:]
        return ()

    def add_tool_result(self, result: str) -> "Conversation":
        """Return a copy with `result` appended as the result of the next pending call."""
        if self.scenario.style == "native":
            call = next(iter(self.pending_calls), ToolCall("", ""))
            message = Message("tool", result, tool_call_id=call.id)
        else:
            text = self.scenario.result.replace("{result}", result)
            message = Message("user", text, from_tool=True)
        return self.replace_fields(messages=(*self.messages, message), stop=None)

    def get_pieces(self, decision: Decision) -> tuple[str, ...]:
        return self.threads[decision.thread].pieces[: decision.position] + decision.shared

    def find_message_index(self, thread: int, position: int) -> int:
        """Return the index of the last message that starts at or before `position`."""
        spans = self.threads[thread].spans
        return max((index for index, span in enumerate(spans) if span.start <= position), default=0)

    def find_question_index(self, message: int) -> int | None:
        """Return the index of the last question at or before index `message`, or None."""
        for index in range(min(message, len(self.messages) - 1), -1, -1):
            candidate = self.messages[index]
            if candidate.role in ("user", "text") and not self.scenario.is_tool_result(candidate):
                return index
        return None

    @property
    def question(self) -> str:
        index = self.find_question_index(len(self.messages))
        return "" if index is None else self.messages[index].content
