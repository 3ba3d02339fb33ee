"""A decision's causes, as JSON and as sentences."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from explorer.agent.parsing.segments import TextSegment
from explorer.analysis.base import Analysis, Finding, JsonObject, RequiredQueries
from explorer.analysis.contrast import strip_scenario
from explorer.analysis.driver import QueryRunner, run_analysis
from explorer.analysis.result_cache import ResultCache
from explorer.analysis.subject import Subject
from explorer.analysis.why.queries import SuspectsQuery, WhyQuery
from explorer.analysis.why.records import Cause, Explanation, Part, Suspect, Target, build_target
from explorer.analysis.words import removals
from explorer.analysis.words.ablation import TokenAblationQuery
from explorer.core.runs import Contrast
from explorer.errors import UserError, require_value
from explorer.formatting import format_signed, quote_text

_MAX_QUESTION_WORDS = 48  # a longer question is measured by sentence
_MAX_QUOTED_PARTS = 4


class WhyAnalysis(Analysis, frozen=True):
    """It explains the decision with no intervention. `explain_decision` runs its search."""

    query_types: ClassVar = {"suspects": SuspectsQuery, "why": WhyQuery}

    def list_queries(self, subject: Subject) -> RequiredQueries:
        if target := get_target(subject):
            yield SuspectsQuery(target)
            result = get_explanation(subject)
            if result and result.verdict == "no_cause" and not subject.interventions:
                yield build_question_query(subject)

    def to_json(self, subject: Subject) -> JsonObject:
        return {"why": serialize_explanation(subject)} if get_explanation(subject) else {}

    def list_findings(self, subject: Subject) -> Iterator[Finding]:
        if get_explanation(subject):
            yield "Why", " ".join(describe_explanation(subject))


def get_target(subject: Subject) -> Target | None:
    """Return what a search would explain, or None if the reply takes no option at a decision."""
    target = subject.decision and build_target(subject.conversation, subject.decision)
    return target if target and (target.is_forced or target.decision.taken or target.decision.argument) else None


def require_target(subject: Subject) -> Target:
    decision = require_value(subject.decision)
    require_value(build_target(subject.conversation, decision), "Only a decision in a reply has a cause to find.")
    first, second = map(quote_text, decision.pair)
    return require_value(
        get_target(subject), f"The reply takes neither {first} nor {second}. Name what it wrote as an option."
    )


def get_explanation(subject: Subject) -> Explanation | None:
    """Return the result of the search that got furthest."""
    if (target := get_target(subject)) is None:
        return None
    entries = subject.results.get_run_results(subject.baseline_run).items()
    results = (result for query, result in entries if isinstance(query, WhyQuery) and query.target == target)
    return max(results, key=lambda result: (result.verdict != "incomplete", len(result.causes)), default=None)


def get_suspects(subject: Subject) -> tuple[Suspect, ...]:
    target = get_target(subject)
    return (target and subject.get_result(SuspectsQuery(target))) or ()


def explain_decision[S: Subject](subject: S, run_query: QueryRunner, cache: ResultCache, timeout: float | None) -> S:
    """Return `subject` with the result of a search that takes at most `timeout` seconds."""
    if timeout is not None and not timeout > 0:
        raise UserError(f"The timeout is {timeout} seconds, and must be above 0.")
    if subject.interventions:
        raise UserError("`why` explains a decision with no intervention. Clear them, or edit the conversation instead.")
    subject = run_analysis(WhyAnalysis(), subject, run_query, cache)
    query = WhyQuery(require_target(subject))
    if not cache.results.has_complete_result(query):
        cache.add_result(query, run_query(query.replace_fields(timeout=timeout)))
    return run_analysis(WhyAnalysis(), subject, run_query, cache)


def build_cause_contrast(subject: Subject, cause: Cause) -> Contrast:
    name = f"without {describe_parts(cause.parts, 40)}"
    scenario, decision = strip_scenario(subject.conversation.scenario), require_value(subject.decision)
    return Contrast(scenario, (), decision.pair, (name,), cause.ids)


def build_question_query(subject: Subject) -> TokenAblationQuery | None:
    segments = _list_question_segments(subject)
    return removals.build_ablation_query(subject, (part.tokens for part in segments)) if segments else None


def serialize_explanation(subject: Subject) -> JsonObject:
    result, decision = require_value(get_explanation(subject)), require_value(subject.decision)
    return {
        "verdict": result.verdict,
        "causes": [
            {"parts": list(map(_serialize_part, cause.parts)), "gap": cause.gap, "instead": cause.instead}
            for cause in result.causes
        ],
        "preconditions": list(map(_serialize_part, result.preconditions)),
        "instead": result.instead if result.verdict == "not_reproduced" else None,
        "suspects": [_serialize_part(item.part) | {"estimate": item.estimate} for item in get_suspects(subject)],
        "controls": {"changed": sum(result.controls), "count": len(result.controls)},
        "question_words": [
            {"first": part.tokens.first, "last": part.tokens.last, "text": part.text, "effect": effect}
            for part, effect in _rank_question_segments(subject)
        ],
        "options": decision.pair,
        "taken": decision.taken,
        "argument": decision.argument,
        "gap": subject.baseline and subject.baseline.gap,
    }


def describe_explanation(subject: Subject, quote_width: int = 80) -> list[str]:
    """Return sentences on what is known of the cause, the most important first."""
    result = get_explanation(subject) or Explanation("incomplete")
    sentences = [describe_cause(cause, quote_width) for cause in result.causes]
    sentences[1:] = [f"Separately, w{text[1:]}" for text in sentences[1:]]
    changed, count = sum(result.controls), len(result.controls)
    match result.verdict:
        case "not_reproduced":
            reply = _describe_reply(result.instead, quote_width)
            return [f"With nothing removed, this model does not make that choice: it {reply}."]
        case "no_cause":
            sentences = [
                _describe_no_cause(subject, bool(result.preconditions)),
                *_describe_question(subject, quote_width),
            ]
        case "fragile":
            sentences.insert(0, f"It is a close call: {changed} of {count} random removals change it too.")
        case "cause" if count > 1:
            sentences.append(f"Of {count} random removals of the same size, {changed or 'none'} changed it.")
        case "incomplete" if not sentences and (suspects := get_suspects(subject)):
            sentences.append(
                f"An estimate, not yet tested, points to {describe_parts([suspects[0].part], quote_width)}."
            )
    if result.preconditions:
        sentences.append(f"The choice arises only with {describe_parts(result.preconditions, quote_width)}.")
    return sentences


def describe_parts(parts: Sequence[Part], quote_width: int) -> str:
    """Return a phrase such as `the system sentences 'A' and 'B'`."""
    kinds = [_describe_kind(part) for part in parts]
    width = max(12, quote_width // min(2, len(parts)))
    quotes = [quote_text(part.text, width) for part in parts[:_MAX_QUOTED_PARTS]]
    is_uniform = len(parts) > 1 and len(set(kinds)) == 1 and parts[0].level in ("sentence", "item", "word")
    names = quotes if is_uniform else [f"the {kind} {quote}" for kind, quote in zip(kinds, quotes, strict=False)]
    *others, last = names + [f"{len(parts) - len(names)} more"] * (len(parts) > len(names))
    return f"the {kinds[0]}s " * is_uniform + f"{', '.join(others)} and " * bool(others) + last


def _describe_kind(part: Part) -> str:
    names = {"tool": "definition of", "exchange": "exchange that begins", "call": "call and result of"}
    if part.source == "example" and part.level in ("exchange", "call"):
        return "example that begins" if part.level == "exchange" else "example's call and result"
    return names.get(part.level) or f"{part.source} {part.level}".strip()


def describe_cause(cause: Cause, quote_width: int) -> str:
    together = " together" * (len(cause.parts) > 1)
    reply = _describe_reply(cause.instead, quote_width // 2)
    return f"Without {describe_parts(cause.parts, quote_width)}{together}, it {reply} (gap {format_signed(cause.gap)})."


def _describe_reply(text: str, quote_width: int) -> str:
    return f"writes {quote_text(text, max(12, quote_width))}" if text else "writes no reply"


def _describe_no_cause(subject: Subject, has_preconditions: bool) -> str:
    decider = "the last word" if subject.conversation.scenario.style == "raw" else "the question"
    return f"Nothing {'else ' * has_preconditions}in the context causes it: {decider} or the model's habit decides."


def _describe_question(subject: Subject, quote_width: int) -> Iterator[str]:
    for part, effect in _rank_question_segments(subject)[:1]:
        text = quote_text(part.text, quote_width)
        yield f"Of the question, removing {text} moves the gap most ({format_signed(effect)})."


def _list_question_segments(subject: Subject) -> list[TextSegment]:
    if (span := removals.get_question_span(subject)) is None:
        return []
    words, sentences = (
        [part for part in removals.iter_at_level(removals.get_segment_tree(subject), level) if part.overlaps_span(span)]
        for level in removals.LEVELS[:2]
    )
    return words if len(words) <= _MAX_QUESTION_WORDS else sentences[-_MAX_QUESTION_WORDS:]


def _rank_question_segments(subject: Subject) -> list[tuple[TextSegment, float]]:
    result = get_explanation(subject)
    is_measured = result and result.verdict == "no_cause" and not subject.interventions
    return removals.rank_segments(subject, _list_question_segments(subject)) if is_measured else []


def _serialize_part(part: Part) -> JsonObject:
    return {"level": part.level, "first": part.first, "last": part.last, "text": part.text, "source": part.source}
