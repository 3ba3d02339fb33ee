"""Generate replies under interventions, stopping as soon as the chosen option is known.

A native call is generated to its end, so that it can be validated.

A reply is first generated under the interventions that do not depend on a decision. The others are
then applied at the decision that it reached, and the reply is regenerated from there.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from explorer.agent.labels import get_call_expectation
from explorer.core.alignment import count_common_prefix
from explorer.core.checks import ReplyOutcome, Variant
from explorer.core.conversation import Conversation, Decision
from explorer.core.runs import Intervention, Interventions, Patch, Run
from explorer.core.scenario import Prompt
from explorer.core.targets import Node, Path, QuotedText, TokenSpan, get_last_position
from explorer.errors import UserError, prefix_errors
from explorer.experiments.check.batch_decoder import BatchDecoder

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

_MAX_QUOTE_LENGTH = 60  # characters

# With the decisions of the reply in question.
ReachedDecisions = tuple[Conversation, list[Decision]]


def generate_replies(
    context: "AnalysisContext", variant: Variant, requests: Sequence[tuple[Prompt, int]], validates_calls: bool
) -> list[ReplyOutcome]:
    """Generate one outcome per request: a prompt, and the index of the scored reply to it."""
    decoder = BatchDecoder(context)
    generators = (_ReplyGenerator(context, decoder, variant, *request, validates_calls) for request in requests)
    return decoder.decode_batch([generator.generate_outcome() for generator in generators])


def count_logged_replies(prompt: Prompt) -> int:
    """Return the number of replies that `prompt` holds after its last question."""
    if not prompt.messages:
        return 0
    conversation = Conversation.from_prompt(prompt, ())
    return sum(message.is_reply for message in conversation.messages[conversation.preamble_length :])


def count_preceding_replies(conversation: Conversation, decision: Decision) -> int:
    """Return the number of assistant replies between `decision` and its question."""
    message = conversation.find_message_index(decision.thread, decision.position)
    between = conversation.messages[conversation.find_question_index(message) or 0 : message]
    return sum(entry.role == "assistant" for entry in between)


class _ReplyGenerator:
    def __init__(
        self,
        context: "AnalysisContext",
        decoder: BatchDecoder,
        variant: Variant,
        prompt: Prompt,
        reply: int,
        validates_calls: bool,
    ) -> None:
        from explorer.agent.loop import Agent  # not on the way to the first frame

        context.template.check_scenario(prompt.scenario)
        self._prompt, self._validates_calls = prompt, validates_calls
        logged_count = count_logged_replies(prompt) if validates_calls else 0
        if validates_calls:
            reply += logged_count + any(message.is_prefill for message in prompt.messages[-1:])
        # So that no further tool is run.
        scenario = prompt.scenario.replace_fields(max_steps=reply + 1)
        self._decoder, self._variant, self._reply, self._run = decoder, variant, reply, Run(())
        self._asked = Conversation.from_prompt(prompt.replace_fields(scenario=scenario), scenario.preamble)
        self._asked = self._asked.replace_fields(skipped_reply_count=logged_count)
        self._agent = Agent(
            context.template,
            lambda context, limit: decoder.generate_tokens(self._run, scenario, context, limit),
            context.functions,
            lambda context, ending: decoder.compute_logprob(self._run, context, ending),
        )

    def generate_outcome(self) -> Generator[None, None, ReplyOutcome]:
        updates = self._agent.run_conversation(self._asked)
        try:
            tokenized = next(updates)
        except UserError as error:  # such as a question that is too long
            return ReplyOutcome(problem=str(error))
        if tokenized.threads[-1].ids[: len(self._variant.prefix_ids)] != self._variant.prefix_ids:
            return ReplyOutcome(problem="it does not begin with the tokens that are named by number.")
        interventions = tuple(_resolve_quote(item, tokenized) for item in self._variant.interventions)
        early = tuple(item for item in interventions if not _requires_decision(item))
        self._run = Run(tokenized.threads[-1].ids).add_interventions(early)
        conversation, decisions = yield from self._run_to_decision(updates, tokenized)
        if not decisions:
            outcome = ReplyOutcome(reply_start=_quote_reply(conversation, tokenized), remarks=tokenized.remarks)
            return (yield from self._add_calls(outcome, updates, conversation))
        decision, final, replied = decisions[0], decisions[0], conversation
        if early != interventions:
            self._run = Run(decision.ids).add_interventions(interventions)
            reply_ids = conversation.threads[decision.thread].ids
            # A reply that takes a third way never comes to the token at which these two part.
            if reply_ids[: len(decision.ids)] == decision.ids:
                updates = self._agent.rerun_from_decision(conversation, decision, conversation)
                replied, decisions = yield from self._run_to_decision(updates, conversation)
                final = next((item for item in decisions if item.taken), decision.replace_fields(taken=None))
        gap = self._decoder.compute_gap(self._run, decision.ids, decision.scored)
        if final.taken is None and conversation.scenario.style == "raw":  # it goes on in many ways
            final = decision.replace_fields(taken=decision.get_winner(gap).text)
        options = tuple(filter(None, (final.taken, final.taken and final.suboption)))
        index = conversation.decisions.index(decision)
        instead = "" if options else _quote_reply(replied, tokenized)
        margin = self._compute_margin(final)
        outcome = ReplyOutcome(options, gap, margin, index, reply_start=instead, remarks=tokenized.remarks)
        return (yield from self._add_calls(outcome, updates, replied))

    def _add_calls(
        self, outcome: ReplyOutcome, updates: Iterable[Conversation], conversation: Conversation
    ) -> Generator[None, None, ReplyOutcome]:
        """Return `outcome` with the reply's calls and error, finishing the reply if they need that."""
        from explorer.experiments.check import reply_calls  # imports Jinja

        if not self._validates_calls or conversation.scenario.style == "raw":
            return outcome
        expectation, template = get_call_expectation(self._prompt), self._agent.template
        if conversation.scenario.style == "native":
            needs_calls = bool(expectation) or reply_calls.has_call(template, conversation)
        else:
            needs_calls = expectation is not None and any(call.arguments for call in expectation.calls)
        for conversation in updates if needs_calls else ():  # noqa: B007
            yield
        return reply_calls.judge_reply(outcome, template, conversation, expectation)

    def _run_to_decision(
        self, updates: Iterable[Conversation], conversation: Conversation
    ) -> Generator[None, None, ReachedDecisions]:
        for conversation in updates:
            decisions = conversation.decisions
            if matches := [d for d in decisions if count_preceding_replies(conversation, d) == self._reply]:
                return conversation, matches
            yield
        return conversation, []

    def _compute_margin(self, decision: Decision) -> float | None:
        """Return the taken option's smallest gap over a rival, at the token where they diverge."""
        start = decision.ids[: decision.position]
        option_ids = {candidate.text: candidate.ids for candidate in decision.candidates}
        taken = next((option for option in (decision.suboption, decision.taken) if option in option_ids), None)
        if taken is None:
            sign = dict(zip(decision.pair, (1, -1), strict=True)).get(decision.taken or "")
            return sign and sign * self._decoder.compute_margin(self._run, decision.ids, decision.scored)

        def iter_margins(taken_ids: tuple[int, ...]) -> Iterator[float]:
            for rival_ids in (ids for ids in option_ids.values() if ids != taken_ids):
                index = count_common_prefix(taken_ids, rival_ids)
                first, second = (ids[index] if index < len(ids) else None for ids in (taken_ids, rival_ids))
                yield self._decoder.compute_margin(self._run, (*start, *taken_ids[:index]), (first, second))

        return min(iter_margins(option_ids[taken]), default=None)


def _quote_reply(replied: Conversation, tokenized: Conversation) -> str:
    """Return the first `_MAX_QUOTE_LENGTH` characters of the latest reply."""
    replies = [message.content for message in replied.messages if message.role == "assistant"]
    earlier_count = sum(message.role == "assistant" and bool(message.content) for message in tokenized.messages)
    return "".join(replies[earlier_count:][-1:]).strip()[:_MAX_QUOTE_LENGTH]


def _requires_decision(intervention: Intervention) -> bool:
    """Return whether the intervention can be applied only once the decision is known.

    That includes patches, whose tokens are aligned backwards from the decision.
    """
    match intervention.target:
        case TokenSpan():
            return False
        case Node(_, scope):
            return scope == "decision" or type(intervention.change) is Patch
        case Path(sender, Node() as receiver):
            return any(_requires_decision(intervention.replace_fields(target=n)) for n in (sender, receiver))
    return True


def _resolve_quote(intervention: Intervention, tokenized: Conversation) -> Intervention:
    """Resolve quoted text to tokens, preferring a match in the preamble to the question."""
    if not isinstance(quote := intervention.target, QuotedText):
        return intervention
    thread = tokenized.threads[-1]
    pieces = thread.get_display_pieces()
    setup = pieces[: thread.spans[tokenized.preamble_length].start]
    with prefix_errors(f"With the question '{tokenized.question[:60]}'"):
        return intervention.replace_fields(target=quote.find_span(setup if quote.text in "".join(setup) else pieces))


def get_max_position(interventions: Interventions) -> int:
    return max((get_last_position(edit.target) for edit in interventions), default=-1)
