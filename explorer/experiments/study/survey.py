"""A study's per-batch queries, which run locally or on a cluster worker."""

from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from explorer.analysis.contrast import find_commitment_layer
from explorer.analysis.lens import Lens
from explorer.analysis.query import Query
from explorer.core.base import ArrayRecord
from explorer.core.conversation import Conversation, Decision
from explorer.core.events import Emit
from explorer.core.model import ModelInfo
from explorer.core.runs import Contrast, Intervention, Interventions, Patch, Run
from explorer.core.scenario import Prompt
from explorer.core.targets import Node
from explorer.core.units import Kind, Unit
from explorer.errors import UserError
from explorer.experiments.study.groups import select_pair
from explorer.model.structure.features import FeatureLayout

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

PROMPTS_PER_JOB = 8

SurveyJob = tuple[Prompt, tuple[str, ...]]  # with the two to score, should it have more options
OppositeMean = tuple[float, np.ndarray]  # a mean margin and mean features

_KINDS = (Kind.NEURON, Kind.HEAD, Kind.RESID)


class ModelSummaryQuery(Query[tuple[ModelInfo, FeatureLayout]], frozen=True):
    label = "loading the model"

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> tuple[ModelInfo, FeatureLayout]:
        return context.info, context.backend.get_features(_KINDS)


class PromptSurvey(ArrayRecord, frozen=True):
    decision: Decision | None
    problem: str = ""
    gap: float = 0.0
    emergence: int = 0
    margin: float = 0.0  # the gap, with `*` as the likeliest other token
    remarks: tuple[str, ...] = ()


SurveyResults = list[tuple[PromptSurvey, np.ndarray | None]]


class PromptSurveyQuery(Query[SurveyResults], frozen=True):
    """For each prompt, the lens summary and a (2, features) array of values and gradients."""

    label = "studying"
    jobs: tuple[SurveyJob, ...]

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> SurveyResults:
        surveys = [_find_decision(context, *job) for job in self.jobs]
        decided = [survey.decision for survey in surveys if survey.decision]
        readouts = context.backend.analyze_prompts([d.ids for d in decided], [d.scored for d in decided], _KINDS)

        def complete_survey(survey: PromptSurvey, decision: Decision) -> tuple[PromptSurvey, np.ndarray]:
            logprobs, features = next(readouts)
            lens, scored = Lens(logprobs, ()), decision.scored
            margin = lens.gap
            if None in scored:
                margin = context.backend.compute_margin(Run(decision.ids), scored)
            layer = lens.find_emergence_layer(scored)
            return survey.replace_fields(gap=lens.gap, emergence=layer, margin=margin), features

        return [complete_survey(s, s.decision) if s.decision else (s, None) for s in surveys]


def _find_decision(context: "AnalysisContext", prompt: Prompt, labels: tuple[str, ...]) -> PromptSurvey:
    # A fault of the whole study, unlike those below.
    context.template.check_scenario(prompt.scenario)
    try:
        decision = context.first_decision(prompt, prompt.scenario.preamble)
        if decision and (pair := select_pair(prompt, decision, labels)) != decision.pair:
            decision = context.create_agent(prompt.scenario).replace_options(decision, pair)
        messages = Conversation.from_prompt(prompt, prompt.scenario.preamble).messages
        remarks = context.template.get_remarks(prompt.scenario, messages)
        return PromptSurvey(decision, "" if decision else "the reply holds no command", remarks=remarks)
    except UserError as error:
        return PromptSurvey(None, str(error))


class TrialPlan(ArrayRecord, frozen=True):
    decision: Decision
    gap: float
    margin: float
    batch: list[Interventions]
    opposite: OppositeMean | None  # of the study's prompts on which the other option wins
    contrast: Contrast | None  # the row's own, which takes their place


class TrialResult(ArrayRecord, frozen=True):
    effects: tuple[float, ...]
    commitment: int | None


class TrialQuery(Query[list[tuple[TrialResult, None]]], frozen=True):
    """Measure each plan's intervention sets and its residual patching curve in one batch."""

    label = "studying"
    jobs: tuple[TrialPlan, ...]

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> list[tuple[TrialResult, None]]:
        return [(_run_trial(context, plan), None) for plan in self.jobs]


def _run_trial(context: "AnalysisContext", plan: TrialPlan) -> TrialResult:
    other_margin, curve = _build_residual_patches(context, plan)
    effects = context.measure_effects(Run(plan.decision.ids), plan.decision.scored, plan.batch + curve)
    own, patched = np.split(effects, [len(plan.batch)])
    layer = None
    if curve:
        layer = find_commitment_layer(plan.gap, plan.gap + patched, plan.margin, other_margin)
    return TrialResult(tuple(own.tolist()), layer)


def _build_residual_patches(context: "AnalysisContext", plan: TrialPlan) -> tuple[float, list[Interventions]]:
    """The mean margin where the values come from, and a patch for each layer."""
    units = [Unit(layer, Kind.RESID) for layer in range(context.layout.layer_count)]
    if plan.contrast is None:
        margin, values = plan.opposite or (0.0, None)
        patch = context.backend.get_features(_KINDS).make_patch
        return margin, [] if values is None else [(patch(unit, values),) for unit in units]
    try:
        sources = context.get_contrast_ids(plan.contrast)
    except UserError:  # a row's bad contrast costs only its commitment layer
        return 0.0, []
    margin = fmean(context.backend.compute_margins(sources, [plan.decision.scored] * len(sources)))
    return margin, [(Intervention(Node(unit), Patch(plan.contrast)),) for unit in units]
