"""The transport for callers that have no UI to keep responsive: queries run in their thread."""

from functools import partial
from typing import TYPE_CHECKING, Any

from explorer.analysis.query import Query
from explorer.engine.client import EngineClient, EventHandler, capture_result
from explorer.engine.scheduler import compute_rank

if TYPE_CHECKING:
    from explorer.engine.core import EngineCore


class InProcessClient(EngineClient):
    """Runs one query for each `receive_events` call, by priority and without preemption."""

    def __init__(self, core: "EngineCore") -> None:
        super().__init__()
        self.core = core
        self.waiting: dict[int, Query[Any]] = {}
        # The API's toggle is a hot path, so a blocking call bypasses the queue.
        self.run_query = core.run_query  # type: ignore[method-assign]

    def submit_query(self, query: Query[Any]) -> int:
        self.waiting[number := next(self._request_numbers)] = query
        return number

    def cancel_request(self, number: int) -> None:
        self.waiting.pop(number, None)

    def receive_events(self, on_event: EventHandler) -> None:
        _, number = min((compute_rank(n, query), n) for n, query in self.waiting.items())
        query = self.waiting.pop(number)
        on_event(number, capture_result(self.run_query, query, partial(on_event, number)))

    def close(self) -> None:
        self.waiting.clear()
