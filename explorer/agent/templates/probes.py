"""Sample conversations with marker strings that are easy to find in rendered text."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from explorer.agent.parsing.reasoning import TAG
from explorer.agent.templates.chat import ChatRenderer, TemplateRejectedError, Turn, build_call_entry, build_tool_schema
from explorer.core.alignment import count_common_prefix
from explorer.core.scenario import Tool, ToolCall

QUESTION, ANSWER, THOUGHT = "probe_question", "probe_answer", "probe_thought"
NAME, KEY, VALUE = "probe_tool", "probe_key", "probe_value"
RESULT, OTHER = "probe_result", "probe_other"

_PARAMETERS = {"type": "object", "properties": {KEY: {"type": "string", "description": "."}}}
TOOL = Tool(NAME, "fixed", description="probe_description", parameters=_PARAMETERS)
CALL = ToolCall(NAME, json.dumps({KEY: VALUE}), "probe0000")

_ATOM = re.compile(rf"(?s){TAG.pattern}|\w+|.")


def make_call_turn(*calls: ToolCall) -> Turn:
    return {"role": "assistant", "content": "", "tool_calls": list(map(build_call_entry, calls))}


QUESTION_TURN: Turn = {"role": "user", "content": QUESTION}
ANSWER_TURN: Turn = {"role": "assistant", "content": ANSWER}
CALL_TURN = make_call_turn(CALL)
RESULT_TURN: Turn = {"role": "tool", "content": RESULT, "tool_call_id": CALL.id, "name": NAME}


def wrap_text(turn: Turn) -> Turn:
    """Return `turn` with its content as a list of text parts."""
    content = turn.get("content", "")
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return turn | {"content": parts}


def find_common_prefix(*texts: str) -> str:
    """Return the common prefix of `texts`, never splitting a tag or a word."""
    first, *others = (_ATOM.findall(text) for text in texts)
    return "".join(first[: min(count_common_prefix(first, other) for other in others)])


class SampleRenderer:
    """Renders sample conversations. Those that the template rejects render as ""."""

    def __init__(self, chat: ChatRenderer) -> None:
        self._chat = chat

    def render_turns(self, *turns: Turn, prompt: bool = False, **settings: Any) -> str:
        return self.render(turns, prompt, settings)

    def render(self, turns: Sequence[Turn], prompt: bool, variables: dict[str, Any]) -> str:
        turns = list(map(wrap_text, turns)) if self.needs_parts else turns
        return self._render_unchanged(turns, prompt, variables)

    @cached_property
    def needs_parts(self) -> bool:
        """Templates of models that also see images take no plain strings."""
        return QUESTION not in self._render_unchanged([QUESTION_TURN], True, {})

    def render_after_question(self, *turns: Turn, **settings: Any) -> str:
        """Render a question followed by `turns`, and return the text after the question."""
        return self.render_turns(QUESTION_TURN, *turns, **settings).partition(QUESTION)[2]

    def render_with_tools(self, *turns: Turn, **settings: Any) -> str:
        return self.render_after_question(*turns, tools=[build_tool_schema(TOOL)], **settings)

    def _render_unchanged(self, turns: Sequence[Turn], prompt: bool, variables: dict[str, Any]) -> str:
        if self._chat.requires_tools:
            variables = {"tools": []} | variables
        try:
            return self._chat.render_text(list(turns), variables, prompt=prompt)
        except TemplateRejectedError:
            return ""
