"""The prompt and the tokens of each reply in a transcript.

Rendering every prefix of a transcript takes quadratic time. Past `_EXACT_MESSAGES`, a prompt is
derived from the previous one instead: the same change is applied that the template makes to a
window of recent messages. The result is compared with a full rendering each time the reply count
doubles and at the last reply. If it differs, those replies are rendered in full.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from explorer.agent.templates import omissions
from explorer.agent.templates.probes import QUESTION, find_common_prefix
from explorer.agent.templates.rendering import Rendering
from explorer.agent.templates.template import Template
from explorer.agent.templates.turns import REASONING_AS_TEXT, Adaptation
from explorer.core.alignment import count_common_prefix
from explorer.core.scenario import Message, Scenario

THOUGHT_DROPPED = "The request has reasoning off, so the logged thought is left out; --reasoning shows it."
THOUGHT_EMPTY = "The prompt opens a thought and the log holds none, so an empty one is written."
CALL_AS_TEXT = "This chat template has no notation for calls, so a reply's call is written as text."

_EXACT_MESSAGES = 64


@dataclass(frozen=True)
class LoggedReply:
    index: int  # of its message
    prompt_ids: tuple[int, ...]
    reply_ids: list[int]
    remarks: tuple[str, ...]


@dataclass(frozen=True)
class _Prompt:
    ids: tuple[int, ...]
    messages: tuple[Message, ...]  # the whole history, or a window of it
    rendering: Rendering  # of `messages`


class History:
    def __init__(self, template: Template, scenario: Scenario, messages: tuple[Message, ...]) -> None:
        self._template, self._scenario, self._messages = template, scenario, messages
        self._tokens = template.tokens
        self._reasoning_format = template.chat_format.reasoning_format
        self._questions = [index for index, m in enumerate(messages) if m.role == "user"]
        self._turn_starts = [
            index
            for index in range(1, len(messages))
            if messages[index].role == "assistant" != messages[index - 1].role
        ]

    def read_replies(self, indices: Sequence[int]) -> Iterator[LoggedReply]:
        """Yield the replies at `indices`, which are consecutive replies of the transcript."""
        done, previous = 0, None
        while done < len(indices):
            batch = indices[done : max(1, 2 * done)]
            prompts = self._render_batch(batch, (indices[done - 1], previous) if previous else None)
            yield from map(self._read_reply, batch, prompts)
            done, previous = done + len(batch), prompts[-1]

    def _render_batch(self, indices: Sequence[int], previous: tuple[int, _Prompt] | None) -> list[_Prompt]:
        last = self._render_full(indices[-1])
        if previous and indices[-1] > _EXACT_MESSAGES:
            derived = []
            for index in indices:
                previous = index, self._derive(*previous, index) or self._render_full(index)
                derived.append(previous[1])
            if derived[-1].ids == last.ids:
                return [*derived[:-1], last]
        return [*map(self._render_full, indices[:-1]), last]

    def _render_full(self, index: int) -> _Prompt:
        messages = self._messages[:index]
        rendering = self._template.get_rendering(self._scenario, messages, True)
        ids = self._tokens.encode_fragment(rendering.text, shielded=True)
        self._template.check_length(ids)
        return _Prompt(tuple(ids), messages, rendering)

    def _derive(self, previous_index: int, previous: _Prompt, index: int) -> _Prompt | None:
        """Return the prompt at `index`, or None if the window does not match `previous`."""
        anchor = previous_index - 1
        question_count = bisect_right(self._questions, anchor)
        if question_count and question_count < bisect_right(self._questions, index):
            anchor = self._questions[question_count - 1]  # a new question may rewrite its exchange
        if not (turn_count := bisect_right(self._turn_starts, anchor)):
            return None
        head, start = self._messages[: self._turn_starts[0]], self._turn_starts[turn_count - 1]
        windows = [head + self._messages[start:stop] for stop in (previous_index, index)]
        adaptation = previous.rendering.converter.adaptation
        old, new = (self._template.get_rendering(self._scenario, window, True, adaptation) for window in windows)
        cut = self._tokens.find_token_boundary(old.text[: count_common_prefix(old.text, new.text)])
        removed, added = (tuple(self._tokens.encode_fragment(r.text[cut:], shielded=True)) for r in (old, new))
        kept_count = len(previous.ids) - len(removed)
        if kept_count < 0 or previous.ids[kept_count:] != removed:
            return None
        return _Prompt(previous.ids[:kept_count] + added, windows[1], new)

    def _read_reply(self, index: int, prompt: _Prompt) -> LoggedReply:
        reasoning_format, scenario = self._reasoning_format, self._scenario
        reply = self._messages[index].replace_fields(reasoning_lifetime=None)
        embedded, answer = reasoning_format.split_reasoning(reply.content)
        thought, remarks = reply.reasoning or embedded, []
        if thought and scenario.reasoning is None and reasoning_format.is_closed(prompt.rendering.text):
            if scenario.verbatim:
                reply, thought = reply.replace_fields(content=answer, reasoning=""), ""
                remarks.append(THOUGHT_DROPPED)
            else:  # reasoning must have been on
                scenario = scenario.replace_fields(reasoning=True)
                prompt = History(self._template, scenario, self._messages)._render_full(index)
        context, ids = prompt.rendering.text, prompt.ids
        text = self._render_reply(scenario, prompt, reply, bool(thought))
        chat_format = self._template.chat_format
        if reply.tool_calls and scenario.verbatim and chat_format.tool_location == "text":
            remarks.append(CALL_AS_TEXT)
        if reply.reasoning and not (chat_format.has_reasoning or chat_format.has_reasoning_field):
            remarks.append(REASONING_AS_TEXT)
        if reasoning_format.is_open(context) and not thought and not prompt.messages[-1].is_prefill:
            # An empty thought's line breaks are one token, which replaces the prompt's last.
            tail = context[self._tokens.find_token_boundary(context) :]
            old, new = (self._tokens.encode_fragment(tail + end, shielded=True) for end in ("", text))
            shared_count = count_common_prefix(old, new)
            ids, reply_ids = ids[: len(ids) - len(old) + shared_count], new[shared_count:]
            remarks += [THOUGHT_EMPTY] * scenario.verbatim
        else:
            reply_ids = self._tokens.encode_continuation(ids, text, shielded=True)
        return LoggedReply(index, ids, reply_ids, (*prompt.rendering.remarks, *remarks))

    def _render_reply(self, scenario: Scenario, prompt: _Prompt, reply: Message, has_thought: bool) -> str:
        """Return the text that the model wrote: as the template replays it, if it does so whole."""
        context, adaptation = prompt.rendering.text, prompt.rendering.converter.adaptation
        rendering = self._template.get_rendering(scenario, (*prompt.messages, reply), False, adaptation)
        text, last_turn = rendering.text[len(context) :], rendering.converter.turns[-1:]
        is_completion = prompt.messages[-1].is_prefill
        if is_completion:
            last_turn = [{"role": "assistant", "content": self._template.chat.escape_control_tokens(reply.content)}]
        needs_thought = has_thought or self._reasoning_format.is_open(context)
        if (
            rendering.text.startswith(context)
            and not (needs_thought and self._reasoning_format.close_tag not in text)
            and not omissions.find_missing_roles(last_turn, text)
            and all(call.name in text for call in reply.tool_calls)
        ):
            return text
        if is_completion and not (reply.tool_calls or reply.reasoning):
            return last_turn[0]["content"]
        return self._compose_reply(scenario, reply, context)

    def _compose_reply(self, scenario: Scenario, reply: Message, context: str) -> str:
        """Return a reply that the template would not replay whole, built from its parts."""
        reasoning_format, template = self._reasoning_format, self._template
        embedded, content = reasoning_format.split_reasoning(reply.content)
        thought = "\n".join(filter(None, (reply.reasoning, embedded)))
        alone = (Message("user", QUESTION), reply.replace_fields(content=content, reasoning=""))
        plain = scenario.replace_fields(reasoning=None, chat_template_kwargs={})
        rendering = template.get_rendering(plain, alone, False, Adaptation.FAMILY)
        body = rendering.text.partition(QUESTION)[2]
        body = body.removeprefix(find_common_prefix(body, template.chat_format.header))
        if omissions.find_missing_roles(rendering.converter.turns[-1:], body):
            body = rendering.converter.turns[-1]["content"] + "\n" * body.startswith("{") + body
        if thought or reasoning_format.is_open(context):
            return reasoning_format.wrap_reasoning(template.chat.escape_control_tokens(thought), context) + body.lstrip(
                "\n"
            )
        return body
