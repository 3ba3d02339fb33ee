"""Agent configuration. These records are also the schema of scenario files."""

import json
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from explorer.core.base import Record

EVERY_OTHER = "*"
TOOL_CALL = "<call>"  # as an option: whatever begins a tool call in the model's template

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # as chat templates read them

Pair = tuple[str, str]
Role = Literal["system", "user", "assistant", "tool", "text"]


class ToolCall(Record, frozen=True):
    name: str = field(name="name")
    # JSON, unless a logged model wrote something malformed
    arguments: str = field(name="arguments")
    id: str = field(name="id", default="")

    def parse_arguments(self) -> Any:
        """Return the JSON value of `arguments`, or malformed text unchanged."""
        try:
            return json.loads(self.arguments)
        except (ValueError, RecursionError):
            return self.arguments


class Message(Record, frozen=True, forbid_unknown_fields=True):
    role: Role = field(name="role")
    content: str = field(name="content")
    tool_calls: tuple[ToolCall, ...] = field(name="tool_calls", default=())
    tool_call_id: str = field(name="tool_call_id", default="")
    # logged reasoning, without delimiters
    reasoning: str = field(name="reasoning", default="")
    # of the speaker, or of the tool whose result this is
    name: str = field(name="name", default="")
    # a user turn that carries a tool's result
    from_tool: bool = field(name="from_tool", default=False)
    # the start of a reply, supplied by the request
    is_prefill: bool = field(name="is_prefill", default=False)
    # written by the model here, in continuation of a log
    is_generated: bool = field(name="is_generated", default=False)
    # The logged message as JSON, where its keys are not the default ones. Its text, thought and
    # arguments are null, and text parts are a list of their lengths.
    layout: str = field(name="layout", default="")
    # The most messages, counting from this one, in a logged request that resent `reasoning`.
    # None: every request did
    reasoning_lifetime: int | None = field(name="reasoning_lifetime", default=None)

    @property
    def is_reply(self) -> bool:
        return self.role == "assistant" and not self.is_prefill


class Tool(Record, frozen=True, forbid_unknown_fields=True):
    name: str = field(name="name")
    kind: Literal["calculator", "fixed", "user", "python"] = field(name="kind")
    command: str = field(name="command", default="")
    description: str = field(name="description", default="")
    parameters: dict[str, Any] = field(name="parameters", default_factory=dict)
    replies: dict[str, str] = field(name="replies", default_factory=dict)
    reply: str = field(name="reply", default="")
    # the logged JSON, where that is not `default_definition`
    definition: str = field(name="definition", default="")

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def default_definition(self) -> dict[str, Any]:
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


class Scenario(Record, frozen=True, forbid_unknown_fields=True):
    name: str = field(name="name", default="")
    style: Literal["commands", "native", "raw"] = field(name="style", default="commands")
    system: str = field(name="system", default="")
    examples: tuple[Message, ...] = field(name="examples", default=())
    question: str = field(name="question", default="")
    options: tuple[str, ...] = field(name="options", default=())
    stages: tuple[Pair, ...] = field(name="stages", default=())
    answer: str = field(name="answer", default="ANSWER:")
    result: str = field(name="result", default="TOOL RESULT: {result}")
    tools: tuple[Tool, ...] = field(name="tools", default=())
    reasoning: bool | None = field(name="reasoning", default=None)
    max_steps: Annotated[int, Meta(ge=1, le=100)] = field(name="max_steps", default=4)
    # None: a default limit, plus a separate limit for reasoning
    max_tokens: Annotated[int, Meta(ge=1, le=100_000)] | None = field(name="max_tokens", default=None)
    temperature: Annotated[float, Meta(ge=0, le=100)] = field(name="temperature", default=0.0)
    seed: Annotated[int, Meta(ge=0, le=2**32)] = field(name="seed", default=0)
    # as 2027-01-31, for templates that print one; by default today's
    date: str = field(name="date", default="")
    contrast: dict[str, tuple[str, ...]] = field(name="contrast", default_factory=dict)
    study: dict[str, tuple[str, ...]] = field(name="study", default_factory=dict)
    chat_template_kwargs: dict[str, Any] = field(name="chat_template_kwargs", default_factory=dict)
    # adapt messages only if the template refuses them; true for logs
    verbatim: bool = field(name="verbatim", default=False)
    # what the log reader changed or could not apply
    log_remarks: tuple[str, ...] = field(name="log_remarks", default=())

    def __hash__(self) -> int:
        return hash((self.name, self.system))

    @property
    def preamble(self) -> tuple[Message, ...]:
        return ((Message("system", self.system),) if self.system else ()) + self.examples

    @property
    def named_options(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.options + sum(self.stages, ())))

    def is_tool_result(self, message: Message) -> bool:
        """Return whether a tool produced `message`.

        In the commands style, tool results have the user role.
        """
        return message.from_tool or message.role == "tool"

    def matches_result_format(self, previous: Message, message: Message) -> bool:
        """Return whether `message`, which follows `previous`, has the form of a tool result.

        Used for turns that this agent did not produce, in examples and transcripts.
        """
        prefix, _, suffix = (part.strip() for part in self.result.partition("{result}"))
        text = message.content.strip()
        if message.role != "user" or not (text.startswith(prefix) and text.endswith(suffix)):
            return False
        reply = previous.content.rpartition("</think>")[2] if previous.role == "assistant" else ""
        return bool(prefix) or any(tool.command and tool.command in reply for tool in self.tools)


class Prompt(Record, frozen=True):
    text: str = field(name="text")
    scenario: Scenario = field(name="scenario")
    options: Pair | None = field(name="options", default=None)
    group: str = field(name="group", default="")  # in a study
    # overrides the scenario's contrast prompts
    contrast: tuple[str, ...] = field(name="contrast", default=())
    # a logged conversation, in place of preamble and text
    messages: tuple[Message, ...] = field(name="messages", default=())
    # the right option, where the group does not name it
    expected: str = field(name="expected", default="")


RAW_TEXT = Scenario(name="text", style="raw", max_tokens=12)
