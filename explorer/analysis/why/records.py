"""The input and the result of a search for causes."""

from functools import lru_cache
from typing import Literal

from msgspec import field

from explorer.core.base import Record
from explorer.core.conversation import Conversation, Decision, Thread
from explorer.core.runs import TokenIds
from explorer.core.scenario import Message

Level = Literal["exchange", "message", "call", "tool", "sentence", "item", "word"]
Verdict = Literal["not_reproduced", "cause", "no_cause", "fragile", "incomplete"]


class Target(Record, frozen=True, cache_hash=True):
    """A decision to explain. It does not depend on what the reply says after the decision."""

    prompt: Conversation = field(name="prompt")  # with one thread, which ends where the reply begins
    decision: Decision = field(name="decision")
    thought_length: int = field(name="thought_length")  # in tokens, at the reply's start
    # Whether the decision is judged at its own token, with the reply's beginning given. That applies to
    # raw text and to placed decisions, which a new reply need not reach.
    is_forced: bool = field(name="is_forced")

    @property
    def forced_ids(self) -> TokenIds:
        """The reply's tokens between its thought and the scored token."""
        return self.decision.ids[len(self.prompt.threads[0].ids) + self.thought_length :]


class Part(Record, frozen=True):
    index: int = field(name="index")  # among the candidates
    level: Level = field(name="level")
    first: int = field(name="first")  # token positions in the unreduced prompt
    last: int = field(name="last")
    text: str = field(name="text")
    source: str = field(name="source")  # such as "system" or "tool result"


class Suspect(Record, frozen=True):
    part: Part = field(name="part")
    estimate: float = field(name="estimate")  # of the gap's change if the decision cannot attend to it


class Cause(Record, frozen=True):
    parts: tuple[Part, ...] = field(name="parts")
    gap: float = field(name="gap")  # without the parts
    instead: str = field(name="instead")  # the beginning of what the model then writes
    ids: TokenIds = field(name="ids")  # the model's input at the decision, without the parts

    @property
    def token_count(self) -> int:
        return sum(part.last + 1 - part.first for part in self.parts)


class Explanation(Record, frozen=True):
    verdict: Verdict = field(name="verdict")
    causes: tuple[Cause, ...] = field(name="causes", default=())  # shortest first
    preconditions: tuple[Part, ...] = field(name="preconditions", default=())
    instead: str = field(name="instead", default="")  # with `not_reproduced`
    # whether each random removal changed the decision
    controls: tuple[bool, ...] = field(name="controls", default=())


@lru_cache(8)
def build_target(conversation: Conversation, decision: Decision) -> Target | None:
    """Return the target for `decision`, or None if it lies outside every reply of a chat."""
    index = conversation.find_message_index(decision.thread, decision.position)
    thread, messages = conversation.threads[decision.thread], conversation.messages
    span, is_raw = thread.spans[index], conversation.scenario.style == "raw"
    start, spans = span.start, thread.spans[:index]
    if is_raw:  # all text before the decision is the prompt
        start, spans = decision.position, (span.replace_fields(start=0, stop=decision.position),)
        messages, index = (Message("text", "".join(thread.get_display_pieces()[:start])),), 1
    elif not messages[index].is_reply or not span.start <= decision.position <= span.stop:
        return None
    joined = tuple(entry for entry in thread.joined if entry[0] < start)
    prompt = Conversation(
        conversation.scenario,
        messages[:index],
        decision.pair if is_raw else conversation.options,
        min(conversation.preamble_length, index),
        (Thread(thread.ids[:start], thread.pieces[:start], spans, joined),),
        skipped_reply_count=conversation.skipped_reply_count,
    )
    positions = {(other.thread, other.position) for other in conversation.decisions}
    is_placed = not decision.argument and (decision.thread, decision.position) not in positions
    has_thought = not (is_raw or is_placed) and start < span.reasoning_stop <= decision.position
    return Target(prompt, decision, (span.reasoning_stop - start) * has_thought, is_raw or is_placed)
