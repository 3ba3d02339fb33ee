"""Running the queries that an analysis lacks, without a screen."""

from collections.abc import Callable
from typing import Any

from explorer.analysis.base import Analysis, RequiredQueries
from explorer.analysis.query import Query
from explorer.analysis.result_cache import ResultCache
from explorer.analysis.subject import Subject
from explorer.core.conversation import STOP_REASONS, Conversation
from explorer.errors import UserError
from explorer.formatting import quote_text

QueryRunner = Callable[[Query[Any]], Any]


def run_analysis[S: Subject](
    analysis: Analysis, subject: S, run_query: QueryRunner, cache: ResultCache | None = None
) -> S:
    """Return `subject` with all results that `analysis` reads."""

    def list_queries(current: Subject) -> RequiredQueries:
        require_run(current)
        shared: list[Query[Any] | None] = [current.baseline_query, current.lens_query]
        shared += [current.contrast_query] * analysis.uses_contrast_stats
        yield from shared
        if all(query is None or current.get_result(query) is not None for query in shared):
            yield from analysis.list_queries(current)

    return compute_results(subject, list_queries, run_query, cache)


def compute_results[S: Subject](
    subject: S, list_queries: Callable[[S], RequiredQueries], run_query: QueryRunner, cache: ResultCache | None = None
) -> S:
    """Run the missing queries of `list_queries(subject)` repeatedly, until none is missing.

    If `cache` is given, its results replace the subject's, and it receives the new ones.
    """
    cache = cache or ResultCache(subject.results)
    while True:
        subject = subject.replace_fields(results=cache.results)
        required = [*filter(None, _list_prerequisites(subject) or list_queries(subject))]
        cache.mark_in_use([*required, *filter(None, (subject.baseline_query, subject.lens_query))])
        if not (missing := [query for query in required if subject.get_result(query) is None]):
            return subject
        for query in dict.fromkeys(missing):
            cache.add_result(query, run_query(query))


def _list_prerequisites(subject: Subject) -> RequiredQueries:
    """Return the missing queries that `subject.run` depends on.

    A scenario's contrast depends on the baseline's winner, which the cache may have evicted.
    """
    if subject.get_result(subject.origin) is None:
        return [subject.origin]
    if subject.argument_query and subject.decision is None:
        return [subject.argument_query]
    needs_contrast = any(item.lacks_contrast for item in subject.interventions)
    is_unresolved = needs_contrast and subject.decision and not (subject.contrast and subject.run)
    return [subject.baseline_query] if is_unresolved and subject.baseline is None else []


def describe_truncation(conversation: Conversation) -> str:
    """Return which limit cut the last reply short and how to raise it, or "" if none did."""
    if conversation.stop not in ("token limit", "context limit"):
        return ""
    span = conversation.threads[-1].spans[-1]
    written = f"the reply was cut off after {span.stop - span.start:,} tokens, before it decided."
    if conversation.stop == "context limit":
        return f"{written} The model's context is full: shorten the prompt."
    is_thinking = span.start < span.reasoning_stop == span.stop
    return f"{written} Raise --max-tokens{', or give --no-reasoning' * is_thinking}."


def require_run(subject: Subject) -> None:
    """Raise `UserError` if `subject` has no decision, or an intervention cannot apply."""
    conversation = subject.conversation
    reply, truncation = conversation.messages[-1].content, describe_truncation(conversation)
    if isinstance(number := subject.selected_decision, int) and subject.anchor_decision is None:
        if truncation:
            raise UserError(f"There is no decision {number + 1}: {truncation} It wrote: {reply}")
        if count := len(conversation.decisions):
            raise UserError(f"There is no decision {number + 1}: choose one from 1 to {count}.")
        raise UserError(
            f"There is no decision: the last reply, {quote_text(reply, 80)}, holds no command "
            "outside "
            f"its reasoning ({STOP_REASONS[conversation.stop or 'written']}). "
            "Name two --options, or use a scenario that the model follows."
        )
    for reason in subject.inactive_reasons.values():
        raise UserError(reason)
