"""Incremental conversion of a reply's tokens into the conversation that contains it."""

from bisect import bisect_left, bisect_right
from dataclasses import replace
from itertools import takewhile

from explorer.agent.options import OptionResolver, make_empty_decision
from explorer.agent.parsing import threads
from explorer.agent.parsing.decision_points import DecisionPoint, find_decision_points, make_decision_point
from explorer.agent.parsing.reply import Reply, replace_invalid_bytes
from explorer.core.conversation import Conversation, Decision, MessageSpan, Thread
from explorer.core.scenario import Message
from explorer.errors import UserError


class ReplyBuilder:
    """`prompt_state` ends where the reply begins. A `fixed` decision keeps its position and pair.

    With `is_logged`, the reply comes from a log, and not from the model.
    """

    def __init__(
        self,
        resolver: OptionResolver,
        prompt_state: Conversation,
        lead: str = "",
        fixed: Decision | None = None,
        *,
        is_logged: bool = False,
    ) -> None:
        self.prompt_state = prompt_state
        self._resolver, self._lead, self._fixed = resolver, lead, fixed
        self._template, self._tokens = resolver.template, resolver.template.tokens
        self._stop_ids = self._template.get_stop_ids(prompt_state.scenario)
        self._decisions: dict[DecisionPoint, Decision] = {}
        self._follows_prefill = prompt_state.messages[-1].is_prefill and not is_logged
        self._prompt_tail = self._tokens.decode_tail(prompt_state.threads[-1].ids)
        if (prefill := prompt_state.messages[-1]).is_prefill:
            reasoning_format = self._template.get_reasoning_format(prompt_state.scenario)
            _, has_opening, reasoning = prefill.content.rpartition(reasoning_format.open_tag)
            if has_opening and reasoning_format.close_tag not in reasoning:  # the reply continues a thought
                self._prompt_tail = reasoning_format.opening

    def truncate_at_stop(self, ids: list[int]) -> list[int]:
        return list(takewhile(lambda token: token not in self._stop_ids, ids))

    def parse_tokens(
        self, generated: list[int], *, finished: bool, find_decisions: bool = True
    ) -> tuple[Conversation, Reply]:
        prompt_state, context = self.prompt_state, self.prompt_state.threads[-1]
        content_ids, start = self.truncate_at_stop(generated), len(context.ids)
        text = self._tokens.decode_bytes(content_ids).decode(errors="surrogateescape")
        offsets = threads.get_byte_offsets(self._tokens, content_ids)
        reply = Reply(self._template, prompt_state.scenario, self._prompt_tail, text, finished)
        reasoning_length = bisect_left(offsets, len(_to_bytes(text[: reply.reasoning_stop])))
        span = MessageSpan(start, start + len(content_ids), start + reasoning_length)
        ids = context.ids + tuple(generated[: len(content_ids) + 1])
        thread = threads.make_thread(self._tokens, ids, (*context.spans, span), context)
        decisions = self._find_decisions(reply, thread, text, offsets) if find_decisions else []
        conversation = prompt_state.replace_fields(
            messages=(*prompt_state.messages, self._build_message(reply, text)),
            threads=(*prompt_state.threads[:-1], thread),
            decisions=(*prompt_state.decisions, *decisions),
        )
        return conversation, reply

    def _build_message(self, reply: Reply, text: str) -> Message:
        command, scenario = reply.command, self.prompt_state.scenario
        message = Message("assistant", replace_invalid_bytes(text), is_generated=scenario.verbatim)
        if scenario.style != "native" or not (command and command.calls):
            return message
        call_count = sum(len(earlier.tool_calls) for earlier in self.prompt_state.messages)
        calls = (call.replace_fields(id=f"call{n:05}") for n, call in enumerate(command.calls, call_count + 1))
        return message.replace_fields(
            content=replace_invalid_bytes(text[: command.start]).rstrip(), tool_calls=tuple(calls)
        )

    def _find_decisions(self, reply: Reply, thread: Thread, text: str, offsets: list[int]) -> list[Decision]:
        prompt_state = self.prompt_state
        index, start = len(prompt_state.threads) - 1, thread.spans[-1].start
        if prompt_state.scenario.style == "raw" and not (prompt_state.options or prompt_state.scenario.options):
            is_due = self._fixed is None and (reply.finished or len(thread.ids) > start)
            decisions = [make_token_decision(self._resolver, thread, index, start)] if is_due else []
        else:
            decisions = [
                self._get_decision(point, thread, text, offsets)
                for point in find_decision_points(reply, prompt_state.options, follows_prefill=self._follows_prefill)
            ]
        if (fixed := self._fixed) is None:
            return decisions
        offset = len(_to_bytes(text)[: offsets[fixed.position - start]].decode(errors="surrogateescape"))
        offset += len(fixed.leading_text) * text.startswith(fixed.leading_text, offset)
        at_position = [decision for decision in decisions if decision.position == fixed.position]
        point = make_decision_point(reply, offset, fixed.pair)
        if point is None or not (decisions or reply.finished):
            return []
        matching = [decision for decision in at_position if set(decision.pair) == set(fixed.pair)] or at_position
        decisions = [decision for decision in decisions if decision not in matching[:1]]
        decisions.append(fixed.replace_fields(thread=index, taken=point.taken, suboption=point.suboption, spaced=None))
        return sorted(decisions, key=lambda decision: (decision.position, len(decision.ids)))

    def _get_decision(self, point: DecisionPoint, thread: Thread, text: str, offsets: list[int]) -> Decision:
        if point not in self._decisions:
            offset = len(_to_bytes(text[: point.offset]))
            token = bisect_right(offsets, offset) - 1 if offset else 0
            lead = _to_bytes(text)[offsets[token] : offset].decode(errors="ignore")
            lead = lead or self._lead * (token == 0)
            position = thread.spans[-1].start + token
            adapted = _match_spacing(point, self.prompt_state, lead)
            decision = make_empty_decision(thread.ids, len(self.prompt_state.threads) - 1, position).replace_fields(
                leading_text=lead, taken=adapted.taken, suboption=adapted.suboption, spellings=adapted.spellings
            )
            self._decisions[point] = self._resolver.select_pair(decision, adapted.options, adapted.candidates)
        return self._decisions[point]


def make_token_decision(resolver: OptionResolver, thread: Thread, index: int, position: int) -> Decision:
    """Return a decision that compares the token at `position` with all other tokens."""
    empty = make_empty_decision(thread.ids, index, position)
    if position >= len(thread.ids):
        raise UserError("No token follows the text. Name two with --options.")
    decision = resolver.resolve_tokens(empty, thread.ids[position], None)
    return decision.replace_fields(taken=decision.pair[0])


def _match_spacing(point: DecisionPoint, conversation: Conversation, lead: str) -> DecisionPoint:
    """Adapt `point` to the reply's leading whitespace, which overrides the user's."""
    if point.is_call:  # its marker may share a token with what stands before it
        return replace(point, spellings=tuple((name, lead + text) for name, text in point.spellings))
    taken = point.taken or ""
    if conversation.scenario.style != "raw" and taken.startswith(" ") and not lead.endswith(" "):
        options = tuple(option.lstrip() or option for option in point.options)
        if len(set(options)) == len(options):
            return replace(point, options=options, taken=taken.lstrip())
    return point


def _to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
