"""The input of every analysis: one decision under some interventions, with the known results."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from explorer.agent.parsing.segments import get_decision_pieces
from explorer.analysis import arguments
from explorer.analysis.contrast import ContrastQuery, ContrastStats, build_contrast, describe_missing_contrast
from explorer.analysis.effects import UnitEffectsQuery
from explorer.analysis.generation import ConversationQuery, GenerationQuery
from explorer.analysis.lens import Lens, LogitLensQuery
from explorer.analysis.query import Query
from explorer.analysis.result_cache import ResultMap
from explorer.analysis.units.estimates import EstimateQuery
from explorer.analysis.units.table import Table
from explorer.core.conversation import ArgumentSelector, Conversation, Decision
from explorer.core.model import ModelInfo
from explorer.core.runs import ZERO, Change, Contrast, Intervention, Interventions, Metric, Patch, Run, Scale, is_flip
from explorer.core.scenario import Prompt
from explorer.core.targets import QuotedText, Scope, TokenSpan
from explorer.core.units import Layout
from explorer.errors import UserError, require_value


@dataclass(frozen=True, eq=False)
class Subject:
    """A property is None while a result that it depends on is missing from `results`."""

    origin: GenerationQuery  # generates the conversation
    model: ModelInfo | None = None
    results: ResultMap = field(default_factory=ResultMap)
    selected_decision: int | Decision = 0  # an index into the conversation's, or a placed one
    interventions: Interventions = ()
    scope: Scope = "decision"
    contrast_prompts: tuple[str, ...] = ()  # in place of the scenario's
    recorded: bool = False  # read from a file, so nothing more will be computed
    # Stale values of `lens`, `baseline` and `table`, used until the current ones arrive.
    fallbacks: dict[str, Any] = field(default_factory=dict)
    selected_argument: ArgumentSelector | None = None  # of the selected decision's reply
    cause_contrast: Contrast | None = None  # the conversation without the cause, in place of the scenario's

    @staticmethod
    def from_prompt(prompt: Prompt, model: ModelInfo) -> "Subject":
        """Return the first decision in the reply to `prompt`, such as a row of a data set."""
        opening = Conversation.from_prompt(prompt, prompt.scenario.preamble)
        return Subject(ConversationQuery(opening=opening), model, contrast_prompts=prompt.contrast)

    def replace_fields(self, **changes: Any) -> Self:
        return replace(self, **changes)

    @cached_property
    def fresh(self) -> Self:
        return self.replace_fields(fallbacks={}) if self.fallbacks else self

    def is_stale(self, name: str) -> bool:
        return name in self.fallbacks and getattr(self.fresh, name) is None

    def with_fallbacks(self, previous: "Subject") -> Self:
        """Return a copy that falls back on `previous` for a missing lens, baseline or table.

        This applies only if both snapshots are at the same decision.
        """
        if self.decision is None or self.decision != previous.decision:
            return self
        missing = (name for name in ("lens", "baseline", "table") if getattr(self, name) is None)
        fallbacks = {name: value for name in missing if (value := getattr(previous, name)) is not None}
        return self.replace_fields(fallbacks=fallbacks) if fallbacks else self

    def get_result[A](self, query: Query[A] | None) -> A | None:
        return None if query is None else self.results.get_result(query)

    def list_run_results[Q: Query[Any]](self, query_type: type[Q]) -> list[tuple[Q, Any]]:
        """Return the results of `query_type` for the current run and options, oldest first."""
        entries = self.results.get_run_results(self.run).items() if self.run else ()
        return [
            (query, result)
            for query, result in entries
            if isinstance(query, query_type) and getattr(query, "scored", self.scored) == self.scored
        ]

    @property
    def model_info(self) -> ModelInfo:
        """`model`, for callers that require it."""
        return require_value(self.model, "The model is still loading.")

    @cached_property
    def layout(self) -> Layout:
        return self.model_info.layout

    @cached_property
    def conversation(self) -> Conversation:
        return self.get_result(self.origin) or self.origin.opening

    @cached_property
    def decision(self) -> Decision | None:
        anchor = self.anchor_decision
        if anchor and self.selected_argument and not arguments.is_reply_finished(self.conversation, anchor):
            return None
        return self.get_result(self.argument_query) if self.argument_query else anchor

    @cached_property
    def argument_query(self) -> arguments.ArgumentQuery | None:
        conversation, anchor, selector = self.conversation, self.anchor_decision, self.selected_argument
        if not (anchor and selector and arguments.is_reply_finished(conversation, anchor)):
            return None
        resolved = arguments.resolve_selector(conversation, anchor, selector)
        return resolved and arguments.build_argument_query(conversation, anchor, resolved)

    @cached_property
    def anchor_decision(self) -> Decision | None:
        """The selected decision, before it is moved into an argument."""
        selected, decisions = self.selected_decision, self.conversation.decisions
        if isinstance(selected, Decision):
            return selected
        return decisions[selected] if 0 <= selected < len(decisions) else None

    @property
    def scored(self) -> Metric:
        return require_value(self.decision).scored

    @cached_property
    def pieces(self) -> tuple[str, ...]:
        """The tokens that the model has seen at the decision."""
        return self.conversation.get_pieces(self.decision) if self.decision else ()

    @cached_property
    def baseline_run(self) -> Run:
        return Run(require_value(self.decision).ids)

    @cached_property
    def contrast(self) -> Contrast | None:
        """The user's prompts, or else `cause_contrast`, or else the scenario's for the losing option."""
        if self.decision and self.cause_contrast and not self.contrast_prompts:
            return self.cause_contrast
        if self.decision is None or not (self.contrast_prompts or self.baseline):
            return None
        loser = int(self.baseline_margin > 0) if self.baseline else 0
        return build_contrast(self.conversation, self.decision, self.contrast_prompts, loser)

    @cached_property
    def inactive_reasons(self) -> dict[Intervention, str]:
        """The interventions that cannot apply at this decision, each with the reason."""
        reasons = {}
        for item in self.interventions if self.decision and self.model else ():
            try:
                item.target.validate_target(self.layout, len(self.baseline_run.ids))
                self.resolve_quote(item)
            except UserError as error:
                reasons[item] = str(error)
            if item.lacks_contrast and self.baseline and not self.contrast:
                reasons[item] = describe_missing_contrast(item)
        return reasons

    @cached_property
    def active_interventions(self) -> Interventions:
        return tuple(item for item in self.interventions if item not in self.inactive_reasons)

    @cached_property
    def run(self) -> Run | None:
        """The current run; None until the decision and any required contrast are known."""
        if self.decision is None or self.model is None:
            return None
        if any(item.lacks_contrast for item in self.resolved):
            return None
        return self.baseline_run.add_interventions(map(self.resolve_quote, self.resolved))

    @cached_property
    def resolved(self) -> Interventions:
        """The active interventions, with patches and steering bound to the contrast."""
        return tuple(
            item.replace_fields(change=Patch(self.contrast)) if item.change == Patch() else self.bind_steering(item)
            for item in self.active_interventions
        )

    def bind_steering(self, intervention: Intervention) -> Intervention:
        """Give steering without a direction the contrast's, once the losing option is known."""
        is_unbound = intervention.is_steering and intervention.lacks_contrast
        if not (is_unbound and self.decision and self.baseline and self.contrast):
            return intervention
        winner = int(self.baseline_margin <= 0)
        away = build_contrast(self.conversation, self.decision, (), winner) or self.decision.ids
        change = intervention.change.replace_fields(toward=self.contrast, away=away)
        return intervention.replace_fields(change=change)

    @property
    def default_change(self) -> Scale | Patch:
        """The change that maps and traces measure: a patch, or zeroing without a contrast."""
        return Patch(self.contrast) if self.contrast else ZERO

    def resolve_quote(self, intervention: Intervention) -> Intervention:
        """Return `intervention` with any quoted text resolved to its token span."""
        if not isinstance(intervention.target, QuotedText):
            return intervention
        pieces = get_decision_pieces(self.conversation, require_value(self.decision))
        return intervention.replace_fields(target=intervention.target.find_span(pieces))

    @cached_property
    def lens_query(self) -> LogitLensQuery | None:
        return self.run and LogitLensQuery(self.run, self.scored)

    @cached_property
    def baseline_query(self) -> LogitLensQuery | None:
        return self.decision and LogitLensQuery(self.baseline_run, self.scored)

    @cached_property
    def spaced_query(self) -> LogitLensQuery | None:
        spaced = self.decision and self.decision.spaced
        return spaced and LogitLensQuery(Run(spaced.ids), spaced.scored)

    @cached_property
    def contrast_query(self) -> ContrastQuery | None:
        return self.contrast and ContrastQuery(self.baseline_run, self.scored, self.contrast)

    @cached_property
    def lens(self) -> Lens | None:
        return self.get_result(self.lens_query) or self.fallbacks.get("lens")

    @cached_property
    def baseline(self) -> Lens | None:
        return self.get_result(self.baseline_query) or self.fallbacks.get("baseline")

    @property
    def flipped(self) -> bool:
        return bool(self.lens and self.baseline and is_flip(self.baseline_margin, self.margin))

    @property
    def margin(self) -> float:
        """Positive if greedy decoding takes the first option. It is the gap unless one is `*`."""
        return require_value(self.lens).get_margin(self.scored)

    @property
    def baseline_margin(self) -> float:
        return require_value(self.baseline).get_margin(self.scored)

    @property
    def emergence_layer(self) -> int:
        return require_value(self.baseline).find_emergence_layer(self.scored)

    def resolve_layer(self, layer: int | None) -> int:
        """Return `layer`. None selects the emergence layer, or 0 until that is known."""
        return self.emergence_layer if layer is None and self.baseline else layer or 0

    def is_flipped_by(self, effect: float) -> bool:
        """Return whether adding `effect` to the gap changes the winner.

        An effect does not say which other token leads, so against `*` both signs must change.
        """
        lens = require_value(self.lens)
        signs_change = all(is_flip(value, value + effect) for value in (lens.gap, self.margin))
        return signs_change and not lens.has_unlikely_options

    def would_flip(self, effect: float | None, is_active: bool) -> bool:
        """Return whether toggling the intervention with this `effect` flips the decision.

        If `is_active`, the effect is already applied, so toggling reverses its sign.
        """
        if effect is None or self.lens is None:
            return False
        return self.is_flipped_by(-effect if is_active else effect)

    @cached_property
    def contrast_stats(self) -> ContrastStats | None:
        return self.get_result(self.contrast_query)

    @cached_property
    def table(self) -> Table | None:
        if self.run is None:
            return self.fallbacks.get("table")
        query = EstimateQuery(self.run, self.scored, self.scope, self.contrast)
        units = self.get_result(query) or self.get_result(query.replace_fields(contrast=None))
        if units is None:
            return self.fallbacks.get("table")
        zeroed = self.get_measured_effects(ZERO, self.scope)
        patched = self.get_measured_effects(Patch(self.contrast), "decision")
        return Table(units, zeroed, patched, self.contrast_stats, self.recorded, self.scope)

    def get_measured_effects(self, change: Change, scope: Scope | TokenSpan) -> np.ndarray:
        """Return every unit's effect as measured by any query on this run, or else NaN."""
        column = np.full(self.layout.size, np.nan, np.float32)
        for query, effects in self.list_run_results(UnitEffectsQuery):
            if (query.change, query.scope) == (change, scope):
                is_measured = ~np.isnan(effects)
                column[query.get_unit_rows(self.layout)[is_measured]] = effects[is_measured]
        return column
