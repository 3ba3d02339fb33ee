"""A one- or two-sentence summary of the results, and a hint for the next key to press."""

from collections.abc import Iterator
from typing import Any

from explorer.agent.parsing.segments import TextSegment, walk_segments
from explorer.analysis.circuit.result import format_verdict
from explorer.analysis.decision import get_option_logprobs
from explorer.analysis.lens import UNLIKELY_LOGPROB
from explorer.analysis.query import Query
from explorer.analysis.verdict import describe_choice
from explorer.analysis.why.analysis import (
    WhyAnalysis,
    describe_cause,
    describe_explanation,
    get_explanation,
    get_target,
)
from explorer.analysis.why.queries import WhyQuery
from explorer.analysis.words import removals
from explorer.analysis.words.analysis import describe_kind
from explorer.core.runs import TIE_TOLERANCE
from explorer.errors import require_value
from explorer.formatting import format_count, format_probability, format_signed, quote_text
from explorer.keys import get_key
from explorer.state import circuits
from explorer.workspace import causes
from explorer.workspace.snapshot import Snapshot


def list_summary_queries(snapshot: Snapshot) -> Iterator[Query[Any]]:
    """Yield the search for the cause, which the summary names. Only the app runs it, when idle."""
    if snapshot.interventions or causes.get_cause_removal(snapshot):  # it would slow the toggles
        return
    if target := snapshot.baseline and get_target(snapshot):
        yield from filter(None, WhyAnalysis().list_queries(snapshot))
        yield WhyQuery(target)


def build_summary(snapshot: Snapshot, quote_width: int = 80) -> list[str]:
    """Return the summary's sentences. `quote_width` limits the length of a quotation."""
    if not (snapshot.decision and snapshot.lens and snapshot.baseline):
        return []
    if (removal := causes.get_cause_removal(snapshot)) and not _is_changed(snapshot):
        return [describe_cause(removal.cause, quote_width)]
    if third := _describe_other_leader(snapshot):
        return [third, *[_summarize_change(snapshot, quote_width)] * _is_changed(snapshot)]
    if _is_changed(snapshot):
        return [_summarize_change(snapshot, quote_width)]
    if snapshot.lens.has_unlikely_options:
        return [_summarize_choice(snapshot)]
    if circuit := _summarize_circuit(snapshot):
        return [_summarize_choice(snapshot), circuit]
    explanation = describe_explanation(snapshot, quote_width)[:1]
    # The top line gives the choice too, so it makes way for a cause that has been tested.
    return explanation if explanation and get_explanation(snapshot) else [_summarize_choice(snapshot), *explanation]


def get_hint(snapshot: Snapshot) -> str:
    if snapshot.recorded or not (snapshot.decision and snapshot.lens):
        return ""
    if causes.get_cause_removal(snapshot) and not _is_changed(snapshot):
        rerun, circuit, undo = map(get_key, ("rerun", "circuit", "undo"))
        return f"Press {rerun} for its reply, {circuit} for the units that carry this, {undo} to undo."
    if _describe_other_leader(snapshot):
        return f"Press {get_key('options')} to compare it."
    if _is_changed(snapshot):
        return (
            f"Press {get_key('rerun')} for its reply, {get_key('try')} for other questions, {get_key('undo')} to undo."
        )
    if snapshot.lens.has_unlikely_options:
        return f"Press {get_key('options')} for other options."
    if _summarize_circuit(snapshot):
        return f"Press {get_key('circuit')} in pane 2 to run only them."
    if causes.get_first_cause(snapshot):
        return f"Press {get_key('why')} to take it out."
    result = get_explanation(snapshot)
    is_pending = get_target(snapshot) and (result is None or result.verdict == "incomplete")
    return f"Press {get_key('why')} for {'the cause' if is_pending else 'the words that matter'}."


def _describe_other_leader(snapshot: Snapshot) -> str:
    """Describe a leading option outside the compared pair, which is fixed, or return ""."""
    logprobs = get_option_logprobs(snapshot)
    if not (logprobs and snapshot.decision):
        return ""
    leader = max(logprobs, key=logprobs.__getitem__)
    text = f"Another option leads: {quote_text(leader.strip())} ({format_probability(logprobs[leader])})."
    return text * (leader not in snapshot.decision.pair and logprobs[leader] >= UNLIKELY_LOGPROB)


def _is_changed(snapshot: Snapshot) -> bool:
    return snapshot.lens is not snapshot.baseline or snapshot.is_stale("lens")


def _summarize_choice(snapshot: Snapshot) -> str:
    clause = describe_choice(require_value(snapshot.decision), require_value(snapshot.lens))
    return f"{clause[0].upper()}{clause[1:]}."


def _summarize_circuit(snapshot: Snapshot) -> str:
    """Summarize the circuit if its view is active, else return ""."""
    if snapshot.display.views.get("lens") != "circuit" or not (circuit := circuits.get_circuit(snapshot)):
        return ""
    return f"The {format_count(circuit.score.size, 'head')} drawn: {format_verdict(snapshot, circuit)}."


def _describe_removal(snapshot: Snapshot, part: TextSegment, quote_width: int) -> str:
    return f"Without the {describe_kind(snapshot, part)} {quote_text(part.text, quote_width)}"


def _summarize_change(snapshot: Snapshot, quote_width: int) -> str:
    lens, baseline = require_value(snapshot.lens), require_value(snapshot.baseline)
    if snapshot.is_stale("lens"):
        return "Running…"
    is_unchanged = snapshot.margin * snapshot.baseline_margin > 0 and not (
        baseline.has_unlikely_options or abs(snapshot.baseline_margin) < TIE_TOLERANCE
    )
    clause = describe_choice(require_value(snapshot.decision), lens, is_unchanged=is_unchanged)
    has_winner = not lens.has_unlikely_options and abs(snapshot.margin) >= TIE_TOLERANCE
    moved = f": the gap moves by {format_signed(lens.gap - baseline.gap)}"
    return f"{_describe_interventions(snapshot, quote_width)} {clause}{moved * (is_unchanged and has_winner)}."


def _describe_interventions(snapshot: Snapshot, quote_width: int) -> str:
    active = snapshot.active_interventions
    if circuits.is_isolated(snapshot):
        return f"With only these {format_count(len(circuits.get_members(snapshot)), 'head')}"
    if len(active) != 1:
        return f"With these {format_count(len(active), 'change')}"
    if struck := removals.get_removed_spans(snapshot):
        part = next((p for p in walk_segments(removals.get_segment_tree(snapshot)) if p.tokens in struck), None)
        return _describe_removal(snapshot, part, quote_width) if part else f"Without the tokens {active[0].target}"
    return f"With {active[0]}"
