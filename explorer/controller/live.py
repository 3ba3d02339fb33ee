"""A live exploration: takes actions and results, and produces queries and snapshots.

After every change it requests only the results that the views are missing. So key repeat builds no
backlog, and a new worker resumes where a dead one stopped.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from explorer.analysis.contrast import ContrastQuery
from explorer.analysis.generation import GenerationQuery, RerunQuery
from explorer.analysis.query import ModelInfoQuery, Priority, Query
from explorer.analysis.result_cache import ResultCache
from explorer.controller.journal import Journal, SaveStep
from explorer.controller.requests import Request, RequestTracker, WorkerLink
from explorer.core.events import EarlyGap, Event, Failure, Progress, QueryResult
from explorer.core.model import ModelInfo, ModelSpec
from explorer.core.runs import Contrast
from explorer.errors import UserError, require_value
from explorer.state.tokens import get_table_span
from explorer.views import registry
from explorer.workspace.conversations import get_rerun_query
from explorer.workspace.records import ActionResult, Job, State
from explorer.workspace.snapshot import Action, P, Snapshot

_PARTIAL_SAVE_SECONDS = 3


@dataclass
class Listener:
    changed: Callable[[], None] = lambda: None
    failed: Callable[[Failure], None] = lambda _: None
    notified: Callable[[str], None] = lambda _: None
    needs: Callable[[Snapshot], Iterable[Query[Any]]] = lambda _: ()  # beside those of the views
    prefetched: Callable[[Snapshot], None] = lambda _: None  # once its lens is known


class LiveExploration:
    def __init__(self, spec: ModelSpec, snapshot: Snapshot, journal: Journal) -> None:
        self.spec, self.snapshot, self.journal = spec, snapshot, journal
        self.listener = Listener()
        self.cache = ResultCache(snapshot.results)
        self.requests: RequestTracker | None = None
        self.problem = ""  # why there is no worker, if so
        self.failures: dict[Query[Any], str] = {}  # not asked for again until the next action
        # Cancelled by the user, and not asked for again while the screen goes on needing them.
        # Each maps to whether it ran in the background.
        self._stopped: dict[Query[Any], bool] = {}
        self._cached_contrasts: set[Contrast] = set()  # whose replies this worker has generated
        self._reported: set[str] = set()
        self._jobs: dict[Query[Any], Job] = {}
        self._prefetched: State | None = None
        self._loaded = False
        self._saved_at = 0.0

    @classmethod
    def from_state(cls, spec: ModelSpec, state: State, save_step: SaveStep) -> "LiveExploration":
        live = cls(spec, Snapshot(state), Journal(save_step))
        live.journal.begin_step(state.branches[0].label, live.snapshot)
        return live

    @property
    def early_gap(self) -> float | None:
        """The current run's gap, if it has arrived while the lens is still pending."""
        pending = self.requests.open.values() if self.requests else ()
        return next((request.early_gap for request in pending if request.query == self.snapshot.lens_query), None)

    def connect_worker(self, link: WorkerLink) -> None:
        """Attach a new worker through `link`, and request the model's identity."""
        self.requests, self.problem, self._loaded = RequestTracker(link), "", False
        self.failures.clear()
        self._stopped.clear()
        self._cached_contrasts.clear()
        self.requests.start_request(ModelInfoQuery())
        self.listener.changed()

    def disconnect_worker(self, reason: str) -> None:
        self.requests, self.problem, self._loaded = None, reason, False
        self._jobs.clear()
        self._refresh_snapshot(self.snapshot)

    def apply_action(self, action: Action[P], *args: P.args, **kwargs: P.kwargs) -> None:
        outcome = action(self.snapshot, *args, **kwargs)
        if outcome is None:
            return
        if outcome.jobs and not self._loaded:
            raise UserError(self.problem or "The model is still loading.")
        snapshot = self.snapshot.replace_fields(state=outcome.state)
        if outcome.caption:
            self.failures.clear()
            self.journal.begin_step(outcome.caption, snapshot, outcome.topic)
        completed = [job for job in outcome.jobs if self.cache.results.has_complete_result(job.query)]
        for job in (job for job in outcome.jobs if job not in completed):
            assert self.requests is not None
            self._jobs[job.query] = job
            self._stopped.pop(job.query, None)
            self.journal.expect_results([job.query])
            self.requests.start_request(job.query, self.cache.results.get_result(job.query))
        # The table, with pane 1's cursor.
        has_moved = get_table_span(snapshot) != get_table_span(self.snapshot)
        self._refresh_snapshot(snapshot, ask=bool(outcome.caption) or has_moved, save=bool(outcome.caption))
        if outcome.message:
            self.listener.notified(outcome.message)
        for job in completed:
            self.apply_action(job.on_result, self.cache.results.get_result(job.query))

    def prefetch_action(self, action: Action[[]]) -> None:
        """Prefetch the results that the views would need after `action`, a likely next step."""
        try:
            outcome = action(self.snapshot)
        except UserError:
            outcome = None
        self._prefetched = outcome.state if outcome else None
        self._prefetch_next()

    def _prefetch_next(self) -> None:
        if self.requests is None or not self._loaded:
            return
        results = self.cache.results
        predicted = self._prefetched and Snapshot(self._prefetched, self.snapshot.model, results)
        needs = registry.list_view_queries(predicted) if predicted else ()
        quick = (q for q in needs if q.priority <= Priority.DETAIL and not q.persistent)
        self.requests.set_prefetch_query(next((q for q in quick if not results.has_complete_result(q)), None))
        if predicted and predicted.lens:
            self.listener.prefetched(predicted)

    def set_note(self, number: int, note: str) -> None:
        if not self.journal.has_steps:
            self.journal.begin_step("note", self.snapshot.fresh)
        self.journal.set_note(number, note)

    @property
    def is_busy(self) -> bool:
        """Whether `cancel_work` would stop anything other than background work."""
        return any(not request.is_background for request in self._list_cancellable())

    @property
    def is_stopped(self) -> bool:
        """Whether a result for the screen is missing because the user cancelled its query."""
        return not all(self._stopped.values())

    @property
    def has_stopped_view(self) -> bool:
        """Whether a cancelled foreground query is something other than reply generation."""
        stopped = self._stopped.items()
        return any(not (background or isinstance(q, GenerationQuery)) for q, background in stopped)

    def cancel_work(self) -> bool:
        """Cancel all long-running work, keeping partial results. Return whether any ran."""
        running, self._jobs = self._list_cancellable(), {}
        self._stopped |= {request.query: request.is_background for request in running}
        if self.requests is not None:
            self.requests.cancel_queries([request.query for request in running])
        for query in (request.query for request in running):
            if isinstance(query, GenerationQuery) and (conversation := self.cache.results.get_result(query)):
                self._on_result(query, QueryResult(conversation.replace_fields(stop="cancelled")))
        self._refresh_snapshot(self.snapshot)
        return bool(running)

    def restart_stopped(self) -> bool:
        """Request again the queries that `cancel_work` stopped. Return whether there were any."""
        stopped, self._stopped = self._stopped, {}
        reruns = tuple(Job(query) for query in stopped if isinstance(query, RerunQuery))
        self.apply_action(lambda snapshot: ActionResult(snapshot.state, jobs=reruns))
        self._refresh_snapshot(self.snapshot)
        return bool(stopped)

    def _list_cancellable(self) -> list[Request]:
        running = self.requests.open.values() if self.requests else ()
        return [request for request in running if request.is_cancellable]

    def on_event(self, number: int, event: Event) -> None:
        if self.requests is None:
            return
        request = self.requests.open.get(number)
        if request is None:
            cancelled = self.requests.cancelled.get(number)
            if cancelled and isinstance(event, QueryResult):
                if isinstance(cancelled.query, GenerationQuery) and not event.final:
                    event = QueryResult(event.value.replace_fields(stop="cancelled"))
                self._on_result(cancelled.query, event)
            return
        match event:
            case EarlyGap(gap):
                request.early_gap = gap
                if request.is_awaited:
                    self.listener.changed()
            case QueryResult(value, True) if not request.is_awaited:
                del self.requests.open[number]
                self.cache.add_result(request.query, value)
                self._prefetch_next()
            case Failure() if not request.is_awaited:  # it is told if the user does go there
                del self.requests.open[number]
            case _ if not request.is_awaited:
                pass
            case Progress():
                request.pace.update_progress(event)
                self.listener.changed()
            case Failure():
                del self.requests.open[number]
                self._on_failure(request.query, event)
            case QueryResult(value, final):
                if final:
                    del self.requests.open[number]
                if isinstance(value, ModelInfo):
                    self._on_model(value)
                else:
                    self._on_result(request.query, event)

    def _on_result(self, query: Query[Any], event: QueryResult) -> None:
        value, previous = event.value, self.cache.results.get_result(query)
        if previous is not None and not event.final:
            value = previous if query.is_complete(previous) else query.merge_results(previous, value)
        self.cache.add_result(query, value)
        if isinstance(query, ContrastQuery):
            self._cached_contrasts.add(query.contrast)
        if isinstance(query, GenerationQuery) and not self.journal.has_steps:
            self.journal.begin_step("resume", self.snapshot)
        # A tool's result is saved at once; half a sweep can wait a little.
        is_save_due = time.monotonic() - self._saved_at > _PARTIAL_SAVE_SECONDS
        save = event.final or isinstance(query, GenerationQuery) or is_save_due or query not in self._jobs
        if save and query.persistent:
            self.journal.record_late_result(query, value)
        self._refresh_snapshot(self.snapshot, save=save)
        if event.final and (job := self._jobs.pop(query, None)):
            try:
                self.apply_action(job.on_result, value)
            except UserError as error:  # the user has moved on, and nobody is there to catch it
                self.listener.failed(Failure(str(error)))

    def _on_model(self, info: ModelInfo) -> None:
        previous, snapshot = self.snapshot.model, self.snapshot.replace_fields(model=info)
        if previous is not None and previous.layout != info.layout:
            self._on_failure(ModelInfoQuery(), Failure(f"{info.name} is now a model of another shape."))
            return
        self._loaded = True
        if previous is not None and not previous.has_same_weights(info):
            # Replies are written again, and only the tools' results are taken over.
            conversations = (
                (q, a.replace_fields(stop=None)) for q, a in self.cache.results if isinstance(q, GenerationQuery)
            )
            self.cache = ResultCache(conversations)
            self.snapshot = snapshot = Snapshot(snapshot.state.replace_fields(ranked_by=None), info)
            self.journal.begin_step("the model has changed", snapshot)
            self.listener.notified("The model's weights have changed, so its figures are computed afresh.")
        try:
            info.layout.check_layer(snapshot.layer)
        except UserError as error:
            snapshot = snapshot.replace_fields(state=snapshot.state.update_display(layer=None))
            self.listener.failed(Failure(str(error)))
        self._refresh_snapshot(snapshot)

    def _on_failure(self, query: Query[Any], failure: Failure) -> None:
        was_job = self._jobs.pop(query, None) is not None
        if query == ModelInfoQuery():
            self.disconnect_worker(failure.message)
        elif not was_job:
            self.failures[query] = failure.message
        if was_job or query == ModelInfoQuery() or failure.message not in self._reported:
            self._reported = {failure.message}
            self.listener.failed(failure)
        self._refresh_snapshot(self.snapshot)

    def _refresh_snapshot(self, changed: Snapshot, *, ask: bool = True, save: bool = True) -> None:
        fresh = Snapshot(changed.state, changed.model, self.cache.results)
        if ask and self.requests is not None and self._loaded:  # first: the worker starts at once
            self._request_missing(registry.sync_decision(fresh), self.requests)
        self.snapshot = registry.sync_snapshot(fresh.with_fallbacks(self.snapshot))
        if save:
            self._saved_at = time.monotonic()
            self.journal.update_step(self.snapshot.fresh, self._jobs)
        self.listener.changed()

    def _request_missing(self, snapshot: Snapshot, requests: RequestTracker) -> None:
        if snapshot.contrast_stats and snapshot.contrast not in self._cached_contrasts:
            # A quick query that used this stored contrast would first generate its replies.
            results = snapshot.results.replace_result(require_value(snapshot.contrast_query), None)
            snapshot = snapshot.replace_fields(results=results)
        view_queries = list(registry.list_view_queries(snapshot))
        # Among equals, the first quick query and the last slow one run first.
        needs = list(self.listener.needs(snapshot))
        quick, slow = ([q for q in needs if (q.priority <= Priority.DETAIL) == is_quick] for is_quick in (True, False))
        required = [*quick, *view_queries, *filter(None, [snapshot.contrast_query]), *slow]
        foreground = {query for query in view_queries if query.priority is Priority.BACKGROUND}
        self._stopped = {
            query: was_background
            for query, was_background in self._stopped.items()
            if (query in required or query == get_rerun_query(snapshot))
            and not snapshot.results.has_complete_result(query)
            and not (was_background and query in foreground)
        }
        self.cache.mark_in_use(required)
        results = snapshot.results
        skipped = self.failures.keys() | self._stopped.keys()
        missing = [q for q in required if not results.has_complete_result(q) and q not in skipped]
        self.journal.expect_results(missing)
        requests.set_view_queries(
            {query: query.find_partial_result(results.get_result) for query in missing}, foreground
        )
