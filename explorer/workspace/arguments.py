"""Build the initial state from command-line or API arguments."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from explorer.agent.options import check_pair
from explorer.agent.parsing.arguments import are_argument_values
from explorer.config import load_config
from explorer.core.conversation import ArgumentSelector, Conversation
from explorer.core.model import ModelSpec, WeightPrecision
from explorer.core.runs import ZERO, Change, Intervention, Interventions, Patch, Scale, merge_interventions
from explorer.core.scenario import RAW_TEXT, Pair, Prompt, Scenario
from explorer.core.targets import QuotedText, Scope, parse_target
from explorer.datasets.calls.server import is_local_model, read_chat_template
from explorer.datasets.scenarios import DEFAULT_SCENARIO, load_scenario
from explorer.datasets.tool_definitions import read_tool_definitions
from explorer.datasets.transcript import Transcript, select_call, select_conversation
from explorer.datasets.vectors import parse_steering
from explorer.errors import UserError
from explorer.workspace.interventions import check_contrast, create_intervention
from explorer.workspace.records import Display, State, UndoState


@dataclass(frozen=True)
class Arguments:
    model: str | None = None
    revision: str | None = None
    tokenizer: str | None = None
    chat_template: Path | None = None
    device: str = "auto"
    weights: WeightPrecision = "auto"
    trust_remote_code: bool = False
    tool: Sequence[str] = ()
    scenario: str | None = None
    reasoning: bool | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    seed: int | None = None
    prompt: str | None = None
    text: str | None = None
    messages: Path | Sequence[dict[str, Any]] | None = None
    conversation: int | None = None
    call: int | None = None
    # Without `call` and `decision`, select the last call of `messages`, or of its `conversation`.
    default_to_last_call: bool = False
    tools: Path | None = None  # definitions that replace those in `messages`
    options: Pair | None = None
    decision: int | None = None  # 1-based; with a call, counted from that call's reply
    argument: str | None = None
    layer: int | None = None
    scope: Scope = "decision"
    ablate: Sequence[str] = ()
    scale: Sequence[str] = ()
    patch: Sequence[str] = ()
    steer: Sequence[str] = ()
    remove: Sequence[str] = ()
    contrast: Sequence[str] = ()

    @property
    def has_selection(self) -> bool:
        """Whether any of `call`, `conversation` and `decision` was given."""
        return any(value is not None for value in (self.call, self.conversation, self.decision))

    @property
    def decision_index(self) -> int:
        return 0 if self.decision is None else self.decision - 1

    @cached_property
    def _selection(self) -> Transcript | UserError | None:
        """The selected part of `messages`, or the error. It is read once, since it may be a pipe."""
        try:
            return self._select_transcript()
        except UserError as error:
            return error

    @property
    def transcript(self) -> Transcript | None:
        if isinstance(self._selection, UserError):
            raise self._selection
        return self._selection

    def _select_transcript(self) -> Transcript | None:
        if self.messages is None:
            return None
        if self.call is not None and self.conversation is not None:
            raise UserError("Give only one of --call and --conversation: calls are numbered through the whole log.")
        last_call = self.default_to_last_call and self.decision is None
        if self.call is not None or (last_call and self.conversation is None):
            return select_call(self.messages, self.call)
        return select_conversation(self.messages, self.conversation, last_call=last_call)

    def build_model_spec(self) -> ModelSpec:
        """Without `model`, use the logged model if it is on this machine, or else the default."""
        logged_model = None if self.model else self._find_logged_model()
        return ModelSpec(
            name=self.model or logged_model or load_config().model,
            may_download=logged_model is None,
            revision=self.revision,
            device=self.device,
            weights=self.weights,
            trust_remote_code=self.trust_remote_code and logged_model is None,
            functions=tuple(self.tool),
            tokenizer=self.tokenizer,
            chat_template=None if self.chat_template is None else read_chat_template(self.chat_template),
        )

    def _find_logged_model(self) -> str | None:
        if not isinstance(self._selection, Transcript):  # `build_state` reports the error
            return None
        names = (self._selection.logged.response_model, self._selection.logged.model)
        return next((name for name in names if is_local_model(name, self.revision)), None)

    def resolve_scenario(self) -> Scenario:
        return self.apply_overrides(load_scenario(self.scenario or DEFAULT_SCENARIO))

    def build_raw_scenario(self) -> Scenario:
        return self.apply_overrides(RAW_TEXT)

    def apply_overrides(self, scenario: Scenario) -> Scenario:
        """Return `scenario` with the generation arguments applied and its date pinned.

        A template that prints the date then yields the same token ids on any day.
        """
        names = ("reasoning", "max_tokens", "temperature", "seed")
        overrides = {name: value for name in names if (value := getattr(self, name)) is not None}
        try:
            msgspec.convert(overrides, Scenario)
        except msgspec.ValidationError as error:
            raise UserError(f"{str(error).replace('`$.', '`')}.") from error
        return scenario.replace_fields(date=scenario.date or datetime.date.today().isoformat(), **overrides)

    def get_option_pair(self) -> Pair | None:
        return check_pair(self.options) if self.options else None

    def build_state(self) -> State:
        conversation, options, selector = self._build_conversation(), self.get_option_pair(), None
        if self.argument is not None:
            if not self.argument:
                raise UserError("--argument is empty. Give the name of an argument of the reply's call.")
            conversation, selector = conversation.replace_fields(options=None), ArgumentSelector(self.argument, options)
        elif options and are_argument_values(conversation.scenario.tools, options):
            selector = ArgumentSelector("", options)
        current = self.build_undo_state().replace_fields(argument=selector)
        return State.from_conversation(conversation, current, Display(layer=self.layer))

    def build_undo_state(self) -> UndoState:
        return UndoState(
            decision=self.decision_index,
            interventions=self.parse_interventions(),
            scope=self.scope,
            contrast=check_contrast(tuple(self.contrast)),
        )

    def _build_conversation(self) -> Conversation:
        if sum(value is not None for value in (self.prompt, self.text, self.messages)) > 1:
            raise UserError("Give only one of --prompt, --text and --messages.")
        for name in ("conversation", "call", "tools"):
            if getattr(self, name) is not None and self.messages is None:
                raise UserError(f"--{name} applies to a transcript. Give one with --messages.")
        if self.transcript is not None:
            definitions = None if self.tools is None else read_tool_definitions(self.tools)
            logged = self.transcript.build_conversation(self.resolve_scenario(), self.get_option_pair(), definitions)
            conversation = logged.replace_fields(scenario=self.apply_overrides(logged.scenario))
        else:
            scenario = self.resolve_scenario() if self.text is None else self.build_raw_scenario()
            text = next(t for t in (self.text, self.prompt, scenario.question) if t is not None)
            if not (self.text or text.strip()):
                raise UserError("There is nothing to ask. Give a question with --prompt, or some --text.")
            conversation = Conversation.from_prompt(Prompt(text, scenario, self.get_option_pair()), scenario.preamble)
        tools = [tool.name for tool in conversation.scenario.tools]
        for name in (spec.partition("=")[0] for spec in self.tool):
            if name not in tools:
                raise UserError(f"--tool names '{name}', but the tools are: {', '.join(tools) or 'none'}.")
        return conversation

    def parse_interventions(self) -> Interventions:
        if self.scope == "all" and not all("@" in spec for spec in self.patch):
            raise UserError(
                "A patch acts at the decision only, unless it names its tokens with @. Drop --patch or --scope all."
            )
        scaled = (spec.rpartition("=") if "=" in spec else (spec, "", "") for spec in self.scale)
        typed: list[tuple[str, Change]] = [(name, ZERO) for name in self.ablate]
        typed += [(name, Scale.from_string(factor)) for name, _, factor in scaled]
        typed += [(name, Patch()) for name in self.patch]
        edits = [Intervention(QuotedText(text)) for text in self.remove]
        edits += [create_intervention(parse_target(name, self.scope), change) for name, change in typed]
        edits += [item for typed in self.steer for item in parse_steering(typed)]
        return merge_interventions((), edits, 0)
