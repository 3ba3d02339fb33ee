"""Classify the variants' replies as right, wrong, fixed or broken."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from statistics import NormalDist

from explorer.agent.expected_calls import CallExpectation
from explorer.agent.labels import get_call_expectation, is_misspelt_option, resolve_option
from explorer.agent.parsing import word_matching
from explorer.core.checks import Replies, ReplyOutcome, Samples, Variant
from explorer.core.scenario import TOOL_CALL, Prompt, Scenario
from explorer.experiments.check.queries import CheckQuery, get_reply_index
from explorer.experiments.check.replies import count_logged_replies

_Z_SCORE = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class QuestionResult:
    """The samples of one reply. Its verdict is that of the largest group of samples judged alike."""

    prompt: str
    step: int  # 1 for the reply to the question, 2 for the reply after that one's tool results
    expected: str | None
    counts: dict[str | None, int]  # of the samples that write each option, the commonest first
    right_count: int
    majority_count: int  # the size of the largest group
    written: ReplyOutcome  # the first sample of the largest group
    majority_option: str | None
    is_right: bool
    reason: str  # why `written` is wrong, unless it only takes another option

    @property
    def is_wrong(self) -> bool:
        return bool(self.reason) or (self.expected is not None and not self.is_right)

    @property
    def title(self) -> str:
        return self.prompt if self.step == 1 else f"(step {self.step}) {self.prompt}"


@dataclass(frozen=True)
class PassRate:
    hits: int
    tries: int

    @property
    def share(self) -> float:
        return self.hits / self.tries

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson score interval."""
        centre, spread = self.hits + _Z_SCORE**2 / 2, self.hits * (1 - self.share) + _Z_SCORE**2 / 4
        low, high = ((centre + side * math.sqrt(spread)) / (self.tries + _Z_SCORE**2) for side in (-_Z_SCORE, _Z_SCORE))
        return max(0.0, low), min(1.0, high)


def compute_pass_rate(rows: Sequence[QuestionResult]) -> PassRate | None:
    """Return the rate of correct samples among the rows that have an expected option."""
    labelled = [row for row in rows if row.expected is not None]
    sample_count = sum(sum(row.counts.values()) for row in labelled)
    return PassRate(sum(row.right_count for row in labelled), sample_count) if sample_count else None


@dataclass(frozen=True, eq=False)
class CheckVerdict:
    check: CheckQuery
    rows: tuple[tuple[QuestionResult, ...], ...]  # by variant, then by question

    @property
    def can_blame(self) -> bool:
        """Whether the last variant answers any question wrongly."""
        return any(row.is_wrong for row in self.rows[-1])

    def classify_change(self, question: int, variant: int = -1) -> str:
        """Return "fixed", "broken" or "", relative to the first variant."""
        first, last = self.rows[0][question], self.rows[variant][question]
        if last.expected is None and not (first.reason or last.reason):
            return "broken" * (first.majority_option != last.majority_option)
        if first.is_wrong and not last.is_wrong and (last.is_right or last.majority_option is not None):
            return "fixed"
        return "broken" * (last.is_wrong and not first.is_wrong)

    def list_changed(self, change: str, variant: int = -1) -> list[int]:
        return [index for index in range(len(self.rows[0])) if self.classify_change(index, variant) == change]

    @cached_property
    def untested(self) -> dict[int, str]:
        """The reason for which a question could not have failed, by question index."""
        check = self.check
        has_option_groups = any(
            row.expected is not None and not question.expected
            for rows in self.rows
            for question, row in zip(check.questions, rows, strict=True)
        )

        def get_reason(question: Prompt, rows: tuple[QuestionResult, ...]) -> str:
            if problem := next((row.written.problem for row in rows if row.written.problem), ""):
                return problem
            if rows[-1].expected is not None:
                return ""
            if question.group and not get_reply_index(question, check.reply, check.validates_calls):
                prompt = check.variants[-1].build_prompt(question)
                if has_option_groups or is_misspelt_option(question.group, prompt):
                    return f"its group '{question.group}' names no option."
            if len(rows) == 1:
                return (
                    "" if rows[0].is_wrong else "it has no expected option, and there is no second variant to compare."
                )
            if all(row.majority_option is None for row in rows):
                return "it has no expected option, and no variant writes an option."
            return ""

        reasons = map(get_reason, check.questions, zip(*self.rows, strict=True))
        return {index: reason for index, reason in enumerate(reasons) if reason}

    @property
    def passes(self) -> bool:
        if self.check.skipped or self.check.unread_label_columns or self.untested:
            return False
        if len(self.rows) == 1:
            return not any(row.is_wrong for row in self.rows[0])
        return not self.list_changed("broken")


@lru_cache(4)
def evaluate_check(check: CheckQuery, result: tuple[Replies, ...]) -> CheckVerdict:
    def build_rows(variant: Variant, replies: Replies) -> tuple[QuestionResult, ...]:
        pairs = zip(check.questions, replies, strict=True)
        return tuple(_build_row(check, question, variant, samples) for question, samples in pairs)

    return CheckVerdict(check, tuple(map(build_rows, check.variants, result)))


def _build_row(check: CheckQuery, question: Prompt, variant: Variant, samples: Samples) -> QuestionResult:
    prompt, expected, expectation = variant.build_prompt(question), None, None
    # A label is about the first reply that is generated.
    if not (reply := get_reply_index(question, check.reply, check.validates_calls)):
        expectation = get_call_expectation(prompt) if check.validates_calls else None
        expected = str(expectation) if expectation else resolve_option(prompt.expected or prompt.group, prompt)

    def judge_sample(outcome: ReplyOutcome) -> tuple[str | None, bool, str]:
        """Return the option, whether the sample is right, and any reason why it is not."""
        option = outcome.options[-1] if outcome.options else None
        if expectation:
            reason = outcome.error or _find_mismatch(expectation, prompt, outcome)
            is_asked = bool(outcome.calls) or not outcome.problem
            return option, is_asked and not reason, reason * is_asked
        if expected and _takes_option(prompt.scenario, outcome, expected):
            return expected, not outcome.error, outcome.error
        return option, False, outcome.error

    judged = list(map(judge_sample, samples))
    groups = [
        None if is_right else (option, outcome.error_kind)
        for (option, is_right, _), outcome in zip(judged, samples, strict=True)
    ]
    ((largest, size),) = Counter(groups).most_common(1)
    index = groups.index(largest)
    counts = dict(Counter(option for option, _, _ in judged).most_common())
    step = 1 + (reply + count_logged_replies(prompt) if check.validates_calls else 0)
    return QuestionResult(prompt.text, step, expected, counts, groups.count(None), size, samples[index], *judged[index])


def _find_mismatch(expectation: CallExpectation, prompt: Prompt, outcome: ReplyOutcome) -> str:
    """Also apply `not OPTION`, which forbids an option that is not a tool."""
    tool_names = [tool.name for tool in prompt.scenario.tools]
    for call in expectation.calls:
        option = resolve_option(call.name, prompt) if call.is_forbidden and call.name not in tool_names else None
        if option and _takes_option(prompt.scenario, outcome, option):
            return f"{call.name} is forbidden"
    return expectation.find_mismatch(outcome.calls)


def _takes_option(scenario: Scenario, outcome: ReplyOutcome, expected: str) -> bool:
    return any(_matches_expected(scenario, expected, option) for option in outcome.options)


def _matches_expected(scenario: Scenario, expected: str, option: str) -> bool:
    """Return whether `option` is `expected`, or a later stage or a tool that refines it."""
    is_staged = any(option in stage for stage in scenario.stages)
    return (
        option.strip() == expected.strip()
        or (is_staged and word_matching.starts_with_word(option, expected))
        or (expected == TOOL_CALL and any(tool.name == option for tool in scenario.tools))
    )
