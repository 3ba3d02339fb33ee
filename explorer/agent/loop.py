"""The agent loop: generate a reply, parse its command, run the tool, add the result."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from explorer.agent.argument_decisions import make_argument_decision
from explorer.agent.options import LogprobFunction, OptionResolver, make_empty_decision
from explorer.agent.parsing import threads, word_matching
from explorer.agent.parsing.draft import ReplyBuilder, make_token_decision
from explorer.agent.parsing.reply import Command, Reply
from explorer.agent.templates.history import History
from explorer.agent.templates.omissions import CALLS_LEFT_OUT
from explorer.agent.templates.template import Template
from explorer.agent.templates.tokens import TokenCodec
from explorer.agent.tools import ToolFunctions, run_tool
from explorer.core.conversation import ArgumentSelector, Conversation, Decision, StopReason
from explorer.core.scenario import EVERY_OTHER, TOOL_CALL, Message, Pair, Prompt, Scenario, ToolCall
from explorer.errors import UserError

# Given a context and a limit, yields the model's next tokens in chunks.
TokenGenerator = Callable[[Sequence[int], int], Iterator[list[int]]]

# Without `max_tokens`, reasoning has its own token limit in addition to the reply's.
REASONING_TOKENS, REPLY_TOKENS, NATIVE_REPLY_TOKENS = 4096, 256, 2048

PREFILL_SPACE_MOVED = "The prefill's trailing space is scored as part of each option's token."


@dataclass(frozen=True)
class Agent:
    template: Template
    generate: TokenGenerator
    functions: ToolFunctions
    score: LogprobFunction

    @property
    def tokens(self) -> TokenCodec:
        return self.template.tokens

    @property
    def resolver(self) -> OptionResolver:
        return OptionResolver(self.template, self.score)

    def run_conversation(
        self, conversation: Conversation, previous: Conversation | None = None
    ) -> Iterator[Conversation]:
        """Yield the conversation as it grows. The last value has its stop reason set.

        Tool results in `previous`, an earlier result of this call, are reused.
        """
        # Calls from a log are not executed.
        pending = conversation.pending_calls if conversation.threads else ()
        conversation = self.parse_logged_replies(conversation.replace_fields(stop=None))
        if conversation.messages[-1].is_reply:
            yield conversation.replace_fields(stop="written")
            return
        conversation = yield from self._run_tools(conversation, pending, previous)
        if conversation.stop is None:
            yield from self._run_steps(self.start_reply(conversation), [], previous)

    def rerun_from_decision(
        self, conversation: Conversation, decision: Decision, previous: Conversation | None = None
    ) -> Iterator[Conversation]:
        """Yield a conversation that keeps the ids up to `decision` and continues from there."""
        branch = threads.fork_conversation(self.tokens, conversation, decision)
        start = len(branch.threads[-1].ids)
        leads = (other.leading_text for other in conversation.decisions if other.position == start)
        lead = next(leads, "") if conversation.scenario.style == "raw" else ""
        builder = ReplyBuilder(self.resolver, branch, lead, None if decision.argument else decision)
        return self._run_steps(builder, list(decision.ids[start:]), previous)

    def find_first_decision(self, prompt: Prompt, preamble: tuple[Message, ...]) -> Decision | None:
        """Generate only until the first decision is known, and return it. No tool is run."""
        initial = Conversation.from_prompt(prompt, preamble)
        initial = initial.replace_fields(preamble_length=len(initial.messages) - 1)
        if initial.messages[-1].is_reply:
            return next(iter(self.parse_logged_replies(initial).decisions), None)
        updates = self._generate_reply(self.start_reply(initial), [])
        return next((state.decisions[0] for state, _, _ in updates if state.decisions), None)

    def find_first_argument(self, prompt: Prompt, preamble: tuple[Message, ...], name: str) -> Decision | None:
        """Generate the first reply, and return the decision at its argument `name`. No tool is run."""
        *_, (replied, _, _) = self._generate_reply(self.start_reply(Conversation.from_prompt(prompt, preamble)), [])
        thread = replied.threads[-1]
        try:
            return self.make_argument_decision(
                prompt.scenario, thread.ids, thread.spans[-1].start, ArgumentSelector(name)
            )
        except UserError:
            return None

    def make_argument_decision(
        self, scenario: Scenario, ids: Sequence[int], start: int, selector: ArgumentSelector
    ) -> Decision:
        return make_argument_decision(self.resolver, scenario, ids, start, selector)

    def replace_options(self, decision: Decision, pair: Pair) -> Decision:
        """Return `decision` at the same position with the options `pair`."""
        return decision if pair == decision.pair else self.resolver.resolve_pair(decision, pair)

    def make_decision(self, conversation: Conversation, thread: int, position: int, pair: Pair | None) -> Decision:
        """Return a decision before the token at `position` of `thread`.

        If `pair` is None, that token is compared with all other tokens.
        """
        tokens = conversation.threads[thread]
        if pair is None:
            return make_token_decision(self.resolver, tokens, thread, position)
        for decision in conversation.decisions:
            if (decision.thread, decision.position) == (thread, position):
                return self.replace_options(decision, pair)
        rest = self.tokens.decode_bytes(tokens.ids[position:]).decode(errors="replace")
        piece = "".join(tokens.pieces[position : position + 1])
        empty = make_empty_decision(tokens.ids, thread, position).replace_fields(
            leading_text=" " if piece.startswith(" ") and piece.strip() else "",
            taken=next(iter(word_matching.match_prefixes(rest, pair)), None),
            spellings=Reply(self.template, conversation.scenario, "", "", False).spellings,
        )
        return self.resolver.resolve_pair(empty, pair)

    def _run_steps(
        self, builder: ReplyBuilder, generated: list[int], previous: Conversation | None
    ) -> Iterator[Conversation]:
        while True:
            updates = self._generate_reply(builder, generated, previous)
            for conversation, command, end_reason in updates:  # noqa: B007
                if end_reason is None:
                    yield conversation
            stop = _get_stop_reason(conversation, command, end_reason)
            if stop is not None or command is None:
                yield conversation.replace_fields(stop=stop)
                return
            conversation = yield from self._run_tools(conversation, command.calls or [None], previous)
            if conversation.stop is not None:
                return
            ids = self.template.encode_messages(conversation.scenario, conversation.messages, prompt=True)
            if len(ids) > self.template.context_limit:
                yield conversation.replace_fields(stop="context limit")
                return
            builder = ReplyBuilder(self.resolver, self._extend_threads(conversation, ids))
            generated = []

    def _run_tools(
        self, conversation: Conversation, calls: Sequence[ToolCall | None], previous: Conversation | None
    ) -> Generator[Conversation, None, Conversation]:
        scenario = conversation.scenario
        for call in calls:
            count = len(conversation.messages)
            cached = previous.messages[: count + 1] if previous else ()
            if cached and cached[:-1] == conversation.messages and scenario.is_tool_result(cached[-1]):
                conversation = conversation.replace_fields(messages=cached)
            elif (result := run_tool(scenario, call, self.functions)) is not None:
                conversation = conversation.add_tool_result(result)
            else:
                conversation = conversation.replace_fields(stop="tool input")
            yield conversation
            if conversation.stop is not None:
                break
        return conversation

    def _generate_reply(
        self, builder: ReplyBuilder, prefix: list[int], previous: Conversation | None = None
    ) -> Iterator[tuple[Conversation, Command | None, StopReason | None]]:
        """Yield the reply as it grows. Only the last value has a command and a stop reason."""
        scenario = builder.prompt_state.scenario
        context = [*builder.prompt_state.threads[-1].ids, *prefix]
        available = self.template.context_limit - len(context)
        limit = min(available, _get_token_limit(scenario, REASONING_TOKENS))
        yield builder.parse_tokens(prefix, finished=False)[0], None, None
        ended, generated = False, list[int]()
        reused = _get_cancelled_reply(previous, context, len(builder.prompt_state.messages))[:limit]
        remaining = self.generate([*context, *reused], limit - len(reused))
        for chunk in chain([reused] if reused else [], remaining):
            generated += chunk
            if ended := len(builder.truncate_at_stop(chunk)) < len(chunk):
                break
            conversation, _ = builder.parse_tokens(prefix + generated, finished=False)
            span = conversation.threads[-1].spans[-1]
            allowed = _get_token_limit(scenario, max(0, span.reasoning_stop - len(context)))
            if len(generated) >= allowed:
                del generated[allowed:]
                break
            yield conversation, None, None
        conversation, reply = builder.parse_tokens(prefix + generated, finished=True)
        limit_reason: StopReason = "token limit" if len(generated) < available else "context limit"
        yield conversation, reply.command, "written" if ended else limit_reason

    def parse_logged_replies(self, conversation: Conversation) -> Conversation:
        """Parse a transcript's replies as if the model had just generated them."""
        if not conversation.threads:
            conversation = conversation.mark_tool_results()
        scenario, messages = conversation.scenario, conversation.messages
        parsed_count = len(conversation.threads[-1].spans) if conversation.threads else conversation.preamble_length
        replies = [index for index in range(max(1, parsed_count), len(messages)) if messages[index].is_reply]
        if replies or (messages[-1].is_reply and not conversation.threads):
            last = max(replies, default=len(messages))
            ids = self.template.encode_messages(scenario, messages[: last + 1], prompt=False)
            self.template.check_length(ids)
            if not replies:
                return self._extend_threads(conversation, ids)
        first_searched = conversation.first_searched_index
        for reply in History(self.template, scenario, messages).read_replies(replies):
            self.template.check_length([*reply.prompt_ids, *reply.reply_ids])
            history = conversation.replace_fields(messages=messages[: reply.index])
            is_searched = reply.index >= first_searched
            context = self._extend_threads(history, reply.prompt_ids, reply.remarks if is_searched else ())
            builder = ReplyBuilder(self.resolver, context, is_logged=not messages[reply.index].is_generated)
            conversation, _ = builder.parse_tokens(reply.reply_ids, finished=True, find_decisions=is_searched)
        return conversation.replace_fields(messages=messages)

    def start_reply(self, conversation: Conversation) -> ReplyBuilder:
        scenario, lead = conversation.scenario, ""
        ids = self.template.encode_messages(scenario, conversation.messages, prompt=True)
        self.template.check_length(ids)
        # The trailing space of a raw text or a prefill belongs to the next word's token, so the
        # options take it.
        *earlier, last = conversation.messages
        is_continued = scenario.style == "raw" or last.is_prefill
        if is_continued and len(ids) > 1 and self.tokens.piece(ids[-1]).isspace():
            options = set(conversation.options or scenario.options) - {EVERY_OTHER, TOOL_CALL}
            if any(self.tokens.would_merge(ids, option) for option in options):
                lead = self.tokens.piece(ids.pop())
        if lead and last.is_prefill:
            conversation = conversation.replace_fields(
                messages=(*earlier, last.replace_fields(content=last.content.removesuffix(lead))),
                remarks=(*conversation.remarks, PREFILL_SPACE_MOVED),
            )
        return ReplyBuilder(self.resolver, self._extend_threads(conversation, ids), lead)

    def _extend_threads(
        self, conversation: Conversation, ids: Sequence[int], remarks: Sequence[str] | None = None
    ) -> Conversation:
        """Add the prompt `ids` to the threads. `remarks` default to those of its rendering."""
        scenario, messages = conversation.scenario, conversation.messages
        remarks = self.template.get_remarks(scenario, messages) if remarks is None else remarks
        updated = threads.extend_threads(
            self.tokens,
            self.template.get_reasoning_format(scenario),
            conversation.threads,
            ids,
            messages,
            exact=scenario.verbatim,
            hides_calls=CALLS_LEFT_OUT in remarks,
        )
        return conversation.replace_fields(
            threads=updated, remarks=tuple(dict.fromkeys((*conversation.remarks, *remarks)))
        )


def _get_cancelled_reply(previous: Conversation | None, context: list[int], index: int) -> list[int]:
    """Return the tokens of message `index` after `context`, if `previous` was cancelled."""
    for thread in previous.threads if previous and previous.stop == "cancelled" else ():
        if index < len(thread.spans) and list(thread.ids[: len(context)]) == context:
            return list(thread.ids[len(context) : thread.spans[index].stop])
    return []


def _get_token_limit(scenario: Scenario, reasoning_length: int) -> int:
    """Return the token limit of a reply that has `reasoning_length` reasoning tokens."""
    reply_limit = NATIVE_REPLY_TOKENS if scenario.style == "native" else REPLY_TOKENS
    return scenario.max_tokens or reply_limit + min(reasoning_length, REASONING_TOKENS)


def _get_stop_reason(conversation: Conversation, command: Command | None, end: StopReason | None) -> StopReason | None:
    scenario = conversation.scenario
    if scenario.style == "raw" or (end != "written" and not (command and command.is_whole)):
        return end
    if command is None:
        return "answer" if scenario.style == "native" else "no command"
    if command.is_answer:
        return "answer"
    question = conversation.find_question_index(len(conversation.messages)) or 0
    steps = sum(message.role == "assistant" for message in conversation.messages[question:])
    return "step limit" if steps >= scenario.max_steps else None
