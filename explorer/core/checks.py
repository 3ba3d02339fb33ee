"""The agent variants that a check compares, and the outcomes of their replies."""

from msgspec import field

from explorer.core.base import Record
from explorer.core.runs import Interventions, TokenIds
from explorer.core.scenario import Message, Prompt, Scenario, Tool, ToolCall
from explorer.core.targets import TokenSpan

UNSET_SCENARIO = Scenario()  # a question with this scenario uses the variant's


class RemovedSegment(Record, frozen=True):
    """A segment of the shared prompt that a variant removes."""

    level: str = field(name="level")
    tokens: TokenSpan = field(name="tokens")
    text: str = field(name="text")


class Variant(Record, frozen=True):
    name: str = field(name="name")
    scenario: Scenario = field(name="scenario")
    preamble: tuple[Message, ...] = field(name="preamble")  # the messages before a question
    interventions: Interventions = field(name="interventions", default=())
    # the leading tokens, which the interventions refer to by position
    prefix_ids: TokenIds = field(name="beginning", default=())
    removed: RemovedSegment | None = field(name="removed", default=None)
    # replace those parts in every question, even one with its own scenario
    system: str | None = field(name="system", default=None)
    tools: tuple[Tool, ...] | None = field(name="tools", default=None)
    # how many of the last messages of `preamble` are earlier turns, which a logged question has itself
    history_length: int = field(name="history_length", default=0)

    @property
    def setup(self) -> tuple[Message, ...]:
        """The system prompt and the examples."""
        return self.preamble[: len(self.preamble) - self.history_length]

    def build_prompt(self, question: Prompt) -> Prompt:
        """Return `question` with this variant's scenario, preamble, system prompt and tools."""
        prompt = self._apply_scenario(question)
        if prompt.scenario.style == "raw":
            return prompt
        if self.system is not None:
            prompt = _replace_system(prompt, self.system)
        return prompt if self.tools is None else _replace_tools(prompt, self.tools)

    def _apply_scenario(self, question: Prompt) -> Prompt:
        """A scenario that `question` specifies takes precedence.

        The exception is a logged conversation when this variant's scenario has native tools.
        """
        if question.messages:
            keeps_scenario = question.scenario != UNSET_SCENARIO and not (
                self.scenario.style == "native" and self.scenario.tools
            )
            scenario = question.scenario if keeps_scenario else self.scenario
            # The request's settings still apply.
            if not keeps_scenario and question.scenario.verbatim:
                logged = question.scenario
                scenario = scenario.replace_fields(
                    chat_template_kwargs=scenario.chat_template_kwargs | logged.chat_template_kwargs,
                    reasoning=logged.reasoning if scenario.reasoning is None else scenario.reasoning,
                )
            system = tuple(message for message in self.preamble[:1] if message.role == "system")
            turns = question.messages
            if system and turns[0].role == "system":
                turns = turns[1:]
            preamble = self.setup if scenario.style == self.scenario.style else system
            return question.replace_fields(scenario=scenario, messages=(*preamble, *turns))
        if question.scenario != UNSET_SCENARIO:
            return question
        if self.scenario.style == "raw":
            return question.replace_fields(scenario=self.scenario)
        messages = (*self.preamble, Message("user", question.text))
        return question.replace_fields(scenario=self.scenario, messages=messages)


def _replace_system(prompt: Prompt, text: str) -> Prompt:
    """Return `prompt` with `text` as its system prompt, or with none if `text` is empty."""
    messages = prompt.messages
    if messages:
        has_system = messages[0].role == "system"
        system = messages[0].replace_fields(content=text) if has_system else Message("system", text)
        messages = (system,) * bool(text) + messages[has_system:]
    return prompt.replace_fields(scenario=prompt.scenario.replace_fields(system=text), messages=messages)


def _replace_tools(prompt: Prompt, tools: tuple[Tool, ...]) -> Prompt:
    scenario = prompt.scenario
    # A request with an empty list of tools passes that list to the template.
    variables = {name: value for name, value in scenario.chat_template_kwargs.items() if name != "tools" or not tools}
    return prompt.replace_fields(scenario=scenario.replace_fields(tools=tools, chat_template_kwargs=variables))


class ReplyOutcome(Record, frozen=True):
    """The outcome of one reply at its decision."""

    # the option taken, if any, followed by its stage's option or tool name
    options: tuple[str, ...] = field(name="options", default=())
    gap: float | None = field(name="gap", default=None)  # None: it reaches no decision
    # the lead of the option taken over the runner-up
    margin: float | None = field(name="margin", default=None)
    number: int = field(name="number", default=0)  # of the decision, among its conversation's
    problem: str = field(name="problem", default="")  # why the question could not be asked
    reply_start: str = field(name="instead", default="")  # set if it takes no option, or its call is unparsed
    # where the prompt differs from the messages
    remarks: tuple[str, ...] = field(name="remarks", default=())
    calls: tuple[ToolCall, ...] = field(name="calls", default=())
    # "KIND: REASON" for a reply that is wrong whatever is expected: an invalid call, or one cut off
    error: str = field(name="error", default="")

    @property
    def error_kind(self) -> str:
        return self.error.partition(":")[0]


Samples = tuple[ReplyOutcome, ...]  # one for each seed
Replies = tuple[Samples, ...]  # for each question
