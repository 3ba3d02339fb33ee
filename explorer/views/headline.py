"""The header lines: the options and the gap, the interventions, and the decision point."""

from collections.abc import Iterator

from rich.segment import Segment

from explorer.analysis import decision as decision_analysis
from explorer.analysis.decision import build_full_option_query, describe_contrast, get_option_logprobs
from explorer.analysis.verdict import format_option_name, is_plurality
from explorer.core.conversation import Decision
from explorer.core.runs import (
    MAX_LISTED_INTERVENTIONS,
    TIE_TOLERANCE,
    ZERO,
    Intervention,
    format_interventions,
    is_flip,
)
from explorer.core.targets import Node
from explorer.formatting import escape_text, format_probability, format_signed, quote_text, truncate_text
from explorer.keys import insert_key_hints
from explorer.state.parameters import is_patching_shown
from explorer.views.rendering.lines import Line, choose_fitting, get_width, join_fitting
from explorer.views.rendering.themes import Palette
from explorer.workspace.snapshot import Snapshot

_CONTEXT_TOKENS = 8
_MIN_CONTEXT_WIDTH = 12  # cells
_MIN_LOGPROB_DROP = 0.1  # in log-probability


def render_header(snapshot: Snapshot, palette: Palette, width: int, early_gap: float | None = None) -> list[Line]:
    return [
        render_decision(snapshot, palette, width, early_gap),
        render_interventions(snapshot, palette),
        render_context(snapshot, palette, width),
    ]


def render_decision(snapshot: Snapshot, palette: Palette, width: int, early_gap: float | None) -> Line:
    if snapshot.decision is None or snapshot.lens is None or snapshot.baseline is None:
        return [Segment("Decision Explorer", palette.accent)]
    choices = (_render_options(snapshot, snapshot.decision, palette, limit, early_gap) for limit in (24, 16, 10, 6))
    return choose_fitting(width, *choices)


def render_interventions(snapshot: Snapshot, palette: Palette) -> Line:
    current, line = snapshot.current, []
    if current.gap_before_edit is not None and snapshot.baseline:
        change = f"{format_signed(current.gap_before_edit)} → {format_signed(snapshot.baseline.gap)}"
        line.append(
            Segment(
                f"{'cause removed' if snapshot.branch.removal else 'prompt edited'}: gap {change}  ", palette.accent
            )
        )
    active = snapshot.active_interventions
    zeroed = " ".join(str(edit.target) for edit in active if edit.change == ZERO)
    rest = [_format_intervention(edit, current.scope == "all") for edit in active if edit.change != ZERO]
    listed = ", ".join([f"off: {zeroed}"] * bool(zeroed) + rest)
    listed = format_interventions(active) if len(active) > MAX_LISTED_INTERVENTIONS else listed
    line.append(Segment(listed, palette.warning) if active else Segment("no intervention", palette.muted))
    if current.scope == "all":
        line.append(Segment("  zeroing acts at all positions", palette.accent))
    if current.contrast:
        line.append(Segment(f"  {describe_contrast(current.contrast)}", palette.muted))
    elif current.cause_contrast:
        line.append(Segment(f"  contrast: {escape_text(' '.join(current.cause_contrast.prompts))}", palette.muted))
    return line


def render_context(snapshot: Snapshot, palette: Palette, width: int) -> Line:
    """Return the tokens before the decision, the two scored tokens and any other options."""
    decision = snapshot.decision
    if decision is None:
        return []
    names = (option.text if decision.argument else option.piece for option in decision.options)
    first, second = (quote_text(n, 16) if o.ids else "any other" for n, o in zip(names, decision.options, strict=True))
    subject = truncate_text(escape_text(decision.argument.name), 20) if decision.argument else "next token"
    scored = [
        Segment("▶", palette.warning),
        Segment(f" {subject} ", palette.muted),
        Segment(first, palette.options[0]),
        Segment(" or ", palette.muted),
        Segment(second, palette.options[1]),
    ]
    logprobs = get_option_logprobs(snapshot) if decision.candidates else None
    others = [
        [Segment(f"  {truncate_text(escape_text(text).strip(), 20)} "), Segment(format_probability(p), palette.muted)]
        for text, p in sorted((logprobs or {}).items(), key=lambda pair: -pair[1])
        if text not in decision.pair
    ]
    available = width - get_width(scored) - len("after …") - _MIN_CONTEXT_WIDTH
    scored += join_fitting([*others, *_render_full_options(snapshot, palette)], available)
    before = escape_text("".join(snapshot.pieces[-_CONTEXT_TOKENS:]))
    available = max(_MIN_CONTEXT_WIDTH, min(40, width - get_width(scored) - len("after …")))
    is_cut = len(before) > available or len(snapshot.pieces) > _CONTEXT_TOKENS
    return [Segment(f"after {'…' * is_cut}", palette.muted), Segment(before[-available:]), *scored]


def list_warnings(snapshot: Snapshot) -> Iterator[str]:
    warnings = decision_analysis.list_warnings(snapshot, is_patching_shown(snapshot.display))
    return map(insert_key_hints, warnings)


def _format_intervention(intervention: Intervention, is_global_scope: bool) -> str:
    target = intervention.target
    is_local = is_global_scope and isinstance(target, Node) and target.scope == "decision"
    return f"{intervention}{' at the decision' * is_local}"


def _render_options(
    snapshot: Snapshot, decision: Decision, palette: Palette, name_width: int, early_gap: float | None
) -> Line:
    """Return the option probabilities and the gap. `name_width` limits each option's name."""
    lens, baseline, stale = snapshot.lens, snapshot.baseline, snapshot.is_stale("lens")
    assert lens is not None and baseline is not None
    changed, gap = lens is not baseline or stale, lens.gap if early_gap is None else early_gap
    # Against `*`, the early gap does not tell the winner.
    margin = snapshot.margin if None in decision.scored else gap
    has_winner = not lens.has_unlikely_options
    flipped = has_winner and is_flip(snapshot.baseline_margin, margin)

    def format_change(before: str, after: str) -> str:
        return f"{before} → {after}" if changed else after

    line: Line = []
    if badge := "FLIPPED" if flipped else "TIE" * (abs(margin) < TIE_TOLERANCE):
        line += [Segment(f" {badge} ", palette.error + palette.cursor), Segment(" ")]
    for n, option in enumerate(decision.options):
        change = format_change(*(format_probability(result.outputs[n]) for result in (baseline, lens)))
        leads = has_winner and (snapshot.margin > 0) == (n == 0)
        style = palette.muted if stale else palette.options[n] + (palette.strong if leads else None)
        is_remainder = not option.ids and is_plurality(decision, lens)
        name = "all others together" if is_remainder else format_option_name(option, name_width)
        line += [Segment(f"{name} {change}", style), Segment("  ")]
    style = palette.error if flipped else palette.strong
    style = palette.muted if stale and early_gap is None else style
    return [*line, Segment(f"gap {format_change(format_signed(baseline.gap), format_signed(gap))}", style)]


def _render_full_options(snapshot: Snapshot, palette: Palette) -> list[Line]:
    """Return a note for each option that is much less likely than its first token.

    This happens when other words start with the same token.
    """
    logprobs, lens = snapshot.get_result(build_full_option_query(snapshot)), snapshot.fresh.lens
    if not (logprobs and lens and snapshot.decision):
        return []
    rows = zip(snapshot.decision.options, logprobs, lens.outputs, strict=True)
    return [
        [Segment(f"  {format_option_name(option)} spelt out {format_probability(full)}", palette.muted)]
        for option, full, first in rows
        if full is not None and first - full > _MIN_LOGPROB_DROP
    ]
