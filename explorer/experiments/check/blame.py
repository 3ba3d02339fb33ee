"""Blame: a check with one variant per removed segment of the questions' shared prefix."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from explorer.agent.options import make_empty_decision
from explorer.agent.parsing.segments import TextSegment, split_segments
from explorer.analysis.query import Query
from explorer.core.checks import RemovedSegment, Variant
from explorer.core.conversation import Conversation
from explorer.core.events import Emit
from explorer.core.runs import Intervention, Run, get_removed_positions
from explorer.errors import UserError
from explorer.experiments.check.queries import CheckQuery, CommonPrefixQuery

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

NOTHING_TO_BLAME = "No question goes wrong, so there is nothing to blame."


class BlamePlanQuery(Query[CheckQuery], frozen=True):
    """Build the blame check for the last variant of `check`, which becomes the baseline."""

    label = "checking"
    check: CheckQuery

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> CheckQuery:
        base, questions = self.check.variants[-1], self.check.questions
        prefix = CommonPrefixQuery(base, questions).compute_result(context, emit)
        prompt = base.build_prompt(questions[0])
        conversation = Conversation.from_prompt(prompt, prompt.scenario.preamble)
        tokenized = next(context.create_agent(prompt.scenario).run_conversation(conversation))
        ids = tokenized.threads[-1].ids

        def make_removal_variant(segment: TextSegment) -> Variant:
            return base.replace_fields(
                name=f"{base.name} without {segment.tokens}",
                interventions=(*base.interventions, Intervention(segment.tokens)),
                prefix_ids=prefix,
                removed=RemovedSegment(segment.level, segment.tokens, segment.text),
            )

        segments = _iter_candidates(
            split_segments(tokenized, make_empty_decision(ids, len(tokenized.threads) - 1, len(ids)))
        )
        removed = get_removed_positions(Run(ids, base.interventions))
        common = [
            candidate
            for candidate in segments
            if candidate.tokens.last < len(prefix)
            and candidate.message < tokenized.preamble_length
            and not removed.issuperset(candidate.tokens.positions)
        ]
        if not common:
            raise UserError("The questions share no system prompt or example that could be blamed.")
        return self.check.replace_fields(variants=(base, *map(make_removal_variant, common)))


def _iter_candidates(segments: tuple[TextSegment, ...]) -> Iterator[TextSegment]:
    """Yield all segments except words, and sentences that span their entire message."""
    for segment in segments:
        if segment.level != "word":
            yield segment
            children = (child for child in segment.inner if child.level == "message" or child.text != segment.text)
            yield from _iter_candidates(tuple(children))
