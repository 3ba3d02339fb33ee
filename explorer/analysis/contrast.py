"""Measurements of the contrast prompts, and the residual patching curve."""

from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from msgspec import field

from explorer.analysis.base import Analysis, Finding, JsonObject, RequiredQueries
from explorer.analysis.query import Priority, ScoredQuery, UnitMaskGetter, apply_unit_mask, is_complete_array
from explorer.analysis.verdict import format_option_name
from explorer.core.base import ArrayRecord, get_stored_fields
from explorer.core.conversation import Conversation, Decision
from explorer.core.events import Emit, Progress
from explorer.core.runs import Contrast, Intervention, Patch, is_flip
from explorer.core.scenario import Message, Scenario
from explorer.core.targets import Node
from explorer.core.units import Kind, Layout, Unit
from explorer.errors import Advice, require_value
from explorer.figures.result import Result
from explorer.formatting import format_count, quote_text

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext
    from explorer.analysis.subject import Subject


MISSING_CONTRAST = f"Patching needs contrast prompts, on which the model takes the other option. {Advice.CONTRAST}"


class ContrastStats(ArrayRecord, frozen=True):
    prompts: tuple[str, ...] = field(name="prompts")
    gaps: tuple[float | None, ...] = field(name="gaps")  # None: that prompt reaches no decision
    # prompts on which the model does not take the other option
    strays: tuple[str, ...] = field(name="strays")
    activation: np.ndarray = field(name="activation")  # of the units' mean values
    curve: np.ndarray = field(name="curve")  # the gap with each layer's residual patched
    commitment: int | None = field(name="commitment")

    @property
    def takes_other_option(self) -> bool:
        """Whether the contrast prompts' mean margin has the opposite sign to the run's."""
        return self.commitment is not None


class ContrastQuery(ScoredQuery[ContrastStats], frozen=True):
    label = "reading contrast prompts"
    default_priority = Priority.BACKGROUND
    by_unit = True
    contrast: Contrast = field(name="contrast")

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> ContrastStats:
        backend, prompts = context.backend, self.contrast.prompts
        decisions = []
        for decision in context.iter_contrast_decisions(self.contrast):
            decisions.append(decision)
            emit(Progress(self.label, len(decisions), len(prompts) + 1))
        reached = [each for each in decisions if each]
        has_own_options = not (self.contrast.ids or self.contrast.argument)
        sequences, metrics = [d.ids for d in reached], [d.scored if has_own_options else self.scored for d in reached]
        gaps, margins = (
            [next(found) if each else None for each in decisions]
            for measure in (backend.compute_gaps, backend.compute_margins)
            for found in [iter(measure(sequences, metrics))]
        )
        activation = backend.compute_contrast_activation(self.contrast)
        gap = backend.compute_gap(self.run, self.scored)
        residuals = (Node(Unit(layer, Kind.RESID)) for layer in range(context.layout.layer_count))
        variants = [(Intervention(node, Patch(self.contrast)),) for node in residuals]
        curve = gap + context.measure_effects(self.run, self.scored, variants)
        margin = backend.compute_margin(self.run, self.scored)
        pairs = zip(prompts, margins, strict=True)
        outliers = tuple(text for text, other in pairs if other is None or not is_flip(margin, other))
        contrast_margin = fmean(other for other in margins if other is not None)
        commitment = find_commitment_layer(gap, curve, margin, contrast_margin)
        return ContrastStats(prompts, tuple(gaps), outliers, activation, curve, commitment)

    def is_valid_result(self, result: ContrastStats, layout: Layout) -> bool:
        return (
            result.activation.shape == (layout.size,)
            and is_complete_array(result.curve, layout.layer_count)
            and 0 <= (result.commitment or 0) < layout.layer_count
        )

    def prune_result(self, result: ContrastStats, units: UnitMaskGetter) -> ContrastStats:
        return result.replace_fields(activation=apply_unit_mask(units, result.activation))


class PatchingAnalysis(Analysis, frozen=True):
    """The gap with each layer's residual patched, and no other intervention."""

    query_types: ClassVar = {"contrast": ContrastQuery}

    def list_queries(self, subject: "Subject") -> RequiredQueries:
        return [subject.contrast_query]

    def to_result(self, subject: "Subject") -> Result | None:
        if (contrast := subject.contrast_stats) is None:
            return None
        axes = {"layer": range(len(contrast.curve))}
        return Result("Residual patching", "gap", contrast.curve, axes, "lines")

    def to_json(self, subject: "Subject") -> JsonObject:
        contrast, names = subject.contrast_stats, ("prompts", "gaps", "strays", "curve")
        return {
            "commitment_layer": contrast and contrast.commitment,
            "contrast": contrast and get_stored_fields(contrast, *names),
        }

    def list_findings(self, subject: "Subject") -> Iterator[Finding]:
        index = require_value(subject.baseline).get_emerging_option(subject.scored)
        option = format_option_name(require_value(subject.decision).options[index])
        prefix = "With no intervention, " * bool(subject.active_interventions)
        text = f"{prefix}{option} rises most in the lens at layer {subject.emergence_layer}."
        if contrast := subject.contrast_stats:
            prompts, layer = (format_count(len(contrast.prompts), "contrast prompt"), contrast.commitment)
            if layer is None:
                text += " No commitment layer: on average the contrast does not take the other option."
            else:
                text += f" Patching from {prompts} moves the gap most at layer {layer}."
            if strays := ", ".join(quote_text(prompt, 50) for prompt in contrast.strays):
                text += f" The other option is not taken on: {strays}."
        yield "Which layers", text


def find_commitment_layer(gap: float, curve: np.ndarray, margin: float, contrast_margin: float) -> int | None:
    """Return where `curve`, starting from `gap`, moves most toward the contrast's other winner."""
    if not is_flip(margin, contrast_margin):
        return None
    return int((np.diff(curve, prepend=gap) * np.sign(contrast_margin)).argmax())


def strip_scenario(scenario: Scenario) -> Scenario:
    """Return `scenario` without the fields that no reply depends on."""
    return scenario.replace_fields(name="", system="", examples=(), question="", contrast={}, study={})


def get_preamble(conversation: Conversation, decision: Decision) -> tuple[Message, ...] | None:
    message = conversation.find_message_index(decision.thread, decision.position)
    question = conversation.find_question_index(message)
    return None if question is None else conversation.messages[:question]


def build_contrast(
    conversation: Conversation, decision: Decision, user_prompts: tuple[str, ...], loser: int
) -> Contrast | None:
    scenario, preamble = conversation.scenario, get_preamble(conversation, decision)
    prompts = (
        user_prompts
        or scenario.contrast.get(decision.pair[loser].strip(), ())
        or scenario.contrast.get(decision.pair[loser], ())
    )
    if preamble is None or not prompts:
        return None
    contrast = Contrast(strip_scenario(scenario), preamble, decision.pair, prompts)
    if decision.argument is None:
        return contrast
    return contrast.replace_fields(argument=decision.argument.name, shared=decision.ids[decision.position :])


def describe_missing_contrast(intervention: Intervention) -> str:
    verb = "Steering" if intervention.is_steering else "Patching"
    return MISSING_CONTRAST.replace("Patching", verb)
