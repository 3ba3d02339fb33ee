"""A check's verdict as sentences, tables, JSON and labelled arrays."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from explorer.agent.expected_calls import format_call, get_arguments
from explorer.analysis.base import JsonObject
from explorer.core.checks import RemovedSegment, ReplyOutcome
from explorer.core.scenario import EVERY_OTHER
from explorer.experiments.check.verdicts import CheckVerdict, PassRate, QuestionResult, compute_pass_rate
from explorer.figures.result import Result
from explorer.formatting import format_count, quote_text, tally_remarks, truncate_text

_MAX_CONFUSIONS = 4
_LISTED_REASONS = 5
_MAX_LABEL_WIDTH, _MAX_QUOTE_WIDTH = 60, 500
_STATUS_ORDER = ("broken", "untested", "wrong", "fixed", "right", "")


def summarize_check(verdict: CheckVerdict) -> Iterator[tuple[str, str]]:
    yield from summarize_variants(verdict)
    yield from (("Untested", text) for text in summarize_untested(verdict))
    by_question = zip(*verdict.rows, strict=True)
    remarks = (dict.fromkeys(r for row in rows for r in row.written.remarks) for rows in by_question)
    yield from tally_remarks(remarks, "question")


def summarize_variants(verdict: CheckVerdict) -> Iterator[tuple[str, str]]:
    check = verdict.check
    for number, (variant, rows) in enumerate(zip(check.variants, verdict.rows, strict=True)):
        judged = sum(row.is_right or row.is_wrong for row in rows)
        taken = Counter(format_option(row.majority_option) for row in rows).most_common(_MAX_CONFUSIONS)
        facts = [f"{sum(row.is_right for row in rows):,} of {judged:,} right"] * bool(judged)
        facts = facts or ["writes " + ", ".join(f"{name} {count}×" for name, count in taken)]
        if check.samples > 1 and (pass_rate := compute_pass_rate(rows)):
            facts.append(f"{_format_rate(pass_rate)} of the samples")
        if 0 < judged < len(rows):
            facts.append(f"{len(rows) - judged:,} with nothing expected")
        if number:
            facts += [f"{len(verdict.list_changed(how, number)):,} {how}" for how in ("fixed", "broken")]
        yield (f"Variant {number + 1}", f"{variant.name}: {', '.join(facts)}.{_format_confusions(rows)}")


def get_status(verdict: CheckVerdict, question: int) -> str:
    row = verdict.rows[-1][question]
    if question in verdict.untested and verdict.classify_change(question) != "broken":
        return "untested"
    return verdict.classify_change(question) or "wrong" * row.is_wrong or "right" * row.is_right


@lru_cache(2)
def rank_questions(verdict: CheckVerdict) -> list[int]:
    """Return question indices sorted by `_STATUS_ORDER`, then by smallest absolute margin."""
    margins = [abs(row.written.margin or 0) for row in verdict.rows[-1]]
    return sorted(range(len(margins)), key=lambda q: (_STATUS_ORDER.index(get_status(verdict, q)), margins[q]))


def build_question_table(verdict: CheckVerdict, questions: Sequence[int]) -> list[list[str]]:
    def format_cell(row: QuestionResult) -> str:
        if (samples := verdict.check.samples) == 1:
            instead = "" if row.written.options else row.written.reply_start
            return _name_outcome(row) + f": {quote_text(instead, 64)}" * bool(instead)
        return f"{_name_outcome(row)} {_format_rate(PassRate(row.majority_count, samples))}"

    def format_row(question: int) -> list[str]:
        last = verdict.rows[-1][question]
        margin = last.written.margin
        return [
            get_status(verdict, question),
            last.title,
            format_option(last.expected) if last.expected else "",
            *(format_cell(rows[question]) for rows in verdict.rows),
            "" if margin is None else f"{margin:.2f}".replace("-", "−"),
        ]

    wrote = (f"{number + 1} writes" for number in range(len(verdict.rows)))
    margin = f"{len(verdict.rows)}'s margin" if len(verdict.rows) > 1 else "margin"
    return [["result", "prompt", "expected", *wrote, margin], *map(format_row, questions)]


def explain_wrong_replies(verdict: CheckVerdict, question: int) -> Iterator[tuple[int, str]]:
    """Yield the number of each variant whose reply is wrong for a reason, and that reply quoted."""
    for number, rows in enumerate(verdict.rows, 1):
        if (row := rows[question]).reason:
            quote = truncate_text(_quote_outcome(row.written), _MAX_QUOTE_WIDTH)
            yield number, f"{quote} ({row.reason})" if quote else row.reason


def build_reason_table(verdict: CheckVerdict) -> list[list[str]]:
    rows = [
        [verdict.rows[0][question].title, str(number), text]
        for question in rank_questions(verdict)
        for number, text in explain_wrong_replies(verdict, question)
    ]
    return [["prompt", "variant", "wrong reply"], *rows]


@lru_cache(2)
def rank_removals(blame: CheckVerdict) -> list[tuple[RemovedSegment, list[int], list[int]]]:
    """Return each segment with the questions that its removal fixes and breaks.

    The order is most fixed first, then fewest broken.
    """
    removals = [
        (variant.removed, blame.list_changed("fixed", number), blame.list_changed("broken", number))
        for number, variant in enumerate(blame.check.variants)
        if variant.removed
    ]
    return sorted(removals, key=lambda removal: (-len(removal[1]), len(removal[2])))


def build_blame_table(blame: CheckVerdict) -> list[list[str]]:
    rows = (
        [str(len(fixed)), str(len(broken)), part.level, str(part.tokens), truncate_text(part.text, 200)]
        for part, fixed, broken in rank_removals(blame)
    )
    return [["fixes", "breaks", "without the", "tokens", "text"], *rows]


def build_tables(verdict: CheckVerdict, *blame: CheckVerdict) -> list[list[list[str]]]:
    untested_rows = [[entry["prompt"] or "", entry["reason"]] for entry in list_untested(verdict)]
    untested_tables = [[["untested", "reason"], *untested_rows]] if untested_rows else []
    reason_tables = [table] if len(table := build_reason_table(verdict)) > 1 else []
    question_table = build_question_table(verdict, rank_questions(verdict))
    return [question_table, *reason_tables, *untested_tables, *map(build_blame_table, blame)]


def serialize_check(verdict: CheckVerdict, blame: CheckVerdict | None = None) -> JsonObject:
    is_sampled, prompts = verdict.check.samples > 1, [row.prompt for row in verdict.rows[0]]

    def serialize_rate(rows: Sequence[QuestionResult]) -> JsonObject:
        estimate = compute_pass_rate(rows)
        return {"rate": estimate and estimate.share, "interval": estimate and estimate.interval} if is_sampled else {}

    def serialize_row(row: QuestionResult) -> JsonObject:
        counts = [{"option": option, "count": count} for option, count in row.counts.items()]
        data: JsonObject = {
            "prompt": row.prompt,
            "expected": row.expected,
            "wrote": row.majority_option,
            "margin": row.written.margin,
            "problem": row.written.problem or None,
            "instead": row.written.reply_start or None,
        }
        if verdict.check.validates_calls:
            calls = [{"name": call.name, "arguments": get_arguments(call)} for call in row.written.calls] or None
            data |= {"step": row.step, "right": _get_rightness(row), "calls": calls, "reason": row.reason or None}
        data |= {"remarks": list(row.written.remarks)} if row.written.remarks else {}
        return data | serialize_rate([row]) | ({"samples": counts} if is_sampled else {})

    data: JsonObject = {
        "variants": [
            {"name": variant.name, "right": sum(row.is_right for row in rows)}
            | serialize_rate(rows)
            | {"rows": list(map(serialize_row, rows))}
            for variant, rows in zip(verdict.check.variants, verdict.rows, strict=True)
        ],
        **{change: [prompts[index] for index in verdict.list_changed(change)] for change in ("fixed", "broken")},
        "skipped": list(verdict.check.skipped),
        "untested": list_untested(verdict),
    }
    if blame is not None:
        data["blame"] = [
            {"level": part.level, "first": part.tokens.first, "last": part.tokens.last}
            | {"text": part.text, "fixed": [prompts[index] for index in fixed]}
            | {"broken": [prompts[index] for index in broken]}
            for part, fixed, broken in rank_removals(blame)
        ]
    return data


def flatten_rows(verdict: CheckVerdict) -> list[JsonObject]:
    """One for each variant and question, then one for each omitted row or label column."""

    def flatten_row(variant: int, question: int, row: QuestionResult) -> JsonObject:
        data: JsonObject = {
            "variant": verdict.check.variants[variant].name,
            "prompt": row.prompt,
            "expected": row.expected,
            "wrote": row.majority_option,
            "right": _get_rightness(row),
            "change": verdict.classify_change(question, variant),
            "margin": row.written.margin,
        }
        if verdict.check.samples > 1:
            pass_rate = compute_pass_rate([row])
            figures = (pass_rate.share, *pass_rate.interval) if pass_rate else (None,) * 3
            data |= dict(zip(("rate", "low", "high"), figures, strict=True))
        data["untested"] = verdict.untested.get(question)
        if verdict.check.validates_calls:
            data |= {"step": row.step, "reply": _quote_outcome(row.written) or None, "reason": row.reason or None}
        return data

    table = [flatten_row(v, q, row) for v, rows in enumerate(verdict.rows) for q, row in enumerate(rows)]
    empty_row = dict.fromkeys(table[0])
    return table + [empty_row | {"untested": reason} for reason in _describe_omissions(verdict)]


def build_margin_result(verdict: CheckVerdict) -> Result:
    def get_signed_margin(row: QuestionResult) -> float:
        margin = row.written.margin
        return np.nan if margin is None else -abs(margin) if row.is_wrong else margin

    values = np.array([list(map(get_signed_margin, rows)) for rows in verdict.rows]).T
    axes = {
        "prompt": [row.title for row in verdict.rows[0]],
        "variant": [variant.name for variant in verdict.check.variants],
    }
    return Result("Check", "margin, negative where wrong", values, axes, "bars")


def build_blame_result(blame: CheckVerdict) -> Result:
    removals = rank_removals(blame)
    values = np.array([(len(fixed), len(broken)) for _, fixed, broken in removals])
    axes = {"part": [f"{p.tokens} {p.text}" for p, _, _ in removals], "removal": ["fixes", "breaks"]}
    return Result("Blame", "questions", values, axes, "bars")


def list_untested(verdict: CheckVerdict) -> list[JsonObject]:
    """Return a `prompt` and a `reason` for all that went untested. An omission has no `prompt`."""
    return [{"prompt": None, "reason": reason} for reason in _describe_omissions(verdict)] + [
        {"prompt": verdict.rows[0][index].prompt, "reason": reason} for index, reason in verdict.untested.items()
    ]


def summarize_untested(verdict: CheckVerdict) -> list[str]:
    """Return a line for each reason in `list_untested`, up to `_LISTED_REASONS`."""
    counts = Counter(verdict.untested.values())
    lines = _describe_omissions(verdict)
    lines += (f"{format_count(count, 'question')}: {reason}" for reason, count in counts.most_common())
    if hidden_lines := lines[_LISTED_REASONS:]:
        lines[_LISTED_REASONS:] = [f"{len(hidden_lines):,} more reasons, which the JSON lists."]
    return lines


def _describe_omissions(verdict: CheckVerdict) -> list[str]:
    return [
        f"column `{column}` names options, but is not read. Add --column right={column}, "
        "or --column right= if it holds no labels."
        for column in verdict.check.unread_label_columns
    ] + list(verdict.check.skipped)


def format_option(option: str | None) -> str:
    return "no option" if option is None else "any other" if option == EVERY_OTHER else option


def _get_rightness(row: QuestionResult) -> bool | None:
    return row.is_right if row.is_right or row.is_wrong else None


def _name_outcome(row: QuestionResult) -> str:
    return (row.written.options and row.written.error_kind) or format_option(row.majority_option)


def _quote_outcome(outcome: ReplyOutcome) -> str:
    return ", ".join(format_call(call.name, get_arguments(call)) for call in outcome.calls) or outcome.reply_start


def _name_confusion(row: QuestionResult) -> str:
    if kind := row.written.error_kind:
        return "a reply that is cut off" if kind == "cut off" else kind
    expected = format_option(row.expected)
    return f"{_name_outcome(row)} for {truncate_text(expected, _MAX_LABEL_WIDTH) if row.reason else expected}"


def _format_confusions(rows: Sequence[QuestionResult]) -> str:
    wrong = Counter(_name_confusion(row) for row in rows if row.is_wrong)
    listed = [f"{name} {count}×" for name, count in wrong.most_common(_MAX_CONFUSIONS)]
    return f" Writes {', '.join(listed)}{', …' if len(wrong) > _MAX_CONFUSIONS else '.'}" * bool(listed)


def _format_rate(estimate: PassRate) -> str:
    low, high = estimate.interval
    return f"{estimate.share:.0%} ({low:.0%}–{high:.0%})"
