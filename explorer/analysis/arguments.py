"""The query that moves a decision into an argument of the same reply."""

from typing import TYPE_CHECKING

from msgspec import field

from explorer.agent.parsing import arguments
from explorer.analysis.contrast import strip_scenario
from explorer.analysis.query import Priority, Query
from explorer.core.conversation import ArgumentSelector, Conversation, Decision
from explorer.core.events import Emit
from explorer.core.runs import TokenIds
from explorer.core.scenario import Scenario

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext


class ArgumentQuery(Query[Decision], frozen=True):
    label = "moving the decision"
    default_priority = Priority.VIEW
    persistent = True
    scenario: Scenario = field(name="scenario")
    thread: int = field(name="thread")
    ids: TokenIds = field(name="ids")  # through the reply's stop token
    start: int = field(name="start")  # of the reply
    selector: ArgumentSelector = field(name="selector")

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> Decision:
        agent = context.create_agent(self.scenario)
        decision = agent.make_argument_decision(self.scenario, self.ids, self.start, self.selector)
        return decision.replace_fields(thread=self.thread)


def list_reply_arguments(conversation: Conversation, decision: Decision) -> dict[str, str]:
    """Return the argument names of the reply that holds `decision`, each with its tool's name."""
    message = conversation.messages[conversation.find_message_index(decision.thread, decision.position)]
    return arguments.list_arguments(conversation.scenario, message) if message.is_reply else {}


def resolve_selector(
    conversation: Conversation, decision: Decision, selector: ArgumentSelector
) -> ArgumentSelector | None:
    """Name the argument that takes the options of an unnamed `selector`. Return None if the reply has none."""
    if selector.name:
        return selector
    for name, tool in list_reply_arguments(conversation, decision).items():
        if set(selector.options or ()) <= set(arguments.list_choices(conversation.scenario.tools, tool, name)):
            return selector.replace_fields(name=name)
    return None


def is_reply_finished(conversation: Conversation, decision: Decision) -> bool:
    index = conversation.find_message_index(decision.thread, decision.position)
    return index + 1 < len(conversation.messages) or conversation.stop not in (None, "cancelled")


def build_argument_query(conversation: Conversation, decision: Decision, selector: ArgumentSelector) -> ArgumentQuery:
    thread = conversation.threads[decision.thread]
    span = thread.spans[conversation.find_message_index(decision.thread, decision.position)]
    scenario = strip_scenario(conversation.scenario)
    return ArgumentQuery(scenario, decision.thread, thread.ids[: span.stop + 1], span.start, selector)
