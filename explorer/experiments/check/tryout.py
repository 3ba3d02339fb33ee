"""Gaps of other questions under a run's interventions, as stored by older sessions."""

from typing import TYPE_CHECKING

from msgspec import field

from explorer.analysis.query import Priority, ScoredQuery
from explorer.core.checks import UNSET_SCENARIO, Variant
from explorer.core.events import Emit
from explorer.core.scenario import Message, Pair, Prompt, Scenario
from explorer.core.units import Layout
from explorer.experiments.check.queries import CheckQuery
from explorer.experiments.check.replies import get_max_position

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

GapPairs = tuple[tuple[float, float] | None, ...]  # without and with them; None: no such decision
Question = tuple[str, str, Pair | None]  # its text, its group and its options


class TryoutQuery(ScoredQuery[GapPairs], frozen=True):
    label = "trying the prompts"
    default_priority = Priority.LONG_JOB
    persistent = True
    scenario: Scenario = field(name="scenario")
    preamble: tuple[Message, ...] = field(name="preamble")
    questions: tuple[Question, ...] = field(name="questions")
    # how many replies come between the question and the decision's own
    reply: int = field(name="reply", default=0)

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> GapPairs:
        baseline, edits = Variant("", self.scenario, self.preamble), self.run.interventions
        changed = baseline.replace_fields(interventions=edits, prefix_ids=self.run.ids[: get_max_position(edits) + 1])
        questions = tuple(Prompt(text, UNSET_SCENARIO, options) for text, _, options in self.questions)
        replies = CheckQuery((baseline, changed), questions, self.reply).compute_result(context, emit)
        return tuple(
            None if before.gap is None or after.gap is None else (before.gap, after.gap)
            for (before,), (after,) in zip(*replies, strict=True)
        )

    def is_valid_result(self, result: GapPairs, layout: Layout) -> bool:
        return len(result) == len(self.questions)
