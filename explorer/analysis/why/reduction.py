"""The conversation without a cause, for a branch of its own."""

from typing import TYPE_CHECKING

from explorer.analysis.query import Query
from explorer.analysis.why.records import Cause, Target
from explorer.core.base import Record
from explorer.core.conversation import Conversation, Decision, Omission
from explorer.core.events import Emit
from explorer.core.runs import TokenIds
from explorer.errors import UserError

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext
    from explorer.analysis.why.candidates import CandidateTree
    from explorer.analysis.why.text_nodes import Node


class Reduction(Record, frozen=True):
    conversation: Conversation
    decision: Decision
    omissions: tuple[Omission, ...]


class ReductionQuery(Query[Reduction], frozen=True):
    """As after an edit, the reply stays as it was written, so that the same decision is compared.

    Only its thought is the one that the model has without the cause.
    """

    label = "removing the cause"
    target: Target
    cause: Cause
    ending: TokenIds  # of the reply, from the decision's position on

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> Reduction:
        tree, original = context.get_prober(self.target).tree, self.target.decision
        if not all(0 <= part.index < len(tree.candidates) for part in self.cause.parts):
            raise UserError("The stored cause names a part that this conversation lacks.")
        removal = [tree.candidates[part.index] for part in self.cause.parts]
        reduced = tree.reduce_prompt(removal)
        agent = context.create_agent(reduced.scenario)
        builder = agent.start_reply(agent.parse_logged_replies(reduced))
        prompt = builder.prompt_state
        position = len(self.cause.ids) - len(original.shared)
        start = len(agent.start_reply(reduced).prompt_state.threads[-1].ids)
        reply_ids = self.cause.ids[start:position]
        conversation, _ = builder.parse_tokens([*reply_ids, *self.ending], finished=True)
        ids = (*prompt.threads[-1].ids, *self.cause.ids[start:])
        decision = original.replace_fields(
            thread=len(conversation.threads) - 1, position=len(ids) - len(original.shared), ids=ids, spaced=None
        )
        return Reduction(conversation.replace_fields(stop="written"), decision, _place_omissions(tree, removal, prompt))


def _place_omissions(tree: "CandidateTree", removal: list["Node"], rendered: Conversation) -> tuple[Omission, ...]:
    """Return where each node of `removal` would stand in `rendered`, the prompt without them."""
    from explorer.analysis.why.locations import locate_nodes

    positions, kept = locate_nodes(tree, removal, rendered), tree.list_kept_messages(removal)
    omissions = []
    for node in removal:
        origin = tree.origins[node]
        first = origin.messages.start
        message = sum(index < first for index in kept)
        if origin.tool or node.level in ("exchange", "message", "call"):
            is_whole = node.level != "call" or not tree.prompt.messages[first].tool_calls
            texts = [tree.prompt.messages[index].content for index in origin.messages if index not in kept]
            lines = texts if is_whole and texts else [node.text, *texts[first not in kept :]]
            omissions.append(Omission(message, None, "\n".join(filter(None, lines))))
            continue
        siblings = (other for other in positions if other.document is node.document and other.stop <= node.start)
        earlier = [positions[other].stop for other in siblings if tree.origins[other] == origin]
        starts_line = bool(earlier) and node.document[: node.start].rstrip(" \t").endswith("\n")
        position = max(earlier, default=rendered.threads[-1].spans[message].start)
        omissions.append(Omission(message, position, "\n" * starts_line + node.text))
    return tuple(omissions)
