"""Parsing of a reply: its reasoning, and its first command or its tool calls."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from explorer.agent.parsing import word_matching
from explorer.agent.parsing.reasoning import MASK_CHARACTER, mask_match
from explorer.agent.templates.chat import build_tool_schema
from explorer.agent.templates.template import Template
from explorer.core.scenario import TOOL_CALL, Pair, Scenario, ToolCall

_VISIBLE_CHARACTER = re.compile(r"[^\0\s]")


@dataclass(frozen=True)
class Command:
    start: int  # in the reply's characters
    calls: tuple[ToolCall, ...] = ()  # none for an answer, and for a call that cannot be read
    is_answer: bool = False
    is_whole: bool = True  # False if more of the reply could still change it


class Reply:
    """A parsed reply.

    Undecodable bytes in `text` are surrogate-escaped, so that offsets map back to tokens.
    """

    def __init__(self, template: Template, scenario: Scenario, context: str, text: str, finished: bool) -> None:
        self.template, self.scenario, self.finished = template, scenario, finished
        self._is_native, is_raw = scenario.style == "native", scenario.style == "raw"
        self._reasoning_format = reasoning_format = template.get_reasoning_format(scenario)
        # Part of a character may yet turn out to be a letter.
        self.text = text if finished else re.sub(r"[\udc80-\udcff]+\Z", "", text)
        call = template.chat_format.notation.start.search(self.text) if self._is_native else None
        self._masked = self.visible = (
            self.text if is_raw else reasoning_format.mask_reasoning(self.text, context, call and call.start())
        )
        if reasoning_format.answer:
            self.visible = re.sub(re.escape(reasoning_format.answer), mask_match, self._masked)
        self.reasoning_stop = self._masked.rfind(MASK_CHARACTER) + 1
        # Until then, a lone closing tag may yet turn a command into a quote.
        self.is_past_thought = (
            finished
            or is_raw
            or not template.chat_format.has_reasoning
            or bool(reasoning_format.answer)
            or reasoning_format.close_tag in text[: self.reasoning_stop]
            or reasoning_format.is_closed(context)
        )

    @classmethod
    def from_ids(
        cls, template: Template, scenario: Scenario, context: Sequence[int], ids: Sequence[int], *, finished: bool
    ) -> "Reply":
        """Parse `ids`, which follow `context`, up to any stop token."""
        stop_ids, tokens = template.get_stop_ids(scenario), template.tokens
        text = tokens.decode_bytes(list(takewhile(lambda token: token not in stop_ids, ids)))
        return cls(template, scenario, tokens.decode_tail(context), text.decode(errors="surrogateescape"), finished)

    @cached_property
    def command(self) -> Command | None:
        scenario = self.scenario
        if self.marker:
            calls = self._parse_calls(self._masked[self.marker.start() :]) if self.finished else ()
            return Command(self.marker.start(), calls, is_whole=bool(calls))
        names = {tool.command: tool.name for tool in scenario.tools}
        match = word_matching.find_first_word([*names, scenario.answer], self.visible)
        if match is None or scenario.style != "commands":
            return None
        if match[0] not in names:
            return Command(match.start(), is_answer=True, is_whole=False)
        line, ended, _ = self.visible[match.end() :].partition("\n")
        argument = json.dumps(replace_invalid_bytes(line.partition(MASK_CHARACTER)[0]).strip())
        return Command(match.start(), (ToolCall(names[match[0]], argument),), is_whole=bool(ended))

    @cached_property
    def answer_start(self) -> int | None:
        """The offset of the first text after the reasoning."""
        text = _VISIBLE_CHARACTER.search(self.visible, self.reasoning_stop) or _VISIBLE_CHARACTER.search(self.visible)
        return text.start() if text else None

    @cached_property
    def header_start(self) -> int | None:
        """The offset where a native call would begin: at the answer's header, if any."""
        start, header = self.answer_start, self._reasoning_format.answer
        offset = self._masked.rfind(header, 0, start) if header and start else -1
        return offset if offset >= 0 else start

    @cached_property
    def marker(self) -> re.Match[str] | None:
        """The match of the first native call's marker."""
        return self.template.chat_format.notation.start.search(self._masked) if self._is_native else None

    @cached_property
    def name_match(self) -> re.Match[str] | None:
        """The match of the first native call's tool name, which is group 1."""
        if self.marker is None:
            return None
        return self.template.chat_format.notation.name.search(self._masked, self.marker.start())

    @cached_property
    def spellings(self) -> tuple[Pair, ...]:
        """The text of `<call>` and each native tool: from this reply, or else the default."""
        if not self._is_native:
            return ()
        notation = self.template.chat_format.notation
        marker, opening = self.marker[0] if self.marker else notation.marker, notation.opening
        if self.marker and self.name_match:
            opening = self._masked[self.marker.start() : self.name_match.start(1)]
        return ((TOOL_CALL, marker), *((t.name, opening + t.name) for t in self.scenario.tools))

    def _parse_calls(self, text: str) -> tuple[ToolCall, ...]:
        tokenizer, tools = self.template.tokens.tokenizer, self.scenario.tools
        text = replace_invalid_bytes(text.replace(MASK_CHARACTER, ""))
        calls = self.template.chat_format.notation.parse_calls(text, tools)
        if calls or not getattr(tokenizer, "response_template", None):
            return calls
        try:  # the model's makers may know of forms that its chat template never writes
            parsed = tokenizer.parse_response(text, prefix="", tools=list(map(build_tool_schema, tools)))
            functions = [entry["function"] for entry in parsed["tool_calls"]]
            return tuple(ToolCall(function["name"], json.dumps(function["arguments"])) for function in functions)
        except (ValueError, LookupError, TypeError):
            return ()


def replace_invalid_bytes(text: str) -> str:
    """Replace the surrogate-escaped bytes in `text` with U+FFFD."""
    return text.encode(errors="surrogateescape").decode(errors="replace")
