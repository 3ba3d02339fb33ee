"""Conversion of messages to the turns that a template accepts, with remarks on losses."""

import json
import re
from collections.abc import Iterator, Sequence
from enum import IntEnum
from hashlib import sha256
from itertools import groupby
from typing import Any

from explorer.agent.parsing import calls
from explorer.agent.templates import verbatim
from explorer.agent.templates.chat import ChatRenderer, Turn, build_call_entry, build_tool_schema
from explorer.agent.templates.chat_format import ChatFormat
from explorer.agent.templates.probes import wrap_text
from explorer.core.scenario import Message, Scenario, Tool, ToolCall

TOOLS_AS_TEXT = "This chat template has no tools, so tools and calls are written as text."
SYSTEM_MOVED = "This chat template has no system role, so the system text opens a user turn."
CALLS_SPLIT = "This chat template takes one call a turn, so calls made together follow one another."
NAMES_OMITTED = "This chat template leaves out the speakers' names."
REASONING_AS_TEXT = "This chat template has no reasoning, so logged thoughts are written as text."
TURNS_SIMPLIFIED = "This chat template refuses these turns, so some are joined or given to the user."
CALLS_AS_TEXT = "This chat template drops calls, so the model's own calls are written as text."
IDS_REPLACED = "This chat template needs call ids of nine characters, so the ids are replaced."
ARGUMENTS_WRAPPED = "This chat template needs arguments in an object, so malformed ones are put under `arguments`."
NULL_AS_EMPTY = "This chat template refuses null content, so it is given as empty text."
DEVELOPER_AS_SYSTEM = "This chat template refuses developer turns, so they are system turns."
PARTS_JOINED = "This chat template takes no text parts, so they are joined by a newline."
TEXT_AS_PART = "This chat template takes only parts, so each text is given as one part."
TOKENS_AS_TEXT = "Some text holds a control token, which stays text."

_TOOL_INSTRUCTIONS = """You can call these tools:
{}
To call one, reply with:
<tool_call>
{{"name": <its name>, "arguments": <an object>}}
</tool_call>"""


class Adaptation(IntEnum):
    """How far messages are changed to suit a template."""

    NONE = 0
    CONTENT = 1  # null content is empty text
    ROLES = 2  # also, developer turns are system turns
    FAMILY = 3  # whatever the template would drop is written in a form that it keeps
    ALTERNATING = 4  # also, user and assistant alternate


class TurnConverter:
    """The shielded `turns` and `variables` for a template, with `remarks` on each change."""

    def __init__(
        self,
        chat: ChatRenderer,
        chat_format: ChatFormat,
        scenario: Scenario,
        messages: Sequence[Message],
        adaptation: Adaptation,
    ) -> None:
        self._chat_format, self.adaptation = chat_format, adaptation
        self._alternates_roles = adaptation == Adaptation.ALTERNATING
        self.remarks: list[str] = [TURNS_SIMPLIFIED] if self._alternates_roles else []
        self.variables: dict[str, Any] = dict(scenario.chat_template_kwargs)
        self.has_tools_variable = False
        messages = verbatim.merge_prefills(verbatim.expire_reasoning(messages))
        schemas = list(map(build_tool_schema, scenario.tools)) if scenario.style == "native" else []
        if adaptation < Adaptation.FAMILY:
            turns = self._build_verbatim(messages, schemas)
        else:
            turns = self._build_adapted(messages, schemas)
        if chat_format.needs_parts:
            if scenario.verbatim and any(isinstance(t.get("content"), str) for t in turns):
                self.remarks.append(TEXT_AS_PART)
            turns = list(map(wrap_text, turns))
        self.turns, variables, escaped_tags = chat.escape_control_tokens([turns, self.variables, chat_format.tags])
        for turn in self.turns:
            if turn["role"] == "assistant":  # the model wrote its own tags as tokens
                _unshield_tags(turn, dict(zip(escaped_tags, chat_format.tags, strict=True)))
        if (self.turns, variables) != (turns, self.variables):
            self.remarks.append(TOKENS_AS_TEXT)
        self.variables = variables

    def _build_verbatim(self, messages: list[Message], schemas: list[Turn]) -> list[Turn]:
        chat_format, turns = self._chat_format, []
        for message in messages:
            # Split off the reasoning, as a server's parser would.
            if message.is_generated and chat_format.has_reasoning_field:
                reasoning, content = chat_format.reasoning_format.split_reasoning(message.content)
                message = message.replace_fields(content=content, reasoning=reasoning or message.reasoning)
            turn = verbatim.build_turn(message)
            if isinstance(parts := turn.get("content"), list) and not chat_format.takes_parts(turn["role"]):
                turn["content"] = message.content
                self.remarks += [PARTS_JOINED] * (len(parts) > 1)
            if self.adaptation >= Adaptation.CONTENT and "content" not in turn:
                turn["content"] = ""
                self.remarks.append(NULL_AS_EMPTY)
            if self.adaptation >= Adaptation.ROLES and turn["role"] == "developer":
                turn["role"] = "system"
                self.remarks.append(DEVELOPER_AS_SYSTEM)
            self._check_name(message)
            turns.append(turn)
        if schemas:
            self.variables["tools"], self.has_tools_variable = schemas, True
        return turns

    def _build_adapted(self, messages: list[Message], schemas: list[Turn]) -> list[Turn]:
        turns = [
            self._convert_message(message) for message in self._split_parallel_calls(self._link_call_ids(messages))
        ]
        if schemas:
            self._add_tool_definitions(turns, list(map(_complete_schema, schemas)))
        if any(turn["role"] == "system" for turn in turns) and not self._chat_format.has_system_role:
            self.remarks.append(SYSTEM_MOVED)
            turns = _merge_adjacent_turns(_convert_system_turns(turns))
        if self._alternates_roles:
            turns = _alternate_roles(turns)
        for turn in turns:
            if self._chat_format.reasoning_format.answer and "tool_calls" in turn and not turn["content"]:
                del turn["content"]  # or an empty answer is written before the call
        return turns

    def _check_name(self, message: Message) -> None:
        if message.name and message.role != "tool" and not self._chat_format.shows_names:
            self.remarks.append(NAMES_OMITTED)

    def _adapt_call(self, call: ToolCall, number: int) -> ToolCall:
        """Return `call` with an id and arguments that the template accepts."""
        if not call.id:
            call = call.replace_fields(id=f"call{number:05}")
        elif not (re.fullmatch(r"[A-Za-z0-9]{9}", call.id) or self._chat_format.accepts_any_call_id):
            call = call.replace_fields(id=sha256(call.id.encode()).hexdigest()[:9])
            self.remarks.append(IDS_REPLACED)
        if not (isinstance(call.parse_arguments(), dict) or self._chat_format.takes_text_arguments):
            call = call.replace_fields(arguments=json.dumps({"arguments": call.arguments}))
            self.remarks.append(ARGUMENTS_WRAPPED)
        return call

    def _link_call_ids(self, messages: Sequence[Message]) -> Iterator[Message]:
        """Give each call an id that the template accepts, and each result its call's id."""
        pending: list[tuple[str, Any]] = []
        call_count = 0
        for message in messages:
            if message.tool_calls:
                pending = []
                for call_count, call in enumerate(message.tool_calls, call_count + 1):  # noqa: B020
                    pending.append((call.id, self._adapt_call(call, call_count)))
                yield message.replace_fields(tool_calls=tuple(call for _, call in pending))
            elif message.role == "tool" and pending:
                matches = (n for n, (call_id, _) in enumerate(pending) if call_id == message.tool_call_id)
                _, call = pending.pop(next(matches, 0))
                yield message.replace_fields(tool_call_id=call.id, name=message.name or call.name)
            elif message.role == "tool" and self._alternates_roles:
                yield Message("user", message.content)
            else:
                yield message

    def _split_parallel_calls(self, linked: Iterator[Message]) -> list[Message]:
        messages = list(linked)
        for index in reversed(range(len(messages))):
            reply = messages[index]
            if len(reply.tool_calls) > 1 and not self._chat_format.supports_parallel_calls:
                self.remarks.append(CALLS_SPLIT)
                ids = {call.id for call in reply.tool_calls}
                results = [m for m in messages[index + 1 : index + 1 + len(ids)] if m.tool_call_id in ids]
                sequential: list[Message] = []
                for call in reply.tool_calls:
                    sequential.append(
                        (Message("assistant", "") if sequential else reply).replace_fields(tool_calls=(call,))
                    )
                    sequential += [result for result in results if result.tool_call_id == call.id]
                messages[index : index + 1 + len(results)] = sequential
        return messages

    def _convert_message(self, message: Message) -> Turn:
        chat_format = self._chat_format
        turn: Turn = {"role": message.role, "content": message.content}
        if message.name:
            turn["name"] = message.name
        self._check_name(message)
        if message.role == "tool":
            if not chat_format.has_tool_role:
                self.remarks.append(TOOLS_AS_TEXT)
                return {"role": "user", "content": f"<tool_response>\n{message.content}\n</tool_response>"}
            turn["tool_call_id"] = message.tool_call_id
        return turn | self._convert_reply(message) if message.role == "assistant" else turn

    def _convert_reply(self, message: Message) -> Turn:
        chat_format, reasoning_format = self._chat_format, self._chat_format.reasoning_format
        embedded, content = reasoning_format.split_reasoning(message.content)
        reasoning = "\n".join(filter(None, (message.reasoning, embedded)))
        turn: Turn = {}
        if chat_format.has_reasoning_field:
            if self._alternates_roles and reasoning_format.answer and message.tool_calls:
                reasoning, content = "\n".join(filter(None, (reasoning, content))), ""
            turn = {"reasoning_content": reasoning} if reasoning else {}
        elif content != message.content and not message.reasoning:  # it begins with a thought
            opening = "" if reasoning_format.open_tag in message.content else reasoning_format.opening
            content = opening + message.content
        elif reasoning:
            content = reasoning_format.wrap_reasoning(reasoning) + content
            if not chat_format.has_reasoning:
                self.remarks.append(REASONING_AS_TEXT)
        if message.tool_calls and chat_format.call_formatter:
            self.remarks.append(TOOLS_AS_TEXT if chat_format.tool_location == "text" else CALLS_AS_TEXT)
            separator = "\n" if content and not content.endswith("\n") else ""
            content += separator + calls.CALL_FORMATTERS[chat_format.call_formatter](message.tool_calls)
        elif message.tool_calls:
            turn["tool_calls"] = list(map(build_call_entry, message.tool_calls))
        return turn | {"content": content}

    def _add_tool_definitions(self, turns: list[Turn], schemas: list[dict[str, Any]]) -> None:
        location = self._chat_format.tool_location
        if location not in ("system", "text"):
            self.variables[location] = schemas
            return
        if turns[0]["role"] != "system":
            turns.insert(0, {"role": "system", "content": ""})
        functions = [schema["function"] for schema in schemas]
        if location == "system":
            turns[0]["tools"] = json.dumps(functions, ensure_ascii=False)
        else:
            self.remarks.append(TOOLS_AS_TEXT)
            definitions = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
            turns[0]["content"] = f"{turns[0]['content']}\n\n{_TOOL_INSTRUCTIONS.format(definitions)}".lstrip()


def _complete_schema(definition: dict[str, Any]) -> dict[str, Any]:
    """Return a tool's `definition` with the wrapper and the keys that some templates require."""
    function = definition.get("function", definition)
    defaults = Tool(function["name"], "user").default_definition["function"]
    missing = {key: value for key, value in defaults.items() if function.get(key) is None}
    return {"type": "function", "function": function | missing}


def _unshield_tags(turn: Turn, tags: dict[str, str]) -> None:
    """In the content of `turn`, replace each shielded key of `tags` by its value."""
    content = turn.get("content", [])
    fields = [(turn, "content")] if isinstance(content, str) else [(p, "text") for p in content]
    for holder, key in fields:
        for shielded, tag in tags.items():
            holder[key] = holder[key].replace(shielded, tag)


def _convert_system_turns(turns: list[Turn]) -> list[Turn]:
    return [turn | {"role": "user"} if turn["role"] == "system" else turn for turn in turns]


def _alternate_roles(turns: list[Turn]) -> list[Turn]:
    system = turns[:1] if turns[0]["role"] == "system" else []
    rest = _convert_system_turns(turns[len(system) :])
    if not rest or rest[0]["role"] != "user":
        rest.insert(0, {"role": "user", "content": ""})
    return system + _merge_adjacent_turns(rest)


def _merge_adjacent_turns(turns: list[Turn]) -> list[Turn]:
    """Merge adjacent turns of one role, except tool results and turns after a call."""
    merged: list[Turn] = []
    for role, group in groupby(turns, lambda turn: turn["role"]):
        first, *others = group
        merged.append(first)
        for turn in others:
            if role == "tool" or "tool_calls" in merged[-1]:
                merged.append(turn)
            else:
                texts = (merged[-1]["content"], turn["content"])
                merged[-1] = merged[-1] | turn | {"content": "\n\n".join(filter(None, texts))}
    return merged
