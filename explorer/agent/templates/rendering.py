"""Messages as text: unchanged where the template accepts them, else with the fewest changes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from explorer.agent.templates import omissions
from explorer.agent.templates.chat import ChatRenderer, TemplateRejectedError
from explorer.agent.templates.chat_format import ChatFormat
from explorer.agent.templates.turns import Adaptation, TurnConverter
from explorer.core.scenario import Message, Scenario

THOUGHT_CLOSED = "This chat template has no switch for reasoning, so each thought is closed at once."
NO_SWITCH = "This chat template has no switch for reasoning, so the model does as it always does."
REQUEST_REFUSED = "This chat template refuses the request as logged ({}), so it is adapted."
VARIABLE_RESERVED = "The request's `{}` is not a template variable, and is not applied."
VARIABLE_REFUSED = "This chat template refuses the value of the request's `{}`, so it is left out."
VARIABLE_OVERRIDDEN = "The reasoning setting overrides the request's `{}`."


@dataclass(frozen=True)
class Rendering:
    text: str  # with typed control tokens shielded
    converter: TurnConverter
    remarks: tuple[str, ...]


class Renderer:
    def __init__(self, chat: ChatRenderer, chat_format: ChatFormat) -> None:
        self._chat, self._chat_format = chat, chat_format

    def render(
        self, scenario: Scenario, messages: Sequence[Message], prompt: bool, minimum: Adaptation = Adaptation.NONE
    ) -> Rendering:
        """Render with the lowest adaptation, from `minimum` up, that the template accepts."""
        scenario = self._drop_unusable_variables(scenario)
        lowest = max(minimum, Adaptation.NONE if scenario.verbatim else Adaptation.FAMILY)
        refusals: list[TemplateRejectedError] = []
        for adaptation in (level for level in Adaptation if level >= lowest):
            try:
                rendering = self._attempt(scenario, messages, prompt, adaptation)
            except TemplateRejectedError as refusal:
                refusals.append(refusal)
                continue
            if adaptation == Adaptation.FAMILY:
                rendering = self._recover_turns(rendering, scenario, messages, prompt)
            if refusals and lowest < Adaptation.FAMILY <= adaptation:
                remark = REQUEST_REFUSED.format(f"{refusals[0].reason:.80}")
                rendering = replace(rendering, remarks=(remark, *rendering.remarks))
            return rendering
        raise refusals[0]

    def _drop_unusable_variables(self, scenario: Scenario) -> Scenario:
        """Return `scenario` with a remark in place of each variable that cannot be applied."""
        usable, remarks = {}, list(scenario.log_remarks)
        for name, value in scenario.chat_template_kwargs.items():
            if name in self._chat.reserved_names:
                remarks.append(VARIABLE_RESERVED.format(name))
            elif not self._chat_format.accepts_variable(name, value):
                remarks.append(VARIABLE_REFUSED.format(name))
            else:
                usable[name] = value
        return scenario.replace_fields(chat_template_kwargs=usable, log_remarks=tuple(remarks))

    def _recover_turns(
        self, rendering: Rendering, scenario: Scenario, messages: Sequence[Message], prompt: bool
    ) -> Rendering:
        """Return a rendering with alternating roles if that drops fewer turns than `rendering`."""
        missing = omissions.find_missing_roles(rendering.converter.turns, rendering.text)
        if missing - {"assistant"}:
            with suppress(TemplateRejectedError):
                other = self._attempt(scenario, messages, prompt, Adaptation.ALTERNATING)
                if omissions.find_missing_roles(other.converter.turns, other.text) < missing:
                    return other
        return rendering

    def _attempt(
        self, scenario: Scenario, messages: Sequence[Message], prompt: bool, adaptation: Adaptation
    ) -> Rendering:
        chat, chat_format, reasoning = self._chat, self._chat_format, scenario.reasoning
        converter = TurnConverter(chat, chat_format, scenario, messages, adaptation)
        remarks, variables = [*scenario.log_remarks, *converter.remarks], converter.variables
        if scenario.tools and omissions.TOOLS_UNDEFINED in remarks:  # a variant supplies them
            remarks.remove(omissions.TOOLS_UNDEFINED)
        switch = {} if reasoning is None else chat_format.reasoning_switch.get(reasoning, {})
        for name, value in switch.items():
            if reasoning and variables.get(name) not in (None, chat_format.reasoning_switch[False][name]):
                continue  # the request's own level of reasoning
            if variables.get(name, value) != value:
                remarks.append(VARIABLE_OVERRIDDEN.format(name))
            variables[name] = value
        prefill = messages[-1].is_prefill
        text = chat.render_text(converter.turns, variables, prompt=prompt, prefill=prefill, date=scenario.date)
        reasoning_format = chat_format.reasoning_format
        may_think = (
            not chat_format.reasoning_switch and chat_format.has_reasoning and not reasoning_format.is_closed(text)
        )
        if prompt and not prefill and reasoning is False and (may_think or reasoning_format.is_open(text)):
            remarks.append(THOUGHT_CLOSED)
            text += reasoning_format.wrap_reasoning("", text)
        elif reasoning is not None and not chat_format.reasoning_switch:
            remarks.append(NO_SWITCH)
        if prompt:
            remarks += omissions.describe_omissions(chat, chat_format, scenario, converter, text)
        return Rendering(text, converter, tuple(dict.fromkeys(remarks)))
