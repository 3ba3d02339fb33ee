"""Build a check with one variant for each combination of scenario, system prompt and tools."""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path

from explorer.core.checks import UNSET_SCENARIO, Variant
from explorer.core.scenario import EVERY_OTHER, TOOL_CALL, Prompt, Scenario, Tool
from explorer.datasets.prompts import PromptSet
from explorer.datasets.scenarios import DEFAULT_SCENARIO, load_scenario
from explorer.datasets.tool_definitions import read_tool_definitions
from explorer.errors import UserError
from explorer.experiments.check.queries import CheckQuery
from explorer.experiments.check.questions import detach_scenario, record_omissions, validate_labels, validate_size
from explorer.files import read_text
from explorer.paths import shorten_paths

MAX_SAMPLES = 1000

_NATIVE_SCENARIO = Scenario("--tools", "native", options=(TOOL_CALL, EVERY_OTHER))


class CheckBuilder:
    def __init__(
        self,
        names: Sequence[str],
        samples: int,
        apply_overrides: Callable[[Scenario], Scenario],
        system_files: Sequence[Path] = (),
        tool_files: Sequence[Path] = (),
    ) -> None:
        """Load the scenarios in `names`, or the default one, and pass each to `apply_overrides`.

        With `tool_files`, the default scenario is a native one with no prompt.
        """
        self.names, self.samples, self.apply_overrides = names, samples, apply_overrides
        loaded = [load_scenario(name or DEFAULT_SCENARIO) for name in names]
        loaded = loaded or [_NATIVE_SCENARIO if tool_files else load_scenario(DEFAULT_SCENARIO)]
        self.scenarios = tuple(map(apply_overrides, loaded))
        self._systems = _read_replacements(system_files, _read_system_prompt)
        self._tool_sets = _read_replacements(tool_files, read_tool_definitions)
        if not 1 <= samples <= MAX_SAMPLES:
            raise UserError(f"Give from 1 to {MAX_SAMPLES:,} samples.")
        if samples > 1 and not any(scenario.temperature for scenario in self.scenarios):
            raise UserError("Greedy replies are all alike. Give --samples a --temperature above 0.")

    @property
    def is_agent_explicit(self) -> bool:
        """Whether the user gave a scenario, a system prompt or tools, which need a chat template."""
        return bool(self.names or self._systems or self._tool_sets)

    @property
    def tools(self) -> tuple[Tool, ...] | None:
        """The first variant's replacement for the tools, if any."""
        return self._tool_sets[0][1] if self._tool_sets else None

    def build_check(self, prompt_set: PromptSet) -> CheckQuery:
        examples = [scenario.examples for scenario in self.scenarios] if self.names else []
        detached = (detach_scenario(prompt, self.scenarios[0], examples) for prompt in prompt_set.prompts)
        questions = tuple(
            q if q.scenario == UNSET_SCENARIO else q.replace_fields(scenario=self.apply_overrides(q.scenario))
            for q in detached
        )
        accepts_variant = [bool(q.messages) or q.scenario == UNSET_SCENARIO for q in questions]
        if len(self.scenarios) > 1 and not any(accepts_variant):
            raise UserError(
                "Every row is raw text or names its own scenario, so the variants are all alike. "
                "Add --as chat, or --column scenario=."
            )
        validate_size(questions)
        variants = self._build_variants(questions)
        for variant in variants:
            _validate_replacements(variant, questions)
        validate_labels(prompt_set, questions, variants)
        check = CheckQuery(variants, questions, samples=self.samples, validates_calls=True)
        return record_omissions(check, prompt_set)

    def _build_variants(self, questions: Sequence[Prompt]) -> tuple[Variant, ...]:
        keeps_preamble = not self.names and any(q.messages for q in questions)  # as logged
        has_unique_names = len({scenario.name for scenario in self.scenarios}) == len(self.scenarios)
        names = [scenario.name for scenario in self.scenarios] if has_unique_names else shorten_paths(self.names)
        uses_default = any(q.scenario == UNSET_SCENARIO and not keeps_preamble for q in questions)
        if not self.names and (self._tool_sets or not uses_default):
            names = [""]
        systems: Sequence[tuple[str, str | None]] = self._systems or [("", None)]
        tool_sets: Sequence[tuple[str, tuple[Tool, ...] | None]] = self._tool_sets or [("", None)]
        return tuple(
            Variant(
                ", ".join(filter(None, (name, system_name, tools_name))) or "as given",
                scenario,
                () if keeps_preamble else scenario.preamble,
                system=system,
                tools=tools,
            )
            for (name, scenario), (system_name, system), (tools_name, tools) in product(
                zip(names, self.scenarios, strict=True), systems, tool_sets
            )
        )


def _read_replacements[T](paths: Sequence[Path], read_file: Callable[[Path], T]) -> list[tuple[str, T]]:
    """Return each file's name as a variant, and its content."""
    return list(zip(shorten_paths(list(map(str, paths))), map(read_file, paths), strict=True)) if paths else []


def _read_system_prompt(path: Path) -> str:
    text = read_text(path).strip()
    if text.startswith("{\\rtf"):
        raise UserError(f"{path} is rich text (RTF). Save it as plain text.")
    return text


def _validate_replacements(variant: Variant, questions: Sequence[Prompt]) -> None:
    if variant.system is None and variant.tools is None:
        return
    for prompt in map(variant.build_prompt, questions):
        if prompt.scenario.style == "raw":
            raise UserError(f"'{prompt.text[:60]}' is raw text, with no system prompt or tools. Add --as chat.")
        if variant.tools is not None and prompt.scenario.style != "native":
            raise UserError(
                f"--tools replaces native tools, but the scenario '{prompt.scenario.name}' has commands. "
                'Drop --tools, or give a scenario with style = "native".'
            )
