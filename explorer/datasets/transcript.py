"""Convert a logged conversation to a `Conversation` or a `Prompt`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from explorer.agent.templates.omissions import TOOLS_UNDEFINED
from explorer.core.conversation import Conversation
from explorer.core.scenario import EVERY_OTHER, TOOL_CALL, Pair, Prompt, Scenario, Tool
from explorer.datasets.calls.reader import TORN_LINE, find_call, select_last_call
from explorer.datasets.calls.source import LogSource, iter_log_records
from explorer.datasets.logs.conversation import LoggedConversation
from explorer.datasets.logs.parser import CALL_FAILED, parse_conversations
from explorer.datasets.request_settings import SETTINGS_NOT_APPLIED
from explorer.errors import UserError, prefix_errors
from explorer.formatting import format_count
from explorer.json_stream import TornLineError
from explorer.paths import decode_file_name


@dataclass(frozen=True)
class Transcript:
    """The conversation or the call that is selected from a log."""

    logged: LoggedConversation
    source: LogSource
    is_call: bool = False  # whether only the reply to its last request has decisions
    uses_tools: bool = False  # whether another conversation in the log does

    def build_conversation(
        self, scenario: Scenario, options: Pair | None, tools: tuple[Tool, ...] | None = None
    ) -> Conversation:
        """`tools` replace the logged definitions."""
        logged = self.logged if tools is None else replace(self.logged, tools=tools, lacks_tools=False)
        name = decode_file_name(self.source.stem) if isinstance(self.source, Path) else "messages"
        if self.uses_tools or _uses_tools(logged):
            scenario = _to_native(scenario, name)
        if tools is not None and scenario.style == "native":
            scenario = scenario.replace_fields(tools=tools)
        with prefix_errors(_describe_source(self.source)):
            conversation = to_conversation(logged, scenario, options)
            if logged.lacks_tools and logged.is_strict and not conversation.scenario.tools:
                raise UserError(
                    "it does not define the tools that the model was shown. Give them with --tools FILE: OpenAI's "
                    "or Anthropic's definitions, an MCP `tools/list` result, or [] to show the model none."
                )
        history = logged.messages[conversation.preamble_length : logged.request_length] if self.is_call else ()
        conversation = conversation.with_server_log(logged.response_model or logged.model, logged.prompt_token_counts)
        return conversation.replace_fields(skipped_reply_count=sum(message.is_reply for message in history))


def read_transcript(
    source: LogSource, scenario: Scenario, options: Pair | None = None, number: int | None = None
) -> Conversation:
    """Read a conversation from a file or parsed JSON. `number` is its 1-based index."""
    return select_conversation(source, number).build_conversation(scenario, options)


def select_call(source: LogSource, number: int | None) -> Transcript:
    """Return the call with the 1-based index `number`, or the last call if that is None."""
    with prefix_errors(_describe_source(source)):
        return Transcript(find_call(source, number), source, is_call=True)


def select_conversation(source: LogSource, number: int | None, *, last_call: bool = False) -> Transcript:
    """Return the conversation with the 1-based index `number`, or with `last_call` only that call."""
    remarks: dict[str, None] = {}

    def iter_values() -> Iterator[tuple[int, Any]]:
        for index, record in enumerate(iter_log_records(source)):
            if index and isinstance(record.value, TornLineError):
                remarks[TORN_LINE] = None
            else:
                yield record.line, record.value

    with prefix_errors(_describe_source(source)):
        conversations = parse_conversations(iter_values())
        count = f"it holds {format_count(len(conversations), 'conversation')}."
        if number is None and all(logged.problem for logged in conversations):
            raise UserError(conversations[0].problem)
        if number is None and len(conversations) > 1:
            error_hint = next((f" Also, {logged.problem}" for logged in conversations if logged.problem), "")
            raise UserError(f"{count} Pick one with --conversation N or --call N, or `study` them all.{error_hint}")
        if number is not None and not 1 <= number <= len(conversations):
            raise UserError(f"{count} There is no conversation {number}.")
    logged = conversations[(number or 1) - 1]
    logged.remarks |= remarks
    uses_tools = any(map(_uses_tools, conversations))
    return Transcript(select_last_call(logged) if last_call else logged, source, last_call, uses_tools)


def _describe_source(source: LogSource) -> str:
    return str(source) if isinstance(source, Path) else "The messages"


def adapt_scenario(scenario: Scenario, conversations: list[LoggedConversation], name: str) -> Scenario:
    """Return a native-style scenario if any conversation uses tools, else `scenario`."""
    return _to_native(scenario, name) if any(map(_uses_tools, conversations)) else scenario


def _uses_tools(logged: LoggedConversation) -> bool:
    return bool(logged.tools) or logged.lacks_tools or any(message.tool_calls for message in logged.messages)


def _to_native(scenario: Scenario, name: str) -> Scenario:
    if scenario.style == "native":
        return scenario
    return Scenario(
        name,
        "native",
        options=(TOOL_CALL, EVERY_OTHER),
        reasoning=scenario.reasoning,
        date=scenario.date,
        chat_template_kwargs=scenario.chat_template_kwargs,
    )


def to_conversation(logged: LoggedConversation, scenario: Scenario, options: Pair | None) -> Conversation:
    if logged.problem:
        raise UserError(logged.problem)
    messages, preamble = tuple(logged.messages), scenario.preamble
    # A scenario's own worked examples are set-up, wherever they stand.
    examples = preamble if messages[: len(preamble)] == preamble else ()
    preamble_length = max(len(examples), int(messages[0].role == "system"))
    if all(message.role == "system" for message in messages[preamble_length:]):
        raise UserError("it ends before any question. Add a user message.")
    settings, remarks = logged.settings, list(logged.remarks)
    if logged.lacks_tools:
        remarks.append(TOOLS_UNDEFINED)
    if logged.failure:
        remarks.append(CALL_FAILED.format(logged.failure))
    if settings.unapplied:
        remarks.append(SETTINGS_NOT_APPLIED.format(", ".join(settings.unapplied)))
    scenario = scenario.replace_fields(
        tools=logged.tools or scenario.tools,
        reasoning=settings.reasoning if scenario.reasoning is None else scenario.reasoning,
        chat_template_kwargs=scenario.chat_template_kwargs | settings.chat_template_kwargs,
        verbatim=settings.verbatim,
        log_remarks=tuple(remarks),
    )
    return Conversation(scenario, messages, options, preamble_length)


def to_prompt(conversation: Conversation) -> Prompt:
    """Return `conversation` up to its last question, as a prompt for the studied model."""
    question = conversation.find_question_index(len(conversation.messages))
    if question is None:
        raise UserError("it holds no question. Add a user message.")
    prefill_count = sum(m.is_prefill for m in conversation.messages[question + 1 : question + 2])
    return Prompt(
        conversation.question,
        conversation.scenario,
        conversation.options,
        messages=conversation.messages[: question + 1 + prefill_count],
    )
