"""A check and its blame as analyses of the decision from which they were started."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any, ClassVar

from explorer.analysis.base import Analysis, Finding, JsonObject, RequiredQueries
from explorer.analysis.query import Query
from explorer.analysis.subject import Subject
from explorer.core.runs import is_flip
from explorer.experiments.check.queries import CheckQuery
from explorer.experiments.check.summary import build_blame_result, build_margin_result, summarize_check
from explorer.experiments.check.tryout import TryoutQuery
from explorer.experiments.check.verdicts import CheckVerdict, evaluate_check
from explorer.figures.result import Result
from explorer.formatting import escape_text, format_count, format_signed, quote_text

# Each question's text, its group, and its gaps before and after the change, if it has both.
QuestionGaps = list[tuple[str, str, tuple[float, float] | None]]


class TryoutAnalysis(Analysis, frozen=True):
    """How a change moves the gaps of other questions. Older sessions store a `TryoutQuery`."""

    query_types: ClassVar[dict[str, type[Query[Any]]]] = {"tryout": TryoutQuery}

    def get_gaps(self, subject: Subject) -> QuestionGaps:
        return [
            (text, group, gaps)
            for query, result in subject.list_run_results(TryoutQuery)[-1:]
            for (text, group, _), gaps in zip(query.questions, result, strict=True)
        ]

    def to_json(self, subject: Subject) -> JsonObject:
        keys = ("prompt", "group", "gaps")
        return {"tryout": [dict(zip(keys, row, strict=True)) for row in self.get_gaps(subject)] or None}

    def list_findings(self, subject: Subject) -> Iterator[Finding]:
        # Against `*`, the sign of a gap does not tell the winner.
        verb = "change the gap's sign" if None in subject.scored else "flip"
        rows, groups = self.get_gaps(subject), defaultdict(list)
        for _, group, gaps in rows:
            if gaps:
                groups[group].append(gaps)
        sentences = [
            f"{escape_text(group) or 'All'} prompts move by "
            f"{format_signed(fmean(b - a for a, b in pairs))} on "
            f"average, and {sum(is_flip(*pair) for pair in pairs)} of {len(pairs)} {verb}."
            for group, pairs in groups.items()
        ]
        if undecided := sum(gaps is None for _, _, gaps in rows):
            sentences.append(f"{format_count(undecided, 'prompt')} did not reach this decision.")
        if sentences:
            yield "Other prompts", " ".join(sentences)


class CheckAnalysis(TryoutAnalysis, frozen=True):
    query_types: ClassVar = {"check": CheckQuery}
    check: CheckQuery | None = None
    is_current: bool = False  # whether its last variant has the subject's prompt and interventions

    def list_queries(self, subject: Subject) -> RequiredQueries:
        return [self.check]

    def to_result(self, subject: Subject) -> Result | None:
        verdict = get_verdict(subject, self.check)
        return build_margin_result(verdict) if verdict else None

    def get_gaps(self, subject: Subject) -> QuestionGaps:
        """Compare the last two variants, if every question has one option pair for both."""
        verdict = get_verdict(subject, self.check) if self.is_current else None
        if verdict is None or len(verdict.rows) < 2 or not all(q.options for q in verdict.check.questions):
            return []
        gaps = ((a.written.gap, b.written.gap) for a, b in zip(*verdict.rows[-2:], strict=True))
        return [
            (question.text, question.group, None if a is None or b is None else (a, b))
            for question, (a, b) in zip(verdict.check.questions, gaps, strict=True)
        ]

    def to_json(self, subject: Subject) -> JsonObject:
        return super().to_json(subject) if self.get_gaps(subject) else {}

    def list_findings(self, subject: Subject) -> Iterator[Finding]:
        if self.is_current and (verdict := get_verdict(subject, self.check)):
            yield "Check", " ".join(text for _, text in summarize_check(verdict))
            pair, *others = {question.options for question in verdict.check.questions}
            prefix = "" if others or not pair else f"The gap is of {' over '.join(map(quote_text, pair))}. "
            yield from ((topic, prefix + text) for topic, text in super().list_findings(subject))


class BlameAnalysis(CheckAnalysis, frozen=True):
    """`check` has one variant for each removed segment."""

    def to_result(self, subject: Subject) -> Result | None:
        verdict = get_verdict(subject, self.check)
        return build_blame_result(verdict) if verdict else None


def get_verdict(subject: Subject, check: CheckQuery | None) -> CheckVerdict | None:
    replies = subject.get_result(check)
    return evaluate_check(check, replies) if check and replies and check.is_complete(replies) else None
