"""Preemptive scheduling of queries by priority, nested like interrupts.

A query yields before each matrix product. If it has been cancelled it ends there, and any
higher-priority query runs on top of it. So a toggle waits for at most one product, a long job loses
no work, and jobs are plain functions.
"""

import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from explorer.analysis.query import Priority, Query
from explorer.core.events import Emit, Event, Failure, PreemptionPoint
from explorer.engine.client import EventHandler, capture_result
from explorer.logs import write_log

Rank = tuple[int, int]  # the lowest runs first

_IDLE: Rank = (len(Priority), 0)
_MAX_NESTING = 6  # each interrupted query keeps its stack frames and its tensors
_REPAINT_SECONDS = 0.02


def compute_rank(number: int, query: Query[Any]) -> Rank:
    """Return the scheduling rank of `query`. `number` increases with each query sent."""
    return (Priority.JOB, -number) if query.priority.is_long_work else (query.priority, 0)


class _Cancelled(BaseException):
    pass


class Scheduler:
    def __init__(self, send: EventHandler) -> None:
        self._send = send
        self._changed = threading.Condition()
        self._waiting: dict[int, Query[Any]] = {}
        self._running: list[tuple[int, Rank]] = []
        self._cancelled: set[int] = set()

    def submit_query(self, number: int, query: Query[Any] | None) -> None:
        """Queue `query` as request `number`, or cancel it if `query` is None. Thread-safe."""
        with self._changed:
            if query is not None:
                self._waiting[number] = query
                self._changed.notify()
            elif self._waiting.pop(number, None) is None and number in dict(self._running):
                self._cancelled.add(number)

    def serve_forever(self, run_query: Callable[[Query[Any], Emit], Any]) -> None:
        self._run_query = run_query
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                # On a small machine, details would take the cores that the screen needs to repaint.
                self._changed.wait_for(self._has_non_detail_query, _REPAINT_SECONDS)
            self._run_all_above(_IDLE)

    def yield_control(self) -> None:
        if self._waiting or self._cancelled:
            number, rank = self._running[-1]
            if len(self._running) >= _MAX_NESTING:
                rank = (rank[0], -sys.maxsize)  # only a more urgent class may still interrupt
            self._run_all_above(rank, number)
            if number in self._cancelled:
                raise _Cancelled

    def _has_non_detail_query(self) -> bool:
        return any(query.priority != Priority.DETAIL for query in self._waiting.values())

    def _run_all_above(self, level: Rank, interrupted: int | None = None) -> None:
        """Run every waiting query that outranks `level`.

        Return early if `interrupted` is cancelled, so that it ends before the next query begins.
        """
        while True:
            with self._changed:
                waiting = ((compute_rank(n, query), n) for n, query in self._waiting.items())
                rank, number = min(waiting, default=(_IDLE, 0))
                if rank >= level or interrupted in self._cancelled:
                    return
                query = self._waiting.pop(number)
                self._running.append((number, rank))
            with suppress(_Cancelled):
                self._send(number, self._execute_query(number, query))
            with self._changed:
                self._running.pop()
                self._cancelled.discard(number)

    def _emit_event(self, number: int, event: Event) -> None:
        if isinstance(event, PreemptionPoint):
            self.yield_control()
        else:
            self._send(number, event)

    def _execute_query(self, number: int, query: Query[Any]) -> Event:
        try:
            return capture_result(self._run_query, query, partial(self._emit_event, number))
        except Exception as error:  # a bug in one query must not terminate the worker
            log = write_log(traceback.format_exc())
            return Failure(f"Unexpected fault while {query.label}: {error!r}. {log}")
