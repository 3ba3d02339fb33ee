"""The decision itself: the options' probabilities, the gap, and warnings about them."""

import math
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from msgspec import field

from explorer.analysis import server_comparison
from explorer.analysis.arguments import ArgumentQuery
from explorer.analysis.base import Analysis, Finding, JsonObject, RequiredQueries
from explorer.analysis.generation import ConversationQuery, RerunQuery
from explorer.analysis.lens import Lens
from explorer.analysis.query import Priority, RunQuery
from explorer.analysis.subject import Subject
from explorer.analysis.verdict import describe_top_token, is_plurality
from explorer.core.conversation import Decision, compute_exclusive_probabilities
from explorer.core.events import Emit
from explorer.core.runs import (
    TIE_TOLERANCE,
    ZERO,
    Intervention,
    Patch,
    Scale,
    Steer,
    TokenIds,
    format_interventions,
    get_removed_positions,
)
from explorer.core.targets import Node
from explorer.core.units import Layout
from explorer.errors import require_value
from explorer.formatting import format_probability, format_signed, quote_text

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

_MODES: dict[type, str] = {Scale: "scale", Steer: "steer"}


class ContinuationQuery(RunQuery[tuple[float | None, ...]], frozen=True):
    """The log-probability of each of `endings` after the run's first `length` tokens.

    An empty ending gives None.
    """

    label = "scoring the options"
    default_priority = Priority.DETAIL
    length: int = field(name="length")
    endings: tuple[TokenIds, ...] = field(name="endings")

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> tuple[float | None, ...]:
        prefix = self.run.ids[: self.length]
        return tuple(context.compute_logprob(prefix, ids, self.run) if ids else None for ids in self.endings)

    def is_valid_result(self, result: tuple[float | None, ...], layout: Layout) -> bool:
        return len(result) == len(self.endings)


class DecisionAnalysis(Analysis, frozen=True):
    query_types: ClassVar = {
        "conversation": ConversationQuery,
        "rerun": RerunQuery,
        "endings": ContinuationQuery,
        "logged reply": server_comparison.LoggedReplyQuery,
        "argument": ArgumentQuery,
    }
    shows_patching: bool = False  # see `list_warnings`

    def list_queries(self, subject: Subject) -> RequiredQueries:
        return (
            subject.spaced_query,
            build_candidate_query(subject),
            build_full_option_query(subject),
            server_comparison.build_reply_query(subject),
        )

    def to_json(self, subject: Subject) -> JsonObject:
        decision, logprobs = require_value(subject.decision), get_option_logprobs(subject)
        spaced = subject.get_result(subject.spaced_query)
        return {
            "token_ids": decision.ids,
            "tokens": subject.pieces,
            "options": decision.pair,
            "option_token_ids": decision.scored,
            "option_tokens": [option.piece if option.ids else None for option in decision.options],
            "option_probabilities": logprobs and {text: math.exp(p) for text, p in logprobs.items()},
            "taken": decision.taken,
            "argument": decision.argument,
            "spaced": spaced
            and decision.spaced
            and {"options": decision.spaced.pair, "gap": spaced.gap, "logprobs": spaced.logprobs[-1]},
            "interventions": list(map(_serialize_intervention, subject.active_interventions)),
            "scope": subject.scope,
            "baseline_gap": subject.baseline and subject.baseline.gap,
            "gap": subject.lens and subject.lens.gap,
            "whole_string_logprobs": subject.get_result(build_full_option_query(subject)),
        } | server_comparison.serialize_comparison(subject)

    def list_findings(self, subject: Subject) -> Iterator[Finding]:
        assert subject.decision and subject.lens and subject.baseline
        yield ("How sure", _describe_confidence(subject, subject.decision, subject.lens, subject.baseline))
        warnings = list_warnings(subject, self.shows_patching)
        yield "Caution", " ".join(text for text in warnings if "wants neither" not in text)


def build_full_option_query(subject: Subject) -> ContinuationQuery | None:
    run, decision = subject.run, subject.decision
    if run is None or decision is None:
        return None
    return ContinuationQuery(run, len(run.ids), tuple(option.ids for option in decision.options))


def build_candidate_query(subject: Subject) -> ContinuationQuery | None:
    run, decision = subject.run, subject.decision
    if run is None or decision is None or not decision.candidates:
        return None
    return ContinuationQuery(run, decision.position, tuple(option.ids for option in decision.candidates))


def get_option_logprobs(subject: Subject) -> dict[str, float] | None:
    """Return every option's log-probability under the interventions, or None if pending."""
    decision, lens = subject.decision, subject.fresh.lens
    if decision is None or lens is None:
        return None
    if not decision.candidates:
        return dict(zip(decision.pair, lens.outputs.tolist(), strict=True))
    scores = subject.get_result(build_candidate_query(subject))
    if scores is None:
        return None
    probabilities = compute_exclusive_probabilities(decision.candidates, [math.exp(score or 0) for score in scores])
    pairs = zip(decision.candidates, probabilities, strict=True)
    return {option.text: math.log(max(share, sys.float_info.min)) for option, share in pairs}


def describe_contrast(prompts: tuple[str, ...]) -> str:
    more = f" and {len(prompts) - 1} more" * (len(prompts) > 1)
    return f"contrast {quote_text(prompts[0], 80)}{more}"


def list_warnings(subject: Subject, shows_patching: bool = False, *, describes_lens: bool = True) -> Iterator[str]:
    """Yield warnings about conditions under which the results could mislead.

    `shows_patching` adds those about the contrast even if no intervention is a patch.
    """
    decision, baseline = subject.decision, subject.baseline
    if decision and decision.argument and decision.taken is None:
        value = quote_text(decision.argument.value, 40)
        yield f"The model wrote neither option: its {decision.argument.name} is {value}."
    if baseline and baseline.span and describes_lens:
        yield (
            "The gap is the whole value's log-odds. The lens and direct pushes describe its least certain token, "
            f"{quote_text(baseline.span.piece)}."
        )
    if decision and baseline:
        if decision.spaced and (spaced := subject.get_result(subject.spaced_query)):
            first, second = (
                f"{quote_text(option.text)} {format_probability(logprob)}"
                for option, logprob in zip(decision.spaced.options, spaced.logprobs[-1], strict=True)
            )
            yield (
                f"The options lack their leading space. With it: {first}, {second}, gap {format_signed(spaced.gap)}."
            )
        elif top_token := describe_other_top_token(subject):
            yield f"The model wants neither option: its top token is {top_token}."
    is_patched = any(item.change == Patch() for item in subject.active_interventions)
    if subject.contrast and (shows_patching or is_patched):
        if (contrast := subject.contrast_stats) and not contrast.takes_other_option:
            yield "The contrast chooses alike, so patches show a difference, not the decision."
        if subject.run and get_removed_positions(subject.run):
            yield "Nothing is struck out of the contrast prompts, so patches bring that text back."
    for intervention, reason in subject.inactive_reasons.items():
        yield f"{intervention} is not applied. {reason}"
    yield from server_comparison.describe_differences(subject)
    yield from subject.conversation.remarks


def describe_other_top_token(subject: Subject) -> str:
    """Describe the baseline's top token if it belongs to neither option, else return ""."""
    baseline = subject.baseline
    if baseline is None or None in subject.scored:
        return ""
    is_an_option = baseline.top[-1][0][1] - baseline.logprobs[-1].max() < TIE_TOLERANCE
    return "" if is_an_option else describe_top_token(baseline)


def _describe_confidence(subject: Subject, decision: Decision, lens: Lens, baseline: Lens) -> str:
    won = int(subject.baseline_margin <= 0)
    others = "any other value" if decision.is_span else "any other token"
    names = [quote_text(option.text, 40) if option.ids else others for option in decision.options]
    winner, loser = (f"{names[n]} ({format_probability(baseline.outputs[n])})" for n in (won, 1 - won))
    text = f"The model prefers {winner} to {loser}: a gap of {format_signed(baseline.gap)}."
    if is_plurality(decision, baseline) and not decision.is_span:
        text = (
            f"The model writes {winner}, its top token. All other tokens share "
            f"{format_probability(baseline.outputs[1 - won])}: a gap of "
            f"{format_signed(baseline.gap)}."
        )
    if abs(subject.baseline_margin) < TIE_TOLERANCE:
        text = f"It is a tie between {winner} and {loser}."
    if top_token := describe_other_top_token(subject):
        text = (
            f"The model wants neither option: its top token is {top_token}. Between {winner} and "
            f"{loser} the gap is {format_signed(baseline.gap)}."
        )
        text += " Both are too unlikely for that to be a decision." * baseline.has_unlikely_options
    if subject.run and subject.run.interventions:
        active = format_interventions(subject.active_interventions)
        outcome = ", which flips the decision" if subject.flipped else ""
        outcome = ": a tie" if abs(subject.margin) < TIE_TOLERANCE else outcome
        outcome = ", but neither option is likely" if lens.has_unlikely_options else outcome
        text += f" With {active}, the gap is {format_signed(lens.gap)}{outcome}."
    if decision.candidates and (logprobs := get_option_logprobs(subject)):
        listed = (f"{quote_text(t, 40)} {format_probability(p)}" for t, p in logprobs.items())
        text += f" All options: {', '.join(listed)}."
    return text


def _serialize_intervention(intervention: Intervention) -> JsonObject:
    target, change = intervention.target, intervention.change
    node = target if isinstance(target, Node) else None
    return {
        "place": str(target),
        "unit": node and str(node.unit),
        "mode": "zero" if change == ZERO else _MODES.get(type(change), "patch"),
        "factor": change.factor if isinstance(change, Scale | Steer) else 0.0,
        "scope": node and str(node.scope),
    }
