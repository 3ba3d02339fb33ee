"""A loaded model: the API's entry point for decisions, studies and checks."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from explorer.analysis.query import ModelInfoQuery
from explorer.api.arguments import parse_option_pair, to_text_tuple, validate_choice
from explorer.api.checks import CheckResult, Questions, build_prompt_set
from explorer.api.choice import Choice
from explorer.api.study import StudyResult
from explorer.core.model import WeightPrecision
from explorer.core.scenario import Prompt
from explorer.core.targets import Scope
from explorer.datasets.prompts import PromptFile, PromptSet
from explorer.engine.client import EngineClient
from explorer.engine.core import EngineCore
from explorer.engine.in_process_client import InProcessClient
from explorer.experiments.check.builder import CheckBuilder
from explorer.experiments.inputs import PromptLoader
from explorer.experiments.study.queries import StudyQuery
from explorer.workspace.arguments import Arguments

Name = str | os.PathLike[str]


def load(
    model: Name | None = None,
    *,
    revision: str | None = None,
    tokenizer: Name | None = None,
    chat_template: Name | None = None,
    device: str = "auto",
    weights: WeightPrecision | int = "auto",
    trust_remote_code: bool = False,
    tools: Mapping[str, Callable[..., object]] | None = None,
) -> "Model":
    """Load `model`, a hub name or a directory; by default the configured model.

    `chat_template` is the path of a Jinja template that replaces the model's.
    `tools` maps a scenario's tool names to their implementations.
    """
    arguments = Arguments(
        model=None if model is None else os.fspath(model),
        revision=revision,
        tokenizer=None if tokenizer is None else os.fspath(tokenizer),
        chat_template=None if chat_template is None else Path(chat_template),
        device=str(device),
        weights=validate_choice("weights", str(weights), WeightPrecision),
        trust_remote_code=trust_remote_code,
    )
    return Model(InProcessClient(EngineCore(arguments.build_model_spec(), tools)))


class Model:
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self.info = engine.run_query(ModelInfoQuery())

    def decide(
        self,
        prompt: str | None = None,
        *,
        text: str | None = None,
        messages: Name | Sequence[dict[str, Any]] | None = None,
        conversation: int | None = None,
        call: int | None = None,
        tools: Name | None = None,
        scenario: Name | None = None,
        options: Sequence[str] | None = None,
        contrast: str | Sequence[str] = (),
        decision: int = 1,
        argument: str | None = None,
        scope: Scope = "decision",
        reasoning: bool | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
    ) -> Choice:
        """Return a decision; by default that of the default scenario's question.

        The arguments correspond to the command-line options.
        """
        arguments = Arguments(
            prompt=prompt,
            text=text,
            messages=Path(messages) if isinstance(messages, str | os.PathLike) else messages,
            conversation=conversation,
            call=call,
            tools=None if tools is None else Path(tools),
            scenario=None if scenario is None else os.fspath(scenario),
            options=parse_option_pair(options),
            contrast=to_text_tuple(contrast),
            decision=decision,
            argument=argument,
            scope=validate_choice("scope", scope, Scope),
            reasoning=reasoning,
            max_tokens=max_tokens,
            temperature=temperature,
            seed=seed,
        )
        return Choice(self._engine, self.info, arguments.build_state())

    def study(
        self,
        prompts: Name | Mapping[str, Sequence[str]] | None = None,
        *,
        scenario: Name | None = None,
        options: Sequence[str] | None = None,
        seed: int = 0,
    ) -> StudyResult:
        """Run a study on `prompts`: a file, or a mapping from group to questions.

        The default is the scenario's prompts.
        """
        arguments = Arguments(scenario=None if scenario is None else os.fspath(scenario))
        agent, option_pair = arguments.resolve_scenario(), parse_option_pair(options)
        file = None if prompts is None or isinstance(prompts, Mapping) else PromptFile(Path(prompts))
        loader = PromptLoader(file, agent, option_pair, scenario is not None)
        if isinstance(prompts, Mapping):
            if loader.requires_raw_text(self._engine.run_query):
                agent = arguments.build_raw_scenario()
            prompt_set = PromptSet(
                tuple(
                    Prompt(text, agent, option_pair, group)
                    for group, texts in prompts.items()
                    for text in to_text_tuple(texts)
                )
            )
        else:
            prompt_set = loader.load_prompts(self._engine.run_query)
        query = StudyQuery.from_prompts(prompt_set.prompts, seed)
        study = self._engine.run_query(query)
        query.release_checkpoint(self.info)
        return StudyResult(study.replace_fields(source=prompt_set.source), self.info)

    def check(
        self,
        questions: Questions | None = None,
        *,
        scenario: Name | Sequence[Name] = (),
        system: Name | Sequence[Name] = (),
        tools: Name | Sequence[Name] = (),
        options: Sequence[str] | None = None,
        samples: int = 1,
        reasoning: bool | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
    ) -> CheckResult:
        """Check `questions` with each combination of `scenario`, `system` and `tools` as a variant.

        `system` and `tools` are files, as for --system and --tools. To check interventions, use `Choice.check`.
        """
        arguments = Arguments(reasoning=reasoning, max_tokens=max_tokens, temperature=temperature, seed=seed)
        names, system_files, tool_files = (
            [os.fspath(name) for name in ([given] if isinstance(given, str | os.PathLike) else given)]
            for given in (scenario, system, tools)
        )
        builder = CheckBuilder(
            names, samples, arguments.apply_overrides, list(map(Path, system_files)), list(map(Path, tool_files))
        )
        first, option_pair = builder.scenarios[0], parse_option_pair(options)
        if questions is None or isinstance(questions, str | os.PathLike):
            file = None if questions is None else PromptFile(Path(questions), any_step=True, tools=builder.tools)
            loader = PromptLoader(file, first, option_pair, builder.is_agent_explicit)
            prompt_set = loader.load_prompts(self._engine.run_query)
        else:
            prompt_set = PromptSet(
                tuple(p.replace_fields(options=option_pair) for p in build_prompt_set(questions, first).prompts)
            )
        query = builder.build_check(prompt_set)
        return CheckResult(query, self._engine.run_query(query), self._engine)

    def __repr__(self) -> str:
        return f"<{self.info.name}: {self.info.layout.layer_count} layers on {self.info.device}>"
