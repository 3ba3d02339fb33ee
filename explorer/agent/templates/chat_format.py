"""Detection of a chat template's capabilities and of its model's output format.

The template renders small sample conversations, and the text around their marker strings gives the
family's notation.
"""

import json
import re
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from explorer.agent.parsing import calls
from explorer.agent.parsing.reasoning import DEFAULT_REASONING, TAG, ReasoningFormat
from explorer.agent.templates.chat import ChatRenderer, build_tool_schema
from explorer.agent.templates.probes import (
    ANSWER,
    ANSWER_TURN,
    CALL,
    CALL_TURN,
    OTHER,
    QUESTION_TURN,
    RESULT,
    RESULT_TURN,
    THOUGHT,
    TOOL,
    VALUE,
    SampleRenderer,
    find_common_prefix,
    make_call_turn,
)
from explorer.agent.templates.tokens import TokenCodec
from explorer.errors import UserError

_REASONING_SWITCHES = (  # a source pattern, the variable, and its on and off values
    ("enable_thinking", "enable_thinking", True, False),
    ("thinking", "thinking", True, False),
    ("""["']none["']""", "reasoning_effort", "high", "none"),
)
# For templates that strip a thought from a turn but never write one.
_FALLBACK_REASONING_FORMATS = (
    DEFAULT_REASONING,
    ReasoningFormat("<|channel>thought\n", "\n<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
)


class ChatFormat:
    def __init__(self, chat: ChatRenderer, tokens: TokenCodec) -> None:
        self._source, self._probe, self._tokens = chat.source, SampleRenderer(chat), tokens
        self.takes_parts = cache(self._takes_parts)

    @cached_property
    def has_system_role(self) -> bool:
        return OTHER in self._probe.render_turns({"role": "system", "content": OTHER}, QUESTION_TURN)

    @cached_property
    def shows_names(self) -> bool:
        return OTHER in self._probe.render_turns(QUESTION_TURN | {"name": OTHER})

    @property
    def needs_parts(self) -> bool:
        return self._probe.needs_parts

    def _takes_parts(self, role: str) -> bool:
        """Return whether the template reads the text parts of a turn of `role`."""
        if self.needs_parts:
            return True
        turn = {"role": role, "content": [{"type": "text", "text": t} for t in (ANSWER, OTHER)]}
        turns = {
            "user": [turn],
            "assistant": [QUESTION_TURN, turn],
            "tool": [QUESTION_TURN, CALL_TURN, RESULT_TURN | turn],
        }.get(role, [turn, QUESTION_TURN])
        text = self._probe.render_turns(*turns)
        is_printed = re.search(r"""["']type["']""", text)  # as data, with the parts' keys
        return ANSWER in text and OTHER in text and not is_printed

    def accepts_variable(self, name: str, value: Any) -> bool:
        """Return whether the template renders a question with the variable `name` at `value`."""
        return bool(self._probe.render([QUESTION_TURN], True, {name: value}))

    @cached_property
    def takes_text_arguments(self) -> bool:
        """Whether a call's arguments can be a string, as malformed ones are."""
        call = make_call_turn(CALL.replace_fields(arguments=VALUE))
        return bool(self.call_formatter) or VALUE in self._probe.render_with_tools(call)

    @cached_property
    def reasoning_switch(self) -> dict[bool, dict[str, Any]]:
        """The settings that turn reasoning on and off, if the template has any."""
        for pattern, name, *values in _REASONING_SWITCHES:
            if re.search(pattern, self._source):
                on, off = (self._probe.render_turns(QUESTION_TURN, prompt=True, **{name: v}) for v in values)
                if on and off and on != off:
                    return {True: {name: values[0]}, False: {name: values[1]}}
        return {}

    @cached_property
    def reasoning_format(self) -> ReasoningFormat:
        return self._rendered_reasoning_format or self._declared_reasoning_format or DEFAULT_REASONING

    @cached_property
    def has_reasoning(self) -> bool:
        return bool(self._rendered_reasoning_format or self._declared_reasoning_format)

    @cached_property
    def has_reasoning_field(self) -> bool:
        """Whether the template accepts a turn's reasoning in a separate field."""
        return bool(self._rendered_reasoning_format) or THOUGHT in self._rendered_reasoning_and_call

    @cached_property
    def header(self) -> str:
        """The text between a question and the answer or call of a reply without reasoning."""
        return self._rendered_answer.partition(ANSWER)[0].removesuffix(self.reasoning_format.answer).rstrip(" ")

    @cached_property
    def tool_location(self) -> str:
        """The template argument that takes tool definitions, or "system", or else "text"."""
        schemas: Any = [build_tool_schema(TOOL)]
        for setting in ("tools", "xml_tools"):
            if TOOL.description in self._probe.render_turns(QUESTION_TURN, **{setting: schemas}):
                return setting if self._rendered_call or self._native_formatter else "text"
        system = {"role": "system", "content": ".", "tools": json.dumps(schemas)}
        return "system" if TOOL.description in self._probe.render_turns(system, QUESTION_TURN) else "text"

    @cached_property
    def call_formatter(self) -> str | None:
        """The key in `calls.CALL_FORMATTERS`, or None if the template renders calls itself."""
        if self.tool_location == "text":
            return "<tool_call>"
        if self.tool_location == "system":
            return "<|tool_call|>"
        return None if self._rendered_call else self._native_formatter

    @cached_property
    def has_tool_role(self) -> bool:
        return self.tool_location != "text" and RESULT in self._rendered_result

    @cached_property
    def supports_parallel_calls(self) -> bool:
        turn = make_call_turn(CALL, CALL.replace_fields(name=OTHER, id="probe0001"))
        return bool(self.call_formatter) or OTHER in self._probe.render_with_tools(turn)

    @cached_property
    def accepts_any_call_id(self) -> bool:
        return bool(
            self.call_formatter or self._probe.render_with_tools(make_call_turn(CALL.replace_fields(id="call_1")))
        )

    @cached_property
    def notation(self) -> calls.CallNotation:
        with suppress(ValueError, LookupError):
            notation = calls.infer_notation(self._sample_call, self.reasoning_format, self._tokens.added_tokens)
            start = notation.start.search(self._sample_call)
            if start and notation.parse_calls(self._sample_call[start.start() :], [TOOL]) == (
                CALL.replace_fields(id=""),
            ):
                return notation
        raise UserError(
            "This model's chat template writes tool calls in a notation that cannot be read back. "
            "Choose a scenario whose tools are text commands."
        )

    @cached_property
    def tags(self) -> list[str]:
        """The tag tokens that the model generates within a turn."""
        reasoning_format, added = self.reasoning_format, self._tokens.added_tokens
        written = (
            reasoning_format.wrap_reasoning(""),
            reasoning_format.answer,
            DEFAULT_REASONING.wrap_reasoning(""),
            calls.PYTHON_TAG,
        )
        candidates = dict.fromkeys(TAG.findall("".join(written) + self._sample_call))
        return [tag for tag in candidates if tag in added and added[tag] not in self.stop_ids]

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The stop ids of the model's configuration, plus the template's end-of-turn ids."""
        followed = self._probe.render_after_question(ANSWER_TURN, QUESTION_TURN | {"content": OTHER}).partition(OTHER)[
            0
        ]
        ending = self._find_tags_after(ANSWER, self._rendered_answer)
        stops = ending[:1] + self._find_tags_after(ANSWER, followed)[:1]
        if not self.call_formatter:
            called = self._find_tags_after(VALUE, self._rendered_call)
            if not ending:  # the next turn's header is all that ends one
                stops += self._find_tags_after(VALUE, self._rendered_result)[len(called) :][:1]
            elif ending[0] not in called:
                stops += called[-1:]
        added = self._tokens.added_tokens
        stops += ["<|eom_id|>"] * (calls.PYTHON_TAG in added)
        return self._tokens.stop_ids | {added[tag] for tag in stops if tag in added}

    def _find_tags_after(self, marker: str, text: str) -> list[str]:
        """Return the single-token tags after `marker` in `text`, except mid-reply delimiters."""
        inner = self.reasoning_format.closing + self.reasoning_format.answer
        tags = TAG.findall(text.partition(marker)[2])
        return [tag for tag in tags if tag in self._tokens.added_tokens and tag not in inner]

    @cached_property
    def _rendered_reasoning_format(self) -> ReasoningFormat | None:
        on = self.reasoning_switch.get(True, {})
        thought = self._probe.render_after_question(ANSWER_TURN | {"reasoning_content": THOUGHT}, **on)
        before, _, after = thought.partition(THOUGHT)
        closing, answered, _ = after.partition(ANSWER)
        tags = list(TAG.finditer(before))
        if not (tags and answered and closing.strip()):
            return None
        plain = self._probe.render_after_question(ANSWER_TURN, **on).partition(ANSWER)[0]
        header = find_common_prefix(before, plain, self._probe.render_after_question(prompt=True, **on))
        start = min(len(header), tags[-1].start())
        answer = plain[start:]
        rest = closing.removesuffix(answer)
        if rest != closing and TAG.search(answer) and TAG.search(rest):
            return ReasoningFormat(before[start:], rest, answer)
        return ReasoningFormat(before[start:], closing)

    @cached_property
    def _declared_reasoning_format(self) -> ReasoningFormat | None:
        declared = getattr(self._tokens.tokenizer, "response_template", None) or {}
        fields = declared.get("fields", {})
        match fields.get("reasoning_content") or fields.get("thinking"):
            case {"open": str(opening), "close": str(closing)} if closing.strip() != DEFAULT_REASONING.close_tag:
                return ReasoningFormat(opening, closing)
        matching = (t for t in _FALLBACK_REASONING_FORMATS if t.close_tag in self._source or t.open_tag in self._source)
        return next(matching, None)

    @cached_property
    def _rendered_answer(self) -> str:
        return self._probe.render_after_question(ANSWER_TURN)

    @cached_property
    def _rendered_result(self) -> str:
        return self._probe.render_with_tools(
            ANSWER_TURN if self.call_formatter else CALL_TURN, RESULT_TURN, prompt=True
        )

    @cached_property
    def _rendered_reasoning_and_call(self) -> str:
        turn = CALL_TURN | {"reasoning_content": THOUGHT}
        return self._probe.render_with_tools(turn, **self.reasoning_switch.get(True, {}))

    @cached_property
    def _rendered_call(self) -> str:
        """The sample call as the template renders it, to the end of the text."""
        _, thought, text = self._rendered_reasoning_and_call.partition(THOUGHT)
        reasoning_format = self.reasoning_format
        text = text if thought else self._probe.render_with_tools(CALL_TURN)
        text = text.removeprefix(find_common_prefix(text, reasoning_format.closing if thought else self.header))
        if reasoning_format.answer:  # an empty answer may stand before the call
            text = text.removeprefix(reasoning_format.answer + reasoning_format.closing)
        return text if VALUE in text else ""

    @cached_property
    def _native_formatter(self) -> str | None:
        if "<tool_call>" in self._source:
            return "<tool_call>"
        return "<|tool_call_start|>" if "<|tool_call_start|>" in self._tokens.added_tokens else None

    @cached_property
    def _sample_call(self) -> str:
        return calls.CALL_FORMATTERS[self.call_formatter]([CALL]) if self.call_formatter else self._rendered_call
