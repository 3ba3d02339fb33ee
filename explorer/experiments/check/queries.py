"""A check as one query, and the per-batch queries that can run on a cluster."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import TYPE_CHECKING

from msgspec import field

from explorer.analysis.query import Priority, Query
from explorer.core.alignment import count_common_prefix
from explorer.core.checks import Replies, ReplyOutcome, Samples, Variant
from explorer.core.conversation import Conversation
from explorer.core.events import Emit, QueryResult
from explorer.core.runs import TokenIds
from explorer.core.scenario import Prompt
from explorer.core.units import Layout
from explorer.experiments.check.replies import generate_replies
from explorer.experiments.runner import BatchRunner, make_local_mapper

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext

_BATCH_SIZE = 32  # replies that are decoded together


def get_reply_index(question: Prompt, reply: int, validates_calls: bool) -> int:
    """Return how many generated replies precede the checked one. A logged question is checked at its end."""
    return 0 if validates_calls and question.messages else reply


class ReplyBatchQuery(Query[list[tuple[Samples, None]]], frozen=True):
    label = "checking"
    variant: Variant
    questions: tuple[Prompt, ...]
    reply: int
    samples: int
    validates_calls: bool = False

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> list[tuple[Samples, None]]:
        requests = [
            (
                prompt.replace_fields(scenario=prompt.scenario.replace_fields(seed=prompt.scenario.seed + sample)),
                get_reply_index(question, self.reply, self.validates_calls),
            )
            for question in self.questions
            for prompt in [self.variant.build_prompt(question)]
            for sample in range(self.samples)
        ]
        outcomes = [
            outcome
            for start in range(0, len(requests), _BATCH_SIZE)
            for outcome in generate_replies(
                context, self.variant, requests[start : start + _BATCH_SIZE], self.validates_calls
            )
        ]
        starts = range(0, len(outcomes), self.samples)
        return [(tuple(outcomes[start : start + self.samples]), None) for start in starts]


class CheckQuery(Query[tuple[Replies, ...]], frozen=True):
    """Generate each variant's replies to each question."""

    label = "checking"
    default_priority = Priority.LONG_JOB
    persistent = True
    variants: tuple[Variant, ...] = field(name="variants")
    questions: tuple[Prompt, ...] = field(name="questions")
    # how many replies come between a question and the one that counts
    reply: int = field(name="reply", default=0)
    samples: int = field(name="samples", default=1)
    # the location and fault of each row that could not be read
    skipped: tuple[str, ...] = field(name="skipped", default=())
    unread_label_columns: tuple[str, ...] = field(name="unread_label_columns", default=())
    # the replies of the first variants, which a resumed query does not generate again
    known: tuple[Replies, ...] = field(name="known", default=())
    # False in older sessions, whose replies end at the option and whose labels name only options
    validates_calls: bool = field(name="validates_calls", default=False)

    def iter_replies(self, runner: BatchRunner, label: str) -> Iterator[Replies]:
        """Yield each variant's replies in order."""
        question_count, batch_size = len(self.questions), max(1, _BATCH_SIZE // self.samples)
        # Items are numbered by variant, then by question.
        offsets = range(0, len(self.variants) * question_count, question_count)
        batches = [
            range(offset, offset + question_count)[start : start + batch_size]
            for offset in offsets[len(self.known) :]
            for start in range(0, question_count, batch_size)
        ]

        def make_query(batch: Sequence[int]) -> ReplyBatchQuery:
            variant_index, start = divmod(batch[0], question_count)
            questions = self.questions[start : start + len(batch)]
            variant = self.variants[variant_index]
            return ReplyBatchQuery(variant, questions, self.reply, self.samples, self.validates_calls)

        yield from self.known
        yield from batched(runner.run_stage("replies", label, batches, make_query, Samples), question_count)

    def resume_from(self, earlier: tuple[Replies, ...]) -> "CheckQuery":
        return self.replace_fields(known=earlier)

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> tuple[Replies, ...]:
        runner = BatchRunner(make_local_mapper(context, emit), emit)
        results: tuple[Replies, ...] = ()
        for variant, replies in zip(self.variants, self.iter_replies(runner, self.label), strict=True):
            results += (replies,)
            if variant.removed:  # blame takes minutes, and each variant is useful by itself
                emit(QueryResult(results))
        return results

    def is_complete(self, result: tuple[Replies, ...]) -> bool:
        return len(result) == len(self.variants)

    def merge_results(self, earlier: tuple[Replies, ...], unfinished: tuple[Replies, ...]) -> tuple[Replies, ...]:
        return max(earlier, unfinished, key=len)

    def restrict_to_result(self, result: tuple[Replies, ...]) -> "CheckQuery":
        return self.replace_fields(variants=self.variants[: len(result)], known=())

    def prepare_verification(
        self, stored: tuple[Replies, ...], layout: Layout
    ) -> tuple["CheckQuery", tuple[Replies, ...]]:
        return self.restrict_to_result(stored), stored

    def to_comparable(self, result: tuple[Replies, ...], layout: Layout) -> object:
        """Drop the quoted reply, whose length depends on speculative decoding, and libraries' wording."""

        def drop_texts(outcome: ReplyOutcome) -> ReplyOutcome:
            return outcome.replace_fields(reply_start="", remarks=(), error=outcome.error_kind)

        return tuple(tuple(tuple(map(drop_texts, samples)) for samples in replies) for replies in result)

    def is_valid_result(self, result: tuple[Replies, ...], layout: Layout) -> bool:
        is_blame = len(self.variants) > 1 and all(each.removed for each in self.variants[1:])
        return (
            (self.is_complete(result) or (is_blame and len(result) < len(self.variants)))
            and bool(result)
            and all(len(replies) == len(self.questions) > 0 for replies in result)
            and all(len(each) == self.samples > 0 for replies in result for each in replies)
        )


class CommonPrefixQuery(Query[TokenIds], frozen=True):
    """Compute the token prefix that all of `questions` share under `variant`."""

    label = "checking"
    variant: Variant
    questions: tuple[Prompt, ...]

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> TokenIds:
        prefix: TokenIds | None = None
        for prompt in map(self.variant.build_prompt, self.questions):
            messages = Conversation.from_prompt(prompt, prompt.scenario.preamble).messages
            ids = tuple(context.template.encode_messages(prompt.scenario, messages, prompt=True))
            prefix = ids if prefix is None else ids[: count_common_prefix(prefix, ids)]
        return prefix or ()
