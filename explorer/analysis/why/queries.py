"""The queries for a decision's suspects and causes."""

from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import field

from explorer.analysis.query import Priority, Query
from explorer.analysis.why.records import Explanation, Suspect, Target
from explorer.core.events import Emit, Progress, QueryResult
from explorer.core.runs import Run
from explorer.core.units import Layout

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

_SUSPECT_COUNT = 3


class _TargetQuery[A](Query[A], frozen=True):
    target: Target = field(name="target")

    @property
    def subject(self) -> Run:
        return Run(self.target.decision.ids)


class SuspectsQuery(_TargetQuery[tuple[Suspect, ...]], frozen=True):
    """The candidates with the largest estimated support for the option, from one backward pass."""

    label = "ranking suspects"
    default_priority = Priority.DETAIL

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> tuple[Suspect, ...]:
        prober = context.get_prober(self.target)
        ranked = sorted(prober.estimate_effects(()).items(), key=lambda entry: -entry[1])
        leaders = [(node, support) for node, support in ranked if support > 0][:_SUSPECT_COUNT]
        return tuple(Suspect(prober.make_part(node), -prober.side * support) for node, support in leaders)


class WhyQuery(_TargetQuery[Explanation], frozen=True):
    label = "finding the cause"
    persistent = True
    is_first_only: bool = field(name="is_first_only", default=False)  # stop at the first confirmed cause
    timeout: float | None = field(name="timeout", default=None)  # in seconds

    @property
    def priority(self) -> Priority:
        return Priority.LONG_JOB if self.is_first_only else Priority.BACKGROUND

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> Explanation:
        from explorer.analysis.why.search import CauseSearch  # not on the way to the first frame

        search = CauseSearch(context.get_prober(self.target), lambda: emit(Progress(self.label)))
        with suppress(TimeoutError), context.limit_time(self.timeout):
            for result in search.iter_results():
                if self.is_complete(result):
                    return result
                emit(QueryResult(result))
        return search.result

    def is_complete(self, result: Explanation) -> bool:
        return result.verdict != "incomplete" or (self.is_first_only and bool(result.causes))

    def merge_results(self, earlier: Explanation, unfinished: Explanation) -> Explanation:
        return max(unfinished, earlier, key=lambda result: len(result.causes))

    def is_valid_result(self, result: Explanation, layout: Layout) -> bool:
        parts = [*result.preconditions, *(part for cause in result.causes for part in cause.parts)]
        return (
            all(0 <= part.first <= part.last < len(self.target.decision.ids) for part in parts)
            and all(cause.parts and cause.ids for cause in result.causes)
            and (bool(result.causes) or result.verdict not in ("cause", "fragile"))
        )

    def to_comparable(self, result: Explanation, layout: Layout) -> object:
        """Return None for an interrupted search, whose extent cannot be repeated."""
        return result if self.is_complete(result) else None
