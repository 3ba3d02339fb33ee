"""Queries that generate the agent's replies, and that position a decision in them."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from msgspec import field

from explorer.analysis.query import Priority, Query
from explorer.core.conversation import Conversation, Decision
from explorer.core.events import Emit, QueryResult
from explorer.core.runs import Run
from explorer.core.scenario import RAW_TEXT, Pair
from explorer.core.units import Layout

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

_STREAM_SECONDS = 0.04


class GenerationQuery(Query[Conversation], frozen=True, kw_only=True):
    persistent = True
    opening: Conversation = field(name="opening")
    # an earlier result, so that no tool is run twice
    known: Conversation | None = field(name="known", default=None)

    def stream_conversation(self, context: "AnalysisContext") -> Iterator[Conversation]:
        raise NotImplementedError

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> Conversation:
        """Emit partial conversations, throttled because a fast model outpaces the display."""
        last_emit, last_counts, conversation = 0.0, (0, 0), self.opening
        for conversation in self.stream_conversation(context):
            counts = len(conversation.messages), len(conversation.decisions)
            due = counts != last_counts or time.monotonic() - last_emit > _STREAM_SECONDS
            if due and not conversation.stop:
                last_emit, last_counts = time.monotonic(), counts
                emit(QueryResult(conversation))
        return conversation

    def is_valid_result(self, result: Conversation, layout: Layout) -> bool:
        return is_valid_conversation(result)

    def is_complete(self, result: Conversation) -> bool:
        return result.stop not in (None, "cancelled")

    def merge_results(self, earlier: Conversation, unfinished: Conversation) -> Conversation:
        return max(unfinished, earlier, key=_get_progress).replace_fields(stop=unfinished.stop)

    def resume_from(self, earlier: Conversation) -> Self:
        return self.replace_fields(known=earlier)

    def prepare_verification(self, stored: Conversation, layout: Layout) -> tuple[Self, Conversation]:
        return self.resume_from(stored), stored

    def to_comparable(self, result: Conversation, layout: Layout) -> object:
        """Return each thread's text, or None for an interrupted reply, which is unverifiable."""
        texts = tuple("".join(thread.pieces) for thread in result.threads)
        return texts if self.is_complete(result) else None


class ConversationQuery(GenerationQuery, frozen=True, tag="Converse"):
    """Tokenize the new messages, and generate a reply if it is the agent's turn."""

    label = "writing"
    default_priority = Priority.REPLY

    def stream_conversation(self, context: "AnalysisContext") -> Iterator[Conversation]:
        if self.opening.stop:
            return iter([self.opening])
        return context.create_agent(self.opening.scenario).run_conversation(self.opening, self.known)


class RerunQuery(GenerationQuery, frozen=True, tag="Rerun"):
    """Keep the ids up to `decision`, and generate from there under `run`'s interventions."""

    label = "rerunning"
    decision: Decision = field(name="decision")
    run: Run = field(name="run")

    @property
    def subject(self) -> Run:
        return self.run

    def stream_conversation(self, context: "AnalysisContext") -> Iterator[Conversation]:
        agent = context.create_agent(self.opening.scenario, self.run)
        return agent.rerun_from_decision(self.opening, self.decision, self.known)


class DecisionQuery(Query[Decision], frozen=True):
    label = "moving the decision"
    default_priority = Priority.VIEW
    conversation: Conversation
    thread: int
    position: int
    options: Pair | None

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> Decision:
        agent = context.create_agent(self.conversation.scenario)
        return agent.make_decision(self.conversation, self.thread, self.position, self.options)


class TopTwoOptionsQuery(Query[Decision], frozen=True):
    """`decision` with the run's two most probable tokens there as its options."""

    label = "moving the decision"
    default_priority = Priority.VIEW
    run: Run
    decision: Decision

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> Decision:
        first, second, *_ = context.backend.compute_lens(self.run, self.decision.scored)[1][-1].tolist()
        return context.create_agent(RAW_TEXT).resolver.resolve_tokens(self.decision, first, second)


def _get_progress(conversation: Conversation) -> tuple[int, int]:
    threads = conversation.threads
    return len(conversation.messages), len(threads[-1].ids) if threads else 0


def is_valid_conversation(conversation: Conversation) -> bool:
    messages, scenario = conversation.messages, conversation.scenario
    return (
        0 <= conversation.preamble_length <= len(messages) > 0
        and (scenario.style == "raw" or len(scenario.options) > 1)
        and all(
            len(thread.ids) == len(thread.pieces)
            and 0 < len(thread.spans) <= len(messages)
            and all(0 <= span.start <= span.stop <= len(thread.ids) for span in thread.spans)
            for thread in conversation.threads
        )
        and all(is_valid_decision(conversation, decision) for decision in conversation.decisions)
    )


def is_valid_decision(conversation: Conversation, decision: Decision) -> bool:
    if not 0 <= decision.thread < len(conversation.threads):
        return False
    seen = conversation.threads[decision.thread].ids[: decision.position]
    return (
        len(seen) == decision.position
        and len(decision.ids) == decision.position + len(decision.shared) > 0
        and decision.ids[: decision.position] == seen
        and any(option.ids for option in decision.options)
    )
