"""Both options' probabilities and the entropy at each token of the reply."""

from typing import TYPE_CHECKING, ClassVar

import numpy as np
from msgspec import field

from explorer.analysis.base import Analysis, JsonObject, RequiredQueries
from explorer.analysis.query import ScoredQuery, is_complete_array
from explorer.analysis.subject import Subject
from explorer.core.base import ArrayRecord
from explorer.core.events import Emit
from explorer.core.runs import Metric, TokenIds, get_token_pair
from explorer.core.units import Layout
from explorer.errors import UserError
from explorer.figures.result import Result, format_token_labels

if TYPE_CHECKING:
    from explorer.analysis.context import AnalysisContext


def compute_logsumexp(logits: np.ndarray) -> np.ndarray:
    top = logits.max(axis=-1)
    return np.asarray(top + np.log(np.exp(logits - top[..., None]).sum(-1)))


def select_option_logprobs(logprobs: np.ndarray, scored: Metric) -> np.ndarray:
    """Reduce the last axis of `logprobs` from the vocabulary to the two options."""
    columns = (
        compute_logsumexp(np.delete(logprobs, other or 0, -1)) if token is None else logprobs[..., token]
        for token, other in (scored, scored[::-1])
    )
    return np.stack(list(columns), axis=-1)


class Certainty(ArrayRecord, frozen=True):
    start: int = field(name="start")  # the message's first position in the decision's thread
    logprobs: np.ndarray = field(name="logprobs")  # positions × the two options
    entropy: np.ndarray = field(name="entropy")  # in nats


class CertaintyQuery(ScoredQuery[Certainty], frozen=True):
    """Option log-probabilities and entropy before each token of `ids` from `start` on."""

    label = "scoring the reply"
    ids: TokenIds = field(name="ids")
    start: int = field(name="start")

    def compute_result(self, context: "AnalysisContext", emit: Emit) -> Certainty:
        if self.start >= len(self.ids):
            raise UserError("This message has no tokens to score.")
        options, entropy = [], []
        pair = get_token_pair(self.scored, context.backend.find_least_certain_token(self.run.ids, self.scored))
        for rows in context.backend.compute_logprobs(self.run, self.ids[:-1], self.start - 1):
            options.append(select_option_logprobs(rows, pair))
            entropy.append(-(np.exp(rows) * rows).sum(1))
        return Certainty(self.start, np.concatenate(options), np.concatenate(entropy))

    def is_valid_result(self, result: Certainty, layout: Layout) -> bool:
        count = len(self.ids) - self.start
        return (
            0 < result.start == self.start < len(self.ids)
            and is_complete_array(result.entropy, count)
            and is_complete_array(result.logprobs, count, 2)
        )


class CertaintyAnalysis(Analysis, frozen=True):
    query_types: ClassVar = {"certainty": CertaintyQuery}
    runs_in_report = True

    def list_queries(self, subject: Subject) -> RequiredQueries:
        return [build_certainty_query(subject)]

    def to_result(self, subject: Subject) -> Result | None:
        certainty, decision = (subject.get_result(build_certainty_query(subject)), subject.decision)
        if certainty is None or decision is None:
            return None
        pieces, start = subject.conversation.threads[decision.thread].pieces, certainty.start
        tokens = format_token_labels(pieces[start : start + len(certainty.entropy)], start)
        values, axes = (
            np.c_[certainty.logprobs, certainty.entropy],
            {"token": tokens, "of": (*decision.pair, "entropy")},
        )
        return Result("Certainty", "log-probability; entropy in nats", values, axes, "lines")

    def to_json(self, subject: Subject) -> JsonObject:
        return {"certainty": subject.get_result(build_certainty_query(subject))}


def build_certainty_query(subject: Subject) -> CertaintyQuery | None:
    """Return the query for the decision's message, or None until generation has ended."""
    conversation, decision, run = subject.conversation, subject.decision, subject.run
    if decision is None or run is None or not conversation.stop:
        return None
    thread = conversation.threads[decision.thread]
    span = thread.spans[conversation.find_message_index(decision.thread, decision.position)]
    return CertaintyQuery(run, decision.scored, thread.ids[: span.stop + 1], max(1, span.start))
