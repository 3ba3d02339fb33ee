"""An experiment's prompts, whose form depends on whether the model has a chat template."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from explorer.analysis.query import Query
from explorer.core.events import Emit
from explorer.core.scenario import Pair, Scenario
from explorer.datasets.prompts import PromptFile, PromptSet, get_scenario_prompts
from explorer.datasets.rows import PromptForm

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext


class _HasChatTemplateQuery(Query[bool], frozen=True):
    label = "loading the model"

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> bool:
        return bool(context.tokens.tokenizer.chat_template)


@dataclass(frozen=True)
class PromptLoader:
    file: PromptFile | None  # None selects the scenario's own prompts
    scenario: Scenario
    options: Pair | None
    is_scenario_explicit: bool
    form: PromptForm = "auto"

    @cached_property
    def prompt_set(self) -> PromptSet:
        """The prompts for a model with a chat template. Reading them requires no model."""
        if self.file is None:
            return PromptSet(get_scenario_prompts(self.scenario, self.options))
        return self.file.read_prompts(self.scenario, self.options, self.form)

    def requires_raw_text(self, run_query: Callable[[Query[bool]], bool]) -> bool:
        """Return whether the model has no chat template, and the user chose no scenario or form."""
        is_default = self.form == "auto" and not self.is_scenario_explicit
        return is_default and not run_query(_HasChatTemplateQuery())

    def load_prompts(self, run_query: Callable[[Query[bool]], bool]) -> PromptSet:
        """Return the prompts for the model behind `run_query`."""
        if self.file and self.requires_raw_text(run_query):
            return self.file.read_raw_prompts(self.scenario, self.options)
        return self.prompt_set
