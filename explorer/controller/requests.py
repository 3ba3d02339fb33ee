"""Tracking of the queries that were sent to the worker and have not finished."""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from explorer.analysis.query import ForegroundQuery, ModelInfoQuery, PrefetchQuery, Priority, Query
from explorer.core.events import Progress
from explorer.formatting import escape_text, format_duration, truncate_text

_QUICK_SECONDS = 1  # a view's query that takes longer counts as long work
_MAX_CANCELLED_REQUESTS = 64  # cancelled queries whose late results are accepted


class WorkerLink(Protocol):
    """The non-blocking methods of `EngineClient`, which this layer does not import."""

    def submit_query(self, query: Query[Any]) -> int: ...

    def cancel_request(self, number: int) -> None: ...


class ProgressTracker:
    """The latest progress, and the remaining time estimated from the average rate."""

    def __init__(self, label: str = "") -> None:
        self.progress, self.began, self._initial_done = Progress(label), time.monotonic(), 0.0

    def update_progress(self, progress: Progress) -> None:
        if progress.label != self.progress.label or not self.progress.total:
            self.began, self._initial_done = time.monotonic(), progress.done
        self.progress = progress

    def __str__(self) -> str:
        label, done, total = self.progress.label, self.progress.done, self.progress.total
        suffix = f" {min(1, max(0, done / total)):.0%}" if total else "…"
        if done > self._initial_done:
            rate = (done - self._initial_done) / (time.monotonic() - self.began)
            suffix += f", {format_duration(max(0, total - done) / rate)} left"
        return truncate_text(escape_text(label), 48) + suffix


@dataclass
class Request:
    query: Query[Any]
    is_job: bool  # asked for by the user, rather than by what is on screen
    pace: ProgressTracker
    is_prefetch: bool = False  # submitted as a `PrefetchQuery`
    is_awaited: bool = True
    early_gap: float | None = None
    is_foreground: bool = False  # a background query that a view waits for
    sent_at: float = field(default_factory=time.monotonic)

    @property
    def is_background(self) -> bool:
        return self.query.priority is Priority.BACKGROUND and not self.is_foreground

    @property
    def is_cancellable(self) -> bool:
        """Whether the user may be waiting for this request. Model loading is excluded."""
        is_quick = self.query.priority <= Priority.DETAIL and not self.is_job
        is_quick = is_quick and time.monotonic() - self.sent_at < _QUICK_SECONDS
        return self.is_awaited and not is_quick and self.query != ModelInfoQuery()


class RequestTracker:
    def __init__(self, link: WorkerLink) -> None:
        self._link = link
        self.open: dict[int, Request] = {}
        # A result may already be in transit, and it may hold a tool's result.
        self.cancelled: dict[int, Request] = {}

    def start_request(
        self, query: Query[Any], partial_result: Any = None, *, is_job: bool = True, is_foreground: bool = False
    ) -> None:
        """Send `query` unless it is pending. `partial_result` is a result to resume from."""
        for request in self.open.values():
            if request.query == query:
                request.is_job, request.is_awaited = request.is_job or is_job, True
                return
        resumed = query if partial_result is None else query.resume_from(partial_result)
        number = self._link.submit_query(ForegroundQuery(resumed) if is_foreground else resumed)
        self.open[number] = Request(query, is_job, ProgressTracker(query.label), is_foreground=is_foreground)

    def set_view_queries(self, queries: dict[Query[Any], Any], foreground: Collection[Query[Any]]) -> None:
        """Make `queries` the only pending requests other than jobs, to prevent a backlog.

        `foreground` contains the background queries that a view is waiting for.
        """
        self._cancel_requests(n for n, r in self.open.items() if not r.is_job and r.query not in queries)
        self._cancel_requests(
            n
            for n, r in self.open.items()
            if r.query.priority is Priority.BACKGROUND and r.is_foreground != (r.query in foreground)
        )
        quick = [query for query in queries if query.priority <= Priority.DETAIL]
        slow = sorted((q for q in queries if q not in quick), key=lambda query: query.priority)
        for query in (*quick, *reversed(slow)):  # of long work, the last one sent runs first
            self.start_request(query, queries[query], is_job=False, is_foreground=query in foreground)
        # An awaited prefetch keeps its low priority, unless another request outranks it.
        if any(r.query.priority < Priority.AHEAD and not r.is_prefetch for r in self.open.values()):
            for number, request in [(n, r) for n, r in self.open.items() if r.is_prefetch]:
                self._cancel_requests([number])
                self.start_request(request.query, is_job=request.is_job)

    def set_prefetch_query(self, query: Query[Any] | None) -> None:
        """Make `query` the only pending request that nothing awaits yet."""
        self._cancel_requests(n for n, r in self.open.items() if not r.is_awaited and r.query != query)
        if query is not None and all(r.query != query for r in self.open.values()):
            number = self._link.submit_query(PrefetchQuery(query))
            self.open[number] = Request(query, False, ProgressTracker(query.label), True, False)

    def cancel_queries(self, queries: list[Query[Any]]) -> None:
        self._cancel_requests(number for number, r in self.open.items() if r.query in queries)

    def describe_activity(self) -> str:
        """Return the progress of the most important awaited request, for the status line."""
        awaited = (request for request in self.open.values() if request.is_awaited)
        ranked = sorted(awaited, key=lambda r: (not r.is_job, r.query.priority))
        return str(ranked[0].pace) if ranked else ""

    def _cancel_requests(self, numbers: Iterable[int]) -> None:
        for number in list(numbers):
            request = self.open.pop(number)
            if request.query.persistent:
                self.cancelled = dict([*self.cancelled.items(), (number, request)][-_MAX_CANCELLED_REQUESTS:])
            self._link.cancel_request(number)
